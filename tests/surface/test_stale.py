"""The comparison of a shape with its basis, and what the cache remembers of it."""

import pytest
import torch
from torch_geometric.data import Batch

import torch_geometric_spectral as S
from tests import meshes as M
from tests import standin
from torch_geometric_spectral.basis.stored import read_basis
from torch_geometric_spectral.mesh.copies import first_copies
from torch_geometric_spectral.mesh.eigenbasis import check_shape


def plate(dirichlet, seed=0):
    data = M.sheet(40, seed)
    data.left, data.low = (data.pos < 0.2).T.contiguous()
    data.train_mask = torch.rand(40) < 0.5
    return S.AddMeshEigenbasis(4, dirichlet=dirichlet)(data)


@pytest.mark.parametrize('value', [False, True])
def test_a_changed_mask_is_stale(value):
    names = ['left', False, ['left', 'low'], True, 'low']
    batch = Batch.from_data_list([plate(n, seed) for seed, n in enumerate(names)])
    for i, name in enumerate(names):
        for key in ('left', 'low', 'train_mask'):
            data = batch.clone()
            S.check_mesh_eigenbasis(data)
            data[key].numpy()[40 * i : 40 * i + 40] = value
            if isinstance(name, bool) or key not in name:
                S.check_mesh_eigenbasis(data)
                continue
            with pytest.raises(ValueError, match=f'stale.*{key}'):
                S.check_mesh_eigenbasis(data)


def test_the_cure_for_a_changed_mask():
    data, net = plate('left'), S.SpectralUNet(2, 4, 1)
    data.left = data.low
    with pytest.raises(ValueError, match='stale'):
        net(data.pos, data)
    data = S.AddMeshEigenbasis(4, dirichlet='left')(data)
    net(data.pos, data)
    assert S.fixed_vertices(data.eigenbasis).equal(data.low)


def test_a_mask_may_be_deleted_or_mark_another_copy():
    data = plate(['left', 'low'])
    del data.low
    S.check_mesh_eigenbasis(data)
    data.left = ~data.left
    with pytest.raises(ValueError, match='stale'):
        S.check_mesh_eigenbasis(data)

    soup, vertex = M.loose(M.sheet(20))
    one, other = (vertex == vertex[0]).nonzero()[:2]
    soup.pin = torch.arange(len(vertex)) == one
    soup = S.AddMeshEigenbasis(2, dirichlet='pin')(soup)
    soup.pin = (torch.arange(len(vertex)) == other).numpy()
    S.check_mesh_eigenbasis(soup)


@pytest.mark.parametrize('name', ['pos', 'face', 'left'])
def test_a_known_shape_waits_once_and_stays_on_its_device(name):
    data, made = Batch.from_data_list([plate('left'), plate(True, 1)]), []

    def copies(shape, stored):
        made.append(shape)
        return first_copies(shape, stored)

    def step():
        stored = read_basis(data.eigenbasis)
        return check_shape(data, stored).remember('test', stored, copies)

    S.basis_cache.clear()
    with standin.StandIn() as device:
        data = data.to('cuda')
        for waits in (2, 1):
            with device.count() as counts:
                assert step().tolist() == [*range(80)]
            assert counts.waits == waits, counts.explain()
        assert counts.bytes_to_host <= 16 and len(made) == 1
        data[name].data.zero_()  # The version counter stays where it was.
        with pytest.raises(ValueError, match='stale'):
            step()


def test_a_step_of_a_network_sends_no_cells_to_the_host():
    data, net = plate('left'), S.SurfaceNet(2, 4, 3, k=4)
    expected = net(data.pos, data.eigenbasis, face=data.face)
    with standin.StandIn() as device:
        data, net = data.to('cuda'), net.to('cuda')
        for _ in range(2):
            with device.count() as counts:
                out = net(data.pos, data.eigenbasis, face=data.face)
        # Beside the layers, two waits serve the fixed vertices, and one the cells.
        assert counts.waits <= 3 + 3 and counts.bytes_to_host < 100, counts.explain()
        torch.testing.assert_close(out.cpu(), expected)


def test_positions_and_a_basis_that_require_grad():
    def checked(pos):
        data.pos, data.eigenbasis['distances'] = pos, distances + 0 * pos
        S.basis_cache.clear()
        S.check_mesh_eigenbasis(data)
        return pos.sum()

    data = plate(False)
    pos, distances = data.pos, data.eigenbasis['distances']
    assert torch.func.grad(checked)(pos).eq(1).all()
    checked(pos.clone().requires_grad_())
    with pytest.raises(ValueError, match='stale'):
        torch.func.grad(checked)(2 * pos)


@pytest.mark.parametrize(
    'call',
    [
        lambda x, data: S.SurfaceConv(1, 2, 4)(x, data.eigenbasis),
        lambda x, data: S.SurfaceNet(1, 2, 1, k=4)(x, data.eigenbasis),
        lambda x, data: S.SurfaceNet(1, 2, 1, k=4)(x, S.basis_view(data.eigenbasis)),
        lambda x, data: S.SpectralBrunaConv(1, 2, 4)(x, None, None, data.eigenbasis),
        lambda x, data: S.SpectralBrunaNet(1, 2, 2, k=4)(
            x, None, basis=data.eigenbasis
        ),
        lambda x, data: S.SpectralUNet(1, 2, 1)(x, data),
        lambda x, data: S.to_spectrum(x, data.eigenbasis),
        lambda x, data: S.spectral_energy(x, data.eigenbasis),
        lambda x, data: S.spectral_filter(x, data.eigenbasis, torch.exp2),
    ],
)
def test_cell_values_are_named(call):
    data = plate(True)
    with pytest.raises(ValueError, match='cell values.*cells_to_vertices'):
        call(torch.ones(data.face.size(1), 1), data)
