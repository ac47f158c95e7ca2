import numpy as np
import pytest

from tools.synthetic import draw_fundus


@pytest.fixture(scope="session")
def photo_and_mask():
    """A photograph and its mask, 320 x 280 and read-only."""
    pair = draw_fundus(1, 320, 280, grade=1)
    for array in pair:
        array.flags.writeable = False
    return pair


@pytest.fixture(scope="session")
def photo(photo_and_mask):
    return photo_and_mask[0]


@pytest.fixture(scope="session")
def large_photo():
    """A photograph large enough for reduced decoding, with sides that no block divides, cut at the top and bottom."""
    return np.ascontiguousarray(draw_fundus(2, 2803, 2600, grade=2)[0][140:2461])
