"""The gradients of signals at the vertices of a shape, and the shape's normals.

A gradient along a surface is written in the three coordinates of space. Two coordinates
in a tangent frame would be fewer, but no such frame is defined at a corner, at an edge
of three faces, or between faces of opposite orientation.
"""

import numpy as np
import torch
import torch.nn.functional as F

from .cells import Cells, cross
from .pattern import Pattern
from .search import point_tree
from .shape import chunks, corner_pairs

# A point of a cloud takes its tangent plane and its slopes from so many neighbours.
NEIGHBOURS = 16
# This is added to the neighbours' spread along each axis of the tangent plane, so that
# the fit stays finite if they lie along a line.
_RIDGE = 1e-6
# The vertices are taken a few at a time, such that vertices * signals is this number.
_ENTRIES = 2**20


def mesh_gradients(cells: Cells, pattern: Pattern, signals: np.ndarray) -> np.ndarray:
    """Returns the gradients ``[N, 3, k]`` of signals ``[N, k]``. Each cell has a
    constant gradient, and a vertex gets the size-weighted mean over its cells."""
    arrows = pattern.arrows
    slopes = _slopes(cells, pattern, signals.dtype)
    return _apply(slopes, arrows.indices, arrows.indptr, signals)


def _slopes(cells: Cells, pattern: Pattern, dtype: np.dtype) -> np.ndarray:
    """Returns ``[3, E]``: for each entry (i, j) of the pattern, the mean over i's cells
    of the gradient of j's hat function."""
    integrals, arrows = _hat_integrals(cells, pattern, dtype), pattern.arrows
    weight, slopes = _mean_weights(cells, pattern), np.empty((3, arrows.nnz), dtype)
    for rows in chunks(len(weight)):
        starts = arrows.indptr[rows.start : rows.stop + 1]
        own = slice(starts[0], starts[-1])
        slopes[:, own] = integrals.take(arrows.data[own], axis=0).T
        slopes[:, own] *= weight[rows].repeat(np.diff(starts))
    return slopes


def _hat_integrals(cells: Cells, pattern: Pattern, dtype: np.dtype) -> np.ndarray:
    """Returns ``[arrows, 3]``. The arrow from i to j has the integral of the gradient
    of j's hat function, over the cells that j shares with i."""
    sums, pairs = np.zeros(6 * pattern.num_sides, dtype), corner_pairs(pattern.cell).T
    for rows in chunks(len(pattern.cell)):
        terms = cells.hats(rows, cells.size[rows]).astype(dtype)
        corner = pattern.cell[rows].T
        for side, (i, j) in zip(pattern.side[rows].T, pairs):
            forth = 2 * side.astype(np.intp) + (corner[i] > corner[j])
            # NumPy adds quickly only into vectors, so each axis is added by itself.
            for start, head in ((3 * forth, j), (3 * (forth ^ 1), i)):
                for axis in range(3):
                    np.add.at(sums[axis:], start, terms[axis, head])
    return sums.reshape(-1, 3)


def mesh_normals(cells: Cells, pattern: Pattern) -> np.ndarray:
    """Returns the mean by area of the unit normals of each vertex's faces, or zeros in
    a volume. It is not normalised, and so is shorter than 1 at a crease."""
    if pattern.cell.shape[1] == 4:
        return np.zeros((pattern.arrows.shape[0], 3))
    a, b, c = cells.corners(slice(None)).transpose(1, 0, 2)
    by_area = np.where(cells.solid, cross(b - a, c - a) / 2, 0)
    sums = [pattern.around(axis) for axis in by_area]
    return np.stack(sums, axis=1) * _mean_weights(cells, pattern)[:, None]


def cloud_gradients(
    pos: np.ndarray, component: np.ndarray, signals: np.ndarray
) -> np.ndarray:
    """Returns the gradients ``[N, 3, k]`` of signals ``[N, k]`` on distinct points.
    Each is a weighted least-squares fit to the point's neighbours in its own component,
    within the plane in which they spread most."""
    n = len(pos)
    distance, near = point_tree(pos).query(pos, min(NEIGHBOURS + 1, n))
    # The weights fall to zero at the distance 'reach'. That is the farthest
    # neighbour's, so it does not matter which of several equally distant points was
    # chosen. A tiny cloud needs all of its points, so there the reach is doubled.
    reach = distance[:, -1:] * (1 if n > NEIGHBOURS else 2)
    same_component = component[near] == component[:, None]
    weight = (1 - (distance / reach) ** 2) ** 2 * same_component
    step = (pos[near] - pos[:, None]) / reach[..., None]
    weighted = step * weight[..., None]
    # The two axes of largest spread span the tangent plane. They are scaled so that
    # plane @ plane' inverts the matrix of the normal equations within that plane.
    spread, axes = np.linalg.eigh(weighted.transpose(0, 2, 1) @ step)
    plane = axes[..., 1:] / np.sqrt(spread[:, None, 1:] + _RIDGE)
    slopes = weighted @ plane @ plane.transpose(0, 2, 1) / reach[..., None]
    slopes = slopes.reshape(-1, 3).T.astype(signals.dtype, order='C')
    starts = np.arange(n + 1) * near.shape[1]
    return _apply(slopes, near.ravel(), starts, signals)


def _apply(
    slopes: np.ndarray, col: np.ndarray, rowptr: np.ndarray, signals: np.ndarray
) -> np.ndarray:
    """Returns the gradients ``[N, 3, k]``. ``slopes`` ``[3, E]`` has the entries of one
    CSR matrix for each axis. Each entry multiplies the difference between the signal at
    its column and that at its row."""
    (n, k), (filled,) = signals.shape, np.diff(rowptr).nonzero()
    totals, out = np.zeros((3, n), signals.dtype), np.empty((n, 3, k), signals.dtype)
    totals[:, filled] = np.add.reduceat(slopes, rowptr[filled], axis=1)
    slope, near, start, x, total, result = map(
        torch.from_numpy, (slopes, col, rowptr, signals, totals[..., None], out)
    )
    for rows in chunks(n, _ENTRIES // k + 1):
        own = slice(rowptr[rows.start], rowptr[min(rows.stop, n)])
        bags = near[own], x, start[:-1][rows] - int(own.start)
        for axis, weight in enumerate(slope[:, own]):
            # These weighted sums of rows are the fastest sparse product in torch.
            sums = F.embedding_bag(*bags, mode='sum', per_sample_weights=weight)
            target = result[rows, axis]
            torch.addcmul(sums, total[axis, rows], x[rows], value=-1, out=target)
    return out


def _mean_weights(cells: Cells, pattern: Pattern) -> np.ndarray:
    """Returns 1 over the summed size of each vertex's cells, or 0 if it has none."""
    around = pattern.around(cells.size)
    return 1 / np.where(around > 0, around, np.inf)
