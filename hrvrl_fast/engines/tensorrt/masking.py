"""Bindings for the CUDA masking kernel in `kernels/`. It takes raw addresses, so it needs no TensorRT or pycuda."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from hrvrl_fast.errors import HrvrlError

LIBRARY = Path(__file__).with_name("region_mask.cuda.so")
MAX_SUBSET_COUNT = 8
VECTOR_BYTES = 16


class MaskJob(ctypes.Structure):
    """The kernel's arguments: the struct `MaskJob` in `kernels/region_mask.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("photos", "regions", "out")),
        *((name, ctypes.c_uint32) for name in ("photo_count", "pixel_count", "subsets", "subset_count")),
    )

    @staticmethod
    def from_addresses(photos: int, regions: int, out: int, shape: Sequence[int], subsets: Sequence[int]) -> "MaskJob":
        """Create a job from the addresses of contiguous uint8 arrays.

        Args:
            photos: The address of the photographs [B, H, W, 3].
            regions: The address of the region bits [B, H, W].
            out: The address of the output [B, S, H, W, 3].
            shape: (B, H, W).
            subsets: The S subset bitmasks.

        Raises:
            ValueError: If an address or H W is not aligned to `VECTOR_BYTES`, or `subsets` cannot be packed.
        """
        photo_count, height, width = shape
        if photos % VECTOR_BYTES or out % VECTOR_BYTES or height * width % VECTOR_BYTES:
            raise ValueError(f"the addresses and the pixel count must be multiples of {VECTOR_BYTES}")
        if len(subsets) > MAX_SUBSET_COUNT or not all(0 <= subset <= 7 for subset in subsets):
            raise ValueError(f"expected at most {MAX_SUBSET_COUNT} subsets, each from 0 to 7")
        packed = sum(int(subset) << 4 * index for index, subset in enumerate(subsets))
        return MaskJob(photos, regions, out, photo_count, height * width, packed, len(subsets))


class MaskKernel:
    """`regions.mask_subsets` on the GPU whose context is current. Raises `HrvrlError` if `library` cannot be loaded."""

    def __init__(self, library: Path | None = None) -> None:
        library = library or LIBRARY
        if not library.is_file():
            raise HrvrlError("the CUDA masking kernel is not built; reinstall hrvrl-fast with nvcc and cmake on PATH")
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise HrvrlError(f"{error}; reinstall hrvrl-fast on this machine") from error
        self._library.region_mask_probe.restype = self._library.region_mask_launch.restype = ctypes.c_char_p
        self._library.region_mask_host.restype = None

    def check_device(self) -> None:
        """Raise `HrvrlError` unless the driver and the GPU can run the kernel."""
        _raise_on_error(self._library.region_mask_probe())

    def launch_job(self, job: MaskJob, stream: int = 0) -> None:
        """Enqueue `job`, whose addresses are in device memory, on the CUDA stream with the handle `stream`."""
        _raise_on_error(self._library.region_mask_launch(ctypes.byref(job), ctypes.c_void_p(stream)))

    def run_on_host(self, job: MaskJob) -> None:
        """Run the kernel's code on the CPU for `job`, whose addresses are in host memory."""
        self._library.region_mask_host(ctypes.byref(job))


def _raise_on_error(message: bytes | None) -> None:
    if message:
        raise HrvrlError(f"the CUDA masking kernel cannot run: {message.decode()}")
