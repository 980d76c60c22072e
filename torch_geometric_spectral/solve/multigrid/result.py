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

_WIDTH = 8  # The checks multiply this many columns at a time.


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
    probes = np.zeros((x.size(1), _WIDTH))
    probes[solved] = np.random.default_rng(0).choice([-1, 1], probes[solved].shape)
    image = blocks.gram(grid.dual(x @ torch.from_numpy(probes).to(x)), x).T.numpy()
    if not np.abs(image - probes)[:num].max() <= OVERLAP:
        raise NeedsFloat64('the modes are not orthonormal')
    position = torch.from_numpy(blocks.inverse_order(order)).to(x.device)
    return torch.index_select(x[:, :num], 0, position, out=grid.empty(num))


def check_values(modes: Lobpcg, goal: Goal) -> np.ndarray:
    """Returns the wanted values, or raises ``NeedsFloat64`` unless they are also the
    Rayleigh quotients in float64. The iteration saw the matrix only rounded."""
    values, allowed = modes.values[: goal.num].copy(), goal.rounding(modes.values)
    values[: goal.known] = 0
    # A few columns are checked at a time, which keeps their float64 copies small.
    for first in range(goal.known, goal.num, _WIDTH):
        columns = slice(first, min(first + _WIDTH, goal.num))
        x = modes.x[:, columns].double().contiguous()
        quotients = blocks.gram(x, modes.grid.exact.product(x)).diagonal().numpy()
        if not (np.abs(quotients - values[columns]) <= allowed[columns]).all():
            raise NeedsFloat64('rounding has moved an eigenvalue')
    return values


def exact_values(
    problem: Problem, goal: Goal, values: np.ndarray, vectors: Tensor
) -> np.ndarray:
    """Returns the values after the check that the Lanczos iteration has to pass too."""
    bound, found = problem.upper_bound(), values[goal.known :]
    operator = LocalOperator(problem.to_scipy(), problem.metric, bound, vectors.device)
    found = checked_values(operator, vectors, found, TOLERANCE[goal.dtype], True)
    return np.append(values[: goal.known], np.sort(found))
