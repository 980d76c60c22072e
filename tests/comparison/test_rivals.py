import numpy as np
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import APPNP, GCNConv, GINConv, LabelPropagation

from tests import graphs as G
from tests.comparison.cases import NAN, parts, quick, ring, scores
from torch_geometric_spectral.comparison.models import Design, WeightedGINConv, networks
from torch_geometric_spectral.comparison.propagation import propagate_labels
from torch_geometric_spectral.comparison.targets import Targets
from torch_geometric_spectral.comparison.task import read_task


def plain(data):
    data.y = torch.rand(data.num_nodes)
    return read_task(data, None, 'edge_weight').graphs[0]


def propagated(data, rows, y, metric):
    targets = Targets(y, metric)
    return [*propagate_labels(plain(data), torch.tensor(rows), y, targets)]


def test_each_kind_of_task_gets_its_rivals():
    def rivals(data):
        return [row.name for row in quick(data, epochs=1)[6:]]

    assert rivals(ring()) == ['APPNP', 'APPNP, K=50', 'LabelPropagation']
    assert rivals([ring() for _ in range(5)]) == ['APPNP', 'APPNP, K=50']
    assert rivals([ring(y=i % 2) for i in range(5)]) == ['GIN']


def test_the_unit_of_the_weights_does_not_matter():
    weight = (torch.arange(30.0) % 7 + 1).repeat(2).double()
    expected = scores(ring(edge_weight=weight), metric='mae')
    for unit in 1e-3, 1e50:
        actual = scores(ring(edge_weight=unit * weight), metric='mae')
        assert np.allclose(actual, expected, rtol=1e-4)
    assert scores(ring(), metric='mae') != expected


def test_self_loops_do_not_drown_the_light_part_of_a_graph():
    data, conv, x = G.union(G.ring(5), G.star(5)), GCNConv(2, 2), torch.randn(10, 2)
    weight = torch.where(data.edge_index[0] < 5, 1e-3, 1e3)
    graph = plain(data.clone().update({'edge_weight': weight}))
    out = conv(x, graph.edge_index, graph.edge_weight)
    assert torch.allclose(out, conv(x, data.edge_index), atol=1e-6)


def test_appnp_and_its_gradient_are_pygs():
    data = G.tree(30).update({'x': torch.eye(30), 'y': torch.arange(30) % 2})
    graph, weights = parts(data)[0][0].input, torch.randn(30, 2)
    net = networks(Design(30, 4, 2, 2, 0.5, True, True, 0), 4, 'sym')['APPNP']().eval()
    outs = net(graph), APPNP(10, 0.1)(net.mlp(graph), data.edge_index)
    first = next(net.parameters())
    grads = [torch.autograd.grad(out, first, weights)[0] for out in outs]
    assert torch.allclose(*outs, atol=1e-5) and torch.allclose(*grads, atol=1e-5)
    net.train()(graph)  # The dropout of the input must not touch the shared features.
    assert torch.equal(graph.x.to_dense(), data.x)


def test_gin_is_pygs_without_weights():
    data, x, nn = G.tree(9), torch.randn(9, 2), torch.nn.Identity()
    graph = plain(data)
    out = WeightedGINConv(nn)(x, graph.edge_index, graph.edge_weight)
    assert torch.allclose(out, GINConv(nn)(x, data.edge_index), atol=1e-6)


def test_gin_trains_on_single_nodes():
    graphs = [G.path(1 + i % 2).update({'y': i % 2}) for i in range(5)]
    assert quick([Batch.from_data_list(graphs)], batch_size=1)[-1].mean in (0, 100)


def test_label_propagation_is_pygs_for_classes():
    data, rows, y = G.lattice(8, 8), [0, 13, 40, 63], torch.tensor([0, 1, 2, 0])
    labels = torch.zeros(64).long().index_put_([torch.tensor(rows)], y)
    out = LabelPropagation(50, 0.9)(labels, data.edge_index, torch.tensor(rows))
    actual = propagated(data, rows, y, 'accuracy')[1].exp().float()
    assert torch.allclose(actual, out / out.sum(1, keepdim=True), atol=1e-5)


def test_label_propagation_interpolates_each_column_by_itself():
    # The second column is known at one end only, and no label reaches the ring.
    data = G.union(G.path(5), G.ring(300))
    y = torch.tensor([[0.0, 7], [4, NAN]])
    out = propagated(data, [0, 4], y, 'mae')[-1]
    assert np.allclose(out[:6], [[0, 7], [1, 7], [2, 7], [3, 7], [4, 7], [2, 7]])
    tags = propagated(data, [0, 4], (y / 4).clamp(max=1), 'roc_auc')[-1].sigmoid()
    assert np.allclose(tags, (out / 4).clamp(max=1))


@pytest.mark.slow
def test_label_propagation_reaches_far_and_sees_no_test_label():
    ids = torch.arange(400)
    sets = {'train': [0, 399], 'val': ids[10:399:20], 'test': ids[1:399:2]}
    assert quick(G.path(400).update({'y': ids // 200}), split=sets)[-1].mean > 98
    flipped = G.path(400).update({'y': (ids // 200) ^ (ids % 2 * (ids < 399))})
    assert quick(flipped, split=sets)[-1].mean < 2
