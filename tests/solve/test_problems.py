"""Matrices other than graph Laplacians, on each solver, against dense algebra."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch

from tests import graphs as G
from torch_geometric_spectral.inputs.graph import coalesce
from torch_geometric_spectral.solve import sparse, spectra
from torch_geometric_spectral.solve.problem import Problem

HOST = torch.device('cpu')
N = 18 * 11
GRID = G.laplacian(G.lattice(18, 11), None).toarray()
MASS = np.random.default_rng(0).uniform(0.2, 5, N)


def problem(matrix, null, mass=MASS):
    entries = scipy.sparse.coo_array(matrix)
    row, col = entries.row.astype(np.int64), entries.col.astype(np.int64)
    graph = coalesce(mass.shape[0], row, col, entries.data)
    return Problem.generalised(graph, entries.diagonal(), mass, null)


def solve(matrix, null=None, k=12, dtype=torch.float32):
    return spectra.spectra([problem(matrix, null)], k, dtype, HOST)[0]


def three_zeros():
    """Connected, and blind to constants on each third of the nodes."""
    pieces = G.laplacian(G.union(*[G.lattice(6, 11)] * 3), None).toarray()
    link = np.zeros(N)
    link[[0, 1, 100, 101, 190, 191]] = [1, -1] * 3
    return pieces + np.outer(link, link)


MATRICES = {
    'mass': (GRID, np.ones(N)),
    'positive entries': (GRID + GRID @ GRID, np.ones(N)),
    'Dirichlet': (GRID + np.diag(4 - GRID.diagonal()), None),
    'screened': (GRID + 100 * np.diag(MASS), None),
    'untold null vector': (GRID, None),
    'three zeros, one told': (three_zeros(), np.ones(N)),
    'three zeros, none told': (three_zeros(), None),
}


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
@pytest.mark.parametrize('name', MATRICES)
def test_each_filter(name, dtype, method):
    assert_matches_scipy(name, dtype)


@pytest.mark.parametrize('name', MATRICES)
def test_the_dense_solver(name):
    assert_matches_scipy(name, torch.float64)


def assert_matches_scipy(name, dtype):
    matrix, null = MATRICES[name]
    exact, modes = scipy.linalg.eigh(matrix, np.diag(MASS), subset_by_index=(0, 12))
    values, vectors, cutoff = solve(matrix, null, dtype=dtype)
    single = dtype == torch.float32
    error = np.abs(np.append(values, cutoff) - exact).max()
    assert error < (1e-5 if single else 1e-10) * exact[-1]
    analysis = vectors.T * MASS
    assert np.abs(analysis @ vectors - np.eye(12)).max() < 1e-5
    lost = modes[:, :12] - vectors @ (analysis @ modes[:, :12])
    assert np.sqrt(MASS @ lost**2).max() < (2e-3 if single else 1e-5)


def one_negative_weight():
    step = np.zeros(N)
    step[[100, 101]] = 1, -1
    return GRID - 2.2 * np.outer(step, step)


@pytest.mark.parametrize(
    'matrix, null',
    [
        (-GRID, np.ones(N)),
        (GRID - 1e-3 * np.eye(N), None),
        (GRID - np.diag(GRID.diagonal()), None),
        (one_negative_weight(), np.ones(N)),
    ],
    ids=['negated', 'slightly', 'no diagonal', 'one negative weight'],
)
def test_an_indefinite_matrix_is_refused(matrix, null, method):
    assert scipy.linalg.eigvalsh(matrix)[0] < -5e-4
    with pytest.raises(ValueError, match='not positive semi-definite'):
        solve(matrix, null)


@pytest.mark.parametrize('method', list(sparse.Method)[:2], indirect=True)
def test_a_null_space_that_fills_the_band_is_refused(method):
    with pytest.raises(RuntimeError, match="all zero.*'k' above its nullity"):
        solve(three_zeros(), k=2)


@pytest.mark.parametrize('null', [None, np.ones(N)])
@pytest.mark.parametrize('method', list(sparse.Method)[:2], indirect=True)
def test_a_mass_matrix(null, method):
    mass = np.abs(GRID) + np.diag(MASS)
    given = problem(GRID, null, scipy.sparse.csr_array(mass))
    values, vectors, _ = spectra.spectra([given], 12, torch.float32, HOST)[0]
    np.testing.assert_allclose(
        values, scipy.linalg.eigvalsh(GRID, mass)[:12], 1e-5, 1e-12
    )
    np.testing.assert_allclose(vectors.T @ mass @ vectors, np.eye(12), atol=1e-5)
    np.testing.assert_allclose(GRID @ vectors, mass @ vectors * values, atol=1e-4)


def test_the_preconditioner_inverts_the_shifted_matrix():
    matrix = G.laplacian(G.lattice(700, 3), None)
    thin = problem(matrix, None, np.ones(2100))
    x = torch.randn(2100, 5, dtype=torch.float64)
    y = sparse.shifted_inverse(thin, 4e-4, torch.float64, HOST)(x).numpy()
    assert np.allclose(thin.to_scipy() @ y + 1e-4 * y, x)
    assert sparse.shifted_inverse(thin, 0.1, torch.float64, HOST) is None
