"""The Laplacian of linear finite elements, on triangles or tetrahedra. On triangles its
entries are the cotangent weights of Pinkall and Polthier (1993)."""

from typing import Any

import numpy as np
import scipy.sparse

from ..inputs.graph import Graph
from ..laplacians.laplacian import Flag
from ..laplacians.matrix import mass_keys
from .cells import dot
from .laplacian import Arrays, Assembled, SurfaceLaplacian, lazy
from .shape import chunks, corner_pairs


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
        graph, mass = self._on_pattern()
        return Assembled(graph.select(graph.weight != 0), mass)

    def _on_pattern(self) -> Assembled:
        """Gives L an entry for every arrow of the pattern, even a zero."""
        cells, pattern = self.cells, self.pattern
        on_sides, pairs = np.zeros(pattern.num_sides), corner_pairs(cells.cell).T
        for rows in chunks(len(cells.cell)):
            hats, size = cells.hats(rows), cells.size[rows]
            for side, (i, j) in zip(pattern.side[rows].T, pairs):
                np.add.at(on_sides, side, size * dot(hats[:, i], hats[:, j]))
        matrix, n = pattern.symmetric(on_sides), len(self.domain.fixed)
        row = np.arange(n).repeat(np.diff(matrix.indptr))
        graph = Graph(n, row, matrix.indices.astype(np.int64), matrix.data)
        return Assembled(graph, pattern.around(cells.size) / cells.cell.shape[1])


class ConsistentLaplacian(CotangentLaplacian):
    """The Laplacian with the consistent mass, whose entries are the integrals of the
    products of hat functions. Its rows sum to the lumped mass."""

    name = 'consistent'
    flags = Flag.CONSISTENT

    @lazy
    def _matrix(self) -> scipy.sparse.csr_array:
        """The whole matrix M."""
        corners, on_sides = self.cells.cell.shape[1], np.zeros(self.pattern.num_sides)
        for rows in chunks(len(self.cells.cell)):
            side, size = self.pattern.side[rows], self.cells.size[rows]
            np.add.at(on_sides, side.ravel(), size.repeat(side.shape[1]))
        on_sides /= corners * (corners + 1)
        coupling = self.pattern.symmetric(on_sides)
        own = self.free.mass - coupling.sum(axis=1)
        return coupling + scipy.sparse.diags_array(own, format='csr')

    @lazy
    def _own_mass(self) -> np.ndarray:
        return self._matrix.diagonal()

    def assemble(self) -> Assembled:
        """Gives L an entry wherever M has one, even a zero. If the cotangents of a side
        cancel, M still couples its ends, so they must be solved together."""
        return self._on_pattern()

    def own_mass(self) -> np.ndarray:
        return self._own_mass

    def mass(self, nodes: np.ndarray) -> Any:
        n = self._matrix.shape[0]
        if len(nodes) == n:
            return self._matrix
        # The columns are selected by hand. SciPy's own selection takes time in
        # proportion to the size of the whole mesh, for each component anew.
        rows = self._matrix[nodes]
        rows.data[self.domain.fixed[rows.indices]] = 0
        rows.eliminate_zeros()
        position = np.empty(n, rows.indices.dtype)
        position[nodes] = np.arange(len(nodes))
        entries = rows.data, position[rows.indices], rows.indptr
        return scipy.sparse.csr_array(entries, (len(nodes), len(nodes)))

    def stored_mass(self, vectors: np.ndarray) -> Arrays:
        return mass_keys(self._matrix, vectors)
