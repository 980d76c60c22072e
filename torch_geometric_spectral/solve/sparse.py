"""Solves a large component, by choosing the cheapest filter for the Lanczos iteration.

There are three methods, and none is best on all graphs:

- A polynomial needs only products with the matrix. Its degree grows as the square root
  of the spectrum's width divided by the band's, so it is slow for a narrow band.
- A factorisation of the shifted matrix works for any band. Its cost depends on its
  *fill*: the entries that the factors have and the matrix has not. The fill is small
  for *thin* graphs, such as trees, roads and surfaces, and huge for social networks.
- Conjugate gradients apply the same inverse without any fill. They beat a polynomial
  where *hubs*, nodes of very high degree, make the spectrum wide.

The choice is made again for each round of the iteration. If a method fails, the others
are tried.
"""

import enum
import math
from collections.abc import Callable
from typing import Optional

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from . import blocks
from .filter import Band, Filter, Known
from .inverse import FactorisedInverse, IterativeInverse
from .ldl import LDL, fill_work, is_thin, sweep
from .operator import LocalOperator
from .polynomial import PolynomialFit, best_degree
from .problem import OUTLIER, BandLost, Indefinite, Pairs, Problem, SolverError, typical
from .refine import refine
from .rounds import RESOLVED, lowest_pairs
from .weak_links import weak_link_bound

# A band is narrow if its top is below this share of the highest eigenvalue. On a thin
# graph, a factorisation then finds it faster than a polynomial does.
_NARROW = 6e-4
# Up to this degree, a polynomial is used without estimating a factorisation's cost. A
# band whose top is at _NARROW needs about this degree.
_CHEAP_DEGREE = 100
_HUB = 50  # A node is a hub if its diagonal entry is over this many times the mean.

_MAX_WORK = 2e11  # A factorisation may always take this many operations.
# It may take more, as long as it takes at most this many for each entry of the matrix.
_MAX_WORK_PER_ENTRY = 3e4
# Raising a polynomial's degree by one takes as long as a factorisation takes for this
# many operations for each entry of the matrix.
_WORK_PER_DEGREE = 50

_RUN = 128  # When the nodes are reordered for the threads, so many stay together.
_UNEVEN = (
    1.25  # An eighth of the rows may hold this many times its share of the entries.
)


class Method(enum.Enum):
    """The ways to filter, in the order of preference if no cost estimate decides."""

    FACTORISATION = enum.auto()
    CONJUGATE_GRADIENTS = enum.auto()
    POLYNOMIAL = enum.auto()


class SparseSolver:
    """Finds the lowest ``num`` eigenpairs of a problem, with products on ``device``."""

    def __init__(self, problem: Problem, num: int, device: torch.device) -> None:
        self.problem, self.num = problem, num
        matrix, scale = problem.to_scipy(), typical(problem.diagonal)
        if problem.diagonal.min() < 0 or scale == 0:
            raise Indefinite
        ceiling = weak_link_bound(problem, num)
        if ceiling < RESOLVED * scale:
            raise BandLost

        # The nodes are put in breadth-first order. Neighbours are then close in memory,
        # which makes products faster.
        order, levels = sweep(matrix)
        self.is_thin = is_thin(matrix, levels)
        self.order = order = order if self.is_thin else _balanced(order, matrix)
        metric = (
            None if problem.metric is None else blocks.reordered(problem.metric, order)
        )
        self.operator = operator = LocalOperator(
            blocks.reordered(matrix, order), metric, problem.upper_bound(), device
        )
        operator.scale, operator.least = scale, problem.least_value()
        self.null = torch.from_numpy(np.empty((problem.size, 0))).to(device)
        if problem.null is not None:
            null = torch.from_numpy(problem.null[order, None]).to(device)
            self.null = null / math.sqrt(operator.gram(null, operator.dual(null)))

        # Weyl's law gives a first guess at the band's top. On a surface, an eigenvalue
        # is about proportional to its ordinal divided by the number of nodes. On a long
        # strip, it is about proportional to the square of its ordinal divided by the
        # strip's length, for which the number of breadth-first levels stands in.
        weyl = min(2 * num / problem.size, (3 * num / len(levels)) ** 2)
        self.top_guess = min(weyl * scale, ceiling)
        # The entries are clipped so that a few huge ones cannot dominate the mean.
        mean = problem.diagonal.clip(max=OUTLIER**0.5 * scale).mean()
        self.has_hubs = problem.diagonal.max() > _HUB * mean
        self.polynomial = PolynomialFit(operator, self.null, num)
        self.methods = set(Method)  # These are the methods that are not yet ruled out.
        self.method: Optional[Method] = None  # This is the latest round's method.
        if metric is not None or operator.bound > OUTLIER * scale:
            # A polynomial of A cannot apply the inverse of the metric B. Nor can it
            # damp a spectrum that a penalty has made so wide.
            self.methods.remove(Method.POLYNOMIAL)
        # A factorisation's cost is estimated on first use.
        self._work: Optional[float] = None

    def solve(self, dtype: torch.dtype, report: Callable[[float], None]) -> Pairs:
        """Returns the eigenvalues and eigenvectors, or raises ``SolverError``."""
        # A problem with a mass needs each eigenvalue to be accurate relative to itself.
        problem, relative = self.problem, self.problem.mass is not None
        while True:
            try:
                values, ordered = lowest_pairs(
                    self.operator,
                    self._fit,
                    self.null,
                    self.num,
                    dtype,
                    report,
                    relative,
                )
                break
            except SolverError as error:
                self.methods -= {self.method}
                if isinstance(error, BandLost) or not self.methods:
                    raise
        position = torch.from_numpy(blocks.inverse_order(self.order))
        vectors = blocks.empty((problem.size, self.num), ordered.dtype, blocks.HOST)
        torch.index_select(ordered.to(blocks.HOST), 0, position, out=vectors)
        # The vectors need no sorting, because only values that are equal up to rounding
        # can be out of order.
        values.sort()
        if relative and vectors.dtype == torch.float64:
            # Rounding errors are relative to the diagonal entries of those nodes on
            # which the lowest modes are large.
            scale = (problem.diagonal @ vectors[:, :2].numpy() ** 2).max()
            refine(problem, values, vectors.numpy(), scale)
        return values, vectors.to(dtype).numpy()

    def _fit(self, band: Optional[Band], known: Known) -> Filter:
        """Chooses the method for the next round, and returns its filter."""
        self.method = self._choose(band, known)
        if self.method is Method.POLYNOMIAL:
            return self.polynomial(band, known)
        if self.method is Method.FACTORISATION:
            top = self.top_guess / 2
            return FactorisedInverse(self.operator, band or Band(0, 0, top, top), known)
        top = max(self.top_guess, self.operator.scale / 10)
        # Conjugate gradients may take only a third as many steps as the degree at which
        # a factorisation beats a polynomial. Each of their steps costs more than a
        # polynomial's, and Lanczos needs more blocks with their filter.
        steps = self._break_even() / 3
        return IterativeInverse(
            self.operator, band or Band(0, 0, top, top), known, steps
        )

    def _choose(self, band: Optional[Band], known: Known) -> Method:
        """Returns the method that should be the cheapest of those not yet ruled out."""
        left = self.methods
        viable = Method.POLYNOMIAL in left and not self.has_hubs
        if viable and self._degree_is_below(_CHEAP_DEGREE, band, known):
            return Method.POLYNOMIAL
        limit = self._break_even()
        if limit <= _CHEAP_DEGREE:
            return Method.FACTORISATION
        if viable and (limit == math.inf or self._degree_is_below(limit, band, known)):
            return Method.POLYNOMIAL
        if Method.CONJUGATE_GRADIENTS in left and self.has_hubs:
            return Method.CONJUGATE_GRADIENTS
        for method in Method:
            if method in left:
                return method
        raise SolverError(
            'a factorisation would be too large, and no other method converged'
        )

    def _break_even(self) -> float:
        """Returns the degree from which a polynomial takes longer than a factorisation.

        That is infinite if the factorisation has failed, or if it is ruled out here as
        too costly.
        """
        matrix = self.operator.matrix
        if self._work is None:
            self._work = 0 if self.is_thin else fill_work(matrix)
            if self._work > max(_MAX_WORK, _MAX_WORK_PER_ENTRY * matrix.nnz):
                self.methods.discard(Method.FACTORISATION)
        if Method.FACTORISATION not in self.methods:
            return math.inf
        return self._work / (_WORK_PER_DEGREE * matrix.nnz)

    def _degree_is_below(
        self, limit: float, band: Optional[Band], known: Known
    ) -> bool:
        """Returns whether a polynomial of a degree up to about ``limit`` can separate
        the band from the rest of the spectrum."""
        # After a round with a factorisation, or after any round on a thin graph, a
        # factorisation is known to be affordable. It is then the safer way to go on.
        if self.method is Method.FACTORISATION or (self.is_thin and self.method):
            return False
        narrow = _NARROW * self.operator.bound if self.is_thin else 0
        if band is None and self.top_guess < narrow:
            return False
        if (density := self.polynomial.density(band, known)) is None:
            return band is not None and best_degree(band, self.operator.bound) <= limit
        # The density estimate needs about as many steps to locate the band as the
        # polynomial needs degrees. It pauses halfway, because a thin graph's band may
        # already have proved narrow, which saves the remaining steps.
        for steps in (limit / 2, limit):
            found = density.locate(steps)
            self.top_guess = min(self.top_guess, abs(density.band().top))
            if self.top_guess < narrow:
                return False
        return found


def shifted_inverse(
    problem: Problem, top: float, dtype: torch.dtype, device: torch.device
) -> Optional[Callable[[Tensor], Tensor]]:
    """Returns a function that multiplies columns by ``(A + top / 4)^-1``.

    The gradient to the edge weights uses it as a preconditioner, for its systems with
    ``A - λ`` where ``λ`` lies in a band with this ``top``. The result is None where a
    factorisation would not pay, because the band is wide or the factors would be large.
    """
    bound = problem.upper_bound()
    if top > _NARROW * bound:
        return None
    matrix = LocalOperator(problem.to_scipy(), None, bound, device).minus(-top / 4)
    if fill_work(matrix) > _CHEAP_DEGREE * _WORK_PER_DEGREE * matrix.nnz:
        return None
    return LDL(matrix, dtype, device).solve


def _balanced(order: np.ndarray, matrix: scipy.sparse.csr_array) -> np.ndarray:
    """Returns an order of the nodes in which the threads of a product get equal work.

    Each thread takes the same number of consecutive rows. A breadth-first search meets
    the hubs early, so the first thread could get most of the entries. In that case the
    order is cut into short runs, which are spread evenly. This separates neighbours in
    memory, which can slow a product threefold, so an order that is even already is
    kept.
    """
    entries = [part.sum() for part in np.array_split(np.diff(matrix.indptr)[order], 8)]
    if max(entries) < _UNEVEN * np.mean(entries):
        return order
    runs = np.arange(math.ceil(len(order) / _RUN))
    spread = np.argsort(runs * blocks.GOLDEN % 1)
    position = (spread[:, None] * _RUN + np.arange(_RUN)).ravel()
    return order[position[position < len(order)]]
