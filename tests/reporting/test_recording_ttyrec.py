import bz2
import contextlib
import random
import struct

import gymnasium as gym
import pyte
import pytest

from paceline.errors import FileError
from paceline.reporting.recording import RecordEpisodes, make_recorded, read_ttyrec
from tests.reporting.test_recording_fakes import Clock, Dungeon, play, screen_shown, screens_replayed

pytestmark = pytest.mark.filterwarnings("ignore:.*share an object")


def ttyrec(count, channels=False):
    frames = []
    for i in range(count):
        if channels:
            frames.append(struct.pack("<iiiB", 1_700_000_000 + i, 0, 7, 0) + b"frame %d" % i)
            frames.append(struct.pack("<iiiB", 1_700_000_000 + i, 1, 1, 1) + b"k")
            frames.append(struct.pack("<iiiBi", 1_700_000_000 + i, 2, 4, 2, 99))
        else:
            frames.append(struct.pack("<iii", 1_700_000_000 + i, 0, 7) + b"frame %d" % i)
    return b"".join(frames)


@pytest.mark.parametrize(("format", "one_file", "spare"), [("ttyrec", False, 0), ("ttyrec.bz2", True, 3)])
def test_an_emulator_replays_the_screens(tmp_path, format, one_file, spare):
    with RecordEpisodes(Dungeon(), tmp_path, 2, format=format, one_file=one_file) as env:
        shown = play(env, 5, screen_shown)
    paths = sorted(tmp_path.glob(f"*.{format}"))
    replayed = [screen for path in paths for screen in screens_replayed(path, 5, 12, spare)]
    assert replayed == shown[0] + shown[2] + shown[4]


def test_an_emulator_replays_rendered_text(tmp_path):
    play(RecordEpisodes(Clock("ansi"), tmp_path), 1)
    screen = pyte.Screen(10, 2)
    frames = list(read_ttyrec(tmp_path / "episode-000000.ttyrec"))
    for step, frame in enumerate(frames):
        pyte.ByteStream(screen).feed(frame.data)
        assert screen.display == ["épisode 0 ", f"step {step}    "]
        assert screen.buffer[1][0].fg == "red"
    assert [frame.seconds for frame in frames] == [0, 0.1, 0.2, 0.3]


def test_real_nethack(tmp_path):
    pytest.importorskip("nle")
    from nle.scripts import read_tty

    with make_recorded("NetHackChallenge-v0", {"max_episode_steps": 120}, tmp_path, 2, "ttyrec.bz2") as env:
        shown = play(env, 3, screen_shown)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"episode-00000{i}.ttyrec.bz2" for i in (0, 2)]
    for number in 0, 2:
        path = tmp_path / f"episode-{number:06}.ttyrec.bz2"
        assert list(screens_replayed(path, 24, 80)) == shown[number]
        with bz2.open(path) as file:
            assert [data for *_, data in read_tty.ttyframes(file, tty2=False)] == [f.data for f in read_ttyrec(path)]


def test_nethacks_own_recordings(tmp_path):
    pytest.importorskip("nle")
    from nle.scripts import read_tty

    with gym.make("NetHackScore-v0", save_ttyrec_every=5, savedir=str(tmp_path), max_episode_steps=20) as env:
        play(env, 2)
    path = next(tmp_path.glob("*.ttyrec3.bz2")).rename(tmp_path / "nameless")
    with bz2.open(path) as file:
        wanted = [data for _, channel, data in read_tty.ttyframes(file) if channel == 0]
    assert len(wanted) > 20
    assert [frame.data for frame in read_ttyrec(path)] == wanted


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("pack", [bytes, bz2.compress, lambda data: bz2.compress(data[:15]) + bz2.compress(data[15:])])
def test_files_are_recognised_by_content(tmp_path, count, channels, pack):
    path = tmp_path / ("misnamed.ttyrec" if channels else "misnamed.ttyrec3.bz2")
    path.write_bytes(pack(ttyrec(count, channels)))
    assert list(read_ttyrec(path)) == [(1_700_000_000 + i, b"frame %d" % i) for i in range(count)]


@pytest.mark.parametrize(
    ("content", "frames", "message"),
    [
        (ttyrec(3)[:-2], 2, "cut short after 2 frames"),
        (ttyrec(3)[:-10], 2, "cut short after 2 frames"),
        (bz2.compress(ttyrec(3)) + bz2.compress(ttyrec(3))[:40], 3, "cut short after 3 frames"),
        (ttyrec(3) + struct.pack("<iii", 1, 0, 2**31 - 1), 3, "claims 2,147,483,647 bytes"),
        (ttyrec(3) + struct.pack("<iii", 1, 0, -1), 3, "claims -1 bytes"),
        (b"", 0, "not a ttyrec"),
        (bytes(5000), 0, "not a ttyrec"),
        (b"episode,reward\n" * 9, 0, "not a ttyrec"),
        (bz2.compress(b"episode,reward\n" * 9), 0, "not a ttyrec"),
        (b"BZh91AY&SY" + b"junk" * 99, 0, "not a ttyrec"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_files_give_their_whole_frames_and_then_an_error(tmp_path, content, frames, message):
    (tmp_path / "bad").write_bytes(content)
    read = []
    with pytest.raises(FileError, match=message):
        read.extend(read_ttyrec(tmp_path / "bad"))
    assert len(read) == frames


def test_altered_files_raise_nothing_but_file_errors(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        content = bytearray(rng.choice([bytes, bz2.compress])(ttyrec(10, rng.random() < 0.5)))
        content[rng.randrange(len(content))] = rng.randrange(256)
        (tmp_path / "altered").write_bytes(content[: rng.randrange(2 * len(content))])
        with contextlib.suppress(FileError):
            list(read_ttyrec(tmp_path / "altered"))
