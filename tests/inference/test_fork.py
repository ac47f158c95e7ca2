"""A `Screener` in a forked child, as under a pre-forking server."""

import os
import subprocess
import sys

import pytest

from hrvrl_fast import HrvrlError, Screener

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")

PROGRAM = """
import multiprocessing, sys, torch
from hrvrl_fast import HrvrlError, Screener
torch.set_num_threads(2)
model, photo = sys.argv[1:]
screener = Screener(model, "cpu", "fp32")
def predict_photos(screener):  # in eager PyTorch, and then on the fused kernels
    return [next(screener.predict(photos)).probabilities for photos in (photo, iter([photo]))]
expected, begun = predict_photos(screener), screener.predict(iter([photo] * 99))
next(begun)
def check_child():
    assert predict_photos(screener) == predict_photos(Screener(model, "cpu", "fp32")) == expected
    assert torch.get_num_threads() == 2
    try:
        list(begun)
    except HrvrlError as error:
        print(error, flush=True)
child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
with screener._engine._lock:  # as if another thread were in a call
    child.start()
child.join(200)
assert child.exitcode == 0 and predict_photos(screener) == expected
"""


def test_screener_works_in_a_forked_child(model, photos):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, model, photos[0]], text=True)
    assert "begun before a fork" in output


def test_gpu_screener_in_a_forked_child_names_the_fix(model, photos, monkeypatch):
    screener = Screener(model, "cpu")
    screener._engine.device_name = "cuda:0"
    monkeypatch.setattr(os, "getpid", lambda: 1 << 30)
    with pytest.raises(HrvrlError, match="create the Screener in each worker"):
        next(screener.predict(photos[0]))
