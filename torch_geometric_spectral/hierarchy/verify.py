"""Checks that a stored hierarchy still belongs to its graph or shape.

Only the first level is compared with the data, since the others follow from it. The
callers need the levels' stamps (see ``basis/stamp.py``) on the host. Each copy from a
device makes the host wait, so the stamps travel in the same transfer as the values that
the check compares.

After edge dropout only the nodes are compared. A graph counts as having lost edges if
the caller says so, if ``coarsen`` has marked its first level so, or if it holds a view
of a basis that was computed from the same edges as the hierarchy.
"""

import copy
from functools import partial
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import OptTensor

from ..basis.cache import basis_cache, fingerprints
from ..basis.derivative import follows_positions
from ..basis.stamp import Stamp, edges_match, edges_match_as_given, offsets, read_stamp
from ..basis.stored import StoredBasis, is_basis, read_basis
from ..devices import to_host
from ..inputs.store import adjacency_name, decode_weight_attr, has_edges, read_store
from ..mesh.derivative import check_derivative
from ..mesh.eigenbasis import cells_match, check_shape, vertex_masks
from ..mesh.levels import COMPARED_FIELDS, is_restriction
from ..mesh.shape import cell_attribute, read_cells
from ..tracing import as_constant, to_numpy
from .stored import StoredLevel

_OWNER = 'The hierarchy'  # This names a stamp's owner in an error message.


class Verified(NamedTuple):
    """What the check has read, so that its caller need not read it again."""

    stamps: list[Stamp]  # One for each level, on the host.
    weight_name: Optional[str] = None  # The attribute that holds a graph's weights.
    weight: OptTensor = None
    # After edge dropout, the edges from which the levels' own must be summed anew.
    remaining: OptTensor = None


def with_node_count(data: Data, first: StoredLevel) -> Data:
    """Returns ``data``, or a copy with ``num_nodes`` if PyG would miscount the nodes.
    PyG counts along the first dimension of ``x``, which is wrong for ``[B, N, F]``."""
    shape: Any = getattr(data.x, 'shape', ())
    if len(shape) > 2 and shape[-2] == len(first.cluster) and 'num_nodes' not in data:
        data = copy.copy(data)
        data.num_nodes = shape[-2]
    return data


def check_device(name: str, value: Any, device: torch.device, attr_name: str) -> None:
    """Refuses an attribute that is not on ``device``, which is the hierarchy's."""
    if isinstance(value, Tensor) and value.device != device:
        raise ValueError(
            f"'{name}' is on {value.device}, but '{attr_name}' is on {device}. Move "
            f"all attributes together, with 'data.to(device)'."
        )


def verify(
    data: Data, levels: list[StoredLevel], attr_name: str, edge_dropout: bool
) -> Verified:
    """Refuses ``levels``, which must start at level 0, unless they belong to ``data``.
    They must also be on the same device as its positions, edges and cells."""
    for name in ('pos', 'batch'):
        check_device(name, getattr(data, name), levels[0].stamp.device, attr_name)
    edge_dropout = edge_dropout or levels[0].edge_dropout is not None
    if levels[0].is_of_shape:
        verified = _verify_shape(data, levels, attr_name)
        if not edge_dropout:
            return verified
        if not has_edges(data):
            raise ValueError(
                "'edge_dropout' sums a level's edges from those that remain, but this "
                "shape has none. Leave it out, or add edges with 'FaceToEdge'."
            )
    return _verify_graph(data, levels, attr_name, edge_dropout)


def _verify_graph(
    data: Data, levels: list[StoredLevel], attr_name: str, edge_dropout: bool
) -> Verified:
    """Checks that level 0 has the checksum of the graph's edges and weights, or after
    edge dropout only its number of nodes."""
    first, size = levels[0], len(levels[0].cluster)
    # The name of the weights' attribute is stored in a tensor, unless it is the
    # default. Reading it takes a transfer of its own, since the weights cannot be found
    # without it.
    name = as_constant(decode_weight_attr, first.weight_attr)
    ends, weight, num_nodes = read_store(data, name)
    check_device(adjacency_name(data), ends, first.stamp.device, attr_name)
    check_device(str(name), weight, first.stamp.device, attr_name)

    def read(
        ends: Tensor, weight: OptTensor, any_edges: Tensor, *stamps: Tensor
    ) -> tuple[list[Stamp], bool]:
        # The quick check takes the edges as they are given, and its result comes to the
        # host with the stamps. Only if it fails are the edges copied too, to be merged
        # and symmetrized as the transform did, and compared again.
        as_given = edges_match_as_given(stamps[0], ends, weight, size)
        as_given, any_edges, *on_host = to_host(as_given, any_edges, *stamps)
        result = [read_stamp(stamp, _OWNER) for stamp in on_host]
        if num_nodes == size and (
            any_edges or as_given or edges_match(stamps[0], ends, weight, size)
        ):
            return result, bool(any_edges)
        raise ValueError(
            'The hierarchy is stale: it was computed from other nodes, edges or '
            "weights than these. Apply 'HierarchicalClusterPool' again, after every "
            "step that changes the graph (such as 'RandomLinkSplit', 'subgraph' or a "
            "sampling loader). After 'dropout_edge', pass 'edge_dropout=True' to keep "
            'the clusters. They must be those of the training graph, or they would '
            'leak held-out links.'
        )

    stamps, dropped = as_constant(
        read,
        ends,
        None if weight is None else weight.detach(),
        _holds_view(data, first.stamp) | bool(edge_dropout),
        *(level.stamp for level in levels),
    )
    return Verified(stamps, name, weight, ends if dropped else None)


def _holds_view(data: Data, stamp: Tensor) -> Tensor:
    """Whether ``data`` holds a ``basis_view`` of all nodes of the graphs that a first
    level with this stamp was computed from. The answer stays on the device."""
    found = stamp.new_zeros((), dtype=torch.bool)
    for _, value in data:
        if is_basis(value) and (basis := read_basis(value)).is_view:
            if basis.stamp.shape == stamp.shape and basis.stamp.device == stamp.device:
                # Columns 1 and 4 have each graph's number of nodes and its checksum.
                found = found | (basis.stamp[:, 1::3] == stamp[:, 1::3]).all()
    return found


def _verify_shape(data: Data, levels: list[StoredLevel], attr_name: str) -> Verified:
    """Runs :func:`_compare_shape`, unless the memory cache knows that it has passed.
    The tensors are hashed on their device, so those of a known shape stay there."""
    first, size, device = levels[0], len(levels[0].cluster), levels[0].stamp.device
    assert first.basis is not None
    cell_name = cell_attribute(data)
    check_device(cell_name, getattr(data, cell_name, None), device, attr_name)
    records = [read_basis(first.basis)]
    for name, value in data:
        if is_basis(value) and (basis := read_basis(value)).gradients is not None:
            check_device(name, basis.stamp, device, attr_name)
            # The levels would hide a part of a shape gradient.
            if follows_positions(basis):
                check_derivative(data, basis, len(levels))
            records.append(basis)

    geometry = {name: getattr(data, name, None) for name in ('pos', cell_name)}
    for name, mask in vertex_masks(data, size).items():
        geometry[name] = torch.as_tensor(mask).to(device)
    num_nodes = data.num_nodes if data.pos is None else len(data.pos)
    # The bases' large fields, such as the eigenvectors, are not compared.
    groups: list[dict] = [
        geometry,
        {'cluster': first.cluster},
        {i: level.stamp for i, level in enumerate(levels)},
        *({name: getattr(r, name) for name in COMPARED_FIELDS} for r in records),
    ]

    def check(groups: list[dict], records: list[StoredBasis]) -> list[Stamp]:
        compare = partial(_compare_shape, groups, records, num_nodes, cell_name)
        values = [value for group in groups for value in group.values()]
        if not all(value is None or isinstance(value, Tensor) for value in values):
            return compare()  # The user has put an array in place of a tensor.
        names = *geometry, *(record.is_view for record in records)
        key = fingerprints([values], device)[0], names, num_nodes, device
        return basis_cache.remember('hierarchy', key, compare)

    return Verified(as_constant(check, groups, records))


def _compare_shape(
    groups: list[dict], records: list[StoredBasis], num_nodes: int, cell_name: str
) -> list[Stamp]:
    """Checks that level 0 has the checksum of the shape's cells, that it was made from
    one of the shape's bases, and that this basis still fits the positions and the fixed
    vertices. What the user has deleted is not checked. Returns the levels' stamps."""
    geometry, first, host_stamps, *fields = _on_host(*groups)
    coarse, *bases = (record._replace(**f) for record, f in zip(records, fields))
    stamps = [read_stamp(stamp.clone(), _OWNER) for stamp in host_stamps.values()]
    shape, stamp, size = Data(**geometry), stamps[0], len(first['cluster'])

    if num_nodes == size and cells_match(stamp, read_cells(shape, cell_name, size)):
        cluster = to_numpy(first['cluster']) + offsets(stamp.parts, stamp.nodes)
        if not bases:
            return stamps
        for basis in bases:
            if is_restriction(coarse, basis, cluster):
                check_shape(shape, basis)
                return stamps
    raise ValueError(
        'The hierarchy is stale: it was computed from other vertices, cells or modes '
        "than these. Apply 'AddMeshEigenbasis' and then 'HierarchicalClusterPool' "
        'again, after every step that changes the shape.'
    )


def _on_host(*groups: dict) -> list[dict]:
    """Returns the dictionaries with their tensors on the host, after one transfer."""
    tensors = [
        v.detach() for group in groups for v in group.values() if isinstance(v, Tensor)
    ]
    copies = iter(to_host(*tensors))
    return [
        {key: next(copies) if isinstance(v, Tensor) else v for key, v in group.items()}
        for group in groups
    ]
