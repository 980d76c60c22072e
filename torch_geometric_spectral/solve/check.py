"""Checks an iteration's answer against the matrix itself, in float64.

The iteration sees the matrix only through a filter, and often works in float32. This
check depends on neither, so that a wrong answer raises an error and is not returned.

The Rayleigh quotient of a unit vector ``x`` is ``x' A x``. Its distance from an
eigenvalue is at most the residual, and at most the residual's square divided by the gap
to the other eigenvalues (Parlett, The Symmetric Eigenvalue Problem, 4.5 and 11.7).
However, no residual can show that an eigenvalue was skipped.
"""

import numpy as np
import torch
from torch import Tensor

from . import blocks
from .operator import Operator
from .problem import NeedsFloat64

# An eigenvalue may be off by this share of the band's top, or by this share of itself
# where relative accuracy is asked for.
_VALUE = 3e-5
_RESIDUAL = 10  # A residual may be this many times the iteration's tolerance.
OVERLAP = 7e-6  # The inner product of two eigenvectors may be off by this much.
# A vector's entries may be off by this many rounding errors. The matrix multiplies
# those errors by up to its largest eigenvalue, so even a good vector has a residual
# that large.
_ROUNDINGS = {torch.float32: 16, torch.float64: 4096}
_FAILED = 'the result failed its check against the matrix'


def checked_values(
    operator: Operator,
    vectors: Tensor,
    claimed: np.ndarray,
    tolerance: float,
    relative: bool,
) -> np.ndarray:
    """Returns the Rayleigh quotients of the last ``len(claimed)`` vectors, or raises
    ``NeedsFloat64`` if the vectors are not accurate enough.

    If some vectors pass with a rather large residual, their errors along high modes are
    damped, which changes ``vectors`` in place.

    Args:
        operator: The matrix.
        vectors: The eigenvectors, as columns. All must be orthonormal.
        claimed: The iteration's eigenvalues for the last columns, in ascending order.
        tolerance: The residual that was aimed at, as a share of the band's top.
        relative: Whether each eigenvalue must be accurate relative to itself.
    """
    # Products of narrow blocks round too much in float32, so those are made in float64.
    wide = vectors if vectors.size(1) >= blocks.LANES else vectors.double()
    overlap = operator.gram(wide, operator.dual(wide)).numpy()
    if not np.abs(overlap - np.eye(len(overlap))).max() <= OVERLAP:
        raise NeedsFloat64(_FAILED)

    matrix, device = operator.shifted(0, 1, torch.float64), vectors.device
    buffers = blocks.empty((2, len(vectors) * blocks.LANES), torch.float64, device)
    top = abs(float(claimed[-1]))
    rounding = torch.finfo(vectors.dtype).eps * operator.bound
    quotients = []
    # A few columns are checked at a time, which keeps their float64 copies small.
    for columns, values in zip(
        vectors[:, -len(claimed) :].split(blocks.LANES, dim=1),
        torch.from_numpy(claimed).split(blocks.LANES),
    ):
        x, residual = buffers[:, : columns.numel()].view(2, *columns.shape)
        dual = operator.dual(x.copy_(columns))
        matrix.add_product(x, torch.mul(dual, -values.to(device), out=residual))
        # `error` is the Rayleigh quotient minus the claimed eigenvalue.
        error = operator.gram(residual, x).diagonal()
        length = operator.gram(residual, residual).diagonal().sqrt()
        quotients.append(values + error)
        # `doubt` estimates how far the quotient is from a true eigenvalue, as the
        # smaller of two numbers. One is its distance from the claimed value. The other
        # is the squared residual divided by the gap to the other eigenvalues. That gap
        # is unknown, so the quotient stands in for it. `sure` tries the band's top too.
        doubt = torch.minimum(error.abs(), length**2 / quotients[-1].abs())
        sure = (doubt <= _VALUE * top) | (length**2 <= _VALUE * top**2)
        # The residual may exceed the tolerance by what rounding explains, but only if
        # the eigenvalue is accurate all the same.
        excused = _ROUNDINGS[vectors.dtype] * rounding * sure.double()
        allowed = _RESIDUAL * tolerance * top + excused
        if not (length <= allowed).all():
            raise NeedsFloat64(_FAILED)
        if relative and vectors.dtype == torch.float32:
            if not (doubt <= _VALUE * quotients[-1]).all():
                raise NeedsFloat64(_FAILED)
        if dual is x and length.max() > _RESIDUAL / 2 * tolerance * top + rounding:
            # Rounding errors lie mostly along high modes. Subtracting a small multiple
            # of the residual damps them. `dual is x` means that there is no metric.
            columns.copy_(x.sub_(residual, alpha=1 / operator.bound))
    return torch.cat(quotients).numpy()
