"""Computes the eigenbasis of a stiffness and a mass matrix that the user assembled."""

from typing import Any, Optional

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ..basis.compute import build_basis
from ..basis.stored import BasisDict
from ..checks import check_basis_size, check_dtype, check_tol, positive_int
from ..devices import to_device
from ..laplacians.matrix import MatrixLaplacian, check_fixed_rows


def matrix_eigenbasis(
    stiffness: Any,
    mass: Any = None,
    k: int = 64,
    *,
    dtype: torch.dtype = torch.float32,
    tol: Optional[float] = None,
) -> BasisDict:
    r"""Computes the lowest solutions of :math:`\mathbf{L} \mathbf{v} = \lambda
    \mathbf{M} \mathbf{v}` for each connected component of your own operator, such as
    a finite-element stiffness matrix. For a Dirichlet boundary, leave out the rows and
    columns of the fixed nodes.

    Each eigenvalue has a relative error of at most :math:`10^{-4}`, unless it is zero
    up to the rounding of the entries. An eigenspace that :obj:`k` would cut is dropped
    whole. Layers take the result with :obj:`edge_index=None`, and check only that it
    has the right number of nodes.

    Args:
        stiffness (torch.Tensor, SparseTensor or array): The symmetric, positive
            semi-definite matrix :math:`\mathbf{L}`, dense or sparse, of torch, NumPy
            or SciPy.
        mass (torch.Tensor or array, optional): The symmetric, positive definite
            matrix :math:`\mathbf{M}`, or a vector if it is diagonal. With
            :obj:`None`, the identity.
            (default: :obj:`None`)
        k (int, optional): The most modes that a component keeps.
            (default: :obj:`64`)
        dtype (torch.dtype, optional): :obj:`torch.float32` or
            :obj:`torch.float64`. (default: :obj:`torch.float32`)
        tol (float, optional): A relative error that the eigenvalues may have instead,
            such as :obj:`0.02`. A large matrix that resembles a mesh's Laplacian is
            then solved faster (see :doc:`/solver`). (default: :obj:`None`)

    Returns:
        The entries of :func:`laplacian_eigenbasis`, and :obj:`"mass"` :math:`(N)`.
        The vectors satisfy :math:`\mathbf{V}^{\top} \mathbf{M} \mathbf{V} =
        \mathbf{I}`. Unless :math:`\mathbf{M}` is diagonal, :obj:`"duals"`
        :math:`(N, k)` holds :math:`\mathbf{M} \mathbf{V}`, and :obj:`"mass"` is the
        diagonal of :math:`\mathbf{M}`, scaled so that it adds up to the total mass.

    Example:
        >>> stiffness = torch.tensor([[2., -1.], [-1., 2.]])
        >>> matrix_eigenbasis(stiffness, torch.tensor([0.5, 0.5]), k=2)['values']
        tensor([[2., 6.]])
    """
    k, dtype, tol = positive_int('k', k), check_dtype(dtype), check_tol(tol)
    if isinstance(stiffness, SparseTensor):
        stiffness = stiffness.to_torch_sparse_coo_tensor()
    device = stiffness.device if isinstance(stiffness, Tensor) else torch.device('cpu')
    matrix, eps = _read_stiffness(stiffness, k)
    check_fixed_rows(matrix)  # This comes first, since such nodes may have no mass.
    mass = _read_mass(mass, matrix.shape[0])
    check_fixed_rows(matrix, mass)
    laplacian = MatrixLaplacian(matrix, mass, eps)
    _check_range(laplacian, dtype)
    return to_device(build_basis(laplacian, k, dtype, device, tol), device)


def _read_stiffness(stiffness: Any, k: int) -> tuple[scipy.sparse.csr_array, float]:
    """Returns the matrix in float64, and the relative rounding of its entries."""
    matrix = _to_host('stiffness', stiffness)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"'stiffness' must be a square matrix (got shape {list(matrix.shape)}). "
            f"For a list of edges, use 'laplacian_eigenbasis'."
        )
    check_basis_size(matrix.shape[0], k)
    eps = np.finfo(matrix.dtype if matrix.dtype.kind == 'f' else np.float64).eps
    matrix = scipy.sparse.csr_array(matrix.astype(np.float64))
    if not np.isfinite(matrix.data).all():
        raise ValueError(
            "'stiffness' holds NaN or infinite values. Leave out the elements that "
            'have no area when you assemble it.'
        )
    return matrix, float(eps)


def _read_mass(mass: Any, num_nodes: int) -> scipy.sparse.csr_array:
    """Returns any form of the mass as a sparse matrix in float64, or refuses it."""
    mass = np.ones(num_nodes) if mass is None else _to_host('mass', mass)
    if mass.shape in [(num_nodes,), (num_nodes, 1), (1, num_nodes)]:
        vector = mass.toarray() if scipy.sparse.issparse(mass) else mass
        mass = scipy.sparse.diags_array(vector.ravel().astype(np.float64))
    if mass.shape != (num_nodes, num_nodes):
        raise ValueError(
            f"'mass' must be a vector with a number for each of the {num_nodes} nodes, "
            f"or a matrix of the shape of 'stiffness' (got shape {list(mass.shape)})."
        )
    mass = scipy.sparse.csr_array(mass.astype(np.float64))
    if not (np.isfinite(mass.data).all() and (mass.diagonal() > 0).all()):
        raise ValueError(
            "'mass' must be finite, and positive at each node. Remove the nodes that "
            "have none, from 'stiffness' too."
        )
    return mass


def _check_range(laplacian: MatrixLaplacian, dtype: torch.dtype) -> None:
    """Refuses masses that ``dtype`` cannot hold, and likewise the eigenvalues of
    isolated nodes. Eigenvalues of larger components are checked after their solve."""
    limits, mass = torch.finfo(dtype), laplacian.mass
    alone = np.diff(laplacian.graph.rowptr()) == 0
    values = laplacian.diagonal[alone] / mass[alone]
    numbers = np.append(mass, values[values > 0])
    outside = numbers[(numbers < limits.tiny) | (numbers > limits.max)]
    if len(outside) > 0:
        raise ValueError(
            f'A mass or an eigenvalue of {outside[0]:g} does not fit in {dtype}. '
            f"Change the units, or use 'dtype=torch.float64'."
        )


def _to_host(name: str, value: Any) -> Any:
    """Returns the argument ``name`` as a real NumPy or SciPy array, or refuses it."""
    if isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"'{name}' requires grad, but no gradient flows to it from an "
                f"eigenbasis. Pass '{name}.detach()'."
            )
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
        if value.layout != torch.strided and value.dim() == 2:
            coo = value.to_sparse().coalesce()
            entries = coo.values().numpy(), tuple(coo.indices().numpy())
            value = scipy.sparse.coo_array(entries, shape=tuple(coo.shape))
        else:
            value = value.to_dense().numpy()
    value = value if scipy.sparse.issparse(value) else np.asarray(value)
    if value.dtype.kind not in 'biuf':
        raise ValueError(
            f"'{name}' must hold real numbers (got {value.dtype}). Pass a real tensor, "
            f'or an array of NumPy or SciPy.'
        )
    return value
