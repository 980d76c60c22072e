"""SciPy's LOBPCG (Knyazev 2001), preconditioned by PyAMG's smoothed aggregation
(Vaněk, Mandel and Brezina 1996)."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import lobpcg

from .problems import Task

_COARSEST = 300  # The coarsest level has at most this many nodes.
_START_SIZE = 1500  # A level of up to this many nodes may supply the first block.
# The Chebyshev smoother damps the eigenvalues above this share of the highest.
_SMOOTHED = 1 / 8


def _null_vector(task: Task) -> np.ndarray:
    if task.edges is None:
        return np.sqrt(task.mass)
    if task.normalization == 'sym':
        return np.sqrt(np.bincount(task.edges[0], task.weights))
    return np.ones(task.size)


def _block_cycle(levels: list[Any], degree: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a V-cycle on PyAMG's levels that takes all columns at once, whereas
    PyAMG's own takes one at a time. It smooths by a Chebyshev polynomial."""
    from pyamg.util.linalg import approximate_spectral_radius

    angles = np.pi * (np.arange(degree) + 0.5) / degree
    roots = 1.05 * (1 + _SMOOTHED + (1 - _SMOOTHED) * np.cos(angles)) / 2
    stages = []
    for level in levels[:-1]:
        matrix, up, down = level.A, level.P, level.R
        inverse = 1 / matrix.diagonal()[:, None]
        highest = approximate_spectral_radius(matrix.multiply(inverse).tocsr(), 0.1, 10)
        stages.append((matrix, up, down, [inverse / float(highest * r) for r in roots]))
    coarsest = scipy.linalg.inv(levels[-1].A.toarray())

    def cycle(b: np.ndarray, depth: int = 0) -> np.ndarray:
        if depth == len(stages):
            return coarsest @ b
        matrix, up, down, weights = stages[depth]
        b = np.ascontiguousarray(b)

        def residual(x: np.ndarray) -> np.ndarray:
            product = matrix @ x
            return np.subtract(b, product, out=product)

        def smooth(x: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
            for weight in weights:
                step = residual(x)
                x += np.multiply(step, weight, out=step)
            return x

        x = smooth(weights[0] * b, weights[1:])
        x += up @ cycle(down @ residual(x), depth + 1)
        return smooth(x, weights)

    return cycle


def _coarse_modes(levels: list[Any], width: int) -> np.ndarray | None:
    """Returns the lowest modes of a coarse level, interpolated to all nodes, or None if
    no level has a size that suits a dense solver."""
    sizes = [level.A.shape[0] for level in levels]
    depth = next(i for i, size in enumerate(sizes) if size <= _START_SIZE)
    if depth == 0 or sizes[depth] < width:
        return None
    up = functools.reduce(lambda a, b: a @ b, [x.P for x in levels[:depth]])
    pencil = levels[depth].A.toarray(), (up.T @ up).toarray()
    return up @ scipy.linalg.eigh(*pencil, subset_by_index=[0, width - 1])[1]


def solve(
    task: Task,
    top: float,
    dtype: str,
    tol: float,
    steps: int,
    spare: int,
    shift: float,
    smoother: str | int,
    strength: float,
    coarse_start: bool,
) -> np.ndarray:
    """Returns the lowest ``k + 1`` vectors.

    The block has ``spare`` more columns, which speed up the wanted ones. SciPy would
    wait for those to converge too, so it is stopped after a tuned number of ``steps``.
    ``smoother`` is one of PyAMG's, or the degree of a Chebyshev smoother. Links weaker
    than ``strength`` do not join an aggregate.
    """
    import pyamg

    # PyAMG draws from the global generator, and a tuned setting has to repeat.
    np.random.seed(0)
    identity = scipy.sparse.eye_array(task.size, format='csr')
    matrix = (task.matrix() + shift * top * identity).astype(dtype)
    null = _null_vector(task).astype(dtype)[:, None]
    own = (smoother, {'sweep': 'symmetric'}) if isinstance(smoother, str) else None
    hierarchy = pyamg.smoothed_aggregation_solver(
        matrix,
        null,
        strength=('symmetric', {'theta': strength}),
        presmoother=own,
        postsmoother=own,
        improve_candidates=None,  # The null vector is exact already.
        max_coarse=_COARSEST,
    )
    levels, count = hierarchy.levels, task.k + 1
    # PyAMG leaves some levels in float64, and in a block format that multiplies slowly.
    for level in levels:
        for key in {'A', 'P', 'R'} & set(vars(level)):
            setattr(level, key, getattr(level, key).tocsr().astype(dtype, copy=False))
    cycle = hierarchy.aspreconditioner() if own else _block_cycle(levels, smoother)
    first = _coarse_modes(levels, count + spare) if coarse_start else None
    if first is None:
        shape = task.size, count + spare
        first = cycle(np.random.default_rng(0).standard_normal(shape, dtype))
    first[:, :1] = null
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # It warns of the spare columns' residuals.
        try:
            values, vectors = lobpcg(
                matrix, first, M=cycle, tol=tol * top, maxiter=steps, largest=False
            )
        except (ValueError, np.linalg.LinAlgError):  # The block lost its rank.
            return np.empty((task.size, 0))
    return vectors[:, np.argsort(values)[:count]]
