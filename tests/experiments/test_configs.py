import contextlib
import json
import time
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paceline import Schedule
from paceline.common.legacy import zoo
from paceline.errors import PacelineError
from paceline.experiments import documents, from_config
from paceline.experiments.configs import read_config

SHARED = Path(__file__).parents[3] / "shared"
ZOO = """
default:
  n_timesteps: !!float 1e3
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        noop_max: 7
  vec_env_wrapper:
    - stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 4}
Hopper-v4: &shared
  learning_rate: lin_3e-4
  gamma: 0.5
  train_freq: [1, "episode"]
  noise_type: 'ornstein-uhlenbeck'
  noise_std: 0.25
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  policy_kwargs: "dict(net_arch=[8],
                       activation_fn=nn.ELU,
                       )"
Pendulum-v1:
  <<: *shared
  gamma: 0.75
  n_timesteps: !!float 2e4
  buffer_size: 100
  env_kwargs: {g: 5.0}
  env_wrapper: rl_zoo3.wrappers.MaskVelocityWrapper
  frame_stack: 2
"""
CLEAN = {
    "learning_rate": 3e-4,
    "n_envs": 10,
    "normalize": True,
    "policy_kwargs": {"net_arch": [8], "activation_fn": nn.ELU},
    "env_kwargs": {"map_name": "none"},
}
TYPED = {
    "a.yaml": "Learning-Rate: 3e-4\nn_envs: 010\nnormalize: yes\npolicy_kwargs.net_arch: [8]\n"
    "policy_kwargs: {activation_fn: elu}\nenv_kwargs:\n  map_name: none\n",
    "b.TOML": 'learning_rate = "3e-4"\nn_envs = 1e1\nnormalize = true\nenv_kwargs.map_name = "none"\n'
    '[policy_kwargs]\nnet_arch = [8]\nactivation_fn = "torch.nn.ELU"\n',
    "c.json": '{"learning_rate": 0.0003,\n"n_envs": "10", "normalize": "True", "env_kwargs": {"map_name": "none"},\n'
    '"policy_kwargs": "dict(net_arch=[8], activation_fn=nn.ELU)"}',
    "config.yml": "!!python/object/apply:collections.OrderedDict\n- - [learning_rate, 0.0003]\n  - [n_envs, 10]\n"
    "  - [normalize, true]\n  - [env_kwargs, {map_name: none}]\n"
    "  - [policy_kwargs, {net_arch: [8], activation_fn: !!python/name:torch.nn.modules.activation.ELU ''}]\n",
}
BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="settings.yml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def test_a_zoo_entry_builds_its_agent_and_env(saved):
    agent = from_config(saved(ZOO), "td3", "Pendulum-v1", tau=0.5)
    settings, env = agent.settings, agent.envs.envs[0]
    assert (agent.budget.steps, settings.gamma, settings.tau, settings.train_freq) == (2e4, 0.75, 0.5, (1, "episode"))
    assert settings.learning_rate == Schedule.linear(3e-4)
    assert repr(settings.action_noise) == "OrnsteinUhlenbeckActionNoise(0.0, 0.25)"
    assert settings.normalize == {"norm_obs": True, "norm_reward": False}
    assert settings.policy_kwargs == {"net_arch": [8], "activation_fn": nn.ELU}
    assert (env.reset(seed=0)[0] != 0).tolist() == [[False] * 3, [True, True, False]]
    assert env.unwrapped.g == 5


def test_the_fall_backs(saved):
    assert read_config(saved(ZOO), "ppo", "CartPole-v1").settings == {"steps": 1000}
    with pytest.warns(UserWarning, match="under default, not under Hopper-v4"):
        assert read_config(saved(ZOO), "ppo", "Hopper-v5").settings == {"steps": 1000}
    with pytest.warns(UserWarning, match="losing a life"):
        atari = zoo.translate(zoo.entry_for(documents.read(saved(ZOO)), "BreakoutNoFrameskip-v4"))
    assert atari == {"env_wrapper": [{"AtariPreprocessing": {"noop_max": 7}}], "frame_stack": 4, "reward_clip": 1}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_way_of_writing_gives_the_same_settings(saved, name, encoding, newline):
    file = saved(TYPED[name].replace("\n", newline), name, encoding)
    assert read_config(file, "ppo", "FrozenLake-v1").settings == CLEAN


def test_a_file_can_name_the_run_and_ask_for_the_preset(saved):
    config = read_config(saved("algorithm: PPO\nenv: CartPole-v1\nseed: 3\nn_steps: 16"))
    assert (config.run({}).seed, config.run({}).settings) == (3, {"n_steps": 16})
    run = read_config(saved("preset: true\nn_steps: 16"), "ppo", "CartPole-v1").run({"gamma": 0.5})
    assert [run.settings[key] for key in ("n_envs", "n_steps", "gamma")] == [8, 16, 0.5]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yml", "gama: 0.9", "a.yml: PPO has no setting 'gama'. Did you mean 'gamma'"),
        ("a.yml", "n_timestep: 9", "Did you mean 'n_timesteps'"),
        ("a.yml", "gamma: 0.9\ngamma: 0.8", "line 2: 'gamma' is given twice"),
        ("a.yml", "gamma: 0.9\nGamma: 0.8", "'gamma' is given twice"),
        ("a.json", '{"gamma": 0.9, "gamma": 0.8}', "'gamma' is given twice"),
        ("a.toml", "gamma = 0.9\ngamma = 0.8\n", "line 2"),
        ("a.yml", "steps: 1\nn_timesteps: 2", "Keep one"),
        ("a.yml", "gamma: 0,9", "gamma must be a number"),
        ("a.yml", "n_steps: 1:30", "n_steps must be a whole number"),
        ("a.yml", "noise_std: 0.1", "need each other"),
        ("a.yml", "CartPole-v0: {}", "no entry for CartPole-v1, and no default. Did you mean 'CartPole-v0'"),
        ("a.yml", "CartPole-v1:\ngamma: 0.9", "gamma is outside any env's entry"),
        ("a.yml", "callback: [my.Callback]", "Pass callbacks to learn"),
        ("a.yml", "", "must hold keys"),
        ("a.yml", "a: !!python/object/apply:os.mkdir [made]", "isn't plain data"),
        ("a.yml", "policy_kwargs: dict(a=__import__('os').mkdir('made'))", "can't be read"),
        ("a.yml", "a: &a [*a]", "nested more than"),
        pytest.param("a.yml", BOMB, "more than 100,000 values", id="bomb"),
        pytest.param("a.yml", "[" * 100_000, "nested more than", id="deep yaml"),
        pytest.param("a.json", "[" * 100_000, "nested more than", id="deep json"),
        pytest.param("a.toml", "a." * 50 + "a = 1", "nested more than", id="deep toml"),
        pytest.param("a.yml", "#" * 300_000, "larger than 256 KiB", id="large"),
        ("a.py", "hyperparams = {}", "must end in .yml"),
    ],
)
def test_a_mistake_is_named_at_once(saved, tmp_path, monkeypatch, name, text, message):
    monkeypatch.chdir(tmp_path)
    start = time.process_time()
    with pytest.raises(PacelineError, match=message):
        from_config(saved(text, name), "ppo", "CartPole-v1")
    assert time.process_time() - start < 2
    assert not (tmp_path / "made").exists()


def test_an_env_in_a_file_imports_nothing(saved):
    with pytest.raises(PacelineError, match="would import a module"):
        read_config(saved("algorithm: ppo\nenv: this:Env-v0"))


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab: #-é\n'", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_data_comes_back_as_it_was_written(tmp_path_factory, data):
    for name, dump in ("a.yml", yaml.safe_dump), ("a.json", json.dumps):
        (file := tmp_path_factory.getbasetemp() / name).write_text(dump([data, data]))
        assert documents.read(file) == [data, data]


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, len(ZOO)), st.integers(0, 9), st.text("&*!:-[]{}<,'\"\n 0e.", max_size=3))
def test_a_damaged_file_raises_only_our_errors(tmp_path_factory, start, length, typed):
    (file := tmp_path_factory.getbasetemp() / "damaged.yml").write_text(ZOO[:start] + typed + ZOO[start + length :])
    with contextlib.suppress(PacelineError):
        assert isinstance(read_config(file, "td3", "Pendulum-v1").run({}).plan().kwargs, dict)


@pytest.mark.skipif(not (SHARED / "zoo").is_dir(), reason="needs the Zoo's files")
def test_the_zoos_own_files():
    for file in (SHARED / "zoo").glob("*.yml"):
        assert documents.read(file) == yaml.safe_load(file.read_text())
    for file in (SHARED / "models" / "sb3").glob("*/config.yml"):
        algorithm, _, env = file.parent.name.partition("-")
        assert from_config(file, algorithm, env, n_envs=1).budget.steps >= 20_000


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("key.toml", "a" + ".a" * 100_000 + " = 1", "levels deep"),
        ("table.toml", "x = '''\n'''\n[a" + ' . "a"' * 20_000 + "]", "levels deep"),
        ("key.json", '{"a' + ".a" * 400 + '": 1}', "more than 20 dots"),
        ("long.json", '{"env_kwargs": {"' + "a" * 100_000 + '": 1}}', "key of over"),
        ("number.yml", "gamma: 0x" + "f" * 100_000, "300 digits"),
        ("text.yml", "gamma: '0x" + "f" * 9000 + "'", "300 digits"),
        ("aliases.yml", f"gamma: [&a '[{'1,' * 4000}]'{', *a' * 100}]", "aliases written out"),
    ],
    ids=lambda value: value[:12],
)
def test_what_would_take_long_to_read_or_to_quote_is_refused_in_few_words(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(PacelineError, match=words) as caught:
        from_config(tmp_path / name, "a2c", "CartPole-v1")
    assert len(str(caught.value)) < 1000


def test_dots_in_the_values_and_comments_of_toml_are_no_levels(tmp_path):
    dots = "a." * 30
    (tmp_path / "dots.toml").write_text(f'a = "{dots}" # {dots}\nb = """\n{dots}\n"""\nc = [{"0.5, " * 30}]')
    assert documents.read(tmp_path / "dots.toml") == {"a": dots, "b": f"{dots}\n", "c": [0.5] * 30}
