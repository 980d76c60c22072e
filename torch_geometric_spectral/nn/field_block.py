"""One block of ``SpectralUNet``, and its optional terms.

All modules here take ``B`` fields as ``[N, B, F]``. With the nodes first, the fields go
through each product side by side. ``field_stage.py`` prepares the ``Stage`` that holds
their modes and edges. In a batch of shapes, the ``N`` rows are padded and reordered, as
``mesh/padded.py`` describes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.utils import scatter

from ..basis.basis import IdentityBasis
from ..filters import mix
from .field_stage import Stage
from .galerkin_conv import GalerkinConv
from .spectral_bruna_conv import SpectralBrunaConv


def narrowed(channels: int, factor: int = 4) -> int:
    """Returns the width of a costly term: a fraction of the channels, rounded up."""
    return -(-channels // factor)


class _Coefficients(IdentityBasis):
    """Tells a layer that its input is Fourier coefficients on the modes of a stage."""

    def __init__(self, stage: Stage) -> None:
        self.modes, self.design = stage.modes, stage.design


class StageConv(SpectralBrunaConv):
    """The layer of a block. It gives what its base class would, but takes the design
    matrix from the stage, which computes that once for all blocks."""

    def forward(  # type: ignore[override]
        self, x: Tensor, edge_index: Any, edge_weight: Any, basis: _Coefficients
    ) -> Tensor:
        return mix(x, basis.design, self._knots())


class FieldBlock(torch.nn.Module):
    """Returns the update that is to be added to the fields."""

    def __init__(
        self,
        channels: int,
        num_knots: int,
        *,
        gradients: bool,
        directional: bool,
        local: bool,
        medium: bool,
    ) -> None:
        super().__init__()
        self.conv = StageConv(
            channels, channels, num_knots=num_knots, lambda_max=1.0, bias=False
        )
        self.lin = Linear(channels, channels)
        pairs = narrowed(channels)
        self.lin_pairs = Linear(channels, 2 * pairs, bias=False) if gradients else None
        self.lin_products = Linear(pairs, channels, bias=False) if gradients else None
        self.lin_carried = Linear(channels, pairs, bias=False) if directional else None
        self.drift = Drift(channels) if directional else None
        self.flux = Flux(channels) if directional else None
        self.local = EdgeMessages(channels, directional) if local else None
        self.medium = Medium(channels) if medium else None

    def forward(self, x: Tensor, stage: Stage) -> Tensor:
        if self.medium is None:
            return self._update(x, stage)
        solved = self.medium(x, stage)
        return solved + self._update(x + solved, stage)

    def _update(self, x: Tensor, stage: Stage) -> Tensor:
        # H is needed both on the nodes and as gradients, so the block does the Fourier
        # transforms, and its layer maps coefficients to coefficients.
        coefficients = stage.analyse(x)
        if self.flux is not None:
            coefficients = coefficients + self.flux(x, stage)
        h = self.conv(coefficients, None, None, _Coefficients(stage))

        filtered = stage.synthesise(h)
        out = self.lin(x) + filtered
        # One product gives the gradients of all channels that the next two terms need.
        sloped = [
            lin(h) for lin in (self.lin_pairs, self.lin_carried) if lin is not None
        ]
        if sloped:
            width = narrowed(x.size(-1))
            joined = sloped[0] if len(sloped) == 1 else torch.cat(sloped, dim=-1)
            slopes = stage.gradient(joined).split(width, dim=2)
            if self.lin_products is not None:
                out = out + self.lin_products(_dot(slopes[0], slopes[1]).tanh())
            if self.drift is not None:
                out = out + self.drift(x, slopes[-1])
        if self.local is not None:
            out = out + self.local(x + filtered, stage)
        return F.gelu(out)


def _vectors(rows: Tensor) -> Tensor:
    """Reads ``[N, B, 3 * F]`` as ``F`` vector fields ``[3, B, F, N]``."""
    return rows.unflatten(2, [3, -1]).permute(2, 1, 3, 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Returns the dot products ``[N, B, F]`` of two sets of vector fields."""
    # The round trip through one dimension makes the backward pass transpose its input
    # once, and not once for each axis of each factor.
    return (a * b).sum(0).flatten().view(a.shape[1:]).permute(2, 0, 1)


class Drift(torch.nn.Module):
    """The term ``b · ∇H``, which carries the filtered fields ``H`` along vector fields
    ``b``. Those are linear in the block's input, and so can be a given velocity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = narrowed(channels)
        self.lin_velocity = Linear(channels, 3 * width)
        self.lin_out = Linear(width, channels, bias=False)

    def forward(self, x: Tensor, slopes: Tensor) -> Tensor:
        return self.lin_out(_dot(slopes, _vectors(self.lin_velocity(x))))


class Flux(torch.nn.Module):
    """The coefficients of ``-div q``, for fluxes ``q`` that are linear in the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = narrowed(channels)
        self.lin_flux = Linear(channels, 3 * width, bias=False)
        self.lin_out = Linear(width, channels, bias=False)

    def forward(self, x: Tensor, stage: Stage) -> Tensor:
        return self.lin_out(stage.convergence(_vectors(self.lin_flux(x))))


class EdgeMessages(torch.nn.Module):
    """Sends differences along the edges, each times a linear map of the edge's weights.

    Their sums are derivatives (see ``mesh/edges.py``), and so mean the same on a finer
    mesh. They are bounded, and then multiplied by a linear map of the input, with which
    they can form ``velocity · ∇x``.
    """

    def __init__(self, channels: int, directional: bool) -> None:
        super().__init__()
        width = narrowed(channels, 2)
        self.lin_sent = Linear(channels, width, bias=False)
        self.lin_edge = Linear(5 if directional else 2, width, bias=False)
        self.lin_gate = Linear(channels, width)
        self.lin_out = Linear(width, channels, bias=False)

    def forward(self, x: Tensor, stage: Stage) -> Tensor:
        assert stage.edges is not None
        tail, head, weight, _, first, start = stage.edges
        sent = self.lin_sent(x).to(weight.dtype)
        rows = sent.flatten(1)  # Gathering is far faster from a matrix.
        steps = rows.index_select(0, head) - rows.index_select(0, start)
        factors = self.lin_edge(weight[:, : self.lin_edge.in_channels])
        messages = steps * factors.unsqueeze(1).expand(-1, x.size(1), -1).flatten(1)
        sums = scatter(messages, tail, 0, x.size(0)).view_as(sent)
        if first is not None:
            sums = sums.index_select(0, first)
        return self.lin_out(2 * (2 * sums).tanh() * (1 + self.lin_gate(x)))


class Medium(torch.nn.Module):
    """A narrow ``GalerkinConv``, whose output is widened again."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = GalerkinConv(channels, narrowed(channels), bias=False)
        self.lin_out = Linear(narrowed(channels), channels, bias=False)

    def forward(self, x: Tensor, stage: Stage) -> Tensor:
        return self.lin_out(self.conv(x.transpose(0, 1), stage.space).transpose(0, 1))
