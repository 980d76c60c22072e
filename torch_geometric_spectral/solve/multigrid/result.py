"""Turns the iteration's modes into the solver's result, and checks that in float64."""

import numpy as np
import torch
from torch import Tensor

from .. import blocks
from ..check import OVERLAP, checked_values
from ..operator import LocalOperator
from ..problem import NeedsFloat64, Problem
from ..rounds import TOLERANCE
from .goal import Goal
from .lobpcg import Lobpcg

# Rounding shows most in the lowest values, so this many of them are computed again.
_LOWEST = 4


def wanted_vectors(
    problem: Problem, modes: Lobpcg, order: np.ndarray, num: int
) -> Tensor:
    """Returns the lowest ``num`` vectors. Row ``i`` of the modes goes to ``order[i]``.

    The iteration finds the null vector like any other mode. Here the exact one takes
    its place, and the others are made orthogonal to that.
    """
    grid, x = modes.grid, modes.release()
    if problem.null is not None:
        null = problem.null
        dual = null if problem.metric is None else problem.metric @ null
        pair = np.stack([null, dual])[:, order, None] / np.sqrt(null @ dual)
        unit, unit_dual = torch.from_numpy(pair).to(x)
        x.addmm_(unit, blocks.gram(unit_dual, x).to(x), alpha=-1)
        x[:, :1] = unit
    # X' B X must leave random combinations of the solved modes as they are.
    solved = slice(int(problem.null is not None), num)
    probes = np.zeros((x.size(1), _LOWEST))
    probes[solved] = np.random.default_rng(0).choice([-1, 1], probes[solved].shape)
    image = blocks.gram(grid.dual(x @ torch.from_numpy(probes).to(x)), x).T.numpy()
    if not np.abs(image - probes)[:num].max() <= OVERLAP:
        raise NeedsFloat64('the modes are not orthonormal')
    position = torch.from_numpy(blocks.inverse_order(order)).to(x.device)
    return torch.index_select(x[:, :num], 0, position, out=grid.empty(num))


def wanted_values(
    problem: Problem, goal: Goal, claimed: np.ndarray, vectors: Tensor
) -> np.ndarray:
    """Returns the wanted eigenvalues, or raises ``NeedsFloat64`` if the matrix does not
    bear out the ``claimed`` ones. The iteration and the proof saw it only rounded."""
    values = claimed[: goal.num].copy()
    values[: goal.known] = 0
    found = values[goal.known :]
    if goal.tol is None:
        bound, device = problem.upper_bound(), vectors.device
        operator = LocalOperator(problem.to_scipy(), problem.metric, bound, device)
        found[:] = checked_values(operator, vectors, found, TOLERANCE[goal.dtype], True)
        return np.sort(values)
    lowest = slice(goal.known, goal.known + _LOWEST)
    x = vectors[:, lowest].to(blocks.HOST, torch.float64).contiguous().numpy()
    product = problem.off_diagonal.to_scipy() @ x + problem.diagonal[:, None] * x
    error = np.abs(np.einsum('nk,nk->k', x, product) - values[lowest])
    if not (error <= goal.rounding(claimed)[lowest]).all():
        raise NeedsFloat64('rounding has moved the lowest eigenvalues')
    return values
