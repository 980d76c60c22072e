"""Periodic sides, and several names of fixed vertices."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests import meshes as M
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    check_mesh_eigenbasis,
    fixed_vertices,
)

BOTH = [(1, 0), (0, 1)]


def changed(data, move):
    data.pos = move(data.pos.clone())
    return data


def nudged(data, vertex, step):
    data.pos[vertex] += torch.tensor(step)
    return data


def wavy(pos):
    return pos + 0.1 * torch.sin(2 * torch.pi * pos.flip(1))


@given(
    st.sampled_from([2, 3]),
    st.integers(1, 3),
    st.sampled_from(['lumped', 'consistent']),
    st.booleans(),
    st.integers(0, 1000),
)
def test_against_a_dense_solve(dim, directions, mass, dirichlet, seed):
    """The grids are sheared, shifted and renumbered, and may be one cell thick."""
    rng, directions = np.random.default_rng(seed), min(directions, dim)
    data = M.cube(3) if dim == 3 else M.square(rng.integers(2, 6), rng.integers(3, 6))
    name, dirichlet = 'tetra' if dim == 3 else 'face', dirichlet and directions < dim
    order = torch.tensor(rng.permutation(data.num_nodes))
    grid, data[name] = data.pos[order].numpy(), order.argsort()[data[name]]
    shear = np.eye(dim) + rng.uniform(-0.3, 0.3, (dim, dim))
    data.pos = torch.tensor(grid @ shear + rng.normal(size=dim)).float()
    options = {'mass': mass, 'dirichlet': dirichlet, 'dtype': torch.float64}
    basis = M.basis(data, 30, periodic=shear[:directions], **options)

    fixed = (grid[:, directions:] % 1 == 0).any(axis=1) & dirichlet
    grid[:, :directions] %= 1
    copies = (np.unique(grid[~fixed], axis=0) == grid[:, None]).all(axis=2)
    stiffness, masses = (copies.T @ m @ copies for m in M.finite_elements(data, mass))
    values, modes = scipy.linalg.eigh(stiffness, masses)
    np.testing.assert_allclose(M.kept_values(basis), values, 1e-6, 1e-6)
    vectors = basis['vectors'].numpy()
    expected = copies @ modes @ modes.T @ copies.T
    np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-5)
    assert basis['mass'].sum() == pytest.approx(np.linalg.det(shear), 1e-5)
    assert fixed_vertices(basis).tolist() == fixed.tolist()


def test_the_flat_torus_and_its_gradients():
    data = AddMeshEigenbasis(5, periodic=BOTH)(changed(M.square(25), wavy))
    basis, angle = data.eigenbasis, 2 * torch.pi * data.pos[:, 0]
    np.testing.assert_allclose(
        M.kept_values(basis) / (2 * np.pi) ** 2, [0, 1, 1, 1, 1], 0.02
    )
    slopes = basis['gradients'] @ (basis['vectors'].T * basis['mass'] @ angle.sin())
    assert_close(slopes[:, 0], 2 * torch.pi * angle.cos(), atol=0.3, rtol=0)
    check_mesh_eigenbasis(data)


def test_a_cube_whose_opposite_sides_have_other_diagonals():
    pos = M.cube(9).pos
    data = Data(pos=pos, tetra=scipy.spatial.Delaunay(pos).simplices.T)
    values = M.kept_values(M.basis(data, 7, periodic=torch.eye(3)))
    np.testing.assert_allclose(values / (2 * np.pi) ** 2, [0] + [1] * 6, 0.08)


@pytest.mark.parametrize('dim', [2, 3])
def test_a_tile_with_jagged_sides(dim):
    """Its sides also meet across the sums and differences of the translations."""
    shifts = np.indices([3] * dim).reshape(dim, -1).T - 1
    pos = (np.random.default_rng(0).random((150, dim)) + shifts[:, None]).reshape(
        -1, dim
    )
    pos = pos[np.abs(pos - 0.5).max(axis=1) < 0.95]
    cell = scipy.spatial.Delaunay(pos).simplices
    cell = cell[np.abs(pos[cell].mean(axis=1) - 0.5).max(axis=1) < 0.5]
    used, cell = np.unique(cell, return_inverse=True)
    name = 'tetra' if dim == 3 else 'face'
    data = Data(
        pos=torch.tensor(pos[used]), **{name: torch.tensor(cell).view(-1, dim + 1).T}
    )
    wrapped = (pos[used] % 1).round(9)
    copies = (np.unique(wrapped, axis=0) == wrapped[:, None]).all(axis=2)
    dense = (copies.T @ m @ copies for m in M.finite_elements(data))
    values = M.kept_values(M.basis(data, 8, periodic=np.eye(dim)))
    np.testing.assert_allclose(values, scipy.linalg.eigvalsh(*dense)[:8], 1e-4, 1e-4)


def test_any_basis_of_the_lattice_will_do():
    expected = M.basis(M.square(5), periodic=BOTH)
    assert_close(M.basis(M.square(5), periodic=[(1, 0), (1, 1)]), expected)


def test_a_hole_on_the_seam_stays_a_wall():
    data = M.square(9)
    centre = data.pos[data.face].mean(dim=0)
    data.face = data.face[:, ((centre - 0.5).abs() < 0.25).sum(dim=1) > 0]
    fixed = fixed_vertices(M.basis(data, 4, periodic=BOTH, dirichlet=True))
    assert fixed.equal((data.pos - 0.5).abs().amin(dim=1) == 0.25)


@pytest.mark.parametrize(
    'data',
    [
        M.loose(M.square(7))[0],
        changed(M.square(7), lambda pos: pos + 100.1),
        changed(M.square(7), lambda pos: pos.double() + 1e-6 * torch.rand(49, 2)),
        changed(M.square(7), lambda pos: torch.nn.functional.pad(pos, (0, 1))),
        Batch.from_data_list([M.square(7)] * 2),
    ],
    ids=['soup', 'far away', 'six digits', 'three columns', 'batch'],
)
def test_input_as_it_comes(data):
    expected = M.basis(M.square(7), 5, periodic=BOTH)['values']
    values = M.basis(data, 5, periodic=[(-1, 0), (0, 1), (1, 0)])['values']
    assert_close(
        values, expected.expand(getattr(data, 'num_graphs', 1), 5), rtol=1e-3, atol=0
    )


def test_the_cache_and_the_repr(tmp_path):
    options = [None, BOTH[:1], BOTH[1:], BOTH]
    for periodic in 2 * options:
        cached = M.basis(M.square(4, 5), cache_dir=tmp_path, periodic=periodic)
        assert_close(cached, M.basis(M.square(4, 5), periodic=periodic))
    assert len(list(tmp_path.glob('*.safetensors'))) == len(options)
    transform = AddMeshEigenbasis(periodic=np.eye(2))
    assert repr(transform).endswith('float32, periodic=((1.0, 0.0), (0.0, 1.0)))')
    del transform.periodic
    assert repr(pickle.loads(pickle.dumps(transform))) == repr(AddMeshEigenbasis())


def test_several_names_fix_their_union_and_its_partners():
    data = M.square(5)
    data.left, data.low = (data.pos == 0).T
    data.both = data.left | data.low
    two, one = (M.basis(data, dirichlet=d) for d in (['low', 'left'], 'both'))
    assert_close(two['vectors'], one['vectors'])
    basis = M.basis(data, dirichlet=('low', 'left'), periodic=BOTH)
    assert fixed_vertices(basis).equal((data.pos % 1 == 0).any(dim=1))


def finer_on_the_right(extra):
    pos = np.r_[M.square(5).pos, [(1, y) for y in extra]]
    return M.mesh(pos, scipy.spatial.Delaunay(pos).simplices)


@pytest.mark.parametrize(
    'data, options, message',
    [
        (M.square(5), {'periodic': [(2, 0)]}, r'\(2, 0\).*measures \(1, 1\)'),
        (M.square(5), {'periodic': [(0.5, 0)]}, 'no side'),
        (M.square(5), {'periodic': [(1, 1)]}, 'no side'),
        (M.square(5), {'periodic': [(1.001, 0)]}, 'no side'),
        (M.square(5), {'periodic': [(1, 0.5)]}, 'do not match'),
        (M.blob(20), {'periodic': [(1, 0, 0)]}, 'no side'),
        (nudged(M.square(5), 22, (0, 1e-3)), {}, 'do not match near'),
        (nudged(M.square(5), 22, (-0.1, 0)), {}, 'do not match near'),
        (nudged(M.square(5), 24, (0, 0.1)), {}, 'do not match near'),
        (nudged(changed(M.square(9), wavy), 74, (0, 0.01)), {}, 'do not match near'),
        (nudged(M.cube(4), 5, (0, 0.01, 0)), {'periodic': np.eye(3)}, 'do not match'),
        (finer_on_the_right([0.1]), {}, 'do not match'),
        (finer_on_the_right([0.1, 0.3, 0.6, 0.8]), {}, 'no side'),
        (M.square(2), {'periodic': BOTH}, 'Refine'),
        (M.square(5), {'periodic': BOTH, 'dirichlet': True}, 'no boundary'),
        (M.cube(3), {}, '3 numbers'),
        (M.square(5), {'delaunay': True}, "Leave out 'delaunay'"),
        (Data(pos=M.square(9).pos), {}, 'point cloud'),
        *[
            (M.square(5), {'periodic': bad}, 'must list translations')
            for bad in (True, 'x', [(0, 0)], [(1, 0), (1,)], [(np.nan, 1)], [(1,)])
        ],
        (
            M.octahedron([(3, 3, 3)]).update({'c': torch.arange(7) == 6}),
            {'dirichlet': 'c', 'periodic': None},
            'no vertex',
        ),
        (M.square(3), {'dirichlet': []}, 'list of names'),
        (
            M.square(3).update({'c': torch.zeros(9) > 0}),
            {'dirichlet': 'c'},
            'no vertex',
        ),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(ValueError, match=message):
        M.basis(data, **{'periodic': [(1, 0)], **options})
