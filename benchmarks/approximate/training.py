"""What approximate modes cost a trained field network.

Each shape is a bent box with its own mesh, heated by smooth random sources and held at
zero on its walls. The network predicts the temperature, and its slope along one axis.
"""

import numpy as np
import skfem
import torch
from scipy.sparse import diags_array
from scipy.sparse.linalg import cg
from skfem.models import poisson
from torch import Tensor
from torch_geometric.data import Data

import torch_geometric_spectral as spectral

from ..harness import Row
from .meshes import shaken

FIELDS, BATCH = 12, 2  # Each shape has so many fields, of which a step takes so many.


def make_shape(size: int, seed: int) -> Data:
    """Returns a mesh with the sources ``x`` and the targets ``y`` of all its fields."""
    generator, (points, cells) = np.random.default_rng(seed), shaken(size, seed=seed)
    waves = generator.normal(0, 3, (3, 24))
    phases = np.cos(points @ waves + generator.uniform(0, 2 * np.pi, 24))
    sources = phases @ generator.normal(0, 0.3, (24, FIELDS))
    points = points @ (np.eye(3) + generator.normal(0, 0.15, (3, 3)))
    points = points.astype(np.float32)

    basis = skfem.Basis(
        skfem.MeshTet(points.T.copy(), cells.T.copy()), skfem.ElementTetP1()
    )
    stiffness, mass = poisson.laplace.assemble(basis), poisson.mass.assemble(basis)
    free, solution = basis.complement_dofs(basis.get_dofs()), np.zeros_like(sources)
    matrix = stiffness[free][:, free]
    jacobi = diags_array(1 / matrix.diagonal())
    for field, load in enumerate((mass @ sources)[free].T):
        solution[free, field] = cg(matrix, load, rtol=1e-8, M=jacobi)[0]

    data = Data(pos=torch.from_numpy(points), tetra=torch.from_numpy(cells.T).long())
    data.num_nodes = len(points)
    data.x, heat = (
        torch.from_numpy(a.T[..., None]).float() for a in (sources, solution)
    )
    slope = spectral.cells_to_vertices(
        spectral.cell_gradients(heat, data)[..., 0], data
    )
    data.y = torch.cat([50 * heat, 10 * slope], dim=-1)
    return data


def _errors(out: Tensor, y: Tensor, data: Data) -> Tensor:
    """Returns the relative error of each field and channel, weighted by volume."""
    root = data.eigenbasis['mass'].sqrt()[:, None]
    return ((out - y) * root).norm(dim=1) / (y * root).norm(dim=1)


def _train(shapes: list[Data], steps: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    net = spectral.SpectralUNet(1, 16, 2, depth=0, directional=True)
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps)
    for step in range(steps):
        data, fields = shapes[step % len(shapes)], torch.randperm(FIELDS)[:BATCH]
        _errors(net(data.x[fields], data), data.y[fields], data).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return net.eval()


def cost(size: int, count: int, steps: int, seeds: int, tol: float) -> Row:
    """Trains on either kind of modes, and tests each network on both kinds."""
    raw = [make_shape(size, seed) for seed in range(count)]
    shapes = {
        name: [spectral.AddMeshEigenbasis(32, dirichlet=True, tol=t)(d) for d in raw]
        for name, t in (('exact', None), ('approximate', tol))
    }
    values = [torch.cat([d.eigenbasis['values'] for d in s]) for s in shapes.values()]
    row: Row = {
        'value error': float((values[1] / values[0] - 1).nan_to_num(0, 0).max())
    }
    cut = count * 2 // 3
    for trained in shapes:
        for seed in range(seeds):
            net = _train(shapes[trained][:cut], steps, seed)
            for tested in shapes:
                with torch.no_grad():
                    errors = [
                        _errors(net(d.x, d), d.y, d) for d in shapes[tested][cut:]
                    ]
                mean = torch.cat(errors).mean(0).tolist()
                row.setdefault(f'{trained}/{tested}', []).append(mean)
    return row
