"""The geometry of triangles and tetrahedra, as linear finite elements.

A vertex's *hat function* is 1 at that vertex, 0 at all others, and linear in each cell.
A *facet* is a side of a triangle, or a triangle of a tetrahedron. A cell is *flat* if
it is too thin to compute with, and *solid* otherwise. Flat cells are left out, since
the gradients of their hat functions would be huge or infinite.

In this file the coordinates come first and the cells last, as in ``[3, corners, F]``,
so that each operation of NumPy runs along a contiguous row of cells.
"""

from functools import reduce
from typing import Any, NamedTuple, Optional

import numpy as np

from .keys import distinct_keys
from .shape import Shape, chunks, corner_pairs, linked_groups, marked_corners

# A cell is flat if its height is below this fraction of its longest side.
FLAT = 1e-7
# A sliver is a cell whose height is far below even its shortest side. (The thin cells
# that line a wall in a simulation are no slivers, since they have a short side too.) A
# sliver counts as flat if its height is below this fraction of its shortest side, and
# is also small enough to have come from the rounding of the positions.
SLIVER = 1e-3
# A tetrahedron whose height is below this fraction of its shortest side is flat however
# exact the positions are. Keeping such slivers would make the whole mesh too stiff.
SLIVER_IN_A_VOLUME = 1e-4
# In float64, a true height of zero comes out below this fraction of the longest side.
_NO_HEIGHT = 1e-14
_TINY = np.finfo(float).tiny  # Divisors are raised to this, to avoid dividing by zero.

# For cells of 3 and of 4 corners, this lists the corners of the facet that lies
# opposite each corner. All facets of a cell have the same orientation.
FACETS = {
    3: [[1, 2], [2, 0], [0, 1]],
    4: [[1, 3, 2], [0, 2, 3], [0, 3, 1], [0, 1, 2]],
}
# Up to sign, a cell's *determinant* is so many times its area or volume.
_TIMES_SIZE = {3: 2, 4: 6}


class Cells(NamedTuple):
    """The cells of a mesh. Their hat functions are computed anew for each use, which is
    about as fast as reading them from memory."""

    axes: np.ndarray  # [3, N]: the positions of the vertices.
    cell: np.ndarray  # [F, corners]: the vertices of each cell.
    size: np.ndarray  # The area or the volume of each, or 0 if it is flat.
    sign: np.ndarray  # The orientation of each, as 1 or -1, or 0 if it is flat.

    @property
    def solid(self) -> np.ndarray:
        """The mask of the cells that are not flat."""
        return self.sign != 0

    def corners(self, rows: slice | np.ndarray) -> np.ndarray:
        """Returns the positions ``[3, corners, rows]`` of some cells' corners."""
        return self.axes.take(self.cell[rows].T, axis=1)

    def hats(self, rows: slice | np.ndarray, factor: Any = 1) -> np.ndarray:
        """Returns ``[3, corners, rows]``: the gradient of each corner's hat function in
        some cells, times a factor for each cell. They are zero in a flat cell."""
        across, sign = _across(self.corners(rows)), self.sign[rows]
        determinant = self.size[rows] * _TIMES_SIZE[self.cell.shape[1]]
        across *= sign * factor / np.where(sign, determinant, 1)
        return across

    def hats_at(self, place: np.ndarray) -> np.ndarray:
        """Returns ``[len(place), 3]``: the gradients of single hat functions, each
        given by its corner's position in ``cell.ravel()``."""
        hats = np.empty((len(place), 3))
        for some in chunks(len(place)):
            owner, corner = np.divmod(place[some], self.cell.shape[1])
            hats[some] = self.hats(owner)[:, corner, np.arange(len(owner))].T
        return hats


def solid_cells(shape: Shape, fixed: Optional[np.ndarray] = None) -> Cells:
    """Measures the cells of a mesh, and decides which are flat. ``fixed`` marks the
    vertices on which the modes are zero. Leaving out cells must not cut those vertices
    off from the mesh, or their condition would be lost."""
    cell, rounding = shape.cell, shape.rounding()
    assert cell is not None
    axes, determinant = shape.pos.T.copy(), np.empty(len(cell))
    has_height, thick, sliver = np.empty((3, len(cell)), dtype=bool)
    pairs = corner_pairs(cell).T
    for rows in chunks(len(cell)):
        corner = axes.take(cell[rows].T, axis=1)
        determinant[rows], height = measure(corner)
        squares = np.array([_square(corner[:, i] - corner[:, j]) for i, j in pairs])
        shortest, longest = np.sqrt(squares.min(axis=0)), np.sqrt(squares.max(axis=0))
        least = SLIVER_IN_A_VOLUME * shortest if shape.is_volume else 0
        sliver[rows] = height <= np.clip(rounding, least, SLIVER * shortest)
        has_height[rows] = height > _NO_HEIGHT * longest
        thick[rows] = height > FLAT * longest

    solid = _kept(shape, has_height, thick, sliver, fixed)
    if len(shape.pos) > 0 and not solid.any():
        name, size = ('tetra', 'a volume') if shape.is_volume else ('face', 'an area')
        raise ValueError(
            f"No cell of the mesh has {size}. Check 'pos' and '{name}', or delete "
            f"'{name}' to read the vertices as a point cloud."
        )
    determinant[~solid] = 0
    sign = np.sign(determinant).astype(np.int8)
    return Cells(axes, cell, np.abs(determinant) / _TIMES_SIZE[cell.shape[1]], sign)


def measure(corner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's determinant and least height, from its corners' positions."""
    across = _across(corner)
    determinant = dot(across[:, 0], corner[:, 0] - corner[:, 1])
    widest = np.sqrt(_square(across).max(axis=0))
    return determinant, np.abs(determinant) / widest.clip(min=_TINY)


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the inner products along the first dimension."""
    return np.einsum('d...,d...->...', a, b)


def cross(a: np.ndarray, b: np.ndarray, out: Optional[np.ndarray] = None) -> np.ndarray:
    """Returns the cross products along the first dimension, faster than NumPy's own."""
    out = np.empty_like(b) if out is None else out
    for d in range(3):
        np.multiply(a[d - 2], b[d - 1], out=out[d])
        out[d] -= a[d - 1] * b[d - 2]
    return out


def _square(vectors: np.ndarray) -> np.ndarray:
    return dot(vectors, vectors)


def _across(corner: np.ndarray) -> np.ndarray:
    """Returns the gradient of each corner's hat function, times the cell's determinant.
    That vector is perpendicular to the opposite facet, and has a length in proportion
    to the facet's size."""
    across, facets = np.empty_like(corner), FACETS[corner.shape[1]]
    if corner.shape[1] == 4:
        for i, (a, b, c) in enumerate(facets):
            origin = corner[:, a]
            cross(corner[:, b] - origin, corner[:, c] - origin, out=across[:, i])
        return across
    side = [corner[:, b] - corner[:, a] for a, b in facets]
    normal = cross(side[0], side[1])
    normal /= np.sqrt(_square(normal)).clip(min=_TINY)
    for i in range(3):
        cross(normal, side[i], out=across[:, i])
    return across


def _kept(
    shape: Shape,
    has_height: np.ndarray,
    thick: np.ndarray,
    sliver: np.ndarray,
    fixed: Optional[np.ndarray],
) -> np.ndarray:
    """Returns the mask of the cells to keep. Slivers are left out, unless that would
    tear the mesh apart, in which case they all stay. Cells that are not ``thick`` never
    stay, so a mesh that would tear without them is refused."""
    for solid in (thick & ~sliver, thick):
        if (solid == has_height).all() or not _tears(shape, has_height, solid, fixed):
            return solid
    raise ValueError(
        f'The mesh hangs together by cells that are over {1 / FLAT:g} times as long '
        f'as they are high, which cannot be solved. Thicken or merge those layers, or '
        f'remove them to split the mesh there.'
    )


def _tears(
    shape: Shape, before: np.ndarray, after: np.ndarray, fixed: Optional[np.ndarray]
) -> bool:
    """Whether going from the cell mask ``before`` to the cell mask ``after`` splits a
    connected component, or cuts a fixed vertex off from its component."""
    cell, n = shape.cell, len(shape.pos)
    assert cell is not None

    def splits(among: np.ndarray) -> bool:
        """Whether that happens to the mesh of only these cells."""
        old, new = cell[before & among], cell[after & among]
        counted = np.zeros(n, dtype=bool) if fixed is None else fixed.copy()
        counted[new] = True
        whole, pieces = (np.unique(cell_groups(c, n)[counted]) for c in (old, new))
        return len(pieces) > len(whole)

    # Mostly the cells around the dropped ones hold together, and then the mesh does.
    touched = np.zeros(n, dtype=bool)
    touched[cell[before & ~after]] = True
    return splits(marked_corners(cell, touched) > 0) and splits(before)


def cell_groups(cell: np.ndarray, num_nodes: int) -> np.ndarray:
    """Returns each vertex's connected component in the mesh of these cells."""
    first, *others = cell.T
    return linked_groups(np.tile(first, len(others)), np.concatenate(others), num_nodes)


def facets(cell: np.ndarray) -> np.ndarray:
    """Returns the sides of triangles or the triangles of tetrahedra, cell by cell."""
    return cell[:, FACETS[cell.shape[1]]].reshape(-1, cell.shape[1] - 1)


def facet_ids(cell: np.ndarray) -> np.ndarray:
    """Returns an id for each of the :func:`facets`, which equal facets share."""
    corners, n = facets(cell).T, int(cell.max(initial=0)) + 1
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    ids = distinct_keys(low * n + high)[1].astype(np.int64)
    if len(corners) == 2:
        return ids
    return distinct_keys(ids * n + (sum(corners) - low - high))[1]


def boundary(
    cell: np.ndarray, solid: np.ndarray, facet: Optional[np.ndarray] = None
) -> np.ndarray:
    """Returns the mask of those :func:`facets` that bound the solid cells. ``facet``
    holds their :func:`facet_ids`, if those are known.

    A facet is normally on the boundary if only one cell has it. But a flat cell between
    solid ones, as in a Delaunay mesh of a grid, must not count as a hole. So the facets
    of touching flat cells are joined into a *sheet*, which is *exposed* if one of its
    facets belongs to a single cell. Any other facet is a sheet by itself. The boundary
    consists of the facets that belong to just one solid cell and to an exposed sheet.
    """
    corners, facet = cell.shape[1], facet_ids(cell) if facet is None else facet
    count = np.bincount(facet)
    if solid.all():
        return (count == 1)[facet]
    flat = facet.reshape(-1, corners)[~solid]
    sheet = linked_groups(flat[:, 0].repeat(corners), flat.ravel(), len(count))
    exposed = np.bincount(sheet, count == 1)[sheet] > 0
    own = solid.repeat(corners)
    return own & (exposed & (np.bincount(facet, own) == 1))[facet]
