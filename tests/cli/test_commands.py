import collections
import csv
import json
import os
import signal
import subprocess
import sys
import time
import warnings

import gymnasium as gym
import pytest

from paceline import A2C, PPO, cli
from paceline.algorithms import ALGORITHMS
from paceline.experiments import opening
from paceline.reporting.tables import read_numbers, read_rows
from tests.probes import Counter, small

MY_ENV = """
import gymnasium as gym, numpy as np, paceline

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def __init__(self, pay=1.0):
        self.pay = pay
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}

class Same(paceline.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 1)
    def forward(self, x):
        return x

gym.register("Mine-v0", Mine, disable_env_checker=True)
"""


@pytest.fixture
def paceline(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder. Gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["paceline", *line.split()])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


def in_new_process(line, folder):
    return subprocess.run([sys.executable, "-m", "paceline", *line.split()], cwd=folder, capture_output=True, text=True)


def test_train_writes_a_run_that_evaluate_reads(paceline, tmp_path):
    code, out, err = paceline(
        "train PPO CartPole-v1 --steps 2e3 --seed 1 --set n_epochs=2 --env-arg max_episode_steps=9"
    )
    run = tmp_path / "runs" / "ppo-CartPole-v1-1"
    assert (code, "paceline evaluate runs/ppo-CartPole-v1-1" in out) == (0, True)
    assert "100%  2,048 steps  return" in err
    assert "\x1b" not in err

    params = json.loads((run / "params.json").read_text())
    assert [params[key] for key in ("seed", "n_epochs", "n_envs", "n_steps", "vf_coef")] == [1, 2, 8, 128, 0.5]
    with (run / "progress.csv").open() as file:
        assert [row["time/total_timesteps"] for row in csv.DictReader(file)] == ["1024", "2048"]
    header, *episodes = (run / "monitor.csv").read_text().splitlines()
    assert json.loads(header[1:])["env_id"] == "CartPole-v1"
    assert 2048 - 8 * 9 <= sum(int(row["l"]) for row in csv.DictReader(episodes)) <= 2048

    result = json.loads(paceline(f"evaluate {run} --episodes 7 --json")[1])
    assert (result["episodes"], result["std_return"] < 1, 8 <= result["mean_return"] <= 9) == (7, True, True)
    assert "return 3.0 ± 0.0" in paceline(f"evaluate {run}/model --env-arg max_episode_steps=3")[1]


def test_a_budget_of_episodes_and_no_overwriting(paceline, tmp_path):
    assert paceline("train dqn CartPole-v1 --episodes 3 --out run --quiet")[0] == 0
    assert len((tmp_path / "run" / "monitor.csv").read_text().splitlines()) == 2 + 3
    before = (tmp_path / "run" / "model.zip").read_bytes()
    code, _, err = paceline("train dqn CartPole-v1 --episodes 3 --out run")
    assert (code, "already holds files" in err) == (1, True)
    assert (tmp_path / "run" / "model.zip").read_bytes() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train pop CartPole-v1", "Did you mean 'ppo'?"),
        ("train ppo cartpole", "Did you mean 'CartPole-v1'?"),
        ("train ppo CartPole-v7", "Did you mean 'CartPole-v1'?"),
        ("train ppo nowhere:Env-v0", "No module named 'nowhere'"),
        ("train ppo CartPole-v1 --set gama=0.9", "Did you mean 'gamma'?"),
        ("train ppo CartPole-v1 --set gamma=0,9", "gamma must be a number from 0 to 1"),
        ("train ppo CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train ppo CartPole-v1 --set n_envs=0", "n_envs must be"),
        ("train ppo Pendulum-v1 --set policy_kwargs.log_std_init=x", "log_std_init"),
        ("train ppo CartPole-v1 --steps many", "steps must be"),
        ("train ppo CartPole-v1 --seed -1", "seed must be"),
        ("train ppo CartPole-v1 --env-arg gravity=1", "gravity"),
        ("train ppo CartPole-v1 --allow nowhere", "--allow nowhere failed"),
        ("train ppo CartPole-v1 --allow /somewhere/mine.py", "below the current folder"),
        ("train ppo Mine-v7", "--allow MODULE"),
        ("train ppo CartPole-v1 --workers 0", "workers must be"),
        ("sweep ppo --env CartPole-v1 --seeds 2 --out out --set seed=3", "--first-seed"),
        ("train ppo CartPole-v1 --set n_timesteps=9", "Did you mean 'steps'?"),
        ("train ppo CartPole-v1 --set net_arch=[8]", "Did you mean 'policy_kwargs.net_arch'?"),
        ("tune ppo CartPole-v1 --search gamma=loguniform(0.9,1)", "Choose from: uniform, log,"),
        ("train td3 CartPole-v1", "These can: A2C, DQN"),
        ("train ppo CartPole-v1 --patience 3", "need --eval-every"),
        ("train ppo CartPole-v1 --log jsnol", "Did you mean 'jsonl'?"),
        ("train ppo CartPole-v1 --record-every 2 --record-format avi", "avi"),
        ("train ppo CartPole-v1 --workers 9", "from 1 to 8 workers"),
        ("train ppo CartPole-v1 --set frame_stak=4", "Did you mean 'frame_stack'?"),
        ("train ppo CartPole-v1 --set env_wrapper=FlatenObservation --record-every 2", "'FlattenObservation'?"),
        ("train ppo CartPole-v1 --set policy=Mlp --record-every 2", "MlpPolicy"),
        ("train ppo", "Name an algorithm and an env"),
        ("train ppo CartPole-v1 --config nowhere.yml", "no settings file nowhere.yml"),
        ("resume nowhere", "no checkpoint"),
        ("evaluate missing", "There is no file missing"),
        ("evaluate .", "holds no model.zip"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(paceline, tmp_path, line, message):
    code, _, err = paceline(line)
    assert (code, err.count("\n"), err.startswith("error: ")) == (1, 1, True)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_recorded_run_resumes_and_is_overwritten_only_when_asked(paceline, tmp_path):
    train = "train a2c FrozenLake-v1 --out run --seed 0 --env-arg max_episode_steps=1 --record-format ttyrec"
    recordings = lambda: sorted(int(path.stem[8:]) for path in (tmp_path / "run" / "recordings").iterdir())  # noqa: E731
    assert paceline(f"{train} --steps 10 --record-every 4 --eval-every 5 --eval-episodes 2")[0] == 0
    assert recordings() == [0, 4, 8]
    assert "Finished after 20 steps" in paceline("resume run --steps 20")[1]
    assert recordings() == [0, 4, 8, 12, 16]
    assert read_numbers(tmp_path / "run" / "evaluations.csv")["step"] == [5, 10, 15, 20]
    assert "device must be" in paceline("resume run --device abacus")[2]
    assert "taken 20 steps already" in paceline("resume run --steps 10")[2]

    assert paceline(f"{train} --steps 5 --record-every 2")[0] == 1
    assert paceline(f"{train} --steps 5 --record-every 2 --overwrite --set gama=1")[0] == 1
    assert recordings() == [0, 4, 8, 12, 16]
    assert paceline(f"{train} --steps 5 --record-every 2 --overwrite")[0] == 0
    assert recordings() == [0, 2, 4]


def test_recording_makes_only_one_env_more_than_it_needs(paceline, monkeypatch):
    made, make = [], gym.make
    monkeypatch.setattr(gym, "make", lambda *args, **kwargs: made.append(kwargs) or make(*args, **kwargs))
    options = "--set n_envs=3 --set diagnostics=false --set engine=eager --record-every 1 --record-format ttyrec"
    assert paceline(f"train a2c FrozenLake-v1 --steps 15 {options}")[0] == 0
    assert made == [{}, *[{"render_mode": "ansi"}] * 3]  # the first tells which modes there are


def test_wrappers_are_made_again_by_every_command(paceline, tmp_path):
    wrappers = "--set env_wrapper=[{TimeLimit:{max_episode_steps:2}},FlattenObservation] --set frame_stack=3"
    options = "--set env_kwargs.is_slippery=false --set engine=eager --record-every 2 --record-format ttyrec"
    assert paceline(f"train a2c FrozenLake-v1 --out run --steps 10 --eval-every 10 {wrappers} {options}")[0] == 0
    assert "Finished after 20 steps" in paceline("resume run --steps 20")[1]
    assert read_numbers(tmp_path / "run" / "evaluations.csv")["mean_length"] == [2, 2]
    assert A2C.load("run/model").observation_space.shape == (3, 16)
    assert opening.wrapper_names(tmp_path / "run" / "model.zip") == ["TimeLimit", "FlattenObservation", "FrameStack"]
    assert len(list((tmp_path / "run" / "recordings").iterdir())) == 5
    assert "length 2.0" in paceline("evaluate run --episodes 1")[1]
    assert "length 2.0" in paceline("evaluate run --episodes 1 --env FrozenLake-v1")[1]
    assert "length 2" in paceline("play run --episodes 1 --speed inf --env-arg render_mode=ansi")[1]


def test_a_settings_file_names_the_run_and_options_override_it(paceline, tmp_path):
    (tmp_path / "a.toml").write_text('algorithm = "ppo"\nenv = "CartPole-v1"\nsteps = 8\nn_steps = 8\ngamma = 0.5')
    assert paceline("train --config a.toml --out run --set gamma=0.25 --set engine=eager --set batch_size=8")[0] == 0
    params = json.loads((tmp_path / "run" / "params.json").read_text())
    assert [params[key] for key in ("steps", "n_steps", "gamma", "n_envs")] == [8, 8, 0.25, 1]


def test_frozen_results_are_kept_by_condition_and_added_to(paceline, tmp_path):
    small(PPO, "CartPole-v1").save("model")

    def counts(options):
        assert paceline(f"evaluate model --out results --episodes 2 {options}")[0] == 0
        rows = read_rows(tmp_path / "results" / "results.csv")
        return collections.Counter((row["variant"], row["env_args"], row["seed"]) for row in rows)

    plain, again, short = ("default", "{}", "0"), ("default", "{}", "1"), ("default", '{"max_episode_steps": 3}', "0")
    assert counts("") == {plain: 2}
    assert counts("") == counts("--seed 1") == {plain: 2, again: 2}
    assert counts("--env-arg max_episode_steps=3") == {plain: 2, again: 2, short: 2}
    assert counts("--overwrite --variant default --variant stochastic") == {
        plain: 2,
        short: 2,
        ("stochastic", "{}", "0"): 2,
    }
    assert "Did you mean 'stochastic'?" in paceline("evaluate model --variant stocastic")[2]


def test_a_model_of_an_unregistered_env_asks_for_one(paceline):
    small(PPO, Counter()).save("model")
    assert "Name one with --env" in paceline("evaluate model.zip")[2]
    assert "observation space" in paceline("evaluate model.zip --env CartPole-v1")[2]


@pytest.mark.slow
def test_a_users_module_is_imported_only_when_allowed(tmp_path):
    (tmp_path / "my_env.py").write_text(MY_ENV)
    options = "--steps 10 --out run --env-arg pay=2.5 --allow my_env --set policy_kwargs.features_extractor_class=Same"
    assert in_new_process(f"train a2c my_env:Mine-v0 {options}", tmp_path).returncode == 0
    assert "--allow MODULE" in in_new_process("evaluate run", tmp_path).stderr
    assert "return 2.5" in in_new_process("evaluate run --allow my_env", tmp_path).stdout
    failed = in_new_process("train a2c my_env:Mine-v0 --env-arg pay=nan", tmp_path)
    assert "error: Mine-v0 (env 0) gave nan in reward at step 1" in failed.stderr
    assert "Traceback" not in failed.stderr


def test_advice_names_the_users_module_and_their_fault_is_not_buried(paceline, tmp_path, monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", dict(gym.registry))
    monkeypatch.setattr(gym, "registry", gym.envs.registration.registry)
    (tmp_path / "my_envs").mkdir()
    (tmp_path / "my_envs" / "mine.py").write_text(MY_ENV.replace("self.pay, True", "1 / self.pay, True"))
    train = "train a2c Mine-v0 --allow my_envs/mine.py --steps 5 --set Engine=eager --quiet"
    advice = paceline(f"{train} --env-arg pay=4")[1].partition("Next: paceline ")[2]
    assert advice == "evaluate runs/a2c-Mine-v0-1 --allow my_envs.mine\n"
    assert "return 0.2" in paceline(f"{advice} --episodes 1")[1]
    code, _, err = paceline(f"{train} --env-arg pay=0")
    assert (code, err.count("File "), "mine.py" in err, "ZeroDivisionError" in err) == (1, 1, True, True)

    (tmp_path / "needy.py").write_text("import nowhere")
    assert "it imports nowhere, which is missing" in paceline("evaluate runs --allow needy")[2]
    assert "such as runs/a2c-Mine-v0-1/model.zip" in paceline("evaluate runs")[2]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_ctrl_c_keeps_the_model(tmp_path):
    command = [sys.executable, "-m", "paceline", "train", "ppo", "CartPole-v1", "--steps", "1e9", "--out", "run"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=restore)
    try:
        progress, deadline = tmp_path / "run" / "progress.csv", time.monotonic() + 120
        while not (progress.exists() and progress.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "paceline resume run" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert PPO.load(tmp_path / "run" / "model").n_updates > 0


def test_help_names_every_algorithm_and_needs_no_torch(paceline):
    assert all(name in paceline("train --help")[1] for name in ALGORITHMS)
    script = "import sys, paceline.cli; print({'torch', 'numpy', 'gymnasium'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
