"""Solves a large component from coarse to fine, to a chosen accuracy.

Low modes are smooth, so a coarser version of the matrix has nearly the same ones. The
solver finds them there, where that is cheap, and carries them to finer versions one by
one. The same versions then serve to correct the modes, as they do in algebraic
multigrid. The hierarchical subspace iteration of Nasikun and Hildebrandt (2022) is a
relative for surfaces.

``solver`` is the place to start reading. ``aggregation`` makes a matrix coarser, and
``grids`` does so repeatedly and has the cycle. ``lobpcg`` improves the modes until they
meet the ``goal``, ``proof`` shows that they do and that none is missing, and ``result``
checks them in float64. ``choice`` says where all this is faster than Lanczos.

A *grid* is one version of the matrix. An *aggregate* is a small, connected set of nodes
that becomes one node of the next coarser grid. The *prolongation* ``P`` interpolates
from that grid to the finer one. The *cycle* ``T`` is a cheap approximation of the
matrix's inverse. *Spare* modes are those that are computed beyond the wanted ones.
"""

from .choice import multigrid_pays
from .solver import solve_by_multigrid

__all__ = ['multigrid_pays', 'solve_by_multigrid']
