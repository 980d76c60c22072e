"""The graph Fourier transform and its inverse, as public functions.

Layers keep their coefficients in a flat list, with one *slot* for each kept mode. These
functions use the padded table ``[components, k]`` instead, which lines up with the
stored eigenvalues.
"""

import torch
from torch import Tensor

from ..basis.stored import BasisDict, read_basis
from ..lookup.find import AnyBasis, all_modes
from .guards import check_result_size, read_signal


def analyse_signal(
    x: Tensor, basis: BasisDict, as_table: bool = False
) -> tuple[AnyBasis, Tensor]:
    """Returns the basis, ready for the transforms, and the coefficients of ``x``. They
    have the shape ``[slots, ..., F]``, and at least the precision of float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    eigenbasis = all_modes(basis, x, dtype, as_table)
    return eigenbasis, eigenbasis.analyse(x)


def to_spectrum(x: Tensor, basis: BasisDict) -> Tensor:
    r"""Returns the Fourier coefficients :math:`\mathbf{V}^{\top} \mathbf{x}` of
    each component, or :math:`\mathbf{V}^{\top} \mathbf{M} \mathbf{x}` if the basis
    has a mass. On a view of some nodes, they are fitted by least squares.

    Args:
        x (torch.Tensor): Signals of shape :math:`(*, N, F)`.
        basis (dict): An eigenbasis, of one graph or of a batch.

    Returns:
        A tensor of shape :math:`(*, C, k, F)`, laid out and
        padded as :obj:`basis["values"]` is.
    """
    x, stored = read_signal(x), read_basis(basis)
    shape = stored.values.shape
    check_result_size(*x.shape[:-2], *shape, x.size(-1))
    if stored.estimator is not None:
        # A view fits its coefficients by multiplying by its estimator. `analyse`
        # multiplies by the entry 'duals' if there is one, so the estimator goes there.
        basis = basis | {'duals': stored.estimator}
    eigenbasis, coefficients = analyse_signal(x, basis, as_table=True)
    out = x.new_zeros(shape.numel(), *coefficients.shape[1:])
    out = out.index_copy(0, eigenbasis.modes.slot, coefficients.to(x.dtype))
    return out.movedim(0, -2).unflatten(-2, shape).contiguous()


def from_spectrum(coefficients: Tensor, basis: BasisDict) -> Tensor:
    r"""Returns the signals :math:`\mathbf{V} \mathbf{c}` that have the given
    Fourier coefficients.

    Args:
        coefficients (torch.Tensor): As :func:`to_spectrum` returns them.
        basis (dict): An eigenbasis, of one graph or of a batch.

    Example:
        >>> from torch_geometric_spectral import laplacian_eigenbasis
        >>> basis = laplacian_eigenbasis(torch.tensor([[0, 1], [1, 0]]))
        >>> from_spectrum(to_spectrum(torch.tensor([[1.], [3.]]), basis), basis)
        tensor([[1.0000],
                [3.0000]])
    """
    coefficients = read_signal(coefficients, 'coefficients', 'C, k, F')
    dtype = torch.promote_types(coefficients.dtype, torch.float32)
    eigenbasis, stored = all_modes(basis, None, dtype, as_table=True), read_basis(basis)
    shape = stored.values.shape
    if coefficients.shape[-3:-1] != shape:
        raise ValueError(
            f"'coefficients' has shape {list(coefficients.shape)}, but the basis has "
            f'{shape[0]} components and k={shape[1]}. Use the basis that was '
            f"given to 'to_spectrum'."
        )
    *leading, _, _, channels = coefficients.shape
    check_result_size(*leading, stored.vectors.size(0), channels)
    slots = coefficients.flatten(-3, -2).movedim(-2, 0)[eigenbasis.modes.slot]
    out = eigenbasis.synthesise(slots)
    return out.movedim(0, -2).contiguous().to(coefficients.dtype)


def spectral_energy(x: Tensor, basis: BasisDict) -> Tensor:
    r"""Returns :math:`k` fractions: entry :math:`j` is the share of
    :math:`\|\mathbf{x}\|^2` that the first :math:`j + 1` modes of all components
    hold. Choose :obj:`k` where this curve flattens.

    As in a basis, an eigenspace counts only once it is whole.

    Args:
        x (torch.Tensor): Signals of shape :math:`(*, N, F)`.
        basis (dict): An eigenbasis, of one graph or of a batch.

    Example:
        >>> from torch_geometric_spectral import laplacian_eigenbasis
        >>> basis = laplacian_eigenbasis(torch.tensor([[0, 1], [1, 0]]), k=2)
        >>> spectral_energy(torch.tensor([[1.], [3.]]), basis)
        tensor([0.8000, 1.0000])
    """
    x, stored = read_signal(x), read_basis(basis)
    if stored.origin is not None:
        raise ValueError(
            'A view of some nodes does not see all the energy. Pass the whole signal, '
            "with the whole graph's basis."
        )
    if stored.duals is not None:
        raise ValueError(
            "The basis does not store its consistent mass matrix, which the signal's "
            "total energy needs. Choose 'k' on a basis with the lumped mass."
        )
    eigenbasis, coefficients = analyse_signal(x, basis, as_table=True)
    if not x.any():
        raise ValueError("'x' is all zeros, so it has no energy to share out.")
    modes, k = eigenbasis.modes, stored.values.size(1)
    # Each mode's energy counts at the last column of its eigenspace. For each mode,
    # `start` is the index of its eigenspace's first mode, and `last[start]` is the
    # column of that eigenspace's last mode.
    column = modes.slot % k
    start = torch.arange(len(column), device=x.device) - column + modes.ordinal
    last = torch.zeros_like(column).scatter_reduce(0, start, column, 'amax')
    energy = coefficients.square().flatten(1).sum(1)
    energy = energy.new_zeros(k).index_add(0, last[start], energy)
    mass = 1 if stored.mass is None else stored.mass[:, None]
    return (energy.cumsum(0) / (x.to(energy).square() * mass).sum()).to(x.dtype)
