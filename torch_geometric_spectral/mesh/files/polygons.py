"""Splits two-dimensional cells into triangles, by clipping ears.

An *ear* is a node whose triangle with its two neighbours lies inside the polygon. Every
simple polygon has one (Meisters, "Polygons have ears", 1975), convex or not. We cut off
the best ear until a triangle is left, in many polygons at once. The cuts run inside a
cell, so neighbours agree whichever ones we choose.
"""

from collections.abc import Iterator

import numpy as np

from ..shape import norm
from .kinds import Block, Pieces, join

_CHUNK = 2**15  # So many nodes are treated at a time, which keeps them in the cache.
# A corner between two middles is cut off first unless its ear is this much worse. That
# gives a second-order triangle its usual four pieces.
_CORNER_FIRST = 100.0
_LEAN = 1e-3  # Ears whose scores differ by less than this count as equally good.
_TINY = 1e-150


def split_polygons(block: Block, pos: np.ndarray, height: np.ndarray) -> Pieces:
    """Splits the cells of a block. The ``height`` of the points decides between equally
    good cuts, so that the result does not depend on their numbering."""
    corners = block.family.corners
    if corners == 3 and not block.middle:
        a, b, c = pos[block.corner.T]
        return Pieces(block.corner.T, block.ids, norm(np.cross(b - a, c - a)) / 2)
    parts = []
    for ring, ids, weight in _rings(block):
        step = -(-_CHUNK // len(ring))
        for start in range(0, len(ids), step):
            rows = slice(start, start + step)
            nodes = ring[:, rows]
            triangle, area = _clip_ears(pos[nodes], height[nodes], weight[:, rows])
            simplex = nodes[triangle, np.arange(nodes.shape[1])[:, None]].reshape(3, -1)
            parts.append(Pieces(simplex, ids[rows].repeat(len(ring) - 2), area.ravel()))
    return join(parts)


def _rings(block: Block) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields polygons of equal size: the nodes around them as ``[n, M]``, their cells'
    ids, and the weight of each node's ear."""
    corner, none = block.corner.T, np.full(len(block.ids), -1)
    middle = np.stack([block.middle.get(edge, none) for edge in block.family.edges])
    previous, ids = np.roll(middle, 1, axis=0), block.ids
    centre = block.middle.get((*range(len(corner)),))
    if centre is not None:  # A cell with a centre falls into a quad at each corner.
        quads = np.broadcast_arrays(corner, middle, centre, previous)
        ring = np.stack(quads).transpose(0, 2, 1).reshape(4, -1)
        ids, weight = ids.repeat(len(corner)), np.ones(ring.shape)
    else:
        ring = np.stack([corner, middle], axis=1).reshape(-1, len(ids))
        weight = np.ones(ring.shape)
        weight[::2][(middle >= 0) & (previous >= 0)] = _CORNER_FIRST

    present = ring >= 0
    if centre is None:
        # Some solvers write a triangle as a quad that names a corner twice. A cell with
        # fewer than three distinct corners keeps them all, and gives flat pieces.
        distinct = corner != np.roll(corner, 1, axis=0)
        present[::2] = distinct | (distinct.sum(axis=0) < 3)
    else:
        ring, present = np.where(present, ring, ring[0]), np.ones_like(present)
    count = present.sum(axis=0)
    for n in np.unique(count):
        chosen = (present & (count == n)).T
        nodes, weights = (table.T[chosen].reshape(-1, n).T for table in (ring, weight))
        yield nodes, ids[count == n], weights


def _clip_ears(
    points: np.ndarray, height: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Splits ``M`` polygons with the ``points`` ``[n, M, 3]``. Returns the triangles as
    places in the ring, ``[3, M, n - 2]``, and their signed areas."""
    z = _flatten(points)
    n, each = len(z), np.arange(z.shape[1])
    place = np.arange(n)[:, None].repeat(len(each), axis=1)
    before, after, clipped = (place - 1) % n, (place + 1) % n, np.zeros(z.shape, bool)
    height = height - height.min(axis=0)
    weight = weight * (1 + _LEAN * height / height.max(axis=0).clip(min=_TINY))

    def triangle(ear: np.ndarray) -> np.ndarray:
        return np.stack([before[ear, each], ear, after[ear, each]])

    def rate(ear: np.ndarray) -> np.ndarray:
        return weight[ear, each] * _score(z[triangle(ear), each], z, clipped)

    score, triangles = np.stack([rate(ear) for ear in place]), []
    for remaining in range(n - 1, 1, -1):
        triangles.append(triangle(score.argmax(axis=0)))
        left, ear, right = triangles[-1]
        after[left, each], before[right, each] = right, left
        score[ear, each], clipped[ear, each] = -np.inf, True
        if remaining > 3:  # Only the ears of the two neighbours have changed.
            score[left, each], score[right, each] = rate(left), rate(right)
    result = np.stack(triangles, axis=-1)
    a, b, c = z[result, each[:, None]]
    return result, ((b - a).conj() * (c - a)).imag / 2


def _score(corners: np.ndarray, z: np.ndarray, clipped: np.ndarray) -> np.ndarray:
    """Rates the ears with the ``corners`` ``[3, M]``. The score is an ear's height, or
    if that is less its distance to the nearest other node, over the length of the cut.
    So it is negative for a node that is no ear, and low if a sliver would remain."""
    a, b, c = corners
    side = np.roll(corners, -1, axis=0) - corners
    length = np.abs(side).clip(min=_TINY)
    turn = side.conj() / length
    inside = np.minimum.reduce([((z - p) * t).imag for p, t in zip(corners, turn)])
    inside[clipped | (z == a) | (z == b) | (z == c)] = -np.inf
    return np.minimum(((b - c) * turn[2]).imag, -inside.max(axis=0)) / length[2]


def _flatten(points: np.ndarray) -> np.ndarray:
    """Projects each polygon onto its own plane, in which it runs anticlockwise. Returns
    the nodes as complex numbers."""
    spoke = points - points[0]
    fan = np.cross(spoke[1:-1], spoke[2:])
    # The two halves of a polygon that crosses itself may cancel. The small second term
    # then gives it a plane all the same, in which its fold is seen.
    normal = fan.sum(axis=0) + 1e-9 * fan[0]
    normal /= norm(normal).clip(min=_TINY)[:, None]
    across = np.cross(normal, np.eye(3)[np.abs(normal).argmin(axis=1)])
    across /= norm(across).clip(min=_TINY)[:, None]
    return np.einsum('nmd,md->nm', spoke, across + 1j * np.cross(normal, across))
