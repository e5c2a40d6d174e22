"""Small envs and decoders for the tests of recording and of `paceline play`."""

import gymnasium as gym
import numpy as np
import pyte

from paceline.reporting.recording import read_ttyrec

COLORS = ["black", "red", "green", "brown", "blue", "magenta", "cyan", "white"]


class Clock(gym.Env):
    """Shows the episode and the step, in one array that it reuses."""

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, length=3, size=(33, 47)):
        self.render_mode, self.length, self.canvas = render_mode, length, np.zeros((*size, 3), np.uint8)
        self.episode, self.rendered = -1, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), 1.0, self.time == self.length, False, {}

    def render(self):
        self.rendered.append((self.episode, self.time))
        if self.render_mode == "ansi":
            return f"épisode {self.episode}\n\x1b[31mstep {self.time}\x1b[0m"
        self.canvas[:] = 20 * self.episode % 256, 50 * self.time % 256, 200
        return self.canvas


class Dungeon(gym.Env):
    """Scribbles on a terminal that it reports as NetHack does, in arrays that it reuses."""

    metadata = {"render_modes": ["human", "ansi"], "render_fps": 42}
    render_mode = "human"
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        tty_chars=gym.spaces.Box(0, 255, (5, 12), np.uint8),
        tty_colors=gym.spaces.Box(0, 31, (5, 12), np.int8),
        tty_cursor=gym.spaces.Box(0, 255, (2,), np.uint8),
    )

    def __init__(self):
        self.arrays = {name: np.zeros(space.shape, space.dtype) for name, space in self.observation_space.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.arrays["tty_chars"][:], self.arrays["tty_colors"][:] = 0, 32, 0
        return self.scribble(), {}

    def step(self, action):
        self.time += 1
        return self.scribble(), 0.0, False, self.time == 20, {}

    def scribble(self):
        rng = self.np_random
        for name, values in ("tty_chars", list(b"  @#.d\0\n\x1b\x9b\xe9")), ("tty_colors", range(32)):
            cells = rng.random((5, 12)) < rng.choice([0, 0.1, 1])
            self.arrays[name][cells] = rng.choice(values, cells.sum())
        self.arrays["tty_cursor"][:] = rng.integers([5, 12])
        return self.arrays

    def render(self):
        raise AssertionError("a terminal in the observations needs no rendering")


def play(env, episodes, look=None):
    """Resets after the last episode too, as a batch does. Gives what `look` made of each episode's observations."""
    seen, observation = [], env.reset(seed=0)[0]
    env.action_space.seed(0)
    for _ in range(episodes):
        frames, done = [look and look(observation)], False
        while not done:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            frames.append(look and look(observation))
            done = terminated or truncated
        seen.append(frames)
        observation = env.reset()[0]
    return seen


def screen_shown(observation):
    """Each cell's character, colour, boldness and reversal, and the cursor."""
    cells = []
    for code, color in zip(*(observation[name].ravel().tolist() for name in ("tty_chars", "tty_colors")), strict=True):
        default = color % 16 == 7 or (color % 16 == 0 and code == 32)
        character = chr(code) if 32 <= code < 127 or code > 160 else " "
        cells.append((character, "default" if default else COLORS[color % 8], color % 16 >= 8, color >= 16))
    return cells, tuple(observation["tty_cursor"].tolist())


def screens_replayed(path, rows, columns, spare=0):
    """The same, from a terminal emulator that has `spare` more rows and columns."""
    screen = pyte.Screen(columns + spare, rows + spare)
    stream = pyte.ByteStream(screen)
    for frame in read_ttyrec(path):
        stream.feed(frame.data)
        cells = [screen.buffer[row][column] for row in range(rows) for column in range(columns)]
        yield [(cell.data, cell.fg, cell.bold, cell.reverse) for cell in cells], (screen.cursor.y, screen.cursor.x)
