"""``Shape``: the positions and cells of a ``Data`` object, checked and in NumPy.

The rest of the folder takes a ``Shape``, and so never meets another dtype or layout.
"""

import itertools
from functools import reduce
from typing import Any, NamedTuple, Optional

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch_geometric.data import Data

from ..inputs.checksum import scramble
from ..tracing import to_numpy
from .keys import repeats, row_hashes

_ROUNDINGS = 8  # Computing a position may round it so many times.
# Mesh generators place vertices only to within about this fraction of the mesh's size.
_PLACED = 1e-10
_PLANAR = 1e-5  # A mesh is planar if it is thinner than this fraction of its size.
_CORNERS = {'face': 3, 'tetra': 4}  # A cell of each attribute has so many corners.
# So many cells are worked on at once. The temporary arrays then stay in the processor's
# cache, which makes the arithmetic several times as fast.
_CHUNK = 2**13


class VolumeData(Data):
    r"""A :class:`~torch_geometric.data.Data` that batches :obj:`tetra` as PyG batches
    :obj:`face`. :class:`AddMeshEigenbasis` returns a volume in this class, and a class
    of your own for volumes must derive from it."""

    def __cat_dim__(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return super().__cat_dim__('face' if key == 'tetra' else key, *args, **kwargs)

    def __inc__(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return super().__inc__('face' if key == 'tetra' else key, *args, **kwargs)


# This lets 'torch.load' open a data set of volumes under 'weights_only=True'.
torch.serialization.add_safe_globals([VolumeData])


def batchable(data: Data) -> Data:
    """Returns a valid shape in a form that PyG can batch: its arrays become tensors, in
    place, and a volume in a plain ``Data`` becomes a ``VolumeData``."""
    for name in ('pos', 'face', 'tetra'):
        if name in data and not isinstance(data[name], Tensor):
            # Arrays from VTK files are big-endian, which torch cannot read.
            array = np.asarray(data[name])
            dtype = array.dtype.newbyteorder('=') if name == 'pos' else np.int64
            data[name] = torch.from_numpy(array.astype(dtype))
    if 'tetra' in data and type(data) is Data:
        return VolumeData.from_dict(data.to_dict())
    return data


class Shape(NamedTuple):
    """A mesh of triangles or of tetrahedra, or without cells a point cloud."""

    pos: np.ndarray  # [N, 3], in float64. A shape in the plane has a last column of 0.
    # [F, 3] or [T, 4]. NumPy is quickest if each column is contiguous, as when read.
    cell: Optional[np.ndarray]
    eps: float  # The machine epsilon of the given positions' dtype, or 0 for integers.

    @property
    def is_volume(self) -> bool:
        return self.cell is not None and self.cell.shape[1] == 4

    def rounding(self) -> float:
        """Returns how far rounding to the given dtype may have moved a point."""
        return 2 * self.eps * float(np.abs(self.pos).max(initial=0))

    def tolerance(self, generous: bool = False) -> float:
        """Returns how far apart two computations of one point may lie. Positions that
        float32 holds exactly were probably computed in it, whatever their dtype. With
        ``generous``, all positions may have been, before they were moved or scaled."""
        if self.eps == 0 or len(self.pos) == 0:
            return 0.0
        single, reach = float(np.finfo(np.float32).eps), np.abs(self.pos).max()
        with np.errstate(over='ignore'):
            if (self.pos.astype(np.float32) == self.pos).all():
                return float(_ROUNDINGS * single * reach)
        size = min(reach, np.ptp(self.pos, axis=0).max())
        fraction = _ROUNDINGS * single if generous else _PLACED
        return float(max(_ROUNDINGS * self.eps * reach, fraction * size))

    def in_plane(self, part: np.ndarray) -> np.ndarray:
        """Returns the mask of the vertices whose mesh lies in one plane, which may be
        any plane. ``part`` gives each vertex's mesh in a batch."""
        assert self.cell is not None
        used, planar = np.unique(self.cell), np.zeros(len(part), dtype=bool)
        used = used[part[used].argsort(kind='stable')]
        for own in np.split(used, np.flatnonzero(np.diff(part[used])) + 1):
            pos = self.pos[own] - self.pos[own].mean(axis=0)
            thickness, _, size = np.ptp(pos @ np.linalg.eigh(pos.T @ pos)[1], axis=0)
            rounding = 2 * self._replace(pos=self.pos[own]).rounding()
            planar[own] = thickness <= _PLANAR * size + rounding
        return planar

    def checksum(self) -> int:
        """Returns a checksum of the cells that ignores their order and orientation."""
        return 0 if self.cell is None else int(cell_hashes(self.cell).sum())


def chunks(count: int, size: int = _CHUNK) -> list[slice]:
    """Cuts so many cells or vertices into consecutive slices."""
    return [slice(start, start + size) for start in range(0, count, size)]


def marked_corners(cell: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Returns how many corners of each cell are in the vertex mask ``marked``."""
    return reduce(np.add, (marked.view(np.uint8)[corner] for corner in cell.T))


def corner_pairs(cell: np.ndarray) -> np.ndarray:
    """Returns ``[2, sides]``: the two corners that each side of such a cell joins."""
    return np.array([*itertools.combinations(range(cell.shape[1]), 2)]).T


def sides(cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and the higher vertex id of every side, cell by cell."""
    first, second = (cell[:, corners].ravel() for corners in corner_pairs(cell))
    return np.minimum(first, second), np.maximum(first, second)


def cell_hashes(cell: np.ndarray) -> np.ndarray:
    """Returns a hash of each cell. Stored bases hold the sum of these hashes as their
    checksum, so the hash function must never change."""
    hashes, pairs = np.zeros(len(cell), np.int64), corner_pairs(cell).T
    for rows in chunks(len(cell)):
        corner = cell[rows].T
        for i, j in pairs:
            ends = corner[i], corner[j]
            hashes[rows] += scramble(np.minimum(*ends), np.maximum(*ends))
    return hashes


def norm(vectors: np.ndarray) -> np.ndarray:
    """Returns the lengths of the vectors along the last dimension."""
    return np.sqrt(np.einsum('...d,...d->...', vectors, vectors))


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns ``(first, inverse)``, such that ``rows[first]`` are the distinct rows in
    the order of their first occurrence, and ``rows[first][inverse]`` equals ``rows``.
    It is several times as fast as ``np.unique(axis=0)``."""
    if len(repeats(row_hashes(rows.T))) == 0:
        return np.arange(len(rows)), np.arange(len(rows))
    order = np.lexsort(rows.T)
    rows, new = rows[order], np.ones(len(order), dtype=bool)
    new[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    first = np.empty_like(order)
    first[order] = order[new][new.cumsum() - 1]
    is_first = first == np.arange(len(first))
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[first]


def distinct_cells(cell: np.ndarray) -> np.ndarray:
    """Returns the mask of the cells whose corners no earlier cell has, in any order."""
    of_vertex = scramble(np.arange(cell.max(initial=0) + 1), 0)
    hashes = reduce(np.add, (of_vertex[corner] for corner in cell.T))
    once = ~np.isin(hashes, repeats(hashes))
    (alike,) = np.nonzero(~once)
    once[alike[distinct_rows(np.sort(cell[alike], axis=1))[0]]] = True
    return once


def linked_groups(first: np.ndarray, second: np.ndarray, size: int) -> np.ndarray:
    """Returns the group of each of ``size`` items, where ``first[i]`` shares a group
    with ``second[i]``. Groups are numbered in the order of their first items."""
    links = np.ones(len(first), dtype=bool), (first, second)
    graph = scipy.sparse.coo_array(links, shape=(size, size))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def as_array(value: Any) -> np.ndarray:
    """Converts to a NumPy array. bfloat16, which NumPy lacks, becomes float32."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    value = value.detach()
    return to_numpy(value.float() if value.dtype == torch.bfloat16 else value)


def as_tensor(value: Any, device: torch.device) -> Tensor:
    """Brings a tensor, or a copy of an array in any byte order, to the device."""
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder('=')))
    return value if value.device == device else value.to(device)


def read_shape(data: Any, copy: bool = True) -> Shape:
    """Returns the shape in ``data``, or refuses it. If the data has both ``tetra`` and
    ``face``, the cells are the tetrahedra. Without ``copy``, the cells may share their
    memory with the data, so the shape must not outlive the call that reads it."""
    given = getattr(data, 'pos', None)
    pos = as_array(given)
    if pos.dtype.kind not in 'fiu':
        raise ValueError(
            "A shape needs a 'Data' object whose 'pos' holds real numbers. For a graph "
            "without positions, use 'AddLaplacianEigenbasis'."
        )
    if pos.ndim != 2 or pos.shape[1] not in (2, 3):
        raise ValueError(
            f"'pos' must have shape [N, 3], or [N, 2] in the plane (got "
            f'{list(pos.shape)}). Give each vertex one row of coordinates.'
        )
    points = np.zeros((len(pos), 3))
    points[:, : pos.shape[1]] = pos
    if not np.isfinite(points).all():
        raise ValueError(
            f"'pos' holds NaN or infinite values, first at vertex "
            f'{np.isfinite(points).all(axis=1).argmin()}. Give those vertices '
            f'positions, or remove them and their faces.'
        )
    info = torch.finfo if isinstance(given, Tensor) else np.finfo
    dtype: Any = getattr(given, 'dtype', pos.dtype)
    eps = float(info(dtype).eps) if pos.dtype.kind == 'f' else 0.0
    cell = read_cells(data, cell_attribute(data), len(pos))
    return Shape(points, cell.copy('F') if copy and cell is not None else cell, eps)


def cell_attribute(data: Any) -> str:
    """Returns the name of the attribute that holds the cells, if there are any."""
    return 'face' if getattr(data, 'tetra', None) is None else 'tetra'


def read_cells(data: Any, name: str, num_nodes: int) -> Optional[np.ndarray]:
    """Returns the attribute ``face`` or ``tetra`` with one row for each cell, or
    ``None`` if there is no such attribute. It refuses invalid cells. The result may
    share its memory with the attribute."""
    if getattr(data, name, None) is None:
        return None
    cell, corners = as_array(getattr(data, name)), _CORNERS[name]
    if cell.dtype.kind not in 'iu':
        raise ValueError(
            f"'{name}' must hold integers. Convert it with "
            f"'torch.as_tensor({name}).long()'."
        )
    if name == 'face' and cell.ndim == 2 and len(cell) == 4:
        raise ValueError(
            f"'face' must hold triangles, but has shape {list(cell.shape)}. If these "
            f"are tetrahedra, as 'Delaunay' stores them, set 'data.tetra = "
            f'data.pop("face")\'. Triangulate quads with '
            f"'from_meshio', or as 'torch.cat([face[[0, 1, 2]], face[[0, 2, 3]]], "
            f"dim=1)'. Transpose a list of four triangles."
        )
    if cell.ndim != 2 or len(cell) != corners:
        raise ValueError(
            f"'{name}' must have shape [{corners}, cells] (got {list(cell.shape)}). "
            f'Transpose a list of cells. Split second-order and other cells with '
            f"'from_meshio(meshio.Mesh(points, cells))', which uses all their nodes. "
            f"Batch volumes only after 'AddMeshEigenbasis', and derive a 'Data' class "
            f"of your own from 'VolumeData'."
        )
    if cell.size > 0 and (cell.min() < 0 or cell.max() >= num_nodes):
        raise ValueError(
            f"'{name}' holds vertex ids from {cell.min()} to {cell.max()}, but 'pos' "
            f'has {num_nodes} vertices. Number them from 0 (OBJ and Gmsh files count '
            f'from 1), or remove the cells that name no vertex.'
        )
    return cell.T.astype(np.int64, order='F', copy=False)
