"""The parts that the swap and Peptides benchmarks do not take from PyG as they are."""

import copy

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import (
    APPNP,
    ChebConv,
    DirGNNConv,
    GCNConv,
    LabelPropagation,
    SAGEConv,
)

from benchmarks.peptides.molecules import return_probabilities
from benchmarks.peptides.muon import orthogonalised
from benchmarks.swap.features import SparseFeatures
from benchmarks.swap.graphs import with_few_labels
from benchmarks.swap.layers import (
    GCN,
    SAGE,
    BothWays,
    Cheb,
    Dense,
    PageRank,
    propagate_labels,
)
from tests import graphs as G
from torch_geometric_spectral import SpatioSpectralConv, SpectralBrunaConv

WEIGHTED = G.edges(G.merged(G.random_graph(20, 25)))
ARROWS = WEIGHTED[0][:, ::2], None


def assert_same(fast, stock, run_stock, edges):
    """The fast layer gets sparse features, too."""
    stock.load_state_dict(fast.state_dict())
    x = torch.randn(20, 6).relu()
    results = []
    for layer, out in (fast, fast(SparseFeatures.of(x), *edges)), (stock, run_stock(x)):
        out.sin().sum().backward()
        results.append([out, *(parameter.grad for parameter in layer.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    'fast, stock, edges',
    [
        (GCN(6, 4), GCNConv(6, 4), WEIGHTED),
        (GCN(6, 4), GCNConv(6, 4), ARROWS),
        (Cheb(6, 4, 2), ChebConv(6, 4, 2), WEIGHTED),
        (Cheb(6, 4, 3), ChebConv(6, 4, 3), WEIGHTED),
        (SAGE(6, 4), SAGEConv(6, 4), ARROWS),
        (BothWays(6, 4, GCN), DirGNNConv(GCNConv(6, 4)), ARROWS),
        (BothWays(6, 4, SAGE), DirGNNConv(SAGEConv(6, 4)), ARROWS),
        (SpatioSpectralConv(6, 4), SpatioSpectralConv(6, 4), WEIGHTED),
        (SpectralBrunaConv(6, 4), SpectralBrunaConv(6, 4), WEIGHTED),
    ],
)
def test_a_layer(fast, stock, edges):
    given = [tensor for tensor in edges if tensor is not None]
    assert_same(fast, stock, lambda x: stock(x, *given), edges)


def test_appnp():
    fast = PageRank(6, 4)
    stock = copy.deepcopy(fast)
    assert_same(
        fast, stock, lambda x: APPNP(10, 0.1)(stock.lin(x), *WEIGHTED), WEIGHTED
    )


def test_label_propagation():
    labels = torch.eye(20)[:, :3]
    expected = LabelPropagation(50, 0.9)(labels, WEIGHTED[0])
    torch.testing.assert_close(propagate_labels(labels, WEIGHTED[0]), expected)


def test_sparse_dropout_drops_the_same_entries_in_both_passes():
    x, weight = torch.rand(30, 40).gt(0.5).float(), torch.eye(40, requires_grad=True)
    dropped = SparseFeatures.of(x).dropped(0.2) @ weight
    assert dropped.unique().tolist() == [0, 1.25] and not dropped[x == 0].any()
    assert dropped.sum().item() == pytest.approx(x.sum().item(), rel=0.1)
    grad = torch.randn(30, 40)
    dropped.backward(grad)
    torch.testing.assert_close(weight.grad, dropped.detach().T @ grad)


def test_few_labels_are_drawn_outside_the_held_out_nodes():
    part = (torch.arange(90) // 30)[:, None].expand(-1, 10)
    data = Data(y=torch.arange(90) % 3, val_mask=part == 0, test_mask=part == 1)
    masks = with_few_labels(data, 2).train_mask.T
    assert len(masks.unique(dim=0)) == 5 and not masks[:, :60].any()
    assert all(data.y[mask].bincount().tolist() == [2, 2, 2] for mask in masks)


def test_a_weight_counts_as_repeated_edges_in_the_mean():
    conv, x, edges = SAGE(6, 4), torch.randn(20, 6), ARROWS[0]
    count = torch.randint(1, 4, (edges.size(1),))
    expected = SAGEConv.forward(conv, x, edges.repeat_interleave(count, dim=1))
    torch.testing.assert_close(conv(x, edges, count.float()), expected)


@pytest.mark.parametrize('make', [Dense, SpatioSpectralConv])
def test_sparse_features_never_read_their_dense_copy(make):
    x = torch.randn(20, 6).relu()
    features, conv = SparseFeatures.of(x.clone()), make(6, 4)
    features.fill_(torch.nan)
    torch.testing.assert_close(conv(features, *WEIGHTED), conv(x, *WEIGHTED))


def test_return_probabilities():
    data = G.union(G.tree(9), G.ring(5), G.path(1))
    adjacency = torch.tensor(G.adjacency(data).toarray()).float()
    walk = adjacency / adjacency.sum(dim=1, keepdim=True).clamp(min=1)
    expected = torch.stack([walk.matrix_power(t).diag() for t in range(2, 18)], dim=1)
    torch.testing.assert_close(return_probabilities(data.edge_index, 15), expected)


def test_muon_keeps_the_singular_vectors_and_evens_out_the_values():
    matrices = torch.randn(2, 6, 9) * torch.logspace(-1, 0.5, 6)[:, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalised(matrices) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(middle, values.diag_embed(), atol=1e-3, rtol=0)
    assert (values - 1).abs().max() < 0.35
