"""Meshes of square plates with round holes, and the equations that are solved on them.

scikit-fem solves with quadratic elements. The values at the vertices are kept.
"""

import itertools
import math

import numpy as np
import scipy.sparse as sp
import skfem
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

POISSON_RATIO = 0.3
PECLET = 30
SOURCE_WIDTH = 0.06
_GAP = 0.08  # The least distance between two holes, and from a hole to a side.
_MU = 1 / (2 + 2 * POISSON_RATIO)
_LAMBDA = 2 * _MU * POISSON_RATIO / (1 - 2 * POISSON_RATIO)


def random_holes(rng: np.random.Generator) -> np.ndarray:
    """Two or three rows of a centre and a radius, from left to right."""
    count = rng.integers(2, 4)
    while True:
        radius = rng.uniform(0.07, 0.18, (count, 1))
        centre = rng.uniform(radius + _GAP, 1 - radius - _GAP, (count, 2))
        holes = np.hstack([centre, radius])[centre[:, 0].argsort()]
        pairs = itertools.combinations(holes, 2)
        if all(math.dist(a[:2], b[:2]) >= a[2] + b[2] + _GAP for a, b in pairs):
            return holes


def hole_distance(pos: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """The distance to the nearest rim, which is negative inside a hole."""
    to_centres = np.linalg.norm(pos[:, None] - holes[:, :2], axis=-1)
    return (to_centres - holes[:, 2]).min(1)


def triangulate(holes: np.ndarray, spacing: float) -> skfem.MeshTri:
    """Fills the plate with a triangular lattice, and smooths it towards the rims."""
    n = round(1 / spacing)
    square = np.mgrid[: n + 1, : n + 1].reshape(2, -1).T / n
    outline = [square[((square == 0) | (square == 1)).any(1)]]
    for x, y, radius in holes:
        count = math.ceil(2 * math.pi * radius / (0.7 * spacing))
        angle = np.linspace(0, 2 * math.pi, count, endpoint=False)
        outline.append(np.c_[x + radius * np.cos(angle), y + radius * np.sin(angle)])
    rows = round(n / math.sin(math.pi / 3))
    i, j = np.mgrid[:n, :rows].reshape(2, -1)
    inner = np.c_[(i + 0.25 + j % 2 / 2) / n, j / rows]
    room = np.minimum(hole_distance(inner, holes), np.minimum(inner, 1 - inner).min(1))
    inner = inner[room > spacing / 2]
    pos = np.vstack([inner, *outline])

    def faces() -> np.ndarray:
        face = Delaunay(pos).simplices
        return face[hole_distance(pos[face].mean(1), holes) > 0]

    face = faces()
    pairs = face.ravel(), np.roll(face, 1, axis=1).ravel()
    neighbours = sp.csr_array((np.ones(face.size), pairs))[: len(inner)]
    for _ in range(3):
        pos[: len(inner)] = neighbours @ pos / neighbours.sum(1)[:, None]
    return skfem.MeshTri(pos.T.copy(), faces().T.copy())


class Plate:
    """The quadratic elements of one mesh, and the matrices that its equations share."""

    def __init__(self, mesh: skfem.MeshTri) -> None:
        self.basis = basis = skfem.Basis(mesh, skfem.ElementTriP2())
        self.vertices = basis.nodal_dofs[0]
        self.left, self.right = (np.isclose(basis.doflocs[0], x) for x in (0, 1))
        self.mass = skfem.BilinearForm(lambda u, v, _: u * v).assemble(basis)
        slopes = skfem.BilinearForm(lambda u, v, w: v.grad[w.i] * u.grad[w.j])
        self.xx, self.xy, self.yy = (
            slopes.assemble(basis, i=i, j=j) for i, j in [(0, 0), (0, 1), (1, 1)]
        )

    def pull(self) -> tuple[np.ndarray, np.ndarray]:
        """The displacement and the von Mises stress in plane strain, with the left side
        clamped and a unit traction on the right side."""
        mesh, size, axial = self.basis.mesh, self.basis.N, _LAMBDA + 2 * _MU
        shear = _LAMBDA * self.xy + _MU * self.xy.T
        stiffness = sp.bmat(
            [
                [axial * self.xx + _MU * self.yy, shear],
                [shear.T, axial * self.yy + _MU * self.xx],
            ],
            format='csr',
        )
        side = self.basis.boundary(mesh.facets_satisfying(lambda x: x[0] == 1))
        load = np.r_[skfem.LinearForm(lambda v, _: v).assemble(side), np.zeros(size)]
        clamped = np.flatnonzero(np.tile(self.left, 2))
        u = skfem.solve(*skfem.condense(stiffness, load, D=clamped)).reshape(2, size)

        # The stress jumps between cells, so it is projected onto the elements.
        (ux, uy), (vx, vy) = (self.basis.interpolate(part).grad for part in u)
        zz = _LAMBDA * (ux + vy)
        xx, yy, xy = zz + 2 * _MU * ux, zz + 2 * _MU * vy, _MU * (uy + vx)
        squares = (xx - yy) ** 2 + (yy - zz) ** 2 + (zz - xx) ** 2 + 6 * xy**2
        moments = skfem.LinearForm(lambda v, w: w.stress * v)
        stress = moments.assemble(self.basis, stress=np.sqrt(squares / 2))
        stress = splu(self.mass.tocsc()).solve(stress)
        return u.T[self.vertices], stress[self.vertices, None]

    def carry(self, source: np.ndarray) -> np.ndarray:
        """The concentration that a source at the elements' nodes leaves in the
        potential flow from left to right. It is zero at the inlet."""
        laplacian, ends = self.xx + self.yy, np.flatnonzero(self.left | self.right)
        potential = skfem.solve(*skfem.condense(laplacian, x=1.0 * self.right, D=ends))
        drift = skfem.BilinearForm(lambda u, v, w: v * (w.flow * u.grad).sum(0))
        flow = self.basis.interpolate(potential).grad
        matrix = laplacian / PECLET + drift.assemble(self.basis, flow=flow)
        inlet = np.flatnonzero(self.left)
        u = skfem.solve(*skfem.condense(matrix, self.mass @ source, D=inlet))
        return u[self.vertices, None]


def random_sources(rng: np.random.Generator, holes: np.ndarray) -> np.ndarray:
    """The centres of three sources outside the holes, from left to right."""
    centres = rng.uniform(0.1, 0.9, (100, 2))
    centres = centres[hole_distance(centres, holes) > 0][:3]
    return centres[centres[:, 0].argsort()]


def gaussians(pos: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = np.square(pos[:, None] - centres).sum(-1)
    return np.exp(-squares / (2 * SOURCE_WIDTH**2)).sum(1)
