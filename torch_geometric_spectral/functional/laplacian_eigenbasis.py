"""Computes the eigenbasis of a graph from its edges, with no ``Data`` object."""

from typing import Optional

import torch
from torch_geometric.typing import Adj, OptTensor

from ..basis.compute import build_basis
from ..basis.stored import BasisDict
from ..checks import positive_int
from ..devices import to_device
from ..inputs.adjacency import read_edges
from ..laplacians.graph import GraphLaplacian, check_graph_options


def laplacian_eigenbasis(
    edge_index: Adj,
    edge_weight: OptTensor = None,
    num_nodes: Optional[int] = None,
    k: int = 64,
    normalization: Optional[str] = 'sym',
    *,
    dtype: torch.dtype = torch.float32,
    symmetrize: bool = False,
    regularization: float = 0.0,
) -> BasisDict:
    r"""Computes the lowest eigenpairs of the Laplacian of each connected
    component of an undirected graph.

    An eigenspace that :obj:`k` would cut is dropped whole. Self-loops are
    ignored, duplicate edges add up, and a zero weight is no edge.

    Args:
        edge_index (torch.Tensor or SparseTensor): The edges, in both directions,
            or an adjacency matrix of torch, NumPy or SciPy.
        edge_weight (torch.Tensor, optional): Non-negative similarities. A
            matrix carries its own. (default: :obj:`None`)
        num_nodes (int, optional): The number of nodes, which is needed if the
            last ones are isolated. (default: :obj:`None`)
        k (int, optional): The most modes that a component keeps.
            (default: :obj:`64`)
        normalization (str, optional): :obj:`"sym"` for
            :math:`\mathbf{I} - \mathbf{D}^{-1/2} \mathbf{W} \mathbf{D}^{-1/2}`,
            or :obj:`None` for :math:`\mathbf{D} - \mathbf{W}`.
            (default: :obj:`"sym"`)
        dtype (torch.dtype, optional): :obj:`torch.float32` or
            :obj:`torch.float64`. (default: :obj:`torch.float32`)
        symmetrize (bool, optional): If :obj:`True`, takes a directed graph, and
            uses :math:`(\mathbf{W} + \mathbf{W}^{\top}) / 2`. Layers then accept
            this basis together with the directed edges. (default: :obj:`False`)
        regularization (float, optional): A number that is added to each degree in
            :obj:`"sym"`, so that the lowest modes do not settle on small, loosely
            attached parts of a sparse graph. (default: :obj:`0.0`)

    Returns:
        A dictionary of tensors on the device of :obj:`edge_index`. For :math:`N`
        nodes in :math:`C` components, its public entries are :obj:`"vectors"`
        :math:`(N, k)`, :obj:`"values"` :math:`(C, k)`, ascending and then padded
        with zeros, :obj:`"count"` :math:`(C)`, the modes that each component
        keeps, and :obj:`"component"` :math:`(N)`, the component of each node.

    Example:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> basis = laplacian_eigenbasis(path, k=4, normalization=None)
        >>> basis['values'], basis['count']
        (tensor([[0., 1., 3., 0.]]), tensor([3]))
    """
    k = positive_int('k', k)
    options = check_graph_options(normalization, symmetrize, regularization, dtype)
    edge_index, edge_weight, n = read_edges(edge_index, edge_weight, num_nodes, k)
    laplacian = GraphLaplacian.from_edges(edge_index, edge_weight, n, options)
    device = edge_index.device
    return to_device(build_basis(laplacian, k, dtype, device), device)
