"""The area or volume of each component, and the unit of length that it gives.

A network that divides every length by this unit answers the same in metres and in
millimetres. The unit depends neither on how fine the mesh is, nor on ``k``.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..basis.stored import StoredBasis


class Sizes(NamedTuple):
    """The components of a whole batch. A graph's size is its number of nodes."""

    component: Tensor  # [N]: each node's component, counted across the batch.
    size: Tensor  # [C]: the summed mass, or 1 for a component that has none.
    is_volume: Tensor  # [C]
    is_held: Tensor  # [C]: whether the component has a fixed vertex.

    def wavenumber(self, count: int) -> Tensor:
        """Returns for each component of a shape the root of the eigenvalue below which
        Weyl's law (1911) expects ``count`` modes."""
        of_volume = (6 * math.pi**2 * count / self.size) ** (1 / 3)
        of_surface = (4 * math.pi * count / self.size).sqrt()
        return torch.where(self.is_volume, of_volume, of_surface)


def component_sizes(stored: StoredBasis) -> Sizes:
    """Measures the components on the device of the basis, and never waits for it. The
    sizes have the derivative of the mass."""
    n, count = len(stored.vectors), len(stored.values)
    _, nodes, parts, _, checksum = stored.stamp.unbind(1)
    offset = (parts.cumsum(0) - parts).repeat_interleave(nodes, output_size=n)
    component = stored.component + offset

    # A million terms would lose digits in float32. Apple's MPS has no float64.
    wide = torch.float32 if component.device.type == 'mps' else torch.float64
    total = torch.zeros(count, dtype=wide, device=component.device)
    mass = total.new_ones(n) if stored.mass is None else stored.mass.to(wide)
    size = total.index_add(0, component, mass)

    # A volume has no normals. Nor has a point cloud, whose cells have the checksum 0.
    is_volume = is_held = total > 0
    if stored.normals is not None:
        lengths = stored.normals.detach().abs().sum(1)
        has_cells = (checksum != 0).repeat_interleave(parts, output_size=count)
        is_volume = has_cells & (total.index_add(0, component, lengths.to(wide)) == 0)
    if (fixed := stored.fixed) is not None:
        is_held = total.index_add(0, component, fixed.to(wide)) > 0
    return Sizes(component, torch.where(size > 0, size, 1), is_volume, is_held)
