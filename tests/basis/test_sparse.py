"""The sparse product that a wide float32 signal takes on a batch of small graphs."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import jacrev, jvp, vmap
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests import graphs as G
from tests import meshes as M
from tests.equations import dense
from tests.layers import randomised
from tests.programs import CONVERTERS, Calls, assert_same, in_onnx_runtime, results
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    AddMeshEigenbasis,
    SpatioSpectralConv,
    SpectralBrunaConv,
    basis_cache,
    from_spectrum,
    to_spectrum,
)
from torch_geometric_spectral.basis.sparse import SparseModes

WIDTH = 32
layers = pytest.mark.parametrize('kind', [SpectralBrunaConv, SpatioSpectralConv])


@pytest.fixture
def builds(monkeypatch):
    """A list that gets an entry for each sparse matrix that is built."""
    built, build = [], SparseModes._build
    monkeypatch.setattr(SparseModes, '_build', lambda *a: built.append(1) or build(*a))
    return built


def layer(kind=SpectralBrunaConv, k=6):
    conv = randomised(kind(WIDTH, WIDTH, k))
    conv.weight.data /= WIDTH
    return conv


def batch(graphs=None, k=6):
    graphs = graphs or [G.random_graph(n, 2 * n, n) for n in (9, 1, 4, 12, 7)]
    data = Batch.from_data_list([AddLaplacianEigenbasis(k)(g) for g in graphs])
    return data, torch.randn(data.num_nodes, WIDTH), (*G.edges(data), data.eigenbasis)


def near(found, expected):
    assert_close(found, expected, atol=2e-4, rtol=2e-4, check_dtype=False)


@layers
@pytest.mark.parametrize('k', [3, 6])
def test_the_equation_and_its_gradients(kind, k, builds):
    """A float64 layer takes the buckets. The smaller k drops some stored modes."""
    conv, (data, x, graph) = layer(kind, k), batch()
    exact = copy.deepcopy(conv).double()
    found, expected = results(conv, x, *graph), results(exact, x.double(), *graph)
    assert builds
    near(found, expected)
    near(found['out'], dense(exact, x.double(), data))


@given(st.lists(st.integers(1, 12), min_size=3, max_size=8), st.integers(1, 9))
def test_components_whose_nodes_are_interleaved(sizes, k):
    data = G.union(*map(G.path, sizes))
    data = G.relabel(data, torch.randperm(data.num_nodes))
    conv, x = layer(k=k), torch.randn(2, data.num_nodes, WIDTH)
    near(conv(x, data.edge_index), dense(conv.double(), x.double(), data))


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
def test_the_transforms_undo_each_other_on_meshes(mass):
    add = AddMeshEigenbasis(6, mass=mass)
    basis = Batch.from_data_list([add(M.blob(n)) for n in (20, 24, 22)]).eigenbasis
    coefficients = torch.randn(3, 6, WIDTH)
    near(to_spectrum(from_spectrum(coefficients, basis), basis), coefficients)


def test_layers_share_one_matrix_until_the_vectors_are_edited(builds):
    conv, (_, x, graph) = layer(), batch()
    with torch.inference_mode():
        before = conv(x, *graph) - conv.bias
    results(layer(SpatioSpectralConv), x, *graph)
    assert len(builds) == 1
    graph[-1]['vectors'].numpy()[:] *= 2
    near(conv(x, *graph) - conv.bias, 4 * before)


def test_the_cache_holds_few_matrices_even_if_batches_return():
    conv = layer()
    batches = [batch([G.path(40 + i)] * 30) for i in range(12)]
    for _, x, graph in batches * 2:
        conv(x, *graph)
    assert sum(kind == 'sparse' for kind, _ in basis_cache._entries) == 4


@pytest.mark.parametrize('lead', [(), (1,), (2,)])
@pytest.mark.parametrize('sizes', [(5, 6, 7), (20, 3)], ids=['small', 'one large'])
@pytest.mark.parametrize(
    'make',
    [SpectralBrunaConv, partial(SpatioSpectralConv, spectral=False)],
    ids=['spectral', 'local'],
)
def test_an_output_may_be_changed_in_place(make, sizes, lead):
    """torch forbids that for a view that an autograd function has made."""
    conv, data = make(WIDTH, WIDTH, bias=False), G.union(*map(G.ring, sizes))
    x = torch.randn(*lead, data.num_nodes, WIDTH, requires_grad=True)
    outputs = (relu(conv(x, data.edge_index)) for relu in (torch.relu_, torch.relu))
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outputs))


def test_a_nan_stays_in_its_graph():
    data, x, graph = batch([G.ring(n) for n in (5, 9, 7)])
    x[6] = torch.nan
    found = results(layer(), x, *graph)
    for name in ('out', 'x'):
        assert torch.equal(found[name].isnan().any(1), data.batch == 1)


def test_function_transforms_and_autocast(builds):
    conv, (_, x, graph) = layer(), batch()
    t = torch.randn_like(x)

    def f(x):
        return conv(x, *graph) - conv.bias

    slope = jvp(f, (x,), (t,))[1]  # The matrix is built inside this transform.
    assert builds
    near(slope, f(t))
    near(vmap(f)(torch.stack([x, t]))[1], f(t))
    near(torch.tensordot(jacrev(lambda x: f(x)[0])(x), t), f(t)[0])
    with torch.autocast('cpu', torch.bfloat16):
        near(f(t), slope)


def test_the_stored_vectors_still_get_their_gradient():
    conv, (_, x, (*edges, basis)) = layer(), batch()
    vectors = basis['vectors'].requires_grad_()
    out = conv(x, *edges, basis) - conv.bias
    (grad,) = torch.autograd.grad(out.sum(), vectors)
    near((grad * vectors).sum(), 2 * out.sum())  # The output is quadratic in them.


@pytest.mark.slow
@pytest.mark.parametrize('convert', CONVERTERS.values(), ids=list(CONVERTERS))
def test_programs_agree(convert):
    conv, (_, x, graph) = layer(), batch()
    assert_same(convert(conv, (x, *graph)), conv, x, *graph)


@pytest.mark.slow
@pytest.mark.filterwarnings('ignore::torch.jit.TracerWarning')
def test_onnx_agrees(tmp_path):
    _, x, graph = batch()
    model = Calls(lambda x, conv: conv(x, *graph), layer())
    near(in_onnx_runtime(model, (0 * x,), False, tmp_path)(x), model(x))
