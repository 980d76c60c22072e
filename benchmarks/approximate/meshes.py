"""Irregular, graded meshes, as arrays of positions and of cells."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from scipy.spatial import Delaunay

Mesh = tuple[np.ndarray, np.ndarray]


def _delaunay(points: np.ndarray) -> Mesh:
    points = points.astype(np.float32)
    return points, Delaunay(points.astype(np.float64)).simplices


def shaken(size: int, dimension: int = 3, seed: int = 0) -> Mesh:
    """Joins the points of a shaken lattice, whose spacing grows sevenfold along each
    axis. The points on the box's sides move only within those sides."""
    side = round(size ** (1 / dimension))
    points = np.indices([side] * dimension).reshape(dimension, -1).T.astype(float)
    shake = np.random.default_rng(seed).uniform(-0.35, 0.35, points.shape)
    points += shake * (points % (side - 1) > 0)
    sides = np.array([1.5, 1, 0.8][:dimension])
    return _delaunay(np.expm1(2 * points / (side - 1)) / np.expm1(2) * sides)


def scattered(size: int) -> Mesh:
    """Joins random points that crowd towards a corner. Many cells are nearly flat."""
    return _delaunay(np.random.default_rng(0).random((size, 3)) ** 1.7 * [1.5, 1, 0.8])


def part(size: int, dimension: int) -> Mesh:
    """Has Gmsh mesh a block with a bore and a dent, or its surface. The cells grow
    about tenfold with their distance from the bore."""
    import gmsh

    gmsh.initialize()
    shapes, field = gmsh.model.occ, gmsh.model.mesh.field
    block = shapes.addBox(0, 0, 0, 2, 1, 0.7)
    bore = shapes.addCylinder(0.6, 0.45, -1, 0, 0, 3, 0.2)
    shapes.cut([(3, block)], [(3, bore), (3, shapes.addSphere(1.5, 0.6, 0.7, 0.3))])
    shapes.synchronize()
    # These constants give about the wanted number of vertices.
    least = (0.0118 / size) ** (1 / 3) if dimension == 3 else (0.485 / size) ** 0.5
    distance = 'Sqrt((x - 0.6)^2 + (y - 0.25)^2 + (z - 0.35)^2)'
    field.setString(field.add('MathEval', 1), 'F', f'{least} * (1 + 6 * {distance})')
    field.setAsBackgroundMesh(1)
    for name, value in {
        'General.Terminal': 0,
        'Mesh.MeshSizeExtendFromBoundary': 0,
        'Mesh.MeshSizeFromPoints': 0,
        'Mesh.Algorithm3D': 10,
    }.items():
        gmsh.option.setNumber(name, value)
    gmsh.model.mesh.generate(dimension)
    tags, coordinates, _ = gmsh.model.mesh.getNodes()
    corners = gmsh.model.mesh.getElementsByType(4 if dimension == 3 else 2)[1]
    gmsh.finalize()
    used, cells = np.unique(corners, return_inverse=True)
    order = tags.argsort()
    points = coordinates.reshape(-1, 3)[order[tags[order].searchsorted(used)]]
    return points.astype(np.float32), cells.reshape(-1, dimension + 1)


MESHES: dict[str, Callable[[int], Mesh]] = {
    'shaken volume': shaken,
    'scattered volume': scattered,
    'shaken surface': lambda size: shaken(size, 2),
}
if find_spec('gmsh'):
    MESHES['Gmsh volume'] = lambda size: part(size, 3)
    MESHES['Gmsh surface'] = lambda size: part(size, 2)
