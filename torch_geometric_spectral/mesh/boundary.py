"""``Boundary``: the facets that bound a mesh, and the search for those that touch.

Two facets of the boundary *touch* if they lie against each other, with their cells on
opposite sides. The mesh is then cut open between them, as at a crack or a hanging node.
The sides of a periodic mesh touch in the same way, after a translation.
"""

from typing import Any, NamedTuple

import numpy as np

from .cells import Cells
from .matching import facets_at
from .search import point_tree
from .shape import norm

# A gap that is due to rounding is below this fraction of the cells on either side.
CLOSE = 0.1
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
    depth: np.ndarray  # [B]: the height of the facet's cell above the facet.
    part: np.ndarray  # [B]: the shape of a batch to which the facet belongs.

    def select(self, chosen: np.ndarray) -> 'Boundary':
        return Boundary(*(field[chosen] for field in self))

    def widths(self) -> np.ndarray:
        """Returns the length of each facet's shortest side."""
        return norm(self.corner - np.roll(self.corner, 1, axis=1)).min(axis=1)


def measure_boundary(cells: Cells, place: np.ndarray, part: np.ndarray) -> Boundary:
    """Returns the boundary whose facets have these places (see ``matching.py``).
    ``part`` gives each vertex's shape in a batch."""
    facet = facets_at(cells.cell, place)
    # The hat function of the opposite corner rises into the cell.
    inward = cells.hats_at(place)
    depth = 1 / norm(inward)
    outward = -inward * depth[:, None]
    return Boundary(facet, cells.axes.T[facet], outward, depth, part[facet[:, 0]])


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
    near = point_tree(apart(moved, outer.part, extent)).query(
        apart(centre, outer.part, extent), min(_CANDIDATES, len(centre))
    )[1]
    facing = np.einsum('bd,bkd->bk', outer.outward, outer.outward[near]) < _OPPOSITE
    first, column = np.nonzero(facing & (outer.part[near] == outer.part[:, None]))
    second = near[first, column]
    # Most facing pairs, as across a thin wall, are told apart by this quick test.
    ahead = np.einsum('pd,pd->p', moved[second] - centre[first], outer.outward[first])
    first, second = (ends[np.abs(ahead) <= gap[first]] for ends in (first, second))
    touch = lies_on(outer, first, moved[second], gap)
    return first[touch], second[touch]


def lies_on(
    outer: Boundary, chosen: np.ndarray, points: np.ndarray, gap: np.ndarray
) -> np.ndarray:
    """Whether each point lies over its chosen facet, within that facet's ``gap``."""
    origin = outer.corner[chosen, 0]
    spans, offset = outer.corner[chosen, 1:] - origin[:, None], points - origin
    # These weights of the spans give the point's projection onto the facet.
    weights = np.einsum('pd,pdi->pi', offset, np.linalg.pinv(spans))
    distance = norm(offset - np.einsum('pi,pid->pd', weights, spans))
    within = (weights >= -_RIM).all(axis=1) & (weights.sum(axis=1) <= 1 + _RIM)
    return within & (distance <= gap[chosen])


def written(vector: Any) -> str:
    """Returns a position or a translation as an error message shows it."""
    return f'({", ".join(f"{number:.7g}" for number in vector)})'
