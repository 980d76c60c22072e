"""What every layer and every network promises. A new one needs one line in ``CASES``.

A line says how to build the module from its ``in_channels``, and on which inputs it
works. The tests read the names in its ``forward``, and pass it what it asks for. What a
layer computes is not tested here, but in its own file, against its equation.
"""

import contextlib
import copy
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from inspect import isclass, signature

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import Linear, MessagePassing

import torch_geometric_spectral as S
from tests import graphs as G
from tests import meshes as M
from tests.layers import randomised, rotated
from tests.programs import (
    Calls,
    assert_same,
    compiled,
    in_onnx_runtime,
    results,
    scripted,
)
from tests.standin import StandIn


@dataclass(eq=False)
class Inputs:
    """A kind of input, such as directed graphs or volumes."""

    sample: Callable[[int], Data]  # Makes an irregular one, of about so many nodes.
    symmetric: list[Data]  # These have repeated eigenvalues.
    add_basis: Callable  # The transform's class, with its options.
    add_hierarchy: Callable[[Data], Data] = copy.copy

    def prepared(self, data, dtype=torch.float64):
        """Returns a copy with a basis of 8 modes, and features if it has none yet."""
        data = self.add_hierarchy(self.add_basis(8, dtype=dtype)(data))
        if 'x' not in data:
            data.x = torch.randn(data.num_nodes, 3, dtype=dtype)
            data.edge_features = torch.randn(data.num_edges, 2, dtype=dtype)
        return data

    @cache  # noqa: B019 (All inputs live as long as the module does.)
    def item(self, n, dtype):
        with torch.random.fork_rng([]):  # It must not matter which test asks first.
            torch.manual_seed(n)
            return self.prepared(self.sample(n), dtype)


def graphs(pooled=False, **options):
    """Graphs with loops, duplicate edges, isolated nodes and several components."""

    def weighted(data, start=0):
        edges, weight = (t[..., start:] for t in G.edges(data))
        name = options.get('weight_attr', 'edge_weight')
        return Data(edge_index=edges, num_nodes=data.num_nodes, **{name: weight})

    lost = 7 if options.get('symmetrize') else 0  # So many edges lose a direction.
    tied = G.ring(15), G.union(G.hypercube(4), G.star(9), G.tree(15), G.clique(5))
    return Inputs(
        lambda n: weighted(G.random_graph(n, n + 3, n), lost),
        [weighted(G.with_weights(data, torch.ones)) for data in tied],
        partial(S.AddLaplacianEigenbasis, **options),
        S.HierarchicalClusterPool(2, k=5, **options) if pooled else copy.copy,
    )


def pooled_shapes(sample, symmetric, **options):
    steps = (
        partial(S.AddMeshEigenbasis, **options),
        S.HierarchicalClusterPool(surface=True),
    )
    return Inputs(lambda n: sample(2 * n), [symmetric], *steps)


STAR, CAP, SCATTERED = G.star(9), M.octahedron(), M.octahedron([(2, 2, 2)])
CAP.face = CAP.face[:, 1:]  # With a face removed, it has a boundary to fix.
GRAPHS, DIRECTED = graphs(), graphs(symmetrize=True)
MESHES = Inputs(M.blob, [CAP, M.union(M.blob(30), SCATTERED)], S.AddMeshEigenbasis)
SHEETS = Inputs(
    lambda n: M.sheet(2 * n), [CAP], partial(S.AddMeshEigenbasis, dirichlet=True)
)
ONE_GRAPH = Inputs(lambda n: STAR, [], S.AddLaplacianEigenbasis)


@dataclass
class Case:
    """A line of the table. Its last fields name the promises that it does not make."""

    make: Callable[[int], torch.nn.Module]  # From ``in_channels``, with 4 outputs.
    inputs: Inputs
    one_graph: bool = False  # It is built on a graph, and refuses any other size.
    pooled: bool = False  # It follows a hierarchy, whose clusters depend on node order.
    takes_data: bool = (
        False  # It refuses scripts, compiles in pieces, and exports a fixed mesh.
    )


# Each case stays on one line, however long.
# ruff: noqa: E501
# fmt: off
CASES = {
    'bruna': Case(lambda c: S.SpectralBrunaConv(c, 4, 6), GRAPHS),
    'bruna, free': Case(lambda c: S.SpectralBrunaConv(c, 4, 6, 'free', normalization=None, root_weight=True, bias=False), graphs(normalization=None)),
    'bruna, rank spline': Case(lambda c: S.SpectralBrunaConv(c, 4, 6, 'rank_spline', local=True, root_weight=True), GRAPHS),
    'bruna, separable': Case(lambda c: S.SpectralBrunaConv(c, 4, 6, lambda_max=2, separable=True, local=True, root_weight=True), GRAPHS),
    'spatio': Case(lambda c: S.SpatioSpectralConv(c, 4, 6), DIRECTED),
    'spatio, edge features': Case(lambda c: S.SpatioSpectralConv(c, 4, 6, 3, edge_dim=2, bidirectional=True, improved=True), DIRECTED),
    'spatio, local': Case(lambda c: S.SpatioSpectralConv(c, 4, hops=1, spectral=False, normalize=False, bias=False, flow='target_to_source'), DIRECTED),
    'surface': Case(lambda c: S.SurfaceConv(c, 4, 6, lambda_max=9, oriented=True), MESHES),
    'locally connected': Case(lambda c: S.LocallyConnectedConv(c, 4, STAR.edge_index), ONE_GRAPH, one_graph=True),
    'bruna net': Case(lambda c: S.SpectralBrunaNet(c, 4, 2, k=6, jk='cat', norm='layer_norm', norm_kwargs={'mode': 'node'}), GRAPHS),
    'spatio net': Case(lambda c: S.SpatioSpectralNet(c, 4, 2, k=6, jk='cat', edge_dim=2), DIRECTED),
    'surface net': Case(lambda c: S.SurfaceNet(c, 6, 1, 4, k=6), MESHES),
    'unet': Case(lambda c: S.SpectralUNet(c, 8, 4, num_layers=1), GRAPHS, takes_data=True),
    'unet, graphs': Case(lambda c: S.SpectralUNet(c, 8, 4, 2), graphs(pooled=True), pooled=True, takes_data=True),
    'unet, named weights': Case(lambda c: S.SpectralUNet(c, 8, 4, 2, gradients=False), graphs(pooled=True, normalization=None, weight_attr='edge_attr'), pooled=True, takes_data=True),
    'unet, meshes': Case(lambda c: S.SpectralUNet(c, 8, 4, 2), pooled_shapes(M.sheet, CAP, dirichlet=True), pooled=True, takes_data=True),
    'unet, volumes': Case(lambda c: S.SpectralUNet(c, 8, 4, 2), pooled_shapes(M.lump, M.cube(3), mass='consistent'), pooled=True, takes_data=True),
    'unet, all terms': Case(lambda c: S.SpectralUNet(c, 8, 4, num_layers=1, directional=True, local=True, medium=True), SHEETS, takes_data=True),
    'unet, all terms, pooled': Case(lambda c: S.SpectralUNet(c, 4, 4, 1, num_layers=3, gradients=False, directional=True, local=True, medium=True), pooled_shapes(M.lump, M.cube(3), mass='consistent'), pooled=True, takes_data=True),
    'galerkin': Case(lambda c: S.GalerkinConv(c, 4, heads=2), MESHES, takes_data=True),
}
# fmt: on


def cases(applies=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if applies(case)}
    return pytest.mark.parametrize('case', chosen.values(), ids=list(chosen))


def layers_of(model):
    return [m for m in model.modules() if isinstance(m, MessagePassing)]


def trained(case, dtype=torch.float32):
    """Returns the module with random weights, since new ones hide some of its terms. A
    network gets smaller ones, which keep its signals from growing with each layer."""
    model = case.make(3)
    if isinstance(model, MessagePassing):
        return randomised(model).to(dtype)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(dtype)


def batch(case, sizes=(9, 14), dtype=torch.float32):
    """Returns a new batch. Its items are made once, since solving takes the time."""
    return Batch.from_data_list([case.inputs.item(n, dtype) for n in sizes])


def arguments(model, data, stored=True):
    """Returns what the module's ``forward`` asks for, by name and in its order."""
    has_edge_dim = any(getattr(layer, 'edge_dim', None) for layer in layers_of(model))
    offered = {
        'x': data.x,
        'edge_index': data.get('edge_index'),
        'edge_weight': data.get('edge_weight'),
        'edge_attr': data.edge_features if has_edge_dim else None,
        'basis': data.get('eigenbasis') if stored else None,
        'data': data,
    }
    return {name: offered.get(name) for name in signature(model.forward).parameters}


def calls(model, data):
    """Returns the arguments of a call with the stored basis and, if the module can find
    its own, those of a call without."""
    basis = signature(model.forward).parameters.get('basis')
    ways = [True, False] if basis is not None and basis.default is None else [True]
    return [tuple(arguments(model, data, stored).values()) for stored in ways]


def run(model, data, **changes):
    return model(**{**arguments(model, data), **changes})


def assert_exact(found, expected):
    assert_close(found, expected, atol=1e-8, rtol=1e-8)


def assert_near(found, expected):
    """Allows for rounding in float32, in proportion to each result's largest entry."""
    for name, value in expected.items():
        error = (found[name].cpu() - value).abs().max()
        assert error <= 1e-4 * value.abs().max(), name


def test_every_layer_and_network_has_a_line():
    classes = filter(isclass, (getattr(S, name) for name in S.__all__))
    modules = {kind for kind in classes if issubclass(kind, torch.nn.Module)}
    assert modules == {type(case.make(3)) for case in CASES.values()}


# No output depends on a choice that the user did not make.


@cases(lambda case: not case.one_graph and not case.pooled)
def test_the_order_of_nodes_and_edges(case):
    model = trained(case, torch.float64)
    for data in [case.inputs.sample(20), *case.inputs.symmetric]:
        data, old_id = case.inputs.prepared(data), torch.randperm(data.num_nodes)
        other, order = copy.copy(data), torch.randperm(data.num_edges)
        for key, value in data:
            if key in ('x', 'pos'):
                other[key] = value[old_id]
            elif key in ('face', 'tetra'):
                other[key] = old_id.argsort()[value]
            elif key == 'edge_index':
                other[key] = old_id.argsort()[value[:, order]]
            elif key.startswith('edge_'):
                other[key] = value[order]
        expected = run(model, data)[old_id]
        for inputs in calls(model, case.inputs.prepared(other)):
            assert_exact(model(*inputs), expected)


@cases(lambda case: case.one_graph)
def test_a_layer_of_one_graph_refuses_another(case):
    model = case.make(3)
    with pytest.raises(ValueError, match='belongs to a graph of'):
        run(model, case.inputs.prepared(G.ring(101), torch.float32))


@cases(lambda case: not case.one_graph)
def test_signs_and_rotations_within_eigenspaces(case):
    model = trained(case, torch.float64)
    for data in [case.inputs.sample(20), *case.inputs.symmetric]:
        data = case.inputs.prepared(data)
        other = copy.copy(data)
        other.eigenbasis = rotated(data.eigenbasis)
        assert not other.eigenbasis['vectors'].allclose(data.eigenbasis['vectors'])
        assert_exact(run(model, other), run(model, data))


@cases()
@pytest.mark.parametrize('largest', [14, 40], ids=['all small', 'one large'])
def test_no_output_depends_on_the_rest_of_the_batch(case, largest):
    """A component with most of a batch's nodes takes another route than the others."""
    model = trained(case, torch.float64)
    items = [case.inputs.item(n, torch.float64) for n in (9, largest, 7)]
    data = Batch.from_data_list(items)
    alone = torch.cat([run(model, item) for item in items])
    for inputs in calls(model, data):
        assert_exact(model(*inputs), alone)
    for poisoned in (data.batch == i for i in range(3)):  # Not even a NaN crosses over.
        out = run(model, data, x=data.x.masked_fill(poisoned[:, None], torch.nan))
        assert torch.equal(out.isnan().any(1), poisoned)


def is_graph_layer(case):
    return hasattr(case.make(3), 'forward_in_chunks')


@cases(is_graph_layer)
def test_chunks_and_a_view_give_the_same_output(case):
    """On a long path, a layer that reaches farther than its ``hops`` says would fail."""
    model, path = trained(case, torch.float64), G.with_weights(G.path(24), torch.rand)
    for data in (case.inputs.prepared(path), batch(case, dtype=torch.float64)):
        given, expected = arguments(model, data), run(model, data)
        assert_exact(model.forward_in_chunks(**given, chunk_size=4), expected)
        assert_exact(run(model, data, basis=S.basis_view(data.eigenbasis)), expected)


@cases(is_graph_layer)
def test_edge_weights_get_their_gradient_or_are_refused(case):
    model, data = trained(case, torch.float64), case.inputs.prepared(G.tree(12))
    half = torch.rand(11, dtype=torch.float64).add(1).requires_grad_()

    def output(half):
        return run(model, data, edge_weight=half.repeat(2), basis=None)

    if getattr(model, 'multiplier', 'spline') == 'spline':
        assert torch.autograd.gradcheck(output, half, fast_mode=True)
    else:
        with pytest.raises(ValueError, match="multiplier='spline'"):
            output(half)


@cases()
def test_leading_dimensions(case):
    model = trained(case, torch.float64)
    data = batch(case, (9,) if case.one_graph else (9, 14), torch.float64)
    x = torch.randn(2, 3, data.num_nodes, 3, dtype=torch.float64)
    each = torch.stack([run(model, data, x=signal) for signal in x.flatten(0, 1)])
    for signals, expected in [(x, each.unflatten(0, (2, 3))), (x[0], each[:3])]:
        out = run(model, data, x=signals)
        assert out.is_contiguous() and out.size(-1) == 4
        assert_exact(out, expected)


# It behaves as any of torch's modules does.


def copies(model):
    return copy.deepcopy(model), pickle.loads(pickle.dumps(model))


def sizes_of(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@cases()
def test_lazy_sizes(case):
    model, sized, data = case.make(-1), case.make(5), batch(case)
    data.x = torch.randn(data.num_nodes, 5)
    model.load_state_dict(case.make(-1).state_dict())
    model.reset_parameters()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for lazy in (*copies(model), model):
        out = run(lazy, data)
        assert out.shape == (data.num_nodes, 4) and sizes_of(lazy) == sizes_of(sized)
        first, other = ([*layers_of(m), m][0] for m in (lazy, sized))
        assert first.in_channels == other.in_channels

    # The optimiser is older than the weights, and still trains them.
    before = copy.deepcopy(model)
    out.square().sum().backward()
    optimizer.step()
    for (name, new), old in zip(model.named_parameters(), before.parameters()):
        assert not (name.endswith('weight') and new.equal(old)), name


@cases()
def test_copies_pickles_and_checkpoints(case, tmp_path):
    model = trained(case)
    inputs = calls(model, batch(case))[0]
    expected = results(model, *inputs)
    torch.save(model.state_dict(), tmp_path / 'state.pt')
    sized, lazy = case.make(3), case.make(-1)
    for other in (sized, lazy):
        other.load_state_dict(torch.load(tmp_path / 'state.pt', weights_only=True))
    for other in (*copies(model), *copies(lazy), sized, lazy):
        found = results(other, *inputs)
        assert found['out'].equal(expected['out'])
        assert_close(found, expected)


@cases()
def test_reset_parameters_forgets_everything(case):
    used, new = randomised(case.make(3)), case.make(3)
    run(used, batch(case))
    for model in (used, new):
        torch.manual_seed(1)
        model.reset_parameters()
    assert_close(used.state_dict(), new.state_dict(), atol=0, rtol=0)


@cases()
def test_training_after_a_first_call_in_inference_mode(case):
    model = trained(case)
    before = sizes_of(model)
    for inputs in calls(model, batch(case)):
        with torch.inference_mode():
            expected = model(*inputs)
        found = results(model, *inputs)
        assert found['out'].equal(expected) and sizes_of(model) == before
        assert all(value.isfinite().all() and value.any() for value in found.values())


@cases()
def test_forward_hooks_fire_on_every_inner_layer(case):
    model, fired = case.make(3), set()
    inner = {m for m in model.modules() if [*m.parameters(recurse=False)]}
    for module in inner:
        module.register_forward_hook(lambda module, *_: fired.add(module))
    run(model, batch(case))
    assert fired == inner


@cases()
@pytest.mark.parametrize(
    'weight_norm',
    [torch.nn.utils.weight_norm, parametrizations.weight_norm],
    ids=['hook', 'parametrization'],
)
@pytest.mark.filterwarnings('ignore:.*weight_norm. is deprecated')
def test_weight_norm_survives_two_backward_passes(case, weight_norm):
    """The module is new, since a weight that starts at zero would be divided by it."""
    model = case.make(3)
    inputs = calls(model, batch(case))[0]
    expected = model(*inputs)
    for module in [*model.modules()]:
        if isinstance(module, (MessagePassing, Linear)):
            weight_norm(module)
    for _ in range(2):
        found = results(model, *inputs)
        assert_close(found['out'], expected, atol=1e-5, rtol=1e-5)
        assert all(value.isfinite().all() for value in found.values())


@cases()
def test_bad_features_are_refused(case):
    model, data = case.make(3), batch(case)
    x = data.x
    for bad, message in [
        ((x, x), 'bipartite'),
        (None, 'NoneType'),
        (x[:, 0], 'unsqueeze'),
        (x[:, :2], 'in_channels=3'),
        (x.T, 'channels last'),
        (x[:-1], f'has {len(x) - 1}'),
        (x.long(), 'floating'),
        (x.cfloat(), 'view_as_real'),
        (x.double(), 'float64.*float32'),
    ]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=message):
            run(model, data, x=bad)
        assert_close(model.state_dict(), before, atol=0, rtol=0)


# It gives the same answer in each precision and on each device.


@cases()
def test_float32_agrees_with_float64(case):
    model = trained(case)
    for x, *rest in calls(model, batch(case)):
        found = results(model, x, *rest)
        expected = results(copy.deepcopy(model).double(), x.double(), *rest)
        assert found['out'].dtype == torch.float32
        assert expected['out'].dtype == torch.float64
        assert_near(found, expected)


@cases()
@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16], ids=str)
def test_autocast(case, dtype):
    model = trained(case)
    for x, *rest in calls(model, batch(case)):
        leaves = [x.requires_grad_(), *model.parameters()]
        with torch.autocast('cpu', torch.bfloat16):
            out = model(x.to(dtype), *rest).float()
        exact = model(x, *rest)
        assert_close(out, exact, atol=0.03, rtol=0.01)
        found, expected = (torch.autograd.grad(y.sum(), leaves) for y in (out, exact))
        assert all(grad.isfinite().all() for grad in found)
        # In a network, rounding may switch a ReLU, and with it a part of the gradient.
        if isinstance(model, MessagePassing):
            assert_close(found, expected, atol=0.05, rtol=0.05)


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')


@cases()
@pytest.mark.parametrize(
    'device',
    [StandIn, pytest.param(contextlib.nullcontext, marks=needs_cuda)],
    ids=['stand-in', 'cuda'],
)
def test_a_gpu_agrees_with_the_cpu(case, device):
    model, data = trained(case), batch(case)
    other = copy.deepcopy(model)
    expected = [results(model, *inputs) for inputs in calls(model, data)]
    S.basis_cache.clear()
    with device():
        other, data = other.to('cuda'), data.to('cuda')
        for inputs, on_cpu in zip(calls(other, data), expected):
            found = results(other, *inputs)
            assert all(value.device.type == 'cuda' for value in found.values())
            assert_near(found, on_cpu)


# It becomes a program, which takes other inputs than the one that it was made on.

OTHER_SIZES = [(9, 14), (30, 8, 11), (5, 6, 7, 20)]


def assert_works(program, model, inputs):
    """The program answers as the model does, and still checks a graph's basis."""
    assert_same(program, model, *inputs)
    named = dict(zip(signature(model.forward).parameters, inputs))
    if named.get('basis') and 'edge_weight' in named and layers_of(model)[0].spectral:
        named['edge_weight'] = 2 * named['edge_weight']
        with pytest.raises((ValueError, RuntimeError), match='stale'):
            results(program, *named.values())


@cases(lambda case: not case.takes_data)
@pytest.mark.slow
def test_script(case):
    model = trained(case)
    script = scripted(model)
    for sizes in [(30,), *OTHER_SIZES[:2]]:
        for inputs in calls(model, batch(case, sizes)):
            assert_works(script, model, inputs)


@cases()
@pytest.mark.slow
def test_compile_once_for_all_batches(case, backend='aot_eager'):
    model, whole = trained(case), not case.takes_data
    # torch ties together sizes that happen to be equal in the first call.
    for way, first in enumerate(calls(model, batch(case, range(10, 19)))):
        program = compiled(model, backend=backend, fullgraph=whole, dynamic=whole)
        assert_same(program, model, *first)
        with torch.compiler.set_stance('fail_on_recompile'):
            for sizes in OTHER_SIZES if whole else []:
                assert_works(program, model, calls(model, batch(case, sizes))[way])


@pytest.mark.skipif(not shutil.which('g++'), reason='needs a C++ compiler')
@pytest.mark.slow
def test_compile_with_the_default_backend():
    test_compile_once_for_all_batches(CASES['bruna net'], 'inductor')


@cases(lambda case: not case.takes_data)
@pytest.mark.slow
def test_no_graph_break_without_fullgraph(case):
    model, counter = trained(case), CompileCounterWithBackend('eager')
    program = compiled(model, backend=counter, fullgraph=False)
    assert_same(program, model, *calls(model, batch(case))[0])
    assert counter.frame_count == 1


def free_sizes(name, value):
    """Tells ``torch.export`` that the numbers of nodes, edges and graphs may change."""
    if isinstance(value, dict):
        return {key: free_sizes(key, tensor) for key, tensor in value.items()}
    return None if value is None else {int(name == 'edge_index'): torch.export.Dim.AUTO}


@cases(lambda case: not case.takes_data)
@pytest.mark.slow
def test_export(case):
    model = trained(case)
    examples, others = (calls(model, batch(case, sizes)) for sizes in OTHER_SIZES[:2])
    for example, other in zip(examples, others):
        free = tuple(map(free_sizes, signature(model.forward).parameters, example))
        program = torch.export.export(model, example, dynamic_shapes=free).module()
        assert_close(program(*other), model(*other))
        assert_works(program, model, other)


@cases(lambda case: not case.pooled or case.make(3).local)  # One pooled case is enough.
@pytest.mark.parametrize('dynamo', [False, True], ids=['torchscript', 'dynamo'])
@pytest.mark.slow
@pytest.mark.filterwarnings('ignore::torch.jit.TracerWarning')
def test_onnx(case, dynamo, tmp_path):
    model = trained(case)
    x, *rest = calls(model, batch(case, (40, 20)))[0]
    fixed, other = Calls(lambda x, model: model(x, *rest), model), torch.randn_like(x)
    program = in_onnx_runtime(fixed, (x,), dynamo, tmp_path)
    assert_close(program(other), fixed(other), atol=1e-4, rtol=1e-4)


@cases(lambda case: case.takes_data)
@pytest.mark.slow
def test_export_on_a_fixed_mesh(case):
    model = trained(case)
    x, data = calls(model, batch(case))[0]
    fixed, other = Calls(lambda x, model: model(x, data), model), torch.randn_like(x)
    program = torch.export.export(fixed, (x,))
    assert not any('spectral' in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(other), fixed(other), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match='cannot be scripted'):
        scripted(fixed)
