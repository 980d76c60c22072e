"""Moves a hole in a plate to lower the plate's peak stress, by a shape gradient.

The plate is pulled lengthwise, and has one fixed hole and one that may move. A small
network learns the von Mises stress from plates with the second hole at random places.
The hole then follows the gradient of the predicted peak, with no further simulation,
and scikit-fem checks the result on a finer mesh.

It needs scikit-fem, and takes about a minute on one core.
"""

import numpy as np
import skfem
import torch
from scipy.spatial import Delaunay
from skfem.helpers import sym_grad
from skfem.models.elasticity import linear_elasticity, linear_stress, plane_stress
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from tqdm import trange

from torch_geometric_spectral import AddMeshEigenbasis, SpectralUNet, harmonic_extension

LENGTH, RADIUS, FIXED_HOLE = 2.0, 0.14, (1.25, 0.5)  # The plate is 1 wide.
LOWEST, HIGHEST = (
    (0.4, 0.25),
    (0.85, 0.75),
)  # The other hole's centre stays in this box.
START = (0.7, 0.73)
MATERIAL = plane_stress(1.0, 0.3)  # These are Young's modulus and Poisson's ratio.
add_basis = AddMeshEigenbasis(k=32)


def plate(centre: np.ndarray, rows: int = 12) -> Data:
    """Meshes the plate, with so many rows of cells across it and finer rings of them
    around each hole. ``rim`` marks the vertices on the two holes, in two columns."""
    centres = np.array([FIXED_HOLE, centre])

    def distances(points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[:, None] - centres, axis=2)

    grid = np.indices((int(LENGTH * rows) + 1, rows + 1)).reshape(2, -1).T / rows
    on_side = ((grid == 0) | (grid == (LENGTH, 1))).any(axis=1)
    points = [grid[on_side | (distances(grid).min(axis=1) > RADIUS + 1.3 / rows)]]
    for ring, radius in enumerate(RADIUS + np.array([0, 0.35, 0.8]) / rows):
        turn = np.exp(2j * np.pi * (np.arange(2 * rows) + ring / 2) / (2 * rows))
        points += [c + radius * np.stack([turn.real, turn.imag], 1) for c in centres]
    pos = np.concatenate(points)
    face, rim = Delaunay(pos).simplices, np.isclose(distances(pos), RADIUS)
    face = face[~rim[face].all(axis=1).any(axis=1)]
    return Data(
        pos=torch.tensor(pos, dtype=torch.float32),
        face=torch.tensor(face.T).long(),
        rim=torch.tensor(rim),
    )


def simulate(data: Data) -> Tensor:
    """Returns the von Mises stress at the vertices, in units of the pull. It uses
    quadratic elements. The left end slides along a wall, and the right is pulled."""
    mesh = skfem.MeshTri(data.pos.double().numpy().T.copy(), data.face.numpy().copy())
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()), intorder=2)
    right = basis.boundary(lambda x: x[0] == LENGTH)
    pull = skfem.LinearForm(lambda v, _: v[0]).assemble(right)
    wall = basis.get_dofs(lambda x: x[0] == 0)
    held = np.append(wall.all('u^1'), wall.all('u^2')[0])
    stiffness = linear_elasticity(*MATERIAL).assemble(basis)
    u = skfem.solve(*skfem.condense(stiffness, pull, D=held))
    (xx, xy), (_, yy) = linear_stress(*MATERIAL)(sym_grad(basis.interpolate(u)))
    mises = np.sqrt(xx**2 - xx * yy + yy**2 + 3 * xy**2)
    return torch.tensor(basis.with_element(skfem.ElementTriP1()).project(mises)).float()


def predict(net: SpectralUNet, data: Data) -> Tensor:
    on_hole = data.rim.any(dim=1, keepdim=True)
    x = torch.cat([2 * data.pos - torch.tensor([LENGTH, 1]), on_hole], dim=1)
    return 1 + net(x, data).squeeze(1)


def train(count: int, epochs: int) -> SpectralUNet:
    plates = []
    for centre in np.random.default_rng(0).uniform(LOWEST, HIGHEST, (count, 2)):
        data = plate(centre)
        data.y = simulate(data)
        plates.append(add_basis(data))
    loader = DataLoader(plates, batch_size=2, shuffle=True)
    net = SpectralUNet(3, 16, 1, directional=True, local=True)
    optimiser = torch.optim.AdamW(net.parameters())
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for _ in trange(epochs, desc='Training', disable=None):
        for batch in loader:
            optimiser.zero_grad()
            (predict(net, batch) - batch.y).norm().backward()
            optimiser.step()
            schedule.step()
    return net.eval().requires_grad_(False)


def predicted_peak(net: SpectralUNet, centre: Tensor) -> Tensor:
    """Meshes the plate anew, and returns a smooth peak that depends on ``centre``."""
    data = plate(centre.detach().numpy())
    # A mesher has no derivative, so we say how its vertices follow the hole: fully on
    # the hole's rim, not at all on the other boundaries, and smoothly in between.
    walled = AddMeshEigenbasis(k=1, dirichlet=True)(data)
    share = harmonic_extension(data.rim[:, 1:].float(), walled)
    data.pos = data.pos + share * (centre - centre.detach())
    return predict(net, add_basis(data)).norm(p=16)


def main(count: int = 40, epochs: int = 50, steps: int = 30) -> tuple[float, float]:
    """Returns the simulated peak stress before and after the hole has moved."""
    torch.manual_seed(0)
    net, centre = train(count, epochs), torch.tensor(START, requires_grad=True)
    optimiser = torch.optim.Adam([centre], lr=0.6 / steps, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps, desc='Moving the hole', disable=None):
        optimiser.zero_grad()
        predicted_peak(net, centre).backward()
        optimiser.step()
        schedule.step()
        centre.data.clamp_(torch.tensor(LOWEST), torch.tensor(HIGHEST))

    peaks = []
    for name, place in [
        ('Before', np.array(START)),
        ('After', centre.detach().numpy()),
    ]:
        predicted = predict(net, add_basis(plate(place))).max()
        peaks.append(simulate(plate(place, rows=32)).max().item())
        print(
            f'{name}: the hole is at ({place[0]:.2f}, {place[1]:.2f}). The network '
            f'predicts a peak stress of {predicted:.2f}, and scikit-fem finds '
            f'{peaks[-1]:.2f}.'
        )
    return peaks[0], peaks[1]


if __name__ == '__main__':
    main()
