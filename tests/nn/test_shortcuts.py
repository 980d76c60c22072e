"""Each quicker way through a layer gives what the plain way does."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import graphs as G
from tests.layers import LAYERS, layer, randomised
from torch_geometric_spectral import (
    SpatioSpectralConv,
    SpectralBrunaConv,
    basis_view,
    csr,
    laplacian_eigenbasis,
    large,
)
from torch_geometric_spectral.filters import mixing, multipliers
from torch_geometric_spectral.nn import linear

PARTS = G.lattice(8, 5), G.path(1), G.path(2), G.ring(7), G.path(9)
DATA = G.with_weights(G.union(*PARTS), lambda m: torch.linspace(1, 2, m))
WORDS = 600


def results(conv, x, *graph):
    """The output, with first and second derivatives."""
    inputs = [t for t in (x, *conv.parameters()) if t.requires_grad]
    out = conv(x, *graph)
    first = torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True)
    again = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in again), inputs)
    return [out, *first, *second]


def signal(*lead, n=DATA.num_nodes):
    return torch.randn(*lead, n, 3, dtype=torch.float64, requires_grad=True)


def words():
    return torch.randn(DATA.num_nodes, WORDS) * (
        torch.rand(DATA.num_nodes, WORDS) < 0.01
    )


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a: calls.append(a) or function(*a))
    return calls


@pytest.mark.parametrize('name', LAYERS)
@pytest.mark.parametrize('lead', [(), (2,)])
def test_large_tensors_in_slabs(name, lead, monkeypatch):
    conv, x = layer(name), signal(*lead)
    expected = results(conv, x, *G.edges(DATA))
    monkeypatch.setattr(large, 'LARGE', 1)
    monkeypatch.setattr(large, '_SLAB_BYTES', 250)
    torch.testing.assert_close(results(conv, x, *G.edges(DATA)), expected)
    out = conv(x, *G.edges(DATA))
    assert out.data_ptr() % 64 == 0 and torch.equal(out.relu_(), expected[0].relu())


@pytest.mark.parametrize('hops', [1, 2, 4])
@pytest.mark.parametrize('bidirectional', [False, True])
def test_the_local_filter_is_message_passing(hops, bidirectional):
    conv, x = layer('spatio', hops=hops, bidirectional=bidirectional), signal()
    edges = [t[..., ::3] for t in G.edges(DATA)]
    fused = results(conv, x, *edges)
    conv.register_message_forward_hook(lambda *_: None)
    torch.testing.assert_close(fused, results(conv, x, *edges))


@given(
    st.lists(G.small_graphs(), min_size=1, max_size=4),
    st.sampled_from(multipliers.MULTIPLIERS),
    st.sampled_from([(), (3,)]),
)
def test_bands(graphs, multiplier, lead):
    data, conv = G.union(*graphs), layer('bruna', multiplier=multiplier)
    x = signal(*lead, n=data.num_nodes)
    expected = results(conv, x, *G.edges(data))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(mixing, '_WORK_PER_BAND', -1)
        calls = count_calls(monkeypatch, mixing, 'mix_in_bands')
        torch.testing.assert_close(results(conv, x, *G.edges(data)), expected)
    assert calls


def test_learned_weights_keep_their_gradient_where_modes_are_many(monkeypatch):
    conv, x = layer('bruna'), signal()
    weight = DATA.edge_weight.double().requires_grad_()

    def gradient():
        return torch.autograd.grad(conv(x, DATA.edge_index, weight).sum(), weight)

    expected = gradient()
    monkeypatch.setattr(mixing, '_WORK_PER_BAND', -1)
    torch.testing.assert_close(gradient(), expected)


@pytest.mark.parametrize(
    'make',
    [
        lambda: SpectralBrunaConv(WORDS, 4, 6),
        lambda: SpectralBrunaConv(WORDS, 4, 6, 'free'),
        lambda: SpectralBrunaConv(WORDS, 4, 6, separable=True),
        lambda: SpatioSpectralConv(WORDS, 4, 6),
    ],
    ids=['spline', 'free', 'separable', 'spatio'],
)
def test_features_that_are_mostly_zero(make, monkeypatch):
    conv, x = randomised(make()), words() / 4
    calls = count_calls(monkeypatch, csr, 'with_transpose')
    compressed = results(conv, x, *G.edges(DATA))
    assert calls
    monkeypatch.setattr(linear, '_DENSITY', 0)
    for found, expected in zip(compressed, results(conv, x, *G.edges(DATA))):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_only_constant_sparse_features_are_compressed():
    x = words()
    assert linear.compress(x.T.contiguous().T) is not None
    assert linear.compress(x.clone().requires_grad_()) is None
    assert linear.compress(torch.zeros(0, WORDS)) is None
    unsampled = torch.zeros(640, WORDS)
    unsampled[1::2] = 1
    assert linear.compress(unsampled) is None
    x[3, 5] = torch.nan
    assert linear.compress(x)[0].value.isnan().sum() == 1


def test_chunks_agree_on_the_width_whatever_their_features():
    conv, x = randomised(SpectralBrunaConv(WORDS, 4, 6)), words()
    x[:10] = 0.1
    basis = laplacian_eigenbasis(*G.edges(DATA), DATA.num_nodes, 6)
    out = conv.forward_in_chunks(x, *G.edges(DATA), basis=basis, chunk_size=10)
    expected = conv(x, *G.edges(DATA), basis_view(basis))
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


def test_a_spline_is_evaluated_once_and_ends_with_its_basis(monkeypatch):
    basis = laplacian_eigenbasis(*G.edges(DATA), DATA.num_nodes, 6)
    convs, x = [layer('bruna', num_knots=q) for q in (4, 4, 5)], signal()
    shares, spline = [], multipliers.eigenvalue_spline

    def watched(*args):
        shares.append(weakref.ref((out := spline(*args)).share))
        return out

    monkeypatch.setattr(multipliers, 'eigenvalue_spline', watched)
    with torch.inference_mode():
        convs[0](x, *G.edges(DATA), basis)
    for conv in convs * 2:
        conv(x, *G.edges(DATA), basis).sum().backward()
    assert len(shares) == 2
    del basis
    gc.collect()
    assert [share() for share in shares] == [None, None]


def test_a_frozen_layer_lets_its_input_be_overwritten():
    conv, x = randomised(SpatioSpectralConv(3, 3, 6)).double(), signal()
    (expected,) = torch.autograd.grad((x + conv(x, *G.edges(DATA))).sum(), x)
    h = x.clone()
    h += conv.requires_grad_(False)(h, *G.edges(DATA))
    torch.testing.assert_close(torch.autograd.grad(h.sum(), x)[0], expected)


@pytest.mark.parametrize('x', [words, lambda: words() + 1], ids=['sparse', 'dense'])
def test_ranks_agree_on_what_needs_a_gradient_whatever_their_features(x):
    matrices = [torch.ones(WORDS, 2, requires_grad=needed) for needed in (False, True)]
    outs = linear.linear_maps(x(), matrices)
    assert [out.requires_grad for out in outs] == [False, True]


def test_wide_features_beside_half_a_basis():
    with pytest.raises(ValueError, match='whole dictionary'):
        SpectralBrunaConv(WORDS, 4, 6)(words(), *G.edges(DATA), torch.eye(3))


@pytest.mark.parametrize('multiplier', multipliers.MULTIPLIERS)
def test_training_goes_on_after_inference_mode(multiplier):
    conv, x = layer('bruna', multiplier=multiplier), signal()
    basis = laplacian_eigenbasis(*G.edges(DATA), DATA.num_nodes, conv.k)
    unused = {key: value.clone() for key, value in basis.items()}
    with torch.inference_mode():
        conv(x, *G.edges(DATA), basis)
    found, expected = (results(conv, x, *G.edges(DATA), b) for b in (basis, unused))
    torch.testing.assert_close(found, expected)
