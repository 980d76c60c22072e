"""``coarsen``: the next level of a hierarchy, as a graph in its own right.

Each graph of a batch is treated as it would be alone. The coarse batch gets the records
that PyG's collation would have made, so that ``to_data_list`` can take it apart.
"""

import copy
from typing import Any, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.typing import OptTensor

from ..basis.stamp import Stamp
from ..inputs.store import adjacency_name, read_store
from ..laplacians.laplacian import Flag
from ..tracing import to_numpy
from .attributes import fits_slices, graph_attributes, mark_graph_attributes
from .level import Level, as_tensor, make_levels
from .pool import cluster_pool
from .stored import allow_edge_dropout, read_levels
from .verify import Verified, check_device, verify, with_node_count

# If a sum of 'edge_attr' is within this fraction of the level's weight, the difference
# is put down to rounding.
_ROUNDING = 1e-3


class SignalBatch(Batch):
    """A batch whose ``x`` is ``[B, N, F]``: B signals on the same N nodes. PyG's own
    class would split ``x`` into graphs along B, and this one splits it along N."""

    def __cat_dim__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if key == 'x' and value.ndim > 2:
            return -2
        return super().__cat_dim__(key, value, *args, **kwargs)


class NoModes(AttributeError, ValueError):
    """It is an ``AttributeError`` too, so that ``hasattr`` still works."""


class StoreWithoutModes(GlobalStorage):
    """Holds the attributes of a coarse graph whose level has no basis. Asked for one,
    it names the cure, where PyG's own class would only say that there is none."""

    def __getattr__(self, key: str) -> Any:
        if key == 'eigenbasis' and key not in self:
            raise NoModes(
                "The coarse graph has no 'eigenbasis', since 'HierarchicalClusterPool' "
                "had no 'k'. Give it the layer's 'k', and open a data set that was "
                "processed before with 'force_reload=True'. Or call the layer without "
                'a basis, and it solves for the modes itself.'
            )
        return super().__getattr__(key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Is saved as PyG's own class, so that no stored file depends on this one."""
        return GlobalStorage, (), self.__getstate__()


def coarsen(
    data: Data,
    reduce: str = 'max',
    *,
    x: Optional[Tensor] = None,
    attr_name: str = 'hierarchy',
    edge_dropout: bool = False,
) -> Data:
    r"""Returns the next level of the hierarchy that :class:`HierarchicalClusterPool`
    stored, as a new :obj:`Data` or :obj:`Batch`, which can be coarsened again.

    It holds the pooled :obj:`x`, the level's :obj:`edge_index`, :obj:`edge_weight`
    and :obj:`eigenbasis`, the mean :obj:`pos` and :obj:`batch`. Its :obj:`edge_attr` is
    summed over the edges from one cluster to another, as in PyG's :obj:`max_pool`.
    Attributes of whole graphs, such as a :obj:`y` that labels them, are carried along.
    Other attributes of nodes, edges or cells are left out: pool those of nodes with
    :func:`cluster_pool`.

    Args:
        data (torch_geometric.data.Data): A graph or shape, or a batch of them.
        reduce (str, optional): For :obj:`x`, as in :func:`cluster_pool`.
            (default: :obj:`"max"`)
        x (torch.Tensor, optional): Features to pool in place of :obj:`data.x`.
            (default: :obj:`None`)
        attr_name (str, optional): As given to the transform.
            (default: :obj:`"hierarchy"`)
        edge_dropout (bool, optional): If :obj:`True`, the edges and their weights may
            differ from those that were clustered. The clusters stay, the coarse edges
            are summed from the present ones, and :obj:`eigenbasis` is a
            :func:`basis_view` of the level's. This also holds for all later levels,
            and for a graph whose own basis has been replaced by its
            :func:`basis_view`. (default: :obj:`False`)

    Example:
        >>> from torch_geometric_spectral import HierarchicalClusterPool
        >>> path = torch.tensor([[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]])
        >>> data = Data(x=torch.tensor([[1.], [2.], [3.], [4.]]), edge_index=path)
        >>> data = HierarchicalClusterPool(num_levels=2)(data)
        >>> coarsen(coarsen(data, 'sum')).x
        tensor([[7.]])
    """
    if 'batch' in getattr(data, '_slice_dict', ()) and 'ptr' not in data._store:
        raise ValueError(
            'This is a batch of batches, in which PyG has lost track of the single '
            "graphs' attributes. Take the inner batches apart with 'to_data_list()', "
            'and batch all their graphs at once.'
        )
    first = read_levels(data, attr_name)[0]
    data, device = with_node_count(data, first), first.stamp.device
    verified = verify(data, [first], attr_name, edge_dropout)
    level, stamp = make_levels(data, [first], verified)[0], verified.stamps[0]
    later = _without_first(data[attr_name])
    if verified.remaining is not None and later:
        later[0] = allow_edge_dropout(later[0])

    x = as_tensor('x', data.x if x is None else x, device)
    check_device('x', x, device, attr_name)
    # Without features the cluster ids are pooled, only to refuse a wrong 'reduce'.
    pooled = cluster_pool(level.cluster if x is None else x, level, reduce)
    coarse = {
        'num_nodes': level.num_nodes,
        'x': None if x is None else pooled,
        'edge_index': level.edge_index,
        'edge_weight': level.edge_weight,
        'edge_attr': _coarse_edge_attr(data, level, verified, attr_name),
        'pos': level.pos,
        'eigenbasis': level.basis,
        attr_name: later or None,
        'batch': None if data.batch is None else level.batch,
    }
    carried = graph_attributes(data, stamp.nodes)

    # The result keeps the class of 'data', which knows how its attributes are batched.
    if isinstance(data, Batch) and pooled.dim() > 2:
        out = SignalBatch(_base_cls=type(data).__bases__[-1])
    else:
        out = copy.copy(data)
    # A new store has none of the fine graph's records. It skips values that are None.
    store = StoreWithoutModes if level.basis is None else GlobalStorage
    out.__dict__['_store'] = store(carried | coarse, _parent=out)
    mark_graph_attributes(out, carried)
    if isinstance(data, Batch):
        out._num_graphs = data.num_graphs
        graphs = torch.arange(out.num_graphs + 1, device=device)
        out.ptr = torch.searchsorted(level.batch, graphs)
        if verified.remaining is not None:  # The stamp counts the edges before dropout.
            owner = to_numpy(level.batch[level.edge_index[0]])
            stamp = stamp._replace(option=np.bincount(owner, minlength=out.num_graphs))
        _record_graphs(out, data, stamp, attr_name, carried)
    return out


def _without_first(levels: dict[int, Any]) -> dict[int, Any]:
    """Drops a hierarchy's first level, and numbers the others from 0."""
    return {i - 1: levels[i] for i in range(1, len(levels))}


def _coarse_edge_attr(
    data: Data, level: Level, verified: Verified, attr_name: str
) -> Optional[Tensor]:
    """Returns ``edge_attr`` for the level's edges: each gets the sum over the fine
    edges between its two clusters. No tensor's size here depends on another's values,
    so the host never has to wait for the device."""
    device = level.cluster.device
    if (attr := as_tensor('edge_attr', data.edge_attr, device)) is None:
        return None
    row, col = read_store(data, None)[0]
    check_device('edge_attr', attr, device, attr_name)
    check_device(adjacency_name(data), row, device, attr_name)
    if attr.shape[:1] != row.shape:
        raise ValueError(
            f"'edge_attr' must have a row for each of the {len(row)} edges (got shape "
            f'{list(attr.shape)}). Delete it if it belongs to other edges.'
        )
    # If 'edge_attr' holds the weights, its dtype must be able to hold their sums.
    if verified.weight_name == 'edge_attr' and attr.is_floating_point():
        attr = attr.to(torch.promote_types(attr.dtype, level.edge_weight.dtype))

    # The level's edges are sorted, so a binary search finds the coarse edge of each
    # fine edge. Fine edges that have none, such as those within a cluster, are summed
    # into a spare last row, which is then dropped.
    n, size = level.num_nodes, level.edge_index.size(1)
    wanted = level.cluster[row] * n + level.cluster[col]
    keys = level.edge_index[0] * n + level.edge_index[1]
    place = torch.searchsorted(keys, wanted)
    found = torch.cat([keys, keys.new_full([1], -1)])[place] == wanted
    place = torch.where(found, place, size)

    def summed(rows: Tensor) -> Tensor:
        index = place.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
        sums = rows.new_zeros(size + 1, *rows.shape[1:])
        return sums.scatter_add(0, index, rows)[:size]

    sums, weight = summed(attr), verified.weight
    may_be_weights = attr.shape[1:] in [(), (1,)] and attr.is_floating_point()
    if weight is None or not may_be_weights:
        return sums
    # Where 'edge_attr' holds the weights, its sums must be the level's weights to the
    # last bit, or a layer that is given them would find the level's basis stale.
    exact = level.edge_weight.detach().to(sums.dtype).view_as(sums)
    # A sum of booleans is their 'or'. So this marks the coarse edges whose fine edges
    # all have their weight as their 'edge_attr'.
    is_weight = ~summed(attr != weight.reshape_as(attr))
    if (verified.stamps[0].flags & Flag.SYMMETRIZED).any():
        # The level's weight is then the mean of an edge's two directions. It must not
        # replace sums that differ between the directions by more than rounding.
        is_weight &= (sums - exact).abs() <= _ROUNDING * exact
    # Adding 'sums - sums.detach()' changes no value, but gives 'exact' their gradient.
    return torch.where(is_weight, exact + (sums - sums.detach()), sums)


def _record_graphs(
    out: Batch, data: Batch, stamp: Stamp, attr_name: str, carried: dict[str, Any]
) -> None:
    """Records on ``out`` which rows belong to which graph, as PyG's collation does. For
    each attribute, the *slices* say where a graph's rows start, and the *increments*
    say what was added to its ids."""
    fine = getattr(data, '_slice_dict', {})
    if attr_name not in fine or len(stamp.nodes) != out.num_graphs:
        return  # A hierarchy that was made after batching cannot be cut into graphs.

    kept = [k for k, v in carried.items() if fits_slices(data, k, v, fine.get(k))]

    def inherited(records: dict[str, Any], nothing: OptTensor) -> dict[str, Any]:
        """Picks from the slices or increments of ``data`` those that still hold."""
        levels = records[attr_name]
        own = {'eigenbasis': levels[0].get('basis'), attr_name: _without_first(levels)}
        own = {key: _of_keys(out._store.get(key), own[key], nothing) for key in own}
        return own | {key: records[key] for key in kept}

    # In a level's stamp, 'parts' counts each graph's clusters and 'option' its edges.
    nodes, edges = (
        torch.from_numpy(np.append(0, sizes.cumsum()))
        for sizes in (stamp.parts, stamp.option)
    )
    slices = dict.fromkeys(['x', 'pos'], nodes) | inherited(fine, 0 * nodes)
    slices |= dict.fromkeys(['edge_index', 'edge_weight', 'edge_attr'], edges)
    increments = {'edge_index': nodes[:-1]} | inherited(data._inc_dict, None)
    store = out._store
    store._slice_dict = {key: slices[key] for key in store if key in slices}
    store._inc_dict = {key: increments.get(key) for key in store._slice_dict}
    store._num_nodes = stamp.parts.tolist()


def _of_keys(value: Any, record: Any, nothing: OptTensor) -> Any:
    """Returns the record of a nested dictionary, with ``nothing`` for each key that was
    added after batching. Those are the empty tensors that edge dropout adds."""
    if not isinstance(value, dict):
        return record
    return {k: _of_keys(v, record.get(k, nothing), nothing) for k, v in value.items()}
