"""Converting state dicts from timm's layout and from the checkpoints of HRVRL's authors."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

StateDict = Mapping[str, Tensor]

# (pattern, replacement) rules, applied in order. Only keys that then start with `encoder.` or `head.` are loaded.
_TIMM_KEY_RULES = [
    (r"^stem\.0", "encoder.stem.conv"),
    (r"^stem\.1", "encoder.stem.norm"),
    (r"^(stages\.[012]\.)", r"encoder.\1"),
    (r"downsample\.0", "downsample.norm"),
    (r"downsample\.1", "downsample.conv"),
    ("conv_dw", "depthwise"),
    (r"mlp\.fc1", "expand"),
    (r"mlp\.fc2", "project"),
    ("gamma", "scale"),
    (r"^head\.", ""),
]
_HRVRL_KEY_RULES = [  # `sn_unet` is torchvision's `features`
    (r"^(module\.)?(_orig_mod\.)?", ""),
    (r"^sn_unet\.0\.0", "encoder.stem.conv"),
    (r"^sn_unet\.0\.1", "encoder.stem.norm"),
    *[(rf"^sn_unet\.{2 * stage + 1}\.", f"encoder.stages.{stage}.blocks.") for stage in range(3)],
    *[(rf"^sn_unet\.{2 * stage}\.0", f"encoder.stages.{stage}.downsample.norm") for stage in (1, 2)],
    *[(rf"^sn_unet\.{2 * stage}\.1", f"encoder.stages.{stage}.downsample.conv") for stage in (1, 2)],
    (r"block\.0", "depthwise"),
    (r"block\.2", "norm"),
    (r"block\.3", "expand"),
    (r"block\.5", "project"),
    ("layer_scale", "scale"),
    (r"^head\.0\.", "head.norm."),
    (r"^head\.2\.", "head.hidden."),
    (r"^head\.3\.", "head.batch_norm."),
    (r"^head\.5\.", "head.out."),
]


def _rename_keys(state: StateDict, rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if name.endswith(("scale", "expand.weight", "project.weight")):  # the source may add axes of size 1
            tensor = tensor.squeeze()
        renamed[name] = tensor
    return renamed


def _select_by_prefix(prefix: str, state: StateDict) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def convert_timm_weights(state: StateDict) -> dict[str, Tensor]:
    """Convert the `state` dict of a timm ConvNeXt to a state dict of `Encoder`."""
    return _select_by_prefix("encoder.", _rename_keys(state, _TIMM_KEY_RULES))


def convert_hrvrl_weights(state: StateDict) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Convert the `state` dict of an HRVRL model to state dicts of `Encoder` and `MlpHead`. Either may be empty."""
    state = _rename_keys(state, _HRVRL_KEY_RULES)
    head = _select_by_prefix("head.", state)
    return _select_by_prefix("encoder.", state), head if "out.weight" in head else {}  # else a projection head
