"""Values on cells, to the vertices and back."""

import numpy as np
import onnx
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from tests import cells as C
from tests.programs import Calls, in_onnx_runtime
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    cell_gradients,
    cells_to_vertices,
    from_meshio,
    harmonic_extension,
    vertices_to_cells,
)


def graded(kind, n=3):
    """A grid of boxes of different sizes, and the nodes of its cells."""
    mesh = C.grid(kind, n)
    ticks = np.linspace(0, 1, n + 1)
    mesh.points = np.interp(mesh.points, ticks, ticks**2)
    return from_meshio(mesh), torch.tensor(mesh.cells[0].data)


@pytest.mark.parametrize('kind', ['quad', 'quad8', 'hexahedron', 'hexahedron27'])
def test_boxes_are_weighted_by_their_size(kind):
    data, nodes = graded(kind)
    low, high = data.pos[nodes].aminmax(dim=1)
    size = (high - low)[:, : 2 if 'quad' in kind else 3].prod(dim=1)
    weight = torch.zeros(len(nodes), data.num_nodes).double()
    weight = weight.scatter(1, nodes, size[:, None].expand_as(nodes)).T
    x = torch.randn(2, len(nodes), 4).double()
    assert_close(cells_to_vertices(x, data), weight / weight.sum(1, True) @ x)
    assert_close(vertices_to_cells(data.pos, data), (low + high) / 2)


def test_the_mean_of_a_linear_field_is_its_value_at_the_centroid():
    data = from_meshio(C.grid('pyramid', 1))
    centroid = vertices_to_cells(data.pos, data)
    assert_close((centroid - 0.5).norm(dim=1), torch.full([6], 3 / 8).double())


@pytest.mark.parametrize('function', [cell_gradients, harmonic_extension])
def test_values_on_the_cells_of_a_file_are_named_as_such(function):
    data = AddMeshEigenbasis(2, dirichlet=True)(graded('quad')[0])
    with pytest.raises(ValueError, match='cells_to_vertices'):
        function(torch.ones(9, 1), data)


@pytest.mark.slow
def test_both_directions_can_be_exported(tmp_path):
    data, x = graded('quad')[0], torch.randn(9, 2)
    model = Calls(lambda x: vertices_to_cells(cells_to_vertices(x, data), data))
    assert_close(in_onnx_runtime(model, (0 * x,), True, tmp_path)(x), model(x))
    # With several threads, ONNX Runtime gets this op wrong where ids repeat.
    nodes = onnx.load(tmp_path / 'model.onnx').graph.node
    assert 'ScatterND' not in {node.op_type for node in nodes}


def test_values_on_the_pieces():
    data, _ = graded('wedge')
    x = torch.randn(data.tetra.size(1), 2, 3).double()
    size = torch.tensor(C.sizes(data))
    mass = (
        torch.zeros(data.num_nodes)
        .double()
        .index_add(0, data.tetra.flatten(), size.repeat(4) / 4)
    )
    out = cells_to_vertices(x, data, dim=-3)
    assert_close(torch.tensordot(mass, out, 1), torch.tensordot(size, x, 1))
    centres = vertices_to_cells(data.pos, data, pieces=True)
    assert_close(centres, data.pos[data.tetra].mean(0))


def test_a_batch_is_as_its_meshes_in_any_unit():
    meshes = [graded(kind, 2)[0] for kind in ('hexahedron20', 'tetra', 'pyramid')]
    for data, unit in zip(meshes, (1e-6, 1, 1e3)):
        data.pos, data.u = (unit * data.pos).float(), torch.randn(data.num_nodes)
    batch = Batch.from_data_list(meshes)

    def there_and_back(data):
        return cells_to_vertices(vertices_to_cells(data.u, data), data)

    assert_close(there_and_back(batch), torch.cat([*map(there_and_back, meshes)]))


def test_gradients_in_the_values_and_the_positions():
    data, _ = graded('quad', 2)

    def there_and_back(x, pos):
        mesh = data.clone().update({'pos': pos})
        return cells_to_vertices(vertices_to_cells(x, mesh), mesh)

    inputs = torch.randn(9, 1).double(), data.pos.clone()
    assert torch.autograd.gradcheck(
        there_and_back, [t.requires_grad_() for t in inputs]
    )


@pytest.mark.parametrize('dtype', [torch.long, torch.float16, torch.complex64])
def test_flat_cells_stray_vertices_and_other_dtypes(dtype):
    pos = torch.tensor([[0.0, 0], [1, 0], [0, 1], [2, 0], [5, 5]])
    data = Data(pos=pos, face=torch.tensor([[0, 1, 2], [0, 1, 3]]).T)
    out = cells_to_vertices(torch.tensor([2, 8]).to(dtype), data)
    assert_close(out, torch.tensor([2, 2, 2, 8, 0]), check_dtype=False)
    assert out.dtype == (torch.float32 if dtype == torch.long else dtype)


def test_refusals():
    data, _ = graded('quad')
    with pytest.raises(ValueError, match='9 cells and 18 pieces. Pass dim=-3'):
        cells_to_vertices(torch.ones(18, 1, 3), data)
    with pytest.raises(ValueError, match='16 vertices. Give it a row'):
        vertices_to_cells(torch.ones(9), data)
    with pytest.raises(ValueError, match='as_tensor'):
        vertices_to_cells(np.ones(16), data)
    with pytest.raises(ValueError, match="needs the triangles 'face'"):
        vertices_to_cells(torch.ones(16), Data(pos=data.pos))
