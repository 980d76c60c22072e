"""Computes again those eigenvalues that are so small that rounding shows in them.

For a smooth vector, the terms of ``x' A x`` nearly cancel, and few correct digits are
left. The same number is also a weighted sum of squared differences along the edges, in
which nothing cancels. We compute the small matrix ``V' A V`` of the lowest eigenvectors
``V`` in that way, and take its eigenpairs. After this Rayleigh-Ritz step, an
eigenvalue's error is only the square of the vectors' errors (Parlett, The Symmetric
Eigenvalue Problem, chapter 11).
"""

import numpy as np

from .problem import Problem

# Rounding in float64 shows in an eigenvalue below this share of the matrix's scale.
NOISY = 1e-9
LOW = 1e-6  # If there is such an eigenvalue, all below this share are computed again.
_EDGES = 2**14  # This many edges are summed at a time, to limit the memory.


def refine(
    problem: Problem, values: np.ndarray, vectors: np.ndarray, scale: float
) -> None:
    """Improves the lowest ``values`` and ``vectors`` in place, if any needs it.

    Both must be in float64. ``scale`` is the size of the numbers whose rounding caused
    their errors, such as the largest eigenvalue.
    """
    known = int(problem.null is not None)
    if np.abs(values[known:]).min() >= NOISY * scale:
        return
    low = vectors[:, : values.searchsorted(LOW * scale)]
    # For a positive vector f, called `flat` here, x' A x is the sum of two parts:
    # - Each edge (i, j) adds -A_ij f_i f_j (x_i / f_i - x_j / f_j)^2.
    # - Each node i adds x_i^2 (A f)_i / f_i, which is zero if f is a null vector.
    # `energy` collects these sums, for all pairs of the low vectors.
    if problem.null is not None:
        energy = np.zeros((low.shape[1],) * 2)
    elif problem.potential is not None:
        energy = (low.T * problem.potential) @ low
    else:
        return
    flat, (_, row, col, entries) = problem.flat(), problem.off_diagonal
    weight, x = -entries * flat[row] * flat[col], low / flat[:, None]
    for start in range(0, len(row), _EDGES):
        edges = slice(start, start + _EDGES)
        step = x[row[edges]] - x[col[edges]]
        # Each edge is listed in both directions, so the sum is halved.
        energy += step.T @ (step * weight[edges, None]) / 2
    values[: len(energy)], rotation = np.linalg.eigh(energy)
    low[:] = low @ rotation
