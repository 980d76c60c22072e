"""Evaluates a user's *response*, and refuses results that no filter can use.

A response is a function of the eigenvalues. Its results are the *gains*: the factors by
which a filter multiplies the coefficients of the modes.
"""

from collections.abc import Callable
from typing import Optional

import torch
from torch import Tensor

from ..tracing import is_exporting, to_numpy, without_autocast
from ..whole_spectrum.samples import read_gains
from .guards import check_result_size

Response = Callable[[Tensor], Tensor]

# Eigenvalues that differ by less than this fraction reach a response as equal numbers.
_SIX_DIGITS = 1e-6


def gains(
    response: Response,
    value: Tensor,
    slot: Tensor,
    k: int,
    dtype: torch.dtype,
    channels: Optional[int] = None,
    per_channel: int = 0,
) -> Tensor:
    """Returns the gains of the ``S`` kept modes, as ``[S, F]`` or ``[S, 1]``.

    ``value`` holds the modes' eigenvalues, and ``slot`` their positions in the
    flattened table ``[components, k]``. :func:`call` explains the last two arguments.

    Eigenvalues that agree to six digits are all replaced by the lowest of them, so that
    a step in the response cannot split an eigenspace.
    """
    starts = (value - value.roll(1) > _SIX_DIGITS * value) | (slot % k == 0)
    first = (torch.arange(len(value), device=value.device) * starts).cummax(0).values
    tied = value[first]
    if value.requires_grad:  # Each of the tied eigenvalues keeps its own derivative.
        tied = tied.detach() + (value - value.detach())
    tied = tied.to(torch.promote_types(value.dtype, dtype))
    out = call(response, tied, channels, per_channel).to(dtype)
    if not is_exporting():  # An exported program cannot read values in Python.
        _check_finite(out, tied)
    return out


def call(
    response: Response, values: Tensor, channels: Optional[int], per_channel: int = 0
) -> Tensor:
    """Returns the response at ``M`` points, as ``[M, F]`` or ``[M, 1]``.

    ``F`` must be ``channels``, unless that is ``None``. The caller is about to allocate
    ``per_channel`` numbers for each of the ``F`` channels. Only here does ``F`` become
    known, so an allocation that would be too large is refused here.
    """
    with without_autocast(values):
        out = torch.as_tensor(response(values), device=values.device)
    if out.is_complex():
        raise ValueError(
            "'response' returned complex gains, but filters are real. Call twice, with "
            "'lambda v: response(v).real' and with 'lambda v: response(v).imag', and "
            "join the two results with 'torch.complex'."
        )
    shape, m = list(out.shape), len(values)
    out = out.reshape(-1, 1) if out.dim() < 2 else out
    if (
        out.dim() > 2
        or len(out) not in (1, m)
        or out.size(1) not in (1, channels or out.size(1))
    ):
        raise ValueError(
            f"'response' must return one gain for each eigenvalue, in shape [{m}] or "
            f'[{m}, {channels or "F"}] (got {shape}).'
        )
    check_result_size(per_channel, out.size(1))
    return out.to(values.dtype).expand(m, -1)


@torch.compiler.disable(reason='It reads the values of the gains.')
def _check_finite(gain: Tensor, value: Tensor) -> None:
    """Refuses an infinite gain or NaN, which would spread to every node."""
    finite = read_gains(gain.isfinite().all(1, keepdim=True)).all(1)
    if not finite.all():
        raise ValueError(
            f"'response' is not finite at the eigenvalue "
            f'{to_numpy(value)[~finite].min():.6g}. Give it a gain there that fits in '
            f"{gain.dtype}. For example, '1 / torch.where(v > 0, v, torch.inf)' leaves "
            f'out the eigenvalue 0, which each component of a graph has.'
        )
