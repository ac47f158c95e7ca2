import numpy as np
import torch

from hrvrl_fast.models.segmenter import _combine_logits
from hrvrl_fast.ops.reference.contrast import local_contrast
from hrvrl_fast.regions import normalize_pixels
from tools.synthetic import draw_fundus


def compute_contrast(pixels):
    return local_contrast(torch.from_numpy(normalize_pixels(pixels[None])))[0]


def test_local_contrast_is_invariant_to_lighting_and_tint():
    photo, mask = (image[128:384, 128:384] for image in draw_fundus(0, 512, 512))
    baseline, vessels = compute_contrast(photo), torch.from_numpy(mask.any(2))
    lighting = np.linspace(0.6, 0.9, 256)[:, None, None] * [0.8, 1.2, 1.4]
    assert baseline[vessels][:, 1].mean() < -2 and baseline[~vessels][:, 1].mean() > 0
    assert (compute_contrast(photo * lighting) - baseline).abs().mean() < 0.05
    assert compute_contrast(np.zeros_like(photo)).abs().max() < 1e-3


def test_type_probability_is_the_product_of_vessel_and_conditional_type():
    values = torch.tensor([-200.0, -6, -1, 0, 2, 9, 200])
    vessel, type_logit = torch.cartesian_prod(values, values).T
    inputs = torch.stack([vessel, type_logit, -type_logit], 1).requires_grad_()
    logits = _combine_logits(inputs[:, :1], inputs[:, 1:])
    expected = vessel.sigmoid() * torch.stack(
        [type_logit.sigmoid(), (-type_logit).sigmoid(), torch.ones_like(type_logit)]
    )
    torch.testing.assert_close(logits.sigmoid(), expected.T)
    assert torch.autograd.grad(logits.sum(), inputs)[0].isfinite().all()
