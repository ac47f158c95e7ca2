"""Print how far mirroring and rotation move a model's probabilities: `measure_invariance.py MODEL PHOTO...`."""

import sys

import numpy as np
from PIL import Image

from hrvrl_fast import Screener

TRANSPOSITIONS = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180


def print_changes(model: str, paths: list[str]) -> None:
    changes = []
    with Screener(model, precision="fp32", gate=False) as screener:
        screener.warm_up(explain=False)
        for path in paths:
            with Image.open(path) as image:
                results = screener.predict([image, *map(image.transpose, TRANSPOSITIONS)])
                outputs = np.array([[*result.probabilities.values(), result.referral_score] for result in results])
            changes.append(np.abs(outputs[1:] - outputs[0]).max(0))
    for name, values in {
        "probability": np.array(changes)[:, :-1].max(1),
        "referral score": np.array(changes)[:, -1],
    }.items():
        median, high, largest = np.quantile(values, [0.5, 0.95, 1])
        print(f"{name}: median {median:.3f}, 95th percentile {high:.3f}, largest {largest:.3f}")


if __name__ == "__main__":
    print_changes(sys.argv[1], sys.argv[2:])
