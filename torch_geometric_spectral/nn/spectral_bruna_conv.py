"""The spectral convolution of Bruna et al. (2014), ``y = V g(Λ) V' x``.

``forward`` takes the signal to the eigenbasis with ``analyse``, filters it there with
``respond``, and takes it back with ``synthesise``. With the default options and a dense
``x``, that is all. The methods ``_narrow`` and ``_weigh`` split ``respond`` in two, for
a separable layer or a sparse ``x``. ``filters.py`` explains *knots* and *slots*.
"""

from typing import Any, Dict, Optional

import torch
from torch import Tensor
from torch.nn.parameter import Parameter
from torch_geometric.nn.dense.linear import Linear
from torch_geometric.nn.inits import glorot, zeros
from torch_geometric.typing import Adj, OptTensor

from ..checks import check_lambda_max, check_parameter_size, positive_int
from ..filters import (
    MULTIPLIERS,
    Modes,
    combine,
    design_matrix,
    evaluate,
    mix,
    mix_by_ordinal,
    ordinals,
    scale,
)
from ..tracing import matmul
from .base import ALMOST_ZERO
from .graph_conv import SpectralGraphConv
from .project import project

# The layer accepts these keywords of GCNConv, so that it can replace that layer. Each
# may have only the values listed here, which describe what this layer does anyway.
_GCN_DEFAULTS = {
    'improved': (False,),
    'add_self_loops': (None, True),
    'normalize': (True,),
}


class SpectralBrunaConv(SpectralGraphConv):
    r"""The spectral convolution from the `"Spectral Networks and Locally
    Connected Networks on Graphs" <https://arxiv.org/abs/1312.6203>`_ paper.

    .. math::
        \mathbf{y}_j = \mathbf{V} \sum_i \mathrm{diag}(\mathbf{g}_{ij})
        \mathbf{V}^{\top} \mathbf{x}_i,

    where :math:`\mathbf{V}` holds the :math:`k` lowest Laplacian eigenvectors of
    each connected component, and :math:`\mathbf{g}_{ij}` is the learned multiplier
    from input channel :math:`i` to output channel :math:`j`. Tied eigenvalues
    share a multiplier. The filters start as low-pass filters.

    Args:
        in_channels (int): Size of each input sample, or :obj:`-1` to derive it
            from the first input.
        out_channels (int): Size of each output sample.
        k (int, optional): The most modes that a component keeps.
            (default: :obj:`64`)
        multiplier (str, optional): :obj:`"spline"` is a cubic spline of the
            eigenvalue, which fades to zero just below the first dropped one.
            :obj:`"rank_spline"` is a cubic spline of the mode's ordinal, which is
            its position in its component when the eigenvalues are sorted.
            :obj:`"free"` is one number for each ordinal.
            (default: :obj:`"spline"`)
        num_knots (int, optional): The number of coefficients of a spline, at least 4.
            (default: :obj:`8`)
        normalization (str, optional): The Laplacian, :obj:`"sym"` or :obj:`None`,
            as in :func:`laplacian_eigenbasis`. (default: :obj:`"sym"`)
        lambda_max (float, optional): The :obj:`"spline"` spans
            :math:`[0, \lambda_{\max}]`, and is constant beyond. With :obj:`None`,
            it spans the range of eigenvalues that each component keeps.
            (default: :obj:`None`)
        separable (bool, optional): If :obj:`True`, uses one linear map and then
            one multiplier for each output channel. (default: :obj:`False`)
        root_weight (bool, optional): If :obj:`True`, adds a linear map of
            :math:`\mathbf{x}`. (default: :obj:`False`)
        local (bool, optional): If :obj:`True`, adds the one-hop term of
            :class:`~torch_geometric.nn.conv.GCNConv`, with weights of its own.
            (default: :obj:`False`)
        bias (bool, optional): If :obj:`False`, the layer learns no additive bias.
            (default: :obj:`True`)
        cached (bool, optional): Changes nothing, since eigenbases are always cached.
            It is accepted so that calls that were written for :obj:`GCNConv` keep
            working. (default: :obj:`False`)
        **kwargs (optional): Additional arguments of
            :class:`torch_geometric.nn.conv.MessagePassing`.

    Shapes:
        - **input:** node features :math:`(*, N, F_{in})`,
          edge indices :math:`(2, E)`, edge weights :math:`(E)` *(optional)*
        - **output:** node features :math:`(*, N, F_{out})`

    Example:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> SpectralBrunaConv(8, 16)(torch.randn(3, 8), path).shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int = 64,
        multiplier: str = 'spline',
        num_knots: int = 8,
        normalization: Optional[str] = 'sym',
        lambda_max: Optional[float] = None,
        separable: bool = False,
        root_weight: bool = False,
        local: bool = False,
        bias: bool = True,
        cached: bool = False,
        **kwargs: Any,
    ) -> None:
        k = positive_int('k', k)
        if multiplier not in MULTIPLIERS:
            raise ValueError(
                f"'multiplier' must be one of {MULTIPLIERS} (got {multiplier!r})."
            )
        size = k if multiplier == 'free' else positive_int('num_knots', num_knots, 4)

        check_parameter_size(
            size * positive_int('out_channels', out_channels), "'num_knots' or 'k'"
        )
        for name, defaults in _GCN_DEFAULTS.items():
            if (value := kwargs.pop(name, defaults[0])) not in defaults:
                raise ValueError(
                    f"Leave out {name}={value!r}, which only 'GCNConv' and "
                    f"'SpatioSpectralConv' take. This layer ignores self-loops, and "
                    f"'normalization' chooses its Laplacian."
                )
        # 'weight' has a matrix for each knot, or a single matrix if it is separable.
        leading = [] if separable else [size]
        super().__init__(in_channels, out_channels, leading, k, normalization, **kwargs)
        self.multiplier = multiplier
        self.num_knots = num_knots
        self.lambda_max = check_lambda_max(lambda_max)
        self.separable = separable
        self.root_weight = root_weight
        self.local = local
        self.hops = int(local)
        self.cached = cached

        def linear() -> Linear:
            return Linear(in_channels, out_channels, False, 'glorot')

        self.lin_root = linear() if root_weight else None
        self.lin_local = linear() if local else None
        self.gain: Optional[Parameter]
        self.bias: Optional[Parameter]
        for name, shape, wanted in [
            ('gain', (size, out_channels), separable),
            ('bias', (out_channels,), bias),
        ]:
            self.register_parameter(
                name, Parameter(torch.empty(shape)) if wanted else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        r"""Resets all learnable parameters of the module."""
        super().reset_parameters()
        if self.gain is not None:
            # The gains fall from 2 to 1, which makes a low-pass filter. A local term
            # already passes the signal on, so with one they fall from 1 to 0.
            ends = (1, 0) if self.local else (2, 1)
            self.gain.data.copy_(torch.linspace(*ends, len(self.gain))[:, None])
        for lin in (self.lin_root, self.lin_local):
            if lin is not None:
                lin.reset_parameters()
        zeros(self.bias)

    def reset_weight(self) -> None:
        glorot(self.weight)
        if not self.separable:
            self.weight.data[1:] *= ALMOST_ZERO

    def forward(
        self,
        x: Tensor,
        edge_index: Optional[Adj],
        edge_weight: OptTensor = None,
        basis: Optional[Dict[str, Tensor]] = None,
    ) -> Tensor:
        r"""Runs the forward pass of the module.

        Args:
            x (torch.Tensor): The node features, dense or sparse.
            edge_index (torch.Tensor or SparseTensor): The edges, in both
                directions, or an adjacency matrix. It may be :obj:`None` if
                :obj:`basis` belongs to a mesh or a matrix and :obj:`local=False`.
            edge_weight (torch.Tensor, optional): Non-negative similarities. A
                matrix carries its own. (default: :obj:`None`)
            basis (dict, optional): The eigenbasis of these edges, with at least
                :obj:`k` columns. With :obj:`None`, it is computed and kept in
                :obj:`basis_cache`. (default: :obj:`None`)
        """
        edges = self.read_edges(x, edge_index, edge_weight, basis)
        eigenbasis = self.read_basis(x, edges, basis)

        # The paper's equation is y = V g(Λ) V' x.
        if self.analysed_channels(x) == x.size(-1):
            coefficients = self.respond(eigenbasis.analyse(x), eigenbasis.modes)
        else:  # The result is the same, but x is narrowed before it is transformed.
            narrowed = eigenbasis.analyse(self._narrow(x))
            coefficients = self._weigh(narrowed, eigenbasis.modes)
        out = eigenbasis.synthesise(coefficients)

        if self.lin_local is not None:
            hop = self.make_hop(edges, keep_loops=False)
            out = out + self.hop(self.lin_local(x), hop)
        if self.lin_root is not None:
            out = out + self.lin_root(x)
        if self.bias is not None:
            out = out + self.bias
        return out

    def respond(self, coefficients: Tensor, modes: Modes) -> Tensor:
        """Multiplies the coefficients of each mode by that mode's matrix ``g(λ)``."""
        if self.gain is not None:
            return self._weigh(matmul(coefficients, self.weight), modes)
        if self.multiplier == 'free':
            return mix_by_ordinal(coefficients, ordinals(modes), self._knots())
        return mix(coefficients, self._design(modes, self.weight), self._knots())

    def multipliers(self, modes: Modes) -> Tensor:
        if self.gain is None:
            return self._evaluate(modes, self._knots())
        return self.weight * self._evaluate(modes, self.gain)[:, None]

    def _knots(self) -> Tensor:
        """Returns the ``Q`` matrices ``[Q, in, out]`` of which ``g`` is a weighted sum.
        A separable layer uses ``gain`` instead.

        Knot ``q`` is ``weight[0]`` times a factor that falls from 2 to 1 as ``q``
        grows, which makes a low-pass filter. Each knot but the first adds the
        correction ``weight[q]``, so weight decay draws the filter towards the low-pass
        shape. Checkpoints depend on this formula.
        """
        weight = self.weight
        size, dtype, device = weight.size(0), weight.dtype, weight.device
        falling = torch.linspace(2, 1, size, dtype=dtype, device=device)
        # The sum below adds weight[0] to the first knot, so its factor is 1, and not 2.
        low_pass = torch.cat([falling.new_ones(1), falling[1:]])
        return torch.addcmul(weight, low_pass.view(-1, 1, 1), weight[:1])

    def _design(self, modes: Modes, knots: Tensor) -> Tensor:
        size = knots.size(0)
        return design_matrix(self.multiplier, modes, size, self.k, self.lambda_max)

    def _evaluate(self, modes: Modes, knots: Tensor) -> Tensor:
        """Returns each mode's weighted sum of the knots."""
        if self.multiplier == 'free':
            return knots.index_select(0, ordinals(modes))
        return evaluate(self._design(modes, knots), knots)

    def analysed_channels(self, x: Tensor) -> int:
        """Returns the width of the signal that ``forward`` gives to ``analyse``.

        The layer's matrices act on the channels and ``V'`` acts on the nodes, so either
        may be applied first. The matrices go first if that saves work, and this
        width is then less than that of ``x``.
        """
        wide, narrow = x.size(-1), self.out_channels
        is_sparse = x.layout != torch.strided
        if not self.separable:  # Each knot gives 'out_channels' of its own.
            return min(wide, self.weight.size(0) * narrow) if is_sparse else wide
        # For each node, mixing first costs wide * narrow + k * narrow multiplications,
        # and analysing first costs k * wide. Mixing a sparse x costs next to nothing.
        pays = is_sparse or (wide + self.k) * narrow < self.k * wide
        return min(wide, narrow) if pays else wide

    def _narrow(self, x: Tensor) -> Tensor:
        """Mixes the channels of ``x``, which is the first half of ``respond``. It uses
        the one matrix of a separable layer, or else all knots side by side."""
        if self.separable:
            return project(x, self.weight)
        return project(x, self._knots().transpose(0, 1).flatten(1))

    def _weigh(self, mixed: Tensor, modes: Modes) -> Tensor:
        """Applies the factors that depend on the mode, which is the second half of
        ``respond``. The coefficients must be those of the result of ``_narrow``."""
        gain = self.gain
        if gain is None:
            return combine(mixed, self._design(modes, self.weight))
        return scale(mixed, self._evaluate(modes, gain))

    def signal_and_response(self, x: Tensor) -> tuple[Tensor, Any]:
        if self.analysed_channels(x) == x.size(-1):
            return x, self.respond
        return self._narrow(x), self._weigh

    def check_smooth(self) -> None:
        if self.multiplier != 'spline':
            raise ValueError(
                "The edges have masks or require grad, but 'free' and 'rank_spline' "
                'depend on the order of the eigenvalues. They jump where eigenvalues '
                "cross, and give the edges no gradient. Use multiplier='spline', "
                'explain with node masks, or detach the weights.'
            )

    def __repr__(self) -> str:
        return (
            f'{self.__class__.__name__}({self.in_channels}, {self.out_channels}, '
            f'k={self.k}, multiplier={self.multiplier!r})'
        )
