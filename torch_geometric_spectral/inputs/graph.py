"""Checks an edge list's ids and weights, and reduces it to a canonical ``Graph``.

Lists that differ only in their order, loops or repeated edges thus give the same
``Graph``, and so the same basis, checksum and key in a cache.
"""

from typing import NamedTuple, Optional

import numpy as np
import scipy.sparse
import torch
import xxhash
from torch import Tensor

from ..checks import check_num_nodes

# Rounding must not make a graph directed. The two directions of an edge count as equal
# if they differ by less than one of these fractions: of the heavier direction, of the
# heaviest edge at each of its two ends (both must hold), or of the heaviest of all.
_OF_THE_EDGE, _OF_BOTH_ENDS, _OF_THE_GRAPH = 1e-4, 2.0**-22, 2.0**-50


class Graph(NamedTuple):
    """A list of edges on the host, sorted by ``row`` and then by ``col``, without
    loops, zero weights or duplicates. An undirected graph lists each edge both ways."""

    num_nodes: int
    row: np.ndarray  # int64
    col: np.ndarray  # int64
    weight: np.ndarray  # float64

    def degree(self) -> np.ndarray:
        degree = np.bincount(self.row, self.weight, self.num_nodes)
        return degree.astype(np.float64, copy=False)  # Without edges it would be int64.

    def rowptr(self) -> np.ndarray:
        """Returns where each node's edges start, as in a CSR matrix."""
        rowptr = np.zeros(self.num_nodes + 1, dtype=np.int64)
        np.bincount(self.row, minlength=self.num_nodes).cumsum(out=rowptr[1:])
        return rowptr

    def to_scipy(self) -> scipy.sparse.csr_array:
        shape = (self.num_nodes, self.num_nodes)
        return scipy.sparse.csr_array((self.weight, self.col, self.rowptr()), shape)

    def select(self, kept: np.ndarray) -> 'Graph':
        """Returns the graph of the edges in this mask."""
        if kept.all():
            return self
        return Graph(self.num_nodes, self.row[kept], self.col[kept], self.weight[kept])

    def edge_index(self) -> Tensor:
        return torch.from_numpy(np.stack([self.row, self.col]))

    def digest(self, *options: object) -> str:
        """Returns a hash of the graph and the ``options``. It names entries of the disk
        cache, so its value must never change."""
        state = xxhash.xxh3_128(repr((self.num_nodes, *options)).encode())
        for array in (self.row, self.col, self.weight):
            state.update(array.data)
        return state.hexdigest()

    def rounded(self) -> 'Graph':
        """Returns the graph with :func:`round_mantissa` applied to its weights."""
        if (self.weight == 1).all():
            return self
        return self._replace(weight=round_mantissa(self.weight))


def round_mantissa(weight: np.ndarray) -> np.ndarray:
    """Rounds to the digits of float32, but keeps the range of float64."""
    mantissa, exponent = np.frexp(weight)
    return np.ldexp(mantissa.astype(np.float32).astype(np.float64), exponent)


def coalesce(
    num_nodes: int, row: np.ndarray, col: np.ndarray, weight: np.ndarray
) -> Graph:
    """Drops loops and zeros, sorts the edges and adds up duplicates."""
    keep = (row != col) & (weight != 0)
    if not keep.all():
        row, col, weight = row[keep], col[keep], weight[keep]
    key = row * num_nodes + col
    if (key[1:] > key[:-1]).all():
        return Graph(num_nodes, row, col, weight)

    order = key.argsort()
    start = np.flatnonzero(np.diff(key[order], prepend=-1))
    if np.diff(start, append=len(key)).max() > 2 and (weight % 1).any():
        # Rounding makes a sum of three or more weights depend on their order, unless
        # they are integers. So duplicates are sorted by weight, and the checksum is
        # then independent of the order of the user's edges.
        order = np.lexsort((weight, key))
    first = order[start]
    return Graph(
        num_nodes, row[first], col[first], np.add.reduceat(weight[order], start)
    )


def check_node_ids(index: np.ndarray, num_nodes: int) -> None:
    if index.size > 0 and (index.min() < 0 or index.max() >= num_nodes):
        raise ValueError(
            f"'edge_index' holds node ids from {index.min()} to {index.max()}, but "
            f'the graph has {num_nodes} nodes. Number the nodes from 0, and give '
            f"each a row in 'x' or count it in 'num_nodes'. For a sample, use "
            f"'subgraph(nodes, edge_index, relabel_nodes=True)'."
        )


def read_weights(edge_weight: Tensor) -> np.ndarray:
    """Returns constant weights as float64 on the host, or refuses them."""
    if edge_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            'The edge weights require grad, but no gradient flows to them from here. '
            "Pass 'edge_weight.detach()'."
        )
    weight = edge_weight.detach().cpu().double().contiguous().numpy()
    if not np.isfinite(weight).all():
        raise ValueError(
            "'edge_weight' holds NaN or infinite values. Remove those edges, "
            'or give them finite weights.'
        )
    if (weight < 0).any():
        raise ValueError(
            f"'edge_weight' holds negative values (down to {weight.min():g}). "
            f'Weights are similarities: clamp them or take absolute values.'
        )
    return weight


def directed_graph(
    edge_index: Tensor, edge_weight: Optional[Tensor], num_nodes: int
) -> Graph:
    """Checks the ids and weights that ``edge_list`` returned, and coalesces them."""
    check_num_nodes(num_nodes)
    index = edge_index.cpu().numpy().astype(np.int64, order='C', copy=False)
    check_node_ids(index, num_nodes)
    weight = (
        np.ones(index.shape[1]) if edge_weight is None else read_weights(edge_weight)
    )
    return coalesce(num_nodes, index[0], index[1], weight)


def undirected_graph(
    edge_index: Tensor,
    edge_weight: Optional[Tensor],
    num_nodes: int,
    symmetrize: bool = False,
) -> Graph:
    """As :func:`directed_graph`, but the result is exactly symmetric. With
    ``symmetrize``, the two directions of each edge are averaged. Without it, a graph is
    refused if they differ by more than rounding."""
    graph = directed_graph(edge_index, edge_weight, num_nodes)
    _, row, col, weight = graph
    key, reverse = row * num_nodes + col, col * num_nodes + row
    mutual = (np.sort(reverse) == key).all()  # Whether each edge has a reverse.
    if mutual and (weight == weight[:1]).all():
        return graph

    # Find the weight of each edge's reverse, which is 0 if it has none.
    if mutual:
        back = weight[reverse.argsort()]
    else:
        position = key.searchsorted(reverse).clip(max=len(key) - 1)
        back = np.where(key[position] == reverse, weight[position], 0)
    heavier, gap = np.maximum(weight, back), np.abs(weight - back)
    directed = gap > _OF_THE_EDGE * heavier
    if directed.any():
        directed &= gap > _allowed_gap(graph._replace(weight=heavier))
    if directed.any() and not symmetrize:
        i = directed.argmax()
        raise ValueError(_directed_message(row[i], col[i], weight[i], back[i]))

    # Without 'symmetrize', the directions differ only by rounding, and both get the
    # heavier weight. Unlike a mean, a maximum is the same whether the weights are cast
    # to float32 before or after it is taken.
    weight = weight / 2 + back / 2 if symmetrize else heavier
    if mutual:
        return graph._replace(weight=weight)
    # An edge without a reverse gets one, or is dropped if its weight is mere rounding.
    one_way = back == 0
    weight[one_way & ~directed] = 0
    return coalesce(
        num_nodes,
        np.concatenate([row, col[one_way]]),
        np.concatenate([col, row[one_way]]),
        np.concatenate([weight, weight[one_way]]),
    )


def _allowed_gap(graph: Graph) -> np.ndarray:
    """Returns how much the two directions of each edge may differ, because the heavier
    weights around it have rounding errors of that size."""
    heaviest = np.zeros(graph.num_nodes)
    for end in (graph.row, graph.col):
        np.maximum.at(heaviest, end, graph.weight)
    around = np.minimum(heaviest[graph.row], heaviest[graph.col])
    return np.maximum(_OF_BOTH_ENDS * around, _OF_THE_GRAPH * heaviest.max())


def _directed_message(source: int, target: int, weight: float, back: float) -> str:
    fault = f'weighs {weight:g} and its reverse {back:g}' if back else 'has no reverse'
    return (
        f'The graph is directed: edge ({source}, {target}) {fault}. Apply '
        f"""'ToUndirected(reduce="mean")' first, or give the transform """
        f"'symmetrize=True'. If the two rows of 'edge_index' hold two kinds of node, "
        f'such as users and items, first add the number of users to the item ids, or '
        f"use 'to_homogeneous()'. If edges were dropped or sampled, pass the whole "
        f"graph's 'basis_view', or drop both directions together."
    )
