"""Shapes that would give the modes of another shape are repaired or refused, and sound
shapes that resemble them are not."""

import meshio
import numpy as np
import pytest
import scipy.spatial
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests import meshes as M
from torch_geometric_spectral import fixed_vertices, from_meshio

PI2 = np.pi**2


def spectrum(data, k=6, **options):
    return M.kept_values(M.basis(data, k, **options))


def refused(data, message, **options):
    with pytest.raises(ValueError, match=message) as error:
        M.basis(data, 4, **options)
    assert len(str(error.value)) < 500


def spatial(data):
    """The planar mesh, turned into some plane in space."""
    pos = torch.nn.functional.pad(data.pos, (0, 3 - data.pos.size(1)))
    return M.moved(Data(**data.to_dict() | {'pos': pos}))


def cell_name(data):
    return 'tetra' if 'tetra' in data else 'face'


def boxes(n, dim):
    """The quadrilaterals of M.square(n), or the hexahedra of M.cube(n), as columns."""
    ids = torch.arange(n**dim).view([n] * dim)
    ring = [(0, 0), (1, 0), (1, 1), (0, 1)]
    corners = ring if dim == 2 else [(*c, z) for z in (0, 1) for c in ring]
    return torch.stack(
        [ids[tuple(slice(i, n - 1 + i) for i in c)].flatten() for c in corners]
    )


@pytest.mark.parametrize('name', ['hexahedron', 'elements', 'Hex8', 'cell_index'])
@pytest.mark.parametrize('form', [torch.clone, torch.t, lambda t: t.T.tolist()])
def test_unread_cells_of_a_volume(name, form):
    whole, cells = M.cube(4), {name: form(boxes(4, 3))}
    refused(Data(pos=whole.pos, **cells), f"'{name}'.*from_meshio")
    refused(Data(pos=whole.pos, tetra=whole.tetra[:, 6:], **cells), "'tetra' lacks")
    assert_close(M.basis(whole.clone().update(cells), 4), M.basis(whole, 4))


def test_unread_cells_of_a_surface():
    whole, quad = M.square(5), boxes(5, 2)
    holed = whole.face[:, torch.arange(32) // 2 != 5]  # It still uses every vertex.
    blocks = meshio.Mesh(whole.pos.numpy(), [('quad', quad.T.numpy())])
    for cells in (
        {'quad': quad},
        {'cells': blocks.cells},
        {'cells': blocks.cells_dict},
        {'polygons': [[0, 1, 6], [6, 7, 12, 11]]},
    ):
        refused(Data(pos=whole.pos, face=holed, **cells), "'face' lacks.*from_meshio")
    assert_close(M.basis(whole.clone().update({'quad': quad})), M.basis(whole))


def test_the_cure_for_unread_cells():
    file = meshio.Mesh(M.cube(4).pos.numpy(), [('hexahedron', boxes(4, 3).T.numpy())])
    assert M.basis(from_meshio(file), 4)['mass'].sum() == pytest.approx(1)


def test_attributes_that_only_resemble_unread_cells():
    volume = M.cube(4).update({'quad': boxes(4, 2), 'cell': torch.eye(3)})
    assert len(spectrum(volume, 1)) == 1
    cloud = Data(pos=M.blob(80).pos, elements=torch.ones(80).long(), poly='name')
    assert len(spectrum(cloud, 1)) == 1


def revolved(kind, dtype):
    """Made from angles that include both ends. Also gives the exact positions."""
    data = M.square(25, 13)

    def positions(u, v):
        u, v = 2 * torch.pi * u, torch.pi * v
        radius, z = {
            'tube': (1, v / 2),
            'sphere': (v.sin(), v.cos()),
            'torus': (2 + (2 * v).cos(), (2 * v).sin()),
        }[kind]
        return torch.stack([radius * u.cos(), radius * u.sin(), z], dim=1)

    grid = torch.cartesian_prod(
        torch.arange(25).double() / 24, torch.arange(13.0).double() / 12
    )
    data.pos = positions(*grid.to(dtype).T)
    return data, Data(pos=positions(*grid.T).round(decimals=9), face=data.face)


@pytest.mark.parametrize('kind', ['tube', 'sphere', 'torus'])
@pytest.mark.parametrize(
    'dtype, change',
    [
        (torch.float32, torch.clone),
        (torch.float64, torch.clone),
        (torch.float64, torch.Tensor.float),
        (torch.float32, torch.Tensor.double),
        (torch.float32, lambda pos: 1000 * pos + 700),
    ],
)
def test_a_seam_is_welded_up_to_rounding(kind, dtype, change):
    data, exact = revolved(kind, dtype)
    data.pos, exact.pos = change(data.pos), change(exact.pos)
    ours, clean = (M.basis(d, 4, dirichlet=kind == 'tube') for d in (data, exact))
    for key in ('values', 'mass'):
        assert_close(ours[key], clean[key], rtol=1e-4, atol=1e-6 * clean[key].max())


def test_a_seam_that_may_be_a_gap():
    tube = revolved('tube', torch.float32)[0]
    tube.pos = tube.pos.double() * 1.01
    refused(tube, 'nearly coincide.*weld=True.*weld=False')
    assert spectrum(tube, weld=True)[1] == pytest.approx(1, 0.03)
    assert spectrum(tube, weld=False)[1] == pytest.approx(0.25, 0.03)
    tube.pos[-13:, 1] -= 1e-5
    assert spectrum(tube)[1] == pytest.approx(0.25, 0.03)


def test_a_seam_through_layers_that_are_thinner_than_the_tolerance():
    data = M.square(25, 8)
    angle = 2 * torch.pi * data.pos[:, 0]
    z = torch.tensor([0, 1e-7, 4e-7, 2e-6, 1e-4, 0.01, 0.3, 1]).repeat(25)
    data.pos = torch.stack([angle.double().cos(), angle.double().sin(), z], 1).float()
    data.pos[-8:, 1] = 1e-16
    assert fixed_vertices(M.basis(data, 3, dirichlet=True)).equal(z % 1 == 0)


def test_a_volume_asks_about_a_seam():
    ring = M.cube(7)
    angle, radius, z = (ring.pos * torch.tensor([2 * torch.pi, 1, 1])).T
    ring.pos = torch.stack(
        [(1 + radius) * angle.cos(), (1 + radius) * angle.sin(), z], 1
    )
    refused(ring, 'At 49 positions')
    assert spectrum(ring, weld=True)[1] > 3 * spectrum(ring, weld=False)[1]


def slit(n=13):
    """The unit square, cut along x = 1/2 from y = 0 to 3/4."""
    data = M.square(n)
    x, y = data.pos.T
    cut = torch.nonzero((x == 0.5) & (y < 0.74))[:, 0]
    copy = torch.arange(n * n).index_put((cut,), n * n + torch.arange(len(cut)))
    face = torch.where(x[data.face].mean(dim=0) > 0.5, copy[data.face], data.face)
    return Data(pos=torch.cat([data.pos, data.pos[cut]]), face=face)


def test_a_planar_slit_asks_for_weld():
    for data in (
        slit(),
        spatial(slit()),
        Batch.from_data_list([M.blob(9), spatial(slit())]),
    ):
        refused(data, 'slit.*weld=True.*weld=False')
    assert spectrum(slit(), weld=True)[1] == pytest.approx(PI2, 0.02)
    assert spectrum(slit(), weld=False, dirichlet=True)[0] > 4 * PI2
    assert spectrum(slit(), weld=False)[1] < 3


def beside(left, right):
    """The unit square or cube, of which each mesh fills one half."""
    name, half = cell_name(left), torch.ones(left.pos.size(1))
    half[0] = 0.5
    pos = torch.cat([left.pos * half, right.pos * half + (1 - half)])
    return Data(
        pos=pos, **{name: torch.cat([left[name], right[name] + len(left.pos)], 1)}
    )


def merged(data):
    pos, vertex = data.pos.unique(dim=0, return_inverse=True)
    return Data(pos=pos, **{cell_name(data): vertex[data[cell_name(data)]]})


def test_planar_patches_and_noisy_soups_are_welded():
    expected = spectrum(merged(beside(M.square(5), M.square(5))))
    soup = M.loose(beside(M.square(5), M.square(5)))[0]
    soup.pos = soup.pos + 1e-7 * torch.rand_like(soup.pos)
    for data in (beside(M.square(5), M.square(5)), soup):
        np.testing.assert_allclose(spectrum(data), expected, 1e-4, 1e-4)


@pytest.mark.parametrize('options', [{}, {'dirichlet': True}, {'weld': False}])
@pytest.mark.parametrize(
    'make, coarse, fine',
    [(M.square, 5, 9), (M.square, 3, 33), (M.square, 4, 5), (M.cube, 3, 5)],
)
def test_hanging_nodes_are_refused(make, coarse, fine, options):
    data = merged(beside(make(coarse), make(fine)))
    if fine == 2 * coarse - 1 or 'weld' not in options:  # Others pass as cracks.
        refused(spatial(data), 'hanging node.*triangulate', **options)


def test_the_cures_for_hanging_nodes():
    data = beside(M.square(9), M.square(17))
    assert len(M.basis(data, weld=False, dirichlet=True)['count']) == 2
    pos = merged(data).pos
    anew = M.mesh(pos, scipy.spatial.Delaunay(pos).simplices)
    assert spectrum(anew, dirichlet=True)[0] == pytest.approx(2 * PI2, 0.02)


def test_false_walls_that_do_no_harm_until_they_are_fixed():
    folded = merged(beside(M.square(5), M.square(9)))
    folded.pos = torch.cat([folded.pos, (folded.pos[:, :1] - 0.75).relu()], dim=1)
    crossed = M.cube(5)
    crossed.pos[:, 1] = 1 - crossed.pos[:, 1]  # The halves now have other diagonals.
    for data in (folded, merged(beside(M.cube(5), crossed))):
        assert spectrum(data, 4)[1:].min() > 7
        refused(data, 'not conforming', dirichlet=True)


@pytest.mark.parametrize('kind', ['square', 'turned', 'cube', 'tube'])
def test_periodic_sides_with_shared_ids_are_refused(kind):
    data = M.cube(4) if kind == 'cube' else M.square(9)
    name, side = cell_name(data), 16 if kind == 'cube' else 9
    data[name] = data[name] % (len(data.pos) - side)
    if kind == 'tube':
        z, angle = data.pos[:, 0], 5 * data.pos[:, 1]
        data.pos = torch.stack([angle.cos(), angle.sin(), z], dim=1)
    refused(spatial(data) if kind == 'turned' else data, "overlap.*'periodic'")


def test_a_few_inverted_cells_pass():
    data = M.square(12)
    data.pos[65] += 0.11
    assert spectrum(data)[1] == pytest.approx(PI2, 0.05)


def lattice(*counts):
    pos = torch.cartesian_prod(*(torch.linspace(0, 1, n) for n in counts))
    return torch.nn.functional.pad(pos, (0, 3 - len(counts)))


def rings(count, points):
    z, angle = lattice(count, points + 1).view(count, -1, 3)[:, 1:].flatten(0, 1).T[:2]
    angle = 2 * torch.pi * angle
    return torch.stack([angle.cos(), angle.sin(), 3 * z], dim=1)


@pytest.mark.parametrize('counts', [None, (10, 10, 10), (20, 10, 5), (30, 30, 6)])
def test_points_that_fill_a_volume_are_refused(counts):
    pos = torch.rand(1000, 3) if counts is None else lattice(*counts)
    refused(M.moved(Data(pos=pos)), 'fill a volume.*Delaunay')
    if counts == (10, 10, 10):
        cured = Data(pos=pos, tetra=scipy.spatial.Delaunay(pos).simplices.T)
        assert spectrum(cured, 4)[1] == pytest.approx(PI2, 0.03)


def test_scan_lines_are_refused_until_they_are_thinned_out():
    lines = lattice(10, 200)
    noisy = lines + 0.002 * torch.randn_like(lines)
    strips = lines + 0.007 * torch.randn_like(lines)
    for pos in (lines, noisy, strips, lattice(10, 135), rings(10, 300)):
        refused(Data(pos=pos), 'along one curve.*thin out')
    values = spectrum(
        Data(pos=lattice(10, 201).view(10, -1, 3)[:, ::10].flatten(0, 1)), 3
    )
    np.testing.assert_allclose(values[1:], PI2, 0.05)


def test_rings_that_are_close_enough_pass():
    assert spectrum(Data(pos=rings(10, 200)), 4)[1] == pytest.approx(1, 0.05)


@pytest.mark.parametrize(
    'name',
    ['meshes/teapot', 'meshes/beetle', 'fields/naca0012', 'fields/elastic_block'],
)
def test_real_meshes_and_their_vertices_pass(data_dir, name):
    arrays = np.load(data_dir / f'{name}.npz')
    data = Data(**{key: arrays[key].T for key in ('face', 'quad') if key in arrays})
    data.pos = arrays['pos']
    assert spectrum(data, 2, dirichlet=True).max() > 0
    if name == 'meshes/beetle':
        assert spectrum(Data(pos=data.pos), 2).max() > 0


def test_sparse_vertices_of_real_surfaces_pass(data_dir):
    arrays = np.load(data_dir / 'meshes/shrec11.npz')
    for pos in np.split(arrays['pos'], arrays['num_nodes'].cumsum()[:-1])[::60]:
        assert spectrum(Data(pos=pos), 2).max() > 0


def test_second_order_cells_are_sent_to_from_meshio():
    points = M.square(3).pos.numpy()
    cells = np.array([[0, 6, 8, 3, 7, 4], [0, 8, 2, 4, 5, 1]])
    refused(Data(pos=points, face=cells.T), 'second-order.*from_meshio')
    mass = M.basis(from_meshio(meshio.Mesh(points, [('triangle6', cells)])))['mass']
    assert mass.min() > 0 and mass.sum() == pytest.approx(1)


def test_the_cache_does_not_bypass_a_check(tmp_path):
    """With weld=False, a mesh gets the entry that release 0.3 wrote by default."""
    tube = revolved('tube', torch.float32)[0]
    assert spectrum(tube, cache_dir=tmp_path, weld=False)[1] < 0.3
    assert spectrum(tube, cache_dir=tmp_path)[1] == pytest.approx(1, 0.01)
    hanging = merged(beside(M.square(4), M.square(5)))
    M.basis(hanging, 4, cache_dir=tmp_path, weld=False)
    refused(hanging, 'hanging', cache_dir=tmp_path)
