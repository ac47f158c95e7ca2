"""Creating a network to train, from random weights, ImageNet weights or another model's weights."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.conversion import convert_timm_weights
from hrvrl_fast.models.imagenet import IMAGENET_MODELS, fetch_weights
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.serialization import load_model, load_weights
from hrvrl_fast.runtime.progress import log
from hrvrl_fast.spec import ClassifierSpec, ModelSpec, SegmenterSpec, Size, locate_model

DEFAULT_SIZE: Size = "tiny"


def initialize_network(
    init: str | Path,
    size: Size | None = None,
    classifier: ClassifierSpec | None = None,
    segmenter: SegmenterSpec | None = None,
) -> Network:
    """Create a network in training mode. Weights that `init` does not provide come from torch's random generator.

    Args:
        init: "random", "imagenet", or a model. A model provides its encoder, and also its segmenter if that has the
            spec `segmenter`.
        size: The encoder's size. None is the size of the model `init`, or else `DEFAULT_SIZE`.
        classifier: The classifier head to add, if any.
        segmenter: The segmenter to add, if any.

    Raises:
        HrvrlError: If the weights cannot be loaded, or `size` differs from the size of the model `init`.
    """
    if init == "random":
        network = Network(ModelSpec(size or DEFAULT_SIZE, classifier, segmenter, {"init": "random"}))
        network.encoder.randomize_parameters()
    elif init == "imagenet":
        hub_model = IMAGENET_MODELS[size or DEFAULT_SIZE]
        origin: dict[str, Any] = {"init": hub_model.repository, "init_licence": "Apache-2.0"}
        network = Network(ModelSpec(size or DEFAULT_SIZE, classifier, segmenter, origin))
        load_weights(network.encoder, convert_timm_weights(load_file(fetch_weights(hub_model))), hub_model.repository)
    else:
        source = load_model(locate_model(init))
        if size not in (None, source.spec.size):
            raise HrvrlError(f"{init}: is of size {source.spec.size}, not {size}; omit the size")
        if source.segmenter and source.segmenter.local_contrast and not (segmenter and segmenter.local_contrast):
            log.warning(
                "%s was trained on local contrast for segmentation only, and is a poor start for other tasks; "
                "use --init imagenet, or a run of `pretrain` with its default recipe",
                init,
            )
        origin = {"init": Path(init).resolve().name, "init_origin": source.spec.origin}
        network = Network(ModelSpec(source.spec.size, classifier, segmenter, origin))
        network.encoder = source.encoder
        if segmenter and segmenter == source.spec.segmenter:
            network.segmenter = source.segmenter
    network.update_context(0)
    return network.train()
