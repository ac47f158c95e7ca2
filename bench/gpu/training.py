"""Training steps: with and without the kernels and CUDA graphs, beside the peers, and projected to the paper's run."""

import functools
import itertools
import time
from dataclasses import replace
from unittest import mock

import torch
from torch._dynamo.utils import counters

from bench import network_benchmarks, peers
from bench.gpu.report import GPU, IS_DRY_RUN, SIZE, Report, Workload
from bench.harness import Benchmark
from hrvrl_fast.data.masks import find_av_pairs
from hrvrl_fast.ops import backends
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.spec import ModelSpec
from hrvrl_fast.training.contrastive import ContrastiveTask
from hrvrl_fast.training.loop import prefetch_batches
from hrvrl_fast.training.plan import TrainingPlan, create_training_plan
from hrvrl_fast.training.pretraining_recipes import RECIPES, Stage
from hrvrl_fast.training.segmentation import SegmentationTask
from hrvrl_fast.training.settings import Runtime
from hrvrl_fast.training.stepper import Stepper
from tools.fake_training import create_task, write_dataset
from tools.random_weights import create_random_network
from tools.synthetic import write_av_data

PAPER = RECIPES["paper"]
PAPER_INSTANCES = 158_842  # per epoch; counting all as vascular makes the projection an upper bound
PEER_VIEWS = 64  # in a step of a peer: the authors' fp32 step would need 70 GB for the paper's 512
STEPS = 1 if IS_DRY_RUN else 8  # in a timing


@functools.cache
def _get_atlas() -> Atlas:
    directory = write_av_data(network_benchmarks.SCRATCH_DIRECTORY / "av", 2 if IS_DRY_RUN else 8)
    return Atlas.build(find_av_pairs([directory]), 256 if IS_DRY_RUN else 1024)


class TrainingRun:
    """Steps of a stage as the training loop takes them, with batches rendered ahead."""

    def __init__(self, stage: Stage, batch_size: int | None = None, compiled: bool = False) -> None:
        is_contrastive, settings = (
            stage is PAPER.contrastive,
            replace(stage.settings, rate=1e-4, warmup_steps=0, steps=10**6),
        )
        self.stage = replace(stage, settings=settings, batch_size=batch_size or stage.batch_size)
        if IS_DRY_RUN:
            self.stage = replace(self.stage, batch_size=2, view_size=32)
        network = create_random_network(ModelSpec(SIZE, segmenter=PAPER.segmenter))
        torch.manual_seed(0)
        if is_contrastive:
            task = ContrastiveTask(network.encoder, _get_atlas(), self.stage)
        else:
            task = SegmentationTask(network, _get_atlas(), self.stage, PAPER.augmentation)
        self.stepper = Stepper(task, settings, create_training_plan(Runtime(str(GPU), not IS_DRY_RUN, compiled)))
        self._batches = enumerate(prefetch_batches(task, range(settings.steps), pin=not IS_DRY_RUN))

    def __call__(self, steps: int = STEPS) -> None:
        for step, batch in itertools.islice(self._batches, steps):
            self.stepper(step, batch)

    def measure_step_seconds(self, batch: dict | None = None) -> float:
        """Time a step on the sampler's batches, or on `batch` repeatedly."""
        self(3)  # drains the prefetched batches
        self.stepper.pop_mean_metrics()  # waits for the device
        started = time.perf_counter()
        for step in range(3 * STEPS):
            self(1) if batch is None else self.stepper(step, batch)
        self.stepper.pop_mean_metrics()
        return (time.perf_counter() - started) / (3 * STEPS)

    def project_duration(self, report: Report, steps: float) -> None:
        _, batch = next(self._batches)
        with report.pause_other_parts():
            with_loading, without_loading = self.measure_step_seconds(), self.measure_step_seconds(batch)
        report.add_note(
            f"data wait: {max(1 - without_loading / with_loading, 0):.1%} of the time; the target is under 5%"
        )
        report.add_note(
            f"{steps:,.0f} steps of {1e3 * with_loading:.1f} ms would take {with_loading * steps / 3600:.2f} hours; "
            "the target for both stages together is 1 hour on an H100"
        )


def check_training_kernels(report: Report) -> None:
    def get_metrics(stage: Stage, backend: str) -> torch.Tensor:
        with mock.patch.object(backends, "DEFAULT_BACKEND", backend):
            run = TrainingRun(stage, batch_size=8)
            run(2 if IS_DRY_RUN else 5)
        return torch.stack(run.stepper.step_metrics)[:, [0, -1]]  # each step's loss, and its gradient's norm

    for name, stage in {"stage 1": PAPER.contrastive, "stage 2": PAPER.segmentation}.items():
        losses, norms = (get_metrics(stage, "triton") / get_metrics(stage, "reference") - 1).abs().amax(0)
        report.run_check(f"{name}: the loss at each step, with the kernels against without", losses.item, 0.03)
        report.run_check(f"{name}: the gradient's norm at each step", norms.item, 0.15)


def check_cuda_graphs(report: Report) -> None:
    """Compiled steps of tuning, with and without CUDA graphs. Graphs replay from the third step on."""
    data = write_dataset(network_benchmarks.SCRATCH_DIRECTORY / "cache", 16, 32 if IS_DRY_RUN else 512)
    plan = create_training_plan(Runtime(str(GPU), not IS_DRY_RUN, not IS_DRY_RUN))

    def create_run(uses_cuda_graphs: bool) -> tuple[Stepper, Workload]:
        torch.manual_seed(0)
        task, settings = create_task("tuning", "default", "atto", data, None, plan)
        with mock.patch.object(TrainingPlan, "should_use_cuda_graphs", return_value=uses_cuda_graphs):
            stepper = Stepper(task, settings, plan)

        def run_steps() -> None:
            with mock.patch.object(backends, "DEFAULT_BACKEND", "reference" if IS_DRY_RUN else "triton"):
                for step, batch in enumerate(prefetch_batches(task, range(4 * STEPS), pin=not IS_DRY_RUN)):
                    stepper(step, batch)

        return stepper, Workload("CUDA graphs" if uses_cuda_graphs else "no CUDA graphs", run_steps, 4 * STEPS)

    steppers, workloads = zip(create_run(True), create_run(False), strict=True)
    report.time_workloads("A compiled step of tuning, atto, 4 photographs", list(workloads))
    actual, expected = (torch.stack(stepper.step_metrics[:6])[:, [0, -1]] for stepper in steppers)
    losses, norms = (actual / expected - 1).abs().amax(0)
    report.run_check("the loss at each step, with CUDA graphs against without", losses.item, 0.03)
    report.run_check("the gradient's norm at each step", norms.item, 0.15)
    report.run_check("graphs that torch.compile skipped", lambda: counters["inductor"]["cudagraph_skips"], 0)


def time_contrastive_stage(report: Report) -> None:
    """Our time includes rendering the views. The peers get theirs on the device, and have a cheaper loss."""
    run = TrainingRun(PAPER.contrastive, compiled=not IS_DRY_RUN)
    run()
    run.project_duration(report, PAPER.contrastive.settings.steps * PAPER_INSTANCES / PAPER.contrastive.batch_size)
    views = run.stepper.task.create_batch(0)["views"]
    views = views.reshape(-1, *views.shape[2:])
    styles = {"authors'": "authors", "eager PyTorch": "eager"} | ({} if IS_DRY_RUN else {"torch.compile": "compiled"})

    def create_peer(style: str):
        peer_views = views[: PEER_VIEWS if style == "authors" else 2 * PEER_VIEWS]
        step = peers.create_training_step(
            network_benchmarks.get_peer_model(SIZE), peer_views, torch.zeros(len(peer_views), device=GPU).long(), style
        )
        return lambda: [step() for _ in range(STEPS * len(views) // len(peer_views))]

    benchmark = Benchmark(
        f"Stage 1, {SIZE}, an instance",
        {"ours": run},
        {name: create_peer(style) for name, style in styles.items()},
        items=STEPS * len(views) // 2,
        targets={"authors'": 4, "eager PyTorch": 1.3, "torch.compile": 1.3},
        flop=2 * 3 * network_benchmarks.count_forward_flop(SIZE, views.shape[1]),
        rounds=2,
    )
    report.run_benchmark(benchmark)


def time_segmentation_stage(report: Report) -> None:
    run = TrainingRun(PAPER.segmentation, compiled=not IS_DRY_RUN)
    run()
    run.project_duration(report, PAPER.segmentation.settings.steps)
