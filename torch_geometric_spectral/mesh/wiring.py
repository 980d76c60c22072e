"""How the cells of a mesh hang together, for layers that work on the mesh itself.

All that is here consists of integers. They are found on the host, once for each mesh or
batch, and the memory cache keeps them. The layers measure the cells in torch, in every
call, so that the positions get their derivative.
"""

from typing import NamedTuple, Optional

import numpy as np
from torch import Tensor

from ..basis.layout import runs, starts
from ..basis.stored import StoredBasis
from ..devices import from_host
from .copies import first_copies
from .eigenbasis import CheckedShape
from .shape import Shape, corner_pairs, distinct_cells

# The corners that meet at a vertex are summed in groups of this many. That is more than
# most vertices of a surface have, and less than those of a volume have.
_GROUP = {3: 8, 4: 16}


class Sides(NamedTuple):
    """The sides of the cells, as edges in both directions."""

    cell: Tensor  # [corners, T]: the distinct cells.
    pairs: Tensor  # [2, P]: the ordered pairs of a cell's corners.
    ends: Tensor  # [2, E]: the distinct ordered pairs of rows that a side joins.
    edge: Tensor  # [P * T]: the edge of each ordered pair in each cell.
    first: Optional[Tensor]  # [N]: each row's first copy, if the mesh has any copies.


class Corners(NamedTuple):
    """The corners of the cells, in groups that each belong to one vertex. A batched
    product can then sum over every vertex's corners, and a vertex in thousands of cells
    costs no more than its share."""

    cell: Tensor  # [corners, T]: the distinct cells.
    vertex: Tensor  # [G]: each group's vertex.
    # [G, width]: the corners, counted cell by cell. Spare places name one more corner
    # than there are.
    corner: Tensor


def require_cells(checked: Optional[CheckedShape], user: str) -> CheckedShape:
    """Refuses anything but a mesh with its positions, its cells and its own basis."""
    if checked is None or checked.shape.cell is None:
        raise ValueError(
            f"{user} needs a mesh: 'pos', 'face' or 'tetra', and the whole basis from "
            f"'AddMeshEigenbasis', not a view of it. Give 'FaceToEdge' "
            f"remove_faces=False. On a graph, use 'SpatioSpectralConv'."
        )
    return checked


def find_sides(checked: CheckedShape, stored: StoredBasis) -> Sides:
    def make(shape: Shape, on_host: StoredBasis) -> Sides:
        first, n = first_copies(shape, on_host), len(shape.pos)
        cell = _distinct_cells(shape, first)
        pairs = corner_pairs(cell)
        pairs = np.hstack([pairs, pairs[::-1]])
        tail, head = cell.T[pairs]
        keys, edge = np.unique((tail * n + head).ravel(), return_inverse=True)
        arrays = cell.T.copy(), pairs, np.stack(np.divmod(keys, n)), edge
        device, has_copies = stored.vectors.device, (first < np.arange(n)).any()
        copies = from_host(first, device) if has_copies else None
        return Sides._make([*(from_host(a, device) for a in arrays), copies])

    return checked.remember('sides', stored, make)


def find_corners(checked: CheckedShape, stored: StoredBasis) -> Corners:
    def make(shape: Shape, on_host: StoredBasis) -> Corners:
        cell = _distinct_cells(shape, first_copies(shape, on_host))
        width, count = _GROUP[cell.shape[1]], np.bincount(cell.ravel())
        groups = -(-count // width)
        corner = np.full(groups.sum() * width, cell.size)
        places = runs(starts(groups) * width, count)
        # This gives the stable order of the vertices, several times as fast as argsort.
        keys = np.sort(cell.ravel() * cell.size + np.arange(cell.size))
        corner[places] = keys % cell.size
        vertex = np.arange(len(groups)).repeat(groups)
        arrays = cell.T.copy(), vertex, corner.reshape(-1, width)
        return Corners(*(from_host(a, stored.vectors.device) for a in arrays))

    return checked.remember('corners', stored, make)


def _distinct_cells(shape: Shape, first: np.ndarray) -> np.ndarray:
    """Returns the cells without those that repeat another, as the basis counts them.
    Two cells of a coarse periodic mesh may join the same vertices, but at other
    places. So copies count as one corner only if they also share their position."""
    assert shape.cell is not None
    same, (later,) = first.copy(), np.nonzero(first < np.arange(len(first)))
    gap = np.abs(shape.pos[later] - shape.pos[first[later]]).max(axis=1)
    apart = later[gap > 4 * shape.rounding()]
    same[apart] = apart
    kept = distinct_cells(same[shape.cell])
    return shape.cell if kept.all() else shape.cell[kept]
