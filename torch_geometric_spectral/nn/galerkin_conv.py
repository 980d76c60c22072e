"""A layer that solves a diffusion equation in a medium that it predicts."""

from typing import Optional, Union

import torch
from torch import Tensor
from torch.nn.parameter import Parameter
from torch_geometric.data import Data
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import zeros

from ..basis.derivative import check_constant_values, check_precision, follows_positions
from ..basis.stored import StoredBasis
from ..checks import check_parameter_size, positive_int
from ..mesh.derivative import check_derivative
from ..mesh.eigenbasis import CheckedShape, check_shape
from ..mesh.galerkin import GalerkinSpace, galerkin_space
from ..mesh.wiring import require_cells
from ..tracing import is_exporting, varies
from .base import check_features
from .whole_data import as_constants, read_stored, refuse_script

_LOG_BOUND = 4.0  # The logarithm of the coefficient lies between this and its negative.
# The shift c is this plus the square of a parameter. Many equations have c = 0, which
# training reaches far sooner through a square than through an exponential.
_LEAST_SHIFT = 1e-3


class GalerkinConv(torch.nn.Module):
    r"""Predicts a medium and a source from its input, and returns the field that
    diffusion through that medium gives. It suits problems in which a conductivity or a
    permeability varies from place to place.

    The layer solves :math:`-\nabla \cdot (a \nabla u) + c u = f` by Galerkin's method,
    in the span of all modes :math:`\mathbf{V}` of each component:

    .. math::
        \mathbf{X}' = \mathbf{V} \left( \mathbf{V}^{\top} \mathbf{L}_a \mathbf{V} + c
        \mathbf{I} \right)^{-1} \mathbf{V}^{\top} \mathbf{M} f + \mathbf{b}.

    The source :math:`f` is a linear map of :math:`\mathbf{X}`. So is :math:`\log a`,
    which is then kept within :math:`\pm 4` and averaged over each cell.
    :math:`\mathbf{L}_a` is the stiffness matrix with that coefficient, and
    :math:`c > 0` is learned. The system is positive definite on any mesh and for any
    input. Each component's area or volume sets the unit of length, so the output does
    not depend on that unit. The cost grows with the square of :obj:`k`.

    Solving a learned reduced system inside a network has precedents, such as PANIS and
    neural Whitney forms. This layer combines it with each shape's own eigenbasis.

    Args:
        in_channels (int): The size of each input sample, or :obj:`-1` to derive it
            from the first input.
        out_channels (int): The size of each output sample, and the number of sources.
        heads (int, optional): The number of media, each with its own :math:`a` and
            :math:`c`. They share the output channels equally. (default: :obj:`1`)
        bias (bool, optional): If :obj:`False`, the layer learns no additive bias.
            (default: :obj:`True`)

    Example:
        >>> from torch_geometric_spectral import AddMeshEigenbasis
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> GalerkinConv(2, 4)(torch.randn(3, 2), AddMeshEigenbasis()(mesh)).shape
        torch.Size([3, 4])
    """

    def __init__(
        self, in_channels: int, out_channels: int, heads: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        in_channels = positive_int('in_channels', in_channels, least=-1)
        self.out_channels = positive_int('out_channels', out_channels)
        self.heads = positive_int('heads', heads)
        if self.out_channels % self.heads != 0:
            raise ValueError(
                f"The heads share the output channels equally, so 'out_channels' must "
                f"be a multiple of 'heads' (got {out_channels} and {heads})."
            )
        check_parameter_size(max(in_channels, 1) * self.out_channels, 'the channels')
        self.lin_source = Linear(in_channels, self.out_channels)
        self.lin_medium = Linear(in_channels, self.heads, False)
        self.root_shift = Parameter(torch.empty(self.heads))
        self.bias: Optional[Parameter]
        self.register_parameter(
            'bias', Parameter(torch.empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    @property
    def in_channels(self) -> int:
        return self.lin_source.in_channels

    def reset_parameters(self) -> None:
        r"""Resets all learnable parameters of the module."""
        self.lin_source.reset_parameters()
        self.lin_medium.reset_parameters()
        torch.nn.init.constant_(self.root_shift, 0.7)
        zeros(self.bias)

    def forward(self, x: Tensor, data: Union[Data, GalerkinSpace]) -> Tensor:
        r"""Runs the forward pass of the module.

        Args:
            x (torch.Tensor): Vertex features :math:`(N, F)`, or :math:`(*, N, F)` for
                many fields on the same vertices.
            data (torch_geometric.data.Data): A mesh or a batch of meshes, with the
                :obj:`eigenbasis` of :class:`AddMeshEigenbasis`.
        """
        dtype = self.root_shift.dtype
        check_features(x, -2, self.in_channels, dtype)
        if isinstance(data, GalerkinSpace):  # A network prepares one for all layers.
            space = data
        elif is_exporting():
            space, x = as_constants(_read, data, x, int(x.size(-2)), x.device, dtype)
        else:
            space = _read(data, x.size(-2), x.device, dtype)

        # Each field and each head is one equation.
        h = x.movedim(x.dim() - 2, 0).unsqueeze(1).flatten(1, -2)
        log_a = _LOG_BOUND * (self.lin_medium(h) / _LOG_BOUND).tanh()
        c = self.root_shift.square().repeat(h.size(1)) + _LEAST_SHIFT
        f = self.lin_source(h).unflatten(2, [self.heads, -1])
        u = space.solve(log_a.flatten(1), c, f.flatten(1, 2)).to(dtype)

        out = u.reshape(h.size(0), *x.shape[:-2], self.out_channels).movedim(
            0, x.dim() - 2
        )
        return (out if self.bias is None else out + self.bias).contiguous()

    def __prepare_scriptable__(self) -> None:
        refuse_script(self)

    def __repr__(self) -> str:
        return (
            f'{self.__class__.__name__}({self.in_channels}, {self.out_channels}, '
            f'heads={self.heads})'
        )


@torch.compiler.disable(reason='It checks the mesh in Python.')
def _read(
    data: Data, num_nodes: int, device: torch.device, dtype: torch.dtype
) -> GalerkinSpace:
    stored = read_stored(data)
    stored.check_signal(num_nodes, device)
    checked = require_cells(check_shape(data, stored), "'GalerkinConv'")
    check_derivative(data, stored)
    return prepare_space(data, checked, stored, dtype)


def prepare_space(
    data: Data, checked: CheckedShape, stored: StoredBasis, dtype: torch.dtype
) -> GalerkinSpace:
    """Returns what the layers on this checked mesh can share."""
    if varies(stored.values):
        if not follows_positions(stored):
            check_constant_values(stored)
        check_precision(stored.vectors.dtype, stored.vectors.device)
    pos = torch.as_tensor(data.pos, device=stored.vectors.device)
    return galerkin_space(pos, checked, stored, dtype)
