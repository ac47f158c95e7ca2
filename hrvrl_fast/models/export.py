"""Exporting a network as an ONNX graph, traced from the same code that PyTorch runs.

Every graph takes framed RGB uint8 pixels [batch, H, W, 3], normalises them, and returns fp32 outputs or region
bits. The graph is strongly typed: at 16 bits, only the convolutions and matrix products after the stem are cast. The
stem, the residual stream, LayerNorm, pooling and the head stay in fp32, so nothing is squared or summed in fp16.
"""

import copy
import json
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils._pytree import tree_map_only

from hrvrl_fast import __version__
from hrvrl_fast.data.tiling import PATCH
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.encoder import Encoder
from hrvrl_fast.models.folding import FoldedStage, fold_encoder
from hrvrl_fast.models.network import Network
from hrvrl_fast.models.segmenter import Segmenter
from hrvrl_fast.ops.devices import DTYPES
from hrvrl_fast.spec import MEAN, PIXEL_SCALE, PIXEL_SHIFT, STD

if TYPE_CHECKING:
    from onnx import ModelProto

OPSETS = {"fp32": 20, "fp16": 20, "bf16": 22}  # opset 20 adds Gelu, and opset 22 adds bf16 to Conv


class _CastEncoder(nn.Module):
    """A folded encoder whose weights after the stem are stored in `dtype`."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        with torch.no_grad():
            folded = fold_encoder(encoder)
        stages = [(stage.downsample, stage.blocks) for stage in folded.stages]
        stages = tree_map_only(Tensor, lambda weight: weight.detach().to(dtype), stages)
        self.folded, self.dtype = replace(folded, stages=tuple(FoldedStage(*stage) for stage in stages)), dtype

    def compute_pyramid(self, x: Tensor) -> list[Tensor]:
        return self.folded.compute_pyramid(x, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_pyramid(x)[-1]


def _cast_segmenter(segmenter: Segmenter, dtype: torch.dtype) -> Segmenter:
    """Copy `segmenter`, fold its BatchNorm and cast its convolutions. The exporter mistypes `torch.autocast`."""
    segmenter = copy.deepcopy(segmenter)
    for layers in list(segmenter.modules()):
        if isinstance(layers, nn.Sequential) and isinstance(layers[1], nn.BatchNorm2d):
            layers[0], layers[1] = fuse_conv_bn_eval(cast(nn.Conv2d, layers[0]), layers[1]), nn.Identity()
    if segmenter.context_encoder is not None:
        segmenter.add_module("context_encoder", _CastEncoder(segmenter.context_encoder, dtype))
    for conv in segmenter.modules():
        if isinstance(conv, nn.Conv2d):
            conv.to(dtype).register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    return segmenter


class EncoderGraph(nn.Module):
    """The module to trace for the encoder of `network`, with matrix products in `dtype`. Other parts subclass it."""

    input_names: tuple[str, ...] = ("photos",)
    output_names: tuple[str, ...] = ("embedding",)

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network, self.encoder = network, _CastEncoder(network.encoder, dtype)
        self.framing, self.input_size = network.spec.framing, network.spec.input_size
        self.scale, self.shift = torch.tensor(PIXEL_SCALE), torch.tensor(PIXEL_SHIFT)

    def normalize_pixels(self, photos: Tensor) -> Tensor:
        """Work on whole rows, since ONNX Runtime is slow to broadcast over a last axis of 3."""
        width = photos.shape[2]
        rows = photos.float().flatten(2) * self.scale.repeat(width) + self.shift.repeat(width)
        return rows.unflatten(2, (width, 3))

    def forward(self, photos: Tensor) -> tuple[Tensor, ...]:
        return (Encoder.pool_features(self.encoder(self.normalize_pixels(photos))),)

    @torch.no_grad()
    def compute_outputs(self, photos: np.ndarray) -> dict[str, np.ndarray]:
        """Run in PyTorch with uint8 `photos` [B, H, W, 3] as every input, and return the outputs by name."""
        outputs = self(*(torch.from_numpy(photos) for _ in self.input_names))
        return {name: output.numpy() for name, output in zip(self.output_names, outputs, strict=True)}


class ClassifierGraph(EncoderGraph):
    """The outputs of any task. A regression model has `prediction` in place of `probabilities`."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(network, dtype)
        assert network.spec.classifier is not None
        self.classifier = network.spec.classifier
        result_name = "prediction" if self.classifier.task == "regression" else "probabilities"
        self.output_names = ("logits", "embedding", "maps", result_name, "signed_maps")

    def forward(self, photos: Tensor) -> tuple[Tensor, ...]:
        logits, embedding, signed_maps = self.network.compute_scores(self.encoder(self.normalize_pixels(photos)))
        if self.classifier.task == "regression":
            result = logits[:, 0]
        else:
            scaled = logits / self.classifier.temperature
            result = scaled.sigmoid() if self.classifier.task == "multilabel" else scaled.softmax(-1)
        return logits, embedding, signed_maps.relu(), result, signed_maps


class SegmenterGraph(EncoderGraph):
    """With `convert_to_bits`, a function of the probabilities and the pixels, a second output is `region_bits`."""

    def __init__(
        self,
        network: Network,
        dtype: torch.dtype = torch.float32,
        convert_to_bits: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(network, dtype)
        assert network.segmenter is not None and network.spec.segmenter is not None
        self.segmenter, self.convert_to_bits = _cast_segmenter(network.segmenter, dtype), convert_to_bits
        self.output_names = ("vessels", "region_bits") if convert_to_bits else ("vessels",)
        self.framing, self.input_size = "disc", network.spec.segmenter.fundus_width
        if network.spec.segmenter.context:
            self.input_names, self.input_size = ("photos", "contexts"), PATCH

    def forward(self, photos: Tensor, contexts: Tensor | None = None) -> tuple[Tensor, ...]:
        context = None if contexts is None else self.normalize_pixels(contexts)
        pyramid = self.encoder.compute_pyramid(self.segmenter.preprocess_pixels(self.normalize_pixels(photos)))
        vessels = self.segmenter.compute_probabilities(pyramid, context)
        # TensorRT supports uint8 only in a cast of an input or an output.
        return (vessels, self.convert_to_bits(vessels, photos.float())) if self.convert_to_bits else (vessels,)


GRAPH_TYPES: dict[str, Callable[..., EncoderGraph]] = {
    "classifier": ClassifierGraph,
    "encoder": EncoderGraph,
    "segmenter": SegmenterGraph,
}


def export_graph(network: Network, part: str, precision: str, **options: Any) -> "ModelProto":
    """Export one part of a network with a dynamic batch dimension, and with its settings as JSON metadata.

    Args:
        network: A network on the CPU, in evaluation mode.
        part: A key of `GRAPH_TYPES`.
        precision: A key of `OPSETS`: the type of the convolutions and matrix products.
        options: Further arguments of the part's graph type.

    Raises:
        HrvrlError: If onnx or onnxscript is not installed.
    """
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise HrvrlError(f"export needs the package {error.name}; run `pip install onnx onnxscript`") from error
    module = GRAPH_TYPES[part](network, DTYPES[precision], **options).eval()
    batch, size = torch.export.Dim("batch"), module.input_size
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            tuple(torch.zeros(2, size, size, 3, dtype=torch.uint8) for _ in module.input_names),
            input_names=module.input_names,
            output_names=module.output_names,
            dynamic_shapes=[{0: batch} for _ in module.input_names],
            opset_version=OPSETS[precision],
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for item in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        item.ClearField("metadata_props")  # the exporter's stack traces, which contain the user's paths
    model.producer_name, model.producer_version = "hrvrl-fast", __version__
    onnx.helper.set_model_props(model, _create_metadata(module, precision))
    return model


def remove_outputs(model: "ModelProto", names: Collection[str]) -> "ModelProto":
    """Return a copy of `model` without the outputs `names`, and without the nodes that only they need."""
    from onnxscript.optimizer import remove_unused_nodes

    model, outputs = copy.deepcopy(model), [output for output in model.graph.output if output.name not in names]
    model.graph.ClearField("output")
    model.graph.output.extend(outputs)
    remove_unused_nodes(model)
    return model


def _create_metadata(module: EncoderGraph, precision: str) -> dict[str, str]:
    spec = module.network.spec
    preprocessing = {
        "framing": module.framing,
        "size": module.input_size,
        "pixels": "RGB uint8 [batch, size, size, 3]",
        "normalised_in_graph": {"mean": MEAN, "std": STD},
    }
    values = {"precision": precision, "preprocessing": preprocessing, "config": spec.to_dict()}
    if spec.classifier and isinstance(module, ClassifierGraph):
        values |= {"classes": spec.classifier.classes, "task": spec.classifier.task}
    return {key: json.dumps(value) for key, value in values.items()}


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Hide the exporter's warnings about its own deprecations and about packages that the graph does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
