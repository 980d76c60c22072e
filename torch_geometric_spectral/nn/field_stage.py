"""Checks the ``Data`` of a call of ``SpectralUNet``, and prepares each of its levels.

The blocks never see a unit of length. Eigenvalues are divided by a *scale*, and Fourier
coefficients by the root of their component's size. So a mesh in metres and one in
millimetres give the blocks the same numbers, which are also small enough for float16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stamp import FLAG_SHIFT
from ..basis.stored import StoredBasis, read_basis
from ..basis.verify import ANY_GRAPH, check_edges, check_stored
from ..filters import Modes
from ..hierarchy.level import Level, get_levels
from ..inputs.store import read_store
from ..laplacians.laplacian import Kind
from ..lookup.find import AnyBasis, find_basis, get_basis
from ..lookup.onnx import share_matrices
from ..lookup.request import Request
from ..mesh.derivative import check_derivative
from ..mesh.edges import MeshEdges, mesh_edges
from ..mesh.eigenbasis import CheckedShape, check_shape
from ..mesh.extension import extend_fixed_rows
from ..mesh.galerkin import GalerkinSpace
from ..mesh.orientation import check_level_orientation, check_orientation
from ..mesh.sizes import Sizes, component_sizes
from ..mesh.wiring import require_cells
from ..tracing import as_constant, varies
from .fixed_data import read_stored
from .galerkin_conv import prepare_space

NUM_MODES = 64  # By default, a shape's filters fade out around this many modes.
# The slopes of smooth fields are far smaller than those of a mode at the scale. This
# gain brings them into the range in which tanh bends.
_SLOPE_GAIN = 4.0
# An export holds the harmonic extension as a dense matrix of at most so many entries.
_MAX_EXTENSION = 2**28


class Needs(NamedTuple):
    """What a network asks of its ``Data``. The options are those of the network."""

    depth: int
    num_modes: Optional[int]
    wavenumber: (
        Tensor  # [depth + 1]: the root of each level's scale, or 0 to derive it.
    )
    directional: bool
    local: bool
    medium: bool
    extends: bool  # Whether the values on fixed vertices are carried inside.
    dtype: torch.dtype
    is_export: bool  # Whether the plan will become constants of an exported program.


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
    # Replaces fields by the harmonic extension of their fixed rows, in each component
    # that has any. It is ``None`` if there is nothing to replace.
    extend: Optional[Callable[[Tensor], Tensor]]


class _Found(NamedTuple):
    """The part of a ``Plan`` that no compiler can follow."""

    levels: list[Level]
    sizes: list[Sizes]
    # Whether the sizes are known to be areas or volumes. The result of ``coarsen`` does
    # not record which of the two its masses are.
    is_measured: bool
    edges: list[Optional[MeshEdges]]
    space: Optional[GalerkinSpace]
    extend: Optional[Callable[[Tensor], Tensor]]


def make_plan(data: Data, needs: Needs, shape: tuple, device: torch.device) -> Plan:
    """Prepares a call whose hidden fields have this ``shape``."""
    found, stages = _find(data, needs, shape[0], device), []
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
    basis: AnyBasis, stored: StoredBasis, found: _Found, needs: Needs, i: int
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


@torch.compiler.disable(reason='It checks the data in Python.')
def _find(data: Data, needs: Needs, num_nodes: int, device: torch.device) -> _Found:
    stored = read_stored(data)
    stored.check_signal(num_nodes, device)
    checked = check_shape(data, stored)
    check_derivative(data, stored, needs.depth)
    _check_graph(data, stored)
    _check_options(stored, checked, needs)
    levels = as_constant(get_levels, data, needs.depth) if needs.depth > 0 else []
    if any(level.basis is None for level in levels):
        raise ValueError(
            "The hierarchy's levels have no modes. Give 'HierarchicalClusterPool' a "
            "'k', or for a mesh 'surface=True'."
        )

    sizes = [component_sizes(stored)]
    for level in levels:
        assert level.basis is not None
        sizes.append(component_sizes(coarse := read_basis(level.basis)))
        if coarse.gradients is not None:  # It has the shape's components, but no cells.
            sizes[-1] = sizes[-1]._replace(is_volume=sizes[0].is_volume)
            if needs.directional and level is levels[0]:
                check_level_orientation(stored, coarse, level.cluster)
        elif needs.directional or needs.local:
            raise ValueError(
                "'directional' and 'local' need levels that follow the shape. Give "
                "'HierarchicalClusterPool' surface=True."
            )

    edges: list[Optional[MeshEdges]] = [None] * len(sizes)
    if needs.local:
        checked = require_cells(checked, "'local=True'")
        pos = torch.as_tensor(data.pos, device=device)
        edges[0] = fine = mesh_edges(pos, checked, stored, needs.dtype)
        for i, level in enumerate(levels, 1):
            fine = fine.coarsened(level.cluster, level.edge_index, level.num_nodes)
            edges[i] = fine
    space = None
    if needs.medium:
        checked = require_cells(checked, "'medium=True'")
        space = prepare_space(data, checked, stored, needs.dtype)
    extend = _extension(data, stored, checked, sizes[0], needs)
    is_measured = stored.gradients is not None and stored.share is None
    return _Found(levels, sizes, is_measured, edges, space, extend)


def _check_graph(data: Data, stored: StoredBasis) -> None:
    """Checks a graph's basis against the edges in ``data``."""

    def check() -> Optional[Tensor]:
        edges, weight = None, None
        if stored.follows_edges:
            check_stored(stored)
            edges, weight, _ = read_store(data, stored.weight_name)
        check_edges(stored, edges, weight)
        return weight

    if stored.gradients is None and varies(as_constant(check)):
        raise ValueError(
            "The edge weights require grad, but 'SpectralUNet' gives them none. "
            "Detach them, or use 'SpectralBrunaNet'."
        )


def _check_options(
    stored: StoredBasis, checked: Optional[CheckedShape], needs: Needs
) -> None:
    if needs.directional and stored.gradients is None:
        raise ValueError(
            "'directional=True' needs slopes in space, which only the basis of "
            "'AddMeshEigenbasis' has. Leave the option out on a graph or a matrix."
        )
    if needs.directional and checked is not None:
        check_orientation(checked, stored)
    if stored.gradients is None or stored.origin is None:
        return
    # A view of some vertices knows neither the size of its shape nor the fixed ones.
    lacks_fixed = needs.extends and as_constant(bool, stored.values[:, 0].any())
    if lacks_fixed or not as_constant(bool, needs.wavenumber.all()):
        raise ValueError(
            "'SpectralUNet' takes its scale from the size of the whole shape, and "
            'carries values inside from all its fixed vertices, but the basis is a '
            'view of some vertices. Pass the whole shape. For a view, give '
            "'lambda_max', and leave 'dirichlet' out of the transform."
        )


def _extension(
    data: Data,
    stored: StoredBasis,
    checked: Optional[CheckedShape],
    sizes: Sizes,
    needs: Needs,
) -> Optional[Callable[[Tensor], Tensor]]:
    """Returns ``Plan.extend``."""
    if not needs.extends or (fixed := stored.fixed) is None:
        return None
    if checked is not None and not checked.remember('has fixed', stored, _has_fixed):
        return None
    extend = partial(extend_fixed_rows, data=data, stored=stored, checked=checked)
    if needs.is_export:
        extend = _as_matrix(extend, fixed, stored.vectors.dtype)
    is_held = sizes.is_held[sizes.component].view(-1, 1, 1)
    return lambda x: torch.where(is_held, extend(x), x)


def _has_fixed(_: Any, on_host: StoredBasis) -> bool:
    assert on_host.fixed is not None
    return bool(on_host.fixed.any())


def _as_matrix(
    extend: Callable[[Tensor], Tensor], fixed: Tensor, dtype: torch.dtype
) -> Any:
    """Returns the extension as a product with a dense matrix, which can be exported."""
    (rows,) = fixed.nonzero(as_tuple=True)
    if len(fixed) * len(rows) > _MAX_EXTENSION:
        raise ValueError(
            f'An export carries values inside from the fixed vertices by a dense '
            f'matrix, which here would have {len(fixed):,} x {len(rows):,} entries. '
            f'The limit is {_MAX_EXTENSION:,}. Use a model that was trained without '
            f"'dirichlet', with the walls as input masks."
        )
    ids = torch.arange(len(fixed), device=fixed.device).unsqueeze(1)
    matrix = torch.cat([extend((ids == some).to(dtype)) for some in rows.split(256)], 1)

    def multiply(x: Tensor) -> Tensor:
        return (matrix.to(x.dtype) @ x.index_select(0, rows).flatten(1)).view_as(x)

    return multiply
