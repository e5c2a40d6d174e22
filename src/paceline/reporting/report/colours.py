"""Colours for groups and variants."""

import colorsys

# The first six are from Okabe and Ito's palette, which readers with colour blindness can tell apart.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#8c564b", "#444444")
_GOLDEN_TURN = 0.381966


def colour(index: int) -> str:
    if index < len(_PALETTE):
        return _PALETTE[index]
    channels = colorsys.hls_to_rgb(index * _GOLDEN_TURN % 1, 0.32 + 0.1 * (index % 3), 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
