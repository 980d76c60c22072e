"""Finds the attributes that describe a whole graph, which ``coarsen`` carries along.

PyG does not record whether an attribute belongs to the nodes, the edges or the graph.
Like its ``is_node_attr`` and ``is_edge_attr``, we go by the attribute's length: one
with a row for each node, edge or cell does not describe the whole graph.

In a batch the total length would mislead. Two graphs of 5 and 7 nodes with 6 targets
each have 12 nodes and 12 targets. So each graph's own length is taken from the batch's
*slices*, in which PyG records where each graph's rows of each attribute start.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.typing import SparseTensor, TensorFrame

from ..basis.stored import is_basis
from ..inputs.store import has_edges, read_store
from ..mesh.files.record import RECORD
from ..tracing import to_numpy
from .stored import is_hierarchy

# These attributes describe the fine graph's structure, whatever their lengths are.
_STRUCTURE = frozenset(
    'x pos edge_weight edge_attr adj adj_t eigenbasis num_nodes num_edges'.split()
)
_NONE = -1  # This stands for a size that a value does not have. It equals no count.

# One row of shape [3, 3] is a graph's own tensor, such as a molecule's polarisability,
# and not a signal on its nodes, even if the graph happens to have three nodes.
_TENSOR = 3


class _Size(NamedTuple):
    """The sizes of a value that may equal a number of nodes, edges or cells."""

    length: int = _NONE  # The size along the dimension in which PyG batches the value.
    signal_nodes: int = _NONE  # The N of a value that may be B signals, [B, N, F].


def graph_attributes(data: Data, nodes: np.ndarray) -> dict[str, Any]:
    """Returns the attributes that describe whole graphs. ``nodes`` has the number of
    nodes of each graph, or only the total if the hierarchy was made after batching."""
    # An attribute with one row for each graph is recognised without counting nodes,
    # edges and cells. Most are of that kind, so the counting waits until it is needed.
    counts = cache(partial(_counts, data, nodes))
    slices = getattr(data, '_slice_dict', {})
    marked = getattr(data, '_graph_attributes', {})
    return {
        key: value
        for key, value in data
        if key not in _STRUCTURE
        and (
            (key in marked and marked[key] == _size(data, key, value))
            or _describes_graphs(data, key, value, slices.get(key), counts)
        )
    }


def mark_graph_attributes(data: Data, attributes: dict[str, Any]) -> None:
    """Records on a coarse graph that these attributes describe it as a whole.
    Otherwise, if a graph of 12 nodes had 6 targets, the next ``coarsen`` would take
    them for labels of its 6 clusters. A record lapses if the attribute is resized."""
    data._graph_attributes = {
        key: tuple(_size(data, key, value)) for key, value in attributes.items()
    }


def fits_slices(data: Data, key: str, value: Any, slices: Any) -> bool:
    """Whether the slices that a batch recorded still cut this attribute into its
    graphs. The user may have set or replaced the attribute after batching."""
    # The slices of a dictionary, or of a list of tensors, are a dictionary or a list.
    if not isinstance(slices, Tensor):
        return slices is not None and isinstance(value, type(slices))
    return _size(data, key, value).length in (to_numpy(slices).item(-1), _NONE)


def _describes_graphs(
    data: Data, key: str, value: Any, slices: Any, counts: Callable[[bool], np.ndarray]
) -> bool:
    """Whether a value describes whole graphs. In a batch, its length rules that out
    only if it has a row for each node, edge or cell in every one of the graphs.
    ``counts(by_graph)`` returns the table of :func:`_counts` for this ``data``."""
    if _holds_ids(data, key, value) or is_basis(value) or is_hierarchy(value):
        return False
    if not fits_slices(data, key, value, slices):
        slices = None
    if isinstance(value, Mapping):
        return all(
            _describes_graphs(data, str(name), entry, (slices or {}).get(name), counts)
            for name, entry in value.items()
        )
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        # PyG batches a list of tensors entry by entry.
        of_entries = slices if isinstance(slices, list) else [None] * len(value)
        entries = zip(value, of_entries)
        if not all(_describes_graphs(data, key, v, s, counts) for v, s in entries):
            return False

    lengths, signal_nodes = _sizes_by_graph(data, key, value, slices)
    # A value with one row for each graph describes the graphs, even if they each have a
    # single node. Without slices, the length is that of the whole batch's value.
    one_each = data.num_graphs if slices is None and isinstance(data, Batch) else 1
    may_have_rows = ((lengths != one_each) & (lengths != _NONE)).any()
    if not may_have_rows and (signal_nodes <= _TENSOR).all():
        return True
    table = counts(slices is not None)
    # Both masks have an entry for each graph. Signals are compared only with the first
    # row of the table, which counts the nodes.
    has_rows = may_have_rows & (table == lengths).any(axis=0)
    has_signals = table[0] == signal_nodes
    return not (has_rows | has_signals).all()


def _holds_ids(data: Data, key: str, value: Any) -> bool:
    """Whether a value holds ids of nodes, or assigns rows to the graphs of a batch.
    Such a value is wrong for the coarse graph. PyG knows it by its name, and a user's
    subclass of ``Data`` declares it through ``__inc__`` or ``__cat_dim__``."""
    if 'index' in key or 'batch' in key or key.rpartition('_')[2] == 'ptr':
        return True
    if key in ('face', 'tetra') or isinstance(value, SparseTensor):
        return True
    if not isinstance(value, Tensor):
        return False
    increment = data.__inc__(key, value, data._store)
    is_adjacency = isinstance(data.__cat_dim__(key, value, data._store), tuple)
    return isinstance(increment, Tensor) or increment != 0 or is_adjacency


def _size(data: Data, key: str, value: Any) -> _Size:
    """Measures a value as PyG's ``is_node_attr`` does. A string has no length."""
    if isinstance(value, (list, tuple, TensorFrame)):
        return _Size(len(value))
    if not isinstance(value, (Tensor, np.ndarray)) or value.ndim == 0:
        return _Size()
    dim = data.__cat_dim__(key, value, data._store)
    if not isinstance(dim, int):  # PyG stacks such values, one for each graph.
        return _Size()
    is_stack = value.ndim > 2 and dim % value.ndim != value.ndim - 2
    return _Size(value.shape[dim], value.shape[-2] if is_stack else _NONE)


def _sizes_by_graph(data: Data, key: str, value: Any, slices: Any) -> np.ndarray:
    """Returns the ``_Size`` of each graph's part of a value, as the columns of a table.
    Without slices there is a single column, for the whole value."""
    size = _size(data, key, value)
    if not isinstance(slices, Tensor) or size.length == _NONE:
        return np.array([size]).T
    if isinstance(value, list):  # PyG lists the values that it cannot concatenate.
        return np.array([_size(data, key, entry) for entry in value]).T
    lengths = _lengths(slices)
    return np.stack([lengths, np.full_like(lengths, size.signal_nodes)])


def _counts(data: Data, nodes: np.ndarray, by_graph: bool) -> np.ndarray:
    """Returns a table with one column for all of ``data``, or if ``by_graph`` with one
    for each graph. The first row counts the nodes. Each other row counts the entries in
    one list of edges or cells, such as ``face`` or ``edge_label_index``."""
    lists = {
        key: value.shape[-1]
        for key, value in data
        if ('index' in key or key in ('face', 'tetra'))
        and getattr(value, 'ndim', 0) == 2
    }
    # 'from_meshio' keeps values for the file's own cells, which it may have split.
    cells = [len(data[RECORD]['pieces'])] if RECORD in data else []
    has_matrix = has_edges(data) and 'edge_index' not in data
    if not by_graph:
        edges = [data.num_edges] if has_matrix else []
        return np.array([[nodes.sum(), *lists.values(), *cells, *edges]]).T
    rows = [nodes if len(nodes) == data.num_graphs else _batched_nodes(data)]
    rows += [_lengths(data._slice_dict[k]) for k in lists if k in data._slice_dict]
    if cells and RECORD in data._slice_dict:
        rows.append(_lengths(data._slice_dict[RECORD]['pieces']))
    if has_matrix:  # An adjacency matrix's slices count nodes, so its edges are read.
        graph_of_edge = to_numpy(data.batch[read_store(data, None)[0][0]])
        rows.append(np.bincount(graph_of_edge, minlength=data.num_graphs))
    return np.stack(rows)


def _batched_nodes(data: Batch) -> np.ndarray:
    """Returns each graph's number of nodes. ``ptr`` is the last resort, since it may
    have to be copied from a device, while PyG's other records stay on the host."""
    if hasattr(data, '_num_nodes'):
        return np.array(data._num_nodes)
    for key in ('x', 'pos'):
        if key in data._slice_dict and isinstance(getattr(data, key), Tensor):
            return _lengths(data._slice_dict[key])
    return _lengths(data.ptr)


def _lengths(slices: Tensor) -> np.ndarray:
    """Returns the length of each graph's part, given where the parts start and end."""
    return np.diff(to_numpy(slices).ravel())
