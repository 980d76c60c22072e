"""Refuses the uses of a shape that would give only a part of its shape gradient."""

from typing import Any

from torch import Tensor

from ..basis.derivative import check_constant_values, follows_positions
from ..basis.stored import StoredBasis
from ..tracing import varies


def check_derivative(data: Any, stored: StoredBasis, depth: int = 0) -> None:
    """Refuses a shape unless both its positions and its basis carry the derivative, or
    neither does. ``depth`` counts the levels of a hierarchy that the caller uses. It
    reads no values, and must be called outside ``as_constant``."""
    pos = getattr(data, 'pos', None)
    if stored.gradients is None:  # This basis does not depend on the positions.
        return
    moves, follows = isinstance(pos, Tensor) and varies(pos), follows_positions(stored)
    if not follows:
        check_constant_values(stored)
    if depth > 0 and (moves or follows):
        raise ValueError(
            "'pos' requires grad, but a hierarchy has no derivative by the shape: its "
            'clusters jump as the vertices move. Use a model with depth=0. If you need '
            "no derivative by the shape, make 'pos' without 'requires_grad'."
        )
    if moves and not follows:
        raise ValueError(
            "'pos' requires grad, but the eigenbasis does not depend on it, so the "
            'gradient would lack the part that passes through the modes. Apply '
            "'AddMeshEigenbasis' after 'pos' has come to require grad, outside "
            "'torch.no_grad()', and call 'backward' or 'autograd.grad'."
        )
    if follows and pos is not None and not moves:
        raise ValueError(
            "The eigenbasis carries a derivative by 'pos', but 'pos' was detached "
            "afterwards, so the gradient would be incomplete. Keep the 'pos' that "
            "'AddMeshEigenbasis' was given."
        )
