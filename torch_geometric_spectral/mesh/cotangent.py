"""The Laplacian of linear finite elements, on triangles or tetrahedra. On triangles its
entries are the cotangent weights of Pinkall and Polthier (1993)."""

from typing import Any

import numpy as np
import scipy.sparse

from ..inputs.graph import Graph
from ..laplacians.laplacian import Flag
from ..laplacians.matrix import mass_keys, mirrored
from .laplacian import Arrays, Assembled, SurfaceLaplacian, lazy
from .shape import corner_pairs, sides


class CotangentLaplacian(SurfaceLaplacian):
    """The Laplacian with the lumped mass: a diagonal M, in which each corner of a cell
    gets an equal share of the cell's area or volume.

    The entry of the stiffness matrix L for two vertices is the integral of the product
    of their hat functions' gradients (see ``cells.py``). That is a sum over cells, so
    the mesh need be neither a manifold nor oriented. Each cell's term is positive
    semi-definite, even where an obtuse angle gives an edge a negative weight.
    """

    name = 'cotangent'

    def assemble(self) -> Assembled:
        cell, size, hats, *_ = self.cells
        products = [
            size * np.einsum('fd,fd->f', hats[:, i], hats[:, j])
            for i, j in corner_pairs(cell).T
        ]
        mass = self.cells.around(len(self.domain.fixed)) / cell.shape[1]
        return Assembled(self._on_sides(np.stack(products, axis=1)), mass)

    def _on_sides(self, entries: np.ndarray) -> Graph:
        """Returns the graph that sums these entries, one for each side of each cell.
        A side that spans a whole period joins a vertex to itself, and gives no edge."""
        n, (low, high) = len(self.domain.fixed), sides(self.cells.cell)
        weights = np.where(low < high, entries.ravel(), 0)
        return mirrored(scipy.sparse.csr_array((weights, (low, high)), shape=(n, n)))


class ConsistentLaplacian(CotangentLaplacian):
    """The Laplacian with the consistent mass, whose entries are the integrals of the
    products of hat functions. Its rows sum to the lumped mass."""

    name = 'consistent'
    flags = Flag.CONSISTENT

    @lazy
    def _coupling(self) -> Graph:
        """The entries of M off its diagonal."""
        corners = self.cells.cell.shape[1]
        entries = self.cells.size / (corners * (corners + 1))
        return self._on_sides(entries.repeat(corners * (corners - 1) // 2))

    @lazy
    def _own_mass(self) -> np.ndarray:
        return self.whole.mass - self._coupling.degree()

    @lazy
    def _matrix(self) -> scipy.sparse.csr_array:
        """The whole matrix M."""
        return self._coupling.to_scipy() + scipy.sparse.diags_array(self.own_mass())

    def assemble(self) -> Assembled:
        """Gives L an entry wherever M has one, even a zero. If the cotangents of a side
        cancel, M still couples its ends, so they must be solved together."""
        graph, mass = super().assemble()
        entries = graph.to_scipy()[self._coupling.row, self._coupling.col]
        return Assembled(self._coupling._replace(weight=entries), mass)

    def own_mass(self) -> np.ndarray:
        return self._own_mass

    def mass(self, nodes: np.ndarray) -> Any:
        # The columns are selected by hand. SciPy's own selection takes time in
        # proportion to the size of the whole mesh, for each component anew.
        rows = self._matrix[nodes].tocoo()
        free = ~self.domain.fixed[rows.col]
        ends = rows.row[free], nodes.searchsorted(rows.col[free])
        return scipy.sparse.csr_array((rows.data[free], ends))

    def stored_mass(self, vectors: np.ndarray) -> Arrays:
        return mass_keys(self._matrix, vectors)
