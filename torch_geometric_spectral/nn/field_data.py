"""Checks the ``Data`` of a call of ``SpectralUNet``, and finds what its options need.

This is the part of a call that reads values in Python, which no compiler can follow.
``field_stage.py`` turns the result into what the blocks take.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stored import StoredBasis, read_basis
from ..basis.verify import check_edges, check_stored
from ..hierarchy.level import Level, get_levels
from ..inputs.store import read_store
from ..mesh.derivative import check_derivative
from ..mesh.distances import has_fixed
from ..mesh.edges import MeshEdges, mesh_edges
from ..mesh.eigenbasis import CheckedShape, check_shape
from ..mesh.extension import extend_fixed_rows
from ..mesh.galerkin import GalerkinSpace
from ..mesh.orientation import check_level_orientation, check_orientation
from ..mesh.sizes import Sizes, component_sizes
from ..mesh.wiring import require_cells
from ..tracing import as_constant, varies
from .galerkin_conv import prepare_space
from .whole_data import read_stored

# An export holds the harmonic extension as a dense matrix of at most so many entries.
_MAX_EXTENSION = 2**28


class Needs(NamedTuple):
    """What a network asks of its ``Data``. The options are those of the network."""

    depth: int
    num_knots: int
    num_modes: Optional[int]
    # [depth + 1]: the root of each level's scale, or 0 to derive it from the data.
    wavenumber: Tensor
    directional: bool
    local: bool
    medium: bool
    extends: bool  # Whether the values on fixed vertices are carried inside.
    dtype: torch.dtype
    is_export: bool  # Whether the plan will become constants of an exported program.


class Found(NamedTuple):
    """What was found in the data. Sizes and edges are listed from the finest level."""

    levels: list[Level]
    sizes: list[Sizes]
    # Whether the sizes are known to be areas or volumes. The result of ``coarsen`` does
    # not record which of the two its masses are.
    is_measured: bool
    edges: list[Optional[MeshEdges]]
    space: Optional[GalerkinSpace]
    # Replaces fields by the harmonic extension of their fixed rows, in each component
    # that has any. It is ``None`` if there is nothing to replace.
    extend: Optional[Callable[[Tensor], Tensor]]


@torch.compiler.disable(reason='It checks the data in Python.')
def read_field_data(
    data: Data, needs: Needs, num_nodes: int, device: torch.device
) -> Found:
    """Refuses data that does not fit the network or its input."""
    stored = read_stored(data)
    stored.check_signal(num_nodes, device)
    checked = check_shape(data, stored)
    check_derivative(data, stored, needs.depth)
    _check_graph(data, stored)
    _check_options(stored, checked, needs)
    levels = as_constant(get_levels, data, needs.depth)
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
                check_level_orientation(stored, coarse, level.cluster, sizes)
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
    return Found(levels, sizes, is_measured, edges, space, extend)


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
    """Returns ``Found.extend``."""
    if not needs.extends or (fixed := stored.fixed) is None:
        return None
    if checked is not None and not has_fixed(checked.distances):
        return None
    extend = partial(extend_fixed_rows, data=data, stored=stored, checked=checked)
    if needs.is_export:
        extend = _as_matrix(extend, fixed, stored.vectors.dtype)
    is_held = sizes.is_held[sizes.component].view(-1, 1, 1)
    return lambda x: torch.where(is_held, extend(x), x)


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
