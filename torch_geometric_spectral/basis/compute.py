"""Computes a basis: splits the graph, solves each component, and packs the results.

``build_basis`` takes these three steps. ``cache.py`` has its own version of it, which
differs in the second step and shares ``pack``.
"""

from collections.abc import Sequence
from typing import Optional

import numpy as np
import torch
import xxhash

from ..checks import check_basis_size
from ..inputs.components import Components, find_components
from ..laplacians.laplacian import Laplacian
from ..solve.blocks import NUMPY_TYPE
from ..solve.problem import Spectrum
from ..solve.spectra import spectra
from .stamp import make_stamp, record_tol
from .stored import KEYS, BasisDict

# In float32, the top of a band must lie in this range. Above it the eigenvalues could
# overflow, and below it the tolerance within which they tie would underflow.
_FLOAT32_BAND = (1e-33, 1e38)


def build_basis(
    laplacian: Laplacian,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    tol: Optional[float] = None,
) -> BasisDict:
    """Returns the ``k`` lowest modes of each component, whose eigenvalues may have the
    relative error ``tol``. The solve runs on ``device``, and the result lies on the
    host."""
    check_basis_size(laplacian.graph.num_nodes, k)
    components = find_components(laplacian.graph)
    problems = [laplacian.problem(component) for component in components.with_edges]
    # A mesh's matrices are as large as its basis, so each copy is freed early.
    components = components.without_edges()
    solved = spectra(problems, k, dtype, device, tol=tol)
    del problems
    basis = pack(laplacian, components, solved, k, dtype)
    if tol is not None:
        record_tol(basis['stamp'].numpy(), tol)
    return basis


def basis_key(
    laplacian: Laplacian, k: int, dtype: torch.dtype, tol: Optional[float]
) -> str:
    """Returns the name under which the caches keep the result of ``build_basis``."""
    key = laplacian.key(k, dtype)
    return key if tol is None else xxhash.xxh3_128_hexdigest(f'{key} {tol!r}'.encode())


def pack(
    laplacian: Laplacian,
    components: Components,
    solved: Sequence[Spectrum],
    k: int,
    dtype: torch.dtype,
) -> BasisDict:
    """Writes the spectra of the components that have edges into the stored format, and
    adds the modes of the isolated nodes."""
    label, real = components.label, NUMPY_TYPE[dtype]
    n, num_components = len(label), int(label.max(initial=-1)) + 1
    vectors = np.zeros((n, k), dtype=real)
    values = np.zeros((num_components, k), dtype=real)
    count = np.zeros(num_components, dtype=np.int64)
    cutoff = np.zeros(num_components, dtype=real)
    for (c, nodes, _), spectrum in zip(components.with_edges, solved):
        check_range(spectrum.cutoff or float(spectrum.values[-1]), dtype)
        count[c] = kept = len(spectrum.values)
        vectors[nodes if len(nodes) < n else slice(n), :kept] = spectrum.vectors
        values[c, :kept], cutoff[c] = spectrum.values, spectrum.cutoff
    if len(solved) < num_components:
        alone = np.flatnonzero(np.bincount(label)[label] == 1)
        diagonal, mass = laplacian.isolated(alone)
        alone, diagonal, mass = (a[mass > 0] for a in (alone, diagonal, mass))
        values[label[alone], 0], vectors[alone, 0] = diagonal / mass, mass**-0.5
        count[label[alone]] = 1

    kind, flags = laplacian.kind, laplacian.flags
    stamp = make_stamp(n, num_components, kind, flags, laplacian.checksum())
    arrays = dict(zip(KEYS, (vectors, values, count, label, cutoff, stamp)))
    return {key: torch.from_numpy(a) for key, a in laplacian.complete(arrays).items()}


def check_range(top: float, dtype: torch.dtype) -> None:
    """Refuses a band whose ``top`` the basis's dtype cannot hold."""
    least, most = _FLOAT32_BAND
    if dtype == torch.float32 and top != 0 and not least < top < most:
        raise ValueError(
            f'Eigenvalues near {top:g} do not fit in float32. Rescale the edge '
            f"weights, positions or matrix, or use 'dtype=torch.float64' or, on a "
            f"graph, normalization='sym'."
        )
