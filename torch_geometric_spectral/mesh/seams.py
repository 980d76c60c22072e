"""Keeps the position of a cluster that straddles a periodic seam inside that cluster.

Such a cluster has members on opposite sides of the domain, and the mean of them all
would lie in the middle, far from any of them. So its position is the mean of the
members on one side. The others are *across the seam*.

Positions are pooled anew in each call, so a level must record those members. It does
that by the sign of their ``share``. A key of its own would keep periodic meshes from
sharing a batch with other meshes, since PyG batches only dictionaries with equal keys.
"""

import numpy as np
from torch import Tensor

from ..basis.stored import BasisDict, read_basis
from .shape import norm

# Copies of a vertex are welded, and not periodic, if their distance is below this
# fraction of the shape's extent. Translations that differ by less count as one.
_CLOSE = 1e-3


def translations(pos: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Returns the distinct translations between the copies of a vertex, as rows. There
    are none unless the mesh is periodic. ``first`` has each row's first copy."""
    if len(pos) == 0:
        return pos
    steps, close = pos - pos[first], _CLOSE * np.ptp(pos, axis=0).max()
    steps = steps[norm(steps) > close]
    return steps[np.unique(np.round(steps / close), axis=0, return_index=True)[1]]


def mark_seams(
    basis: BasisDict, cluster: np.ndarray, pos: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """Marks the members across a seam in a level's basis, on the host. ``pos`` has the
    members' positions, and ``periods`` the translations. Returns the clusters'
    positions, which the next level needs."""
    share = read_basis(basis).share.numpy()  # type: ignore[union-attr]

    def means(weight: np.ndarray) -> np.ndarray:
        sums = np.stack([np.bincount(cluster, weight * axis) for axis in pos.T], axis=1)
        return sums / np.bincount(cluster, weight)[:, None]

    # The member that is nearest to the mean of all lies on the cluster's heavier side.
    order = np.lexsort([norm(pos - means(share)[cluster]), share == 0, cluster])
    anchor = order[np.unique(cluster[order], return_index=True)[1]]
    # A member is across a seam if a translation would bring it nearer to that one.
    offset, across = pos - pos[anchor[cluster]], np.zeros(len(pos), dtype=bool)
    for period in periods:
        across |= np.abs(offset @ period) > period @ period / 2
    share[across] *= -1
    return means(share.clip(min=0))


def read_seams(basis: BasisDict) -> tuple[BasisDict, BasisDict]:
    """Returns a level's basis twice, without the marks: for the means of features, in
    which all members count, and for the means of positions."""
    share: Tensor = read_basis(basis).share  # type: ignore[assignment]
    return basis | {'share': share.abs()}, basis | {'share': share.clamp(min=0)}
