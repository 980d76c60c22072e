"""The geometry of triangles and tetrahedra, as linear finite elements.

A vertex's *hat function* is 1 at that vertex, 0 at all others, and linear in each cell.
A *facet* is a side of a triangle, or a triangle of a tetrahedron. A cell is *flat* if
it is too thin to compute with, and *solid* otherwise. Flat cells are left out, since
the gradients of their hat functions would be huge or infinite.
"""

from functools import reduce
from typing import NamedTuple, Optional

import numpy as np

from .shape import Shape, corner_pairs, linked_groups, norm, sides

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
_FACETS = {
    3: [[1, 2], [2, 0], [0, 1]],
    4: [[1, 3, 2], [0, 2, 3], [0, 3, 1], [0, 1, 2]],
}


class Cells(NamedTuple):
    """The cells of a mesh that are not flat."""

    cell: np.ndarray  # [F, corners]: the vertices of each cell.
    size: np.ndarray  # The area or the volume of each.
    hats: np.ndarray  # [F, corners, 3]: the gradient of each corner's hat function.
    normal: np.ndarray  # [F, 3]: each triangle's unit normal, or zeros in a volume.
    solid: np.ndarray  # The mask of these cells among all those of the mesh.

    def around(self, num_nodes: int) -> np.ndarray:
        """Returns the summed size of each vertex's cells."""
        sizes = self.size.repeat(self.cell.shape[1])
        return np.bincount(self.cell.ravel(), sizes, num_nodes)


def solid_cells(shape: Shape, fixed: Optional[np.ndarray] = None) -> Cells:
    """Measures the cells of a mesh, and returns those that are not flat. ``fixed``
    marks the vertices on which the modes are zero. Leaving out cells must not cut those
    vertices off from the mesh, or their condition would be lost."""
    cell = shape.cell
    assert cell is not None
    corner, (first, second) = shape.pos[cell], corner_pairs(cell)
    lengths = norm(corner[:, first] - corner[:, second])
    across, normal, determinant, height = _measure(corner)
    solid = _is_solid(shape, height, lengths, fixed)
    if len(shape.pos) > 0 and not solid.any():
        name, size = ('tetra', 'a volume') if shape.is_volume else ('face', 'an area')
        raise ValueError(
            f"No cell of the mesh has {size}. Check 'pos' and '{name}', or delete "
            f"'{name}' to read the vertices as a point cloud."
        )
    determinant = determinant[solid]
    size = np.abs(determinant) / (6 if shape.is_volume else 2)
    hats = across[solid] / determinant[:, None, None]
    return Cells(cell[solid], size, hats, normal[solid], solid)


def heights(corner: np.ndarray) -> np.ndarray:
    """Returns the least height of each cell, from its corners ``[F, corners, 3]``."""
    return _measure(corner)[-1]


def _measure(corner: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns a vector across each facet, and each cell's normal, determinant and least
    height."""
    a, *others = (corner[:, c] for c in np.transpose(_FACETS[corner.shape[1]]))
    # 'across' has a vector for each facet, which is perpendicular to the facet and has
    # a length in proportion to the facet's size. The gradient of the opposite corner's
    # hat function is parallel to that vector.
    if corner.shape[1] == 4:
        across = np.cross(others[0] - a, others[1] - a)
        normal = np.zeros((len(corner), 3))
    else:
        side = others[0] - a
        normal = np.cross(side[:, 0], side[:, 1])
        normal /= norm(normal).clip(min=_TINY)[:, None]
        across = np.cross(normal[:, None], side)
    # Up to sign, this is twice a triangle's area or 6 times a tetrahedron's volume.
    determinant = np.einsum('fd,fd->f', across[:, 0], corner[:, 0] - corner[:, 1])
    height = np.abs(determinant) / norm(across).max(axis=1).clip(min=_TINY)
    return across, normal, determinant, height


def _is_solid(
    shape: Shape, height: np.ndarray, lengths: np.ndarray, fixed: Optional[np.ndarray]
) -> np.ndarray:
    """Returns the mask of the cells to keep. Slivers are left out, unless that would
    tear the mesh apart, in which case they all stay. Cells below the limit ``FLAT``
    never stay, so a mesh that would tear without them is refused."""
    shortest, longest = lengths.min(axis=1), lengths.max(axis=1)
    least = SLIVER_IN_A_VOLUME * shortest if shape.is_volume else 0
    sliver = height <= np.clip(shape.rounding(), least, SLIVER * shortest)
    has_height, thick = height > _NO_HEIGHT * longest, height > FLAT * longest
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

    def labels(kept: np.ndarray) -> np.ndarray:
        return linked_groups(*sides(cell[kept]), n)

    counted = np.zeros(n, dtype=bool) if fixed is None else fixed.copy()
    counted[cell[after]] = True
    whole, pieces = (len(np.unique(labels(c)[counted])) for c in (before, after))
    return pieces > whole


def facets(cell: np.ndarray) -> np.ndarray:
    """Returns the sides of triangles or the triangles of tetrahedra, cell by cell."""
    return cell[:, _FACETS[cell.shape[1]]].reshape(-1, cell.shape[1] - 1)


def facet_ids(cell: np.ndarray) -> np.ndarray:
    """Returns an id for each of the :func:`facets`, which equal facets share."""
    corners, n = facets(cell).T, int(cell.max(initial=0)) + 1
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    # Sorting one integer for each facet is several times as fast as sorting rows.
    key = low * n + high
    if len(corners) == 3:
        if n**3 >= 2**63:
            key = np.unique(key, return_inverse=True)[1]
        key = key * n + (sum(corners) - low - high)
    return np.unique(key, return_inverse=True)[1]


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
