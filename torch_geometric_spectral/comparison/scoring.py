"""Scores the models of one seed: a network, label propagation, or a constant."""

import time
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .propagation import propagate_labels
from .table import Run
from .targets import sign_of
from .task import Task, Trial
from .training import Examples, predict


class Scorer(NamedTuple):
    """Scores outputs on the validation and the test set of one trial."""

    task: Task
    trial: Trial
    groups: Tensor  # The jackknife's group of each node or graph that is ever tested.

    def constant(self) -> Run:
        """Scores the best constant output."""
        sets = self.trial.validation, self.trial.test
        out = (self.trial.trivial.expand(len(_labels(s)), -1) for s in sets)
        return self._run(*out)

    def network(self, net: Module, start: float) -> Run:
        """Scores a network whose training began at the time ``start``."""
        sets = self.trial.validation, self.trial.test
        out = [predict(net, batches)[0].cpu() for batches in sets]
        seconds = time.perf_counter() - start
        size = sum(parameter.numel() for parameter in net.parameters())
        return self._run(*out)._replace(parameters=size, seconds=seconds)

    def label_propagation(self) -> Run:
        """Scores label propagation on one graph. Validation data chooses its setting,
        as it chooses a network's epoch."""
        start, targets = time.perf_counter(), self.task.targets
        sets = self.trial.train, self.trial.validation, self.trial.test
        train, validation, test = (torch.as_tensor(s[0].rows).cpu() for s in sets)
        y, truth = _labels(self.trial.train), _labels(self.trial.validation)
        sign = sign_of(targets.metric)
        out = max(
            propagate_labels(self.task.graphs[0], train, y, targets),
            key=lambda out: sign * self._score(out[validation], truth),
        )
        seconds = time.perf_counter() - start
        return self._run(out[validation], out[test])._replace(seconds=seconds)

    def _score(self, out: Tensor, y: Tensor) -> float:
        return self.task.targets.score(out, y, self.trial.unit)

    def _run(self, validation: Tensor, test: Tensor) -> Run:
        y, group = _labels(self.trial.test), self.groups[self.trial.members]
        kept = (group != i for i in range(int(self.groups.max()) + 1))
        return Run(
            self._score(validation, _labels(self.trial.validation)),
            self._score(test, y),
            [self._score(test[rows], y[rows]) for rows in kept],
        )


def _labels(batches: list[Examples]) -> Tensor:
    return torch.cat([batch.y for batch in batches]).cpu()
