"""Computes the eigenbasis of a shape, and checks later that it still fits the shape.

The basis stays valid when the shape is moved or rotated, so the positions themselves
cannot be compared. The basis instead stores two distances for each vertex, which such a
motion keeps. Its stamp (see ``basis/stamp.py``) holds a checksum of the cells.
"""

from functools import partial
from typing import Any, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.cache import basis_cache
from ..basis.disk import load_or_build
from ..basis.layout import starts
from ..basis.stamp import Stamp, read_stamp
from ..basis.stored import BasisDict, StoredBasis, is_basis, read_basis
from ..devices import to_device
from ..laplacians.laplacian import Kind
from ..tracing import is_exporting_onnx, register
from .copies import record_copies
from .domain import Domain
from .laplacian import SurfaceLaplacian
from .shape import as_array, cell_hashes, norm, read_shape

_REMEMBERED = 2**20  # The memory cache takes a basis if vertices * k is at most this.
# A shape counts as deformed if a stored distance has changed by this fraction of the
# shape's radius, on top of what the rounding of the positions explains.
_CHANGED = 1e-4
_CURE = (
    "Apply 'AddMeshEigenbasis' again, after every step that scales, deforms, shuffles "
    "or remeshes the shape (such as 'NormalizeScale', 'FixedPoints' or 'SamplePoints')."
)


def mesh_eigenbasis(
    laplacian: SurfaceLaplacian,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    cache_dir: Optional[str],
) -> BasisDict:
    """Returns the basis of this Laplacian, from a cache or from the solver."""
    domain = laplacian.domain
    load = partial(load_or_build, laplacian, k, dtype, device, cache_dir)
    if cache_dir is not None or len(domain.vertex) * k > _REMEMBERED:
        basis = load()
    else:
        options = laplacian.key(k, dtype), device
        shared = basis_cache.remember('surface', options, load, keep=64)
        # The user gets a copy, so that changing it in place cannot harm the cache.
        basis = {key: tensor.clone() for key, tensor in shared.items()}
    pos = domain.given.pos  # The positions as the user gave them.
    basis['distances'] = _stored_distances(pos, domain).to(dtype)
    record_copies(basis, pos, domain.vertex)
    return to_device(basis, device)


def _stored_distances(pos: np.ndarray, domain: Domain) -> Tensor:
    """Returns the :func:`_distances` of the given vertices, with the fixed ones marked.

    A distance is never negative, so the sign bit of the second one is free to mark a
    fixed vertex, even where that distance is zero. ``StoredBasis.fixed`` reads the
    mark. The mask has no key of its own in the basis, since PyG batches only
    dictionaries with equal keys, and bases from earlier releases would lack that key.
    """
    distances = _distances(pos, np.array([len(pos)]))
    distances[domain.fixed[domain.vertex], 1] *= -1
    return torch.from_numpy(distances)


def fixed_vertices(basis: BasisDict) -> Tensor:
    r"""Returns a mask :math:`(N)` of the vertices that :class:`AddMeshEigenbasis` fixed
    with :obj:`dirichlet`, on one shape or on a batch.

    Every mode is zero on them. But a vertex on which every mode is zero need not be
    fixed: if fixed vertices enclose a few free ones, all the modes of those may lie
    above the lowest :obj:`k`.

    Args:
        basis (dict): From :class:`AddMeshEigenbasis`.
    """
    if not is_basis(basis) or (fixed := read_basis(basis).fixed) is None:
        raise ValueError("'basis' must be the one that 'AddMeshEigenbasis' stored.")
    return fixed


def _distances(pos: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns ``[N, 2]``: each point's distance to the centroid of its shape, and to
    the previous point of that shape, which for its first point is the last. Rigid
    motion keeps these, and hardly any other change does. ``sizes`` counts the points of
    each shape in a batch."""
    sizes = sizes[sizes > 0]
    first, before = starts(sizes), np.arange(len(pos)) - 1
    before[first] += sizes
    centroid = (np.add.reduceat(pos, first) / sizes[:, None]).repeat(sizes, axis=0)
    return np.stack([norm(pos - centroid), norm(pos - pos[before])], axis=1)


def check_mesh_eigenbasis(data: Data, attr_name: str = 'eigenbasis') -> None:
    r"""Raises a :class:`ValueError` unless the basis that :class:`AddMeshEigenbasis`
    stored still belongs to the shape.

    Moving or rotating a shape leaves its basis valid. Scaling, deforming, renumbering
    or remeshing it does not. Functions and networks that take the whole :obj:`data` run
    this check themselves, but layers cannot, since they see no positions. The cells are
    compared too, unless they were deleted.

    Args:
        data (torch_geometric.data.Data): A shape, or a batch of shapes.
        attr_name (str, optional): As given to the transform.
            (default: :obj:`"eigenbasis"`)
    """
    basis: Any = getattr(data, attr_name, None)
    if not is_basis(basis) or read_basis(basis).distances is None:
        raise ValueError(
            f"'{attr_name}' holds no eigenbasis of a shape. Apply "
            f"'AddMeshEigenbasis' first."
        )
    _compare(data, read_basis(basis))


def check_positions(data: Any, basis: Any) -> None:
    """As :func:`check_shape`, for callers that may have been given no basis at all."""
    if is_basis(basis):
        check_shape(data, read_basis(basis))


def check_shape(data: Any, stored: StoredBasis) -> None:
    """Refuses a shape's basis unless it fits the positions and cells of ``data``. There
    is nothing to compare for a view, for the basis of a graph, a matrix or a coarse
    level, or for data without positions."""
    has_positions = getattr(data, 'pos', None) is not None
    if has_positions and stored.distances is not None and not stored.is_view:
        _compare(data, stored)


def _compare(data: Data, stored: StoredBasis) -> None:
    """Refuses the basis if the vertex count, cells or distances have changed."""
    shape, stamp = read_shape(data), read_stamp(stored.stamp)
    marked = as_array(stored.distances)
    # The absolute value removes the sign that marks a fixed vertex.
    before = np.abs(marked, dtype=np.float64)
    if not stamp.nodes.sum() == len(shape.pos) == len(before):
        raise ValueError(
            f'The eigenbasis is stale: it has {stamp.nodes.sum()} nodes, but the shape '
            f'has {len(shape.pos)}. {_CURE}'
        )
    if not cells_match(stamp, shape.cell):
        raise ValueError(f'The eigenbasis is stale: the cells have changed. {_CURE}')
    first = starts(stamp.nodes)[stamp.nodes > 0]
    now = _distances(shape.pos, stamp.nodes)
    is_copy = marked[:, 0] < 0  # Its first column is no distance: see 'copies.py'.
    before[is_copy, 0] = now[is_copy, 0]
    change = np.abs(now - before)
    # For each shape, take the largest change, distance and coordinate.
    change, radius, reach = (
        np.maximum.reduceat(a, first).max(axis=1)
        for a in (change, before, np.abs(shape.pos))
    )
    if (change > _CHANGED * radius + 4 * shape.eps * reach).any():
        raise ValueError(
            f'The eigenbasis is stale: the positions have changed by more than a '
            f'rigid motion. {_CURE}'
        )


def cells_match(stamp: Stamp, cell: Optional[np.ndarray]) -> bool:
    """Whether these cells have the checksums in ``stamp``, shape by shape. Cells that
    were deleted, as ``FaceToEdge`` does, count as a match."""
    if cell is None:
        return True
    ends = stamp.nodes.cumsum()
    owner = ends.searchsorted(cell[:, 0], side='right').clip(max=len(ends) - 1)
    sums = np.zeros_like(stamp.checksum)
    np.add.at(sums, owner, cell_hashes(cell - (ends - stamp.nodes)[owner, None]))
    return bool((sums == stamp.checksum).all())


def checked_cells(stored: StoredBasis, cell: Tensor) -> Tensor:
    """Returns ``cell`` as int64, or refuses cells that the basis did not come from.

    The check is a custom op, so that scripts and compiled code run it too. The caller
    must use the result, or a compiler would drop the check as dead code.
    """
    if stored.is_view or is_exporting_onnx():  # An ONNX file can call no custom op.
        return cell.long()
    return torch.ops.torch_geometric_spectral.checked_cells(stored.stamp, cell)


def _checked_cells(stamp: Tensor, cell: Tensor) -> Tensor:
    read = read_stamp(stamp)
    cell = cell.to(torch.long, copy=True, memory_format=torch.contiguous_format)
    if read.option[0] == Kind.SURFACE and not cells_match(read, cell.cpu().numpy().T):
        raise ValueError(
            'The eigenbasis is stale, or belongs to another mesh: it was not computed '
            "from the cells in 'face'. Pass all of this mesh's faces, or a volume's "
            "'tetra', and apply 'AddMeshEigenbasis' after every step that changes "
            "them. To answer for other cells on purpose, pass 'basis_view(basis)'."
        )
    return cell


register(
    'checked_cells(Tensor stamp, Tensor cell) -> Tensor',
    _checked_cells,
    lambda stamp, cell: cell.new_empty(cell.shape, dtype=torch.long),
)
