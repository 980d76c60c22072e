"""The gradients of signals at the vertices of a shape, and the shape's normals.

A gradient along a surface is written in the three coordinates of space. Two coordinates
in a tangent frame would be fewer, but no such frame is defined at a corner, at an edge
of three faces, or between faces of opposite orientation.
"""

import numpy as np
import scipy.sparse
import torch

from ..solve.blocks import SparseMatrix
from .cells import Cells
from .search import point_tree

# A point of a cloud takes its tangent plane and its slopes from so many neighbours.
NEIGHBOURS = 16
# This is added to the neighbours' spread along each axis of the tangent plane, so that
# the fit stays finite if they lie along a line.
_RIDGE = 1e-6


def mesh_gradients(mesh: Cells, signals: np.ndarray) -> np.ndarray:
    """Returns the gradients ``[N, 3, k]`` of signals ``[N, k]``. Each cell has a
    constant gradient, and a vertex gets the size-weighted mean over its cells."""
    mean, n = _mean_over_cells(mesh, len(signals)), len(signals)
    slopes = [mean @ _rows(mesh.hats[..., d], mesh.cell, n) for d in range(3)]
    return _apply(slopes, signals)


def mesh_normals(mesh: Cells, num_nodes: int) -> np.ndarray:
    """Returns the mean by area of the unit normals of each vertex's faces. It is not
    normalised, and so is shorter than 1 at a crease."""
    return _mean_over_cells(mesh, num_nodes) @ mesh.normal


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
    # The slopes apply to the differences between the neighbours' values and the point's
    # own. So the point, which is its own first neighbour, gets minus their sum.
    slopes[:, 0] -= slopes.sum(axis=1)
    return _apply([_rows(slopes[..., d], near, n) for d in range(3)], signals)


def _apply(
    derivatives: list[scipy.sparse.csr_array], signals: np.ndarray
) -> np.ndarray:
    """Applies the derivatives along the three axes, which gives ``[N, 3, k]``. Their
    rows are interleaved, so that a single product writes the result in that layout."""
    n, k = signals.shape
    stacked = scipy.sparse.vstack(derivatives, format='csr', dtype=signals.dtype)
    rows = stacked[np.arange(3 * n).reshape(3, n).T.ravel()]
    dense = torch.from_numpy(signals)
    # Torch's sparse product is several times as fast as SciPy's.
    out = SparseMatrix(rows, dense.dtype, dense.device).times(dense)
    return out.numpy().reshape(n, 3, k)


def _mean_over_cells(mesh: Cells, num_nodes: int) -> scipy.sparse.csr_array:
    """Returns the matrix ``[N, cells]`` that averages over each vertex's cells by size.
    The row of a vertex in no cell is empty."""
    share = mesh.size[:, None] / mesh.around(num_nodes)[mesh.cell]
    return _rows(share, mesh.cell, num_nodes).T.tocsr()


def _rows(
    entries: np.ndarray, columns: np.ndarray, width: int
) -> scipy.sparse.csr_array:
    """Returns a sparse matrix with ``entries[i]`` at ``columns[i]`` of row ``i``."""
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return scipy.sparse.csr_array(
        (entries.ravel(), columns.ravel(), starts), shape=(len(columns), width)
    )
