"""The shortcuts that make large meshes fast, each against the plain way."""

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch

from tests import meshes as M
from torch_geometric_spectral.mesh import gradients, keys, shape
from torch_geometric_spectral.mesh.cells import boundary, facet_ids, solid_cells
from torch_geometric_spectral.mesh.matching import match_facets
from torch_geometric_spectral.mesh.search import has_neighbour
from torch_geometric_spectral.mesh.shape import Shape, distinct_cells


@pytest.mark.parametrize('count', [0, 1, 1000])
@pytest.mark.parametrize('largest', [1, 300, 2**57, 2**63 - 1])
def test_distinct_keys(count, largest):
    """Large keys leave few bits for their places, and so are sorted in many runs."""
    rng = np.random.default_rng(0)
    given = rng.choice(rng.integers(largest, size=400), count)
    found = keys.distinct_keys(given.copy())
    for ours, expected in zip(found, np.unique(given, return_inverse=True)):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize('corners', [3, 4])
def test_distinct_cells(corners):
    cell = np.random.default_rng(0).integers(9, size=(200, corners))
    first = np.unique(np.sort(cell), axis=0, return_index=True)[1]
    assert distinct_cells(cell).nonzero()[0].tolist() == sorted(first)


@pytest.mark.parametrize('axes', [3, 4])
def test_has_neighbour(axes):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20_000, axes))
    points = np.r_[points, points + rng.normal(size=points.shape) * 6e-7]
    expected = scipy.spatial.KDTree(points).query(points, 2)[0][:, 1] < 1e-6
    assert 0.2 < expected.mean() < 0.8
    np.testing.assert_array_equal(has_neighbour(points, 1e-6), expected)


@pytest.mark.parametrize('seed', range(8))
def test_a_volume_matches_all_facets_that_matter(seed):
    """The Delaunay mesh of a grid has flat cells. It also gets holes and folds."""
    rng = np.random.default_rng(seed)
    pos = np.indices([7] * 3).reshape(3, -1).T.astype(float)
    cell = scipy.spatial.Delaunay(pos).simplices.astype(np.int64)
    if seed % 2:
        cell = M.cube(7).tetra.T.numpy()
    cell = rng.permuted(cell[rng.random(len(cell)) > 0.003], axis=1)
    pos[171] += rng.uniform(1.1, 1.5, 3)
    cells = solid_cells(Shape(pos, cell, 1e-16))
    outer, pairs = match_facets(cells)
    np.testing.assert_array_equal(outer, boundary(cell, cells.solid).nonzero()[0])

    facet, place = facet_ids(cell), np.flatnonzero(cells.solid.repeat(4))
    place = place[np.bincount(facet[place])[facet[place]] == 2]
    shared = place[facet[place].argsort(kind='stable')].reshape(-1, 2)
    one, other = map(cells.hats_at, shared.T)
    folded = {*map(frozenset, shared[(one * other).sum(axis=1) > 0].tolist())}
    assert folded and folded <= {*map(frozenset, pairs.T.tolist())}
    if cells.solid.all():  # Many of the other facets are then never looked at.
        assert pairs.shape[1] < 0.8 * len(shared)


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
@pytest.mark.parametrize('make', [M.lump, M.blob])
def test_a_mesh_of_many_chunks(monkeypatch, make, mass):
    monkeypatch.setattr(shape.chunks, '__defaults__', (17,))
    monkeypatch.setattr(keys, '_CHUNK', 50)
    monkeypatch.setattr(gradients, '_ENTRIES', 40)
    data = make(60)
    data.pos = torch.cat([data.pos, torch.full((1, 3), 9)])  # It is in no cell.
    basis = M.basis(data, 6, mass=mass, dtype=torch.float64)
    matrices = (matrix[:60, :60] for matrix in M.finite_elements(data, mass))
    expected = scipy.linalg.eigvalsh(*matrices)[:6]
    np.testing.assert_allclose(M.kept_values(basis), expected, atol=1e-6)

    pos, vectors = data.pos.double().numpy(), basis['vectors'].numpy()
    sums, sizes = np.zeros((61, 3, 6)), np.full(61, 1e-300)
    for cell in data['tetra' if 'tetra' in data else 'face'].T.numpy():
        sides, rises = (a[cell[1:]] - a[cell[0]] for a in (pos, vectors))
        size = np.linalg.det(sides @ sides.T) ** 0.5
        sums[cell] += size * np.linalg.pinv(sides) @ rises
        sizes[cell] += size
    expected = sums / sizes[:, None, None]
    np.testing.assert_allclose(basis['gradients'], expected, atol=1e-6)
