"""The readers give the right data, run nothing, and stay small and quick whatever a file holds."""

import base64
import collections
import contextlib
import io
import json
import os
import pickle
import random
import resource
import sys
import time
import warnings

import cloudpickle
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from paceline import PPO, Agent, PacelineError, Policy, Replay, archive
from paceline.common.legacy import pickles, tensors
from paceline.errors import TooLargeError
from paceline.reporting.report import old_logs
from tests.legacy import old_files
from tests.legacy.old_files import OFF_CENTRE, VECTOR, Noise, made_by_sb3, members_of, saved, serialized, zipped

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(min_size=1, max_size=5)
)
ARRAYS = arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(max_side=3))
DATA = st.recursive(
    LEAVES | ARRAYS | ARRAYS.map(np.transpose) | ARRAYS.map(lambda x: np.moveaxis(x, 0, -1)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@settings(max_examples=40)
@given(DATA, st.integers(2, 5))
def test_plain_data_comes_back_as_it_was(value, protocol):
    np.testing.assert_equal(pickles.loads(pickle.dumps([value, value], protocol)), [value, value])


@pytest.mark.parametrize("as_zip", [True, False])
def test_tensors_come_back_as_they_were(as_zip):
    table = torch.arange(24.0).reshape(4, 6)
    content = {"view": table[1:, ::2].T, "whole": table, "long": torch.tensor(7), "half": torch.ones(2).half()}
    content = collections.OrderedDict(content, weights=torch.nn.Parameter(table[2]), flags=table > 3, none=table[:0])
    found = tensors.loads(old_files.torch_bytes(content, _use_new_zipfile_serialization=as_zip))
    for name, tensor in content.items():
        np.testing.assert_array_equal(found[name], tensor.detach().numpy(), strict=True)


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def test_a_pickle_that_would_create_a_file_or_import_a_module_does_neither(tmp_path, monkeypatch):
    target = tmp_path / "created"
    (tmp_path / "named_by_the_file.py").write_text(f"open({str(target)!r}, 'w').close()\nclass Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    payloads = [pickle.dumps(Calls(os.mkdir, str(target))), cloudpickle.dumps(Calls(lambda: target.mkdir()))]
    for payload in payloads:
        pickle.loads(payload)
        target.rmdir()  # so each does work
    payloads.append(b"\x80\x02cnamed_by_the_file\nThing\n.")

    members = members_of(saved(made_by_sb3(sb3.PPO, Noise())))
    entries = ["policy_class", "policy_kwargs", "learning_rate", "clip_range", "observation_space", "ep_info_buffer"]
    np.savez(npz := io.BytesIO(), w=np.array([Calls(os.mkdir, str(target))], object))
    for payload in payloads:
        in_torch_zip = zipped({"archive/data.pkl": payload}).getvalue()
        files = [io.BytesIO(payload), zipped({"data": "{}", "parameters": npz.getvalue(), "parameter_list": '["w"]'})]
        files += [zipped(old_files.with_data(members, **{name: serialized(payload)})) for name in entries]
        files += [zipped(members | {"policy.pth": each}) for each in (payload, in_torch_zip)]
        for file in files:
            for load in (PPO.load, Policy.load):
                with contextlib.suppress(PacelineError), warnings.catch_warnings(action="ignore"):
                    load(file)
    assert not target.exists()
    assert "named_by_the_file" not in sys.modules


@contextlib.contextmanager
def memory_cap(more_bytes=2**29):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"N" + b"\x85" * 5000 + b".", "nested"),
        (b"N\x94" + b"".join(b"h%c\x86\x94" % i for i in range(60)) + b".", "repeats"),
        (b"N0" * 10_000, "operations"),
    ],
    ids=["deep", "doubling", "long"],
)
def test_a_pickle_past_a_limit_is_refused(data, complaint):
    with pytest.raises(TooLargeError, match=complaint):
        pickles.load(io.BytesIO(b"\x80\x04" + data), max_operations=10_000)


def test_claims_of_size_are_not_taken_on_trust(tmp_path):
    (huge := tmp_path / "huge.pkl").write_bytes(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b"abc.")
    doubling_key = b"\x80\x04}N\x94" + b"".join(b"h%c\x86\x94" % i for i in range(60)) + b"Ns."
    with memory_cap():
        with pytest.raises(PacelineError, match="damaged"):
            Agent.load(huge)
        assert pickles.loads(b"\x80\x02Nr\xff\xff\xff\x7f.") is None
        assert len(pickles.loads(doubling_key)) == 1
        with pytest.raises(TooLargeError, match="far larger than their data"):
            tensors.loads(old_files.torch_bytes(torch.ones(1).expand(2**20, 2**20)))
    (cycle := []).append(cycle)
    assert repr(pickles.loads(pickle.dumps(cycle))) == "[pickle.cycle]"


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        i, count = rng.randrange(len(data)), rng.randrange(1, 9)
        match rng.randrange(5):
            case 0:
                data[i : i + count] = b"\xff" * count
            case 1:
                data[i:i] = data[(j := rng.randrange(len(data))) : j + count]
            case 2:
                del data[i + 1 : i + 1 + count]
            case _:
                data[i] = rng.choice([0, 1, 127, rng.randrange(256)])
    return bytes(data)


def damaged_within(data, rng):
    """A zip's checksums would catch nearly everything, so the damage goes to a member, or to a pickle in one."""
    if data.startswith(archive.ZIP_START) and rng.random() < 0.9:
        members = members_of(io.BytesIO(data))
        names = [name for name in members if name.endswith((".pth", ".pkl", ".npy", "parameters")) or name == "data"]
        name = "data" if "data" in names and rng.random() < 0.5 else rng.choice(names)
        return zipped(members | {name: damaged_within(members[name], rng)}).getvalue()
    if data.startswith(b"{"):
        entries = json.loads(data)
        name = rng.choice(list(entries))
        if isinstance(entries[name], dict) and (text := entries[name].get(":serialized:")):
            entries[name] = serialized(damaged(base64.b64decode(text), rng))
        else:
            entries[name] = rng.choice([None, -1, 10**12, 1e308, "x", [], [[10**9]], {}, {"@": "class"}])
        return json.dumps(entries).encode()
    return damaged(data, rng)


def samples():
    """A file of each kind, and what opens it."""
    agent = made_by_sb3(sb3.SAC, Noise(VECTOR, OFF_CENTRE), buffer_size=8, learning_rate=lambda x: x * 0.1).learn(6)
    agent.save_replay_buffer(replay := io.BytesIO())
    members = members_of(saved(made_by_sb3(sb3.PPO, Noise(spaces.Dict(a=VECTOR)), "MultiInputPolicy")))
    weights = torch.load(io.BytesIO(members["policy.pth"]))
    members["policy.pth"] = old_files.torch_bytes(weights, _use_new_zipfile_serialization=False)
    layers = {f"{i}{part}": np.ones(s, "f4") for i, n in enumerate([1, 3]) for part, s in [("w", (3, n)), ("b", n)]}
    np.savez(npz := io.BytesIO(), timesteps=[1, 2], results=np.ones((2, 3)), ep_lengths=np.ones((2, 3)))

    def read_statistics(path):
        with archive.reading(path, "normalization"):
            pass

    return {
        "sb3": (saved(agent).getvalue(), Agent.load),
        "early sb3": (zipped(members).getvalue(), Agent.load),
        "sb2 zip": (old_files.sb2_file({"vf_coef": 0.5}, layers, form="zip").getvalue(), Agent.load),
        "sb2 pickle": (old_files.sb2_file({"vf_coef": 0.5}, layers).getvalue(), Policy.load),
        "replay": (replay.getvalue(), lambda path: Replay.load(path).sample(2)),
        "statistics": (pickle.dumps(VecNormalize(DummyVecEnv([Noise]))), read_statistics),
        "evaluations": (npz.getvalue(), old_logs.read_evaluations),
    }


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_open_or_give_a_clear_error_within_caps_on_memory_and_time(tmp_path):
    rounds, path = int(os.environ.get("PACELINE_FUZZ_ROUNDS", 40)), tmp_path / "file.zip"
    for kind, (data, load) in samples().items():
        path.write_bytes(data)
        load(path)
        rng, refused = random.Random(kind), 0
        with memory_cap():
            for _ in range(rounds):
                path.write_bytes(damaged_within(data, rng))
                start = time.process_time()
                try:
                    load(path)
                except PacelineError:
                    refused += 1
                assert time.process_time() - start < 3, kind
        assert refused > rounds / 5, kind
