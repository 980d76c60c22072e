"""``ChebConv`` for one who knows that a coefficient field decides the equation."""

import math

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks.baselines import Matrix
from benchmarks.power.polynomial import Polynomial

from .peers import Pointwise, joined, largest_eigenvalue, stiffness


class WeightedCheb(Pointwise):
    """Takes many hops of few channels, on one mesh without its fixed vertices.

    An edge's cotangent weight is multiplied by the coefficient at its two ends. The
    coefficient is the exponential of ``gain`` times the first input.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int,
        layers: int,
        hops: int,
        channels: int,
        gain: float,
    ) -> None:
        super().__init__(inputs, outputs, width, layers)
        self.gain, terms = gain, hops + 1
        self.downs, self.ups = (
            nn.ModuleList(nn.Linear(*sizes, bias=False) for _ in range(layers))
            for sizes in [(width, channels), (channels, width)]
        )
        self.weights = nn.ParameterList(
            torch.randn(terms, channels, channels) / (2 * math.sqrt(terms * channels))
            for _ in range(layers)
        )

    def prepare(self, meshes: list[Data]) -> tuple:
        index, entries = stiffness(*joined(meshes))
        top = largest_eigenvalue(index, entries)
        if top > 2:
            top *= 1.08  # With negative weights, the coefficient can lift it further.
        return index, entries, 1 - meshes[0].fixed.float(), top, {}

    def forward(self, x: Tensor, graph: tuple) -> Tensor:
        """Each field has its own matrix, as one block of a block-diagonal matrix."""
        (row, col), entries, free, top, layouts = graph
        count, n = x.shape[:2]
        if count not in layouts:
            starts, rows = n * torch.arange(count)[:, None], torch.arange(count * n + 1)
            rowptr = torch.searchsorted((row + starts).flatten(), rows)
            kept, identity = free[row] * free[col], (row == col).float()
            layouts[count] = (
                rowptr.int(),
                (col + starts).flatten().int(),
                kept,
                identity,
            )
        rowptr, columns, kept, identity = layouts[count]
        a = (self.gain * x[..., 0]).exp()
        weight = (
            (identity - 1) * entries * (a.index_select(1, row) + a.index_select(1, col))
        )
        degree = torch.zeros_like(a).index_add_(1, row, weight)

        def csr(end: Tensor) -> Tensor:
            laplacian = identity - weight / degree.index_select(1, end)
            values = ((2 / top * laplacian - identity) * kept).flatten()
            return torch.sparse_csr_tensor(rowptr, columns, values, [count * n] * 2)

        batch = Matrix(csr(row), csr(col)), free.repeat(count)[:, None]
        return super().forward(x.flatten(0, 1), batch).view(count, n, -1)

    def mix(self, layer: int, h: Tensor, graph: tuple[Matrix, Tensor]) -> Tensor:
        matrix, free = graph
        sent = self.downs[layer](h) * free
        return h + self.ups[layer](
            Polynomial.apply(matrix, sent, self.weights[layer], True)
        )
