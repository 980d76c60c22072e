"""Holds the result of a comparison, and prints it as a table with a verdict."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .margin import chance_margin
from .models import WITH_MODES
from .targets import METRICS, sign_of


class Run(NamedTuple):
    """One model's results with one seed."""

    validation: float
    test: float
    without_groups: list[float]  # The test score without each group of the jackknife.
    parameters: int = 0
    seconds: float = 0.0


class Row(NamedTuple):
    """One model's results, over all seeds."""

    name: str
    mean: float  # The mean of the test scores.
    spread: float  # The standard deviation of the test scores.
    parameters: int
    seconds: float  # The time for one seed, including the eigenbasis if it is used.
    scores: list[float]  # The test score of each seed.
    validation: float  # The mean score on validation data.

    @classmethod
    def of(cls, name: str, runs: Iterable[Run]) -> 'Row':
        validation, test, _, parameters, seconds = zip(*runs)
        mean = statistics.fmean
        spread = statistics.stdev(test) if test[1:] else float('nan')
        return cls(
            name,
            mean(test),
            spread,
            parameters[0],
            mean(seconds),
            [*test],
            mean(validation),
        )


class Tested(NamedTuple):
    """How much the models were tested on."""

    kind: str  # The members of the test sets are 'node's or 'graph's.
    size: int  # The mean size of one seed's test set.
    members: int  # The number of distinct members over all seeds.


class Contest(NamedTuple):
    """How the best model with modes fared against one rival."""

    rival: Row
    lead: float  # It is positive if the model with modes is better.
    margin: float  # A lead counts only beyond this.

    @property
    def won(self) -> bool:
        return self.lead > self.margin


class Comparison(list[Row]):
    """A list with one row for each model, which prints as a table and a verdict."""

    # A result that was pickled by release 0.3 has only its rows and its metric.
    notes: Sequence[str] = ()
    _tested = Tested('example', 0, 0)
    _without_groups: Mapping[str, np.ndarray] = {}

    def __init__(
        self,
        runs: Mapping[str, list[Run]],
        metric: str,
        tested: Tested,
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(Row.of(*item) for item in runs.items())
        self.metric, self.notes, self._tested = metric, notes, tested
        self._without_groups = {
            name: np.mean([run.without_groups for run in own], axis=0)
            for name, own in runs.items()
        }

    @property
    def helped(self) -> bool:
        """Whether the best model with modes beats every model without."""
        return all(contest.won for contest in self._contests())

    @property
    def beat_gcn(self) -> bool:
        """Whether the best model with modes beats ``GCNConv``."""
        return self._against_gcn().won

    @property
    def verdict(self) -> str:
        """The finding in words, with the figures that it rests on."""
        ours, gcn = self._ours(), self._against_gcn()
        # The hardest rival is the best of those that were not beaten, or else of all.
        hardest = min(self._contests(), key=lambda contest: (contest.won, contest.lead))
        kind, size, _ = self._tested
        test_set = f'{size:,} test {kind}{"s" * (size != 1)}' if size else 'test data'
        best = f'The best model with them, {ours.name}, scores {self._score(ours)}'
        if math.isinf(hardest.margin):
            reason = 'One seed' if len(ours.scores) == 1 else 'So little test data'
            return (
                f'{reason} cannot tell whether the modes helped. {best} on {test_set}. '
                f'GCNConv scores {self._score(gcn.rival)}, and the best without modes, '
                f'{hardest.rival.name}, {self._score(hardest.rival)}.'
            )
        finding = 'helped' if hardest.won else 'did not help beyond chance'
        return (
            f'The modes {finding}. {best} on {test_set}. '
            f'Did it beat GCNConv? {self._answer(gcn)} '
            f'Did it beat everything without modes? {self._answer(hardest)}'
        )

    def _ours(self) -> Row:
        """Returns the row with modes that is best on validation data."""
        rows = (row for row in self if row.name in WITH_MODES)
        return max(rows, key=lambda row: sign_of(self.metric) * row.validation)

    def _contests(self) -> list[Contest]:
        """Returns a contest with each model without modes. Asking that all are won
        needs no correction for their number: one equal rival suffices to lose."""
        return [self._contest(row) for row in self if row.name not in WITH_MODES]

    def _against_gcn(self) -> Contest:
        return self._contest(next(row for row in self if row.name == 'GCNConv'))

    def _contest(self, rival: Row) -> Contest:
        ours, margin = self._ours(), math.inf
        leads = sign_of(self.metric) * np.subtract(ours.scores, rival.scores)
        if scores := self._without_groups:
            of_groups = scores[ours.name] - scores[rival.name]
            margin = chance_margin(leads, of_groups, self._tested.members)
        margin = max(margin, ours.spread, rival.spread)
        return Contest(rival, float(leads.mean()), margin)

    def _answer(self, contest: Contest) -> str:
        rival, lead, margin = contest
        digits = '.3g' if self.metric == 'mae' else '.1f'
        if lead <= 0:
            how = f'trails {rival.name} by {-lead:{digits}}'
            return f'No: it {how if lead else f"ties with {rival.name}"}.'
        answer, side = ('Yes', 'beyond') if contest.won else ('Not clearly', 'within')
        return (
            f'{answer}: it leads {rival.name} by {lead:{digits}}, {side} the margin of '
            f'{margin:{digits}}.'
        )

    def _score(self, row: Row) -> str:
        mean, spread = ('.4g', '.2g') if self.metric == 'mae' else ('.1f', '.1f')
        text = f'{row.mean:{mean}}'
        return f'{text} ± {row.spread:{spread}}' if len(row.scores) > 1 else text

    def __repr__(self) -> str:
        lines = [(METRICS[self.metric], 'Mean ± spread', 'Parameters', 'Seconds')]
        for row in self:
            size, seconds = f'{row.parameters:,}', f'{row.seconds:.1f}'
            lines.append((row.name, self._score(row), size, seconds))
        a, b, c, d = (max(map(len, column)) for column in zip(*lines))
        table = [f'{n:<{a}}  {s:>{b}}  {p:>{c}}  {t:>{d}}' for n, s, p, t in lines]
        return '\n'.join([*table, '', *self.notes, self.verdict])
