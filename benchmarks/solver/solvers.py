"""The eigenbasis beside its peers, and at scale."""

import functools
import math

import numpy as np
import torch
from torch_geometric.data import Data

from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    laplacian_eigenbasis,
    matrix_eigenbasis,
)

from ..harness import Row
from . import peers
from .problems import Task, graph_task, grid
from .tools import Job, isolated, summary

ERROR = 1e-4  # Allowed in an eigenvalue, as a share of the band's top.
OVERLAP = 1e-5  # Allowed in our inner products. Peers get ten times as much.
LEADERS = 2  # So many peers run: those that were fastest in tuning.
TUNED_CAP = 1.25  # Times the best peer's.
MIN_CAP = 1.0  # Seconds.

WARM_UP_SIDE = 30


def _warm_up() -> Task:
    """Not a constant: a process that has used torch's threads cannot be forked."""
    return graph_task(grid(WARM_UP_SIDE), 8)


def ours(task: Task) -> dict[str, torch.Tensor]:
    if task.edges is None:
        return matrix_eigenbasis(task.stiffness, task.mass, task.k)
    edges = torch.from_numpy(task.edges)
    weight = None if task.weights is None else torch.from_numpy(task.weights)
    return laplacian_eigenbasis(edges, weight, task.size, task.k, task.normalization)


def quotients(task: Task, vectors: np.ndarray) -> np.ndarray:
    matrix, parts = task.matrix(), []
    for columns in np.array_split(vectors, math.ceil(vectors.shape[1] / 16), axis=1):
        v = columns.astype(float, order='C')
        parts.append(np.einsum('nk,nk->k', v, matrix @ v) / np.einsum('nk,nk->k', v, v))
    return np.sort(np.concatenate(parts))


def _overlap(vectors: np.ndarray) -> float:
    slabs = (v.astype(float) for v in np.array_split(vectors, 64))
    return float(np.abs(sum(v.T @ v for v in slabs) - np.eye(vectors.shape[1])).max())


def check_peer(exact: list[float], task: Task, vectors: np.ndarray) -> Row:
    """The worst eigenvalue, as a share of the band, and the worst inner product."""
    if vectors.shape[1] < task.k:  # It gave up on some.
        return {'error': 1.0, 'overlap': 1.0}
    values = quotients(task, vectors)
    error = np.abs(values - exact[-len(values) :]).max() / exact[-1]
    return {'error': float(error), 'overlap': _overlap(vectors)}


def check_ours(exact: list[float], task: Task, basis: dict[str, torch.Tensor]) -> Row:
    count = int(basis['count'][0])
    clear = np.flatnonzero(np.diff(exact) > ERROR * exact[-1])
    assert count > clear.max(initial=0), 'whole eigenspaces are missing'
    vectors = basis['vectors'][:, :count].numpy()
    if task.mass is not None:
        vectors = vectors * np.sqrt(task.mass)[:, None]
    both = np.stack([quotients(task, vectors), basis['values'][0, :count].numpy()])
    error = float(np.abs(both - exact[:count]).max() / exact[-1])
    row = {'error': error, 'overlap': _overlap(vectors)}
    assert error <= ERROR and row['overlap'] <= OVERLAP, row
    return row


def is_accurate(run: Row | None) -> bool:
    return run is not None and run['error'] <= ERROR and run['overlap'] <= 10 * OVERLAP


def our_job(task: Task, exact: list[float]) -> Job:
    return Job(ours, functools.partial(check_ours, exact), task, _warm_up())


def _solve_peer(name: str, top: float, setting: Row, task: Task) -> np.ndarray:
    solve = peers.PEERS[name].solve
    return solve(task, 0.05 if task.size == WARM_UP_SIDE**2 else top, **setting)


def peer_job(task: Task, exact: list[float], name: str, setting: Row) -> Job:
    solve = functools.partial(_solve_peer, name, exact[-1], setting)
    return Job(solve, functools.partial(check_peer, exact), task, _warm_up())


def stored_bytes(task: Task) -> int:
    """The basis, and the graph as an edge list."""
    edges = task.stiffness.nnz if task.edges is None else task.edges.shape[1]
    return 4 * task.k * task.size + 16 * edges


def compare(task: Task, tuned: Row, rounds: int) -> Row:
    """Replays the peers' best settings. With several ``rounds``, the fastest peer
    runs again, also on one thread."""
    exact, threads = tuned['exact'], torch.get_num_threads()
    mine = [isolated(our_job(task, exact), threads)]
    jobs, runs, caps, tolerances, best = {}, {}, {}, {}, 0.0
    for name in [name for name in tuned['settings'] if name in peers.PEERS][:LEADERS]:
        setting = tuned['settings'][name]  # The likely winner comes first.
        caps[name] = best and max(TUNED_CAP * best, MIN_CAP)
        for tol in (setting['tol'], setting['tol'] / 10, setting['tol'] / 100):
            jobs[name] = peer_job(task, exact, name, setting | {'tol': tol})
            run, tolerances[name] = isolated(jobs[name], threads, caps[name]), tol
            if is_accurate(run):
                runs[name], best = [run], min(best or math.inf, run['seconds'])
            if run is None or name in runs:
                break
        else:
            del caps[name]
    winner = min(runs, key=lambda name: runs[name][0]['seconds'])
    peer_threads = threads
    alone = isolated(jobs[winner], 1, best) if threads > 1 and rounds > 1 else None
    if is_accurate(alone):
        runs[winner], peer_threads = [alone], 1
    for _ in range(1, rounds):
        mine.append(isolated(our_job(task, exact), threads))
        runs[winner].append(isolated(jobs[winner], peer_threads))
    return {
        'ours': summary(mine),
        'peers': {name: summary(r) for name, r in runs.items()},
        'caps': caps,
        'tolerances': tolerances,
        'best_peer_threads': peer_threads,
        'stored_bytes': stored_bytes(task),
    }


def _own_values(task: Task, basis: dict[str, torch.Tensor]) -> Row:
    """Checks the values against their own vectors. Dropped ones equal the cutoff."""
    values = basis['values'][0, : basis['count'][0]].tolist()
    values += [float(basis['cutoff'][0])] * (task.k + 1 - len(values))
    return check_ours(values, task, basis) | {'values': values}


def _against_ours(values: list[float], task: Task, vectors: np.ndarray) -> Row:
    row = check_peer(values, task, vectors)
    if row['overlap'] <= 10 * OVERLAP:  # A lower value would be one that we missed.
        lowest = np.array(values) - 2 * ERROR * values[-1]
        assert (quotients(task, vectors) > lowest).all()
    return row


def against_eigsh(task: Task, cap: float) -> Row:
    """Both modes in float32, for at most ``cap`` times our time. A peer whose values
    differ from ours runs again at a stricter tolerance, and is then left out."""
    threads = torch.get_num_threads()
    row = isolated(Job(ours, _own_values, task, _warm_up()), threads)
    values, cap, seconds, wrong = row.pop('values'), cap * row['seconds'], {}, []
    for name in ('SuperLU', 'eigsh'):
        for tol in (1e-3, 1e-5):
            setting = peers.PEERS[name].first_setting() | {'tol': tol}
            job = peer_job(task, values, name, setting)
            job = job._replace(check=functools.partial(_against_ours, values))
            run = isolated(job, threads, min([cap, *seconds.values()]))
            if is_accurate(run):
                seconds[name] = run['seconds']
            if run is None or name in seconds:
                break
        else:
            wrong.append(name)
    return row | {'nodes': task.size, 'cap': cap, 'peers': seconds, 'wrong': wrong}


def _plain_values(data: Data) -> torch.Tensor:
    basis = AddLaplacianEigenbasis(64, None)(data).eigenbasis
    return basis['values'][0, : basis['count'][0]]


def _closed_form(data: Data, values: torch.Tensor) -> Row:
    side = round(data.num_nodes**0.5)
    line = 4 * np.sin(np.pi * np.arange(side) / (2 * side)) ** 2
    exact = np.sort(np.add.outer(line, line), axis=None)[: len(values)]
    error = float(np.abs(values.numpy() - exact).max() / exact[-1])
    assert error <= ERROR
    return {'error': error}


def scaling(sides: tuple[int, int], rounds: int) -> Row:
    """On D - W, a grid's eigenvalues are known."""
    row = {}
    for side in sides:
        job = Job(_plain_values, _closed_form, grid(side), grid(30))
        runs = [isolated(job, torch.get_num_threads()) for _ in range(rounds)]
        stored = 4 * 64 * side**2 + job.task.edge_index.nbytes
        row[str(side**2)] = {**summary(runs), 'stored_bytes': stored}
    return {'sizes': row}
