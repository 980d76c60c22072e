"""``Basis``: the modes of a graph or a shape, ready for the two Fourier transforms.

A layer asks a basis for three things: ``analyse``, ``synthesise`` and ``modes``. So an
optional feature, such as learned edge weights or a graph that is spread over several
processes, is a subclass that overrides a transform. No layer has to know of it.
"""

from functools import partial
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from ..filters import Modes
from ..tracing import LinearMap, is_eager, varies, without_autocast
from .layout import Layout
from .sparse import SparseModes
from .stored import StoredBasis


class Basis:
    """The eigenvectors ``V`` of a Laplacian, and the mass matrix ``M`` for which
    ``V' M V = I``. On a graph, ``M`` is the identity.

    A signal has its ``N`` nodes in the dimension ``node_dim`` and its channels last.
    Its coefficients have one row, or *slot*, for each of the ``S`` modes of all
    components, followed by the signal's other dimensions. All products run in
    ``dtype``, even under autocast.
    """

    def __init__(
        self,
        stored: StoredBasis,
        layout: Layout,
        dtype: torch.dtype,
        node_dim: int = 0,
        gradients: bool = False,
    ) -> None:
        self.modes, self.dtype, self.node_dim = layout.modes, dtype, node_dim
        # The eigenvectors are not orthonormal on a sample of the nodes. A view of such
        # a sample therefore has a 'frame' to use instead (see parts/frame.py).
        vectors = stored.vectors if stored.frame is None else stored.frame
        # 'synthesise' multiplies by the vectors, and 'analyse' by the duals. The two
        # differ only if M is not diagonal.
        self.vectors = self.duals = lay_out(vectors, layout, dtype)
        self.sparse: Optional[SparseModes] = None
        if layout.slots is not None and stored.duals is None:
            self.sparse = SparseModes(vectors, layout.slots, len(layout.places))
        self.mass: Optional[Tensor] = None
        if stored.duals is not None:  # These are M V, so they hold the mass already.
            self.duals = lay_out(stored.duals, layout, dtype)
        elif stored.mass is not None:
            self.mass = stored.mass.to(dtype)
        self.gradients: Optional[BlockMatrix] = None
        if gradients and stored.gradients is not None:
            self.gradients = lay_out(stored.gradients, layout, dtype)

    def analyse(self, x: Tensor) -> Tensor:
        """Returns the Fourier coefficients ``V' M x``."""
        x = x if x.layout == torch.strided else x.to_dense()
        x = x.to(self.dtype).movedim(self.node_dim, 0)
        columns = x.flatten(1)
        if self.mass is not None:
            columns = columns * self.mass.unsqueeze(1)
        out = self._multiply(self.duals, columns, True)
        return out if x.dim() == 2 else out.reshape(out.size(0), *x.shape[1:])

    def synthesise(self, coefficients: Tensor) -> Tensor:
        """Returns the signal ``V c`` that has these coefficients."""
        out = self._multiply(
            self.vectors, coefficients.to(self.dtype).flatten(1), False
        )
        if coefficients.dim() > 2:
            out = out.reshape(out.size(0), *coefficients.shape[1:])
        return out if self.node_dim == 0 else out.movedim(0, self.node_dim).contiguous()

    def _multiply(self, matrix: 'BlockMatrix', x: Tensor, transposed: bool) -> Tensor:
        """Multiplies columns by the matrix or its transpose, on the fastest route."""
        if self.sparse is not None and self.sparse.suits(x):
            return self.sparse.multiply(x, transposed)
        *arrays, shapes = matrix
        if shapes and is_eager() and matrix.main.size(1) > 0 and not varies(*arrays):
            # Beside a main component, the products move only a few rows. Autograd would
            # copy the whole signal for each move, and the transposed product does not.
            return LinearMap.apply(x, partial(_product, shapes), transposed, *arrays)
        return matrix.transposed_times(x) if transposed else matrix.times(x)

    def gradient(self, coefficients: Tensor) -> Tensor:
        """Returns the gradient in space of the signal ``V c``, as ``[N, 3, ..., F]``.
        The basis must be that of a shape, and made with ``gradients=True``."""
        assert self.gradients is not None
        out = self.gradients.times(coefficients.to(self.dtype))
        return out.unflatten(0, [out.size(0) // 3, 3])

    def transposed_gradient(self, field: Tensor) -> Tensor:
        """Applies the transpose of ``gradient`` to a vector field ``[N, 3, ..., F]``.
        With the mass in the field, that gives the coefficients of minus its
        divergence."""
        assert self.gradients is not None
        rows = field.to(self.dtype).flatten(0, 1)
        out = self.gradients.transposed_times(rows.flatten(1))
        return out.reshape(out.size(0), *rows.shape[1:])

    def diagonal(self, gains: Tensor) -> Tensor:
        """Returns the diagonal ``[N, F]`` of ``V diag(g) V'``, for gains ``[S, F]``."""
        matrix = self.vectors
        squares = matrix._replace(main=matrix.main**2, blocks=matrix.blocks**2)
        return squares.times(gains.to(self.dtype))


class IdentityBasis(Basis):
    """Lets a layer act on Fourier coefficients that its caller has already computed.
    Both transforms return their argument."""

    def __init__(self, modes: Modes) -> None:
        self.modes = modes

    def analyse(self, x: Tensor) -> Tensor:
        return x

    def synthesise(self, coefficients: Tensor) -> Tensor:
        return coefficients


class BlockMatrix(NamedTuple):
    """A block-diagonal matrix with a row for each node and a column for each slot, in
    the arrangement that ``layout.py`` describes. For a connected graph, ``main`` is the
    whole matrix, and there are no buckets."""

    main: Tensor  # [N, modes]: only the rows of the main component count.
    blocks: Tensor  # [padded rows, modes]: the rows of all buckets.
    target: Tensor  # This and the next two fields are those of the ``Layout``.
    places: Tensor
    shapes: list[list[int]]

    def transposed_times(self, x: Tensor) -> Tensor:
        """Multiplies the transposed matrix by ``[N, F]``, which gives ``[S, F]``."""
        main, shapes = self.main, self.shapes
        with without_autocast(x):
            if not shapes:
                # This equals main.t() @ x, but BLAS is far faster in this order.
                return (x.t() @ main).t()
            (nodes, rows), parts = self.target.unbind(0), []
            if main.size(1) > 0:
                # 'main' also has rows for the other components, which must not count.
                # We clear those rows in x and not in 'main', since 0 * NaN would carry
                # a NaN from one graph of the batch to another.
                # torch 2.8 cannot export 'index_fill' on a single column to ONNX.
                own = x.index_put((nodes,), x.new_zeros(nodes.size(0), x.size(1)))
                parts.append((own.t() @ main).t())
                x = x.index_select(0, nodes)
            # A bucket has c components, each padded to r rows and m modes.
            padded = _spread(x, rows, self.blocks.size(0))
            signals = padded.split([c * r for c, r, _ in shapes])
            for block, signal, (c, r, m) in zip(self._by_bucket(), signals, shapes):
                product = block.transpose(1, 2).bmm(signal.view(c, r, x.size(1)))
                parts.append(product.view(c * m, x.size(1)))
            return torch.cat(parts).index_select(0, self.places)

    def times(self, x: Tensor) -> Tensor:
        """Multiplies the matrix by ``[S, ..., F]``, which gives ``[N, ..., F]``."""
        if x.dim() > 2:
            out = self.times(x.flatten(1))
            return out.reshape(out.size(0), *x.shape[1:])
        main, shapes = self.main, self.shapes
        with without_autocast(x):
            if not shapes:
                return main @ x
            sizes = [int(main.size(1)), *(c * m for c, _, m in shapes)]
            own, *others = _spread(x, self.places, sum(sizes)).split(sizes)
            parts = [
                block.bmm(part.view(c, m, x.size(1))).view(c * r, x.size(1))
                for block, part, (c, r, m) in zip(self._by_bucket(), others, shapes)
            ]
            nodes, rows = self.target.unbind(0)
            out = torch.cat(parts).index_select(0, rows)
            return (main @ own).index_put_((nodes,), out) if sizes[0] > 0 else out

    def _by_bucket(self) -> list[Tensor]:
        """Returns each bucket as ``[components, rows, modes]``. Its padding may hold
        any numbers, since it is multiplied by zeros or its results are dropped."""
        parts = self.blocks.split([c * r for c, r, _ in self.shapes])
        return [p[:, :m].view(c, r, m) for p, (c, r, m) in zip(parts, self.shapes)]


def _product(
    shapes: list[list[int]], x: Tensor, transposed: bool, *arrays: Tensor
) -> Tensor:
    """The products of a ``BlockMatrix``, in the form that ``LinearMap`` takes."""
    matrix = BlockMatrix._make([*arrays, shapes])
    if x.dim() > 2:  # 'vmap' adds a dimension.
        out = _product(shapes, x.flatten(1), transposed, *arrays)
        return out.unflatten(1, x.shape[1:])
    return matrix.transposed_times(x) if transposed else matrix.times(x)


def lay_out(matrix: Tensor, layout: Layout, dtype: torch.dtype) -> BlockMatrix:
    """Arranges a stored table ``[N, k]`` for the products. A table ``[N, D, k]``, such
    as the gradients, becomes a matrix with ``D`` consecutive rows for each node."""
    _, main_modes, width, source, target, places, shapes, _ = layout
    main, blocks = matrix[..., :main_modes], matrix[..., :width].index_select(0, source)
    if matrix.dim() == 3:
        d, main, blocks = matrix.size(1), main.flatten(0, 1), blocks.flatten(0, 1)
        target = (
            d * target[..., None] + torch.arange(d, device=target.device)
        ).flatten(1)
        shapes = [[components, d * rows, modes] for components, rows, modes in shapes]
    return BlockMatrix(main.to(dtype), blocks.to(dtype), target, places, shapes)


def _spread(x: Tensor, rows: Tensor, size: int) -> Tensor:
    """Returns ``size`` rows of zeros, with ``x`` written into the given ``rows``."""
    zeros = x.new_zeros(size, x.size(1))
    # 'index_add_' is the faster one, also under 'vmap', but it does not export to ONNX.
    return zeros.index_add_(0, rows, x) if is_eager() else zeros.index_put_((rows,), x)
