"""Times a solve in a process of its own."""

import contextlib
import multiprocessing
import resource
import signal
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
from threadpoolctl import threadpool_limits

from ..harness import Row

K = 64
REST = 0.15  # Seconds, until the threads that the warm-up woke have stopped spinning.


class Job(NamedTuple):
    """``check(task, solve(task))``, once ``solve(warm_up)`` has loaded all code."""

    solve: Callable[[Any], Any]
    check: Callable[[Any, Any], Row]
    task: Any
    warm_up: Any


def _child(pipe: Any, job: Job, threads: int, cap: float, cpu_time: bool) -> None:
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    job.solve(job.warm_up)
    time.sleep(REST)
    clock = time.process_time if cpu_time else time.perf_counter
    timer = signal.ITIMER_PROF if cpu_time else signal.ITIMER_REAL
    with open('/proc/self/clear_refs', 'w') as file:
        file.write('5')  # Resets the peak, which receiving the task has raised.
    before = psutil.Process().memory_info().rss
    signal.setitimer(timer, cap)  # Its signal ends the process.
    start = clock()
    result = job.solve(job.task)
    seconds = clock() - start
    signal.setitimer(timer, 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    pipe.send({'seconds': seconds, 'bytes': peak, **job.check(job.task, result)})


def _context() -> Any:
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload([f'{__package__}.solvers'])
    return context


def isolated(
    job: Job, threads: int, cap: float = 0, cpu_time: bool = False
) -> Row | None:
    """Runs a job in a new process, or returns None after ``cap`` seconds, if given.

    A benchmark on one thread always counts processor time, which other programs on the
    machine disturb less than they disturb the wall clock.
    """
    cpu_time = cpu_time or torch.get_num_threads() == 1
    ours, theirs = _context().Pipe()
    process = _context().Process(
        target=_child, args=(theirs, job, threads, cap, cpu_time)
    )
    process.start()
    theirs.close()
    with contextlib.suppress(EOFError):
        row = ours.recv()
        process.kill()
        return row
    process.join()
    if process.exitcode not in (-signal.SIGALRM, -signal.SIGPROF):
        raise RuntimeError(f'{job.solve} ended with code {process.exitcode}')
    return None


def summary(runs: list[Row]) -> Row:
    """The median time, and the worst of all else."""
    worst = {key: max(run[key] for run in runs) for key in runs[0]}
    seconds = [run['seconds'] for run in runs]
    return {**worst, 'seconds': statistics.median(seconds), 'all_seconds': seconds}
