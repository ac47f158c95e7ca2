"""`load_encoder`. It imports torch only when it is called, so `from hrvrl_fast import *` works without it."""

from pathlib import Path
from typing import TYPE_CHECKING

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.spec import WIDTHS, ModelSpec, Size, locate_model

if TYPE_CHECKING:
    from hrvrl_fast.models.backbone import FundusEncoder


def load_encoder(
    model: str | Path, *, size: Size | None = None, drop_path: float = 0.0, fused: bool = True
) -> "FundusEncoder":
    """Load a model's encoder as a trainable `torch.nn.Module`, on the CPU, in fp32 and in evaluation mode.

    Args:
        model: A model directory, a finished run, a bundled name, "imagenet" or "random".
        size: "tiny" or "atto". None is the size of `model`, or "tiny" for "imagenet" and "random".
        drop_path: The stochastic depth rate in training mode, from 0 to below 1.
        fused: Whether to use the fused kernels. Second derivatives and `torch.func` need False.

    Returns:
        The encoder. Its `transform` converts a photograph to its input.

    Raises:
        HrvrlError: If `model` cannot be loaded or has another `size`, or an argument is out of range.
    """
    from hrvrl_fast.models.backbone import FundusEncoder, FundusTransform
    from hrvrl_fast.models.initialization import initialize_network

    if size not in (None, *WIDTHS):
        raise HrvrlError(f"size must be {' or '.join(map(repr, WIDTHS))}, but is {size!r}")
    if not 0 <= drop_path < 1:
        raise HrvrlError(f"drop_path must be at least 0 and below 1, but is {drop_path}")
    network = initialize_network(model, size)
    spec = network.spec if model in ("imagenet", "random") else ModelSpec.read(locate_model(model))
    network.encoder.set_drop_path(drop_path)
    return FundusEncoder(network.encoder, FundusTransform(spec.framing, spec.input_size), fused).eval()
