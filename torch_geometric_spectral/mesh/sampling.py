"""Refuses point clouds that are no even sample of a surface.

A cloud's Laplacian triangulates each point's nearest neighbours in their tangent plane.
That gives a wrong area and wrong modes if the neighbours fill a ball, or lie along one
curve. A sparse sample of a true surface has some neighbourhoods of either kind, at its
thin parts, so a cloud is refused only if many of its points have them.
"""

import numpy as np
from scipy.spatial import KDTree

from .shape import norm

NEIGHBOURS = 30  # Each point of a cloud is triangulated with so many neighbours.
_SAMPLE = 2000  # At most so many points are examined.

# Neighbours fill a ball if their least spread is above this fraction of their largest.
_ROUND = 0.6
# A point lies amid its neighbours if it is within so many standard deviations of their
# mean. On a thin limb, whose points fill a ball too, it lies at the rim.
_AMID = 0.7
# In sparse samples of animals, people and vases, up to 14% of the points lie amid a
# ball. Of 1,000 points that fill a cube, half do.
_MOST_INSIDE = 0.25

# The layers of a stretched lattice look like sheets. A point is in an inner layer if,
# among so many nearest, it has one straight above it and one straight below.
_FAR_NEIGHBOURS = 256
_FLAT_NEIGHBOURS = 12  # So many nearest points give the plane of a layer.
# Those points must spread this far across their main axis, or they are merely an arc.
_WIDE = 0.3
_EXACT = 0.02  # A lattice is flat and straight to within this angle.

# Neighbours lie along a curve if the path through them, in their order along their main
# axis, is shorter than this many times their extent. On a sheet it is about 10 times.
_STRAIGHT = 1.8
_MOST_ON_CURVES = 0.2


def check_sampling(pos: np.ndarray) -> None:
    """Refuses distinct points that fill a volume, or that lie along scan lines."""
    if len(pos) <= 2 * NEIGHBOURS:  # One neighbourhood then holds most of the shape.
        return
    # Sorting makes the verdict independent of the order in which the points were given.
    pos = pos[np.lexsort(pos.T)]
    tree, sample = KDTree(pos), np.random.default_rng(0).permutation(pos)[:_SAMPLE]
    steps = _steps(tree, sample, NEIGHBOURS)
    spread, axes = _principal_axes(steps)
    steps = steps @ axes

    is_round = spread[:, 0] > _ROUND * spread[:, 2]
    amid = norm(steps[is_round].mean(axis=1) / spread[is_round]) < _AMID
    if max(amid.sum() / len(sample), _share_in_layers(tree, sample)) > _MOST_INSIDE:
        raise ValueError(
            'The points fill a volume, but a point cloud is read as a surface. Give '
            "the data cells with 'from_meshio', or for a convex body as 'data.tetra = "
            "scipy.spatial.Delaunay(data.pos).simplices.T'. If the points are meant as "
            'a surface, their noise exceeds their spacing, or its parts are too close: '
            'smooth it, or sample it more densely.'
        )

    # The last few neighbours do not count, since they alone make too few triangles.
    near = steps[:, : NEIGHBOURS - 1]
    path = np.take_along_axis(near, near[..., 2:].argsort(axis=1), axis=1)
    length, extent = norm(np.diff(path, axis=1)).sum(1), np.ptp(path[..., 2], axis=1)
    on_curve = length < _STRAIGHT * extent
    if on_curve.mean() > _MOST_ON_CURVES:
        raise ValueError(
            f'The points span no surface: for {on_curve.mean():.0%} of them, the '
            f'{NEIGHBOURS} nearest lie along one curve. If these are the lines of a '
            f'scan, thin out each line until its spacing is near that between the '
            f"lines, or give the data 'face'. For a curve, add edges and use "
            f"'AddLaplacianEigenbasis'."
        )


def _steps(tree: KDTree, points: np.ndarray, count: int) -> np.ndarray:
    """Returns the vectors from each point to itself and to so many neighbours."""
    return tree.data[tree.query(points, min(count + 1, tree.n))[1]] - points[:, None]


def _principal_axes(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each neighbourhood's three standard deviations, in ascending order, and
    the axes along which it has them, as columns."""
    centred = steps - steps.mean(axis=1, keepdims=True)
    variance, axes = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred)
    return np.sqrt(variance.clip(min=0) / steps.shape[1]), axes


def _share_in_layers(tree: KDTree, sample: np.ndarray) -> float:
    """Returns the share of the points that lie in an inner layer of a lattice."""
    sample = sample[: _SAMPLE // 10]
    spread, axes = _principal_axes(_steps(tree, sample, _FLAT_NEIGHBOURS))
    least, middle, most = spread.T
    is_flat = (least < _EXACT * middle) & (middle > _WIDE * most)
    steps = _steps(tree, sample[is_flat], _FAR_NEIGHBOURS) @ axes[is_flat]
    height, aside = _EXACT * steps[..., 0], norm(steps[..., 1:])
    is_inner = (aside < height).any(axis=1) & (aside < -height).any(axis=1)
    return is_inner.sum() / len(sample)
