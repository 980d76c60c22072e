"""The power flow benchmark's layers and baselines, on a small random grid."""

import numpy as np
import pytest
import torch
from torch_geometric.nn import ChebConv, GCNConv, TAGConv

from benchmarks.power import peers, spectral
from benchmarks.power.grid import Grid, errors

N, BRANCHES = 30, 45


@pytest.fixture
def grid():
    """A lossless ring with chords, of which two are off. The angles are so small that
    the DC equations hold, and they give the targets."""
    rng, ring = np.random.default_rng(0), np.arange(N)
    ends = np.stack([np.r_[ring, ring[:15]], np.r_[ring + 1, ring[:15] + 7] % N])
    reactance = rng.uniform(0.01, 0.1, BRANCHES)
    incidence = np.eye(N)[ends[0]] - np.eye(N)[ends[1]]
    on = ~np.isin(np.arange(BRANCHES), [33, 40])
    base, power = (p - p.mean() for p in rng.normal(size=(2, N)))

    def voltage(power, on):
        laplacian = incidence.T * (on / reactance) @ incidence
        angle = np.rad2deg(np.linalg.pinv(laplacian, 1e-9) @ power / 100)
        return np.stack([angle, np.ones(N)], 1).astype('float32')

    np.savez(
        'grid.npz',
        edge_index=ends,
        reactance=reactance.astype('float32'),
        resistance=np.zeros(BRANCHES, 'float32'),
        kind=2 * (ring == 0),
        base_power=np.stack([base, 0 * base], 1).astype('float32'),
        base_voltage=voltage(base, True),
        power=np.stack([power, 0 * power], 1).astype('float32')[None],
        in_service=on[None],
        voltage=voltage(power, on)[None],
    )
    return Grid('grid.npz', 1)


@pytest.fixture
def sample(grid):
    return grid.samples(1, with_dc=True)[0]


def dense_laplacian(grid, weight):
    adjacency = torch.zeros(N, N).index_put(tuple(grid.edge_index), weight, True)
    return adjacency.sum(1).diag() - adjacency


def assert_same_with_gradients(first, second, inputs):
    results = [
        [out, *torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True)]
        for out in (first, second)
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_dc_approximation_takes_account_of_the_lines_that_are_off(sample):
    assert errors(sample.start, sample.y)[0] < 1e-3


@pytest.mark.parametrize('layer', [peers.TAG, peers.Cheb])
def test_the_polynomials_are_pygs_layers(grid, sample, layer):
    fast, x = layer(grid, 3, hops=5), torch.randn(N, 3, requires_grad=True)
    if layer is peers.TAG:
        stock, signs = TAGConv(3, 3, 5, bias=False, normalize=False), [1] * 6
        weight = sample.edge_weight / sample.degree[grid.edge_index[1]]
        arguments = x, grid.edge_index, weight
    else:  # ChebConv's matrix is the negative of ours.
        stock = ChebConv(3, 3, 6, 'rw', bias=False, flow='target_to_source')
        signs = [1, -1] * 3
        arguments = x, grid.edge_index, sample.edge_weight, None, 2.0
    weights = {f'lins.{j}.weight': s * fast.weight[j].T for j, s in enumerate(signs)}
    expected = torch.func.functional_call(stock, weights, arguments)
    assert_same_with_gradients(fast(x, sample), expected, [x, fast.weight])


def test_gcn_is_pygs_layer(grid, sample):
    fast, x = peers.GCN(grid, 3, depth=1), torch.randn(N, 3)
    stock = GCNConv(3, 3, normalize=False, bias=False)
    stock.lin.load_state_dict(fast.lins[0].state_dict())
    weight = sample.edge_weight / sample.degree[grid.edge_index[1]]
    torch.testing.assert_close(fast(x, sample), stock(x, grid.edge_index, weight))


def test_galerkin_against_a_dense_solve(grid, sample):
    layer = spectral.Galerkin(grid, 3, k=9)
    torch.nn.init.normal_(layer.of_bus)
    x, source = (torch.randn(N, width, requires_grad=True) for width in (3, 4))
    a = (3 * ((x @ layer.of_bus)[grid.edge_index].sum(0) / 3).tanh()).exp()
    values, vectors = torch.linalg.eigh(dense_laplacian(grid, grid.edge_weight))
    V, L = vectors[:, 1:9], dense_laplacian(grid, a * sample.edge_weight) / values[1]
    matrix = V.T @ L @ V + layer.log_shift.exp() * torch.eye(8)
    assert_same_with_gradients(
        layer.solve(source, x, sample),
        V @ torch.linalg.solve(matrix, V.T @ source),
        [x, source, layer.log_shift],
    )


@pytest.mark.parametrize('k, steps', [(0, 25), (15, 12)])
def test_conjugate_gradients_against_a_dense_solve(grid, sample, k, steps):
    layer = spectral.ConjugateGradients(grid, 3, k, steps)
    source = torch.randn(N, 2, requires_grad=True)
    inverse = torch.linalg.pinv(dense_laplacian(grid, sample.edge_weight), rtol=1e-5)
    assert_same_with_gradients(
        layer.solve(source, None, sample), layer.unit * inverse @ source, [source]
    )
