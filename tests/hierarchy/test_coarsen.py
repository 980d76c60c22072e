import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data
from torch_geometric.nn import max_pool
from torch_geometric.transforms import Compose, FaceToEdge, ToSparseTensor

from tests import cells
from tests import graphs as G
from tests import meshes as M
from tests.standin import StandIn
from torch_geometric_spectral import (
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpatioSpectralConv,
    SurfaceConv,
    cluster_pool,
    coarsen,
    from_meshio,
    get_level,
)
from torch_geometric_spectral.hierarchy.level import get_levels

POOL = HierarchicalClusterPool(2, k=4)


def dressed(data):
    n, data = data.num_nodes, data.clone()
    data.x, data.pos, data.y = torch.randn(n, 3), torch.randn(n, 2), torch.tensor([n])
    data.edge_attr = torch.randn(data.num_edges, 2)
    return data


def assert_same(a, b):
    assert sorted(a.keys()) == sorted(b.keys())
    for key in a.keys():
        torch.testing.assert_close(a[key], b[key])


@settings(max_examples=12)
@given(st.lists(G.small_graphs(), min_size=1, max_size=3))
def test_as_pygs_max_pool_and_as_graph_by_graph(graphs):
    graphs += [G.with_weights(G.path(n), torch.ones) for n in (0, 1)]
    graphs = [POOL(dressed(graph)) for graph in graphs]
    data = whole = Batch.from_data_list(graphs)
    for i in range(2):
        level = get_level(whole, i)
        expected, data = max_pool(level.cluster, data), coarsen(data)
        if expected.num_edges == 0:
            expected.edge_attr = expected.edge_attr[:0]
        for key in 'x', 'edge_index', 'edge_attr', 'pos', 'batch':
            torch.testing.assert_close(data[key], expected[key])
        assert data.edge_weight.equal(level.edge_weight) and data.y.equal(whole.y)
        assert G.same(data.eigenbasis, level.basis)

        graphs = [coarsen(graph) for graph in graphs]
        assert type(graphs[0]) is Data and data.num_graphs == len(graphs)
        assert_same(data, Batch.from_data_list(graphs))
        for part, graph in zip(data.to_data_list(), graphs):
            assert_same(part, graph)
    with pytest.raises(ValueError, match="'num_levels' for each call"):
        coarsen(data)


def test_a_loop_of_layers_reaches_the_features_and_leaves_the_data():
    data = first = POOL(dressed(G.lattice(4, 5)))
    x, attr = data.x.requires_grad_(), data.edge_attr.requires_grad_()
    conv, keys = SpatioSpectralConv(3, 3, k=4, edge_dim=2), data.keys()
    for _ in range(2):
        data = coarsen(data, 'mean', x=x)
        edges = data.edge_index, data.edge_weight, data.eigenbasis
        x = conv(data.x, *edges, edge_attr=data.edge_attr)
    x.square().sum().backward()
    assert x.shape == (5, 3) and first.x.grad.all() and attr.grad.any()
    assert first.keys() == keys and len(first.hierarchy) == 2


def test_weights_in_edge_attr_on_a_directed_graph():
    edges = torch.tensor([[0, 1, 2, 1, 0], [1, 2, 3, 2, 3]])
    data = Data(
        edge_index=edges, edge_attr=torch.tensor([9.0, 1, 9, 2, 0]), num_nodes=4
    )
    data.y = torch.arange(4)
    options = {'weight_attr': 'edge_attr', 'symmetrize': True, 'attr_name': 'tree'}
    out = coarsen(HierarchicalClusterPool(**options)(data), attr_name='tree')
    assert out.edge_attr.tolist() == [3, 0] and out.edge_weight.tolist() == [1.5, 1.5]
    assert out.x is None and out.y is None and 'eigenbasis' not in out
    assert coarsen(out, attr_name='tree').num_nodes == 1


def test_other_forms_give_the_same():
    data = dressed(G.merged(G.random_graph(12, 30)))
    expected = coarsen(POOL(data))
    sparse = ToSparseTensor(layout=torch.sparse_csr)(data)
    assert_same(coarsen(POOL(sparse), x=data.x.to_sparse()), expected)
    signals = coarsen(POOL(data), x=torch.stack([data.x, data.x]))
    assert signals.x[1].equal(expected.x) and coarsen(signals).x.shape == (2, 3, 3)
    late = coarsen(POOL(Batch.from_data_list([data, data])))
    backwards = HierarchicalClusterPool(method=lambda e, w, n: n - torch.arange(n))
    assert coarsen(backwards(late)).batch.equal(late.batch)
    assert late.ptr.tolist() == [0, 6, 12] and coarsen(late).num_graphs == 2


def test_surfaces():
    steps = Compose([AddMeshEigenbasis(8), HierarchicalClusterPool(2, surface=True)])
    meshes = [FaceToEdge(False)(steps(M.blob(n))) for n in (60, 80)]
    data = whole = Batch.from_data_list(meshes)
    data.x = x = data.pos.square()
    data.edge_attr = torch.ones(data.num_edges)
    for i in range(2):
        data, level = coarsen(data, 'mean'), get_level(whole, i)
        x = cluster_pool(x, level, 'mean')
        assert data.x.equal(x) and data.pos.equal(level.pos) and 'face' not in data
        assert data.edge_attr.equal(level.edge_weight)
        assert SurfaceConv(3, 2, k=8)(data.x, data.eigenbasis).shape == (len(x), 2)
    whole.pos = whole.pos * torch.tensor([2, 1, 1])
    with pytest.raises(ValueError, match='stale'):
        coarsen(whole)


def test_values_on_a_files_cells_are_left_out():
    file = cells.grid('quad', 3)
    file.cell_data['p'] = [np.arange(9.0)]
    steps = Compose([AddMeshEigenbasis(4), HierarchicalClusterPool(1, surface=True)])
    data = steps(from_meshio(file)).update({'y': torch.ones(5)})
    for graphs in data, Batch.from_data_list([data, data]):
        assert {'p', 'y'} & {*coarsen(graphs).keys()} == {'y'}


def test_a_shape_gradient_is_refused():
    data = M.blob(30)
    data.pos.requires_grad_()
    data = HierarchicalClusterPool(surface=True)(AddMeshEigenbasis(4)(data))
    with pytest.raises(ValueError, match='no derivative by the shape'):
        coarsen(data)
    with torch.no_grad():
        assert coarsen(data).num_nodes == 15


def test_all_levels_are_read_with_one_wait():
    data = HierarchicalClusterPool(surface=True)(AddMeshEigenbasis(4)(M.blob(30)))
    expected = [get_level(data, i).pos for i in range(2)]
    with StandIn() as gpu:
        get_levels(data.to('cuda'), 2)
        with gpu.count() as counts:
            levels = get_levels(data, 2)
        assert counts.waits == 1
        torch.testing.assert_close([level.pos.cpu() for level in levels], expected)


def test_a_mesh_that_holds_many_fields():
    steps = Compose([AddMeshEigenbasis(8), HierarchicalClusterPool(1, surface=True)])
    data = steps(Data(x=torch.ones(5, 60, 3)).update(M.blob(60)))
    assert coarsen(data).x.equal(torch.ones(5, 30, 3))


def test_editing_a_level_leaves_the_hierarchy():
    data = POOL(G.ring(8))
    coarsen(data).edge_weight.zero_()
    assert (coarsen(data).edge_weight == 1).all()


def test_a_mesh_is_told_of_surface_pooling():
    with pytest.raises(ValueError, match='surface=True'):
        POOL(M.blob(60))


@pytest.mark.parametrize('weights', ['edge_weight', 'w', None, 'surface'])
def test_a_device_is_waited_for_once(weights):
    if weights == 'surface':
        steps = [AddMeshEigenbasis(8), HierarchicalClusterPool(2, surface=True)]
        graph, changed = Compose(steps)(M.blob(60)), 'pos'
    else:
        graph = dressed(G.clique(40))
        graph[weights or 'w'] = graph.edge_index.sum(0).float()
        graph = HierarchicalClusterPool(2, k=4, weight_attr=weights)(graph)
        changed = weights or 'edge_index'
    data = Batch.from_data_list([graph, graph])
    expected = coarsen(coarsen(data))
    with StandIn() as gpu:
        out = data = data.clone().to('cuda')
        for step in lambda d: (get_level(d, 1), d)[1], coarsen, coarsen:
            is_finest = out is data
            if weights == 'surface':  # A shape is copied to the host when it is new.
                step(out)
            with gpu.count() as counts:
                out = step(out)
            # The name of the weights lies on the device too, and is needed first.
            assert counts.waits == 1 + (weights == 'w' and is_finest), counts.explain()
            assert counts.bytes_to_host < 300
        assert_same(out.to('cpu'), expected)
        data[changed] = data[changed] // 2
        with pytest.raises(ValueError, match='stale'):
            coarsen(data)


@pytest.mark.parametrize(
    'change, options, message',
    [
        ({'edge_weight': torch.arange(16.0)}, {}, 'stale'),
        ({'edge_attr': torch.ones(3, 2)}, {}, 'each of the 16 edges'),
        ({}, {'reduce': 'median'}, "'reduce' must be"),
        ({}, {'x': torch.ones(4, 2)}, r'\[8, F\]'),
    ],
)
def test_bad_input(change, options, message):
    with pytest.raises(ValueError, match=message):
        coarsen(POOL(G.ring(8)).update(change), **options)
