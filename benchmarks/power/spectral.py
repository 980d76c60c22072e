"""The layers with modes, which differ in how they learn of the lines that are off."""

import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from torch_geometric_spectral import (
    SpatioSpectralConv,
    basis_view,
    laplacian_eigenbasis,
    matrix_eigenbasis,
    spectral_filter,
)

from .grid import Grid, Sample
from .peers import Cheb

Basis = dict[str, Tensor]
LOCAL_HOPS = 12
GAIN = 4  # The smoothest mode holds little of a source, so it starts amplified.


@cache  # The blocks of one network share a solve. Each training starts by clearing it.
def intact_basis(
    grid: Grid, k: int, scale: float = 1, by_degree: bool = False
) -> Basis:
    """Solves L v = λ v on the intact grid, or L v = λ D v with ``by_degree``."""
    weight = scale * grid.edge_weight
    if by_degree:
        return matrix_eigenbasis(grid.laplacian(weight), grid.degree, k)
    return laplacian_eigenbasis(grid.edge_index, weight, k=k, normalization=None)


class SpatioSpectral(Module):
    """``SpatioSpectralConv`` on a sample's edges, with a view of the intact basis.

    Its filter starts as 0.5 / (1 + 20 λ). The weights are multiplied by ``scale``, so
    that this is nearly proportional to 1 / λ from the lowest modes on.
    """

    def __init__(
        self, grid: Grid, channels: int, k: int, scale: float, **options: Any
    ) -> None:
        super().__init__()
        self.grid, self.scale = grid, scale
        self.conv = SpatioSpectralConv(
            channels, channels, k, normalization=None, bias=False, **options
        )

    def basis(self, sample: Sample) -> Basis:
        return basis_view(intact_basis(self.grid, self.conv.k, self.scale))

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        conv = self.conv
        basis = self.basis(sample) if conv.spectral else None
        if conv.edge_dim is None:
            return conv(x, self.grid.edge_index, self.scale * sample.edge_weight, basis)
        # An edge's features count in proportion to its weight, so it must keep that.
        weight = self.scale * self.grid.edge_weight
        return conv(x, self.grid.edge_index, weight, basis, sample.edge_attr)


class SolvedForEach(SpatioSpectral):
    """The same layer, with the basis of each sample's own graph."""

    def _solved(self, sample: Sample) -> tuple[Basis, float]:
        off = tuple((sample.edge_weight == 0).nonzero()[:, 0].tolist())
        return _basis_without(self.grid, off, self.conv.k, self.scale)

    def basis(self, sample: Sample) -> Basis:
        return self._solved(sample)[0]

    def solve_all(self, samples: Iterable[Sample]) -> float:
        """Solves ahead of the training, and returns the seconds of these solves."""
        solved = [self._solved(sample) for sample in samples]
        # Samples with the same lines off share a basis, which counts once.
        return sum({id(basis): seconds for basis, seconds in solved}.values())


@cache
def _basis_without(
    grid: Grid, off: tuple[int, ...], k: int, scale: float
) -> tuple[Basis, float]:
    """Returns the basis of the grid without some edges, and its solve's CPU seconds."""
    start, weight = time.process_time(), scale * grid.edge_weight
    weight[list(off)] = 0
    basis = laplacian_eigenbasis(grid.edge_index, weight, k=k, normalization=None)
    return basis, time.process_time() - start


class Solver(Module):
    """Predicts sources, solves for their fields, and adds a short ``ChebConv``."""

    def __init__(self, grid: Grid, channels: int, sources: int, hops: int) -> None:
        super().__init__()
        self.down = Linear(channels, sources, False)
        self.up = Linear(sources, channels, False)
        self.local = Cheb(grid, channels, hops)

    def solve(self, source: Tensor, x: Tensor, sample: Sample) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        field = self.solve(GAIN * self.down(x), x, sample)
        return self.up(field) + self.local(x, sample)


class Resolvent(Solver):
    """Filters by 1 / (λ + c) on the intact grid, with a learned c for each source."""

    def __init__(self, grid: Grid, channels: int, k: int) -> None:
        super().__init__(grid, channels, 4, LOCAL_HOPS)
        self.basis = intact_basis(grid, k)
        self.log_shift = Parameter(torch.linspace(-3, 4, 4))

    def response(self, values: Tensor) -> Tensor:
        shift, values = self.log_shift.exp(), values[:, None] / values[1]
        # The gain falls to 0 at the last mode, where the local term takes over.
        gain = 1 / (values + shift) - 1 / (values[-1] + shift)
        return (values > 0) * (1 + shift).sqrt() * gain

    def solve(self, source: Tensor, x: Tensor, sample: Sample) -> Tensor:
        return spectral_filter(source, self.basis, self.response)


class Galerkin(Solver):
    """Solves (V' L_a V + c I) u = V' f on the intact grid's modes V.

    L_a is the sample's Laplacian, with each branch's weight multiplied by a positive
    coefficient a. That is predicted from the branch's features and those of its ends.
    """

    def __init__(self, grid: Grid, channels: int, k: int) -> None:
        super().__init__(grid, channels, 4, LOCAL_HOPS)
        basis = intact_basis(grid, k)
        self.vectors = basis['vectors'][:, 1:].contiguous()  # Without the constant.
        self.ends = grid.edge_index.chunk(2, dim=1)[0]
        first, second = self.vectors[self.ends]
        self.differences = ((first - second) / basis['values'][0, 1].sqrt()).T.clone()
        self.of_bus = Parameter(torch.zeros(channels))
        self.of_branch = Parameter(torch.zeros(3))
        self.log_shift = Parameter(torch.tensor(-1.0))

    def solve(self, source: Tensor, x: Tensor, sample: Sample) -> Tensor:
        branches, differences = self.ends.size(1), self.differences
        log_a = (x @ self.of_bus)[self.ends].sum(0)
        log_a = log_a + sample.edge_attr[:branches] @ self.of_branch
        weight = sample.edge_weight[:branches] * (3 * (log_a / 3).tanh()).exp()
        shift, f = self.log_shift.exp(), source.T @ self.vectors
        with torch.no_grad():
            matrix = (differences * weight) @ differences.T
            factor = torch.linalg.cholesky(matrix + shift * torch.eye(len(matrix)))
            u = torch.cholesky_solve(f.T, factor).T
        # The residual is zero, but solving for it gives u its exact derivative. That is
        # much cheaper than differentiating the assembly and the factorisation.
        residual = f - (u @ differences * weight) @ differences.T - shift * u
        return ((u + torch.cholesky_solve(residual.T, factor).T) @ self.vectors.T).T


class ConjugateGradients(Solver):
    """Takes some steps of conjugate gradients on L u = f, with the sample's own L.

    The preconditioner is D⁻¹ + V Λ⁻¹ V', with ``k`` modes of the intact grid. With
    ``k=0`` it is D⁻¹ alone, and the layer has no modes.
    """

    def __init__(self, grid: Grid, channels: int, k: int, steps: int) -> None:
        super().__init__(grid, channels, 2, hops=3)
        self.steps, self.coarse = steps, None
        self.unit = grid.degree.median() / grid.num_nodes  # About the lowest λ of L.
        if k > 0:
            basis = intact_basis(grid, k, by_degree=True)
            vectors, values = basis['vectors'][:, 1:], basis['values'][0, 1:]
            self.coarse = vectors.contiguous(), (vectors / values).T.contiguous()

    def solve(self, source: Tensor, x: Tensor, sample: Sample) -> Tensor:
        return self.unit * _SymmetricSolve.apply(self, source, sample)

    def iterate(self, source: Tensor, sample: Sample) -> Tensor:
        """Hestenes and Stiefel's (1952) recurrence, with one row for each source."""
        residual = (source - source.mean(0)).T.contiguous()
        u, direction, old = torch.zeros_like(residual), torch.zeros_like(residual), 1
        for _ in range(self.steps):
            z = residual / sample.degree
            if self.coarse is not None:
                z.addmm_(residual @ self.coarse[0], self.coarse[1])
            new = (residual * z).sum(1, keepdim=True) + _TINY
            direction, old = z.addcmul_(direction, new / old), new
            image = (direction - (sample.walk.csr @ direction.T).T) * sample.degree
            step = new / ((direction * image).sum(1, keepdim=True) + _TINY)
            u.addcmul_(step, direction)
            residual.addcmul_(step, image, value=-1)
        return (u - u.mean(1, keepdim=True)).T


_TINY = 1e-30  # A source of zeros would otherwise give 0 / 0.


class _SymmetricSolve(torch.autograd.Function):
    """L is symmetric, so the backward pass is the same approximate solve."""

    @staticmethod
    def forward(
        ctx: Any, layer: ConjugateGradients, source: Tensor, sample: Sample
    ) -> Tensor:
        ctx.layer, ctx.sample = layer, sample
        return layer.iterate(source, sample)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.layer.iterate(grad, ctx.sample), None
