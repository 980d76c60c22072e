"""Our network, and the table of all networks."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from torch_geometric_spectral import (
    AddMeshEigenbasis,
    HierarchicalClusterPool,
    SpectralUNet,
)

from .peers import GCN, Cheb, MeshGraphNets, Pointwise, Transolver

OURS = 'SpectralUNet'


class Spectral(nn.Module):
    """``SpectralUNet`` with its transforms. The ``options`` go to the network."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int,
        layers: int,
        k: int,
        dirichlet: bool = False,
        depth: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.net = SpectralUNet(
            inputs, width, outputs, depth, num_layers=layers, **options
        )
        self.transforms = [AddMeshEigenbasis(k, dirichlet=dirichlet and 'fixed')]
        if depth:
            self.transforms += [HierarchicalClusterPool(depth, ratio=0.1, surface=True)]

    def prepare(self, meshes: list[Data]) -> Data:
        meshes = [copy.copy(mesh) for mesh in meshes]
        for transform in self.transforms:
            meshes = [transform(mesh) for mesh in meshes]
        return Batch.from_data_list(meshes) if len(meshes) > 1 else meshes[0]

    def forward(self, x: Tensor, data: Data) -> Tensor:
        return self.net(x, data)


MODELS: dict[str, Callable[..., nn.Module]] = {
    OURS: Spectral,
    'Transolver': Transolver,
    'MeshGraphNets': MeshGraphNets,
    'ChebConv': Cheb,
    'GCNConv': GCN,
    'MLP': Pointwise,
}
