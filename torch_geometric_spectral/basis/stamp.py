"""The stamp that ties a stored basis or hierarchy to the input that it came from.

A stamp is one row of five integers for each graph, so PyG's batching stacks stamps into
a table. Stored data depends on its columns, which ``docs/storage.md`` lists.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..inputs.checksum import edge_checksums, weight_bits
from ..inputs.graph import Graph, undirected_graph
from ..laplacians.laplacian import Flag
from ..tracing import to_numpy

FORMAT = 3  # This release writes this format, and reads every earlier one too.
# The fourth column holds three numbers: ``Stamp.option`` in its low 48 bits,
# ``Stamp.flags`` in the next 8, and above them a code for ``Stamp.tol``. The code is 0
# for exact modes, and 10 e + d for the tolerance d / 10^e.
FLAG_SHIFT, _TOL_SHIFT = 48, 56


class Stamp(NamedTuple):
    """The fields of a stamp, on the host, each with one entry for each graph. A stamp
    belongs to a basis, or to a level of a hierarchy."""

    version: np.ndarray  # The format in which the graph's data was stored.
    nodes: np.ndarray  # The number of nodes.
    parts: np.ndarray  # The number of a basis's components, or of a level's clusters.
    option: np.ndarray  # A basis's ``Kind``, or a level's number of edges.
    flags: np.ndarray  # The bits of ``Flag``.
    checksum: np.ndarray  # The checksum of the edges, or of a mesh's cells.
    code: np.ndarray  # The code of the tolerance.

    @property
    def tol(self) -> np.ndarray:
        """The tolerance of the solve, rounded up to one digit, or 0 for none."""
        return self.code % 10 / 10.0 ** (self.code // 10)


def make_stamp(
    nodes: int, parts: int, option: int, flags: Flag, checksum: int
) -> np.ndarray:
    """Returns the stamp of one graph, as a table with a single row."""
    row = [FORMAT, nodes, parts, option + (int(flags) << FLAG_SHIFT), checksum]
    return np.array([row], dtype=np.int64)


def record_tol(stamp: np.ndarray, tol: float) -> None:
    """Notes in the stamp that the eigenvalues may have this relative error."""
    mantissa, exponent = f'{tol:e}'.split('e')
    # A digit that is rounded up to 10 is a 1 in the next place.
    carry, digit = divmod(math.ceil(float(mantissa)), 10)
    stamp[:, 3] += (10 * (-int(exponent) - carry) + digit + carry) << _TOL_SHIFT


def read_stamp(stamp: Tensor, what: str = 'The eigenbasis') -> Stamp:
    """Copies a stamp to the host. ``what`` names its owner in an error message."""
    version, nodes, parts, option, checksum = to_numpy(stamp).T
    check_format(int(version.max()), what)
    code, option = np.divmod(option, 1 << _TOL_SHIFT)
    flags, option = np.divmod(option, 1 << FLAG_SHIFT)
    return Stamp(version, nodes, parts, option, flags, checksum, code)


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise ValueError(
            f'{what} has format {version}, and this release of '
            f'torch-geometric-spectral reads up to format {FORMAT}. Upgrade the '
            f'package, or delete the stored data and compute it again.'
        )


def offsets(counts: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Returns what must be added to ids that count within each graph, so that they
    count across the batch. Graph ``i`` uses ``counts[i]`` different ids, such as one
    for each component, and lists ``repeats[i]`` of them, such as one for each node."""
    return np.repeat(counts.cumsum() - counts, repeats)


def edges_match_as_given(
    stamp: Tensor, ends: Tensor, weight: OptTensor, num_nodes: int
) -> Tensor:
    """The quick half of :func:`edges_match`, which does not wait for a device.

    A result of true is final. A result of false may only mean that the edge list is not
    in canonical form, for example because it repeats an edge.
    """
    sums = edge_checksums(ends, weight, stamp[:, 1], num_nodes)
    return ((ends >= 0) & (ends < num_nodes)).all() & (sums == stamp[:, 4]).all()


def edges_match(stamp: Tensor, ends: Tensor, weight: OptTensor, num_nodes: int) -> bool:
    """Whether these are the edges of the stamped graphs. ``num_nodes`` must be the
    number of nodes that the stamp counts."""
    if edges_match_as_given(stamp, ends, weight, num_nodes):
        return True
    weight = None if weight is None else weight.detach()
    return canonical_edges_match(
        read_stamp(stamp), partial(undirected_graph, ends, weight, num_nodes)
    )


def canonical_edges_match(
    stamp: Stamp,
    canonical: Callable[[bool], Graph],
    add_up: Optional[Callable[[np.ndarray], np.ndarray]] = None,
) -> bool:
    """The slow half of :func:`edges_match`, which first puts the edges into
    canonical form, as was done when the stamp was made.

    ``canonical(symmetrize)`` must return the graph in that form. If this rank holds
    only some of the edges, ``add_up`` must sum the checksums over all ranks.
    """
    try:
        graph = canonical(bool((stamp.flags & Flag.SYMMETRIZED).any()))
    except ValueError:  # No stamp can have been made from edges that are refused.
        return False
    # A graph with weights beyond float32's range hashes its weights in another way.
    graph_of_edge = stamp.nodes.cumsum().searchsorted(graph.row, 'right')
    wide = (stamp.flags & Flag.WIDE > 0)[graph_of_edge]
    bits, sizes = map(torch.from_numpy, (weight_bits(graph.weight, wide), stamp.nodes))
    sums = edge_checksums(graph.edge_index(), None, sizes, graph.num_nodes, bits)
    total = sums.numpy() if add_up is None else add_up(sums.numpy())
    return bool((total == stamp.checksum).all())
