"""The file's own cells, as ``from_meshio`` keeps them in ``data.file_cells``.

The record is a dictionary whose keys do not depend on the types of the cells, so that
any two records batch. PyG shifts the entries whose key holds ``index``, as it shifts
``face``. The *main* cells are those of the highest dimension.

- ``types``: a string with meshio's name of each block of cells, in the file's order.
- ``blocks`` ``[B, 3]``: each block's number of cells, nodes per cell, and dimension.
- ``node_index``, ``lower_index``: the nodes of the main cells, and of all others.
- ``widths``, ``pieces`` ``[C]``: the number of nodes and of pieces of each main cell.
- ``check_index`` ``[C]``: the lowest node of each cell's first piece. It shows whether
  the mesh was edited since.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from ...tracing import is_exporting
from ..shape import cell_attribute

RECORD = 'file_cells'


class FileBlock(NamedTuple):
    """A run of cells of one type, as meshio's ``CellBlock`` is."""

    name: str
    nodes: np.ndarray  # [cells, width]
    dim: int


class Cells(NamedTuple):
    """The main cells of a mesh. Without a record they are its own pieces."""

    simplex: Tensor  # [3 or 4, S]: the attribute 'face' or 'tetra'.
    nodes: Tensor  # The nodes of all cells, one cell after the other.
    widths: Tensor  # [C]
    pieces: Tensor  # [C]

    def parent(self) -> Tensor:
        """Returns the cell of each piece."""
        return _owners(self.pieces, self.simplex.size(1))

    def holder(self) -> Tensor:
        """Returns the cell of each entry of ``nodes``."""
        return _owners(self.widths, len(self.nodes))

    def unsplit(self) -> 'Cells':
        """Returns the pieces as cells of their own."""
        return _simplices(self.simplex)


def make_record(
    blocks: list[FileBlock], simplex: np.ndarray, pieces: np.ndarray
) -> dict[str, Any]:
    table = np.array([(*block.nodes.shape, block.dim) for block in blocks])
    main = table[:, 2] == len(simplex) - 1
    nodes = [block.nodes.ravel() for block in blocks]
    main_nodes, lower_nodes = (
        np.concatenate([np.zeros(0, np.int64), *(nodes[i] for i in np.flatnonzero(of))])
        for of in (main, ~main)
    )
    arrays = {
        'blocks': table,
        'node_index': main_nodes,
        'lower_index': lower_nodes,
        'widths': table[main, 1].repeat(table[main, 0]),
        'pieces': pieces,
        'check_index': simplex.take(pieces.cumsum() - pieces, axis=1).min(axis=0),
    }
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return {'types': ' '.join(block.name for block in blocks), **tensors}


def read_cells(data: Data) -> Cells:
    """Returns the main cells of ``data``, or refuses data that has none."""
    name = cell_attribute(data)
    simplex, corners = getattr(data, name, None), 3 if name == 'face' else 4
    if not isinstance(simplex, Tensor) or simplex.shape[:-1] != (corners,):
        raise ValueError(
            "The data needs the triangles 'face' [3, F] or the tetrahedra 'tetra' "
            "[4, T], as a tensor. Make it with 'from_meshio', give 'FaceToEdge' "
            "remove_faces=False, and batch volumes as 'VolumeData'."
        )
    record, simplex = getattr(data, RECORD, None), simplex.long()
    if record is None:
        return _simplices(simplex)
    # An export cannot read the values of tensors.
    if not is_exporting() and not _fits(record, simplex):
        raise ValueError(
            f"'{name}' has changed since 'from_meshio' made it, so the file's cells no "
            f"longer fit. Edit the meshio mesh and convert it again, or 'del "
            f"data.{RECORD}' to take the columns of '{name}' as the cells."
        )
    return Cells(simplex, record['node_index'], record['widths'], record['pieces'])


def _fits(record: dict[str, Any], simplex: Tensor) -> bool:
    pieces = record['pieces']
    return bool(pieces.sum() == simplex.size(1)) and record['check_index'].equal(
        simplex[:, pieces.cumsum(0) - pieces].amin(0)
    )


def read_blocks(data: Data, cells: Cells) -> list[FileBlock]:
    """Returns the blocks of the file, or for a batch those of all its files."""
    record, dim = getattr(data, RECORD, None), len(cells.simplex) - 1
    if record is None:
        nodes = cells.simplex.numpy(force=True).T.copy()
        return [FileBlock('tetra' if dim == 3 else 'triangle', nodes, dim)]
    types = record['types']
    names = (types if isinstance(types, str) else ' '.join(types)).split()
    rest = [record[key].numpy(force=True) for key in ('lower_index', 'node_index')]
    blocks = []
    for name, (count, width, own) in zip(names, record['blocks'].tolist()):
        nodes, rest[own == dim] = np.split(rest[own == dim], [count * width])
        blocks.append(FileBlock(name, nodes.reshape(count, width).copy(), own))
    return blocks


def _owners(counts: Tensor, total: int) -> Tensor:
    """Returns ``torch.repeat_interleave(counts)``, by steps that ONNX has too."""
    ends = scatter(torch.ones_like(counts), counts.cumsum(0), 0, total + 1)
    return ends[:-1].cumsum(0)


def _simplices(simplex: Tensor) -> Cells:
    ones = torch.ones_like(simplex[0])
    return Cells(simplex, simplex.t().flatten(), len(simplex) * ones, ones)
