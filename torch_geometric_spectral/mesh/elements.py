"""The linear finite elements of a mesh in plain torch, differentiable in the positions.

``cells.py`` measures the same cells in NumPy, once for each basis, and explains the
terms. This file is for code that runs in every step of training. It stays on the device
of the positions, never waits for that device, and checks nothing.
"""

from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .cells import FLAT, SLIVER, SLIVER_IN_A_VOLUME


class Elements(NamedTuple):
    """The geometry of each cell. Both fields are zero on a flat cell."""

    size: Tensor  # [T]: the area or the volume.
    hats: Tensor  # [T, corners, D]: the gradient of each corner's hat function.


def linear_elements(
    pos: Tensor,
    cell: Tensor,
    dtype: Optional[torch.dtype] = None,
    solid: Optional[Tensor] = None,
) -> Elements:
    """Measures the triangles or tetrahedra ``cell`` ``[3 or 4, T]`` at the positions
    ``pos`` ``[N, D]``. The result has the given dtype, and by default that of ``pos``,
    but at least float32. ``solid`` may say which cells count as not flat.

    The arithmetic is in float64, which autocast leaves alone. In float32, thin cells
    would lose their digits, and the powers of a length could overflow.
    """
    dtype = dtype or torch.promote_types(pos.dtype, torch.float32)
    corners, width = cell.size(0), pos.size(1)
    wide = pos.float() if pos.device.type == 'mps' else pos.double()  # MPS lacks it.
    # The cells come last, in [D, corners, T], so that every operation is vectorised.
    corner = wide.t().index_select(1, cell.flatten()).unflatten(1, cell.shape)
    # 'across' is the gradient of each hat function, times the determinant.
    if corners == 3:
        side = corner.roll(1, 1) - corner.roll(-1, 1)  # It lies opposite each corner.
        if width == 2:
            across = torch.stack([-side[1], side[0]])
        else:
            normal = _cross(side[:, :1], side[:, 1:2])
            square = normal.square().sum(0)
            across = _cross(normal * torch.where(square > 0, square, 1).rsqrt(), side)
        determinant = (across[:, 0] * side[:, 1]).sum(0)
    else:
        corner = F.pad(corner, (0, 0, 0, 0, 0, 3 - width))
        spoke = corner[:, 1:] - corner[:, :1]
        rim = spoke.roll(-1, 1)
        outer = _cross(rim, spoke.roll(1, 1))
        across = torch.cat([-outer.sum(1, keepdim=True), outer], dim=1)[:width]
        determinant = (outer[:, 0] * spoke[:, 0]).sum(0)
        side = torch.cat([spoke, rim - spoke], dim=1)
    if solid is None:
        eps = torch.finfo(pos.dtype).eps if pos.is_floating_point() else 0.0
        solid = _is_solid(corner, side, across, determinant, eps)
    # A flat cell is divided by 1, since a masked infinity would still give NaN in the
    # backward pass.
    hats = across * (solid / torch.where(solid, determinant, 1))
    size = determinant.abs() * solid / (2 if corners == 3 else 6)
    return Elements(size.to(dtype), hats.to(dtype).permute(2, 1, 0).contiguous())


def _cross(a: Tensor, b: Tensor) -> Tensor:
    """Returns the cross product along the first dimension."""
    return torch.linalg.cross(a, b, dim=0)


@torch.no_grad()
def _is_solid(
    corner: Tensor, side: Tensor, across: Tensor, determinant: Tensor, eps: float
) -> Tensor:
    """Returns the mask of the cells that are neither flat nor slivers, by the limits of
    ``cells.py``. Each cell is judged by itself, and so regardless of its batch."""
    squares = side.square().sum(0)
    shortest, longest = squares.amin(0).sqrt(), squares.amax(0).sqrt()
    rounding = 2 * eps * corner[:, 0].abs().amax(0)
    if corner.size(1) == 4:
        rounding = rounding.maximum(SLIVER_IN_A_VOLUME * shortest)
    least_height = rounding.minimum(SLIVER * shortest).maximum(FLAT * longest)
    # A cell's height is its determinant over the length of its longest 'across'.
    flat = determinant.abs() <= least_height * across.square().sum(0).amax(0).sqrt()
    return ~flat  # A cell with a NaN is not flat, so that the NaN shows in the result.


def gradients_on_cells(x: Tensor, cell: Tensor, hats: Tensor) -> Tensor:
    """Returns the gradients ``[..., T, F, D]`` of the signals ``[..., N, F]``. They are
    computed from differences along the sides, so a large constant costs no digits."""
    corner = x.index_select(-2, cell.flatten()).unflatten(-2, cell.shape)
    first, *others = corner.unsqueeze(-1).unbind(-4)
    terms = [(at - first) * hats[:, None, i + 1] for i, at in enumerate(others)]
    return sum(terms[1:], terms[0])
