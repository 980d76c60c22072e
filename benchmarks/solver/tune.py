"""Finds each peer's fastest accurate setting, for ``benchmarks.solver`` to replay.

It counts the processor time of one thread, so it needs no quiet machine.
"""

import math

import numpy as np

from ..harness import Row, Run
from . import peers, problems, solvers
from .problems import Task
from .tools import K, isolated

NAMES = (
    'PubMed',
    'GitHub',
    'Spot',
    'Bunny',
    problems.COTANGENT,
    'Grid',
    'New York',
    problems.VOLUME,
)
MORE_MODES = 256
MORE_MODES_NAMES = tuple(name for name in NAMES if name != problems.VOLUME)
DROPPED = 2  # A peer that starts so many times slower than the best is not tuned.
# With more modes, a search starts from these changes to its result for fewer,
MORE_MODES_START = {'space': 1.5, 'block': 32}
MORE_MODES_KEYS = ('gain', 'cut', 'tol', 'space', 'method')  # and varies these.
LEADERS = 3  # So many peers go on to more modes, where some factorise.
PLAIN, FILTERED = ('eigsh', 'PRIMME'), ('Filtered eigsh', 'Filtered PRIMME')
FACTORISED, MULTIGRID = ('CHOLMOD', 'SuperLU'), ('PyAMG',)
# A volume's factors have large dense blocks, so CHOLMOD's search starts from this.
VOLUME_FACTORS = {'mode': 'supernodal', 'ordering': 'metis'}
GAIN = 0.97  # A change has to take the time down to this share.
HUB = 50  # With a degree above this, factors fill in.


def fills_in(task: Task) -> bool:
    return task.edges is not None and np.bincount(task.edges[0]).max() > HUB


def is_volume(task: Task) -> bool:
    """A row of a surface's stiffness has about 7 entries, and a volume's about 15."""
    return task.edges is None and task.stiffness.nnz > 10 * task.size


def exact_values(task: Task) -> list[float]:
    """In float64. On a social graph a single vector misses copies of an eigenvalue at
    any tolerance, so there it takes PRIMME's blocks."""
    if fills_in(task):
        vectors = peers.primme(task, 0.1, 'float64', 1e-6, 'DEFAULT_MIN_TIME', 32)
    elif is_volume(task):
        vectors = peers.cholmod(task, 1, 'float64', 1e-8, 2, 1, **VOLUME_FACTORS)
    else:
        vectors = peers.superlu(task, 1e-2, 'float64', 1e-8, 1.5, 1e-3)
    return [float(f'{value:.9g}') for value in solvers.quotients(task, vectors)]


def search(
    task: Task, exact: list[float], name: str, start: Row, keys: list[str], cap: float
) -> tuple[float, Row]:
    """Changes one option at a time, and keeps what is accurate and faster."""

    def seconds(setting: Row, cap: float) -> float | None:
        job = solvers.peer_job(task, exact, name, setting)
        run = isolated(job, 1, cap, cpu_time=True)
        print(name, setting, run, flush=True)
        return run and (run['seconds'] if solvers.is_accurate(run) else math.inf)

    best, setting = seconds(start, cap), start
    if best is None:
        return cap, start
    tried = [start]
    for key in [*keys, None]:  # At last, a stricter tolerance if it is needed.
        for value in peers.PEERS[name].choices[key or 'tol']:
            trial = setting | {key or 'tol': value}
            stricter = value == 'float64' or trial['tol'] < setting['tol']
            if trial in tried or best < math.inf and (stricter or key is None):
                continue
            if best == math.inf and trial['tol'] > setting['tol']:
                continue
            tried.append(trial)
            taken = seconds(trial, cap if best == math.inf else GAIN * best)
            if taken is not None and taken < best:
                best, setting = taken, trial
    return best, setting


def _race(task: Task, starts: Row, keys: Row) -> Row:
    """Searches each peer in turn, and ranks them."""
    exact, seconds, settings = exact_values(task), {}, {}
    for name, start in starts.items():
        best = min(seconds.values(), default=math.inf)
        cap = DROPPED * best if best < math.inf else 0
        seconds[name], settings[name] = search(
            task, exact, name, start, keys[name], cap
        )
    ranked = sorted((n for n in seconds if seconds[n] < math.inf), key=seconds.get)
    return {
        'settings': {name: settings[name] for name in ranked},
        'seconds': {name: seconds[name] for name in ranked},
        'exact': exact,
    }


def tune(task: Task) -> Row:
    names = PLAIN + FILTERED if fills_in(task) else FACTORISED + FILTERED + PLAIN
    # The likely winner goes first, since its time limits those of the others.
    names = MULTIGRID + names if is_volume(task) else names + MULTIGRID
    starts = {n: peers.PEERS[n].first_setting() for n in names if n in peers.PEERS}
    if is_volume(task):
        starts['CHOLMOD'] |= VOLUME_FACTORS
    # Another size of the Krylov space may allow another tolerance.
    keys = {name: [*start, 'tol'] for name, start in starts.items()}
    return _race(task, starts, keys)


def tune_again(task: Task, fewer_modes: Row) -> Row:
    settings = fewer_modes['settings']
    names = FILTERED + PLAIN if fills_in(task) else list(settings)[:LEADERS]
    starts = {
        name: {key: MORE_MODES_START.get(key, v) for key, v in settings[name].items()}
        for name in names
        if name in settings
    }
    keys = {
        name: [key for key in MORE_MODES_KEYS if key in start]
        for name, start in starts.items()
    }
    return _race(task, starts, keys)


def main(run: Run) -> None:
    for name in NAMES:
        run.row(f'{K}/{name}', tune, problems.task(run, name, K))
    for name in MORE_MODES_NAMES:
        if row := run.rows().get(f'{K}/{name}'):
            task = problems.task(run, name, MORE_MODES)
            run.row(f'{MORE_MODES}/{name}', tune_again, task, row)


if __name__ == '__main__':
    main(Run('solver_peers', __doc__))
