"""Carries a signal's values on the fixed vertices into the interior of a shape.

Every mode is zero on a fixed vertex, so the Fourier transform ignores the values there.
Their harmonic extension is the classical cure, but it needs the stiffness matrix, and a
layer has only the basis. The basis does hold the modes' gradients, which do not vanish
at a fixed vertex. From these the extension is approximated in two steps:

1. Near the fixed vertices, each vertex gets a weighted mean of the nearby fixed values.
   The weights are the gradients of a narrow heat kernel. The mean is a *normalised
   convolution* (Knutsson and Westin 1993): it is the factor that best takes the
   filtered constant 1 to the filtered values.
2. Let heat flow from the fixed values into a cold shape, for a short time t. If u is
   their harmonic extension, the temperature is then ``(1 - exp(-t L)) u``. It is zero
   except in a thin layer, where it is about the temperature that fixed values of 1
   would give, times the mean of step 1. Inverting that filter gives u everywhere.
"""

from typing import Dict

import torch
from torch import Tensor

from ..basis.stored import StoredBasis, read_basis
from ..lookup.find import AnyBasis, get_basis
from ..lookup.request import Request


def may_have_fixed_vertices(stored: StoredBasis) -> bool:
    """Whether the basis is a shape's, unless it is known to have no fixed vertex. A
    traced program must serve any shape, and the ranks of a group must all agree."""
    if stored.gradients is None or stored.mass is None:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    # The lowest eigenvalue of a component without a fixed vertex is 0.
    return stored.group is not None or bool((stored.values[:, 0] > 0).any())


def extend_fixed_values(x: Tensor, basis: Dict[str, Tensor], k: int) -> Tensor:
    """Returns about the harmonic extension of ``x`` ``[..., N, F]`` from its fixed
    rows, by the ``k`` lowest modes of a shape. Those rows stay as they are, and so do
    constant signals and components without a fixed vertex."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    node_dim = x.dim() - 2  # The older ONNX exporter cannot move a negative dimension.
    signals, mass = x.movedim(node_dim, 0).to(dtype), read_basis(basis).mass
    assert mass is not None
    columns = signals.flatten(1)
    # The first signal to be analysed has one channel. A shape has no normalization.
    request = Request(k, None, dtype, 0, 1, False, True)
    eigenbasis = get_basis(columns, None, basis, request)
    out = _extend(columns, eigenbasis, mass.to(dtype).unsqueeze(1))
    return out.reshape(signals.shape).movedim(0, node_dim).to(x.dtype)


def _extend(x: Tensor, basis: AnyBasis, mass: Tensor) -> Tensor:
    """Takes the two steps for signals ``[N, F]``, with the mass as ``[N, 1]``."""
    top = basis.modes.band_top
    top = torch.where(top > 0, top, 1.0).unsqueeze(1)
    # Both steps take the narrowest kernels that the kept modes resolve: heat flow by
    # one explicit step, and by three. The step is short enough to spare the highest
    # mode, which may be the only one. Slopes are measured in units of sqrt(top).
    kernel = (1 - 0.9 * basis.modes.value.unsqueeze(1) / top).to(x.dtype)
    heat, unit = kernel**3, top.rsqrt().to(x.dtype)

    ones = x.new_ones(x.size(0), 1)
    cooled = heat * basis.analyse(ones)
    left = basis.synthesise(cooled)  # It is exactly 0 where all modes are.
    is_fixed, layer = left == 0, 1 - left
    # Each fixed vertex is a dipole along each axis. The dipoles of opposite walls may
    # cancel, so a fourth one points inwards. That one alone would not do, since a wall
    # in the interior or a single fixed vertex has no such direction.
    slope = basis.gradient(cooled * unit)
    inwards = slope * (slope.square().sum(1, keepdim=True) + 1e-2).rsqrt()
    axes = torch.eye(3, dtype=x.dtype, device=x.device).expand(x.size(0), 3, 3)
    dipoles = torch.cat([axes, inwards], dim=2) * (mass * is_fixed).unsqueeze(2)

    # A vertex's mass depends on how high its cells are, and a wall that is lined with
    # thin cells must count as much as any other. So each dipole is divided by the
    # strength of the field that all of them make at its place.
    gains = kernel * unit
    field = basis.gradient(gains * basis.transposed_gradient(dipoles) * unit)
    # The small terms here and below fade out a field that is mere rounding.
    dipoles = (
        dipoles * field.square().sum([1, 2], keepdim=True).clamp(min=1e-12).rsqrt()
    )

    x_and_1 = torch.cat([x, ones], dim=1)
    sources = dipoles.unsqueeze(3) * x_and_1[:, None, None]
    filtered = basis.synthesise(gains[:, None] * basis.transposed_gradient(sources))
    products = (filtered * filtered[:, :, -1:]).sum(1)
    mean = torch.where(is_fixed, x_and_1, products / (products[:, -1:] + 1e-3))

    profile = layer * mean
    inverse = heat / (1 - heat).clamp(min=1e-6)
    extended = profile + basis.synthesise(inverse * basis.analyse(profile))
    # Dividing by the extension of 1 makes constants exact. Where that extension is
    # nearly 0, the fixed values do not reach, and the signal stays as it was.
    extended = extended / extended[:, -1:].clamp(min=0.1)
    return extended[:, :-1] + (1 - extended[:, -1:]) * x
