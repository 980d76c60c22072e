"""Says how to learn and score the labels."""

import math
import statistics
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .metrics import average_precision, f1, roc_auc

# Each metric has this heading in the table.
METRICS = {
    'accuracy': 'Accuracy, %',
    'roc_auc': 'ROC AUC, %',
    'average_precision': 'Average precision, %',
    'f1': 'F1, %',
    'mae': 'Mean absolute error',
}
# These metrics score each class or binary label by itself, and are then averaged.
_OF_ONE_LABEL = {'roc_auc': roc_auc, 'average_precision': average_precision, 'f1': f1}


def sign_of(metric: str) -> int:
    """Returns 1 if higher scores are better, and -1 if lower ones are."""
    return -1 if metric == 'mae' else 1


class Targets(NamedTuple):
    """The labels of ``M`` nodes or graphs, and the metric that scores them.

    Classes have the shape ``[M]`` and count from 0, with -1 for a missing one. Binary
    labels and real numbers have the shape ``[M, T]``, with NaN for a missing one.
    """

    y: Tensor
    metric: str
    positive: int = 1  # Of two classes, average precision and F1 score this one.
    notes: tuple[str, ...] = ()  # These sentences tell how the labels were read.

    @property
    def width(self) -> int:
        """The number of outputs that a model needs."""
        return int(self.y.max()) + 1 if self.y.dim() == 1 else self.y.size(1)

    def labelled(self) -> Tensor:
        """Returns the mask of the rows that have at least one label."""
        return self.y >= 0 if self.y.dim() == 1 else ~self.y.isnan().all(dim=1)

    def standardised(self, train: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the targets to learn, and the unit of each column. Real numbers are
        shifted and scaled to a median of 0 and a mean absolute value of 1 on the
        ``train`` rows."""
        if self.metric != 'mae':
            return self.y, torch.ones(1)
        y = self.y - self.y[train].nanmedian(dim=0).values.nan_to_num()
        unit = y[train].abs().nanmean(dim=0)
        unit = unit.where(unit > 0, 1)
        return (y / unit).float(), unit

    def trivial(self, train: Tensor) -> Tensor:
        """Returns the best constant output for the ``train`` rows. It predicts the
        commonest class, or the median, which is 0 once the targets are standardised."""
        if self.y.dim() == 1:
            return self.y[train].bincount(minlength=self.width).float()
        if self.metric == 'mae':
            return torch.zeros(self.width)
        return self.y[train].nanmean(dim=0).nan_to_num() - 0.5

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """Returns the training loss, in which missing labels do not count."""
        if y.dim() == 1:
            return F.cross_entropy(out, y)
        loss = F.l1_loss if self.metric == 'mae' else F.binary_cross_entropy_with_logits
        known = ~y.isnan()
        return (loss(out, y.nan_to_num(), reduction='none') * known).sum() / known.sum()

    def score(self, out: Tensor, y: Tensor, unit: Tensor) -> float:
        """Returns the metric in per cent, or an error in the targets' own units. It is
        NaN if these rows are too few for the metric. All tensors are on the host."""
        if self.metric == 'mae':
            return float(((out - y).abs() * unit).nanmean())
        if self.metric == 'accuracy':
            right = out.argmax(1) == y if y.dim() == 1 else ((out > 0) == y)[y == y]
            return 100 * float(right.double().mean())
        if y.dim() == 1:
            # Each class becomes a binary label. F1 needs the model's one choice.
            width = out.size(1)
            if self.metric == 'f1':
                out = F.one_hot(out.argmax(dim=1), width)
            else:
                out = out.double().log_softmax(dim=1)
            scored = [self.positive] if width == 2 else [*range(width)]
            out, y = out[:, scored], y[:, None] == torch.tensor(scored)
        scores = []
        for outputs, labels in zip(out.numpy().T, y.numpy().T):
            known = ~np.isnan(labels)
            score = _OF_ONE_LABEL[self.metric](outputs[known], labels[known] == 1)
            if not math.isnan(score):
                scores.append(score)
        return 100 * statistics.fmean(scores) if scores else math.nan
