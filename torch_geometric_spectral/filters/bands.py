"""Each mode's matrix product, where the modes are many.

A mode uses a few consecutive coefficients. With the modes sorted by their first, each
coefficient serves one *band* of consecutive rows, and takes one product.
"""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ..library import matmul
from .multipliers import Interpolation
from .reuse import reuse


class _Band(NamedTuple):
    coefficient: int
    rows: slice
    share: Tensor  # [rows, 1, 1]


def mix_in_bands(x: Tensor, interpolation: Interpolation, weight: Tensor) -> Tensor:
    """From ``[S, B, in]`` to ``[S, B, out]``, with a ``weight`` of ``[size, in, out]``.
    The shares must need no gradient."""
    order, position, bands = reuse(_sort, interpolation, len(weight), x.dtype)
    out = _BandedProduct.apply(_Permutation.apply(x, order, position), weight, bands)
    return _Permutation.apply(out, position, order)


def _sort(
    interpolation: Interpolation, size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, list[_Band]]:
    """The modes' order, its inverse, and the bands."""
    first, share = interpolation
    first = first.masked_fill(~share.any(1), size)  # Padding goes last, into no band.
    first, order = first.sort(stable=True)
    share, window = share[order].to(dtype), share.size(1)
    starts = [0, *first.bincount(minlength=size).cumsum(0).tolist()]
    bands = []
    for j in range(size):
        rows = slice(starts[max(j + 1 - window, 0)], starts[j + 1])
        if rows.stop > rows.start:
            own = share[rows].gather(1, j - first[rows, None])
            bands.append(_Band(j, rows, own[:, :, None]))
    ranks = torch.arange(len(order), device=order.device)
    return order, torch.empty_like(order).scatter_(0, order, ranks), bands


class _Permutation(torch.autograd.Function):
    """``x[order]``, whose gradient needs no sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.backwards = inverse, order
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Permutation.apply(grad, *ctx.backwards), None, None


class _BandedProduct(torch.autograd.Function):
    """Autograd would pad the gradient of every band to the size of ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bands: list[_Band]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.bands = bands
        out = x.new_zeros(*x.shape[:2], weight.size(2))
        for j, rows, share in bands:
            out[rows].addcmul_(matmul(x[rows], weight[j]), share)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        x, weight = ctx.saved_tensors
        by_x, by_weight = (
            t.new_zeros(t.shape) if needed else None
            for t, needed in zip((x, weight), ctx.needs_input_grad)
        )
        for j, rows, share in ctx.bands:
            part = (grad[rows] * share).flatten(0, 1)
            if by_x is not None:
                by_x[rows].flatten(0, 1).addmm_(part, weight[j].T)
            if by_weight is not None:
                by_weight[j].addmm_(x[rows].flatten(0, 1).T, part)
        return by_x, by_weight, None
