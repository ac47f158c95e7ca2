"""Time the commands that `bench.commands` omits, as processes on small inputs: `python -m bench.other_commands`.

At this size nearly all the time is model_options-up, so the lower bound is the time to import the required libraries.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench.commands import run_python
from bench.lower_bounds import time_call
from hrvrl_fast.spec import ModelSpec, locate_model, require_classifier
from hrvrl_fast.tables.predictions import write_predictions
from tools.synthetic import draw_fundus, save_image, write_av_data

ROW_COUNT, PHOTO_COUNT = 2000, 30


def write_inputs(directory: Path) -> None:
    write_av_data(directory / "av", 4)
    for seed in range(PHOTO_COUNT):
        save_image(directory / "graded" / str(seed % 3) / f"{seed}.png", draw_fundus(seed, 512, 512)[0])
    random, spec = np.random.default_rng(0), require_classifier(ModelSpec.read(locate_model("dr-atto")), "dr-atto")
    probabilities = random.dirichlet(np.ones(len(spec.classes)), ROW_COUNT)
    labels = [random.choice(spec.classes, p=row) for row in probabilities]
    write_predictions(
        directory / "table.csv", spec, [f"{row}.jpg" for row in range(ROW_COUNT)], probabilities, labels=labels
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, model_options = Path(name), ["--size", "atto", "--init", "random", "--amp"]
        write_inputs(scratch)
        output = scratch / "output" / "result"
        cases = [
            ("torch, numba", ["doctor"]),
            ("torch, numba", ["demo", "-o", output]),
            ("numba", ["evaluate", scratch / "table.csv"]),
            ("numba, matplotlib.figure", ["evaluate", scratch / "table.csv", "-o", output]),
            ("scipy.optimize", ["calibrate", "dr-atto", scratch / "table.csv", "-o", output]),
            ("numba, skimage.morphology", ["sample", scratch / "av", "-o", output]),
            ("torch, numba", ["pretrain", scratch / "av", "-o", output, "--steps", 2, *model_options]),
            ("torch, numba", ["finetune", scratch / "graded", "-o", output, "--epochs", 1, *model_options]),
            (
                "torch, numba",
                ["study", "label-efficiency", scratch / "graded", "-o", output, "--frozen", *model_options],
            ),
            ("torch, onnxscript", ["export", "dr-atto", "-o", f"{output}.onnx"]),
        ]

        def run_command(arguments: list[object], cache: Path) -> None:
            run_python("-m", "hrvrl_fast", *arguments, NUMBA_CACHE_DIR=str(cache))
            shutil.rmtree(output.parent, ignore_errors=True)

        print("| Command | Cold, s | Warm, s | Imports, s |\n|---|--:|--:|--:|")
        for index, (libraries, arguments) in enumerate(cases):
            cold, warm = (time_call(partial(run_command, arguments, scratch / f"numba-{index}")) for _ in range(2))
            import_seconds = time_call(partial(run_python, "-c", f"import {libraries}"))
            title = arguments[0] + " -o" * (arguments[0] == "evaluate" and "-o" in arguments)
            print(f"| {title} | {cold:.1f} | {warm:.1f} | {import_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
