"""Loading the training checkpoints of HRVRL's authors, without running code from them.

A checkpoint holds the state dict under `model`, the optimiser's state, and the training script's options under `args`.
"""

import argparse
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.conversion import StateDict, convert_hrvrl_weights
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_weights
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import STRIDE, ClassifierSpec, Framing, ModelSpec

PADDED_DATA_MARKER = "APT"  # the authors pad the photographs of any data set with this in its path, such as APTOS

# What NumPy 1 and 2 pickle a scalar or an array with. The authors' stage 1 stores its learning rates as NumPy scalars.
_NUMPY_GLOBALS = [
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


class _DiscardedValue:
    """What NumPy values are unpickled as. None is needed, so the file's bytes never reach NumPy's constructors."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def import_checkpoint(
    path: Path, classes: Sequence[str] | None = None, framing: Framing | None = None, input_size: int | None = None
) -> Network:
    """Load the encoder and, if present, the classifier of the checkpoint at `path`. See `jobs.import_model`."""
    state, options = _read_checkpoint(path)
    encoder, head = convert_hrvrl_weights(state)
    if not encoder:
        raise HrvrlError(f"{path}: not an HRVRL checkpoint (it has no `sn_unet` weights)")
    classifier = None
    if head:
        class_count = len(head["out.weight"])
        names = tuple(classes or map(str, range(class_count)))
        if not 2 <= len(names) == len(set(names) - {""}) == class_count:
            raise HrvrlError(f"{path}: its classifier has {class_count} outputs; give as many distinct --classes")
        classifier = ClassifierSpec(names, "mlp", *_resolve_preprocessing(path, options, framing, input_size))
    elif classes or input_size:
        raise HrvrlError(f"{path}: has no classifier; omit {'--classes' if classes else '--input-size'}")
    network = Network(ModelSpec("tiny", classifier, origin={"imported": path.name}))
    load_weights(network.encoder, encoder, path)
    if network.head is not None:
        load_weights(network.head, head, path)
    return network.eval()


def _resolve_preprocessing(
    path: Path, options: dict[str, Any], framing: Framing | None, input_size: int | None
) -> tuple[Framing, int]:
    """Take each setting from its argument, else from the saved `options`, else from the paper."""

    def resolve_setting(flag: str, requested: Any, saved: Any, default: Any) -> Any:
        if requested is None and saved is None:
            log.warning(
                "%s: does not record %s, so the paper's %s is used; set it if that is wrong", path, flag, default
            )
        elif None not in (requested, saved) and requested != saved:
            log.warning("%s: was trained with %s %s, but %s is used as requested", path, flag, saved, requested)
        return next(value for value in (requested, saved, default) if value is not None)

    data_path = options.get("data_path")
    saved_framing = ("pad" if PADDED_DATA_MARKER in data_path else "center") if isinstance(data_path, str) else None
    size = resolve_setting("--input-size", input_size, options.get("input_size"), ClassifierSpec.input_size)
    if not isinstance(size, int) or size <= 0 or size % STRIDE:
        raise HrvrlError(f"{path}: the input size {size!r:.40} is not a multiple of {STRIDE}; set --input-size to one")
    return resolve_setting("--framing", framing, saved_framing, "center"), size


def _read_checkpoint(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Return the state dict and the saved options. Only tensors, containers and `argparse.Namespace` are created."""
    allowed: list[Any] = [argparse.Namespace, *((_DiscardedValue, name) for name in _NUMPY_GLOBALS)]
    try:
        with torch.serialization.safe_globals(allowed), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "not a checkpoint of tensors and plain settings, and loading more could run code from it"
        raise HrvrlError(f"{path}: {problem}; save only its state dict") from error
    except (PermissionError, FileNotFoundError, IsADirectoryError):
        raise
    except Exception as error:  # the unpickler raises many exception types on damaged bytes
        raise HrvrlError(f"{path}: truncated, or not a PyTorch checkpoint; download it again") from error
    state = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise HrvrlError(f"{path}: has no state dict, at the top level or under the key `model`")
    options = vars(args) if isinstance(args := content.get("args"), argparse.Namespace) else args
    tensors = {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, options if isinstance(options, dict) else {}
