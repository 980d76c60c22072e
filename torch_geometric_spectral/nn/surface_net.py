"""A residual network of ``SurfaceConv`` layers."""

from typing import Any, Dict, Optional

import torch
from torch import Tensor
from torch.nn import Dropout, LayerNorm, ModuleList
from torch_geometric.nn import Linear
from torch_geometric.typing import OptTensor
from torch_geometric.utils import scatter

from ..basis.stored import StoredBasis, read_basis
from ..checks import check_parameter_size, positive_int
from ..mesh.eigenbasis import checked_cells
from ..parts.refusals import check_all_nodes
from .base import check_features
from .fixed_values import extend_fixed_values, may_have_fixed_vertices
from .surface_conv import SurfaceConv


class _Block(torch.nn.Module):
    def __init__(self, channels: int, dropout: float, **kwargs: Any) -> None:
        super().__init__()
        self.norm = LayerNorm(channels)
        self.conv = SurfaceConv(channels, channels, **kwargs)
        self.dropout = Dropout(dropout)
        self.lin = Linear(channels, channels)

    def reset_parameters(self) -> None:
        for module in (self.norm, self.conv, self.lin):
            module.reset_parameters()

    def forward(self, x: Tensor, basis: Dict[str, Tensor]) -> Tensor:
        return x + self.lin(self.dropout(self.conv(self.norm(x), basis).relu()))


class SurfaceNet(torch.nn.Module):
    r"""A residual network of :class:`SurfaceConv` layers, with an output for each
    vertex, each face or each whole shape.

    Between two linear layers, each block adds :obj:`Linear(ReLU(SurfaceConv(
    LayerNorm(x))))` to its input. Nothing is normalised across vertices, so no output
    depends on the rest of the batch, in training either.

    The modes are zero on the vertices that :obj:`dirichlet` fixes, so no filter sees
    the features there. The first linear layer's output is therefore continued from
    those vertices into the interior, about harmonically, in an eighth of the
    channels. A checkpoint from release 0.3 or earlier loads without this step.

    Args:
        in_channels (int): The size of each input sample, or :obj:`-1` to derive it
            from the first input.
        hidden_channels (int): The size of each hidden sample.
        num_layers (int): The number of blocks, at most 1,000.
        out_channels (int, optional): The size of each output sample. With
            :obj:`None`, :obj:`hidden_channels`. (default: :obj:`None`)
        dropout (float, optional): The dropout probability after each ReLU.
            (default: :obj:`0.0`)
        **kwargs (optional): Options of :class:`SurfaceConv`, such as :obj:`k`.

    Example:
        >>> from torch_geometric.data import Data
        >>> from torch_geometric_spectral import AddMeshEigenbasis
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> basis = AddMeshEigenbasis()(mesh).eigenbasis
        >>> SurfaceNet(3, 16, 2, out_channels=4)(mesh.pos, basis, face=mesh.face).shape
        torch.Size([1, 4])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: Optional[int] = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_channels = positive_int('in_channels', in_channels, least=-1)
        self.hidden_channels = width = positive_int('hidden_channels', hidden_channels)
        self.num_layers = positive_int('num_layers', num_layers, most=1000)
        self.out_channels = positive_int(
            'out_channels', width if out_channels is None else out_channels
        )
        # The size limit covers all blocks together. A block has up to seven matrices of
        # shape [width, width].
        rows = self.in_channels + 7 * width * self.num_layers + self.out_channels
        check_parameter_size(width * rows, "the channels or 'num_layers'")
        self.lin_in = Linear(self.in_channels, width)
        self.blocks = ModuleList(
            _Block(width, dropout, **kwargs) for _ in range(self.num_layers)
        )
        self.norm = LayerNorm(width)
        self.lin_out = Linear(width, self.out_channels)
        # Only the presence of this buffer counts. It goes into every checkpoint, so
        # that a model which was trained without the extension can go on without it.
        self.extends: OptTensor
        self.register_buffer('extends', torch.ones(()))

    def reset_parameters(self) -> None:
        r"""Resets all learnable parameters of the module."""
        modules: list[Any] = [self.lin_in, *self.blocks, self.norm, self.lin_out]
        for module in modules:
            module.reset_parameters()
        self.extends = self.norm.bias.new_ones(())

    def forward(
        self,
        x: Tensor,
        basis: Dict[str, Tensor],
        batch: OptTensor = None,
        face: OptTensor = None,
    ) -> Tensor:
        r"""Returns one row for each face if :obj:`face` is given, else for each shape
        if :obj:`batch` is given, and else for each vertex. No features pass between the
        shapes of a batch, whether :obj:`batch` is given or not.

        Args:
            x (torch.Tensor): The vertex features :math:`(*, N, F)`.
            basis (dict): From :class:`AddMeshEigenbasis`.
            batch (torch.Tensor, optional): Each vertex's shape. A shape gets the mean
                of its vertices, weighted by their areas. (default: :obj:`None`)
            face (torch.Tensor, optional): The faces :math:`(3, F)`, or a volume's
                tetrahedra. Each gets the mean of its corners. They are checked against
                the basis, unless that is a :func:`basis_view`. (default: :obj:`None`)
        """
        check_features(x, -2, self.in_channels, self.lin_out.weight.dtype)
        stored = read_basis(basis)
        if face is not None or batch is not None:
            check_all_nodes(
                stored,
                'A mean over cells or over shapes',
                "Leave out 'face' and 'batch', and average the rows of all ranks "
                "yourself. For a shape, they must be weighted by the view's 'mass'.",
            )
        if x.device != stored.vectors.device:
            # The first step that needs the basis words this refusal, since over ranks
            # it makes all of them raise.
            hidden = x.new_empty(list(x.shape[:-1]) + [self.hidden_channels])
            hidden = self._extend(hidden, basis)
            self.blocks[0].conv(hidden, basis)  # type: ignore[operator]
        x = self._extend(self.lin_in(x), basis)
        for block in self.blocks:
            x = block(x, basis)
        x = self.lin_out(self.norm(x))
        if face is not None:
            return _mean_over_corners(x, stored, face)
        return x if batch is None else _mean_by_area(x, stored, batch)

    def _extend(self, x: Tensor, basis: Dict[str, Tensor]) -> Tensor:
        """Continues the first channels from the fixed vertices into the interior."""
        stored = read_basis(basis)
        if self.extends is None or not may_have_fixed_vertices(stored):
            return x
        k: int = self.blocks[0].conv.k  # type: ignore
        count = (self.hidden_channels + 7) // 8
        extended = extend_fixed_values(x[..., :count], basis, k)
        return torch.cat([extended, x[..., count:]], dim=-1)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if prefix + 'extends' in state_dict:
            self.extends = self.norm.bias.new_ones(())
        elif prefix + 'lin_in.bias' in state_dict:  # Release 0.3 or earlier made it.
            self.extends = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state['_buffers'].setdefault('extends', None)  # Release 0.3 had no buffer.
        super().__setstate__(state)

    def __repr__(self) -> str:
        return (
            f'{self.__class__.__name__}({self.in_channels}, {self.out_channels}, '
            f'num_layers={self.num_layers})'
        )


def _mean_over_corners(x: Tensor, stored: StoredBasis, face: Tensor) -> Tensor:
    if face.dim() != 2 or face.size(0) not in [3, 4]:
        raise ValueError(
            f"'face' must have shape [3, F], or [4, T] for tetrahedra (got "
            f'{list(face.shape)}). Transpose a list of cells.'
        )
    corners = x.index_select(-2, checked_cells(stored, face).flatten())
    return corners.unflatten(-2, [face.size(0), face.size(1)]).mean(-3)


def _mean_by_area(x: Tensor, stored: StoredBasis, batch: Tensor) -> Tensor:
    if batch.dim() != 1 or batch.size(0) != x.size(-2):
        raise ValueError(
            f"'batch' must name the shape of each of the {x.size(-2)} vertices (got "
            f"shape {list(batch.shape)}). Pass faces by name: 'face=data.face'."
        )
    size: Optional[int] = None
    if torch.compiler.is_compiling():  # A compiler cannot count the shapes in 'batch'.
        size = stored.stamp.size(0)
    mass = stored.mass
    if mass is None:
        return scatter(x, batch, -2, size, 'mean')
    area = scatter(mass, batch, 0, size, 'sum').index_select(0, batch)
    share = (mass / torch.where(area > 0, area, 1.0)).unsqueeze(1)
    return scatter(x * share, batch, -2, size, 'sum').to(x.dtype)
