"""Runs the Python blocks of the pages on pooling and on classifying."""

from pathlib import Path

import pytest

from tests.pages import run


def test_pooling():
    names = run('docs/pooling.md')
    assert (names['half'].num_nodes, names['quarter'].num_nodes) == (17, 9)
    assert (names['smoothed'] == names['data'].y).float().mean() > 0.8


@pytest.mark.slow
def test_nodes():
    names = run('docs/tutorials/nodes.md')
    error, result = names['error'], names['result']
    assert result.helped and result.beat_gcn
    rivals = [row.mean for row in result if row.name in ('GCNConv', 'APPNP')]
    assert len(rivals) == 2 and error < min(rivals) / 3
    assert error < names['by_meters'][4] / 1.5
    assert Path('nodes.png').exists()


@pytest.mark.slow
def test_graphs():
    assert run('docs/tutorials/graphs.md')['accuracy'] > 0.75
    assert Path('graphs.png').exists()
