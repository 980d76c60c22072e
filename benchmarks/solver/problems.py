"""The graphs and matrices that are timed."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import to_undirected

from ..harness import Run

FILES = {
    'Spot': 'mesh_spot',
    'Bunny': 'mesh_bunny',
    'GitHub': 'social_github',
    'New York': 'road_new_york',
}
COTANGENT, VOLUME = 'Bunny, cotangent', 'Graded volume'


class Task(NamedTuple):
    """A connected graph, or else a stiffness matrix with its mass."""

    k: int
    size: int
    edges: np.ndarray | None = None  # Sorted.
    stiffness: scipy.sparse.csr_array | None = None
    mass: np.ndarray | None = None
    weights: np.ndarray | None = None
    normalization: str | None = 'sym'

    def matrix(self) -> scipy.sparse.csr_array:
        """The symmetric matrix whose lowest eigenpairs are wanted."""
        if self.edges is None:
            scale = scipy.sparse.diags_array(self.mass**-0.5)
            return scipy.sparse.csr_array(scale @ self.stiffness @ scale)
        row, col = self.edges
        weights = (
            np.ones(len(row)) if self.weights is None else self.weights.astype(float)
        )
        degree = np.bincount(row, weights)
        if self.normalization == 'sym':
            scale, degree = degree**-0.5, np.ones(self.size)
            weights = weights * scale[row] * scale[col]
        rowptr = np.append(0, np.bincount(row).cumsum()).astype(np.int32)
        adjacency = scipy.sparse.csr_array((weights, col.astype(np.int32), rowptr))
        return scipy.sparse.diags_array(degree, format='csr') - adjacency


def grid(side: int) -> Data:
    ids = torch.arange(side**2).view(side, side)
    pairs = [torch.stack([a[:-1], a[1:]]).flatten(1) for a in (ids, ids.T)]
    return Data(edge_index=to_undirected(torch.cat(pairs, dim=1)), num_nodes=side**2)


def sheet(side: int) -> Data:
    """A wavy triangle mesh."""
    ids = torch.arange(side**2).view(side, side)
    a, b, c, d = ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]
    face = torch.cat([torch.stack(t).flatten(1) for t in [(a, b, c), (a, c, d)]], 1)
    x, y = ids.flatten() // side / side, ids.flatten() % side / side
    return Data(pos=torch.stack([x, y, (5 * x + y**2).sin() / 5], dim=1), face=face)


def planetoid(run: Run, name: str) -> Data:
    return Planetoid(run.pyg_root('Planetoid', name), name)[0]


def graph(run: Run, name: str) -> Data:
    if name == 'Grid':
        return grid(30 if run.quick else 300)
    if name in FILES:
        data = run.graph(FILES[name])
    else:
        data = planetoid(run, name)
    return Data(edge_index=to_undirected(data.edge_index), num_nodes=data.num_nodes)


def bunny(run: Run) -> Data:
    """Without the vertices that are in no face."""
    data = sheet(30) if run.quick else run.graph(FILES['Bunny'])
    used, face = data.face.unique(return_inverse=True)
    return Data(pos=data.pos[used], face=face)


def cotangent(mesh: Data) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The cotangent stiffness and the barycentric mass."""
    pos, face, n = mesh.pos.double().numpy(), mesh.face.int().numpy(), mesh.num_nodes
    before, after = np.roll(face, 1, axis=0), np.roll(face, -1, axis=0)
    u, v = pos[before] - pos[face], pos[after] - pos[face]
    area = np.linalg.norm(np.cross(u[0], v[0]), axis=1) / 2
    weight = ((u * v).sum(axis=2) / (4 * area)).ravel()
    half = scipy.sparse.csr_array((weight, (before.ravel(), after.ravel())), (n, n))
    weights = half + half.T
    mass = np.bincount(face.ravel(), np.tile(area / 3, 3))
    return scipy.sparse.diags_array(weights.sum(axis=1), format='csr') - weights, mass


def graded_cube(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the points and the Delaunay tetrahedra of a jittered lattice, whose
    spacing grows from the centre of a cube to its faces."""
    pos = np.indices([side] * 3).reshape(3, -1).T * 2 / (side - 1) - 1
    jitter = np.random.default_rng(0).uniform(-0.6, 0.6, pos.shape) / (side - 1)
    pos += jitter * (np.abs(pos) < 1)  # The points of a face stay in its plane.
    pos *= (1 + 3 * np.abs(pos).max(axis=1, keepdims=True)) / 4
    tetra = Delaunay(pos).simplices
    # Four points of one face can form a tetrahedron without any volume.
    return pos, tetra[np.abs(np.linalg.det(pos[tetra[:, 1:]] - pos[tetra[:, :1]])) > 0]


def linear_elements(
    pos: np.ndarray, tetra: np.ndarray
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Returns the stiffness and the lumped mass of a volume."""
    edges = pos[tetra[:, 1:]] - pos[tetra[:, :1]]
    volume = np.abs(np.linalg.det(edges)) / 6
    slopes = np.linalg.inv(edges).swapaxes(1, 2)
    slopes = np.concatenate([-slopes.sum(axis=1, keepdims=True), slopes], axis=1)
    entries = volume[:, None, None] * (slopes @ slopes.swapaxes(1, 2))
    places = tetra.repeat(4, axis=1).ravel(), np.tile(tetra, 4).ravel()
    stiffness = scipy.sparse.csr_array((entries.ravel(), places))
    return stiffness, np.bincount(tetra.ravel(), volume.repeat(4) / 4)


def graph_task(data: Data, k: int) -> Task:
    """Its largest component."""
    edges, shape = data.edge_index.numpy(), (data.num_nodes, data.num_nodes)
    matrix = scipy.sparse.csr_array((np.ones(data.num_edges), tuple(edges)), shape)
    label = connected_components(matrix)[1]
    kept = label == np.bincount(label).argmax()
    return Task(k, int(kept.sum()), (kept.cumsum() - 1)[edges[:, kept[edges[0]]]])


def family_task(
    matrix: scipy.sparse.csr_array, normalization: str | None, k: int
) -> Task:
    entries = matrix.tocoo()
    edges = np.stack([entries.row, entries.col]).astype(np.int64)
    weights = None if (entries.data == 1).all() else entries.data
    return Task(k, matrix.shape[0], edges, weights=weights, normalization=normalization)


def task(run: Run, name: str, k: int) -> Task:
    if name == COTANGENT:
        stiffness, mass = cotangent(bunny(run))
    elif name == VOLUME:
        stiffness, mass = linear_elements(*graded_cube(10 if run.quick else 37))
    else:
        return graph_task(graph(run, name), k)
    return Task(k, len(mass), None, stiffness, mass)
