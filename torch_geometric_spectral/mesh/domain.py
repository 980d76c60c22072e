"""``Domain``: a shape as it is solved, with no repeated vertex or cell.

The copies of a vertex are *welded* into one (see ``weld.py``). The vertices of periodic
sides are then *joined* with their partners (see ``periodic.py``), which leaves the
*solved* vertices. Some of those may be *fixed*, so that every mode is zero on them.
"""

from typing import NamedTuple, Optional, Union

import numpy as np
import xxhash

from .boundary import Boundary, find_boundary
from .cells import solid_cells
from .periodic import Translations, join_sides
from .shape import Shape, distinct_rows
from .weld import weld_vertices


class Domain(NamedTuple):
    """The welded shape, and its relation to the shape that the user gave."""

    given: Shape
    shape: Shape  # Its periodic sides are still apart, so its cells are undistorted.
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
        if not (copies or self.fixed.any() or self.checksum != self.shape.checksum()):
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
    """Welds the vertices, drops repeated cells, and joins periodic sides. ``dirichlet``
    is the mask of the given vertices to fix, or ``True`` for the boundary. ``part``
    gives each vertex's shape in a batch, and different shapes always stay apart."""
    first, vertex = weld_vertices(given, weld, part)
    shape = given._replace(pos=given.pos[first])
    if given.cell is not None:
        cell = vertex[given.cell]
        ordered = np.sort(cell, axis=1)
        once = distinct_rows(ordered)[0]
        # Cells that name a vertex twice are dropped too. But a mesh with nothing welded
        # or fixed keeps them, since its cells are hashed into a cache key that must not
        # change between releases. They are flat, and so are left out later anyway.
        if len(first) < len(vertex) or np.any(dirichlet):
            once = once[np.diff(ordered[once]).all(axis=1)]
        shape = shape._replace(cell=cell[once])

    joined, outer = np.arange(len(first)), None
    if shape.cell is not None and len(first) > 0 and (periodic or dirichlet is True):
        outer = find_boundary(shape, solid_cells(shape), part[first])
        if periodic:
            joined, outer = join_sides(shape, outer, periodic)

    # If 'dirichlet' is False, indexing with it selects no vertex.
    held = _boundary_vertices(outer) if dirichlet is True else vertex[dirichlet]
    fixed = np.zeros(joined.max(initial=-1) + 1, dtype=bool)
    fixed[joined[held]] = True
    return Domain(given, shape, vertex, joined, joined[vertex], fixed, given.checksum())


def _boundary_vertices(outer: Optional[Boundary]) -> np.ndarray:
    """Returns the ids of the boundary's vertices, with repeats."""
    if outer is not None and len(outer.facet) > 0:
        return outer.facet
    what = 'A point cloud' if outer is None else 'This mesh is closed or periodic, and'
    raise ValueError(
        f"{what} has no boundary for 'dirichlet=True' to fix. Leave the option out, or "
        f'give it the name of a boolean attribute that marks the fixed vertices.'
    )
