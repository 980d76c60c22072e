"""Finds the rows of a shape that are copies of one vertex.

Welding and periodic sides join vertices, but each of the user's vertices keeps its row.
The modes cannot tell which rows were joined, since with ``k=1`` they are equal
everywhere. So the basis records the copies, as ``distances.py`` describes.
"""

import numpy as np
import torch

from ..basis.layout import starts
from ..basis.stamp import read_stamp
from ..basis.stored import StoredBasis
from .distances import may_coincide, read_marks
from .shape import Shape, as_array, distinct_rows


def first_copies(shape: Shape, stored: StoredBasis) -> np.ndarray:
    """Returns, for each row of a shape or of a batch, the first row that is the same
    vertex. That is the row itself, unless welding or periodic sides joined it to an
    earlier row. The basis must be that of ``shape``."""
    sizes, first = read_stamp(stored.stamp).nodes, np.arange(len(shape.pos))
    is_recorded = np.zeros(len(first), dtype=bool)
    if stored.distances is not None:
        marks = read_marks(stored.distances)
        first, is_recorded = first - marks.back, marks.replaced
    for start, size in zip(starts(sizes), sizes):
        rows = slice(start, start + size)
        if size > 0 and not is_recorded[start] and may_coincide(shape.pos[rows]):
            first[rows] = start + _unrecorded_copies(shape.pos[rows], stored, rows)
    return first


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
