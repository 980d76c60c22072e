"""Runs the Python blocks of each page, in order, and follows its links."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch_geometric.data import Batch

from tests import graphs as G
from tests import meshes as M
from tests.pages import ROOT, run
from torch_geometric_spectral import basis_cache

PAGES = sorted([*ROOT.glob('*.md'), *ROOT.glob('docs/**/*.md')])


@pytest.mark.slow
def test_the_readme(capsys):
    names = run('README.md')
    assert names['data'].x.shape == (9, 8) and names['data'].x.isfinite().all()
    assert 'GCNConv' in capsys.readouterr().out


def test_choosing():
    names = run('docs/choosing.md')
    assert 0.5 < names['energy'][-1] <= 1 and names['gains'].shape == (16, 34, 4)


def test_the_equations():
    names = run('docs/equations.md')
    assert (
        names['by_hand'] - names['conv'](names['x'], names['edges'])
    ).abs().max() < 1e-5


def test_the_pipeline_page():
    from torch_geometric.datasets import KarateClub
    from torch_geometric.graphgym.models.layer import GeneralLayer, LayerConfig

    conv = run('docs/pyg.md')['GCNConv'](1, 4)
    graphs = [G.tree(n).update({'x': torch.ones(n, 1)}) for n in (7, 9, 20)]
    for order in (graphs, graphs[::-1]):
        batch = Batch.from_data_list(order)
        assert conv(batch.x, batch.edge_index).shape == (36, 4)
    assert basis_cache.info().solves == 3

    config = LayerConfig(dim_in=34, dim_out=4, has_act=False, has_l2norm=False)
    layer, data = GeneralLayer('spectralbrunaconv', config), KarateClub()[0]
    expected = layer.layer.conv(data.x, data.edge_index)
    assert layer(Batch.from_data_list([data])).x.equal(expected)


def test_surfaces():
    mesh = M.blob(300)
    with open('spot.obj', 'w') as file:
        np.savetxt(file, mesh.pos / 2, 'v %g %g %g')
        np.savetxt(file, mesh.face.T + 1, 'f %d %d %d')
    names = run('docs/surfaces.md')
    right = names['scores'].argmax(dim=1) == names['y']
    assert right[names['y'] >= 0].float().mean() > 0.9 and Path('spot.png').exists()
    assert names['coarse'].shape == (75, 5)
    values = names['channel'].eigenbasis['values']
    assert np.allclose(values / np.pi**2, [1, 2, 2], 0.01)


@pytest.mark.slow
def test_the_field_network():
    names = run('docs/fields.md')
    x, out = names['x'], names['out']
    session = onnxruntime.InferenceSession('surrogate.onnx')
    assert np.allclose(session.run(None, {'x': x.numpy()})[0], out.detach(), atol=1e-4)


def test_learning():
    names = run('docs/learning.md')
    assert names['losses'][-1] < names['losses'][0] / 100
    assert (names['edge_mask'] > 0).all() and names['by_weight'][0] < 0


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r'\]\((?!http|#)([^)#]+)', page.read_text('utf-8'))
    assert [target for target in targets if not (page.parent / target).exists()] == []
