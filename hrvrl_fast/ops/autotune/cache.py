"""The autotuner's results for a device, in one JSON file for each case."""

import contextlib
import functools
import hashlib
import importlib.metadata
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_cache_directory
from hrvrl_fast.runtime.files import read_json, write_json

EAGER = "eager"


@dataclass(frozen=True)
class AutotuneResult:
    case: str
    best: str  # a kernel's name, or EAGER
    milliseconds: dict[str, float]  # of the eager implementation, and of each kernel that matched the reference
    rejected: dict[str, str]  # the reason for each other kernel

    def __str__(self) -> str:
        details = [f"{name} {value:.3g} ms" for name, value in self.milliseconds.items()]
        return f"{self.best} ({'; '.join(details + [' '.join(item) for item in self.rejected.items()])})"


@functools.cache
def _hash_sources() -> str:
    """Hash every file of `ops`, which holds the kernels, their references and their cases."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def get_autotune_directory(device: torch.device) -> Path:
    """Return the results' directory, which depends on the device's name, the library versions and the sources."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = name, str(torch.__version__), torch.version.cuda, importlib.metadata.version("triton"), _hash_sources()
    return get_cache_directory() / "gpu" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _get_result_path(device: torch.device, case_name: str) -> Path:
    return get_autotune_directory(device) / f"{case_name.replace(' ', '-')}.json"


def _read_result(path: Path) -> AutotuneResult | None:
    with contextlib.suppress(OSError, HrvrlError, TypeError):  # a missing or corrupt file only repeats the autotuning
        return AutotuneResult(**read_json(path))
    return None


def load_cached(device: torch.device, case_name: str) -> AutotuneResult | None:
    return _read_result(_get_result_path(device, case_name))


def load_all_cached(device: torch.device) -> list[AutotuneResult]:
    return list(filter(None, map(_read_result, sorted(get_autotune_directory(device).glob("[!.]*.json")))))


def save_cached(device: torch.device, result: AutotuneResult) -> None:
    with contextlib.suppress(OSError):  # a read-only home directory, or another process writing the same result
        write_json(_get_result_path(device, result.case), asdict(result))
