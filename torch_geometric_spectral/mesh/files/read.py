"""``from_meshio``: from the mesh of a simulation file to ``Data``."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Optional

import numpy as np
import torch
from torch_geometric.data import Data

from ..shape import VolumeData, distinct_rows, read_shape
from .groups import BOOKKEEPING, PHYSICAL, read_groups
from .kinds import make_block, unknown_type
from .names import attribute_names
from .record import RECORD, FileBlock, make_record
from .split import split


def from_meshio(mesh: Any, *, groups: Optional[Iterable[str]] = None) -> Data:
    r"""Converts a :class:`meshio.Mesh` to a :class:`~torch_geometric.data.Data` object,
    or for a volume to a :class:`VolumeData` object.

    :obj:`pos` holds the file's points, in their order and precision. The cells of the
    highest dimension are split into :obj:`face` or :obj:`tetra`, so that neighbours
    agree on every side. They may be any mix of triangles, quads and polygons, or of
    tetrahedra, hexahedra, wedges and pyramids, of first or second order. No point is
    added, and every node of a cell takes part. Points without cells are a point cloud.

    Point data keeps its names. So does cell data, which has a row for each of the
    file's cells of the highest dimension (see :func:`cells_to_vertices`). Each named
    group of points or cells becomes a boolean vertex attribute. A name that PyG would
    misread, such as :obj:`"x"`, is written in capitals, with a warning. The attribute
    :obj:`file_cells` keeps the file's own cells, for :func:`to_meshio`. Its entry
    :obj:`"pieces"` counts each cell's columns in :obj:`face` or :obj:`tetra`.

    Args:
        mesh (meshio.Mesh): The result of :obj:`meshio.read`.
        groups ([str], optional): The names of the groups to store, in place of all.
            One that the file lacks is false everywhere. PyG batches only data with the
            same attributes, so give this if the files differ in their groups.
            (default: :obj:`None`)

    Example:
        >>> import meshio
        >>> points, quads = [[0., 0.], [1., 0.], [1., 1.], [0., 1.]], [[0, 1, 2, 3]]
        >>> mesh = meshio.Mesh(points, {'quad': quads}, point_sets={'left': [0, 3]})
        >>> data = from_meshio(mesh)
        >>> data.face.shape, data.left
        (torch.Size([3, 2]), tensor([ True, False, False,  True]))
    """
    if not all(hasattr(mesh, key) for key in ('points', 'cells', 'cell_sets')):
        raise ValueError(
            f"'from_meshio' takes a 'meshio.Mesh' (got {type(mesh).__name__}). Read a "
            f"file with 'meshio.read(path)'."
        )
    points = np.asarray(mesh.points)
    pos = _convert(points.astype(float) if points.dtype.kind in 'iu' else points)
    shape = read_shape(Data(pos=pos))
    blocks = _read_blocks(mesh, len(pos))
    dim = max((block.dim for block in blocks if len(block.nodes)), default=0)
    main = [i for i, b in enumerate(blocks) if b.dim == dim and len(b.nodes)]

    masks = read_groups(mesh, blocks)
    if groups is not None:
        wanted = dict.fromkeys([groups] if isinstance(groups, str) else groups)
        found = dict(reversed(masks))  # Of two groups with one name, the first counts.
        masks = [(name, found.get(name, np.zeros(len(pos), bool))) for name in wanted]
    point_data = {
        name: _checked(name, values, len(pos), 'points')
        for name, values in mesh.point_data.items()
        if name not in BOOKKEEPING
    }
    cell_data = _read_cell_data(mesh, blocks, main)
    if PHYSICAL in cell_data:
        _drop_repeats(blocks, main, cell_data)

    data = VolumeData(pos=pos) if dim == 3 else Data(pos=pos)
    if dim > 0:
        simplex, pieces = _split([blocks[i] for i in main], shape.pos)
        data['tetra' if dim == 3 else 'face'] = torch.from_numpy(simplex)
        data[RECORD] = make_record([b for b in blocks if len(b.nodes)], simplex, pieces)
    entries = [(name, '', values) for name, values in point_data.items()]
    entries += [(name, 'cell_', values) for name, values in cell_data.items()]
    entries += [(name, 'group_', mask) for name, mask in masks]
    names = attribute_names([(str(name), prefix) for name, prefix, _ in entries])
    for name, (_, _, values) in zip(names, entries):
        data[name] = _convert(values)
    return data


def _read_blocks(mesh: Any, num_points: int) -> list[FileBlock]:
    """Returns the mesh's blocks with ids in int64, or refuses them."""
    blocks = []
    for block in mesh.cells:
        if len(block.data) == 0:
            blocks.append(FileBlock(block.type, np.zeros((0, 0), np.int64), block.dim))
            continue
        if block.type.startswith('polyhedron'):  # Its ragged faces make no array.
            raise unknown_type(block.type)
        nodes = np.asarray(block.data)
        are_ids = nodes.dtype.kind in 'iu' and nodes.ndim == 2
        if not are_ids or nodes.min() < 0 or nodes.max() >= num_points:
            raise ValueError(
                f'Each cell of the type {block.type!r} must be a row of integers that '
                f"count the mesh's {num_points} points from 0. Renumber the cells, or "
                f'remove those that name no point.'
            )
        nodes = nodes.astype(np.int64, copy=False)
        blocks.append(FileBlock(block.type, nodes, block.dim))
    return blocks


def _read_cell_data(
    mesh: Any, blocks: list[FileBlock], main: list[int]
) -> dict[str, np.ndarray]:
    """Returns each field's values on the cells of the blocks ``main``."""
    fields = {}
    for name, values in mesh.cell_data.items():
        if name not in BOOKKEEPING and main:
            values = [*values, *[[]] * (len(blocks) - len(values))]
            fields[name] = np.concatenate(
                [_checked(name, values[i], len(blocks[i].nodes), 'cells') for i in main]
            )
    if PHYSICAL in fields and not fields[PHYSICAL].any():
        del fields[PHYSICAL]  # Gmsh gives the tag 0 to the cells that are in no group.
    return fields


def _checked(name: str, values: Any, count: int, what: str) -> np.ndarray:
    array = np.asarray(values)
    if array.shape[:1] != (count,):
        raise ValueError(
            f'The field {name!r:.60} has the shape {list(array.shape)}, but needs a '
            f'row for each of {count} {what}. Correct it, or delete it from the mesh.'
        )
    return array


def _drop_repeats(
    blocks: list[FileBlock], main: list[int], cell_data: dict[str, np.ndarray]
) -> None:
    """Gmsh 2.2 lists a cell once for each physical group that holds it. This keeps only
    the first listing, in ``blocks`` and in ``cell_data``."""
    if np.ptp(cell_data[PHYSICAL]) == 0:
        return
    keep = np.zeros(len(cell_data[PHYSICAL]), dtype=bool)
    for _, nodes, ids in _by_type([blocks[i] for i in main]):
        keep[ids[distinct_rows(nodes)[0]]] = True
    ends = np.cumsum([len(blocks[i].nodes) for i in main])
    for i, rows in zip(main, np.split(keep, ends)):
        blocks[i] = blocks[i]._replace(nodes=blocks[i].nodes[rows])
    cell_data.update({name: values[keep] for name, values in cell_data.items()})


def _by_type(blocks: list[FileBlock]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Joins the blocks of each type, since a file may alternate between types. Returns
    each type's name, the nodes of its cells, and their places among all cells."""
    types, start = defaultdict(list), 0
    for name, nodes, _ in blocks:
        types[name, nodes.shape[1]].append((nodes, start + np.arange(len(nodes))))
        start += len(nodes)
    return [
        (name, np.concatenate([n for n, _ in of]), np.concatenate([i for _, i in of]))
        for (name, _), of in types.items()
    ]


def _split(blocks: list[FileBlock], pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return split([make_block(*of_type, pos) for of_type in _by_type(blocks)], pos)


def _convert(array: np.ndarray) -> Any:
    """Returns a copy as a tensor, or for text as a list. Torch needs the machine's byte
    order, and can hardly compute with unsigned integers, so all integers become int64
    if they fit."""
    kind, dtype = array.dtype.kind, array.dtype.newbyteorder('=')
    if kind not in 'biufc':
        return array.astype(str).tolist()
    if kind in 'iu' and int(array.max(initial=0)) < 2**63:
        dtype = np.dtype(np.int64)
    elif dtype.char in 'gG':  # Torch has no extended precision.
        dtype = np.dtype(float if kind == 'f' else complex)
    return torch.from_numpy(array.astype(dtype, order='C'))
