"""Learns physical fields with our network and with its peers, in equal CPU time."""

import statistics
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness import Row, Run, print_table, setting, spread

from .models import MODELS, OURS
from .plan import (
    LARGE,
    LONGER,
    OF_PARAMETERS,
    ONE_MESH,
    PEERS,
    PUBLISHED,
    SECONDS,
    VARIANTS,
    WEIGHTED,
    WEIGHTED_ON,
    Plan,
)
from .tasks import SHAPES

# For each table, a column's title leads to its task and to the score's name in a row.
TABLES = [
    {task: (task, 'test') for task in SHAPES} | {'peak': ('stress', 'test peak')},
    {task: (task, 'test') for task in ('airfoil', 'advection')}
    | {
        f'beam {part}': ('beam', f'test {part}')
        for part in ('position', 'displacement', 'velocity', 'stress')
    },
    {task: (task, 'test') for task in ONE_MESH}
    | {'Darcy 32²': ('Darcy', 'finer'), 'resampled': ('Darcy', 'resampled')},
]


def rows(plan: Plan, task: str, name: str) -> list[Row]:
    """The runs behind one cell of a table."""
    if name in MODELS or name == OF_PARAMETERS and task in (*SHAPES, 'block'):
        return plan.seeds(task, name)
    if name == WEIGHTED and task in WEIGHTED_ON:
        return plan.seeds(task, name)
    if name in VARIANTS:
        return [plan.variant(task, name)]
    if name == 'trivial' or name == 'interpolation' and task in PUBLISHED:
        return [plan.reference(task, name)]
    return []


def cell(runs: list[Row], key: str) -> str:
    errors = [100 * row[key] for row in runs if key in row]
    return spread(errors, 2 if min(errors) < 2 else 1) if errors else '–'


def plot(plan: Plan, task: str) -> None:
    """Each point is a training of its own, whose schedule ends at that time."""
    figure = Figure(figsize=(5.5, 3.6), layout='constrained')
    axes, longer = figure.subplots(), plan.longer(task)
    for name in [OURS, *plan.best_peers(task)[:2]]:
        runs = {
            SECONDS // 2: [plan.final(task, name, times=0.5)],
            SECONDS: plan.seeds(task, name),
            10 * SECONDS: [longer.get(name, {})],
        }
        points = {
            seconds: 100 * statistics.mean(row['test'] for row in rows)
            for seconds, rows in runs.items()
            if all(rows)
        }
        axes.loglog(list(points), list(points.values()), 'o-', label=name)
    axes.set(xlabel='CPU seconds', ylabel=f'Test error on the {task}, %')
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 4, 6)))
        axis.set_major_formatter('{x:g}')
        axis.set_minor_formatter('')
    axes.legend()
    figure.savefig(plan.run.path.with_suffix('.png'), dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    plan = Plan(Run('fields', __doc__, argv))
    names = [
        OURS,
        *VARIANTS,
        *PEERS,
        WEIGHTED,
        OF_PARAMETERS,
        'interpolation',
        'trivial',
    ]
    for columns in TABLES:
        runs = {
            name: {task: rows(plan, task, name) for task, _ in columns.values()}
            for name in names
        }
        for task in [task for task in LONGER if task in runs[OURS]]:
            for name, row in plan.longer(task).items():
                runs.setdefault(f'{name}, ten times as long', {})[task] = [row]
        lines = [
            [name, *(cell(by_task.get(t, []), key) for t, key in columns.values())]
            for name, by_task in runs.items()
        ]
        filled = [line for line in lines if set(line[1:]) != {'–'}]
        print_table(['Test error, %', *columns], filled)
    plot(plan, 'plume')
    print_table(
        ['Depth', 'Blocks', 'Test error, %', 'Steps', 'Saved for gradients, MB'],
        [
            [*size, cell([row], 'test'), row.get('steps'), row.get('saved_mb')]
            for size in LARGE
            for row in [plan.large(*size)]
        ],
    )
    print_table(
        ['Task', 'Model', 'Setting'],
        [
            [task, name, setting(plan.tuned(task, name))]
            for task in (*SHAPES, *PUBLISHED, *ONE_MESH)
            for name in MODELS
        ],
    )


if __name__ == '__main__':
    main()
