"""Decides whether multigrid or the Lanczos iteration should solve a problem.

Multigrid takes about the same time for each node on any mesh. The Lanczos iteration is
faster wherever one of its filters is cheap: a factorisation on a small or thin mesh,
and a polynomial on a volume of even cells. The thresholds here are where the two took
equally long on graded, shaken and regular meshes.
"""

import math
from typing import Optional

from ..ldl import is_thin, sweep
from ..problem import Problem

_LEAST_SIZE = 10_000  # Below this many nodes, a factorisation is always cheap.
# A thin mesh needs this many entries for each wanted mode, and a tolerance.
_ENTRIES_PER_MODE = 12_000
# A volume's difficulty is a polynomial filter's degree, times the square root of the
# number of nodes for each mode. It must reach the first of these numbers if there is a
# tolerance, and else the second.
_DIFFICULT, _VERY_DIFFICULT = 600, 1200
# No polynomial can apply a consistent mass. The other filters cost about this degree.
_DEGREE_OF_AN_INVERSE = 60


def multigrid_pays(problem: Problem, num: int, tol: Optional[float]) -> bool:
    """Returns whether multigrid should find the ``num`` lowest modes faster. Only the
    problems of meshes and matrices qualify, since on graphs it gained too seldom."""
    if problem.mass is None or problem.size < _LEAST_SIZE:
        return False
    edges = problem.off_diagonal.to_scipy()
    if is_thin(edges, sweep(edges)[1]):
        return tol is not None and edges.nnz >= _ENTRIES_PER_MODE * num
    degree = (
        _DEGREE_OF_AN_INVERSE if problem.metric is not None else _degree(problem, num)
    )
    difficulty = degree * math.sqrt(problem.size / num)
    return difficulty >= (_VERY_DIFFICULT if tol is None else _DIFFICULT)


def _degree(problem: Problem, num: int) -> float:
    """Estimates the degree of a polynomial filter, as the square root of the highest
    eigenvalue over the band's top.

    By Weyl's law, a node of a volume with the diagonal entry ``d`` adds about
    ``(λ / d)^1.5 / 4`` to the number of eigenvalues below ``λ``.
    """
    diagonal = problem.diagonal[problem.diagonal > 0]
    top = (4 * num / (diagonal**-1.5).sum()) ** (2 / 3)
    return math.sqrt(2 * diagonal.max(initial=0) / top)
