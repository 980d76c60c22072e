"""``Boundary``: the facets that bound a mesh, and the search for those that touch.

Two facets of the boundary *touch* if they lie against each other, with their cells on
opposite sides. The mesh is then cut open between them, as at a crack or a hanging node.
The sides of a periodic mesh touch in the same way, after a translation.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .cells import Cells, boundary, facets
from .shape import Shape, norm

# A facet is compared with so many others, whose centres are nearest to its own. That
# keeps the time linear on any mesh, and one of them touches the facet if any does.
_CANDIDATES = 8
_OPPOSITE = -0.9  # Two unit vectors are opposite if their inner product is below this.
_RIM = 1e-3  # A point is within a facet if no barycentric coordinate is below -_RIM.


class Boundary(NamedTuple):
    """Some facets of a mesh's boundary, with ``d`` corners each."""

    facet: np.ndarray  # [B, d]: the vertices of each facet.
    corner: np.ndarray  # [B, d, 3]: their positions.
    # [B, 3]: the unit vector that leaves the facet's cell at a right angle. On a
    # surface, it lies in the plane of that cell.
    outward: np.ndarray
    part: np.ndarray  # [B]: the shape of a batch to which the facet belongs.

    def select(self, chosen: np.ndarray) -> 'Boundary':
        return Boundary(*(field[chosen] for field in self))

    def widths(self) -> np.ndarray:
        """Returns the length of each facet's shortest side."""
        return norm(self.corner - np.roll(self.corner, 1, axis=1)).min(axis=1)


def find_boundary(shape: Shape, cells: Cells, part: np.ndarray) -> Boundary:
    """Returns the boundary of the solid cells. ``part`` gives each vertex's shape in a
    batch."""
    assert shape.cell is not None
    outer = boundary(shape.cell, cells.solid).reshape(shape.cell.shape)[cells.solid]
    facet = facets(cells.cell)[outer.ravel()]
    inward = cells.hats[outer]  # The hat of the opposite corner rises into the cell.
    outward = -inward / norm(inward)[:, None]
    return Boundary(facet, shape.pos[facet], outward, part[facet[:, 0]])


def apart(pos: np.ndarray, part: np.ndarray, distance: float) -> np.ndarray:
    """Adds a coordinate that puts the shapes of a batch over ``distance`` apart."""
    return np.column_stack([pos, 2 * distance * part]) if part.any() else pos


def touching(
    outer: Boundary, gap: np.ndarray, translation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of facets, such that the second, once translated, touches the
    first: its centre lies over the first, no farther from it than that facet's ``gap``.
    """
    if len(outer.facet) < 2:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    centre = outer.corner.mean(axis=1)
    moved, extent = centre + translation, np.ptp(outer.corner, axis=(0, 1)).sum()
    near = KDTree(apart(moved, outer.part, extent)).query(
        apart(centre, outer.part, extent), min(_CANDIDATES, len(centre))
    )[1]
    facing = np.einsum('bd,bkd->bk', outer.outward, outer.outward[near]) < _OPPOSITE
    first, column = np.nonzero(facing & (outer.part[near] == outer.part[:, None]))
    second = near[first, column]

    # Project each second centre onto the line or the plane of the first facet.
    origin = outer.corner[first, 0]
    spans, offset = outer.corner[first, 1:] - origin[:, None], moved[second] - origin
    weights = np.einsum('pd,pdi->pi', offset, np.linalg.pinv(spans))
    distance = norm(offset - np.einsum('pi,pid->pd', weights, spans))
    within = (weights >= -_RIM).all(axis=1) & (weights.sum(axis=1) <= 1 + _RIM)
    touch = within & (distance <= gap[first])
    return first[touch], second[touch]
