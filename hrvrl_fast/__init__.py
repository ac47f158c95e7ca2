"""Pretrain, fine-tune and explain HRVRL, a small foundation model for colour fundus photographs."""

import importlib
from typing import TYPE_CHECKING, Any

from hrvrl_fast.errors import HrvrlError

if TYPE_CHECKING:
    from hrvrl_fast.inference.explanation import Explanation
    from hrvrl_fast.inference.results import Embedding, Prediction, Segmentation
    from hrvrl_fast.inference.screener import Screener
    from hrvrl_fast.inference.segmenter import Segmenter
    from hrvrl_fast.models.pretrained import load_encoder

__version__ = "0.1.0"
__all__ = [
    "Embedding",
    "Explanation",
    "HrvrlError",
    "Prediction",
    "Screener",
    "Segmentation",
    "Segmenter",
    "load_encoder",
]
_MODULES = {
    "Explanation": "inference.explanation",
    "Screener": "inference.screener",
    "Segmenter": "inference.segmenter",
    "load_encoder": "models.pretrained",
}


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that importing the package loads no other library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'inference.results')}"), name)
