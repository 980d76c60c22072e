"""The samples of the grid, what a model may know of them, and the DC approximation."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
import torch
from torch import Tensor
from torch_geometric.utils import scatter

from ..baselines import Matrix

BASE_MVA = 100
LOAD, SLACK = 0, 2


class Sample(NamedTuple):
    """One state of the grid. Every model gets all of it but the target ``y``."""

    x: Tensor  # [N, F]: changes, which are all zero in the base case.
    properties: Tensor  # [N, P]: the kind of each bus, and a summary of its branches.
    degree: Tensor  # [N]: the sum of the weights into each bus.
    edge_weight: Tensor  # [2 E]: 1 / reactance, or 0 for a branch that is off.
    edge_attr: Tensor  # [2 E, 3]: whether it is off, r / x, and the flow that it lost.
    walk: Matrix  # D⁻¹ W, which takes the weighted mean over each bus's neighbours.
    start: Tensor  # [N, 2]: the prediction that a model corrects.
    y: Tensor  # [N, 2]: the changes of angle and of voltage.


class Grid:
    """The arrays of the data file, with powers per unit and angles in radians."""

    def __init__(self, path: Path, count: int) -> None:
        arrays = {key: torch.from_numpy(a) for key, a in np.load(path).items()}
        self.kind = arrays['kind'].long()
        self.num_nodes = len(self.kind)
        ends = arrays['edge_index'].long()
        self.edge_index = torch.cat([ends, ends.flip(0)], dim=1)
        self.in_service = arrays['in_service'][:count].repeat(1, 2)
        self.resistance = arrays['resistance'].repeat(2)
        self.edge_weight = 1 / arrays['reactance'].repeat(2)
        self.degree = self.at_buses(self.edge_weight)
        self.power = (arrays['power'][:count] - arrays['base_power']) / BASE_MVA

        # A branch's base flow is the complex power that enters it at its target bus.
        angle, magnitude = arrays['base_voltage'].double().unbind(1)
        far, near = torch.polar(magnitude, angle.deg2rad())[self.edge_index]
        impedance = torch.complex(self.resistance, 1 / self.edge_weight)
        flow = near * ((near - far) / impedance).conj()
        self.base_flow = torch.view_as_real(flow).float()
        # We leave out the branch's own loss, as the DC approximation does. Its error on
        # the validation samples is then lower.
        forth, back = self.base_flow[:, 0].chunk(2)
        self.base_flow[:, 0] = torch.cat([forth - back, back - forth]) / 2

        change = arrays['voltage'][:count] - arrays['base_voltage']
        self.y = centred(change * torch.tensor([torch.pi / 180, 1]))

    def at_buses(self, values: Tensor) -> Tensor:
        """Adds up values ``[2 E, ...]`` over the edges into each bus."""
        return scatter(values, self.edge_index[1], dim_size=self.num_nodes)

    def freed_power(self, index: int) -> Tensor:
        """The power ``[N, 2]`` that the branches that are off took from each bus."""
        return self.at_buses(self.base_flow * ~self.in_service[index, :, None])

    def laplacian(self, weight: Tensor) -> scipy.sparse.csc_array:
        shape = self.num_nodes, self.num_nodes
        entries = weight.double().numpy(), self.edge_index.numpy()
        adjacency = scipy.sparse.csc_array(entries, shape)
        return scipy.sparse.csgraph.laplacian(adjacency).tocsc()

    def dc_approximation(self, index: int) -> Tensor:
        """Solves L θ = P for the change of the angles. Voltages stay as they were."""
        weight = self.edge_weight * self.in_service[index]
        source = (self.power[index] + self.freed_power(index))[:, 0].double()
        free = (self.kind != SLACK).numpy()
        out = np.zeros((self.num_nodes, 2), np.float32)
        out[free, 0] = scipy.sparse.linalg.spsolve(
            self.laplacian(weight)[free][:, free], source.numpy()[free]
        )
        return centred(torch.from_numpy(out))

    def samples(self, num_training: int, with_dc: bool) -> list[Sample]:
        """Returns all samples. The first ``num_training`` set the scales of ``x``."""
        samples = [self._sample(index, with_dc) for index in range(len(self.y))]
        size = root_mean_square(torch.stack([s.x for s in samples[:num_training]]))
        return [sample._replace(x=sample.x / size) for sample in samples]

    def _sample(self, index: int, with_dc: bool) -> Sample:
        off = ~self.in_service[index]
        weight = self.edge_weight * ~off
        degree, freed = self.at_buses(weight), self.freed_power(index)
        power = torch.cat([self.power[index] + freed, freed], dim=1)
        power[:, 1::2] *= (self.kind == LOAD)[:, None]  # A generator absorbs Mvars.
        # Power over degree is the angle by which a bus moves against its neighbours.
        x = torch.cat([power, power / degree[:, None]], dim=1)
        start = torch.zeros(self.num_nodes, 2)
        if with_dc:
            start = self.dc_approximation(index)
            x = torch.cat([x, start[:, :1]], dim=1)

        ratio = self.resistance * self.edge_weight
        properties = [
            self.kind == LOAD,
            self.kind == SLACK,
            (degree / self.degree.median()).log(),
            5 * (1 - degree / self.degree),
            5 * self.at_buses(ratio * self.edge_weight) / self.degree,
        ]
        walk = weight / degree[self.edge_index[1]]
        return Sample(
            x=x,
            properties=torch.stack(properties, dim=1),
            degree=degree,
            edge_weight=weight,
            edge_attr=torch.stack([off, ratio, off * self.base_flow[:, 0]], dim=1),
            walk=Matrix.from_edges(self.edge_index, walk, self.num_nodes),
            start=start,
            y=self.y[index],
        )


def root_mean_square(x: Tensor) -> Tensor:
    """Returns that of each channel of ``[samples, N, F]``, or 1 for an empty one."""
    size = x.square().mean(dim=(0, 1)).sqrt()
    return size.masked_fill(size == 0, 1)


def centred(y: Tensor) -> Tensor:
    """Removes the mean of the angles from ``[..., N, 2]``."""
    return y - y.mean(dim=-2, keepdim=True) * y.new_tensor([1, 0])


def errors(out: Tensor, y: Tensor) -> Tensor:
    """Returns the relative L2 errors ``[..., 2]`` of the angles and the voltages."""
    return (centred(out) - y).norm(dim=-2) / y.norm(dim=-2)
