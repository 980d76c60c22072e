"""The format in which a hierarchy is stored, with its one writer and its one reader.

On ``Data`` a hierarchy is a dictionary from 0, 1, ... to the levels, and a level is a
dictionary of plain tensors, so that PyG can batch, move and save it. All ids count
within their own graph, since PyG cannot know how much to add to them in a batch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stamp import make_stamp
from ..basis.stored import BasisDict, read_basis
from ..devices import to_device
from ..inputs.checksum import is_wide
from ..inputs.graph import Graph
from ..laplacians.laplacian import Flag

LevelDict = dict[str, Any]


class StoredLevel(NamedTuple):
    """One level of a graph or a batch. The fields are the dictionary's entries."""

    cluster: Tensor  # [nodes below]: the cluster of each node of the level below.
    edges: Tensor  # [E, 2]: the sorted edges between the clusters.
    weight: Tensor  # [E]
    # [graphs, 5]: the record that ties the level to its input (see ``basis/stamp.py``).
    # It counts the nodes below, the clusters and the edges between the clusters. It
    # also has the checksum of the edges below, or of a shape's cells.
    stamp: Tensor
    basis: Optional[BasisDict]  # It exists if the transform had 'k' or 'surface'.
    # The transform's 'weight_attr', as bytes. Only level 0 has it, and only if it is
    # not the default name.
    weight_attr: Optional[Tensor]
    # An empty tensor, which says that the edges below may differ from the stamped ones.
    # After edge dropout, ``coarsen`` adds it to the first of the remaining levels.
    edge_dropout: Optional[Tensor]

    @property
    def is_of_shape(self) -> bool:
        """Whether the level was made with ``surface=True``, and not from edges."""
        return self.basis is not None and read_basis(self.basis).share is not None


def write_level(
    cluster: np.ndarray, coarse: Graph, flags: Flag, checksum: int, device: torch.device
) -> LevelDict:
    """Returns the level whose graph is ``coarse``, as yet without a basis. The
    ``checksum`` and the ``flags`` describe what it was computed from."""
    if not np.isfinite(coarse.weight).all():
        raise ValueError('The summed edge weights overflow. Rescale the weights.')
    # A graph is wide if it has weights that float32 cannot hold.
    flags |= Flag.WIDE * is_wide(coarse)
    sizes = len(cluster), coarse.num_nodes, len(coarse.row)
    level = {
        'cluster': cluster,
        'edges': np.stack([coarse.row, coarse.col], axis=1),
        'weight': coarse.weight.astype(np.float64 if flags & Flag.WIDE else np.float32),
        'stamp': make_stamp(*sizes, flags, checksum),
    }
    return to_device({key: torch.from_numpy(a) for key, a in level.items()}, device)


def allow_edge_dropout(level: LevelDict) -> LevelDict:
    """Returns a copy of the level that takes any edges on the nodes below it."""
    return level | {'edge_dropout': level['stamp'].new_empty(0)}


def is_hierarchy(value: Any) -> bool:
    """Whether a value, which may be of any type, is a stored hierarchy."""
    first = value.get(0) if isinstance(value, Mapping) else None
    return isinstance(first, Mapping) and 'cluster' in first and 'stamp' in first


def read_levels(data: Data, attr_name: str) -> list[StoredLevel]:
    """Returns the levels in this attribute, from the finest to the coarsest. It reads
    no tensor's values, and does not check that they still belong to ``data``."""
    levels: Any = getattr(data, attr_name, None)
    if not is_hierarchy(levels):
        raise ValueError(
            f"The graph has no hierarchy in '{attr_name}', or no level is left. Apply "
            f"'HierarchicalClusterPool' first, and add 1 to 'num_levels' for each call "
            f"of 'coarsen'. If the data set was processed before, open it with "
            f"'force_reload=True'."
        )
    return [
        StoredLevel(*map(levels[i].get, StoredLevel._fields))
        for i in range(len(levels))
    ]
