"""Multipliers as functions of the eigenvalues, and their products with coefficients.

The Fourier coefficients of a signal have shape ``[S, ..., F]``. They have one *slot*
for each kept mode of each component, so ``S`` counts the modes of the whole batch.

A layer learns ``Q`` *knots*, each a matrix or a vector of gains, and the multiplier of
a slot is a weighted sum of them. The weights form the *design matrix* ``[S, Q]``.
"""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .tracing import as_constant, is_eager, matmul

MULTIPLIERS = ('spline', 'rank_spline', 'free')

# '_mix_in_groups' pays off once there are about this many multiplications for each
# knot. The bar is lower for the 'free' multiplier, since without groups it has to copy
# a matrix for each slot.
_WORK_PER_SPLINE_GROUP, _WORK_PER_FREE_GROUP = 2**19, 2**15


class Modes(NamedTuple):
    """What a filter may know of the modes. Each field has one entry for each slot,
    ordered by component and then by eigenvalue. Under a shape gradient, a tied mode has
    several slots, which share its ``slot`` (see ``basis/derivative.py``).

    The *band* of a component is the range of eigenvalues that its kept modes cover. Its
    *top* is the first dropped eigenvalue, or the largest one if none is dropped.
    """

    value: Tensor  # The eigenvalue.
    band_top: Tensor  # The top of the band of the mode's component.
    truncated: Tensor  # Whether that component has dropped any mode.
    ordinal: Tensor  # How many of that component's modes lie lower, not counting ties.
    slot: Tensor  # The mode's position in the flattened table ``[components, k]``.


def cubic_spline(position: Tensor, num_knots: int) -> Tensor:
    """Returns the design matrix of uniform cubic B-splines, for positions in [0, 1].
    A row has at most four non-zero entries, which are consecutive and add up to 1."""
    centres = torch.arange(-1, num_knots - 1, device=position.device)
    distance = (position.clamp(0, 1).unsqueeze(1) * (num_knots - 3) - centres).abs()
    outer = (2 - distance).relu()
    return (outer**3 - 4 * (outer - 1).relu() ** 3) / 6


def eigenvalue_spline(
    modes: Modes, num_knots: int, lambda_max: Optional[float] = None
) -> Tensor:
    """Returns the design matrix of a spline over the band, or from 0 to ``lambda_max``.

    If a component drops modes, its rows fade to zero over the last 5% of the band.
    Otherwise the output would jump whenever a small change of the graph pushed a mode
    across the top. The sum of a row is therefore the mode's fade, from 1 down to 0.
    """
    in_band = modes.value / modes.band_top.masked_fill(modes.band_top == 0, 1)
    position = in_band if lambda_max is None else modes.value / lambda_max
    # t falls from 1 to 0 over the last twentieth of the band, and t²(3 - 2t) rounds off
    # the two corners of that ramp.
    t = (20 - 20 * in_band * modes.truncated).clamp(0, 1).unsqueeze(1)
    return cubic_spline(position, num_knots) * (t * t * (3 - 2 * t))


def design_matrix(
    multiplier: str, modes: Modes, num_knots: int, k: int, lambda_max: Optional[float]
) -> Tensor:
    """Returns the design matrix of one of the ``MULTIPLIERS``."""
    if multiplier == 'spline':
        return eigenvalue_spline(modes, num_knots, lambda_max)
    dtype = modes.value.dtype
    if multiplier == 'rank_spline':
        return cubic_spline(ordinals(modes).to(dtype) / max(k - 1, 1), num_knots)
    knots = torch.arange(num_knots, device=modes.ordinal.device)
    return (ordinals(modes).unsqueeze(1) == knots).to(dtype)


def ordinals(modes: Modes) -> Tensor:
    """Returns the modes' ordinals, unless a shape gradient meets a tie among them."""
    if modes.value.requires_grad and bool((modes.slot[1:] == modes.slot[:-1]).any()):
        raise ValueError(
            "'pos' requires grad, and some eigenvalues of the shape are tied. 'free' "
            "and 'rank_spline' jump when a tie opens, and so have no derivative here. "
            "Use multiplier='spline'."
        )
    return modes.ordinal


def evaluate(design: Tensor, knots: Tensor) -> Tensor:
    """Returns the multiplier ``[S, ...]`` of each slot, from the knots ``[Q, ...]``."""
    out = matmul(design.to(knots.dtype), knots.flatten(1))
    return out if knots.dim() == 2 else out.unflatten(1, knots.shape[1:])


def scale(coefficients: Tensor, gains: Tensor) -> Tensor:
    """Multiplies coefficients ``[S, ..., F]`` by gains ``[S, F]`` or ``[S, 1]``."""
    for _ in range(coefficients.dim() - 2):
        gains = gains.unsqueeze(1)
    return coefficients * gains


def combine(products: Tensor, design: Tensor) -> Tensor:
    """Takes the products of the coefficients with all knots, side by side in
    ``[S, ..., Q * out]``, and returns their weighted sums ``[S, ..., out]``."""
    shares = design.to(products.dtype).unsqueeze(2)
    for _ in range(products.dim() - 2):
        shares = shares.unsqueeze(1)
    size = design.size(1)
    return (products.unflatten(-1, [size, products.size(-1) // size]) * shares).sum(-2)


def mix(x: Tensor, design: Tensor, knots: Tensor) -> Tensor:
    """Multiplies each slot of ``[S, ..., in]`` by its own matrix, which a spline makes
    from the ``knots`` of ``[Q, in, out]``.

    All four routes below give ``einsum('s...i,sq,qio->s...o', x, design, knots)``. They
    differ in the order of the products, and the shapes decide which is the cheapest.
    """
    signals, design = _signals(x), design.to(x.dtype)
    size, rows, columns = knots.shape
    count = signals.size(1)
    # If an export leaves the count open, comparing it would limit the program to the
    # counts that take the example's route.
    is_open = not isinstance(count, int) and not torch.jit.is_tracing()
    if is_open or (count >= 4 and count * size >= max(rows, columns)):
        # Many signals share each slot, so it pays to form the slot's matrix.
        return _like(matmul(signals, evaluate(design, knots)), x)
    if x.is_cpu and is_eager() and _is_worth_grouping(x, knots, False):
        # A slot needs only four consecutive knots. So we group the slots by the first
        # of their four, and each group skips all other knots.
        first = (design > 0).to(torch.uint8).argmax(1).clamp(max=size - 4)
        shares = design.gather(1, first[:, None] + torch.arange(4, device=x.device))
        return _like(_mix_in_groups(signals, first, shares, knots), x)
    return _like(_mix_all(signals, design, knots), x)


def _mix_all(x: Tensor, design: Tensor, knots: Tensor) -> Tensor:
    """Does :func:`mix` for ``[S, signals, in]`` by one large product. That needs a copy
    of the input or of the output for each knot, so we copy the narrower of the two."""
    if knots.size(2) < knots.size(1):
        return combine(matmul(x, knots.transpose(0, 1).flatten(1)), design)
    spread = x.unsqueeze(2) * design[:, None, :, None]
    return matmul(spread.flatten(2), knots.flatten(0, 1))


def mix_by_ordinal(x: Tensor, ordinal: Tensor, matrices: Tensor) -> Tensor:
    """As :func:`mix`, but each slot takes the one matrix that its ordinal names."""
    if is_eager() and _is_worth_grouping(x, matrices, True):
        ones = x.new_ones(len(x), 1)
        return _like(_mix_in_groups(_signals(x), ordinal, ones, matrices), x)
    return _like(matmul(_signals(x), matrices.index_select(0, ordinal)), x)


def _signals(x: Tensor) -> Tensor:
    """Reshapes ``[S, ..., F]`` to ``[S, signals, F]``."""
    return x.unsqueeze(1) if x.dim() == 2 else x.flatten(1, -2)


def _like(out: Tensor, x: Tensor) -> Tensor:
    """Undoes :func:`_signals` on a result that was computed from ``x``."""
    return out.reshape(list(x.shape[:-1]) + [out.size(-1)])


@torch.jit.unused
def _is_worth_grouping(x: Tensor, knots: Tensor, is_free: bool) -> bool:
    work = _WORK_PER_FREE_GROUP if is_free else _WORK_PER_SPLINE_GROUP
    return len(x) > 2 * len(knots) and x.numel() * knots.size(2) > len(knots) * work


@torch.jit.unused
def _mix_in_groups(x: Tensor, first: Tensor, shares: Tensor, knots: Tensor) -> Tensor:
    """Multiplies ``[S, signals, in]`` by matrices that are sums of a few consecutive
    knots. Slot ``s`` takes ``shares[s, j]`` of the knot ``first[s] + j``.

    Slots with the same first knot form a group, which is multiplied by its own knots
    alone. The sizes of the groups depend on the data, so only eager code comes here.
    """
    order, sizes = as_constant(lambda f: (f.argsort(), f.bincount().tolist()), first)
    signals = x.index_select(0, order).split(sizes)
    matrices, width = knots.unbind(0), shares.size(1)
    parts = [
        _mix_all(group, own, torch.stack(matrices[j : j + width]))
        for j, (group, own) in enumerate(zip(signals, shares[order].split(sizes)))
    ]
    return torch.cat(parts).index_select(0, order.argsort())
