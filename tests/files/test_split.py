"""How ``from_meshio`` splits cells: against closed forms and scikit-fem."""

import meshio
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import cells as C
from torch_geometric_spectral import AddMeshEigenbasis, from_meshio, to_meshio

seeds = st.integers(0, 2**32 - 1)
# Each list holds types whose sides fit together, as neighbouring boxes of a grid.
MIXES = [
    C.PLANE,
    ['hexahedron', 'pyramid'],
    ['hexahedron20', 'pyramid13'],
    ['hexahedron', 'hexahedron20', 'hexahedron27', 'pyramid', 'pyramid13', 'pyramid14'],
    ['wedge', 'wedge15', 'wedge18'],
    ['tetra', 'tetra10'],
    ['hexahedron', 'pyramid', 'tetra'],
    ['hexahedron20', 'hexahedron27', 'pyramid13', 'tetra10'],
]


def lowest(data, k=1, **options):
    transform = AddMeshEigenbasis(k, dirichlet=True, mass='consistent', **options)
    return transform(data).eigenbasis['values'][0].numpy()


def pieces(data, ids=slice(None)):
    return set(map(frozenset, np.arange(data.num_nodes)[ids][C.simplices(data)]))


@pytest.mark.parametrize('kind', C.PLANE + C.SOLID)
def test_each_type_fills_its_box_and_converges(kind):
    second = kind[-1].isdigit()
    errors = []
    for n in (2, 4) if second else (3, 6):
        data = from_meshio(C.grid(kind, n))
        C.assert_fills_the_box(data)
        errors.append(lowest(data)[0] / np.pi**2 / (2 if kind in C.PLANE else 3) - 1)
    assert 0 < errors[1] < min(0.14, errors[0] / 3)


@given(seeds, st.sampled_from(MIXES))
def test_a_renumbered_mix_keeps_its_size_boundary_and_spectrum(seed, kinds):
    rng = np.random.default_rng(seed)
    choice = rng.choice(kinds, (3, 3, 3))
    mesh = C.grid(lambda *box: str(choice[box]), 3)
    # This bends the grid, and leaves the box as it is.
    bump = np.sin(np.pi * mesh.points)
    mesh.points += 0.03 * rng.normal(size=3).clip(-1, 1) * bump * bump[:, [1, 0, 0]]
    other, new = C.renumbered(mesh, rng)
    data, again = from_meshio(mesh), from_meshio(other)
    seals = 'tetra' in kinds and 'pyramid' in kinds
    C.assert_fills_the_box(again, flat=seals)
    assert pieces(data, new) == pieces(again)
    if not seals:
        exact = np.pi**2 * (2 if kinds is C.PLANE else 3)
        assert exact < lowest(again)[0] < 1.55 * exact


@pytest.mark.parametrize(
    'order', [('', '', ''), ('20', '15', '13'), ('27', '18', '14')]
)
def test_hexahedra_wedges_and_pyramids_meet(order):
    kinds = [a + b for a, b in zip(['hexahedron', 'wedge', 'pyramid'], order)]
    mesh = C.grid(
        lambda i, j, k: kinds[1] if i == j == 1 else kinds[(i + k) % 2 * 2], 3
    )
    C.assert_fills_the_box(from_meshio(C.renumbered(mesh, np.random.default_rng(0))[0]))


def test_triangles_against_a_quad_leave_no_wall():
    mesh = C.grid(lambda i, j, k: 'tetra' if i < 2 else 'hexahedron', 4)
    mesh.points[:, 1] = 1 - mesh.points[:, 1]  # Now the diagonals cross.
    data = from_meshio(mesh)
    assert (np.abs(C.sizes(data)) < 1e-12).sum() == 16
    assert len(C.walls(data)) == 6 * 16 * 2
    assert lowest(data)[0] == pytest.approx(3 * np.pi**2, rel=0.3)


def test_the_spectrum_is_scikit_fems():
    skfem = pytest.importorskip('skfem')
    from skfem.io.meshio import to_meshio as export
    from skfem.models import laplace, mass

    def reference(mesh, element):
        space = skfem.Basis(mesh, element)
        free = space.complement_dofs(space.get_dofs())
        L, M = (
            form.assemble(space).toarray()[free][:, free] for form in (laplace, mass)
        )
        return scipy.linalg.eigvalsh(L, M)[:1]

    plate = skfem.MeshTri.init_lshaped().refined(2)
    split = from_meshio(export(skfem.MeshTri2.from_mesh(plate)))
    expected = reference(plate.refined(), skfem.ElementTriP1())
    assert lowest(split) == pytest.approx(expected, rel=1e-5)
    box = skfem.MeshHex.init_tensor(*(np.linspace(0, side, 8) for side in (1, 2, 1.5)))
    expected = reference(box, skfem.ElementHex1())
    assert lowest(from_meshio(export(box))) == pytest.approx(expected, rel=0.08)


@given(seeds, st.integers(4, 40), st.booleans())
def test_polygons_that_are_not_convex(seed, n, in_space):
    rng = np.random.default_rng(seed)
    angle = 2 * np.pi * (np.arange(n) + 0.8 * rng.random((5, n))) / n
    z = rng.uniform(0.1, 1, (5, n)) * np.exp(1j * angle)
    points = np.stack([z.real, z.imag, 0 * z.real], axis=-1).reshape(-1, 3)
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0] if in_space else np.eye(3)
    ring = np.roll(np.arange(5 * n).reshape(5, n), rng.integers(n), axis=1)
    data = from_meshio(
        meshio.Mesh(points @ turn, {'polygon' if n > 4 else 'quad': ring})
    )
    data.pos = torch.tensor(points)
    area = C.sizes(data).reshape(5, n - 2)
    shoelace = (z.conj() * np.roll(z, -1, axis=1)).imag.sum(axis=1) / 2
    assert area.min() > 0 and area.sum(axis=1) == pytest.approx(shoelace)


def test_a_comb_with_nodes_along_its_straight_sides():
    teeth = [[[x, 1], [x, 3], [x - 1, 3], [x - 1, 1]] for x in range(59, 0, -2)]
    points = np.vstack([[[x, 0] for x in range(60)], *teeth]) @ [
        [0.6, 0.8],
        [-0.8, 0.6],
    ]
    data = from_meshio(meshio.Mesh(points, {'polygon': [np.arange(len(points))]}))
    assert C.sizes(data).min() > 0.49 and C.sizes(data).sum() == pytest.approx(119)


def test_warped_cells_do_not_fold():
    mesh, rng = C.grid('hexahedron', 12), np.random.default_rng(0)
    inner = (mesh.points > 0) & (mesh.points < 1)
    mesh.points += inner * rng.uniform(-0.32, 0.32, inner.shape) / 12
    other, new = C.renumbered(mesh, rng)
    C.assert_fills_the_box(data := from_meshio(other))
    assert pieces(from_meshio(mesh), new) == pieces(data)


@pytest.mark.parametrize('n, side', [(2, -1), (2, 1), (12, 1)])
def test_columns_on_quads_that_are_not_convex(n, side):
    mesh = C.grid('hexahedron', n)
    odd = (np.rint(n * mesh.points[:, :2]) % 2 == 1).all(axis=1)
    mesh.points[odd, :2] += np.array([1, side]) * 0.65 / n
    C.assert_fills_the_box(from_meshio(mesh))


@pytest.mark.parametrize(
    'kind',
    ['quad8', 'hexahedron', 'hexahedron20', 'hexahedron27', 'wedge15', 'wedge18'],
)
def test_a_thin_curved_wall_does_not_fold(kind):
    mesh = C.renumbered(C.grid(kind, 3), np.random.default_rng(0))[0]
    x, y, z = mesh.points.T
    if kind == 'quad8':
        r, z = 1 - 1e-3 * y, z
    else:
        r, z = 1 + 1e-3 * z + 0.2 * x * y, y
    mesh.points = np.column_stack([r * np.cos(x), r * np.sin(x), z])
    size = C.sizes(from_meshio(mesh))
    assert size.min() > 0
    assert size.sum() == pytest.approx(1e-3 if kind == 'quad8' else 1.05e-3, rel=0.03)


@pytest.mark.parametrize('kind', ['tetra10', 'hexahedron20', 'wedge18', 'pyramid14'])
def test_middles_in_another_order(kind):
    mesh = C.grid(kind)
    expected, nodes = pieces(from_meshio(mesh)), mesh.cells[0].data
    corners = len(C.FILLS[kind[:-2]][0])
    nodes[:, corners:] = np.roll(nodes[:, corners:], 2, axis=1)
    assert pieces(from_meshio(mesh)) == expected


@pytest.mark.parametrize(
    'name, kind, columns',
    [
        ('pixel', 'quad', [0, 1, 3, 2]),
        ('voxel', 'hexahedron', [0, 1, 3, 2, 4, 5, 7, 6]),
        ('quad', 'triangle', [0, 1, 2, 2]),
        ('quad8', 'triangle6', [0, 1, 2, 2, 3, 4, 2, 5]),
        ('hexahedron', 'wedge', [0, 1, 2, 2, 3, 4, 5, 5]),
        ('hexahedron', 'pyramid', [0, 1, 2, 3, 4, 4, 4, 4]),
        ('hexahedron', 'tetra', [0, 1, 2, 2, 3, 3, 3, 3]),
        (
            'hexahedron20',
            'wedge15',
            [0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 2, 8, 9, 10, 5, 11, 12, 13, 14, 14],
        ),
        ('VTK_LAGRANGE_TRIANGLE', 'triangle6', range(6)),
        ('triangle7', 'triangle7', range(7)),
        ('wedge12', 'wedge12', range(12)),
    ],
)
def test_other_names_and_collapsed_cells(name, kind, columns):
    mesh = C.grid(kind)
    mesh.cells = [C.block(name, mesh.cells[0].data[:, columns])]
    mesh.cells[0].dim = 2 if kind.startswith(('tri', 'quad')) else 3
    data = from_meshio(mesh)
    C.assert_fills_the_box(data)
    (back,) = to_meshio(data).cells
    assert back.type == name and np.array_equal(back.data, mesh.cells[0].data)


def test_periodic_sides_get_the_same_diagonals():
    mesh = C.renumbered(C.grid('hexahedron', 4), np.random.default_rng(0))[0]
    transform = AddMeshEigenbasis(k=7, periodic=np.eye(3).tolist())
    values = transform(from_meshio(mesh)).eigenbasis['values'][0]
    assert values.tolist() == pytest.approx([0] + [32] * 6, abs=1e-4)


@pytest.mark.parametrize('kind', ['quad', 'hexahedron'])
def test_tangled_cells_are_refused(kind):
    mesh = C.grid(kind)
    nodes = mesh.cells[0].data
    nodes[0, [2, 3]] = nodes[0, [3, 2]]
    with pytest.raises(ValueError, match=r'tangled.* at \[0.[123].*order'):
        from_meshio(mesh)


@pytest.mark.parametrize(
    'name, cell',
    [
        ('triangle10', range(10)),
        ('tetra20', range(20)),
        ('VTK_LAGRANGE_QUADRILATERAL', range(16)),
        ('line', [0, 1]),
        ('polygon', [0] * 10_001),
        ('polyhedron4', [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]),
    ],
)
def test_other_types_are_refused_by_name(name, cell):
    with pytest.raises(ValueError, match=f"'{name}'"):
        from_meshio(meshio.Mesh(np.eye(20, 3), [(name, [cell])]))
