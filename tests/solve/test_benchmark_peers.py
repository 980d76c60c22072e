"""The solver's benchmark is fair only if its problems and its peers are right."""

import numpy as np
import pytest
import scipy.linalg

from benchmarks.solver import multigrid_peer, problems


def cube(side, k):
    stiffness, mass = problems.linear_elements(*problems.graded_cube(side))
    return problems.Task(k, len(mass), None, stiffness, mass)


def test_the_graded_volume_has_a_cubes_spectrum():
    task = cube(10, 7)
    values = scipy.linalg.eigvalsh(task.matrix().toarray(), subset_by_index=[0, 6])
    assert task.mass.sum() == pytest.approx(8)
    expected = (np.pi / 2) ** 2 * np.array([0, 1, 1, 1, 2, 2, 2])
    np.testing.assert_allclose(values, expected, rtol=0.06, atol=1e-9)


@pytest.mark.parametrize('smoother', [2, 'gauss_seidel'])
@pytest.mark.parametrize('coarse_start', [True, False])
def test_the_multigrid_peer_finds_the_lowest_modes_in_float32(smoother, coarse_start):
    pytest.importorskip('pyamg')
    task = cube(12, 10)
    matrix = task.matrix().toarray()
    exact = scipy.linalg.eigvalsh(matrix, subset_by_index=[0, 10])
    vectors = multigrid_peer.solve(
        task, exact[-1], 'float32', 1e-3, 15, 8, 0.05, smoother, 0.02, coarse_start
    )
    assert vectors.dtype == np.float32
    found = vectors.T @ matrix @ vectors
    np.testing.assert_allclose(found, np.diag(exact), atol=1e-4 * exact[-1])
