"""Finds the eigenpairs that the gradient to the edge weights needs.

A filter uses only the kept modes, but its derivative involves the dropped ones too. A
small component therefore gets all of its modes. A large one gets a few beyond ``k``,
and ``resolvent.py`` accounts for the rest without computing them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..basis.basis import Basis
from ..basis.compute import pack
from ..basis.layout import make_layout
from ..basis.stored import StoredBasis, read_basis
from ..checks import check_basis_size
from ..inputs.components import Component, find_components, split
from ..solve.problem import Problem, Spectrum
from ..solve.spectra import spectra
from ..solve.ties import whole_eigenspaces
from .weights import LearnedGraph

_SMALL = 512  # A component with up to this many nodes gets all of its modes.
# A larger one gets this many modes beyond k. A layer's response depends on the band's
# top, which is the first dropped eigenvalue, so the gradient needs its eigenvectors.
_SPARE = 16
# The solver drops an eigenspace that does not fit whole. If the top's eigenspace is too
# large for the spare modes, we solve again for this many times as many modes.
_RETRY = 4


class Eigenpairs(NamedTuple):
    """The known modes of a component, of which the basis keeps the first few."""

    component: Component
    problem: Problem
    known: Spectrum  # The kept modes, followed by the dropped ones that were found.
    num_kept: int

    def kept(self) -> Spectrum:
        """Returns the kept modes, as a solve for ``k`` modes would have given them."""
        (values, vectors, cutoff), count = self.known, self.num_kept
        cutoff = float(values[count]) if count < len(values) else cutoff
        return Spectrum(values[:count], vectors[:, :count], cutoff)


@dataclass
class Decomposition:
    """A graph and its basis, with the eigenpairs that the backward pass needs."""

    graph: LearnedGraph
    basis: Basis
    k: int
    components: list[Eigenpairs]  # Isolated nodes have no weights, and are left out.


def decompose(
    graph: LearnedGraph, k: int, dtype: torch.dtype, device: torch.device
) -> Decomposition:
    """Solves for the basis that a layer would get for signals of this ``dtype``."""
    check_basis_size(graph.laplacian.graph.num_nodes, k)
    options = torch.promote_types(dtype, torch.float32), device
    components, found = find_components(graph.laplacian.graph), []
    problems = {c.label: graph.laplacian.problem(c) for c in components.with_edges}
    small = _solve_small(problems, *options)
    for component, (c, problem) in zip(components.with_edges, problems.items()):
        if (known := small.get(c)) is None:
            known = solve_with_spare(problem, k, *options)
        if (count := len(known.values)) > k:
            count = int(whole_eigenspaces(known.values, k))
            # The mode of the eigenvalue 0 is kept even if the next is tied with it.
            count = max(count, int(problem.null is not None))
        found.append(Eigenpairs(component, problem, known, count))

    kept = [pairs.kept() for pairs in found]
    stored = read_basis(pack(graph.laplacian, components, kept, k, options[0]))
    stored = stored._replace(vectors=stored.vectors.to(device))
    basis = Basis(stored, make_layout(stored, k, device), dtype)
    return Decomposition(graph, basis, k, found)


def solve_with_spare(
    problem: Problem, k: int, dtype: torch.dtype, device: torch.device
) -> Spectrum:
    """Returns the ``k`` lowest modes, followed by at least one whole eigenspace."""
    size = problem.size if problem.size <= _SMALL else k + _SPARE
    (known,) = spectra([problem], size, dtype, device)
    if known.cutoff and len(known.values) <= k:
        (known,) = spectra([problem], _RETRY * (k + _SPARE), dtype, device)
    return known


def extend(graph: LearnedGraph, stored: StoredBasis, basis: Basis) -> Decomposition:
    """Returns the decomposition of a basis that is already solved. It adds the dropped
    modes of small components, but none of large ones. These then lack the eigenvectors
    of the band's top, so the response must not depend on the top."""
    like = basis.vectors.main
    vectors = stored.vectors.to(like.dtype).cpu().numpy()
    values, count, cutoff = (
        t.cpu().double().numpy() for t in (stored.values, stored.count, stored.cutoff)
    )
    components = split(graph.laplacian.graph, stored.component_ids())
    problems = {c.label: graph.laplacian.problem(c) for c in components}
    truncated = {c: problem for c, problem in problems.items() if cutoff[c]}
    small, found = _solve_small(truncated, like.dtype, like.device), []
    for component, (c, problem) in zip(components, problems.items()):
        m = int(count[c])
        known = Spectrum(values[c, :m].copy(), vectors[component.nodes, :m], cutoff[c])
        if c in small:  # The kept modes must have the signs that the filter has used.
            small[c].values[:m], small[c].vectors[:, :m] = known[:2]
        found.append(Eigenpairs(component, problem, small.get(c, known), m))
    return Decomposition(graph, basis, vectors.shape[1], found)


def _solve_small(
    problems: dict[int, Problem], dtype: torch.dtype, device: torch.device
) -> dict[int, Spectrum]:
    """Returns all modes of each small problem, under the label of its component."""
    small = {c: problem for c, problem in problems.items() if problem.size <= _SMALL}
    k = max((problem.size for problem in small.values()), default=1)
    return dict(zip(small, spectra(list(small.values()), k, dtype, device)))
