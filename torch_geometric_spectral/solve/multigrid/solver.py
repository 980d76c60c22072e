"""Takes the modes from the coarsest grid to the finest, and decides when to stop."""

import itertools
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
from .result import check_values, exact_values, wanted_vectors

# The iteration starts on the coarsest grid that has this many nodes for each mode.
_NODES_PER_MODE = 4
# A coarse grid is left when no wanted value falls by more than this share in a step,
# and at the latest after so many steps.
_COARSE_FALL, _COARSE_STEPS = 0.1, 12
# Under a tolerance, the proof is tried when the last correction has lowered no value by
# more than so many tolerances. The first number is for the correction that follows the
# interpolation, and the second for a step, which leaves less of the error.
_READY_AT_FIRST, _READY = 0.5, 1.5
_PROOF_STEPS = 50  # The first try of the proof gets so many steps, and later ones more.
_MAX_TRIES = 3  # The solver gives up when the proof has failed this often.
# It also gives up unless its distance from the goal shrinks by this factor within this
# many steps.
_LEAST_GAIN, _PATIENCE = 4, 5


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
        values = check_values(modes, goal)
        vectors = wanted_vectors(problem, modes, order, num)
        del grid, modes
        if tol is None:
            values = exact_values(problem, goal, values, vectors)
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
    dtype, tries = modes.x.dtype, 0
    distances: list[float] = []  # These are the distances from the goal, step by step.
    for step in itertools.count():
        goal.check_band(modes.values, dtype)
        if goal.tol is None:
            excess = goal.excess(modes.values, modes.residuals, dtype)
            distance, first = excess.max(), int((excess > 1).argmax())
        else:
            ready = goal.tol * (_READY if step else _READY_AT_FIRST)
            distance, first = goal.fall(modes.before, modes.values) / ready, 0
        is_ready, extra = distance <= 1, None
        if (
            goal.tol
            and is_ready
            and (cut := goal.doubtful_cut(modes.before, modes.values))
        ):
            # Only the modes around the cut need to get more accurate.
            is_ready, first = False, max(cut - blocks.LANES // 2, 0)

        if is_ready:
            bounds, top = goal.bounds(modes.values)
            tries, distances = tries + 1, []
            extra = counterexample(modes, bounds, top, tries * _PROOF_STEPS)
            if extra is None:
                return
        else:
            distances.append(distance)
        earlier = distances[-1 - _PATIENCE] if len(distances) > _PATIENCE else np.inf
        if tries == _MAX_TRIES or not _LEAST_GAIN * distance <= earlier:
            raise NeedsFloat64('the iteration did not converge')
        report(1 - 0.5 * 0.8**step)
        modes.step(first, extra)
