"""Calls what a subclass of an algorithm overrides, as SB3 would. `hooks` is the way in from the core."""
