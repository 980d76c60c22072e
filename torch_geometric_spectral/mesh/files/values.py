"""Moves values between the cells of a mesh and its vertices, in plain torch."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from ..elements import linear_elements
from .record import Cells, read_cells

_CHUNK = 2**18  # Measuring so many pieces at a time bounds the memory that it takes.


def cells_to_vertices(x: Tensor, data: Data, *, dim: int = -2) -> Tensor:
    r"""Gives each vertex the mean of the values on its cells, weighted by their areas
    or volumes. A vertex in no cell gets zero.

    It is differentiable in :obj:`x` and in :obj:`data.pos`.

    Args:
        x (torch.Tensor): Values :math:`(C)` or :math:`(*, C, F)`, on the cells of the
            file that :func:`from_meshio` read, or on the columns of :obj:`face` or
            :obj:`tetra`.
        data (torch_geometric.data.Data): A mesh, or a batch of meshes.
        dim (int, optional): The dimension of :obj:`x` that counts the cells. It is
            :obj:`-3` for the result of :func:`cell_gradients`. (default: :obj:`-2`)

    Example:
        >>> pos = torch.tensor([[0., 0.], [0., 1.], [3., 0.], [-1., 0.]])
        >>> mesh = Data(pos=pos, face=torch.tensor([[0, 2, 1], [0, 1, 3]]).T)
        >>> cells_to_vertices(torch.tensor([4., 8.]), mesh)
        tensor([5., 5., 4., 8.])
    """
    cells = read_cells(data)
    counts = {'cells': len(cells.pieces), 'pieces': cells.simplex.size(1)}
    x, dim = _rows_first(x, dim, counts)
    if len(x) != len(cells.pieces):
        cells = cells.unsplit()
    size = _sizes(data, cells)
    size = scatter(size, cells.parent(), 0, len(x))
    cell = cells.holder()
    return _mean(x[cell], size[cell], cells.nodes, len(data.pos)).movedim(0, dim)


def vertices_to_cells(
    x: Tensor, data: Data, *, dim: int = -2, pieces: bool = False
) -> Tensor:
    r"""Gives each cell the mean over its area or volume of the values at its vertices,
    which are interpolated linearly on each triangle or tetrahedron.

    It is differentiable in :obj:`x` and in :obj:`data.pos`.

    Args:
        x (torch.Tensor): Values :math:`(N)` or :math:`(*, N, F)` on the vertices.
        data (torch_geometric.data.Data): A mesh, or a batch of meshes.
        dim (int, optional): The dimension of :obj:`x` that counts the vertices.
            (default: :obj:`-2`)
        pieces (bool, optional): If :obj:`True`, returns a row for each column of
            :obj:`face` or :obj:`tetra`, as :func:`cell_gradients` does, in place of
            one for each cell of the file. (default: :obj:`False`)

    Example:
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> vertices_to_cells(torch.tensor([1., 2., 6.]), mesh)
        tensor([3.])
    """
    cells = read_cells(data)
    x, dim = _rows_first(x, dim, {'vertices': len(data.pos)})
    x = x[cells.simplex].mean(dim=0)
    return (x if pieces else pieces_to_cells(x, data, cells)).movedim(0, dim)


def pieces_to_cells(x: Tensor, data: Data, cells: Cells) -> Tensor:
    """Returns the mean of the rows of ``x`` over each cell's pieces, by their sizes."""
    if len(x) == len(cells.pieces):
        return x
    return _mean(x, _sizes(data, cells), cells.parent(), len(cells.pieces))


def _rows_first(x: Tensor, dim: int, counts: dict[str, int]) -> tuple[Tensor, int]:
    """Returns ``x`` as floats with the dimension ``dim`` first, and the place to which
    that returns. It refuses a length that is none of the ``counts``."""
    if not isinstance(x, Tensor):
        raise ValueError(
            f"'x' must be a tensor (got {type(x).__name__}). Convert it with "
            f"'torch.as_tensor'."
        )
    dim = 0 if x.dim() == 1 and dim == -2 else dim
    if not -x.dim() <= dim < x.dim() or x.size(dim) not in counts.values():
        has = ' and '.join(f'{count} {name}' for name, count in counts.items())
        fits = [i - x.dim() for i, n in enumerate(x.shape) if n in counts.values()]
        raise ValueError(
            f"'x' has the shape {list(x.shape)}, but the mesh has {has}. "
            + (f'Pass dim={fits[-1]}.' if fits else 'Give it a row for each.')
        )
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    return x.movedim(dim, 0), dim


def _sizes(data: Data, cells: Cells) -> Tensor:
    """Returns the size of each piece, in float64 so that any unit of length fits. A
    flat piece gets a tiny size, so that flat pieces alone still have a mean."""
    dtype = torch.float32 if data.pos.device.type == 'mps' else torch.float64
    chunks = cells.simplex.split(_CHUNK, dim=1)
    size = torch.cat([linear_elements(data.pos, chunk, dtype).size for chunk in chunks])
    return size.clamp(min=torch.finfo(dtype).tiny ** 0.5)


def _mean(x: Tensor, weight: Tensor, index: Tensor, count: int) -> Tensor:
    """Returns the weighted mean of the rows of ``x`` with each ``index``."""
    # ONNX Runtime's threads would lose terms of an 'index_add' with repeated ids.
    share = weight / scatter(weight, index, 0, count)[index]
    wide = torch.promote_types(x.dtype, torch.float32)
    terms = x * share.to(wide).view(-1, *[1] * (x.dim() - 1))
    return scatter(terms, index, 0, count).to(x.dtype)
