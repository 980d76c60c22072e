from itertools import product

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from tests import graphs as G
from tests import meshes as M
from tests.layers import randomised
from tests.programs import CONVERTERS, assert_same
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    SurfaceConv,
    SurfaceNet,
    heat_kernel_signature,
    laplacian_eigenbasis,
)

CLOSE = {'atol': 2e-4, 'rtol': 2e-4}


def batch_of(*shapes):
    shapes = [AddMeshEigenbasis(12)(shape) for shape in shapes]
    for shape in shapes:
        shape.x = torch.randn(shape.num_nodes, 3)
    return next(iter(DataLoader(shapes, len(shapes))))


@pytest.mark.parametrize('lambda_max', [None, 30.0])
def test_the_equation(lambda_max):
    data = M.blob(20)
    basis = M.basis(data, 20, dtype=torch.float64)
    conv = SurfaceConv(2, 3, 20, lambda_max=lambda_max, oriented=True)
    conv = randomised(conv).double()
    x = torch.randn(20, 2, dtype=torch.float64)

    stiffness, mass = map(torch.tensor, M.stiffness_and_mass(data))
    laplacian = stiffness / mass[:, None]
    laplacian /= lambda_max or torch.linalg.eigvals(laplacian).real.max()
    conv.knots.data = torch.arange(-1.0, 7).double()[:, None].expand(8, 3) / 5  # λ.
    h = x @ conv.weight
    heat = [
        torch.matrix_exp(-t * laplacian) @ c for t, c in zip(conv.log_time.exp(), h.T)
    ]
    h = torch.stack(heat, dim=1) + laplacian @ h

    slopes, normals = torch.zeros(20, 3, 3).double(), torch.zeros(20, 3, 1).double()
    for face in data.face.T:
        sides = data.pos.double()[face[1:]] - data.pos.double()[face[0]]
        normal = torch.linalg.cross(*sides)
        share = (normal.norm() / 6 / mass[face]).view(3, 1, 1)
        slopes[face] += share * (sides.pinverse() @ (h[face[1:]] - h[face[0]]))
        normals[face] += share * (normal / normal.norm())[:, None]
    slopes = slopes * 8 / (lambda_max or basis['values'].max()) ** 0.5
    others = (
        slopes @ conv.stretch + torch.linalg.cross(normals, slopes, dim=1) @ conv.turn
    )
    products = (slopes * others).sum(1).tanh()
    expected = conv.lin_root(x) + h @ conv.mixing + conv.lin_gradient(products)
    assert_close(conv(x, basis), expected)


def test_the_response_is_what_the_layer_does_to_a_mode():
    basis = M.basis(M.blob(40))
    conv = randomised(SurfaceConv(1, 3, 16, gradients=False))
    for j in (0, 5, 15):
        mode = basis['vectors'][:, j, None]
        out = conv(mode, basis) - conv.lin_root(mode)
        assert_close(out, mode @ conv.response(basis)[j], **CLOSE)


SHAPES = M.blob(50), M.octahedron(), M.union(M.blob(30), M.octahedron([(2, 2, 2)]))
CLOUD = Data(pos=M.blob(150).pos)  # It has no orientation.


@pytest.mark.parametrize(
    'data, oriented', [*product(SHAPES, [False, True]), (CLOUD, False)]
)
def test_motion_and_node_order_do_not_matter(data, oriented):
    net = randomised(SurfaceNet(3, 6, 2, k=12, oriented=oriented))
    x, new_id = torch.randn(data.num_nodes, 3), torch.randperm(data.num_nodes)
    other = M.basis(M.relabel(M.moved(data), new_id))
    out = net(x[new_id.argsort()], other)[new_id]
    assert_close(out, net(x, M.basis(data)), **CLOSE)


@pytest.mark.parametrize('change', [M.mixed_orientation, M.mirrored])
def test_only_an_oriented_layer_sees_the_normals(change):
    data = M.blob(50)
    for oriented in (False, True):
        conv = randomised(SurfaceConv(3, 4, 16, oriented=oriented))
        a, b = (conv(data.pos, M.basis(shape)) for shape in (data, change(data)))
        assert torch.allclose(a, b, **CLOSE) != oriented


def test_scale_matters_only_with_lambda_max():
    data = M.blob(50)
    small = Data(pos=data.pos / 1000, face=data.face)
    for lambda_max in (None, 20):
        conv = randomised(SurfaceConv(3, 4, 16, lambda_max=lambda_max))
        a, b = (conv(data.pos, M.basis(shape)) for shape in (data, small))
        assert torch.allclose(a, b, **CLOSE) == (lambda_max is None)


def test_one_surface_in_three_discretisations():
    conv = SurfaceConv(3, 8, k=9)
    totals = []
    for data in (M.blob(400), M.blob(1200), Data(pos=M.blob(1200).pos)):
        basis = M.basis(data)
        totals.append(basis['mass'] @ conv(data.pos, basis) ** 2)
    assert_close(totals[1:], totals[:1] * 2, rtol=0.06, atol=0)


def test_vertices_faces_and_shapes_in_a_batch():
    batch = batch_of(
        M.blob(40), M.union(M.octahedron([(2, 2, 2)]), M.blob(15)), M.blob(33)
    )
    net = randomised(SurfaceNet(3, 6, 2, 4, k=12))
    shapes = batch.to_data_list()
    alone = [net(shape.x, shape.eigenbasis) for shape in shapes]
    means = [
        shape.eigenbasis['mass'] @ out / shape.eigenbasis['mass'].sum()
        for shape, out in zip(shapes, alone)
    ]
    inputs = batch.x, batch.eigenbasis
    assert_close(net(*inputs), torch.cat(alone), **CLOSE)
    assert_close(net(*inputs, batch.batch), torch.stack(means), **CLOSE)
    faces = torch.cat(alone)[batch.face].mean(0)
    assert_close(net(*inputs, face=batch.face), faces, **CLOSE)
    stacked = net(torch.stack([-batch.x, batch.x]), batch.eigenbasis, batch.batch)
    assert_close(stacked[1], torch.stack(means), **CLOSE)
    net = SurfaceNet(3, 8, 2, k=12, oriented=True)
    with torch.autocast('cpu'):
        out = net(*inputs, batch.batch)
    assert_close(out.float(), net(*inputs, batch.batch), atol=0.03, rtol=0.03)


@pytest.mark.parametrize('normalization', ['sym', None])
def test_a_basis_without_gradients(normalization):
    basis = laplacian_eigenbasis(G.ring(9).edge_index, k=9, normalization=normalization)
    x = torch.randn(9, 3)
    with pytest.raises(ValueError, match='gradients=False'):
        SurfaceConv(3, 4, 9)(x, basis)
    net = SurfaceNet(3, 4, 1, k=9, gradients=False)
    assert_close(net(x.roll(1, 0), basis), net(x, basis).roll(1, 0), **CLOSE)
    assert_close(net(x, basis, torch.zeros(9).long())[0], net(x, basis).mean(0))


def test_the_gradient_to_the_input():
    basis = M.basis(M.blob(12), 6, dtype=torch.float64)
    conv = SurfaceConv(1, 2, 6, oriented=True).double()
    x = torch.randn(12, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: conv(x, basis), x)


@pytest.mark.slow
def test_it_learns_on_one_mesh_and_answers_on_another():
    def task(n):
        data = M.blob(n)
        basis = M.basis(data)
        y = (data.pos[data.face].mean(0)[:, 2].abs() > 0.8).long()
        return heat_kernel_signature(basis, 4).log() + 2, basis, data.face, y

    net = SurfaceNet(-1, 16, 2, 2, k=16)
    x, basis, face, y = task(150)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    # At a constant rate, the rounding of the basis would change the final accuracy.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x, basis, face=face), y).backward()
        optimizer.step()
        schedule.step()
    x, basis, face, y = task(400)
    assert net(x, basis, face=face).argmax(1).eq(y).float().mean() > 0.9


def test_under_another_default_device():
    data, net = M.blob(30), SurfaceNet(16, 4, 1, k=16)
    points = Data(pos=data.pos[torch.arange(32) % 30])

    def outputs():
        bases = M.basis(data), M.basis(points)
        return [net(heat_kernel_signature(basis), basis) for basis in bases]

    with torch.device('meta'):
        elsewhere = outputs()
    assert_close(elsewhere, outputs())


@pytest.mark.slow
@pytest.mark.parametrize('kind', CONVERTERS)
@pytest.mark.parametrize('faces', [True, False], ids=['faces', 'shapes'])
def test_programs_that_answer_for_faces_or_shapes(kind, faces):
    options = {} if faces else {'num_knots': 0, 'gradients': False}
    net = randomised(SurfaceNet(3, 4, 1, k=12, **options))
    example, other = (
        (b.x, b.eigenbasis, *((None, b.face) if faces else (b.batch,)))
        for b in (batch_of(M.blob(20), M.blob(30)), batch_of(M.blob(25), M.sphere(25)))
    )
    program = CONVERTERS[kind](net, example)
    assert_same(program, net, *other)
    if faces:
        with pytest.raises((ValueError, RuntimeError), match='another mesh'):
            program(*other[:3], (other[3] + 1) % 50)


def test_bad_input():
    data = M.blob(40)
    basis, net = M.basis(data), SurfaceNet(3, 4, 1, k=16)
    points = M.basis(Data(pos=data.pos))
    for call, message in [
        (lambda: net(data.pos[1:], basis), "'x' has 39.*AddMeshEigenbasis"),
        (lambda: net(data.pos, data.face), 'whole dictionary'),
        (lambda: net(data.pos, basis, data.face), 'Pass faces by name'),
        (lambda: net(data.pos, basis, face=data.face.T), 'Transpose'),
        (lambda: SurfaceConv(3, 4)(data.pos, basis), "same 'k'"),
        (lambda: SurfaceConv(3, 4, 16, oriented=True)(data.pos, points), 'orientation'),
        (lambda: SurfaceConv(3, 4, oriented=True, gradients=False), 'gradients=True'),
        (lambda: SurfaceConv(3, 4, num_knots=2), 'at least 4'),
        (lambda: SurfaceConv(4, 10**5), 'limit'),
        (lambda: SurfaceConv(4, 4, num_knots=10**9), 'limit'),
        (lambda: SurfaceConv(3, 4, lambda_max=0), 'positive'),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
