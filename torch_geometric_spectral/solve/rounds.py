"""Runs the Lanczos iteration in rounds, until all wanted pairs are found and checked.

Most problems take one round. A round ends early if its filter fits the band badly, if
an eigenvalue may have more copies than it can find, or if rounding errors are too
large. Its converged pairs are then *locked* (Stathopoulos 2007): they are kept as they
are, and later rounds search only among the vectors orthogonal to them. The next round
gets a filter fitted to the rest of the band, and a new random block.
"""

import math
from collections.abc import Callable
from typing import Optional

import numpy as np
import torch
from torch import Tensor

from . import blocks
from .check import checked_values
from .filter import Band, Filter, Known
from .lanczos import Lanczos, State
from .operator import Operator
from .problem import OUTLIER, BandLost, Indefinite, NeedsFloat64, SolverError

# A band cannot be told from zero if its top is below this share of `Operator.scale`.
RESOLVED = 1e-12
# The iteration aims at residuals of this share of the band's width.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-8}
_MAX_ROUNDS = 30  # The solver gives up after this many rounds.

# A function of this type makes each round's filter. It takes the previous round's
# estimate of the band, which is None in the first round, and the known pairs.
Fit = Callable[[Optional[Band], Known], Filter]


def block_width(num: int) -> int:
    """Returns the number of columns of a block, for a search for ``num`` pairs.

    It is a compromise: narrow blocks need fewer vectors in all, and wide ones multiply
    faster for each vector.
    """
    lanes = blocks.LANES
    return lanes // 2 if num <= lanes else lanes * math.ceil(num / (12 * lanes))


def lowest_pairs(
    operator: Operator,
    fit: Fit,
    null: Tensor,
    num: int,
    dtype: torch.dtype,
    report: Callable[[float], None] = lambda share: None,
    relative: bool = False,
) -> tuple[np.ndarray, Tensor]:
    """Returns the lowest ``num`` eigenvalues, and this rank's rows of their vectors.

    Args:
        operator: The matrix.
        fit: The function that makes each round's filter.
        null: The null vector as one column of length 1, in float64. It has no columns
            if no null vector is known.
        num: The number of wanted pairs, including the null vector.
        dtype: The precision to try first, which also sets the tolerance. The vectors
            are returned in float64 if float32 was not accurate enough.
        report: A function that is called with the share of the work that is done.
        relative: Whether each eigenvalue's error must be within 1e-4 of that
            eigenvalue. Otherwise it need only be within 1e-4 of the band's top.
    """

    def solve(dtype: torch.dtype, tolerance: float) -> tuple[np.ndarray, Tensor]:
        known = Known(np.zeros(null.size(1)), null.to(operator.device, dtype))
        values, vectors = _rounds(operator, fit, known, num, tolerance, report)
        found = values[null.size(1) :]
        found[:] = checked_values(operator, vectors, found, tolerance, relative)
        if found.min() < operator.least:
            raise Indefinite
        return values, vectors

    # Inner products square the matrix's entries, and those squares must not overflow.
    fits_float32 = operator.bound < OUTLIER**3 * operator.scale
    if (
        dtype == torch.float32
        and fits_float32
        and blocks.float32_keeps_digits(operator.device)
    ):
        try:
            return solve(dtype, TOLERANCE[dtype])
        except NeedsFloat64:
            pass
    return solve(torch.float64, TOLERANCE[torch.float64 if relative else dtype])


def _rounds(
    operator: Operator,
    fit: Fit,
    known: Known,
    num: int,
    tolerance: float,
    report: Callable[[float], None],
) -> Known:
    """Adds to the ``known`` pairs, round by round, until it can return ``num``."""
    band, width = None, block_width(num - len(known.values))
    for seed in range(_MAX_ROUNDS):
        wanted, dtype = num - len(known.values), known.vectors.dtype
        # A widened block shrinks again when few pairs are left to find. It then gets a
        # column for each of those, rounded up to a multiple of LANES.
        width = min(width, max(block_width(wanted), wanted + -wanted % blocks.LANES))
        filter, first = fit(band, known), operator.random(width, dtype, seed)
        # The random block passes through the filter before it joins the space. It holds
        # almost nothing of the band, so keeping it would only make every later
        # orthogonalisation longer. The pass also removes the random entries at nodes
        # with a penalty, which would multiply them until they outweigh the whole band.
        operator.deflate(first, known.vectors)
        first = filter.apply(first, torch.empty_like(first))
        lowest = known.values.min(initial=math.inf)
        state, values, vectors, band = Lanczos(
            operator, filter, known.vectors, first, wanted, tolerance, lowest
        ).run(report)
        del filter, first

        noise = 10 * torch.finfo(dtype).eps * operator.bound
        if values.min(initial=band.bottom) < operator.least - noise:
            raise Indefinite
        if abs(band.top) < RESOLVED * operator.scale:
            raise BandLost
        # No known eigenvalue should lie above the lowest new one, up to the tolerance.
        slack = TOLERANCE[torch.float32] * abs(band.top)
        ceiling = max(values.min(initial=math.inf) + slack, 0)
        if known.values.max(initial=0) > ceiling:
            # An earlier round skipped a mode, so it may have skipped others. The pairs
            # that it found above that mode are dropped, and searched for again.
            sure = int(known.values.searchsorted(ceiling, side='right'))
            known = Known(known.values[:sure], known.vectors[:, :sure])
            band = band._replace(bottom=values[0])
            continue
        known = Known(np.append(known.values, values), vectors)
        if state is State.CONVERGED:
            return known
        if state is State.COPIES:
            width *= 4  # A wider block can find more copies of an eigenvalue.
        if state is State.ROUNDING and len(values) == 0:
            # Rounding prevented all progress, so the next round works in float64.
            known = known._replace(vectors=vectors.double())
    raise SolverError(f'the iteration did not converge with {_MAX_ROUNDS} filters')
