"""The time from a mesh to its modes with ``tol=0.02``, beside exact solves in the same
run, and what those modes cost a trained network. It needs a quiet Linux machine.

If SPECTRAL_RELEASE names a folder that holds release 0.3 of the package, that release
is timed too, except on a million vertices. Two of the meshes need Gmsh.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from ..harness import Row, Run, print_table, spread
from . import training
from .meshes import MESHES

TOL = 0.02
# A solve on so many vertices is stopped after so many seconds.
LIMITS = {11_000: 60, 10**5: 60, 10**6: 180}
HERE = Path(__file__).parent


def _solve(
    run: Run, mesh: Path, package: Path | str, limit: int, **options: float
) -> Row | None:
    """Runs the transform in a new process, or returns None if that takes too long."""
    threads = {'OMP_NUM_THREADS': str(run.args.threads)}
    done = subprocess.run(
        [sys.executable, HERE / 'worker.py', mesh, str(limit), json.dumps(options)],
        env=os.environ | threads | {'PYTHONPATH': str(package)},
        stdout=subprocess.PIPE,
    )
    if done.returncode == -signal.SIGALRM:
        return None
    done.check_returncode()
    return json.loads(done.stdout)


def _measure(run: Run, name: str, size: int, k: int) -> Row:
    """The solves take turns. One that takes over five seconds is not repeated."""
    mesh, ours = run.out / f'{name} {size}.npz', HERE.parents[1]
    if not mesh.exists():
        points, cells = MESHES[name](size)
        np.savez(mesh, points=points, cells=cells)
    solves = {'approximate': (ours, {'tol': TOL}), 'exact': (ours, {})}
    if size < 10**6 and (release := os.environ.get('SPECTRAL_RELEASE')):
        solves['release'] = release, {}
    runs: dict[str, list[Row | None]] = {kind: [] for kind in solves}
    for _ in range(1 if run.quick else 3):
        for kind, (package, options) in solves.items():
            if all(one and one['seconds'] < 5 for one in runs[kind]):
                runs[kind].append(
                    _solve(run, mesh, package, LIMITS[size], k=k, **options)
                )

    row: Row = {'vertices': len(np.load(mesh)['points']), 'limit': LIMITS[size]}
    exact = runs['exact'][0]
    for kind, (first, *_) in runs.items():
        if first is not None:
            row[kind] = {
                'seconds': [one['seconds'] for one in runs[kind] if one],
                'memory': first['memory'],
            }
            if exact is not None:
                pairs = zip(first['values'][1:], exact['values'][1:])
                row[kind]['error'] = max(abs(a / b - 1) for a, b in pairs)
        else:
            row[kind] = None
    return row


def _cells(row: Row) -> list[str]:
    ours = row['approximate']
    seconds = statistics.median(ours['seconds'])
    cells = [
        f'{seconds:.1f}',
        f'{ours["error"]:.2%}' if 'error' in ours else '',
        f'{ours["memory"]:.1f}',
    ]
    for kind in 'exact', 'release':
        if row.get(kind):
            cells.append(f'{statistics.median(row[kind]["seconds"]) / seconds:.1f}')
        else:
            cells.append(f'over {row["limit"] // seconds:.0f}' if kind in row else '')
    return cells


def speed_table(run: Run) -> None:
    cases = [(name, 10**5, k) for k in (32, 128) for name in MESHES]
    cases.append(
        ('Gmsh volume' if 'Gmsh volume' in MESHES else 'shaken volume', 10**6, 32)
    )
    lines = [
        [name, f'{row["vertices"]:,}', k, *_cells(row)]
        for name, size, k in ([('shaken volume', 11_000, 8)] if run.quick else cases)
        if (row := run.row(f'speed/{size}/{k}/{name}', _measure, run, name, size, k))
    ]
    ours = ['Seconds', 'Largest error', 'Peak over basis']
    print_table(['Mesh', 'Vertices', 'k', *ours, 'Exact / ours', '0.3 / ours'], lines)


def training_table(run: Run) -> None:
    sizes = (1000, 3, 4, 1) if run.quick else (22_000, 9, 300, 3)
    row = run.row('training', training.cost, *sizes, TOL)
    lines = [
        [*key.split('/'), *(spread([100 * e for e in c], 2) for c in zip(*errors))]
        for key, errors in row.items()
        if '/' in key
    ]
    print_table(['Trained on', 'Tested on', 'Temperature, %', 'Slope, %'], lines)


def main(run: Run) -> None:
    speed_table(run)
    training_table(run)


if __name__ == '__main__':
    main(Run('approximate', __doc__))
