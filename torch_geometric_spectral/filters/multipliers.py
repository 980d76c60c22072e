"""The responses that are linear in a layer's coefficients."""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .modes import Modes
from .reuse import reuse
from .spline import cubic_spline, fade

MULTIPLIERS = ('spline', 'rank_spline', 'free')


class Interpolation(NamedTuple):
    """Mode ``s`` gets ``sum_j share[s, j] * coefficients[first[s] + j]``."""

    first: Tensor
    share: Tensor


def eigenvalue_spline(
    modes: Modes, num_knots: int, lambda_max: Optional[float] = None
) -> Interpolation:
    """A spline over the band, or up to ``lambda_max``. Where modes are dropped it
    fades out, so that one which crosses the cutoff does not make the output jump."""
    in_band = modes.value / torch.where(modes.band_top > 0, modes.band_top, 1.0)
    position = in_band if lambda_max is None else modes.value / lambda_max
    first, share = cubic_spline(position, num_knots)
    gain = torch.where(modes.truncated, fade(in_band), 1.0) * modes.kept
    return Interpolation(first, share * gain.unsqueeze(1))


def rank_spline(modes: Modes, num_knots: int, k: int) -> Interpolation:
    position = modes.rank.to(modes.value.dtype) / max(k - 1, 1)
    first, share = cubic_spline(position, num_knots)
    return Interpolation(first, share * modes.kept.unsqueeze(1))


def free(modes: Modes) -> Interpolation:
    return Interpolation(modes.rank, modes.kept.unsqueeze(1).to(modes.value.dtype))


def interpolation(
    multiplier: str, modes: Modes, size: int, k: int, lambda_max: Optional[float]
) -> Interpolation:
    if not torch.jit.is_scripting():
        return reuse(_interpolate, modes, multiplier, size, k, lambda_max)
    return _interpolate(modes, multiplier, size, k, lambda_max)


def _interpolate(
    modes: Modes, multiplier: str, size: int, k: int, lambda_max: Optional[float]
) -> Interpolation:
    if multiplier == 'spline':
        return eigenvalue_spline(modes, size, lambda_max)
    return free(modes) if multiplier == 'free' else rank_spline(modes, size, k)
