import asyncio
import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tools import gpu_check
from tools.kernel_resources import ResourceUsage, get_kernel_names

ABSENT = ["platformdirs", "pydicom", "openpyxl", "captum", "pytorch_grad_cam", "umap"]  # on a bare GPU machine


def test_every_kernel_fits_three_architectures():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tools.kernel_resources", "--quick"]
    process = subprocess.run(command, env=environment, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    rows = [line.strip("| ").split(" | ") for line in process.stdout.splitlines()[2:]]
    assert {(row[0], row[2]) for row in rows} >= {
        (name, f"sm_{n}") for name in get_kernel_names() for n in (80, 89, 90)
    }
    assert len(get_kernel_names()) >= 14


def test_a_spill_or_too_much_shared_memory_does_not_fit():
    assert ResourceUsage("k", 90, 255, 0, 100 * 1024).fits
    assert not ResourceUsage("k", 89, 255, 0, 100 * 1024).fits
    assert not ResourceUsage("k", 90, 255, 8, 0).fits


def test_the_dry_run_finishes_every_part_without_optional_packages(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status = gpu_check.main(["--device", "cpu", "-o", str(tmp_path / "out"), "--seconds", "1500"])
    text, results = (tmp_path / "out/results.md").read_text(), json.loads((tmp_path / "out/results.json").read_text())
    assert status == 0, text
    assert "its times mean nothing" in text and "need captum" in text
    assert {name for name, part in results["parts"].items() if part["benchmarks"]} == {
        "forward", "latency", "explain", "pretraining", "losses", "resampling", "training-graphs",
        "pretrain-command", "finetune-command", "predict-command", "explain-command",
    }  # fmt: skip
    assert "DataLoader" in (tmp_path / "out/dry-run.csv").read_text()
    assert len(results["parts"]["training"]["checks"]) == 4
    with pytest.raises(SystemExit):
        gpu_check.main(["--device", "cpu", "-o", str(tmp_path / "out")])


TOY_PARTS = """
    import json, os, sys, time, psutil

    part, directory = sys.argv[2], sys.argv[1]
    def send_message(kind, value):
        print(json.dumps([part, kind, value]), flush=True)
    def wait_until(condition):
        while not condition():
            time.sleep(0.01)

    send_message("notes", str(os.getpid()))
    if part == "hangs":
        os.symlink(str(os.getpid()), directory + "/pid")
        time.sleep(600)
    if part == "wrong":
        send_message("checks", {"name": "kernel", "actual": "0.5", "limit": 0.1, "passed": False})
    if part in ("times", "crashes"):
        wait_until(lambda: os.path.islink(directory + "/pid"))
        print("pause", flush=True)
        input()
        wait_until(lambda: psutil.Process(int(os.readlink(directory + "/pid"))).status() == "stopped")
        if part == "crashes":
            os._exit(9)
        print("resume", flush=True)
    send_message("status", "finished")
"""


def test_the_runner_isolates_crashes_and_hangs_and_pauses_parts_for_a_timing(tmp_path):
    parts = ["hangs", "crashes", "times", "wrong"]
    results = gpu_check.Results(tmp_path, parts, "cuda")
    command = [sys.executable, "-c", textwrap.dedent(TOY_PARTS), str(tmp_path)]

    async def run_until_one_part_remains():
        runner = gpu_check.Runner(results, command, dict(os.environ), 4)
        run = asyncio.create_task(runner.run_parts([[part] for part in parts], 120))
        while not run.done() and sum(part["status"] == "not finished" for part in results.parts.values()) > 1:
            await asyncio.sleep(0.02)
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(run_until_one_part_remains())
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [part["status"] for part in saved["parts"].values()] == [
        "not finished: timed out; see hangs.log",
        "not finished: its process ended with status 9; see crashes.log",
        "finished",
        "finished",
    ]
    assert not saved["passed"] and "| kernel | 0.5 | 0.1 | NO |" in (tmp_path / "results.md").read_text()
    assert not psutil.pid_exists(int(saved["parts"]["hangs"]["notes"][0]))


def test_the_check_stops_at_its_deadline(tmp_path):
    results = gpu_check.Results(tmp_path, ["hangs"], "cuda")
    runner = gpu_check.Runner(results, [sys.executable, "-c", "import time; time.sleep(600)"], dict(os.environ), 1)
    asyncio.run(runner.run_parts([["hangs"]], 0.5))
    assert not results.passed and results.parts["hangs"]["status"].startswith("not finished")
