"""Every operation in eager PyTorch: the oracle of its CPU and GPU kernels."""
