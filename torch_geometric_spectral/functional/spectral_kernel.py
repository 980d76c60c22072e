"""Computes single entries of a filter's matrix, as scores for pairs of nodes.

It reads only the rows of the nodes that are asked for, so the cost of a call does not
grow with the graph. That is why it uses the stored tensors, and makes no ``Basis``.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..basis.derivative import follows_positions, with_frames
from ..basis.stored import BasisDict, StoredBasis, read_basis
from ..basis.verify import check_stored
from ..parts.refusals import check_all_nodes
from ..tracing import without_autocast
from .guards import check_result_size, exact_dtype
from .response import Response, gains

# A long list of pairs is scored in pieces, which each copy about this many numbers.
_GATHERED = 2**22


def spectral_kernel(
    basis: BasisDict, response: Response, row: Tensor, col: Tensor
) -> Tensor:
    r"""Returns :math:`\sum_j g(\lambda_j) \, \mathbf{v}_j[row] \, \mathbf{v}_j[col]`,
    the entries of a filter on the kept modes. They serve as scores for link prediction,
    and do not depend on the signs or rotations of the eigenvectors. Two nodes in
    different components get 0.

    :obj:`row` and :obj:`col` broadcast. Two lists give one score for each pair.
    :obj:`users[:, None]` and :obj:`items` give all their pairs, by one matrix
    product. Only the basis's rows for these nodes are read, so it is cheap to score a
    large table in chunks.

    Args:
        basis (dict): An eigenbasis, of one graph or of a batch.
        response (callable): From :math:`M` eigenvalues to real, finite gains of shape
            :math:`(M)` or :math:`(M, F)`. Each gain must depend on its own eigenvalue
            alone. Gradients reach the parameters that it uses.
        row (torch.Tensor): Node ids. In a batch, the nodes are numbered through all
            graphs, as in its :obj:`edge_index`.
        col (torch.Tensor): The node ids to pair them with.

    Returns:
        A tensor of the shape that the ids broadcast to, followed by :math:`F` if
        the gains have it.

    Example:
        >>> from torch_geometric_spectral import laplacian_eigenbasis
        >>> basis = laplacian_eigenbasis(torch.tensor([[0, 1], [1, 0]]), num_nodes=3)
        >>> row, col = torch.tensor([0, 0, 0]), torch.tensor([0, 1, 2])
        >>> spectral_kernel(basis, lambda values: (-values).exp(), row, col)
        tensor([0.5677, 0.4323, 0.0000])
    """
    stored = read_basis(basis)
    check_stored(stored)
    check_all_nodes(
        stored,
        "'spectral_kernel'",
        "Read the rows of the nodes that you score with 'load_basis_view(path, "
        "nodes)', and give their positions in that list as ids.",
    )
    if follows_positions(stored):
        stored = with_frames(stored)
    vectors = stored.vectors
    row, col = _read_ids('row', row, vectors), _read_ids('col', col, vectors)
    shape = _pair_shape(row, col)
    # The kernel is symmetric, so `row` and `col` can be swapped. The gains multiply the
    # rows of `few`, whichever of the two has fewer nodes, because that is cheaper.
    few, many = sorted((_compact(ids, shape) for ids in (row, col)), key=torch.numel)
    component = _component(stored, few)
    touched, place = component.unique(return_inverse=True)
    # Count the numbers that the largest tensor has for each channel, so that too large
    # a call is refused. That tensor is the result, or the k gains of each component in
    # `touched`, or the k scaled entries of each node in the smallest piece of `few`
    # that `_products` can take.
    unsplit = math.prod(n for n, m in zip(few.shape, many.shape) if n != m)
    per_channel = max(shape.numel(), max(len(touched), unsplit) * vectors.size(1))
    gain, has_channels = _component_gains(stored, response, touched, per_channel)

    # Users sort these scores, and close candidates differ only in the last digits. So
    # neither autocast nor TF32 may round the products.
    with without_autocast(vectors):
        out = _products(vectors, gain.to(exact_dtype(vectors)), place, few, many)
    apart = component.int() != _component(stored, many).int()
    out = out.masked_fill_(apart[..., None], 0).expand(*shape, -1).contiguous()
    return out if has_channels else out.squeeze(-1)


def _products(
    vectors: Tensor, gain: Tensor, place: Tensor, few: Tensor, many: Tensor
) -> Tensor:
    """Returns the scores ``[..., F]`` of the pairs of ``few`` and ``many``, as if all
    nodes were in one component.

    ``gain`` has a row for each component, and ``place`` says which row each node of
    ``few`` takes. The products run in the dtype of ``gain``.
    """
    # Along a dimension in which both ids vary, each pair needs copies of its own two
    # rows. The longest such dimension is split, so that the copies stay small.
    paired = [n if n == m else 1 for n, m in zip(few.shape, many.shape)]
    entries = max(few.numel() * gain.size(2), many.numel()) * vectors.size(1)
    if entries > _GATHERED and max(paired, default=1) > 1:
        dim = paired.index(max(paired))
        step = max(1, paired[dim] * _GATHERED // entries)
        pieces = zip(*(ids.split(step, dim) for ids in (place, few, many)))
        return torch.cat([_products(vectors, gain, *piece) for piece in pieces], dim)
    scaled = _take(gain, place) * _take(vectors, few)[..., None]
    other = _take(vectors, many).to(gain.dtype)
    return torch.einsum('...kf,...k->...f', scaled, other).to(vectors.dtype)


def _take(table: Tensor, ids: Tensor) -> Tensor:
    """Returns ``table[ids]``. ``index_select`` is faster than that indexing."""
    return table.index_select(0, ids.flatten()).view(ids.shape + table.shape[1:])


def _component(stored: StoredBasis, ids: Tensor) -> Tensor:
    """Returns ``stored.component_ids()[ids]``, without touching all other nodes. The
    stamp has a row for each graph of a batch, which counts its nodes and components."""
    nodes, components = stored.stamp[:, 1], stored.stamp[:, 2]
    graph = torch.searchsorted(nodes.cumsum(0), ids.contiguous(), right=True)
    before = components.cumsum(0) - components
    return _take(stored.component, ids) + _take(before, graph)


def _component_gains(
    stored: StoredBasis, response: Response, components: Tensor, per_channel: int
) -> tuple[Tensor, bool]:
    """Returns the gains ``[C, k, F]`` of these components, which are 0 for padding, and
    whether the response itself returned channels. ``per_channel`` is as in ``call``."""
    values, dims = stored.values[components], []
    k = values.size(1)
    kept = torch.arange(k, device=values.device) < stored.count[components, None]
    (slot,) = kept.flatten().nonzero(as_tuple=True)

    def respond(values: Tensor) -> Tensor:
        out = torch.as_tensor(response(values))
        dims.append(out.dim())
        return out

    gain = gains(
        respond, values[kept], slot, k, stored.vectors.dtype, per_channel=per_channel
    )
    table = gain.new_zeros(*values.shape, gain.size(1))
    return table.index_put((kept,), gain), dims == [2]


def _read_ids(name: str, ids: Any, vectors: Tensor) -> Tensor:
    """Returns node ids as int64 on the device of ``vectors``, or refuses them."""
    ids = torch.as_tensor(ids, device=vectors.device)
    if ids.numel() > 0 and (
        ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool
    ):
        raise ValueError(
            f"'{name}' must hold integer node ids (got {ids.dtype}). Convert numbers "
            f"with '.long()', and a mask with '.nonzero().flatten()'."
        )
    ids = ids.long()
    distinct = _compact(ids, ids.shape)
    if ids.numel() > 0 and bool(((distinct < 0) | (distinct >= len(vectors))).any()):
        raise ValueError(
            f"'{name}' runs from {int(distinct.min())} to {int(distinct.max())}, but "
            f'the basis has {len(vectors)} nodes. Number the nodes from 0, and count '
            f"those without an edge in 'num_nodes' when you compute the basis."
        )
    return ids


@torch.compiler.disable(reason="Torch 2.8 fails to trace NumPy's broadcasting.")
def _pair_shape(row: Tensor, col: Tensor) -> torch.Size:
    """Returns the shape that the ids broadcast to, or refuses them."""
    try:
        shape = torch.Size(np.broadcast_shapes(row.shape, col.shape))
    except ValueError:
        raise ValueError(
            f"'row' has shape {list(row.shape)} and 'col' {list(col.shape)}, which do "
            f"not broadcast. Give two lists of one length, or 'row[:, None]' for all "
            f'their pairs.'
        ) from None
    check_result_size(*shape)
    return shape


def _compact(ids: Tensor, shape: torch.Size) -> Tensor:
    """Returns the ids with as many dimensions as ``shape``, and without repeats.

    A dimension along which ``expand`` has repeated the ids has a stride of 0. It
    shrinks to size 1, so that a node's row is not copied for each repeat.
    """
    ids = ids[(None,) * (len(shape) - ids.dim())]
    return ids[tuple(slice(None if step else 1) for step in ids.stride())]
