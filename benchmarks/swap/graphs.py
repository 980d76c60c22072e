"""The nine graphs, each with ten splits."""

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import Actor, HeterophilousGraphDataset, Planetoid, WebKB
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import scatter, to_undirected

from ..harness import Run

CITATION = 'Cora', 'CiteSeer', 'PubMed'
DIRECTED = 'Actor', 'Texas', 'Chameleon', 'Squirrel', 'Telegram'
GRAPHS = *CITATION, 'Minesweeper', *DIRECTED
SPLITS, DRAWS = 10, 5
MASKS = 'train_mask', 'val_mask', 'test_mask'


def load(run: Run, name: str) -> Data:
    """The graph as it is published. Its masks have shape ``[N, SPLITS]``."""
    if name == 'Telegram':
        return _telegram(run)
    if name in CITATION:
        data = Planetoid(run.pyg_root('Planetoid', name), name)[0]
        for key in MASKS:
            data[key] = data[key][:, None].expand(-1, SPLITS)
    elif name == 'Minesweeper':
        root = run.pyg_root('Heterophilous', 'minesweeper')
        data = HeterophilousGraphDataset(root, name)[0]
    elif name == 'Actor':
        data = Actor(run.pyg_root('Actor', ''))[0]
    elif name == 'Texas':
        data = WebKB(run.pyg_root('WebKB', 'texas'), name)[0]
    else:
        data = _wikipedia(run, name)
    return NormalizeFeatures()(data)


def symmetrised(data: Data) -> Data:
    """An edge in either direction counts once. Weights become (W + W') / 2."""
    half = None if data.edge_weight is None else data.edge_weight / 2
    edge_index, edge_weight = to_undirected(data.edge_index, half, data.num_nodes)
    return data.clone().update({'edge_index': edge_index, 'edge_weight': edge_weight})


def with_few_labels(data: Data, per_class: int) -> Data:
    """Draws so many training nodes of each class, for each of ``DRAWS`` splits. The
    validation and test nodes stay as they are, and are never drawn."""
    masks = {key: data[key][:, :DRAWS] for key in MASKS[1:]}
    free = ~(masks['val_mask'] | masks['test_mask'])
    train = torch.zeros_like(free)
    for draw in range(DRAWS):
        generator = torch.Generator().manual_seed(draw)
        order = torch.randperm(len(free), generator=generator)
        order = order[free[order, draw]]
        for label in data.y.unique():
            train[order[data.y[order] == label][:per_class], draw] = True
    return data.clone().update({'train_mask': train, **masks})


def _arrays(run: Run, name: str) -> dict[str, torch.Tensor]:
    arrays = np.load(run.file(f'nodes/{name}.npz'))
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _wikipedia(run: Run, name: str) -> Data:
    arrays = _arrays(run, f'{name.lower()}_filtered_directed')
    return Data(
        x=arrays['node_features'].float(),
        edge_index=arrays['edges'].long().T.contiguous(),
        y=arrays['node_labels'].long(),
        **{key: arrays[f'{key}s'].T for key in MASKS},
    )


def _telegram(run: Run) -> Data:
    """It has no features or splits: we use log strengths, and draw 60/20/20."""
    arrays = _arrays(run, 'telegram')
    edge_index, y = arrays['edges'].long().T.contiguous(), arrays['node_labels'].long()
    n, weight = len(y), arrays['edge_weight'].float()
    strengths = [scatter(weight, ends, dim_size=n) for ends in edge_index]
    generators = [torch.Generator().manual_seed(seed) for seed in range(SPLITS)]
    fifth = torch.stack(
        [torch.randperm(n, generator=g) * 5 // n for g in generators], 1
    )
    return Data(
        x=torch.stack(strengths, dim=1).log1p(),
        edge_index=edge_index,
        edge_weight=weight,
        y=y,
        **dict(zip(MASKS, [fifth < 3, fifth == 3, fifth == 4])),
    )
