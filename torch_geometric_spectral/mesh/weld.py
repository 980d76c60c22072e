"""Finds the vertices that are copies of one another, and decides whether to weld them.

Files often repeat a vertex for each cell or patch that touches it, and the mesh would
fall into pieces unless the copies are joined. Along a seam they may differ by rounding,
as where a tube is made from the angles 0 to 2π. But the two sides of a crack look just
like copies, so where a crack is likely, the user must say which is meant.
"""

from typing import Optional

import numpy as np

from .boundary import CLOSE, apart
from .cells import cell_groups, facet_ids, facets, measure
from .search import has_neighbour, point_tree
from .shape import (
    Shape,
    distinct_cells,
    distinct_rows,
    linked_groups,
    marked_corners,
    norm,
    sides,
)

_LINKS = 16  # A vertex is compared with so many nearest ones. Chains link the others.


def weld_vertices(
    given: Shape, weld: Optional[bool], part: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns ``(first, vertex)``: the first copy of each welded vertex, and the welded
    vertex of each given one. ``part`` gives each vertex's shape in a batch."""
    own = np.arange(len(given.pos))
    if weld is False and given.cell is not None:
        return own, own
    first, vertex = distinct_rows(apart(given.pos, part, 1))
    if given.cell is None:
        if weld is False and len(first) < len(own):
            raise ValueError(
                'Some points of the cloud share a position, and without faces nothing '
                "can keep them apart. Leave out 'weld=False'."
            )
        return first, vertex

    exact = given
    if len(first) < len(own):
        exact = given._replace(pos=given.pos[first], cell=vertex[given.cell])
    tolerance = given.tolerance(generous=weld is True)
    if (group := _near_copies(exact, tolerance, part[first], vertex)) is not None:
        first, vertex = distinct_rows(group[vertex, None])
    if weld is None and len(first) < len(own):
        if given.is_volume:
            _refuse_copies(given.cell, vertex)
            return own, own  # All copies are in no cell, and so they stay apart.
        _refuse_slits(given, vertex, part)
    return first, vertex


def _near_copies(
    shape: Shape, tolerance: float, part: np.ndarray, vertex: np.ndarray
) -> Optional[np.ndarray]:
    """Returns a label for each vertex, which is shared by those that differ only by
    rounding, or ``None`` if there are none. ``vertex`` maps the given vertices to those
    of ``shape``, whose positions are distinct.

    Only seams are closed: one of two copies must lie on the boundary.
    """
    assert shape.cell is not None
    place = apart(shape.pos, part, tolerance)
    if len(place) == 0 or tolerance == 0:
        return None
    is_close = has_neighbour(place, tolerance)
    if not is_close.any():
        return None

    # Only the cells around the close vertices matter, each counted once.
    cell = np.sort(shape.cell[marked_corners(shape.cell, is_close) > 0], axis=1)
    cell = cell[distinct_cells(cell) & np.diff(cell).all(axis=1)]
    on_boundary = np.zeros(len(place), dtype=bool)
    on_boundary[_open_facets(cell)] = True
    reach = _reach(shape.pos, cell, tolerance, np.bincount(vertex))

    close = np.intersect1d(np.flatnonzero(is_close), cell)
    if len(close) < 2:
        return None
    distance, near = point_tree(place[close]).query(
        place[close], _LINKS, distance_upper_bound=tolerance
    )
    row, column = np.nonzero(distance < np.inf)
    one, other = close[row], close[near[row, column]]
    linked = distance[row, column] <= np.minimum(reach[one], reach[other])
    linked &= on_boundary[one] | on_boundary[other]
    return linked_groups(one[linked], other[linked], len(place))


def _reach(
    pos: np.ndarray, cell: np.ndarray, tolerance: float, rows: np.ndarray
) -> np.ndarray:
    """Returns how far from each vertex its copies may lie, so that welding them does no
    harm to its cells. ``rows`` counts the given vertices at each position.

    A side within the tolerance is *tiny*. Tiny sides may be true ones, as across the
    thin cells that line a wall. There every corner of a cell has a tiny side. But they
    also arise at the pole of a sphere that is made from angles, where a whole row of
    vertices stands for one point. Only those sides may collapse.
    """
    low, high = sides(cell)
    length = norm(pos[low] - pos[high])
    tiny = length <= tolerance
    cluster = linked_groups(low[tiny], high[tiny], len(pos))
    has_tiny_side = np.bincount(cluster)[cluster] > 1
    is_pole = np.bincount(cluster, rows) > 2
    is_pole[cluster[cell[has_tiny_side[cell].all(axis=1)]]] = False
    stays = ~(tiny & is_pole[cluster[low]])

    # Thin cells may have no short side, so the thickest cell at a vertex counts too.
    reach = np.zeros(len(pos))
    np.maximum.at(reach, cell, CLOSE * measure(pos.T[:, cell.T])[1][:, None])
    for ends in (low, high):
        np.minimum.at(reach, ends[stays], CLOSE * length[stays])
    return reach.clip(max=tolerance)


def _open_facets(cell: np.ndarray) -> np.ndarray:
    """Returns the facets that only one cell has, whether it is flat or not."""
    facet = facet_ids(cell)
    return facets(cell)[np.bincount(facet)[facet] == 1]


def _refuse_copies(cell: np.ndarray, vertex: np.ndarray) -> None:
    """Refuses a volume in which the cells use several copies of a vertex."""
    if shared := np.count_nonzero(np.bincount(vertex[np.unique(cell)]) > 1):
        raise ValueError(
            f'At {shared} positions the tetrahedra have several vertices. Pass '
            f"'weld=True' to join them, or 'weld=False' to keep a crack or a contact "
            f'open.'
        )


def _refuse_slits(given: Shape, vertex: np.ndarray, part: np.ndarray) -> None:
    """Refuses a planar mesh in which welding would close a slit: two sides of the
    boundary that coincide, and belong to one connected piece.

    Separate pieces, such as the triangles of a soup, are meant to be welded. So is the
    seam of a curved surface, which was cut open only to be parametrised.
    """
    assert given.cell is not None
    piece = cell_groups(given.cell, len(vertex))
    side = _open_facets(given.cell)
    side = side[vertex[side[:, 0]] != vertex[side[:, 1]]]
    same = distinct_rows(np.c_[piece[side[:, 0]], np.sort(vertex[side], axis=1)])[1]
    slit = side[np.bincount(same)[same] > 1, 0]
    if len(slit) > 0 and (slit := slit[given.in_plane(part)[slit]]).size > 0:
        raise ValueError(
            f'The planar mesh has a slit of doubled vertices, at vertex {slit[0]} and '
            f"others. Pass 'weld=True' to close it, or 'weld=False' to keep it open as "
            f'a crack.'
        )
