import cv2
import numpy as np
import pytest

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from hrvrl_fast.sampling.atlas import Atlas, make_entry


def make_random_entry(seed, width, content, lines=25):
    """A random texture without black pixels, and straight vessels of every kind inside `content`."""
    rng = np.random.default_rng(seed)
    pixels = cv2.resize(rng.integers(30, 226, (width // 3, width // 3, 3), np.uint8), (width, width))
    labels, (top, left, bottom, right) = np.zeros((width, width), np.uint8), content
    inside = labels[top:bottom, left:right]
    for label in np.resize([ARTERY, VEIN, ARTERY, VEIN, UNKNOWN], lines).tolist():
        ends = rng.integers(0, inside.shape[::-1], (2, 2)).tolist()
        line = cv2.line(np.zeros_like(inside), *ends, label, int(rng.integers(1, 7)))
        inside |= line * ((inside == 0) if label == UNKNOWN else (inside != UNKNOWN))
    return make_entry(pixels, labels, content)


@pytest.fixture(scope="session")
def atlas():
    """Three photographs: one that fills its square, one cut above and below, and one with a single vessel."""
    boxes = [(0, 0, 560, 560), (70, 5, 490, 557), (0, 0, 560, 560)]
    return Atlas.from_entries([make_random_entry(n, 560, boxes[n], lines) for n, lines in enumerate([25, 25, 1])], 560)
