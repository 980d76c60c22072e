"""Prepares each level of a call of ``SpectralUNet`` for the blocks.

The blocks never see a unit of length. Eigenvalues are divided by a *scale*, and Fourier
coefficients by the root of their component's size. So a mesh in metres and one in
millimetres give the blocks the same numbers, which are also small enough for float16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stamp import FLAG_SHIFT
from ..basis.stored import StoredBasis, read_basis
from ..basis.verify import ANY_GRAPH
from ..filters import Modes
from ..hierarchy.level import Level
from ..laplacians.laplacian import Kind
from ..lookup.find import AnyBasis, find_basis, get_basis
from ..lookup.onnx import share_matrices
from ..lookup.request import Request
from ..mesh.edges import MeshEdges
from ..mesh.galerkin import GalerkinSpace
from ..mesh.sizes import Sizes
from .field_data import Found, Needs, read_field_data

NUM_MODES = 64  # By default, a shape's filters fade out around this many modes.
# The slopes of smooth fields are far smaller than those of a mode at the scale. This
# gain brings them into the range in which tanh bends.
_SLOPE_GAIN = 4.0


class Stage(NamedTuple):
    """One level as the blocks see it. Its fields are ``[N, B, F]``."""

    basis: AnyBasis
    modes: Modes  # In place of eigenvalues λ, these hold sqrt(λ / scale).
    taper: Tensor  # [S, 1, 1]: the factor that fades out the modes beyond the scale.
    root: Tensor  # [S, 1, 1]: the root of the size of each mode's component.
    slope: Tensor  # [S, 1, 1]: the factor that takes the unit out of a gradient.
    mass: Optional[Tensor]  # [N, 1, 1, 1], if the modes have gradients.
    edges: Optional[MeshEdges]  # Their weights are without dimension.
    space: Optional[GalerkinSpace]

    def analyse(self, x: Tensor) -> Tensor:
        return self.basis.analyse(x) / self.root

    def synthesise(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesise(coefficients * self.root)

    def gradient(self, coefficients: Tensor) -> Tensor:
        """Returns the gradients ``[N, 3, B, F]``. The modes of a graph or a matrix have
        none, so the root of the Laplacian stands in, as ``[N, 1, B, F]``."""
        scaled = coefficients * (self.root * self.slope)
        if self.mass is None:
            return self.basis.synthesise(scaled).unsqueeze(1)
        return self.basis.gradient(scaled)

    def convergence(self, flux: Tensor) -> Tensor:
        """Returns the coefficients of minus the divergence of ``[N, 3, B, F]``."""
        assert self.mass is not None
        out = self.basis.transposed_gradient(flux * self.mass)
        return out * (self.slope / self.root)


class Plan(NamedTuple):
    """All that one call of the network needs beside its input."""

    stages: list[Stage]  # The first is that of the given nodes.
    levels: list[Level]
    extend: Optional[Callable[[Tensor], Tensor]]  # This is ``Found.extend``.


def make_plan(data: Data, needs: Needs, shape: tuple, device: torch.device) -> Plan:
    """Prepares a call whose hidden fields have this ``shape``."""
    found, stages = read_field_data(data, needs, shape[0], device), []
    bases: list[Any] = [data.eigenbasis, *(level.basis for level in found.levels)]
    for i, basis in enumerate(bases):
        stored = read_basis(basis)
        (n, k), has_gradients = stored.vectors.shape, stored.gradients is not None
        request = Request(k, ANY_GRAPH, needs.dtype, 0, shape[2], False, has_gradients)
        like = torch.empty((), device=device).expand(n, *shape[1:])
        if needs.is_export:
            eigenbasis: AnyBasis = share_matrices(
                find_basis(like, None, basis, request)
            )
        else:
            eigenbasis = get_basis(like, None, basis, request)
        stages.append(_stage(eigenbasis, stored, found, needs, i))
    return Plan(stages, found.levels, found.extend)


def _stage(
    basis: AnyBasis, stored: StoredBasis, found: Found, needs: Needs, i: int
) -> Stage:
    modes, sizes, dtype = basis.modes, found.sizes[i], needs.dtype
    owner, given = modes.slot // stored.vectors.size(1), needs.wavenumber[i]
    # The splines take the root of the eigenvalue, which is a wavenumber. Knots that are
    # evenly spaced in the eigenvalue could not tell the lowest modes apart.
    value, top = modes.value.sqrt(), modes.band_top.sqrt()
    measured = sizes if found.is_measured else None
    unit = _derived_wavenumber(modes, owner, stored, measured, needs.num_modes).to(top)
    unit = torch.where(given > 0, given.to(top), unit.masked_fill(unit == 0, 1))
    modes = modes._replace(value=value / unit, band_top=top / unit)

    slope = _SLOPE_GAIN * (modes.value if stored.gradients is None else 1 / unit)
    factors = 1 / (1 + modes.value**8), sizes.size.sqrt()[owner], slope
    taper, root, slope = (t.to(dtype).view(-1, 1, 1) for t in factors)
    mass = None
    if stored.gradients is not None and stored.mass is not None:
        mass = stored.mass.to(dtype).view(-1, 1, 1, 1)

    if (edges := found.edges[i]) is not None:
        own = sizes.wavenumber(needs.num_modes or NUM_MODES)
        own = torch.where(given > 0, given.to(own), own)[sizes.component]
        edges = edges._replace(weight=edges.in_units(own).to(dtype))
    return Stage(basis, modes, taper, root, slope, mass, edges, found.space)


def _derived_wavenumber(
    modes: Modes,
    owner: Tensor,
    stored: StoredBasis,
    sizes: Optional[Sizes],
    num_modes: Optional[int],
) -> Tensor:
    """Returns for each mode the root of its component's own scale. ``owner`` has the
    modes' components."""
    count = num_modes or NUM_MODES
    if stored.gradients is not None and sizes is not None:
        # Fixed vertices raise all eigenvalues, in a narrow channel far beyond what
        # Weyl's law expects. So the law counts from the lowest eigenvalue.
        lowest = modes.value.new_full(sizes.size.shape, torch.inf)
        lowest = lowest.scatter_reduce(0, owner, modes.value, 'amin')[owner]
        return (sizes.wavenumber(count).square()[owner] + lowest).sqrt()
    # Without a known area or volume, as for a matrix, we take the eigenvalue of that
    # mode. If fewer were kept, we assume that the eigenvalues grow as on a surface.
    kept, column = stored.count[owner], min(count, stored.values.size(1) - 1)
    growth = torch.where(modes.truncated, count / kept, 1)
    scale = torch.where(
        kept > count, stored.values[owner, column], growth * modes.band_top
    )
    if num_modes is None and stored.gradients is None:
        # A graph is never refined, so its whole band is used.
        is_matrix = stored.stamp[0, 3] % (1 << FLAG_SHIFT) == int(Kind.MATRIX)
        scale = torch.where(is_matrix, scale, modes.band_top)
    return scale.sqrt()
