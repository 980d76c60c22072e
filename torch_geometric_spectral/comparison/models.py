"""The networks that are compared."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential
from torch_geometric.data import Data
from torch_geometric.nn import (
    APPNP,
    MLP,
    GCNConv,
    GINConv,
    global_add_pool,
    global_mean_pool,
)

from ..nn.spatio_spectral_conv import SpatioSpectralConv
from ..nn.spectral_bruna_conv import SpectralBrunaConv
from ..tracing import LinearMap, without_autocast

Layer = Callable[[int, int], Module]  # It takes the input and the output width.
# These models use the eigenbasis. The others are their rivals.
WITH_MODES = 'SpectralBrunaConv', 'SpatioSpectralConv'
_GIN_LAYERS = 4  # Its authors count five, with the input.


class Design(NamedTuple):
    """What all networks of one comparison share."""

    inputs: int
    hidden: int
    outputs: int
    num_layers: int
    dropout: float
    one_graph: bool
    sparse: bool  # Whether the features are mostly zero, as in a bag of words.
    mean_size: float  # The graphs' mean number of nodes, or 0 for labels on nodes.


def networks(
    design: Design, k: int, normalization: Optional[str]
) -> dict[str, Callable[[], Module]]:
    """Returns what builds each network, under the name that the table shows."""
    modes: dict[str, Any] = {'k': k, 'normalization': normalization}
    layers: dict[str, Layer] = {
        'MLP': Linear,
        'GCNConv': partial(GCNConv, cached=design.one_graph),
        'SpectralBrunaConv': partial(SpectralBrunaConv, **modes),
        'SpatioSpectralConv, spectral=False': partial(
            SpatioSpectralConv, spectral=False
        ),
        'SpatioSpectralConv': partial(SpatioSpectralConv, **modes),
    }
    stacks = {name: partial(Stack, layer, design) for name, layer in layers.items()}
    if design.mean_size:
        return {**stacks, 'GIN': partial(GIN, design)}
    # The first APPNP is its paper's. It averages over a few hops, so the modes would
    # beat it wherever a wider average is all that a task needs.
    return {
        **stacks,
        'APPNP': partial(PropagatedMLP, design, steps=10, alpha=0.1),
        'APPNP, K=50': partial(PropagatedMLP, design, steps=50, alpha=0.01),
    }


class Readout(Module):
    """An MLP that maps the mean and the sum over a graph's nodes to the outputs. The
    sum is divided by the graphs' mean size, so that it has the scale of the mean."""

    def __init__(self, width: int, design: Design) -> None:
        super().__init__()
        self.mean_size, hidden = design.mean_size, design.hidden
        self.mlp = Sequential(
            Linear(2 * width, hidden), ReLU(), Linear(hidden, design.outputs)
        )

    def forward(self, x: Tensor, data: Data) -> Tensor:
        nodes = x, data.batch, data.num_graphs
        sums = global_add_pool(*nodes) / self.mean_size
        return self.mlp(torch.cat([global_mean_pool(*nodes), sums], dim=1))


class Stack(Module):
    """Layers of one kind, with ReLU and dropout between them. For labels on nodes, the
    last layer gives the output. For labels on graphs, a readout follows it."""

    def __init__(self, layer: Layer, design: Design) -> None:
        super().__init__()
        self.dropout = design.dropout
        self.readout = Readout(design.hidden, design) if design.mean_size else None
        last = design.hidden if design.mean_size else design.outputs
        widths = [design.inputs, *[design.hidden] * (design.num_layers - 1), last]
        self.convs = ModuleList(layer(*pair) for pair in pairwise(widths))

    def forward(self, data: Data) -> Tensor:
        x, edges = data.x, (data.edge_index, data.edge_weight)
        for i, conv in enumerate(self.convs):
            if i > 0:
                x = F.dropout(x.relu(), self.dropout, self.training)
            if isinstance(conv, Linear):
                x = conv(x)
            elif isinstance(conv, GCNConv):
                x = conv(x, *edges)
            else:
                x = conv(x, *edges, basis=data.eigenbasis)
        return x if self.readout is None else self.readout(x.relu(), data)


class PropagatedMLP(Module):
    """An MLP whose outputs are spread by APPNP (Gasteiger, Bojchevski and Günnemann
    2019, arXiv 1810.05997), with the teleport probability ``alpha``.

    The MLP has twice the hidden width. By default that is the paper's 64, and it gives
    about as many parameters as ``SpatioSpectralConv`` has. The paper's dropout
    of the input is for bags of words, so dense features are spared it.
    """

    def __init__(self, design: Design, steps: int, alpha: float) -> None:
        super().__init__()
        self.mlp = Stack(Linear, design._replace(hidden=2 * design.hidden))
        self.appnp = APPNP(steps, alpha, normalize=False)
        self.dropout = design.dropout * design.sparse

    def forward(self, data: Data) -> Tensor:
        x = data.x
        if x.is_sparse_csr:
            x = x.clone()
            F.dropout(x.values(), self.dropout, self.training, inplace=True)
        else:
            x = F.dropout(x, self.dropout, self.training)

        # The propagation is a symmetric linear map, so it is its own backward pass.
        # That is several times faster than differentiating each step.
        def propagate(h: Tensor, transposed: bool) -> Tensor:
            with without_autocast(h):
                return self.appnp(h.contiguous(), data.normalised)

        return LinearMap.apply(self.mlp(Data(x)).float(), propagate, False)


class WeightedGINConv(GINConv):
    """``GINConv`` with edge weights, so that it sees all that the other layers see. The
    graph's self-loops supply each node's own term."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        # propagate_type: (x: Tensor, edge_weight: Tensor)
        return self.nn(self.propagate(edge_index, x=x, edge_weight=edge_weight))

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight[:, None] * x_j


class GIN(Module):
    """GIN-0 of Xu, Hu, Leskovec and Jegelka (2019, arXiv 1810.00826). Each layer is an
    MLP of two layers with batch normalisation. The readout sees the input and the
    output of every layer."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        depth = max(design.num_layers, _GIN_LAYERS)
        widths = [design.inputs, *[design.hidden] * depth]
        # A batch may be a single graph of one node.
        options = {'plain_last': False, 'norm_kwargs': {'allow_single_element': True}}
        self.convs = ModuleList(
            WeightedGINConv(MLP([a, b, b], **options)) for a, b in pairwise(widths)
        )
        self.readout = Readout(sum(widths), design)

    def forward(self, data: Data) -> Tensor:
        xs = [data.x]
        for conv in self.convs:
            xs.append(conv(xs[-1], data.edge_index, data.edge_weight))
        return self.readout(torch.cat(xs, dim=1), data)
