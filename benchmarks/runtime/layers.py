"""A training step of the layers, beside PyG's."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import to_torch_csr_tensor

from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    LocallyConnectedConv,
    SpatioSpectralConv,
    SpectralBrunaConv,
    laplacian_eigenbasis,
)

from ..baselines import FixedGCN
from ..harness import Row
from ..paper.images import gaussian_graph
from ..paper.models import levels
from .tools import K, interleaved, peak_tensor_bytes

WIDTH = 64


def _step(layer: torch.nn.Module, grad: Tensor, x: Tensor, *graph: object) -> Callable:
    inputs = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return lambda: torch.autograd.grad(layer(x, *graph), inputs, grad)


def one_graph(data: Data, x: Tensor | None, rounds: int) -> Row:
    """Given features are a first layer's, so they need no gradient."""
    torch.manual_seed(0)
    n, edges = data.num_nodes, data.edge_index
    start = time.perf_counter()
    basis = laplacian_eigenbasis(edges, num_nodes=n, k=K)
    solve = time.perf_counter() - start
    x = torch.randn(n, WIDTH, requires_grad=True) if x is None else x
    grad, channels = torch.randn(n, WIDTH), (x.size(1), WIDTH)
    conv, vectors = SpectralBrunaConv(*channels), basis['vectors']
    torch.nn.init.normal_(conv.weight)

    # Checked on the largest component, in float64.
    nodes = basis['component'] == basis['component'].bincount().argmax()
    v = vectors[nodes].double()
    exact = v @ torch.einsum(
        'ki,kio->ko', v.T @ x.to_dense()[nodes].double(), conv.response(basis).double()
    )
    for out in (conv(x, edges), conv(x, edges, None, basis)):
        assert (out[nodes] - exact).norm() < 1e-4 * exact.norm()

    given, matrix = (x, edges, None, basis), to_torch_csr_tensor(edges, size=n)
    steps = {
        'SpectralBrunaConv': _step(conv, grad, *given),
        'its plain call': _step(conv, grad, x, edges),
        'SpatioSpectralConv': _step(SpatioSpectralConv(*channels), grad, *given),
        'GCNConv, cached': _step(GCNConv(*channels, cached=True), grad, x, edges),
        'the same on CSR': _step(GCNConv(*channels, cached=True), grad, x, matrix),
        'FixedGCN': _step(FixedGCN(*channels), grad, x, edges),
    }
    return {
        'seconds': interleaved(steps, rounds, twice=True),
        'bytes': {name: peak_tensor_bytes(step) for name, step in steps.items()},
        'solve_seconds': solve,
    }


def small_graphs(graphs: list[Data], rounds: int) -> Row:
    """An epoch of shuffled batches through three layers, with loading."""
    with_bases = [AddLaplacianEigenbasis(32)(data) for data in graphs]

    def epoch(layer: Callable, dataset: list[Data]) -> Callable:
        convs = [layer(n, WIDTH) for n in (graphs[0].num_features, WIDTH, WIDTH)]
        lin = torch.nn.Linear(WIDTH, 2)
        optimizer = torch.optim.Adam(torch.nn.ModuleList([*convs, lin]).parameters())

        def run() -> None:
            for data in DataLoader(dataset, 128, shuffle=True):
                x = data.x
                rest = [None, data.eigenbasis] if 'eigenbasis' in data else []
                for conv in convs:
                    x = conv(x, data.edge_index, *rest).relu()
                optimizer.zero_grad()
                loss = F.cross_entropy(lin(global_mean_pool(x, data.batch)), data.y)
                loss.backward()
                optimizer.step()
            assert loss.isfinite()

        return run

    bruna = functools.partial(SpectralBrunaConv, k=32)
    spatio = functools.partial(SpatioSpectralConv, k=32)
    steps = {
        'GCNConv': epoch(GCNConv, graphs),
        'SpectralBrunaConv': epoch(bruna, with_bases),
        'separable': epoch(functools.partial(bruna, separable=True), with_bases),
        'SpatioSpectralConv': epoch(spatio, with_bases),
        'spectral=False': epoch(functools.partial(spatio, spectral=False), graphs),
    }
    return {'seconds': interleaved(steps, rounds)}


class MaskedDense(torch.nn.Module):
    """What a ``LocallyConnectedConv`` computes, as one dense matrix."""

    def __init__(self, conv: LocallyConnectedConv) -> None:
        super().__init__()
        n, (source, target) = conv.num_nodes, conv.edge_index
        weight = torch.zeros(n, conv.in_channels, n, conv.out_channels)
        weight[source, :, target] = conv.weight.detach()
        self.weight = torch.nn.Parameter(weight.flatten(2).flatten(0, 1))
        self.mask = (self.weight != 0).float()
        self.bias = torch.nn.Parameter(conv.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        out = x.flatten(1) @ (self.weight * self.mask)
        return out.view(len(x), *self.bias.shape) + self.bias


def locally_connected(
    pos: Tensor, neighbours: int, size: int, channels: tuple[int, int], rounds: int
) -> Row:
    """A step with Adam, on a batch of 128 signals."""
    graph = gaussian_graph(pos, neighbours)
    if size < len(pos):
        (graph,) = levels(graph, size)
    conv = LocallyConnectedConv(*channels, graph.edge_index)
    dense = MaskedDense(conv)
    x = torch.randn(128, size, channels[0], requires_grad=size < len(pos))
    assert torch.allclose(conv(x), dense(x), atol=1e-4)

    def step(layer: torch.nn.Module) -> Callable:
        optimizer = torch.optim.Adam(layer.parameters())

        def run() -> None:
            layer(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    steps = {'masked dense': step(dense), 'ours': step(conv)}
    return {
        'seconds': interleaved(steps, rounds),
        'bytes': {name: peak_tensor_bytes(run) for name, run in steps.items()},
    }
