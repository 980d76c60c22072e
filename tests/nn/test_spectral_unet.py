import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.interpolate import BSpline
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import Planetoid

from tests import graphs as G
from tests import meshes as M
from tests.layers import rotated
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpectralUNet,
    basis_view,
    get_level,
    matrix_eigenbasis,
)


def network(depth=0, **options):
    """With random multipliers: a new network's are all one smooth curve."""
    model = SpectralUNet(3, 8, 2, depth, **options)
    for block in model.blocks:
        torch.nn.init.normal_(block.conv.weight, std=0.2)
    return model


def shape(data, k=16, **options):
    data = AddMeshEigenbasis(k, **options)(data)
    return HierarchicalClusterPool(surface=True)(data)


def graph(data, **options):
    data = AddLaplacianEigenbasis(12, **options)(data)
    return HierarchicalClusterPool(k=5, **options)(data)


def square(n):
    """Its symmetry ties many eigenvalues."""
    ids = torch.arange((n + 1) ** 2).view(n + 1, n + 1)
    a, b, c, d = (
        t.flatten() for s in (ids[:-1], ids[1:]) for t in (s[:, :-1], s[:, 1:])
    )
    face = torch.cat([torch.stack([a, c, d]), torch.stack([a, d, b])], dim=1)
    return Data(pos=torch.cartesian_prod(*[torch.linspace(0, 1, n + 1)] * 2), face=face)


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-5, rtol=1e-4)


def test_it_is_its_equation():
    data = shape(M.blob(60), dtype=torch.float64)
    model, level = network(1, num_layers=3).double(), get_level(data, 0)
    x = torch.randn(60, 3, dtype=torch.float64)

    # Weyl's law expects 64 modes below this wavenumber.
    unit = (4 * np.pi * 64 / data.eigenbasis['mass'].sum()).sqrt()

    def block(i, h, basis):
        layer, count = model.blocks[i], int(basis['count'])
        vectors, slopes = basis['vectors'][:, :count], basis['gradients'][..., :count]
        t = basis['values'][0, :count].sqrt() / unit
        design = BSpline.design_matrix(t, np.arange(-3, 17) / 13, 3).toarray()
        edge = (20 * (1 - t * unit / basis['cutoff'].sqrt())).clamp(max=1)
        gain = edge**2 * (3 - 2 * edge) / (1 + t**8)
        g = torch.einsum(
            's,sq,qij->sij', gain, torch.tensor(design), layer.conv._knots()
        )
        c = torch.einsum('ns,n,ni,sij->sj', vectors, basis['mass'], h, g)
        a, b = (4 * slopes @ layer.lin_pairs(c) / unit).chunk(2, -1)
        products = layer.lin_products((a * b).sum(1).tanh())
        return F.gelu(vectors @ c + layer.lin(h) + products)

    member = F.one_hot(level.cluster).double()
    mean = member.T * data.eigenbasis['mass'] / level.basis['mass'][:, None]
    h = model.lin_in(x)
    h = h + block(0, h, data.eigenbasis)
    h = h + block(2, h + member @ block(1, mean @ h, level.basis), data.eigenbasis)
    torch.testing.assert_close(model(x, data), model.mlp(h))


def test_no_output_depends_on_how_a_mesh_is_placed_or_numbered():
    new_id, x, flat = torch.randperm(64), torch.randn(64, 3), square(7)
    flat.pos = F.pad(flat.pos, (0, 1))
    model = network()
    transform = AddMeshEigenbasis(20, dirichlet=True, dtype=torch.float64)
    data, other = transform(flat), transform(M.moved(M.relabel(flat, new_id)))
    assert data.eigenbasis['values'][0, 1:3].diff() < 1e-5
    data.eigenbasis = rotated(data.eigenbasis)
    close(model(x[new_id.argsort()], other)[new_id], model(x, data))


@pytest.mark.parametrize('depth', [0, 1])
def test_a_model_answers_on_a_finer_mesh_with_more_modes(depth):
    def field(data):
        return torch.sin(data.pos @ torch.tensor([[3.0, 1, 5], [2, -4, 1]]))

    coarse, fine = shape(square(20), 24), shape(square(40), 60)
    model = network(depth, num_modes=8)
    before, after = model(field(coarse), coarse), model(field(fine), fine)
    shared = after.view(41, 41, 2)[::2, ::2].flatten(0, 1)
    assert (shared - before).norm() < 0.1 * (before - before.mean(0)).norm()


def test_each_component_has_its_own_scale_and_no_call_leaves_a_trace():
    mesh, x = M.blob(60), torch.randn(63, 3)
    speck = M.mesh(np.eye(3) / 1000 + 5, [[0, 1, 2]])
    model = network()
    twin = copy.deepcopy(model)
    model(x[:3], shape(speck))
    ring = graph(G.ring(21)).eigenbasis
    model(x[:3], Data(eigenbasis=basis_view(ring, torch.tensor([0, 1, 1]))))
    close(model(x, shape(M.union(mesh, speck)))[:60], twin(x[:60], shape(mesh)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    'data, scale',
    [
        (square(6), 4 * np.pi * 10),
        (Data(pos=M.sphere(200).pos), None),
        (M.cube(4), (6 * np.pi**2 * 10) ** (2 / 3)),
    ],
    ids=['surface', 'cloud', 'volume'],
)
def test_the_scale_of_a_shape_follows_weyls_law(data, scale):
    data, x = AddMeshEigenbasis(16)(data), torch.randn(data.num_nodes, 3)
    scale = scale or 4 * np.pi * 10 / float(data.eigenbasis['mass'].sum())
    model, given = network(num_modes=10), network(lambda_max=scale)
    given.load_state_dict(dict(model.named_parameters()), strict=False)
    close(model(x, data), given(x, data))
    data.face = data.tetra = None  # The basis alone tells a volume from a surface.
    close(model(x, data), given(x, data))


def test_the_scale_of_a_matrix_is_one_of_its_eigenvalues():
    matrix, x = torch.arange(1.0, 31).diag() + 0.1, torch.randn(30, 3)
    scale = float(torch.linalg.eigvalsh(matrix)[5])
    model, given = network(num_modes=5), network(lambda_max=scale)
    given.load_state_dict(dict(model.named_parameters()), strict=False)
    expected = given(x, Data(eigenbasis=matrix_eigenbasis(matrix, k=20)))
    close(model(x, Data(eigenbasis=matrix_eigenbasis(1e6 * matrix, k=20))), expected)


def test_with_fixed_vertices_the_scale_counts_from_the_lowest_eigenvalue():
    data, x = AddMeshEigenbasis(8, dirichlet=True)(square(6)), torch.randn(49, 3)
    scale = 4 * np.pi * 2 + float(data.eigenbasis['values'][0, 0])
    model, given = network(num_modes=2), network(lambda_max=scale)
    given.load_state_dict(dict(model.named_parameters()), strict=False)
    close(model(x, data), given(x, data))


def test_a_view_of_some_vertices_needs_a_given_scale():
    mesh, x = AddMeshEigenbasis(8)(M.blob(60)), torch.randn(60, 3)
    view = Data(eigenbasis=basis_view(mesh.eigenbasis, torch.arange(60)))
    with pytest.raises(ValueError, match="give 'lambda_max'"):
        network()(x, view)
    model = network(lambda_max=9)
    torch.testing.assert_close(model(x, view), model(x, mesh), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize('kind', ['weights', 'mesh'])
def test_derivatives_by_torch_func(kind):
    data, model = shape(M.sheet(30), dirichlet=True), network(1).double()
    if kind == 'weights':
        data = G.random_graph(30, 90)
        data.edge_attr, data.edge_weight = data.edge_weight, None
        data = graph(data, normalization=None, weight_attr='edge_attr')
    x, step = torch.randn(2, 30, 3, dtype=torch.float64)
    grad = torch.func.grad(lambda x: model(x, data).sum())(x)
    expected = (model(x + 1e-6 * step, data) - model(x - 1e-6 * step, data)) / 2e-6
    close(torch.func.jvp(lambda x: model(x, data), (x,), (step,))[1], expected)
    close((grad * step).sum(), expected.sum())


def changed(data, **attributes):
    return copy.copy(data).update(attributes)


def test_refusals():
    mesh, ring, x = shape(M.blob(30)), graph(G.ring(30)), torch.randn(30, 3)
    bare = AddLaplacianEigenbasis(8)(G.ring(30))
    other = graph(G.path(30))
    learned = torch.ones(60, requires_grad=True)
    for depth, data, message in [
        (0, M.blob(30), 'AddMeshEigenbasis'),
        (0, ring.edge_index, "'Data'"),
        (1, bare, 'no hierarchy'),
        (1, HierarchicalClusterPool()(bare), 'no modes'),
        (3, mesh, 'num_levels'),
        (0, changed(mesh, pos=2 * mesh.pos), 'stale'),
        (0, changed(ring, eigenbasis=other.eigenbasis), 'stale'),
        (1, changed(ring, hierarchy=other.hierarchy), 'stale'),
        (0, changed(ring, edge_weight=learned), 'require grad'),
    ]:
        with pytest.raises(ValueError, match=message):
            network(depth)(x, data)
    for options in [
        {'depth': -1},
        {'depth': 10**9},
        {'depth': 2, 'num_layers': 4},
        {'num_knots': 10**8},
        {'lambda_max': 0},
        {'num_modes': 0},
        {'lambda_max': 9, 'num_modes': 9},
    ]:
        with pytest.raises(ValueError, match=list(options)[-1]):
            SpectralUNet(3, 8, 2, **options)


@pytest.mark.slow
def test_it_classifies_cora(data_dir):
    data = AddLaplacianEigenbasis(64)(Planetoid(data_dir / 'Planetoid', 'Cora')[0])
    data = HierarchicalClusterPool(1, k=32)(data)
    model = SpectralUNet(data.num_features, 16, 7, depth=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(40):
        optimizer.zero_grad()
        out = model(data.x, data)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    accuracy = (out.argmax(1) == data.y)[data.val_mask].float().mean()
    assert accuracy > 0.62  # The commonest class has a third of the nodes.


def test_a_sliced_basis_is_refused():
    graphs = [AddLaplacianEigenbasis(2)(G.path(3)) for _ in range(2)]
    data, basis = G.path(3), Batch.from_data_list(graphs).eigenbasis
    data.eigenbasis = basis | {'vectors': basis['vectors'][:3]}
    with pytest.raises(ValueError, match='it was sliced'):
        SpectralUNet(2, 4, 1)(torch.ones(3, 2), data)
