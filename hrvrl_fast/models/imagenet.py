"""timm's ImageNet weights from the Hugging Face hub. This is the package's only use of the network."""

import os
from dataclasses import dataclass
from pathlib import Path

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.spec import Size

HUB_WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class HubModel:
    """A repository on the hub, pinned to the commit hash `revision` so that a recipe always starts from one state."""

    repository: str
    revision: str


IMAGENET_MODELS: dict[Size, HubModel] = {
    "tiny": HubModel("timm/convnext_tiny.fb_in1k", "b43a6303c9fcf176d2d707478a128c2c91e93528"),
    "atto": HubModel("timm/convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399"),
}


def fetch_weights(model: HubModel) -> Path:
    """Return the path of the weights of `model` in the hub cache. A cache hit makes no network request.

    Raises:
        HrvrlError: If the weights are not cached and the download fails.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # huggingface_hub reads it on import
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(model.repository, HUB_WEIGHTS_FILE, revision=model.revision), str):
        return Path(cached)
    try:
        directory = snapshot_download(model.repository, revision=model.revision, allow_patterns=HUB_WEIGHTS_FILE)
        # Without a connection, snapshot_download can return a cached snapshot that lacks the file.
        path = Path(directory, HUB_WEIGHTS_FILE)
        path.stat()
    except Exception as error:  # the HTTP client's proxy and protocol errors share no base class with OSError
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
        raise HrvrlError(
            f"{model.repository}: cannot download these ImageNet weights from the Hugging Face hub ({cause}); "
            "connect once, or use --init with a model or `random`"
        ) from error
    return path
