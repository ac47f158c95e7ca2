import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.explain import explain
from hrvrl_fast.jobs.predict import predict
from hrvrl_fast.jobs.segment import segment
from hrvrl_fast.outputs import journal, segmentations
from tests.inference_fixtures import read_rows, with_settings


def copy_photos(photos, directory, count):
    directory.mkdir()
    for index in range(count):
        shutil.copy(photos[index % len(photos)], directory / f"{index:03}.png")
    return directory


def read_probabilities(path):
    return [float(row["p_1"] or "nan") for row in read_rows(path)]


@pytest.fixture
def interrupt_after(monkeypatch):
    """Return a function that runs a job, and raises KeyboardInterrupt after `row_count` journal records."""

    def run_interrupted(row_count, job, *arguments, **options):
        append_record, remaining = journal.Journal.append_record, iter(range(row_count))

        def append_or_interrupt(*arguments):
            if next(remaining, None) is None:
                raise KeyboardInterrupt
            append_record(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(journal.Journal, "append_record", append_or_interrupt)
            job(*arguments, **options)

    return run_interrupted


@pytest.fixture
def interrupted_job(model, own_eyes, tmp_path, interrupt_after):
    """The arguments of a prediction that was stopped after four photographs of six."""
    arguments = own_eyes / "images", shutil.copytree(model, tmp_path / "model"), tmp_path / "out/p.csv"
    interrupt_after(4, predict, *arguments, precision="fp32")
    assert not arguments[-1].exists()
    return arguments


def test_predict_continues_without_repeating_work(interrupted_job, screener, photos, loaded):
    output = interrupted_job[-1]
    (lines,) = output.parent.glob(".*/*.jsonl")
    lines.write_bytes(lines.read_bytes()[:-20])  # as a kill in the middle of a write leaves it
    assert predict(*interrupted_job, precision="fp32").resumed == 3
    assert sorted(loaded) == [photo.name for photo in photos[3:]]
    expected = [result.probabilities["1"] for result in screener.predict(photos)]
    np.testing.assert_allclose(read_probabilities(output), expected, atol=1e-5)
    assert sorted(os.listdir(output.parent)) == [".p.csv.hrvrl-fast", "p.csv"]


def test_rows_of_changed_and_removed_files_are_not_reused(interrupted_job, photos):
    directory, _, output = interrupted_job
    changed, before = directory / photos[0].name, (directory / photos[0].name).stat()
    changed.write_bytes(bytes(before.st_size))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (directory / photos[1].name).unlink()
    assert predict(*interrupted_job, precision="fp32").resumed == 2
    assert [row["status"] for row in read_rows(output)] == ["unreadable"] + ["ok"] * 4


@pytest.mark.parametrize("change", ["model", "precision", "gate"])
def test_rows_of_another_model_or_other_options_are_not_reused(interrupted_job, model, change):
    if change == "model":
        with_settings(model, interrupted_job[1], temperature=3.0)
    assert (
        predict(*interrupted_job, precision="auto" if change == "precision" else "fp32", gate=change != "gate").resumed
        == 0
    )


def test_explain_redoes_only_what_is_missing_or_changed(model, own_eyes, photos, masks, tmp_path, interrupt_after):
    arguments, options = (own_eyes / "images", model, tmp_path / "out"), {"av": own_eyes / "av", "precision": "fp32"}
    explain(*arguments, **options)
    expected_table = (tmp_path / "out/explanations.csv").read_text()
    interrupt_after(4, explain, *arguments, **options)
    assert not (tmp_path / "out/report.html").exists()
    (tmp_path / "out/maps/vein/eye_000.png").unlink()
    shutil.copy(masks[1], own_eyes / "av")
    assert explain(*arguments, **options).resumed == 2
    assert (tmp_path / "out/maps/vein/eye_000.png").exists()
    np.testing.assert_allclose(
        read_probabilities(tmp_path / "out/explanations.csv"),
        [float(line.split(",")[6]) for line in expected_table.split()[1:]],
        atol=1e-5,
    )


def test_a_second_job_cannot_write_the_same_output(model, photos, tmp_path):
    with (
        journal.Journal(tmp_path / ".p.csv.progress").open_for_writing(),
        pytest.raises(HrvrlError, match="another job"),
    ):
        predict(photos[0], model, tmp_path / "p.csv")


def test_rank_zero_times_out_when_another_rank_writes_nothing(model, photos, tmp_path, monkeypatch, set_environment):
    set_environment(WORLD_SIZE=2)
    monkeypatch.setattr(journal, "STALL_TIMEOUT_SECONDS", 0)
    with pytest.raises(HrvrlError, match="shared file system"):
        predict(photos[:2], model, tmp_path / "p.csv")
    set_environment(WORLD_SIZE=1)
    assert predict(photos[:2], model, tmp_path / "p.csv").resumed == 1


@pytest.mark.parametrize(("command", "output", "table"), [("embed", "e.csv", ""), ("explain", "e", "explanations.csv")])
def test_three_ranks_split_the_photographs(
    cli, model, eyes, photos, tmp_path, set_environment, loaded, command, output, table
):
    masks = ["--av", eyes / "av"] if command == "explain" else []
    for rank in (2, 1, 0):
        set_environment(WORLD_SIZE=3, RANK=rank)
        cli(command, *photos[:2], "-m", model, "-o", tmp_path / output, *masks)
    assert loaded == [photos[1].name, photos[0].name]
    assert [(row["image"], row["status"]) for row in read_rows(tmp_path / output / table)] == [
        (photo.name, "ok") for photo in photos[:2]
    ]


@pytest.mark.parametrize("photo_count", [1, 2])  # with one photograph, rank 1 has nothing to do
def test_under_torchrun_no_rank_exits_before_the_merge(
    segmenter_model, photos, tmp_path, monkeypatch, set_environment, photo_count
):
    """The node of a rank that exits early may take the rendezvous store with it."""
    set_environment(WORLD_SIZE=2, RANK=0, TORCHELASTIC_RUN_ID="job")
    command = ["segment", *photos[:photo_count], "-m", segmenter_model, "-o", tmp_path, "--device=cpu"]
    other_rank = subprocess.Popen([sys.executable, "-m", "hrvrl_fast", *command], env=os.environ | {"RANK": "1"})
    write_table = segmentations.write_table

    def write_table_slowly(*arguments):
        with pytest.raises(subprocess.TimeoutExpired):
            other_rank.wait(2)
        write_table(*arguments)

    monkeypatch.setattr(segmentations, "write_table", write_table_slowly)
    try:
        assert segment(photos[:photo_count], tmp_path, segmenter_model, device="cpu").counts == {"ok": photo_count}
        assert other_rank.wait(60) == 0
    finally:
        other_rank.kill()
    monkeypatch.undo()
    set_environment(WORLD_SIZE=1)
    segment(photos[:photo_count], tmp_path, segmenter_model)  # the merged manifest lists the masks of both ranks
    assert len(os.listdir(tmp_path)) == photo_count + 2


def test_a_waiting_rank_times_out_only_when_rank_zero_stops(tmp_path, monkeypatch, set_environment):
    monkeypatch.setattr(journal, "STALL_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(journal, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    set_environment(WORLD_SIZE=2, RANK=0, TORCHELASTIC_RUN_ID="job")
    with ThreadPoolExecutor(1) as pool:
        with journal.Journal(tmp_path).open_for_writing():
            set_environment(RANK=1)
            with (waiting_journal := journal.Journal(tmp_path)).open_for_writing():
                pass
            future = pool.submit(waiting_journal.wait_for_merge)
            assert wait([future], timeout=1.5).not_done
        with pytest.raises(HrvrlError, match="timed out waiting for rank 0"):
            future.result()


def test_103_photographs_on_two_processes_give_103_rows(model, screener, photos, tmp_path):
    directory = copy_photos(photos, tmp_path / "in", 103)
    (directory / "051.png").write_text("damaged")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["predict", directory, "-m", model, "-o", tmp_path / "out/p.csv", "--device=cpu", "--precision=fp32"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "-m", "hrvrl_fast", *command], check=True, timeout=900)
    assert [row["image"] for row in read_rows(tmp_path / "out/p.csv")] == [f"{index:03}.png" for index in range(103)]
    expected = np.resize([result.probabilities["1"] for result in screener.predict(photos)], 103)
    expected[51] = np.nan
    np.testing.assert_allclose(read_probabilities(tmp_path / "out/p.csv"), expected, atol=1e-4)
    assert sorted(os.listdir(tmp_path / "out")) == [".p.csv.hrvrl-fast", "p.csv"]
