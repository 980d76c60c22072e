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

from ..basis.cache import basis_cache, fingerprints
from ..basis.derivative import shared_values
from ..basis.stored import StoredBasis
from ..tracing import as_constant, is_exporting, varies, without_autocast
from .eigenbasis import CheckedShape
from .elements import linear_elements
from .padded import PaddedBasis, Rows, join, padded_basis
from .sizes import component_sizes
from .wiring import Corners, find_corners

# This many steps of Schulz's iteration invert a matrix whose trace is up to 10⁷ times
# its lowest eigenvalue, which is all that float32 can resolve.
_STEPS = 28


class GalerkinSpace(NamedTuple):
    """The modes of a mesh or a batch, ready for any coefficient."""

    basis: PaddedBasis
    # The order that the basis needs. It is empty if the signals come in that order.
    rows: Rows
    # The next three fields describe the mesh's ``Corners``, with each vertex named by
    # its padded row.
    cell: Tensor  # [corners, T]
    vertex: Tensor  # [G]
    around: Tensor  # [G, width]: each corner's cell. Spare places name one more cell.
    # [G, width, k]: each corner's row of its cell's stiffness matrix, times the modes.
    flux: Tensor

    def for_padded_rows(self) -> 'GalerkinSpace':
        """Returns the space for a caller that pads its signals itself."""
        return self._replace(rows=Rows())

    def solve(self, log_a: Tensor, c: Tensor, f: Tensor) -> Tensor:
        """Solves ``H`` equations, each for ``F`` sources. ``log_a`` is ``[N, H]``,
        ``c`` is ``[H]``, and ``f`` and the result are ``[N, H, F]``."""
        basis, (heads, sources), parts = self.basis, f.shape[1:], []
        with without_autocast(f):
            applied = self._apply(self.rows.pad(log_a).to(self.flux.dtype))
            pairs = zip(basis.by_rows(applied), basis.by_rows(self.rows.pad(f)))
            for ((vectors, duals, _), columns), (_, source) in pairs:
                m, k = int(vectors.size(2)), self.flux.size(2)
                # Both are [components, H, modes, columns]. A padded mode has only c.
                stiffness = (vectors.mT @ columns).unflatten(2, [heads, k])[..., :m]
                load = (duals.mT @ source).unflatten(2, [heads, sources])
                shift = c[:, None, None] * torch.eye(m, dtype=c.dtype, device=c.device)
                u = _solve(stiffness.transpose(1, 2) + shift, load.transpose(1, 2))
                parts.append(vectors @ u.transpose(1, 2).flatten(2))
        return self.rows.unpad(join(parts, f))

    def _apply(self, log_a: Tensor) -> Tensor:
        """Returns ``L_a V`` as ``[padded rows, H * k]``. A cell's coefficient is the
        geometric mean of those at its corners."""
        cell, vertex, around = self.cell, self.vertex, self.around
        at_corners = log_a.index_select(0, cell.flatten()).unflatten(0, cell.shape)
        a = F.pad(at_corners.mean(0).exp(), (0, 0, 0, 1))
        a = a.index_select(0, around.flatten()).unflatten(0, around.shape)
        sums = (a.transpose(1, 2) @ self.flux).flatten(1)
        return scatter(sums, vertex, 0, log_a.size(0))


def galerkin_space(
    pos: Tensor,
    checked: CheckedShape,
    stored: StoredBasis,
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

    basis = padded_basis(stored, dtype)
    cell, vertex = map(basis.rows.of, corners[:2])
    around = corners.corner // len(cell)
    return GalerkinSpace(basis, basis.rows, cell, vertex, around, flux)


def _flux(
    pos: Tensor, corners: Corners, stored: StoredBasis, dtype: torch.dtype
) -> Tensor:
    """Returns ``GalerkinSpace.flux``, divided by each component's low eigenvalue."""
    sizes, cell = component_sizes(stored), corners.cell
    lowest, estimate = shared_values(stored)[:, 0], sizes.wavenumber(1).square()
    scale = torch.where(sizes.is_held & (lowest > 0), lowest, estimate).to(dtype)
    size, hats = linear_elements(pos, cell, dtype)
    hats = hats.permute(2, 1, 0).contiguous()  # With the cells last, it is vectorised.
    # A cell's matrix gives zero for a constant, so the first corner's values can be
    # subtracted, and its column left out. That keeps the digits of smooth modes on
    # small cells.
    stiffness = ((size * hats)[:, 1:, None] * hats[:, None]).sum(0)
    # The division comes last. A volume over an eigenvalue is the fifth power of a
    # length, which for a nanometre is too small for float32.
    stiffness = stiffness / scale[sizes.component].index_select(0, cell[0])
    columns = stiffness.transpose(1, 2).contiguous().unsqueeze(3)
    vectors = stored.vectors.to(dtype)
    first, *others = (vectors.index_select(0, ids) for ids in cell)
    flux = columns[0] * (others[0] - first).unsqueeze(1)
    for column, rows in zip(columns[1:], others[1:]):
        flux.addcmul_(column, (rows - first).unsqueeze(1))
    # The spare places may read any corner, since their coefficient is zero.
    places = corners.corner.flatten().clamp(max=cell.numel() - 1)
    return flux.flatten(0, 1).index_select(0, places).unflatten(0, corners.corner.shape)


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
