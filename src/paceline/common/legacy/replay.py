"""The replay buffers that SB3's `save_replay_buffer` pickles."""

from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.legacy.gym_spaces import rebuild_space
from paceline.common.legacy.pickles import Inert
from paceline.common.legacy.sb3 import hindsight_options
from paceline.errors import FileError
from paceline.experience import Replay
from paceline.spaces import Layout


def read(saved: Inert) -> dict[str, Any]:
    """The content of a replay file. Episodes that were open are cut."""
    state = saved.attributes
    if "observations" not in state:
        raise FileError("Paceline can't open the hindsight replay of SB3 before version 1.8.")
    length, n_envs = state["rewards"].shape
    observation_space, action_space = rebuild_space(state["observation_space"]), rebuild_space(state["action_space"])
    layout = Layout(observation_space, "observation")

    def parts(tree: Any) -> list[np.ndarray]:
        pairs = zip(layout.flatten(tree), layout.leaves.values(), strict=True)
        return [array.reshape(length, n_envs, *leaf.shape) for array, leaf in pairs]

    rows = np.roll(np.arange(length), -state["pos"]) if state["full"] else np.arange(length)[: state["pos"]]
    if state.get("optimize_memory_usage"):
        rows = rows[1:] if state["full"] else rows  # the oldest observation has given way to the newest successor
        successors, successor_rows = parts(state["observations"]), (rows + 1) % length
    else:
        successors, successor_rows = parts(state["next_observations"]), rows
    actions = _as_the_env_got_them(state["actions"], action_space).reshape(length, n_envs, *action_space.shape or ())
    done = state["dones"] != 0
    timed_out = done & (state.get("timeouts", 0) != 0)
    columns = [*parts(state["observations"]), actions, state["rewards"], done & ~timed_out, timed_out]

    replay = Replay(length * n_envs, observation_space, action_space, n_envs)
    step = replay.store.blank_transition()
    push = replay.store.attach(step, np.ones(n_envs, bool))
    targets = [*layout.flatten(step.observation), step.action, step.reward, step.terminated, step.truncated]
    present = list(zip(targets, columns, strict=True))
    future = list(zip(layout.flatten(step.next_observation), successors, strict=True))
    for row, successor_row in zip(rows.tolist(), successor_rows.tolist(), strict=True):
        for target, source in present:
            target[:] = source[row]
        for target, source in future:
            target[:] = source[successor_row]
        push()
    replay.store.cut()
    content = replay.state_dict() | {"origin": "SB3"}
    if "n_sampled_goal" in state:
        content["class_options"] = {"HerReplayBuffer": hindsight_options(state)}
    return content


def _as_the_env_got_them(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """SB3 stores continuous actions scaled to [-1, 1]."""
    if not isinstance(space, spaces.Box):
        return actions
    low, high = space.low.ravel(), space.high.ravel()
    return np.clip(low + 0.5 * (actions + 1) * (high - low), low, high)
