"""GCN's one-hop matrix, along edges or as a cached sparse matrix."""

from typing import NamedTuple, Optional, Tuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..csr import CSR, with_transpose


class Hop(NamedTuple):
    """Either the weights of the edges and loops, or the two sparse matrices."""

    edge_index: Tensor
    weight: Optional[Tensor]  # [E], or [E, F] for one weight in each channel.
    loop: Optional[Tensor]  # [N], for the loops that were added.
    matrix: Optional[CSR]
    transposed: Optional[CSR]


def hop_weights(
    source: Tensor,
    target: Tensor,
    edge_weight: OptTensor,
    num_nodes: int,
    dtype: torch.dtype,
    keep_loops: bool,
    new_loop: float,
    normalize: bool,
) -> Tuple[Tensor, Tensor]:
    """The weights of the edges, and of a loop on each node that has none.

    Unlike in ``gcn_norm``, no shape depends on the data, and degrees are never summed
    in 16 bits.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    weight = torch.ones_like(source, dtype=dtype)
    if edge_weight is not None:
        weight = edge_weight.to(torch.promote_types(dtype, edge_weight.dtype))
    is_loop = source == target
    loop = weight.new_full([num_nodes], new_loop)
    if keep_loops:
        own = torch.zeros_like(loop).scatter_add(0, target, is_loop.to(loop.dtype))
        loop = loop.masked_fill(own > 0, 0)
    else:
        weight = weight.masked_fill(is_loop, 0)
    if normalize:
        degree = loop.scatter_add(0, target, weight)
        scale = degree.masked_fill(degree == 0, float('inf')).rsqrt()
        weight, loop = scale[source] * weight * scale[target], scale * loop * scale
    return weight.to(dtype), loop.to(dtype)


def hop_matrices(
    source: Tensor, target: Tensor, weight: Tensor, loop: Tensor
) -> tuple[CSR, CSR]:
    """The matrix that takes one hop, and its transpose."""
    n = len(loop)
    rows, cols = (
        np.append(end.cpu().numpy(), np.arange(n)) for end in (target, source)
    )
    entries = torch.cat([weight, loop]).cpu().numpy()
    matrix = scipy.sparse.csr_array((entries, (rows, cols)), shape=(n, n))
    return with_transpose(matrix, weight.dtype, weight.device)
