"""Records in a basis which rows are copies of one vertex, and finds them again.

Welding and periodic sides join vertices, but each of the user's vertices keeps its row.
The modes cannot tell which rows were joined: with ``k=1`` they are equal everywhere.

The record has no key of its own, since PyG batches only dictionaries with equal keys,
and one data set may hold meshes with and without a seam. It is kept in the first column
of ``distances`` (see ``eigenbasis.py``). A distance is never negative, so each later
copy of a vertex holds there minus the number of rows back to the first copy.
"""

import numpy as np
import torch

from ..basis.stamp import add_flags, read_stamp
from ..basis.stored import BasisDict, StoredBasis
from ..inputs.checksum import scramble
from ..laplacians.laplacian import Flag
from .shape import Shape, as_array, distinct_rows


def record_copies(basis: BasisDict, pos: np.ndarray, vertex: np.ndarray) -> None:
    """Marks the copies in the basis of one shape, on the host. ``pos`` has the position
    of each row, and ``vertex`` the vertex that it was joined into."""
    first, vertex = distinct_rows(vertex[:, None])
    back = torch.from_numpy(np.arange(len(vertex)) - first[vertex])
    distances = basis['distances']
    if not back.to(distances.dtype).long().equal(back):
        raise ValueError(
            f'Two joined vertices are {back.max()} rows apart, which a basis in '
            f"float32 cannot record. Pass 'dtype=torch.float64'."
        )
    distances[:, 0] = torch.where(back > 0, -back, distances[:, 0])
    # Without the flag, the two sides of a crack could be mistaken for copies.
    if back.any() or _may_coincide(pos):
        basis['stamp'] = add_flags(basis['stamp'], Flag.COPIES)


def first_copies(shape: Shape, stored: StoredBasis) -> np.ndarray:
    """Returns, for each row of a shape or of a batch, the first row that is the same
    vertex. That is the row itself, unless welding or periodic sides joined it to an
    earlier row. The basis must be that of ``shape``."""
    stamp, first = read_stamp(stored.stamp), np.arange(len(shape.pos))
    if stored.distances is not None:
        first += as_array(stored.distances)[:, 0].clip(max=0).astype(np.int64)
    ends = stamp.nodes.cumsum()
    for i in np.flatnonzero(stamp.flags & Flag.COPIES == 0):
        rows = slice(ends[i] - stamp.nodes[i], ends[i])
        if _may_coincide(shape.pos[rows]):
            first[rows] = rows.start + _unrecorded_copies(shape.pos[rows], stored, rows)
    return first


def _may_coincide(pos: np.ndarray) -> bool:
    """Whether two of the positions have the same hash."""
    hashes = np.sort(scramble(*(pos + 0.0).view(np.int64).T))  # This turns -0 into 0.
    return bool((hashes[1:] == hashes[:-1]).any())


def _unrecorded_copies(pos: np.ndarray, stored: StoredBasis, rows: slice) -> np.ndarray:
    """Returns the first copies in one shape of a basis from release 0.3 or earlier.

    Those releases joined either all vertices that share a position, or none. So they
    were joined if every such group agrees in all that the basis stores for a row.
    """
    first, vertex = distinct_rows(pos)
    first, own = first[vertex], np.arange(len(pos))
    later = np.flatnonzero(first < own)
    pairs = torch.from_numpy(np.stack([later, first[later]]) + rows.start)
    tables = stored.component, stored.mass, stored.vectors, stored.gradients
    joined = all(
        np.array_equal(*as_array(table[pairs]))
        for table in (*tables, stored.normals)
        if table is not None
    )
    return first if joined else own
