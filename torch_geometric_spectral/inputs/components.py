"""Cuts a graph into its connected components, since each gets its own modes."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from .graph import Graph


class Component(NamedTuple):
    """One connected component that has an edge."""

    label: int  # Its number among all components of the graph.
    nodes: np.ndarray  # Its nodes in the whole graph, ascending.
    graph: Graph  # Its edges, between positions in ``nodes``.


class Components(NamedTuple):
    """All connected components of a graph."""

    label: np.ndarray  # The component of each node.
    with_edges: list[Component]  # The others are isolated nodes, and need no solve.

    def without_edges(self) -> 'Components':
        """Returns the same components, of whose graphs only the nodes are left."""
        none = np.empty(0, dtype=np.int64)
        bare = [
            each._replace(graph=Graph(len(each.nodes), none, none, np.empty(0)))
            for each in self.with_edges
        ]
        return Components(self.label, bare)


def find_components(graph: Graph) -> Components:
    label = components(graph)[1]
    return Components(label, split(graph, label))


def components(graph: Graph) -> tuple[int, np.ndarray]:
    """Returns the number of components, and the component of each node. Components
    are numbered in the order of their first nodes."""
    # If each node but the first has a neighbour with a lower id, the graph is
    # connected. That is common, and on a small graph this test takes far less time than
    # the overhead of a call to SciPy.
    n = graph.num_nodes
    if np.count_nonzero(np.bincount(graph.row[graph.col < graph.row])) >= n - 1:
        return min(n, 1), np.zeros(n, dtype=np.int64)
    # The graph is symmetric, so its strong components are its weak ones. SciPy finds
    # the strong ones without transposing the matrix.
    count, label = connected_components(graph.to_scipy(), connection='strong')
    return count, label.astype(np.int64)


def split(graph: Graph, label: np.ndarray) -> list[Component]:
    """Returns the components that have an edge, given each node's component."""
    size = np.bincount(label)
    if len(size) == 1 and len(graph.row) > 0:
        return [Component(0, np.arange(graph.num_nodes), graph)]
    # Sorted by component, the nodes and the edges of each component form one slice.
    nodes = label.argsort(kind='stable')
    node_end = size.cumsum()
    local = np.empty_like(nodes)  # Each node's position within its component.
    local[nodes] = np.arange(len(nodes)) - np.repeat(node_end - size, size)

    edge_label = label[graph.row]
    # The edges are in that order already if only one component has any.
    in_order = (edge_label[1:] >= edge_label[:-1]).all()
    edges = slice(None) if in_order else edge_label.argsort(kind='stable')
    joined = np.flatnonzero(size > 1)
    edge_end = np.bincount(edge_label)[joined].cumsum().tolist()
    row, col = local[graph.row[edges]], local[graph.col[edges]]
    weight = graph.weight[edges]
    return [
        Component(c, nodes[end - n : end], Graph(n, row[a:b], col[a:b], weight[a:b]))
        for c, n, end, a, b in zip(
            joined.tolist(),
            size[joined].tolist(),
            node_end[joined].tolist(),
            [0, *edge_end],
            edge_end,
        )
    ]
