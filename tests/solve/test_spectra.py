"""The eigensolvers against closed forms and dense algebra."""

import io
import math
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.solver import families
from tests import graphs as G
from torch_geometric_spectral import laplacian_eigenbasis
from torch_geometric_spectral.basis.compute import build_basis
from torch_geometric_spectral.laplacians.graph import GraphLaplacian, GraphOptions
from torch_geometric_spectral.solve import (
    blocks,
    krylov,
    lanczos,
    ldl,
    polynomial,
    sparse,
    threads,
    ties,
)
from torch_geometric_spectral.solve.problem import SolverError

both = pytest.mark.parametrize('normalization', ['sym', None])


def solve(data, k=64, normalization='sym', **kwargs):
    return laplacian_eigenbasis(
        *G.edges(data), data.num_nodes, k, normalization, **kwargs
    )


def assert_values(basis, exact, count):
    exact = np.sort(exact)
    assert basis['count'].tolist() == [count]
    error = np.abs(basis['values'][0, :count].numpy() - exact[:count]).max()
    assert error < 1e-5 * exact[count]


def assert_same_spaces(basis, data, normalization):
    """Wherever the spectrum has a clear gap, the projectors below it agree."""
    k = basis['vectors'].size(1)
    for nodes, values, exact, cutoff in G.reference(data, k, normalization):
        found = basis['vectors'][nodes].double().numpy()
        top = cutoff or values[-1]
        gaps = np.diff(values, append=cutoff or np.inf)
        for end in np.flatnonzero(gaps > 1e-4 * top) + 1:
            u, v = exact[:, :end], found[:, :end]
            sine = np.linalg.norm(v - u @ (u.T @ v), axis=0).max()
            assert sine < 1e-4 + 4e-5 * top / gaps[end - 1]


def wheel(n):
    rim = torch.arange(n)
    return G.graph(rim.repeat(2), torch.cat([rim.roll(1), torch.full((n,), n)]), n + 1)


def spider(legs, length):
    """A ring with many equal paths at one node, which repeat an eigenvalue."""
    feet = 150 + torch.arange(legs * length).view(legs, length)
    knees = torch.cat([torch.zeros(legs, 1).long(), feet[:, :-1]], dim=1)
    ring = torch.arange(150)
    row, col = torch.cat([ring, feet.flatten()]), [ring.roll(1), knees.flatten()]
    return G.graph(row, torch.cat(col), 150 + feet.numel())


def clustered_neighbours(n, dim):
    """Gaussian 10-NN weights, with half the median distance as their width."""
    random = np.random.default_rng(0)
    centres = 5 * random.normal(size=(8, dim))
    pos = centres[random.integers(8, size=n)] + random.normal(size=(n, dim))
    distance, col = (a[:, 1:].ravel() for a in KDTree(pos).query(pos, 11))
    weight = np.exp(-((2 * distance / np.median(distance)) ** 2))
    return G.graph(np.arange(n).repeat(10), col, n, weight)


@given(G.small_graphs(), st.integers(1, 30), st.sampled_from(['sym', None]))
def test_small_graphs(data, k, normalization):
    basis = solve(data, k, normalization)
    G.assert_matches_dense(basis, data, normalization)
    G.assert_eigenbasis(basis, data, normalization, residual=1e-5)


@pytest.mark.parametrize('n', [200, 3000])
def test_ring_repeats_exactly(n, no_rescue):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    basis = solve(G.ring(n))
    assert G.same(basis, solve(G.ring(n)))
    assert torch.equal(state[0], torch.get_rng_state())
    assert (state[1] == np.random.get_state()[1]).all()
    assert_values(basis, 1 - np.cos(2 * np.pi * np.arange(n) / n), 63)
    G.assert_eigenbasis(basis, G.ring(n), 'sym', residual=max(1e-3, 1e-10 * n**2))


def test_every_component_has_its_own_zero():
    for data, count in [
        (G.union(G.lattice(30, 25), *[G.path(2)] * 30), 31),
        (G.union(*[G.ring(3)] * 50), 50),
    ]:
        basis = solve(data, 16)
        assert basis['values'].shape == (count, 16)
        assert (basis['values'][:, 0] == 0).all() and (basis['values'][:, 1] > 0).all()
        G.assert_matches_dense(basis, data, 'sym')


@pytest.mark.parametrize('k, count', [(1, 1), (10, 1), (16, 11), (64, 56)])
def test_hypercube(k, count, no_rescue):
    exact = [j / 5 for j in range(11) for _ in range(math.comb(10, j))]
    basis = solve(G.hypercube(10), k)
    assert_values(basis, exact, count)
    G.assert_eigenbasis(basis, G.hypercube(10), 'sym')


def test_long_path(no_rescue):
    exact = 4 * np.sin(np.pi * np.arange(5000) / 10_000) ** 2
    basis = solve(G.path(5000), 64, None)
    assert_values(basis, exact, 64)
    G.assert_eigenbasis(basis, G.path(5000), None)


@pytest.mark.parametrize(
    'shape, k', [((40, 40), 64), ((12, 12, 12), 32), ((900, 6), 20)]
)
def test_torus(shape, k, no_rescue):
    waves = [2 - 2 * np.cos(2 * np.pi * np.arange(n) / n) for n in shape]
    exact = np.sort(sum(np.meshgrid(*waves)).ravel())
    count = int((exact < exact[k] * (1 - 1e-9)).sum())
    assert_values(solve(G.lattice(*shape, periodic=True), k, None), exact, count)


HARD = {
    'star': lambda: G.star(250),
    'tree': lambda: G.tree(255),
    'clique': lambda: G.clique(210),
    'expander': lambda: G.random_graph(250, 1500),
    'sparse': lambda: G.random_graph(350, 400),
    'wild grid': lambda: G.with_weights(
        G.lattice(16, 16), lambda m: (3 * torch.randn(m)).exp()
    ),
    'wild path': lambda: G.with_weights(
        G.path(250), lambda m: (2 * torch.randn(m)).exp()
    ),
    'wheel': lambda: wheel(250),
}


@both
@pytest.mark.parametrize('name', HARD)
def test_hard_graphs(name, normalization, always_sparse):
    data = HARD[name]()
    for k in (1, 3, 40):
        basis = solve(data, k, normalization)
        G.assert_matches_dense(basis, data, normalization)
        G.assert_eigenbasis(basis, data, normalization, residual=math.inf)
        assert_same_spaces(basis, data, normalization)


def test_a_dense_cluster_is_cut_at_a_true_gap(no_rescue):
    data = G.with_weights(G.star(600), lambda m: 1 + 1e-3 * torch.rand(m))
    exact = np.linalg.eigvalsh(G.laplacian(data, None).toarray())
    count = int(ties.whole_eigenspaces(exact, 40))
    assert count > 30
    assert_values(solve(data, 40, None), exact, count)


@pytest.mark.parametrize(
    'name, normalization, most',
    [('hypercube', 'sym', 500), ('21-ary tree', None, 500), ('power law', None, 800)],
)
def test_repeats_and_hubs_take_few_vectors(
    name, normalization, most, monkeypatch, no_rescue
):
    """A grid takes about 200."""
    widths, extend = [], krylov.Krylov.extend

    def counted(space, filter):
        extend(space, filter)
        assert filter.products < 60
        widths.append(space.width)

    monkeypatch.setattr(krylov.Krylov, 'extend', counted)
    upper = scipy.sparse.triu(families.adjacency(name, 4000))
    data = G.graph(upper.row.tolist(), upper.col.tolist(), upper.shape[0])
    G.assert_eigenbasis(solve(data, 64, normalization), data, normalization)
    assert sum(widths) <= most


def test_a_regularised_path_keeps_its_modes(no_rescue):
    basis = solve(G.path(3000), 8, regularization=4.0, dtype=torch.float64)
    root = (np.r_[1, np.full(2998, 2), 1] + 4) ** -0.5
    exact = scipy.linalg.eigvalsh_tridiagonal(
        np.ones(3000), -root[1:] * root[:-1], 'i', (0, 7)
    )
    np.testing.assert_allclose(basis['values'][0], exact, rtol=1e-10)


def test_a_mode_that_one_round_missed_is_found_by_the_next(monkeypatch, no_rescue):
    run, rounds = lanczos.Lanczos.run, []

    def careless(*args):
        state, values, vectors, band = run(*args)
        rounds.append(state)
        if len(rounds) == 1:
            state, values = lanczos.State.UNSUITED, np.delete(values[:6], 2)
            vectors = vectors[:, [0, 1, 2, 4, 5, 6]]
        return lanczos.Outcome(state, values, vectors, band)

    monkeypatch.setattr(lanczos.Lanczos, 'run', careless)
    data = G.lattice(31, 19)
    G.assert_eigenbasis(basis := solve(data, 12), data, 'sym')
    G.assert_matches_dense(basis, data, 'sym')


def test_sparse_tensors_are_valid_and_aligned(monkeypatch):
    make, made = torch.sparse_csr_tensor, []

    def checked(rowptr, col, value, size, **options):
        made.append(col.data_ptr() % 16 + value.data_ptr() % 16)
        return make(rowptr, col, value, size, check_invariants=True)

    monkeypatch.setattr(torch, 'sparse_csr_tensor', checked)
    for data in G.random_graph(600, 2000), G.path(3000):
        solve(data, 8)
    assert not any(made) and (made or not torch.backends.mkl.is_available())


@both
def test_a_cycle_with_a_hub(normalization):
    cosines = np.cos(2 * np.pi * np.arange(1, 2999) / 2999)
    exact = 1 - 2 * cosines / 3 if normalization else 3 - 2 * cosines
    assert_values(solve(wheel(2999), 64, normalization), np.append(0, exact), 63)


@pytest.mark.parametrize('legs', [16, 17, 18, 40])
def test_more_copies_than_a_block_is_wide(legs, method):
    data = spider(legs, 4)
    basis = solve(data, legs + 22)
    assert basis['count'] > legs
    G.assert_matches_dense(basis, data, 'sym')
    assert_same_spaces(basis, data, 'sym')


def test_restarts_lose_nothing(monkeypatch, no_rescue):
    restarts, restart = [], krylov.Krylov.restart
    monkeypatch.setattr(
        krylov.Krylov, 'restart', lambda *args: restarts.append(restart(*args))
    )
    monkeypatch.setattr(polynomial, 'best_degree', lambda *_: 3)
    data = G.lattice(120, 6)
    basis = solve(data, 20)
    assert restarts
    G.assert_matches_dense(basis, data, 'sym')
    assert_same_spaces(basis, data, 'sym')


def test_clustered_gaussian_weights(no_rescue):
    data = clustered_neighbours(900, 3)
    basis = solve(data, 32)
    G.assert_matches_dense(basis, data, 'sym')


def test_the_cure_for_weights_that_cut_a_graph_to_pieces_works(no_rescue):
    data = clustered_neighbours(6000, 2)
    with pytest.raises(RuntimeError, match=r'all zero.*clamp\(min=1e-3 \*'):
        solve(data, 16, None)
    data.edge_weight = data.edge_weight.clamp(min=1e-3 * data.edge_weight.max())
    G.assert_eigenbasis(solve(data, 16, None), data, None)


@both
@pytest.mark.parametrize('n', [40, 900])
def test_float64_weights_below_the_range_of_float32(n, normalization, no_rescue):
    data = G.with_weights(G.lattice(n // 10, 10), lambda m: torch.rand(m).double() + 1)
    expected = solve(data, 12, normalization, dtype=torch.float64)
    data.edge_weight = data.edge_weight * 1e-300
    basis = solve(data, 12, normalization, dtype=torch.float64)
    unit = 1 if normalization else 1e-300
    assert torch.allclose(basis['values'] / unit, expected['values'], rtol=1e-8)


def test_too_many_modes_are_refused_at_once():
    with pytest.raises(ValueError, match="at most 4,096 modes.*Lower 'k'"):
        solve(G.ring(30_000), 5000)


def test_one_eigenvalue_just_below_a_huge_cluster(no_rescue):
    data = G.with_weights(G.star(8000), torch.ones)
    data.edge_weight[[5, 5 + 7999]] = 0.999
    basis = solve(data, 8, None)
    assert basis['count'].tolist() == [2]
    assert basis['values'][0, 1].item() == pytest.approx(0.999, abs=1e-5)


@pytest.mark.parametrize('k', [1, 2, 16])
def test_weakly_joined_cliques(k):
    cliques = G.with_weights(G.clique(100), torch.ones)
    data = G.union(cliques, cliques)
    data.edge_index = torch.cat(
        [data.edge_index, torch.tensor([[0, 100], [100, 0]])], 1
    )
    data.edge_weight = torch.cat([data.edge_weight, torch.full((2,), 1e-8)])
    basis = solve(data, k, None)
    assert basis['count'].tolist() == [min(k, 2)] and basis['values'][0, 0] == 0
    second = basis['cutoff'][0] if k == 1 else basis['values'][0, 1]
    assert second.item() == pytest.approx(2e-10, rel=1e-5, abs=0)


@both
@pytest.mark.parametrize('n', [40, 900])
@pytest.mark.parametrize('scale', [1e12, 1e-12])
def test_scale_of_the_weights(n, scale, normalization):
    data = G.with_weights(G.lattice(n // 10, 10), lambda m: torch.rand(m) + 0.5)
    a = solve(data, 12, normalization)
    data.edge_weight = data.edge_weight * scale
    b = solve(data, 12, normalization)
    unit = 1 if normalization else scale
    assert torch.allclose(a['values'], b['values'] / unit, rtol=1e-4)
    projectors = [basis['vectors'] @ basis['vectors'].T for basis in (a, b)]
    assert torch.allclose(*projectors, atol=1e-4)


@pytest.mark.parametrize('shape', [(10, 11), (30, 31), (1000, 3)])
def test_float64(shape, no_rescue):
    data = G.lattice(*shape)
    basis = solve(data, 10, dtype=torch.float64)
    G.assert_eigenbasis(basis, data, 'sym', residual=1e-7)


@pytest.mark.parametrize(
    'make', [lambda: G.random_graph(4000, 12_000), lambda: G.hypercube(11)]
)
def test_no_factorisation_where_it_would_fill_in(make, monkeypatch):
    monkeypatch.setattr(sparse, '_NARROW', math.inf)
    monkeypatch.setattr(
        sparse, 'FactorisedInverse', lambda *_, **__: pytest.fail('factorised')
    )
    data = make()
    G.assert_eigenbasis(solve(data, 12), data, 'sym')


def fail(*args, **kwargs):
    raise SolverError('out of luck')


@pytest.mark.parametrize('failures', [1, 2, 3])
def test_another_solver_takes_over(failures, monkeypatch, request):
    tried, run = [], lanczos.Lanczos.run

    def flaky(iteration, report):
        tried.append(type(iteration.filter))
        return fail() if len(tried) <= failures else run(iteration, report)

    monkeypatch.setattr(lanczos.Lanczos, 'run', flaky)
    if failures < 3:
        request.getfixturevalue('no_rescue')
    data = G.lattice(28, 28)
    G.assert_matches_dense(solve(data, 16), data, 'sym')
    assert len(set(tried)) == min(failures + 1, 3)


@pytest.mark.parametrize('fault', ['swapped nodes', 'one vector twice'])
def test_a_wrong_answer_is_never_returned(fault, monkeypatch, no_rescue):
    filtered = krylov.Krylov.vectors

    def spoilt(*args):
        vectors = filtered(*args)
        if fault == 'swapped nodes':
            vectors[[0, 400]] = vectors[[400, 0]]
        else:
            vectors[:, 2] = vectors[:, 1]
        return vectors

    monkeypatch.setattr(krylov.Krylov, 'vectors', spoilt)
    with pytest.raises(RuntimeError, match='failed its check'):
        solve(G.lattice(28, 28), 16)


@pytest.mark.parametrize('data', [G.lattice(30, 30), G.lattice(1000, 3)])
def test_no_uninitialised_memory_is_read(data, monkeypatch, no_rescue):
    expected, empty = solve(data, 20), blocks.empty
    monkeypatch.setattr(blocks, 'empty', lambda *args: empty(*args).fill_(math.nan))
    assert G.same(solve(data, 20), expected)
    monkeypatch.setattr(torch.backends.mkl, 'is_available', lambda: False)
    assert torch.allclose(solve(data, 20)['values'], expected['values'], rtol=1e-5)


@pytest.mark.parametrize(
    'data', [G.ring(9), G.ring(99), G.lattice(30, 30), G.path(3000)]
)
def test_devices_without_the_kernels_solve_on_the_host(data):
    expected = solve(data, 8)
    laplacian = GraphLaplacian.from_edges(
        *G.edges(data), data.num_nodes, GraphOptions()
    )
    with torch.device('meta'):
        basis = build_basis(laplacian, 8, torch.float32, torch.device('mps'))
    assert G.same(basis, expected)


def test_raises_when_no_solver_is_left(monkeypatch, no_rescue):
    monkeypatch.setattr(sparse.SparseSolver, 'solve', fail)
    with pytest.raises(RuntimeError, match='out of luck.*Raise the lightest'):
        solve(G.ring(600), 8)


def test_raises_when_the_band_is_lost_in_rounding():
    data = G.graph(range(19), range(1, 20), 20, [1, 1e-30] * 9 + [1])
    with pytest.raises(RuntimeError, match='orders of magnitude'):
        solve(data, 4, None)


def test_the_threads_are_left_as_they_were():
    with threadpool_limits(2, 'blas'):
        before = threadpool_info(), torch.get_num_threads()
        solve(G.union(G.ring(10), G.ring(100)))
        assert (threadpool_info(), torch.get_num_threads()) == before


def test_autocast_does_not_reach_the_solver():
    expected = solve(G.lattice(30, 30), 8)
    with torch.autocast('cpu', torch.bfloat16):
        assert G.same(solve(G.lattice(30, 30), 8), expected)


def test_nor_does_a_lower_matmul_precision():
    data = G.random_graph(900, 3000)
    torch.set_float32_matmul_precision('medium')
    try:
        assert not blocks.float32_keeps_digits(torch.device('cuda'))
        basis = laplacian_eigenbasis(*G.edges(data), data.num_nodes)
    finally:
        torch.set_float32_matmul_precision('highest')
    G.assert_eigenbasis(basis, data, 'sym')


def test_progress_shows_only_on_a_terminal(monkeypatch):
    data = G.union(*[G.path(20)] * 140)
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        monkeypatch.setattr(sys, 'stderr', stream)
        solve(data, 512)
        assert ('Eigenbasis' in stream.getvalue()) == terminal


@pytest.mark.slow
def test_progress_can_be_silenced():
    code = (
        'import sys; from tests import graphs as G; '
        'from torch_geometric_spectral import laplacian_eigenbasis as solve; '
        "sys.stderr = type('Terminal', (__import__('io').StringIO,), "
        "{'isatty': lambda self: True})(); "
        'solve(G.union(*[G.path(300)] * 11).edge_index, k=512); '
        'print(repr(sys.stderr.getvalue()))'
    )
    env = {**os.environ, 'TQDM_DISABLE': '1'}
    assert (
        subprocess.check_output([sys.executable, '-c', code], env=env).strip() == b"''"
    )


def test_networks_that_a_few_edges_join_are_factorised(monkeypatch, no_rescue):
    """Far ends of the search meet in one wide level, but each part is easy to cut."""
    parts = G.union(*[G.lattice(12, 12, 3)] * 40)
    first = 432 * torch.arange(1, 40)
    links = torch.stack([torch.arange(1, 40), first])
    parts.edge_index = torch.cat([parts.edge_index, links, links.flip(0)], dim=1)
    matrix = scipy.sparse.csr_array(G.laplacian(parts, None))
    assert not ldl.is_thin(matrix, ldl.sweep(matrix)[1])
    monkeypatch.setattr(sparse, '_MAX_WORK', 0)
    monkeypatch.setattr(sparse, '_MAX_WORK_PER_ENTRY', 5000)
    monkeypatch.setattr(sparse, 'IterativeInverse', fail)
    monkeypatch.setattr(sparse.PolynomialFit, '__call__', fail)
    G.assert_eigenbasis(solve(parts, 8, None), parts, None)


def test_tf32_counts_on_the_host_only_where_it_costs_digits():
    x = torch.rand(200, 200)
    exact = x @ x
    torch.set_float32_matmul_precision('high')
    try:
        kept = torch.allclose(x @ x, exact, rtol=2e-6)
        assert blocks.float32_keeps_digits(torch.device('cpu')) == kept
    finally:
        torch.set_float32_matmul_precision('highest')


@pytest.mark.parametrize(
    'layer, held', [('pthreads', True), ('gnu', False), ('intel', False)]
)
def test_a_blas_that_torch_shares_keeps_its_threads(layer, held, monkeypatch):
    library = mock.Mock(threading_layer=layer, num_threads=4)
    controller = mock.Mock(**{'select.return_value.lib_controllers': [library]})
    monkeypatch.setattr(threads, 'ThreadpoolController', lambda: controller)
    monkeypatch.setattr(threads, '_blas_libraries', threads._blas_libraries.__wrapped__)
    solve(G.ring(9), 4)
    assert library.set_num_threads.called == held


def test_a_polynomial_that_ends_too_early_hands_over(monkeypatch, no_rescue):
    monkeypatch.setattr(polynomial.Density, 'highest', lambda _: 1.0)
    data = G.lattice(28, 28)
    G.assert_matches_dense(solve(data, 16), data, 'sym')
