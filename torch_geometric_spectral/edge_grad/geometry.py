"""Applies the chain rule from a mesh's matrices, and from the keys that its basis
derives from the cells, to the positions. It is to a mesh what ``weights.py`` is to a
graph.

The quantities are written once more in torch, on ``mesh/elements.py``, and autograd
differentiates them. All of it runs on the host, in float64.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..basis.stored import BasisDict
from ..laplacians.laplacian import Flag
from ..mesh.cotangent import CotangentLaplacian
from ..mesh.elements import linear_elements

# The modes are taken a few at a time, such that cells * modes is about this number.
_ENTRIES = 2**20


class ShapeGradient:
    """Adds up the gradient to the cells' sizes, hat functions and normals."""

    @torch.enable_grad()
    def __init__(self, laplacian: CotangentLaplacian) -> None:
        self._domain, cells = laplacian.domain, laplacian.cells
        self._is_consistent = bool(laplacian.flags & Flag.CONSISTENT)
        self._pos = torch.tensor(laplacian.shape.pos, requires_grad=True)
        kept = cells.cell[cells.solid]
        cell = torch.from_numpy(kept).t()
        solid = torch.ones(cell.size(1), dtype=torch.bool)
        self._elements = linear_elements(self._pos, cell, solid=solid)
        # The gradients gather in these two leaves.
        self._size, self._hats = (t.detach().requires_grad_() for t in self._elements)
        self._cell = torch.from_numpy(self._domain.joined[kept])  # The solved vertices.
        self._step = max(1, _ENTRIES // max(len(self._cell), 1))

    def on_vertices(self, rows: Tensor, reduce: str) -> Tensor:
        """Takes a row for each of the user's vertices, and returns their ``'sum'`` or
        their ``'mean'`` for each solved vertex."""
        vertex, rows = torch.from_numpy(self._domain.vertex), rows.cpu().double()
        out = rows.new_zeros(len(self._domain.fixed), *rows.shape[1:])
        out.index_add_(0, vertex, rows)
        if reduce == 'mean':
            out /= vertex.bincount().view(-1, *[1] * (rows.dim() - 1))
        return out

    @torch.enable_grad()
    def add_explicit(self, vectors: Tensor, grads: BasisDict) -> Tensor:
        """Takes the gradients to the keys of a basis. Adds their part that passes
        through no mode, and returns the gradient to the modes."""
        # The copies of a vertex divide its mass, and repeat all else.
        if (grad := grads.get('mass')) is not None:
            self._stored_mass().backward(self.on_vertices(grad, 'mean'))
        if (grad := grads.get('normals')) is not None and self._cell.size(1) == 3:
            # The hat functions' gradients have the orientation of their triangle.
            across = torch.linalg.cross(self._hats[:, 0], self._hats[:, 1])
            normal = across * (2 * self._size[:, None])
            self._mean(normal).backward(self.on_vertices(grad, 'sum'))

        by_vector = torch.zeros_like(vectors)
        linear_keys: list[tuple[str, Callable[[Tensor], Tensor], str]] = [
            ('vectors', torch.clone, 'sum'),
            ('duals', self._times_mass, 'mean'),
            ('gradients', lambda v: self._mean(self._slopes(v)), 'sum'),
        ]
        for key, function, reduce in linear_keys:
            for first in range(0, vectors.size(1), self._step) if key in grads else ():
                columns = slice(first, first + self._step)
                some = vectors[:, columns].clone().requires_grad_()
                grad = self.on_vertices(grads[key][..., columns], reduce)
                function(some).backward(grad)
                assert some.grad is not None
                by_vector[:, columns] += some.grad
        return by_vector

    @torch.enable_grad()
    def add_products(
        self, by_stiffness: Tensor, by_mass: Tensor, right: Tensor
    ) -> None:
        """Adds the gradients ``by_stiffness @ right.T`` to ``L``, and ``by_mass @
        right.T`` to ``M``."""
        chunks = (t.split(self._step, dim=1) for t in (by_stiffness, by_mass, right))
        for a, b, v in zip(*chunks):
            stiffness = self._size @ (self._slopes(a) * self._slopes(v)).sum((1, 2))
            (stiffness + (b * self._times_mass(v)).sum()).backward()

    def total(self) -> Tensor:
        """Returns the gradient ``[N, 3]`` to the user's positions. Welded vertices get
        equal shares, so that a step along it keeps them together."""
        leaves = self._size, self._hats
        grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]
        (grad,) = torch.autograd.grad(self._elements, self._pos, grads)
        welded = self._domain.welded
        return (grad / torch.from_numpy(np.bincount(welded)[:, None]))[welded]

    def _add_up(self, terms: Tensor) -> Tensor:
        """Sums ``[T, corners, ...]`` at the vertices, or ``[T, 1, ...]`` at each."""
        out = terms.new_zeros(len(self._domain.fixed), *terms.shape[2:])
        for corner, term in zip(
            self._cell.t(), terms.expand(*self._cell.shape, *terms.shape[2:]).unbind(1)
        ):
            out = out.index_add(0, corner, term)
        return out

    def _mean(self, on_cells: Tensor) -> Tensor:
        """Returns the mean by size of ``[T, ...]`` over each vertex's cells."""
        size = self._size.view(-1, *[1] * on_cells.dim())
        around = self._add_up(size)
        return self._add_up(size * on_cells[:, None]) / around.where(around > 0, 1)

    def _slopes(self, vectors: Tensor) -> Tensor:
        """Returns the gradients ``[T, 3, k]`` of signals ``[N, k]`` on the cells."""
        return self._hats.mT @ vectors[self._cell]

    def _times_mass(self, vectors: Tensor) -> Tensor:
        corners, size = self._cell.size(1), self._size[:, None, None]
        if not self._is_consistent:
            return self._add_up(size / corners) * vectors
        at = vectors[self._cell]
        share = size / (corners * (corners + 1))
        return self._add_up(share * (at + at.sum(1, keepdim=True)))

    def _stored_mass(self) -> Tensor:
        """Returns the diagonal of ``M``, scaled to add up to the size of the mesh. A
        cell that spans a whole period names a vertex twice."""
        weight = torch.ones(self._cell.shape)
        if self._is_consistent:
            weight += (self._cell[:, None] == self._cell[..., None]).sum(2)
        diagonal = self._add_up(self._size[:, None] * weight)
        return diagonal * (self._size.sum() / diagonal.sum())
