import re
import socket

import numpy as np

from hrvrl_fast.data.masks import read_av
from hrvrl_fast.jobs import demo
from tests.inference_fixtures import read_rows


def test_the_demo_runs_offline_and_finds_a_healthy_eye(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.setattr(demo, "PREDICT_COPY_COUNT", 1)
    monkeypatch.setattr(demo, "EXPLAIN_COPY_COUNT", 1)
    stdout = cli("demo", "-o", tmp_path).stdout
    (row,) = read_rows(tmp_path / "explanations.csv")
    assert (row["prediction"], row["explained_class"]) == ("0", "referral") and float(row["strength"]) < 0.25
    assert "This eye is not referred" in stdout
    assert re.search(r"\d photographs a second", stdout)
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text(encoding="utf-8")
    labels = read_av(tmp_path / "vessels/retina.png")
    assert labels.shape == (1411, 1411) and all(0.01 < np.mean(labels == kind) < 0.1 for kind in (1, 2))


def test_the_demo_replaces_only_its_own_output(cli, tmp_path, monkeypatch, model, segmenter_model):
    monkeypatch.setattr(demo, "PREDICT_COPY_COUNT", 1)
    monkeypatch.setattr(demo, "EXPLAIN_COPY_COUNT", 1)
    (tmp_path / "report.html").write_text("the user's file")
    assert "--overwrite" in cli("demo", "-o", tmp_path, status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's file"]
    for overwrite in (True, False):
        demo.demo(tmp_path, model=model, segmenter=segmenter_model, overwrite=overwrite)
    assert "<html" in (tmp_path / "report.html").read_text(encoding="utf-8")
