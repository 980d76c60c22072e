"""Reads the named groups of a meshio mesh, as masks of its points.

meshio has them in three places. Abaqus's node sets are ``point_sets``. Its element sets
and the physical groups of Gmsh 4.1 are ``cell_sets``. For Gmsh 2.2, each cell has a tag
in the cell data ``gmsh:physical``, and ``field_data`` gives each name's tag and
dimension.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .record import FileBlock

PHYSICAL = 'gmsh:physical'
# These number the entities of Gmsh's geometry. They are neither fields nor groups, and
# would keep files of different versions from batching.
BOOKKEEPING = frozenset(['gmsh:bounding_entities', 'gmsh:dim_tags', 'gmsh:geometrical'])


def read_groups(mesh: Any, blocks: list[FileBlock]) -> list[tuple[str, np.ndarray]]:
    """Returns the name and mask of each group: first those of points, and then those of
    cells, which hold all nodes of their cells. Two of them may share a name."""
    points = np.arange(len(mesh.points))
    members = [(name, [(points, ids)]) for name, ids in mesh.point_sets.items()]
    members += [
        (name, [*_by_block(ids, blocks)])
        for name, ids in mesh.cell_sets.items()
        if name not in BOOKKEEPING
    ]
    for name, value in mesh.field_data.items():
        value, tags = np.asarray(value), mesh.cell_data.get(PHYSICAL)
        is_tag = value.shape == (2,) and value.dtype.kind in 'iu'
        if tags is not None and is_tag and name not in mesh.cell_sets:
            tag, dim = value
            of_dim = [(b.nodes, t) for b, t in zip(blocks, tags) if b.dim == dim]
            members.append((name, [(n, np.ravel(t) == tag) for n, t in of_dim]))

    groups = []
    for name, parts in members:
        mask = np.zeros(len(points), dtype=bool)
        for nodes, ids in parts:
            mask[nodes[_checked(name, np.asarray(ids), len(nodes))]] = True
        groups.append((name, mask))
    return groups


def _by_block(ids: Any, blocks: list[FileBlock]) -> Iterator[tuple[np.ndarray, Any]]:
    """Pairs the entries of a cell set with the nodes of their blocks."""
    for i, entry in enumerate(ids):
        if isinstance(entry, list) and any(np.ndim(item) for item in entry):
            yield from _by_block(entry, blocks)  # Abaqus can make a set of other sets.
        elif entry is not None:
            # Such a set may also have more entries than there are blocks. With a single
            # block they all belong to it. Otherwise they are refused, as out of range.
            owner = blocks if len(blocks) == 1 else blocks[i : i + 1]
            yield owner[0].nodes if owner else np.zeros(0, dtype=int), entry


def _checked(name: str, ids: np.ndarray, count: int) -> np.ndarray:
    """Returns the ids or the mask of a set's members among ``count`` rows."""
    if ids.size == 0:
        return np.zeros(0, dtype=int)
    if ids.dtype == bool and ids.shape == (count,):
        return ids
    if ids.dtype.kind in 'iu' and ids.min() >= 0 and ids.max() < count:
        return ids
    raise ValueError(
        f'The set {name!r:.60} names points or cells that the mesh does not have. List '
        f"its members by number in the file, or delete it from the mesh's 'point_sets' "
        f"or 'cell_sets'."
    )
