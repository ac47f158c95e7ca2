"""Building and running TensorRT engines. Running one does not import torch."""
