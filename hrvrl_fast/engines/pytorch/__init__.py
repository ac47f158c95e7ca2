"""The PyTorch engine and its backends."""
