"""The peer of the field network's step computes what the network does."""

import pytest
import torch
from torch_geometric.data import Batch

pytest.importorskip('skfem')

from benchmarks.field_step import __main__ as step
from benchmarks.field_step import bare
from torch_geometric_spectral import AddMeshEigenbasis, SpectralUNet


@pytest.mark.parametrize('options', step.NETWORKS.values(), ids=list(step.NETWORKS))
def test_the_bare_products_give_the_output_and_the_gradients(options):
    meshes = [
        AddMeshEigenbasis(12, dtype=torch.float64)(mesh.clone())
        for mesh in step.data_set((0.1, 0.08, 0.09), 1)
    ]
    for mesh in meshes:
        mesh.x, mesh.y = mesh.x.double(), mesh.y.double()
    net = SpectralUNet(step.INPUTS, 8, step.OUTPUTS, num_layers=2, **options).double()
    for parameter in net.parameters():  # New weights would hide some terms.
        parameter.data += 0.1 * torch.randn_like(parameter)
    batch, tables = (
        Batch.from_data_list(meshes),
        [bare.tables_of(net, m) for m in meshes],
    )
    padded = bare.prepare(meshes, tables)
    out = bare.forward(net, padded.x, padded.tables)[padded.kept[..., 0] > 0]
    torch.testing.assert_close(out, net(batch.x, batch))

    def gradients(take_step, argument):
        net.zero_grad()
        take_step(net, argument)
        return [parameter.grad for parameter in net.parameters()]

    expected = gradients(step.our_step, batch)
    alone = [bare.prepare([mesh], [own]) for mesh, own in zip(meshes, tables)]
    for groups in ([padded], alone):
        torch.testing.assert_close(gradients(step.bare_step, groups), expected)
