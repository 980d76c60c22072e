"""Writes the simulation files from which the field tutorial learns.

    python examples/pulled_plates.py plates

Each file holds a square plate with an elliptic hole, on a mesh of its own. The left
side is clamped, and the right side is moved by a random vector. It needs scikit-fem.
"""

import argparse
from pathlib import Path

import meshio
import numpy as np
import skfem
from scipy.sparse.linalg import splu
from skfem.models import laplace, mass
from skfem.models.elasticity import linear_elasticity, plane_stress


def random_plate(rng: np.random.Generator) -> skfem.MeshTri:
    """Meshes the square from -1 to 1 with rings of triangles around a random hole."""
    rings, spokes = rng.integers(7, 10), rng.choice([32, 40])
    angle = np.linspace(0, 2 * np.pi, spokes, endpoint=False)
    circle = np.column_stack([np.cos(angle), np.sin(angle)])
    hole = rng.uniform(0.25, 0.5, 2) * circle + rng.uniform(-0.25, 0.25, 2)
    square = circle / np.abs(circle).max(axis=1, keepdims=True)
    points = np.linspace(hole, square, rings).reshape(-1, 2).round(12)
    ids = np.arange(len(points)).reshape(rings, spokes)
    turned = np.roll(ids, -1, axis=1)
    quads = np.stack([ids[:-1], ids[1:], turned[1:], turned[:-1]]).reshape(4, -1)
    return skfem.MeshQuad(points.T.copy(), quads).to_meshtri()


def pull(
    plate: skfem.MeshTri, held: np.ndarray, prescribed: np.ndarray, poisson: float
) -> np.ndarray:
    """Returns the displacement [N, 2] that equals ``prescribed`` on the held vertices.
    The plate is thin, and its Young's modulus is 1."""
    space = skfem.Basis(plate, skfem.ElementVector(skfem.ElementTriP1()))
    stiffness = linear_elasticity(*plane_stress(1.0, poisson)).assemble(space)
    known = space.nodal_dofs[:, held].ravel()
    system = skfem.condense(stiffness, x=prescribed.ravel(), D=known)
    return skfem.solve(*system).reshape(-1, 2)


def diffuse(plate: skfem.MeshTri, rng: np.random.Generator) -> np.ndarray:
    """Returns how 60 random temperatures even out in the insulated plate, over ten
    steps in time. The shape is [runs, times, N, 1]."""
    space = skfem.Basis(plate, skfem.ElementTriP1())
    capacity = mass.assemble(space)
    implicit_step = splu((capacity + 0.02 * laplace.assemble(space)).tocsc())
    waves = plate.p.T @ rng.normal(0, 2, (60, 2, 8)) + rng.uniform(0, 6.3, (60, 1, 8))
    states = [np.cos(waves).sum(axis=2) / 2]
    for _ in range(10):
        states.append(implicit_step.solve(capacity @ states[-1].T).T)
    return np.stack(states, axis=1)[..., None].astype(np.float32)


def main(folder: Path, count: int = 120) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), ['file,poisson']
    for i in range(count):
        plate, poisson = random_plate(rng), round(rng.uniform(0, 0.45), 3)
        held = np.abs(plate.p[0]) == 1
        prescribed = np.outer(plate.p[0] == 1, rng.uniform([0.5, -1], [1.5, 1]))
        fields = {
            'held': held.astype(np.uint8),
            'prescribed': prescribed,
            'displacement': pull(plate, held, prescribed, poisson),
        }
        points = np.pad(plate.p.T, [(0, 0), (0, 1)])  # VTU has three coordinates.
        name = f'plate_{i:03}.vtu'
        meshio.Mesh(points, {'triangle': plate.t.T}, fields).write(folder / name)
        rows.append(f'{name},{poisson}')
    (folder / 'cases.csv').write_text('\n'.join(rows) + '\n')
    np.save(folder / 'temperatures.npy', diffuse(plate, rng))  # It is the last plate.
    print(f'Wrote {count} plates to {folder}')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('folder', type=Path, help='where to write the files')
    main(parser.parse_args().folder)
