"""Decides whether multigrid or the Lanczos iteration should solve a problem."""

from typing import Optional

from ..problem import Problem


def multigrid_pays(problem: Problem, num: int, tol: Optional[float]) -> bool:
    return problem.mass is not None and tol is not None and problem.size > 20000
