"""The pooled network of Bruna et al. (2014), as a U-Net with an output for each node.

A *field* is a signal on the nodes. ``field_data.py`` checks the data,
``field_stage.py`` prepares the modes of each level, and ``field_block.py`` has the
blocks.
"""

from functools import partial
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import GELU, ModuleList, Sequential
from torch_geometric.data import Data
from torch_geometric.nn import Linear

from ..checks import check_lambda_max, check_parameter_size, positive_int
from ..hierarchy.pool import cluster_pool, cluster_unpool
from ..tracing import is_exporting
from .base import check_features
from .field_block import FieldBlock, narrowed
from .field_data import Needs
from .field_stage import Plan, Stage, make_plan
from .galerkin_conv import GalerkinConv
from .spectral_bruna_conv import SpectralBrunaConv
from .whole_data import as_constants, refuse_script

_MAX_LAYERS = 1000


class SpectralUNet(torch.nn.Module):
    r"""The network of `"Spectral Networks and Locally Connected Networks on Graphs"
    <https://arxiv.org/abs/1312.6203>`_ as a neural operator: it maps fields to fields
    on a graph, a mesh or a volume, down and up a :class:`HierarchicalClusterPool`.

    Between a linear map and a pointwise MLP, each block computes

    .. math::
        \mathbf{H} = \mathrm{SpectralBrunaConv}(\mathbf{X}), \qquad
        \mathbf{X}' = \mathbf{X} + \mathrm{GELU} \left( \mathbf{H} + \mathbf{X}
        \mathbf{W} + \mathbf{b} + \tanh \langle \nabla \mathbf{H} \mathbf{A}, \nabla
        \mathbf{H} \mathbf{B} \rangle \, \mathbf{C} \right)

    with all the modes of its level. The last term is as in :class:`SurfaceConv`. Graphs
    and matrices have no gradients, so :math:`\sqrt{\mathbf{L}}` stands for
    :math:`\nabla` there. :obj:`directional`, :obj:`local` and :obj:`medium` add terms.

    The multipliers are splines of :math:`\sqrt{\lambda / \lambda_{\max}}`, and fade out
    around :math:`\lambda_{\max}`. On a shape, each component's area or volume gives
    that scale. So the unit of length does not matter, and a trained model also answers
    on a finer mesh or with another :obj:`k`. On a graph, the scale is the top of each
    component's own band.

    If the basis fixes vertices, a quarter of the first hidden channels are replaced by
    the :func:`harmonic_extension` of their fixed rows. Values on the walls thus reach
    the interior. Fixed vertices get outputs too, since a flux or a prescribed value
    need not vanish there. If yours does, multiply the output by
    :obj:`~fixed_vertices(data.eigenbasis)[:, None]`.

    It can be compiled, and on a fixed mesh or graph it can be exported, also to ONNX.
    It cannot be scripted.

    Args:
        in_channels (int): The size of each input sample, or :obj:`-1` to derive it
            from the first input.
        hidden_channels (int): The size of each hidden sample.
        out_channels (int): The size of each output sample.
        depth (int, optional): How many coarse levels are used. With :obj:`0`, no
            hierarchy is needed. (default: :obj:`0`)
        num_layers (int, optional): The number of blocks: one on the way down from each
            level, one on the way up, and the rest on the coarsest. With :obj:`None`,
            :obj:`max(4, 2 * depth + 1)`. (default: :obj:`None`)
        num_knots (int, optional): The number of coefficients of a spline, at least 4.
            (default: :obj:`16`)
        num_modes (int, optional): The filters fade out around this many modes of each
            component, so a :obj:`k` above twice as many adds nothing. With
            :obj:`None`, it is 64 for shapes and matrices, and a graph uses all its
            modes. (default: :obj:`None`)
        lambda_max (float, optional): The scale in the data's own units, for all levels
            and components, in place of :obj:`num_modes`. The network then tells a large
            shape from a small one. (default: :obj:`None`)
        gradients (bool, optional): If :obj:`False`, leaves out the last term.
            (default: :obj:`True`)
        directional (bool, optional): If :obj:`True`, uses slopes along the axes of
            :obj:`pos`, so that a velocity among the inputs can carry a field. Each
            block adds :math:`\mathbf{v} \cdot \nabla \mathbf{H}`, and filters
            :math:`\nabla \cdot \mathbf{q}` too, where the vector fields are linear in
            :math:`\mathbf{X}`. Without it, no output depends on how the shape is
            turned. (default: :obj:`False`)
        local (bool, optional): If :obj:`True`, adds messages along the edges of the
            cells, on every level, for detail that the modes lack. They see each edge's
            vector, or without :obj:`directional` only lengths. (default: :obj:`False`)
        medium (bool, optional): If :obj:`True`, each block on the mesh itself first
            adds a :class:`GalerkinConv`, for problems that a conductivity or a
            permeability decides. (default: :obj:`False`)
        dropout (float, optional): The dropout probability before each block and the
            MLP. (default: :obj:`0.0`)

    Example:
        >>> from torch_geometric_spectral import AddMeshEigenbasis
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> fields = torch.randn(10, 3, 2)
        >>> SpectralUNet(2, 16, 1)(fields, AddMeshEigenbasis()(mesh)).shape
        torch.Size([10, 3, 1])
    """

    wavenumber: Tensor
    extended: Optional[Tensor]

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        depth: int = 0,
        *,
        num_layers: Optional[int] = None,
        num_knots: int = 16,
        num_modes: Optional[int] = None,
        lambda_max: Optional[float] = None,
        gradients: bool = True,
        directional: bool = False,
        local: bool = False,
        medium: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels = positive_int('in_channels', in_channels, least=-1)
        self.hidden_channels = width = positive_int('hidden_channels', hidden_channels)
        self.out_channels = positive_int('out_channels', out_channels)
        self.depth = positive_int('depth', depth, least=0)
        least = 2 * self.depth + 1
        self.num_layers = positive_int(
            'num_layers', max(4, least) if num_layers is None else num_layers, least
        )
        if self.num_layers > _MAX_LAYERS:
            raise ValueError(
                f'The network would have {self.num_layers:,} blocks, and the limit is '
                f"{_MAX_LAYERS:,}. Lower 'depth' or 'num_layers'."
            )
        inner = self.num_layers * positive_int('num_knots', num_knots, 4) * width
        check_parameter_size(
            width * max(self.in_channels, inner, self.out_channels),
            "the channels, 'num_layers' or 'num_knots'",
        )
        self.lambda_max = check_lambda_max(lambda_max)
        self.num_modes = num_modes
        if num_modes is not None:
            self.num_modes = positive_int('num_modes', num_modes)
            if lambda_max is not None:
                raise ValueError(
                    "'num_modes' and 'lambda_max' both set the scale. Give only one."
                )
        self.directional, self.local, self.medium = directional, local, medium

        self.dropout = torch.nn.Dropout(dropout)
        self.lin_in = Linear(self.in_channels, width)
        block = partial(
            FieldBlock, gradients=gradients, directional=directional, local=local
        )
        # Coarse levels have no cells, so only the blocks on the mesh get a medium.
        ends = 0, self.num_layers - 1
        self.blocks = ModuleList(
            block(width, num_knots, medium=medium and (self.depth == 0 or i in ends))
            for i in range(self.num_layers)
        )
        self.mlp = Sequential(
            Linear(width, width), GELU(), Linear(width, self.out_channels)
        )
        # These two settings are buffers, so that a checkpoint brings its own. The first
        # is the root of each level's lambda_max, which itself may overflow in a 16-bit
        # model, or zero if each component gives its own scale. The second lists the
        # channels that carry values inside from fixed vertices.
        root = (self.lambda_max or 0.0) ** 0.5
        self.register_buffer('wavenumber', torch.full([self.depth + 1], root))
        self.register_buffer('extended', self._channels_to_extend())

    def _channels_to_extend(self) -> Tensor:
        count = narrowed(self.hidden_channels)
        return torch.arange(count, device=self.wavenumber.device)

    def reset_parameters(self) -> None:
        r"""Resets all learnable parameters, and any setting that a checkpoint gave."""
        for module in self.modules():
            if isinstance(module, (Linear, SpectralBrunaConv, GalerkinConv)):
                module.reset_parameters()
        self.wavenumber.fill_((self.lambda_max or 0.0) ** 0.5)
        self.extended = self._channels_to_extend()

    def forward(self, x: Tensor, data: Data) -> Tensor:
        r"""Runs the forward pass of the module.

        Args:
            x (torch.Tensor): Node features :math:`(N, F)`, or :math:`(*, N, F)` for
                many fields on the same nodes.
            data (torch_geometric.data.Data): A graph or a shape, or a batch of them,
                with its :obj:`eigenbasis`, and for :obj:`depth > 0` its
                :obj:`hierarchy`.
        """
        check_features(x, -2, self.in_channels, self.lin_in.bias.dtype)
        # With the nodes first, all fields go through each product side by side.
        h = (
            self.lin_in(x)
            .movedim(x.dim() - 2, 0)
            .unsqueeze(1)
            .flatten(1, -2)
            .contiguous()
        )
        (stages, levels, extend), h = self._plan(h, data)
        if extend is not None and self.extended is not None:
            count = len(self.extended)
            h = torch.cat([extend(h[..., :count]), h[..., count:]], dim=-1)

        blocks, skips = iter(self.blocks), []
        for level, stage in zip(levels, stages):
            fine = h + self._update(next(blocks), h, stage)
            h = cluster_pool(fine.flatten(1), level, 'mean').unflatten(1, h.shape[1:])
            skips.append((fine, h))
        h = stages[-1].rows.pad(h)
        for _ in range(self.num_layers - 2 * self.depth):
            h = h + next(blocks)(self.dropout(h), stages[-1])
        h = stages[-1].rows.unpad(h)
        for level, stage in reversed(list(zip(levels, stages))):
            # As in multigrid, we unpool only what the coarse level has changed. That
            # change jumps between clusters, so it enters through a block, which can
            # smooth the jumps.
            fine, pooled = skips.pop()
            change = cluster_unpool((h - pooled).flatten(1), level).view_as(fine)
            h = fine + self._update(next(blocks), fine + change, stage)

        out = self.mlp(self.dropout(h)).movedim(0, 1)
        return out.reshape(*x.shape[:-1], self.out_channels).contiguous()

    def _update(self, block: torch.nn.Module, h: Tensor, stage: Stage) -> Tensor:
        """Runs one block on fields that are in the order of the nodes."""
        return stage.rows.unpad(block(stage.rows.pad(self.dropout(h)), stage))

    def _plan(self, h: Tensor, data: Data) -> tuple[Plan, Tensor]:
        """Prepares ``data`` for the hidden fields ``h``, and passes those on."""
        block: Any = self.blocks[0]
        needs = Needs(
            self.depth,
            block.conv.num_knots,
            self.num_modes,
            self.wavenumber,
            self.directional,
            self.local,
            self.medium,
            self.extended is not None,
            self.lin_in.bias.dtype,
            is_exporting(),
        )
        if needs.is_export:
            shape = int(h.size(0)), 1, self.hidden_channels
            return as_constants(make_plan, data, h, needs, shape, h.device)
        return make_plan(data, needs, h.shape, h.device), h

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if prefix + 'extended' in state_dict:
            self.extended = self._channels_to_extend()
        elif prefix + 'wavenumber' in state_dict:
            # A model of release 0.3 was trained without the values on fixed vertices.
            self.extended = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __prepare_scriptable__(self) -> None:
        refuse_script(self)

    def __repr__(self) -> str:
        options = 'directional', 'local', 'medium'
        chosen = ''.join(f', {name}=True' for name in options if getattr(self, name))
        return (
            f'{self.__class__.__name__}({self.in_channels}, {self.hidden_channels}, '
            f'{self.out_channels}, depth={self.depth}{chosen})'
        )
