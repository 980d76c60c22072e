"""Runs the Python blocks of the pages on pooling and on classifying."""

from pathlib import Path

import pytest
import torch
from torch_geometric.nn import LabelPropagation
from torch_geometric.utils import to_dense_adj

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
    assert Path('nodes.png').exists()

    # Label propagation holds the metered nodes at their angles, and averages the rest.
    truth, adjacency = names['angle'][40:, :, 0].T, to_dense_adj(names['edge_index'])[0]
    walk = (adjacency / adjacency.sum(dim=1, keepdim=True)).to_sparse_csr()
    # Each of the 20 states has meters on 16 random nodes.
    metered = torch.rand(240, 20).argsort(dim=0) < 16
    spread = LabelPropagation(num_layers=2000, alpha=1)(
        truth * metered, walk, post_step=lambda out: truth.where(metered, out)
    )
    assert (spread - truth).abs().mean() == pytest.approx(0.1, abs=0.025)


@pytest.mark.slow
def test_graphs():
    assert run('docs/tutorials/graphs.md')['accuracy'] > 0.75
    assert Path('graphs.png').exists()
