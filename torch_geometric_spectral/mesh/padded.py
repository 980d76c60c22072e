"""A shape's basis for signals that stay padded from one product to the next.

``Basis`` pads a signal before each batched product, and picks its rows out again
afterwards. On small shapes that takes as long as the product. A network makes many
products with one basis, so it pads its signal once, and works on the *padded rows*.

The components go into *buckets* of similar size. A bucket has ``c`` components, each
padded to ``r`` rows and ``m`` modes. A row of padding repeats a node of its own
component, so that no NaN crosses between shapes. It has no mass, so it never counts.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from ..basis.cache import basis_cache, fingerprints
from ..basis.layout import runs, starts
from ..basis.stored import StoredBasis
from ..basis.verify import check_stored
from ..devices import from_host, to_host
from ..filters import Modes
from ..tracing import as_constant, without_autocast

# A bucket has at most this many rows of padding. They cost a network about as much as
# the products of a further bucket would.
_PADDING = 512


class Rows(NamedTuple):
    """The order of the padded rows. Without its fields, it is that of the nodes."""

    node: Optional[Tensor] = None  # For each padded row, the node that it holds.
    row: Optional[Tensor] = None  # For each node, its padded row.

    def pad(self, x: Tensor) -> Tensor:
        return x if self.node is None else x.index_select(0, self.node)

    def unpad(self, x: Tensor) -> Tensor:
        return x if self.row is None else x.index_select(0, self.row)

    def of(self, nodes: Tensor) -> Tensor:
        """Returns the padded rows of these nodes."""
        if self.row is None:
            return nodes
        return self.row.index_select(0, nodes.flatten()).view_as(nodes)


class Bucket(NamedTuple):
    """The tables of ``c`` components. Their padded modes are zero."""

    vectors: Tensor  # [c, r, m]
    duals: Tensor  # [c, r, m]: M V, which is zero in the padded rows.
    gradients: Any  # [3, c, m, r], or ``None`` if they were not asked for.


class PaddedBasis(NamedTuple):
    """Has the products of ``Basis``, for signals ``[padded rows, ..., F]``. The slots
    are padded too: the coefficients of a padded slot are zero, and its entry in
    ``modes`` repeats the component's highest mode."""

    rows: Rows
    modes: Modes
    mass: Tensor  # [padded rows]: the diagonal of M, and zero in the padding.
    buckets: list[Bucket]
    shapes: list[list[int]]  # Each bucket's c, r and m.

    def analyse(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            parts = [b.duals.mT.bmm(part) for b, part in self.by_rows(x)]
        return join(parts, x)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        with without_autocast(coefficients):
            parts = [b.vectors.bmm(part) for b, part in self._by_slots(coefficients)]
        return join(parts, coefficients)

    def gradient(self, coefficients: Tensor) -> Tensor:
        """Returns the gradients in space as ``[3, ..., F, padded rows]``. They have few
        channels, so all work on them is several times as fast with the rows last."""
        with without_autocast(coefficients):
            parts = [
                (part.mT @ bucket.gradients).transpose(1, 2).flatten(2)
                for bucket, part in self._by_slots(coefficients)
            ]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
        return out.view(3, *coefficients.shape[1:], out.size(2))

    def transposed_gradient(self, field: Tensor) -> Tensor:
        """Applies the transpose of ``gradient``."""
        columns, parts = field.to(self.mass.dtype).flatten(1, -2), []
        pieces = _split(columns, [c * r for c, r, _ in self.shapes], 2)
        with without_autocast(field):
            for bucket, piece, (c, r, _) in zip(self.buckets, pieces, self.shapes):
                piece = piece.unflatten(2, [c, r]).transpose(1, 2)
                parts.append((piece @ bucket.gradients.mT).sum(0).mT)
        return join(parts, field[0].movedim(-1, 0))

    def by_rows(self, x: Tensor) -> Iterator[tuple[Bucket, Tensor]]:
        """Pairs each bucket with its part ``[c, r, columns]`` of a signal."""
        return self._cut(x, [(c, r) for c, r, _ in self.shapes])

    def _by_slots(self, coefficients: Tensor) -> Iterator[tuple[Bucket, Tensor]]:
        return self._cut(coefficients, [(c, m) for c, _, m in self.shapes])

    def _cut(self, x: Tensor, sizes: list[tuple]) -> Iterator[tuple[Bucket, Tensor]]:
        width = math.prod(x.shape[1:])
        parts = _split(x.to(self.mass.dtype), [c * n for c, n in sizes], 0)
        return zip(self.buckets, (p.reshape(*s, width) for p, s in zip(parts, sizes)))


def _split(x: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    # Splitting into one part would still copy the gradient.
    return (x,) if len(sizes) == 1 else x.split(sizes, dim)


def join(parts: list[Tensor], like: Tensor) -> Tensor:
    """Joins the buckets' results ``[c, n, columns]``, and gives their columns the shape
    that ``like`` has after its first dimension."""
    parts = [p.reshape(p.size(0) * p.size(1), *like.shape[1:]) for p in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def padded_basis(
    stored: StoredBasis, dtype: torch.dtype, gradients: bool = False
) -> PaddedBasis:
    """Checks and arranges all modes of a whole shape, or of a batch. The eigenvalues in
    its ``modes`` are constants."""
    rows, modes, is_node, shapes, members = as_constant(_find_plan, stored)
    assert stored.mass is not None
    mass, buckets, end = rows.pad(stored.mass).to(dtype) * is_node, [], 0
    for shape, nodes in zip(shapes, members):
        c, r, _ = shape
        own = slice(end, end := end + c * r)
        vectors = _take(stored.vectors, nodes, shape).to(dtype)
        if stored.duals is None:
            duals = vectors * mass[own].view(c, r, 1)
        else:
            duals = _take(stored.duals, nodes, shape).to(dtype)
            duals = duals * is_node[own].view(c, r, 1)
        slopes = None
        if gradients and stored.gradients is not None:
            slopes = _take(stored.gradients, nodes, shape).to(dtype).mT
        buckets.append(Bucket(vectors, duals, slopes))
    return PaddedBasis(rows, modes, mass, buckets, shapes)


def _take(table: Tensor, nodes: slice | Tensor, shape: list[int]) -> Tensor:
    """Returns a bucket's part of ``[N, k]`` as ``[c, r, m]``, or its part of
    ``[N, 3, k]`` as ``[3, c, r, m]``."""
    c, r, m = shape
    if isinstance(nodes, slice):
        part = table[nodes].movedim(0, -2)
    elif table.dim() == 2:
        part = table.index_select(0, nodes)
    else:
        ids = 3 * nodes + torch.arange(3, device=nodes.device).unsqueeze(1)
        part = table.flatten(0, 1).index_select(0, ids.flatten())
        part = part.unflatten(0, ids.shape)
    return part[..., :m].unflatten(-2, [c, r])


class _Plan(NamedTuple):
    """The part of a ``PaddedBasis`` that does not depend on the vectors."""

    rows: Rows
    modes: Modes
    is_node: Tensor  # [padded rows]: false in the padding.
    shapes: list[list[int]]
    # The nodes of each bucket's rows. A single component of consecutive nodes has a
    # slice, so that the tables of a large shape are not copied.
    members: list[slice | Tensor]


def _find_plan(stored: StoredBasis) -> _Plan:
    """The memory cache keeps the plan, and so remembers that the check has passed."""
    names = 'values', 'count', 'component', 'cutoff', 'stamp'
    small, vectors = [getattr(stored, name) for name in names], stored.vectors

    def make() -> _Plan:
        copies: dict[str, Any] = dict(zip(names, to_host(*small)))
        on_host = stored._replace(**copies)
        check_stored(on_host)
        return _make_plan(on_host, vectors.device)

    # The types record which optional fields are None.
    form = tuple(map(type, stored)), vectors.shape, vectors.dtype, vectors.device
    name = fingerprints([small], vectors.device)[0]
    return basis_cache.remember('padding', (name, form), make)


def _make_plan(stored: StoredBasis, device: torch.device) -> _Plan:
    values, count, cutoff = (
        t.numpy(force=True) for t in (stored.values, stored.count, stored.cutoff)
    )
    component = stored.component_ids()
    size = np.bincount(component, minlength=len(count))
    order = (-size).argsort(kind='stable')  # The components, from the largest down.
    shapes = _buckets(size[order], count[order])
    sizes = np.array(shapes)
    height, width = sizes[:, 1:].repeat(sizes[:, 0], axis=0).T

    # Each component's nodes are followed by copies of its last node.
    nodes = component.argsort(kind='stable')
    place, last = runs(0 * order, height), (size[order] - 1).repeat(height)
    node = nodes[starts(size)[order].repeat(height) + np.minimum(place, last)]
    is_node, row = place <= last, np.empty_like(nodes)
    row[node[is_node]] = np.flatnonzero(is_node)
    on_device, members = from_host(node, device), list[slice | Tensor]()
    for (c, r, _), i in zip(shapes, starts(sizes[:, 0] * sizes[:, 1]).tolist()):
        if c == 1 and r > 0 and node[i + r - 1] - node[i] == r - 1:
            members.append(slice(int(node[i]), int(node[i]) + r))
        else:
            members.append(on_device[i : i + c * r])
    rows = Rows() if len(count) == 1 else Rows(on_device, from_host(row, device))

    owner = order.repeat(width)
    highest = (count[owner] - 1).clip(min=0)
    column = np.minimum(runs(0 * order, width), highest)
    band_top = np.maximum(cutoff[owner], values[owner, highest])
    slot = owner * stored.vectors.size(1) + column
    arrays = values[owner, column], band_top, cutoff[owner] > 0, column, slot
    modes = Modes(*(from_host(array, device) for array in arrays))
    return _Plan(rows, modes, from_host(is_node, device), shapes, members)


def _buckets(size: np.ndarray, count: np.ndarray) -> list[list[int]]:
    """Takes the descending sizes of the components, and their numbers of modes. Returns
    ``[c, r, m]`` for each bucket. An empty shape has one empty bucket."""
    shapes = []
    while len(size) > 0:
        c = int((size[0] - size).cumsum().searchsorted(_PADDING, side='right'))
        shapes.append([c, int(size[0]), int(count[:c].max())])
        size, count = size[c:], count[c:]
    return shapes or [[0, 0, 0]]
