"""Decides what the user's labels are, and which of them are missing."""

import math
import numbers
from typing import Any, Optional

import numpy as np
import torch
from torch import Tensor

from .arrays import as_rows, has_text
from .targets import METRICS, Targets

# Float labels 0, 1, 2, ... or 1, 2, 3, ... may be classes or counts, so the user has to
# choose a metric. With more distinct values than this, they are regressed as counts.
_MOST_CLASSES = 100


def read_targets(labels: np.ndarray, metric: Any) -> Targets:
    """Decides whether the labels are classes, binary labels or real numbers, and
    refuses them if that is unclear. They have one row for each node or graph."""
    if metric is not None and metric not in tuple(METRICS):
        raise ValueError(f"'metric' must be one of {tuple(METRICS)} (got {metric!r}).")
    labels = as_rows(labels)
    if has_text(labels):
        return _named_classes(labels, metric)
    y = torch.from_numpy(labels.astype(np.float64))  # None becomes NaN.
    values = y[~y.isnan()].unique()
    if values.isinf().any():
        raise ValueError("'y' holds infinite values. Mark a missing label with NaN.")
    if not len(values):
        raise ValueError("'y' has only missing values. Give some labels.")
    if metric == 'mae' or (metric is None and _are_real(labels, values)):
        return Targets(y, 'mae', notes=_left_out(y))

    # One negative value marks the missing labels, unless it is one of only two values,
    # as in ±1. Several negative values are classes.
    mark = None
    if (values < 0).sum() == 1 and (len(values) > 2 or (values == 0).any()):
        mark, values = float(values[0]), values[1:]
        y = y.masked_fill(y == mark, math.nan)
    if y.size(1) > 1:
        if values.tolist() not in ([0], [1], [0, 1], [-1, 1]):
            raise ValueError(
                f"'y' has {y.size(1)} columns, which hold other values than 0 and 1, "
                f"or -1 and 1. Compare one column at a time, or set metric='mae' to "
                f'regress.'
            )
        y = y.clamp(min=0)
        if not _is_one_hot(y):
            return Targets(y.float(), metric or 'roc_auc', notes=_left_out(y, mark))
        missing = y.isnan().all(dim=1, keepdim=True)
        y = y.argmax(dim=1, keepdim=True).double().masked_fill(missing, math.nan)
        mark = None
    notes = _left_out(y, mark)
    if (negative := int((values < 0).sum())) > 1:
        notes += (f'The {negative} negative values count as classes.',)
    return Targets(_classes(y[:, 0], metric, notes), metric or 'accuracy', notes=notes)


def _are_real(labels: np.ndarray, values: Tensor) -> bool:
    """Whether labels with these sorted distinct values are to be regressed, if the user
    has named no metric."""
    if labels.dtype == object:
        floats = any(
            not isinstance(cell, (numbers.Integral, np.bool_, type(None)))
            for cell in labels.flat
        )
    else:
        floats = labels.dtype.kind == 'f'
    if not floats or len(values) > _MOST_CLASSES + 1:
        return floats
    ids = values.tolist()
    if ids in ([0], [1], [0, 1], [-1, 1]):
        return False
    ids = ids[ids[0] < 0 :]  # One negative value may mark the missing labels.
    if ids == [0, 1] and labels.shape[1] > 1:
        return False
    if ids in [[*range(first, first + len(ids))] for first in (0, 1)]:
        raise ValueError(
            f"'y' holds floats, but only the whole numbers up to {values[-1]:g}, "
            f"which may be classes. Set metric='accuracy' to classify, or "
            f"metric='mae' to regress."
        )
    return True


def _is_one_hot(y: Tensor) -> bool:
    """Binary columns are one-hot classes, unless a row has several ones or only some of
    its labels. Then each column is a label of its own."""
    counts = y.sum(dim=1)[~y.isnan().all(dim=1)]
    if not (counts <= 1).all():
        return False
    if (counts == 0).any():
        raise ValueError(
            "'y' is one-hot, except for some rows of zeros. Fill those with NaN if "
            'they have no label, or add a column for their class.'
        )
    return True


def _classes(y: Tensor, metric: Optional[str], notes: tuple[str, ...]) -> Tensor:
    """Numbers the classes from 0, and gives -1 to a row with NaN."""
    labelled = ~y.isnan()
    ids, classes = y[labelled].unique(return_inverse=True)
    # If there are fewer than two rows for each value, the values are hardly classes.
    singletons = metric is None and len(ids) > max(len(classes) / 2, 10)
    if (ids % 1).any() or singletons:
        raise ValueError(
            f"'y' does not look like classes: it has {len(ids)} distinct values in "
            f'{len(classes)} labelled rows. Give each row its class, or give numbers '
            f"and set metric='mae' to regress."
        )
    if len(ids) < 2:
        raise ValueError(' '.join(["'y' needs at least two classes.", *notes]))
    return torch.full([len(y)], -1).index_put_([labelled], classes)


def _named_classes(labels: np.ndarray, metric: Optional[str]) -> Targets:
    """Numbers the names of classes in alphabetical order."""
    # A graph whose one label is NaN has not been read as text.
    cells = [cell if cell == cell else None for cell in labels.flat]
    names = set(cells) - {None}
    if not all(isinstance(name, (str, bytes)) for name in names):
        raise ValueError(
            "'y' mixes text and numbers. Give only one of the two, and mark a missing "
            'label with None.'
        )
    if metric == 'mae' or labels.shape[1] > 1:
        raise ValueError(
            "'y' holds text, which can only name one class for each row. Convert it to "
            'numbers to regress, or to columns of zeros and ones for several labels.'
        )
    number = {name: i for i, name in enumerate(sorted(names, key=str))}
    y = torch.tensor([number.get(cell, math.nan) for cell in cells], dtype=torch.double)
    notes = _left_out(y)
    classes = _classes(y, metric, notes)
    # Names do not tell which of two classes is sought, so it is the rarer one.
    positive = int((classes == 1).sum() <= (classes == 0).sum())
    if len(names) == 2 and metric in ('average_precision', 'f1'):
        notes += (f'The positive class is {str([*number][positive])!r}.',)
    return Targets(classes, metric or 'accuracy', positive, notes)


def _left_out(y: Tensor, mark: Optional[float] = None) -> tuple[str, ...]:
    """Returns the sentences that count the missing labels, which are NaN in ``y``."""
    if not (count := int(y.isnan().sum())):
        return ()
    note = f'Missing labels were left out: {count:,} of {y.numel():,}.'
    if mark is None:
        return (note,)
    note += f' A label of {mark:g} counts as missing.'
    if y.size(1) == 1:
        note += f" If it is a class, add {-mark:g} to 'y'."
    return (note,)
