"""Gives a level the edges that remain after edge dropout.

The clusters and the modes stay those of the whole graph. The coarse edges are summed
anew from the edges that the graph has now, and the level's basis becomes a *view* (see
``parts/view.py``), which layers take with any edges.
"""

from typing import Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..basis.stamp import Stamp
from ..basis.stored import BasisDict, read_basis
from ..basis.verify import check_edge_values
from ..laplacians.laplacian import Flag
from ..parts.view import basis_view


def check_remaining(ends: Tensor, weight: OptTensor, batch: Tensor) -> None:
    """Refuses edges that cannot be summed into coarse ones. ``batch`` has the graph of
    each node. As with a view, any other edges will do, also new ones."""
    check_edge_values(ends, weight, len(batch))
    if (batch[ends[0]] != batch[ends[1]]).any():
        raise ValueError(
            'An edge joins two graphs of the batch. Remove such edges, or change the '
            'edges of each graph before batching.'
        )


def coarse_edges(
    ends: Tensor, weight: Tensor, num_nodes: int, stamp: Stamp
) -> tuple[Tensor, Tensor]:
    """Returns the sorted edges between the clusters, and their summed weights. ``ends``
    has the clusters of each fine edge's two ends.

    It is ``contract`` in torch, so that the sums stay on the device and pass gradients
    on. Dropout may remove one direction of an edge, so each direction has its own sum,
    unless the level's ``stamp`` says that the transform averaged the two.
    """
    kept = ((ends[0] != ends[1]) & (weight != 0)).nonzero().flatten()
    ends, weight = ends[:, kept], weight[kept]
    if np.any(stamp.flags & Flag.SYMMETRIZED):
        ends, weight = torch.cat([ends, ends.flip(0)], dim=1), weight.repeat(2) / 2
    keys, place = torch.unique(ends[0] * num_nodes + ends[1], return_inverse=True)
    sums = weight.new_zeros(len(keys)).scatter_add(0, place, weight)
    return torch.stack([keys // num_nodes, keys % num_nodes]), sums


def for_any_edges(basis: Optional[BasisDict]) -> Optional[BasisDict]:
    """Returns a level's basis in a form that layers do not check against the edges."""
    if basis is None or not read_basis(basis).follows_edges:
        return basis
    return basis_view(basis)
