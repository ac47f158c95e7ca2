"""Write models, runs and an engine directory into the working directory, with the code of the released commit.

This script runs in a subprocess whose `hrvrl_fast`, `tools` and `tests` are those of that commit, so it uses that
commit's names. `conftest.py` passes the arguments of the training commands as JSON on standard input.
"""

import json
import math
import pickle
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from click.testing import CliRunner
from hrvrl_fast.models.storage import save_model
from tools.lively import lively_network as create_random_network

from hrvrl_fast import Screener, compiling
from hrvrl_fast.cli import main
from hrvrl_fast.data import bulk
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, Referral, SegmenterSpec
from tests.deployment.double import Machine
from tools import synthetic


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output


def interrupt_command(task_type, arguments):
    """Run a training command, and send it SIGTERM during the first step of `task_type`."""
    after_step = task_type.after_step

    def send_signal(task, step):
        after_step(task, step)
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(task_type, "after_step", send_signal):
        run_command(*arguments, status=1)


def write_data():
    """Write five grades that differ in colour, which an encoder with random weights can learn."""
    for index in range(30):
        photo = synthetic.fundus(index, 200, 180)[0] * [1, 0.6 + 0.15 * (index % 5), 1]
        synthetic.save(Path(f"photos/eye_{index:03}.jpg"), photo.clip(0, 255).astype(np.uint8))
    Path("grades.csv").write_text("image,label\n" + "".join(f"eye_{n:03},{n % 5}\n" for n in range(30)))
    synthetic.write_av_data(Path("av"), 1, width=360, height=320)


def write_models():
    classifier = ClassifierSpec(("0", "1", "2"), "mlp", "pad", 64, 1.5, Referral(("1", "2"), 0.6, 0.9))
    save_model(create_random_network(ModelSpec("atto", classifier, SegmenterSpec(256, context=True))), Path("model"))
    save_model(create_random_network(ModelSpec("atto", segmenter=SegmenterSpec(128))), Path("segmenter"))


def write_interrupted_pretraining(arguments):
    """Noise replaces the sampled patches, which would need Numba's compiler and are not stored in a run."""
    from hrvrl_fast.training import contrastive, segmentation

    random = np.random.default_rng(0)
    views = random.integers(0, 256, (4, 2, 32, 32, 3), np.uint8)
    labels, distance = random.integers(0, 4, (2, 32, 32), np.uint8), np.zeros((2, 3, 16, 16), np.float32)
    patches = {"patch": views[0], "labels": labels, "distance": distance}
    contrastive.ContrastiveBatches = lambda *_, **__: SimpleNamespace(batch=lambda step: views)
    segmentation.SegmentationBatches = lambda *_, **__: SimpleNamespace(batch=lambda step: patches)
    interrupt_command(segmentation.SegmentationTask, [*arguments, "-o", "interrupted-pretraining"])


def write_finetuning_runs(arguments):
    from hrvrl_fast.training import distillation

    interrupt_command(distillation.DistillationTask, [*arguments, "-o", "interrupted-finetuning"])
    shutil.copytree("interrupted-finetuning", "run")
    run_command(*arguments, "-o", "run")


def write_engine():
    sys.modules.update(Machine().modules())
    run_command("build-trt", "run", "-o", "engine", "--segmenter=segmenter", "--precision=fp32", "--batch-size=8")
    Path("grader.onnx").write_bytes(pickle.loads(Path("engine/model.plan").read_bytes())["graph"])


def write_expected_results():
    photos, expected = sorted(Path("photos").iterdir())[:2], {}
    for model, segmenter in (("model", "model"), ("run", "segmenter")):
        with Screener(model, precision="fp32", segmenter=segmenter) as screener:
            fields = "probabilities", "prediction", "refer", "shapley"
            expected[model] = [{name: getattr(result, name) for name in fields} for result in screener.explain(photos)]
    Path("expected.json").write_text(json.dumps(expected))
    run_command("predict", "photos", "-m", "run", "-o", "predictions.csv", "--precision=fp32")


if __name__ == "__main__":
    compiling.kernel = lambda function, parallel=False: function  # before any module that defines a kernel is imported
    bulk.REPAYS_KERNELS = math.inf  # never use the loading kernels
    commands = json.load(sys.stdin)
    write_data()
    write_models()
    write_interrupted_pretraining(commands["pretrain"])
    write_finetuning_runs(commands["finetune"])
    write_expected_results()
    write_engine()
