"""``to_meshio``: from ``Data`` and its fields back to the mesh of a file."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Optional

import numpy as np
import scipy.sparse
import torch
from torch_geometric.data import Data

from ..shape import as_array, batchable, read_shape
from .record import RECORD, Cells, FileBlock, read_blocks, read_cells
from .values import pieces_to_cells


def to_meshio(
    data: Data,
    *,
    point_data: Optional[Mapping[str, Any]] = None,
    cell_data: Optional[Mapping[str, Any]] = None,
    **fields: Any,
) -> Any:
    r"""Converts a mesh to a :class:`meshio.Mesh` with the given fields, which its
    method :obj:`write` saves. It needs the :obj:`mesh` extra.

    Data from :func:`from_meshio` gets back the file's own cells, in their order. Cells
    of a lower dimension, such as a boundary's, show the values of the cell that they
    touch. Other data gets its :obj:`face` or :obj:`tetra`. A batch becomes one mesh.

    Args:
        data (torch_geometric.data.Data): A mesh or a point cloud.
        point_data (dict, optional): Fields that are on the vertices, for a mesh with as
            many vertices as cells. (default: :obj:`None`)
        cell_data (dict, optional): Likewise, fields that are on the cells.
            (default: :obj:`None`)
        **fields (torch.Tensor or numpy.ndarray): Values with a row for each vertex or
            for each cell. Failing both, they may have a row for each column of
            :obj:`face` or :obj:`tetra`, and are averaged over each cell by size. The
            other dimensions are flattened, and booleans become 0 and 1.

    Example:
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> out = to_meshio(mesh, height=mesh.pos[:, 2], material=[7])
        >>> out.point_data['height'], out.cell_data['material']
        (array([0., 0., 1.], dtype=float32), [array([7])])
    """
    meshio = _library()
    shape = read_shape(data)
    data, n = batchable(copy.copy(data)), len(shape.pos)
    cells = None if shape.cell is None and RECORD not in data else read_cells(data)
    if cells is None:
        blocks = [FileBlock('vertex', np.arange(n)[:, None], 0)]
        of_cells = []
    else:
        blocks = read_blocks(data, cells)
        of_cells = [len(cells.pieces), cells.simplex.size(1)]

    on_points = {k: _field(k, v, [n]) for k, v in (point_data or {}).items()}
    on_cells = {k: _field(k, v, of_cells) for k, v in (cell_data or {}).items()}
    for name, value in fields.items():
        array = _field(name, value, [n, *of_cells])
        if [len(array)] == [n] == of_cells[:1]:
            raise ValueError(
                f'The mesh has {n} vertices and as many cells, so the field '
                f'{name!r:.60} could be on either. Pass it in a dictionary, as '
                f"'point_data' or as 'cell_data'."
            )
        (on_points if len(array) == n else on_cells)[name] = array

    by_block = {}
    if cells is not None and on_cells:
        rows = _rows_of_blocks(blocks, cells, n)
        for name, array in on_cells.items():
            if len(array) != len(cells.pieces):
                array = _average(array, data, cells)
            # The added last row serves the cells that touch none of the main cells.
            blank = np.full_like(array[:1], np.nan if array.dtype.kind == 'f' else 0)
            array = np.concatenate([array, blank])
            by_block[name] = [array[of_block] for of_block in rows]
    points = _field('pos', data.pos, [n])
    cell_blocks = [_cell_block(meshio, block) for block in blocks]
    return meshio.Mesh(points, cell_blocks, on_points, by_block)


def _field(name: str, value: Any, counts: list[int]) -> np.ndarray:
    """Returns a copy of a field in a form that meshio's writers take, or refuses it."""
    array = as_array(value)
    if array.dtype.kind not in 'biuf':
        raise ValueError(
            f'The field {name!r:.60} must hold real numbers (got {array.dtype}). Pass '
            f'the real and imaginary parts of a complex field as two fields.'
        )
    if array.ndim == 0 or len(array) not in counts:
        lengths = ' or '.join(map(str, dict.fromkeys(counts))) or 'no'
        raise ValueError(
            f'The field {name!r:.60} has the shape {list(array.shape)}, but needs '
            f'{lengths} rows: one for each vertex or for each cell. Pass the samples '
            f'of a stack as separate fields.'
        )
    # The formats have neither booleans nor floats of 16 bits.
    dtype = {'?': 'uint8', 'e': 'float32'}.get(array.dtype.char, array.dtype.name)
    return (array.reshape(len(array), -1) if array.ndim > 2 else array).astype(dtype)


@torch.no_grad()
def _average(array: np.ndarray, data: Data, cells: Cells) -> np.ndarray:
    """Averages values on the pieces over each cell."""
    values = array if array.dtype.kind == 'f' else array.astype(float)
    x = torch.from_numpy(values).to(data.pos.device)
    return as_array(pieces_to_cells(x, data, cells))


def _rows_of_blocks(blocks: list[FileBlock], cells: Cells, n: int) -> list[np.ndarray]:
    """Returns for each block the rows of a cell field that its cells show. A cell of a
    lower dimension takes the main cell with which it shares the most nodes, or -1."""
    is_main = np.repeat(
        [block.dim == len(cells.simplex) - 1 for block in blocks],
        [len(block.nodes) for block in blocks],
    )
    rows = np.where(is_main, is_main.cumsum() - 1, -1)
    if not is_main.all():
        widths = np.concatenate([[b.nodes.shape[1]] * len(b.nodes) for b in blocks])
        nodes = np.concatenate([block.nodes.ravel() for block in blocks])
        entries = np.ones(len(nodes), np.int16), nodes, np.append(0, widths.cumsum())
        incidence = scipy.sparse.csr_array(entries, shape=(len(rows), n))
        shared = (incidence[~is_main] @ incidence[is_main].T).tocoo()
        order = np.lexsort((-shared.data, shared.row))
        best = order[np.unique(shared.row[order], return_index=True)[1]]
        rows[np.flatnonzero(~is_main)[shared.row[best]]] = shared.col[best]
    return np.split(rows, np.cumsum([len(block.nodes) for block in blocks])[:-1])


def _cell_block(meshio: ModuleType, block: FileBlock) -> Any:
    """meshio's constructor does not know the dimension of every type that its formats
    have, such as ``wedge15``. So the type is set afterwards."""
    result = meshio.CellBlock('vertex', block.nodes)
    result.type, result.dim = block.name, block.dim
    return result


def _library() -> ModuleType:
    """Imports meshio, which is an optional dependency."""
    try:
        import meshio
    except ImportError as error:
        raise ImportError(
            "'to_meshio' needs meshio. Install it, or this package's 'mesh' extra."
        ) from error
    return meshio
