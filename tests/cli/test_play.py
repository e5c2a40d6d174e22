import subprocess
import sys
import time

import gymnasium as gym
import pygame
import pyte
import pytest
import typer
from typer.testing import CliRunner

from paceline import PPO
from paceline.cli.play import play as play_command
from paceline.errors import PacelineError
from paceline.reporting.recording import RecordEpisodes, make_recorded
from tests.reporting.test_recording_fakes import Clock, Dungeon, play

pytestmark = pytest.mark.filterwarnings("ignore:.*share an object")

app = typer.Typer()
app.command()(play_command)


@pytest.fixture(autouse=True)
def _surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "platform", "linux")
    for name in "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER":
        monkeypatch.delenv(name, raising=False)
    for env in Clock, Dungeon:
        name = f"{env.__name__}-v0"
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, env))


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout_bytes


def lines(output):
    screen = pyte.Screen(60, 12)
    screen.set_mode(pyte.modes.LNM)
    pyte.ByteStream(screen).feed(output)
    return [line.rstrip() for line in screen.display]


def save(env, policy="MlpPolicy"):
    PPO(policy, env, n_steps=8, batch_size=8, seed=0).save("run/model.zip")


def test_text_plays_in_the_terminal_and_the_last_screen_stays():
    save(make_recorded("Clock-v0", {}, "run/recordings", 1))
    output = run("run --episodes 2 --env-arg length=2 --speed inf")
    assert output.count(b"step ") == 6
    assert lines(output)[:3] == ["épisode 1", "step 2", "episode 2: return 2, length 2"]


def test_a_terminal_in_the_observations_is_shown():
    save("Dungeon-v0", "MultiInputPolicy")
    shown = lines(run("run/model.zip --episodes 1 --speed inf --stochastic"))
    assert any(shown[:5])
    assert shown[5] == "episode 1: return 0, length 20"


def test_pixels_play_in_a_window_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    colors = []

    def flip():
        colors.append(tuple(pygame.display.get_surface().get_at((9, 9)))[:3])
        if len(colors) == 6:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    save("Clock-v0")
    assert run("run --speed inf") == b"episode 1: return 3, length 3\n"
    assert colors == [(20 * (frame // 4), 50 * (frame % 4), 200) for frame in range(6)]


def test_pixels_without_a_display():
    save("CartPole-v1")
    with pytest.raises(PacelineError, match="no display"):
        run("run")


def test_a_ttyrec_is_replayed_at_the_speed_asked_for(monkeypatch):
    play(RecordEpisodes(Clock("ansi"), ".", format="ttyrec.bz2"), 1)
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(sleeps))
    output = run("episode-000000.ttyrec.bz2 --speed 2")
    assert sleeps == pytest.approx([0.05] * 3)
    assert all(b"step %d" % step in output for step in range(4))


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("gone.ttyrec", None, "There is no file"),
        ("gone", None, "There is no file"),
        (".", None, "holds no model.zip"),
        ("notes.txt", b"some notes on the run", "not a ttyrec"),
        ("film", b"\0\0\0\x1cftypisom", "is a video"),
        ("model.zip", b"torn", "damaged"),
        ("model.zip --speed 0", None, "--speed must be"),
        ("model.zip --speed nan", None, "--speed must be"),
    ],
)
def test_mistakes_get_our_errors(tmp_path, line, content, message):
    if content:
        (tmp_path / line).write_bytes(content)
    with pytest.raises(PacelineError, match=message):
        run(line)


def test_the_command_imports_nothing_heavy():
    code = "import sys, paceline.cli.play; assert not {'torch', 'gymnasium', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
