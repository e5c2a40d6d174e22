"""Callbacks, buffers, logs, noise and helpers, mostly against SB3's."""

import copy
import io
import json

import numpy as np
import pandas
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from paceline.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common import logger as sb3_logger
from stable_baselines3.common import monitor as sb3_monitor
from stable_baselines3.common import noise as sb3_noise
from stable_baselines3.common import torch_layers as sb3_layers
from stable_baselines3.common.sb2_compat import rmsprop_tf_like as sb3_rmsprop

from paceline import DQN, PPO, TD3, NoisyPolicy, engine
from paceline.common import buffers, callbacks, logger, monitor, noise, torch_layers, utils
from paceline.common.env_util import make_vec_env
from paceline.common.evaluation import evaluate_policy
from paceline.errors import FileError
from tests.probes import UNIT, Bandit, Counter, small, weights


def diary(base):
    class Diary(base):
        def _on_training_start(self):
            self.entries = [(self.locals["total_timesteps"], "infos" in self.locals, self.training_env.num_envs)]

        def _on_rollout_start(self):
            self.entries.append(("start", self.num_timesteps, self.logger.name_to_value.get("train/n_updates", 0)))

        def _on_step(self):
            step, info = self.locals, self.locals["infos"][0]
            arrays = step["new_obs"], step["rewards"], step["dones"], self.model._last_obs
            ending = info.get("episode", {}).get("r"), np.asarray(info.get("terminal_observation")).tolist()
            self.entries.append((self.n_calls, [x.tolist() for x in arrays], step["actions"].shape, ending, set(info)))
            return self.n_calls < 11

        def _on_rollout_end(self):
            self.entries.append(("end", self.num_timesteps))

        def _on_training_end(self):
            self.entries.append((self.num_timesteps, self.model._n_updates))

    return Diary()


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_callback_sees_what_it_would_in_sb3(name):
    options = (
        {"n_steps": 4, "batch_size": 4, "n_epochs": 2} if name == "PPO" else {"learning_starts": 1, "buffer_size": 99}
    )
    expected, mine, foreign = (diary(lib.BaseCallback) for lib in (sb3_callbacks, callbacks, sb3_callbacks))
    getattr(sb3, name)("MlpPolicy", Counter(), **options).learn(99, expected, log_interval=None)
    for callback in (mine, sb3_callbacks.CallbackList([foreign])):
        {"PPO": PPO, "DQN": DQN}[name]("MlpPolicy", Counter(), engine="eager", **options).learn(99, callback)
    assert mine.entries == foreign.entries == expected.entries


def test_sb3s_own_callbacks_and_logger_work_with_an_agent(tmp_path):
    agent = small(PPO, Counter(), n_steps=4, n_epochs=1, engine="eager")
    agent.set_logger(theirs := sb3_logger.configure(str(tmp_path), ["json"]))
    theirs.record("mine", 7)
    eval_env = sb3_monitor.Monitor(Counter())
    evaluation = sb3_callbacks.EvalCallback(eval_env, eval_freq=6, n_eval_episodes=1, verbose=0)
    with pytest.warns(UserWarning, match="not of the same type"):
        agent.learn(8, [evaluation, sb3_callbacks.CheckpointCallback(8, str(tmp_path))])
    rows = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert (rows[0]["mine"], rows[1]["eval/mean_reward"], "train/loss" in rows[1]) == (7, 6, False)
    assert PPO.load(tmp_path / "rl_model_8_steps").num_timesteps == 8
    assert vars(agent)["n_steps"] == 4


def test_the_rollout_buffer_agrees_with_the_locals_and_with_sb3s_estimates():
    steps = []

    class Check(callbacks.BaseCallback):
        def _on_step(self):
            steps.append(dict(self.locals))
            return True

        def _on_rollout_end(self):
            ours, starts = self.locals["rollout_buffer"], np.ones(2)
            theirs = sb3_buffers.RolloutBuffer(5, ours.observation_space, ours.action_space, "cpu", 0.95, 0.99, 2)
            for step in steps:
                columns = step["obs_tensor"].numpy(), step["actions"], step["rewards"], starts
                theirs.add(*columns, step["values"], step["log_probs"])
                starts = step["dones"]
            last = self.model.policy.predict_values(torch.tensor(steps[-1]["new_obs"])).detach()
            theirs.compute_returns_and_advantage(last, starts)
            for name in "observations actions rewards episode_starts values log_probs advantages returns".split():  # noqa: SIM905
                np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-5, strict=True)
            assert [len(batch.returns) for batch in ours.get(4)] == [4, 4, 2]
            steps.append("checked")

    env = make_vec_env(Counter, 2, env_kwargs={"lengths": (3, 9), "action_space": spaces.Box(-0.1, 0.1, (2,))})
    small(PPO, env, n_steps=5, n_epochs=1, engine="eager").learn(10, Check())
    assert steps[-1] == "checked"
    assert abs(steps[0]["actions"]).max() > abs(steps[0]["clipped_actions"]).max()


def test_a_callbacks_changes_to_rewards_and_advantages_are_learned_from():
    class Bonus(callbacks.BaseCallback):
        def _on_step(self):
            if self.verbose == 1:
                self.locals["rewards"] += 2
            return True

        def _on_rollout_end(self):
            buffer = self.model.rollout_buffer
            if self.verbose == 2:
                buffer.rewards += 2
                buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
            if self.verbose == 3:
                buffer.advantages += 2
                buffer.returns += 2

    def trained(bonus, way):
        env = Bandit(spaces.Discrete(2), lambda action: action + bonus)
        return weights(small(PPO, env, n_steps=8, n_epochs=3, engine="eager").learn(8, Bonus(way)))

    expected = trained(2, 0)
    assert [torch.allclose(trained(0, way), expected, atol=1e-6) for way in range(4)] == [False, True, True, True]


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 12), st.booleans(), st.booleans())
def test_a_replay_buffer_by_itself_holds_what_sb3s_does(n_envs, count, discrete, handles_timeouts):
    space = spaces.Discrete(99) if discrete else spaces.Box(0, 99, (2,))
    arguments = 5 * n_envs, space, space, "cpu", n_envs, False, handles_timeouts
    ours, theirs = buffers.ReplayBuffer(*arguments), sb3_buffers.ReplayBuffer(*arguments)
    random = np.random.default_rng(count)
    for time in range(count):
        observation, successor, action = random.integers(99, size=(3, n_envs, *space.shape)).astype(space.dtype)
        dones, cut = random.random((2, n_envs)) < 0.5
        infos = [{"TimeLimit.truncated": flag} for flag in dones & cut]
        for buffer in (ours, theirs):
            buffer.add(observation, successor, action, time * n_envs + np.arange(n_envs), dones, infos=infos)
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, strict=True)
    sample = ours.sample(6)
    rows, envs = np.divmod(sample.rewards.long().numpy()[:, 0], n_envs)
    expected = theirs._get_samples(rows % 5)
    assert [(x.shape, x.dtype) for x in sample[:5]] == [(x.shape, x.dtype) for x in expected[:5]]
    np.testing.assert_allclose(sample.actions, theirs.actions[rows % 5, envs], atol=1e-4)
    np.testing.assert_allclose(sample.dones[:, 0], (theirs.dones - theirs.timeouts)[rows % 5, envs])


def test_an_agent_takes_over_an_assigned_replay():
    agent = small(DQN, Counter(), engine="eager", replay_buffer_class=buffers.ReplayBuffer).learn(5)
    other = small(DQN, Counter(), engine="eager")
    other.replay_buffer = agent.replay_buffer
    assert (other.learn(3).replay_buffer.size(), isinstance(other.replay_buffer, buffers.ReplayBuffer)) == (8, True)


def test_a_logger_writes_as_sb3s_does():
    texts = []
    for lib in (logger, sb3_logger):
        made = lib.Logger(None, [lib.HumanOutputFormat(text := io.StringIO(), max_length=12)])
        for value in (1, 2, 6):
            made.record_mean("a/mean", value)
        made.record("a/a_very_long_name", "text")
        made.record("b/hidden", 1, exclude=("stdout",))
        made.debug("unseen")
        made.warn("seen", 1)
        made.dump()
        assert (len(made.name_to_value), made.name_to_value["a/mean"]) == (0, 0)
        texts.append([line.replace(" ", "").strip("-") for line in text.getvalue().splitlines()])
    assert texts[0] == texts[1]


@pytest.mark.parametrize("lib", [monitor, sb3_monitor])
def test_monitor_files_load_as_in_sb3(lib, tmp_path):
    class Flagged(Counter):
        def observe(self):
            self.info["Won"] = self.episode == 1
            return super().observe()

    for name in ("a", "b", "empty"):
        env = lib.Monitor(Flagged((2, 3)), str(tmp_path / name), info_keywords=("time", "label", "Won"))
        for length in () if name == "empty" else (2, 3):
            env.reset()
            [env.step(0) for _ in range(length)]
        env.close()
    expected = sb3_monitor.load_results(str(tmp_path))
    pandas.testing.assert_frame_equal(monitor.load_results(tmp_path), expected, atol=1e-5)
    for file in tmp_path.iterdir():  # as a spreadsheet saves it
        comment, _, table = file.read_text().partition("\n")
        table = table.replace(",", ";").replace(".", ",").replace("r;l;t", "R;L;T")
        file.write_text('"{}";;\n{}\n'.format(comment.replace('"', '""'), table), "utf-8-sig", newline="\r\n")
    pandas.testing.assert_frame_equal(monitor.load_results(tmp_path), expected, atol=1e-5)
    with pytest.raises(FileError, match="Give Monitor a filename"):
        monitor.load_results(tmp_path / "nothing")


@pytest.mark.parametrize("name", ["NormalActionNoise", "OrnsteinUhlenbeckActionNoise"])
def test_noise_called_by_hand_is_sb3s(name):
    series = []
    for lib in (noise, sb3_noise):
        np.random.seed(0)
        made = lib.VectorizedActionNoise(getattr(lib, name)(np.array([0.0, 1.0]), np.array([0.5, 2.0])), 2)
        series.append([made(), made(), made.reset([0]) or made()])
    np.testing.assert_allclose(*series, atol=1e-5, strict=True)


class Ramp(noise.ActionNoise):
    def reset(self):
        self.level = 0.0

    def __call__(self):
        self.level += 0.125
        return np.array([self.level])


def test_noise_written_for_sb3_runs_apart_for_each_env_and_a_new_sigma_is_used_and_saved(tmp_path):
    env = make_vec_env(iter([Counter((2,), UNIT), Counter((3,), UNIT)]).__next__, 2)
    agent = small(TD3, env, action_noise=Ramp(), learning_starts=0, gradient_steps=0)
    torch.nn.init.zeros_(agent.actor.mu[-2].weight), torch.nn.init.zeros_(agent.actor.mu[-2].bias)
    assert (8 * agent.learn(10).replay_buffer.actions[:5, :, 0].T).tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]

    agent.action_noise = noise.NormalActionNoise(np.zeros(1), np.ones(1), dtype=np.float32)
    noisy = NoisyPolicy(agent.policy, agent.action_noise)
    assert noisy.predict([0, 0])[0] != 0
    agent.action_noise._sigma *= 0
    assert noisy.predict([0, 0])[0] == 0
    agent.save(tmp_path / "td3")
    assert TD3.load(tmp_path / "td3").action_noise._sigma == 0


def test_tensorflows_rmsprop_is_sb3s_also_on_a_tape():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    options = {"lr": 0.1, "alpha": 0.9, "eps": 0.01, "weight_decay": 0.1}
    optimizer, reference = RMSpropTFLike([ours], **options), sb3_rmsprop.RMSpropTFLike([theirs], **options)
    step = engine.capture(lambda: engine.minimize(ours.pow(4).sum(), optimizer))
    for _ in range(5):
        step()
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        reference.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


def test_small_helpers_are_sb3s():
    arguments = 3, 2, [4, 5], torch.nn.Tanh, True, False, [torch.nn.BatchNorm1d], [torch.nn.LayerNorm]
    assert repr(torch_layers.create_mlp(*arguments)) == repr(sb3_layers.create_mlp(*arguments))
    for fraction in (0.3, 1, 2):
        ours, theirs = (lib.LinearSchedule(1, 0.1, fraction) for lib in (utils, sb3.common.utils))
        assert [ours(x) for x in (1, 0.8, 0)] == pytest.approx([theirs(x) for x in (1, 0.8, 0)])


def test_set_random_seed_repeats_a_run():
    def run():
        agent = small(PPO, "CartPole-v1", n_steps=8, n_epochs=1, batch_size=4, engine="eager", seed=None)
        agent.set_parameters(start)
        agent.set_random_seed(3)
        return weights(agent.learn(8))

    start = small(PPO, "CartPole-v1").get_parameters()
    assert torch.equal(run(), run())


def test_evaluation_gives_the_same_through_an_overridden_predict_and_through_a_copy():
    class Counting(PPO):
        calls = 0

        def predict(self, *args, **kwargs):
            self.calls += 1
            return super().predict(*args, **kwargs)

    agents = [small(cls, "CartPole-v1", engine="eager") for cls in (PPO, Counting)]
    results = [
        evaluate_policy(agent, make_vec_env("CartPole-v1", seed=0), 2, deterministic=False, return_episode_rewards=True)
        for agent in (copy.deepcopy(agents[0]), *agents)
    ]
    assert results[0] == results[1] == results[2]
    assert agents[1].calls == sum(results[0][1])


HELD = {}


def through_a_global():
    return HELD["agent"].policy


@pytest.mark.parametrize("way", ["model", "locals", "kept", "global", "closure"])
def test_however_a_callback_gets_to_the_policy_its_change_holds_from_the_next_step(way):
    agent = small(PPO, env := Bandit(spaces.Discrete(2), float), n_steps=999)

    class Swap(callbacks.BaseCallback):
        def _on_training_start(self):
            self.kept = [self.model.policy] if way == "kept" else None

        def _on_step(self):
            if self.n_calls == 300:
                self.find().action_net.bias.data = torch.tensor([0.0, 50.0])
            return self.n_calls < 320

        find = {
            "model": lambda self: self.model.policy,
            "locals": lambda self: self.locals["self"].policy,
            "kept": lambda self: self.kept[0],
            "global": lambda self: through_a_global(),
            "closure": lambda self: agent.policy,
        }[way]

    HELD["agent"] = agent
    agent.learn(999, Swap())
    assert (set(env.actions[280:300]), set(env.actions[300:])) == ({0, 1}, {1})
