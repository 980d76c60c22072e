"""Reads one graph or a data set, and makes the batches that all models share."""

import copy
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import add_self_loops, scatter

from ..inputs.graph import undirected_graph
from ..inputs.store import read_graph
from .arrays import as_rows, has_text, read_array
from .collection import read_collection
from .labels import read_targets
from .propagation import normalised_adjacency
from .splits import Masks, Split, draw_split
from .targets import Targets
from .training import Examples

_LARGEST_DEGREE = 63  # All degrees from this one upwards share a one-hot feature.
# Features with a smaller share of non-zero entries, such as a bag of words, are
# multiplied faster as a sparse matrix.
_SPARSE = 0.05
# If one class has a larger share of the labels, most models come close to always
# answering it, and accuracy hardly tells them apart.
_DOMINANT = 0.75


class Trial(NamedTuple):
    """What one seed trains on and is scored on."""

    train: list[Examples]
    validation: list[Examples]
    test: list[Examples]
    trivial: Tensor  # The best constant output, which is scored as a baseline.
    unit: Tensor  # Each column of the targets has been divided by this.
    members: Tensor  # For each test row, the node or graph that was dealt to the set.


class Task(NamedTuple):
    """The user's data, checked and copied, before it is split."""

    graphs: list[Data]  # Undirected copies, with only x, edges and weights.
    targets: Targets
    owner: Tensor  # The graph of each row of the targets.
    on_nodes: bool  # Whether the targets have a row for each node, or for each graph.
    masks: Masks  # The user's training, validation and test masks.

    def split(self, seed: int) -> Split:
        """Returns the sets of one seed, which is to have seeded torch. One graph is
        split by node, and several are split by graph."""
        y, labelled, n = self.targets.y, self.targets.labelled(), len(self.graphs)
        if n > 1 and self.on_nodes:
            any_label = self.owner[labelled].bincount(minlength=n) > 0
            return draw_split(self.masks, any_label, torch.zeros(n), seed)
        # Splits keep the classes in proportion. Other targets count as a single class.
        classes = y if y.dim() == 1 else torch.zeros(len(y))
        return draw_split(self.masks, labelled, classes, seed)

    def rows(self, members: Tensor) -> Tensor:
        """Returns the labelled rows of the targets that belong to one of the sets."""
        if len(self.graphs) == 1 or not self.on_nodes:
            return members
        return (torch.isin(self.owner, members) & self.targets.labelled()).nonzero()[
            :, 0
        ]

    def with_metric(self, splits: list[Split], chosen: bool) -> 'Task':
        """Returns the task with a metric that can score all of these splits. Unless the
        user has ``chosen`` the metric, a dominant class makes it ROC AUC."""

        def can_score(targets: Targets) -> bool:
            held_out = (targets.y[self.rows(ids)] for s in splits for ids in s[1:])
            out, unit = torch.zeros(1, targets.width), torch.ones(1)
            scores = (targets.score(out.expand(len(y), -1), y, unit) for y in held_out)
            return not any(map(math.isnan, scores))

        targets, y = self.targets, self.targets.y
        if not chosen and y.dim() == 1:
            share = float(y[y >= 0].bincount().max() / (y >= 0).sum())
            note = (
                f'One class holds {share:.0%} of the labels, so ROC AUC is the metric.'
            )
            ranked = targets._replace(metric='roc_auc', notes=(*targets.notes, note))
            if share > _DOMINANT and can_score(ranked):
                return self._replace(targets=ranked)
        if not can_score(targets):
            raise ValueError(
                f'A validation or test set holds one class alone, so it cannot be '
                f'scored by {targets.metric!r}. Give more labels, or set '
                f"metric='accuracy'."
            )
        return self

    def trial(self, seed: int, batch_size: int, device: torch.device) -> Trial:
        """Returns the batches of one seed. Only the training set decides how the data
        is standardised."""
        one_graph, labelled = len(self.graphs) == 1, self.targets.labelled()
        split = self.split(seed)
        known = self.rows(split.train)
        y, unit = self.targets.standardised(known)
        seen = [0] if one_graph else split.train.tolist()
        shift, scale = _standardisation(torch.cat([self.graphs[i].x for i in seen]))

        def collate(ids: list[int]) -> Data:
            batch = Batch.from_data_list([self.graphs[i] for i in ids])
            batch.x = ((batch.x - shift) / scale).float()
            if self.on_nodes:
                batch.normalised = normalised_adjacency(batch)  # APPNP needs this.
            return batch.to(device)

        if one_graph:
            graph = collate([0])
            x = graph.x
            if device.type == 'cpu' and is_sparse(x):
                with warnings.catch_warnings():
                    warnings.filterwarnings('ignore', 'Sparse CSR')
                    graph.x = x.to_sparse_csr()
            parts = [[Examples(graph, y[i].to(device), i.to(device))] for i in split]
            members = split.test
        else:
            # For each graph, this lists its rows of the targets.
            counts = self.owner.bincount(minlength=len(self.graphs))
            rows = torch.arange(len(y)).split(counts.tolist())

            def examples(ids: list[int]) -> Examples:
                own = torch.cat([rows[i] for i in ids])
                kept = labelled[own].nonzero()[:, 0]
                return Examples(collate(ids), y[own[kept]].to(device), kept.to(device))

            chunks = [*_chunks(split, batch_size)]
            parts = [[*map(examples, batches)] for batches in chunks]
            tested = torch.cat([rows[i] for ids in chunks[2] for i in ids])
            members = self.owner[tested[labelled[tested]]]
        trivial = self.targets.trivial(known)
        return Trial(parts[0], parts[1], parts[2], trivial, unit, members)


def is_sparse(x: Tensor) -> bool:
    return bool(x.count_nonzero() < _SPARSE * x.numel())


def _chunks(split: Split, batch_size: int) -> Iterable[list[list[int]]]:
    """Yields the ids of each of the three sets, shuffled and cut into even batches."""
    for ids in split:
        count = math.ceil(len(ids) / batch_size)
        yield [c.tolist() for c in ids[torch.randperm(len(ids))].tensor_split(count)]


def _standardisation(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the shift and the scale that standardise each column. A column that is
    constant or mostly zero, such as a word's count, is only divided by its largest
    absolute value, which keeps its zeros."""
    deviation, mean = torch.std_mean(x, dim=0, correction=0)
    largest = x.abs().amax(dim=0)
    dense = ((x != 0).sum(dim=0) > len(x) / 2) & (x != x[:1]).any(dim=0)
    return mean * dense, deviation.where(dense, largest.where(largest > 0, 1))


def read_task(
    data: Any, metric: Any, weight_attr: Optional[str], split: Any = None
) -> Task:
    """Returns the task that the arguments of ``compare`` describe, or refuses them."""
    collection = read_collection(data)
    graphs = [_plain(item, weight_attr) for item in collection.graphs]
    sizes = [graph.num_nodes for graph in graphs]
    labels = [as_rows(read_array('y', item.y)) for item in collection.graphs]
    on_nodes = [len(y) for y in labels] == sizes
    if len(graphs) == 1 and not on_nodes:
        raise ValueError(
            f"'y' has {len(labels[0])} rows, but the graph has {sizes[0]} nodes. Give "
            f'a label for each node, or pass a data set of graphs.'
        )
    if not on_nodes:
        labels = [y.reshape(1, -1) for y in labels]
    for name, arrays in ('x', [graph.x for graph in graphs]), ('y', labels):
        if len(widths := {array.shape[1] for array in arrays}) > 1:
            raise ValueError(
                f"'{name}' has from {min(widths)} to {max(widths)} columns. Give every "
                f'graph the same number.'
            )
    targets = read_targets(np.concatenate(labels), metric)
    masks = collection.masks(split, sizes, on_nodes)
    rows = [len(y) for y in labels]
    if len(graphs) > 1 and any(m is not None and len(m) != len(graphs) for m in masks):
        # The masks split the nodes, so the graphs become the components of one graph.
        union = Batch.from_data_list(graphs)
        graphs = [Data(union.x, union.edge_index, edge_weight=union.edge_weight)]
        rows = [sum(rows)]
    owner = torch.repeat_interleave(torch.tensor(rows))
    return Task(graphs, targets, owner, on_nodes, masks)


def _plain(data: Data, weight_attr: Optional[str]) -> Data:
    """Returns an undirected copy of a graph, with only its edges, its weights and dense
    features. Without ``x``, the features are the one-hot degrees."""
    if data.x is not None:
        data = copy.copy(data)
        data.x = _features(data.x)  # PyG cannot count the rows of a data frame.
    edge_index, weight, n = read_graph(data, weight_attr)
    detached = None if weight is None else weight.detach()
    graph = undirected_graph(edge_index, detached, n, symmetrize=True)
    edge_index, x = graph.edge_index(), data.x
    if x is None:
        degree = edge_index[0].bincount(minlength=n).clamp(max=_LARGEST_DEGREE)
        x = F.one_hot(degree, _LARGEST_DEGREE + 1).float()
    if len(x) != n or not x.isfinite().all():
        raise ValueError(
            f"'x' must hold finite features for each of the {n} nodes (its shape is "
            f"{list(x.shape)}). Fill in missing values, for example by 'nan_to_num'."
        )
    # Without weights, each edge gets 1, whether it is listed in one direction or both.
    weight = (
        torch.ones(len(graph.row)) if weight is None else torch.tensor(graph.weight)
    )
    edge_index, weight = _without_unit(edge_index, weight, n)
    return Data(x.unsqueeze(-1).flatten(1), edge_index, edge_weight=weight)


def _features(value: Any) -> Tensor:
    """Returns ``x`` as dense floats, on the host."""
    if has_text(x := np.atleast_1d(read_array('x', value))):
        raise ValueError(
            "'x' holds text. Drop those columns, or encode them as numbers, for "
            "example by 'pandas.get_dummies'."
        )
    wide = x.dtype in (np.float64, object)
    return torch.from_numpy(np.array(x, np.float64 if wide else np.float32, order='C'))


def _without_unit(edge_index: Tensor, weight: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Returns edges and weights that do not depend on the unit of the weights.

    The modes do not depend on it. But ``GCNConv`` and its like add self-loops of weight
    1, which drown light edges and vanish beside heavy ones. So each node gets a loop as
    heavy as the mean of its own edges, which those layers keep and the modes ignore.
    The mean weight of the graph becomes 1, for the sums of GIN.
    """
    if len(weight):
        weight = weight / weight.max()  # After this, their sum cannot overflow.
        weight = (weight / weight.mean()).float()
    loops = scatter(weight.float(), edge_index[0], dim_size=n, reduce='mean')
    edge_index, _ = add_self_loops(edge_index, num_nodes=n)
    return edge_index, torch.cat([weight.float(), loops.where(loops > 0, 1)])
