"""``SurfaceNet`` sees the values on fixed vertices, in any unit and in any program."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

import torch_geometric_spectral as S
from tests import meshes as M
from tests.fixtures import release_0_3
from tests.layers import randomised
from tests.programs import CONVERTERS, Calls, assert_same, in_onnx_runtime
from torch_geometric_spectral.nn.fixed_values import extend_fixed_values

FOLDER = Path(__file__).parents[1] / 'fixtures' / 'format_3'
CLOSE = {'atol': 2e-4, 'rtol': 2e-4}


def square(n, marked=None, k=64):
    """A regular grid, which is fixed where ``marked(x, y)``, or on its boundary."""
    ids, line = torch.arange(n * n).view(n, n), torch.linspace(0, 1, n)
    a, b, c, d = (ids[i : n - 1 + i, j : n - 1 + j] for i in (0, 1) for j in (0, 1))
    face = torch.stack([a, c, d, a, d, b], dim=-1).view(-1, 3).T
    data = Data(pos=torch.cartesian_prod(line, line), face=face)
    if marked is not None:
        data.wall = marked(*data.pos.T)
    return S.AddMeshEigenbasis(k, dirichlet=marked is None or 'wall')(data)


def laplace(data, count):
    """Random smooth wall temperatures, with zeros inside, and their solutions."""
    fixed = S.fixed_vertices(data.eigenbasis).numpy()
    phase = data.pos @ (2 * torch.randn(count, 2, 4)) + 7 * torch.rand(count, 1, 4)
    x = phase.sin().sum(-1) * torch.from_numpy(fixed)
    inner, u = M.finite_elements(data)[0][~fixed], x.numpy().T.copy()
    u[~fixed] = np.linalg.solve(inner[:, ~fixed], -inner @ u)
    return x[..., None], torch.from_numpy(u).T[..., None]


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def walled(shape, k=12, **options):
    shape.wall = shape.pos[:, 0] <= shape.pos[:, 0].quantile(0.2)
    return S.AddMeshEigenbasis(k, dirichlet='wall', **options)(shape)


def reaches(net, basis):
    """Whether the features of fixed vertices move the output of a free one."""
    fixed = S.fixed_vertices(basis)[:, None]
    x = torch.randn(len(fixed), net.in_channels)
    change = net(x + fixed, basis) - net(x, basis)
    return bool((change * ~fixed).abs().max() > 1e-4)


@pytest.mark.parametrize(
    'marked',
    [
        None,
        lambda x, y: (x == 0) | (x == 1),
        lambda x, y: x == 0.5,
        lambda x, y: (x % 0.5 == 0.25) & (y % 0.5 == 0.25),
    ],
    ids=['boundary', 'two sides', 'inner wall', 'pins'],
)
def test_the_extension_is_nearly_harmonic(marked):
    data = square(17, marked)
    x, u = laplace(data, 8)
    out = extend_fixed_values(x, data.eigenbasis, 64)
    assert error(out, u) < 0.04
    assert_close(out[x != 0], x[x != 0])
    # The free rows do not count, and a large constant is carried exactly.
    other = torch.where(x != 0, x + 300, torch.randn_like(x))
    assert_close(
        extend_fixed_values(other, data.eigenbasis, 64) - 300, out, atol=3e-3, rtol=0
    )


def test_a_basis_of_release_0_3_will_do():
    basis = torch.load(FOLDER / 'batch.pt', weights_only=False).eigenbasis
    x = 1.0 * S.fixed_vertices(basis)[:, None]
    assert_close(extend_fixed_values(x, basis, 6), torch.ones_like(x))


def test_a_single_free_vertex_is_reached():
    assert reaches(randomised(S.SurfaceNet(1, 4, 1, k=1)), square(3, k=1).eigenbasis)


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
def test_a_batch_of_fixed_and_free_shapes(mass):
    shapes = [walled(M.blob(60), mass=mass), walled(M.blob(25), mass=mass)]
    free = S.AddMeshEigenbasis(12, mass=mass)(M.blob(30))
    free.wall = torch.zeros(30, dtype=torch.bool)
    shapes.insert(1, free)
    net, batch = randomised(S.SurfaceNet(3, 9, 2, k=12)), Batch.from_data_list(shapes)
    alone = torch.cat([net(shape.pos, shape.eigenbasis) for shape in shapes])
    assert_close(net(batch.pos, batch.eigenbasis), alone, **CLOSE)
    assert reaches(net, batch.eigenbasis)


def test_signs_ties_order_motion_and_copies_do_not_matter():
    data = square(7, k=12)
    net, x = randomised(S.SurfaceNet(2, 9, 1, k=12)), torch.randn(49, 2)
    expected = net(x, data.eigenbasis)
    data.pos = torch.nn.functional.pad(data.pos, (0, 1))
    soup, vertex = M.loose(M.moved(data))
    soup = M.relabel(soup, new_id := torch.randperm(len(vertex)))
    vertex = vertex[new_id.argsort()]
    out = net(x[vertex], M.basis(soup, 12, dirichlet=True))
    assert_close(out, expected[vertex], **CLOSE)


def test_views(tmp_path):
    data = walled(M.blob(200), cache_dir=tmp_path)
    net, basis = randomised(S.SurfaceNet(3, 4, 1, k=12)), data.eigenbasis
    expected, order = net(data.pos, basis), torch.randperm(200)
    for view in (S.basis_view(basis, order), S.load_basis_view(tmp_path, order)):
        assert_close(net(data.pos[order], view), expected[order], **CLOSE)
    part = order[:160]
    x = 1.0 * data.wall[part, None]
    assert_close(extend_fixed_values(x, S.basis_view(basis, part), 12), x * 0 + 1)


@pytest.mark.parametrize('unit', [1e-6, 3e-3, 200, 1e6])
@pytest.mark.parametrize('shape', [M.blob(60), M.lump(60)], ids=['surface', 'volume'])
def test_any_unit_also_under_float16_autocast(shape, unit):
    net, x = S.SurfaceNet(3, 8, 2, k=12), shape.pos
    expected = net(x, walled(shape.clone()).eigenbasis)
    basis = walled(shape.clone().update({'pos': x * unit})).eigenbasis
    assert_close(net(x, basis), expected, atol=1e-3, rtol=0)
    with torch.autocast('cpu', torch.float16):
        out = net(x, basis)
    assert error(out, expected) < 0.01
    out.sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters())


def test_the_derivative_by_the_shape():
    net, shape = randomised(S.SurfaceNet(3, 4, 1, k=8)).double(), walled(M.blob(40))
    x, step = shape.pos.double(), torch.randn(40, 3, dtype=torch.float64)
    transform = S.AddMeshEigenbasis(8, dirichlet='wall', dtype=torch.float64)

    def loss(t):
        moved = Data(pos=x + t * step, face=shape.face, wall=shape.wall)
        return net(x, transform(moved).eigenbasis).square().sum()

    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    expected = (loss(1e-5) - loss(-1e-5)) / 2e-5
    assert_close(torch.autograd.grad(loss(t), t)[0], expected, rtol=1e-3, atol=0)


def test_vmap_over_stacked_networks():
    data = walled(M.blob(40))
    nets = [randomised(S.SurfaceNet(3, 4, 1, k=12, oriented=True)) for _ in range(2)]

    def call(*state):
        inputs = data.pos, data.eigenbasis, None, data.face
        return torch.func.functional_call(nets[0], state, inputs)

    out = torch.vmap(call)(*torch.func.stack_module_state(nets))
    loop = [net(data.pos, data.eigenbasis, face=data.face) for net in nets]
    assert_close(out, torch.stack(loop), **CLOSE)


def test_each_inner_layer_runs_its_hooks_once():
    data, net, calls = walled(M.blob(40)), S.SurfaceNet(3, 4, 2, k=12), []
    inner = [m for m in net.modules() if getattr(m, 'weight', None) is not None]
    for module in inner:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    net(data.pos, data.eigenbasis)
    assert sorted(map(id, calls)) == sorted(map(id, inner))


def test_a_model_of_release_0_3_goes_on_ignoring_fixed_vertices():
    loaded, basis = release_0_3.Layers(), walled(M.cube(4)).eigenbasis
    loaded.load_state_dict(torch.load(FOLDER / 'checkpoint.pt'))
    pickled = torch.load(FOLDER / 'pickled.pt', weights_only=False)[0]
    for old in (loaded.on_volume, pickled.on_volume):
        net = randomised(S.SurfaceNet(2, 3, 1, 2, k=6))
        new_state = copy.deepcopy(net.state_dict())
        assert reaches(net, basis)
        torch.save(dict(old.state_dict()), file := io.BytesIO())
        net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for model in (old, net, pickle.loads(pickle.dumps(net))):
            assert not reaches(model, basis)
        net.load_state_dict(new_state)
        assert reaches(net, basis)
        old.reset_parameters()
        assert reaches(randomised(old), basis)


@pytest.mark.slow
@pytest.mark.parametrize('kind', CONVERTERS)
def test_programs(kind):
    net, data = randomised(S.SurfaceNet(3, 4, 1, k=12)), walled(M.blob(40))
    example = data.pos, M.basis(data, 12)  # It has no fixed vertex.
    assert_same(CONVERTERS[kind](net, example), net, data.pos, data.eigenbasis)


@pytest.mark.slow
@pytest.mark.filterwarnings('ignore::torch.jit.TracerWarning')
@pytest.mark.parametrize('dynamo', [False, True])
def test_onnx(dynamo, tmp_path):
    net, data = randomised(S.SurfaceNet(3, 4, 1, k=12)), walled(M.blob(40))
    model = Calls(lambda x, net: net(x, data.eigenbasis), net)
    run = in_onnx_runtime(model, (torch.randn(40, 3),), dynamo, tmp_path)
    assert_close(run(data.pos), model(data.pos), **CLOSE)


@pytest.mark.slow
def test_it_learns_laplaces_equation():
    data, net = square(13), S.SurfaceNet(1, 16, 1, 1, k=64)
    x, u = laplace(data, 96)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 200)
    for chosen in torch.randint(64, (200, 4)):
        optimizer.zero_grad()
        error(net(x[chosen], data.eigenbasis), u[chosen]).backward()
        optimizer.step()
        schedule.step()
    assert error(net(x[64:], data.eigenbasis), u[64:]) < 0.06
