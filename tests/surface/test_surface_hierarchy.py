import numpy as np
import pytest
import torch
import trimesh
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import FixedPoints

from tests import meshes as M
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SurfaceConv,
    cluster_pool,
    coarsen,
    get_level,
    spectral_filter,
)


def coarsened(data, k=16, **options):
    options = options if 'method' in options else {'ratio': 0.3, **options}
    pool = HierarchicalClusterPool(2, surface=True, **options)
    return pool(AddMeshEigenbasis(k)(data))


@pytest.mark.parametrize('options', [{}, {'k': 9}, {'method': 'covering'}])
@pytest.mark.parametrize('data', [M.sphere(500), Data(pos=M.sphere(500).pos)])
def test_each_level_of_a_sphere_is_a_sphere(data, options):
    data = coarsened(data, **options)
    for level in (get_level(data, 0), get_level(data, 1)):
        basis, pos = level.basis, level.pos
        assert_close(basis['mass'].sum(), data.eigenbasis['mass'].sum())
        vectors = basis['vectors'][:, : basis['count'][0]]
        gram = vectors.T * basis['mass'] @ vectors
        assert_close(gram, torch.eye(len(gram)), atol=1e-5, rtol=0)
        np.testing.assert_allclose(basis['values'][0, :4], [0, 2, 2, 2], rtol=0.02)
        heated = spectral_filter(pos, basis, lambda values: torch.exp(-values / 2))
        assert_close(heated, pos / np.e, atol=0.01, rtol=0)
        slopes = basis['gradients'] @ (basis['vectors'].T * basis['mass'] @ pos)
        tangent = torch.eye(3) - pos[:, None] * pos[..., None]
        assert (slopes - tangent).abs().mean() < 0.08


def test_a_level_keeps_only_whole_eigenspaces_that_it_resolves():
    level = get_level(coarsened(M.octahedron(), ratio=0.5), 0)
    assert level.num_nodes == 3 and level.basis['count'].tolist() == [1]
    assert level.basis['cutoff'].item() == pytest.approx(2)


def test_means_are_taken_by_area():
    data = coarsened(M.sheet(100))
    x, mass, pos = torch.randn(2, 100, 3), data.eigenbasis['mass'], data.pos
    for level in (get_level(data, 0), get_level(data, 1)):
        member = torch.nn.functional.one_hot(level.cluster).T * mass
        mass = member.sum(1)
        expected, pos = member @ x / mass[:, None], member @ pos / mass[:, None]
        x = cluster_pool(x, level, 'mean')
        assert_close([x, level.pos, level.basis['mass']], [expected, pos, mass])


def test_clusters_even_out_the_areas():
    data = M.sheet(300)
    data.pos = data.pos**2
    data = coarsened(data)
    fine, coarse = data.eigenbasis['mass'], get_level(data, 1).basis['mass']
    assert coarse.std() / coarse.mean() < fine.std() / fine.mean()


def test_a_batch_with_components_and_a_stray_vertex():
    stray = M.octahedron([(0.5, 0.5, 0)], [(0, 6, 1)])
    shapes = [coarsened(M.blob(90)), coarsened(M.union(stray, M.blob(60)))]
    conv = SurfaceConv(3, 4, 16, oriented=True)

    def outputs(data):
        first, second = get_level(data, 0), get_level(data, 1)
        x = conv(cluster_pool(data.pos, first, 'mean'), first.basis)
        pooled = torch.jit.script(cluster_pool)(x, second, 'mean')
        return conv(pooled[:, :3], second.basis)

    expected = torch.cat([outputs(shape) for shape in shapes])
    assert_close(outputs(Batch.from_data_list(shapes)), expected, atol=1e-4, rtol=1e-4)


def test_stray_vertices_do_not_count_towards_the_ratio():
    data = M.blob(100)
    data.pos = torch.cat([data.pos, torch.randn(50, 3)])
    assert get_level(coarsened(data), 1).basis['mass'].count_nonzero() == 9


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
def test_the_levels_of_a_fixed_volume(mass):
    data = AddMeshEigenbasis(4, dirichlet=True, mass=mass)(M.cube(8))
    data = HierarchicalClusterPool(2, surface=True)(data)
    batch = Batch.from_data_list([data, data])
    x = torch.sin(np.pi * batch.pos).prod(dim=1, keepdim=True)  # The first mode.
    for level in (get_level(batch, 0), get_level(batch, 1)):
        x = cluster_pool(x, level, 'mean')
        assert level.basis['mass'].sum().item() == pytest.approx(2)
        heated = spectral_filter(
            x, level.basis, lambda values: 30 / values.clamp(min=1)
        )
        assert_close(heated, x, atol=0.1, rtol=0)


@pytest.mark.parametrize('weld', [True, False])
def test_copies_are_pooled_as_the_vertex_that_they_were_welded_to(weld):
    soup, vertex = M.loose(M.blob(40))
    first = torch.tensor(np.sort(np.unique(vertex, return_index=True)[1]))
    new_id = vertex[first].argsort()
    expected = get_level(coarsened(M.relabel(M.blob(40), new_id)), 0)
    pool = HierarchicalClusterPool(1, 0.3, surface=True)
    level = get_level(pool(AddMeshEigenbasis(16, weld=weld)(soup)), 0)
    if weld:
        assert level.cluster.equal(expected.cluster[new_id[vertex]])
        assert_close(level.basis['mass'], expected.basis['mass'])
    else:
        assert level.num_nodes == 76  # One for each face.


def plate(rows, columns, place=lambda x, y: (x, y, 0 * x)):
    """The unit square, with two triangles in each cell of a grid, in float64."""
    x, y = np.indices([rows, columns]).reshape(2, -1)
    start = np.flatnonzero((x < rows - 1) & (y < columns - 1))
    corners = [[0, columns, columns + 1], [0, columns + 1, 1]]
    pos = np.stack(place(x / (rows - 1), y / (columns - 1)), axis=1)
    face = (start[:, None, None] + corners).reshape(-1, 3).T
    return Data(pos=torch.tensor(pos), face=torch.tensor(face))


def clusters(data):
    return [get_level(data, i).cluster.tolist() for i in range(2)]


BALL = trimesh.creation.icosphere(2)
REGULAR = {
    'grid': (plate(12, 9), {}),
    'delaunay': (plate(8, 8), {'delaunay': True}),
    'graded': (plate(9, 8, lambda x, y: (x**2, y, 0 * x)), {}),
    'ball': (M.mesh(BALL.vertices, BALL.faces), {'dtype': torch.float64}),
    'volume': (M.cube(5), {'mass': 'consistent'}),
    'cloud': (Data(pos=plate(9, 9).pos), {}),
    'hexagons': (
        Data(pos=plate(8, 8, lambda x, y: (2 * x + y, 3**0.5 * y, x * 0)).pos),
        {},
    ),
}


@pytest.mark.parametrize('name', REGULAR)
def test_a_regular_shape_has_the_same_clusters_in_any_place_and_unit(name):
    (data, options), found = REGULAR[name], []
    for shift, scale, dtype in [
        (0, 1, torch.float32),
        (0.3, 1e-3, torch.float64),
        (3, 0.7, torch.float32),
        (100, 1e3, torch.float32),
    ]:
        turn = torch.linalg.qr(torch.randn(3, 3).double() * bool(shift))[0]
        pos = (data.pos.double() @ turn + shift) * scale
        moved = AddMeshEigenbasis(2, **options)(
            data.clone().update({'pos': pos.to(dtype)})
        )
        pools = [
            HierarchicalClusterPool(method=m, surface=True)
            for m in ('matching', 'covering')
        ]
        found.append([clusters(pool(moved)) for pool in pools])
    assert found == found[:1] * 4


def test_the_clusters_of_a_regular_mesh_even_out_its_areas():
    data = coarsened(plate(17, 9, lambda x, y: (x**3, y, 0 * x)))
    fine, coarse = data.eigenbasis['mass'], get_level(data, 1).basis['mass']
    assert coarse.std() / coarse.mean() < 0.8 * fine.std() / fine.mean()


@pytest.mark.parametrize('method', ['matching', 'covering'])
@pytest.mark.parametrize('name, full', [('face', M.blob(30)), ('tetra', M.cube(3))])
def test_an_empty_mesh_has_empty_levels(name, full, method):
    empty = Data(pos=full.pos[:0], **{name: full[name][:, :0]})
    empty, full = (coarsened(d, 4, method=method) for d in (empty, full))
    level = get_level(empty, 1)
    assert level.num_nodes == 0 and level.edge_index.shape == (2, 0)
    assert SurfaceConv(3, 2, 4)(level.pos, level.basis).shape == (0, 2)
    batch = coarsen(coarsen(Batch.from_data_list([empty, full, empty])))
    assert_close(batch.pos, get_level(full, 1).pos)
    assert batch[2].num_nodes == 0


@pytest.mark.parametrize('k', [1, 5])
def test_a_periodic_mesh_is_pooled_as_a_torus(k):
    data = plate(17, 17)
    data.pos = data.pos[:, :2]
    data = AddMeshEigenbasis(k, periodic=[(1, 0), (0, 1)])(data)
    data = HierarchicalClusterPool(2, 0.4, surface=True)(data)
    table = get_level(data, 0).cluster.view(17, 17)
    assert table[0].equal(table[-1]) and table[:, 0].equal(table[:, -1])

    other = plate(5, 5).update({'pos': plate(5, 5).pos[:, :2]})
    batch = Batch.from_data_list([coarsened(other, k), data])
    owner, wave = torch.arange(17**2), (2 * np.pi * data.pos).cos().float()
    for i, size in enumerate([103, 42]):  # The torus has 16 * 16 vertices.
        level, batch = get_level(data, i), coarsen(batch)
        assert level.num_nodes == size and level.edge_index[0].bincount().min() >= 3
        assert_close(batch[1].pos, level.pos)
        # Each cluster lies near its vertices, on the torus.
        owner = level.cluster[owner]
        offset = (level.pos[owner] - data.pos + 0.5) % 1 - 0.5
        assert offset.abs().max() < 0.15 * (i + 1) and offset.abs().mean() < 0.03 * (
            i + 1
        )
        # The means of features still count the members on both sides of a seam.
        wave = cluster_pool(wave, level, 'mean')
        assert (level.basis['mass'] @ wave).abs().max() < 1e-6
        if k == 5:
            assert_close(spectral_filter(wave, level.basis, torch.ones_like), wave)


def test_the_sides_of_a_crack_stay_apart_with_a_single_mode():
    data = plate(5, 5)
    data.pos = torch.cat([data.pos, data.pos[[2, 7]]])  # The crack runs along y = 1/2.
    above = data.pos[data.face, 1].mean(0) > 0.5
    for old, new in (2, 25), (7, 26):
        data.face[(data.face == old) & above] = new
    pool = HierarchicalClusterPool(1, 1.0, surface=True)
    assert get_level(pool(AddMeshEigenbasis(1, weld=False)(data)), 0).num_nodes == 27


def test_levels_go_stale_with_their_shape():
    data = coarsened(M.sheet(40))
    get_level(AddMeshEigenbasis(8)(M.moved(coarsened(M.blob(40)))), 0)
    stretched = data.clone()
    stretched.pos = data.pos * torch.tensor([1.25, 0.8])  # It keeps every area.
    for stale in (
        stretched,
        AddMeshEigenbasis(16)(stretched),
        AddMeshEigenbasis(16, dirichlet=True)(data),
        FixedPoints(40, replace=False)(coarsened(Data(pos=M.blob(40).pos))),
    ):
        with pytest.raises(ValueError, match='stale'):
            get_level(stale, 0)


def test_levels_go_stale_with_their_fixed_vertices():
    data = M.cube(3).update({'wall': M.cube(3).pos[:, 0] == 0})
    data = AddMeshEigenbasis(4, dirichlet='wall')(data)
    data = HierarchicalClusterPool(surface=True)(data)
    with pytest.raises(ValueError, match='cells_to_vertices'):
        cluster_pool(torch.ones(48, 1), get_level(data, 0))
    data.wall = ~data.wall
    with pytest.raises(ValueError, match='stale'):
        get_level(data, 0)


def test_repr_shows_the_option():
    assert repr(HierarchicalClusterPool(surface=True)).endswith(', surface=True)')


def test_bad_input():
    data = coarsened(M.blob(30))
    with pytest.raises(ValueError, match="Apply 'AddMeshEigenbasis' first"):
        HierarchicalClusterPool(surface='other')(data)
    with pytest.raises(ValueError, match="Lower this 'k'"):
        HierarchicalClusterPool(k=17, surface=True)(data)
    with pytest.raises(ValueError, match='Leave out'):
        HierarchicalClusterPool(surface=True, symmetrize=True)
    data.face = data.face[:, 1:]
    with pytest.raises(ValueError, match='stale'):
        get_level(data, 0)


@pytest.mark.slow
def test_a_mean_by_area_compiles():
    level, x = get_level(coarsened(M.sheet(40)), 0), torch.randn(40, 2)
    compiled = torch.compile(cluster_pool, backend='aot_eager', fullgraph=True)
    assert_close(compiled(x, level, 'mean'), cluster_pool(x, level, 'mean'))
