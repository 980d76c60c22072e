"""Linear maps of node features, at the cost of their arithmetic."""

from typing import Any, Optional

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .. import csr, large
from ..library import is_eager

# Features are worth compressing from this width on, up to this share of non-zeros,
_WIDE, _DENSITY = 512, 0.02
_SAMPLE = 32  # as so many rows first suggest.


def is_plain(x: Tensor) -> bool:
    """Whether ``x`` is a dense matrix, whose products nothing rewrites or casts."""
    if not is_eager() or torch.is_autocast_enabled(x.device.type):
        return False
    return type(x) is Tensor and x.layout == torch.strided and x.dim() == 2


def compress(x: Tensor) -> Optional[tuple[csr.CSR, csr.CSR]]:
    """``x`` and its transpose, if it is constant and mostly zero, as counts of words
    are."""
    if not is_plain(x) or not x.is_cpu or x.requires_grad or x.size(1) < _WIDE:
        return None
    sample = x[:: max(1, len(x) // _SAMPLE)]
    if x.dtype != torch.float32 or sample.count_nonzero() >= _DENSITY * sample.numel():
        return None
    entries = np.flatnonzero(x.bool().numpy())
    if len(entries) >= _DENSITY * x.numel():
        return None
    row, col = np.divmod(entries, x.size(1))
    rowptr = row.searchsorted(np.arange(len(x) + 1))
    matrix = scipy.sparse.csr_array((x.numpy()[row, col], col, rowptr), x.shape)
    return csr.with_transpose(matrix, x.dtype, x.device)


def linear_maps(x: Tensor, matrices: list[Tensor]) -> list[Tensor]:
    """``x @ matrix`` for each, where ``x`` is plain. The results are not views."""
    if (compressed := compress(x)) is not None:
        return [csr.Product.apply(matrix, *compressed) for matrix in matrices]
    return list(_LinearMaps.apply(x, *matrices))


class _LinearMaps(torch.autograd.Function):
    """Adds up the gradients to ``x`` within the products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        needs_x, *needs = ctx.needs_input_grad
        ctx.save_for_backward(x if any(needs) else None, *matrices)
        outs = tuple(_empty(x, m.size(1)) for m in matrices)
        for out, matrix in zip(outs, matrices):
            torch.mm(x, matrix, out=out)
        if not needs_x:  # As with compressed features, which another rank may have.
            ctx.mark_non_differentiable(*(o for o, n in zip(outs, needs) if not n))
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Optional[Tensor], ...]:
        (x, *matrices), (needs_x, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        by_x = None
        if needs_x:
            by_x = _empty(grads[0], len(matrices[0]))
            for i, (grad, matrix) in enumerate(zip(grads, matrices)):
                by_x.addmm_(grad, matrix.T, beta=min(i, 1))
        return by_x, *(x.T @ g if needed else None for g, needed in zip(grads, needs))


def _empty(like: Tensor, width: int) -> Tensor:
    return large.empty((len(like), width), like.dtype, like.device)
