"""The transform that turns a shape's heat kernel signature into input features."""

from typing import Any, Optional

import torch
from torch_geometric.data import Data
from torch_geometric.data.datapipes import functional_transform
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import scatter

from ..basis.stored import is_basis, read_basis
from ..functional.signatures import check_times, signature
from ..mesh.derivative import check_derivative
from ..mesh.eigenbasis import check_positions
from .features import append_to_x

# The signature's last time t is chosen so that exp(-t λ) has fallen to exp(-2), where λ
# is the lowest positive eigenvalue.
_LAST_DECAY = 2.0
# This factor gives the features a standard deviation near 1 on the shapes of animals.
_GAIN = 8.0


@functional_transform('add_heat_kernel_signature')
class AddHeatKernelSignature(BaseTransform):
    r"""Describes each vertex of a shape by its :func:`heat_kernel_signature`, in a form
    that a network can take as it is (functional name:
    :obj:`add_heat_kernel_signature`). Apply :class:`AddMeshEigenbasis` first.

    With :math:`h` the signature at one time, and :math:`\bar{h}` its mean by mass over
    the vertex's component, the feature is :math:`8 (h - \bar{h}) / (h + \bar{h})`. The
    times run from :math:`4 \ln 10 / \lambda_{top}` to :math:`2 / \lambda_1`. Here
    :math:`\lambda_{top}` is the top of the component's band, and :math:`\lambda_1` its
    lowest positive eigenvalue. So the features depend neither on the shape's scale nor
    on its other components. A vertex in no cell gets 0.

    Args:
        times (int, optional): The number of features, at most 10,000.
            (default: :obj:`16`)
        attr_name (str, optional): The attribute that holds them. With :obj:`"x"` or
            :obj:`None`, they are appended to any features in :obj:`x`.
            (default: :obj:`"x"`)
        basis_attr (str, optional): The attribute that holds the basis.
            (default: :obj:`"eigenbasis"`)

    Example:
        >>> from torch_geometric_spectral import AddMeshEigenbasis
        >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
        >>> AddHeatKernelSignature()(AddMeshEigenbasis()(mesh)).x.shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        times: int = 16,
        attr_name: Optional[str] = 'x',
        *,
        basis_attr: str = 'eigenbasis',
    ) -> None:
        self.times = check_times(times)
        self.attr_name = attr_name or 'x'
        self.basis_attr = basis_attr

    def forward(self, data: Data) -> Data:
        basis: Any = getattr(data, self.basis_attr, None)
        stored = read_basis(basis) if is_basis(basis) else None
        if stored is None or stored.mass is None or stored.is_view:
            raise ValueError(
                f"'{self.basis_attr}' holds no eigenbasis of a whole shape. Apply "
                f"'AddMeshEigenbasis' first. For a graph's basis or a view, call "
                f"'heat_kernel_signature'."
            )
        check_positions(data, basis)
        check_derivative(data, stored)
        heat = signature(basis, self.times, _LAST_DECAY)
        mass = stored.mass.cpu().double()[:, None]
        component = torch.from_numpy(stored.component_ids())
        # A vertex in no cell has no size. Dividing by it would put NaN in a gradient.
        size = scatter(mass, component)
        mean = scatter(mass * heat.cpu(), component) / size.where(size > 0, 1)
        mean = mean[component].to(heat)
        out = _GAIN * (heat - mean) / (heat + mean).where(mean > 0, 1)
        if self.attr_name == 'x':
            append_to_x(data, out)
        else:
            data[self.attr_name] = out
        return data

    def __repr__(self) -> str:
        return (
            f'{self.__class__.__name__}(times={self.times}, '
            f'attr_name={self.attr_name!r}, basis_attr={self.basis_attr!r})'
        )
