"""The products on padded rows, and the networks that use them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests import meshes as M
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpectralBrunaConv,
    SpectralUNet,
    basis_cache,
)
from torch_geometric_spectral.basis.stored import read_basis
from torch_geometric_spectral.mesh import padded
from torch_geometric_spectral.nn import field_stage

K = 8


def shapes(sizes, **options):
    """The first mesh has two interleaved components, and a vertex without a cell. The
    octahedron has fewer modes than the others."""
    pair = M.union(M.blob(20), M.octahedron([(2, 2, 2)]))
    pair = M.relabel(pair, torch.randperm(pair.num_nodes))
    add = AddMeshEigenbasis(K, dtype=torch.float64, **options)
    return [add(mesh) for mesh in (pair, *map(M.blob, sizes))]


@given(
    st.lists(st.integers(8, 30), max_size=4),
    st.sampled_from([0, 6, 512]),
    st.sampled_from(['lumped', 'consistent']),
)
def test_the_products_are_those_of_the_dense_matrices(sizes, padding, mass):
    stored = read_basis(Batch.from_data_list(shapes(sizes, mass=mass)).eigenbasis)
    basis_cache.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padded, '_PADDING', padding)
        basis = padded.padded_basis(stored, torch.float64, gradients=True)
    rows, n, slot = basis.rows, len(stored.vectors), basis.modes.slot
    assert len(basis.mass) <= n + padding * len(basis.shapes)
    assert_close(basis.modes.value, stored.values[slot // K, slot % K])

    # A padded slot repeats the one before it, and gets a column of zeros.
    is_mode = slot != torch.cat([torch.tensor([-1]), slot[:-1]])
    owns = (torch.from_numpy(stored.component_ids())[:, None] == slot // K) & is_mode
    vectors = stored.vectors[:, slot % K] * owns
    duals = vectors * stored.mass[:, None]
    if mass == 'consistent':
        duals = stored.duals[:, slot % K] * owns
    slopes = stored.gradients[..., slot % K] * owns[:, None]
    assert vectors.any(0).sum() == stored.count.sum()

    x, c = torch.randn(n, 2, 3).double(), torch.randn(len(slot), 2, 3).double()
    assert_close(basis.analyse(rows.pad(x)), torch.einsum('ns,nbf->sbf', duals, x))
    assert_close(
        rows.unpad(basis.synthesise(c)), torch.einsum('ns,sbf->nbf', vectors, c)
    )
    found = rows.unpad(basis.gradient(c).movedim(3, 0))
    assert_close(found, torch.einsum('nds,sbf->ndbf', slopes, c))
    field = torch.randn(n, 3, 2, 3).double()
    assert_close(
        basis.transposed_gradient(rows.pad(field).movedim(0, 3) * basis.mass),
        torch.einsum('nds,n,ndbf->sbf', slopes, stored.mass, field),
    )


def test_a_large_shape_is_neither_padded_nor_copied():
    batch = Batch.from_data_list([AddMeshEigenbasis(4)(M.blob(n)) for n in (20, 600)])
    stored = read_basis(batch.eigenbasis)
    basis = padded.padded_basis(stored, torch.float32, gradients=True)
    assert basis.shapes == [[1, 600, 4], [1, 20, 4]]
    assert basis.buckets[0].vectors.data_ptr() == stored.vectors[20].data_ptr()
    assert basis.buckets[0].gradients.data_ptr() == stored.gradients[20].data_ptr()


@pytest.mark.parametrize('padding', [0, 12, 512])
@pytest.mark.parametrize('depth', [0, 1])
def test_a_network_gives_the_same_without_padding(padding, depth, monkeypatch):
    """The network without padding also has the plain layer, as older pickles do."""
    monkeypatch.setattr(padded, '_PADDING', padding)
    soup = AddMeshEigenbasis(K, dtype=torch.float64)(M.loose(M.blob(12))[0])
    pool = HierarchicalClusterPool(1, surface=True)
    batch = Batch.from_data_list([pool(m) for m in (*shapes([25, 14, 30]), soup)])
    net = SpectralUNet(3, 8, 2, depth, directional=True, local=True, medium=True)
    for parameter in net.double().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x = torch.randn(2, batch.num_nodes, 3, dtype=torch.float64, requires_grad=True)

    def results():
        out = net(x, batch)
        return out, torch.autograd.grad(out.sin().sum(), [x, *net.parameters()])

    found = results()
    monkeypatch.setattr(field_stage, '_is_constant_shape', lambda stored: False)
    for block in net.blocks:
        block.conv.__class__ = SpectralBrunaConv
    assert_close(found, results(), atol=1e-9, rtol=1e-9)
