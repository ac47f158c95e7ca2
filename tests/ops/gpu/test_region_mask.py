import subprocess
import sys

import pytest
import torch

from hrvrl_fast import regions
from hrvrl_fast.ops.region_mask import region_mask


def mask_with_numpy(photos, bits, subsets):
    shown = regions.mask_subsets(photos.cpu().numpy(), None if bits is None else bits.cpu().numpy(), subsets)
    return torch.from_numpy(regions.normalize_pixels(shown)).flatten(0, 1)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(
    ("shape", "subsets", "masked"),
    [((2, 19, 23), range(8), True), ((1, 1, 1), (1,), True), ((3, 4, 5), (7, 3, 4), False), ((1, 3, 2), (0,), True)],
)
def test_matches_numpy(inputs, backend, shape, subsets, masked):
    photos, bits = inputs.draw_bytes(*shape, 3), inputs.draw_bytes(*shape, below=4) + 1 if masked else None
    actual = region_mask(photos, bits, subsets, backend=backend)
    torch.testing.assert_close(actual.cpu(), mask_with_numpy(photos, bits, subsets), rtol=0, atol=1e-6)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_takes_strided_inputs_and_rounds_once(inputs, backend):
    photos, bits = inputs.draw_bytes(2, 3, 9, 6).permute(0, 3, 2, 1), (inputs.draw_bytes(2, 9, 6, below=4) + 1).mT
    actual = region_mask(photos, bits, (5, 2), torch.float16, backend)
    assert actual.is_contiguous() and actual.dtype == torch.float16
    torch.testing.assert_close(actual.cpu().float(), mask_with_numpy(photos, bits, (5, 2)), rtol=2**-11, atol=1e-6)


def test_bad_inputs_are_rejected(inputs):
    photos = inputs.draw_bytes(2, 4, 4, 3)
    for invalid in [(photos.float(),), (photos[0],), (photos, photos[:1, ..., 0]), (photos, None, (8,))]:
        with pytest.raises(ValueError):
            region_mask(*invalid)


def test_the_cpu_path_imports_no_compiler():
    script = (
        "import sys, torch; from hrvrl_fast.ops import nt_xent, region_mask, segmentation_loss;"
        "region_mask.region_mask(torch.zeros(1, 4, 4, 3, dtype=torch.uint8)); nt_xent.nt_xent(*torch.ones(3, 2, 2));"
        "assert not {'triton', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
