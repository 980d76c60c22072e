"""The base class of all operators, through which one routine can make any basis.

An operator supplies each component's eigenproblem, a key for the disk cache, and the
entries of the *stamp*. That is the row of integers by which a stored basis records what
it was made from (see ``basis/stamp.py``).
"""

import enum
from abc import ABC, abstractmethod

import numpy as np
import torch

from ..inputs.components import Component
from ..inputs.graph import Graph
from ..solve.problem import Problem


class Kind(enum.IntEnum):
    """Which operator a basis belongs to. Stamps store these numbers."""

    COMBINATORIAL = 0
    NORMALIZED = 1
    SURFACE = 2
    MATRIX = 3

    @property
    def is_graph(self) -> bool:
        """Whether this is a graph's Laplacian, whose basis can be checked against a
        layer's edges."""
        return self in (Kind.COMBINATORIAL, Kind.NORMALIZED)


class Flag(enum.IntFlag):
    """How a basis was made from its input. Stamps store these bits."""

    NONE = 0
    SYMMETRIZED = 1  # The two directions of each edge were averaged.
    WIDE = 2  # Some weights lie beyond float32's range.
    # The bit of value 4 may be set in stored hierarchies, so it cannot be used again.
    CONSISTENT = 8  # The mass is a matrix M, and the key 'duals' holds M V.
    REGULARIZED = 16  # The key 'regularization' holds what was added to the degrees.


class Laplacian(ABC):
    """A symmetric, positive semi-definite operator on signals over the nodes.

    ``basis.compute.build_basis`` cuts ``graph`` into its connected components, asks for
    the ``problem`` of each, and has the solver find its lowest modes.
    """

    kind: Kind
    flags = Flag.NONE
    graph: Graph  # It has an edge wherever the operator couples two nodes.

    @abstractmethod
    def key(self, k: int, dtype: torch.dtype) -> str:
        """Returns the basis's name in the disk cache, as 32 hexadecimal digits. It must
        cover everything that the basis depends on."""

    @abstractmethod
    def checksum(self) -> int:
        """Returns the int64 that goes into the stamp. Layers compare it with the
        checksum of their edges, if the ``kind`` is that of a graph."""

    @abstractmethod
    def problem(self, component: Component) -> Problem:
        """Returns the eigenproblem of one component of ``graph`` that has an edge."""

    def was_solved_wrongly(self, version: int) -> bool:
        """Whether the releases that wrote this format stored a wrong basis under this
        operator's key. The disk cache then replaces their entry."""
        return False

    def isolated(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the diagonal entries of the operator and of the mass, at these nodes
        without an edge. Each such node has one mode, or none if its mass is 0."""
        return np.zeros(len(nodes)), np.ones(len(nodes))

    def complete(self, basis: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes the arrays that every basis has, and returns them with whatever else
        this operator stores, such as its mass."""
        return basis
