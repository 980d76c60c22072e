import sys
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import get_mesh_laplacian

from tests import graphs as G
from tests import meshes as M
from torch_geometric_spectral import (
    AddHeatKernelSignature,
    AddMeshEigenbasis,
    SpectralBrunaConv,
    SurfaceNet,
    basis_cache,
    check_mesh_eigenbasis,
    heat_kernel_signature,
    spectral_filter,
)
from torch_geometric_spectral.basis import disk

OCTAHEDRON = [0, 2, 2, 2, 3, 3]
SPHERE = [0] + [2] * 3 + [6] * 5
either_laplacian = pytest.mark.parametrize('delaunay', [False, True])


def spectrum(data, k=16, **options):
    return M.kept_values(M.basis(data, k, **options))


def cloud(pos):
    return Data(pos=torch.as_tensor(pos).float())


@either_laplacian
@pytest.mark.parametrize(
    'vertices, faces',
    [
        ([], []),
        ([], [(0, 0, 2)]),
        ([(0.5, 0.5, 0)], [(0, 6, 1)]),
        ([(1, 0, 0)], [(0, 6, 1)]),
        ([(3, 3, 3)], []),
    ],
    ids=['clean', 'repeated corner', 'flat face', 'duplicate corner', 'stray vertex'],
)
def test_the_octahedron_with_defects(vertices, faces, delaunay):
    data = M.moved(M.octahedron(vertices, faces))  # So that flat is not exactly flat.
    basis = M.basis(data, delaunay=delaunay)
    np.testing.assert_allclose(M.kept_values(basis), OCTAHEDRON, atol=1e-5)
    assert basis['mass'].sum().item() == pytest.approx(4 * 3**0.5, rel=1e-5)
    net = SurfaceNet(16, 8, 2, k=16)
    out = net(heat_kernel_signature(basis), basis)
    out.square().sum().backward()
    assert out.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@either_laplacian
@pytest.mark.parametrize('scale, shift', [(1e-5, 0), (1e5, 0), (1, 1e6)])
def test_the_octahedron_at_any_scale_and_place(scale, shift, delaunay):
    data = M.octahedron()
    data.pos = data.pos * scale + shift
    values = spectrum(data, delaunay=delaunay) * scale**2
    np.testing.assert_allclose(values, OCTAHEDRON, atol=1e-5)


def test_the_kite_keeps_its_negative_weight():
    basis = M.basis(M.kite(), 4)
    np.testing.assert_allclose(M.kept_values(basis), [0, 0.375, 3, 4.5], atol=1e-6)
    weighted = basis['mass'][:, None] * basis['vectors']
    assert (weighted * basis['values'] @ weighted.T)[0, 1] == pytest.approx(0.75, 1e-5)
    flipped = spectrum(M.kite(), delaunay=True)
    np.testing.assert_allclose(flipped, [0, 0.75, 1.125, 1.5], atol=1e-6)


def test_three_triangles_on_one_edge():
    tips = [(0.5, 0.75**0.5 * np.cos(a), 0.75**0.5 * np.sin(a)) for a in (0, 2, 4)]
    book = M.mesh([(0, 0, 0), (1, 0, 0), *tips], [(0, 1, 2), (0, 1, 3), (0, 1, 4)])
    np.testing.assert_allclose(spectrum(book), [0, 4, 4, 6, 6], atol=1e-5)


@pytest.mark.parametrize('k, count', [(1, 1), (3, 1), (4, 4), (5, 4), (9, 6)])
def test_eigenspaces_are_whole(k, count):
    assert M.basis(M.octahedron(), k)['count'].tolist() == [count]


@pytest.mark.parametrize(
    'make',
    [
        lambda: M.mixed_orientation(M.blob(60)),
        lambda: M.sheet(50),
        lambda: M.sheet(700),
        lambda: M.union(M.blob(700), M.octahedron(), M.blob(30)),
    ],
    ids=['mixed orientation', 'planar', 'planar and large', 'components'],
)
def test_against_a_dense_solve(make):
    data = make()
    M.assert_matches_dense(M.basis(data), *M.stiffness_and_mass(data))


@given(st.integers(4, 30), st.integers(0, 1000), st.integers(1, 12))
def test_triangle_soups(n, seed, k):
    rng = np.random.default_rng(seed)
    faces = [(i, *(i + 1 + rng.choice(n - 1, 2, replace=False)) % n) for i in range(n)]
    data = M.mesh(rng.normal(size=(n, 3)), [*{frozenset(f): f for f in faces}.values()])
    basis = M.basis(data, k, dtype=torch.float64)
    M.assert_matches_dense(basis, *M.stiffness_and_mass(data), tolerance=1e-8)


def test_a_mesh_with_real_defects(data_dir):
    arrays = np.load(data_dir / 'meshes/beetle.npz')
    data = M.mesh(arrays['pos'], arrays['face'])
    M.assert_matches_dense(M.basis(data, 32, weld=False), *M.stiffness_and_mass(data))


@pytest.mark.slow
def test_the_bunny(data_dir):
    """Too large to solve densely, so against PyG's matrix and ARPACK in float64."""
    arrays = np.load(data_dir / 'graphs/mesh_bunny.npz')
    data = M.mesh(arrays['pos'], arrays['face'].T)
    used, face = data.face.unique(return_inverse=True)
    pos = data.pos[used].double()
    index, weight = get_mesh_laplacian(pos, face)
    a, b, c = pos[face]
    area = torch.linalg.cross(b - a, c - a).norm(dim=1) / 2
    mass = face.flatten().bincount(area.repeat(3) / 3)
    stiffness = scipy.sparse.csc_array((-weight.numpy(), tuple(index.numpy())))
    expected = scipy.sparse.linalg.eigsh(
        stiffness, 12, scipy.sparse.diags_array(mass.numpy()), -1, v0=np.ones(len(used))
    )[0]
    np.testing.assert_allclose(spectrum(data, 12), np.sort(expected), 1e-4, 1e-2)


@pytest.mark.parametrize('duplicates', [0, 20])
def test_points_on_a_sphere(duplicates):
    pos = M.even_points(500)
    basis = M.basis(cloud(np.concatenate([pos, pos[: 25 * duplicates : 25]])), 9)
    np.testing.assert_allclose(M.kept_values(basis), SPHERE, rtol=0.02)
    vectors, mass = basis['vectors'], basis['mass']
    assert_close(vectors.T * mass @ vectors, torch.eye(9), atol=1e-5, rtol=0)
    assert vectors[500:].equal(vectors[: 25 * duplicates : 25]) and mass.min() > 0


def lattice(n):
    return np.c_[np.indices((n, n)).reshape(2, -1).T / (n - 1), np.zeros(n * n)]


def on_sphere(pos):
    return pos / np.linalg.norm(pos, axis=1, keepdims=True)


@pytest.mark.parametrize(
    'pos, values, area',
    [
        (np.r_[lattice(24), lattice(24) + [0, 0, 8]], [0, np.pi**2, np.pi**2] * 2, 2),
        (np.r_[M.even_points(400), M.even_points(400) + 99], SPHERE[:4] * 2, 8 * np.pi),
        (
            on_sphere(np.random.default_rng(0).normal(size=(3000, 3))),
            SPHERE[:4],
            4 * np.pi,
        ),
        pytest.param(
            M.even_points(36_000), SPHERE[:4], 4 * np.pi, marks=pytest.mark.slow
        ),
    ],
    ids=['two exact grids', 'far apart', 'random', 'dense'],
)
def test_clouds_at_any_density_and_place(pos, values, area):
    basis = M.basis(cloud(pos), 3 if area == 2 else 4)
    np.testing.assert_allclose(M.kept_values(basis), values, rtol=0.03)
    assert basis['mass'].sum().item() == pytest.approx(area, rel=0.02)


def test_outliers_and_points_that_span_no_surface_get_no_modes():
    line = np.arange(40)[:, None] * [0.1, 0, 0] + 9
    basis = M.basis(cloud(np.concatenate([M.even_points(500), line, np.eye(3) - 4])), 9)
    np.testing.assert_allclose(M.kept_values(basis), SPHERE, rtol=0.02)
    assert basis['mass'][500:].eq(0).all() and basis['gradients'].isfinite().all()


@pytest.mark.parametrize('make', [M.sphere, lambda n: cloud(M.even_points(n))])
def test_the_gradients_of_the_coordinates_on_a_sphere(make):
    data = make(500)
    basis, pos = M.basis(data, 4), data.pos
    slopes = basis['gradients'] @ (basis['vectors'].T * basis['mass'] @ pos)
    tangent = torch.eye(3) - pos[:, None] * pos[..., None]
    assert_close(slopes, tangent, atol=0.04, rtol=0)


def test_the_gradient_of_a_linear_function_is_exact():
    data = M.sheet(30)
    basis = M.basis(data, 30)
    slopes = basis['gradients'] @ (basis['vectors'].T * basis['mass'] @ data.pos)
    assert_close(slopes, torch.eye(3, 2).expand(30, 3, 2), atol=1e-4, rtol=0)


def test_heat_signatures_follow_their_formula_in_a_batch():
    shapes = [M.blob(40), M.union(M.octahedron(), M.blob(25))]
    shapes = [AddMeshEigenbasis(12)(shape) for shape in shapes]
    spaced, given_times = [], []
    for basis in (shape.eigenbasis for shape in shapes):
        for c, count in enumerate(basis['count']):
            squares = basis['vectors'][basis['component'] == c, :count] ** 2
            values = basis['values'][c, :count, None]
            top = max(basis['cutoff'][c], values.max())
            times = 4 * np.log(10) / np.geomspace(top.item(), values[1].item(), 5)
            spaced.append(squares @ (-values * torch.tensor(times).float()).exp())
            given_times.append(squares @ (-values * torch.tensor([0.1, 2])).exp())
    basis = Batch.from_data_list(shapes).eigenbasis
    assert_close(heat_kernel_signature(basis, 5), torch.cat(spaced))
    assert_close(heat_kernel_signature(basis, [0.1, 2]), torch.cat(given_times))
    for times in (0, 0.5, [-1.0], [[1.0]], 10**10):
        with pytest.raises(ValueError, match="'times' (must|asks)"):
            heat_kernel_signature(basis, times)


def test_heat_features_ignore_scale_strays_and_the_batch():
    def features(*shapes):
        batch = Batch.from_data_list([AddMeshEigenbasis(16)(s) for s in shapes])
        return AddHeatKernelSignature(5)(batch).x

    data = M.blob(60)
    x, basis = features(data), M.basis(data)
    times = np.geomspace(
        4 * np.log(10) / basis['cutoff'][0], 2 / basis['values'][0, 1], 5
    )
    heat = heat_kernel_signature(basis, times)
    mean = basis['mass'] @ heat / basis['mass'].sum()
    assert_close(x, 8 * (heat - mean) / (heat + mean), atol=1e-4, rtol=0)

    crumbs = M.mesh([*np.eye(3) / 1000, (1, 1, 1)], [(0, 1, 2)])
    scaled = Data(pos=data.pos * 1e3, face=data.face)
    others = features(M.union(data, crumbs), scaled)
    assert_close([others[:60], others[64:]], [x, x], atol=1e-3, rtol=0)
    assert others.isfinite().all() and not others[63].any()

    data.x = torch.ones(60)
    data = AddMeshEigenbasis(16)(data)
    assert_close(AddHeatKernelSignature(5)(data).x, torch.cat([data.x[:, None], x], 1))
    data.x = torch.ones(2, 60, 1)
    assert_close(AddHeatKernelSignature(5)(data).x[1, :, 1:], x)
    data.pos = data.pos * torch.tensor([1, 1, 1.1])
    for bad, message in [(data, 'stale'), (M.blob(9), "'AddMeshEigenbasis' first")]:
        with pytest.raises(ValueError, match=message):
            AddHeatKernelSignature()(bad)


@pytest.mark.parametrize('data', [M.sphere(300), cloud(M.even_points(500))])
def test_the_heat_signature_of_the_sphere(data):
    exact = sum((2 * j + 1) * np.exp(-0.5 * j * (j + 1)) for j in range(9)) / (
        4 * np.pi
    )
    assert np.allclose(
        heat_kernel_signature(M.basis(data, 25), [0.5]), exact, rtol=0.03
    )


def test_filters_and_graph_layers_take_it():
    data = M.sphere(300)
    basis = M.basis(data)
    out = spectral_filter(data.pos, basis, lambda values: torch.exp(-values / 2))
    assert_close(out, data.pos / np.e, atol=0.01, rtol=0)
    conv = SpectralBrunaConv(3, 2, k=16, bias=False)
    expected = data.pos @ conv.response(basis)[2]
    assert_close(conv(data.pos, None, basis=basis), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize('on_disk', [False, True])
def test_both_caches(tmp_path, on_disk):
    options = {'cache_dir': tmp_path if on_disk else None}
    mesh = M.blob(40)
    inputs = [(mesh, False), (mesh, True), (cloud(mesh.pos), False)]
    inputs += [(Data(pos=2 * mesh.pos, face=mesh.face), False)]
    inputs += [(Data(pos=mesh.pos, face=mesh.face[:, 1:]), False)]

    def bases():
        return [M.basis(data, delaunay=flip, **options) for data, flip in inputs]

    with mock.patch.object(disk, 'build_basis', wraps=disk.build_basis) as build:
        expected = [{key: t.clone() for key, t in basis.items()} for basis in bases()]
        bases()[0]['vectors'].zero_()
        assert_close(bases(), expected, atol=0, rtol=0)
    assert build.call_count == len(inputs)
    assert len(list(tmp_path.glob('*.safetensors'))) == len(inputs) * on_disk


def test_the_memory_cache_keeps_no_large_basis():
    M.basis(M.blob(20), 60_000)
    assert basis_cache.info().bytes == 0


def test_a_processed_data_set(tmp_path):
    shapes, transform = [M.blob(20), M.blob(30)], AddMeshEigenbasis(8)
    G.Stored(tmp_path, shapes, transform)
    for stored, shape in zip(G.Stored(tmp_path, None, transform), shapes):
        assert_close(stored.eigenbasis, transform(shape).eigenbasis)
        assert stored.eigenbasis['stamp'][0, 0] == 3


@pytest.mark.parametrize('faces', [True, False])
def test_the_check_against_data(faces):
    shapes = [M.blob(n) if faces else cloud(M.blob(n).pos) for n in (40, 50)]
    batch = Batch.from_data_list([AddMeshEigenbasis(8)(shape) for shape in shapes])
    check_mesh_eigenbasis(M.moved(batch))
    nudge = torch.zeros(90, 3).index_fill(0, torch.tensor(70), 0.01)
    for pos in (batch.pos * 1.01, batch.pos + nudge, batch.pos.flip(0), batch.pos[1:]):
        changed = Data(pos=pos, eigenbasis=batch.eigenbasis)
        with pytest.raises(ValueError, match="stale.*'AddMeshEigenbasis' again"):
            check_mesh_eigenbasis(changed)
    if faces:
        batch.face = batch.face.flip(1)
        check_mesh_eigenbasis(batch)
        batch.face = batch.face[:, 1:]
        with pytest.raises(ValueError, match='cells have changed'):
            check_mesh_eigenbasis(batch)


def test_only_clouds_and_delaunay_need_the_extra():
    with mock.patch.dict(sys.modules, robust_laplacian=None):
        np.testing.assert_allclose(spectrum(M.octahedron()), OCTAHEDRON, atol=1e-5)
        with pytest.raises(ImportError, match="'mesh' extra"):
            M.basis(cloud(M.even_points(50)))


@pytest.mark.parametrize(
    'change, message',
    [
        ({'face': torch.tensor([[0], [1], [3], [4]])}, 'data.tetra.*Triangulate quads'),
        ({'face': M.octahedron().face.T}, 'Transpose'),
        ({'face': M.octahedron().face + 1}, 'from 1 to 6.*6 vertices.*from 0'),
        ({'face': M.octahedron().face - 1}, 'from -1 to 4'),
        ({'face': M.octahedron().face.float()}, 'integers'),
        ({'face': torch.tensor([[0], [0], [1]])}, 'No cell.*has an area'),
        ({'pos': torch.full((6, 3), torch.nan)}, 'NaN.*vertex 0.*remove them'),
        ({'pos': torch.ones(6, 4)}, r'shape \[N, 3\]'),
        ({'pos': None}, 'AddLaplacianEigenbasis'),
        ({'face': None, 'pos': torch.ones(6, 3)}, 'span no surface'),
        ({'face': None, 'pos': torch.arange(18.0).view(6, 3)}, 'span no surface'),
        ({'face': None, 'batch': torch.arange(6) // 3}, 'before batching'),
        ({'face': None, 'edge_index': G.ring(6).edge_index}, 'remove_faces=False'),
        ({'face': None, 'faces': M.octahedron().face.T}, "as 'face'.*delete 'faces'"),
        ({'face': None, 'tetra': torch.tensor([[0, 1, 2, 3]])}, 'Transpose'),
        ({'face': None, 'tetra': torch.tensor([[0], [1], [3], [4]])}, 'a volume'),
        ({'tetra': torch.tensor([[0], [1], [2], [3]])}, "Delete 'face'.*or 'tetra'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        M.basis(Data(**{**M.octahedron().to_dict(), **change}))
