"""Inference and the losses, beside their peers."""

from dataclasses import replace

from bench import loss_benchmarks, network_benchmarks
from bench.gpu.report import GPU, IS_DRY_RUN, SIZE, Report
from hrvrl_fast.engines.pytorch.backends import EagerBackend
from hrvrl_fast.engines.pytorch.gpu import create_gpu_backend
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.autotune.case import RandomInputs
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import ExecutionPlan

SIDE = 64 if IS_DRY_RUN else 512


def time_forward(report: Report, batch: int) -> None:
    """The inputs are on the device, as the peers' are. The engine's row adds both copies and every class's map."""
    benchmark = network_benchmarks.create_forward_benchmark(SIZE, batch, SIDE, compiling=not IS_DRY_RUN)
    network, photos = (
        load_model(network_benchmarks.get_our_model(SIZE, SIDE)).to(GPU),
        RandomInputs(GPU).draw_bytes(batch, SIDE, SIDE, 3),
    )
    encoder = network.encoder.requires_grad_(False)
    head = network.head.requires_grad_(False)
    backend = (
        EagerBackend(encoder, DTYPES["fp32"])
        if IS_DRY_RUN
        else create_gpu_backend(
            encoder, "fp16", GPU, photos.shape[:3], ExecutionPlan(str(GPU), "fp16", "auto", batch, cuda_graphs=True)
        )
    )
    ours = {
        "ours": lambda: head(encoder.pool_features(backend(photos, None, (WHOLE,)))),
        "our engine, host to host": benchmark.ours["ours"],
    }
    benchmark = replace(benchmark, ours=ours, rounds=20, targets=benchmark.targets if batch > 1 else {})
    report.run_benchmark(benchmark)
    if batch == 1:
        report.add_note(
            f"one photograph takes {benchmark.get_rows()[0].ms_per_item:.2f} ms; the target on an H100 is 1 ms"
        )


def time_explain(report: Report) -> None:
    benchmark = network_benchmarks.create_explain_benchmark(
        SIZE, 1 if IS_DRY_RUN else 18, 2 * SIDE if IS_DRY_RUN else SIDE, compiling=not IS_DRY_RUN
    )
    report.run_benchmark(benchmark)
    report.add_note(
        f"{1e3 / benchmark.get_rows()[0].ms_per_item:,.0f} photographs a second; the target on an H100 is 1,000"
    )
    if "Captum + Grad-CAM" not in benchmark.peers:
        report.add_note("the usual pipelines were left out: they need captum and grad-cam")


def time_losses(report: Report) -> None:
    for benchmark in loss_benchmarks.create_loss_benchmarks(small=IS_DRY_RUN):
        report.run_benchmark(benchmark)
