"""``SpatioSpectralConv``'s local term on a cached matrix, with few intermediates."""

from typing import Any, Optional

import torch
from torch import Tensor

from .. import csr, large


class LocalFilter(torch.autograd.Function):
    """Turns ``r`` into ``w + A (h - w)``, where ``w = r + q[0] A h + q[1] A² h + ...``.

    The signals are contiguous ``[N, F]``, and ``q`` has a gain for each channel.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, r: Tensor, matrix: csr.CSR, transposed: csr.CSR, *q: Tensor
    ) -> Tensor:
        ctx.save_for_backward(h if any(g.requires_grad for g in q) else None, *q)
        ctx.backwards = transposed, matrix
        ctx.mark_dirty(r)
        power = h
        for gains in q:
            power = csr.product(matrix, power)
            r.addcmul_(power, gains)
        difference = torch.sub(h, r, out=power if q else large.empty_like(h))
        return csr.add_product(matrix, difference, r)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        h, *q = ctx.saved_tensors
        by_h = csr.Product.apply(grad, *ctx.backwards)
        if torch.is_grad_enabled():
            by_r = grad - by_h
        else:
            by_r = torch.sub(grad, by_h, out=large.empty_like(by_h))
        power, by_q = by_r, []
        for gains in q:
            power = csr.Product.apply(power, *ctx.backwards)
            by_h.addcmul_(power, gains)
            by_q.append(None if h is None else large.column_dots(power, h))
        return by_h, by_r, None, None, *by_q
