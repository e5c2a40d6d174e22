"""The start of a rollout, for the driver. Imported on first use, since Numba is slow to load."""

from paceline.engine.jit import compiled
from paceline.engine.kernels import objects


def _start_rollout(clock: int, progress: int, names: int, last_step: int) -> int:
    """As `Feed.start_rollout` does with a budget of steps alone. Gives 1 instead if that is spent, or at a pause."""
    steps = objects.integer(clock, objects.in_tuple(names, 0))
    episodes = objects.integer(clock, objects.in_tuple(names, 1))
    if steps >= last_step or steps >= objects.number(clock, objects.in_tuple(names, 2)):
        return 1
    objects.put(progress, objects.in_tuple(names, 3), objects.new_int(steps))
    objects.put(progress, objects.in_tuple(names, 4), objects.new_int(episodes))
    objects.put(progress, objects.in_tuple(names, 5), objects.new_float(1 - steps / last_step))
    objects.put(progress, objects.in_tuple(names, 6), objects.new_int(0))
    objects.raise_if(objects.set_attribute(clock, objects.in_tuple(names, 7), progress) < 0)
    return 0


NAMES = ("steps", "episodes", "pause_at", "first_step", "first_episode", "progress_remaining", "taken", "rollout")
start_rollout = compiled(_start_rollout, "int64(int64, int64, int64, int64)", nogil=False)
