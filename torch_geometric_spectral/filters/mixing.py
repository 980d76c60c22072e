"""Applies multipliers to Fourier coefficients, in the cheapest order of products."""

from typing import Optional

import torch
from torch import Tensor

from ..library import matmul
from .bands import mix_in_bands
from .multipliers import Interpolation
from .reuse import is_fixed

_WORK_PER_BAND = 2**19  # Multiplications that are worth a call of their own.


def evaluate(interpolation: Interpolation, coefficients: Tensor) -> Tensor:
    """Each mode's multiplier: ``[size, ...]`` to ``[S, ...]``."""
    first, share = interpolation
    flat = coefficients.flatten(1)
    if share.size(1) == 1:
        out = flat.index_select(0, first) * share.to(flat.dtype)
    else:
        out = matmul(design_matrix(interpolation, coefficients), flat)
    return out.unflatten(1, coefficients.shape[1:])


def scale(x: Tensor, gains: Tensor) -> Tensor:
    """Multiplies ``[S, ..., F]`` by gains ``[S, F]``."""
    for _ in range(x.dim() - 2):
        gains = gains.unsqueeze(1)
    return x * gains


def mix(x: Tensor, interpolation: Interpolation, weight: Tensor) -> Tensor:
    """Multiplies ``[S, ..., in]`` by each mode's matrix, from ``[size, in, out]``."""
    signals = x.unsqueeze(1) if x.dim() == 2 else x.flatten(1, -2)
    # Forming every mode's matrix pays once a few signals share it.
    shared = signals.size(1) >= 4
    out: Optional[Tensor] = None
    if not torch.jit.is_scripting():
        if not shared and is_fixed(interpolation):
            if len(x) * weight.numel() > len(weight) ** 2 * _WORK_PER_BAND:
                out = mix_in_bands(signals, interpolation, weight)
    if out is None:
        if shared or interpolation.share.size(1) == 1:
            out = matmul(signals, evaluate(interpolation, weight))
        else:
            out = _contract(signals, design_matrix(interpolation, weight), weight)
    return out.squeeze(1) if x.dim() == 2 else out.view(x.shape[:-1] + out.shape[2:])


def design_matrix(interpolation: Interpolation, coefficients: Tensor) -> Tensor:
    """``[S, size]``: the share of every coefficient."""
    first, share = interpolation
    index = first.unsqueeze(1) + torch.arange(share.size(1), device=first.device)
    zeros = coefficients.new_zeros([first.size(0), coefficients.size(0)])
    return zeros.scatter(1, index, share.to(zeros.dtype))


def _contract(x: Tensor, share: Tensor, weight: Tensor) -> Tensor:
    """``sum_j share[s, j] x[s] weight[j]``, with the shares on the narrower side."""
    share = share.unsqueeze(1).unsqueeze(3)
    if weight.size(2) < weight.size(1):
        each = matmul(x, weight.transpose(0, 1).flatten(1))
        return (each.unflatten(2, [weight.size(0), weight.size(2)]) * share).sum(2)
    return matmul((x.unsqueeze(2) * share).flatten(2), weight.flatten(0, 1))
