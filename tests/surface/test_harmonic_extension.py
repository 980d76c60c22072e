import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from tests import meshes as M
from tests import standin
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    basis_view,
    fixed_vertices,
    from_spectrum,
    harmonic_extension,
    to_spectrum,
)
from torch_geometric_spectral.mesh import dirichlet


def prepared(data, k=2, **options):
    """Fixes the vertices with the lowest first coordinates."""
    data = data.clone()
    data.wall = data.pos[:, 0] <= data.pos[:, 0].quantile(0.2)
    return AddMeshEigenbasis(k, **{'dirichlet': 'wall'} | options)(data)


def dense(x, stiffness, fixed):
    stiffness, out = torch.as_tensor(stiffness), x.clone()
    load = -stiffness[~fixed][:, fixed] @ x[..., fixed, :]
    out[..., ~fixed, :] = torch.linalg.solve(stiffness[~fixed][:, ~fixed], load)
    return out


@pytest.mark.parametrize('solver', ['small', 'large', 'iterative'])
@pytest.mark.parametrize('mesh', [M.sheet(40), M.blob(40), M.lump(30)])
def test_it_solves_laplaces_equation_and_ignores_free_rows(mesh, solver, monkeypatch):
    if solver != 'small':
        monkeypatch.setattr(dirichlet, '_SMALL_SURFACE', 0)
        monkeypatch.setattr(dirichlet, '_SMALL_VOLUME', 0)
        monkeypatch.setattr(dirichlet, '_MAX_WORK', 1e9 if solver == 'large' else -1)
    data = prepared(mesh)
    x = torch.randn(2, data.num_nodes, 3, dtype=torch.float64)
    x[:, ~data.wall] = torch.nan
    expected = dense(x, M.finite_elements(mesh)[0], data.wall)
    torch.testing.assert_close(harmonic_extension(x, data), expected)


def test_copies_are_one_vertex():
    mesh = M.square(6)
    x = torch.randn(36, 2, dtype=torch.float64)
    soup, vertex = M.loose(mesh)
    soup.face = torch.cat([soup.face, soup.face[:, 20:30].flip(0)], dim=1)
    expected = harmonic_extension(x, prepared(mesh, dirichlet=True))[vertex]
    out = harmonic_extension(x[vertex], prepared(soup, dirichlet=True))
    torch.testing.assert_close(out, expected)

    data = prepared(mesh, dirichlet=True, periodic=[(0, 1)])
    vertex = torch.arange(36) // 6 * 5 + torch.arange(36) % 6 % 5
    copy = torch.eye(30, dtype=torch.float64)[vertex]
    stiffness = copy.T @ torch.tensor(M.finite_elements(mesh)[0]) @ copy
    expected = dense(x[:30], stiffness, torch.arange(30) // 5 % 5 == 0)[vertex]
    torch.testing.assert_close(harmonic_extension(x[vertex], data), expected)


@pytest.mark.parametrize('kind', ['delaunay', 'cloud'])
def test_it_uses_the_laplacian_of_the_basis(kind):
    pytest.importorskip('robust_laplacian')
    mesh = M.blob(60)
    mesh.pos = mesh.pos * torch.tensor([1.0, 1.0, 3.0])
    mesh = Data(pos=mesh.pos) if kind == 'cloud' else mesh
    options = {'delaunay': True, 'dtype': torch.float64}
    free = M.basis(mesh, 60, **options)
    duals = free['mass'][:, None] * free['vectors']
    data, x = prepared(mesh, **options), torch.randn(60, 1, dtype=torch.float64)
    expected = dense(x, duals * free['values'] @ duals.T, data.wall)
    torch.testing.assert_close(harmonic_extension(x, data), expected)
    if kind == 'delaunay':  # The same mesh without the option has another Laplacian.
        plain = prepared(mesh, dtype=torch.float64)
        assert (harmonic_extension(x, plain) - expected).abs().max() > 1e-3
    data.pos.requires_grad_()
    with pytest.raises(ValueError, match='no derivative by it'):
        harmonic_extension(x, data)


def test_shuffled_batches_factorise_each_shape_once(monkeypatch):
    two = M.union(M.sheet(12), M.sheet(9))  # Its second part has no fixed vertex.
    two.pos = torch.cat([two.pos, torch.full((1, 2), 9.0)])
    shapes = [
        prepared(two),
        prepared(M.sheet(15)),
        prepared(M.sheet(8), dirichlet=False),
    ]
    xs = [torch.randn(data.num_nodes, 2) for data in shapes]
    xs[1][:, 0] = torch.nan
    expected = [*map(harmonic_extension, xs[:2], shapes), torch.zeros(8, 2)]
    assert expected[0][:12].all() and not expected[0][12:].any()
    monkeypatch.setattr(dirichlet, 'splu', None)
    for order in [0, 1, 2], [2, 1, 0, 1]:
        batch = Batch.from_data_list([shapes[i] for i in order])
        out = harmonic_extension(torch.cat([xs[i] for i in order]), batch)
        torch.testing.assert_close(
            out, torch.cat([expected[i] for i in order]), equal_nan=True
        )


@pytest.mark.parametrize(
    'mesh, options',
    [(M.blob(14), {}), (M.lump(12), {}), (M.square(4), {'periodic': [(0, 1)]})],
)
def test_all_derivatives_match_finite_differences(mesh, options):
    size = mesh.num_nodes
    # Periodic partners move together.
    vertex = torch.arange(size)
    vertex = vertex // 4 * 4 + vertex % 4 % 3 if options else vertex
    base, wall = mesh.pos.double(), prepared(mesh).wall

    def function(x, shift):
        data = Data(**mesh.to_dict() | {'pos': base + shift[vertex], 'wall': wall})
        with torch.no_grad():
            data = AddMeshEigenbasis(1, dirichlet='wall', **options)(data)
        return harmonic_extension(x, data)

    x = torch.randn(2, size, 2, dtype=torch.float64, requires_grad=True)
    inputs = x, torch.zeros_like(base, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)

    data = prepared(Data(**mesh.to_dict() | {'pos': base}), **options)

    def moved(pos):
        return harmonic_extension(x.detach(), Data(**data.to_dict() | {'pos': pos}))

    expected = torch.autograd.functional.jacobian(moved, base)
    torch.testing.assert_close(torch.func.jacfwd(moved)(base), expected)
    torch.testing.assert_close(torch.func.jacrev(moved)(base), expected)


def test_vmap_autocast_and_a_device_agree():
    data, x = prepared(M.sheet(20)), torch.randn(3, 20, 2)
    expected = harmonic_extension(x, data)
    mapped = torch.vmap(lambda x: harmonic_extension(x, data))(x)
    torch.testing.assert_close(mapped, expected)
    with torch.autocast('cpu'):
        torch.testing.assert_close(harmonic_extension(x, data), expected)
    assert harmonic_extension(x.bfloat16(), data).dtype == torch.bfloat16
    with standin.StandIn():
        out = harmonic_extension(x.to('cuda'), data.to('cuda'))
        torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.slow
def test_it_compiles():
    data, x = prepared(M.sheet(20)), torch.randn(20, 2)
    compiled = torch.compile(lambda x: 2 * harmonic_extension(x, data), backend='eager')
    torch.testing.assert_close(compiled(x), 2 * harmonic_extension(x, data))


def test_a_view_extends_on_the_present_positions():
    data, x = prepared(M.sheet(20)), torch.randn(20, 1, dtype=torch.float64)
    data.pos, data.eigenbasis = (
        data.pos * torch.tensor([1, 3]),
        basis_view(data.eigenbasis),
    )
    expected = dense(x, M.finite_elements(data)[0], data.wall)
    torch.testing.assert_close(harmonic_extension(x, data), expected)


def test_the_modes_hold_what_the_extension_leaves():
    data = prepared(M.square(5), 9, dirichlet=True)
    x, basis = torch.randn(25, 1), data.eigenbasis
    lift = harmonic_extension(x, data)
    assert lift[fixed_vertices(basis)].equal(x[fixed_vertices(basis)])
    rest = from_spectrum(to_spectrum(x - lift, basis), basis)
    np.testing.assert_allclose(lift + rest, x, atol=1e-5)


def test_refusals():
    data, x = prepared(M.square(3)), torch.ones(9, 1)
    for change, message in [
        ({'eigenbasis': None}, 'dirichlet=True'),
        ({'eigenbasis': M.basis(M.square(3))}, 'dirichlet=True'),
        ({'pos': data.pos**2}, 'stale'),
        ({'pos': None}, 'were deleted'),
        ({'face': None}, 'remove_faces=False'),
    ]:
        with pytest.raises(ValueError, match=message):
            harmonic_extension(x, Data(**data.to_dict() | change))
    with pytest.raises(ValueError, match='cells_to_vertices'):
        harmonic_extension(x[:8], data)
