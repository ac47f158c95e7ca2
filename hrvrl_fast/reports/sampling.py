"""Montages of the instances and the segmentation patches that pretraining would draw."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hrvrl_fast.data.masks import paint_av
from hrvrl_fast.regions import BACKGROUND, REGIONS, WHOLE
from hrvrl_fast.runtime.files import write_atomically
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.batches import SegmentationBatches, draw_random_views, make_whole_views
from hrvrl_fast.sampling.index import Index
from hrvrl_fast.sampling.render import render_views

PANEL_SIZE, GAP, CAPTION_HEIGHT = 160, 4, 22  # pixels
COLUMN_COUNT = 10


def write_instance_montage(path: Path, atlas: Atlas, index: Index, seed: int) -> None:
    """Write a row for each patch side: one vascular patch in all seven subsets, then training views of it."""
    subsets, rng = [WHOLE, 1, 2, 3, 5, 6, BACKGROUND], np.random.default_rng(seed)
    names = [" + ".join(name for name, bit in REGIONS.items() if subset & bit) for subset in subsets[1:]]
    panels: list[tuple[np.ndarray, str]] = []
    for side in np.unique(index.vascular["side"]):
        instances = np.repeat(rng.choice(index.vascular[index.vascular["side"] == side], 1), COLUMN_COUNT)
        instances["subset"] = subsets + [WHOLE] * (COLUMN_COUNT - len(subsets))
        views = make_whole_views(instances)
        views[len(subsets) :] = draw_random_views(instances[len(subsets) :], rng)
        captions = [f"patch of {side} px", *names] + ["a training view"] * (COLUMN_COUNT - len(subsets))
        panels += zip(render_views(atlas, views, PANEL_SIZE), captions, strict=True)
    _write_montage(path, panels)


def write_segmentation_montage(path: Path, atlas: Atlas, seed: int) -> None:
    """Write three batches of patches with the default augmentation, each patch above its target."""
    batches = SegmentationBatches(atlas, COLUMN_COUNT, seed, context=False, distance=False)
    panels = []
    for batch in map(batches.batch, range(3)):
        panels += [(patch, "patch") for patch in batch["patch"]]
        panels += [(paint_av(labels), "its target") for labels in batch["labels"]]
    _write_montage(path, panels)


def _write_montage(path: Path, panels: Sequence[tuple[np.ndarray, str]]) -> None:
    """Write (RGB image, caption) `panels` in rows of COLUMN_COUNT."""
    x_stride, y_stride = PANEL_SIZE + GAP, PANEL_SIZE + CAPTION_HEIGHT
    montage = Image.new("RGB", (COLUMN_COUNT * x_stride + GAP, len(panels) // COLUMN_COUNT * y_stride + GAP), "white")
    for index, (pixels, caption) in enumerate(panels):
        left, top = GAP + index % COLUMN_COUNT * x_stride, GAP + index // COLUMN_COUNT * y_stride
        montage.paste(Image.fromarray(pixels).resize((PANEL_SIZE, PANEL_SIZE)), (left, top))
        ImageDraw.Draw(montage).text((left, top + PANEL_SIZE + 1), caption, fill="black", font_size=13)
    with write_atomically(path) as temporary:
        montage.save(temporary)
