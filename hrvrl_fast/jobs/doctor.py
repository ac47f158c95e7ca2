"""The `doctor` job. It also runs where PyTorch is not installed."""

import importlib.metadata
import importlib.util
import platform

from hrvrl_fast import __version__
from hrvrl_fast.engines.tensorrt import packages
from hrvrl_fast.errors import HrvrlError

LIBRARIES = ("torch", "triton", "numba", "numpy", "onnxruntime")


def collect_diagnostics(device: str = "auto", tune: bool = False) -> dict[str, dict[str, str]]:
    """Describe the versions, `device` and each backend, as {section: {label: text}}. `tune` first reruns autotuning.

    Raises:
        HrvrlError: If `device` is unavailable, or `tune` is set and there is no GPU kernel to tune.
    """
    versions = {"hrvrl-fast": __version__, "Python": platform.python_version(), "system": platform.platform()}
    for library in LIBRARIES:
        versions[library] = next((d.version for d in importlib.metadata.distributions(name=library)), "not installed")
    report = {"Versions": versions}
    if importlib.util.find_spec("torch"):
        from hrvrl_fast.engines.pytorch import gpu_status
        from hrvrl_fast.ops.cpu import features

        if tune:
            gpu_status.autotune_encoder(device)
        report |= gpu_status.describe_device(device) | {"CPU kernels": features.describe_features()}
    elif tune:
        raise HrvrlError("there is no GPU kernel to tune: PyTorch is not installed")
    else:
        report["Device"] = {
            "PyTorch engine": "off: PyTorch is not installed, so only export and build-trt directories run"
        }
    return report | {"TensorRT (optional)": packages.describe_packages()}
