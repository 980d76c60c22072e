"""Turns the gradient to a filter's output into the gradient to its Laplacian ``L``.

The forward pass has the kept eigenvectors ``v_j`` in the columns of ``V``, and computes

    c = V' x,    A_j = c_j g(λ_j),    out = V A.

Here ``c_j`` and ``A_j`` are rows, and the gain ``g`` is a matrix from input channels to
output channels. The gain may depend on the band's top too. The backward pass gets
``y``, the gradient to ``out``, and takes four steps.

1. The gradient to ``A`` is ``G = V' y``, and that to ``c`` has the rows
   ``B_j = G_j g(λ_j)'``. Autograd gives these, and the derivatives by the eigenvalues.
2. ``V`` occurs twice in the forward pass, so the gradient to ``v_j`` has two terms:
   ``r_j = y A_j' + x B_j'``.
3. First-order perturbation theory says how the modes follow a change ``dL``:

       dλ_j = v_j' dL v_j,    dv_j = Σ_(i ≠ j) v_i (v_i' dL v_j) / (λ_j - λ_i).

   So the gradient to ``L`` is ``Σ_j z_j v_j'``. The vector ``z_j`` holds the gradient
   to ``λ_j`` along ``v_j``, and ``v_i' r_j / (λ_j - λ_i)`` along each other ``v_i``.
4. That quotient is computed in three ways, depending on ``i``:

   - If ``v_i`` is kept too, the quotient would divide by zero at a tie. But ``dL`` is
     symmetric, so only the mean of the terms (i, j) and (j, i) counts. That mean holds
     ``(g(λ_j) - g(λ_i)) / (λ_j - λ_i)``, the *divided difference* of the gains, which
     at a tie becomes their derivative (Daleckii and Krein 1965).
   - If ``v_i`` is dropped but was solved for, the quotient is used as it stands.
   - For all other dropped modes together it is ``(λ_j - L)^-1 r_j``, restricted to
     those modes. ``resolvent.py`` solves for that.

``weights.py`` then takes the gradient from ``L`` to the edge weights.
"""

from dataclasses import dataclass
from typing import NamedTuple, Optional, Protocol

import numpy as np
import torch
from torch import Tensor

from ..filters import Modes
from ..solve.blocks import float32_keeps_digits
from ..solve.ties import TIE
from .eigenpairs import Decomposition, Eigenpairs
from .resolvent import solve_above_band
from .weights import WeightGradient

# The gradient to L is held as a product ``left @ right.T``. ``WeightGradient`` gets
# this many columns of these two factors at a time, which bounds the memory.
_COLUMNS = 128


class DroppedFilter(Protocol):
    """A symmetric filter ``P p(L) P`` of the dropped modes, as ``whole_spectrum`` makes
    it. ``p`` is a polynomial, and the projection ``P`` removes the kept modes."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def add_gradient(self, x: Tensor, grad: Tensor, total: WeightGradient) -> None:
        """Adds to ``total`` the gradient of ``<grad, self(x)>`` with respect to ``L``,
        with ``P`` held fixed."""


@dataclass
class Call:
    """What the backward pass needs of one forward pass."""

    x: Tensor  # The signal, with its nodes first.
    solved: Decomposition
    coefficients: Tensor  # This is c.
    modes: Modes  # Its eigenvalues and its band's tops require grad.
    result: Tensor  # This is A, which autograd has recorded from c and the modes.
    dropped: Optional[DroppedFilter]  # The output may have this further term.


class Linearisation(NamedTuple):
    """The results of step 1, with one row for each mode. The three matrices each join
    two blocks of columns, so that one product of rows gives a sum of two terms:
    ``arguments[i] @ results[j] = G_i A_j' + c_i B_j' = v_i' r_j``."""

    value: np.ndarray  # The eigenvalues.
    arguments: np.ndarray  # The columns of G, and then those of c.
    results: np.ndarray  # The columns of A, and then those of B.
    slopes: np.ndarray  # The derivative of each row of ``results`` by its eigenvalue.
    by_top: np.ndarray  # Each mode's contribution to the gradient to the band's top.


def weight_gradient(call: Call, grad: Tensor) -> np.ndarray:
    """Returns the gradient to the edge weights, given ``y`` as ``grad``."""
    x, solved, modes = call.x, call.solved, call.modes
    response = _linearise(call, solved.basis.analyse(grad))
    total = WeightGradient(solved.graph, x.device)

    # Step 2: r_j = [y, x] [A_j, B_j]', which is 'signals' times row j of 'factors'.
    signals, factors = [grad, x], response.results
    if call.dropped is not None:
        call.dropped.add_gradient(x, grad, total)
        # That filter F depends on the kept modes too, through P = I - V V'. This adds
        # the terms -(F x) G_j' - (F y) c_j' to r_j.
        signals += [-call.dropped(x), -call.dropped(grad)]
        factors = np.hstack([factors, response.arguments])
    dtype = torch.promote_types(x.dtype, torch.float32)
    on_nodes = torch.cat([s.flatten(1) for s in signals], dim=1).to(dtype).cpu().numpy()
    factors = factors.astype(on_nodes.dtype)

    rounding = max(torch.finfo(t.dtype).eps for t in (x, modes.value))
    if x.dtype == torch.float32 and not float32_keeps_digits(x.device):
        rounding = torch.finfo(torch.float16).eps  # TF32 has the digits of float16.

    # Steps 3 and 4, for one component at a time. 'own' lists its rows of 'response'.
    slot, products = modes.slot.cpu().numpy(), []
    for pairs in (pairs for pairs in solved.components if pairs.num_kept > 0):
        label, nodes, _ = pairs.component
        own = slot.searchsorted(label * solved.k) + np.arange(pairs.num_kept)
        own_rows = Linearisation(*(field[own] for field in response))
        by_vector = on_nodes[nodes] @ factors[own].T
        pair = _component_gradient(pairs, own_rows, by_vector, rounding, x.device)
        products.append((nodes, pair))

    # No edge joins two components, so their factors can share columns.
    width = max((pair.shape[2] for _, pair in products), default=0)
    for first in range(0, width, _COLUMNS):
        both = np.zeros((2, len(x), min(_COLUMNS, width - first)))
        for nodes, pair in products:
            columns = pair[..., first : first + _COLUMNS]
            both[:, nodes, : columns.shape[2]] = columns
        total.add(*torch.from_numpy(both))
    return total.total()


def _linearise(call: Call, grad: Tensor) -> Linearisation:
    """Takes step 1, given ``G`` as ``grad``."""
    coefficients, modes, result = call.coefficients, call.modes, call.result
    with torch.enable_grad():
        grad = grad.detach().requires_grad_()
        inputs = coefficients, modes.value, modes.band_top
        # 'adjoint' is B. 'by_value' is the gradient to each λ_j, which can be written
        # both as G_j (dA_j/dλ_j)' and as c_j (dB_j/dλ_j)'.
        adjoint, by_value, by_top = torch.autograd.grad(
            result, inputs, grad, create_graph=True, materialize_grads=True
        )
        # So differentiating 'by_value' by G gives dA/dλ, and by c gives dB/dλ.
        slopes = torch.autograd.grad(
            by_value.sum(),
            (grad, coefficients),
            retain_graph=True,
            materialize_grads=True,
        )

    def host(*parts: Tensor) -> np.ndarray:
        """Joins tensors side by side, as one array in float64."""
        flat = [part.detach().flatten(1) for part in parts]
        return torch.cat(flat, dim=1).cpu().double().numpy()

    value, top = host(modes.value[:, None], by_top[:, None]).T
    slope = host(*slopes)
    # The eigenvalue 0 stays 0 whatever the weights are. So its slope does not matter,
    # and may be infinite, as that of a square root is.
    slope[(value == 0) & ~np.isfinite(slope).all(1)] = 0
    return Linearisation(
        value, host(grad, coefficients), host(result, adjoint), slope, top
    )


def _component_gradient(
    pairs: Eigenpairs,
    response: Linearisation,
    by_vector: np.ndarray,
    rounding: float,
    device: torch.device,
) -> np.ndarray:
    """Returns one component's gradient to ``L``. The result stacks two matrices,
    ``left`` and ``right``, and the gradient is ``left @ right.T``.

    The columns of ``by_vector`` are the ``r_j``. ``rounding`` is the relative rounding
    error of the gains.
    """
    kept = pairs.kept()
    top = kept.cutoff or kept.values[-1]
    # The columns of ``left`` are the z_j, from the cases of step 4.
    within = _divided_differences(response, top, rounding).astype(kept.vectors.dtype)
    left = kept.vectors @ within + above_band(pairs, by_vector, device)
    copies, share = top_modes(pairs, float(response.by_top.sum()))
    return np.block([[[left, share * copies]], [[kept.vectors, copies]]])


def above_band(
    pairs: Eigenpairs, by_vector: np.ndarray, device: torch.device
) -> np.ndarray:
    """Returns the parts of the ``z_j`` along all dropped modes, given the ``r_j`` in
    the columns of ``by_vector``."""
    _, problem, (values, vectors, cutoff), count = pairs
    spare = vectors[:, count:]
    quotients = (spare.T @ by_vector) / (values[:count] - values[count:, None])
    out = spare @ quotients.astype(vectors.dtype)
    if cutoff:
        out += solve_above_band(
            problem, values[:count], vectors, cutoff, by_vector, device
        )
    return out


def top_modes(pairs: Eigenpairs, by_top: float) -> tuple[np.ndarray, float]:
    """Returns the modes of the band's top, and each one's share of its gradient.

    The top is an eigenvalue too, and adds its gradient times ``v v'``. A repeated
    eigenvalue has no derivative, so we take that of the mean of its copies.
    """
    values, vectors, _ = pairs.known
    top = pairs.kept().cutoff or values[-1]
    copies = vectors[:, (np.abs(values - top) <= TIE * top) & (by_top != 0)]
    return copies, by_top / max(copies.shape[1], 1)


def _divided_differences(
    response: Linearisation, top: float, rounding: float
) -> np.ndarray:
    """Returns the symmetric matrix of the ``z_j``'s coordinates along the kept modes.

    With ``overlap[i, j] = v_i' r_j``, its entry (i, j) is

        (overlap[i, j] - overlap[j, i]) / (2 (λ_j - λ_i)).

    For tied modes, and on the diagonal, it is the limit of that for a vanishing gap.
    """
    value, arguments = response.value, response.arguments
    overlap, slope = arguments @ response.results.T, arguments @ response.slopes.T
    rise, gap = overlap - overlap.T, value - value[:, None]
    # For each pair we choose between the quotient and its limit. The quotient's error
    # is the rounding divided by the gap, and the limit's error grows with the square of
    # the gap. So the limit is better for gaps below about the cube root of the
    # rounding. But if the numerator 'rise' is large over such a gap, the response has a
    # step there, which only the quotient sees. Equal eigenvalues always get the limit.
    small, size, distance = rounding ** (1 / 3) / 5, np.abs(overlap), np.abs(gap)
    tied = (distance <= small * top) & (np.abs(rise) <= small**0.5 * (size + size.T))
    tied |= distance <= TIE * value
    return np.where(tied, (slope + slope.T) / 4, rise / np.where(tied, 1, 2 * gap))
