"""The places where researchers change an algorithm, each against what can be worked out another way."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from paceline import A2C, DQN, PPO, QRDQN, SAC, TD3, TRPO, MaskablePPO, RecurrentPPO
from paceline.errors import SettingError, SpaceError
from paceline.policies import DQNPolicy, Network, TD3Policy
from tests.probes import MODES, UNIT, Bandit, Counter, name_of, reloaded, small, usual_env, vector, weights


@pytest.mark.parametrize(
    ("cls", "optimizer"), [(A2C, None), (PPO, None), (TRPO, None), (QRDQN, None), (SAC, "critic"), (TD3, "actor")]
)
@pytest.mark.thinned(4)
def test_an_added_loss_is_minimised_and_logged(cls, optimizer):
    class Pulled(cls):
        def setup(self):
            super().setup()
            self.point = self.add_variable("point", 0.0)
            self.optimizers[optimizer or "policy"].add_param_group({"params": [self.point]})
            self.add_loss("pull", lambda batch: (self.point - 1 + 0 * batch.weight.mean()).square(), optimizer)

    quick = {name: x for name, x in {"n_steps": 5, "n_epochs": 1}.items() if cls in (PPO, TRPO)}
    quick = {name: x for name, x in quick.items() if name in cls.Settings.kinds()}
    sgd = {"optimizer_class": torch.optim.SGD}
    limitless = {"max_grad_norm": None} if "max_grad_norm" in cls.Settings.kinds() else {}
    agent = small(Pulled, usual_env(cls), learning_rate=1e-3, policy_kwargs=sgd, **quick, **limitless).learn(30)
    steps = agent.n_updates * {TRPO: 10, TD3: 0.5}.get(cls, 1)
    if cls is QRDQN:
        assert agent.logger.name_to_value["train/loss"] > agent.logger.name_to_value["train/pull"] > 0.9
    assert agent.point.item() == pytest.approx(1 - (1 - 2e-3) ** int(steps), rel=1e-4)
    assert steps > 0


def test_a_loss_that_cannot_take_effect_is_named():
    class OwnUpdate(DQN):
        def update(self, batch):
            pass

    agent = small(OwnUpdate, "CartPole-v1")
    with pytest.raises(SettingError, match="no optimiser 'critic'"):
        agent.add_loss("mine", lambda batch: batch.reward.mean(), "critic")
    agent.add_loss("mine", lambda batch: batch.reward.mean())
    with pytest.warns(UserWarning, match="mine was never minimised"):
        agent.learn(30)
    with pytest.warns(UserWarning, match="can't hold the loss mine"):
        agent.save(io.BytesIO())


class Linear(Network):
    def __init__(self, policy, outputs, actions=0):
        super().__init__(policy, is_critic=bool(actions))
        self.layer = nn.Linear(self.features_dim + 2 * actions, outputs)

    def forward(self, observation, action=None):
        features = self.extract_features(observation)
        return self.layer(features) if action is None else [self.layer(torch.cat([features, action, action**2], 1))]


class LinearDQNPolicy(DQNPolicy):
    def make_q_net(self):
        return Linear(self, self.action_space.n)


class QuadraticCriticPolicy(TD3Policy):
    def make_critic(self, features_extractor=None):
        return Linear(self, 1, actions=1)


def test_a_q_network_of_ones_own_learns_the_payoffs_and_is_loaded():
    agent = small(DQN, Bandit(spaces.Discrete(2), lambda action: 1 + action), LinearDQNPolicy, learning_rate=0.03)
    loaded = reloaded(agent.learn(300))
    assert loaded.q_net_target(torch.ones(1, 1))[0].tolist() == pytest.approx([1, 2], abs=0.05)


def test_a_critic_of_ones_own_leads_the_actor_to_the_best_action():
    env = Bandit(UNIT, lambda action: -((action[0] - 0.3) ** 2))
    agent = small(TD3, env, QuadraticCriticPolicy, learning_starts=100, learning_rate=1e-3, critic_learning_rate=0.05)
    agent.learn(100).train(gradient_steps=600)
    assert agent.predict([1.0], deterministic=True)[0] == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("mode", MODES)
def test_the_estimator_that_a_subclass_extends_is_the_one_that_the_kernel_computes(mode):
    class Doubling(PPO):
        def advantage_estimates(self, *arrays):
            return 2 * super().advantage_estimates(*arrays)

    makers = [lambda: Counter((2, 3)), lambda: Counter((4,))]
    agents = [small(cls, vector(makers, mode), n_steps=13, n_epochs=1, engine="eager") for cls in (PPO, Doubling)]
    usual, doubled = (agent.learn(1).rollout.annotations["advantage"] for agent in agents)
    assert np.count_nonzero(usual) == agents[0].num_timesteps
    np.testing.assert_allclose(doubled, 2 * usual, rtol=1e-5)


def test_estimates_of_another_shape_are_refused():
    flat = type("Flat", (A2C,), {"advantage_estimates": lambda self, rewards, *_: rewards.ravel()})
    with pytest.raises(SpaceError, match=r"\[steps, envs\], which is \(5, 1\)"):
        small(flat, "CartPole-v1", engine="eager").learn(5)


def test_updates_by_hand_are_those_of_learn():
    by_learn = small(SAC, "Pendulum-v1", train_freq=30, gradient_steps=7).learn(30)
    by_hand = small(SAC, "Pendulum-v1", train_freq=30, gradient_steps=0).learn(30)
    by_hand.train(7)
    assert (by_hand.n_updates, torch.equal(weights(by_hand), weights(by_learn))) == (7, True)

    by_learn, by_hand = small(PPO, "CartPole-v1").learn(64), small(PPO, "CartPole-v1")
    with pytest.raises(SettingError, match="needs a rollout"):
        by_hand.train()
    by_hand.sampler.collect(64)
    by_hand.train()
    assert torch.equal(weights(by_hand), weights(by_learn))


@pytest.mark.parametrize("cls", [DQN, SAC], ids=name_of)
def test_update_takes_a_sample_of_the_replay(cls):
    by_train, by_update = (small(cls, usual_env(cls), engine="eager").learn(20) for _ in range(2))
    by_train.train(1)
    by_update.update(by_update.replay_buffer.sample(32))
    assert torch.equal(weights(by_update), weights(by_train))


def test_an_agent_without_an_env_learns_from_data_and_normalises_by_it():
    states, actions = np.random.default_rng(0).normal(50, 10, (200, 1)), np.arange(200) % 2
    given = {"observation_space": spaces.Box(0, 100, (1,)), "action_space": spaces.Discrete(2)}
    agent = small(DQN, None, normalize=True, learning_rate=0.01, gamma=0.5, **given)
    rewards = actions == (states[:, 0] > 50)
    agent.replay_buffer.extend(states, actions, rewards, states, np.ones(200, bool))
    agent.train(100), agent.train(100)
    statistics = agent.policy.normalizer.state_dict()
    assert [statistics[f"observations.0.{name}"].item() for name in ("count", "mean", "var")] == pytest.approx(
        [200, states.mean(), states.var()]
    )
    assert statistics["returns.var"].item() == pytest.approx(rewards.var(), rel=1e-3)
    assert reloaded(agent).predict([[35.0], [65.0]], deterministic=True)[0].tolist() == [0, 1]
    with pytest.raises(SettingError, match="has no env"):
        agent.learn(1)
    with pytest.raises(SettingError, match="both observation_space= and action_space="):
        DQN("MlpPolicy", observation_space=given["observation_space"])


def test_steps_count_toward_the_statistics_once_also_when_their_replay_is_loaded():
    agent = small(DQN, "CartPole-v1", normalize=True, engine="eager").learn(10)
    agent.save_replay_buffer(file := io.BytesIO())
    loaded = reloaded(agent, env="CartPole-v1")
    loaded.load_replay_buffer(file)
    assert loaded.learn(5).policy.normalizer.observations["0"].count.item() == pytest.approx(15)


def test_an_env_may_give_tensors_that_have_gradients():
    class Differentiable(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            one = torch.ones((), requires_grad=True)
            return one * torch.from_numpy(observation), one * reward, *rest

    plain = small(PPO, Counter((4,)), engine="eager").learn(64)
    agent = small(PPO, Differentiable(Counter((4,))), engine="eager").learn(64)
    assert (agent.ep_info_buffer[0]["r"], torch.equal(weights(agent), weights(plain))) == (10, True)


ACTIONS = [spaces.Discrete(3), spaces.MultiDiscrete([3, 3]), spaces.MultiBinary(2), spaces.Box(-1, 1, (2,))]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("space", [*ACTIONS, spaces.MultiDiscrete([2, 3])], ids=str)
def test_log_probabilities_broadcast_as_pytorchs_do(space, rows):
    policy = PPO("MlpPolicy", observation_space=UNIT, action_space=space, policy_kwargs={"ortho_init": False}).policy
    ours = policy.get_distribution(torch.linspace(-1, 1, rows)[:, None])
    samples = torch.stack([ours.sample()[:1] for _ in range(3)])  # [3, 1, ...]
    if isinstance(theirs := ours.distribution, list):
        expected = sum(each.log_prob(samples[..., i]) for i, each in enumerate(theirs))
    else:
        expected = theirs.log_prob(samples.float()).reshape(3, rows, -1).sum(dim=-1)
    torch.testing.assert_close(ours.log_prob(samples), expected)


@pytest.mark.parametrize("policy", ["MlpLstmPolicy", "MlpGruPolicy"])
@pytest.mark.filterwarnings("ignore::paceline.engine.EagerWarning")
def test_a_hook_on_a_memory_sees_every_step_and_changes_no_result(policy):
    options = {"n_steps": 6, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4, "n_lstm_layers": 2}}
    plain, hooked = (small(PPO, Counter((4,)), policy, engine="eager", **options) for _ in range(2))
    shapes = []
    hooked.policy.lstm_actor.register_forward_hook(lambda module, inputs, output: shapes.append(output[0].shape))
    torch.testing.assert_close(weights(hooked.learn(6)), weights(plain.learn(6)), atol=1e-5, rtol=0)
    assert shapes == [(1, 1, 4)] * 12


def test_a_recurrent_policy_gives_its_distribution_from_the_state_of_predict():
    agent = small(RecurrentPPO, "Pendulum-v1", "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4}, engine="eager")
    observations, starts = np.float32([[1, 0, 2], [0, 1, -2]]), np.array([False, True])
    _, state = agent.predict(observations, deterministic=True)
    actions, following = agent.predict(observations, state, starts, deterministic=True)
    distribution, after = agent.policy.get_distribution(torch.tensor(observations), state, starts)
    np.testing.assert_allclose(distribution.mode().detach(), actions, atol=1e-7)
    np.testing.assert_allclose(torch.stack(after).detach(), following, atol=1e-7)
    values = agent.policy.predict_values(torch.tensor(observations), state, starts)
    blank = agent.policy.predict_values(torch.tensor(observations), np.zeros_like(state), ~starts)
    assert (values == blank).ravel().tolist() == [False, True]


@pytest.mark.parametrize("cls", [MaskablePPO, DQN], ids=name_of)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_mask_holds_even_if_the_networks_give_nan(cls, deterministic):
    policy = cls("MlpPolicy", observation_space=UNIT, action_space=spaces.Discrete(3), use_masking=True).policy
    for each in policy.parameters():
        each.detach().fill_(torch.nan)
    assert policy.predict([0.0], deterministic=deterministic, action_masks=[False, False, True])[0] == 2


@pytest.mark.filterwarnings("ignore")
def test_a_policy_of_continuous_actions_can_be_traced():
    policy, observations = small(TD3, "Pendulum-v1").policy, torch.linspace(-1, 1, 6).view(2, 3)
    assert torch.equal(torch.jit.trace(policy, torch.zeros(1, 3))(observations), policy(observations))
