"""Exported directories on the real ONNX Runtime, against the PyTorch engine."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from hrvrl_fast import Screener
from hrvrl_fast.engines import get_weights_hash, open_engine, open_segmenter
from hrvrl_fast.engines.exported.checks import Checks
from hrvrl_fast.engines.exported.directory import read_engine, write_engine
from hrvrl_fast.engines.onnxruntime import session
from tests.distribution.lean import run_lean_commands
from tests.engines.tensorrt.test_engine import assert_scores_match, get_error_message
from tests.inference_fixtures import read_rows
from tests.models.oracles import segment_in_fp32


@pytest.mark.parametrize("worker_count", [1, 4])
def test_outputs_match_pytorch_in_subset_order(
    exported_directory, classifier_model, sample_inputs, monkeypatch, worker_count
):
    monkeypatch.setattr(session, "get_worker_count", lambda: worker_count)
    engine, reference = open_engine(exported_directory), open_engine(classifier_model, "cpu", "fp32")
    photos, regions = sample_inputs
    calls = [(photos[:1],), (photos[:2], regions[:2], (4, 7, 0, 1)), (photos[::4], None, (1, 4))]
    with ThreadPoolExecutor(3) as pool:
        for arguments, scores in zip(calls, pool.map(lambda call: engine.run(*call), calls), strict=True):
            assert_scores_match(scores, reference.run(*arguments))
            assert scores.maps.min() < 0
    assert engine.run(photos[:0]).maps.shape == (0, 1, 3, 8, 8)
    assert engine.describe().startswith("cpu, fp32, onnxruntime 1.")
    engine.close()
    assert "closed" in get_error_message(engine.run, photos)


def test_segmenter_takes_a_list_and_matches_pytorch(exported_directory, segmenter_model, sample_inputs):
    photos = sample_inputs[0][:2].repeat(2, 1).repeat(2, 2)
    actual = open_segmenter(exported_directory).run(list(photos))
    np.testing.assert_allclose(actual, segment_in_fp32(segmenter_model, photos), atol=1e-4)


def test_every_command_runs_where_torch_cannot_be_imported(exported_directory, screener, photos, tmp_path):
    outputs = {"predict": "predictions.csv", "explain": "explained", "embed": "embeddings.npz", "segment": "masks"}
    run_lean_commands(
        [[job, *photos[:2], "-m", exported_directory, "-o", tmp_path / name] for job, name in outputs.items()]
    )

    predictions, explanations = (
        read_rows(tmp_path / "predictions.csv"),
        read_rows(tmp_path / "explained/explanations.csv"),
    )
    for prediction, explanation, expected in zip(predictions, explanations, screener.explain(photos[:2]), strict=True):
        assert (prediction["prediction"], prediction["refer"]) == (expected.prediction, "no")
        assert float(prediction["p_1"]) == pytest.approx(expected.probabilities["1"], abs=1e-4)
        assert float(prediction["quality_score"]) == pytest.approx(expected.quality_score, abs=1e-4)
        for region, value in expected.shapley.items():
            assert float(explanation[f"shapley_{region}"]) == pytest.approx(value, abs=1e-3)
    assert (tmp_path / "explained/report.html").is_file() and (tmp_path / "masks/eye_001.png").is_file()


def test_directory_has_the_hashes_of_its_models(exported_directory, classifier_model, segmenter_model):
    for source, is_segmenter in ((classifier_model, False), (segmenter_model, True)):
        expected = hashlib.sha256((source / "model.safetensors").read_bytes()).hexdigest()
        assert get_weights_hash(exported_directory, is_segmenter) == get_weights_hash(source) == expected


def test_gate_refuses_what_it_refuses_on_pytorch(exported_directory, screener):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8) * np.array([1, 0.5, 0.2])
    (actual,), (expected,) = (item.predict(noise.astype(np.uint8)) for item in (Screener(exported_directory), screener))
    assert (actual.status, actual.reason, actual.refer) == ("ungradable", expected.reason, True)
    assert actual.quality_score == pytest.approx(expected.quality_score, abs=1e-4)


FORK_PROGRAM = """
import importlib.abc, os, sys
import numpy as np
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.onnxruntime import session

class TelemetryCheck(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print("telemetry disabled:", os.environ["ORT_DISABLE_TELEMETRY"], flush=True)
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

sys.meta_path.insert(0, TelemetryCheck())
session.get_worker_count = lambda: 2
engine, photos = open_engine(sys.argv[1]), np.full((2, 128, 128, 3), 99, np.uint8)
def compute_logits():  # on the session with a thread pool, and then on the single-threaded one
    return [engine.run(batch).logits.tolist() for batch in (photos[:1], photos)]
expected = compute_logits()
if process_id := os.fork():
    assert os.waitpid(process_id, 0)[1] == 0
assert compute_logits() == expected
engine.close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_telemetry_is_disabled_before_the_import_and_the_engine_survives_a_fork(exported_directory):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", FORK_PROGRAM, exported_directory]
    assert subprocess.check_output(command, env=environment, text=True, timeout=120) == "telemetry disabled: 1\n"


def test_graph_that_disagrees_with_its_checks_is_refused_when_loaded(directory_copy):
    checks = Checks.from_bytes((files := read_engine(directory_copy)).checks)
    checks.outputs["logits"][..., 0] += 0.1
    write_engine(directory_copy, replace(files, checks=checks.to_bytes()), "")
    assert "the fp32 graph disagrees with its model" in get_error_message(open_engine, directory_copy)
    write_engine(directory_copy, replace(files, program=b"not a graph"), "")
    assert "could not load the graph" in get_error_message(open_engine, directory_copy)


def test_unusable_directory_or_argument_gives_one_line_with_the_fix(directory_copy, monkeypatch):
    assert "for a GPU, use `build-trt`" in get_error_message(open_engine, directory_copy, "cuda")
    assert "built in fp32, not int8" in get_error_message(open_engine, directory_copy, precision="int8")
    (directory_copy / "segmenter/model.onnx").write_bytes(b"")
    assert "damaged; copy the directory again, or export" in get_error_message(open_segmenter, directory_copy)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in get_error_message(open_engine, directory_copy)
