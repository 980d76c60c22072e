"""Computes the eigenbasis of a shape, and checks later that it still fits the shape.

The basis stays valid when the shape is moved or rotated. ``distances.py`` describes
what it stores in place of the positions, and its stamp (see ``basis/stamp.py``) holds a
checksum of the cells. The comparison runs on the host, and the memory cache remembers
that it has passed. So a call on a known shape only hashes it, where it lies.
"""

from collections.abc import Callable, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Optional, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.cache import basis_cache, fingerprints
from ..basis.compute import basis_key
from ..basis.disk import load_or_build
from ..basis.layout import starts
from ..basis.stamp import Stamp, read_stamp
from ..basis.stored import BasisDict, StoredBasis, is_basis, read_basis
from ..devices import to_device, to_host
from ..laplacians.laplacian import Kind
from ..tracing import as_constant, is_exporting_onnx, register
from .distances import Marks, marked_distances, measure, read_marks, tag
from .laplacian import SurfaceLaplacian
from .shape import Shape, as_array, as_tensor, cell_attribute, cell_hashes, read_shape

T = TypeVar('T')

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
    tol: Optional[float],
) -> BasisDict:
    """Returns the basis of this Laplacian, from a cache or from the solver."""
    domain = laplacian.domain
    load = partial(load_or_build, laplacian, k, dtype, device, cache_dir, tol)
    if cache_dir is not None or len(domain.vertex) * k > _REMEMBERED:
        basis = load()
    else:
        options = basis_key(laplacian, k, dtype, tol), device
        shared = basis_cache.remember('surface', options, load, keep=64)
        # The user gets a copy, so that changing it in place cannot harm the cache.
        basis = {key: tensor.clone() for key, tensor in shared.items()}
    basis['distances'] = marked_distances(domain, dtype)
    return to_device(basis, device)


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


class CheckedShape(NamedTuple):
    """A shape that fits its basis. The memory cache keeps one for each known shape."""

    name: Hashable  # A hash of the positions, the cells, the distances and the stamp.
    shape: Shape
    stamp: Tensor  # This and the distances are copies on the host.
    distances: Tensor

    def remember(
        self, kind: str, stored: StoredBasis, make: Callable[[Shape, StoredBasis], T]
    ) -> T:
        """Returns ``make(shape, stored)``, from the cache if this ``kind`` of result is
        known for the shape. ``make`` gets the basis with its stamp and distances on the
        host. Its result must depend on the shape, its copies and its fixed vertices
        alone, since bases with other modes may have the same hash."""
        on_host = stored._replace(stamp=self.stamp, distances=self.distances)
        return basis_cache.remember(
            kind, self.name, partial(as_constant, partial(make, self.shape), on_host)
        )


def check_mesh_eigenbasis(data: Data, attr_name: str = 'eigenbasis') -> None:
    r"""Raises a :class:`ValueError` unless the basis that :class:`AddMeshEigenbasis`
    stored still belongs to the shape.

    Moving or rotating a shape leaves its basis valid. Scaling, deforming, renumbering
    or remeshing it does not. Functions and networks that take the whole :obj:`data` run
    this check themselves, but layers cannot, since they see no positions. The cells and
    the masks that :obj:`dirichlet` named are compared too, unless they were deleted.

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
    _check(data, read_basis(basis))


def check_positions(data: Any, basis: Any) -> None:
    """As :func:`check_shape`, for callers that may have been given no basis at all."""
    if is_basis(basis):
        check_shape(data, read_basis(basis))


def check_shape(data: Any, stored: StoredBasis) -> Optional[CheckedShape]:
    """Refuses a shape's basis unless it fits the positions, cells and masks in
    ``data``. On a known shape, this waits once for a GPU. It returns ``None`` if there
    is nothing to compare: for a view, for the basis of a graph, a matrix or a coarse
    level, and for data without positions."""
    if getattr(data, 'pos', None) is None or stored.distances is None or stored.is_view:
        return None
    return _check(data, stored)


def vertex_masks(data: Any, num_nodes: int) -> dict[str, Any]:
    """Returns the attributes that ``dirichlet`` could have named."""
    return {
        name: value
        for name, value in (data.items() if isinstance(data, Data) else ())
        if isinstance(value, (Tensor, np.ndarray))
        and value.shape in [(num_nodes,), (num_nodes, 1)]
        and value.dtype in (torch.bool, bool)
    }


def _check(data: Any, stored: StoredBasis) -> CheckedShape:
    geometry = {
        name: getattr(data, name, None) for name in ('pos', cell_attribute(data))
    }
    masks = vertex_masks(data, len(stored.vectors))
    return as_constant(_check_values, geometry, masks, stored.stamp, stored.distances)


def _check_values(
    geometry: dict[str, Any], masks: dict[str, Any], stamp: Tensor, distances: Tensor
) -> CheckedShape:
    """Hashes the tensors on their device. If the cache does not know the hash, they go
    to the host in one transfer, and are compared there."""
    device = stamp.device
    geometry, masks = (
        {name: as_tensor(v, device) for name, v in group.items() if v is not None}
        for group in (geometry, masks)
    )
    tensors = [stamp, distances, *geometry.values()]
    of_shape, of_masks = fingerprints([tensors, [*masks.values()]], device)
    name = of_shape, *geometry, device

    def compare() -> CheckedShape:
        stamp, distances, *rest = to_host(*tensors, *masks.values())
        shape = read_shape(SimpleNamespace(**dict(zip(geometry, rest))))
        read, marks = read_stamp(stamp), read_marks(distances)
        _compare_shape(shape, read, distances, marks)
        _compare_masks(dict(zip(masks, rest[len(geometry) :])), read.nodes, marks)
        return CheckedShape(name, shape, stamp.clone(), distances.detach().clone())

    return basis_cache.remember('shape', (name, of_masks, *masks), compare)


def _compare_shape(shape: Shape, stamp: Stamp, distances: Tensor, marks: Marks) -> None:
    """Refuses the basis if the vertex count, cells or distances have changed."""
    if not stamp.nodes.sum() == len(shape.pos) == len(distances):
        raise ValueError(
            f'The eigenbasis is stale: it has {stamp.nodes.sum()} nodes, but the shape '
            f'has {len(shape.pos)}. {_CURE}'
        )
    if not cells_match(stamp, shape.cell):
        raise ValueError(f'The eigenbasis is stale: the cells have changed. {_CURE}')
    now = measure(shape.pos, stamp.nodes)
    change = np.abs(now - np.abs(as_array(distances)))
    change[:, 0] *= ~marks.replaced
    # For each shape, take the largest change, distance and coordinate.
    first = starts(stamp.nodes)[stamp.nodes > 0]
    change, radius, reach = (
        np.maximum.reduceat(a.ravel(), first * a.shape[1])
        for a in (change, now, np.abs(shape.pos))
    )
    if (change > _CHANGED * radius + 4 * shape.eps * reach).any():
        raise ValueError(
            f'The eigenbasis is stale: the positions have changed by more than a '
            f'rigid motion. {_CURE}'
        )


def _compare_masks(masks: dict[str, Tensor], sizes: np.ndarray, marks: Marks) -> None:
    """Refuses the basis if the masks that ``dirichlet`` named fix other vertices now.
    If some of those masks were deleted, the rest must not mark a free vertex."""
    (rows,) = marks.tags.nonzero()
    if len(rows) == 0:
        return
    owner = np.arange(len(sizes)).repeat(sizes)
    first = np.arange(len(owner)) - marks.back
    named = {name: marks.tags[rows] == tag(name) for name in masks}
    marked, missing = np.zeros(len(owner), dtype=bool), np.ones(len(rows), dtype=bool)

    def in_shapes_of(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(owner[chosen], minlength=len(sizes))[owner] > 0

    for name, is_named in named.items():
        if is_named.any():
            mask = masks[name].numpy().ravel() & in_shapes_of(rows[is_named])
            marked[first[mask]], missing[is_named] = True, False
    has_all_masks = in_shapes_of(rows) & ~in_shapes_of(rows[missing])
    if ((marked[first] != marks.fixed) & (has_all_masks | ~marks.fixed)).any():
        names = ', '.join(repr(name) for name in named if named[name].any())
        raise ValueError(
            f'The eigenbasis is stale: it fixes other vertices than those that are now '
            f"marked in {names:.80}. Apply 'AddMeshEigenbasis' again, after every step "
            f"that changes a mask that 'dirichlet' names."
        )


def cells_match(stamp: Stamp, cell: Optional[np.ndarray]) -> bool:
    """Whether these cells have the checksums in ``stamp``, shape by shape. Cells that
    were deleted, as ``FaceToEdge`` does, count as a match."""
    if cell is None:
        return True
    ends = stamp.nodes.cumsum()
    owner = ends.searchsorted(cell[:, 0], side='right').clip(max=len(ends) - 1)
    # With one row for each corner, NumPy's inner loops are long.
    corners = np.subtract(cell.T, (ends - stamp.nodes)[owner], order='C')
    sums = np.zeros_like(stamp.checksum)
    np.add.at(sums, owner, cell_hashes(corners.T))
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
    cell = cell.to(torch.long, copy=True, memory_format=torch.contiguous_format)
    tensors = stamp.to(cell.device), cell

    def fit() -> bool:
        own, corners = to_host(*tensors)
        read = read_stamp(own)
        return bool(read.option[0] != Kind.SURFACE) or cells_match(
            read, corners.numpy().T
        )

    if not basis_cache.remember('cells', fingerprints([tensors], cell.device)[0], fit):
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
