"""The tutorial and the benchmark of learned fields."""

from pathlib import Path

import matplotlib
import meshio
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import ChebConv

from tests.pages import blocks, run
from torch_geometric_spectral import cell_gradients

matplotlib.use('Agg')


@pytest.mark.slow
def test_the_tutorial():
    skfem = pytest.importorskip('skfem')
    from examples import pulled_plates

    pulled_plates.main(Path('plates'))
    names = run('docs/tutorials/fields.md')
    trivial, guess, ours = (errors.tolist() for errors in names['results'].values())
    assert trivial == pytest.approx([0.71, 1], abs=0.01)
    assert guess == pytest.approx([0.15, 0.39], abs=0.01)
    assert ours[0] < 0.03 and ours[1] < 0.16

    plate, prediction = names['plate'], names['prediction']
    written = meshio.read('prediction.vtu')
    assert np.array_equal(written.point_data['displacement'][:, :2], prediction)
    assert np.array_equal(written.cell_data['predicted_stress'][0], names['predicted'])

    def simulated_energy(growth):
        grown = plate.clone().update({'pos': plate.pos + growth * names['motion']})
        cells = skfem.MeshTri(grown.pos.T.double().numpy(), grown.face.numpy())
        known = plate.held.numpy(), plate.prescribed.double().numpy()
        displacement = pulled_plates.pull(cells, *known, plate.poisson[0].item())
        displacement = torch.tensor(displacement).float()
        return names['energy'](displacement, grown).item()

    derivative = (simulated_energy(0.01) - simulated_energy(-0.01)) / 0.02
    assert derivative == pytest.approx(-0.28, abs=0.01)
    assert names['derivative'].item() == pytest.approx(derivative, rel=0.06)

    exported = torch.export.load('plate.pt2').module()(torch.tensor(1.0), plate.poisson)
    torch.testing.assert_close(exported, prediction)

    first, last = names['runs'][50:, 0], names['last']
    assert (first - last).norm() / last.norm() == pytest.approx(0.96, abs=0.01)
    assert names['rollout_error'] < 0.06


def test_the_tutorials_stress_is_in_balance_on_a_simulated_plate():
    pytest.importorskip('skfem')
    from examples import pulled_plates

    pulled_plates.main(Path('plates'), count=1)
    names = {}
    for block in blocks('docs/tutorials/fields.md')[:3]:
        exec(block, names)
    (plate,) = names['plates']
    # The solution makes the energy stationary, so no force acts on a free vertex.
    displacement = plate.y.clone().requires_grad_()
    area = torch.det(plate.pos[plate.face.T].diff(dim=1)).abs() / 2
    work = names['stress'](plate.y, plate) * cell_gradients(displacement, plate)
    (force,) = torch.autograd.grad(work.sum(dim=(1, 2)) @ area, displacement)
    assert force[~plate.held].abs().max() < 1e-4 * force[plate.held].abs().max()


def test_the_benchmarks_solver():
    skfem = pytest.importorskip('skfem')
    from benchmarks.fields.tasks import poisson

    cube = skfem.MeshTet().refined(3)
    pos, tetra = torch.tensor(cube.p.T), torch.tensor(cube.t)
    z = pos[None, :, 2]
    u = poisson(Data(pos=pos, tetra=tetra, fixed=z[0] == 0), 1 + z, torch.ones_like(z))
    torch.testing.assert_close(u, (2 * z.log1p() - z).float(), atol=0.01, rtol=0)


@pytest.fixture
def plates():
    return pytest.importorskip('benchmarks.fields.plates', exc_type=ImportError)


def plate_mesh(plates, seed):
    cells = plates.triangulate(plates.random_holes(np.random.default_rng(seed)), 0.1)
    return Data(pos=torch.tensor(cells.p.T).float(), face=torch.tensor(cells.t).long())


def test_a_pulled_plate_agrees_with_scikit_fems_own_elasticity(plates):
    import skfem
    from skfem.models.elasticity import lame_parameters, linear_elasticity

    cells = plates.triangulate(np.array([[0.4, 0.6, 0.15]]), 0.1)
    basis = skfem.Basis(cells, skfem.ElementVector(skfem.ElementTriP2()))
    matrix = linear_elasticity(*lame_parameters(1, 0.3)).assemble(basis)
    right = basis.boundary(cells.facets_satisfying(lambda x: x[0] == 1))
    load = skfem.LinearForm(lambda v, _: v[0]).assemble(right)
    u = skfem.solve(
        *skfem.condense(matrix, load, D=basis.get_dofs(lambda x: x[0] == 0))
    )
    displacement, _ = plates.Plate(cells).pull()
    np.testing.assert_allclose(displacement, u[basis.nodal_dofs].T, atol=1e-9)


def test_stress_and_plume_on_a_plate_without_holes(plates):
    import skfem

    cells = skfem.MeshTri().refined(4)
    plate, x = plates.Plate(cells), cells.p[0]
    # At a pulled corner, the stresses along the axes are 1, 0 and Poisson's ratio.
    corners = (x == 1) & (cells.p[1] % 1 == 0)
    np.testing.assert_allclose(plate.pull()[1][corners], 0.79**0.5, rtol=1e-3)
    exact = x - (np.exp(30 * (x - 1)) - np.exp(-30)) / 30
    np.testing.assert_allclose(
        plate.carry(np.ones(plate.basis.N))[:, 0], exact, atol=2e-3
    )


def test_the_chebyshev_peer_is_chebconv_with_the_meshs_weights(plates):
    import skfem
    from skfem.models.poisson import laplace
    from torch_geometric.utils import from_scipy_sparse_matrix

    from benchmarks.fields.peers import Cheb

    cells = skfem.MeshTri.init_tensor([0, 0.1, 0.5, 1], [0, 0.3, 0.4, 1])
    mesh = Data(pos=torch.tensor(cells.p.T).float(), face=torch.tensor(cells.t).long())
    matrix = laplace.assemble(skfem.Basis(cells, skfem.ElementTriP1()))
    edges, weight = from_scipy_sparse_matrix(-matrix)
    peer, h = Cheb(1, 1, width=3, layers=1, hops=4), torch.randn(16, 3)
    conv = ChebConv(3, 3, 4, 'rw', bias=False, flow='target_to_source')
    for lin, block in zip(conv.lins, peer.weights[0]):
        lin.weight.data = block.data.T
    expected = h + conv(h, edges, weight.float(), lambda_max=torch.tensor(2.0))
    torch.testing.assert_close(peer.mix(0, h, peer.prepare([mesh])), expected)


@pytest.mark.parametrize('name', ['Transolver', 'MeshGraphNets', 'ChebConv', 'GCNConv'])
def test_a_peer_answers_the_same_in_either_kind_of_batch(plates, name):
    from benchmarks.fields.plan import MODELS, STARTS

    torch.manual_seed(0)
    model = MODELS[name](3, 2, **STARTS[name])
    mesh = plate_mesh(plates, 0)
    other = Data(pos=mesh.pos[mesh.face[:, 0]], face=torch.arange(3)[:, None])
    x, few = torch.randn(2, mesh.num_nodes, 3), torch.randn(3, 3)
    on_one_mesh = model(x, model.prepare([mesh]))
    on_shapes = model(torch.cat([few, *x]), model.prepare([other, mesh, mesh]))
    # MeshGraphNets measures lengths against the mean of the batch.
    atol = 2e-3 if name == 'MeshGraphNets' else 1e-4
    if name == 'Transolver':  # The small mesh is the one that is padded.
        alone = model(few, model.prepare([other]))
        torch.testing.assert_close(on_shapes[:3], alone, atol=atol, rtol=0)
    torch.testing.assert_close(
        on_shapes[3:], on_one_mesh.flatten(0, 1), atol=atol, rtol=0
    )


def test_the_weighted_peer_is_the_plain_one_where_the_coefficient_is_constant():
    skfem = pytest.importorskip('skfem')
    from benchmarks.fields.peers import Cheb
    from benchmarks.fields.weighted import WeightedCheb

    cells = skfem.MeshTri.init_tensor([0, 0.1, 0.5, 1], [0, 0.3, 0.4, 1])
    mesh = Data(pos=torch.tensor(cells.p.T).float(), face=torch.tensor(cells.t).long())
    mesh.fixed = torch.zeros(16, dtype=torch.bool)
    torch.manual_seed(0)
    weighted, plain = WeightedCheb(2, 1, 3, 1, 4, 3, gain=1), Cheb(2, 1, 3, 1, 5)
    weighted.downs[0].weight.data = weighted.ups[0].weight.data = torch.eye(3)
    plain.load_state_dict(weighted.state_dict(), strict=False)
    x = torch.randn(2, 16, 2)
    x[0, :, 0] = 0.7
    out, expected = (model(x, model.prepare([mesh])) for model in (weighted, plain))
    torch.testing.assert_close(out[0], expected[0])
    assert (out[1] - expected[1]).abs().max() > 1e-3
