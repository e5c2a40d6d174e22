"""Checks that `render` gives what the env's render mode promises."""

import numpy as np

from paceline.envs.checking.findings import kind_of
from paceline.envs.checking.player import Player


def check_render(player: Player) -> None:
    env, findings = player.env, player.findings
    metadata, mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
    modes = metadata.get("render_modes", [])
    cure = 'Declare metadata = {"render_modes": [...], "render_fps": ...}'
    if "render.modes" in metadata and not modes:
        findings.advise("modes", f'metadata has the old Gym\'s key "render.modes". {cure}.')
    elif mode is not None and mode not in modes:
        findings.mistake("modes", f"render_mode is {mode!r}, but the env's render modes are {modes}. {cure}.")
    if mode is None:
        if modes:
            findings.advise("mode", f"render wasn't checked. Make the env with a render_mode out of {modes}.")
        return
    player.reset()
    frame = player.call("render()", env.render, "It takes no arguments, and follows self.render_mode")
    is_picture = isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] == 3
    if mode == "rgb_array" and not (is_picture and frame.dtype == np.uint8):
        found = f"of dtype {frame.dtype}" if is_picture else kind_of(frame)
        findings.mistake("frame", f"What render gives is {found}. For rgb_array, return uint8 [height, width, 3].")
    elif mode == "ansi" and not (isinstance(frame, str) or hasattr(frame, "getvalue")):
        findings.mistake("frame", f"What render gives is {kind_of(frame)}. For ansi, return a str.")
