"""Matches the facets of neighbouring cells, and so finds those on the boundary.

A facet's *place* is its position in the list that :func:`facets` returns: the number of
its cell times the number of corners, plus the corner that lies opposite it.
"""

from typing import NamedTuple

import numpy as np

from .cells import FACETS, Cells, boundary, facet_ids, facets
from .shape import chunks, marked_corners


class Matched(NamedTuple):
    """The places of some facets of the solid cells."""

    outer: np.ndarray  # Those on the boundary, ascending.
    # [2, P]: the two places of each facet that just two solid cells have. In a volume,
    # most of the pairs whose cells lie on opposite sides of the facet are left out.
    pairs: np.ndarray


def facets_at(cell: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Returns ``facets(cell)[place]``, without listing the other facets."""
    owner, opposite = np.divmod(place, cell.shape[1])
    return cell[owner[:, None], np.array(FACETS[cell.shape[1]])[opposite]]


def match_facets(cells: Cells) -> Matched:
    """Returns the facets that bound the solid cells, and those that two cells share."""
    cell, solid, corners = cells.cell, cells.solid, cells.cell.shape[1]
    place, is_whole = np.arange(cell.size if corners == 3 else 0), np.True_
    if corners == 4:
        # In a volume, only the few facets between irregular vertices need matching.
        irregular = _irregular_vertices(cells)
        (near,) = np.nonzero(marked_corners(cell, irregular) >= 3)
        cell, solid = cell[near], solid[near]
        place = (4 * near[:, None] + np.arange(4)).ravel()
        is_whole = marked_corners(facets(cell), irregular) == 3
    facet = facet_ids(cell)
    outer = place[boundary(cell, solid, facet) & is_whole]

    own = solid.repeat(corners)
    facet, place = facet[own], place[own]
    last = np.empty(len(own), dtype=np.int64)  # It gets one place of each facet.
    last[facet] = place
    other = last[facet]
    is_pair = (np.bincount(facet) == 2)[facet] & (other != place)
    return Matched(outer, np.stack([place[is_pair], other[is_pair]]))


def _irregular_vertices(cells: Cells) -> np.ndarray:
    """Returns the mask of the vertices of a volume that belong to a flat cell, or to a
    facet that has more cells on one side than on the other.

    At any other vertex, the facets that lie opposite it in its cells form a closed
    surface. Wherever their corners are put in a plane, their signed areas then add up
    to zero. We put them at random integers and compute modulo 2**64, so that the sum is
    exact, and an open surface gives zero with a chance of less than 1e-17.
    """
    n = cells.axes.shape[1]
    plane = np.random.default_rng(0).integers(2**64, size=(2, n), dtype=np.uint64)
    sums = np.zeros(n, np.uint64)
    for rows in chunks(len(cells.cell)):
        corner, sign = cells.cell[rows].T, cells.sign[rows].astype(np.uint64)
        x, y = plane.take(corner, axis=1)
        x *= sign
        for vertex, (a, b, c) in zip(corner, FACETS[4]):
            area = (x[b] - x[a]) * (y[c] - y[a]) - (x[c] - x[a]) * (y[b] - y[a])
            np.add.at(sums, vertex, area)
    sums[cells.cell[~cells.solid]] = 1
    return sums != 0
