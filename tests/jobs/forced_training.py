"""A recipe under which two runs can be compared. As a program, it is the command line with that recipe."""

from dataclasses import replace

import numpy as np
import pytest

from hrvrl_fast.cli import main
from hrvrl_fast.training import finetuning
from hrvrl_fast.training.finetuning_recipes import RECIPES

WORST_METRICS = {"loss": np.inf, "auroc": 0.0, "score": -np.inf}


def force_trained_weights(patch):
    """Give the probe the worst score and accept any student, so that the run saves the trained weights."""
    patch.setattr(finetuning, "compute_validation_metrics", lambda *arguments: WORST_METRICS)
    patch.setattr(finetuning, "MAX_LOSS_INCREASE", np.inf)
    patch.setitem(RECIPES, "default", replace(RECIPES["default"], drop_path=0))  # its masks differ between ranks


if __name__ == "__main__":
    force_trained_weights(pytest.MonkeyPatch())
    main()
