"""The transforms: many small graphs, the disk cache and the hierarchy."""

import tempfile

import numpy as np
import torch
from scipy.sparse.csgraph import laplacian
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    HierarchicalClusterPool,
    get_level,
)

from ..harness import Row
from .tools import K, interleaved


def _dense_laplacian(data: Data) -> torch.Tensor:
    (adjacency,) = to_dense_adj(data.edge_index, max_num_nodes=data.num_nodes).double()
    return torch.from_numpy(laplacian(adjacency.numpy(), normed=True))


def many_graphs(graphs: list[Data], rounds: int) -> Row:
    """The bare loops are handed their float64 Laplacians ready-made."""
    transform = AddLaplacianEigenbasis(K)
    matrices = [_dense_laplacian(data) for data in graphs]
    for data, matrix in zip(graphs, matrices):
        basis = transform(data).eigenbasis
        v, values = basis['vectors'].double(), basis['values'][basis['component']]
        assert (matrix @ v - v * values).abs().max() < 1e-4
    steps = {
        "NumPy's eigh": lambda: [np.linalg.eigh(matrix.numpy()) for matrix in matrices],
        "torch's eigh": lambda: [torch.linalg.eigh(matrix) for matrix in matrices],
        'ours': lambda: [transform(data) for data in graphs],
    }
    return {'seconds': interleaved(steps, rounds)}


def disk_cache(data: Data, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        fresh = AddLaplacianEigenbasis(K)
        cached = AddLaplacianEigenbasis(K, cache_dir=folder)
        steps = {'solve': lambda: fresh(data), 'hit': lambda: cached(data)}
        seconds = interleaved(steps, rounds)
        assert torch.equal(*(step().eigenbasis['vectors'] for step in steps.values()))
    return {'seconds': seconds}


def hierarchy(data: Data, rounds: int) -> Row:
    matching, covering = (
        HierarchicalClusterPool(3, method=m) for m in ('matching', 'covering')
    )
    assert get_level(matching(data), 2).num_nodes == -(-data.num_nodes // 8)
    steps = {
        'eigenbasis': lambda: AddLaplacianEigenbasis(K)(data),
        'matching': lambda: matching(data),
        'covering': lambda: covering(data),
    }
    return {'seconds': interleaved(steps, rounds)}
