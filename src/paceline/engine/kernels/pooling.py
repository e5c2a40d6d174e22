"""Max-pooling of images with their channels last."""

import math

from paceline.engine.kernels.memory import Row, arguments, floats, kernel
from paceline.engine.kernels.simd import LANES, load, splat, store, where


@kernel
def max_pool(row: Row) -> None:
    """The largest value in each window, and the number of its pixel as a float.

    As in PyTorch, a tie goes to the first pixel, and NaN wins from the last that holds one.
    """
    out, pixels, x, images, height, width, channels, rows, columns = arguments(row, 9)
    tall, wide, down, across, above, before = arguments(row, 15)[9:]
    at = 0
    for image in range(images):
        source = floats(x + 4 * image * height * width * channels)
        for i in range(rows):
            top, bottom = max(i * down - above, 0), min(i * down - above + tall, height)
            for j in range(columns):
                left, right = max(j * across - before, 0), min(j * across - before + wide, width)
                for channel in range(0, channels, LANES):
                    best, found = splat(-math.inf, LANES), splat(top * width + left, LANES)
                    for y in range(top, bottom):
                        for pixel in range(y * width + left, y * width + right):
                            value = load(source, pixel * channels + channel, channels - channel, best)
                            here = splat(pixel, LANES)
                            found = where(value != value, here, where(value > best, here, found))
                            best = where(value != value, value, where(value > best, value, best))
                    store(floats(out), at + channel, channels - channel, best)
                    store(floats(pixels), at + channel, channels - channel, found)
                at += channels
