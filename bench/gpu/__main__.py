"""Run parts of the GPU check in this process. `tools/gpu_check.py` starts it."""

import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import triton

from bench.gpu import commands, correctness, speed, training
from bench.gpu.report import HARDWARE, IS_DRY_RUN, Report, format_exception
from hrvrl_fast.ops.autotune import tuner
from tools.ptx_emulation import install_ptx_emulation

PARTS = {
    "kernels-tiny": partial(correctness.check_kernels, size="tiny"),
    "kernels-atto": partial(correctness.check_kernels, size="atto"),
    "encoder": correctness.check_encoder,
    "offsets": correctness.check_large_offsets,
    "cuda-masking": correctness.check_cuda_masking,
    "resampling": correctness.check_resampling,
    "training-graphs": training.check_cuda_graphs,
    "training": training.check_training_kernels,
    "pretraining": training.time_contrastive_stage,
    "segmentation": training.time_segmentation_stage,
    "forward": partial(speed.time_forward, batch=2 if IS_DRY_RUN else 64),
    "latency": partial(speed.time_forward, batch=1),
    "explain": speed.time_explain,
    "losses": speed.time_losses,
    "pretrain-command": commands.time_pretrain,
    "finetune-command": commands.time_finetune,
    "predict-command": commands.time_predict,
    "explain-command": commands.time_explain_and_segment,
}


def main(device: str, csv_directory: str, *parts: str) -> None:
    report = Report(Path(csv_directory))
    install_ptx_emulation()
    tuner.measure_milliseconds = report.pause_other_parts()(tuner.measure_milliseconds)
    sys.modules["openvino"] = None  # a dry run leaves out the runtimes that are peers on a CPU only
    report.send_message("machine", {"device": HARDWARE, "torch": torch.__version__, "Triton": triton.__version__})
    for report.part in parts:
        if IS_DRY_RUN and device == "cuda":
            report.send_message("status", "failed: PyTorch finds no GPU; use --device cpu for a dry run")
            continue
        try:
            PARTS[report.part](report)
            report.send_message("status", "finished")
        except Exception as failure:
            traceback.print_exc()
            report.send_message("status", f"failed: {format_exception(failure)}")


main(*sys.argv[1:])
