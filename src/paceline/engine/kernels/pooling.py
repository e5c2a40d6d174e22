"""Max-pooling of images with their channels last."""

import math

import torch

from paceline.engine.kernels.language import Pointer, Value, Variable, full, lesser, span, strips, where


def _window(start: Value, size: Value, length: Value) -> tuple[Value, Value]:
    return where(start < 0, 0, start), lesser(start + size, length)


def max_pool(out: Pointer, pixels: Pointer, x: Pointer, *numbers: Value) -> None:
    """The largest value in each window, and the number of its pixel as a float.

    As in PyTorch, a tie goes to the first pixel, and NaN wins from the last that holds one.
    """
    images, height, width, channels, rows, columns, tall, wide, down, across, above, before = numbers
    for image in span(0, images):
        source = x + image * height * width * channels
        for i in span(0, rows):
            top, bottom = _window(i * down - above, tall, height)
            for j in span(0, columns):
                left, right = _window(j * across - before, wide, width)
                at = ((image * rows + i) * columns + j) * channels
                for strip in strips(channels):
                    best = Variable(full(-math.inf, strip.lanes))
                    found = Variable(full((top * width + left).to(torch.float32), strip.lanes))
                    for y in span(top, bottom):
                        for pixel in span(y * width + left, y * width + right):
                            value = (source + pixel * channels)[strip]
                            wins = (value != value) | (value > best.value)
                            found.value = where(wins, pixel.to(torch.float32), found.value)
                            best.value = where(wins, value, best.value)
                    (out + at)[strip], (pixels + at)[strip] = best.value, found.value
