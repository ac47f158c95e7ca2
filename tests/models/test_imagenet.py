"""The default `--init imagenet`: the download, the cache and the error messages."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request

import huggingface_hub
import pytest
from huggingface_hub import constants

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.imagenet import HUB_WEIGHTS_FILE, IMAGENET_MODELS, fetch_weights
from tools.synthetic import write_av_data

MODEL = IMAGENET_MODELS["atto"]


def skip_if_hub_is_unreachable():
    try:
        urllib.request.urlopen(f"{constants.ENDPOINT}/api/models/{MODEL.repository}", timeout=20).close()
    except (urllib.error.URLError, TimeoutError) as error:
        pytest.skip(f"the Hugging Face hub is unreachable: {error}")


def test_default_pretrain_downloads_weights_into_an_empty_cache(tmp_path):
    skip_if_hub_is_unreachable()
    arguments = write_av_data(tmp_path / "av", 2), "-o", tmp_path / "run", "--size=atto", "--steps=1"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "hrvrl_fast", "pretrain", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "run/model/config.json").read_text())["origin"]["init"] == MODEL.repository
    assert [path.name for path in (tmp_path / "hub").glob("*/snapshots/*/*")] == [HUB_WEIGHTS_FILE]


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    directory = tmp_path / f"models--{MODEL.repository.replace('/', '--')}" / "snapshots" / MODEL.revision
    directory.mkdir(parents=True)
    return directory


def test_cached_weights_need_no_request(snapshot_directory, monkeypatch):
    (snapshot_directory / HUB_WEIGHTS_FILE).touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("contacted the hub"))
    assert fetch_weights(MODEL) == snapshot_directory / HUB_WEIGHTS_FILE


@pytest.mark.parametrize("error", [OSError("no route"), RuntimeError("peer closed\nthe connection"), OverflowError()])
def test_download_error_becomes_one_line(snapshot_directory, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    with pytest.raises(HrvrlError, match=rf"\A[^\n]*cannot download[^\n]*{type(error).__name__}[^\n]*--init[^\n]*\Z"):
        fetch_weights(MODEL)


def test_snapshot_without_weights_is_an_error(snapshot_directory, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot_directory))
    with pytest.raises(HrvrlError, match="cannot download"):
        fetch_weights(MODEL)
