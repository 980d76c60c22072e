"""One graph over three ranks on loopback. One launch runs every case."""

import datetime
import multiprocessing
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.func import jvp
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import subgraph

from tests import graphs as G
from tests import meshes as M
from tests.layers import LAYERS, layer, randomised
from tests.standin import StandIn
from torch_geometric_spectral import (
    AddLaplacianEigenbasis,
    SpatioSpectralNet,
    SpectralBrunaConv,
    SurfaceConv,
    SurfaceNet,
    basis_cache,
    basis_view,
    distributed_eigenbasis,
    laplacian_eigenbasis,
    load_basis_view,
    spectral_filter,
    spectral_kernel,
    to_spectrum,
)
from torch_geometric_spectral.parts import eigenbasis, laplacian
from torch_geometric_spectral.parts.messages import to_wire

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != 'linux', reason="names Linux's loopback"),
]
RANKS, N, K = 3, 60, 8
SCATTERED = torch.randperm(N, generator=torch.Generator().manual_seed(0))
SPLITS = {
    'uneven': SCATTERED.split([5, 41, 14]),
    'empty': SCATTERED.split([25, 0, 35]),
    'one spans': torch.arange(N).split([20, 20, 20]),
    'none spans': torch.arange(N).split([5, 35, 20]),
}
EDGE_KEYS = 'edge_weight', 'edge_attr'
CASES = []


def problem(folder=None):
    data = G.union(G.path(5), G.lattice(5, 7), G.path(1), G.ring(9), G.tree(10))
    data = AddLaplacianEigenbasis(K, cache_dir=folder, dtype=torch.float64)(data)
    generator = torch.Generator().manual_seed(0)
    data.x = torch.randn(N, 3, generator=generator, dtype=torch.float64)
    return data


def own_edges(data, nodes):
    return data.edge_index[:, torch.isin(data.edge_index[1], nodes)]


def results(model, x, *arguments, **options):
    """The output, and the gradients of the input and of the parameters."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    (out := model(x, *arguments, **options)).sin().sum().backward()
    return out, x.grad, [p.grad.clone() for p in model.parameters()]


def assert_equals_one_process(model, data, nodes, view, wrap=None, end=1, basis=None):
    def run(model, x, kept, basis):
        given = {key: data[key][kept] for key in EDGE_KEYS if key in data}
        return results(model, x, data.edge_index[:, kept], basis=basis, **given)

    out, grad, grads = run(model, data.x, slice(None), basis or data.eigenbasis)
    kept = torch.isin(data.edge_index[end], nodes)
    ours = run(
        model if wrap is None else wrap(model), data.x[..., nodes, :], kept, view
    )
    for part in ours[2]:
        dist.all_reduce(part)  # Under DDP, each rank holds the mean.
    assert_close(ours, (out[..., nodes, :], grad[..., nodes, :], grads))


def case(function):
    CASES.append(function)
    return function


def view_of(data, split='uneven'):
    nodes = SPLITS[split][dist.get_rank()]
    return nodes, basis_view(data.eigenbasis, nodes, dist.group.WORLD)


@case
def outputs_and_gradients(data, folder):
    for split in SPLITS:
        for name in LAYERS:
            assert_equals_one_process(layer(name), data, *view_of(data, split))


def tangle():
    """Directed edges with weights and features, and loops and repeats among them."""
    torch.manual_seed(0)
    ends = torch.cat([torch.randint(N - 2, (2, 90)), torch.tensor([[3, 9], [3, 9]])], 1)
    data = Data(torch.randn(2, N, 3).double(), torch.cat([ends, ends[:, :5]], 1))
    data.edge_weight = torch.rand(97).double().index_fill(0, torch.tensor(20), 0)
    data.edge_attr, data.num_nodes = torch.randn(97, 2).double(), N
    return AddLaplacianEigenbasis(K, symmetrize=True, dtype=torch.float64)(data)


@case
def every_option_of_the_local_terms(data, folder):
    data = tangle()
    for options in [
        {'hops': 3, 'improved': True},
        {'flow': 'target_to_source', 'hops': 1},
        {'bidirectional': True},
        {'normalize': False, 'spectral': False},
        {'add_self_loops': False},
    ]:
        conv = layer('spatio', edge_dim=2, **options)
        for split, end in [('uneven', 1), ('empty', 0)]:
            assert_equals_one_process(conv, data, *view_of(data, split), end=end)
    del data.edge_attr
    conv = layer('bruna, local', flow='target_to_source')
    conv.register_message_forward_hook(lambda *_: None)  # Which rules out the matrix.
    assert_equals_one_process(conv, data, *view_of(data))


@case
def a_batch_of_graphs(data, folder):
    graphs = [G.ring(25), G.lattice(5, 7)]
    transform = AddLaplacianEigenbasis(K, dtype=torch.float64)
    batch = Batch.from_data_list([*map(transform, graphs)])
    batch.x = data.x
    assert_equals_one_process(layer('spatio'), batch, *view_of(batch))


@case
def one_rank_forgets_its_halo(data, folder):
    for _ in range(2):
        assert_equals_one_process(layer('spatio'), data, *view_of(data))
        if dist.get_rank() == 1:
            basis_cache.clear()


@case
def a_dropped_cut_and_another_graph(data, folder):
    nodes, view = view_of(data)
    other = AddLaplacianEigenbasis(K, dtype=torch.float64)(G.ring(N))
    x, edges = data.x[nodes], own_edges(data, nodes)
    by_row, _ = subgraph(nodes, data.edge_index, relabel_nodes=True, num_nodes=N)
    for name in ('bruna', 'bruna, local', 'spatio'):
        for given, basis, message in [
            (subgraph(nodes, edges, num_nodes=N)[0], view, 'do not add up'),
            (edges[:, int(dist.get_rank() == 2) :], view, 'do not add up'),
            (edges, view_of(other)[1], 'another graph'),
            (data.edge_index, view, "lead into another rank's"),
        ]:
            with pytest.raises(ValueError, match=message):
                layer(name)(x, given, basis=basis)
    with pytest.raises(ValueError, match='ids in the whole graph'):
        layer('spatio')(x, by_row, basis=view)
    conv = layer('bruna')
    assert_close(conv(x, by_row, basis=view), conv(x, None, basis=view))


@case
def edge_dropout_and_learned_weights(data, folder):
    (nodes, view), group = view_of(data), dist.group.WORLD
    dropped = data.edge_subgraph(torch.arange(data.num_edges) % 3 > 0)
    conv, basis = layer('spatio'), basis_view(data.eigenbasis)
    for unchecked in (
        basis_view(view, edge_dropout=True),
        basis_view(data.eigenbasis, nodes, group, edge_dropout=True),
        load_basis_view(folder, nodes, group, edge_dropout=True),
    ):
        assert_equals_one_process(conv, dropped, nodes, unchecked, basis=basis)

    weight = torch.linspace(1, 2, data.num_edges).double().requires_grad_()
    kept, x = torch.isin(data.edge_index[1], nodes), data.x[nodes]
    with pytest.raises(ValueError, match='no gradient reaches'):
        conv(x, data.edge_index[:, kept], weight[kept], view)
    grads = [
        torch.autograd.grad(out.sin().sum(), weight)[0][kept]
        for out in (
            conv(x, data.edge_index[:, kept], weight[kept], unchecked),
            conv(data.x, data.edge_index, weight, basis),
        )
    ]
    assert_close(*grads)


@case
def norms_over_nodes_are_refused(data, folder):
    nodes, view = view_of(data)
    for norm in ('batch_norm', 'layer_norm', 'graph_norm'):
        model = SpatioSpectralNet(3, 4, 2, k=K, norm=norm).double()
        with pytest.raises(ValueError, match="only one rank's nodes"):
            model(data.x[nodes], own_edges(data, nodes), basis=view)


@case
def forward_mode(data, folder):
    (nodes, view), conv, x = view_of(data), layer('spatio'), data.x
    edges = own_edges(data, nodes)
    ours = jvp(lambda x: conv(x, edges, basis=view), (x[nodes],), (x[nodes].cos(),))
    whole = conv(x.cos(), data.edge_index, basis=data.eigenbasis) - conv.bias
    assert_close(ours[1], whole[nodes])


@case
def data_parallel_from_disk(data, folder):
    norm = {'norm': 'layer_norm', 'norm_kwargs': {'mode': 'node'}}
    model = randomised(SpatioSpectralNet(3, 4, 3, k=K, **norm)).double()

    def wrap(model):
        return DistributedDataParallel(model, bucket_cap_mb=1e-5)

    nodes = SPLITS['empty'][dist.get_rank()]
    view = load_basis_view(folder, nodes, dist.group.WORLD)
    assert_equals_one_process(model, data, nodes, view, wrap)


@case
def compiled_and_scripted(data, folder):
    def wrap(conv):
        if dist.get_rank() > 0:
            return torch.jit.script(conv)
        return torch.compile(conv, backend='aot_eager', fullgraph=True)

    assert_equals_one_process(layer('bruna, local'), data, *view_of(data), wrap)
    conv = layer('spatio', bidirectional=True, edge_dim=2)
    assert_equals_one_process(conv, data := tangle(), *view_of(data), torch.jit.script)


@case
def one_all_reduce_each_way_of_what_is_shared(data, folder):
    for split, sizes in [('one spans', [(6, 3)] * 2), ('none spans', [])]:
        nodes, view = view_of(data, split)
        with mock.patch.object(dist, 'all_reduce', wraps=dist.all_reduce) as spy:
            results(layer('bruna'), data.x[nodes], None, basis=view)
        assert [call.args[0].shape for call in spy.call_args_list] == sizes


@case
def fourier_functions(data, folder):
    for split in ('uneven', 'empty'):
        (nodes, view), x = view_of(data, split), torch.stack([data.x, -data.x])
        whole = spectral_filter(x, data.eigenbasis, torch.cos)
        assert_close(spectral_filter(x[:, nodes], view, torch.cos), whole[:, nodes])
        whole = to_spectrum(x, data.eigenbasis)
        assert_close(to_spectrum(x[:, nodes], view), whole[:, view['origin']])


@case
def a_mesh(data, folder):
    basis, nodes = M.basis(M.blob(N)), SPLITS['empty'][dist.get_rank()]
    conv = randomised(SurfaceConv(3, 4, k=16)).to(basis['vectors'].dtype)
    x, view = data.x.to(conv.weight), basis_view(basis, nodes, dist.group.WORLD)
    assert_close(conv(x[nodes], view), conv(x, basis)[nodes], atol=1e-4, rtol=1e-4)


@case
def what_needs_the_other_ranks_nodes(data, folder):
    mesh, (nodes, view) = M.blob(N), view_of(data)
    row, col = own_edges(data, nodes)[:, :2]
    with pytest.raises(ValueError, match="only this rank's.*load_basis_view"):
        spectral_kernel(view, torch.cos, row, col)
    scored, places = torch.stack([row, col]).unique(return_inverse=True)
    assert_close(
        spectral_kernel(load_basis_view(folder, scored), torch.cos, *places),
        spectral_kernel(data.eigenbasis, torch.cos, row, col),
    )

    basis, net = (
        M.basis(mesh),
        SurfaceNet(3, 4, 1, k=16).to(M.basis(mesh)['mass'].dtype),
    )
    x, view = data.x.to(basis['mass']), basis_view(basis, nodes, dist.group.WORLD)
    batch = torch.zeros(N, dtype=torch.long)
    for model in (net, torch.jit.script(net)):
        for given in ({'batch': batch[nodes]}, {'face': mesh.face % len(nodes)}):
            with pytest.raises((ValueError, torch.jit.Error), match='weighted by'):
                model(x[nodes], view, **given)
    total = view['mass'] @ net(x[nodes], view).detach() / basis['mass'].sum()
    dist.all_reduce(total)
    assert_close(total, net(x, basis, batch)[0], atol=1e-4, rtol=1e-4)


@case
def values_on_fixed_vertices(data, folder):
    mesh, nodes = M.blob(N), SPLITS['empty'][dist.get_rank()]
    mesh.wall = mesh.pos[:, 2] > 0.8
    basis = M.basis(
        mesh, K, dirichlet='wall', dtype=torch.float64, cache_dir=folder / 'a'
    )
    torch.manual_seed(0)
    net, view = (
        SurfaceNet(3, 4, 1, k=K).double(),
        basis_view(basis, nodes, dist.group.WORLD),
    )
    out, grad, _ = results(net, data.x, basis)
    assert_close(results(net, data.x[nodes], view)[:2], (out[nodes], grad[nodes]))
    with pytest.raises(ValueError, match="'x' is on meta"):
        net(data.x[nodes].to('meta' if dist.get_rank() == 0 else 'cpu'), view)


@case
def features_on_another_device_on_one_rank(data, folder):
    (nodes, view), device = view_of(data), 'meta' if dist.get_rank() == 1 else 'cpu'
    edges, x = own_edges(data, nodes), data.x[nodes].to(device)
    for name, given in [('bruna', None), ('bruna, local', edges), ('spatio', edges)]:
        with pytest.raises(ValueError, match="'x' (is|are) on meta"):
            layer(name)(x, given, basis=view)
    weight = torch.ones(edges.size(1), device=device)
    with pytest.raises(ValueError, match='weights.* are on meta'):
        layer('spatio')(data.x[nodes], edges, weight, view)
    with pytest.raises(ValueError, match="'x' is on meta"):
        SurfaceNet(3, 4, 1, k=K, gradients=False).double()(x, view)
    narrowing = SpectralBrunaConv(3, 1, K, separable=True).double()
    with pytest.raises(ValueError, match="'x' is on meta"):
        narrowing(x, None, basis=view)


@case
def a_group_of_some_ranks(data, folder):
    group, nodes = dist.new_group([0, 2]), SPLITS['empty'][dist.get_rank()]
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match='that this rank is in'):
            basis_view(data.eigenbasis, nodes, group)
        return
    conv, view = layer('bruna'), basis_view(data.eigenbasis, nodes, group)
    whole = conv(data.x, data.edge_index, basis=data.eigenbasis)
    assert_close(conv(data.x[nodes], None, basis=view), whole[nodes])
    dist.destroy_process_group(group)
    del group
    with pytest.raises(ValueError, match='has ended'):
        conv(data.x[nodes], None, basis=view)


@case
def ranks_that_disagree(data, folder):
    basis, nodes = data.eigenbasis, SPLITS['uneven'][dist.get_rank()]
    others = [
        {**basis, 'vectors': -basis['vectors']},
        AddLaplacianEigenbasis(K + 1)(G.ring(N + 1)).eigenbasis,
    ]
    for other in others:
        with pytest.raises(ValueError, match=r'disagree.*ranks \[1\]'):
            basis_view(
                other if dist.get_rank() == 1 else basis, nodes, dist.group.WORLD
            )


@case
def bad_rows_on_one_rank(data, folder):
    split = SPLITS['uneven']
    for rows, message in [
        (split[2][1:], 'partition.*list 59'),
        (torch.cat([split[2][1:], split[0][:1]]), 'partition.*list 60'),
        (split[2] + N, 'the basis has 60 nodes'),
        (None, 'must name the rows'),
    ]:
        nodes = (*split[:2], rows)[dist.get_rank()]
        with pytest.raises(ValueError, match=message):
            basis_view(data.eigenbasis, nodes, dist.group.WORLD)
    path = folder / 'missing' if dist.get_rank() == 2 else folder
    with pytest.raises(ValueError, match='holds 0 stored bases'):
        load_basis_view(path, split[dist.get_rank()], dist.group.WORLD)


@case
def a_bad_call_on_one_rank(data, folder):
    (nodes, view), bad = view_of(data), dist.get_rank() == 0
    x, edges = data.x[nodes], own_edges(data, nodes)
    for name in ('bruna, local', 'spatio'):
        with pytest.raises(ValueError, match='holds node ids'):
            layer(name)(x, edges + N * bad, basis=view)
        with pytest.raises(ValueError, match="view has 5 nodes, but 'x' has 60"):
            layer(name)(data.x if bad else x, edges, basis=view)
    with pytest.raises(ValueError, match="view has 5 nodes, but 'x' has 60"):
        to_spectrum(data.x if bad else x, view)
    out = layer('bruna')(x * torch.nan if bad else x, edges, basis=view)
    assert out.isnan().any()  # Which is no error.


def projectors(basis, rows):
    """The heat filter's matrix on a few signals, which no sign or rotation changes."""
    x = torch.arange(3000.0).double()[rows, None].mul(torch.arange(1, 4)).sin()
    return spectral_filter(x, basis, lambda values: torch.exp(-values))


def large_problem():
    """Two components that the ranks solve together, and small ones, all shuffled."""
    torch.manual_seed(0)
    parts = G.lattice(34, 34), G.random_graph(1100, 6000), G.ring(9), G.graph([], [], 3)
    data = G.union(*parts, *(G.path(2 + i) for i in range(12)))
    ends = data.edge_index  # The lattice keeps its ties.
    data.edge_weight = 2.5 + (ends.sum(0) % 3 * (ends[0] >= 34 * 34)).double()
    data.edge_index = torch.randperm(data.num_nodes)[ends]
    return data, torch.randperm(data.num_nodes)


def solve_over_ranks(data, nodes, **options):
    kept = torch.isin(data.edge_index[1], nodes)
    given = data.edge_index[:, kept], nodes, dist.group.WORLD, data.edge_weight[kept]
    return distributed_eigenbasis(*given, **{'k': K} | options)


@case
def the_solve(data, folder):
    data, order = large_problem()
    n, double = data.num_nodes, {'dtype': torch.float64}
    for sizes, options in [
        ([700, 0, n - 700], double),
        ([5, n - 905, 900], double | {'normalization': None}),
        ([800, 800, n - 1600], double | {'regularization': 2.0, 'symmetrize': True}),
        ([800, 800, n - 1600], {}),
    ]:
        nodes = order.split(sizes)[dist.get_rank()]
        view = solve_over_ranks(data, nodes, **options)
        basis = laplacian_eigenbasis(*G.edges(data), n, K, **options)
        expected = basis_view(basis, nodes, dist.group.WORLD)
        close = {'rtol': 0, 'atol': 1e-6 if 'dtype' in options else 1e-3}
        assert_close(projectors(view, nodes), projectors(expected, nodes), **close)
        assert_close(view | {'vectors': 0}, expected | {'vectors': 0}, **close)
        is_checked = options == double and dist.get_rank() == 0
        for members, values, _, _ in G.reference(data, K) if is_checked else []:
            for row in torch.isin(nodes, torch.from_numpy(members)).nonzero()[:1, 0]:
                found = view['values'][view['component'][row], : len(values)]
                assert_close(found, torch.from_numpy(values))
    kept, conv = torch.isin(data.edge_index[1], nodes), layer('spatio')
    x = torch.randn(n, 3).double()
    out = conv(x[nodes], data.edge_index[:, kept], data.edge_weight[kept], view)
    assert_close(out, conv(x, *G.edges(data), basis)[nodes], **close)


@case
def the_solve_on_directed_edges_and_on_none(data, folder):
    data, nodes = tangle(), SPLITS['empty'][dist.get_rank()]
    view = solve_over_ranks(data, nodes, symmetrize=True, dtype=torch.float64)
    assert_equals_one_process(layer('spatio', edge_dim=2), data, nodes, view)
    view = distributed_eigenbasis(data.edge_index[:, :0], nodes, dist.group.WORLD, k=2)
    assert view['origin'].equal(nodes.sort().values) and view['count'].eq(1).all()


@case
def bad_input_to_the_solve(data, folder):
    data, bad = tangle(), dist.get_rank() == 2
    nodes = SPLITS['uneven'][dist.get_rank()]
    for rows, options, message in [
        (nodes, {}, 'graph is directed'),
        (nodes, {'k': K + bad}, 'different options'),
        (nodes, {'k': -1 if bad else K}, "'k' must be"),
        (nodes + bad, {}, 'must partition'),
        (nodes, {'symmetrize': True, 'regularization': 1e8}, 'swamps the degrees'),
    ]:
        with pytest.raises(ValueError, match=message):
            solve_over_ranks(data, rows, **options)


@case
def stored_parts(data, folder):
    data, nodes = tangle(), SPLITS['uneven'][dist.get_rank()]
    own = folder.parent / f'parts of {dist.get_rank()}'

    def solves():
        with mock.patch.object(eigenbasis, '_solve', wraps=eigenbasis._solve) as spy:
            view = solve_over_ranks(data, nodes, symmetrize=True, cache_dir=own)
        assert G.same(view, solve_over_ranks(data, nodes, symmetrize=True))
        return spy.call_count

    assert [solves(), solves()] == [1, 0]
    (file,) = own.glob('*/*.safetensors')
    earlier = file.read_bytes()
    for content in (earlier[:-1], earlier):  # A damaged part, and a stale one.
        if dist.get_rank() == 1:
            file.write_bytes(content)
        assert [solves(), solves()] == [1, 0]


def a_rank_dies(folder):
    """In a product of a solve. What was stored before stays whole."""
    data, order = large_problem()
    nodes = order.tensor_split(RANKS)[dist.get_rank()]
    solve_over_ranks(data, nodes, k=2, cache_dir=folder)
    dist.barrier()
    stored = {file: file.read_bytes() for file in folder.rglob('*.safetensors')}
    dist.barrier()
    if dist.get_rank() == 1:
        laplacian._Product.add_product = lambda *_: os._exit(0)
    with pytest.raises(RuntimeError):
        solve_over_ranks(data, nodes, cache_dir=folder)
    assert stored == {f: f.read_bytes() for f in folder.rglob('*') if f.is_file()}


def worker(rank, folder):
    os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group('gloo', f'file://{folder}/store', timeout, RANKS, rank)
    data = problem(folder / 'cache')
    for function in CASES:
        function(data, folder / 'cache')
        dist.barrier()
        (folder / f'{function.__name__}.{rank}').touch()
    a_rank_dies(folder / 'cache')
    (folder / f'survivor {rank}').touch()
    os._exit(0)  # A broken group cannot be closed.


@pytest.mark.parametrize(
    'config, from_host, from_gpu',
    [
        ('cuda:nccl', 'cuda', 'cuda'),  # Also from 'nccl', and from no back end at all.
        ('cpu:gloo,cuda:nccl', 'cpu', 'cuda'),
        ('cpu:gloo,cuda:gloo', 'cpu', 'cpu'),
    ],
)
def test_tensors_go_where_the_back_end_can_send_them(config, from_host, from_gpu):
    with StandIn(), mock.patch.object(dist, 'get_backend_config', return_value=config):
        sent = [to_wire(torch.ones(2, device=d), None) for d in ('cpu', 'cuda')]
        assert [tensor.device.type for tensor in sent] == [from_host, from_gpu]


def test_every_case(tmp_path):
    multiprocessing.set_forkserver_preload(['torch_geometric_spectral'])
    torch.multiprocessing.start_processes(
        worker, (tmp_path,), RANKS, start_method='forkserver'
    )
    assert len(list(tmp_path.glob('*.[0-9]'))) == RANKS * len(CASES)
    assert len(list(tmp_path.glob('survivor *'))) == RANKS - 1
