import functools
import re

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import meshes as M
from torch_geometric_spectral import (
    SpectralBrunaConv,
    heat_kernel_signature,
    matrix_eigenbasis,
)


def dirichlet(n):
    return scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))


@pytest.mark.parametrize('n', [20, 2000])
def test_a_string_with_fixed_ends(n):
    basis = matrix_eigenbasis(dirichlet(n), np.full(n, 0.5), k=8)
    exact = 8 * np.sin(np.pi * np.arange(1, 9) / (2 * n + 2)) ** 2
    np.testing.assert_allclose(M.kept_values(basis), exact, rtol=1e-4)
    assert heat_kernel_signature(basis).gt(0).all()


@pytest.mark.parametrize(
    'form',
    [
        np.array,
        scipy.sparse.coo_array,
        scipy.sparse.csr_matrix,
        lambda a: torch.tensor(a).float(),
        lambda a: torch.tensor(a).to_sparse(),
        lambda a: torch.tensor(a).to_sparse_csr(),
    ],
)
def test_a_mesh_in_every_form(form):
    data = M.sheet(40)
    stiffness, mass = M.stiffness_and_mass(data)
    basis = matrix_eigenbasis(form(stiffness), torch.tensor(mass), k=12)
    M.assert_matches_dense(basis, stiffness, mass)
    conv = SpectralBrunaConv(2, 3, k=12)
    outs = [conv(data.pos, None, basis=b) for b in (basis, M.basis(data, 12))]
    assert_close(*outs, atol=1e-4, rtol=1e-4)


def test_a_large_matrix_with_entries_of_both_signs():
    stiffness, mass = M.stiffness_and_mass(M.sheet(700))
    stiffness[:5, :5] += np.eye(5)
    M.assert_matches_dense(matrix_eigenbasis(stiffness, mass, 10), stiffness, mass)


@pytest.mark.parametrize('fixed', [False, True])
@pytest.mark.parametrize('n', [20, 2000])
def test_a_string_with_the_consistent_mass(n, fixed):
    stiffness = dirichlet(n).tolil()
    if not fixed:
        stiffness[0, 0] = stiffness[-1, -1] = 1
    mass = (abs(stiffness) + scipy.sparse.diags_array(stiffness.diagonal())) / 6
    basis = matrix_eigenbasis(stiffness, mass, k=8)
    angles = np.arange(1, 9) / (n + 1) if fixed else np.arange(8) / (n - 1)
    cosines = np.cos(np.pi * angles)
    exact = 6 * (1 - cosines) / (2 + cosines)
    np.testing.assert_allclose(M.kept_values(basis), exact, rtol=1e-4)
    vectors, duals = (basis[key].double().numpy() for key in ('vectors', 'duals'))
    np.testing.assert_allclose(duals, mass @ vectors, atol=1e-6)
    np.testing.assert_allclose(duals.T @ vectors, np.eye(8), atol=1e-5)
    assert basis['mass'].sum().item() == pytest.approx(mass.sum())


def test_a_mass_joins_what_the_stiffness_leaves_apart():
    stiffness, mass = np.diag([1.0, 2, 3]), np.eye(3)
    mass[0, 1] = mass[1, 0] = 0.3
    basis = matrix_eigenbasis(stiffness, mass, k=2)
    assert basis['component'].tolist() == [0, 0, 1]
    exact = scipy.linalg.eigvalsh(stiffness[:2, :2], mass[:2, :2])
    np.testing.assert_allclose(basis['values'], [exact, [3, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    'form', [np.diag, scipy.sparse.diags_array, lambda m: torch.tensor(m)[:, None]]
)
def test_a_diagonal_mass_in_every_form(form):
    mass = np.arange(1.0, 10)
    expected = matrix_eigenbasis(dirichlet(9), mass, 4)
    assert_close(matrix_eigenbasis(dirichlet(9), form(mass), 4), expected)


def waves(n):
    """The eigenvalues of ``dirichlet(n)``."""
    return 4 * np.sin(np.pi * np.arange(1, n + 1) / (2 * n + 2)) ** 2


def free(weights):
    steps = scipy.sparse.diags_array(
        [1.0, -1], offsets=[0, 1], shape=(len(weights), len(weights) + 1)
    )
    return (steps.T @ scipy.sparse.diags_array(weights) @ steps).tolil()


def assert_values(basis, exact, rtol=1e-4):
    np.testing.assert_allclose(M.kept_values(basis), exact, rtol=rtol)


@pytest.mark.parametrize('n, k', [(400, 8), (600, 1), (600, 64), (8191, 16)])
def test_a_beam_has_its_lowest_values_to_four_digits(n, k):
    basis = matrix_eigenbasis(dirichlet(n) @ dirichlet(n) * (n + 1.0) ** 4, k=k)
    assert_values(basis, (waves(n)[:k] * (n + 1) ** 2) ** 2)


def test_a_narrow_band_far_from_zero_keeps_its_modes():
    n, k = 10_000, 12
    basis = matrix_eigenbasis(dirichlet(n) + scipy.sparse.eye_array(n), k=k)
    assert_values(basis, 1 + waves(n)[:k], 1e-7)
    exact = np.sin(np.pi * np.outer(np.arange(1, n + 1), np.arange(1, k + 1)) / (n + 1))
    overlap = exact.T @ basis['vectors'].numpy() * (2 / (n + 1)) ** 0.5
    np.testing.assert_allclose(np.abs(overlap), np.eye(k), atol=1e-3)


def test_adding_the_identity_changes_no_tie():
    grid = scipy.sparse.kronsum(*[free(np.ones(99))] * 2)
    basis = matrix_eigenbasis(scipy.sparse.eye_array(10_000) + 1e-3 * grid, k=10)
    assert basis['count'].tolist() == [9]  # The waves (0, 3) and (3, 0) come next.


@pytest.mark.parametrize('penalty', [1e12, 1e30])
@pytest.mark.parametrize('shape', [(12, 12), (30, 30), (300, 3), (12, 12, 12)])
def test_a_boundary_that_a_penalty_fixes(shape, penalty):
    inside = np.pad(np.ones([n - 2 for n in shape]), 1).ravel(order='F')
    stiffness = functools.reduce(scipy.sparse.kronsum, map(dirichlet, shape))
    stiffness = stiffness + scipy.sparse.diags_array(penalty * (1 - inside))
    exact = functools.reduce(np.add.outer, [waves(n - 2) for n in shape])
    assert_values(matrix_eigenbasis(stiffness, k=10), np.sort(exact, None)[:10])


@pytest.mark.parametrize('fixed', [False, True])
@pytest.mark.parametrize('n', [400, 1200])
def test_a_string_whose_elements_span_six_decades(n, fixed):
    lengths = np.geomspace(1e-6, 1, n)
    lengths /= lengths.sum()
    stiffness, mass = free(1 / lengths), np.convolve(lengths, [0.5, 0.5])
    if fixed:
        stiffness, mass = stiffness[1:-1, 1:-1], mass[1:-1]
    found = M.kept_values(matrix_eigenbasis(stiffness, mass, 4))[int(not fixed)]
    assert found == pytest.approx(np.pi**2, rel=2e-3)


@pytest.mark.parametrize('dtype', [np.float32, np.float64])
@pytest.mark.parametrize('n, weight', [(5000, -7e-4), (500, -2.1e-3)])
def test_a_slightly_negative_eigenvalue_is_refused(n, weight, dtype):
    stiffness = free(np.ones(n - 1))
    stiffness[np.ix_([0, n - 1], [0, n - 1])] += weight * np.array([[1, -1], [-1, 1]])
    with pytest.raises(ValueError, match='not positive semi-definite'):
        matrix_eigenbasis(stiffness.astype(dtype), k=8)


@pytest.mark.parametrize('weight, potential', [(1, 2**-20), (1, 2**-22), (1.1, 2**-19)])
def test_a_small_potential_is_kept(weight, potential):
    stiffness = free(np.full(9999, np.float32(weight), dtype=float))
    stiffness = (stiffness + potential * scipy.sparse.eye_array(10_000)).astype('f')
    exact = potential + weight * np.append(0, waves(9999)[:7])
    assert_values(matrix_eigenbasis(stiffness, k=8), exact)


def test_rounding_is_no_potential():
    stiffness = free(np.resize([0.1, 0.7], 3000)).astype('f')
    assert stiffness.astype(float).sum() != 0
    assert matrix_eigenbasis(stiffness, k=4)['values'][0, 0] == 0


@pytest.mark.parametrize('unit', [1e-60, 1e50])
def test_masses_beyond_float32(unit):
    stiffness, mass = unit * dirichlet(9), np.full(9, unit)
    with pytest.raises(ValueError, match='does not fit.*torch.float64'):
        matrix_eigenbasis(stiffness, mass)
    assert_values(matrix_eigenbasis(stiffness, mass, dtype=torch.float64), waves(9))


def test_components_and_single_nodes():
    stiffness = scipy.linalg.block_diag(
        [[3]], dirichlet(4).toarray(), [[0]], np.ones((2, 2))
    )
    mass = np.arange(1.0, 9)
    basis = matrix_eigenbasis(stiffness, mass, k=3)
    assert basis['count'].tolist() == [1, 3, 1, 2]
    M.assert_matches_dense(basis, stiffness, mass)


@given(st.integers(2, 12), st.integers(0, 1000), st.floats(-1, 1))
def test_it_refuses_just_what_is_indefinite(n, seed, lowest):
    assume(lowest >= 0 or lowest < -1e-3)
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    values = np.append(lowest, 1 + np.arange(1, n))
    stiffness = rotation * values @ rotation.T
    if lowest < 0:
        with pytest.raises(ValueError, match='not positive semi-definite'):
            matrix_eigenbasis(stiffness, k=1)
    else:
        found = M.kept_values(matrix_eigenbasis(stiffness, k=n))
        np.testing.assert_allclose(found, values, atol=1e-5)


def test_a_negative_eigenvalue_far_from_the_band():
    stiffness = dirichlet(3000).tolil()
    stiffness[7, 8] = stiffness[8, 7] = -5
    with pytest.raises(ValueError, match='not positive semi-definite'):
        matrix_eigenbasis(stiffness, k=4)


@pytest.mark.parametrize(
    'stiffness, mass, message',
    [
        ([[1, -1], [0, 1]], None, r'not symmetric: entry \(0, 1\)'),
        ([[-1, 1], [1, -1]], None, 'semi-definite.*Negate'),
        ([[0, 1], [1, 0]], None, 'semi-definite'),
        ([[1, 0, 0]], None, 'square'),
        ([[np.nan]], None, 'NaN'),
        ([[1j]], None, 'real numbers'),
        (np.eye(2), [1, 0], 'positive'),
        (np.eye(2), np.eye(3), 'vector.*or a matrix'),
        (np.eye(2), [[1, 2], [2, 1]], 'not positive definite'),
        (np.eye(2), np.ones((2, 2)), 'not positive definite'),
        (np.eye(2), [[1, 0.5], [0, 1]], "'mass' is not symmetric"),
        (scipy.sparse.coo_array((2 * 10**9,) * 2), None, 'over the limit'),
        (torch.eye(2, requires_grad=True), None, 'detach'),
    ],
)
def test_bad_input(stiffness, mass, message):
    with pytest.raises(ValueError, match=message):
        matrix_eigenbasis(stiffness, mass)


@pytest.mark.parametrize('form', [np.array, scipy.sparse.csr_matrix, torch.tensor])
@pytest.mark.parametrize('style', ['rows', 'rows of both', 'no mass', 'columns too'])
def test_the_advice_for_identity_rows_gives_the_fixed_modes(style, form):
    data = M.sheet(30)
    stiffness, mass = M.finite_elements(data, 'consistent')
    fixed = (data.pos[:, 0] < 0.2).numpy()
    inner = np.ix_(~fixed, ~fixed)
    expected = scipy.linalg.eigvalsh(stiffness[inner], mass[inner])[:4]
    stiffness[fixed] = np.eye(30)[fixed]
    if style == 'columns too':
        stiffness[:, fixed] = np.eye(30)[:, fixed]
    elif style != 'rows':
        mass[fixed] = np.eye(30)[fixed] * (style != 'no mass')
    names = {'L': form(stiffness), 'M': form(mass), 'np': np}
    with pytest.raises(ValueError, match='fixed node') as error:
        matrix_eigenbasis(names['L'], names['M'], 4)

    mask, *matrices = re.findall(r"'([^' ]*free[^']*)'", str(error.value))[:3]
    exec(mask, names)
    basis = matrix_eigenbasis(*(eval(code, names) for code in matrices), 4)
    np.testing.assert_allclose(basis['values'][0], expected, rtol=1e-4)
