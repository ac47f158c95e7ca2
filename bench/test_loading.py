"""Loading a file as a model input, against common loaders and against decoding alone."""

import cv2
import numpy as np
import pytest
from PIL import Image

from bench.harness import Benchmark
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import apply_frame_to_labels, read_av, restore_labels
from tools.synthetic import draw_fundus

SIZE = 512
REPEAT_COUNT = 8


def repeat_call(call):
    return lambda: [call() for _ in range(REPEAT_COUNT)]


def get_center_box(height, width):
    """Return the left, top, right and bottom of the central square."""
    side = min(height, width)
    return (width - side) // 2, (height - side) // 2, (width + side) // 2, (height + side) // 2


def load_with_pillow(path):
    image = Image.open(path).convert("RGB")
    return np.asarray(
        image.crop(get_center_box(image.height, image.width)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    )


def load_with_opencv(path, flag):
    """Decode at the smallest sufficient scale and resample by area, with no fundus detection or quality gate."""
    pixels = cv2.imread(str(path), flag)
    left, top, right, bottom = get_center_box(*pixels.shape[:2])
    square = cv2.resize(pixels[top:bottom, left:right], (SIZE, SIZE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(square, cv2.COLOR_BGR2RGB)


@pytest.mark.parametrize(
    ("width", "height", "suffix", "flag"),
    [
        (512, 512, ".png", cv2.IMREAD_COLOR),
        (1072, 712, ".jpg", cv2.IMREAD_COLOR),
        (4288, 2848, ".jpg", cv2.IMREAD_REDUCED_COLOR_4),
    ],
)
def test_load_photo(run_benchmark, tmp_path, width, height, suffix, flag):
    path = tmp_path / f"eye{suffix}"
    Image.fromarray(draw_fundus(0, width, height, grade=2)[0]).save(path, quality=90)
    ours = {
        "ours: find the fundus, gate, frame": lambda: load_framed(path, "disc", SIZE, compiled=True),
        "ours, gate off": lambda: load_framed(path, "disc", SIZE, gate=False, compiled=True),
        "ours, center framing": lambda: load_framed(path, "center", SIZE, compiled=True),
    }
    peers = {
        "authors': Pillow, centre crop": lambda: load_with_pillow(path),
        "OpenCV, reduced, centre crop": lambda: load_with_opencv(path, flag),
        "OpenCV, full-size decoding alone": lambda: cv2.imread(str(path)),
    }
    calls = ({name: repeat_call(call) for name, call in group.items()} for group in (ours, peers))
    run_benchmark(Benchmark(f"Load a {width} x {height} {suffix[1:].upper()}", *calls, items=REPEAT_COUNT))


def test_restore_labels(run_benchmark):
    photo, mask = draw_fundus(0, 4288, 2848)
    frame = load_framed(photo, "disc", 1024).frame
    framed = apply_frame_to_labels(read_av(mask), frame)
    probabilities = np.float32([framed & 1, framed >> 1, framed > 0])

    def resize_and_threshold():
        side = round(frame.side)
        return [cv2.resize(plane, (side, side)) > 0.5 for plane in probabilities]

    ours, peers = (
        {"ours": lambda: restore_labels(probabilities, frame, compiled=True)},
        {"OpenCV resize and threshold": resize_and_threshold},
    )
    run_benchmark(Benchmark("Segmenter output to labels at 4288 x 2848", ours, peers))
