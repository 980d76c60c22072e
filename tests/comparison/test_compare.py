import io
import random
import sys

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from tests import graphs as G
from tests.comparison.cases import NAN, quick, ring, scores
from tests.standin import StandIn
from torch_geometric_spectral import compare
from torch_geometric_spectral.comparison.training import Examples, fit, predict


@pytest.mark.parametrize('progress', [False, True])
def test_a_terminal_gets_a_progress_bar(progress, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, 'stderr', terminal)
    compare(ring(), seeds=1, epochs=1, k=4, progress=progress)
    assert ('epoch' in terminal.getvalue()) == progress


@pytest.mark.parametrize('name', ['x', 'y'])
def test_complex_numbers_are_refused(name):
    values = torch.randn(30, 1, dtype=torch.cfloat)
    with pytest.raises(ValueError, match=f"'{name}' is complex.*view_as_real"):
        quick(ring(**{name: values}))
    columns = torch.view_as_real(values).flatten(1)
    by_hand = torch.cat([values.real, values.imag], dim=1)
    assert scores(ring(**{name: columns})) == scores(ring(**{name: by_hand}))


def test_the_table_repeats_and_nothing_else_changes(capsys):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    data = ring()
    before, kept = states(), data.clone()
    result = compare(data, seeds=2, epochs=2, k=4)
    assert states() == before and G.same(
        *({**d.to_dict(), 'num_nodes': d.y} for d in (data, kept))
    )
    assert capsys.readouterr().err == ''
    assert [row.parameters for row in result[:3]] == [0, 227, 227]
    assert result[0].mean == pytest.approx(100 / 3) and len(result) == 9
    assert result[1].spread == pytest.approx(np.std(result[1].scores, ddof=1))
    lines = str(result).splitlines()
    assert lines[1].split() == ['Trivial', '33.3', '±', '0.0', '0', '0.0']
    assert lines[-1] == result.verdict
    random.random(), torch.rand(1)
    with torch.inference_mode():
        again = scores(data, hidden_channels=32)
    assert again == [row.scores[:1] for row in result]


def test_messy_input_scores_as_clean_input():
    clean = ring()
    messy = ring(
        x=(clean.x.double() * 1e6 + 1e9).numpy(),
        y=(clean.y[:, None] * 7 + 1).to(torch.uint8),
        edge_index=torch.cat([clean.edge_index[:, :30], torch.zeros(2, 1).long()], 1),
    )
    assert scores([messy]) == scores(clean) == scores(ring(y=torch.eye(3)[clean.y]))


def test_the_other_kinds_of_target():
    def dataset(label):
        return [G.ring(n).update({'y': label(n)}) for n in range(3, 23)]

    on_nodes = quick(dataset(lambda n: torch.arange(n) % 3 - 1))
    assert on_nodes.metric == 'accuracy' and 45 < on_nodes[0].mean <= 60
    several = quick(
        dataset(lambda n: torch.tensor([[n % 2, n > 12, NAN]])), num_layers=1
    )
    assert several.metric == 'roc_auc' and several[0].mean == 50
    near, far = (
        scores(dataset(lambda n, a=a: torch.tensor(a * (n + 1e6), dtype=torch.float64)))
        for a in (1, 1000)
    )
    assert np.allclose(np.array(near) * 1000, far) and 2 < near[0][0] < 10


def test_data_on_a_device():
    expected = scores(ring(), epochs=1, metric='mae')
    with StandIn():
        data = ring().to('cuda')
        assert np.allclose(scores(data, epochs=1, metric='mae'), expected)


def test_training_ends_at_the_lowest_validation_loss():
    model, x, seen = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1), []
    model.weight.data.zero_()
    options = {'criterion': torch.nn.functional.l1_loss, 'halve': True, 'patience': 2}
    train, val = [Examples(x, 9 * x)], [Examples(x, 0.115 * x)]
    best = fit(model, train, val, 20, after_epoch=lambda: seen.append(1), **options)
    assert best.epoch == 13 and len(seen) == 14  # Ten steps of 0.01, then of 0.005.
    assert predict(model, val)[0].item() == pytest.approx(0.115, abs=1e-5)


@pytest.mark.parametrize(
    'data, options, message',
    [
        (HeteroData(), {}, 'to_homogeneous'),
        ([], {}, 'no graphs'),
        (G.ring(5), {}, "no 'y'"),
        (ring(y=torch.tensor([1])), {}, 'label for each node'),
        (ring(y=torch.arange(30)), {}, "metric='mae'"),
        (ring(y=torch.rand(30)), {'metric': 'accuracy'}, "metric='mae'"),
        (ring(y=torch.arange(30.0) % 3), {}, 'may be classes'),
        (ring(y=torch.tensor([0, 1, -100.0] * 10)), {}, 'may be classes'),
        (ring(y=torch.eye(4)[torch.arange(30) % 4, :3]), {}, 'rows of zeros'),
        (ring(y=torch.zeros(30)), {}, 'two classes'),
        (ring(x=torch.full([30, 1], NAN)), {}, 'finite'),
        (ring(edge_attr=torch.rand(60)), {}, 'weight_attr'),
        (ring(train_mask=[0, 1, 2], val_mask=[2, 3]), {}, 'leak'),
        (ring(train_mask=torch.zeros(30).bool()), {}, 'empty mask'),
        (ring(train_mask=torch.ones(7).bool()), {}, r'shape \[30\]'),
        ([ring(), ring(x=torch.ones(30, 2))], {}, 'from 2 to 3 columns'),
        ([ring(train_mask=torch.ones(30)), ring()], {}, 'do not match'),
        (ring(), {'metric': 'f2'}, 'one of'),
        (ring(), {'hidden_channels': 10**6}, 'limit'),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        quick(data, **options)


def test_the_normalization_reaches_the_models_with_modes_alone():
    data = ring()
    hub = torch.stack([torch.zeros(8).long(), torch.arange(5, 13)])
    data.edge_index = torch.cat([data.edge_index, hub, hub.flip(0)], dim=1)
    data.y = torch.randn(data.num_nodes)
    pairs = zip(quick(data), quick(data, normalization=None))
    changed = {a.name for a, b in pairs if a.scores != b.scores}
    assert changed == {'SpectralBrunaConv', 'SpatioSpectralConv'}
    with pytest.raises(ValueError, match="must be 'sym' or None"):
        quick(data, normalization='rw')
