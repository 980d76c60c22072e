"""``Domain``: a shape as it is solved, with no repeated vertex or cell.

The copies of a vertex are *welded* into one (see ``weld.py``). The vertices of periodic
sides are then *joined* with their partners (see ``periodic.py``), which leaves the
*solved* vertices. Some of those may be *fixed*, so that every mode is zero on them.
"""

from typing import NamedTuple, Optional, Union

import numpy as np
import xxhash

from .boundary import Boundary, measure_boundary
from .cells import Cells, solid_cells
from .defects import check_boundary, check_overlaps
from .matching import match_facets
from .periodic import Translations, join_sides
from .shape import Shape, corner_pairs, distinct_cells
from .weld import weld_vertices


class Domain(NamedTuple):
    """The welded shape, and its relation to the shape that the user gave."""

    given: Shape
    shape: Shape  # Its periodic sides are still apart, so its cells are undistorted.
    cells: Optional[Cells]  # The measured cells of ``shape``, unless it is a cloud.
    welded: np.ndarray  # For each given vertex, its vertex in ``shape``.
    joined: np.ndarray  # For each vertex of ``shape``, its solved vertex.
    vertex: np.ndarray  # For each given vertex, its solved vertex.
    fixed: np.ndarray  # The mask of the fixed ones among the solved vertices.
    checksum: int  # The checksum of the given cells.
    names: tuple[str, ...] = ()  # The attributes that marked the fixed vertices.

    def digest(self) -> str:
        """Returns the part of a cache key that describes the copies, the dropped cells
        and the fixed vertices. It is empty if there are none, so that such a mesh keeps
        the key under which earlier releases cached its basis."""
        copies = len(self.vertex) > len(self.fixed)
        same = self.shape is self.given or self.checksum == self.shape.checksum()
        if same and not copies and not self.fixed.any():
            return ''
        arrays = self.vertex.tobytes() + self.fixed.tobytes()
        if len(self.joined) > len(self.fixed):
            arrays += self.joined.tobytes()
        return f'{self.checksum} {xxhash.xxh3_128_hexdigest(arrays)}'


def make_domain(
    given: Shape,
    weld: Optional[bool],
    dirichlet: Union[bool, np.ndarray],
    periodic: Optional[Translations],
    part: np.ndarray,
) -> Domain:
    """Welds the vertices, drops repeated cells, joins periodic sides, and refuses a
    mesh with defects. ``dirichlet`` is the mask of the given vertices to fix, or
    ``True`` for the boundary. ``part`` gives each vertex's shape in a batch, and
    different shapes always stay apart."""
    first, vertex = weld_vertices(given, weld, part)
    shape, part = _welded(given, first, vertex, bool(np.any(dirichlet))), part[first]
    held = np.zeros(len(first), dtype=bool)
    if isinstance(dirichlet, np.ndarray):
        held[vertex[dirichlet]] = True
    cells = None if shape.cell is None else solid_cells(shape, held)

    joined, walls = np.arange(len(first)), None
    if cells is not None and len(first) > 0:
        matched = match_facets(cells)
        walls = outer = measure_boundary(cells, matched.outer, part)
        if periodic:
            joined, walls = join_sides(shape, outer, periodic)
    if dirichlet is True:
        held[_boundary_vertices(walls)] = True
    if cells is not None and len(first) > 0:
        check_overlaps(shape, cells, matched.pairs)
        check_boundary(shape, outer, part, weld, dirichlet is True)

    fixed = np.zeros(joined.max(initial=-1) + 1, dtype=bool)
    fixed[joined[held]] = True
    ids = vertex, joined, joined[vertex]
    return Domain(given, shape, cells, *ids, fixed, given.checksum())


def _welded(given: Shape, first: np.ndarray, vertex: np.ndarray, fixes: bool) -> Shape:
    """Returns the shape of the welded vertices, without repeated cells. That is
    ``given`` itself if nothing changes. ``fixes`` says whether a vertex is fixed."""
    shape, has_copies = given, len(first) < len(vertex)
    if has_copies:
        cell = None if given.cell is None else vertex[given.cell]
        shape = Shape(given.pos[first], cell, given.eps)
    if shape.cell is None:
        return shape
    kept = distinct_cells(shape.cell)
    # Cells that name a vertex twice are dropped too. But a mesh with nothing welded or
    # fixed keeps them, since its cells are hashed into a cache key that must not change
    # between releases. They are flat, and so are left out later anyway.
    if has_copies or fixes:
        for i, j in corner_pairs(shape.cell).T:
            kept &= shape.cell[:, i] != shape.cell[:, j]
    if kept.all():
        return shape
    return shape._replace(cell=shape.cell.T.compress(kept, axis=1).T)


def _boundary_vertices(outer: Optional[Boundary]) -> np.ndarray:
    """Returns the ids of the boundary's vertices, with repeats."""
    if outer is not None and len(outer.facet) > 0:
        return outer.facet
    what = 'A point cloud' if outer is None else 'This mesh is closed or periodic, and'
    raise ValueError(
        f"{what} has no boundary for 'dirichlet=True' to fix. Leave the option out, or "
        f'give it the name of a boolean attribute that marks the fixed vertices.'
    )
