"""Moves features between the levels of a hierarchy."""

from torch import Tensor

from ..basis.stored import CELL_VALUES, read_basis
from .level import Level
from .reduce import reduce_rows


def _node_dim(
    x: Tensor, expected: int, which: str, level: Level, cure: str = CELL_VALUES
) -> int:
    """Returns the dimension of ``x`` that holds the nodes, or refuses ``x`` unless it
    has the ``expected`` number of them. ``which`` names their level in the error, and
    a shape's error ends with ``cure``, which is an argument since a script cannot read
    a global string."""
    if x.device != level.cluster.device:
        raise ValueError(
            f"The level is on {level.cluster.device}, but 'x' is on {x.device}. Move "
            f"the graph with 'data.to(device)', and then call 'get_level'."
        )
    dim = max(x.dim() - 2, 0)
    if x.dim() == 0 or x.size(dim) != expected:
        is_of_shape = False
        basis = level.basis
        if basis is not None:
            is_of_shape = read_basis(basis).share is not None
        raise ValueError(
            f"'x' must have shape [{expected}], [{expected}, F] or [..., {expected}, "
            f'F], for the nodes of {which} (got {list(x.shape)}). Put the nodes '
            f'in the last dimension but one, and go through the levels in order.'
            + (f' {cure}' if is_of_shape else '')
        )
    return dim


def cluster_pool(x: Tensor, level: Level, reduce: str = 'max') -> Tensor:
    r"""Reduces the features of the level below over each cluster of :obj:`level`.

    Args:
        x (torch.Tensor): Features or labels, of shape :math:`(N)` or
            :math:`(*, N, F)`.
        level (Level): From :func:`get_level`.
        reduce (str, optional): :obj:`"max"`, :obj:`"min"`, :obj:`"mean"`,
            :obj:`"sum"`, :obj:`"mul"` or :obj:`"any"`, as in PyG's :obj:`scatter`,
            whose aliases, such as :obj:`"add"`, work too. On a surface, the mean is
            taken by area. :obj:`"mode"` gives the commonest value, and the smallest
            where several tie. Complex numbers have no order, and so no maximum, minimum
            or mode. (default: :obj:`"max"`)
    """
    dim = _node_dim(x, level.cluster.size(0), 'the level below', level)
    # Scattering the rows of a matrix is several times as fast as scattering along a
    # middle dimension, so all other dimensions are flattened into columns.
    moved = x.movedim(dim, 0)
    rows = moved.unsqueeze(-1).flatten(1).contiguous()
    out = reduce_rows(rows, level.cluster, level.num_nodes, reduce, level.basis)
    shape = [level.num_nodes] + list(moved.shape[1:])
    return out.reshape(shape).movedim(0, dim).contiguous()


def cluster_unpool(x: Tensor, level: Level) -> Tensor:
    r"""Copies each cluster's features to the cluster's nodes in the level below.

    Args:
        x (torch.Tensor): Features or labels, of shape :math:`(M)` or
            :math:`(*, M, F)`.
        level (Level): From :func:`get_level`.
    """
    dim = _node_dim(x, level.num_nodes, 'this level', level)
    return x.index_select(dim, level.cluster)
