import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from tests import meshes as M
from tests import standin
from torch_geometric_spectral import cell_gradients
from torch_geometric_spectral.mesh.elements import linear_elements

MESHES = {'sheet': M.sheet(30), 'blob': M.blob(30), 'lump': M.lump(20)}


def cells(data):
    return data.tetra if 'tetra' in data else data.face


def at(data, pos):
    return Data(**{**data.to_dict(), 'pos': pos})


@pytest.mark.parametrize('name', MESHES)
def test_gradients_solve_each_cells_equations(name):
    data = at(MESHES[name], MESHES[name].pos.double())
    x = torch.randn(2, data.num_nodes, 4, dtype=torch.float64)
    first, others = cells(data)[0, :, None], cells(data)[1:].T
    sides, rises = data.pos[others] - data.pos[first], x[:, others] - x[:, first]
    expected = (torch.linalg.pinv(sides) @ rises).mT
    torch.testing.assert_close(cell_gradients(x, data), expected)
    size = (sides @ sides.mT).det().sqrt() / (6 if name == 'lump' else 2)
    torch.testing.assert_close(linear_elements(data.pos, cells(data)).size, size)

    def function(x, pos):
        return cell_gradients(x, at(data, pos))

    inputs = x[0].requires_grad_(), data.pos.clone().requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    both = torch.vmap(function)(x, torch.stack([data.pos, 2 * data.pos]))
    torch.testing.assert_close(both[1], expected[1] / 2)


@pytest.mark.parametrize('data', [M.square(5), M.cube(3)])
@pytest.mark.parametrize('unit, shift', [(2.0**-40, 0), (2.0**40, 0), (1, 4096)])
def test_float32_holds_at_any_unit_and_place(data, unit, shift):
    width = data.pos.size(1)
    thin = torch.tensor([1, 2.0**-16 if shift == 0 else 1, 1])[:width]
    pos = (data.pos * thin * unit + shift).float()
    with torch.autocast('cpu'):
        out = cell_gradients(pos, at(data, pos))
    torch.testing.assert_close(out, torch.eye(width).expand_as(out))


@pytest.mark.parametrize('name, width', [('face', 2), ('face', 3), ('tetra', 3)])
def test_flat_cells_get_zeros_and_finite_derivatives(name, width):
    line = torch.tensor([0.1, 0.3, 0.7])[:width] * torch.arange(4.0)[:, None]
    pos = line.requires_grad_()
    cell = torch.tensor([[0, 1, 3, 2], [1, 1, 1, 1]]).T[: 3 if name == 'face' else 4]
    out = cell_gradients(torch.randn(4, 1), Data(pos=pos, **{name: cell}))
    out.sum().backward()
    assert not out.any() and not pos.grad.any()


def test_batches_arrays_and_devices_agree():
    parts = [M.sheet(9), M.sheet(12, 1)]
    batch, x = Batch.from_data_list(parts), torch.randn(21, 2)
    expected = torch.cat([*map(cell_gradients, x.split([9, 12]), parts)])
    arrays = Data(pos=batch.pos.numpy().astype('>f4'), face=np.int32(batch.face))
    torch.testing.assert_close(cell_gradients(x, batch), expected)
    torch.testing.assert_close(cell_gradients(x, arrays), expected)
    with standin.StandIn() as gpu:
        with pytest.raises(ValueError, match="'pos' is on cpu"):
            cell_gradients(x.to('cuda'), batch)
        x, batch = x.to('cuda'), batch.to('cuda')
        with gpu.count() as counts:
            out = cell_gradients(x, batch)
        torch.testing.assert_close(out.cpu(), expected)
    assert counts.waits == 0


@pytest.mark.parametrize(
    'rows, change, message',
    [
        (8, {}, 'cells_to_vertices'),
        (5, {}, 'has 9 vertices'),
        (9, {'face': None}, 'needs .pos., and cells'),
        (9, {'face': M.square(3).face + 1}, 'Number them from 0'),
        (9, {'face': M.square(3).face.T}, 'Transpose'),
        (9, {'pos': torch.zeros(9)}, 'one row of coordinates'),
    ],
)
def test_refusals(rows, change, message):
    with pytest.raises(ValueError, match=message):
        cell_gradients(torch.ones(rows, 1), Data(**M.square(3).to_dict() | change))
