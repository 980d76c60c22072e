import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.transforms import FaceToEdge

from tests import graphs as G
from tests import meshes as M
from tests.layers import randomised
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    AddMeshEigenbasis,
    GalerkinConv,
    basis_view,
)


def prepared(data, k=10, **options):
    return AddMeshEigenbasis(k, dtype=torch.float64, **options)(data)


def by_dense_algebra(conv, x, data, mass):
    """Assembles each head's stiffness cell by cell, on a mesh of one component."""
    name, basis = 'tetra' if 'tetra' in data else 'face', data.eigenbasis
    vectors = basis['vectors'][:, : int(basis['count'])]
    size = float(basis['mass'].sum())
    weyl = (6 * math.pi**2 / size) ** (2 / 3) if name == 'tetra' else 4 * math.pi / size
    scale = float(basis['values'][0, 0]) or weyl
    cells = data[name].T
    terms = [
        M.finite_elements(Data(pos=data.pos, **{name: cell[:, None]}))[0]
        for cell in cells
    ]
    a = (4 * (conv.lin_medium(x) / 4).tanh())[cells].mean(1).exp()
    stiffness = torch.einsum('th,tij->hij', a, torch.tensor(np.array(terms))) / scale
    loads = (
        vectors.T @ torch.tensor(M.finite_elements(data, mass)[1]) @ conv.lin_source(x)
    )
    parts = [
        torch.linalg.solve(
            vectors.T @ matrix @ vectors + c * torch.eye(len(load)).double(), load
        )
        for matrix, c, load in zip(
            stiffness, conv.root_shift**2 + 1e-3, loads.chunk(conv.heads, 1)
        )
    ]
    return vectors @ torch.cat(parts, 1) + conv.bias


@pytest.mark.parametrize('mass', ['lumped', 'consistent'])
@pytest.mark.parametrize(
    'data, dirichlet',
    [(M.blob(40), False), (M.sheet(40), True), (M.lump(30), False), (M.cube(5), True)],
    ids=['closed surface', 'fixed sheet', 'volume', 'fixed volume'],
)
def test_it_is_its_equation(data, dirichlet, mass):
    data = prepared(data, dirichlet=dirichlet, mass=mass)
    conv = randomised(GalerkinConv(3, 4, heads=2)).double()
    x = torch.randn(data.num_nodes, 3, dtype=torch.float64)
    torch.testing.assert_close(conv(x, data), by_dense_algebra(conv, x, data, mass))


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_it_is_positive_definite_on_obtuse_cells_for_any_input(seed):
    """The medium jumps at random between its bounds. With all modes, the map from the
    source to the field shows the whole inverse."""
    data, conv = (
        prepared(M.sheet(20, seed), 20),
        GalerkinConv(2, 1, bias=False).double(),
    )
    conv.lin_medium.weight.data = torch.tensor([[1e6, 0]]).double()
    conv.lin_source.weight.data = torch.tensor([[0.0, 1]]).double()
    conv.lin_source.bias.data.zero_()
    conv.root_shift.data.zero_()
    medium = torch.tensor(np.random.default_rng(seed).normal(size=20)).expand(20, 20)
    green = conv(torch.stack([medium, torch.eye(20)], dim=2), data)[..., 0]
    assert torch.linalg.eigvalsh(green * data.eigenbasis['mass']).min() > 0


def test_copies_of_vertices_and_cells_and_stray_parts_change_nothing():
    mesh, conv = M.blob(40), randomised(GalerkinConv(3, 2)).double()
    x = torch.randn(40, 3, dtype=torch.float64)
    expected = conv(x, prepared(mesh))
    soup, vertex = M.loose(mesh)
    soup.face = torch.cat([soup.face, soup.face[:, :5]], dim=1)
    torch.testing.assert_close(conv(x[vertex], prepared(soup)), expected[vertex])

    both = M.union(mesh, M.octahedron([(2, 2, 2)]))
    out = conv(torch.cat([x, x[:7]]), prepared(both))
    torch.testing.assert_close(out[:40], expected)
    assert out[-1].equal(conv.bias)  # This vertex lies in no cell.


def test_an_edit_of_the_modes_in_place_is_noticed():
    data, conv, x = (
        prepared(M.blob(30)),
        GalerkinConv(3, 2).double(),
        torch.randn(30, 3),
    )
    expected = conv(x.double(), data)
    data.eigenbasis['vectors'].data[:, 1::2] *= -1
    torch.testing.assert_close(conv(x.double(), data), expected)


def test_an_empty_mesh():
    empty = prepared(Data(pos=torch.zeros(0, 3), face=torch.zeros(3, 0).long()))
    assert GalerkinConv(3, 2)(torch.zeros(0, 3), empty).shape == (0, 2)


def test_refusals():
    conv, x, mesh = GalerkinConv(3, 4), torch.randn(30, 3), prepared(M.blob(30))
    for data in [
        AddLaplacianEigenbasis(4)(G.ring(30)),
        prepared(Data(pos=mesh.pos)),
        FaceToEdge()(mesh),
        mesh.clone().update({'eigenbasis': basis_view(mesh.eigenbasis)}),
    ]:
        with pytest.raises(ValueError, match='needs a mesh.*remove_faces=False'):
            conv(x, data)
    assert conv(x, FaceToEdge(remove_faces=False)(mesh)).equal(conv(x, mesh))
    with pytest.raises(ValueError, match='stale'):
        conv(x, mesh.clone().update({'pos': 2 * mesh.pos}))
    with pytest.raises(ValueError, match="'Data'"):
        conv(x, mesh.eigenbasis)
    with pytest.raises(ValueError, match="multiple of 'heads'"):
        GalerkinConv(3, 4, heads=3)
