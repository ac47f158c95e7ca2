"""A model's stored int8 calibration: a gzip-compressed safetensors file beside its weights.

One digest covers the file's tensors, the model's weights and its preprocessing, so a damaged, edited or foreign file is
never used. The tensors have no CPU-specific layout.
"""

import hashlib
import zlib
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from hrvrl_fast.models.network import Network
from hrvrl_fast.ops.cpu.quantization import QuantizedLayer
from hrvrl_fast.runtime.files import write_atomically
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import DEPTHS

FORMAT_VERSION = 1  # part of the digest: change it with the meaning of any tensor
VERIFICATION_KEYS = {False: "verification.whole", True: "verification.masked"}
GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Verification:
    """int8 is within tolerance between these temperatures, if the first `fp32_block_count` blocks stay in fp32."""

    fp32_block_count: int
    min_temperature: float
    max_temperature: float


@dataclass(frozen=True)
class Int8Calibration:
    """Quantised `layers`, and their `verifications` by whether a job has masked inputs. A failed one is absent."""

    layers: list[QuantizedLayer]
    verifications: dict[bool, Verification]


def _compute_digest(network: Network, tensors: dict[str, Tensor]) -> Tensor:
    digest = hashlib.sha256(repr((FORMAT_VERSION, network.spec.framing, network.spec.input_size)).encode())
    for name, tensor in sorted((network.state_dict() | tensors).items()):
        digest.update(repr((name, list(tensor.shape), str(tensor.dtype))).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def write_calibration(path: Path, network: Network, calibration: Int8Calibration) -> None:
    """Write the `calibration` of `network`, which is on the CPU, to `path` atomically."""
    tensors = {
        f"layers.{index}.{name}": tensor.contiguous()
        for index, layer in enumerate(calibration.layers)
        for name, tensor in vars(layer).items()
    }
    for is_masked, verification in calibration.verifications.items():
        tensors[VERIFICATION_KEYS[is_masked]] = torch.tensor(astuple(verification), dtype=torch.float64)
    content = save(tensors | {"sha256": _compute_digest(network, tensors)})
    compressor = zlib.compressobj(wbits=GZIP_WINDOW_BITS, strategy=zlib.Z_RLE)  # the only repetition is runs of zeros
    with write_atomically(path) as temporary:
        temporary.write_bytes(compressor.compress(content) + compressor.flush())


def read_calibration(path: Path, network: Network) -> Int8Calibration | None:
    """Read the calibration of `network` from `path`. Warns and returns None if the file cannot be used."""
    try:
        tensors = load(zlib.decompress(path.read_bytes(), GZIP_WINDOW_BITS))
    except (OSError, zlib.error, SafetensorError) as error:
        log.warning("%s: is ignored, since it is damaged or unreadable (%s); copy the model again", path, error)
        return None
    if tensors.pop("sha256", torch.empty(0)).tolist() != _compute_digest(network, tensors).tolist():
        log.warning("%s: is ignored, since it was made for another model; run `hrvrl-fast calibrate --photos`", path)
        return None
    layers = [
        QuantizedLayer(*(tensors[f"layers.{index}.{field.name}"] for field in fields(QuantizedLayer)))
        for index in range(2 * sum(DEPTHS[network.spec.size]))
    ]
    stored = {is_masked: tensors[key].tolist() for is_masked, key in VERIFICATION_KEYS.items() if key in tensors}
    return Int8Calibration(layers, {key: Verification(int(count), *bounds) for key, (count, *bounds) in stored.items()})
