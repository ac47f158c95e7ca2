"""Running exported graphs on ONNX Runtime's CPU provider. It does not import torch."""
