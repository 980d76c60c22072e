"""The types of cells, and the role of each node in a cell."""

import string
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

# A site is an edge, a face or a whole cell, given by its corners in ascending order.
Site = tuple[int, ...]

_MOST_CORNERS = 10_000  # The time to split a polygon grows with the square of this.
_SAMPLE = 1000  # The order of the middles is read from about so many cells.
_ROUNDING = 1e-9  # A fold below this share of its cell may be due to rounding.


class Family(NamedTuple):
    """The shape that the first- and second-order types of one name share."""

    corners: int
    edges: list[Site]  # These are in the order in which VTK lists their middles.
    # The corners of each face, anticlockwise as seen from outside. A polygon has none.
    faces: list[tuple[int, ...]]

    @property
    def quads(self) -> list[tuple[int, ...]]:
        return [face for face in self.faces if len(face) == 4]


class Block(NamedTuple):
    """All cells of one type."""

    family: Family
    ids: np.ndarray  # [C]: the place of each among the cells of all types.
    corner: np.ndarray  # [C, corners]
    middle: dict[Site, np.ndarray]  # The node at a site of each cell, or -1 for none.

    def rows(self, mask: np.ndarray) -> 'Block':
        middle = {at: node[mask] for at, node in self.middle.items()}
        return Block(self.family, self.ids[mask], self.corner[mask], middle)


class Pieces(NamedTuple):
    """The triangles or tetrahedra into which some cells were split."""

    simplex: np.ndarray  # [3 or 4, S]
    parent: np.ndarray  # [S]: the cell that each piece belongs to.
    size: np.ndarray  # [S]: the area or volume, with the sign of the orientation.

    def folds(self) -> np.ndarray:
        """Returns for each cell the size of its pieces that are inside out. Such a
        *fold* arises only in a distorted cell."""
        size = np.bincount(self.parent, np.abs(self.size))
        fold = (size - np.abs(np.bincount(self.parent, self.size))) / 2
        return np.where(fold > _ROUNDING * size, fold, 0)


def join(parts: list[Pieces]) -> Pieces:
    if len(parts) == 1:
        return parts[0]
    return Pieces(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts)))


def site(*corners: int) -> Site:
    return tuple(sorted(corners))


def around(face: tuple[int, ...]) -> list[tuple[int, int]]:
    """Returns each corner of a face together with the next one."""
    return list(zip(face, face[1:] + face[:1]))


def _polygon(corners: int) -> Family:
    return Family(corners, [site(*ends) for ends in around((*range(corners),))], [])


def _solid(corners: int, edges: str, faces: str) -> Family:
    lists = [[(*map(int, word),) for word in text.split()] for text in (edges, faces)]
    return Family(corners, *lists)


TETRA = _solid(4, '01 12 02 03 13 23', '021 013 123 203')
PYRAMID = _solid(5, '01 12 23 03 04 14 24 34', '0321 014 124 234 304')
_FAMILIES = {
    'triangle': _polygon(3),
    'quad': _polygon(4),
    'tetra': TETRA,
    'pyramid': PYRAMID,
    'wedge': _solid(6, '01 12 02 34 45 35 03 14 25', '0143 1254 2035 021 345'),
    'hexahedron': _solid(
        8, '01 12 23 03 45 56 67 47 04 15 26 37', '0473 1265 0154 2376 0321 4567'
    ),
}
# A type has middles at so many of its family's sites. Those are first the edges, then
# the faces with four corners, and last the whole cell.
_MIDDLES = {
    'triangle': (0, 3, 4),
    'quad': (0, 2, 4, 5),
    'tetra': (0, 6),
    'pyramid': (0, 8, 9),
    'wedge': (0, 6, 9, 12),
    'hexahedron': (0, 12, 16, 19),
}
_OTHER_NAMES = {
    'pixel': 'quad',
    'voxel': 'hexahedron',
    'VTK_LAGRANGE_QUADRILATERAL': 'quad',
    'VTK_LAGRANGE_TETRAHEDRON': 'tetra',
    **{f'VTK_LAGRANGE_{name.upper()}': name for name in _FAMILIES},
}
# Pixels and voxels list their corners row by row, and not around each face.
_ROW_BY_ROW = [0, 1, 3, 2, 4, 5, 7, 6]


def _family(name: str, width: int) -> Family:
    """Returns the family of a meshio type with ``width`` nodes, or refuses the type."""
    stem = _OTHER_NAMES.get(name, name.rstrip(string.digits))
    if stem == 'polygon':
        if not 3 <= width <= _MOST_CORNERS:
            raise ValueError(
                f"A 'polygon' must have 3 to {_MOST_CORNERS:,} corners (got "
                f'{width:,}). Remove such cells, or cut them into smaller ones.'
            )
        return _polygon(width)
    if stem not in _FAMILIES or width - _FAMILIES[stem].corners not in _MIDDLES[stem]:
        raise unknown_type(name)
    return _FAMILIES[stem]


def unknown_type(name: str) -> ValueError:
    return ValueError(
        f'Cells of the type {name!r:.40} cannot be taken. Export the mesh with '
        f'triangles, quads, polygons, tetrahedra, hexahedra, wedges or pyramids, of '
        f'first or second order.'
    )


def make_block(name: str, nodes: np.ndarray, ids: np.ndarray, pos: np.ndarray) -> Block:
    """Sorts the ``nodes`` ``[C, width]`` of one type into corners and middles."""
    family = _family(name, nodes.shape[1])
    corner, extra = np.split(nodes, [family.corners], axis=1)
    if name in ('pixel', 'voxel'):
        corner = corner[:, _ROW_BY_ROW[: family.corners]]
    if extra.size == 0:
        return Block(family, ids, corner, {})
    whole = (*range(family.corners),)
    sites = [*family.edges, *(site(*quad) for quad in family.quads), whole]
    sites = sites[::2][:2] if name == 'quad6' else sites[: extra.shape[1]]
    middle = dict(zip(sites, extra.T[_order_of_middles(pos, corner, extra, sites)]))
    # Some solvers write a wedge as a hexahedron whose edges have shrunk to a node.
    for a, b in middle.keys() & family.edges:
        middle[a, b][corner[:, a] == corner[:, b]] = -1
    return Block(family, ids, corner, middle)


def _order_of_middles(
    pos: np.ndarray, corner: np.ndarray, extra: np.ndarray, sites: list[Site]
) -> np.ndarray:
    """Returns the column of ``extra`` that holds each site's middle.

    meshio means to list the middles in VTK's order, but leaves some types in their
    file's order, such as Gmsh's ``wedge18``. So we match the columns to the centres of
    the sites, and keep VTK's order unless another one fits far better.
    """
    step = -(-len(corner) // _SAMPLE)
    corners, nodes = pos[corner[::step]], pos[extra[::step]]
    centres = np.stack([corners[:, at].mean(axis=1) for at in sites], axis=1)
    distance = np.square(centres[:, :, None] - nodes[:, None]).sum(axis=-1)
    cost = distance.sum(axis=0)
    usual, best = linear_sum_assignment(cost)
    return best if cost[usual, best].sum() < cost.trace() / 2 else usual
