"""Functions of a field on a mesh that use its cells, and not its modes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.stored import CELL_VALUES, is_basis, read_basis
from ..mesh.eigenbasis import check_shape
from ..mesh.elements import gradients_on_cells, linear_elements
from ..mesh.extension import extend_fixed_rows
from ..mesh.files.record import RECORD
from ..mesh.shape import as_tensor, cell_attribute, read_cells
from ..tracing import as_constant, is_eager, is_exporting
from .guards import check_result_size, read_signal


def cell_gradients(x: Tensor, data: Data) -> Tensor:
    r"""Returns the gradient in space of a field on each triangle or tetrahedron, as
    linear finite elements have it. It needs no eigenbasis, and is differentiable in
    :obj:`x` and in :obj:`data.pos`, so a loss can hold a strain or a flux.

    On a curved surface, the gradient lies in the plane of its triangle. A cell that is
    too flat to compute with gets zeros.

    Args:
        x (torch.Tensor): Values at the vertices, of shape :math:`(*, N, F)`.
        data (torch_geometric.data.Data): A mesh or a batch, with :obj:`pos`
            :math:`(N, D)`, and with :obj:`tetra` or else :obj:`face`.

    Returns:
        A tensor of shape :math:`(*, T, F, D)` for the :math:`T` cells. Its entry
        :obj:`[t, i, j]` is the slope of channel :obj:`i` along the axis :obj:`j`.

    Example:
        >>> pos = torch.tensor([[0., 0.], [2., 0.], [0., 1.]])
        >>> mesh = Data(pos=pos, face=torch.tensor([[0], [1], [2]]))
        >>> cell_gradients(torch.tensor([[1.], [5.], [4.]]), mesh)
        tensor([[[2., 3.]]])
    """
    x = read_signal(x)
    pos, cell = _read_mesh(data, x.device)
    _check_rows(x, pos.size(0), data)
    check_result_size(*x.shape[:-2], cell.size(1), x.size(-1), pos.size(1))
    dtype = torch.promote_types(x.dtype, torch.float32)
    out = gradients_on_cells(x.to(dtype), cell, linear_elements(pos, cell, dtype).hats)
    # Under autocast the slopes stay in float32, since float16 could not hold them.
    return out if torch.is_autocast_enabled(x.device.type) else out.to(x.dtype)


def harmonic_extension(x: Tensor, data: Data, attr_name: str = 'eigenbasis') -> Tensor:
    r"""Returns the solution of Laplace's equation that equals :obj:`x` on the vertices
    which :class:`AddMeshEigenbasis` fixed with :obj:`dirichlet`. The other rows of
    :obj:`x` are ignored, and may be NaN. No flux crosses the rest of the boundary.

    It solves exactly, with the Laplacian of the basis but not with its modes. All
    fields share one factorisation, which :obj:`basis_cache` keeps. A component without
    a fixed vertex gets zeros. The result is differentiable in :obj:`x` and in
    :obj:`data.pos`.

    Args:
        x (torch.Tensor): Values at the vertices, of shape :math:`(*, N, F)`.
        data (torch_geometric.data.Data): A shape or a batch, with its basis.
        attr_name (str, optional): As given to the transform.
            (default: :obj:`"eigenbasis"`)

    Example:
        >>> from torch_geometric_spectral import AddMeshEigenbasis
        >>> pos = torch.tensor([[0., 0.], [1., 0.], [0., 1.], [-1., 0.], [0., -1.]])
        >>> face = torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4], [2, 3, 4, 1]])
        >>> mesh = AddMeshEigenbasis(dirichlet=True)(Data(pos=pos, face=face))
        >>> harmonic_extension(torch.tensor([[0., 1., 2., 3., 6.]]).T, mesh).T
        tensor([[3., 1., 2., 3., 6.]])
    """
    if is_exporting():
        raise ValueError(
            "'harmonic_extension' cannot be exported. On a fixed mesh it is a matrix: "
            'extend the columns of the identity at the fixed vertices beforehand, and '
            'multiply by the result.'
        )
    return _harmonic_extension(read_signal(x), data, attr_name)


@torch.compiler.disable(reason='It checks the mesh, and solves on the host.')
def _harmonic_extension(x: Tensor, data: Data, attr_name: str) -> Tensor:
    basis: Any = getattr(data, attr_name, None)
    fixed = read_basis(basis).fixed if is_basis(basis) else None
    if fixed is None or not as_constant(bool, fixed.any()):
        raise ValueError(
            f"'{attr_name}' holds no basis with fixed vertices, so there are no values "
            f"to extend. Apply 'AddMeshEigenbasis' with dirichlet=True, or with the "
            f'name of a mask.'
        )
    stored = read_basis(basis)
    checked = check_shape(data, stored)
    _check_rows(x, len(fixed), data)
    stored.check_signal(x.size(-2), x.device)
    out = extend_fixed_rows(x.movedim(-2, 0), data, stored, checked)
    return out.movedim(0, -2).contiguous()


def _read_mesh(data: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the positions and the cells as tensors. It reads the cells' ids only
    where that costs no wait for a device."""
    name = cell_attribute(data)
    pos, cell = getattr(data, 'pos', None), getattr(data, name, None)
    if pos is None or cell is None:
        raise ValueError(
            "'data' needs 'pos', and cells as 'face' or 'tetra'. Use 'from_meshio' for "
            "other kinds of cells, and give 'FaceToEdge' remove_faces=False."
        )
    if not isinstance(pos, Tensor):
        pos = as_tensor(pos, device)
    if pos.dim() != 2 or pos.size(1) not in (2, 3) or pos.is_complex():
        raise ValueError(
            f"'pos' must hold real numbers in shape [N, 3], or [N, 2] in the plane "
            f'(got {list(pos.shape)}). Give each vertex one row of coordinates.'
        )
    is_plain = isinstance(cell, Tensor) and cell.dtype == torch.long and cell.dim() == 2
    fits = is_plain and cell.size(0) == (3 if name == 'face' else 4)
    if not fits or (cell.is_cpu and is_eager()):
        checked = read_cells(data, name, pos.size(0))
        cell = cell if fits else torch.tensor(checked, device=device).t()
    for key, tensor in (('pos', pos), (name, cell)):
        if tensor.device != device:
            raise ValueError(
                f"'{key}' is on {tensor.device}, but 'x' is on {device}. Move them "
                f"together, with 'data.to(device)'."
            )
    return pos, cell


def _check_rows(x: Tensor, num_nodes: int, data: Any) -> None:
    if x.size(-2) != num_nodes:
        tables = [getattr(data, name, None) for name in ('face', 'tetra')]
        tables.append(getattr(data, RECORD, {}).get('pieces'))
        counts = [np.shape(table)[-1] for table in tables if table is not None]
        other = 'Put the vertices in the last dimension but one.'
        cure = CELL_VALUES if x.size(-2) in counts else other
        raise ValueError(
            f"'x' has {x.size(-2)} rows, but the mesh has {num_nodes} vertices. {cure}"
        )
