"""Takes the modes from the coarsest grid to the finest, and decides when to stop."""

from collections.abc import Callable
from typing import Optional

import numpy as np
import torch

from .. import blocks
from ..problem import NeedsFloat64, Pairs, Problem, SolverError
from .goal import Goal
from .grids import Grid, finest_grid
from .lobpcg import Lobpcg
from .proof import counterexample
from .result import wanted_values, wanted_vectors

# The iteration starts on the coarsest grid that has this many nodes for each mode.
_NODES_PER_MODE = 4
# A coarse grid is left when no wanted value falls by more than this share in a step,
# and at the latest after so many steps.
_COARSE_FALL, _COARSE_STEPS = 0.1, 12
# The proof is tried once the values fall by less than one of these multiples of the
# tolerance: in the last correction after the interpolation, or in a step. The proof
# bounds the error of all combinations of modes, which is several times that of one.
_READY_AT_FIRST, _READY = 0.5, 1.5
_PROOF_STEPS = 50  # The first try of the proof gets so many steps, and later ones more.
# On the finest grid, the solver gives up after so many steps for each wanted digit.
_STEPS_PER_DIGIT = 8


def solve_by_multigrid(
    problem: Problem,
    num: int,
    dtype: torch.dtype,
    device: torch.device,
    tol: Optional[float],
    report: Callable[[float], None],
) -> Pairs:
    """Returns the lowest ``num`` eigenpairs to the accuracy that ``Goal`` describes, or
    raises ``SolverError`` if the problem does not suit this method."""
    goal, earlier = Goal(problem, num, dtype, tol), None

    def solve(precision: torch.dtype) -> Pairs:
        nonlocal earlier
        like = torch.empty(0, dtype=precision, device=device)
        grid, order = finest_grid(problem, like)
        if earlier is not None:
            modes = Lobpcg(grid, earlier.to(like), None)
        elif _holds_modes(grid.coarser, num):
            modes = _from_coarser_grids(grid, goal)
        else:
            raise SolverError('no coarser grid can hold so many modes')
        earlier = modes.x
        _converge(modes, goal, report)
        claimed, vectors = modes.values, wanted_vectors(problem, modes, order, num)
        del grid, modes
        values = wanted_values(problem, goal, claimed, vectors)
        return values, vectors.to(blocks.HOST, dtype).numpy()

    if dtype == torch.float32 and blocks.float32_keeps_digits(device):
        try:
            return solve(dtype)
        except NeedsFloat64:
            pass  # The second solve starts from the modes of the first, if it has any.
    return solve(torch.float64)


def _width(num: int) -> int:
    """Returns the number of all modes, including at least an eighth of spare ones."""
    least = num + max(num // 8, blocks.LANES // 2)
    return least + -least % blocks.LANES


def _holds_modes(grid: Optional[Grid], num: int) -> bool:
    return grid is not None and grid.size >= _NODES_PER_MODE * _width(num)


def _from_coarser_grids(grid: Grid, goal: Goal) -> Lobpcg:
    """Returns the first modes of this grid. They are random on the coarsest grid that
    can hold them, and any other grid interpolates those of the next coarser one."""
    if grid.coarser is None or not _holds_modes(grid.coarser, goal.num):
        noise = grid.white_noise(np.random.default_rng(0), _width(goal.num))
        # Without this scaling, the noise at stiff nodes would drown all else.
        return Lobpcg(grid, noise * grid.scaling.sqrt(), None)
    coarse = _from_coarser_grids(grid.coarser, goal)
    for _ in range(_COARSE_STEPS):
        coarse.step()
        if goal.fall(coarse.before, coarse.values) < _COARSE_FALL:
            break
    goal.check_band(coarse.values, coarse.x.dtype)
    return Lobpcg(grid, grid.up.product(coarse.release()), coarse.values)


def _converge(modes: Lobpcg, goal: Goal, report: Callable[[float], None]) -> None:
    """Takes steps on the finest grid until the proof succeeds."""
    digits = 2 if goal.tol else 4 if goal.dtype == torch.float32 else 8
    dtype, tries = modes.x.dtype, 0
    for step in range(_STEPS_PER_DIGIT * digits):
        goal.check_band(modes.values, dtype)
        first, extra = 0, None
        if goal.tol is None:
            first = goal.num_exact(modes.values, modes.residuals, dtype)
            is_ready = first == goal.num
        else:
            ready = goal.tol * (_READY if step else _READY_AT_FIRST)
            is_ready = goal.fall(modes.before, modes.values) < ready
            if is_ready and (cut := goal.doubtful_cut(modes.before, modes.values)):
                # Only the modes around the cut need to get more accurate.
                first, is_ready = max(cut - blocks.LANES // 2, 0), False
        if is_ready:
            first, tries = 0, tries + 1
            bounds, top = goal.bounds(modes.values)
            extra = counterexample(modes, bounds, top, tries * _PROOF_STEPS)
            if extra is None:
                return
        report(1 - 0.5 * 0.8**step)
        modes.step(first, extra)
    raise NeedsFloat64('the iteration did not converge')
