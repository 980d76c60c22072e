"""The hierarchy after edge dropout, and a level that has no modes."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import Compose, FaceToEdge, ToSparseTensor
from torch_geometric.utils import dropout_edge

import torch_geometric_spectral as S
from tests import graphs as G
from tests import meshes as M
from tests.standin import StandIn
from torch_geometric_spectral import basis_view, coarsen, get_level


def prepared(data, k=4, **options):
    data = data.clone()
    data.x, data.y = torch.randn(data.num_nodes, 3), torch.tensor([data.num_nodes])
    data.edge_attr = torch.randn(data.num_edges, 2)
    data = S.AddLaplacianEigenbasis(4, **options)(data)
    return S.HierarchicalClusterPool(2, k=k, **options)(data)


def dropped(data):
    return data.edge_subgraph(dropout_edge(data.edge_index, 0.5)[1])


def dense(data, values):
    n = data.num_nodes
    table = values.new_zeros(n, n, *values.shape[1:])
    return table.index_put(tuple(data.edge_index), values, accumulate=True)


def summed(table, cluster):
    """P' A P without its diagonal."""
    member = (cluster[:, None] == cluster.unique()).to(table.dtype)
    apart = 1 - torch.eye(member.size(1))
    return torch.einsum('ia,ij...,jb,ab->ab...', member, table, member, apart)


@settings(max_examples=10)
@given(st.lists(G.small_graphs(), min_size=1, max_size=3), st.sampled_from([4, None]))
def test_the_clusters_stay_and_the_edges_are_those_that_remain(graphs, k):
    graphs += [G.with_weights(G.path(n), torch.ones) for n in (9, 0, 1)]
    whole = Batch.from_data_list([prepared(graph, k) for graph in graphs])
    data = first = dropped(whole)
    for i in range(2):
        whole, below = coarsen(whole), data
        data = coarsen(data, edge_dropout=i == 0)  # The second level knows by itself.
        level = get_level(first, i, edge_dropout=True)
        assert data.x.equal(whole.x) and data.y.equal(whole.y)
        weights = summed(dense(below, below.edge_weight.float()), level.cluster)
        assert data.edge_index.equal(weights.nonzero().T)
        assert_close(dense(data, data.edge_weight), weights)
        counted = (
            below.edge_attr
            * (weights != 0)[tuple(level.cluster[below.edge_index])][:, None]
        )
        assert_close(
            dense(data, data.edge_attr), summed(dense(below, counted), level.cluster)
        )
        assert_close(level[1:3], (data.edge_index, data.edge_weight))

        again = Batch.from_data_list(data.to_data_list())
        for key in data.keys():
            assert_close(again[key], data[key])


@pytest.mark.parametrize('undirected', [False, True])
def test_layers_take_the_modes_of_the_whole_level(undirected):
    whole = Batch.from_data_list([prepared(G.lattice(5, n)) for n in (4, 7)])
    data = whole.clone()
    data.edge_index, kept = dropout_edge(whole.edge_index, force_undirected=undirected)
    data.edge_attr = whole.edge_attr[kept]
    with pytest.raises(ValueError, match='edge_dropout=True'):
        coarsen(data)
    data.eigenbasis = basis_view(data.eigenbasis)  # This says it as well.
    conv, net = (
        S.SpectralBrunaConv(3, 2, 4),
        S.SpatioSpectralNet(3, 4, 2, k=4, edge_dim=2),
    )
    S.basis_cache.clear()
    for _ in range(2):
        whole, data = coarsen(whole), coarsen(data)
        outputs = [
            conv(d.x, d.edge_index, d.edge_weight, d.eigenbasis) for d in (whole, data)
        ]
        assert_close(*outputs)
        first, second = (
            net(d.x, d.edge_index, d.edge_weight, d.edge_attr, basis=d.eigenbasis)
            for d in (whole, data)
        )
        assert second.isfinite().all() and not first.allclose(second)
    assert S.basis_cache.info().solves == 0


def test_the_u_net_takes_a_view():
    whole, net = prepared(G.lattice(6, 7)), S.SpectralUNet(3, 4, 2, depth=2)
    data = dropped(whole)
    data.eigenbasis = basis_view(data.eigenbasis)
    assert_close(net(data.x, data), net(whole.x, whole))


def test_a_view_of_the_training_graph_does_not_excuse_the_full_graphs_clusters():
    data = prepared(G.lattice(4, 5))
    data = S.AddLaplacianEigenbasis(4)(data.edge_subgraph((data.edge_index > 0).all(0)))
    data.eigenbasis = basis_view(data.eigenbasis)
    with pytest.raises(ValueError, match='leak'):
        coarsen(data)


@pytest.mark.parametrize('symmetrize', [False, True])
def test_weights_in_edge_attr_get_their_gradient(symmetrize):
    data = G.lattice(4, 4).update({'edge_attr': torch.ones(48)})
    pool = S.HierarchicalClusterPool(weight_attr='edge_attr', symmetrize=symmetrize)
    data = dropped(pool(data))
    cluster = get_level(data, 0, edge_dropout=True).cluster
    mask = data.edge_attr = torch.rand(data.num_edges, requires_grad=True)
    out, sums = coarsen(data, edge_dropout=True), summed(dense(data, mask), cluster)
    weights = (sums + sums.T) / 2 if symmetrize else sums
    probe = torch.randn(8, 8)
    for found, expected in (out.edge_weight, weights), (out.edge_attr, sums):
        pair = dense(out, found), expected
        assert_close(*pair)
        assert_close(*(torch.autograd.grad(t, mask, probe, True) for t in pair))


def test_other_forms_and_devices():
    data = dropped(Batch.from_data_list([prepared(G.lattice(4, 5))] * 2))
    expected = coarsen(data, edge_dropout=True)
    sparse = ToSparseTensor(attr='none', layout=torch.sparse_csr)(
        Data(edge_index=data.edge_index, num_nodes=40, hierarchy=data.hierarchy)
    )
    assert coarsen(sparse, edge_dropout=True).edge_index.equal(expected.edge_index)
    with StandIn():
        out = coarsen(data.clone().to('cuda'), edge_dropout=True).to('cpu')
    assert_close(out.to_dict(), expected.to_dict())

    def total(weight):
        weighted = data.clone().update({'edge_weight': weight})
        return coarsen(weighted, edge_dropout=True).edge_weight.sum()

    gradient = torch.func.grad(total)(torch.ones(data.num_edges))
    assert gradient.sum() == expected.edge_weight.sum()


def test_a_mesh_with_edges():
    pool = S.HierarchicalClusterPool(2, surface=True)
    mesh = Compose([S.AddMeshEigenbasis(4), pool])(M.blob(40))
    with pytest.raises(ValueError, match='FaceToEdge'):
        coarsen(mesh, edge_dropout=True)
    data = dropped(FaceToEdge()(mesh))
    out = coarsen(coarsen(data, edge_dropout=True))
    cluster = get_level(mesh, 1).cluster[get_level(mesh, 0).cluster]
    expected = summed(dense(data, torch.ones(data.num_edges)), cluster)
    assert_close(dense(out, out.edge_weight), expected)
    assert G.same(out.eigenbasis, get_level(mesh, 1).basis)


@pytest.mark.parametrize(
    'change, message',
    [
        ({'edge_index': torch.tensor([[0], [12]])}, '12'),
        ({'edge_index': torch.tensor([[0], [11]])}, 'joins two graphs'),
        ({'edge_weight': -torch.ones(24)}, 'negative'),
        ({'edge_weight': torch.ones(25)}, 'edge_weight'),
        ({'num_nodes': 13}, 'stale'),
    ],
)
def test_bad_input(change, message):
    data = Batch.from_data_list([S.HierarchicalClusterPool()(G.ring(6))] * 2)
    with pytest.raises(ValueError, match=message):
        coarsen(data.update(change), edge_dropout=True)


def test_a_level_without_modes_names_the_cures():
    data, conv = coarsen(prepared(G.tree(12), k=None)), S.SpectralBrunaConv(3, 2, 4)
    with pytest.raises(ValueError, match="'HierarchicalClusterPool' had no 'k'"):
        conv(data.x, data.edge_index, data.edge_weight, data.clone().eigenbasis)
    assert getattr(data, 'eigenbasis', None) is None and 'eigenbasis' not in data
    modes = coarsen(prepared(G.tree(12))).eigenbasis
    assert_close(conv(data.x, *G.edges(data)), conv(data.x, *G.edges(data), modes))
    assert S.AddLaplacianEigenbasis(4)(data).eigenbasis['count'] > 0

    saved = pickle.dumps(data)
    assert b'torch_geometric_spectral' not in saved
    assert coarsen(pickle.loads(saved)).x.equal(coarsen(data).x)
