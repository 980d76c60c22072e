"""Makes the first layer's product with a bag of words cheap, for every model alike."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..baselines import Matrix


class SparseFeatures(Tensor):
    """A dense tensor whose products with weights skip its zeros."""

    matrix: Matrix

    def dropped(self, p: float) -> 'SparseFeatures':
        """Applies dropout to the entries that the products read."""
        csr, transpose = self.matrix
        values = csr.values() * (torch.rand(len(self.order)) >= p) / (1 - p)
        features = self.as_subclass(SparseFeatures)
        features.matrix = Matrix(
            _with_values(csr, values), _with_values(transpose, values[self.order])
        )
        return features

    @cached_property
    def order(self) -> Tensor:
        """Where each entry of the transpose stands in the matrix."""
        return self.matrix.csr.col_indices().argsort(stable=True)

    @classmethod
    def of(cls, x: Tensor) -> 'SparseFeatures':
        features = x.as_subclass(cls)
        features.matrix = Matrix(x.to_sparse_csr(), x.T.to_sparse_csr())
        return features

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.matmul:
            return _Product.apply(args[0].matrix, args[1])
        if function is F.linear:
            x, weight, bias = args
            return x @ weight.T if bias is None else x @ weight.T + bias
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def _with_values(csr: Tensor, values: Tensor) -> Tensor:
    indices = csr.crow_indices(), csr.col_indices()
    return torch.sparse_csr_tensor(*indices, values, csr.shape)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, weight: Tensor) -> Tensor:
        ctx.matrix = matrix
        return _bags(matrix.csr, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _bags(ctx.matrix.transpose, grad)


def _bags(csr: Tensor, dense: Tensor) -> Tensor:
    """``csr @ dense``, by torch's fastest kernel for it."""
    return F.embedding_bag(
        csr.col_indices(),
        dense.detach().contiguous(),
        csr.crow_indices(),
        mode='sum',
        per_sample_weights=csr.values(),
        include_last_offset=True,
    )
