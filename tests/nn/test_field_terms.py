"""The optional terms of ``SpectralUNet``, and what it promises on shapes."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from torch.func import functional_call, stack_module_state, vmap
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import FaceToEdge

from tests import graphs as G
from tests import meshes as M
from tests.programs import Calls
from tests.standin import StandIn
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpectralUNet,
    coarsen,
    fixed_vertices,
)

ALL = {'directional': True, 'local': True, 'medium': True}
SIDES = [(1, 0, 0), (0, 1, 0)]


def network(depth=0, width=8, **options):
    model = SpectralUNet(3, width, 2, depth, num_layers=2 + depth, **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def shape(data, k=12, **options):
    data = AddMeshEigenbasis(k, **options)(data)
    return HierarchicalClusterPool(1, surface=True)(data)


def with_pos(data, pos):
    return copy.copy(data).update({'pos': pos})


def square(n):
    data = M.square(n)
    return with_pos(data, torch.nn.functional.pad(data.pos[:, :2], (0, 1)))


def error(found, expected):
    gap = (found.float() - expected).norm(dim=-2) / expected.norm(dim=-2)
    return gap.mean()


@pytest.mark.parametrize('unit', [2.0**-32, 2.0**-14, 2.0**12])
@pytest.mark.parametrize('make', [M.sheet, M.lump])
def test_the_unit_of_length_does_not_matter_even_in_float16(make, unit):
    mesh, x, model = make(60), torch.randn(60, 3), network(1, **ALL)
    expected = model(x, shape(mesh, dirichlet=True))
    other = shape(with_pos(mesh, unit * mesh.pos), dirichlet=True)
    assert error(model(x, other), expected) < 1e-4
    with torch.autocast('cpu', torch.float16):
        out = model(x, other)
    assert error(out, expected) < 5e-3
    grads = torch.autograd.grad(out.float().sum(), [*model.parameters()])
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize('make', [M.blob, M.lump])
def test_only_direction_sees_a_rotation(make):
    mesh, x = make(50), torch.randn(50, 3)
    data, turned = (AddMeshEigenbasis(12)(m) for m in (mesh, M.moved(mesh)))
    blind, seeing = network(local=True, medium=True), network(directional=True)
    for other in (turned, with_pos(data, turned.pos)):
        assert error(blind(x, other), blind(x, data)) < 1e-3
    assert error(seeing(x, turned), seeing(x, data)) > 1e-2
    assert error(seeing(x, with_pos(data, data.pos + 3)), seeing(x, data)) < 1e-6


@pytest.mark.parametrize(
    'mesh',
    [
        M.blob(50),
        M.lump(50),
        square(7),
        M.loose(M.blob(20))[0],
        Data(pos=M.blob(99).pos),
    ],
    ids=['surface', 'volume', 'plane', 'soup', 'cloud'],
)
def test_direction_refuses_a_shape_that_was_turned_after_its_basis(mesh):
    model, transform = network(directional=True), AddMeshEigenbasis(8)
    data, x = transform(mesh), torch.randn(2 * mesh.num_nodes, 3)
    cos, sin = math.cos(0.03), math.sin(0.03)
    for matrix in [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], torch.eye(3)[[1, 0, 2]]:
        turned = with_pos(data, data.pos @ torch.as_tensor(matrix))
        with pytest.raises(ValueError, match='turned or mirrored'):
            model(x, Batch.from_data_list([data, turned]))
        out = model(x, Batch.from_data_list([data, transform(turned)]))
        assert out.isfinite().all()


@pytest.mark.parametrize('mesh', [M.blob(50), M.lump(50), square(7)])
def test_direction_refuses_a_hierarchy_from_before_a_rotation(mesh):
    model, data = network(1, directional=True), shape(mesh)
    x = torch.randn(2 * mesh.num_nodes, 3)
    moved, turned = (
        AddMeshEigenbasis(12)(with_pos(data, pos))
        for pos in (data.pos + 1, data.pos[:, [1, 0, 2]])
    )
    with pytest.raises(ValueError, match='after its hierarchy'):
        model(x, Batch.from_data_list([data, turned]))
    assert model(x, Batch.from_data_list([moved, shape(turned)])).isfinite().all()


@pytest.mark.parametrize('make', [M.blob, M.lump])
def test_the_unit_of_length_does_not_matter_on_a_coarsened_shape(make):
    mesh, model = make(60), network()
    data, other = (coarsen(shape(with_pos(mesh, u * mesh.pos))) for u in (1, 1024))
    x = torch.randn(data.num_nodes, 3)
    assert error(model(x, other), model(x, data)) < 1e-4


@pytest.mark.parametrize('make', [M.sheet, M.lump])
def test_messages_give_the_exact_gradient_of_a_linear_field(make):
    """The three channels send along the three axes. The unit of length is one, and the
    cells are so large that the bound on small cells plays no part."""
    mesh = make(40)
    mesh.pos = 1e5 * mesh.pos.double()
    slope = 1e-6 * torch.randn(mesh.pos.size(1)).double()
    model = SpectralUNet(
        1, 6, 1, num_layers=1, lambda_max=1, directional=True, local=True
    )
    model, block, seen = model.double(), model.blocks[0], []
    model.lin_in.weight.data.fill_(1)
    for parameter in (block.conv.weight, *block.local.lin_gate.parameters()):
        parameter.data.zero_()
    block.local.lin_sent.weight.data.fill_(1 / 24)
    block.local.lin_edge.weight.data = torch.eye(5).double()[2:]
    block.local.lin_out.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    model(mesh.pos @ slope[:, None], AddMeshEigenbasis(4)(mesh))
    found = seen[0][:, 0, : len(slope)]
    torch.testing.assert_close(found, slope.expand_as(found), atol=1e-10, rtol=0)


def test_copies_of_a_vertex_answer_as_one():
    mesh, x, model = M.blob(40), torch.randn(40, 3), network(1, **ALL)
    soup, vertex = M.loose(mesh)
    flat = network(**ALL)
    assert error(flat(x[vertex], shape(soup)), flat(x, shape(mesh))[vertex]) < 1e-4
    out = model(x[vertex], shape(soup))
    assert error(out, out.new_empty(40, 2).index_copy(0, vertex, out)[vertex]) < 1e-5


def test_a_periodic_mesh_has_no_seam():
    """Shifting the input around the torus shifts the output."""
    data, model = AddMeshEigenbasis(12, periodic=SIDES)(square(8)), network(**ALL)

    def run(grid):
        ids = torch.arange(8) % 7
        return model(grid[ids][:, ids].flatten(0, 1), data).view(8, 8, 2)[:7, :7]

    grid = torch.randn(7, 7, 3)
    shifted = run(grid.roll((2, 3), (0, 1)))
    torch.testing.assert_close(
        shifted, run(grid).roll((2, 3), (0, 1)), atol=1e-4, rtol=0
    )


def test_no_output_depends_on_which_periodic_copy_comes_first():
    """The input differs between the copies, as the positions do."""
    mesh, x, model = square(6), torch.randn(36, 3), network(**ALL)
    flipped = Data(pos=mesh.pos.flip(0), face=35 - mesh.face)
    data, flipped = map(AddMeshEigenbasis(12, periodic=SIDES), (mesh, flipped))
    assert error(model(x.flip(0), flipped).flip(0), model(x, data)) < 1e-4


@pytest.mark.parametrize('use_buffers', [False, True])
def test_an_average_of_one_network_is_that_network(use_buffers):
    """torch pairs the buffers of the network and its copy by their order."""
    data, x = shape(M.sheet(30), dirichlet=True), torch.randn(30, 3)
    model = network(width=4, lambda_max=50.0)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers)
    average.update_parameters(model)
    assert average(x, data).equal(model(x, data))


@pytest.mark.parametrize('width, k', [(8, 12), (256, 80)], ids=['small', 'large'])
def test_vmap_over_stacked_networks(width, k):
    data, x = shape(M.sheet(140), k, dirichlet=True), torch.randn(140, 3)
    models = [network(1, width, **ALL) for _ in range(2)]
    found = vmap(lambda *state: functional_call(models[0], state, (x, data)))(
        *stack_module_state(models)
    )
    assert error(found, torch.stack([model(x, data) for model in models])) < 1e-4


@pytest.mark.parametrize(
    'depth, dirichlet, options, most',
    [(0, False, {}, 2), (0, True, {}, 4), (1, False, {}, 4), (0, False, ALL, 5)],
)
def test_a_step_on_a_known_mesh_sends_no_mesh_to_the_host(
    depth, dirichlet, options, most
):
    data, model = shape(M.sheet(400), dirichlet=dirichlet), network(depth, **options)
    with StandIn() as device:
        data, model, x = (
            data.to('cuda'),
            model.to('cuda'),
            torch.ones(400, 3).to('cuda'),
        )
        model(x, data)
        with device.count() as counts:
            model(x, data).sum().backward()
    assert counts.waits <= most, counts.explain()
    # With fixed vertices, two hidden channels go to the host in each direction.
    assert counts.bytes_to_host <= 200 + dirichlet * 2 * 400 * 2 * 8


def test_refusals():
    x, mesh = torch.randn(30, 3), AddMeshEigenbasis(8, dirichlet=True)(M.sheet(30))
    ring, edges = AddLaplacianEigenbasis(8)(G.ring(30)), FaceToEdge(False)(mesh)
    for option in ALL:
        model = network(**{option: True})
        with pytest.raises(ValueError, match=f"'{option}=True' needs"):
            model(x, ring)
        with pytest.raises(ValueError, match='remove_faces=False'):
            model(x, FaceToEdge()(mesh))
        assert model(x, edges).equal(model(x, mesh))
    with pytest.raises(ValueError, match='surface=True'):
        network(1, local=True)(x, HierarchicalClusterPool(1, k=4)(edges))


class Surrogate(torch.nn.Module):
    def __init__(self, net, data):
        super().__init__()
        self.net, self.data = net, data

    def forward(self, x):
        return self.net(x, self.data)


@pytest.mark.slow
def test_an_export_runs_without_this_package_on_any_number_of_fields(tmp_path):
    model = Surrogate(network(1, **ALL), shape(M.sheet(60), dirichlet=True))
    fields, x = {'x': {0: torch.export.Dim('fields')}}, torch.randn(7, 60, 3)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=fields)
    torch.export.save(program, tmp_path / 'model.pt2')
    torch.save((x, model(x).detach()), tmp_path / 'example.pt')
    code = (
        "import sys, torch; sys.modules['torch_geometric_spectral'] = None\n"
        "x, y = torch.load('example.pt')\n"
        "net = torch.export.load('model.pt2').module()\n"
        'torch.testing.assert_close(net(x), y, atol=1e-4, rtol=1e-4)'
    )
    subprocess.run([sys.executable, '-c', code], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_an_export_fails_on_other_positions():
    data, x = shape(M.sheet(30)), torch.randn(30, 3)
    model = Calls(lambda pos, net: net(x, with_pos(data, pos)), network())
    program = torch.export.export(model, (data.pos,)).module()
    torch.testing.assert_close(program(data.pos), model(data.pos))
    with pytest.raises((IndexError, RuntimeError)):
        program(2 * data.pos)
    with pytest.raises(Exception, match='strict=True|Observed exception'):
        torch.export.export(Surrogate(network(), data), (x,), strict=True)


def train(model, loss, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


@pytest.mark.slow
def test_it_learns_laplaces_equation_from_wall_temperatures():
    data = AddMeshEigenbasis(32, dirichlet=True)(square(11))
    wall, model = fixed_vertices(data.eigenbasis), SpectralUNet(1, 16, 1, num_layers=2)
    x = torch.randn(120, 121, 1) * wall[:, None]
    stiffness, y = torch.tensor(M.finite_elements(data)[0]).float(), x.clone()
    inner = stiffness[~wall]
    y[:, ~wall] = -torch.linalg.solve(inner[:, ~wall], inner @ x)

    def loss(ids):
        return error(model(x[ids], data), y[ids])

    train(model, lambda: loss(torch.randint(100, [4])), 500)
    assert loss(slice(100, None)) < 0.03


@pytest.mark.slow
def test_it_carries_a_field_around_a_periodic_mesh():
    """The inputs are the field and the velocity, and hold no position."""
    data = AddMeshEigenbasis(24, periodic=SIDES)(square(13))
    model = SpectralUNet(3, 16, 1, num_layers=2, directional=True, local=True)
    waves = 2 * math.pi * torch.tensor([(1.0, 0), (0, 1), (1, 1), (1, -1)]).T

    def draw(n):
        height, phase = torch.randn(n, 1, 4) / 2, 6.3 * torch.rand(n, 1, 4)
        velocity = (2 * torch.rand(n, 1, 2) - 1).expand(-1, 169, -1)

        def at(step):
            angle = (data.pos[:, :2] - 0.02 * step * velocity) @ waves + phase
            return (height * angle.cos()).sum(-1, keepdim=True)

        return at, lambda u: u + 0.2 * model(torch.cat([u, velocity], -1), data)

    def loss():
        at, advance = draw(8)
        return error(advance(at(0)), at(1))

    train(model, loss, 500)
    at, advance = draw(32)
    u = at(0)
    with torch.no_grad():
        for _ in range(20):
            u = advance(u)
    assert error(u, at(20)) < 0.05
