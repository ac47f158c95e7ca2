"""The kernels' two inline PTX instructions in NumPy, since Triton's interpreter runs no inline assembly."""

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _emulate_fma(*operands: np.ndarray) -> np.ndarray:
    """Each int32 holds two fp16 values. The product is exact in fp64, so the result is rounded once."""
    a, b, c = (np.ascontiguousarray(operand).view(np.float16).astype(np.float64) for operand in operands)
    return (a * b + c).astype(np.float16).view(np.int32)


INSTRUCTIONS = {"fma.rn.f16x2": _emulate_fma, "tanh.approx.f16x2": np.tanh}


def _run_instruction(assembly: str, constraints: str, operands: list, dtype: tl.dtype, *_: object) -> tl.tensor:
    result = INSTRUCTIONS[assembly.split()[0]](*(operand.handle.data for operand in operands))
    return tl.tensor(TensorHandle(result, dtype), operands[0].type)


def install_ptx_emulation() -> None:
    """Replace `tl.inline_asm_elementwise` if TRITON_INTERPRET is set."""
    if triton.knobs.runtime.interpret:
        tl.inline_asm_elementwise = _run_instruction
