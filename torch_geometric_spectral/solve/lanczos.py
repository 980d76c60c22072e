"""Block Lanczos with thick restarts: when to look, to restart and to stop."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from .blocks import LANES
from .filter import Band, Filter
from .krylov import Krylov
from .problem import SolverError
from .ties import TIE

_MODES_PER_COLUMN = 10  # Of a block; twice as many on a thin graph.
_ANGLE = 1e-3  # The error allowed in a vector, towards the modes beyond the band.
_COPIES = 100  # Ritz values within this many residuals may be one eigenvalue.
_BAD_LUCK = 100  # A random block's share of a mode may be this far below the mean.
_BEST_RATE = 12  # A step rarely divides the residuals by more.
_SINGLE_SIZE = 1024  # Up to here, float32 keeps Ritz vectors orthogonal enough.
# Sizes of the space, in vectors for each mode and in further blocks:
_FIRST_LOOK = (1.6, 4)  # Hardly any graph converges before this,
_CAPACITY = (3.0, 9)  # and most do within this.
_SPARE_KEPT = 1 / 3  # A restart keeps this share of the vectors beyond the band.
_MAX_RESTARTS = 200
_MAX_PRODUCTS = 100_000


class Outcome(NamedTuple):
    """Without ``vectors``, the iteration needs a new filter, fitted to ``band``."""

    band: Band
    values: np.ndarray
    # The null vector comes first. Made last, they can reuse the filter's memory.
    vectors: Optional[Callable[[], Tensor]] = None
    needs_float64: bool = False


def block_width(num: int, thin: bool) -> int:
    """Narrow blocks need fewer vectors in all. Wide ones multiply faster, and find
    more copies of an eigenvalue at once, of which a thin graph seldom has many."""
    if num <= LANES:
        return LANES // 2
    return LANES * math.ceil(num / (_MODES_PER_COLUMN * (1 + thin) * LANES))


def _size(rule: tuple[float, int], num: int, width: int) -> int:
    return int(rule[0] * num) + rule[1] * width


class Lanczos:
    """Finds the ``num`` lowest eigenpairs after the filter's null vector.

    Args:
        filter: What to multiply by.
        num: How many pairs are wanted.
        width: How many vectors make a block.
        tolerance: The largest residual, as a share of the band's top.
        report: Is told the share of the work that is done.
    """

    def __init__(
        self,
        filter: Filter,
        num: int,
        width: int,
        tolerance: float,
        report: Callable[[float], None],
    ) -> None:
        self.filter, self.num, self.tolerance = filter, num, tolerance
        self.report, self.width = report, width
        capacity = min(_size(_CAPACITY, num, width), len(filter.null) - 2 * width)
        self._first_look = _size(_FIRST_LOOK, num, width)
        self.space = Krylov(filter, self.width, capacity)
        self._edge = num + self.width // 2
        self._steps = 0

    def run(self) -> Outcome:
        space, num = self.space, self.num
        steps, restarts, steps_per_draw = self._first_look // self.width, 0, 0
        polished = False
        while restarts < _MAX_RESTARTS:
            steps -= self._extend(steps)
            rough = restarts == 0 and space.size <= _SINGLE_SIZE
            ritz = space.ritz_pairs(self.filter.null.dtype if rough else torch.float64)
            responses = ritz.values.numpy()
            residuals = ritz.residuals[:, :num].norm(dim=0).numpy()
            values = self.filter.eigenvalues(responses[: self._edge + 1])
            band = Band(*values[[0, self._edge // 4, num - 1, -1]].tolist())
            values = values[:num]

            tolerances = self._tolerances(responses, values)
            noise = torch.finfo(self.filter.null.dtype).eps * np.abs(responses).max()
            excess = residuals / tolerances.clip(min=noise)
            kept = num + int(_SPARE_KEPT * (space.capacity - num))
            if steps <= 0 and excess.max() <= 1:
                if tolerances.min() < noise and self.filter.null.dtype != torch.float64:
                    return Outcome(band, values, needs_float64=True)
                steps_per_draw = steps_per_draw or self._steps
                steps = self._steps_to_reveal(responses, values, residuals + noise)
                if steps == 0:
                    return Outcome(band, values, partial(space.filtered, ritz, num))
                if not (polished or space.is_full()):
                    steps, polished = 1, True  # Smaller residuals may end the doubt.
                    continue
                steps = min(steps, steps_per_draw)
                space.restart(ritz, num)
                space.draw()
                restarts += 1
                continue
            steps = max(steps, self._steps_to_converge(excess))
            if space.is_full():
                if space.num_draws == 1 and not self.filter.suits(band):
                    return Outcome(band, values)
                space.restart(ritz, kept)
                restarts += 1
        raise SolverError('the Lanczos iteration did not converge')

    def _extend(self, steps: int) -> int:
        """Takes as many of these steps as there is room for, and counts them."""
        start = self._steps
        while self._steps < start + steps and not self.space.is_full():
            if self._steps * self.filter.products > _MAX_PRODUCTS:
                raise SolverError('the Lanczos iteration did not converge')
            self.space.extend(self.filter)
            self._steps += 1
            self.report(-math.expm1(-self._steps * self.width / self._first_look))
        return self._steps - start

    def _steps_to_converge(self, excess: np.ndarray) -> int:
        """A low estimate, from each residual as a multiple of its tolerance."""
        for_the_worst = int(math.log(max(excess.max(), 1), _BEST_RATE))
        return max(for_the_worst, math.ceil((excess > 1).sum() / self.width), 1)

    def _tolerances(self, responses: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The residual under the filter that each wanted pair has to reach."""
        top, wanted = abs(values[-1]), responses[: self.num]

        def drop(share: float) -> np.ndarray:
            response = self.filter.response
            return response(values) - response(values + share * top)

        # A residual r, at a gap g from the modes that are not found, leaves an error
        # of r / g in the vector.
        gaps = wanted - responses[self._edge]
        # Inside one large cluster, any vector has a small residual. A lower eigenvalue
        # then shows only through the share of a random block that points its way.
        share = math.sqrt(self.width / len(self.filter.null))
        return np.minimum.reduce(
            [
                np.maximum(_ANGLE * gaps, drop(TIE * share)),
                _ANGLE * wanted,
                drop(self.tolerance),
                2 * self.tolerance * top / self.filter.amplification(wanted),
            ]
        )

    def _steps_to_reveal(
        self, responses: np.ndarray, values: np.ndarray, errors: np.ndarray
    ) -> int:
        """How long a new random block would take to show copies of an eigenvalue that
        may be missing, or 0 if none can be.

        Each random vector finds one copy, so an eigenvalue that has as many copies as
        there were vectors may have more. The band's last eigenvalue may lack some.
        """
        drawn = self.space.num_draws * self.width
        if drawn > self.num:
            return 0
        runs = np.lib.stride_tricks.sliding_window_view(errors, drawn)
        first, last = responses[: len(runs)], responses[drawn - 1 : self.num]
        inside = values[: len(runs)] < values[-1] - TIE / 10 * abs(values[-1])
        doubtful = first[inside & (first - last <= _COPIES * runs.max(axis=1))]
        if len(doubtful) == 0:
            return 0
        # By Chebyshev's bound, a copy then outgrows all that lies beyond the band.
        top, least = responses[self.num - 1], min(responses[-1], 0)
        rate = math.acosh(1 + 2 * (doubtful.min() - top) / (top - least))
        return math.ceil(math.log(_BAD_LUCK * math.sqrt(len(self.filter.null))) / rate)
