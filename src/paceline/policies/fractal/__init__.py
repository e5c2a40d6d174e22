"""Fractal networks, for grid worlds."""
