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
        stiffness = self._stiffness()
        return self._assembled(stiffness, stiffness.data != 0)

    def _stiffness(self) -> scipy.sparse.csr_array:
        """Returns L off its diagonal, with an entry for every arrow of the pattern."""
        cells, pattern = self.cells, self.pattern
        on_sides, pairs = np.zeros(pattern.num_sides), corner_pairs(cells.cell).T
        for rows in chunks(len(cells.cell)):
            hats, size = cells.hats(rows), cells.size[rows]
            for side, (i, j) in zip(pattern.side[:, rows], pairs):
                np.add.at(on_sides, side, size * dot(hats[:, i], hats[:, j]))
        return pattern.symmetric(on_sides)

    def _assembled(
        self, stiffness: scipy.sparse.csr_array, is_edge: np.ndarray
    ) -> Assembled:
        """Takes L, and the mask of its entries that are to be edges of the graph."""
        n, counts = stiffness.shape[0], np.diff(stiffness.indptr)
        row, col = np.arange(n).repeat(counts), stiffness.indices.astype(np.int64)
        mass = self.pattern.around(self.cells.size) / self.cells.cell.shape[1]
        return Assembled(Graph(n, row, col, stiffness.data).select(is_edge), mass)


class ConsistentLaplacian(CotangentLaplacian):
    """The Laplacian with the consistent mass, whose entries are the integrals of the
    products of hat functions. Its rows sum to the lumped mass."""

    name = 'consistent'
    flags = Flag.CONSISTENT

    @lazy
    def _on_sides(self) -> np.ndarray:
        """The entry of M for each side of the pattern."""
        corners, sums = self.cells.cell.shape[1], np.zeros(self.pattern.num_sides)
        for side in self.pattern.side:
            np.add.at(sums, side, self.cells.size)
        return sums / (corners * (corners + 1))

    @lazy
    def _matrix(self) -> scipy.sparse.csr_array:
        """The whole matrix M."""
        coupling = self.pattern.symmetric(self._on_sides)
        own = self.free.mass - coupling.sum(axis=1)
        return coupling + scipy.sparse.diags_array(own, format='csr')

    @lazy
    def _own_mass(self) -> np.ndarray:
        return self._matrix.diagonal()

    def assemble(self) -> Assembled:
        """Gives L an entry wherever M has one, even a zero. If the cotangents of a side
        cancel, M still couples its ends, so they must be solved together."""
        is_edge = self.pattern.symmetric(self._on_sides > 0).data
        return self._assembled(self._stiffness(), is_edge)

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
