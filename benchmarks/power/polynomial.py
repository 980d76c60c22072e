"""What ``TAGConv`` and ``ChebConv`` compute, arranged for many hops of few channels.

Each hop is a single call that writes its term into one array, and one dense product
then applies all the weights. The backward pass does the same with the transpose.
"""

from typing import Any

import torch
from torch import Tensor

from ..baselines import Matrix


def _terms(csr: Tensor, x: Tensor, count: int, chebyshev: bool) -> Tensor:
    """Returns the powers or the Chebyshev terms side by side, as ``[N, count * F]``."""
    out = x.new_empty(count, *x.shape)
    terms = out.unbind(0)
    terms[0].copy_(x)
    for j in range(1, count):
        if chebyshev and j > 1:
            torch.addmm(terms[j - 2], csr, terms[j - 1], beta=-1, alpha=2, out=terms[j])
        else:
            torch.addmm(terms[0], csr, terms[j - 1], beta=0, out=terms[j])
    return out.transpose(0, 1).flatten(1)


class Polynomial(torch.autograd.Function):
    """The sum of ``P_j(matrix) x weight[j]``. P_j is a power or Chebyshev's T_j."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Matrix, x: Tensor, weight: Tensor, chebyshev: bool
    ) -> Tensor:
        ctx.matrix, ctx.chebyshev = matrix, chebyshev
        ctx.save_for_backward(x, weight)
        return _terms(matrix.csr, x, len(weight), chebyshev) @ weight.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        terms = _terms(ctx.matrix.transpose, grad, len(weight), ctx.chebyshev)
        grad_weight = (x.T @ terms).unflatten(1, (len(weight), -1)).transpose(0, 1)
        return None, terms @ weight.mT.flatten(0, 1), grad_weight, None
