import pytest
import torch

from tests.pages import run


def test_the_page():
    names = run('docs/derivatives.md')
    torch.testing.assert_close(names['temperature'], 20 + 40 * names['pos'][:, :1])
    assert (names['flux'] - torch.tensor([-40, 0])).abs().max() < 1e-3
    wider, narrower = (names['peak'](torch.tensor(w)).item() for w in (1.105, 1.095))
    expected = (wider - narrower) / 0.01
    assert names['derivative'].item() == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_the_example_lowers_the_simulated_peak(capsys):
    pytest.importorskip('skfem')
    from examples import shape_optimisation

    before, after = shape_optimisation.main(count=12, epochs=30, steps=10)
    assert after < 0.85 * before
    out, err = capsys.readouterr()
    assert 'scikit-fem finds' in out and err == ''
