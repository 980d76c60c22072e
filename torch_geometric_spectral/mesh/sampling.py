"""Refuses point clouds that are no even sample of a surface.

A cloud's Laplacian triangulates each point's nearest neighbours in their tangent plane.
That gives a wrong area and wrong modes if the neighbours fill a ball, or lie along one
curve. A sparse sample of a true surface has some neighbourhoods of either kind, at its
thin parts, so a cloud is refused only if many of its points have them.
"""

import numpy as np
from scipy.spatial import KDTree

from .search import point_tree
from .shape import norm

NEIGHBOURS = 30  # Each point of a cloud is triangulated with so many neighbours.
_SAMPLE = 2000  # At most so many points are examined.
# Points are narrow if their second spread is below this fraction of their largest.
_WIDE = 0.3

# Neighbours fill a ball if their least spread is above this fraction of their largest.
_ROUND = 0.6
# A point lies amid its neighbours if it is within so many standard deviations of their
# mean. On a thin limb, whose points fill a ball too, it lies at the rim.
_AMID = 0.7
# Of 1,000 points that fill a cube, half lie amid a ball. In sparse samples of SHREC's
# surfaces, up to a third do. So between these two shares, the dimension decides.
_FEW_INSIDE, _MANY_INSIDE = 0.23, 0.4
_DIMENSION = 2.7  # Points of a higher dimension than this fill a volume.
_NEAREST = 6  # The dimension is estimated from so many nearest points.

# The layers of a stretched lattice look like sheets. A point is in an inner layer if,
# among so many nearest, it has one straight above it and one straight below.
_FAR_NEIGHBOURS = 256
_FLAT_NEIGHBOURS = 12  # So many nearest points give the plane of a layer.
_EXACT = 0.02  # A lattice is flat and straight to within this angle.

# Neighbours lie along a curve if the path through them, in their order along their main
# axis, is shorter than this many times their extent. On a sheet it is about 10 times.
_STRAIGHT = 1.8
_MOST_ON_CURVES = 0.2
# Noise widens a scan line into a strip. Then nearly all neighbourhoods are narrow, as
# on a thin rod. But the larger neighbourhoods take in other lines, and are wide.
_MOST_ON_STRIPS = 0.75


def check_sampling(pos: np.ndarray) -> None:
    """Refuses distinct points that fill a volume, or that lie along scan lines."""
    if len(pos) <= 2 * NEIGHBOURS:  # One neighbourhood then holds most of the shape.
        return
    # Sorting makes the verdict independent of the order in which the points were given.
    pos = pos[np.lexsort(pos.T)]
    tree, sample = point_tree(pos), np.random.default_rng(0).permutation(pos)[:_SAMPLE]
    steps = _steps(tree, sample, NEIGHBOURS)
    spread, axes = _principal_axes(steps)
    steps = steps @ axes

    if _fill_a_ball(steps, spread) or _share_in_layers(tree, sample) > _FEW_INSIDE:
        raise ValueError(
            'The points fill a volume, but a point cloud is read as a surface. Give '
            "the data cells with 'from_meshio', or for a convex body as 'data.tetra = "
            "scipy.spatial.Delaunay(data.pos).simplices.T'. If the points are meant as "
            'a surface, their noise exceeds their spacing, or its parts are too close: '
            'smooth it, or sample it more densely.'
        )

    # If only the two farthest neighbours lie off the curve, the triangles to them are
    # too few to cover the surface. So those two do not count.
    near = steps[:, : NEIGHBOURS - 1]
    path = np.take_along_axis(near, near[..., 2:].argsort(axis=1), axis=1)
    length, extent = norm(np.diff(path, axis=1)).sum(1), np.ptp(path[..., 2], axis=1)
    on_curve = length < _STRAIGHT * extent
    is_narrow = spread[:, 1] < _WIDE * spread[:, 2]
    if on_curve.mean() > _MOST_ON_CURVES or _are_strips(tree, sample, is_narrow):
        raise ValueError(
            f'The points span no surface: for many of them, the {NEIGHBOURS} nearest '
            f'lie along one curve. If these are the lines of a scan, thin out each '
            f'line until its spacing is near that between the lines, or give the data '
            f"'face'. For a curve, add edges and use 'AddLaplacianEigenbasis'."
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


def _fill_a_ball(steps: np.ndarray, spread: np.ndarray) -> bool:
    """Whether many points lie amid neighbours that fill a ball. The ``steps`` to those
    are given along the principal axes."""
    is_round = spread[:, 0] > _ROUND * spread[:, 2]
    is_amid = norm(steps[is_round].mean(axis=1) / spread[is_round]) < _AMID
    share = is_amid.sum() / len(steps)
    # The inverse of this estimates the dimension (Levina and Bickel, "Maximum
    # Likelihood Estimation of Intrinsic Dimension", 2004).
    distance = norm(steps[:, 1 : _NEAREST + 1])
    growth = np.log(distance[:, -1:] / distance[:, :-1]).mean()
    return bool(share > (_FEW_INSIDE if growth * _DIMENSION < 1 else _MANY_INSIDE))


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


def _are_strips(tree: KDTree, sample: np.ndarray, is_narrow: np.ndarray) -> bool:
    """Whether the narrow neighbourhoods lie on strips that run side by side."""
    if is_narrow.mean() <= _MOST_ON_STRIPS or tree.n < 4 * _FAR_NEIGHBOURS:
        return False
    steps = _steps(tree, sample[: _SAMPLE // 10], _FAR_NEIGHBOURS)
    _, middle, most = _principal_axes(steps)[0].T
    return bool((middle > 2 * _WIDE * most).mean() > 0.5)
