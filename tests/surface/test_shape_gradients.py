"""The derivative by the positions, against finite differences of the whole pipeline."""

import math

import pytest
import torch
from torch_geometric.data import Batch, Data

import torch_geometric_spectral as S
from tests import meshes as M
from tests import standin
from torch_geometric_spectral.edge_grad import eigenpairs, geometry
from torch_geometric_spectral.solve import sparse


def disc(rings, sectors=8):
    """Most of its eigenvalues come in tied pairs."""
    ring, sector = torch.cartesian_prod(torch.arange(rings), torch.arange(sectors)).T
    angle = 2 * math.pi / sectors * (sector + ring / 2).double()
    pos = (ring[:, None] + 1) / rings * torch.stack([angle.cos(), angle.sin()], dim=1)
    own, after = (
        1 + ring * sectors + sector,
        1 + ring * sectors + (sector + 1) % sectors,
    )
    inner = (after - sectors).clamp(min=0) * (ring > 0)
    outer = torch.stack([own, own + sectors, after])[:, ring < rings - 1]
    face = torch.cat([torch.stack([inner, own, after]), outer], dim=1)
    return Data(pos=torch.cat([pos.new_zeros(1, 2), pos]), face=face)


def walled(data, wall):
    data.wall = wall(data.pos)
    return data


def with_stray(data):
    return Data(pos=torch.cat([data.pos, data.pos[:1] - 1]), face=data.face)


def weighted_sum(tensor):
    return (tensor * torch.arange(tensor.numel()).cos().view(tensor.shape)).sum()


def signal(data):
    x = torch.arange(2.0 * data.num_nodes).square().sin().view(-1, 2)
    return x.to(data.eigenbasis['mass'].dtype)


def heat(values):
    return torch.exp(-values.sqrt() / 4)


def module(make, call):
    def run(data):
        torch.manual_seed(0)
        x, net = signal(data), make(data.eigenbasis['values'].size(1))
        net = net.to(x.dtype).eval()
        for parameter in net.parameters():  # Splines start flat, or at zero.
            parameter.data += 0.3 * torch.randn(parameter.shape)
        return call(net, x, data)

    return run


def on_basis(net, x, data):
    return net(x, data.eigenbasis)


def on_data(net, x, data):
    return net(x, data)


def on_edges(net, x, data):
    return net(x, data.face[[0, 1, 1, 0]].view(2, -1), basis=data.eigenbasis)


def kernel(data):
    nodes = torch.arange(data.num_nodes)
    return S.spectral_kernel(data.eigenbasis, heat, nodes[:, None], nodes)


def projection(data):
    return S.from_spectrum(
        S.to_spectrum(signal(data), data.eigenbasis), data.eigenbasis
    )


TERMS = {'directional': True, 'local': True, 'medium': True}
USES = {
    'SurfaceConv': module(lambda k: S.SurfaceConv(2, 3, k), on_basis),
    'oriented': module(lambda k: S.SurfaceConv(2, 3, k, oriented=True), on_basis),
    'fewer modes': module(lambda k: S.SurfaceConv(2, 3, k - 4), on_basis),
    'SurfaceNet': module(
        lambda k: S.SurfaceNet(2, 4, 2, k=k),
        lambda net, x, data: net(x, data.eigenbasis, torch.zeros(len(x)).long()),
    ),
    'SpectralUNet': module(lambda k: S.SpectralUNet(2, 4, 1, num_layers=2), on_data),
    'all terms': module(
        lambda k: S.SpectralUNet(2, 4, 1, num_layers=1, **TERMS), on_data
    ),
    'GalerkinConv': module(lambda k: S.GalerkinConv(2, 4), on_data),
    'Bruna': module(lambda k: S.SpectralBrunaConv(2, 3, k=k), on_edges),
    'spatio': module(lambda k: S.SpatioSpectralConv(2, 3, k=k), on_edges),
    'response': module(
        lambda k: S.SurfaceConv(2, 3, k),
        lambda net, _, d: net.response(d.eigenbasis).sum(0),
    ),
    'filter': lambda data: S.spectral_filter(signal(data), data.eigenbasis, heat),
    'diagonal': lambda data: S.spectral_diagonal(data.eigenbasis, heat),
    'signature': lambda data: S.heat_kernel_signature(data.eigenbasis, 3),
    'kernel': kernel,
    'projection': projection,
    'energy': lambda data: S.spectral_energy(signal(data), data.eigenbasis)[-1],
    'mass': lambda data: data.eigenbasis['mass'],
    'values': lambda data: data.eigenbasis['values'],
}


def assert_whole(
    mesh, use, k, *, vertex=None, dtype=torch.float64, tolerance=1e-3, **options
):
    """Rows with the same ``vertex`` move together."""

    def loss(pos, dtype):
        data = Data(**mesh.to_dict() | {'pos': pos})
        return weighted_sum(use(S.AddMeshEigenbasis(k, dtype=dtype, **options)(data)))

    base = mesh.pos.double()
    directions = torch.randn(2, *base.shape, dtype=torch.float64)
    directions = directions if vertex is None else directions[:, vertex]
    step = 1e-5 / len(base) ** 0.5
    rises = [
        [loss(base + s * d, torch.float64) for s in (step, -step)] for d in directions
    ]
    expected = torch.tensor([(a - b).item() / (2 * step) for a, b in rises])
    pos = base.to(dtype, copy=True).requires_grad_()
    value = loss(pos, dtype)
    torch.testing.assert_close(value, loss(pos.detach(), dtype), atol=1e-4, rtol=1e-4)
    (grad,) = torch.autograd.grad(value, pos)
    error = (directions * grad).sum((1, 2)) - expected
    assert error.norm() < tolerance * expected.norm()


@pytest.mark.parametrize('use', USES)
@pytest.mark.parametrize('tied', [False, True])
def test_every_use_of_a_basis(use, tied):
    mesh = disc(3) if tied else M.blob(25)
    values = M.basis(mesh, 12)['values'][0]
    assert (values.diff() < 1e-6 * values[1:]).any() == tied
    # These filters do not fade, so their band must end with a whole eigenspace.
    k = int(M.basis(mesh, 12)['count'])
    assert_whole(mesh, USES[use], k)


SOUP, SOUP_VERTEX = M.loose(M.sheet(14))
AROUND = torch.arange(25) // 5 % 4 * 5 + torch.arange(25) % 5 % 4
MIDDLE = walled(M.square(9, 5), lambda pos: pos[:, 0] == 0.5)
SHAPES = {
    'fixed': (disc(4), 9, {'dirichlet': True}),
    'triple': (M.octahedron(), 4, {}),
    'all modes': (M.sheet(12), 16, {}),
    'volume': (M.lump(20), 9, {}),
    'tied volume': (M.cube(4), 7, {'dirichlet': True}),
    'welded': (SOUP, 7, {'vertex': SOUP_VERTEX}),
    'periodic': (M.square(5), 16, {'vertex': AROUND, 'periodic': [(1, 0), (0, 1)]}),
    'one cell thick': (
        M.square(6, 2),
        3,
        {'vertex': torch.arange(12) // 2, 'periodic': [(0, 1)]},
    ),
    'two pieces': (MIDDLE, 8, {'dirichlet': 'wall'}),
    'one free vertex': (M.square(3), 4, {'dirichlet': True}),
    'components': (with_stray(M.union(disc(2), M.sheet(12))), 8, {}),
}


@pytest.mark.parametrize('name', SHAPES)
@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
def test_every_kind_of_shape(name, mass, monkeypatch):
    monkeypatch.setattr(geometry, '_ENTRIES', 100)
    mesh, k, options = SHAPES[name]

    def use(data):
        return USES['SurfaceConv'](data) + data.eigenbasis['mass'][:, None]

    assert_whole(mesh, use, k, mass=mass, **options)


@pytest.mark.slow
@pytest.mark.parametrize('name', [name for name in SHAPES if name != 'one free vertex'])
@pytest.mark.parametrize('use', ['all terms', 'SurfaceNet'])
def test_the_networks_on_every_kind_of_shape(name, use):
    mesh, k, options = SHAPES[name]
    # 'GalerkinConv' does not fade, so its band must end with a whole eigenspace.
    given = {key: value for key, value in options.items() if key != 'vertex'}
    stored = M.basis(mesh, k, **given)
    k = int(stored['count'][0]) if stored['cutoff'][0] else k
    assert_whole(mesh, USES[use], k, **options)


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
@pytest.mark.parametrize('factorised', [False, True])
def test_modes_that_were_never_solved_for(mass, factorised, monkeypatch):
    monkeypatch.setattr(eigenpairs, '_SMALL', 0)
    monkeypatch.setattr(eigenpairs, '_SPARE', 3)
    monkeypatch.setattr(sparse, '_NARROW', float(factorised))
    assert_whole(disc(5), USES['filter'], 8, mass=mass, dirichlet=True)


@pytest.mark.slow
@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
@pytest.mark.parametrize(
    'mesh, wall',
    [(disc(16, 40), False), (walled(M.square(27), lambda p: p[:, 0] == 0.5), 'wall')],
)
def test_float32_with_the_sparse_solver(mesh, wall, mass):
    options = {'dtype': torch.float32, 'mass': mass, 'dirichlet': wall}
    assert_whole(mesh, USES['SurfaceConv'], 12, tolerance=1e-2, **options)


@pytest.mark.parametrize('stretch', [1e-6, 4e-6, 1e-5, 1e-4, 1e-3])
def test_float32_near_a_tie(stretch):
    mesh = disc(3)
    mesh.pos[:, 0] *= 1 + stretch
    assert_whole(mesh, USES['SurfaceConv'], 12, dtype=torch.float32, tolerance=1e-2)


def moving(mesh, k=8, **options):
    mesh = mesh.clone()
    mesh.pos = mesh.pos.float().requires_grad_()
    return S.AddMeshEigenbasis(k, **options)(mesh)


def gradient(conv, data, pos, rows=slice(None)):
    out = conv(torch.ones_like(data.pos) + data.pos**2, data.eigenbasis)
    return torch.autograd.grad(weighted_sum(out[rows]), pos)[0]


def test_batches_caches_and_devices_agree(tmp_path):
    conv, mesh = S.SurfaceConv(2, 3, 8), disc(3)
    data = moving(mesh, cache_dir=tmp_path)
    expected = gradient(conv, data, data.pos)
    constant, other = S.AddMeshEigenbasis(8)(M.sheet(9)), moving(disc(2, 5))
    for rest, first in ([constant], 0), ([constant, other], 1):
        data = moving(mesh, cache_dir=tmp_path)
        batch = Batch.from_data_list([*rest[:first], data, *rest[first:]])
        out = gradient(conv, batch, data.pos, batch.batch == first)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-3)
    with standin.StandIn():
        data = moving(mesh.to('cuda'))
        out = conv.to('cuda')(1 + data.pos**2, data.eigenbasis).cpu()
        (out,) = torch.autograd.grad(weighted_sum(out), data.pos)
        torch.testing.assert_close(out.cpu(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_compiled_model_agrees_and_a_script_refuses():
    conv, data, again = S.SurfaceConv(2, 3, 8), moving(disc(3)), moving(disc(3))
    with pytest.raises(Exception, match='Call the model itself'):
        torch.jit.script(conv)(data.pos, data.eigenbasis)
    out = gradient(torch.compile(conv, backend='aot_eager'), again, again.pos)
    torch.testing.assert_close(out, gradient(conv, data, data.pos))


def test_signatures_as_features():
    transform = S.AddHeatKernelSignature(3)
    assert_whole(SHAPES['components'][0], lambda data: transform(data).x, 8)


def test_positions_and_basis_must_both_carry_the_derivative():
    net, data = S.SpectralUNet(2, 4, 1), moving(disc(3))
    constant = S.AddMeshEigenbasis(8)(data.clone().detach('pos'))
    for pos, basis, message in [
        (data.pos, constant.eigenbasis, "Apply 'AddMeshEigenbasis' after"),
        (constant.pos, data.eigenbasis, 'detached afterwards'),
    ]:
        mixed = Data(pos=pos, face=data.face, eigenbasis=basis)
        for call in (lambda d: net(d.pos, d), S.AddHeatKernelSignature()):
            with pytest.raises(ValueError, match=message):
                call(mixed)


def test_a_hierarchy_is_refused():
    data = S.HierarchicalClusterPool(1, surface=True)(moving(disc(3)))
    net = S.SpectralUNet(2, 4, 1, depth=1)
    for call in (lambda: net(data.pos, data), lambda: S.get_level(data, 0)):
        with pytest.raises(ValueError, match='depth=0'):
            call()


def test_a_filter_by_hand_is_right_or_refused():
    def by_hand(data):
        basis = data.eigenbasis
        gains = torch.exp(-basis['values'] / 9)[..., None]
        return S.from_spectrum(gains * S.to_spectrum(signal(data), basis), basis)

    assert_whole(M.blob(25), by_hand, 8)
    with pytest.raises(ValueError, match="Write the filter with 'spectral_filter'"):
        assert_whole(disc(3), by_hand, 8)


def test_what_has_no_whole_derivative_is_refused():
    data, conv = moving(disc(3)), S.SurfaceConv(2, 3, 8)
    pos, face, basis = data.pos, data.face, data.eigenbasis

    def area(pos):
        return S.AddMeshEigenbasis(4)(Data(pos=pos, face=face)).eigenbasis['mass'].sum()

    def forward_mode():
        with torch.autograd.forward_ad.dual_level():
            area(torch.autograd.forward_ad.make_dual(pos.detach(), pos.detach()))

    free = S.SpectralBrunaConv(2, 3, k=8, multiplier='free')
    for message, call in [
        ('point cloud', lambda: moving(Data(pos=pos.detach()))),
        ('delaunay=True', lambda: moving(disc(3), delaunay=True)),
        ('A view of some', lambda: conv(pos[:9], S.basis_view(basis, torch.arange(9)))),
        ('only first', lambda: torch.autograd.grad(area(pos), pos, create_graph=True)),
        ('only first', lambda: torch.func.grad(area)(pos)),
        ('only first', lambda: torch.func.jacfwd(area)(pos)),
        ('only first', forward_mode),
        ('autocast', torch.autocast('cpu')(lambda: conv(pos, basis))),
        ("multiplier='spline'", lambda: free(pos, None, basis=basis)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
