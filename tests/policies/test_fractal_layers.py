import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.policies.fractal.layers import SHARING, Fractal, Funnel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_three_levels_written_out():
    net, x = Fractal(2, 3), torch.rand(3, 2, 5, 4)
    a, b1, b2, c1, c2, c3, c4 = (lambda x, layer=layer: layer(x).relu() for layer in net.layers.values())
    middle = (b1(x) + c2(c1(x))) / 2
    torch.testing.assert_close(net(x), (a(x) + (b2(middle) + c4(c3(middle))) / 2) / 2)
    torch.testing.assert_close(net.column(x, 4), c4(c3(c2(c1(x)))))
    paths = torch.tensor([[1, 0.5, 0.5], [0, 1, 0], [0, 0.5, 1]])
    torch.testing.assert_close(net(x, paths), torch.stack([a(x)[0], c4(c3(b1(x)))[1], b2(middle)[2]]))


@pytest.mark.parametrize(("sharing", "layers"), [("none", 15), ("along", 4), ("across", 8), ("both", 1)])
def test_sharing_sets_the_number_of_distinct_layers_and_all_are_used(sharing, layers):
    net = Fractal(2, 4, sharing)
    net(torch.rand(1, 2, 3, 3)).sum().backward()
    assert sum(weights.grad is not None for weights in net.parameters()) == 2 * layers == 2 * len(net.layers)


def test_a_global_path_is_one_column_and_each_is_as_likely():
    net, x = Fractal(4, 3), torch.rand(1, 4, 3, 3)
    paths, counts = net.draw_paths(6000, 0.3, 1.0).unique(dim=0, return_counts=True)
    for path, depth in zip(paths, [4, 2, 1], strict=True):
        assert torch.equal(net(x, path[None]), net.column(x, depth))
    assert (counts / 6000).tolist() == pytest.approx([1 / 3] * 3, abs=0.02)


def test_a_local_path_drops_each_branch_but_never_both():
    weights, counts = Fractal(1, 4).draw_paths(3000, 0.4, 0.0).unique(return_counts=True)
    assert weights.tolist() == [0, 0.5, 1]
    assert (counts / counts.sum()).tolist() == pytest.approx([0.32, 0.6 * 0.6, 0.32], abs=0.01)


@settings(max_examples=16)
@given(st.sampled_from(list(SHARING)), st.integers(1, 4))
def test_growth_keeps_the_columns_and_gives_the_layers_of_a_larger_network(sharing, levels):
    net, x = Fractal(3, levels, sharing), torch.rand(2, 3, 4, 4)
    whole, columns = net(x), {depth: net.column(x, depth) for depth in net.depths}
    net.grow()
    assert list(net.state_dict()) == list(Fractal(3, levels + 1, sharing).state_dict())
    assert all(torch.equal(net.column(x, depth), before) for depth, before in columns.items())
    if sharing in ("none", "across"):
        torch.testing.assert_close(net(x), whole)


@pytest.mark.parametrize(("height", "width", "halvings"), [(16, 16, 4), (17, 3, 5), (1, 2, 1)])
def test_the_funnel_takes_any_board(height, width, halvings):
    funnel, calls = Funnel(3), []
    funnel.halve.register_forward_hook(lambda *_: calls.append(1))
    assert (funnel(torch.rand(2, 3, height, width)).shape, len(calls)) == ((2, 3), halvings)
