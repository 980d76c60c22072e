"""Improves approximate modes on one grid, by Knyazev's LOBPCG (2001).

Each step applies the cycle to the modes' residuals, which gives the *corrections*
``W``. It then takes the best modes in the span of three blocks: the modes ``X``, their
last change ``P``, and ``W``. That is a *Rayleigh-Ritz step*: it solves the small
eigenproblem of the blocks' inner products, under ``A`` and under ``B``.

Only these three blocks are held. Their products with the matrices are made for a few
rows at a time, and are reduced to inner products while they are still in the cache.
"""

from collections.abc import Iterator
from typing import Optional

import numpy as np
import torch
from torch import Tensor

from .. import blocks
from ..problem import NeedsFloat64
from .grids import Grid

_ENTRIES = 2**18  # So many entries of a block are worked on at a time.
# A combination of unit columns is left out if its squared length is below this.
_DEPENDENT = {torch.float32: 1e-4, torch.float64: 1e-10}
# The inner products among X and P are updated, not measured, and their rounding errors
# can triple in a step. So the iteration restarts after this many steps.
_RESTART = {torch.float32: 6, torch.float64: 12}
# The cycle falls short of the inverse, so a plain correction is lengthened by this.
_OVERSHOOT = 1.15


class Lobpcg:
    """Takes over the block ``x``, and keeps in it the best modes found so far. They are
    orthonormal, and ``values`` holds their Rayleigh quotients in ascending order.

    If ``x`` was interpolated from a coarser grid, pass the ``values`` that it had
    there. Its error is then mostly rough. Simply subtracting the corrections removes
    such an error as well as a step does, and needs no dense products.
    """

    values: np.ndarray

    def __init__(self, grid: Grid, x: Tensor, values: Optional[np.ndarray]) -> None:
        self.grid, self.x, self.width = grid, x, x.size(1)
        # A GPU is quickest with few large products.
        step = _ENTRIES // self.width if x.is_cpu else blocks.SLAB
        self._slabs = [slice(a, min(a + step, len(x))) for a in range(0, len(x), step)]
        # These are the values and the residuals' lengths before the last correction.
        self.before, self.residuals = np.full((2, self.width), np.inf)
        if values is not None:
            self._correct_twice(values)
        self._restart()

    def _correct_twice(self, values: np.ndarray) -> None:
        grid = self.grid
        for columns, x in self._panels(0):
            value = torch.from_numpy(values[columns]).to(x)
            x.sub_(grid.cycle(grid.residual(x, value)), alpha=_OVERSHOOT)
            # The Rayleigh quotients have fallen, so they are computed again.
            product, dual = grid.matrix.product(x), grid.dual(x)
            value = (product.T @ x).diagonal() / (dual.T @ x).diagonal()
            x.sub_(grid.cycle(product.addcmul_(dual, -value)), alpha=_OVERSHOOT)
            self.x[:, columns], self.before[columns] = x, value.cpu().numpy()
        self.before.sort()

    def _restart(self) -> None:
        """Takes a Rayleigh-Ritz step on the modes alone, and forgets their last change,
        and with it the rounding errors of earlier steps."""
        self._change: Optional[Tensor] = None
        stiffness, mass = self._inner_products([], self.x)
        basis = _orthonormal(mass, mass.diagonal(), self.x.dtype)
        if basis.shape[1] < self.width:
            raise NeedsFloat64('the approximate modes are linearly dependent')
        self.values, rotation = np.linalg.eigh(basis.T @ stiffness @ basis)
        combination = torch.from_numpy(basis @ rotation).to(self.x)
        for rows in self._slabs:
            self.x[rows] = self.x[rows] @ combination
        # These are the inner products among the modes and their last change.
        self._known = np.stack([np.diag(self.values), np.eye(self.width)])
        self._steps = 0

    def step(self, first: int = 0, extra: Optional[Tensor] = None) -> None:
        """Corrects the modes from ordinal ``first`` on, since those below have
        converged. The columns of ``extra`` are searched too."""
        if self._steps == _RESTART[self.x.dtype]:
            self._restart()
        grid, x, m, change = self.grid, self.x, self.width, self._change
        w = grid.empty(m - first + (0 if extra is None else extra.size(1)))
        values = torch.from_numpy(self.values).to(x)
        for columns, panel in self._panels(first):
            residual = grid.residual(panel, values[columns])
            self.residuals[columns] = residual.square().sum(0).sqrt().cpu().numpy()
            w[:, columns.start - first : columns.stop - first] = grid.cycle(residual)
        if extra is not None:
            w[:, m - first :] = extra
        # The cycle magnifies the corrections' parts along the lowest modes. If they
        # stayed, they would magnify the rounding errors of the products below.
        parts = sum(x[rows].T @ self._dual(w, rows) for rows in self._slabs)
        w.addmm_(x, torch.as_tensor(parts), alpha=-1)

        # 1. Add the inner products with the corrections to those that are known.
        others = [w] if change is None else [change[:, first:], w]
        new = self._inner_products([x, *others[:-1]], w)
        old = np.r_[:m, m + first : self._known.shape[1]]
        products = np.zeros((2, new.shape[1], new.shape[1]))
        products[:, : len(old), : len(old)] = self._known[:, old[:, None], old]
        products[:, :, len(old) :], products[:, len(old) :] = new, new.swapaxes(1, 2)
        stiffness, mass = products

        # 2. Make the other columns orthogonal to the modes, and then to each other.
        basis = np.vstack([-mass[:m, m:], np.eye(len(mass) - m)])
        lengths = mass.diagonal()[m:]
        basis = basis @ _orthonormal(basis.T @ mass @ basis, lengths, x.dtype)
        basis = np.hstack([np.eye(len(mass), m), basis])

        # 3. The lowest eigenvectors of the small problem combine the new modes.
        lowest, rotation = np.linalg.eigh(basis.T @ stiffness @ basis)
        combination = basis @ rotation[:, :m]
        of_x, of_others = torch.from_numpy(combination).to(x).tensor_split([m])
        change = grid.empty(m) if change is None else change
        for rows in self._slabs:
            moved = torch.cat([block[rows] for block in others], dim=1) @ of_others
            change[rows], x[rows] = moved, torch.addmm(moved, x[rows], of_x)
        both = np.hstack([combination, combination])
        both[:m, m:] = 0
        self._known, self._change = both.T @ products @ both, change
        self.before, self.values = self.values, lowest[:m]
        self._steps += 1

    def release(self) -> Tensor:
        """Frees the last change, and returns the modes. Steps may still follow."""
        self._change, self._known = None, self._known[:, : self.width, : self.width]
        return self.x

    def _panels(self, first: int) -> Iterator[tuple[slice, Tensor]]:
        """Yields copies of the modes from ``first`` on, a few columns at a time. Such
        narrow blocks stay in the cache during a cycle, and need little memory."""
        for a in range(first, self.width, blocks.LANES):
            x = self.x[:, a : a + blocks.LANES]
            yield slice(a, a + x.size(1)), self.grid.empty(x.size(1)).copy_(x)

    def _dual(self, x: Tensor, rows: slice) -> Tensor:
        """Returns these rows of ``B x``."""
        metric = self.grid.metric
        return x[rows] if metric is None else metric.times(x, rows)

    def _inner_products(self, earlier: list[Tensor], new: Tensor) -> np.ndarray:
        """Returns ``S' A new`` and ``S' B new``, where ``S`` joins all given blocks."""
        total = new.new_zeros((), dtype=torch.float64)
        for rows in self._slabs:
            left = torch.cat([block[rows] for block in (*earlier, new)], dim=1)
            right = torch.cat(
                [self.grid.matrix.times(new, rows), self._dual(new, rows)], 1
            )
            total = total + (left.T @ right).double()
        products = np.stack(np.hsplit(total.cpu().numpy(), 2))
        if not np.isfinite(products).all():
            raise NeedsFloat64('the inner products overflowed')
        square = products[:, -new.size(1) :]
        square[:] = (square + square.swapaxes(1, 2)) / 2
        return products


def _orthonormal(
    mass: np.ndarray, lengths: np.ndarray, dtype: torch.dtype
) -> np.ndarray:
    """Returns the combinations that make columns with these inner products orthonormal,
    without those that rounding would decide (Stathopoulos and Wu 2002). ``lengths`` are
    the columns' squared lengths before anything was subtracted from them."""
    scaling = np.where(lengths > 0, lengths, np.inf)[:, None] ** -0.5
    squares, directions = np.linalg.eigh(scaling * mass * scaling.T)
    sound = squares > _DEPENDENT[dtype]
    return scaling * directions[:, sound] / np.sqrt(squares[sound])
