"""Small shapes, and dense float64 references of their Laplacians."""

import itertools
import math

import numpy as np
import scipy.linalg
import scipy.spatial
import torch
from torch_geometric.data import Data

from torch_geometric_spectral import AddMeshEigenbasis, from_spectrum, to_spectrum


def mesh(pos, faces):
    pos = torch.as_tensor(np.array(pos), dtype=torch.float32)
    return Data(pos=pos, face=torch.as_tensor(np.array(faces)).long().T.contiguous())


def octahedron(vertices=(), faces=()):
    own = [
        (a, b, c) if (a + b + c) % 2 else (a, c, b)
        for a, b, c in itertools.product((0, 3), (1, 4), (2, 5))
    ]
    return mesh([*np.eye(3), *-np.eye(3), *vertices], [*own, *faces])


def kite():
    return mesh([(2, 0), (-2, 0), (0, 1), (0, -1)], [(0, 1, 2), (1, 0, 3)])


def even_points(n):
    z = 1 - (2 * np.arange(n) + 1) / n
    angle, radius = math.pi * (3 - 5**0.5) * np.arange(n), np.sqrt(1 - z**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), z], axis=1)


def sphere(n):
    """Its faces are oriented outwards."""
    pos = even_points(n)
    face = scipy.spatial.ConvexHull(pos).simplices
    return mesh(
        pos, np.where(np.linalg.det(pos[face])[:, None] > 0, face, face[:, ::-1])
    )


def blob(n):
    """A sphere without symmetries."""
    data = sphere(n)
    x, y, z = data.pos.T
    data.pos = data.pos * (1 + 0.2 * (2 * x + y).sin() + 0.3 * y * z)[:, None]
    data.pos *= torch.tensor([1.0, 0.8, 1.4])
    return data


def sheet(n, seed=0):
    """Random points of the unit square, with obtuse triangles and a boundary."""
    pos = np.random.default_rng(seed).random((n, 2))
    return mesh(pos, scipy.spatial.Delaunay(pos).simplices)


def cube(n):
    """The unit cube of n³ vertices, with six tetrahedra in each cell of the grid."""
    pos = np.indices([n] * 3).reshape(3, -1).T
    start = np.flatnonzero((pos < n - 1).all(axis=1))
    paths = np.cumsum([(0, *p) for p in itertools.permutations([1, n, n * n])], axis=1)
    tetra = torch.tensor(start[:, None, None] + paths).view(-1, 4).T
    return Data(pos=torch.tensor(pos / (n - 1)).float(), tetra=tetra.contiguous())


def square(nx, ny=None):
    """The unit square of nx by ny vertices, with two triangles in each grid cell."""
    ny = ny or nx
    pos = np.indices((nx, ny)).reshape(2, -1).T
    start = np.flatnonzero((pos < (nx - 1, ny - 1)).all(axis=1))
    face = start[:, None, None] + [(0, ny, ny + 1), (0, ny + 1, 1)]
    return mesh(pos / (nx - 1, ny - 1), face.reshape(-1, 3))


def lump(n, seed=0):
    """Random points of the unit cube, in tetrahedra of any shape."""
    pos = np.random.default_rng(seed).random((n, 3))
    tetra = torch.tensor(scipy.spatial.Delaunay(pos).simplices).long().T
    return Data(pos=torch.tensor(pos).float(), tetra=tetra.contiguous())


def loose(data):
    """Each cell has its own corners, as in an STL file. Also gives their vertices."""
    name = 'tetra' if 'tetra' in data else 'face'
    vertex = data[name].T.flatten()
    cell = torch.arange(len(vertex)).view(-1, len(data[name])).T
    return Data(pos=data.pos[vertex], **{name: cell}), vertex


def union(*meshes):
    starts = np.cumsum([0] + [part.num_nodes for part in meshes])
    pos = torch.cat([part.pos + 5 * i for i, part in enumerate(meshes)])
    face = torch.cat([part.face + start for part, start in zip(meshes, starts)], dim=1)
    return Data(pos=pos, face=face)


def moved(data):
    rotation = torch.linalg.qr(torch.randn(3, 3))[0]
    rotation *= rotation.det().sign()
    out = data.clone()
    out.pos = data.pos @ rotation + torch.randn(3)
    return out


def mirrored(data):
    return Data(pos=-data.pos, face=data.face.flip(0))


def relabel(data, new_id):
    face = None if data.face is None else new_id[data.face]
    return Data(pos=data.pos[new_id.argsort()], face=face)


def mixed_orientation(data):
    flip = torch.rand(data.face.size(1)) < 0.5
    return Data(pos=data.pos, face=torch.where(flip, data.face.flip(0), data.face))


def basis(data, k=16, **options):
    return AddMeshEigenbasis(k, **options)(data).eigenbasis


def kept_values(stored):
    rows = [row[:count] for row, count in zip(stored['values'], stored['count'])]
    return torch.cat(rows).double().numpy()


def stiffness_and_mass(data):
    """By the law of cosines and Heron's formula."""
    pos, n = data.pos.double().numpy(), data.num_nodes
    stiffness, mass = np.zeros((n, n)), np.zeros(n)
    for face in data.face.T.tolist():
        for i, j, o in (face, face[1:] + face[:1], face[2:] + face[:2]):
            a, b, c = (math.dist(pos[u], pos[v]) for u, v in ((i, j), (j, o), (o, i)))
            area = math.sqrt((a + b + c) * (b + c - a) * (a + c - b) * (a + b - c)) / 4
            weight = (b * b + c * c - a * a) / (8 * area)
            stiffness[[i, j, i, j], [i, j, j, i]] += [weight, weight, -weight, -weight]
            mass[o] += area / 3
    return stiffness, mass


def finite_elements(data, mass='lumped'):
    """The stiffness and the mass matrix, from each cell's metric."""
    pos, n = data.pos.double().numpy(), data.num_nodes
    stiffness, masses = np.zeros((2, n, n))
    for cell in data['tetra' if 'tetra' in data else 'face'].T.numpy():
        sides, d = pos[cell[1:]] - pos[cell[0]], len(cell) - 1
        metric, slopes = sides @ sides.T, np.c_[-np.ones(d), np.eye(d)]
        size, block = (
            np.linalg.det(metric) ** 0.5 / math.factorial(d),
            np.ix_(cell, cell),
        )
        stiffness[block] += size * slopes.T @ np.linalg.solve(metric, slopes)
        masses[block] += size * (1 + np.eye(d + 1)) / ((d + 1) * (d + 2))
    return stiffness, np.diag(masses.sum(axis=1)) if mass == 'lumped' else masses


def assert_matches_dense(stored, stiffness, mass, tolerance=1e-4):
    """Compares the values, and the projection on the kept modes."""
    np.testing.assert_allclose(stored['mass'], mass, rtol=1e-5)
    x = torch.randn(len(mass), 2, dtype=torch.float64)
    projected = from_spectrum(to_spectrum(x, stored), stored).numpy()
    for c, count in enumerate(stored['count'].tolist()):
        nodes = np.flatnonzero(stored['component'].numpy() == c)
        assert np.count_nonzero(np.delete(stiffness[nodes], nodes, axis=1)) == 0
        own = stiffness[np.ix_(nodes, nodes)], np.diag(mass[nodes])
        values, vectors = scipy.linalg.eigh(*own, subset_by_index=[0, count - 1])
        atol = tolerance * values[-1] + 1e-12
        np.testing.assert_allclose(stored['values'][c, :count], values, atol=atol)
        expected = vectors @ (vectors.T @ (mass[nodes, None] * x.numpy()[nodes]))
        np.testing.assert_allclose(projected[nodes], expected, atol=100 * tolerance)
