"""PyG's layers on one fixed, weighted graph.

Each computes what its base class does, but applies its weights before it hops, and
hops with a cached sparse matrix.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch_geometric.nn import APPNP, ChebConv, DirGNNConv, GCNConv, Linear, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import OptTensor
from torch_geometric.utils import remove_self_loops, scatter

from ..baselines import Matrix, Product
from .features import SparseFeatures


@lru_cache(maxsize=8)  # Tensors hash by identity.
def _matrix(kind: str, edge_index: Tensor, weight: OptTensor, n: int) -> Matrix:
    if weight is None:
        weight = torch.ones(edge_index.size(1))
    if kind == 'mean':
        weight = weight / scatter(weight, edge_index[1], dim_size=n)[edge_index[1]]
    else:
        if kind == 'chebyshev':
            edge_index, weight = remove_self_loops(edge_index, weight)
        edge_index, weight = gcn_norm(edge_index, weight, n, False, kind == 'loops')
    return Matrix.from_edges(edge_index, -weight if kind == 'chebyshev' else weight, n)


@lru_cache(maxsize=1)
def _reversed(edge_index: Tensor) -> Tensor:
    return edge_index.flip(0)


def _hop(kind: str, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
    return Product.apply(_matrix(kind, edge_index, weight, len(x)), x)


class Dense(Linear):
    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        return super().forward(x)


class DenseAfterDropout(Dense):
    """APPNP's first layer. Features that are no bag of words get no dropout, since
    each of their few columns is needed."""

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        if self.training and isinstance(x, SparseFeatures):
            x = x.dropped(0.5)
        return super().forward(x, edge_index, weight)


class GCN(GCNConv):
    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        kind = 'loops' if self.add_self_loops else 'no loops'
        return _hop(kind, self.lin(x), edge_index, weight) + self.bias


class SAGE(SAGEConv):
    """``SAGEConv`` takes no weights. This one takes a weighted mean."""

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        mean = _hop('mean', x @ self.lin_l.weight.T, edge_index, weight)
        return mean + self.lin_l.bias + (self.lin_r(x) if self.root_weight else 0)


class Cheb(ChebConv):
    """For undirected graphs, by Clenshaw's recurrence."""

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        old, new = 0, self.lins[-1](x)
        for order in reversed(range(len(self.lins) - 1)):
            hopped = _hop('chebyshev', new, edge_index, weight)
            old, new = new, self.lins[order](x) + min(order + 1, 2) * hopped - old
        return new + self.bias


class PageRank(APPNP):
    """A linear layer, and then ``APPNP`` with its paper's ten steps."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(K=10, alpha=0.1)
        self.lin = Linear(in_channels, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        out = start = self.lin(x)
        for _ in range(self.K):
            out = _hop('loops', out, edge_index, weight).lerp(start, self.alpha)
        return out


def propagate_labels(labels: Tensor, edge_index: Tensor, steps: int = 50) -> Tensor:
    """PyG's ``LabelPropagation(steps, alpha=0.9)``, from one-hot or empty rows."""
    out = labels
    for _ in range(steps):
        out = labels.lerp(_hop('no loops', out, edge_index, None), 0.9).clamp(0, 1)
    return out


class BothWays(DirGNNConv):
    def __init__(self, in_channels: int, out_channels: int, layer: type) -> None:
        super().__init__(layer(in_channels, out_channels))

    def forward(self, x: Tensor, edge_index: Tensor, weight: OptTensor) -> Tensor:
        along = self.conv_in(x, edge_index, weight)
        against = self.conv_out(x, _reversed(edge_index), weight)
        return along.lerp(against, self.alpha) + self.lin(x)
