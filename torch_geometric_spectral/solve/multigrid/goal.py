"""Says how accurate each mode must be, and judges how far the iteration has come."""

from typing import Optional

import numpy as np
import torch

from ..problem import NeedsFloat64, Problem, SolverError, typical
from ..refine import NOISY
from ..rounds import TOLERANCE
from ..ties import whole_eigenspaces

# The spare modes must reach this share above the band. The closer the next eigenvalue
# lies, the slower the iteration is, and a shifted inverse then serves better.
_LEAST_GAP = 0.03
# Rounding may take this share of the error that an eigenvalue is allowed.
_ROUNDING_SHARE = 0.1
# An exact solve may miss no eigenvalue that lies this share of the band below its top.
_EXACT = TOLERANCE[torch.float32] / 2
# A mode takes one more step after its residual was measured, so that residual may be
# this many times what an exact solve aims at.
_LAG = 3
# A value's error is seldom above the largest fall, in the last correction, among the
# values that are up to this many places away.
_NEAR = 4
_ROUNDINGS = 4  # Each entry of a vector may be off by this many rounding errors.


class Goal:
    """The lowest ``num`` eigenpairs, each value at most ``tol`` times itself too high.

    With ``tol=None``, the pairs must be as exact as the Lanczos iteration makes them in
    ``dtype``. The methods take the ascending ``values`` of all modes, spare ones too.
    """

    def __init__(
        self, problem: Problem, num: int, dtype: torch.dtype, tol: Optional[float]
    ) -> None:
        self.num, self.dtype, self.tol = num, dtype, tol
        self.known = int(problem.null is not None)  # This many modes need no solve.
        self._scale, flat = typical(problem.diagonal), problem.flat()
        # The diagonal magnifies rounding errors. On a smooth vector, it does so by the
        # first of these factors in the residual, and by the second in the value.
        flat = flat / np.linalg.norm(flat)
        self._in_residual = np.linalg.norm(problem.diagonal * flat)
        self._in_value = np.linalg.norm(problem.diagonal * flat**2)

    def scales(self, values: np.ndarray) -> np.ndarray:
        """Returns what each wanted value's error is measured by. That is the value, or
        the band's width if that is smaller, since filters tell modes apart by it."""
        scales = values[: self.num].clip(max=values[self.num - 1] - values[0])
        scales[: self.known] = scales[self.known]
        return scales

    def fall(self, before: np.ndarray, values: np.ndarray) -> float:
        """Returns the largest fall of a wanted value, as a share of its scale."""
        falls = (before - values)[: self.num] / self.scales(values)
        return float(falls[self.known :].max())

    def doubtful_cut(self, before: np.ndarray, values: np.ndarray) -> int:
        """Returns the number of kept modes if the last of them may yet tie with the
        first dropped one, and otherwise 0. Their errors can split a repeated
        eigenvalue, whose eigenspace would then not be dropped whole."""
        count = int(whole_eigenspaces(values, self.num - 1))
        if count == 0:
            return 0
        # The values of close modes swap places, so the fall of one alone says little.
        error = (before - values)[max(count - _NEAR, 0) : count + _NEAR].max()
        return count if values[count] - values[count - 1] < error else 0

    def rounding(self, values: np.ndarray) -> np.ndarray:
        """Returns how far rounding may move each wanted value."""
        share = _EXACT if self.tol is None else _ROUNDING_SHARE * self.tol
        return share * self.scales(values)

    def check_band(self, values: np.ndarray, dtype: torch.dtype) -> None:
        """Raises an error if the values show that a solve in ``dtype`` cannot work."""
        noise = torch.finfo(dtype).eps * max(values[-1], self._in_value)
        is_resolved = self.rounding(values).min() > noise
        if not is_resolved or values[self.known] < NOISY * self._scale:
            raise NeedsFloat64('the lowest eigenvalues are lost in rounding')
        if values[-1] < (1 + _LEAST_GAP) * values[self.num - 1]:
            raise SolverError('the eigenvalues above the band lie too close to it')

    def excess(
        self, values: np.ndarray, residuals: np.ndarray, dtype: torch.dtype
    ) -> np.ndarray:
        """Returns each wanted mode's residual, divided by what an exact one may have.

        A value's error is about its squared residual divided by the band's width, so
        low modes need smaller residuals. But no residual can fall below what the
        rounding of the vector's entries leaves.
        """
        scales = self.scales(values)
        allowed = _LAG * TOLERANCE[self.dtype] * np.sqrt(scales * scales[-1])
        allowed += _ROUNDINGS * torch.finfo(dtype).eps * self._in_residual
        return residuals[: self.num] / allowed

    def bounds(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the lower bounds that the proof must show: one for each wanted value,
        and one for all further eigenvalues."""
        scales, values = self.scales(values), values[: self.num]
        if self.tol is None:
            # The residuals show the accuracy, and the proof has only to rule out a
            # missing mode. So the wanted values get bounds that are far too low.
            return values - values[-1], values[-1] - _EXACT * scales[-1]
        bounds = values - scales * (1 - _ROUNDING_SHARE) * self.tol / (1 + self.tol)
        bounds[: self.known] = -values[-1]  # A known value needs no tight bound.
        return bounds, bounds[-1]
