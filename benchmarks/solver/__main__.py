"""The eigensolver's speed, as ratios to peers in the same run. It needs a quiet Linux
machine. The tuned peers replay the settings that ``benchmarks.solver.tune`` has found.
"""

import json
from pathlib import Path

import scipy.stats  # Before torch, so that conda's C++ library is the one loaded.

from ..harness import Row, Run, print_table
from . import families, peers, problems, solvers, tune
from .tools import K

TUNED = Path(__file__).parents[1] / 'results' / 'solver_peers.json'


def _tuned(run: Run, name: str, k: int) -> Row:
    task = problems.task(run, name, k)
    if not run.quick:
        tuned = json.loads(TUNED.read_text('utf-8'))[f'{k}/{name}']
        return solvers.compare(task, tuned, 3 if k == K else 1)
    settings = {name: peer.first_setting() for name, peer in peers.PEERS.items()}
    tuned = {'exact': tune.exact_values(task), 'settings': settings}
    return solvers.compare(task, tuned, 1)


def tuned_table(run: Run, k: int, names: tuple[str, ...]) -> None:
    lines, ratios = [], []
    for name in (problems.COTANGENT,) if run.quick else names:
        if row := run.row(f'tuned/{k}/{name}', _tuned, run, name, k):
            ours = row['ours']
            best, peer = min((r['seconds'], peer) for peer, r in row['peers'].items())
            ratios.append(best / ours['seconds'])
            memory = ours['bytes'] / row['stored_bytes']
            cells = f'{ratios[-1]:.1f}×', f'{ours["error"]:.0e}', f'{memory:.1f}×'
            lines.append([name, f'{ours["seconds"]:.2g}', peer, *cells])
    if lines:
        mean = f'{scipy.stats.gmean(ratios):.1f}×'
        header = [f'k={k}', 'Ours, s', 'Best peer', 'Ratio', 'Error', 'Memory']
        print_table(header, [*lines, ['Geometric mean', '', '', mean, '', '']])


def _family(name: str, size: int, normalization: str | None) -> Row:
    task = problems.family_task(families.adjacency(name, size), normalization, K)
    return solvers.against_eigsh(task, cap=4 if size < 50_000 else 1.25)


def _family_cell(row: Row) -> str:
    if not row:
        return ''
    ratio = min(row['peers'].values(), default=row['cap']) / row['seconds']
    return f'{row["seconds"]:.2g} s, {"" if row["peers"] else "> "}{ratio:.2g}×'


def family_table(run: Run) -> None:
    names = ['spider'] if run.quick else families.FAMILIES
    sizes = [2000] if run.quick else [10_000, 100_000]
    columns = {
        f'{size}/{norm}': [
            run.row(f'family/{size}/{norm}/{name}', _family, name, size, norm)
            for name in names
        ]
        for size in sizes
        for norm in ('sym', None)
    }
    lines = zip(names, *(map(_family_cell, rows) for rows in columns.values()))
    print_table(['Family', *columns], lines)


def scaling_table(run: Run) -> None:
    sides, rounds = ((30, 95), 1) if run.quick else ((316, 1000), 2)
    rows = run.row('scaling', solvers.scaling, sides, rounds).get('sizes', {})
    lines = [
        [nodes, f'{row["seconds"]:.3g}', f'{row["bytes"] / 2**30:.2f}']
        for nodes, row in rows.items()
    ]
    print_table(['Grid nodes', 'Seconds', 'Peak GiB'], lines)


def main(run: Run) -> None:
    tuned_table(run, K, tune.NAMES)
    scaling_table(run)
    family_table(run)
    if not run.quick:
        tuned_table(run, tune.MORE_MODES, tune.MORE_MODES_NAMES)


if __name__ == '__main__':
    main(Run('solver', __doc__))
