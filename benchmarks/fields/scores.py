"""The errors that are reported for each task."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch_geometric.data import Data

from benchmarks.harness import Row

from .tasks import Fields, Task

Predict = Callable[[Tensor, Data], Tensor]  # From inputs on one mesh to outputs.

BEAM_STEPS = 20
_BEAM_PARTS = {
    'displacement': slice(3),
    'velocity': slice(3, 6),
    'stress': slice(6, 12),
}


def relative(out: Tensor, y: Tensor) -> Tensor:
    """The relative L2 error of each field [..., N, F]."""
    return (out - y).norm(dim=(-2, -1)) / y.norm(dim=(-2, -1))


def resample(x: Tensor, nodes: int) -> Tensor:
    """Moves fields [B, N, F] of a square grid to the one with so many nodes."""
    grid = x.mT.unflatten(2, [math.isqrt(x.size(1))] * 2)
    grid = interpolate(grid, math.isqrt(nodes), mode='bilinear', align_corners=True)
    return grid.flatten(2).mT


def trajectories(task: Task, fields: Fields) -> Tensor:
    """The beam's true states [cases, steps + 1, N, 12], on the scale of the inputs."""
    x, y = (part.unflatten(0, (-1, BEAM_STEPS)) for part in (fields.x, fields.y))
    states = x[..., : y.size(-1)]
    return torch.cat([states, states[:, -1:] + task.step * y[:, -1:]], dim=1)


def beam_errors(states: Tensor, task: Task, fields: Fields) -> Row:
    """Scores the states after the first. The mean of three errors chooses settings."""
    out, y = states * task.state, trajectories(task, fields)[:, 1:] * task.state
    row = {key: relative(out[..., i], y[..., i]) for key, i in _BEAM_PARTS.items()}
    row[''] = sum(row.values()) / len(row)
    pos = fields.mesh.pos
    return row | {'position': relative(pos + out[..., :3], pos + y[..., :3])}


def _rollout(predict: Predict, task: Task, fields: Fields) -> Tensor:
    x, width = fields.x.unflatten(0, (-1, BEAM_STEPS)), fields.y.size(-1)
    states = [x[:, 0, :, :width]]
    for given in x[..., width:].unbind(1):
        change = predict(torch.cat([states[-1], given], dim=-1), fields.mesh)
        states.append(states[-1] + task.step * change)
    return torch.stack(states[1:], dim=1)


def field_errors(out: Tensor, task: Task, fields: Fields) -> Row:
    if task.unit is not None:
        return {'': ((out - fields.y) * task.unit).square().mean().sqrt()}
    return {'': relative(out, fields.y)}


def _errors(predict: Predict, task: Task, fields: Fields) -> Row:
    if task.step is not None:
        return beam_errors(_rollout(predict, task, fields), task, fields)
    if isinstance(fields.mesh, Data):
        out = torch.cat([predict(x, fields.mesh) for x in fields.x.split(4)])
        return field_errors(out, task, fields)
    pairs = list(zip(map(predict, fields.x, fields.mesh), fields.y))
    row = {'': torch.stack([relative(out, y) for out, y in pairs])}
    if task.name == 'stress':
        row['peak'] = torch.stack([(out.max() / y.max() - 1).abs() for out, y in pairs])
    return row


def summary(errors: Callable[[Fields], Row], splits: dict[str, Fields]) -> Row:
    """The mean of each kind of error on each split, under names like 'test peak'."""
    return {
        f'{split} {kind}'.strip(): round(float(values.mean()), 5)
        for split, fields in splits.items()
        for kind, values in errors(fields).items()
    }


def scores(predict: Predict, task: Task, test: bool) -> Row:
    splits = {'val': task.val, **(task.tests if test else {})}
    row = summary(lambda fields: _errors(predict, task, fields), splits)
    if 'finer' in splits:
        # A finer grid shortens the reach of a hop, so we also try the training grid.
        grid, (_, x, y, _) = task.train.mesh, splits['finer']
        out = resample(predict(resample(x, grid.num_nodes), grid), y.size(1))
        row['resampled'] = round(float(relative(out, y).mean()), 5)
    return row
