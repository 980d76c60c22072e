"""Solves ``A x = b`` for a positive definite ``A``, by products with ``A`` alone.

This is the method of conjugate gradients (Hestenes and Stiefel 1952). The eigensolver
uses it where a factorisation would be too large, and so does the gradient to the edge
weights. The steps are numbered after Algorithm 9.1 in Saad, Iterative Methods for
Sparse Linear Systems, second edition.
"""

from collections.abc import Callable
from typing import Optional

import torch
from torch import Tensor

from .problem import Indefinite, SolverError


def conjugate_gradients(
    multiply: Callable[[Tensor, Tensor], Tensor],
    b: Tensor,
    out: Tensor,
    tolerance: float,
    max_steps: int,
    *,
    precondition: Callable[[Tensor], Tensor] = lambda r: r,
    project: Optional[Callable[[Tensor], Tensor]] = None,
    period: int = 1,
    absolute: bool = False,
) -> int:
    """Writes the solution of ``A x = b`` into ``out``, and returns the number of steps.

    Each column of ``b`` is a system of its own. A column that has converged stands
    still while the others go on.

    Args:
        multiply: ``multiply(p, buffer)`` overwrites ``buffer`` with ``A p``, and
            returns it.
        b: The right-hand sides, as columns. They are overwritten by the residuals.
        out: Receives the solutions. It has the shape of ``b``.
        tolerance: A column has converged when its residual has shrunk by this factor,
            in the norm that the preconditioner defines.
        max_steps: After this many steps, it gives up and raises ``SolverError``.
        precondition: Multiplies by an approximate inverse of ``A``, called ``M^-1``.
        project: If ``A`` is positive definite only on a subspace that holds ``b``, this
            projects on that subspace. Without it, ``A`` has to be positive definite
            everywhere, and a step that shows the opposite raises ``Indefinite``.
        period: The number of steps from one projection to the next.
        absolute: Whether ``tolerance`` is the residual's norm itself, not a factor.
    """
    buffer, terms = torch.empty_like(b), torch.empty_like(b)

    def dot(u: Tensor, v: Tensor) -> Tensor:
        """Returns the inner product of each column of ``u`` with that of ``v``."""
        return torch.mul(u, v, out=terms).sum(0)

    # 1. Start from x = 0, with the residual r = b and the direction p = M^-1 r.
    x, r = out.zero_(), b
    p = precondition(r).clone()
    rz = dot(r, p)
    goal = tolerance**2 * (1 if absolute else rz.abs())
    for step in range(max_steps):  # 2. Repeat until all columns have converged.
        active = rz > goal
        if not active.any():
            return step
        Ap = multiply(p, buffer)
        pAp = dot(p, Ap)
        if project is None and (pAp[active] <= 0).any():
            raise Indefinite
        alpha = torch.where(active, rz / pAp, 0)  # 3. α = (r, z) / (A p, p)
        x.addcmul_(p, alpha)  # 4. x = x + α p
        r.addcmul_(Ap, alpha, value=-1)  # 5. r = r - α A p
        if project is not None and (step + 1) % period == 0:
            # Rounding errors leave the subspace, and outside it they would grow.
            r, p = project(r), project(p)
        z = precondition(r)  # 6. z = M^-1 r
        rz, old_rz = dot(r, z), rz
        beta = torch.where(active, rz / old_rz, 0)  # 7. β = (r, z) / (old r, old z)
        torch.addcmul(z, p, beta, out=p)  # 8. p = z + β p
    raise SolverError('conjugate gradients did not converge')
