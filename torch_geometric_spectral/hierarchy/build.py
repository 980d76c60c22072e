"""Computes a hierarchy: clusters the nodes, contracts each cluster, and repeats.

A graph's levels solve for their own modes. A shape's levels inherit the shape's modes,
as ``mesh/levels.py`` explains.
"""

from collections.abc import Callable
from typing import Optional

import numpy as np
import torch
from torch_geometric.data import Data

from ..basis.disk import load_or_build
from ..basis.stored import read_basis
from ..devices import to_device
from ..inputs.checksum import checksum, is_wide
from ..inputs.graph import Graph, undirected_graph
from ..inputs.store import read_graph, record_weight_attr
from ..laplacians.graph import GraphLaplacian, GraphOptions
from ..laplacians.laplacian import Flag
from ..mesh.copies import first_copies
from ..mesh.eigenbasis import check_mesh_eigenbasis
from ..mesh.levels import restrict_basis
from ..mesh.seams import mark_seams, translations
from ..mesh.shape import read_shape
from ..mesh.vertex_graph import vertex_graph
from .contract import contract
from .stored import LevelDict, write_level

# A clustering returns the cluster of each node. It takes the graph, the number of the
# level that is being built, the device of the data, and each node's area or volume. The
# last argument is None unless the graph comes from a shape.
Clustering = Callable[[Graph, int, torch.device, Optional[np.ndarray]], np.ndarray]


def graph_levels(
    data: Data,
    clustering: Clustering,
    num_levels: int,
    k: Optional[int],
    *,
    weight_attr: Optional[str],
    symmetrize: bool,
    normalization: Optional[str],
    cache_dir: Optional[str],
) -> dict[int, LevelDict]:
    """Returns the hierarchy of a graph. The options are the transform's."""
    edge_index, edge_weight, n = read_graph(data, weight_attr)
    # All weights are rounded to the precision in which they are stored. Each level is
    # then computed from exactly the graph that 'coarsen' hands out for the level below.
    graph = undirected_graph(edge_index, edge_weight, n, symmetrize).rounded()
    levels, device = {}, edge_index.device
    for i in range(num_levels):
        cluster = clustering(graph, i, device, None)
        below, graph = graph, contract(graph, cluster).rounded()
        wide = is_wide(below)
        flags = Flag(Flag.SYMMETRIZED * symmetrize | Flag.WIDE * wide)
        levels[i] = write_level(cluster, graph, flags, checksum(below, wide), device)
        if k is not None:
            laplacian = GraphLaplacian(graph, GraphOptions(normalization))
            basis = load_or_build(laplacian, k, torch.float32, device, cache_dir)
            levels[i]['basis'] = basis
    levels[0] |= record_weight_attr(weight_attr, device)
    return levels


def shape_levels(
    data: Data,
    clustering: Clustering,
    num_levels: int,
    k: Optional[int],
    basis_name: str,
) -> dict[int, LevelDict]:
    """Returns the hierarchy of the shape whose basis is in ``data[basis_name]``."""
    check_mesh_eigenbasis(data, basis_name)
    shape, vectors = read_shape(data), read_basis(data[basis_name]).vectors
    k = k or vectors.size(1)
    if k > vectors.size(1):
        raise ValueError(
            f'The levels take their k={k} modes from the eigenbasis, which has '
            f"k={vectors.size(1)}. Lower this 'k', or raise that of "
            f"'AddMeshEigenbasis'."
        )
    below = read_basis({key: t.cpu() for key, t in data[basis_name].items()})
    # Vertices that were welded, or joined across a periodic seam, each have a row in
    # the basis. They are a single node of the graph, so that they get the same cluster.
    first = first_copies(shape, below)
    graph, node_of_row, area = vertex_graph(shape, below, first)
    pos, periods = shape.pos, translations(shape.pos, first)
    levels, device, cell_checksum = {}, vectors.device, shape.checksum()
    for i in range(num_levels):
        cluster = clustering(graph, i, device, area)
        graph, area = contract(graph, cluster), np.bincount(cluster, area)
        cluster = cluster[node_of_row]
        basis = restrict_basis(below, cluster, k)
        if len(periods) > 0:
            pos = mark_seams(basis, cluster, pos, periods)
        levels[i] = write_level(cluster, graph, Flag.NONE, cell_checksum, device)
        levels[i]['basis'] = to_device(basis, device)
        below, node_of_row = read_basis(basis), np.arange(graph.num_nodes)
    return levels
