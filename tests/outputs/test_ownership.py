"""A command replaces or removes only the files that it wrote, for the same input, and that have not changed since."""

import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure

from hrvrl_fast.data.photos import find_photos
from hrvrl_fast.datasets.layouts import Dataset, read_cases
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.embed import embed
from hrvrl_fast.jobs.evaluate import evaluate
from hrvrl_fast.jobs.explain import explain
from hrvrl_fast.jobs.export import export_model
from hrvrl_fast.jobs.predict import predict
from hrvrl_fast.jobs.segment import segment
from hrvrl_fast.models import export
from hrvrl_fast.outputs.journal import Journal
from hrvrl_fast.reports import gallery
from hrvrl_fast.runtime.redaction import redact_message
from tests.inference_fixtures import read_rows, with_settings
from tools.synthetic import save_image

PREDICTIONS = "image,label,p_0,p_1\na,0,0.9,0.1\nb,1,0.2,0.8\nc,1,0.6,0.4\n"
# For each command: its arguments, the same with another input, and the file to edit.
COMMANDS = {
    "predict": ("train -m model -o out.csv", "test -m model -o out.csv", "out.csv"),
    "embed": ("train -m model -o out.npy", "test -m model -o out.npy", "out.npy.csv"),
    "segment": ("train -m segmenter -o out", "test -m segmenter -o out", "out/a.png"),
    "explain": ("train -m model --av av -o out", "test -m model --av av -o out", "out/maps/vein/b.png"),
    "evaluate": ("train.csv -o out", "test.csv -o out", "out/report.html"),
    "export": ("model -o out.onnx", "segmenter -o out.onnx", "out.onnx"),
}


@pytest.fixture
def project(tmp_path, monkeypatch, photos, masks, model, segmenter_model):
    """The working directory: `train` and `test` hold different photographs of the same names."""
    directory = tmp_path / "project"
    for name, paths in {"train": photos[:2], "test": photos[2:4], "av": masks[:2]}.items():
        (directory / name).mkdir(parents=True)
        for stem, path in zip("ab", paths, strict=True):
            shutil.copy(path, directory / name / f"{stem}.png")
    for name in ("train.csv", "test.csv"):
        (directory / name).write_text(PREDICTIONS)
    (directory / "model").symlink_to(model)
    (directory / "segmenter").symlink_to(segmenter_model)
    monkeypatch.chdir(directory)
    # Tracing and plotting take seconds, and the files' content is irrelevant here.
    monkeypatch.setattr(export, "export_graph", lambda network, part, *_: onnx.ModelProto(doc_string=part))
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(b"plot"))
    return directory


def read_tree(directory="."):
    """Return the content of every file except manifests. Links to directories are not followed."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and ".hrvrl-fast" not in path.name)
    return {path.as_posix(): path.read_bytes() for path in paths}


def assert_refused(cli, arguments, message):
    before = read_tree()
    error = cli(*arguments, status=1).stderr
    assert message in error.splitlines()[-1]
    assert read_tree() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_only_an_unchanged_output_for_the_same_input_is_replaced(cli, project, command):
    arguments, other_arguments = ([command, *text.split()] for text in COMMANDS[command][:2])
    path = Path(COMMANDS[command][2])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("the user's file")
    assert_refused(cli, arguments, "--overwrite")
    cli(*arguments, "--overwrite")
    assert path.read_bytes() != b"the user's file"
    cli(*arguments)
    assert_refused(cli, other_arguments, "for another input")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert_refused(cli, arguments, "was changed after")
    cli(*other_arguments, "--overwrite")
    assert_refused(cli, arguments, "for another input")


def test_a_repeat_may_have_other_photographs_or_another_model(project, photos):
    predict(["train/a.png"], "model", "out.csv")
    predict(["train/a.png", "train/b.png"], "model", "out.csv")
    Path("train/a.png").unlink()
    predict(["train/b.png"], "model", "out.csv")
    shutil.copy(photos[4], "train/c.png")
    predict(project / "train", with_settings(Path("model"), Path("other"), temperature=3.0), "out.csv")
    predict(["train", "test"], "model", "out.csv")
    assert len(read_rows(Path("out.csv"))) == 4
    for inputs in ("train", "train/b.png"):  # either would discard the rows of `test`
        with pytest.raises(HrvrlError, match="another input"):
            predict(inputs, "model", "out.csv")


def test_the_table_of_a_deleted_input_is_protected_until_it_is_deleted_too(project):
    predict("train", "model", "out.csv")
    shutil.rmtree("train")
    with pytest.raises(HrvrlError, match="another input"):
        predict("test", "model", "out.csv")
    with pytest.raises(HrvrlError, match="is the output of predict"):
        embed("test", "model", "out.csv")
    Path("out.csv").unlink()
    assert predict("test", "model", "out.csv").counts == {"ok": 2}


def test_ownership_survives_a_copy_of_the_project(project, tmp_path, monkeypatch):
    segment("train", "out", "segmenter")
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy", symlinks=True, copy_function=shutil.copyfile))
    assert segment("train", "out", "segmenter").counts == {"ok": 2}


def test_overwrite_never_replaces_an_input_or_writes_through_a_link(cli, project):
    Path("who.csv").write_text("image,patient\na,1\nb,2\n")
    Path("out").mkdir()
    shutil.copy("train.csv", "out/metrics.json")
    for arguments in [
        "predict train -m model --patients who.csv -o who.csv",
        "segment train/a.png -m segmenter -o train",
        "evaluate out/metrics.json -o out",
    ]:
        assert_refused(cli, [*arguments.split(), "--overwrite"], "is one of the inputs")
    Path("out/a.png").symlink_to(project / "av/a.png")
    os.link("av/b.png", "out/b.png")
    before = read_tree("av")
    segment("train", "out", "segmenter", overwrite=True)
    assert read_tree("av") == before and not Path("out/a.png").is_symlink()


def test_segment_does_not_delete_a_users_mask_for_an_unreadable_photograph(cli, project):
    segment("train/a.png", "out", "segmenter")
    shutil.copy("av/b.png", "out")
    Path("train/b.png").write_text("damaged")
    assert_refused(cli, ["segment", "train", "-m", "segmenter", "-o", "out"], "b.png: exists")


def test_a_patient_table_does_not_outlive_its_predictions(cli, project):
    predict("train", "model", "out.csv", patients="folders")
    assert Path("out.patients.csv").exists()
    predict("train", "model", "out.csv")
    assert not Path("out.patients.csv").exists()
    Path("out.patients.csv").write_text("the user's file")
    assert_refused(cli, ["predict", "train", "-m", "model", "-o", "out.csv"], "out.patients.csv: exists")


def test_a_repeat_removes_stale_files_and_keeps_the_users(project, monkeypatch):
    monkeypatch.setattr(gallery, "FIRST_PAGE_SIZE", 1)
    segment("train", "out", "segmenter", truth="av")
    assert {"out/b.png", "out/scores.json", "out/pages/photographs-2.html"} < read_tree("out").keys()
    Path("out/notes.txt").write_text("the user's file")
    Path("train/b.png").unlink()
    segment("train", "out", "segmenter")
    assert read_tree("out").keys() == {"out/a.png", "out/notes.txt", "out/segmentations.csv"}


@pytest.mark.parametrize(("job", "path"), [(predict, "out.csv"), (segment, "out/segmentations.csv")])
def test_a_file_created_during_the_job_is_not_replaced(project, monkeypatch, job, path):
    arguments = {"output": path.partition("/")[0], "model": "model" if job is predict else "segmenter"}
    with monkeypatch.context() as patch, pytest.raises(HrvrlError, match="--overwrite"):
        wait_for_ranks = Journal.wait_for_ranks
        patch.setattr(Journal, "wait_for_ranks", lambda *args: [Path(path).write_text("mine"), wait_for_ranks(*args)])
        job("train", **arguments)
    assert Path(path).read_text() == "mine"
    assert job("train", **arguments, overwrite=True).resumed == 2


def test_a_job_killed_after_any_rename_can_be_repeated(project, monkeypatch):
    """Ctrl-C raises between statements, so a file is on disk that the journal does not know."""
    replace, failure_count = os.replace, 0

    def replace_then_interrupt(source, target):
        replace(source, target)
        if next(countdown) == 0:
            raise KeyboardInterrupt

    while True:
        countdown = iter(range(failure_count, -100, -1))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_then_interrupt)
            try:
                segment("train", "out", "segmenter")
                break
            except KeyboardInterrupt:
                failure_count += 1
        segment("train", "out", "segmenter")
    assert failure_count >= 4
    assert sorted(os.listdir("out")) == [".segment.hrvrl-fast", "a.png", "b.png", "segmentations.csv"]


def test_a_manifest_cannot_name_a_file_outside_its_directory(project):
    segment("train", "out", "segmenter")
    shutil.copy2("out/a.png", "a.png")
    manifest = Path("out/.segment.hrvrl-fast")
    (line,) = (line for line in manifest.read_text().splitlines(True) if line.startswith('["a.png"'))
    manifest.write_text(manifest.read_text() + line.replace("a.png", "../a.png") + '["truncated", 1')
    segment("train", "out", "segmenter")
    assert Path("a.png").exists()


def convert_to_legacy_output(directory, command):
    """Releases without manifests marked an output directory with an empty file."""
    Path(directory, f".{command}.hrvrl-fast").unlink()
    Path(directory, f".hrvrl-fast-{command}").touch()


def test_an_output_without_a_manifest_needs_overwrite_once(cli, project):
    segment("train", "train/masks", "segmenter", overlays=True)
    convert_to_legacy_output("train/masks", "segment")
    arguments = ["segment", "train", "-m", "segmenter", "-o", "train/masks"]
    assert_refused(cli, arguments, "--overwrite")
    cli(*arguments, "--overwrite")
    cli(*arguments)
    assert sorted(map(os.path.basename, read_tree("train/masks"))) == ["a.png", "b.png", "segmentations.csv"]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_earlier_outputs_are_not_photographs(project, photos, is_legacy):
    segment("train", "train/results/masks", "segmenter", overlays=True)
    explain("train", "model", "train/results/explained", av="train/results/masks")
    if is_legacy:
        convert_to_legacy_output("train/results/masks", "segment")
        convert_to_legacy_output("train/results/explained", "explain")
    Path("train/link").symlink_to(project / "train/results/explained/pictures")
    Path("train/run").mkdir()
    Path("train/run/run.json").write_text("{}")
    for name in ("run/curves.png", "results/masks/c.png", "results/explained/pictures/d.jpg"):
        shutil.copy(photos[0], Path("train", name))
    names = [photo.name.rpartition("/")[2] for photo in find_photos(["train"])]
    assert sorted(names) == ["a.png", "b.png", "c.png", "d.jpg"]


def test_an_output_that_a_photograph_has_replaced_gets_a_row(project, photos):
    segment("train", "train/masks", "segmenter")
    shutil.copy(photos[4], "train/masks/a.png")
    assert [photo.name for photo in find_photos(["train"])] == ["a.png", "b.png", "masks/a.png"]


def test_a_wildcard_may_include_the_earlier_output(project):
    for _ in range(2):
        predict(Path("train").glob("[!.]*"), "model", "train/out.csv")
    assert [row["image"] for row in read_rows(Path("train/out.csv"))] == ["a.png", "b.png"]


def test_finetune_does_not_read_earlier_outputs(project):
    """With a directory for each class, an output directory would be one more class."""
    shutil.copytree("train", "classes/healthy")
    shutil.copytree("test", "classes/mild")
    segment("classes", "classes/masks", "segmenter")
    assert sorted(read_cases(Dataset(Path("classes")))["label"]) == ["healthy", "healthy", "mild", "mild"]


def test_a_mask_is_never_applied_to_another_photograph_of_the_same_name(cli, project):
    segment("train", "out", "segmenter")
    shutil.copytree("out", "copies", ignore=shutil.ignore_patterns(".*"))
    shutil.copy("train/a.png", "test/a.png")
    explain("test", "model", "explained", av="copies")
    same, other = read_rows(Path("explained/explanations.csv"))
    assert (same["status"], other["status"], other["refer"]) == ("ok", "unreadable", "yes")
    assert "for another photograph" in other["reason"] and not Path("explained/pictures/b.jpg").exists()
    assert (
        "for another photograph"
        in cli("explain", "test/b.png", "-m", "model", "--av", "out", "-o", "b", status=1).stderr
    )


def test_no_absolute_path_reaches_an_output(cli, project, monkeypatch, tmp_path):
    root = shutil.move(project, tmp_path / "Jane O'Doe é")
    monkeypatch.chdir(tmp_path)
    (root / "av/b.png").write_text("damaged")
    (root / "train/c.png").symlink_to(root / "missing.png")
    (root / "lesions").mkdir()
    (root / "lesions/a.json").write_text("{")
    lesion = np.zeros((280, 320, 3), np.uint8)
    lesion[100:140, 100:140] = 255
    save_image(root / "lesions/d_MA.png", lesion)
    for name in ("train", "av"):
        shutil.copy(root / name / "a.png", root / name / "d.png")
    options = {"av": root / "av", "lesions": root / "lesions"}
    explain(root / "train", root / "model", root / "out/first", **options)
    explain(root / "train", root / "model", root / "out/second", **options, against=root / "out/first")
    explain(root / "train", root / "model", root / "out/third", segmenter=root / "segmenter")
    segment(root / "train", root / "out/masks", root / "segmenter", truth=root / "av")
    predict(root / "train", root / "model", root / "out/p.csv", patients="folders")
    embed(root / "train", root / "model", root / "out/e.csv")
    evaluate(root / "train.csv", against=root / "test.csv", output=root / "out/evaluation")
    for path in filter(Path.is_file, (root / "out").rglob("*")):
        assert not re.search(rb"Jane O|Doe |pytest-", path.read_bytes()), path
    assert "b.png: " in read_rows(root / "out/first/explanations.csv")[1]["reason"]
    assert "a.json: " in (root / "out/first/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("/data/a b/x.png: damaged", "x.png: damaged"),
        (repr(RuntimeError("cannot open /home/jane/x.png")), "RuntimeError('cannot open x.png')"),
        (str(FileNotFoundError(2, "missing", "/data/a b/x.png")), "[Errno 2] missing: 'x.png'"),
        ("masks/data/x.png: not an artery/vein mask", "masks/data/x.png: not an artery/vein mask"),
        ("../x/y.png, 1 / 2, https://example.org/a/b", "../x/y.png, 1 / 2, https://example.org/a/b"),
    ],
)
def test_redact_message_removes_only_absolute_directories(message, expected):
    assert redact_message(message, ["/data/a b", "/data"]) == expected


JOBS = {
    "predict": lambda source, output, **options: predict(source, "model", output, **options),
    "embed": lambda source, output, **options: embed(source, "model", output, **options),
    "segment": lambda source, output, **options: segment(source, output, "segmenter", **options),
    "explain": lambda source, output, **options: explain(source, "model", output, av="av", **options),
    "evaluate": lambda source, output, **options: evaluate(f"{source}.csv", output=output, **options),
    "export": lambda source, output, **options: export_model(
        {"train": "model", "test": "segmenter"}[source], output, **options
    ),
}
OUTPUTS = {
    "predict": ["out/p.csv", "out/p.patients.csv", "out/e.npy.csv", "out/segmentations.csv", "train.csv"],
    "embed": ["out/e.npy", "out/p.csv"],
    "segment": ["out", "out", "train/masks", "av"],
    "explain": ["out", "out", "test/explained"],
    "evaluate": ["out"],
    "export": ["out/m.onnx"],
}
OPTIONS = {"predict": {"patients": "folders"}, "segment": {"overlays": True}}
USER_FILES = ["out/a.png", "out/p.csv", "out/p.patients.csv", "out/report.html", "out/m.onnx", "out/maps/vein/a.png"]


@pytest.mark.parametrize("seed", range(4))
def test_no_command_changes_a_file_that_it_does_not_own(project, monkeypatch, seed):
    """Random commands and user edits. The oracle learns who wrote each file from snapshots, not from manifests."""
    rng, writers, outcomes = random.Random(seed), {}, set()
    command, source, output = "segment", "train", "out"
    for step in range(40):
        if rng.random() < 0.3:  # the user creates, edits or deletes a file
            path = Path(rng.choice(USER_FILES + sorted(writers)))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if path.exists() and rng.random() < 0.5 else path.write_text(f"edit {step}")
            writers.pop(path.as_posix(), None)
        if rng.random() < 0.6:  # otherwise repeat the last command
            command = rng.choice(list(JOBS))
            source, output = rng.choice(["train", "train", "test"]), rng.choice(OUTPUTS[command])
        options = OPTIONS.get(command, {}) if rng.random() < 0.5 else {}
        overwrite = rng.random() < 0.25 and output not in ("av", "train.csv")
        before, mtimes = read_tree(), {name: os.stat(name).st_mtime_ns for name in read_tree()}
        try:
            JOBS[command](source, output, overwrite=overwrite, **options)
        except HrvrlError:
            assert read_tree() == before
            outcomes.add("refused")
            continue
        after = read_tree()
        written = {name for name in after if os.stat(name).st_mtime_ns != mtimes.get(name)}
        for name in before.keys() - after.keys() | before.keys() & written:
            if overwrite:
                assert name.startswith((output, os.path.splitext(output)[0] + "."))
            else:
                assert writers.get(name) == (command, source, output), (step, name)
            outcomes.add("overwritten" if overwrite else "replaced")
            writers.pop(name, None)
        writers |= dict.fromkeys(written, (command, source, output))
    assert outcomes == {"refused", "replaced", "overwritten"}
