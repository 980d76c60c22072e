import pytest
import torch
from torch.utils.data import random_split
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader

from tests import graphs as G
from tests.comparison.cases import parts, quick, ring, scores
from torch_geometric_spectral.comparison.splits import MASKS

IDS = {'train': [*range(4, 10)], 'valid': [0, 1], 'test': [2, 3]}
SETS = [set(ids) for ids in IDS.values()]


def node_sets(data, seed=0, split=None):
    return [set(part[0].rows.tolist()) for part in parts(data, seed, split)]


def paths():
    """Graph i has i + 2 nodes."""
    return [G.path(i + 2).update({'y': torch.tensor([i % 2])}) for i in range(10)]


def stored(**attributes):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(paths())
    vars(dataset).update(attributes)
    return dataset


def graph_sets(data, seed=0, split=None):
    return [
        {size - 2 for batch in part for size in batch.input.ptr.diff().tolist()}
        for part in parts(data, seed, split)
    ]


def test_splits_are_kept_or_drawn():
    ids = torch.arange(30)
    drawn = node_sets(ring(y=torch.where(ids < 20, ids // 10, -1)))
    assert [len(s) for s in drawn] == [12, 4, 4] and set.union(*drawn) == {*range(20)}
    assert [sum(i < 10 for i in s) for s in drawn] == [6, 2, 2]

    columns = torch.stack([ids % 3, (ids + 1) % 3], dim=1)
    data = ring(**{name: columns == i for i, name in enumerate(MASKS)})
    assert [min(s) for s in node_sets(data, 3)] == [2, 0, 1]

    train, val, test = node_sets(ring(train_mask=ids[:20], test_mask=(ids >= 20).int()))
    assert test == {*range(20, 30)} and len(val) == 5 and train == {*range(20)} - val
    assert [len(s) for s in node_sets(KarateClub())] == [4, 15, 15]

    left_over = node_sets(ring(train_mask=ids < 23, test_mask=ids > 23))
    assert [len(s) for s in left_over] == [18, 6, 6]
    named = ring(train_idx=ids[:2], valid_mask=ids // 2 == 1, test_index=ids[4:7])
    assert node_sets(named) == [{0, 1}, {2, 3}, {4, 5, 6}]


def test_graphs_are_split_whole_and_scaled_by_the_training_set():
    graphs = [
        G.path(n).update({'x': torch.full([n], 1.0 * n), 'y': n % 2})
        for n in range(2, 22)
    ]
    train, val, test = (
        [g for b in p for g in b.input.to_data_list()] for p in parts(graphs)
    )
    assert [len(train), len(val), len(test)] == [12, 4, 4]
    assert sorted(g.num_nodes for g in train + val + test) == [*range(2, 22)]
    assert torch.cat([g.x for g in train]).mean().abs() < 1e-6
    assert scores(graphs)[0] == [50]


def test_the_argument_splits_nodes():
    assert node_sets(ring(train_mask=[0]), split=IDS) == SETS
    masks = [torch.isin(torch.arange(30), torch.tensor(ids)) for ids in IDS.values()]
    assert node_sets(ring(), split=masks) == SETS
    rows = {
        f'{n}_masks': torch.stack([m, m.roll(1)]).numpy() for n, m in zip(IDS, masks)
    }
    assert node_sets(ring(**rows)) == SETS and node_sets(ring(**rows), 1)[1] == {1, 2}
    drawn = random_split(torch.arange(10, 30), [10, 5, 5])
    expected = [{10 + i for i in part.indices} for part in drawn]
    assert node_sets(ring(), split=drawn) == expected


def test_each_form_of_a_data_sets_split():
    graphs, dataset = paths(), stored()
    lists = [[graphs[i] for i in ids] for ids in IDS.values()]
    slices = [dataset[ids] for ids in IDS.values()]
    flagged = [
        graph.update({name: i in ids for name, ids in zip(MASKS, SETS)})
        for i, graph in enumerate(paths())
    ]
    for data, split in [
        (graphs, IDS),
        (graphs, lists),
        (dataset.shuffle(), slices),
        (lists, None),
        (dict(zip(IDS, slices)), None),
        (dict(zip(IDS, map(Batch.from_data_list, lists))), None),
        (flagged, None),
        (stored(get_idx_split=lambda: IDS), None),
        (stored(get_idx_split=lambda: IDS).shuffle(), None),
        (stored(**{f'{name}_idx': ids for name, ids in IDS.items()}), None),
    ]:
        assert graph_sets(data, split=split) == SETS
    folds = [IDS, IDS | {'valid': [2, 3], 'test': [0, 1]}]
    assert [graph_sets(graphs, seed, folds)[2] for seed in (1, 2)] == [{0, 1}, {2, 3}]
    only_training = stored(get_idx_split=lambda: IDS)[4:]
    assert [len(s) for s in graph_sets(only_training)] == [4, 1, 1]


def test_random_split():
    dataset = stored()
    rest, test = random_split(dataset, [8, 2])
    train, val = random_split(rest, [6, 2])
    expected = [{graph.num_nodes - 2 for graph in part} for part in (train, val, test)]
    assert graph_sets([train, val, test]) == expected
    assert graph_sets(dataset, split=[train, val, test]) == expected
    assert graph_sets([rest, test])[2] == expected[2]
    assert 'given split was used, and each seed drew its val' in str(
        quick([rest, test])
    )
    assert len(set.union(*graph_sets(rest))) == 8


def test_masks_on_the_nodes_of_several_graphs():
    masks = {name: torch.arange(30) % 3 == i for i, name in enumerate(MASKS)}
    expected = [{*range(i, 60, 3)} for i in range(3)]
    assert node_sets([ring(**masks), ring(**masks)]) == expected
    later = Batch.from_data_list([ring(), ring()])
    later.train_mask, later.val_mask = (masks[name].repeat(2) for name in MASKS[:2])
    assert node_sets(later) == expected


@pytest.mark.parametrize(
    'make, split, message',
    [
        (lambda d: [d[:6], d[5:8], d[8:]], None, 'share 1 graphs'),
        (lambda d: {'train': (g := ring()), 'test': g}, None, 'leak'),
        (lambda d: [[ring(train_mask=[0, 5])], [ring()]], None, 'masks would be'),
        (lambda d: [d[:6], d[6:]], IDS, 'would be ignored'),
        (lambda d: random_split(d, [4, 2, 2, 2]), None, 'must list a training'),
        (lambda d: [DataLoader(d[:6]), DataLoader(d[6:])], None, "loader's 'dataset'"),
        (lambda d: d, IDS | {'test': [3, 4]}, 'leak'),
        (lambda d: d, IDS | {'test': [10]}, 'ids below 10'),
        (lambda d: d, IDS | {'holdout': [1]}, 'holdout'),
        (lambda d: d, [IDS, {'train': [1, 2]}], 'same keys'),
        (lambda d: d, [paths()[:5], paths()[5:]], 'cannot be found'),
    ],
)
def test_bad_splits(make, split, message):
    with pytest.raises(ValueError, match=message):
        quick(make(stored()), split=split)
