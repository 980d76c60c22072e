"""Lists the graphs that ``compare`` is given, and finds the splits that they bring."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch.utils.data import Dataset as TorchDataset
from torch_geometric.data import Batch, Data, Dataset, HeteroData

from .splits import Masks, find_sets, name_folds, name_sets, read_folds, read_mask

_COLLECTIONS = TorchDataset, list, tuple


class Collection(NamedTuple):
    """The user's graphs, as they were given."""

    source: Any  # The argument of ``compare``.
    graphs: list[Data]
    parts: Optional[Masks]  # The three sets, if each came as a data set of its own.

    def masks(self, split: Any, sizes: list[int], on_nodes: bool) -> Masks:
        """Returns the user's sets, as masks over all nodes or over the graphs.

        The argument ``split`` comes first, then the masks on the graphs, and then those
        of the data set. ``sizes`` holds each graph's number of nodes.
        """
        stored = any(
            value is not None for g in self.graphs for _, value in find_sets(g)
        )
        if self.parts is not None:
            if split is not None or stored:
                raise ValueError(
                    "'data' holds separate sets, so 'split' or the graphs' masks would "
                    'be ignored. Leave those out, or pass one graph or one data set.'
                )
            return self.parts
        # Ids count the nodes of one graph, or else the graphs. A mask may also cover
        # all nodes of several graphs.
        count = sizes[0] if len(sizes) == 1 else len(sizes)
        lengths = [count, sum(sizes)] if on_nodes else [count]
        if split is not None:
            folds = [
                [(name, self._ids(name, value)) for name, value in fold]
                for fold in name_folds(split)
            ]
            return read_folds(folds, lengths)
        if stored:
            return self._masks_of_graphs(sizes, on_nodes)
        return self._masks_of_source(lengths)

    def _ids(self, name: str, value: Any) -> Any:
        """Returns the positions of a set's graphs, if it holds graphs and not ids."""
        if not (
            isinstance(value, _COLLECTIONS) and isinstance(next(iter(value), 0), Data)
        ):
            return value
        position = {key: i for i, key in enumerate(_identities(self.source))}
        ids = [position.get(key) for key in _identities(value)]
        if None in ids or len(position) != len(self.graphs):
            raise ValueError(
                f"The set {name!r} of 'split' holds graphs that cannot be found in "
                f"'data'. Pass the sets themselves, as 'compare([train, val, test])'."
            )
        return ids

    def _masks_of_graphs(self, sizes: list[int], on_nodes: bool) -> Masks:
        """Joins the masks of all graphs. Each has an entry for each of its graph's
        labelled things: its nodes, or the graph itself."""
        masks: Masks = []
        for found in zip(*map(find_sets, self.graphs)):
            pieces = [
                read_mask(name, value, [size if on_nodes else 1])
                for (name, value), size in zip(found, sizes)
                if value is not None
            ]
            if pieces and (
                len(pieces) < len(sizes) or len({p.size(1) for p in pieces}) > 1
            ):
                raise ValueError(
                    f"The graphs' masks {found[0][0]!r} do not match. Give every graph "
                    f'one, with the same number of columns, or delete them all.'
                )
            masks.append(torch.cat(pieces) if pieces else None)
        return masks

    def _masks_of_source(self, lengths: list[int]) -> Masks:
        """Reads a data set's ``get_idx_split()``, as OGB has it, or its attributes."""
        whole, size, ids = _origin(self.source)
        if hasattr(whole, 'get_idx_split'):
            folds = name_folds(whole.get_idx_split())
        else:
            folds = [find_sets(whole)]
        if ids == [*range(size)]:
            return read_folds(folds, lengths)
        # A slice or a shuffled copy still has the split of the whole data set. That is
        # of no use if the slice has lost one of the sets.
        masks = [m if m is None else m[ids] for m in read_folds(folds, [size])]
        return masks if all(m is None or m.any() for m in masks) else [None] * 3


def read_collection(data: Any) -> Collection:
    """Reads a graph, a data set, or separate data sets for training and testing."""
    nested = isinstance(data, (list, tuple)) and any(
        isinstance(item, _COLLECTIONS) for item in data
    )
    if not (nested or isinstance(data, Mapping)):
        return Collection(data, _graphs(data), None)
    parts = [part for _, part in name_sets('data', data)]
    lists = [[] if part is None else _graphs(part) for part in parts]
    identities = [{*_identities(part)} for part in parts if part is not None]
    if shared := sum(map(len, identities)) - len(set().union(*identities)):
        raise ValueError(
            f"The sets in 'data' share {shared} graphs, which would leak labels. Keep "
            f'each graph in only one of them.'
        )
    role = torch.repeat_interleave(torch.tensor([len(graphs) for graphs in lists]))
    masks = [role[:, None] == i if graphs else None for i, graphs in enumerate(lists)]
    return Collection(data, [graph for graphs in lists for graph in graphs], masks)


def _graphs(data: Any) -> list[Data]:
    """Returns the graphs of one data set, and takes any batch apart."""
    if isinstance(data, (IterableDataset, list, tuple)):
        items = list(data)
    elif isinstance(data, TorchDataset):
        items = [data[i] for i in range(len(data))]  # type: ignore[arg-type]
    else:
        items = [data]
    graphs: list[Any] = []
    for item in items:
        graphs += item.to_data_list() if isinstance(item, Batch) else [item]
    for graph in graphs or [None]:
        if not isinstance(graph, Data):
            cure = "Put the features, edges and labels into 'Data(x, edge_index, y=y)'."
            if isinstance(graph, HeteroData):
                cure = "Convert it with 'to_homogeneous()'."
            elif isinstance(graph, DataLoader):
                cure = "Pass the loader's 'dataset'."
            raise ValueError(
                f"'data' must be a 'Data' object, or a data set or list of them (got "
                f'{type(graph).__name__ if graphs else "no graphs"}). {cure}'
            )
        if graph.y is None:
            raise ValueError("A graph has no 'y'. Put the labels or targets there.")
    return graphs


def _origin(data: Any) -> tuple[Any, int, list[int]]:
    """Returns the data set from which ``data`` was cut, the size of that whole data
    set, and the ids that ``data`` keeps of it."""
    if isinstance(data, Subset):
        whole, size, ids = _origin(data.dataset)
        return whole, size, [ids[i] for i in data.indices]
    if isinstance(data, Dataset):
        return data, data.len(), [int(i) for i in data.indices()]
    sized = isinstance(data, _COLLECTIONS) and hasattr(data, '__len__')
    size = len(data) if sized else 1
    return data, size, [*range(size)]


def _identities(data: Any) -> list[Any]:
    """Returns a key for each graph, which is equal where two data sets hold the very
    same graph. Equal contents do not count: many published data sets have them."""
    whole, _, ids = _origin(data)
    if isinstance(whole, (list, tuple)):
        return [id(whole[i]) for i in ids]
    if isinstance(whole, Data):
        return [id(whole)]
    # The slices of an 'InMemoryDataset' are different objects that share one storage.
    storage = vars(whole).get('_data')
    return [(id(whole if storage is None else storage), i) for i in ids]
