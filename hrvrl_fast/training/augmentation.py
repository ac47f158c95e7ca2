"""Batched augmentation for the classifier. The host draws the parameters, and the training device applies them.

A view is a bicubic affine warp of the photograph with a camera's dust and field stop. Its saturation and haze are
changed, and then for each channel

    view = exp(gamma * log(blur(warped)) + log_gain) + noise,

where `log_gain` is a 4 x 4 grid, enlarged bicubically, that holds the brightness, the tint and the shading. Black
pixels stay black. Every second view then loses resolution and is compressed. A region subset is masked next, and Mixup
or CutMix comes last.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.regions import BACKGROUND, WHOLE
from hrvrl_fast.training.degradation import compute_luma, degrade_views
from hrvrl_fast.training.finetuning_recipes import Augmentation

GAMMA_PIVOT = 110  # the grey level that a contrast change maps to itself
MIN_LEVEL = 0.01  # keeps the logarithm finite
GRID_SIZE = 4
DUST_COUNT, DUST_PROBABILITY, DUST_RADII = 4, 0.25, (0.01, 0.06)
MIN_COMPRESSION = 0.1  # a quantisation step must be positive
GAUSSIAN_TAPS = 0.4026, 0.2442, 0.0545  # at distances 0, 1 and 2, for a sigma of one pixel
# Lesions lie in the background, so the background-only subset is sampled four times as often as any other.
SUBSET_CHOICES = np.array([*range(WHOLE), *[BACKGROUND] * 3])
# The columns of the parameter matrix, which is one array so that a batch needs one upload for it.
COLUMN_COUNTS = {
    "affine": 6,  # [2, 3], from the view's coordinates to the photograph's, both from -1 to 1
    "grey": 1,  # the signed weight of the luma
    "blur": 1,
    "gamma": 1,
    "log_gain": 3 * GRID_SIZE**2,
    "noise": 3,  # the signed standard deviation of each channel
    "subset": 1,
    "mixup_weight": 1,  # of the other view in the pair
    "cutmix_box": 4,  # top, left, bottom, right, in pixels
    "haze": 1,  # the signed weight of the fundus's mean colour
    "field_height": 1,  # as a fraction of the view's
    "scale": 1,
    "compression": 1,
    "dust_centers": 2 * DUST_COUNT,  # from -1 to 1
    "dust_radii": DUST_COUNT,  # in the same units
    "dust_weights": DUST_COUNT,  # positive for a reflection, negative for a shadow
}


def draw_parameters(
    rng: np.random.Generator, settings: Augmentation, count: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the transformations of an even `count` of views that are `size` pixels wide.

    Returns:
        The float32 parameters [count, P] for `augment_views`, and the fraction [count, 1] of each view that comes from
        the other view in its pair.
    """

    def draw_uniform(limit: float, *shape: int) -> np.ndarray:
        return rng.uniform(-limit, limit, (count, *shape))

    def draw_signs(*shape: int) -> np.ndarray:
        return 2 * rng.integers(2, size=(count, *shape)) - 1

    angle, zoom = np.radians(draw_uniform(settings.rotation)), rng.uniform(*settings.zoom, count)
    rotation = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], 1).reshape(count, 2, 2)
    linear = rotation * draw_signs(2, 1) / zoom[:, None, None]  # with the two flips
    gamma = np.exp(draw_uniform(settings.contrast, 1, 1))
    gains = (1 + draw_uniform(settings.brightness, 1, 1)) * (1 + draw_uniform(settings.tint, 3, 1))
    shading = rng.normal(size=(count, 1, GRID_SIZE**2)) + rng.normal(size=(count, 3, GRID_SIZE**2)) / 4
    mixup_weight, box = (array.repeat(2, 0) for array in _draw_mixing(rng, settings.mixing, count // 2, size))
    columns = {
        "affine": np.concatenate([linear, linear @ draw_uniform(2 * settings.shift / size, 2, 1)], 2),
        "grey": rng.random(count) < settings.grey,
        "blur": draw_uniform(settings.focus),
        "gamma": gamma,
        "log_gain": np.log(gains * GAMMA_PIVOT ** (1 - gamma)) + settings.shading * shading,
        "noise": rng.random((count, 1)) * settings.noise * draw_signs(3),
        "subset": np.where(rng.random(count) < settings.regions, rng.choice(SUBSET_CHOICES, count), WHOLE),
        "mixup_weight": mixup_weight,
        "cutmix_box": box,
    }
    columns |= {
        "grey": np.where(columns["grey"], 1, draw_uniform(settings.saturation)),
        "haze": draw_uniform(settings.haze),
        "field_height": np.minimum(1 + draw_uniform(settings.field), 1),
        "scale": settings.resolution ** rng.random(count),
        "compression": np.maximum(settings.compression * rng.random(count), MIN_COMPRESSION),
        "dust_centers": draw_uniform(0.7, 2 * DUST_COUNT),
        "dust_radii": np.exp(rng.uniform(np.log(DUST_RADII[0]), np.log(DUST_RADII[1]), (count, DUST_COUNT))),
        "dust_weights": draw_uniform(settings.dust, DUST_COUNT) * (rng.random((count, DUST_COUNT)) < DUST_PROBABILITY),
    }
    parameters = np.concatenate([columns[name].reshape(count, -1) for name in COLUMN_COUNTS], 1, dtype=np.float32)
    return parameters, (mixup_weight + (box[:, 2:] - box[:, :2]).prod(1, keepdims=True) / size**2).astype(np.float32)


def _draw_mixing(rng: np.random.Generator, alpha: float, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Mixup weights [count, 1] and the CutMix boxes [count, 4]. Each pair uses one of the two."""
    fraction = rng.beta(alpha, alpha, (count, 1)) if alpha else np.zeros((count, 1))
    is_mixup, center = rng.random((count, 1)) < 0.5, rng.integers(size, size=(count, 2))
    radius = np.round(size * np.sqrt(fraction) / 2) * ~is_mixup
    return fraction * is_mixup, np.concatenate([center - radius, center + radius], 1).clip(0, size)


def create_noise_field(size: int) -> Tensor:
    """Return standard normal noise [3, size, size] that is equal on every rank. The photograph moves against it."""
    return torch.randn(3, size, size, generator=torch.Generator().manual_seed(0))


def augment_views(photos: Tensor, parameters: Tensor, noise: Tensor, settings: Augmentation) -> tuple[Tensor, Tensor]:
    """Augment uint8 `photos` [B, S, S, C], whose channels are RGB and, if `settings.regions` is set, region bits.

    `parameters` come from `draw_parameters`, and `noise` from `create_noise_field`.

    Returns:
        The views, and the same views before degradation, masking and mixing. Both are uint8 [B, 3, S, S].
    """
    chunks = parameters[..., None, None].split(list(COLUMN_COUNTS.values()), 1)  # each [B, n, 1, 1]
    columns = dict(zip(COLUMN_COUNTS, chunks, strict=True))
    planes, size = photos.float().movedim(3, 1), photos.shape[1]
    with torch.autocast(photos.device.type, enabled=False):
        indices = torch.arange(size, dtype=torch.float32, device=photos.device)
        coordinates, affine = (2 * indices + 1) / size - 1, columns["affine"].unflatten(1, (2, 3))
        grid = (affine[:, :, 0] * coordinates + (affine[:, :, 1] * coordinates[:, None] + affine[:, :, 2])).movedim(
            1, 3
        )
        # Bilinear interpolation would give small lesions less contrast in training than in inference.
        warped = functional.grid_sample(planes[:, :3], grid, "bicubic", align_corners=False)
        if settings.dust:
            _add_dust(warped, coordinates, columns)
        if settings.field:
            is_in_disc = coordinates.square() + coordinates[:, None].square() <= 1
            warped *= is_in_disc & (coordinates[:, None].abs() <= columns["field_height"])
        views = unmasked = _jitter_colors(warped.clamp_(0, 255), columns, noise, settings)
        if settings.resolution < 1 or settings.compression:
            degraded = degrade_views(views[::2].float(), columns["scale"][::2], columns["compression"][::2])
            views = views.clone()
            views[::2] = degraded.clamp_(0, 255).round_().byte() * views[::2].amax(1, keepdim=True).clamp_(max=1)
        if settings.regions:
            bits = functional.grid_sample(planes[:, 3:], grid, "nearest", align_corners=False).byte()
            subset = columns["subset"].byte()
            views = views * ((bits & subset) | (subset == WHOLE)).clamp_(max=1)
        if settings.mixing:
            top, left, bottom, right = columns["cutmix_box"].split(1, 1)
            is_in_box = (indices[:, None] >= top) & (indices[:, None] < bottom) & (indices >= left) & (indices < right)
            partners = views.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
            views = views.float().lerp_(partners.float(), columns["mixup_weight"] + is_in_box).round_().byte()
    return views, unmasked


def compute_visible_fractions(views: Tensor, unmasked: Tensor) -> Tensor:
    """Return the fraction [B, 1] of the fundus that each view shows, from the results of `augment_views`."""
    visible, total = (images.amax(1).clamp_(max=1).sum((1, 2), dtype=torch.float32) for images in (views, unmasked))
    return (visible / total.clamp_(min=1)).clamp_(max=1)[:, None]


def _add_dust(images: Tensor, coordinates: Tensor, columns: dict[str, Tensor]) -> None:
    """Add round spots to `images` in place. They are colourless, unlike haemorrhages and exudates."""
    distances = (coordinates - columns["dust_centers"][..., 0]).unflatten(1, (2, -1))  # [B, 2, DUST_COUNT, S]
    rows, profiles = (
        (distances / columns["dust_radii"][:, None, ..., 0]).square_().clamp_(max=20).neg_().exp_().unbind(1)
    )
    weights, limit = columns["dust_weights"][..., 0], columns["dust_weights"].abs().amax(1, keepdim=True)
    spots = ((3 * weights * rows).mT @ profiles)[:, None].clamp(-limit, limit)  # Gaussians, with a flat top
    images += torch.where(spots > 0, images.amax(1, keepdim=True), images) * spots


def _jitter_colors(images: Tensor, columns: dict[str, Tensor], noise: Tensor, settings: Augmentation) -> Tensor:
    """Simulate another camera on float `images` [B, 3, S, S], which are overwritten, and return uint8."""
    (count, _, size, _), device = images.shape, images.device
    luma = compute_luma(images)
    is_fundus = luma.round().clamp_(max=1)
    if settings.grey or settings.saturation:
        images = images.lerp_(luma, columns["grey"])
    if settings.haze:
        mean_color = images.sum((2, 3), keepdim=True) / is_fundus.sum((2, 3), keepdim=True).clamp_(min=1)
        images = images.lerp_(mean_color * is_fundus, columns["haze"])
    if settings.focus:
        _blend_blur(images, columns["blur"])
    # Enlarging the grid is a product with the bicubic weights [S, 4] on each side.
    basis = functional.interpolate(torch.eye(GRID_SIZE, device=device)[None, None], (size, GRID_SIZE), mode="bicubic")
    basis = basis[0, 0]
    log_gain = columns["log_gain"].reshape(-1, GRID_SIZE, GRID_SIZE) @ basis.mT
    images = images.clamp_(MIN_LEVEL, 255).log_().mul_(columns["gamma"]).flatten(0, 1)
    images = images.baddbmm_(basis.expand(3 * count, -1, -1), log_gain).exp_().unflatten(0, (count, 3))
    if settings.noise:
        images.addcmul_(noise, columns["noise"])
    return images.clamp_(0, 255).mul_(is_fundus).round_().byte()


def _blend_blur(images: Tensor, weights: Tensor) -> None:
    """Interpolate `images` in place toward their Gaussian blur by `weights`. Unlike conv2d, it allocates once."""
    size, horizontal = images.shape[2], images * GAUSSIAN_TAPS[0]

    def add_neighbors(out: Tensor, source: Tensor, axis: int) -> None:
        for distance, tap in enumerate(GAUSSIAN_TAPS[1:], 1):
            for to, start in ((0, distance), (distance, 0)):
                out.narrow(axis, to, size - distance).add_(source.narrow(axis, start, size - distance), alpha=tap)

    add_neighbors(horizontal, images, 3)
    add_neighbors(images.mul_(1 - weights).add_(horizontal.mul_(weights), alpha=GAUSSIAN_TAPS[0]), horizontal, 2)
