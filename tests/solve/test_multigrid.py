"""The solver that works from coarse to fine, against ARPACK in float64."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import skfem
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skfem.models import elasticity, poisson
from torch_geometric.data import Batch, Data

import torch_geometric_spectral as S
from tests import meshes as M
from tests import standin
from torch_geometric_spectral.basis.stamp import read_stamp
from torch_geometric_spectral.solve import sparse, spectra
from torch_geometric_spectral.solve.multigrid import aggregation, grids, proof
from torch_geometric_spectral.solve.multigrid.lobpcg import Lobpcg
from torch_geometric_spectral.solve.problem import Problem

K = 12


def try_multigrid_first(monkeypatch):
    """Gives even small shapes, which are quick to check, three grids."""
    monkeypatch.setattr(spectra, 'multigrid_pays', lambda *_: True)
    monkeypatch.setattr(grids, '_COARSEST', 200)


@pytest.fixture
def first(monkeypatch):
    try_multigrid_first(monkeypatch)


@pytest.fixture
def alone(monkeypatch, first, no_rescue):
    """No other solver takes over."""
    monkeypatch.delattr(sparse.SparseSolver, 'solve')


def graded(data, seed=0):
    """Shakes the vertices of a regular mesh, and crowds them towards one corner."""
    pos = data.pos.double().numpy()
    step = np.diff(np.unique(pos[:, 0])).min()
    pos = pos + 0.3 * step * (np.random.default_rng(seed).random(pos.shape) - 0.5)
    data.pos = torch.tensor(np.expm1(1.5 * pos) * [1.3, 1, 0.8][: pos.shape[1]]).float()
    return data


def carved(data, keep):
    """The cells whose centres ``keep`` accepts."""
    name = 'tetra' if 'tetra' in data else 'face'
    cell = data[name][:, keep(*data.pos[data[name]].mean(0).T)]
    used, cell = cell.unique(return_inverse=True)
    return Data(pos=data.pos[used], **{name: cell})


def dumbbell():
    def keep(x, y, z):
        return (abs(x - 0.5) > 0.12) | ((abs(y - 0.5) < 0.03) & (abs(z - 0.5) < 0.03))

    return carved(M.cube(18), keep)


def comb():
    """Teeth that are one cell wide, and one cell apart."""
    return carved(M.square(81), lambda x, y: (y < 0.6) | (x > 0.2) | (x * 40 % 1 < 0.5))


SHAPES = {
    'volume': lambda: graded(M.cube(15)),
    'slivers': lambda: M.lump(3000).apply(torch.Tensor.double, 'pos'),
    'surface': lambda: M.blob(4000),
    'thin triangles': lambda: M.sheet(4000),
    'dumbbell': dumbbell,
    'comb': comb,
}


def matrices(data, mass='lumped'):
    """The stiffness and the mass, from each cell's metric, as sparse matrices."""
    cell = data['tetra' if 'tetra' in data else 'face'].T.numpy()
    pos, d = data.pos.double().numpy(), cell.shape[1] - 1
    sides, slopes = pos[cell[:, 1:]] - pos[cell[:, :1]], np.c_[-np.ones(d), np.eye(d)]
    metric = sides @ sides.transpose(0, 2, 1)
    size = np.linalg.det(metric)[:, None, None] ** 0.5 / (2 if d == 2 else 6)
    shares = (1 + np.eye(d + 1)) / (d + 2) if mass == 'consistent' else np.eye(d + 1)
    ends = cell.repeat(d + 1, 1).ravel(), np.tile(cell, d + 1).ravel()
    entries = slopes.T @ np.linalg.inv(metric) @ slopes, shares / (d + 1)
    return [scipy.sparse.csr_array(((size * e).ravel(), ends)) for e in entries]


def lowest(stiffness, mass, count):
    start = np.random.default_rng(0).random(mass.shape[0])
    return scipy.sparse.linalg.eigsh(stiffness, count, mass, sigma=-0.1, v0=start)


def assert_within(basis, stiffness, mass, tol, free=slice(None)):
    """The values bracket the true ones, and belong to orthonormal vectors."""
    count, stiffness, mass = (
        int(basis['count']),
        *(a[free][:, free] for a in (stiffness, mass)),
    )
    found = np.append(basis['values'][0, :count].double(), basis['cutoff'])
    exact = lowest(stiffness, mass, count + 4)[0][: count + 1]
    noise = 1e-9 * exact[-1]
    assert (found <= exact * (1 + tol) + noise).all()
    assert (found >= exact * (1 - max(tol / 10, 1e-6)) - noise).all()
    vectors = basis['vectors'][free, :count].double().numpy()
    np.testing.assert_allclose(vectors.T @ (mass @ vectors), np.eye(count), atol=1e-5)
    energy = vectors.T @ (stiffness @ vectors)
    np.testing.assert_allclose(
        energy, np.diag(found[:-1]), atol=max(tol / 10, 1e-4) * exact[-1]
    )
    return np.abs(found / exact - 1)[1:].max()


@pytest.mark.parametrize('tol', [0.02, None])
@pytest.mark.parametrize('name', SHAPES)
def test_no_mode_is_lost_and_each_value_keeps_the_tolerance(name, tol, alone):
    data = SHAPES[name]()
    basis = M.basis(data, K, tol=tol)
    assert basis['count'] == K
    error = assert_within(basis, *matrices(data), tol or 1e-5)
    assert tol is None or error > 1e-6  # It has not done the work of an exact solve.
    constant = basis['vectors'][:, 0]
    assert basis['values'][0, 0] == 0 and constant.std() < 1e-6 * constant.mean()


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
@pytest.mark.parametrize('tol', [0.3, 0.002, None])
@pytest.mark.parametrize('dirichlet', [False, True])
@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
def test_both_masses_and_fixed_vertices(mass, dirichlet, tol, dtype, alone):
    data = graded(M.square(50))
    basis = M.basis(data, K, mass=mass, dirichlet=dirichlet, tol=tol, dtype=dtype)
    fixed = S.fixed_vertices(basis).numpy()
    assert fixed.sum() == 196 * dirichlet and not basis['vectors'][fixed].any()
    assert basis['vectors'].dtype == dtype
    assert_within(basis, *matrices(data, mass), tol or 1e-5, ~fixed)


@pytest.mark.parametrize('dtype, most', [(torch.float32, 1e-3), (torch.float64, 1e-7)])
def test_exact_modes_have_small_residuals(dtype, most, alone):
    data = graded(M.cube(15))
    stiffness, mass = matrices(data)
    basis = M.basis(data, K, dtype=dtype)
    vectors, values = basis['vectors'].double().numpy(), basis['values'].numpy()
    residual = stiffness @ vectors - mass @ vectors * values
    lengths = np.linalg.norm(residual / mass.diagonal()[:, None] ** 0.5, axis=0)
    assert lengths.max() < most * values.max()


@pytest.mark.parametrize('k', [9, 10, 11, 12])
@pytest.mark.parametrize('tol', [0.02, None])
def test_an_eigenspace_that_k_would_cut_is_dropped(tol, k, alone):
    # A torus has a constant mode, and then eigenspaces of four modes.
    basis = M.basis(M.square(61), k, tol=tol, periodic=[(1, 0), (0, 1)])
    line = (120 * np.sin(np.pi * np.arange(60) / 60)) ** 2
    assert basis['count'] == 9
    expected = np.sort(np.add.outer(line, line), axis=None)[:9]
    np.testing.assert_allclose(M.kept_values(basis), expected, rtol=tol or 1e-5)


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(1, 30), st.floats(0.001, 0.2))
def test_any_mesh_order_and_unit(seed, k, tol):
    data = graded(M.square(45), seed)
    data.pos *= 10.0 ** (seed % 5 - 4)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(data.num_nodes))
    data = M.relabel(data, order)
    with pytest.MonkeyPatch.context() as patch:
        try_multigrid_first(patch)
        patch.delattr(sparse.SparseSolver, 'solve')
        assert_within(M.basis(data, k, tol=tol), *matrices(data), tol)


def test_a_smooth_filter_is_right_to_about_the_tolerance(alone):
    data = graded(M.cube(15))
    stiffness, mass = matrices(data)
    values, vectors = lowest(stiffness, mass, 32)
    x = torch.randn(data.num_nodes, 4).add(data.pos[:, :1] ** 2).double()
    gains = np.exp(-6 * values / values[-1])[:, None]
    expected = vectors @ (gains * (vectors.T @ (mass @ x.numpy())))
    basis = M.basis(data, 32, tol=0.02)
    out = S.spectral_filter(x, basis, lambda v: torch.exp(-6 * v / values[-1]))
    error = np.linalg.norm(out.numpy() - expected) / np.linalg.norm(
        expected - expected.mean(0)
    )
    assert error < 0.02


def test_components_are_solved_one_by_one(alone):
    parts = M.blob(3000), M.blob(40), M.blob(2500)
    basis = M.basis(M.union(*parts), K, tol=0.02)
    assert basis['component'].bincount().tolist() == [3000, 40, 2500]
    for values, part in zip(basis['values'], parts):
        exact = lowest(*matrices(part), K)[0]
        np.testing.assert_allclose(values, exact, rtol=0.02, atol=1e-9)


def weakly_tied(weight):
    """A grid's Laplacian, with two more nodes that hang on it by one light edge."""
    stiffness, _ = matrices(M.square(50))
    n, ties = 2500, scipy.sparse.lil_array((2502, 2502))
    for i, j, w in (1275, n, weight), (n, n + 1, 25.0):
        ties[[i, j, i, j], [i, j, j, i]] = ties[
            [i, j, i, j], [i, j, j, i]
        ].toarray().ravel() + [w, w, -w, -w]
    stiffness.resize(ties.shape)
    return scipy.sparse.csr_array(stiffness + ties), scipy.sparse.eye_array(
        2502
    ).tocsr() / n


@pytest.mark.parametrize('weight', [1e-2, 1e-5, 1e-8])
def test_a_part_on_a_light_edge_keeps_its_mode(weight, first):
    stiffness, mass = weakly_tied(weight)
    assert_within(
        S.matrix_eigenbasis(stiffness, mass, K, tol=0.02), stiffness, mass, 0.02
    )


@pytest.mark.parametrize('tol', [0.02, None])
def test_the_proof_finds_a_mode_that_the_coarse_grids_lack(tol, first, monkeypatch):
    # These nodes are merged with their neighbours, although they can swing alone.
    def forgetful(strong, stiff, aggregates=aggregation._aggregates):
        label = aggregates(strong, stiff)
        alone = np.bincount(label)[label] == 2
        if len(label) == 2502:
            label[alone] = label[~alone][1200]
        return np.unique(label, return_inverse=True)[1].astype(label.dtype)

    monkeypatch.setattr(aggregation, '_aggregates', forgetful)
    stiffness, mass = weakly_tied(0.02)
    assert_within(
        S.matrix_eigenbasis(stiffness, mass, K, tol=tol), stiffness, mass, tol or 1e-5
    )


@pytest.fixture(scope='module')
def solved():
    """A problem's grid, and its lowest eigenpairs in the grid's order."""
    stiffness, mass = matrices(graded(M.square(50)))
    laplacian = S.laplacians.matrix.MatrixLaplacian(stiffness, mass, 1e-16)
    problem = Problem.generalised(
        laplacian.graph, laplacian.diagonal, laplacian.mass, None
    )
    grid, order = grids.finest_grid(problem, torch.empty(0))
    values, vectors = scipy.linalg.eigh(
        problem.to_scipy().toarray(), subset_by_index=[0, 40]
    )
    return grid, values, torch.tensor(vectors[order]).float()


@pytest.mark.parametrize('missing', [None, 1, 7, 11])
def test_the_proof_holds_for_true_bounds_alone(missing, solved):
    grid, values, vectors = solved
    kept = [i for i in range(33) if i != missing][:32]
    modes = Lobpcg(grid, vectors[:, kept].contiguous(), None)
    bounds = 0.99 * modes.values[:K] - 1e-3 * values[1]
    assert (bounds <= values[:K]).all() == (missing is None)
    for steps in range(60, 70):  # Each try has other noise.
        found = proof.counterexample(modes, bounds, bounds[-1], steps)
        assert (found is None) == (missing is None)


def test_the_proof_sees_one_inaccurate_low_mode(solved):
    grid, values, vectors = solved
    x = vectors[:, :32].clone()
    x[:, 1] += (0.03 * values[1] / values[40]) ** 0.5 * vectors[:, 40]
    modes = Lobpcg(grid, x, None)
    assert modes.values[1] == pytest.approx(1.03 * values[1], rel=0.003)
    for share, holds in (0.98, False), (0.9, True):
        bounds = share * modes.values[:K] - 1e-3 * values[1]
        assert (proof.counterexample(modes, bounds, bounds[-1], 60) is None) == holds


def test_rounding_to_float32_does_not_shift_the_spectrum():
    weights = np.full(99_999, -0.3)
    matrix = scipy.sparse.diags_array([weights, weights], offsets=[-1, 1])
    matrix = scipy.sparse.csr_array(
        matrix
        - scipy.sparse.diags_array(matrix.sum(0))
        + 0.1e-3 * scipy.sparse.eye_array(10**5)
    )
    plain, rounded = matrix.astype(np.float32), grids._rounded(matrix, np.ones(10**5))
    shifts = [abs((a.astype(float) - matrix).sum()) for a in (plain, rounded)]
    assert shifts[1] < shifts[0] / 20 and (rounded != rounded.T).nnz == 0


def unsuited():
    mesh = skfem.MeshTri().refined(5)
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP1()))
    stiffness, mass = matrices(M.square(45))
    edges = np.random.default_rng(0).integers(0, 2000, (2, 12_000))
    random = scipy.sparse.csr_array((np.ones(12_000), edges))
    penalty = np.zeros(2025)
    penalty[:45] = 1e30
    return {
        'elasticity': (elasticity.linear_elasticity().assemble(basis), None),
        'quadratic elements': [
            form.assemble(skfem.Basis(mesh, skfem.ElementTriP2()))
            for form in (poisson.laplace, poisson.mass)
        ],
        'an expander': (scipy.sparse.csgraph.laplacian(random + random.T), None),
        'a penalty': (stiffness + scipy.sparse.diags_array(penalty), mass),
        'a narrow band': (stiffness + 1e5 * mass, mass),
        'a squared Laplacian': (stiffness @ stiffness, mass),
    }


@pytest.mark.parametrize('name', unsuited())
def test_any_other_matrix_gets_a_right_answer_too(name, monkeypatch):
    stiffness, mass = unsuited()[name]
    exact = S.matrix_eigenbasis(stiffness, mass, K, dtype=torch.float64)['values']
    try_multigrid_first(monkeypatch)
    found = S.matrix_eigenbasis(stiffness, mass, K, dtype=torch.float64, tol=0.02)
    width = float(exact.max() - exact.min())
    error = (found['values'] - exact).abs()
    assert (error <= 0.02 * exact.clamp(max=width) + 1e-8 * width).all()


def test_an_indefinite_matrix_is_refused(first):
    stiffness, mass = matrices(M.square(45))
    with pytest.raises(ValueError, match='not positive semi-definite'):
        S.matrix_eigenbasis(stiffness - 30 * mass, mass, K, tol=0.02)


def test_a_tolerance_below_that_of_exact_modes_is_kept_too():
    data = graded(M.square(50))
    assert_within(M.basis(data, K, tol=1e-6), *matrices(data), 1e-6)


@pytest.mark.parametrize('tol', [0, -0.1, 2, True, 'fast', float('nan'), 1e-9])
def test_a_bad_tolerance_is_refused(tol):
    with pytest.raises(ValueError, match='2% is tol=0.02'):
        S.AddMeshEigenbasis(tol=tol)
    with pytest.raises(ValueError, match='2% is tol=0.02'):
        S.matrix_eigenbasis(np.eye(2), tol=tol)


@pytest.mark.parametrize('on_disk', [False, True])
def test_the_tolerance_is_recorded_and_is_part_of_the_key(on_disk, first, tmp_path):
    data, folder = graded(M.square(50)), tmp_path if on_disk else None
    tols, recorded = [0.3, None, 0.025, 0.095, 1e-6], [0.3, 0, 0.03, 0.1, 1e-6]
    for _ in range(2):
        bases = [M.basis(data, K, tol=tol, cache_dir=folder) for tol in tols]
        assert not torch.equal(bases[0]['values'], bases[1]['values'])
        batch = Batch.from_data_list([Data(num_nodes=2500, b=basis) for basis in bases])
        assert read_stamp(batch.b['stamp']).tol == pytest.approx(recorded)
    assert len([*tmp_path.glob('*.safetensors')]) == 5 * on_disk


def test_the_option_shows_only_when_it_is_set():
    assert 'tol' not in repr(S.AddMeshEigenbasis())
    transform = pickle.loads(pickle.dumps(S.AddMeshEigenbasis(tol=np.float64(0.02))))
    assert repr(transform).endswith(', tol=0.02)')


def test_a_network_takes_exact_and_approximate_modes_in_one_batch(alone):
    pool = S.HierarchicalClusterPool(num_levels=2, k=K, surface=True)
    shapes = [pool(S.AddMeshEigenbasis(32, tol=t)(M.blob(3000))) for t in (None, 0.02)]
    net = S.SpectralUNet(3, 8, 2, depth=1, num_modes=8, directional=True, medium=True)
    batch = Batch.from_data_list(shapes)
    exact, approximate = net(batch.pos, batch).chunk(2)
    assert 0 < (approximate - exact).norm() < 0.02 * exact.norm()


def test_a_shape_gradient_gets_exact_modes(first):
    def gradient(tol):
        data = graded(M.square(40))
        data.pos.requires_grad_()
        return torch.autograd.grad(M.basis(data, K, tol=tol)['values'].sum(), data.pos)[
            0
        ]

    assert torch.equal(gradient(0.3), gradient(None))


@pytest.mark.parametrize('tol', [0.02, None])
def test_it_repeats_itself_and_runs_on_a_device(tol, alone):
    data, state = graded(M.square(45)), torch.get_rng_state()
    expected = M.basis(data, K, tol=tol, mass='consistent')
    S.basis_cache.clear()
    with torch.autocast('cpu'):
        again = M.basis(data, K, tol=tol, mass='consistent')
    assert torch.equal(again['vectors'], expected['vectors'])
    assert torch.equal(state, torch.get_rng_state())
    with standin.StandIn():
        values = M.basis(data.to('cuda'), K, tol=tol, mass='consistent')['values'].cpu()
    torch.testing.assert_close(values, expected['values'], rtol=1e-4, atol=0)


@pytest.mark.parametrize('tol', [0.02, None])
def test_rounding_does_not_lift_a_local_mode_out_of_the_band(tol, first):
    # Two very light nodes swing together at 5.5, far below their own diagonal entries.
    body, mass = matrices(graded(M.square(40)))
    expected = np.sort(np.append(lowest(body, mass, K - 1)[0], 5.5))
    mass = np.append(mass.diagonal(), [1e-10, 1e-10])
    body.resize((1602, 1602))
    for firm in np.arange(1, 9) / 100:
        ends = [1600, 820], [1601, 1600]
        ties = scipy.sparse.csr_array(([firm, 11e-10], ends), body.shape)
        stiffness = body + scipy.sparse.csgraph.laplacian(ties + ties.T)
        values = S.matrix_eigenbasis(stiffness, mass, K, tol=tol)['values'][0]
        np.testing.assert_allclose(values[1:], expected[1:], rtol=tol or 1e-4)
