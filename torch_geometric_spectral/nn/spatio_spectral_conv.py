"""A replacement for ``GCNConv`` that adds a spectral term to a few hops."""

import math
from typing import Any, Dict, Final, List, Optional, Tuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter, is_lazy
from torch_geometric.nn.inits import glorot, zeros
from torch_geometric.typing import Adj, OptTensor

from ..checks import check_parameter_size, positive_int
from ..filters import Modes, eigenvalue_spline, evaluate, scale
from ..lookup.request import Edges
from .base import ALMOST_ZERO
from .graph_conv import SpectralGraphConv
from .project import project

MAX_HOPS = 1000

# The polynomial p starts with these coefficients of I, Â and Â².
LOW_PASS = (0.1, 0.5, 0.4)


class SpatioSpectralConv(SpectralGraphConv):
    r"""A replacement for :class:`~torch_geometric.nn.conv.GCNConv` that covers the
    whole spectrum: a few hops for the high frequencies, and the :obj:`k` lowest modes
    for the whole graph, after the `"Spatio-Spectral Graph Neural Networks"
    <https://arxiv.org/abs/2405.19121>`_ paper.

    .. math::
        \mathbf{X}^{\prime} = p(\mathbf{\hat{A}}) \, \mathbf{X} \mathbf{W}_0
        + \mathbf{V} g(\mathbf{\Lambda}) \mathbf{V}^{\top} \mathbf{X} \mathbf{W}_0
        + (\mathbf{I} - \mathbf{\hat{A}}) \, \mathbf{X} \,
        \mathrm{diag} \left( \frac{1 + \mathbf{s}}{2} \right) \mathbf{W}_1
        + \mathbf{b}

    :math:`\mathbf{\hat{A}}` is :obj:`GCNConv`'s normalised adjacency matrix, and
    :math:`\mathbf{V}` and :math:`\mathbf{\Lambda}` are each component's lowest
    eigenpairs. Each output channel has its own two filters:

    .. math::
        p(a) &= 0.1 + 0.5 a + 0.4 a^2
        + 0.1 \, (1 - a) \sum_{j < \mathrm{hops}} \theta_j a^j

        g(\lambda) &= \frac{0.5}{1 + 20 \lambda} + 0.1 \, \mathrm{spline}(\lambda)

    The spline, :math:`\theta`, :math:`\mathbf{s}` and :math:`\mathbf{W}_1` start at
    zero. The layer therefore starts as a low-pass filter, which suits few labels, and
    weight decay draws it back there. The last product is a high-pass term, for graphs
    whose neighbours differ. The gate :math:`\mathbf{s}` learns how much of each input
    feature enters it. As in :class:`SpectralBrunaConv`, :math:`g` fades out where modes
    are dropped.

    On a directed graph the hops follow the edges, and the modes are those of the
    symmetrised graph. To store them, give the transform :obj:`symmetrize=True`.

    Args:
        in_channels (int): Size of each input sample, or :obj:`-1` to derive it from
            the first input.
        out_channels (int): Size of each output sample.
        k (int, optional): The most modes that a component keeps.
            (default: :obj:`64`)
        hops (int, optional): The degree of :math:`p`, and the number of sparse
            products, at most 1,000. With one hop, :math:`p` starts as
            :math:`0.1 + 0.9 a`. (default: :obj:`2`)
        edge_dim (int, optional): Size of the edge features. They add
            :math:`\sum_j \hat{A}_{ij} \, (1 + \mathbf{x}_j \mathbf{W}_0) \odot
            \mathbf{e}_{j,i} \mathbf{W}_e` to node :math:`i`. (default: :obj:`None`)
        bidirectional (bool, optional): Also hop against the edges, which doubles the
            number of sparse products. Then :math:`p` is averaged over the two
            directions, and each has its own :math:`\mathbf{W}_1` and
            :math:`\mathbf{W}_e`. (default: :obj:`False`)
        spectral (bool, optional): With :obj:`False` the spectral term is left out,
            and no eigenbasis is needed. (default: :obj:`True`)
        num_knots (int, optional): The number of the spline's coefficients, at least 4.
            (default: :obj:`8`)
        normalization (str, optional): The Laplacian of the modes, :obj:`"sym"` or
            :obj:`None`. (default: :obj:`"sym"`)
        improved (bool, optional): Give the added self-loops a weight of 2.
            (default: :obj:`False`)
        cached (bool, optional): Changes nothing: :obj:`basis_cache` always keeps
            :math:`\mathbf{\hat{A}}` and the modes, and notices new edges.
            (default: :obj:`False`)
        add_self_loops (bool, optional): Add a self-loop to each node that has none.
            With :obj:`None`, do so if :obj:`normalize` is set. (default: :obj:`None`)
        normalize (bool, optional): With :obj:`False`, the weights are
            :math:`\mathbf{\hat{A}}` as they stand. Normalise them beforehand, as
            :obj:`GDC` and :obj:`GCNNorm` do. (default: :obj:`True`)
        bias (bool, optional): Learn an additive bias. (default: :obj:`True`)
        **kwargs (optional): Additional arguments of
            :class:`torch_geometric.nn.conv.MessagePassing`.

    Shapes:
        - **input:** node features :math:`(N, F_{in})` or :math:`(B, N, F_{in})`, edge
          indices :math:`(2, E)` or an adjacency matrix :math:`(N, N)`, edge weights
          :math:`(E)` *(optional)*, edge features :math:`(E, D)` *(optional)*
        - **output:** node features :math:`(N, F_{out})` or :math:`(B, N, F_{out})`

    Example:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> SpatioSpectralConv(8, 16)(torch.randn(3, 8), path).shape
        torch.Size([3, 16])
    """

    symmetrize = True

    # These are the numbers in the equations above. They and LOW_PASS were chosen on
    # validation data (docs/benchmarks/swap.md), and checkpoints depend on them. They
    # stand in the class because TorchScript cannot read a module's constants.
    _high_pass_gain: Final[float] = 0.5  # The half in (1 + s) / 2.
    # The first term of g, 0.5 / (1 + 20 λ), is gain / (1 + λ / width).
    _resolvent_gain: Final[float] = 0.5
    _resolvent_width: Final[float] = 0.05
    _correction_gain: Final[float] = 0.1  # The factor of θ and of the spline.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int = 64,
        hops: int = 2,
        edge_dim: Optional[int] = None,
        *,
        bidirectional: bool = False,
        spectral: bool = True,
        num_knots: int = 8,
        normalization: Optional[str] = 'sym',
        improved: bool = False,
        cached: bool = False,
        add_self_loops: Optional[bool] = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        if add_self_loops and not normalize:
            raise ValueError(
                "As in 'GCNConv', add_self_loops=True needs normalize=True. Leave out "
                "one of them, or add the loops to the graph with 'AddSelfLoops'."
            )
        directions = 2 if bidirectional else 1
        # 'weight' holds W0, and then each direction's W1.
        super().__init__(
            in_channels, out_channels, [1 + directions], k, normalization, **kwargs
        )
        self.hops = positive_int('hops', hops, most=MAX_HOPS)
        self.edge_dim = None if edge_dim is None else positive_int('edge_dim', edge_dim)
        self.bidirectional = bidirectional
        self.spectral = spectral
        self.num_knots = positive_int('num_knots', num_knots, 4)
        self.improved = improved
        self.cached = cached
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.normalize = normalize

        def parameter(*leading: int, cure: str) -> Parameter:
            check_parameter_size(math.prod(leading) * self.out_channels, cure)
            return Parameter(torch.empty(*leading, self.out_channels))

        self.gate: Any = UninitializedParameter()
        self.theta = parameter(self.hops, cure="'hops'")
        self._low_pass = _low_pass_quotient(self.hops)
        for name in ('knots', 'weight_edge', 'bias'):
            self.register_parameter(name, None)
        if spectral:
            self.knots = parameter(self.num_knots, cure="'num_knots'")
        if self.edge_dim is not None:
            self.weight_edge = parameter(directions, self.edge_dim, cure="'edge_dim'")
        if bias:
            self.bias = parameter(cure="'out_channels'")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        r"""Resets all learnable parameters of the module."""
        super().reset_parameters()
        glorot(self.weight_edge)
        for parameter in (self.theta, self.knots, self.bias):
            zeros(parameter)

    def reset_weight(self) -> None:
        if is_lazy(self.gate):
            self.gate.materialize((self.in_channels,))
        zeros(self.gate)
        glorot(self.weight)
        self.weight.data[1:] *= ALMOST_ZERO

    def forward(
        self,
        x: Tensor,
        edge_index: Optional[Adj],
        edge_weight: OptTensor = None,
        basis: Optional[Dict[str, Tensor]] = None,
        edge_attr: OptTensor = None,
    ) -> Tensor:
        r"""Runs the forward pass of the module.

        Args:
            x (torch.Tensor): The node features, dense or sparse.
            edge_index (torch.Tensor or SparseTensor): The edges, or an adjacency
                matrix.
            edge_weight (torch.Tensor, optional): Non-negative similarities. A
                matrix carries its own. (default: :obj:`None`)
            basis (dict, optional): The eigenbasis of these edges, with at least
                :obj:`k` columns. With :obj:`None`, it is computed and kept in
                :obj:`basis_cache`. (default: :obj:`None`)
            edge_attr (torch.Tensor, optional): One row for each edge, or for each
                entry of a matrix, row by row. (default: :obj:`None`)
        """
        edges = self.read_edges(x, edge_index, edge_weight, basis)
        edge_attr = self._read_edge_attr(edge_attr, edges)
        q = self._quotient()
        h, high_passed = self._project(x, q[0])  # h = X W0

        # The local terms stand between the two Fourier transforms. In that order, the
        # fewest signals are held at a time, in the backward pass too.
        if self.spectral:
            eigenbasis = self.read_basis(h, edges, basis)
            coefficients = self.respond(eigenbasis.analyse(h), eigenbasis.modes)
            out = self._local_terms(h, high_passed, q, edges, edge_attr)
            out = out + eigenbasis.synthesise(coefficients)  # ... + V g(Λ) V' h
        else:
            out = self._local_terms(h, high_passed, q, edges, edge_attr)
        return out if self.bias is None else out + self.bias

    def _quotient(self) -> Tensor:
        """Returns the coefficients ``[hops, F]`` of q in p(a) = a + (1 - a) q(a).

        In this form p(Â) h shares its factor I - Â with the high-pass term, and the two
        terms together need only ``hops`` sparse products.
        """
        change = (self._correction_gain * self.theta).unbind(0)
        return torch.stack([q + change[j] for j, q in enumerate(self._low_pass)])

    def _project(self, x: Tensor, q_0: Tensor) -> Tuple[Tensor, List[Tensor]]:
        """Returns h = X W0, and for each direction r = -X diag((1 + s) / 2) W1 - q_0 h.
        If there are two directions, each takes half of q_0 h. We add up the weight
        matrices and not their products with X, which saves a pass over the nodes."""
        gate = -self._high_pass_gain * (1.0 + self.gate).unsqueeze(1)
        weights = self.weight.unbind(0)
        constant = weights[0] * (q_0 / (1 - len(weights)))
        matrices = [weights[0]] + [constant.addcmul(gate, w) for w in weights[1:]]
        if x.layout != torch.strided:
            signals = list(
                project(x, torch.cat(matrices, 1)).split(self.out_channels, -1)
            )
        elif x.size(-1) > 4 * self.out_channels:
            # One product reads x only once, which pays for a wide x. Its results are
            # slices that are not contiguous, and so later steps are slower.
            signals = list((x @ torch.cat(matrices, 1)).split(self.out_channels, -1))
        else:
            signals = [x @ matrix for matrix in matrices]
        return signals[0], signals[1:]

    def _local_terms(
        self,
        h: Tensor,
        high_passed: List[Tensor],
        q: Tensor,
        edges: Optional[Edges],
        edge_attr: OptTensor,
    ) -> Tensor:
        """Returns p(Â) h, plus the high-pass term and that of the edge features. It
        empties the list of ``_project``, so that the memory of each r is freed."""
        # The first two terms are Â h + (I - Â)(q_1 Â + q_2 Â² + ...) h + (Â - I) r.
        # Multiplied out, Â h has the gain 1 + q_1, Â² h has q_2 - q_1, and so on.
        one, later = torch.ones_like(q[:1]), q[1:]
        gains = torch.cat([one, -later]) + torch.cat([later, torch.zeros_like(one)])
        gains = gains / len(high_passed)  # The directions are averaged.

        terms: List[Tensor] = []
        loop = (2.0 if self.improved else 1.0) if self.add_self_loops else 0.0
        for direction in range(len(high_passed)):
            hop = self.make_hop(edges, True, loop, self.normalize, direction == 1)
            terms.append(self.polynomial(h, gains, high_passed.pop(0), hop))
            weight_edge = self.weight_edge
            if weight_edge is not None and edge_attr is not None:
                # We add 1 to h, so that an edge's features count even where h is zero.
                factor = edge_attr @ weight_edge[direction]
                hop = self.make_hop(
                    edges, True, loop, self.normalize, direction == 1, factor
                )
                terms.append(self.hop((1 + h).to(self.weight.dtype), hop))

        out = terms[0]
        for term in terms[1:]:
            out = out + term
        return out.to(self.weight.dtype)

    def respond(self, coefficients: Tensor, modes: Modes) -> Tensor:
        return scale(coefficients, self._gains(modes))

    def multipliers(self, modes: Modes) -> Tensor:
        return self.weight[0] * self._gains(modes)[:, None]

    def _gains(self, modes: Modes) -> Tensor:
        """Returns g(λ) for each mode and output channel."""
        knots = self.knots
        assert knots is not None
        spline = eigenvalue_spline(modes, self.num_knots)
        fade = spline.sum(1)  # It is 1, but falls to 0 just below the dropped modes.
        start = fade * self._resolvent_gain / (1 + modes.value / self._resolvent_width)
        correction = evaluate(spline, self._correction_gain * knots)
        return start.to(knots.dtype).unsqueeze(1) + correction

    def _read_edge_attr(
        self, edge_attr: OptTensor, edges: Optional[Edges]
    ) -> OptTensor:
        edge_dim = self.edge_dim
        if edge_dim is None:
            if edge_attr is not None:
                raise ValueError(
                    "The layer got 'edge_attr', but has no 'edge_dim'. Give it one, or "
                    "pass weights as 'edge_weight'."
                )
            return None
        if edge_attr is None or edges is None:
            raise ValueError(
                "The layer has an 'edge_dim', but got no 'edge_attr'. Pass it by name, "
                "as in 'conv(x, edge_index, edge_attr=edge_attr)'."
            )
        if edge_attr.dim() == 1:
            edge_attr = edge_attr.unsqueeze(1)
        if list(edge_attr.shape) != [edges.ends.size(1), edge_dim]:
            raise ValueError(
                f"'edge_attr' must have shape [{edges.ends.size(1)}, {edge_dim}] (got "
                f"{list(edge_attr.shape)}). Give each edge a row, and set 'edge_dim' "
                f'to its length.'
            )
        if edge_attr.is_complex():
            raise ValueError(
                "'edge_attr' is complex, but the layer is real. Give its two parts as "
                "features, as in 'torch.view_as_real(edge_attr).flatten(1)'."
            )
        return edge_attr.to(self.weight.dtype)

    def __repr__(self) -> str:
        return (
            f'{self.__class__.__name__}({self.in_channels}, {self.out_channels}, '
            f'k={self.k}, hops={self.hops})'
        )


def _low_pass_quotient(hops: int) -> list[float]:
    """Returns the ``hops`` coefficients of q at the start, when p is ``LOW_PASS``. With
    a single hop, the coefficient of Â² is added to that of Â."""
    p = [*LOW_PASS, *[0.0] * hops]
    return [p[0], *(-sum(p[j + 1 :]) for j in range(1, hops))]
