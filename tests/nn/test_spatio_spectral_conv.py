"""SpatioSpectralConv against its equation, in dense float64 algebra."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv, GPSConv

from tests import graphs as G
from tests.equations import spatio as equation
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    SpatioSpectralConv,
    SpatioSpectralNet,
    basis_cache,
)

OPTIONS = [
    {},
    {'hops': 1},
    {'hops': 4, 'num_knots': 5},
    {'k': 64, 'normalization': None},
    {'spectral': False},
    {'bidirectional': True},
    {'edge_dim': 2},
    {'edge_dim': 2, 'bidirectional': True, 'flow': 'target_to_source'},
    {'improved': True},
    {'cached': True, 'bias': False},
    {'add_self_loops': False},
    {'normalize': False},
    {'flow': 'target_to_source'},
]


def layer(k=6, **options):
    conv = SpatioSpectralConv(3, 4, k, **options).double()
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter)
    return conv


def signal(n, width=3):
    return torch.randn(n, width, dtype=torch.float64)


def directed(n=14, edges=30):
    data = G.random_graph(n, edges)
    data.edge_index, data.edge_weight = (t[..., :edges] for t in G.edges(data))
    return G.merged(data)


def assert_is_the_equation(data, options):
    conv, x = layer(**options), signal(data.num_nodes).requires_grad_()
    edge_attr = signal(data.num_edges, 2).requires_grad_() if conv.edge_dim else None
    inputs = [x, *conv.parameters(), *[edge_attr] * bool(conv.edge_dim)]
    results = [
        [out, *torch.autograd.grad(out.sin().sum(), inputs)]
        for out in (
            conv(x, *G.edges(data), edge_attr=edge_attr),
            equation(conv, x, data, edge_attr, options),
        )
    ]
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize('options', OPTIONS, ids=str)
@pytest.mark.parametrize(
    'data', [G.merged(G.random_graph(20, 24)), directed()], ids=['both', 'directed']
)
def test_the_equation(data, options):
    assert_is_the_equation(data, options)


@given(G.small_graphs(), st.sampled_from(OPTIONS))
def test_the_equation_on_any_graph_in_any_order(data, options):
    data = G.relabel(G.merged(data), torch.randperm(data.num_nodes))
    order = torch.randperm(data.num_edges)
    data.edge_index, data.edge_weight = (t[..., order] for t in G.edges(data))
    assert_is_the_equation(data, options)


def test_the_equation_on_a_signal_that_is_summed_in_several_slabs():
    conv, data = layer(spectral=False), G.merged(G.random_graph(20, 24))
    x = signal(20 * 5000).view(5000, 20, 3)
    # The layer is linear, so the gradient of a sum depends only on the sum of signals.
    found = conv(x, *G.edges(data)).sum()
    expected = equation(conv, x.sum(0), data).sum()
    assert_close(*(torch.autograd.grad(y, conv.theta) for y in (found, expected)))


@pytest.mark.parametrize('hops', [1, 2, 4])
@pytest.mark.parametrize('shape, node_dim', [((8, 3), -2), ((2, 8, 3), 1)])
def test_first_and_second_derivatives_in_both_modes(hops, shape, node_dim):
    conv, data = layer(hops=hops, node_dim=node_dim), directed(8, 14)
    names, parameters = zip(*conv.named_parameters())

    def run(x, *values):
        return functional_call(conv, dict(zip(names, values)), (x, *G.edges(data)))

    inputs = torch.randn(shape, dtype=torch.float64, requires_grad=True), *parameters
    options = {'fast_mode': True, 'check_batched_grad': True}
    assert gradcheck(run, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(run, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize('name', ['theta', 'gate', 'weight'])
@pytest.mark.parametrize('mode', [torch.enable_grad, torch.no_grad])
def test_vmap_over_a_single_parameter(name, mode):
    conv, data, x, cotangent = layer(hops=3), directed(), signal(14), signal(14, 4)
    values = torch.randn(5, *getattr(conv, name).shape, dtype=torch.float64)

    def run(value):
        def output(value, x):
            return functional_call(conv, {name: value}, (x, *G.edges(data)))

        out, pull_back = torch.func.vjp(output, value, x)
        return out, *pull_back(cotangent)

    expected = [torch.stack(each) for each in zip(*map(run, values))]
    with mode():
        assert_close(torch.vmap(run)(values), expected)


def test_a_backward_pass_overwrites_nothing_that_it_was_given():
    conv, x, grad = layer(), signal(14).requires_grad_(), signal(14, 4)
    out, inputs = conv(x, directed().edge_index), [x, *conv.parameters()]
    first, second = (
        torch.autograd.grad(out, inputs, grad, retain_graph=True) for _ in range(2)
    )
    assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(
    'options, reached',
    [
        ({'spectral': False}, [4, 5, 6]),
        ({'spectral': False, 'hops': 3, 'flow': 'target_to_source'}, [1, 2, 3, 4]),
        ({'spectral': False, 'bidirectional': True}, [2, 3, 4, 5, 6]),
        ({}, list(range(10))),
    ],
)
def test_the_reach_along_a_one_way_path(options, reached):
    impulse, edges = torch.zeros(12, 3).double(), G.path(10).edge_index[:, :9]
    impulse[4] = 1
    out = layer(bias=False, **options)(impulse, edges)
    assert out.any(dim=1).nonzero().flatten().tolist() == reached


def test_it_learns_to_keep_only_the_highest_frequency():
    edges, x = G.ring(200).edge_index, torch.randn(200, 1)
    target = x - (x.roll(1) + x.roll(-1)) / 2
    conv = SpatioSpectralConv(1, 1, k=8)
    optimizer = torch.optim.Adam(conv.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (conv(x, edges) - target).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3


def test_it_starts_as_a_low_pass_filter_with_twice_gcns_parameters():
    conv, edges = SpatioSpectralConv(1, 1), G.ring(30).edge_index
    waves = torch.cos(torch.arange(11)[:, None] * torch.arange(30) * torch.pi / 15)
    gains = conv(waves[..., None], edges)[:, 0, 0] / conv.weight[0, 0]
    assert (gains.diff() < 0).all() and gains[0].item() == pytest.approx(1.5)

    ours, gcn = (
        sum(p.numel() for p in make(64, 64).parameters())
        for make in (SpatioSpectralConv, GCNConv)
    )
    assert 2 < ours / gcn < 2.2


def test_without_the_spectral_term_nothing_is_solved():
    layer(spectral=False)(signal(9), G.ring(9).edge_index)
    assert basis_cache.info().misses == 0


def test_a_cached_layer_notices_new_edges():
    conv, x = layer(cached=True), signal(9)
    conv(x, G.ring(9).edge_index)
    data = G.with_weights(G.star(9), torch.ones)
    assert_close(conv(x, data.edge_index), equation(conv, x, data))


def test_a_batch_of_signals_with_edge_features():
    conv, data = layer(edge_dim=1), directed()
    x, edge_attr = signal(28).view(2, 14, 3), torch.arange(data.num_edges)
    each = [conv(s, data.edge_index, edge_attr=edge_attr[:, None].double()) for s in x]
    out = conv(x, data.edge_index, edge_attr=edge_attr)
    assert_close(out, torch.stack(each))


@pytest.mark.parametrize('n', [0, 1, 5])
def test_no_edges(n):
    conv, x, edges = layer(edge_dim=2), signal(n), torch.zeros(2, 0, dtype=torch.long)
    gain = 1.5 + 0.1 * (conv.knots[0] + 4 * conv.knots[1] + conv.knots[2]) / 6
    out = conv(x, edges, edge_attr=signal(0, 2))
    assert_close(out, x @ conv.weight[0] * gain + conv.bias)


def test_edge_features_inside_gps():
    graphs = [AddLaplacianEigenbasis(8)(G.ring(n)) for n in (7, 9)]
    batch = Batch.from_data_list(graphs)
    gps = GPSConv(4, SpatioSpectralConv(4, 4, k=8, edge_dim=2)).eval()
    x, edge_attr = torch.randn(16, 4), torch.randn(32, 2, requires_grad=True)
    out = gps(
        x, batch.edge_index, batch.batch, edge_attr=edge_attr, basis=batch.eigenbasis
    )
    alone = gps(x[:7], graphs[0].edge_index, edge_attr=edge_attr[:14])
    assert_close(out[:7], alone)
    (grad,) = torch.autograd.grad(out[0].sum(), edge_attr)
    assert torch.equal(grad.any(dim=1), batch.edge_index[1] == 0)


def test_the_net_hands_on_all_its_arguments():
    data = AddLaplacianEigenbasis(4, symmetrize=True)(directed())
    model = SpatioSpectralNet(3, 5, 2, out_channels=2, k=4, edge_dim=2)
    x, edge_attr = torch.randn(14, 3), torch.randn(data.num_edges, 2)
    rest = *G.edges(data), data.eigenbasis, edge_attr
    expected = model.convs[1](model.convs[0](x, *rest).relu(), *rest)
    out = model(x, *G.edges(data), edge_attr, basis=data.eigenbasis)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    'options, message',
    [
        ({'k': 0}, "'k' must be at least 1"),
        ({'hops': 0}, "'hops' must be at least 1"),
        ({'hops': 10**6}, 'limit.*hops'),
        ({'edge_dim': 1.5}, "'edge_dim' must be an integer"),
        ({'add_self_loops': True, 'normalize': False}, 'needs normalize=True'),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SpatioSpectralConv(3, 4, **options)


@pytest.mark.parametrize('shape', [(6, 3), (5, 2), (6,), (6, 2, 1)])
def test_edge_features_of_the_wrong_shape(shape):
    with pytest.raises(ValueError, match=r"'edge_attr' must have shape \[6, 2\]"):
        layer(edge_dim=2)(signal(3), G.ring(3).edge_index, edge_attr=torch.ones(shape))


@pytest.mark.parametrize('stray', [-1, 3])
def test_edges_beyond_the_nodes(stray):
    edges = torch.tensor([[0, stray], [stray, 0]])
    with pytest.raises(ValueError, match='node'):
        layer()(signal(3), edges)


def test_edge_features_that_are_unused_or_missing():
    x, edges = signal(3), G.ring(3).edge_index
    with pytest.raises(ValueError, match="no 'edge_dim'"):
        layer()(x, edges, edge_attr=signal(6))
    with pytest.raises(ValueError, match="no 'edge_attr'.*by name"):
        layer(edge_dim=2)(x, edges)
    for width in (1, 2):
        with pytest.raises(ValueError, match='by name'):
            layer(edge_dim=width)(x, edges, signal(6, width).abs())


def test_complex_edge_features_are_refused():
    x, edges, attr = torch.randn(4, 3), G.ring(4).edge_index, torch.randn(8, 1) * 1j
    with pytest.raises(ValueError, match='view_as_real'):
        SpatioSpectralConv(3, 2, edge_dim=1)(x, edges, edge_attr=attr)
    parts = torch.view_as_real(attr).flatten(1)
    assert SpatioSpectralConv(3, 2, edge_dim=2)(x, edges, edge_attr=parts).shape == (
        4,
        2,
    )
