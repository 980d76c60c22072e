"""Volumes, fixed vertices, welding and the consistent mass."""

import meshio
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_trimesh

from tests import graphs as G
from tests import meshes as M
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    SurfaceNet,
    basis_view,
    check_mesh_eigenbasis,
    fixed_vertices,
    spectral_filter,
)

MASSES = ['lumped', 'consistent']
either_mass = pytest.mark.parametrize('mass', MASSES)


@pytest.fixture(scope='module')
def published(data_dir):
    return np.load(data_dir / 'meshes/eigen_references.npz')


def heated(x, basis):
    return spectral_filter(x, basis, lambda values: torch.exp(-values / 50))


@given(st.booleans(), st.sampled_from(MASSES), st.floats(0, 0.8), st.integers(0, 1000))
def test_against_a_dense_solve(volume, mass, share, seed):
    """Many fixed vertices cut the free ones into pieces."""
    data, rng = (M.lump if volume else M.sheet)(25, seed), np.random.default_rng(seed)
    data.fixed = rng.permutation(25) <= int(25 * share)
    basis = M.basis(data, 8, mass=mass, dirichlet='fixed', dtype=torch.float64)
    stiffness, masses = M.finite_elements(data, mass)
    free = np.ix_(~data.fixed, ~data.fixed)
    values, modes = scipy.linalg.eigh(stiffness[free], masses[free])
    vectors = np.zeros((25, min(8, len(values))))
    vectors[~data.fixed] = modes[:, :8]
    np.testing.assert_allclose(M.kept_values(basis), values[:8], 1e-7, 1e-8)
    np.testing.assert_allclose(basis['cutoff'], [[*values[8:], 0][0]], 1e-7)
    np.testing.assert_allclose(basis['mass'], masses.sum(axis=1), 1e-7)
    duals = basis.get('duals', basis['mass'][:, None] * basis['vectors'])
    projection = vectors @ vectors.T @ masses
    np.testing.assert_allclose(basis['vectors'] @ duals.T, projection, atol=1e-6)
    assert fixed_vertices(basis).tolist() == data.fixed.tolist()
    assert not basis['vectors'][data.fixed].any()


def test_the_mass_joins_vertices_that_the_stiffness_does_not():
    data = M.cube(3)
    data.fixed = ~(data.pos == data.pos[:, :1]).all(dim=1)  # All but the diagonal.
    stiffness, mass = (m[::13, ::13] for m in M.finite_elements(data, 'consistent'))
    values = M.kept_values(M.basis(data, dirichlet='fixed', mass='consistent'))
    np.testing.assert_allclose(values, scipy.linalg.eigvalsh(stiffness, mass), 1e-5)


@pytest.mark.parametrize('name', ['vessel', 'cube'])
def test_published_volumes(published, name):
    expected = published[f'{name}_eigenvalues'].ravel()
    data = Data(pos=published[f'{name}_pos'], tetra=published[f'{name}_tetra'].T)
    values = M.kept_values(M.basis(data, len(expected) + 3, mass='consistent'))
    atol = 1e-4 * expected[1]
    np.testing.assert_allclose(values[: len(expected)], expected, 1e-4, atol)


def polygon(corners, steps):
    """Each square of a grid on [0, 3]² is cut along both diagonals."""
    n = 3 * steps + 1
    grid = np.indices((n, n)).reshape(2, -1).T
    pos = np.r_[grid, grid + 0.5] / steps
    start = np.flatnonzero((grid < n - 1).all(axis=1))[:, None]
    halves = [(0, 1), (1, n + 1), (n + 1, n), (n, 0)]
    face = np.concatenate([start + [a, b, n * n] for a, b in halves])
    return M.mesh(pos, face[Path(corners).contains_points(pos[face].mean(axis=1))])


@pytest.mark.parametrize(
    'name, corners, scale',
    [
        ('l_shape', [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)], 1),
        ('drums', [(0, 0), (0, 1), (2, 3), (2, 2), (3, 2), (2, 1), (1, 1), (1, 0)], 2),
        ('drums', [(1, 0), (0, 1), (0, 2), (2, 2), (2, 3), (3, 2), (2, 1), (1, 1)], 2),
    ],
)
def test_convergence_to_published_membranes(published, name, corners, scale):
    """Conforming elements come from above, as h^(4/3) at worst at these corners."""
    exact = published[f'{name}_eigenvalues'][:5] * scale**2
    coarse, fine = (
        M.kept_values(
            M.basis(polygon(corners, n), 5, dirichlet=True, mass='consistent')
        )
        / exact
        - 1
        for n in (10, 20)
    )
    assert (fine > 0).all() and (fine < coarse / 2.4).all() and fine.max() < 0.006


@either_mass
def test_a_cube_whose_tetrahedra_include_flat_ones(mass):
    pos = M.cube(9).pos
    data = Data(pos=pos, tetra=scipy.spatial.Delaunay(pos).simplices.T)
    free, held = (M.basis(data, 4, mass=mass, dirichlet=d) for d in (False, True))
    np.testing.assert_allclose(M.kept_values(free) / np.pi**2, [0, 1, 1, 1], 0.03)
    np.testing.assert_allclose(held['values'][0, 0], 3 * np.pi**2, 0.07)
    assert fixed_vertices(held).equal((pos % 1 == 0).any(dim=1))
    assert held['mass'].sum().item() == pytest.approx(1)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_slivers_in_a_turned_and_rounded_grid(dtype):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    pos = (M.cube(8).pos.numpy() @ turn).round(6)
    tetra = scipy.spatial.Delaunay(pos).simplices.T
    data = Data(pos=torch.tensor(pos, dtype=dtype), tetra=tetra)
    held = M.basis(data, 4, dirichlet=True)
    np.testing.assert_allclose(held['values'][0, 0], 3 * np.pi**2, 0.07)


def layered(first, stagger=0.0):
    """Rows that thin out towards y = 0 from both sides, as in a wake."""
    side = np.geomspace(first, 10, 12)
    x, y = np.meshgrid(np.arange(8) / 70, np.r_[-side[::-1], 0, side])
    x[::2] += stagger / 70
    ids = np.arange(x.size).reshape(x.shape)
    a, b, c, d = ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]
    faces = np.r_[np.dstack([a, b, c]), np.dstack([a, c, d])].reshape(-1, 3)
    data = M.mesh(np.c_[x.ravel(), y.ravel()], faces)
    return data.update({'wall': data.pos[:, 1] == 0})


@pytest.mark.parametrize('stagger', [0, 0.5])
@pytest.mark.parametrize('dirichlet', [False, 'wall'])
def test_a_boundary_layer_is_kept(stagger, dirichlet):
    data = layered(1e-6, stagger)
    free = ~data.wall.numpy() | (not dirichlet)
    stiffness, mass = (m[free][:, free] for m in M.finite_elements(data))
    exact = 1 / scipy.linalg.eigvalsh(mass, stiffness + mass)[:-5:-1] - 1
    stored = M.basis(data, 4, dirichlet=dirichlet)
    np.testing.assert_allclose(M.kept_values(stored), exact, 1e-3, 1e-5)
    assert (stored['mass'] > 0).all()


def test_a_layer_too_thin_to_solve_is_refused():
    with pytest.raises(ValueError, match='Thicken'):
        M.basis(layered(1e-11))


def test_gradients_in_a_volume_and_on_fixed_vertices():
    data = M.lump(20)
    data.pos[:5, 0], data.fixed = 0, torch.arange(20) < 5
    basis = M.basis(data, 20, dirichlet='fixed', mass='consistent', dtype=torch.float64)
    slopes = basis['gradients'] @ (basis['duals'].T @ data.pos[:, 0].double())
    assert_close(slopes, torch.eye(3)[:1].expand(20, 3).double())


@pytest.mark.parametrize(
    'data, options',
    [
        (M.blob(40), {}),
        (M.blob(40), {'delaunay': True}),
        (M.sheet(40), {'dirichlet': True, 'mass': 'consistent'}),
        (M.lump(30), {'weld': True, 'dirichlet': True}),
    ],
)
def test_loose_and_repeated_cells_give_the_clean_result(data, options):
    soup, vertex = M.loose(data)
    name = 'tetra' if 'tetra' in data else 'face'
    soup[name] = torch.cat([soup[name], soup[name][:, ::2].flip(0)], dim=1)
    clean, welded = (M.basis(d, 8, **options) for d in (data, soup))
    shares = clean['mass'] / vertex.bincount()
    assert_close([welded['values'], welded['mass']], [clean['values'], shares[vertex]])
    x, net = torch.randn(data.num_nodes, 2), SurfaceNet(2, 8, 1, k=8)
    expected = net(x, clean, face=data[name])
    out = net(x[vertex], welded, face=soup[name])[: len(expected)]
    assert_close(out, expected, atol=1e-3, rtol=0)


def test_a_fixed_boundary_beside_delaunay():
    data = M.cube(12)
    pos = data.pos[data.pos[:, 2] == 0, :2]
    square = M.mesh(pos, scipy.spatial.Delaunay(pos).simplices)
    values = M.kept_values(M.basis(square, 1, dirichlet=True, delaunay=True))
    np.testing.assert_allclose(values, [2 * np.pi**2], 0.02)


def test_what_stays_apart():
    soup = M.loose(M.octahedron())[0]
    assert len(M.basis(soup, weld=False)['count']) == 8
    assert len(M.basis(Batch.from_data_list([soup, soup]))['count']) == 2


def test_one_marked_copy_fixes_its_vertex():
    soup, vertex = M.loose(M.octahedron())
    soup.fixed = torch.arange(24) == 0
    assert fixed_vertices(M.basis(soup, dirichlet='fixed')).equal(vertex == vertex[0])


@pytest.mark.parametrize('suffix', ['stl', 'ply', 'obj'])
def test_surface_files(tmp_path, suffix):
    data, path = M.blob(60), tmp_path / f'blob.{suffix}'
    trimesh.Trimesh(data.pos, data.face.T, process=False).export(path)
    if suffix == 'obj':  # Two texture charts, whose seam doubles its vertices.
        ids = data.face.T.numpy() + 1
        charts = ids + 60 * (data.pos[data.face[0], :1] > 0).numpy()
        with open(path, 'w') as file:
            np.savetxt(file, data.pos, 'v %.9g %.9g %.9g')
            np.savetxt(file, np.random.default_rng(0).random((120, 2)), 'vt %g %g')
            np.savetxt(
                file, np.dstack([ids, charts]).reshape(-1, 6), 'f' + ' %d/%d' * 3
            )
    read = from_trimesh(trimesh.load(path, force='mesh', process=False))
    assert (read.num_nodes > 60) == (suffix != 'ply')
    assert_close(M.basis(read)['values'], M.basis(data)['values'], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('suffix, kind', [('msh', 'gmsh22'), ('vtk', 'vtk')])
def test_volume_files(tmp_path, suffix, kind):
    data, path = M.lump(30), tmp_path / f'lump.{suffix}'
    hull = scipy.spatial.ConvexHull(data.pos).simplices
    cells = [('triangle', hull), ('tetra', data.tetra.T.numpy())]
    meshio.Mesh(data.pos.double().numpy(), cells).write(path, kind)
    read = meshio.read(path, 'gmsh' if suffix == 'msh' else kind)
    face, tetra = (read.cells_dict[name].T for name in ('triangle', 'tetra'))
    volume = AddMeshEigenbasis(16)(Data(pos=read.points, face=face, tetra=tetra))
    assert_close(volume.eigenbasis['values'], M.basis(data)['values'])
    assert Batch.from_data_list([volume, volume]).tetra.max() == 59


@pytest.mark.filterwarnings('error::UserWarning:torch_geometric')
def test_a_data_set_of_volumes(tmp_path):
    transform = AddMeshEigenbasis(8, dirichlet=True, mass='consistent')
    assert repr(transform).endswith("float32, dirichlet=True, mass='consistent')")
    G.Stored(tmp_path, [M.lump(40), M.cube(5)], transform)
    volumes = list(G.Stored(tmp_path, None, transform))
    batch, net = Batch.from_data_list(volumes), SurfaceNet(3, 8, 1, k=8)
    check_mesh_eigenbasis(batch)
    outs = [net(v.pos, v.eigenbasis, face=v.tetra) for v in (*volumes, batch)]
    assert_close(outs.pop(), torch.cat(outs), atol=1e-4, rtol=1e-4)
    assert batch.to_data_list()[1].tetra.equal(M.cube(5).tetra)


def test_a_batch_that_mixes_options_is_right_or_refused():
    options = [{}, {'dirichlet': True}, {'weld': False}, {'mass': 'consistent'}]
    shapes = [AddMeshEigenbasis(8, **o)(M.loose(M.sheet(20))[0]) for o in options]
    outs = [
        heated(s.pos, s.eigenbasis)
        for s in (*shapes[:3], Batch.from_data_list(shapes[:3]))
    ]
    assert_close(outs.pop(), torch.cat(outs))
    batch = Batch.from_data_list(shapes)
    with pytest.raises(ValueError, match='mixes'):
        heated(batch.pos, batch.eigenbasis)


def test_each_option_has_its_own_cache_entry(tmp_path):
    data = M.sheet(20)
    data.left, data.low = (data.pos < 0.3).T
    twice = Data(pos=data.pos, face=data.face.repeat(1, 2))
    cases = [(data, {'dirichlet': d}) for d in (False, True, 'left', 'low')]
    cases += [(M.loose(data)[0], {'weld': weld}) for weld in (True, False)]
    cases += [(data, {'mass': 'consistent'}), (twice, {})]
    for shape, options in 2 * cases:
        stored = M.basis(shape, cache_dir=tmp_path, **options)
        assert_close(stored, M.basis(shape, **options))
    M.basis(data, cache_dir=tmp_path, weld=False)  # The same result as the first.
    assert len(list(tmp_path.glob('*.safetensors'))) == len(cases)


def test_faces_are_checked_against_the_basis():
    data, net = M.blob(30), SurfaceNet(3, 4, 1, k=8)
    other = M.basis(M.relabel(data, torch.randperm(30)), 8)
    with pytest.raises(ValueError, match='another mesh'):
        net(data.pos, other, face=data.face)
    assert len(net(data.pos, basis_view(other), face=data.face[:, :3])) == 3


@pytest.mark.parametrize(
    'data, options, message',
    [
        (M.loose(M.cube(2))[0], {}, 'weld=True.*weld=False'),
        (M.cube(2), {'delaunay': True}, 'for triangles'),
        (M.cube(2), {'dirichlet': True}, 'every vertex'),
        (M.loose(M.octahedron())[0], {'dirichlet': True}, 'closed'),
        (M.octahedron([(0.5, 0.5, 0)], [(0, 6, 1)]), {'dirichlet': True}, 'closed'),
        (M.sheet(40), {'dirichlet': True, 'delaunay': True}, 'set them free'),
        (M.kite(), {'dirichlet': 'fixed'}, 'no such attribute'),
        (M.kite(), {'dirichlet': 'pos'}, 'one boolean for each'),
        (M.kite(), {'dirichlet': torch.ones(4).bool()}, 'Store a mask'),
        (M.kite(), {'weld': 1e-6}, 'no tolerance'),
        (M.kite(), {'mass': 'full'}, "'lumped' or 'consistent'"),
        (M.kite(), {'mass': 'consistent', 'delaunay': True}, 'no consistent mass'),
        (Data(pos=M.blob(40).pos), {'mass': 'consistent'}, 'point cloud'),
        (Data(pos=M.blob(40).pos), {'dirichlet': True}, 'point cloud'),
        (Data(pos=M.blob(40).pos.repeat(2, 1)), {'weld': False}, 'keep them apart'),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(ValueError, match=message) as error:
        M.basis(data, **options)
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    'sizes', [(10**10, 4, 1), (4, 10**5, 1), (4, 4, 10**9), (4, 4, 1, 10**10)]
)
def test_huge_networks_are_refused(sizes):
    with pytest.raises(ValueError, match='limit|at most'):
        SurfaceNet(*sizes)
