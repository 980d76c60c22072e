import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import graphs as G
from tests.comparison.cases import quick, ring
from torch_geometric_spectral.comparison import table
from torch_geometric_spectral.comparison.margin import deal_groups
from torch_geometric_spectral.comparison.scoring import Scorer
from torch_geometric_spectral.comparison.targets import Targets
from torch_geometric_spectral.comparison.task import Trial
from torch_geometric_spectral.comparison.training import Examples

OURS = 'SpatioSpectralConv'


def comparison(outputs, y, metric, tests=None):
    """Scores each model's outputs [seeds, rows, columns] on each seed's test rows."""
    if tests is None:
        tests = [torch.arange(len(y))] * len(outputs[OURS])
    members = torch.cat(tests).unique()
    task, groups = SimpleNamespace(targets=Targets(y, metric)), deal_groups(members)

    def run(out, rows):
        batches = [Examples(out, y[rows], rows)]
        trial = Trial([], batches, batches, None, torch.ones(1), rows)
        return Scorer(task, trial, groups).network(torch.nn.Identity(), 0)

    runs = {name: [*map(run, out, tests)] for name, out in outputs.items()}
    tested = table.Tested('node', len(tests[0]), len(members))
    return table.Comparison(runs, metric, tested)


def simulated(metric, size, seeds, gain=0.0, redrawn=False):
    """Most of a model's error at a node is the same in all seeds. With no ``gain``, the
    two models are equally good."""
    n = size * 5 if redrawn else size
    y = torch.arange(n) % 2

    def model(noise):
        error = noise * (torch.randn(n, 1) + 0.3 * torch.randn(seeds, n, 1))
        out = y[:, None] - 0.5 + error
        return out if metric == 'mae' else torch.cat([-out, out], dim=2)

    outputs = {'GCNConv': model(0.7), OURS: model(0.7 * (1 - gain))}
    tests = [torch.randperm(n)[:size] for _ in range(seeds)]
    return comparison(
        outputs, y[:, None] - 0.5 if metric == 'mae' else y, metric, tests
    )


def right_on(count, size, seeds=3):
    """The outputs of a model that gets the first ``count`` rows of class 1 right."""
    return torch.eye(2)[(torch.arange(size) < count).long()].expand(seeds, -1, -1)


def contest(size, seeds=3, **counts):
    outputs = {name: right_on(count, size, seeds) for name, count in counts.items()}
    return comparison(outputs, torch.ones(size).long(), 'accuracy')


@pytest.mark.slow
@pytest.mark.parametrize(
    'metric, size', [('accuracy', 15), ('roc_auc', 20), ('mae', 20)]
)
def test_equal_models_rarely_win_and_better_ones_mostly(metric, size):
    torch.manual_seed(0)
    equal = [simulated(metric, size, 3) for _ in range(100)]
    assert sum(result.helped for result in equal) <= 8
    # The spread over the seeds would have been fooled.
    assert sum(b.mean - a.mean > max(a.spread, b.spread) for a, b in equal) >= 15
    assert sum(simulated(metric, 300, 3, gain=0.4).helped for _ in range(10)) >= 9


def test_the_same_scores_need_enough_test_nodes():
    few, many = (contest(n, GCNConv=0.8 * n, **{OURS: 0.9 * n}) for n in (10, 1000))
    assert [row.scores for row in few] == [row.scores for row in many]
    assert not few.helped and 'on 10 test nodes' in few.verdict
    assert many.helped and 'on 1,000 test nodes' in many.verdict
    # By McNemar's test, the lead of 100 nodes has a standard error of 10 nodes.
    margin = float(many.verdict.split('margin of ')[-1][:-1])
    assert margin == pytest.approx(1.68, rel=0.3)


def test_too_little_evidence():
    for result, reason in [
        (contest(4, GCNConv=0, **{OURS: 4}), 'So little test data cannot tell'),
        (contest(99, 1, GCNConv=0, **{OURS: 99}), 'One seed cannot tell'),
    ]:
        assert not result.helped and not result.beat_gcn and reason in result.verdict


def test_the_two_questions():
    result = contest(100, GCNConv=50, APPNP=89, MLP=10, **{OURS: 90})
    assert result.beat_gcn and not result.helped
    assert 'GCNConv? Yes' in result.verdict
    assert 'without modes? Not clearly: it leads APPNP by 1.0' in result.verdict
    result = contest(100, GCNConv=95, **{OURS: 90})
    assert not result.beat_gcn and 'No: it trails GCNConv by 5.0' in result.verdict


def test_validation_data_chooses_our_model():
    result = contest(100, GCNConv=50, SpectralBrunaConv=99, **{OURS: 50})
    assert result.helped
    result[1] = result[1]._replace(validation=0)
    assert not result.helped


def test_the_members_of_a_data_sets_test_are_graphs():
    result = quick([ring() for _ in range(10)], seeds=2)
    assert 'cannot tell' in result.verdict and 'on 2 test graphs' in result.verdict


def test_a_pickled_result_opens():
    result = contest(100, GCNConv=50, **{OURS: 90})
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    result.__dict__ = {'metric': 'accuracy'}  # This is all that release 0.3 stored.
    assert str(pickle.loads(pickle.dumps(result))).splitlines()[2].split()[1] == '90.0'


def random_labels():
    data = G.lattice(10, 10)
    return data.update({'x': torch.randn(100, 4), 'y': torch.randint(2, [100])})


def two_regions():
    """A noisy feature hints at the half of a grid. Range is all that this needs."""
    y = torch.arange(256) // 128
    return G.lattice(16, 16).update({'x': y - 0.5 + 3 * torch.randn(256), 'y': y})


def far_apart():
    """Each node of a ring is labelled by a sign that only a quarter of the ring sees,
    through noise. The test graphs show no label that could be propagated."""

    def ring(label):
        x = (torch.arange(80) < 20) * (2 * label - 1) + 0.2 * torch.randn(80)
        return G.ring(80).update({'x': x, 'y': torch.full([80], label)})

    return [[ring(i % 2) for i in range(count)] for count in (6, 2, 10)]


END_TO_END = {'seeds': 3, 'epochs': 30, 'hidden_channels': 16, 'k': 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    'task, beat_gcn, helped',
    [
        (random_labels, False, False),
        (two_regions, True, False),
        (far_apart, True, True),
    ],
)
def test_the_verdict_from_end_to_end(task, beat_gcn, helped):
    torch.manual_seed(0)
    result = quick(task(), **END_TO_END)
    assert (result.beat_gcn, result.helped) == (beat_gcn, helped), result
    assert np.isfinite([row.mean for row in result]).all()
