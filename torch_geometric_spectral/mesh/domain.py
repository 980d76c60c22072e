"""``Domain``: a shape as it is solved, with no repeated vertex or cell.

Files often repeat a vertex for each cell or patch that touches it. Such copies are
*welded* into one vertex, or the mesh would fall into pieces. The vertices of periodic
sides are then *joined* with their partners, which leaves the *solved* vertices. The
domain also says which of those are *fixed*, which means that every mode is zero there.
"""

from typing import NamedTuple, Optional, Union

import numpy as np
import xxhash

from .boundary import Boundary, find_boundary
from .cells import solid_cells
from .periodic import Translations, join_sides
from .shape import Shape, distinct_rows


class Domain(NamedTuple):
    """The welded shape, and its relation to the shape that the user gave."""

    given: Shape
    shape: (
        Shape  # Its periodic sides are still apart, so its cells have their geometry.
    )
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
    batch: Optional[np.ndarray],
) -> Domain:
    """Welds the vertices, drops repeated cells, and joins periodic sides. ``dirichlet``
    is the mask of the given vertices to fix, or ``True`` for the boundary. ``batch``
    gives each vertex's shape in a batch, and different shapes always stay apart."""
    place = given.pos if batch is None else np.column_stack([given.pos, batch])
    first, vertex = distinct_rows(place)
    if len(first) < len(vertex) and not _welds(given, vertex, weld):
        first = vertex = np.arange(len(vertex))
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
        part = np.zeros(len(first), np.int64) if batch is None else batch[first]
        outer = find_boundary(shape, solid_cells(shape), part)
        if periodic:
            joined, outer = join_sides(shape, outer, periodic)

    # If 'dirichlet' is False, indexing with it selects no vertex.
    held = _boundary_vertices(outer) if dirichlet is True else vertex[dirichlet]
    fixed = np.zeros(joined.max(initial=-1) + 1, dtype=bool)
    fixed[joined[held]] = True
    return Domain(given, shape, joined, joined[vertex], fixed, given.checksum())


def _welds(shape: Shape, vertex: np.ndarray, weld: Optional[bool]) -> bool:
    """Whether to join the vertices that share a position. In a volume they may be the
    two sides of a crack, so there the user must say."""
    if shape.cell is None and weld is False:
        raise ValueError(
            'Some points of the cloud share a position, and without faces nothing can '
            "keep them apart. Leave out 'weld=False'."
        )
    if weld is not None or not shape.is_volume:
        return weld is not False
    assert shape.cell is not None
    shared = np.count_nonzero(np.bincount(vertex[np.unique(shape.cell)]) > 1)
    if shared:
        raise ValueError(
            f'At {shared} positions the tetrahedra have several vertices. Pass '
            f"'weld=True' to join them, or 'weld=False' to keep a crack or a contact "
            f'open.'
        )
    return False


def _boundary_vertices(outer: Optional[Boundary]) -> np.ndarray:
    """Returns the ids of the boundary's vertices, with repeats."""
    if outer is not None and len(outer.facet) > 0:
        return outer.facet
    what = 'A point cloud' if outer is None else 'This mesh is closed or periodic, and'
    raise ValueError(
        f"{what} has no boundary for 'dirichlet=True' to fix. Leave the option out, or "
        f'give it the name of a boolean attribute that marks the fixed vertices.'
    )
