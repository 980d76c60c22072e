"""Small inputs for the tests of ``compare``, and views of how it reads them."""

import torch

from tests import graphs as G
from torch_geometric_spectral import compare
from torch_geometric_spectral.comparison.task import read_task

NAN = float('nan')


def quick(data, **options):
    defaults = {'seeds': 1, 'epochs': 2, 'hidden_channels': 4, 'k': 4}
    return compare(data, progress=False, **defaults | options)


def scores(data, **options):
    return [row.scores for row in quick(data, **options)]


def ring(**attributes):
    x = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
    return G.ring(30).update({'x': x, 'y': torch.arange(30) // 10, **attributes})


def parts(data, seed=0, split=None):
    task = read_task(data, None, 'edge_weight', split)
    return task.trial(seed, 8, torch.device('cpu'))[:3]
