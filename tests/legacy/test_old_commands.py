"""evaluate, convert and report, on old files."""

import io
import json
import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from paceline import PPO, Agent, Policy, Replay, archive
from paceline.common import vec_env
from paceline.common.legacy import normalization
from paceline.errors import FileError, SpaceError
from paceline.experiments import converting, opening
from paceline.reporting.report.runs import STEPS, find_runs, read_run
from tests.cli.test_commands import paceline  # noqa: F401
from tests.legacy import old_files
from tests.legacy.old_files import OFF_CENTRE, VECTOR, Noise, made_by_sb3, observations

MODELS = Path(__file__).parents[3] / "shared" / "models"
pytestmark = pytest.mark.filterwarnings("ignore:Observations are normalised")


def normalized(folder, make_env, policy="MlpPolicy", **options):
    """Saves an agent and the statistics beside it. Gives a function from raw observations to its actions."""
    wrapper = VecNormalize(DummyVecEnv([make_env]), clip_obs=1.5, **options)
    agent = made_by_sb3(sb3.PPO, wrapper, policy, n_epochs=1).learn(8)
    agent.save(folder / "old.zip")
    wrapper.save(folder / "vec_normalize.pkl")
    return lambda batch: agent.predict(wrapper.normalize_obs(batch), deterministic=True)[0]


def test_only_the_commands_take_the_statistics_beside_a_file(paceline, tmp_path):  # noqa: F811
    expected, batch = normalized(tmp_path, lambda: gym.make("Pendulum-v1")), observations(VECTOR)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.warns(UserWarning, match="no longer has Pendulum-v0"):
        code, out, _ = paceline("convert old new --env Pendulum-v0 --set gamma=0.5")
    assert (code, out) == (0, "Wrote new.zip: a PPO agent for Pendulum-v1, which normalises as in vec_normalize.pkl.\n")
    agent = PPO.load("new", "Pendulum-v1", engine="eager")
    for each in (agent, Policy.load("new"), opening.open_policy(Path("old.zip"))[1]):
        np.testing.assert_allclose(each.predict(batch, deterministic=True)[0], expected(batch), atol=1e-5)
    assert not PPO.load("old").policy.normalizer.is_active
    assert not opening.open_policy(Path("old.zip"), no_stats=True)[1].normalizer.is_active
    assert agent.gamma == 0.5
    assert agent.learn(8, reset_num_timesteps=False).policy.normalizer.observations["0"].count > 16

    brief = "--episodes 1 --max-episode-steps 20 --json"
    scores = [json.loads(paceline(f"evaluate {each} {brief}")[1]) for each in ("new.zip", "old --env Pendulum-v1")]
    assert scores[0] == scores[1]
    for line, complaint in {
        "convert old.zip old --overwrite": "is the old file itself",
        "convert old.zip new": "add --overwrite",
        "convert new.zip newer": "already a Paceline file",
        "convert old.zip newer --stats old.zip": "not a normalization file",
        "evaluate old.zip": "Name one with --env",
    }.items():
        code, _, err = paceline(line)
        assert (code, complaint in err) == (1, True)
    assert before == {file: file.read_bytes() for file in before}

    Path("vec_normalize.pkl").rename("elsewhere")
    Path("stats.pkl").write_bytes(Path("elsewhere").read_bytes())
    for line in ("evaluate old", "export old old.onnx", "convert old bare"):
        code, _, err = paceline(line)
        assert (code, "trained under VecNormalize" in err, "Perhaps they are in stats.pkl" in err) == (1, True, True)
    assert paceline("convert elsewhere stats")[0] == 0
    assert json.loads(paceline(f"evaluate old --env Pendulum-v1 --stats stats.zip {brief}")[1]) == scores[0]


def test_a_file_that_cannot_tell_asks_about_statistics_beside_it(tmp_path):
    wrapper = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    made_by_sb3(sb3.SAC, wrapper).save(file := tmp_path / "old.zip")
    (tmp_path / "other.pkl").write_bytes(pickle.dumps({"not": "statistics"}))
    assert not opening.open_policy(file)[1].normalizer.is_active
    wrapper.save(tmp_path / "stats.pkl")
    with pytest.raises(FileError, match=r"doesn't tell.*stats\.pkl"):
        opening.open_policy(file)


def test_a_file_that_cannot_tell_is_exported_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.policies.export.onnx.trace", lambda flat: 1 / 0)  # which would take seconds
    made_by_sb3(sb3.SAC, gym.make("Pendulum-v1")).save(file := tmp_path / "old.zip")
    saved_again = old_files.saved(Policy.load(file))

    def warnings_of(policy, **options):
        with warnings.catch_warnings(record=True, action="always") as caught, pytest.raises(ZeroDivisionError):
            policy.export(tmp_path / "policy.onnx", **options)
        return ["VecNormalize" in str(each.message) for each in caught if each.category is UserWarning]

    for policy in (Policy.load(file), Policy.load(saved_again), opening.open_policy(file)[1]):
        assert warnings_of(policy) == [True]
    assert warnings_of(Policy.load(file), stats=False) == warnings_of(opening.open_policy(file, no_stats=True)[1]) == []


def test_an_old_wrapper_loads_and_a_model_saved_under_it_keeps_a_snapshot(tmp_path):
    expected, batch = normalized(tmp_path, lambda: Noise(VECTOR, OFF_CENTRE)), observations(VECTOR)
    wrapper = vec_env.VecNormalize.load(
        tmp_path / "vec_normalize.pkl", vec_env.DummyVecEnv([lambda: Noise(VECTOR, OFF_CENTRE)])
    )
    agent = PPO.load(tmp_path / "old", wrapper, engine="eager")
    np.testing.assert_allclose(
        agent.predict(wrapper.normalize_obs(batch), deterministic=True)[0], expected(batch), atol=1e-5
    )
    PPO.load(old_files.saved(agent)).save(new := tmp_path / "apart" / "new.zip")
    found = opening.open_policy(new)[1].predict(batch, deterministic=True)[0]
    np.testing.assert_allclose(found, expected(batch), atol=1e-5)
    assert not Policy.load(new).normalizer.is_active


def test_statistics_of_some_keys_leave_the_others_alone(tmp_path):
    space = spaces.Dict([("z", VECTOR), ("raw", spaces.Box(-9, 9, (2,))), ("count", spaces.Discrete(3))])
    expected = normalized(tmp_path, lambda: Noise(space, OFF_CENTRE), "MultiInputPolicy", norm_obs_keys=["z"])
    opening.open_policy(tmp_path / "old.zip")[1].save(tmp_path / "policy")
    batch = observations(space)
    found = Policy.load(tmp_path / "policy").predict(batch, deterministic=True)[0]
    np.testing.assert_allclose(found, expected(batch), atol=1e-5)
    (tmp_path / "other.pkl").write_bytes(pickle.dumps(VecNormalize(DummyVecEnv([Noise]))))
    with pytest.raises(SpaceError, match="statistics are of"):
        opening.open_policy(tmp_path / "old.zip", tmp_path / "other.pkl")


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("m_20_steps.zip", ["m_vecnormalize_10_steps.pkl", "m_vecnormalize_20_steps.pkl", "vecnormalize.pkl"], 1),
        ("m_30_steps.zip", ["m_vecnormalize_10_steps.pkl"], None),
        ("Env-v1.zip", ["Env-v1/vecnormalize.pkl"], 0),
        ("best_model.zip", ["Env-v1.zip", "Env-v1/vecnormalize.pkl"], 1),
        ("b.zip", ["a.zip", "a/vecnormalize.pkl"], None),
        ("b.zip", ["a_vecnormalize.pkl", "b_vecnormalize.pkl"], 1),
        ("Env-v1.pkl", ["Env-v1/ret_rms.pkl", "Env-v1/obs_rms.pkl"], 1),
        ("c.zip", ["a_vecnormalize.pkl", "b_vecnormalize.pkl"], FileError),
    ],
)
def test_statistics_are_found_where_people_keep_them(model, others, expected, tmp_path):
    for name in (model, *others):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if expected is FileError:
        with pytest.raises(FileError, match="--stats"):
            normalization.find_beside(tmp_path / model)
    else:
        assert normalization.find_beside(tmp_path / model) == (
            None if expected is None else tmp_path / others[expected]
        )


def test_acktr_converts_to_a_policy_with_its_statistics_and_its_env(paceline):  # noqa: F811
    space, moments = (
        gym.make("CartPole-v1").observation_space,
        "stable_baselines.common.running_mean_std.RunningMeanStd",
    )
    layers = {"vf/w": np.ones((4, 1)), "vf/b": np.ones(1), "pi/w": np.eye(4, 2), "pi/b": np.zeros(2)}
    Path("CartPole-v1.pkl").write_bytes(old_files.sb2_file({"kfac_clip": 1}, layers, space, spaces.Discrete(2)).read())
    for name, mean in {"obs_rms.pkl": np.array([1.0, 0, 0, 0]), "ret_rms.pkl": np.float64(0)}.items():
        Path(name).write_bytes(old_files.dumps(old_files.old(moments, mean=mean, var=mean * 0 + 4, count=9), 3))
    code, out, _ = paceline("convert CartPole-v1.pkl new")
    assert (code, "ACKTR, for inference for CartPole-v1" in out) == (0, True)
    policy = Policy.load("new")
    assert policy.predict([[0.9, 0, 0, 0], [1.1, 0, 0, 0]], deterministic=True)[0].tolist() == [1, 0]
    assert policy.normalizer.returns.var == 4
    assert json.loads(paceline("evaluate new.zip --episodes 1 --json")[1])["env"] == "CartPole-v1"


def test_a_replay_converts(paceline):  # noqa: F811
    made_by_sb3(sb3.DQN, Noise(), learning_starts=99).learn(8).save_replay_buffer("old")
    assert paceline("convert old new")[:2] == (0, "Wrote new.zip: a replay file.\n")
    with archive.reading("new", "replay") as content:
        assert "origin" not in content
    assert Replay.load("new")[7].reward == 8


def test_an_atari_agent_gets_the_usual_preprocessing(tmp_path):
    env = Noise(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(6))
    made_by_sb3(sb3.A2C, env, "CnnPolicy").save(file := tmp_path / "PongNoFrameskip-v4.zip")
    converting.convert(file, new := tmp_path / "new.zip", env=None, stats=None, no_stats=False, settings={})
    plan = opening.plan_for(new, None, {})
    assert (plan.id, [each.name for each in plan.wrappers]) == (file.stem, ["AtariPreprocessing", "FrameStack"])


def test_a_run_of_sb3_is_read_as_sb3_reads_it(tmp_path):
    short = {"env_id": "CartPole-v1", "seed": 0, "env_kwargs": {"max_episode_steps": 15}}
    agent = made_by_sb3(sb3.A2C, make_vec_env(n_envs=2, monitor_dir=tmp_path, **short))
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    evaluation = EvalCallback(make_vec_env(**short), eval_freq=30, n_eval_episodes=2, log_path=tmp_path, verbose=0)
    agent.learn(128, evaluation, log_interval=4)
    ((folder, name),) = find_runs([tmp_path])
    run, expected = read_run(folder, name), load_results(tmp_path)
    assert (run.env, run.problems, len(expected) > 2) == ("CartPole-v1", [], True)
    for key in "rlt":
        np.testing.assert_allclose(run.episodes[key], expected[key], atol=1e-5)
    assert run.evaluations["default"]["step"].tolist() == [60, 120]
    np.testing.assert_allclose(run.evaluations["default"]["mean_return"], np.mean(evaluation.evaluations_results, 1))
    assert np.nanmax(run.progress[STEPS]) == 128


@pytest.mark.parametrize(
    "text",
    [
        '#{"t_start": 5.5, "env_id": "E-v0"}\nr,l,t\r\n1.5,3,0.25\r\n2.5,4,2.0\r\n',
        '\ufeff"#{""t_start"": 5.5"," ""env_id"": ""E-v0""}",\r\nR,L,T\r\n1.5,3,0.25\r\n,,\r\n2.5,4,2\r\n',
        'sep=;\r\n"#{""t_start"": 5.5, ""env_id"": ""E-v0""}";;\r\nr;l;t\r\n1,5;3;0,25\r\n2,5;4;2\r\n',
    ],
    ids=["clean", "commas", "semicolons"],
)
def test_monitor_files_join_as_spreadsheets_save_them(text, tmp_path):
    (tmp_path / "0.monitor.csv").write_bytes(text.encode())
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 5, "env_id": "other"}\nr,l,t\n9,1,1\n')
    (tmp_path / "progress.csv").write_text("EpRewMean,total_timesteps\n7,100\n")  # as in Stable-Baselines 2
    run = read_run(tmp_path, "run")
    assert (run.env, run.episodes["r"].tolist(), run.episodes["t"].tolist()) == ("E-v0", [1.5, 9, 2.5], [0.75, 1, 2.5])
    assert (run.progress[STEPS], run.progress["rollout/ep_rew_mean"]) == (100, 7)


def test_a_damaged_evaluations_file_is_left_out_of_a_report(tmp_path):
    np.savez(file := io.BytesIO(), timesteps=[1, 2], results=np.array([[1], [2, 3]], object))
    (tmp_path / "evaluations.npz").write_bytes(file.getvalue())
    assert "evaluations.npz is damaged" in read_run(tmp_path, "run").problems[0]


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs the trained agents of the RL Zoos")
@pytest.mark.filterwarnings("ignore:(Gymnasium no longer|The policy was)")
def test_the_agents_of_the_zoos_open_and_fit_their_envs():
    """benchmarks/old_agents.py scores them."""
    for run in filter(Path.is_dir, MODELS.glob("sb?/*")):
        file, policy = opening.open_policy(run)
        assert policy.normalizer.is_active == any(run.glob("[ov][be][sc]*.pkl"))
        if not run.name.startswith("acktr"):
            agent = Agent.load(file, opening.env_id_for(file, None), n_envs=1, engine="eager")
            assert run.name.replace("ppo2", "ppo").startswith(f"{type(agent).__name__.lower()}-")
        if run.parent.name == "sb3":
            assert read_run(run, run.name).evaluations["default"]["mean_return"].size
