"""The numbers that a sampler shares with its kernels."""

from enum import IntEnum


class Cell(IntEnum):
    NEEDS_RESET = 0
    """Set during each step, so that the envs reset next time unless it completes."""
    WIRING = 1
    """Counts the changes after which the stages of a step must be put together anew."""
    TAKEN = 2
    """Steps of the whole batch of envs."""
    TRANSITIONS = 3
    """In the last step."""
    INFO_INTERVAL = 4
    TIMED_TRANSITIONS = 5
