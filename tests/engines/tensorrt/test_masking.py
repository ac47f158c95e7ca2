"""The CUDA masking kernel: built by CMake, and run on the host and, where there is one, on a GPU."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from hrvrl_fast.engines.tensorrt.masking import MaskJob, MaskKernel
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import mask_subsets

CASES = [((1, 4, 4), [5]), ((3, 16, 48), list(range(8))), ((2, 512, 512), [7, 1, 2, 4, 6, 6, 3])]


def create_inputs(shape):
    random = np.random.default_rng(0)
    return random.integers(1, 256, (*shape, 3), np.uint8), random.integers(0, 8, shape, np.uint8)


@pytest.mark.parametrize(("shape", "subsets"), CASES)
def test_kernel_code_matches_numpy_on_the_host(kernel_library, shape, subsets):
    photos, regions = create_inputs(shape)
    expected = mask_subsets(photos, regions, subsets)
    guarded = np.full(expected.size + 128, 0xAB, np.uint8)
    job = MaskJob.from_addresses(photos.ctypes.data, regions.ctypes.data, guarded.ctypes.data + 64, shape, subsets)
    MaskKernel(kernel_library).run_on_host(job)
    np.testing.assert_array_equal(guarded[64:-64], expected.ravel())
    assert (guarded[:64] == 0xAB).all() and (guarded[-64:] == 0xAB).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("shape", "subsets"), CASES)
def test_kernel_matches_numpy_on_a_gpu(kernel_library, shape, subsets):
    expected = mask_subsets(*create_inputs(shape), subsets)
    tensors = [torch.from_numpy(array).cuda() for array in (*create_inputs(shape), np.ones_like(expected))]
    job = MaskJob.from_addresses(*(tensor.data_ptr() for tensor in tensors), shape, subsets)
    MaskKernel(kernel_library).launch_job(job, torch.cuda.current_stream().cuda_stream)
    np.testing.assert_array_equal(tensors[-1].cpu(), expected)


def test_library_holds_three_cubins_and_vectorized_ptx(kernel_library):
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    listing, ptx, usage = (
        subprocess.check_output([cuobjdump, *options, kernel_library], text=True)
        for options in (["--list-elf", "--list-ptx"], ["--dump-ptx"], ["--dump-resource-usage"])
    )
    assert all(name in listing for name in ("sm_80.cubin", "sm_89.cubin", "sm_90.cubin", "sm_90.ptx"))
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
    assert usage.count("STACK:0") == 3


@pytest.mark.parametrize(
    "arguments",
    [(8, 0, 0, (1, 4, 4), [1]), (0, 0, 0, (1, 3, 3), [1]), (0, 0, 0, (1, 4, 4), [8]), (0, 0, 0, (1, 4, 4), [1] * 9)],
)
def test_invalid_job_is_rejected(arguments):
    with pytest.raises(ValueError):
        MaskJob.from_addresses(*arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_missing_driver_is_reported(kernel_library):
    with pytest.raises(HrvrlError, match=r"kernel cannot run: .+"):
        MaskKernel(kernel_library).check_device()


def test_missing_or_damaged_library_names_the_fix(tmp_path):
    with pytest.raises(HrvrlError, match="not built; reinstall hrvrl-fast with nvcc"):
        MaskKernel(tmp_path / "kernel.so")
    (tmp_path / "kernel.so").write_text("not a library")
    with pytest.raises(HrvrlError, match="reinstall"):
        MaskKernel(tmp_path / "kernel.so")
