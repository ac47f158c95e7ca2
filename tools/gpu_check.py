"""Check and time every GPU path, from a bare checkout and offline, in under nine minutes.

    python tools/gpu_check.py -o gpu-check
    python tools/gpu_check.py -o gpu-check --parts forward losses --seconds 900
    python tools/gpu_check.py -o dry-run --device cpu     tiny sizes under Triton's interpreter; its times mean nothing

results.json, results.md and bench/results/<GPU name>.csv are rewritten after every result. Each part runs in its own
process, so that a crash or a hang affects only that part. The parts compile in parallel, and while one takes a timing
the others are paused.
The exit status is 1 if a check failed or a part did not finish. A missed speed target is reported, and is no failure.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Those that compile longest start first.
PARTS = (
    "forward", "pretraining", "training-graphs", "explain", "latency", "kernels-tiny", "kernels-atto", "segmentation",
    "training", "finetune-command", "pretrain-command", "explain-command", "encoder", "resampling", "losses", "offsets",
    "cuda-masking", "predict-command",
)  # fmt: skip
PAUSE_TIMEOUT = 90  # seconds for which one part may keep the others paused


class Results:
    def __init__(self, directory: Path, parts: list[str], device: str) -> None:
        self.directory, self.device = directory, device
        self.parts = {part: {"status": "not finished", "checks": [], "benchmarks": [], "notes": []} for part in parts}
        self.machine: dict[str, str] = {}
        self.write_files()

    def add_message(self, part: str, kind: str, value) -> None:
        if kind == "machine":
            self.machine = value
        elif kind == "status":
            self.parts[part]["status"] = value
            print(f"{part}: {value}", file=sys.stderr, flush=True)
        else:
            self.parts[part][kind].append(value)
        self.write_files()

    @property
    def passed(self) -> bool:
        return all(
            part["status"] == "finished" and all(check["passed"] for check in part["checks"])
            for part in self.parts.values()
        )

    def write_files(self) -> None:
        summary = {"device": self.device, "passed": self.passed, "machine": self.machine, "parts": self.parts}
        for name, text in {"results.json": json.dumps(summary, indent=2), "results.md": self.format_markdown()}.items():
            temporary = self.directory / f".{name}"
            temporary.write_text(text + "\n", encoding="utf-8")
            temporary.replace(self.directory / name)

    def format_markdown(self) -> str:
        title = "GPU check" if self.device == "cuda" else "Dry run of the GPU check, on a CPU: its times mean nothing"
        blocks = [f"# {title}", "Passed." if self.passed else "NOT passed."]
        blocks.append("\n".join(f"- {label}: {text}" for label, text in self.machine.items()))
        for name, part in self.parts.items():
            blocks += [f"## {name}: {part['status']}", *(benchmark["table"] for benchmark in part["benchmarks"])]
            rows = [
                f"| {check['name']} | {check['actual']} | {check['limit']:.2g} | {'yes' if check['passed'] else 'NO'} |"
                for check in part["checks"]
            ]
            blocks.append("\n".join(rows and ["| Check | Error | Limit | Passed |", "|---|--:|--:|---|", *rows]))
            blocks.append("\n".join(f"- {note}" for note in part["notes"]))
        return "\n\n".join(filter(None, blocks))


def signal_groups(groups: set[int], signal_number: signal.Signals) -> None:
    """Signal the process groups of some parts, which hold their compilers' workers too."""
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal_number)


class Runner:
    """A part writes a JSON line for each result. Before a timing it writes `pause`, and waits for a line."""

    def __init__(self, results: Results, command: list[str], environment: dict[str, str], jobs: int) -> None:
        self.results, self.command, self.environment = results, command, environment
        self.slots, self.pause_lock = asyncio.Semaphore(jobs), asyncio.Lock()
        self.running: set[int] = set()

    async def run_parts(self, groups: list[list[str]], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for group in groups:
                    tasks.create_task(self._run_process(group))

    async def _run_process(self, parts: list[str]) -> None:
        log, pipe, outcome = self.results.directory / f"{parts[0]}.log", asyncio.subprocess.PIPE, "timed out"
        async with self.slots:
            async with self.pause_lock:
                with log.open("wb") as errors:
                    streams = {"stdin": pipe, "stdout": pipe, "stderr": errors}
                    process = await asyncio.create_subprocess_exec(
                        *self.command, *parts, cwd=ROOT, env=self.environment, start_new_session=True, **streams
                    )
                self.running.add(process.pid)
            try:
                await self._read_messages(process)
                outcome = f"its process ended with status {await process.wait()}"
            except TimeoutError:
                outcome = "hung while timing"
            finally:
                signal_groups({process.pid}, signal.SIGKILL)
                self.running.remove(process.pid)
                await process.wait()
                for part in parts:
                    if self.results.parts[part]["status"] == "not finished":
                        self.results.add_message(part, "status", f"not finished: {outcome}; see {log.name}")

    async def _read_messages(self, process: asyncio.subprocess.Process) -> None:
        async for line in process.stdout:
            if line != b"pause\n":
                self.results.add_message(*json.loads(line))
                continue
            async with self.pause_lock:
                signal_groups(self.running - {process.pid}, signal.SIGSTOP)
                try:
                    process.stdin.write(b"go\n")
                    async with asyncio.timeout(PAUSE_TIMEOUT):
                        while (line := await process.stdout.readline()) not in (b"resume\n", b""):
                            self.results.add_message(*json.loads(line))
                finally:
                    signal_groups(self.running, signal.SIGCONT)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--seconds", type=float, default=520, help="when to stop the remaining parts (520)")
    parser.add_argument("--jobs", type=int, default=12, help="parts at once (12); allow 6 GB of GPU memory for each")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if (options.output / "results.json").exists():
        parser.error(f"{options.output} already holds results; choose another output or remove it")
    options.output.mkdir(parents=True, exist_ok=True)
    parts, is_dry_run = [part for part in PARTS if part in options.parts], options.device == "cpu"
    results = Results(options.output.resolve(), parts, options.device)
    with tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"HRVRL_FAST_CACHE": temporary, "HRVRL_FAST_BACKEND": "auto", "HF_HUB_OFFLINE": "1"}
        environment |= (
            {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if is_dry_run else {"TRITON_INTERPRET": "0"}
        )
        csv_directory = results.directory if is_dry_run else ROOT / "bench" / "results"
        command = [sys.executable, "-m", "bench.gpu", options.device, str(csv_directory)]
        runner = Runner(results, command, environment, options.jobs)
        asyncio.run(runner.run_parts([parts] if is_dry_run else [[part] for part in parts], options.seconds))
    print(results.format_markdown())
    return int(not results.passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # leave no part paused behind
    sys.exit(main())
