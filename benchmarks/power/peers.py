"""The layers without modes. Each takes the hidden channels and a ``Sample``.

All hop with D⁻¹ W, whose weights are 1 / reactance. Unlike the symmetric normalisation,
that matrix keeps a constant angle constant, as the physics does.
"""

import torch
from torch import Tensor
from torch.nn import Identity, Linear, Module, ModuleList, Parameter
from torch_geometric.nn import GPSConv

from ..baselines import Product
from .grid import Grid, Sample
from .polynomial import Polynomial


class GCN(Module):
    """Some ``GCNConv(normalize=False)``, each with a residual."""

    def __init__(self, grid: Grid, channels: int, depth: int) -> None:
        super().__init__()
        self.lins = ModuleList(Linear(channels, channels, False) for _ in range(depth))

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        out = x
        for lin in self.lins:
            hopped = Product.apply(sample.walk, lin(out))
            out = out.add(hopped, alpha=len(self.lins) ** -0.5)
        return out - x  # The network adds x itself.


class Cheb(Module):
    """``ChebConv``. With ``narrow``, it works on so many channels, which is faster."""

    chebyshev = True

    def __init__(
        self, grid: Grid, channels: int, hops: int, narrow: int | None = None
    ) -> None:
        super().__init__()
        width = narrow or channels
        self.down = Linear(channels, width, False) if narrow else Identity()
        self.up = Linear(width, channels, False) if narrow else Identity()
        size = 0.5 / (width * (hops + 1)) ** 0.5
        self.weight = Parameter(size * torch.randn(hops + 1, width, width))

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        out = Polynomial.apply(sample.walk, self.down(x), self.weight, self.chebyshev)
        return self.up(out)


class TAG(Cheb):
    """``TAGConv(normalize=False)``."""

    chebyshev = False


class GPS(Module):
    """``GPSConv`` around a ``ChebConv``, with a learned encoding of each bus."""

    def __init__(self, grid: Grid, channels: int, hops: int, attention: str) -> None:
        super().__init__()
        self.position = Parameter(0.1 * torch.randn(grid.num_nodes, channels))
        self.conv = GPSConv(
            channels,
            Cheb(grid, channels, hops, narrow=4),
            norm=None,
            attn_type=attention,
            attn_kwargs={'head_channels': 16} if attention == 'performer' else None,
        )

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        x = x + self.position
        # GPSConv hands its second argument to the local layer. Both of its branches
        # have a residual, and the network has its own.
        return self.conv(x, sample) - 2 * x
