"""The pixels of a thumbnail that differ from the surround. `compiled.foreground` is the Numba equivalent."""

import cv2
import numpy as np

MAX_UNIFORM_RANGE = 2  # of the grey levels in a row or column that belongs to a bar, which may touch the fundus
MIN_CONTRAST = 2

_OPENING_ELEMENT = np.ones((3, 3), np.uint8)  # removes text and thin lines


def mark_foreground(thumbnail: np.ndarray, contrast: np.ndarray, threshold: float) -> None:
    """Set uint8 `contrast` [h, w] to 1 where it exceeds the fraction `threshold` of the fundus's, and to 0 elsewhere.

    The fundus's contrast is the mean of the values above the mean. `thumbnail` is RGB uint8 [h, w, 3].
    """
    gray = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    uniform_columns, uniform_rows = (np.ptp(gray, axis=axis) <= MAX_UNIFORM_RANGE for axis in (0, 1))
    fundus_contrast = cv2.mean(contrast, (contrast > cv2.mean(contrast)[0]).view(np.uint8))[0]
    foreground = (contrast > max(threshold * fundus_contrast, MIN_CONTRAST)).view(np.uint8)
    foreground[:, uniform_columns] = foreground[uniform_rows] = 0
    cv2.morphologyEx(foreground, cv2.MORPH_OPEN, _OPENING_ELEMENT, contrast)
