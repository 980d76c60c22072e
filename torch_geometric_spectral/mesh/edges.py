"""The edges of a mesh, with the weights that turn differences into derivatives.

For a signal ``x``, the sum over a vertex's edges of ``weight * (x[head] - x[tail])`` is
a derivative of ``x`` at that vertex. Each edge has five such weights:

0. One over its length, averaged over the vertex's edges. The sum is the slope away from
   a boundary, and is small elsewhere.
1. Its entry of the Laplacian. This and the first weight depend on lengths alone.
2. Its vector, in three coordinates. This is the vector for which the sum is the
   gradient of the linear elements, which is exact for a linear signal on any mesh.
"""

from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from ..basis.stored import StoredBasis
from ..tracing import varies
from .eigenbasis import CheckedShape
from .elements import linear_elements
from .padded import Rows
from .wiring import Sides, find_sides

# Where the cells are far smaller than the unit of length, the derivatives of a signal
# that jumps would be huge. So the unit is never more than about this many cells long.
_CELLS_PER_UNIT = 4.0


class MeshEdges(NamedTuple):
    """Each edge in both directions. Only the first copy of a vertex is a tail."""

    tail: Tensor  # [E]: the vertex that sums over the edge.
    head: Tensor  # [E]: its neighbour.
    weight: Tensor  # [E, 5]: the five weights, times the mass of the tail.
    mass: Tensor  # [N]: the mass of each tail.
    first: Optional[Tensor]  # [N]: each row's first copy, if the mesh has any copies.
    # [E]: the copy of the tail that shares a cell with the head. Differences start from
    # this row, since a signal such as a position differs between periodic copies.
    start: Tensor

    def coarsened(self, cluster: Tensor, ends: Tensor, count: int) -> 'MeshEdges':
        """Returns the edges ``ends`` between ``count`` clusters. Each sums the weights
        of the edges that it replaces, which gives a finite-volume derivative."""
        keys, order = (ends[0] * count + ends[1]).sort()
        wanted = cluster[self.tail] * count + cluster[self.head]
        place = torch.searchsorted(keys, wanted)
        # The edges within a cluster match no key, and go to one spare row.
        is_found = F.pad(keys, (0, 1), value=-1)[place] == wanted
        place = torch.where(is_found, place, len(keys))
        weight = scatter(self.weight, place, 0, len(keys) + 1)[:-1]
        mass = scatter(self.mass, cluster, 0, count)
        tail, head = ends[:, order]
        return MeshEdges(tail, head, weight, mass, None, tail)

    def in_order(self, rows: Rows) -> 'MeshEdges':
        """Returns the edges for signals that have these padded rows."""
        tail, head, start = map(rows.of, (self.tail, self.head, self.start))
        first = None if self.first is None else rows.of(rows.pad(self.first))
        return MeshEdges(tail, head, self.weight, rows.pad(self.mass), first, start)

    def in_units(self, wavenumber: Tensor) -> Tensor:
        """Returns the weights ``[E, 5]`` without dimension. ``wavenumber`` has the
        reciprocal of each vertex's unit of length."""
        mass = torch.where(self.mass > 0, self.mass, 1)
        per_cell = scatter(self.weight[:, 0], self.tail, 0, len(mass)) / mass
        length = 1 / torch.hypot(wavenumber.to(mass), per_cell / _CELLS_PER_UNIT)
        once, twice = (
            (power / mass).index_select(0, self.tail)
            for power in (length, length.square())
        )
        return self.weight * torch.stack([once, twice, once, once, once]).t()


def mesh_edges(
    pos: Tensor, checked: CheckedShape, stored: StoredBasis, dtype: torch.dtype
) -> MeshEdges:
    """Returns the edges of a mesh or a batch, in at least float32. The memory cache
    keeps them, unless they must carry a derivative by the positions."""
    sides = find_sides(checked, stored)
    dtype = torch.promote_types(dtype, torch.float32)
    if varies(pos):
        return _measure(pos, sides, dtype)
    kind = f'edges in {dtype}'
    return checked.remember(kind, stored, lambda *_: _measure(pos, sides, dtype))


def _measure(pos: Tensor, sides: Sides, dtype: torch.dtype) -> MeshEdges:
    cell, pairs, ends, edge, first = sides
    corners, n = len(cell), len(pos)
    size, hats = linear_elements(pos, cell, dtype)
    # The cells and the edges come last, so that every operation is vectorised.
    hats = F.pad(hats.permute(2, 1, 0), (0, 0, 0, 0, 0, 3 - hats.size(2))).contiguous()
    own, other = (hats.index_select(1, ids) for ids in pairs)  # Both are [3, pairs, T].
    stiffness = -corners * (own * other).sum(0, keepdim=True)
    terms = torch.cat([torch.ones_like(stiffness), stiffness, other]) * (size / corners)
    sums = scatter(terms.flatten(1), edge, 1, ends.size(1))

    # An edge without a length lies in flat cells alone, and so has no weight.
    start, end = (pos.t().gather(1, ids.expand(pos.size(1), -1)) for ids in ends)
    square = (end - start).to(dtype).square().sum(0)
    mass = sums[0] / (corners - 1)
    slope = mass * torch.where(square > 0, square, 1).rsqrt()
    tail = ends[0] if first is None else first[ends[0]]
    weight = torch.cat([slope[None], sums[1:]]).t()
    mass = scatter(mass, tail, 0, n)
    return MeshEdges(tail, ends[1], weight, mass, first, ends[0])
