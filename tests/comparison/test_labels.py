import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import metrics

from tests import graphs as G
from tests.comparison.cases import NAN, quick, ring
from torch_geometric_spectral.comparison.task import read_task

CLASSES = np.arange(30) % 3
HOLES = np.arange(30) < 4
TAGS = (np.arange(30)[:, None] >> np.arange(3)) % 2


def read(y, metric=None):
    return read_task(ring(y=y), metric, 'edge_weight').targets


def named(names, missing):
    return [missing if hole else names[c] for c, hole in zip(CLASSES, HOLES)]


class Frame:
    """Like a data frame, this converts to an array, but is not indexed by row."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


@pytest.mark.parametrize(
    'y',
    [
        named([0, 1, 2], -1),
        named([1, 2, 3], -100),
        named([-2, -1, 5], None),
        named('abc', None),
        named('abc', NAN),
        np.array(named('abc', '')),
        Frame([[name] for name in named('abc', None)]),
        np.ma.array(CLASSES, mask=HOLES),
        np.where(HOLES[:, None], NAN, np.eye(3)[CLASSES]),
        np.where(HOLES[:, None], -1, np.eye(3, dtype=int)[CLASSES]),
    ],
)
def test_classes_with_missing_labels(y):
    targets = read(y)
    assert targets.y.tolist() == named([0, 1, 2], -1) and targets.metric == 'accuracy'
    assert 'left out: 4 of 30' in targets.notes[0]


def test_negative_classes():
    ids = torch.arange(30)
    assert read(ids % 5 - 2).y.tolist() == (ids % 5).tolist()
    assert read(ids % 2 * 2.0 - 1).y.tolist() == (ids % 2).tolist()
    table = str(quick(ring(y=ids % 3 - 1)))
    assert '10 of 30. A label of -1 counts as missing. If it is a class, add 1' in table


def test_several_binary_labels():
    for y in (
        2 * TAGS - 1,
        2.0 * TAGS - 1,
        Frame(TAGS > 0),
        scipy.sparse.csr_array(TAGS),
    ):
        assert read(y).y.tolist() == TAGS.tolist() and read(y).metric == 'roc_auc'
    holes = np.eye(30, 3, dtype=bool)
    for mark in -1, -1.0, NAN, None:
        targets = read(np.where(holes, mark, TAGS))
        np.testing.assert_equal(targets.y.numpy(), np.where(holes, NAN, TAGS))
        assert '3 of 90' in targets.notes[0]


def test_graphs_with_names_and_features_in_a_frame():
    labels = ['toxic', 'safe', NAN, 'safe', 'safe']
    graphs = [G.path(2).update({'x': Frame([[True], [2.5]]), 'y': y}) for y in labels]
    task = read_task(graphs, 'f1', 'edge_weight')
    assert task.targets.y.tolist() == [1, 0, -1, 0, 0] and task.targets.positive == 1
    assert task.graphs[0].x.tolist() == [[1], [2.5]]
    rare = read(['fraud'] * 5 + ['sound'] * 25, 'f1')
    assert rare.positive == 0 and "'fraud'" in rare.notes[0]
    assert rare.score(
        torch.tensor([[1.0, 0]]).expand(30, 2), rare.y, 1
    ) == pytest.approx(100 * 2 / 7)


@pytest.mark.parametrize(
    'attributes, metric, message',
    [
        ({'y': ['a', 1] * 15}, None, 'mixes text and numbers'),
        ({'y': ['a', 'b'] * 15}, 'mae', 'holds text'),
        ({'y': [['a', 'b']] * 30}, None, 'holds text'),
        ({'y': [[0], [0, 1]] * 15}, None, 'differ in length'),
        ({'y': [{0}, {1}] * 15}, None, 'type set'),
        ({'y': TAGS * 2}, None, 'one column at a time'),
        ({'y': [None] * 30}, None, 'only missing'),
        ({'y': [-1, 0] * 15}, None, 'two classes.*add 1'),
        ({'y': [0] * 29 + [1]}, 'average_precision', 'one class alone'),
        ({'x': [[1.0, 'red']] * 30}, None, "'x' holds text"),
    ],
)
def test_the_true_reason(attributes, metric, message):
    with pytest.raises(ValueError, match=message):
        quick(ring(**attributes), metric=metric)


@pytest.mark.parametrize(
    'rare, chosen, metric',
    [
        (6, None, 'roc_auc'),
        (9, None, 'accuracy'),
        (6, 'accuracy', 'accuracy'),
        (1, None, 'accuracy'),  # The validation set has no rare node.
    ],
)
def test_the_default_metric_under_imbalance(rare, chosen, metric):
    result = quick(ring(y=torch.arange(30) < rare), metric=chosen, epochs=1)
    assert result.metric == metric
    assert ('One class holds 80%' in str(result)) == (metric == 'roc_auc')


@pytest.mark.parametrize('y', [CLASSES, CLASSES % 2, TAGS])
def test_the_metrics_against_scikit_learn(y):
    width = 3 if y.ndim == 2 else y.max() + 1
    # Many rows are equal, so there are ties.
    out = torch.randn(7, width, generator=torch.Generator().manual_seed(0))
    out = out[torch.arange(30) % 7].double()
    ranks, choice, columns = out, out > 0, y
    if y.ndim == 1:
        ranks, choice, columns = out.softmax(1), out.argmax(1), np.eye(width)[y]
    if width == 2:
        ranks, columns = ranks[:, 1], y
    expected = {
        'accuracy': np.mean(choice.numpy() == y),
        'roc_auc': metrics.roc_auc_score(columns, ranks),
        'average_precision': metrics.average_precision_score(columns, ranks),
        'f1': metrics.f1_score(y, choice, average='binary' if width == 2 else 'macro'),
    }
    for metric, value in expected.items():
        targets = read(y, metric)
        assert targets.score(out, targets.y, 1) == pytest.approx(100 * value)


def test_missing_labels_are_not_scored():
    y, out = torch.tensor([[1, NAN], [0, 1]]), torch.tensor([[3.0, 9], [2, 5]])
    assert read(TAGS, 'mae').score(out, y, torch.tensor([1, 2])) == 4
    assert read(TAGS, 'accuracy').score(out, y, 1) == pytest.approx(200 / 3)
    assert read(TAGS, 'f1').score(out, y, 1) == pytest.approx(100 * (2 / 3 + 1) / 2)
