"""Files in and out: formats, groups, fields, names and batches."""

import copy
import sys
import warnings

import meshio
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from tests import cells as C
from tests import graphs as G
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpectralUNet,
    coarsen,
    fixed_vertices,
    from_meshio,
    to_meshio,
)

FORMATS = {'vtu': 'vtu', 'vtk': 'vtk', 'vtk42': 'vtk', 'gmsh22': 'msh', 'gmsh': 'msh'}
# meshio has no name in Abaqus files for these, or cannot read the name that it writes.
NOT_IN_ABAQUS = 'hexahedron27 wedge18 pyramid pyramid13 pyramid14'.split()


def saved(mesh, path, kind):
    meshio.write(path, copy.deepcopy(mesh), kind)
    return meshio.read(path, 'gmsh' if path.suffix == '.msh' else None)


def same_cells(a, b):
    return [(c.type, c.data.tolist()) for c in a.cells] == [
        (c.type, c.data.tolist()) for c in b.cells
    ]


@pytest.mark.parametrize('kind', C.PLANE + C.SOLID)
def test_each_type_in_each_format(kind, tmp_path, monkeypatch):
    for name in ('wedge15', 'pyramid13'):  # meshio 5.3 forgets these two.
        monkeypatch.setitem(meshio._mesh.topological_dimension, name, 3)
    monkeypatch.setitem(meshio.abaqus._abaqus.meshio_to_abaqus_type, 'tetra', 'C3D4')
    mesh = C.grid(kind)
    expected, count = C.simplices(from_meshio(mesh)), len(mesh.cells[0])
    mesh.point_data['u'], mesh.cell_data['p'] = mesh.points + 1, [np.arange(count) / 3]
    formats = FORMATS | ({} if kind in NOT_IN_ABAQUS else {'abaqus': 'inp'})
    if kind == 'pyramid14':  # VTK has no such type.
        formats = {'gmsh22': 'msh', 'gmsh': 'msh'}
    for name, suffix in formats.items():
        data = from_meshio(saved(mesh, tmp_path / f'in.{suffix}', name))
        assert np.array_equal(C.simplices(data), expected)
        fields = {} if name == 'abaqus' else {'u': data.u, 'p': data.p}
        back = saved(to_meshio(data, **fields), tmp_path / f'out.{suffix}', name)
        assert same_cells(back, mesh) and np.allclose(back.points, mesh.points)
        if fields:
            assert np.array_equal(back.point_data['u'], mesh.point_data['u'])
            assert np.array_equal(back.cell_data['p'][0].ravel(), np.arange(count) / 3)


def test_real_files(data_dir):
    skfem = pytest.importorskip('skfem')
    files = sorted((data_dir / 'meshes/files').glob('*.*'))
    meshes = {file.stem: meshio.read(file) for file in files}
    data = {name: from_meshio(mesh) for name, mesh in meshes.items()}
    assert len(files) == 7
    for name, mesh in meshes.items():
        assert same_cells(to_meshio(data[name]), mesh)
        assert (AddMeshEigenbasis(k=2)(data[name]).eigenbasis['mass'] > 0).all()
    for name in ('annulus', 'internal', 'beams'):
        other = skfem.Mesh.load(data_dir / f'meshes/files/{name}.msh')
        for group, facets in other.boundaries.items():
            nodes = np.unique(other.facets[:, facets])
            assert data[name][group].nonzero().ravel().tolist() == nodes.tolist()
    mixed = AddMeshEigenbasis(k=2, dirichlet=True)(data['mixedtriquad'])
    assert fixed_vertices(mixed.eigenbasis).equal(mixed.boundary)
    # The disc and the ball have the radius 1/2.
    for name, root in [('quadratic_tri', 2.404826), ('quadratic_sphere_tet', np.pi)]:
        transform = AddMeshEigenbasis(k=1, dirichlet=True, mass='consistent')
        value = transform(data[name]).eigenbasis['values'].item()
        assert value == pytest.approx(4 * root**2, rel=0.02)


def test_gmsh_groups_of_two_dimensions_and_cells_in_two_groups(tmp_path):
    mesh = C.grid('quad')
    quads, (x, y, _) = mesh.cells[0].data, mesh.points.T
    cells = [('line', quads[:2, [0, 3]]), ('quad', quads[[0, 1, 2, 3, 0, 2]])]
    tags = [[1, 1], [1, 1, 1, 1, 2, 2]]
    mesh = meshio.Mesh(
        mesh.points,
        cells,
        cell_data={'gmsh:physical': tags, 'gmsh:geometrical': tags},
        field_data={'left side': [1, 1], 'all': [1, 2], 'low': [2, 2], 'none': [3, 1]},
    )
    data = from_meshio(saved(mesh, tmp_path / 'a.msh', 'gmsh22'))
    C.assert_fills_the_box(data)
    assert data['left side'].tolist() == (x == 0).tolist()
    assert data.low.tolist() == (y < 0.6).tolist()
    assert data.all.all() and not data.none.any()
    assert data['gmsh:physical'].tolist() == [1] * 4
    data = AddMeshEigenbasis(k=2, dirichlet='left side')(data)
    assert fixed_vertices(data.eigenbasis).equal(data['left side'])


def test_abaqus_sets(tmp_path):
    (tmp_path / 'a.inp').write_text(
        '*NODE\n10,0,0\n20,1,0\n30,1,1\n40,0,1\n50,2,0\n60,3,3\n'
        '*ELEMENT, TYPE=CPS4, ELSET=plate\n7,10,20,30,40\n'
        '*ELEMENT, TYPE=CPS3, ELSET=nose\n9,20,50,30\n'
        '*NSET, NSET=tip\n50\n*ELSET, ELSET=tip\n9\n*ELSET, ELSET=tail\n7\n'
        '*ELSET, ELSET=both\ntip\ntail\n'
    )
    with pytest.warns(UserWarning, match="'tip' as 'group_tip'"):
        data = from_meshio(meshio.read(tmp_path / 'a.inp'))
    names = 'tip group_tip nose plate both'.split()
    members = [data[name].nonzero().ravel().tolist() for name in names]
    assert members == [[4], [1, 2, 4], [1, 2, 4], [0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert data.pos.shape == (6, 2)


@pytest.mark.parametrize('code', '>f8 >f4 <f2 g >i2 >u4 <u8 u1 ? >c8'.split())
def test_any_dtype_and_byte_order(code):
    mesh = C.grid('quad')
    values = (np.arange(18) % 5).astype(code)[::-2]
    mesh.points, mesh.cells[0].data = (
        mesh.points.astype('>f4'),
        mesh.cells[0].data.astype('>u2'),
    )
    mesh.point_data['a'], mesh.cell_data['b'] = values, [values[:4]]
    data = from_meshio(mesh)
    C.assert_fills_the_box(data)
    assert np.array_equal(data.a, values) and np.array_equal(data.b, values[:4])
    assert (data.a + data.a).shape == (9,)


def test_nothing_is_shared_or_rounded():
    mesh = C.grid('triangle')
    mesh.points += 1e9
    mesh.point_data = {'id': np.full(9, 2**63, np.uint64), 'tag': np.array(['a'] * 9)}
    before, data = copy.deepcopy(mesh), from_meshio(mesh)
    assert data.id.tolist() == [2**63] * 9 and data.tag == ['a'] * 9
    assert np.array_equal(data.face.T, mesh.cells[0].data)
    back = to_meshio(data)
    assert np.array_equal(back.points, mesh.points)
    data.pos += 1
    data.face += 1
    data.file_cells['node_index'] += 1
    for other in (mesh, back):
        assert same_cells(other, before) and np.array_equal(other.points, before.points)


@pytest.mark.parametrize(
    'name',
    'x pos face tetra batch batch_no node_index ptr num_nodes size values edge_weight '
    'eigenbasis file_cells'.split(),
)
def test_a_name_that_pyg_would_misread(name):
    mesh = C.grid('quad')
    mesh.point_data[name] = np.arange(9)
    with pytest.warns(UserWarning, match=f"'{name}' as '{name.upper()}'"):
        data = from_meshio(mesh)
    batch = Batch.from_data_list([data, data])
    assert getattr(batch, name.upper()).tolist() == [*range(9)] * 2
    assert batch.num_nodes == 18 and batch.x is None and batch.face.shape == (3, 16)


def test_a_name_that_pyg_would_take_for_private():
    mesh = C.grid('quad')
    mesh.point_sets = {'_PickedSet2': [0], '_size': [1], '_': [2], '__': [3]}
    with pytest.warns(UserWarning, match="'_PickedSet2' as 'PickedSet2'"):
        batch = Batch.from_data_list([from_meshio(mesh)] * 2)
    for i, name in enumerate(['PickedSet2', 'SIZE', 'unnamed', 'unnamed_']):
        assert batch[name].nonzero().flatten().tolist() == [i, 9 + i]


def test_names_that_are_used_twice_or_look_like_cells():
    mesh = C.grid('quad')
    names = ['p', 'cell_p', 'y', 'time', 'elements', 'quad']
    mesh.point_data = {name: np.full(9, i) for i, name in enumerate(names)}
    mesh.cell_data, mesh.point_sets = {'p': [np.full(4, 7)]}, {'p': [0], 'cells': [1]}
    with pytest.warns(UserWarning, match="'p' as 'cell_p_', 'p' as 'group_p',"):
        data = AddMeshEigenbasis(k=2)(from_meshio(mesh))
    assert [int(data[name][0]) for name in [*names, 'cell_p_']] == [*range(6), 7]
    assert data.group_p.sum() == 1


@pytest.mark.parametrize('kinds', [C.PLANE[:4], ['wedge', 'tetra10', 'hexahedron']])
def test_different_files_batch_save_and_pool(kinds, tmp_path):
    meshes = [C.grid(kind, 3) for kind in kinds]
    for i, mesh in enumerate(meshes):
        mesh.cell_data['p'] = [np.arange(len(mesh.cells[0])) + 0.5]
        mesh.point_sets = {'inlet': [0, 1]} | ({'hole': [2]} if i == 1 else {})
    meshes[1].cells.append(meshio.CellBlock('line', [[0, 1]]))
    meshes[1].cell_data['p'].append(np.zeros(1))

    def transform(mesh):
        data = from_meshio(mesh, groups=['inlet', 'hole'])
        data = AddMeshEigenbasis(k=4, dirichlet='inlet')(data)
        return HierarchicalClusterPool(1, surface=True)(data)

    with warnings.catch_warnings():
        warnings.filterwarnings('error', '.*[Ww]eights.only')
        dataset = G.Stored(tmp_path, meshes, transform)
    torch.load(dataset.processed_paths[0], weights_only=True)
    batch = Batch.from_data_list(list(dataset))
    assert batch.hole.sum() == 1 and batch.inlet.sum() == 2 * len(kinds)
    for mesh, data in zip(meshes, batch.to_data_list()):
        assert same_cells(to_meshio(data), mesh)
    whole = to_meshio(batch, p=batch.p)
    last, values = whole.cells[-1].data, whole.cell_data['p'][-1]
    assert np.array_equal(whole.points[last], mesh.points[mesh.cells[0].data])
    assert np.array_equal(values, mesh.cell_data['p'][0])
    out = SpectralUNet(3, 4, 1, depth=1)(batch.pos.float(), batch)
    assert out.shape == (batch.num_nodes, 1) and out.isfinite().all()
    assert not {'file_cells', 'p'} & set(coarsen(batch).keys())


def test_fields_are_written_on_vertices_cells_and_boundaries(tmp_path):
    mesh = C.grid('hexahedron')
    cubes = mesh.cells[0].data
    cells = [('quad', cubes[[6, 2], :4]), ('hexahedron', cubes), ('vertex', [[27]])]
    data = from_meshio(meshio.Mesh([*mesh.points, [2, 2, 2]], cells))
    out = to_meshio(
        data,
        mask=data.pos[:, 0] > 0,
        half=data.pos.bfloat16().requires_grad_(),
        stress=torch.ones(8, 3, 3),
        number=np.arange(8.0),
        centre=data.pos[data.tetra].mean(0),
    )
    out = saved(out, tmp_path / 'a.vtu', 'vtu')
    assert np.array_equal(out.point_data['mask'], data.pos[:, 0] > 0)
    assert np.array_equal(out.point_data['half'], data.pos)
    assert out.cell_data['stress'][1].shape == (8, 9)
    np.testing.assert_equal(out.cell_data['number'], [[6, 2], np.arange(8), [np.nan]])
    assert np.allclose(out.cell_data['centre'][1], mesh.points[cubes].mean(axis=1))


def test_a_point_cloud():
    data = from_meshio(meshio.Mesh(np.eye(3, dtype=int), [], {'u': [1.0, 2.0, 3.0]}))
    assert set(data.keys()) == {'pos', 'u'} and data.pos.is_floating_point()
    assert from_meshio(to_meshio(data, u=data.u)).u.tolist() == [1, 2, 3]


def test_what_to_meshio_refuses(monkeypatch):
    data = Data(pos=torch.eye(4, 3), face=torch.combinations(torch.arange(4), 3).T)
    with pytest.raises(ValueError, match="'u' could be on either.*'cell_data'"):
        to_meshio(data, u=torch.ones(4))
    out = to_meshio(data, point_data={'u': torch.ones(4)}, cell_data={'v': [1] * 4})
    assert [*out.point_data, '|', *out.cell_data] == ['u', '|', 'v']

    data = from_meshio(C.grid('quad'))
    with pytest.raises(ValueError, match=r"'u' has the shape \[5, 9\].*9 or 4 or 8"):
        to_meshio(data, u=torch.ones(5, 9))
    with pytest.raises(ValueError, match="'u' must hold real"):
        to_meshio(data, u=1j * torch.ones(9))
    for face in (data.face[:, 1:], data.face.flip(1), 8 - data.face):
        edited = data.clone().update({'face': face})
        with pytest.raises(ValueError, match="has changed.*'del data.file_cells'"):
            to_meshio(edited)
        del edited.file_cells
        assert np.array_equal(to_meshio(edited).cells_dict['triangle'], face.T)
    monkeypatch.setitem(sys.modules, 'meshio', None)
    with pytest.raises(ImportError, match="'mesh' extra"):
        to_meshio(data)


@pytest.mark.parametrize(
    'key, value, message',
    [
        ('points', np.zeros((8, 3)), "'quad'.*8 points"),
        ('points', np.full((9, 3), np.nan), 'NaN'),
        ('point_sets', {'a': [-1]}, "set 'a'"),
        ('cell_sets', {'a': [[4]]}, "set 'a'"),
        ('point_data', {'a': np.ones(3)}, "'a'.*9 points"),
        ('cell_data', {'a': [np.ones(3)]}, "'a'.*4 cells"),
    ],
)
def test_what_from_meshio_refuses(key, value, message):
    mesh = C.grid('quad')
    setattr(mesh, key, value)
    with pytest.raises(ValueError, match=message):
        from_meshio(mesh)
    with pytest.raises(ValueError, match='meshio.read'):
        from_meshio('plate.vtu')
