"""One layer in place of another, untuned, in PyG's two-layer node classifier."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch_geometric.data import Data

from torch_geometric_spectral import SpatioSpectralConv, SpectralBrunaConv
from torch_geometric_spectral.comparison.training import Examples, fit, predict

from ..harness import Row, Run, count_parameters, print_table, spread
from .features import SparseFeatures
from .graphs import (
    CITATION,
    DIRECTED,
    GRAPHS,
    MASKS,
    load,
    symmetrised,
    with_few_labels,
)
from .layers import (
    GCN,
    SAGE,
    BothWays,
    Cheb,
    Dense,
    DenseAfterDropout,
    PageRank,
    propagate_labels,
)

HIDDEN, DROPOUT, WEIGHT_DECAY = 16, 0.5, 5e-4
EPOCHS, PATIENCE = 200, 10

Layer = Callable[[int, int], torch.nn.Module]


class Layers(NamedTuple):
    first: Layer
    second: Layer
    hidden: int = HIDDEN


# A model is a network, or a function of the graph and its training mask.
Model = Layers | Callable[[Data, Tensor], Tensor]


def commonest_class(data: Data, mask: Tensor) -> Tensor:
    counts = data.y[mask].bincount(minlength=int(data.y.max()) + 1)
    return counts.expand(len(mask), -1)


def label_propagation(data: Data, mask: Tensor) -> Tensor:
    return propagate_labels(
        (F.one_hot(data.y) * mask[:, None]).float(), data.edge_index
    )


def twice(layer: Callable, /, **options: object) -> Model:
    return Layers(partial(layer, **options), partial(layer, **options))


ON_UNDIRECTED = {
    'commonest class': commonest_class,
    'MLP': twice(Dense),
    'GCNConv': twice(GCN),
    'SAGEConv': twice(SAGE),
    'ChebConv, K=2': twice(Cheb, K=2),
    'ChebConv, K=3': twice(Cheb, K=3),
    'APPNP': Layers(Dense, PageRank),
    'APPNP, 64 channels': Layers(DenseAfterDropout, PageRank, 64),
    'SpectralBrunaConv': twice(SpectralBrunaConv),
    'ours, no spectral term': twice(SpatioSpectralConv, spectral=False),
    'ours': twice(SpatioSpectralConv),
}
WITH_FEW_LABELS = {'LabelPropagation': label_propagation} | {
    label: ON_UNDIRECTED[label]
    for label in [
        'commonest class',
        'GCNConv',
        'APPNP, 64 channels',
        'ours, no spectral term',
        'ours',
    ]
}
ON_DIRECTED = {
    'GCNConv': twice(GCN),
    'SAGEConv': twice(SAGE),
    'DirGNNConv of GCNConv': twice(BothWays, layer=GCN),
    'DirGNNConv of SAGEConv': twice(BothWays, layer=SAGE),
    'ours': twice(SpatioSpectralConv),
    'ours, bidirectional, no spectral term': twice(
        SpatioSpectralConv, bidirectional=True, spectral=False
    ),
    'ours, bidirectional': twice(SpatioSpectralConv, bidirectional=True),
}


class Net(torch.nn.ModuleList):
    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        (first, second), (x, *edges) = self, inputs
        hidden = F.dropout(first(x, *edges).relu(), DROPOUT, self.training)
        return second(hidden, *edges)


def train(net: Net, x: Tensor, data: Data, split: int, epochs: int) -> Tensor:
    """Returns the logits at the lowest validation loss."""
    inputs = x, data.edge_index, data.edge_weight
    rows = (data[key][:, split].nonzero()[:, 0] for key in MASKS[:2])
    known, held_out = ([Examples(inputs, data.y[part], part)] for part in rows)
    fit(net, known, held_out, epochs, weight_decay=WEIGHT_DECAY, patience=PATIENCE)
    return predict(net, [Examples(inputs, data.y)])[0]


def score(logits: Tensor, y: Tensor) -> float:
    """Accuracy, or ROC AUC for two classes."""
    if logits.size(1) == 2:
        return round(100 * roc_auc_score(y, logits[:, 1] - logits[:, 0]), 2)
    return round(100 * float((logits.argmax(dim=1) == y).double().mean()), 2)


def measure(model: Model, get_data: Callable[[], Data], quick: bool) -> Row:
    data = get_data()
    x = SparseFeatures.of(data.x) if data.num_features > HIDDEN else data.x
    classes = int(data.y.max()) + 1
    row: Row = {'validation': [], 'test': [], 'parameters': 0}
    for split in range(2 if quick else data.train_mask.size(1)):
        if not isinstance(model, Layers):
            logits = model(data, data.train_mask[:, split])
        else:
            torch.manual_seed(split)
            first, second, hidden = model
            layers = Net([first(data.num_features, hidden), second(hidden, classes)])
            logits = train(layers, x, data, split, 3 if quick else EPOCHS)
            row['parameters'] = count_parameters(layers)
        for name, key in zip(('validation', 'test'), MASKS[1:]):
            mask = data[key][:, split]
            row[name].append(score(logits[mask], data.y[mask]))
    return row


def table(run: Run, directed: bool) -> None:
    names = ['Texas', 'Telegram'] if run.quick else DIRECTED if directed else GRAPHS

    @cache
    def get_data(name: str) -> Data:
        return load(run, name) if directed else symmetrised(load(run, name))

    lines, prefix = [], 'directed' if directed else 'undirected'
    for label, model in (ON_DIRECTED if directed else ON_UNDIRECTED).items():
        rows = [
            run.row(
                f'{prefix}/{name}/{label}',
                partial(measure, model, partial(get_data, name), run.quick),
            )
            for name in names
        ]
        if all(rows):
            scores = [row['test'] for row in rows]
            means = [statistics.mean(split) for split in zip(*scores)]
            lines.append([label, *map(spread, scores), spread(means)])
    print_table(['Layer', *names, 'Mean'], lines)


def few_labels_table(run: Run) -> None:
    names = CITATION[:1] if run.quick else CITATION
    columns = [(name, count) for count in (1, 5) for name in names]

    @cache
    def get_data(name: str, count: int) -> Data:
        return with_few_labels(symmetrised(load(run, name)), count)

    lines = []
    for label, model in WITH_FEW_LABELS.items():
        rows = [
            run.row(
                f'{count} a class/{name}/{label}',
                partial(measure, model, partial(get_data, name, count), run.quick),
            )
            for name, count in columns
        ]
        if all(rows):
            lines.append([label, *(spread(row['test']) for row in rows)])
    print_table(['Layer', *(f'{name}, {count}' for name, count in columns)], lines)


def main(run: Run) -> None:
    torch.set_flush_denormal(True)  # Weight decay makes them, and they are slow.
    few_labels_table(run)
    table(run, directed=False)
    table(run, directed=True)


if __name__ == '__main__':
    main(Run('swap', __doc__))
