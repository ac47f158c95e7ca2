"""From a head's logits to what each task reports."""

import numpy as np

from hrvrl_fast.spec import ClassifierSpec
from hrvrl_fast.stats.calibration import softmax


def compute_outputs(classifier: ClassifierSpec, logits: np.ndarray) -> np.ndarray:
    """Return the float64 outputs [..., K] of `logits` [..., K].

    They are calibrated probabilities, which sum to 1 for classification and are independent for a multilabel model. A
    regression model's logit is its predicted value, in the units of the labels.
    """
    if classifier.task == "classification":
        return softmax(logits, classifier.temperature)
    values = np.asarray(logits, np.float64)
    return values if classifier.task == "regression" else (1 + np.tanh(values / (2 * classifier.temperature))) / 2
