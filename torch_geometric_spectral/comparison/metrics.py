"""The metrics that score one binary label, from its outputs and its true values.

An output is a logit. Each function returns NaN where its metric is undefined.
"""

import math

import numpy as np


def roc_auc(out: np.ndarray, true: np.ndarray) -> float:
    """Returns the area under the ROC curve. It is the share of pairs in which a
    positive row scores above a negative one, where a tie counts as a half."""
    positive, negative = out[true], np.sort(out[~true])
    if not (pairs := len(positive) * len(negative)):
        return math.nan
    below = negative.searchsorted(positive, 'left')
    not_above = negative.searchsorted(positive, 'right')
    return float((below + not_above).sum() / (2 * pairs))


def average_precision(out: np.ndarray, true: np.ndarray) -> float:
    """Returns the mean, over the positive rows, of the precision among all rows that
    score at least as high."""
    if true.all() or not true.any():
        return math.nan
    positive = np.sort(out[true])
    hits = len(positive) - positive.searchsorted(positive)
    chosen = len(out) - np.sort(out).searchsorted(positive)
    return float((hits / chosen).mean())


def f1(out: np.ndarray, true: np.ndarray) -> float:
    """Returns the harmonic mean of precision and recall. It is undefined without a
    positive row, whatever was predicted, so that all models are scored alike."""
    if not true.any():
        return math.nan
    chosen = out > 0
    return float(2 * (chosen & true).sum() / (chosen.sum() + true.sum()))
