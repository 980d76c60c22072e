"""Finds the nearest points."""

import numpy as np
from scipy.spatial import KDTree


def point_tree(points: np.ndarray) -> KDTree:
    """Returns SciPy's tree of these points, without its default balancing. That would
    crash the process on points with many coordinates of zero, if the user has called
    ``torch.set_flush_denormal(True)``."""
    return KDTree(points, balanced_tree=False)
