"""Refuses data that holds cells which the transform would not read.

Only ``face`` and ``tetra`` are read. Without this check, a mesh of hexahedra would be
solved as a point cloud, and a mesh of mixed cells on its triangles alone.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
from torch import Tensor
from torch_geometric.data import Data

from .cells import facets
from .shape import Shape, as_array

# These stems are followed by a plural, a number of nodes or a suffix, as in 'quads',
# 'tetra10' or 'hex_index'.
_PLANAR = 'face|tri|triangle|quad|quadrangle|quadrilateral|poly|polygon'
_OTHER = (
    'tet|tetra|hex|hexa|(tetra|hexa|penta|poly)hedr(a|on)|brick|voxel|wedge|prism|'
    'pyramid|cell|elem|element|simplex|simplices|conn|connectivity'
)
_NAME = re.compile(
    rf'((?P<planar>{_PLANAR})|{_OTHER})(s|e?s?_?\d+|es)?'
    r'(_(index|indices|ids|nodes|cells|dict|conn|connectivity))?',
    re.IGNORECASE,
)
_FEW_CORNERS, _MOST_CORNERS = 10, 64
_BLOCK = (
    2**15
)  # So many cells are compared at once, to keep the temporary arrays small.


def refuse_unread_cells(data: Data, shape: Shape) -> None:
    """Refuses an attribute that is named and shaped like cells, unless ``face`` or
    ``tetra`` holds those cells too, split into pieces."""
    if 'file_cells' in data:  # 'from_meshio' has read all the cells of the file.
        return
    for name in sorted(set(data.keys()) - {'face', 'tetra'}):
        match = _NAME.fullmatch(name)
        if match is None or not _holds_other_cells(data[name], shape, match['planar']):
            continue
        read = 'tetra' if shape.is_volume else 'face'
        state, without = (
            ("but neither 'face' nor 'tetra'", "To read 'pos' as a point cloud")
            if shape.cell is None
            else (f"with cells that '{read}' lacks", f"To solve on '{read}' alone")
        )
        raise ValueError(
            f"The data has '{name}', {state}. Split cells of any type with "
            f"'from_meshio(meshio.Mesh(points, cells))', or store triangles as 'face' "
            f"[3, F] or tetrahedra as 'tetra' [4, T]. {without}, delete '{name}'."
        )


def _holds_other_cells(value: Any, shape: Shape, is_planar: Any) -> bool:
    """Whether the value lists cells, of which some are not in the shape."""
    if isinstance(value, Mapping):
        return shape.cell is None or any(
            _holds_other_cells(item, shape, match['planar'])
            for name, item in value.items()
            if (match := _NAME.fullmatch(str(name)))
        )
    if not isinstance(value, (Tensor, np.ndarray, list, tuple)):
        return False
    try:
        table = as_array(value)
    except ValueError:  # The cells have different numbers of corners.
        return True
    if table.dtype == object:  # This is how meshio lists its blocks of cells.
        return True
    if table.dtype.kind not in 'iuf' or table.size == 0:
        return False
    if table.ndim == 1:
        # One value for each point is a field. Any other list may be VTK's flat one.
        return shape.cell is None and len(table) not in (1, len(shape.pos))
    if table.ndim != 2 or (table.dtype.kind == 'f' and (table % 1).any()):
        return False
    if not ((table > table.min()) & (table < table.max())).any():
        return False  # Two values, as in a one-hot code, name no cell's corners.
    # The cells may be the rows or the columns. They outnumber their corners, except in
    # a tiny mesh.
    most = min(max(min(table.shape), _FEW_CORNERS), _MOST_CORNERS)
    layouts = [t for t in (table, table.T) if 3 <= t.shape[1] <= most]
    if shape.cell is None or not layouts:
        return bool(layouts)
    # Beside tetrahedra, triangles and quadrilaterals may mark a part of their facets.
    are_facets = shape.is_volume and (is_planar or 3 in table.shape)
    pieces = facets(shape.cell) if are_facets else shape.cell
    return not any(_all_hold_a_piece(t, pieces, len(shape.pos)) for t in layouts)


def _all_hold_a_piece(cell: np.ndarray, pieces: np.ndarray, num_nodes: int) -> bool:
    """Whether each cell has among its vertices all the corners of one of the pieces."""
    corners = _incidence(pieces, num_nodes).T.tocsr()
    for block in np.array_split(cell, len(cell) // _BLOCK + 1):
        shared = _incidence(block.astype(np.int64), num_nodes) @ corners
        if (shared.max(axis=1).toarray() < pieces.shape[1]).any():
            return False
    return True


def _incidence(cell: np.ndarray, num_nodes: int) -> scipy.sparse.csr_array:
    """Returns a matrix with a 1 for each vertex of each cell. An id that names no
    vertex, such as the -1 that pads a table of mixed cells, is left out."""
    row, column = np.nonzero((cell >= 0) & (cell < num_nodes))
    entries = np.ones(len(row), dtype=bool), (row, cell[row, column])
    return scipy.sparse.csr_array(entries, (len(cell), num_nodes)).astype(np.int8)
