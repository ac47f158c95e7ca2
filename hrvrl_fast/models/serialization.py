"""Saving and loading model directories: `config.json` and `model.safetensors`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.network import Network
from hrvrl_fast.runtime.files import require_empty_directory, write_atomically
from hrvrl_fast.spec import WEIGHTS_FILE, ModelSpec


def save_model(network: Network, directory: Path, half: bool = False) -> None:
    """Write `network` to `directory` atomically. `half` stores the matrices outside the head in fp16.

    Raises:
        HrvrlError: If `directory` exists and is not empty.
    """
    require_empty_directory(directory)
    tensors = {
        name: (tensor.half() if half and tensor.ndim > 1 and not name.startswith("head.") else tensor).contiguous()
        for name, tensor in network.state_dict().items()
    }
    with write_atomically(directory) as temporary:
        network.spec.write(temporary)
        (temporary / WEIGHTS_FILE).write_bytes(save(tensors))


def load_model(directory: Path) -> Network:
    """Load the model in `directory` on the CPU, in fp32 and in evaluation mode.

    Raises:
        HrvrlError: If a file is missing or damaged.
    """
    spec, path = ModelSpec.read(directory), directory / WEIGHTS_FILE
    if not path.is_file():
        raise HrvrlError(f"{path}: missing; use the model directory that training or `hrvrl-fast import` wrote")
    with torch.device("meta"):  # skips random initialisation, and leaves the random generator unchanged
        network = Network(spec)
    try:
        load_weights(network, load_file(path), path)
    except SafetensorError as error:
        raise HrvrlError(f"{path}: truncated or damaged ({error}); copy the model again") from error
    return network.eval()


def load_weights(module: nn.Module, state: Mapping[str, Tensor], source: Path | str) -> None:
    """Assign copies of the tensors in `state` to `module`.

    Raises:
        HrvrlError: Naming `source` and the first tensor that is missing, unexpected, misshapen or not finite.
    """
    expected = module.state_dict()
    for name in sorted(expected.keys() | state.keys()):
        if name not in state or name not in expected:
            problem = "is missing" if name in expected else "is unexpected"
        elif state[name].shape != expected[name].shape:
            problem = f"has the shape {list(state[name].shape)}, not {list(expected[name].shape)}"
        elif not state[name].sum(dtype=torch.float32).isfinite():
            problem = "is not finite"
        else:
            continue
        raise HrvrlError(f"{source}: the weights do not fit the model: {name} {problem}")
    module.load_state_dict({name: state[name].to(expected[name].dtype, copy=True) for name in expected}, assign=True)
