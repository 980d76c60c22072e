"""A basis knows which of its rows are copies of one vertex."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from tests import meshes as M
from torch_geometric_spectral import AddMeshEigenbasis, check_mesh_eigenbasis
from torch_geometric_spectral.basis.stored import read_basis
from torch_geometric_spectral.mesh.copies import first_copies
from torch_geometric_spectral.mesh.shape import read_shape


def found(data):
    check_mesh_eigenbasis(data)
    return first_copies(read_shape(data), read_basis(data.eigenbasis)).tolist()


def first_of(vertex):
    return np.unique(vertex, return_index=True)[1][vertex].tolist()


def slit():
    """Rows 4 and 5 lie in the middle of a slit, whose sides are mirror images."""
    pos = [(2, 0), (0, 1), (-2, 0), (0, -1), (0, 0), (0, 0)]
    return M.mesh(pos, [(0, 1, 4), (1, 2, 4), (2, 3, 5), (3, 0, 5)])


def as_in_release_0_3(data):
    basis, pos = data.eigenbasis, data.pos
    basis['distances'][:, 0] = (pos - pos.mean(0)).norm(dim=1)
    return data


@pytest.mark.parametrize('k', [1, 4])
@pytest.mark.parametrize('dirichlet', [False, True])
def test_copies_in_a_batch_after_a_rigid_motion(k, dirichlet):
    soup, vertex = M.loose(M.sheet(20))
    shapes = [(M.sheet(30), None), (soup, True), (slit(), True), (slit(), False)]
    expected = [range(30), first_of(vertex), [0, 1, 2, 3, 4, 4], range(6)]
    if dirichlet:  # The open slit has no free vertex.
        shapes, expected = shapes[:3], expected[:3]
    batch = Batch.from_data_list(
        [AddMeshEigenbasis(k, weld=w, dirichlet=dirichlet)(s) for s, w in shapes]
    )
    batch.pos = batch.pos @ torch.tensor([[0.6, 0.8], [-0.8, 0.6]]) + 1
    starts = batch.ptr.tolist()
    assert found(batch) == [i + at for rows, at in zip(expected, starts) for i in rows]


@pytest.mark.parametrize('k', [1, 4])
def test_a_basis_without_the_record(k):
    soup, vertex = M.loose(M.sheet(20))
    for weld, expected in [(True, first_of(vertex)), (False, [*range(len(vertex))])]:
        old = as_in_release_0_3(AddMeshEigenbasis(k, weld=weld)(soup))
        new = AddMeshEigenbasis(k)(M.kite())
        batch = Batch.from_data_list([new, old])
        assert found(batch) == [0, 1, 2, 3, *(i + 4 for i in expected)]


def test_a_copy_that_moves_makes_the_basis_stale():
    data = AddMeshEigenbasis(2, weld=True)(slit())
    data.pos[5, 1] -= 0.1
    with pytest.raises(ValueError, match='stale'):
        check_mesh_eigenbasis(data)
