"""Running exported graphs on ONNX Runtime, and the PyTorch results to compare them with."""

import onnx
import onnxruntime
import torch

from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.regions import normalize_pixels


@torch.no_grad()
def segment_in_fp32(directory, *inputs):
    logits, _ = load_model(directory).segment_vessels(
        *(torch.from_numpy(normalize_pixels(pixels)) for pixels in inputs)
    )
    return logits.sigmoid().numpy()


def create_runner(model: onnx.ModelProto):
    """Return a function from a graph's inputs to its outputs by name, on ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (session.get_inputs(), session.get_outputs()))
    return lambda *arrays: dict(zip(outputs, session.run(None, dict(zip(inputs, arrays, strict=True))), strict=True))
