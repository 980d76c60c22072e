"""Shows that approximate eigenvalues are accurate, and that no mode is missing.

The values of a Rayleigh-Ritz step are never below the true eigenvalues, so only lower
bounds need showing. No residual can do that, since a mode that the vectors lack
altogether leaves no trace in their residuals.

Let the orthonormal vectors ``x_j`` have the claimed lower bounds ``l_j``, and let ``s``
be the claimed bound on all further eigenvalues. We build a matrix whose eigenvalues are
these bounds: it has ``l_j`` along each ``x_j``, and ``s`` along all else. By Weyl's
inequality, the bounds hold if ``A`` exceeds that matrix, which means that

    K = A - s B + Σ_j (s - l_j) B x_j x_j' B

is positive definite. Conjugate gradients test this. As long as they meet no direction
``p`` with ``p' K p <= 0``, the residual's part along a negative eigenvector of the
preconditioned ``K`` cannot shrink. A random right-hand side has a part along every
vector. So if the whole residual falls well below the size that one such part would
have, there is no negative eigenvector. A poor cycle can delay this proof, but cannot
falsify it.
"""

from typing import Optional

import numpy as np
import torch
from torch import Tensor

from ..conjugate_gradients import conjugate_gradients
from ..problem import Indefinite, SolverError
from .lobpcg import Lobpcg

_PROBES = 4  # This many random right-hand sides are solved.
# Their residuals must fall to this share of the typical part along one vector. A false
# bound passes only if that part is smaller in all probes, at a chance of 1 in 600.
_REMAINING = 0.25


def counterexample(
    modes: Lobpcg, bounds: np.ndarray, top: float, max_steps: int
) -> Optional[Tensor]:
    """Returns None if the lowest eigenvalues are at least ``bounds``, and all others at
    least ``top``. If it cannot show that within ``max_steps``, it returns the few
    directions on which it failed, with which the modes can be improved."""
    grid, x = modes.grid, modes.release()
    bounds = np.append(bounds, np.full(modes.width - len(bounds), top))
    lift = torch.from_numpy(top - bounds).to(x)
    margin = torch.from_numpy(modes.values - bounds).to(x)
    directions, squares = x[:, :0], x.new_zeros(_PROBES)

    def along_modes(p: Tensor, factors: Tensor) -> Tensor:
        """Returns ``X diag(factors) X' p``. BLAS is quickest with ``p`` transposed."""
        return (((p.T @ x) * factors) @ x.T).T

    def multiply(p: Tensor, out: Tensor) -> Tensor:
        nonlocal directions
        directions = p
        lifted = torch.add(along_modes(grid.dual(p), lift), p, alpha=-top, out=out)
        # Rounding A to float32 can lift a mode out of the band, so it is not rounded.
        return out.copy_(grid.exact.product(p.double()).add_(grid.dual(lifted)))

    def precondition(r: Tensor) -> Tensor:
        # Along each mode, K is as small as the margin from its bound to its value.
        z = grid.cycle(r).add_(along_modes(r, 1 / margin))
        torch.sum(r * z, 0, out=squares)
        return z

    # The right-hand side needs a part of about size 1, in the preconditioner's norm,
    # along each vector on which K could be negative. Rough noise gives that for vectors
    # that the coarser grids lack, and white noise for smooth vectors. Along the modes,
    # both would be far too large, so noise of the right size replaces them there.
    generator = np.random.default_rng(max_steps)  # So each try has other noise.
    white = grid.white_noise(generator, _PROBES)
    b = grid.rough_noise(generator, _PROBES).add_(white, alpha=top**0.5)
    change = along_modes(white, margin.sqrt()) - along_modes(b, torch.ones_like(lift))
    b += grid.dual(change.contiguous())
    try:
        conjugate_gradients(
            multiply,
            b,
            torch.empty_like(b),
            _REMAINING,
            max_steps,
            precondition=precondition,
            absolute=True,
        )
    except (Indefinite, SolverError):
        return directions
    # Conjugate gradients also stop if rounding makes a squared norm negative or NaN.
    return None if (squares >= 0).all() else directions
