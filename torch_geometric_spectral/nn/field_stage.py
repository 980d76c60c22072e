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
from ..basis.stored import BasisDict, StoredBasis, read_basis
from ..basis.verify import ANY_GRAPH, check_half
from ..filters import Modes, eigenvalue_spline
from ..hierarchy.level import Level
from ..laplacians.laplacian import Kind
from ..lookup.find import AnyBasis, find_basis, get_basis
from ..lookup.onnx import share_matrices
from ..lookup.request import Request
from ..mesh.edges import MeshEdges
from ..mesh.galerkin import GalerkinSpace
from ..mesh.padded import PaddedBasis, Rows, padded_basis
from ..mesh.sizes import Sizes
from ..tracing import is_eager, varies
from .field_data import Found, Needs, read_field_data

NUM_MODES = 64  # By default, a shape's filters fade out around this many modes.
# The slopes of smooth fields are far smaller than those of a mode at the scale. This
# gain brings them into the range in which tanh bends.
_SLOPE_GAIN = 4.0


class _NodesLast(NamedTuple):
    """Gives any basis the methods of ``PaddedBasis``, with no padding."""

    basis: AnyBasis
    mass: Any  # [N], or ``None`` if the modes have no gradients.

    def analyse(self, x: Tensor) -> Tensor:
        return self.basis.analyse(x)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesise(coefficients)

    def gradient(self, coefficients: Tensor) -> Tensor:
        """The modes of a graph or a matrix have no gradients, so the root of the
        Laplacian stands in, with one axis in place of three."""
        if self.mass is None:
            return self.synthesise(coefficients).permute(1, 2, 0).unsqueeze(0)
        return self.basis.gradient(coefficients).permute(1, 2, 3, 0)

    def transposed_gradient(self, field: Tensor) -> Tensor:
        return self.basis.transposed_gradient(field.permute(3, 0, 1, 2))


class _Factors(NamedTuple):
    """A factor ``[S, 1, 1]`` for each product of ``Stage``, which takes out the unit of
    length. The first two also fade out the modes beyond the scale."""

    analyse: Tensor
    convergence: Tensor
    synthesise: Tensor
    gradient: Tensor


class Stage(NamedTuple):
    """One level as the blocks see it. Its fields are ``[N, B, F]``, in the order of
    ``rows``. Its vector fields are ``[3, B, F, N]``."""

    basis: PaddedBasis | _NodesLast
    rows: Rows
    modes: Modes  # In place of eigenvalues λ, these hold sqrt(λ / scale).
    design: Tensor  # [S, Q]: the design matrix of the splines, which all blocks share.
    factors: _Factors
    edges: Optional[MeshEdges]  # Their weights are without dimension.
    space: Optional[GalerkinSpace]

    def analyse(self, x: Tensor) -> Tensor:
        return self.basis.analyse(x) * self.factors.analyse

    def synthesise(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesise(coefficients * self.factors.synthesise)

    def gradient(self, coefficients: Tensor) -> Tensor:
        return self.basis.gradient(coefficients * self.factors.gradient)

    def convergence(self, flux: Tensor) -> Tensor:
        """Returns the coefficients of minus the divergence of a vector field."""
        out = self.basis.transposed_gradient(flux * self.basis.mass)
        return out * self.factors.convergence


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
        if is_eager() and not needs.is_export and _is_constant_shape(stored):
            stored.check_signal(len(stored.vectors), device)
            if needs.dtype == torch.float16:
                check_half(stored)
            padded = padded_basis(stored, needs.dtype, gradients=True)
            parts = padded, padded.rows, padded.modes
        else:
            parts = _unpadded(basis, needs, shape, device)
        stages.append(_stage(*parts, stored, found, needs, i))
    return Plan(stages, found.levels, found.extend)


def _is_constant_shape(stored: StoredBasis) -> bool:
    """Whether the basis is that of whole shapes, with no derivative taken by it."""
    is_whole = stored.gradients is not None and not stored.is_view
    return is_whole and not varies(stored.values, stored.cutoff, stored.distances)


def _unpadded(
    basis: BasisDict, needs: Needs, shape: tuple, device: torch.device
) -> tuple[Any, Rows, Modes]:
    """Finds the modes as a layer does. That also serves graphs, views, shape gradients
    and recorded code."""
    stored = read_basis(basis)
    (n, k), has_gradients = stored.vectors.shape, stored.gradients is not None
    request = Request(k, ANY_GRAPH, needs.dtype, 0, shape[2], False, has_gradients)
    like = torch.empty((), device=device).expand(n, *shape[1:])
    if needs.is_export:
        eigenbasis: AnyBasis = share_matrices(find_basis(like, None, basis, request))
    else:
        eigenbasis = get_basis(like, None, basis, request)
    mass = None
    if has_gradients and stored.mass is not None:
        mass = stored.mass.to(needs.dtype)
    return _NodesLast(eigenbasis, mass), Rows(), eigenbasis.modes


def _stage(
    basis: PaddedBasis | _NodesLast,
    rows: Rows,
    modes: Modes,
    stored: StoredBasis,
    found: Found,
    needs: Needs,
    i: int,
) -> Stage:
    sizes, dtype = found.sizes[i], needs.dtype
    owner, given = modes.slot // stored.vectors.size(1), needs.wavenumber[i]
    # The splines take the root of the eigenvalue, which is a wavenumber. Knots that are
    # evenly spaced in the eigenvalue could not tell the lowest modes apart.
    value, top = modes.value.sqrt(), modes.band_top.sqrt()
    measured = sizes if found.is_measured else None
    unit = _derived_wavenumber(modes, owner, stored, measured, needs.num_modes).to(top)
    unit = torch.where(given > 0, given.to(top), unit.masked_fill(unit == 0, 1))
    modes = modes._replace(value=value / unit, band_top=top / unit)

    slope = _SLOPE_GAIN * (modes.value if stored.gradients is None else 1 / unit)
    root = sizes.size.sqrt().to(top)[owner]
    taper = 1 / (1 + modes.value**8) / root
    stacked = torch.stack([taper, taper * slope, root, root * slope])
    factors = _Factors(*stacked.to(dtype)[..., None, None].unbind(0))
    design = eigenvalue_spline(modes, needs.num_knots, 1.0).to(dtype)

    if (edges := found.edges[i]) is not None:
        own = sizes.wavenumber(needs.num_modes or NUM_MODES)
        own = torch.where(given > 0, given.to(own), own)[sizes.component]
        edges = edges._replace(weight=edges.in_units(own).to(dtype)).in_order(rows)
    space = found.space if i == 0 else None
    if space is not None and rows.node is not None:
        space = space.for_padded_rows()
    return Stage(basis, rows, modes, design, factors, edges, space)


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
