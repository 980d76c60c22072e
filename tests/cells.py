"""Meshes of the unit square and cube in every cell type, as meshio holds them."""

import itertools

import meshio
import numpy as np

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], dtype=float)
CUBE = np.vstack([SQUARE, SQUARE + [0, 0, 1], [[0.5, 0.5, 0.5]]])
SIDES = ['0123', '4765', '0451', '1562', '2673', '3740']
# How each family fills a square or a cube. The cube's centre is its point 8.
FILLS = {
    'triangle': ['012', '023'],
    'quad': ['0123'],
    'tetra': ['0126', '0236', '0376', '0746', '0456', '0516'],
    'hexahedron': ['01234567'],
    'wedge': ['012456', '023467'],
    'pyramid': [side + '8' for side in SIDES],
}
# The corners between which each further node lies, in VTK's order.
MIDDLES = {
    'triangle': '01 12 20 012',
    'quad': '01 12 23 30 0123',
    'tetra': '01 12 20 03 13 23',
    'hexahedron': '01 12 23 30 45 56 67 74 04 15 26 37 0374 1265 0154 2376 0123 4567 '
    '01234567',
    'wedge': '01 12 20 34 45 53 03 14 25 0143 1254 2035',
    'pyramid': '01 12 23 30 04 14 24 34 0123',
}
TURNS = {
    'triangle': ['120'],
    'quad': ['1230'],
    'tetra': ['1203', '1032'],
    'hexahedron': ['12305674', '32670154'],
    'wedge': ['120453', '354021'],
    'pyramid': ['12304'],
}
PLANE = 'triangle quad triangle6 quad8 quad9'.split()
SOLID = (
    'tetra hexahedron wedge pyramid tetra10 hexahedron20 hexahedron27 wedge15 wedge18 '
    'pyramid13 pyramid14'
).split()


def block(kind, nodes):
    """A block of any type, also of those that meshio's constructor does not know."""
    solid = kind.rstrip('0123456789') in [*SOLID, 'voxel']
    result = meshio.CellBlock('tetra' if solid else 'triangle', np.asarray(nodes))
    result.type = kind
    return result


def grid(kinds, n=2):
    """Fills n boxes a side. ``kinds`` is a type, or gives the type of box i, j, k."""
    ids, cells = {}, {}
    kind_of = kinds if callable(kinds) else lambda *_: kinds
    solid = kind_of(0, 0, 0).rstrip('0123456789') in SOLID
    for box in itertools.product(range(n), range(n), range(n if solid else 1)):
        kind = kind_of(*box)
        family = kind.rstrip('0123456789')
        for fill in FILLS[family]:
            corners = CUBE[[*map(int, fill)]] + box
            sites = [[*map(int, word)] for word in MIDDLES[family].split()]
            points = [*corners, *(corners[at].mean(axis=0) for at in sites)]
            points = points[: int(kind[len(family) :] or len(corners))]
            row = [ids.setdefault(tuple(p.round(12)), len(ids)) for p in points]
            cells.setdefault(kind, []).append(row)
    return meshio.Mesh(np.array([*ids]) / n, [block(*item) for item in cells.items()])


def turned(kind, nodes, rng):
    """Lists each cell from another corner, by random rotations of the cell."""
    family = kind.rstrip('0123456789')
    sites = [*sorted(TURNS[family][0]), *MIDDLES[family].split()][: nodes.shape[1]]
    sites = [{*site} for site in sites]
    for turn in TURNS[family] * 4:
        columns = [sites.index({turn[int(c)] for c in site}) for site in sites]
        nodes = np.where(rng.random((len(nodes), 1)) < 0.5, nodes[:, columns], nodes)
    return nodes


def renumbered(mesh, rng):
    """Shuffles the points, the cells, and the corners within each cell. Also returns
    each old point's new id."""
    new = rng.permutation(len(mesh.points))
    cells = [
        block(b.type, turned(b.type, rng.permutation(new[b.data]), rng))
        for b in mesh.cells[::-1]
    ]
    return meshio.Mesh(mesh.points[new.argsort()], cells), new


def simplices(data):
    return (data.tetra if 'tetra' in data else data.face).T.numpy()


def sizes(data):
    """The signed volumes, or the signed areas in the plane z = 0."""
    cell = simplices(data)
    corner = data.pos.numpy()[cell][..., : cell.shape[1] - 1]
    return np.linalg.det(corner[:, 1:] - corner[:, :1]) / [2, 6][cell.shape[1] - 3]


def walls(data):
    """The corners of the facets that only one piece has. None may have three."""
    cell = np.sort(simplices(data))
    facets = np.vstack([np.delete(cell, i, axis=1) for i in range(cell.shape[1])])
    facets, count = np.unique(facets, axis=0, return_counts=True)
    assert count.max() <= 2
    return data.pos.numpy()[facets[count == 1]]


def assert_fills_the_box(data, flat=False):
    """The pieces tile the unit square or cube, use every point, and leave no wall.
    With ``flat``, nearly flat pieces may lie between the others."""
    size, dim = sizes(data), simplices(data).shape[1] - 1
    assert abs(np.abs(size).sum() - 1) < (0.02 if flat else 1e-9) and (
        flat or size.min() > 1e-9
    )
    assert len(np.unique(simplices(data))) == data.num_nodes
    corners = walls(data)[..., :dim]
    outside = np.isclose(corners, 0).all(axis=1) | np.isclose(corners, 1).all(axis=1)
    assert outside.any(axis=1).all()
