"""Preparing graphs for ONNX Runtime, and the emulation of 16-bit rounding that their self-check needs."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hrvrl_fast.engines.exported.compilation import Compiler
from hrvrl_fast.engines.exported.directory import ONNXRUNTIME, BuildInfo
from hrvrl_fast.engines.onnxruntime.session import OnnxSession, load_onnxruntime

if TYPE_CHECKING:
    from onnx import ModelProto


class OnnxCompiler(Compiler):
    """The program is the graph itself. Raises `HrvrlError` if onnxruntime is not installed."""

    def __init__(self) -> None:
        self._version = load_onnxruntime().__version__

    def compile_graph(self, graph: "ModelProto", part: str, precision: str) -> tuple[BuildInfo, bytes]:
        return BuildInfo(ONNXRUNTIME, self._version, "cpu", precision), graph.SerializeToString()

    def open_sessions(self, build: BuildInfo, program: bytes, needs_masking: bool) -> Iterator[OnnxSession]:
        import onnx

        if build.precision != "fp32":
            yield OnnxSession(emulate_rounding(onnx.load_from_string(program)).SerializeToString(), build.precision)
        if build.precision != "bf16":
            yield OnnxSession(program, build.precision)


def get_element_types(model: "ModelProto") -> dict[str, int]:
    """Return each tensor's element type, by name."""
    graph = model.graph
    values = *graph.input, *graph.value_info, *graph.output
    value_types = {value.name: value.type.tensor_type.elem_type for value in values}
    return value_types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def emulate_rounding(model: "ModelProto") -> "ModelProto":
    """Return `model` in fp32, with every 16-bit tensor rounded as a device with 16-bit kernels would store it.

    On an x86 CPU, ONNX Runtime has no bf16 kernels, and it skips the rounding between fp16 operators.
    """
    from onnx import TensorProto, helper, numpy_helper

    narrow_types = {
        name: element_type
        for name, element_type in get_element_types(model).items()
        if element_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    }
    model, nodes = copy.deepcopy(model), []
    for tensor in model.graph.initializer:
        if tensor.name in narrow_types:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in model.graph.node:
        nodes.append(copy.deepcopy(node))
        if (name := node.output[0]) in narrow_types:
            nodes[-1].output[0] = f"{name}.exact"
            nodes.append(helper.make_node("Cast", [f"{name}.exact"], [f"{name}.narrow"], to=narrow_types[name]))
            nodes.append(helper.make_node("Cast", [f"{name}.narrow"], [name], to=TensorProto.FLOAT))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    return model
