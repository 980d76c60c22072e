"""Finds the eigenvectors with a filter's highest responses, by the Lanczos iteration.

This is the core of the solver for large components. It is block Lanczos (Golub and
Underwood 1977) with thick restarts (Wu and Simon 2000). The steps follow the pseudocode
in section 4.4 of Bai and others, Templates for the Solution of Algebraic Eigenvalue
Problems, with blocks in place of vectors, and with a restart added:

1. Start from a random block that has passed through the filter, and normalise it.
2. Multiply the newest block by the filter.
3. Subtract the product's parts along the last two blocks.
4. Orthogonalise it against all earlier blocks, and normalise it. It is the next block.
5. Solve the small eigenproblem of the filter within the span of the blocks. That gives
   approximate eigenpairs, which are called *Ritz pairs*.
6. Test their residuals for convergence.
7. If the test ends the run, compute the eigenvectors and return them.
8. Otherwise go back to step 2. If the memory is full, first shrink the span to the best
   Ritz vectors. That is called a *thick restart*.

``krylov`` does the linear algebra of these steps, and this module takes the decisions.

A random block can find only as many copies of an eigenvalue as it has columns. When a
run has found that many, there may be more, so it ends and asks for a wider block.
"""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .filter import Band, Filter
from .krylov import Krylov
from .operator import Operator
from .problem import SolverError
from .ties import NOISE, TIE

# A computed eigenvector may have a part of this length along the modes above the band.
_ANGLE = 1e-3
# Ritz values within this many times their residual may be copies of one eigenvalue.
_COPIES = 30
# A run that ends early keeps only the pairs whose residual is this many times below its
# tolerance. The same factor serves wherever a test needs a clear margin.
_MARGIN = 30
_BEST_RATE = 12  # One step rarely divides the residuals by more than this.
_ROUND = 15  # Starting again with a new filter costs about this many steps.
# A run gives up after this many products with the matrix, or after this many steps.
_MAX_PRODUCTS, _MAX_STEPS = 100_000, 2000


class State(enum.Enum):
    """Why a run has ended."""

    CONVERGED = enum.auto()  # All wanted pairs were found.
    COPIES = enum.auto()  # An eigenvalue may have more copies than were found.
    UNSUITED = enum.auto()  # Another filter would find the rest much sooner.
    # The filter's own errors exceed what a pair's tolerance allows.
    ROUNDING = enum.auto()


class Outcome(NamedTuple):
    """The result of a run. Its pairs are *final*: accurate enough to be kept."""

    state: State
    values: np.ndarray  # These are the eigenvalues of the final pairs, ascending.
    vectors: Tensor  # The columns are the known vectors, and then the final ones.
    band: Band  # This estimates where the eigenvalues lie that are still wanted.


class Lanczos:
    """One run of the iteration, which seeks the lowest ``num`` unknown eigenpairs.

    Args:
        operator: The matrix. Only its size and its inner product are used here.
        filter: The function of the matrix to multiply by.
        known: The eigenvectors that are already known, as columns.
        first: The filtered random block to start from.
        num: The number of wanted pairs.
        tolerance: The largest residual allowed, as a share of the band's width.
        lowest: The lowest known eigenvalue, or infinity if none is known.
    """

    def __init__(
        self,
        operator: Operator,
        filter: Filter,
        known: Tensor,
        first: Tensor,
        num: int,
        tolerance: float,
        lowest: float,
    ) -> None:
        self.filter, self.num, self.tolerance = filter, num, tolerance
        self.width, self.lowest, self.steps = first.size(1), lowest, 0
        # The space has room for 3 * num + spare vectors, with which most graphs
        # converge before a restart. Hardly any graph converges with fewer than
        # _first_look vectors, so the first test for convergence waits until then.
        spare = min(9 * self.width, 2 * num + 5 * self.width // 2 + 96)
        room = operator.size - known.size(1) - self.width
        self._first_look = min(int(1.6 * num) + 3 * self.width, 3 * num + spare)
        # 1. Start from the random block, which Krylov makes orthonormal.
        self.space = Krylov(operator, known, first, min(3 * num + spare, room))
        self._is_float64 = first.dtype == torch.float64
        # The Ritz value at this index, half a block past the wanted ones, becomes
        # `Band.edge`: the eigenvalue from which a polynomial filter damps.
        self._edge = num + self.width // 2

    def run(self, report: Callable[[float], None]) -> Outcome:
        """Iterates until one of the reasons in :class:`State` ends the run.

        The steps are numbered as at the top of this module. ``report`` is called with
        an estimate of the share of the work that is done.
        """
        space, num = self.space, self.num
        steps, worst = self._first_look // self.width, math.inf
        while True:
            # 2. to 4. Add blocks. A test is costly, so several are added before each.
            self._extend(steps, report)

            # 5. Compute the Ritz pairs, and turn their responses into eigenvalues.
            ritz = space.ritz_pairs()
            responses = ritz.values.numpy()
            if responses[-1] < -_MARGIN * abs(responses[0]):
                # A polynomial filter is hugely negative above the interval that it
                # damps, so an eigenvalue lies higher than the estimate of the highest.
                raise SolverError(
                    'the polynomial filter underestimated the highest eigenvalue'
                )
            values = self.filter.eigenvalues(responses)

            # 6. Test for convergence. A pair's `excess` is its residual divided by its
            # tolerance, so it has converged at 1 or less. A tolerance below the
            # filter's own errors could never be met, and is raised to those.
            residuals = ritz.residuals[:, :num].norm(dim=0).numpy()
            tolerances = self._tolerances(responses, values[:num])
            noise = self.filter.noise * np.abs(responses).max()
            excess = residuals / tolerances.clip(min=noise)

            # If the run ends early, it keeps this many of the lowest pairs. Later
            # rounds inherit their errors, so they have to converge by a margin.
            final = _leading((excess <= 1 / _MARGIN) & (tolerances >= noise))
            copies = self._end_of_copies(responses, values, residuals + noise, excess)
            # `worst` is the logarithm of the largest excess, and `earlier` is what that
            # was at the previous test.
            earlier, worst = worst, math.log(max(excess.max(), 1))
            state = None
            if copies > 0:
                state, final = State.COPIES, min(final, copies, num - 1)
            elif excess.max() <= 1 and (self._is_float64 or tolerances.min() >= noise):
                state, final = State.CONVERGED, num
            elif excess.max() <= 1:
                state = State.ROUNDING
            elif excess[0] > _MARGIN or worst * steps > _ROUND * (earlier - worst):
                # Either the lowest pair is still far from converged, or at its present
                # rate the worst pair needs more steps than a new round costs. A better
                # filter may help.
                if not self.filter.suits(self._band(values, final)):
                    state = State.UNSUITED

            # 7. Compute the final eigenvectors, and return them.
            if state is not None:
                band = self._band(values, min(final, num - 1))
                return Outcome(state, values[:final], space.vectors(ritz, final), band)

            # 8. Restart if the space is full. A third of the unwanted vectors stay,
            # since they speed up the wanted ones.
            if space.is_full():
                space.restart(ritz, num + (space.capacity - num) // 3)
            # The next test waits until the worst pair could have converged, and until
            # the space has gained one vector for each pair that has not converged.
            for_the_worst = int(worst / math.log(_BEST_RATE))
            steps = max(for_the_worst, math.ceil((excess > 1).sum() / self.width))

    def _extend(self, steps: int, report: Callable[[float], None]) -> None:
        """Adds ``steps`` blocks to the space, or as many as it has room for."""
        for _ in range(steps):
            if self.space.is_full():
                return
            if self.steps > min(_MAX_STEPS, _MAX_PRODUCTS / self.filter.products):
                raise SolverError('the Lanczos iteration did not converge')
            self.space.extend(self.filter)
            self.steps += 1
            # The total of steps is unknown, so the reported share only approaches 1.
            report(-math.expm1(-self.steps * self.width / self._first_look))

    def _band(self, values: np.ndarray, first: int) -> Band:
        """Returns the band of the wanted ``values`` from index ``first`` on.

        ``Band.edge`` is moved above all copies of the top that the Ritz values show, so
        that a filter that is fitted to this band does not damp the top.
        """
        top = values[self.num - 1]
        beyond = int(values.searchsorted(top + TIE * self._width(values), 'right'))
        edge = min(max(self._edge, beyond), len(values) - 1)
        quartile = min(first + (self._edge - first) // 4, self.num - 1)
        return Band(*values[[first, quartile, self.num - 1, edge]].tolist())

    def _width(self, values: np.ndarray) -> float:
        """Returns the width of the whole band, including the known modes.

        It is never so small that ``TIE`` times the width falls below the noise, just as
        in the module ``ties``.
        """
        top = values[self.num - 1]
        return max(top - min(values[0], self.lowest), NOISE / TIE * abs(top))

    def _tolerances(self, responses: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns the residual under the filter that each wanted pair has to reach.

        That is the smallest of four limits. ``responses`` holds all Ritz values, and
        ``values`` holds the eigenvalues that the wanted ones stand for.
        """
        width, wanted = self._width(values), responses[: self.num]

        def drop(share: float) -> np.ndarray:
            """Returns by how much each response falls if its eigenvalue rises by this
            share of the band's width."""
            response = self.filter.response
            return response(values) - response(values + share * width)

        # A residual r leaves an error of r / g in the vector, where g is the gap
        # between its response and those of the modes beyond the band.
        gaps = wanted - responses[self._edge]
        # Inside a large cluster of nearly equal eigenvalues, the gaps vanish and every
        # vector has a small residual. A slightly lower eigenvalue could then be missed:
        # it adds to the residual only in proportion to the part of the random block
        # that lies along its mode. `overlap` estimates that part.
        overlap = min(5 * math.sqrt(self.width / self.space.operator.size), 0.2)
        top = abs(values[-1])
        return np.minimum.reduce(
            [
                # 1. The vector's error is at most _ANGLE. In a cluster, it is enough
                # that a missed lower eigenvalue would have shown in the residual.
                np.maximum(_ANGLE * gaps, drop(TIE * overlap)),
                # 2. Its part along the high modes is at most _ANGLE. Their responses
                # are near zero, so the gap to them is the vector's own response.
                _ANGLE * wanted,
                # 3. The eigenvalue's error is within the tolerance.
                drop(self.tolerance),
                # 4. The residual under the matrix itself is small enough for `check`.
                2 * self.tolerance * top / self.filter.amplification(wanted),
            ]
        ).clip(min=0)

    def _end_of_copies(
        self,
        responses: np.ndarray,
        values: np.ndarray,
        errors: np.ndarray,
        excess: np.ndarray,
    ) -> int:
        """Looks for an eigenvalue of which as many copies have converged as a block has
        columns, and which may therefore have more.

        It returns the index just after the first such copies, or 0 if there are none.
        The band's top does not count, because its further copies are not wanted.
        """
        converged = _leading(excess <= 1)
        if converged < self.width or self.width >= self.num:
            return 0
        # Each run of `width` consecutive Ritz values is a candidate. Its values may be
        # copies if their spread is small beside their errors.
        runs = np.lib.stride_tricks.sliding_window_view(errors[:converged], self.width)
        spread = responses[: len(runs)] - responses[self.width - 1 : converged]
        below = values[self.num - 1] - TIE / 10 * self._width(values)
        doubtful = (values[: len(runs)] < below) & (spread <= _COPIES * runs.max(1))
        return int(doubtful.argmax()) + self.width if doubtful.any() else 0


def _leading(marks: np.ndarray) -> int:
    """Returns how many of ``marks`` are true before the first that is false."""
    return int(np.logical_and.accumulate(marks).sum())
