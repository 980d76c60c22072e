"""The key ``distances`` of a shape's basis: what the basis remembers of its input.

A basis stays valid when its shape is moved or rotated, so the positions themselves
cannot be compared later. Each row instead has two distances that such a motion keeps:
to the centroid, and to the previous row.

A distance is never negative, so negative numbers are free to hold *marks*:

- The second column is negated at a fixed vertex, even where it is zero.
- In the first column, a later copy of a vertex (see ``copies.py``) has minus the number
  of rows back to its first copy. Row 0 has -0 if the shape's copies are recorded so.
- The first rows that are no later copies have there instead one *tag* for each
  attribute that ``dirichlet`` named.

Keys of their own would be plainer. But PyG batches only dictionaries with equal keys,
and an exported program takes only the keys, shapes and stamp that it was exported with.
So bases with further keys could be used neither with stored bases nor with stored
programs.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..basis.layout import starts
from ..inputs.checksum import scramble
from .domain import Domain
from .shape import as_array, norm

# Tags are at least this large, which is more than any shape's number of rows.
_LEAST_TAG = 2**30


class Marks(NamedTuple):
    """The marks of a shape or of a batch, with one entry for each row."""

    fixed: np.ndarray  # The mask of the fixed vertices.
    back: np.ndarray  # The number of rows back to the vertex's first copy.
    tags: np.ndarray  # The row's tag, or 0.
    replaced: np.ndarray  # The mask of the rows whose first column is no distance.


def measure(pos: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns ``[N, 2]``: each point's distance to the centroid of its shape, and to
    the previous point of that shape, which for its first point is the last. Rigid
    motion keeps these, and hardly any other change does. ``sizes`` counts the points of
    each shape in a batch."""
    sizes = sizes[sizes > 0]
    first, before = starts(sizes), np.arange(len(pos)) - 1
    before[first] += sizes
    centroid = (np.add.reduceat(pos, first) / sizes[:, None]).repeat(sizes, axis=0)
    return np.stack([norm(pos - centroid), norm(pos - pos.take(before, 0))], axis=1)


def marked_distances(domain: Domain, dtype: torch.dtype) -> Tensor:
    """Returns the key ``distances`` for the vertices that the user gave."""
    pos, vertex = domain.given.pos, domain.vertex
    distances = measure(pos, np.array([len(pos)]))
    distances[domain.fixed[vertex], 1] *= -1

    first = np.unique(vertex, return_index=True)[1]
    back = np.arange(len(pos)) - first[vertex]
    if dtype == torch.float32 and (back.astype(np.float32) != back).any():
        raise ValueError(
            f'Two joined vertices are {back.max():,} rows apart, which a basis in '
            f"float32 cannot record. Pass 'dtype=torch.float64'."
        )
    distances[back > 0, 0] = -back[back > 0]
    # Without this mark, the two sides of a crack could be mistaken for copies.
    if back.any() or may_coincide(pos):
        distances[0, 0] = -0.0
    if len(domain.names) <= len(first):
        distances[first[: len(domain.names)], 0] = [-tag(n) for n in domain.names]
    return torch.from_numpy(distances).to(dtype)


def read_marks(distances: Tensor) -> Marks:
    first, second = as_array(distances).T
    number = -first.clip(max=0).astype(np.int64)
    tags = number * (number >= _LEAST_TAG)
    return Marks(np.signbit(second), number - tags, tags, np.signbit(first))


def has_fixed(distances: Tensor) -> bool:
    """Whether any vertex is marked as fixed."""
    return bool(np.signbit(as_array(distances)[:, 1]).any())


def tag(name: str) -> int:
    """Returns a hash of an attribute's name, which float32 holds exactly. Stored bases
    have these tags, so they must never change."""
    return _LEAST_TAG + (zlib.crc32(name.encode()) % 2**23 << 7)


def may_coincide(pos: np.ndarray) -> bool:
    """Whether two of the positions have the same hash."""
    hashes = np.sort(scramble(*(pos + 0.0).view(np.int64).T))  # This turns -0 into 0.
    return bool((hashes[1:] == hashes[:-1]).any())
