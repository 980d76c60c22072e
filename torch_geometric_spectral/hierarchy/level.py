"""``Level``: one step of a hierarchy, in the form in which users and layers take it.

The stored form, in ``stored.py``, numbers the clusters within each graph. A ``Level``
numbers them across the whole batch, as PyG numbers nodes, and adds their positions.
"""

from typing import Any, Dict, NamedTuple, Optional

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stamp import FLAG_SHIFT
from ..devices import from_host
from ..mesh.seams import read_seams
from ..tracing import as_constant
from .dropout import check_remaining, coarse_edges, for_any_edges
from .reduce import reduce_rows
from .stored import StoredLevel, read_levels
from .verify import Verified, verify, with_node_count


class Level(NamedTuple):
    r"""A coarse graph or a batch, from :func:`get_level`. Read its fields by name."""

    #: For each node of the level below, its node in this level.
    cluster: Tensor
    #: The edges between clusters, in both directions and without self-loops. After
    #: edge dropout, only those that a remaining edge runs along.
    edge_index: Tensor
    #: The summed weights between clusters.
    edge_weight: Tensor
    #: The number of clusters.
    num_nodes: int
    #: The graph of each cluster: zeros for a single graph.
    batch: Tensor
    #: The level's eigenbasis, if the transform was given :obj:`k` or :obj:`surface`.
    #: On a surface, its :obj:`"mass"` is each cluster's area.
    basis: Optional[Dict[str, Tensor]]
    #: The mean position of each cluster's nodes, if the graph has :obj:`pos`. On a
    #: surface, the mean is taken by area, and over one side of a periodic seam.
    pos: Optional[Tensor]


def get_level(
    data: Data, i: int, attr_name: str = 'hierarchy', *, edge_dropout: bool = False
) -> Level:
    r"""Reads one level of the hierarchy that :class:`HierarchicalClusterPool`
    stored, after checking that it still belongs to the graph.

    Args:
        data (torch_geometric.data.Data): A graph, or a batch of graphs.
        i (int): The level. :obj:`0` is the first coarse one, :obj:`-1` the last.
        attr_name (str, optional): As given to the transform.
            (default: :obj:`"hierarchy"`)
        edge_dropout (bool, optional): As in :func:`coarsen`. (default: :obj:`False`)
    """
    levels = _levels_up_to(data, i, attr_name)
    verified = verify(with_node_count(data, levels[0]), levels, attr_name, edge_dropout)
    return make_levels(data, levels, verified)[-1]


def get_levels(data: Data, depth: int) -> list[Level]:
    """Returns what :func:`get_level` does for each of the first ``depth`` levels. It
    checks the hierarchy only once, and so waits once for a GPU."""
    if depth == 0:
        return []
    levels = _levels_up_to(data, depth - 1, 'hierarchy')
    verified = verify(with_node_count(data, levels[0]), levels, 'hierarchy', False)
    return make_levels(data, levels, verified)


def _levels_up_to(data: Data, i: int, attr_name: str) -> list[StoredLevel]:
    levels = read_levels(data, attr_name)
    if i not in range(-len(levels), len(levels)):
        raise ValueError(
            f'There is no level {i!r}: the hierarchy has {len(levels)}, counted from '
            f"0. Raise the transform's 'num_levels'."
        )
    return levels[: int(i) % len(levels) + 1]


def make_levels(
    data: Data, levels: list[StoredLevel], verified: Verified
) -> list[Level]:
    """Turns each of ``levels``, which must start at level 0, into a ``Level``. The
    positions are not stored. They are pooled from ``data.pos`` in each call, so that
    they follow an augmentation such as a random rotation."""
    pos, batch = as_tensor('pos', data.pos, levels[0].cluster.device), data.batch
    if batch is None:
        batch = torch.zeros_like(levels[0].cluster)
    ends, weight, out = verified.remaining, verified.weight, []
    if ends is not None:
        as_constant(check_remaining, ends, weight, batch)
    for level, stamp in zip(levels, verified.stamps):
        # The counts are read from the stamp that is already on the level's device.
        # Taking them from 'stamp', which is on the host, would cost a transfer.
        _, nodes_below, clusters, edges_and_flags, _ = level.stamp.unbind(1)
        cluster = _across_batch(level.cluster, clusters, nodes_below)
        n = int(stamp.parts.sum())
        batch = batch.new_empty(n).scatter_(0, cluster, batch)
        basis = for_pos = level.basis
        if level.basis is not None and level.is_of_shape:
            basis, for_pos = read_seams(level.basis)
        if pos is not None:
            rows = pos.unsqueeze(-1).flatten(1)
            means = reduce_rows(rows, cluster, n, 'mean', for_pos)
            pos = means.view(n, *pos.shape[1:])
        if verified.remaining is None:
            num_edges = edges_and_flags % (1 << FLAG_SHIFT)
            ends = _across_batch(level.edges.T.contiguous(), clusters, num_edges)
            weight = level.weight.clone()
        else:
            below = cluster[ends]
            weight = torch.ones_like(below[0]) if weight is None else weight
            ends, weight = coarse_edges(below, weight.to(level.weight.dtype), n, stamp)
            basis = for_any_edges(basis)
        out.append(Level(cluster, ends, weight, n, batch, basis, pos))
    return out


def _across_batch(ids: Tensor, clusters: Tensor, repeats: Tensor) -> Tensor:
    """Returns a copy of the cluster ``ids``, renumbered to count across the batch.
    Graph ``i`` has ``clusters[i]`` clusters, and owns ``repeats[i]`` entries along the
    last dimension of ``ids``."""
    if len(clusters) == 1:
        return ids.clone()
    starts = clusters.cumsum(0) - clusters
    return ids + starts.repeat_interleave(repeats, output_size=ids.size(-1))


def as_tensor(name: str, value: Any, device: torch.device) -> Optional[Tensor]:
    """Converts an attribute to a dense tensor, so that it can be pooled. PyG batches
    NumPy arrays as a list and leaves them on the host, so here they are concatenated
    and copied to ``device``."""
    if value is None or isinstance(value, Tensor):
        return None if value is None else value.to_dense()
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        is_stack = name == 'x' and value[0].ndim > 2  # B signals, as [B, N, F].
        value = np.concatenate(value, axis=-2 if is_stack else 0)
    array = value.toarray() if scipy.sparse.issparse(value) else np.asarray(value)
    if array.dtype.kind not in 'biufc':
        raise ValueError(
            f"'{name}' must hold numbers to be pooled (got {array.dtype} in a "
            f'{type(value).__name__}). Convert it to a tensor, or delete it.'
        )
    return from_host(array.astype(array.dtype.newbyteorder('='), order='C'), device)
