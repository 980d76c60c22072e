"""The network that every layer is put into, and its training."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList

from .grid import Grid, Sample, errors, root_mean_square

LOSS_WEIGHTS = torch.tensor([1, 0.25])  # Of the errors of the angles and the voltages.
WARM_UP = 0.1


class Split(NamedTuple):
    training: Sequence[Sample]
    validation: Sequence[Sample]
    test: Sequence[Sample]


class Block(Module):
    """A graph layer and a gated pointwise layer, each with a residual.

    A bus's properties act only through the gate. As inputs of the graph layer they
    would be constant sources, which a network must first learn to cancel.
    """

    def __init__(self, conv: Module, channels: int, num_properties: int) -> None:
        super().__init__()
        self.conv = conv
        self.of_properties = Linear(num_properties, channels)
        self.first = Linear(channels, 2 * channels, False)
        self.second = Linear(channels, channels, False)
        self.second.weight.data *= 0.1

    def forward(self, x: Tensor, sample: Sample) -> Tensor:
        x = x.add(self.conv(x, sample), alpha=0.5)
        value, gate = self.first(x).chunk(2, dim=1)
        gate = self.of_properties(sample.properties).add(gate, alpha=0.1).sigmoid()
        return x + self.second(value * gate)


class Net(Module):
    def __init__(
        self,
        layer: Callable[..., Module],
        grid: Grid,
        training: Sequence[Sample],
        blocks: int = 2,
        channels: int = 8,
        **options: Any,
    ) -> None:
        super().__init__()
        self.lift = Linear(training[0].x.size(1), channels, False)
        num_properties = training[0].properties.size(1)
        self.blocks = ModuleList(
            Block(layer(grid, channels, **options), channels, num_properties)
            for _ in range(blocks)
        )
        self.head = Linear(channels, 2, False)
        torch.nn.init.zeros_(self.head.weight)
        self.size = root_mean_square(torch.stack([s.y - s.start for s in training]))

    def forward(self, sample: Sample) -> Tensor:
        x = self.lift(sample.x)
        for block in self.blocks:
            x = block(x, sample)
        return sample.start + self.head(x) * self.size


def until(deadline: float) -> Iterator[float]:
    """Yields the share of the time that has passed, until this process time."""
    start = time.process_time()
    yield 0
    while (now := time.process_time()) < deadline:
        yield (now - start) / (deadline - start)


def train(
    net: Module, samples: Sequence[Sample], lr: float, progress: Iterable[float]
) -> int:
    """Takes a step for each share of the training in ``progress``, and counts them."""
    parameters = list(net.parameters())
    optimizer = torch.optim.AdamW(parameters, lr, betas=(0.9, 0.99), fused=True)
    steps = 0
    for done in progress:
        rate = min(done / WARM_UP + 0.01, (1 - done) / (1 - WARM_UP))
        optimizer.param_groups[0]['lr'] = lr * rate
        sample = random.choice(samples)
        optimizer.zero_grad()
        (errors(net(sample), sample.y) @ LOSS_WEIGHTS).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        steps += 1
    return steps


@torch.no_grad()
def scores(predict: Callable[[Sample], Tensor], split: Split) -> dict[str, list[float]]:
    """Returns the mean errors of angles and voltages on the held-out samples."""
    out = {}
    for name, samples in ('validation', split.validation), ('test', split.test):
        mean = torch.stack([errors(predict(s), s.y) for s in samples]).mean(0)
        out[name] = [round(error, 4) for error in mean.tolist()]
    return out


def validation_loss(row: dict[str, Any]) -> float:
    """Returns the loss by which settings are chosen. A diverged run comes last."""
    loss = torch.tensor(row['validation']) @ LOSS_WEIGHTS
    return float(loss.nan_to_num(torch.inf))
