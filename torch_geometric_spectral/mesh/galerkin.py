"""Solves ``-div(a grad u) + c u = f`` in the span of a mesh's lowest modes.

This is Galerkin's method: with ``u = V û``, the equation becomes the small dense system
``(V' L_a V + c I) û = V' M f``, where ``L_a`` is the stiffness matrix with the
coefficient ``a``. Each cell adds a positive semi-definite term to ``L_a``, times its
own ``a > 0``. So the system is positive definite even where cotangent weights are
negative.

Each component's stiffness is divided by a low eigenvalue, so that ``c`` has no unit and
the solution is about as large as the source. With fixed vertices that is the lowest
eigenvalue. Without them the lowest is zero, and Weyl's law estimates the next one.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from ..basis.basis import Basis, BlockMatrix
from ..basis.cache import basis_cache, fingerprints
from ..basis.derivative import shared_values
from ..basis.layout import Layout
from ..basis.stored import StoredBasis
from ..tracing import as_constant, is_exporting, varies, without_autocast
from .eigenbasis import CheckedShape
from .elements import linear_elements
from .sizes import component_sizes
from .wiring import Corners, find_corners

# This many steps of Schulz's iteration invert a matrix whose trace is up to 10⁷ times
# its lowest eigenvalue, which is all that float32 can resolve.
_STEPS = 28


class GalerkinSpace(NamedTuple):
    """The modes of a mesh or a batch, ready for any coefficient."""

    vectors: BlockMatrix
    duals: BlockMatrix  # M V, if the mass is not diagonal, and otherwise V.
    mass: Tensor  # [N, 1]: the diagonal of M, or a single 1 if the duals hold M.
    corners: Corners
    # [G, width, k]: each corner's row of its cell's stiffness matrix, times the modes.
    flux: Tensor

    def solve(self, log_a: Tensor, c: Tensor, f: Tensor) -> Tensor:
        """Solves ``H`` equations, each for ``F`` sources. ``log_a`` is ``[N, H]``,
        ``c`` is ``[H]``, and ``f`` and the result are ``[N, H, F]``."""
        dtype = self.flux.dtype
        with without_autocast(f):
            stiffness = self._stiffness(log_a.to(dtype))
            load = self.duals.transposed_times(f.flatten(1).to(dtype) * self.mass)
            load = load.unflatten(1, f.shape[1:])
            parts = [load[:0]]  # An empty mesh has no other part.
            for matrix, source in zip(*map(self._by_bucket, (stiffness, load))):
                size = matrix.size(2)
                eye = torch.eye(size, dtype=dtype, device=f.device)
                u = _solve(matrix[..., :size] + c[:, None, None] * eye, source)
                parts.append(u.transpose(1, 2).flatten(0, 1))
            u = torch.cat(parts).index_select(0, self.vectors.places)
            return self.vectors.times(u)

    def _stiffness(self, log_a: Tensor) -> Tensor:
        """Returns the rows ``[S, H, k]`` of ``V' L_a V``. A cell's coefficient is the
        geometric mean of those at its corners."""
        cell, vertex, corner = self.corners
        at_corners = log_a.index_select(0, cell.flatten()).unflatten(0, cell.shape)
        a = F.pad(at_corners.mean(0).exp(), (0, 0, 0, 1))
        a = a.index_select(0, corner.flatten() // len(cell)).unflatten(0, corner.shape)
        sums = (a.transpose(1, 2) @ self.flux).flatten(1)
        at_vertices = scatter(sums, vertex, 0, log_a.size(0))  # This is L_a V.
        rows = self.vectors.transposed_times(at_vertices)
        return rows.unflatten(1, [log_a.size(1), self.flux.size(2)])

    def _by_bucket(self, rows: Tensor) -> list[Tensor]:
        """Cuts ``[S, H, columns]`` into a ``[components, H, modes, columns]`` for the
        main component and for each bucket of the layout. The padding is zero."""
        main, _, _, places, buckets = self.vectors
        shapes = [(1, int(main.size(1))), *((c, m) for c, _, m in buckets)]
        sizes = [c * m for c, m in shapes]
        parts = scatter(rows, places, 0, sum(sizes)).split(sizes)
        return [
            part.unflatten(0, shape).transpose(1, 2)
            for part, shape in zip(parts, shapes)
            if shape[1] > 0
        ]


def galerkin_space(
    pos: Tensor,
    checked: CheckedShape,
    stored: StoredBasis,
    layout: Layout,
    dtype: torch.dtype,
) -> GalerkinSpace:
    """Prepares all modes of the basis. The systems are solved in at least float32."""
    dtype = torch.promote_types(dtype, torch.float32)
    corners = find_corners(checked, stored)
    if varies(pos, stored.vectors):
        flux = _flux(pos, corners, stored, dtype)
    else:  # The table takes longer than a solve, so the memory cache keeps it.
        modes = [[stored.vectors, stored.values, stored.mass]]
        name = as_constant(fingerprints, modes, pos.device)[0]
        make = partial(as_constant, _flux, pos, corners, stored, dtype)
        flux = basis_cache.remember('flux', (checked.name, name, dtype), make)

    basis = Basis(stored, layout, dtype)
    mass = flux.new_ones(1) if basis.mass is None else basis.mass
    return GalerkinSpace(basis.vectors, basis.duals, mass.unsqueeze(1), corners, flux)


def _flux(
    pos: Tensor, corners: Corners, stored: StoredBasis, dtype: torch.dtype
) -> Tensor:
    """Returns ``GalerkinSpace.flux``, divided by each component's low eigenvalue."""
    sizes, cell = component_sizes(stored), corners.cell
    lowest, estimate = shared_values(stored)[:, 0], sizes.wavenumber(1).square()
    scale = torch.where(sizes.is_held & (lowest > 0), lowest, estimate).to(dtype)
    size, hats = linear_elements(pos, cell, dtype)
    with without_autocast(pos):
        # The division comes last. A volume over an eigenvalue is the fifth power of a
        # length, which for a nanometre is too small for float32.
        stiffness = (size[:, None, None] * hats) @ hats.transpose(1, 2)
        stiffness = stiffness / scale[sizes.component[cell[0]], None, None]
        # A cell's matrix gives zero for a constant, so one corner's values can be
        # subtracted. That keeps the digits of smooth modes on small cells.
        rows = stored.vectors.to(dtype).index_select(0, cell.t().flatten())
        rows = rows.unflatten(0, hats.shape[:2])
        flux = stiffness @ (rows - rows[:, :1])
    flux = F.pad(flux.flatten(0, 1), (0, 0, 0, 1))
    return flux.index_select(0, corners.corner.flatten()).unflatten(
        0, corners.corner.shape
    )


def _solve(matrix: Tensor, source: Tensor) -> Tensor:
    """Solves a batch of positive definite systems."""
    if not is_exporting():  # This call checks nothing, and so does not wait for a GPU.
        return torch.linalg.solve_ex(matrix, source).result
    # ONNX cannot solve a system, so an export inverts the matrix by the iteration of
    # Schulz (1933). With a diagonal of ones, no eigenvalue exceeds the matrix's size.
    size = int(matrix.size(-1))
    eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    scale = (matrix * eye).sum(-1, keepdim=True).rsqrt()
    matrix, inverse = scale * matrix * scale.transpose(-1, -2), eye / size
    for _ in range(_STEPS):
        inverse = 2 * inverse - inverse @ (matrix @ inverse)
    return scale * (inverse @ (scale * source))
