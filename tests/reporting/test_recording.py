import json
import os
import signal
import subprocess
import sys
import tracemalloc

import av
import gymnasium as gym
import numpy as np
import psutil
import pytest
from PIL import Image, ImageSequence

from paceline.errors import EnvError, FileError, MissingExtraError, SettingError
from paceline.reporting.recording import FORMATS, RecordEpisodes, make_recorded, read_ttyrec
from tests.reporting.test_recording_fakes import Clock, Dungeon, play


def names(folder):
    return sorted(path.name for path in folder.glob("episode*"))


def files(numbers, format="ttyrec"):
    return [f"episode-{number:06}.{format}" for number in numbers]


def listed(folder):
    return [row.split(",") for row in (folder / "episodes.csv").read_text().splitlines()[1:]]


def clock(format, **settings):
    return Clock("ansi" if "ttyrec" in format else "rgb_array", **settings)


def record(folder, episodes, every=3, format="ttyrec", **settings):
    with RecordEpisodes(clock(format), folder, every, format=format, **settings) as env:
        play(env, episodes)
    return env


def pictures(path):
    if path.suffix == ".gif":
        with Image.open(path) as image:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
    with av.open(path) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.parametrize("format", FORMATS)
def test_every_third_of_nine_episodes_and_then_a_resume(tmp_path, format):
    record(tmp_path, 9, format=format)
    assert names(tmp_path) == files([0, 3, 6], format)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    record(tmp_path, 9, format=format)
    assert names(tmp_path) == files([0, 3, 6, 9, 12, 15], format)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("format", ["mp4", "gif"])
def test_memory_is_flat_in_a_long_video(tmp_path, format):
    with RecordEpisodes(Clock("rgb_array", 10**6, (200, 200)), tmp_path, format=format) as env:
        env.reset()
        used = []
        for steps in 30, 170:  # the second lot is 20 MB of pixels
            for _ in range(steps):
                env.step(0)
            used.append(psutil.Process().memory_info().rss)
    assert used[1] - used[0] < 4e6


@pytest.mark.parametrize("one_file", [False, True])
def test_memory_is_flat_over_many_episodes(tmp_path, one_file):
    with RecordEpisodes(Dungeon(), tmp_path, one_file=one_file) as env:
        play(env, 2)
        tracemalloc.start()
        play(env, 25)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert grown < 50_000


@pytest.mark.parametrize("format", FORMATS)
def test_other_episodes_are_never_rendered(tmp_path, format):
    env = record(tmp_path, 8, format=format)
    assert env.unwrapped.rendered == [(episode, step) for episode in (0, 3, 6) for step in range(4)]


@pytest.mark.parametrize("format", ["mp4", "gif"])
@pytest.mark.parametrize("one_file", [False, True])
def test_videos_hold_the_frames(tmp_path, format, one_file):
    record(tmp_path, 7, format=format, one_file=one_file)
    paths = sorted(tmp_path.glob(f"*.{format}"))
    frames = np.array([frame for path in paths for frame in pictures(path)], int)
    wanted = np.array([(20 * episode, 50 * step, 200) for episode in (0, 3, 6) for step in range(4)])
    assert len(paths) == (1 if one_file else 3)
    assert frames.shape == ((12, 33, 47, 3) if format == "gif" else (12, 34, 48, 3))
    assert np.abs(frames - wanted[:, None, None]).max() <= (0 if format == "gif" else 6)
    with av.open(paths[0]) as video:
        assert [frame.time for frame in video.decode(video=0)][:4] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_a_reset_without_a_step_is_no_episode_but_an_abandoned_one_is(tmp_path):
    with RecordEpisodes(Clock("ansi"), tmp_path) as env:
        env.reset()
        env.reset()
        assert names(tmp_path) == []
        env.step(0)
        env.reset()
        env.reset()
        assert env.episode_number == 1
    assert names(tmp_path) == files([0])
    first, _ = read_ttyrec(tmp_path / files([0])[0])
    assert "épisode 1" in first.data.decode()


@pytest.mark.parametrize(("every", "n_envs"), [(3, 4), (4, 2), (1, 3), (6, 4)])
def test_a_batch_shares_one_numbering(tmp_path, every, n_envs):
    for env in [RecordEpisodes(Clock("ansi"), tmp_path, every, env_index=i, n_envs=n_envs) for i in range(n_envs)]:
        play(env, 6)
    assert names(tmp_path) == files(range(0, 6 * n_envs, every))


@pytest.mark.parametrize("one_file", [False, True])
def test_wrappers_that_know_nothing_of_each_other_share_no_number(tmp_path, one_file):
    envs = [RecordEpisodes(Clock("ansi"), tmp_path, 3, one_file=one_file) for _ in range(2)]
    for env in envs * 2:
        play(env, 3)
    if one_file:
        assert [int(row[0]) for row in listed(tmp_path)] == [0, 3, 6, 9]
        assert len({row[1] for row in listed(tmp_path)}) == 2
    else:
        assert names(tmp_path) == files([0, 3, 6, 9])


def test_one_file_is_indexed_and_goes_on_after_a_torn_row(tmp_path):
    record(tmp_path, 7, one_file=True)
    with (tmp_path / "episodes.csv").open("a") as index:
        index.write("9")
    record(tmp_path, 3, one_file=True)
    first, second = "episodes-000000.ttyrec", "episodes-000009.ttyrec"
    rows = [["0", first, "0.000"], ["3", first, "0.400"], ["6", first, "0.800"], ["9"], ["9", second, "0.000"]]
    assert listed(tmp_path) == rows
    assert len(list(read_ttyrec(tmp_path / first))) == 12


@pytest.mark.parametrize("steps", [0, 2])
def test_the_saved_count_goes_on_exactly(tmp_path, steps):
    with RecordEpisodes(Clock("ansi"), tmp_path, 3) as env:
        play(env, 3)
        for _ in range(steps):
            env.step(0)
        state = json.loads(json.dumps(env.state_dict()))
    assert state == env.state_dict() == {"episodes": 3}
    with RecordEpisodes(Clock("ansi"), tmp_path, 3) as env:
        env.load_state_dict(state)
        play(env, 6)
        assert env.state_dict() == {"episodes": 9}
    frames = {name: len(list(read_ttyrec(tmp_path / name))) for name in names(tmp_path)}
    cut = {"episode-000003.ttyrec": 3, "episode-000003-2.ttyrec": 4} if steps else {}
    assert frames == dict.fromkeys(files([0, 3, 6]), 4) | cut


def test_a_count_loaded_after_the_reset_is_still_exact(tmp_path):
    with RecordEpisodes(Clock("ansi", length=1), tmp_path, 3) as env:
        env.reset()
        env.load_state_dict({"episodes": 5})
        env.step(0)
        play(env, 1)
    assert names(tmp_path) == files([6])


KILLED = """
import os, signal, sys
from paceline.reporting.recording import RecordEpisodes
from tests.reporting.test_recording_fakes import Clock, play

envs = [
    RecordEpisodes(Clock(mode, 30), f"{sys.argv[1]}/{format}", format=format, one_file=format != "mp4")
    for mode, format in [("ansi", "ttyrec.bz2"), ("rgb_array", "mp4")]
]
for env in envs:
    play(env, 2)
    for _ in range(25):
        env.step(0)
assert not any(name.startswith(("torch", "numba", "paceline.training")) for name in sys.modules)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_spares_what_was_recorded_and_torch_is_not_imported(tmp_path):
    root = os.path.abspath(f"{__file__}/../../..")
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=root).returncode == -signal.SIGKILL
    assert len(list(read_ttyrec(tmp_path / "ttyrec.bz2/episodes-000000.ttyrec.bz2"))) == 62
    assert [len(pictures(path)) for path in sorted((tmp_path / "mp4").iterdir())] == [31, 31, 20]
    record(tmp_path / "mp4", 1, 1, "mp4")
    assert names(tmp_path / "mp4") == files(range(4), "mp4")
    record(tmp_path / "ttyrec.bz2", 1, 1, "ttyrec.bz2", one_file=True)
    assert [row[0] for row in listed(tmp_path / "ttyrec.bz2")] == ["0", "1", "2", "3"]


def test_an_env_that_nobody_closes_still_finishes_its_file(tmp_path):
    play(RecordEpisodes(Clock("rgb_array"), tmp_path, one_file=True), 2)
    assert len(pictures(tmp_path / "episodes-000000.mp4")) == 8


def test_a_missing_extra_is_reported_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match=r"\[video\]"):
        RecordEpisodes(Clock("rgb_array"), tmp_path, 100)
    record(tmp_path, 1)


@pytest.mark.parametrize(
    ("env", "settings", "error", "message"),
    [
        (Clock("ansi"), {"every": 0}, SettingError, "every must be"),
        (Clock("ansi"), {"every": 1.5}, SettingError, "every must be"),
        (Clock("ansi"), {"env_index": 1}, SettingError, "less than n_envs"),
        (Clock("ansi"), {"fps": 0}, SettingError, "fps must be"),
        (Clock("ansi"), {"format": "ttyrc"}, SettingError, "Did you mean 'ttyrec'"),
        (Clock("ansi"), {"format": "gif"}, EnvError, "render_mode='rgb_array'"),
        (Clock(), {}, EnvError, "render_mode='rgb_array'"),
        (Dungeon(), {"format": "mp4"}, EnvError, "Choose the format ttyrec"),
    ],
)
def test_impossible_requests_name_the_cure(tmp_path, env, settings, error, message):
    with pytest.raises(error, match=message):
        RecordEpisodes(env, tmp_path / "new", **settings)
    assert not (tmp_path / "new").exists()


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileError, match="another folder"):
        RecordEpisodes(Clock("ansi"), tmp_path / "file")


@pytest.mark.parametrize(("shape", "message"), [((8, 8, 3), "one size"), ((33, 47), "must return uint8")])
def test_frames_that_no_video_can_hold(tmp_path, shape, message):
    with RecordEpisodes(Clock("rgb_array"), tmp_path) as env:
        env.reset()
        env.unwrapped.render = lambda: np.zeros(shape, np.uint8)
        with pytest.raises(EnvError, match=message):
            env.step(0)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "format", "mode", "name"),
    [
        ("CartPole-v1", {}, None, "rgb_array", "mp4"),
        ("FrozenLake-v1", {}, "ttyrec.bz2", "ansi", "ttyrec.bz2"),
        ("FrozenLake-v1", {"render_mode": "ansi"}, None, "ansi", "ttyrec"),
    ],
)
def test_make_recorded_picks_the_render_mode(tmp_path, monkeypatch, env_id, kwargs, format, mode, name):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with make_recorded(env_id, kwargs | {"max_episode_steps": 2}, tmp_path, 2, format, 0, 1) as env:
        play(env, 3)
        assert env.render_mode == mode
        assert env.spec.additional_wrappers == gym.spec(env_id).additional_wrappers  # so a model can name its env
    assert names(tmp_path) == files([0, 2], name)


@pytest.mark.parametrize(
    ("env_id", "format", "message"),
    [
        ("paceline/BitFlipping-v0", None, "nothing to record"),
        ("CartPole-v1", "ttyrec", "mp4 or gif"),
        ("CartPol-v1", None, "Did you mean"),
    ],
)
def test_make_recorded_refuses(tmp_path, env_id, format, message):
    with pytest.raises(EnvError, match=message):
        make_recorded(env_id, {}, tmp_path, 1, format, 0, 1)
