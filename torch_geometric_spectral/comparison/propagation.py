"""Label propagation, the rival that uses the training labels and no features, and the
matrix along which APPNP propagates."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import LabelPropagation
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import remove_self_loops, to_torch_csr_tensor

from .targets import Targets

# Each pair is an alpha and a number of steps. Below 1, this is the method of Zhou et
# al. (2004, "Learning with local and global consistency"), run until alpha to the power
# of the steps is small. At 1 the known labels are restored after each step, as Zhu and
# Ghahramani do (2002, "Learning from labeled and unlabeled data with label
# propagation").
_SETTINGS = (0.5, 10), (0.9, 50), (0.99, 300), (1.0, 300)


def propagate_labels(
    graph: Data, rows: Tensor, y: Tensor, targets: Targets
) -> Iterator[Tensor]:
    """Yields the outputs of all nodes for each setting, given the labels ``y`` of the
    training ``rows``. All tensors are on the host.

    We propagate the labels and the mask of the known ones, and divide the two. Each
    node then gets a weighted mean of the training labels. That picks the same class as
    the usual form, and also serves real numbers and labels that are partly missing.
    """
    if y.dim() == 1:
        y, known = F.one_hot(y, targets.width), torch.ones(len(y), 1)
    else:
        known = ~y.isnan()
    # Labels from hundreds of hops away would underflow in float32.
    y = y.double()
    given = torch.cat([y.nan_to_num(), known.double()], dim=1)
    start = given.new_zeros(graph.num_nodes, given.size(1)).index_put_([rows], given)
    is_known = known.bool().expand_as(y)
    fixed = torch.zeros_like(start, dtype=torch.bool)
    fixed[rows] = torch.cat([is_known, known.bool()], dim=1)
    edge_index, weight = remove_self_loops(graph.edge_index, graph.edge_weight)
    # PyG normalises the weights of a matrix, but not those of an edge list.
    matrix = _matrix(edge_index, weight.double(), graph.num_nodes)

    for alpha, steps in _SETTINGS:
        model = LabelPropagation(min(steps, graph.num_nodes), alpha)
        restore = partial(torch.where, fixed & (alpha == 1), start)
        out = model(start, matrix, post_step=restore)
        total, mass = out.tensor_split([y.size(1)], dim=1)
        # A node that no label reaches gets the mean of all training labels.
        mean = (total / mass).where(mass > 0, y.nanmean(dim=0).nan_to_num())
        if targets.metric == 'mae':
            yield mean
        else:
            yield mean.log() if targets.y.dim() == 1 else mean.clamp(max=1).logit()


def normalised_adjacency(graph: Data) -> Tensor:
    """Returns the matrix of ``GCNConv``, for a graph that has its self-loops."""
    n = graph.num_nodes
    edges = gcn_norm(graph.edge_index, graph.edge_weight, n, add_self_loops=False)
    return _matrix(edges[0], edges[1], n)


def _matrix(edge_index: Tensor, weight: Tensor, n: int) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Sparse (CSR|invariant)')
        return to_torch_csr_tensor(edge_index, weight, n)
