"""Defines ``compare``, which trains each model with each seed and collects the scores.

``task`` reads and splits the user's data, ``models`` builds the networks, ``training``
trains them, ``scoring`` scores them, and ``table`` prints the result.
"""

import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Optional, Union

import numpy as np
import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data
from tqdm.auto import tqdm

from ..checks import check_normalization, check_parameter_size, positive_int
from ..inputs.store import check_weight_attr
from ..transforms.add_laplacian_eigenbasis import AddLaplacianEigenbasis
from .margin import deal_groups
from .models import WITH_MODES, Design, networks
from .scoring import Scorer
from .splits import describe
from .table import Comparison, Tested
from .task import is_sparse, read_task
from .training import fit

Graphs = Union[Data, Dataset, Sequence[Data]]

_MOST_LAYERS = 1000  # A network with more layers is refused.


def compare(
    data: Union[Graphs, Sequence[Graphs], Mapping[str, Graphs]],
    *,
    split: Any = None,
    metric: Optional[str] = None,
    seeds: int = 5,
    epochs: Optional[int] = None,
    hidden_channels: int = 32,
    num_layers: int = 2,
    k: int = 64,
    normalization: Optional[str] = 'sym',
    batch_size: int = 64,
    weight_attr: Optional[str] = 'edge_weight',
    device: Union[torch.device, str] = 'cpu',
    progress: bool = True,
) -> Comparison:
    r"""Tells whether the modes help on your data.

    Trains an MLP, :obj:`GCNConv`, :class:`SpectralBrunaConv`, and
    :class:`SpatioSpectralConv` with and without its spectral term, in one untuned
    network and on the same splits. Labels on nodes add :obj:`APPNP` with 10 and with 50
    steps, and :obj:`LabelPropagation` if the split is by node. Labels on graphs add
    GIN. A further row scores a constant prediction: the commonest class or the median.
    The data and the global random state stay as they were. :doc:`choosing` explains the
    models and the verdict.

    Without :obj:`split`, it takes the graphs' :obj:`train_mask`, :obj:`val_mask` and
    :obj:`test_mask`, or :obj:`train_idx` and the like, or a data set's
    :obj:`get_idx_split()`. If the masks have several columns, the seeds take those in
    turn. Missing sets are drawn for each seed, with 60% for training and 20% each for
    validation and testing.

    Args:
        data (Data or Dataset or [Data]): One graph with a :obj:`y` for each node, or
            graphs with a :obj:`y` for each graph or node. Separate data sets go into a
            list :obj:`[train, val, test]` or :obj:`[train, test]`, or a dictionary.
            Classes may be numbers or names. NaN and :obj:`None` mark a missing label,
            and so does a lone negative class, except in labels of ±1.
        split (dict or list, optional): The sets :obj:`"train"`, :obj:`"val"` and
            :obj:`"test"`, as masks or ids: of the nodes of one graph, or else of the
            graphs. The seeds take a list of such dictionaries in turn.
            (default: :obj:`None`)
        metric (str, optional): :obj:`"accuracy"`, :obj:`"roc_auc"`,
            :obj:`"average_precision"` or :obj:`"f1"` to classify, and :obj:`"mae"` to
            regress. The middle three are means over the classes or labels, but of two
            classes they score the higher number or the rarer name. With :obj:`None`,
            :obj:`y` decides. Classes are scored by accuracy, or by ROC AUC if one holds
            over 75% of the labels. Several binary labels are scored by ROC AUC, and
            other floats by the mean absolute error. (default: :obj:`None`)
        seeds (int, optional): The number of runs of each model. (default: :obj:`5`)
        epochs (int, optional): The number of epochs. With :obj:`None`, it is 200 on one
            graph and 100 on a data set. (default: :obj:`None`)
        hidden_channels (int, optional): The layers' width. (default: :obj:`32`)
        num_layers (int, optional): The number of layers. (default: :obj:`2`)
        k (int, optional): The most modes of each component. (default: :obj:`64`)
        normalization (str, optional): The Laplacian of the modes. Take :obj:`None` if
            something flows along the edges, as power or heat does.
            (default: :obj:`"sym"`)
        batch_size (int, optional): The most graphs in a batch. (default: :obj:`64`)
        weight_attr (str, optional): The attribute that holds the edge weights, or
            :obj:`None`. Their unit does not matter. (default: :obj:`"edge_weight"`)
        device (torch.device or str, optional): Where to train. It must hold all of the
            data. (default: :obj:`"cpu"`)
        progress (bool, optional): Show a progress bar, if the standard error is a
            terminal. (default: :obj:`True`)

    Returns:
        A list of rows, each with :obj:`name`, :obj:`mean`, :obj:`spread` (the standard
        deviation), :obj:`parameters`, :obj:`seconds` (for one seed), :obj:`scores` and
        :obj:`validation`. It prints as a table and its :obj:`verdict`, which is about
        the model with modes that is best on validation data. Its :obj:`beat_gcn` says
        whether that model beats :obj:`GCNConv`, and its :obj:`helped` whether it beats
        every model without modes. A lead counts only beyond what the seeds and the size
        of the test set can explain.
    """
    seeds, k = positive_int('seeds', seeds), positive_int('k', k)
    epochs = None if epochs is None else positive_int('epochs', epochs)
    hidden = positive_int('hidden_channels', hidden_channels)
    batch_size = positive_int('batch_size', batch_size)
    num_layers = positive_int('num_layers', num_layers, most=_MOST_LAYERS)
    # The largest parameter is a spline's, with a square matrix for each of eight knots.
    check_parameter_size(8 * hidden**2, "'hidden_channels'")
    normalization, device = check_normalization(normalization), torch.device(device)

    with _own_random_state(device), torch.inference_mode(False), torch.enable_grad():
        _seed(0, device)  # A data set's transform may draw random numbers.
        task = read_task(data, metric, check_weight_attr(weight_attr), split)
        # All splits are drawn once in advance, so that a bad one is refused at once.
        splits = []
        for seed in range(seeds):
            _seed(seed, device)
            splits.append(task.split(seed))
        task = task.with_metric(splits, chosen=metric is not None)
        tests = torch.cat([sets.test for sets in splits])
        groups = deal_groups(members := tests.unique())

        one_graph = len(task.graphs) == 1
        epochs = epochs or (200 if one_graph else 100)
        sizes = [graph.num_nodes for graph in task.graphs]
        regularise = one_graph and task.targets.metric != 'mae'
        k = min(k, max(*sizes, 1))
        design = Design(
            inputs=task.graphs[0].num_features,
            hidden=hidden,
            outputs=task.targets.width,
            num_layers=num_layers,
            dropout=0.5 * regularise,
            one_graph=one_graph,
            sparse=is_sparse(task.graphs[0].x),
            mean_size=0 if task.on_nodes else float(np.mean(sizes)),
        )
        models, runs = networks(design, k, normalization), defaultdict(list)

        total = seeds * len(models) * epochs
        # With disable=None, tqdm shows the bar only on a terminal.
        disable = None if progress else True
        with tqdm(total=total, unit='epoch', leave=False, disable=disable) as bar:
            bar.set_description('Eigenbasis')
            start, add = time.perf_counter(), AddLaplacianEigenbasis(k, normalization)
            task = task._replace(graphs=[add(graph) for graph in task.graphs])
            solve = time.perf_counter() - start
            for seed in range(seeds):
                _seed(seed, device)
                trial = task.trial(seed, batch_size, device)
                score = Scorer(task, trial, groups)
                runs['Trivial'].append(score.constant())
                for name, build in models.items():
                    bar.set_description(name)
                    _seed(seed, device)
                    # A model that needs the basis is charged the time of its solve.
                    start = time.perf_counter() - solve * (name in WITH_MODES)
                    net = build().to(device, torch.float32)
                    fit(
                        net,
                        trial.train,
                        trial.validation,
                        epochs,
                        criterion=task.targets.loss,
                        weight_decay=5e-4 * regularise,
                        halve=True,
                        after_epoch=bar.update,
                    )
                    runs[name].append(score.network(net, start))
                if one_graph:
                    runs['LabelPropagation'].append(score.label_propagation())

    kind = 'node' if one_graph else 'graph'
    tested = Tested(kind, round(len(tests) / seeds), len(members))
    notes = [*task.targets.notes, describe(task.masks)]
    return Comparison(runs, task.targets.metric, tested, notes)


def _seed(seed: int, device: torch.device) -> None:
    """Seeds the generators of Python, NumPy, the CPU and ``device``. Unlike
    ``torch.manual_seed``, it leaves all other devices alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != 'cpu':
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """On exit, restores each generator that :func:`_seed` changes."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    on_cpu = device.type == 'cpu'
    try:
        with torch.random.fork_rng(
            [] if on_cpu else [device], device_type='cuda' if on_cpu else device.type
        ):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
