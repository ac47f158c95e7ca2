"""Check that `pretrain`, killed at random moments and resumed each time, gives the weights of an uninterrupted run.

Run `python -m tools.kill_check`. It trains on synthetic photographs, and writes a checkpoint at every step, so that
many kills occur during a write.
"""

import multiprocessing
import random
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from hrvrl_fast.jobs.pretrain import PretrainOptions, pretrain
from hrvrl_fast.runtime.files import read_json
from hrvrl_fast.spec import RUN_FILE, WEIGHTS_FILE
from hrvrl_fast.training.checkpoints import CHECKPOINT_FILE
from hrvrl_fast.training.pretraining_recipes import RECIPES, Recipe
from hrvrl_fast.training.settings import Runtime
from tools.synthetic import write_av_data

MAX_KILL_DELAY = 2.0  # in multiples of the interval between two checkpoints


def create_small_recipe(name: str = "default") -> Recipe:
    """Return the recipe `name` with small views and batches, for fast checks of the training loop."""
    recipe = RECIPES[name]
    return replace(
        recipe,
        contrastive=replace(recipe.contrastive, view_size=32, batch_size=2),
        segmentation=replace(recipe.segmentation, view_size=64, batch_size=2),
        segmenter=replace(recipe.segmenter, fundus_width=256),
        augmentation=replace(recipe.augmentation, spotted=0),  # the synthetic lesions would cover such small patches
    )


def run_pretraining(data: Path, run: Path, steps: int) -> None:
    """Use the paper's recipe, which has the most state to restore: drop path and the context stream."""
    options = PretrainOptions(size="atto", init="random", recipe=create_small_recipe("paper"), steps=steps)
    pretrain([data], run, options, Runtime("cpu", amp=True, checkpoint_steps=1))


def _wait_for_checkpoint(run: Path, process) -> float:
    """Wait until the process has written a checkpoint or exited, and return `time.monotonic()`."""

    def get_checkpoint_times():
        paths = [run / stage / CHECKPOINT_FILE for stage in ("contrastive", "segmentation")]
        try:
            return [path.stat().st_mtime_ns for path in paths if path.exists()]
        except FileNotFoundError:  # the run is finishing
            return None

    before = get_checkpoint_times()
    while process.is_alive() and get_checkpoint_times() == before:
        time.sleep(0.005)
    return time.monotonic()


def run_kill_check(data: Path, directory: Path, kills: int, seed: int = 0) -> int:
    """Kill and resume a run up to `kills` times, and return the number of kills before it finished.

    Raises RuntimeError if training fails, or if the weights differ in any byte from an uninterrupted run's.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hrvrl_fast.jobs.pretrain", "torch._dynamo"])
    generator, steps, run = random.Random(seed), 2 * kills + 2, directory / "killed"

    def start_training(run: Path):
        process = context.Process(target=run_pretraining, args=(data, run, steps))
        process.start()
        return process

    def train_to_completion(run: Path) -> None:
        process = start_training(run)
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{run}: training failed")

    train_to_completion(directory / "uninterrupted")
    kill_count = 0
    while kill_count < kills:
        process = start_training(run)
        first, second = (_wait_for_checkpoint(run, process) for _ in range(2))
        time.sleep(generator.uniform(0, MAX_KILL_DELAY) * min(second - first, 1))
        process.kill()
        process.join()
        if process.exitcode > 0:
            raise RuntimeError(f"{run}: could not resume after {kill_count} kills")
        if read_json(run / RUN_FILE)["finished"]:
            break
        kill_count += 1
    else:
        train_to_completion(run)
    for model in ("stage1", "model"):
        if (run / model / WEIGHTS_FILE).read_bytes() != (
            directory / "uninterrupted" / model / WEIGHTS_FILE
        ).read_bytes():
            raise RuntimeError(f"{run / model}: differs from the uninterrupted run's")
    return kill_count


@click.command()
@click.option("--kills", default=20, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kills: int, seed: int) -> None:
    """Send SIGKILL to a pretraining run at random moments, and compare its weights with an uninterrupted run's."""
    with TemporaryDirectory() as directory:
        kill_count = run_kill_check(write_av_data(Path(directory) / "av", 3), Path(directory), kills, seed)
    click.echo(f"Killed {kill_count} times; both stages produced the same weights as the uninterrupted run.")


if __name__ == "__main__":
    main()
