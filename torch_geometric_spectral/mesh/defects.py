"""Refuses meshes whose cells do not tile the shape that the user means.

Linear elements can be assembled on any list of cells, so none of these defects would
show as a failure later. They would give the modes of some other shape.
"""

from typing import Optional

import numpy as np

from .boundary import CLOSE, Boundary, lies_on, touching, written
from .cells import Cells, cell_groups
from .shape import Shape, norm

# Two cells are folded onto each other if they leave their common facet in directions
# whose inner product exceeds this.
_FOLDED = 0.9999
# A cell covers the one that is folded onto it, if it is over this many times as large.
_COVERS = 1.9
# Cells that reach back across the mesh cover over this share of it. A few inverted
# cells, which do little harm, cover less.
_TANGLED = 0.1
# At least two of the highest covering cells must span this fraction of the mesh.
_SPANS, _HIGHEST = 0.8, 32
# A vertex may miss the facet on which it hangs by this fraction of the facet's width,
# on top of the mesh's tolerance. Text files often hold only six digits.
_DIGITS = 1e-4


def check_overlaps(shape: Shape, cells: Cells, pairs: np.ndarray) -> None:
    """Refuses a welded mesh whose cells reach back across it. ``pairs`` has the places
    of the facets that two cells share (see ``matching.py``)."""
    folds = _folds(cells, pairs)
    if len(folds) > 0 and _wraps_around(shape, cells, folds):
        raise ValueError(
            'The cells overlap: those along one side reach back across the whole mesh. '
            'If opposite sides share their vertex ids to be periodic, give each side '
            "its own vertices, and pass the translations as 'periodic'. Otherwise "
            "check that the cells name the right rows of 'pos'."
        )


def check_boundary(
    shape: Shape, outer: Boundary, part: np.ndarray, weld: Optional[bool], walls: bool
) -> None:
    """Refuses a welded mesh with false boundaries. ``part`` gives each vertex's shape
    in a batch, and ``walls`` says whether the boundary will be fixed."""
    tolerance, width = shape.tolerance(True), outer.widths()
    gap = np.minimum(
        tolerance + _DIGITS * width, CLOSE * np.minimum(width, outer.depth)
    )
    first, second = touching(outer, gap, np.zeros(3))
    # For each corner of the second facet, this is the distance to one of the first.
    corner = outer.corner[second]
    miss = norm(corner[:, :, None] - outer.corner[first, None]).min(axis=2)
    is_corner = miss <= gap[first, None]

    is_seam = is_corner.all(axis=1) & (miss.max(axis=1) <= tolerance)
    if weld is None and is_seam.any():
        raise ValueError(
            f'Two sides of the mesh nearly coincide at '
            f'{written(corner[is_seam.argmax()].mean(axis=0))}, closer than float32 '
            f"can tell apart. Pass 'weld=True' to close that seam, or 'weld=False' to "
            f'keep it open.'
        )

    wrong = ~is_corner.all(axis=1)
    if weld is False:  # The user wants cracks, so only cells that are attached count.
        wrong &= _is_attached(outer, first, second)
    if wrong.any() and not walls:
        # A free boundary lets two cases pass. Tetrahedra that cut a quadrilateral along
        # different diagonals still share all its vertices. And curved surfaces, as from
        # a modelling tool, often have a few hanging nodes, which do little harm.
        on_facet = [lies_on(outer, first, c, gap) for c in corner.transpose(1, 0, 2)]
        wrong &= (np.transpose(on_facet) & ~is_corner).any(axis=1)
        if not shape.is_volume:
            wrong &= shape.in_plane(part)[outer.facet[first, 0]]
    if wrong.any():
        raise ValueError(
            f'The mesh is not conforming: at '
            f'{written(corner[wrong.argmax()].mean(axis=0))} cells touch without '
            f'sharing a whole side, as at a hanging node, which makes a false boundary '
            f'inside. Split the cells there so that they match, or triangulate the '
            f"vertices anew. For a crack, or for separate bodies, pass 'weld=False'."
        )


def _folds(cells: Cells, pairs: np.ndarray) -> np.ndarray:
    """Returns the places at which a cell is folded onto a much smaller neighbour."""
    size = cells.size[pairs // cells.cell.shape[1]]
    covers = size > _COVERS * size[::-1]
    # The larger cell comes first.
    pairs = np.hstack([pairs[:, covers[0]], pairs[::-1, covers[1]]])
    a, b = map(cells.hats_at, pairs)
    return pairs[0, np.einsum('pd,pd->p', a, b) > _FOLDED * norm(a) * norm(b)]


def _wraps_around(shape: Shape, cells: Cells, folds: np.ndarray) -> bool:
    """Whether the cells at these folds span a connected piece of the mesh, and cover
    much of it. They do if two opposite sides were given the same vertex ids."""
    cell = cells.cell
    vertex_piece = cell_groups(cell[cells.solid], len(shape.pos))
    piece, owner = vertex_piece[cell[:, 0]], folds // cell.shape[1]
    covers = np.isin(np.arange(len(cell)), owner)
    covered, whole = (np.bincount(piece, cells.size * c) for c in (covers, 1))
    chosen = (covered > _TANGLED * whole)[piece[owner]]
    slope, own = cells.hats_at(folds[chosen]), piece[owner[chosen]]
    # A hat function rises by 1 across its own cell. If it rises hardly more across the
    # whole piece, then that cell spans the piece.
    rises = [
        np.ptp(shape.pos[vertex_piece == own[i]] @ slope[i])
        for i in norm(slope).argsort()[:_HIGHEST]
    ]
    return sum(bool(rise < 1 / _SPANS) for rise in rises) >= 2


def _is_attached(outer: Boundary, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of touching facets, whether all vertices of the first also belong
    to facets that touch it. Across a crack, at least one of them would be doubled."""
    shared = np.zeros(outer.facet.shape, dtype=bool)
    equal = outer.facet[first, :, None] == outer.facet[second, None]
    np.logical_or.at(shared, first, equal.any(axis=2))
    return np.asarray(shared[first].all(axis=1))
