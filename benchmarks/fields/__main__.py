"""Learns physical fields with our network and with its peers, in equal CPU time."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.harness import Row, Run, print_table, setting, spread

from .models import MODELS, OURS
from .plan import (
    LONGER_ON,
    OF_PARAMETERS,
    ONE_MESH,
    PUBLISHED,
    SECONDS,
    SHORTER,
    VARIANTS,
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
    if name in VARIANTS:
        return [plan.variant(task, name)]
    if name == 'trivial' or name == 'interpolation' and task in PUBLISHED:
        return [plan.reference(task, name)]
    return []


def cell(runs: list[Row], key: str) -> str:
    errors = [100 * row[key] for row in runs if key in row]
    return spread(errors, 2 if min(errors) < 2 else 1) if errors else '–'


def plot(plan: Plan) -> None:
    """Each point is a run of its own, whose schedule ends at that time."""
    figure = Figure(figsize=(10, 3.2), layout='constrained')
    for task, axes in zip(SHAPES, figure.subplots(1, len(SHAPES))):
        peers = plan.best_peers(task)
        for name in [OURS, *peers[:2]]:
            longer = task == LONGER_ON and name == peers[0]
            runs = {
                times * SECONDS: plan.final(task, name, times=times)
                for times in [*SHORTER, 1, *[10] * longer]
            }
            points = {s: 100 * row['test'] for s, row in runs.items() if row}
            colour = f'C{list(MODELS).index(name)}'
            axes.loglog(points.keys(), points.values(), f'o-{colour}', label=name)
        axes.set(title=task, xlabel='CPU seconds', ylabel='Test error, %')
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter('{x:g}')
            axis.set_minor_formatter(lambda x, _: f'{x:g}' * (f'{x:e}'[0] in '2346'))
        axes.legend()
    figure.savefig(plan.run.path.with_suffix('.png'), dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    plan = Plan(Run('fields', __doc__, argv))
    names = [OURS, *VARIANTS, *list(MODELS)[1:], OF_PARAMETERS]
    for columns in TABLES:
        print_table(
            ['Test error, %', *columns],
            [
                [name, *(cell(rows(plan, t, name), key) for t, key in columns.values())]
                for name in [*names, 'interpolation', 'trivial']
            ],
        )
    plot(plan)
    depths = {depth: [plan.large(depth, seed) for seed in (0, 1)] for depth in (0, 2)}
    print_table(
        ['Depth', 'Test error, %', 'Steps', 'Saved for gradients, MB'],
        [
            [depth, cell(runs, 'test'), runs[0].get('steps'), runs[0].get('saved_mb')]
            for depth, runs in depths.items()
        ],
    )
    print_table(
        ['Task', 'Model', 'Setting'],
        [
            [task, name, setting(plan.tuned(task, name))]
            for task in (SHAPES[0], *PUBLISHED, *ONE_MESH)
            for name in MODELS
        ],
    )


if __name__ == '__main__':
    main()
