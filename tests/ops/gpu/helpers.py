import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HALF_DTYPES = [torch.float16, torch.bfloat16][: 1 + torch.cuda.is_available()]  # the interpreter has no bf16 arithmetic


def compute_with_gradients(function, *tensors):
    """The output, and the gradients of three times its sum."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(3 * out.sum(), leaves)]


def assert_tensors_close(actual, expected, tolerance, absolute=0.0):
    """Assert that each error is at most `tolerance` times the tensor's largest value, plus `absolute`."""
    for index, (value, reference) in enumerate(zip(actual, expected, strict=True)):
        assert value.shape == reference.shape
        error = (value.double() - reference.double()).abs().max()
        assert error <= tolerance * reference.abs().max().item() + absolute, f"tensor {index} is off by {error}"
