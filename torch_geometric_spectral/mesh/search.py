"""Finds the nearest points."""

import numpy as np
from scipy.spatial import KDTree

from .keys import repeats, row_hashes


def point_tree(points: np.ndarray) -> KDTree:
    """Returns SciPy's tree of these points, without its default balancing. That would
    crash the process on points with many coordinates of zero, if the user has called
    ``torch.set_flush_denormal(True)``."""
    return KDTree(points, balanced_tree=False)


def has_neighbour(points: np.ndarray, distance: float) -> np.ndarray:
    """Returns the mask of the points that have another within a tiny ``distance``.

    The tree is asked only about the points that share a box of some grid. The grids are
    shifted against each other by twice the distance, so each axis separates two close
    points in at most one grid. With more grids than axes, one keeps them together.
    """
    grids, is_close = points.shape[1] + 1, np.zeros(len(points), dtype=bool)
    axes = points.T.copy() / (2 * distance * grids)
    for shift in range(grids):
        box = row_hashes(np.floor(axis + shift / grids) for axis in axes)
        is_close |= np.isin(box, repeats(box))
    some = points[is_close]
    nearest = point_tree(some).query(some, [2], distance_upper_bound=distance)[0]
    is_close[is_close] = nearest[:, 0] < np.inf
    return is_close
