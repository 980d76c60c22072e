"""The time from a mesh to its modes with the consistent mass, beside LaPy."""

import importlib.util
import itertools
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.sparse import csc_array
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.spatial import ConvexHull
from threadpoolctl import threadpool_limits
from torch_geometric.data import Data

from torch_geometric_spectral import AddMeshEigenbasis, basis_cache

from ..harness import Row, Run, print_table

OURS = 'AddMeshEigenbasis'
REPEATS = 2
Solver = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def surface(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Even points on a sphere, which is then dented."""
    z = 1 - (2 * np.arange(n) + 1) / n
    angle, radius = np.pi * (3 - 5**0.5) * np.arange(n), np.sqrt(1 - z**2)
    x, y = radius * np.cos(angle), radius * np.sin(angle)
    pos, dents = np.c_[x, y, z], 1 + 0.2 * np.sin(2 * x + y) + 0.3 * y * z
    return pos * dents[:, None] * [1, 0.8, 1.4], ConvexHull(pos).simplices


def volume(n: int) -> tuple[np.ndarray, np.ndarray]:
    """A jittered and bent box, with six tetrahedra in each cell of its grid."""
    side = round(n ** (1 / 3))
    grid = np.indices([side] * 3).reshape(3, -1).T
    start = np.flatnonzero((grid < side - 1).all(axis=1))
    steps = itertools.permutations([1, side, side**2])
    tetra = start[:, None, None] + np.cumsum([(0, *s) for s in steps], axis=1)
    pos = (grid + np.random.default_rng(0).uniform(-0.15, 0.15, grid.shape)) / side
    return (pos + 0.2 * pos[:, [1, 2, 0]] ** 2) * [1, 0.8, 1.4], tetra.reshape(-1, 4)


def ours(pos: np.ndarray, cell: np.ndarray, k: int) -> np.ndarray:
    basis_cache.clear()
    data = Data(pos=pos, **{'face' if cell.shape[1] == 3 else 'tetra': cell.T})
    basis = AddMeshEigenbasis(k, mass='consistent')(data).eigenbasis
    return basis['values'][0, : basis['count'][0]].numpy()


def lapy(
    pos: np.ndarray, cell: np.ndarray, k: int, factor: str, dtype: type
) -> np.ndarray:
    from lapy import Solver, TetMesh, TriaMesh

    mesh = (TriaMesh if cell.shape[1] == 3 else TetMesh)(pos, cell)
    fem = Solver(mesh, use_cholmod=factor == 'cholespy', dtype=dtype)
    if factor != 'sksparse':
        return fem.eigs(k, rng=0)[0]
    # LaPy's own call, with the CHOLMOD bindings that scikit-sparse has.
    from sksparse.cholmod import cho_factor

    shifted = csc_array(fem.stiffness + 0.01 * fem.mass, dtype=dtype)
    inverse = LinearOperator(shifted.shape, cho_factor(shifted).solve, dtype=dtype)
    return eigsh(fem.stiffness, k, fem.mass, -0.01, OPinv=inverse)[0]


def solvers() -> dict[str, Solver]:
    """Those that are installed."""
    found: dict[str, Solver] = {OURS: ours}
    factors = {'scipy': 'SuperLU', 'cholespy': 'CHOLMOD', 'sksparse': 'scikit-sparse'}
    for (module, name), dtype in itertools.product(factors.items(), ['f8', 'f4']):
        if importlib.util.find_spec('lapy') and importlib.util.find_spec(module):
            solver = partial(lapy, factor=module, dtype=np.dtype(dtype).type)
            found[f'LaPy, {name}, {np.dtype(dtype)}'] = solver
    return found


def measure(solver: Solver, make: Callable, n: int, k: int) -> Row:
    (pos, cell), seconds = make(n), []
    solver(*make(500), 8)  # Imports and first calls are not timed.
    # Other programs disturb processor time less, but it would add up several threads.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    with threadpool_limits(torch.get_num_threads()):
        for _ in range(REPEATS):
            start = clock()
            values = solver(pos, cell, k)
            seconds.append(round(clock() - start, 3))
    values = [float(f'{value:.8g}') for value in np.sort(values)]
    return {'vertices': len(pos), 'seconds': seconds, 'values': values}


def main(run: Run) -> None:
    k = 16 if run.quick else 128
    for make, n in [(surface, 30_000), (volume, 10_000)]:
        name, n = make.__name__, n // 20 if run.quick else n
        rows = {
            key: row
            for key, solver in solvers().items()
            if (row := run.row(f'modes/{name}/{key}', measure, solver, make, n, k))
        }
        if OURS in rows:
            report(name, rows)


def report(name: str, rows: dict[str, Row]) -> None:
    """Errors are of each positive eigenvalue, against LaPy in float64."""
    exact = rows.get('LaPy, SuperLU, float64')

    def cells(row: Row) -> list[str]:
        seconds, error = min(row['seconds']), ''
        if exact:
            pairs = list(zip(row['values'], exact['values']))[1:]
            error = f'{max(abs(a / b - 1) for a, b in pairs):.0e}'
        return [f'{seconds:.2f}', f'{seconds / min(rows[OURS]["seconds"]):.1f}', error]

    print_table(
        [f'Modes of a {name}', 'Seconds', 'Times ours', 'Largest relative error'],
        [[key, *cells(row)] for key, row in rows.items()],
    )
