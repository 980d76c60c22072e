"""The other eigensolvers of Python, with the settings that an expert would try.

Each returns ``k + 1`` orthonormal vectors, as we compute. Each is told ``top``, the
last eigenvalue, which sets its shift or its filter, and makes its tolerance mean what
ours does.
"""

import importlib.util
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh, splu

from . import multigrid_peer
from .problems import Task

_PRIMME_SPACE, _PRIMME_KEPT = 3, 1.3  # Vectors for each mode, at most and on a restart.


def _start(task: Task, dtype: str) -> np.ndarray:
    return np.random.default_rng(0).normal(size=task.size).astype(dtype)


def _shifted(task: Task, shift: float, dtype: str) -> scipy.sparse.csr_array:
    identity = scipy.sparse.eye_array(task.size, format='csr')
    return (task.matrix() + shift * identity).astype(dtype)


def _upper_bound(task: Task, matrix: scipy.sparse.csr_array) -> float:
    return float(abs(matrix).sum(axis=1).max()) if task.edges is None else 2.0


def _reordered(
    matrix: scipy.sparse.csr_array, reorder: bool
) -> tuple[scipy.sparse.csr_array, np.ndarray | slice]:
    """With the index that puts the nodes back."""
    if not reorder:
        return matrix, slice(None)
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    return matrix[order][:, order], np.argsort(order)


def _chebyshev(
    task: Task, cut: float, dtype: str, gain: float, reorder: bool
) -> tuple[LinearOperator, np.ndarray | slice]:
    """The polynomial that stays within ±1 above ``cut``, and is cosh(gain) at 0."""
    matrix = task.matrix()
    bound = _upper_bound(task, matrix)
    degree = max(2, round(gain / math.acosh((bound + cut) / (bound - cut))))
    centre = scipy.sparse.eye_array(task.size, format='csr') * (bound + cut) / 2
    twice = ((centre - matrix) * (4 / (bound - cut))).astype(dtype)
    twice, back = _reordered(twice, reorder)

    def apply(x: np.ndarray) -> np.ndarray:
        old = np.ascontiguousarray(x)
        new = twice @ old / 2
        for _ in range(degree - 1):
            product = twice @ new
            old, new = new, np.subtract(product, old, out=product)
        return new

    return LinearOperator(twice.shape, apply, matmat=apply, dtype=dtype), back


def _arpack(
    task: Task, operator: LinearOperator, which: str, tol: float, space: float
) -> np.ndarray:
    count, start = task.k + 1, _start(task, operator.dtype)
    try:
        return eigsh(
            operator, count, which=which, v0=start, ncv=int(space * count), tol=tol
        )[1]
    except ArpackError:
        return np.empty((task.size, 0))


def plain(
    task: Task, top: float, dtype: str, tol: float, space: float, reorder: bool
) -> np.ndarray:
    matrix, back = _reordered(_shifted(task, top, dtype), reorder)
    return _arpack(task, matrix, 'SA', tol, space)[back]


def filtered_eigsh(
    task: Task,
    top: float,
    dtype: str,
    tol: float,
    space: float,
    gain: float,
    cut: float,
    reorder: bool,
) -> np.ndarray:
    polynomial, back = _chebyshev(task, cut * top, dtype, gain, reorder)
    return _arpack(task, polynomial, 'LA', tol, space)[back]


def superlu(
    task: Task, top: float, dtype: str, tol: float, space: float, shift: float
) -> np.ndarray:
    matrix = _shifted(task, shift * top, dtype)
    options = {'SymmetricMode': True}
    try:
        lu = splu(matrix.T, 'MMD_AT_PLUS_A', 0, relax=4, panel_size=2, options=options)
    except RuntimeError:  # The shift was lost in rounding, and the factor is singular.
        return np.empty((task.size, 0))
    inverse = LinearOperator(matrix.shape, lu.solve, dtype=dtype)
    return _arpack(task, inverse, 'LA', tol, space)


def cholmod(
    task: Task,
    top: float,
    dtype: str,
    tol: float,
    space: float,
    shift: float,
    mode: str,
    ordering: str,
) -> np.ndarray:
    """It needs scikit-sparse 0.5, the first with float32 factors."""
    from sksparse.cholmod import cho_factor, ldl_factor

    matrix = task.matrix().T.astype(dtype)
    factorise = ldl_factor if mode == 'simplicial' else cho_factor
    factor = factorise(matrix, shift * top, order=ordering, supernodal_mode=mode)
    inverse = LinearOperator(matrix.shape, factor.solve, dtype=dtype)
    return _arpack(task, inverse, 'LA', tol, space)


def primme(
    task: Task, top: float, dtype: str, tol: float, method: str, block: int
) -> np.ndarray:
    import primme

    matrix = scipy.sparse.csr_matrix(task.matrix(), dtype=dtype)
    norm = _upper_bound(task, matrix)
    return primme.eigsh(
        matrix,
        task.k + 1,
        which='SA',
        tol=tol * top / norm,
        aNorm=norm,
        method=f'PRIMME_{method}',
        maxBlockSize=block,
    )[1]


def filtered_primme(
    task: Task,
    top: float,
    dtype: str,
    tol: float,
    gain: float,
    cut: float,
    reorder: bool,
    block: int,
) -> np.ndarray:
    import primme

    polynomial, back = _chebyshev(task, cut * top, dtype, gain, reorder)
    count = task.k + 1
    block = min(block, count)
    return primme.eigsh(
        polynomial,
        count,
        which='LA',
        tol=tol,
        convtest=lambda value, vector, residual: residual < tol * abs(value),
        method='PRIMME_GD',
        maxBlockSize=block,
        ncv=_PRIMME_SPACE * count,
        minRestartSize=int(_PRIMME_KEPT * count),
        locking=0,
        raise_for_unconverged=False,
    )[1][back]


class Peer(NamedTuple):
    solve: Callable[..., np.ndarray]
    choices: dict[str, list]  # The search starts from the first of each.
    module: str = 'scipy'

    def first_setting(self) -> dict:
        return {key: values[0] for key, values in self.choices.items()}


_ARPACK = {
    'dtype': ['float32', 'float64'],
    'tol': [1e-3, 1e-2, 1e-4, 1e-5],
    'space': [2, 1.5],
}
_SHIFT = {'shift': [0.01, 0.2]}
_FILTER = {'gain': [6, 2.5, 4, 9], 'cut': [1.1, 1.3], 'reorder': [True, False]}
_PEERS = {
    'eigsh': Peer(plain, {**_ARPACK, 'reorder': [False, True]}),
    'SuperLU': Peer(superlu, _ARPACK | _SHIFT),
    'CHOLMOD': Peer(
        cholmod,
        {'mode': ['simplicial', 'supernodal'], 'ordering': ['amd', 'metis']}
        | _ARPACK
        | _SHIFT,
        'sksparse',
    ),
    'PRIMME': Peer(
        primme,
        {
            'dtype': ['float32', 'float64'],
            'tol': [3e-3, 1e-2, 1e-3, 3e-4, 1e-4],
            'method': ['DEFAULT_MIN_TIME', 'DEFAULT_MIN_MATVECS'],
            'block': [1, 8, 32],
        },
        'primme',
    ),
    'Filtered eigsh': Peer(filtered_eigsh, _FILTER | _ARPACK),
    'Filtered PRIMME': Peer(
        filtered_primme,
        _FILTER
        | {
            'dtype': ['float32', 'float64'],
            'tol': [3e-3, 1e-2, 1e-3, 3e-4],
            'block': [8, 32],
        },
        'primme',
    ),
    'PyAMG': Peer(
        multigrid_peer.solve,
        {
            'strength': [0.05, 0, 0.02],
            'smoother': [2, 1, 3, 'gauss_seidel'],
            'spare': [8, 4, 16],
            'coarse_start': [True, False],
            'shift': [0.05, 0.3],
            'dtype': ['float32', 'float64'],
            'tol': [3e-2, 5e-2, 1e-2],
            'steps': [12, 10, 8, 7, 6, 20],
        },
        'pyamg',
    ),
}
PEERS = {
    name: peer for name, peer in _PEERS.items() if importlib.util.find_spec(peer.module)
}
