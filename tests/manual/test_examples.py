import pytest
import torch

from examples import demo, gps_encodings, graph_classification, mesh_unet
from tests import graphs as G

pytestmark = pytest.mark.slow


def test_demo(capsys):
    accuracy = demo.main(epochs=4)
    assert accuracy['SpectralBrunaConv'] > 0.85
    assert min(accuracy.values()) > 0.65
    out, err = capsys.readouterr()
    assert 'Test accuracy' in out and err == ''


def test_gps_encodings():
    assert gps_encodings.main(encodings=True) > 0.9
    assert gps_encodings.main(encodings=False, epochs=2) == 0.25


def test_graph_classification(tmp_path):
    graphs = [shape(n) for n in range(6, 26) for shape in (G.ring, G.star)]
    for i, data in enumerate(graphs):
        data.x, data.y = torch.ones(data.num_nodes, 1), torch.tensor([i % 2])
    dataset = G.Stored(tmp_path, graphs, graph_classification.transform)
    assert graph_classification.main(dataset, epochs=20) > 0.8


def test_mesh_unet():
    assert mesh_unet.main(steps=30) < 0.5
