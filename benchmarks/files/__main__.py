"""Time and memory of from_meshio and to_meshio, beside meshio and scikit-fem."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import meshio
import numpy as np
import skfem

from benchmarks.harness import Row, Run, print_table
from torch_geometric_spectral import from_meshio, to_meshio

# The nodes of a cell in VTK's order, as steps along the axes of a lattice.
_QUAD = '00 10 11 01'
_HEXAHEDRON = '000 100 110 010 001 101 111 011'
_HEXAHEDRON20 = (
    '000 200 220 020 002 202 222 022 100 210 120 010 102 212 122 012 001 201 221 021'
)
_NODES = {'hexahedron': _HEXAHEDRON, 'hexahedron20': _HEXAHEDRON20, 'quad': _QUAD}
# Each case is a type, and its number of cells along a side.
_CASES = [('hexahedron', n) for n in (25, 50, 100)]
_CASES += [('hexahedron20', 40), ('quad', 700)]
_ROUNDS = 3


def grid(kind: str, n: int) -> meshio.Mesh:
    """Returns a square or a cube with slightly displaced points, and one field."""
    steps = np.array([[*map(int, word)] for word in _NODES[kind].split()])
    order, dim = steps.max(), steps.shape[1]
    lattice = (order * n + 1,) * dim
    origins = np.ravel_multi_index(order * np.indices((n,) * dim), lattice).ravel()
    nodes = origins[:, None] + np.ravel_multi_index(steps.T, lattice)
    used = np.bincount(nodes.ravel()) > 0
    points = np.zeros((used.sum(), 3))
    points[:, :dim] = np.argwhere(used.reshape(lattice))
    points[:, :dim] += np.random.default_rng(0).uniform(-0.1, 0.1, (len(points), dim))
    return meshio.Mesh(points, {kind: (used.cumsum() - 1)[nodes]}, {'u': points[:, 0]})


def peak_megabytes(step: Callable[[], Any]) -> float:
    """Returns the most that NumPy and Python hold during a step, with its result."""
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(peak / 1e6, 1)


def measure(kind: str, n: int) -> Row:
    mesh = grid(kind, n)
    data = from_meshio(mesh)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / 'mesh.vtu'
        mesh.write(path)
        steps = {
            'from_meshio': lambda: from_meshio(mesh),
            'meshio.read': lambda: meshio.read(path),
            'to_meshio': lambda: to_meshio(data, u=data.u),
        }
        axis = np.arange(n + 1.0)  # scikit-fem splits only cells of first order.
        if kind == 'quad':
            steps['scikit-fem'] = skfem.MeshQuad.init_tensor(axis, axis).to_meshtri
        elif kind == 'hexahedron':
            steps['scikit-fem'] = skfem.MeshHex.init_tensor(axis, axis, axis).to_meshtet
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for name, step in [*steps.items()] * _ROUNDS:
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
        return {
            'cells': len(mesh.cells[0]),
            'seconds': {name: float(np.median(s)) for name, s in seconds.items()},
            'megabytes': {name: peak_megabytes(step) for name, step in steps.items()},
        }


def main(argv: Sequence[str] | None = None) -> None:
    run, table = Run('files', __doc__, argv), []
    names = ['from_meshio', 'meshio.read', 'scikit-fem', 'to_meshio']
    for kind, n in _CASES:
        n = n // 10 if run.quick else n
        if row := run.row(f'{kind} {n}', measure, kind, n):
            seconds, memory = row['seconds'], row['megabytes']
            table.append(
                [f'{row["cells"]:,} `{kind}`']
                + [
                    f'{seconds[name]:.2g} s, {memory[name]:.0f} MB'
                    if name in seconds
                    else ''
                    for name in names
                ]
                + [f'{seconds["from_meshio"] / seconds["meshio.read"]:.1f}']
            )
    print_table(['Cells', *names, 'Our time over the reading'], table)


if __name__ == '__main__':
    main()
