"""Convolutions, pooling and their gradients against eager PyTorch, in either memory format."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.support import compare, with_gradients

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
channels = st.sampled_from([1, 3, 8, 17, 32])
# The kernel's length, by how much the image exceeds it, the stride and the padding.
sides = st.tuples(st.integers(1, 4), st.integers(0, 5), st.integers(1, 3), st.integers(0, 3))


@settings(max_examples=60)
@given(st.lists(sides, min_size=1, max_size=3), channels, channels, st.sampled_from([1, 1, 1, 2]), st.integers(0, 7))
def test_any_geometry(sides, inputs, filters, dilation, choices):
    kernel, excess, stride, padding = zip(*sides, strict=True)
    image = [dilation * k + extra for k, extra in zip(kernel, excess, strict=True)]

    def layer(x, weight, bias):
        x = x.movedim(-1, 1) if choices & 1 else x
        return CONVOLUTIONS[len(sides)](x, weight, bias if choices & 2 else None, stride, padding, dilation)

    batch = 1 if choices < 4 else 2 if len(sides) == 3 else 16
    x = (batch, *image, inputs) if choices & 1 else (batch, inputs, *image)
    skips_pixels = dilation > 1 or any(k < s for k, s in zip(kernel, stride, strict=True))
    compare(with_gradients(layer), x, (filters, inputs, *kernel), (filters,), tolerance=1e-3, native=not skips_pixels)


@pytest.mark.parametrize(("side", "kernel", "stride", "padding"), [(9, 3, 1, 0), (20, 4, 2, 0), (12, 3, 2, 1)])
def test_a_large_batch_whose_gradients_are_cut_into_parts(side, kernel, stride, padding):
    def layer(x, weight):
        return F.conv2d(x.movedim(-1, 1).tanh(), weight * 0.1, None, stride, padding)

    compare(with_gradients(layer), (48, side, side, 35), (72, 35, kernel, kernel), tolerance=1e-3)


def two_layers(x, first, second):
    x = F.conv2d(x.permute(0, 3, 1, 2).float() / 5, first, stride=2).relu()
    return F.conv2d(x, second * 0.1, stride=2, padding=1).relu()


SHAPES, DTYPES = [(3, 21, 19, 4), (16, 4, 4, 4), (32, 16, 3, 3)], [torch.uint8, torch.float32, torch.float32]


def test_channels_last_images_are_not_rearranged_and_relu_joins_in():
    report = compare(two_layers, *SHAPES, dtypes=DTYPES, tolerance=1e-4)
    scaling, products, transposed_weights, padding = 2, 2, 2, 5
    assert report.tapes[0].kernel_calls == scaling + products + transposed_weights + padding


def test_the_gradient_of_relu_joins_each_phase_of_a_stride():
    compare(with_gradients(two_layers), *SHAPES, dtypes=DTYPES, tolerance=1e-3)


def test_nan_and_infinity_reach_only_their_own_windows():
    compare(lambda x: F.conv2d(x, torch.ones(2, 1, 2, 1), stride=2, padding=1), (2, 1, 9, 9), specials=True)


@settings(max_examples=25)
@given(sides, sides, channels, st.booleans(), st.booleans())
def test_max_pooling_with_ties_and_nan(down, across, count, channels_last, specials):
    kernel, excess, stride, padding = zip(down, across, strict=True)
    padding, image = (
        [min(p, k // 2) for p, k in zip(padding, kernel, strict=True)],
        map(sum, zip(kernel, excess, strict=True)),
    )

    def pool(x):
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
        return F.max_pool2d(torch.cat([x, x.relu()], dim=1), kernel, stride, padding, return_indices=True)

    shape = (2, count, *image)
    compare(lambda x: (pool(x), with_gradients(lambda x: pool(x)[0])(x)), shape, specials=specials)


@pytest.mark.parametrize("layer", [lambda x, w: F.conv2d(x, w, groups=2), F.conv_transpose2d])
def test_other_kinds_go_through_pytorch(layer):
    report = compare(with_gradients(layer), (1, 4, 5, 5), (4, 2, 3, 3), native=False)
    assert {fallback.reason for fallback in report.fallbacks} == {"a transposed or grouped convolution"}
