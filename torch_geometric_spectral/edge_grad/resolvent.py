"""Applies ``(λ - L)^-1`` to the modes above the band, without computing those modes.

When an edge weight changes, each kept eigenvector turns a little towards every other
eigenvector, also towards those that were never computed. Their part of the gradient is
a sum over all of them, and that sum is the solution of one linear system.

For a kept eigenvalue ``λ``, the matrix ``L - λ`` is positive definite on the modes
above the band. So conjugate gradients can solve the system, if the known modes are
projected out. This is Sternheimer's equation, as in Baroni, de Gironcoli, Dal Corso and
Giannozzi (2001).
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..solve import blocks
from ..solve.conjugate_gradients import conjugate_gradients
from ..solve.operator import LocalOperator
from ..solve.problem import Problem, SolverError
from ..solve.sparse import shifted_inverse

# A column is solved when its residual has shrunk by this factor.
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}
_MAX_STEPS = 50_000  # Conjugate gradients give up after this many steps.
# This many columns are solved together. Neighbouring columns have similar eigenvalues,
# so they need similar numbers of steps, and none waits long for the others.
_WIDTH = 16
# Rounding errors bring the known modes back in. They are projected out again before
# they have grown by more than about this factor.
_GROWTH = 100
_FAILED_ON_A_GRAPH = (
    'edge weights',
    'This happens when the weights span too many orders of magnitude. Bound them from '
    "below, use normalization='sym', or raise 'k'.",
)
_FAILED_ON_A_MESH = (
    'positions',
    "Remove the mesh's smallest and thinnest cells, or use 'dtype=torch.float64'.",
)


def steps_between_projections(ratio: float) -> int:
    """Returns how many steps an iteration, such as conjugate gradients, may take before
    the known modes have to be projected out again.

    Each step raises the degree of a polynomial in ``L``. That polynomial is small on
    the interval of the unknown eigenvalues, whose lower end is ``ratio`` times its
    upper end. The known modes lie below that interval. There the polynomial grows
    exponentially with its degree, and so do the rounding errors along those modes.
    """
    rate = 2 * math.atanh(math.sqrt(ratio)) if ratio < 1 else math.inf
    return max(1, math.ceil(math.log(_GROWTH) / rate))


def solve_above_band(
    problem: Problem,
    values: np.ndarray,
    known: np.ndarray,
    cutoff: float,
    right: np.ndarray,
    device: torch.device,
) -> np.ndarray:
    """Returns the matrix whose column ``j`` is ``(values[j] - L)^-1 P right[:, j]``.

    ``P`` removes the parts along the eigenvectors in the columns of ``known``. All
    other eigenvectors must have eigenvalues from ``cutoff`` upwards. If the problem has
    a mass matrix ``M``, then ``values[j] M - L`` takes the place of ``values[j] - L``.
    """
    root = np.ones((1, 1), known.dtype)
    if problem.mass is not None:  # The problem's matrices are scaled by this root.
        root = np.sqrt(problem.mass)[:, None]
        known, right = (known * root).astype(known.dtype), right / root
    vectors = torch.from_numpy(known).to(device)
    vectors = vectors if blocks.float32_keeps_digits(device) else vectors.double()
    dtype, bound, top = vectors.dtype, problem.upper_bound(), cutoff / problem.unit
    operator = LocalOperator(problem.to_scipy(), problem.metric, bound, device)
    matrix = operator.shifted(0, 1, dtype)
    inverse = shifted_inverse(problem, top, dtype, device)
    diagonal = torch.from_numpy(problem.diagonal).to(vectors)[:, None]
    diagonal_varies = bool(diagonal.min() < diagonal.max())

    def project(x: Tensor) -> Tensor:
        """Removes the known modes from ``x`` in place, and returns ``x``."""
        operator.deflate(x, vectors)
        return x

    # With a consistent mass B, residuals and solutions need different projections. The
    # preconditioner then applies both in every step, and no others are needed.
    has_metric, duals = problem.metric is not None, operator.dual(vectors)

    def project_residual(r: Tensor) -> Tensor:
        """Applies the transpose of ``project``, in place too."""
        return r.sub_(duals @ (vectors.T @ r)) if has_metric else project(r)

    def precondition(r: Tensor) -> Tensor:
        """Approximates the system's inverse: by a sparse factorisation if that is cheap
        enough, or else by the diagonal. A constant diagonal would change nothing."""
        if inverse is not None:
            return project(inverse(project_residual(r) if has_metric else r))
        if diagonal_varies or has_metric:
            return project(project_residual(r) / diagonal)
        return r

    def solve(shifts: Tensor, b: Tensor) -> Tensor:
        """Solves ``(L / problem.unit - shift B) x = P b`` for each column and shift."""
        # A smooth signal lies almost wholly in the known modes. The rounding errors of
        # one projection may then be as large as what is left, so we project twice. A
        # column of which only rounding errors are left is set to zero.
        rounding = torch.finfo(dtype).eps * b.square().sum(0).sqrt()
        b = project_residual(project_residual(b.contiguous()))
        b *= b.square().sum(0).sqrt() > rounding
        x = torch.empty_like(b)
        conjugate_gradients(
            lambda p, out: matrix.add_product(
                p, torch.mul(operator.dual(p), -shifts, out=out)
            ),
            b,
            x,
            _TOLERANCE[dtype],
            _MAX_STEPS,
            precondition=precondition,
            project=(lambda x: x) if has_metric else project,
            period=steps_between_projections(top / bound),
        )
        return project(x)

    # Each column is scaled to entries of at most 1, because the squares of very large
    # or very small gradients would leave the range of float32.
    size = np.abs(right).max(0)
    size[size == 0] = 1
    columns = torch.from_numpy(right / size).to(vectors).split(_WIDTH, dim=1)
    shifts = torch.from_numpy(values / problem.unit).to(vectors).split(_WIDTH)
    try:
        solved = torch.cat([*map(solve, shifts, columns)], dim=1)
    except SolverError as error:
        name, cure = _FAILED_ON_A_GRAPH if problem.mass is None else _FAILED_ON_A_MESH
        raise RuntimeError(
            f'The gradient to the {name} did not converge on a component of '
            f'{problem.size} nodes. {cure}'
        ) from error
    # This undoes both scalings. The sign turns (L - λ)^-1 into (λ - L)^-1.
    return solved.cpu().numpy() * (size / -problem.unit) / root
