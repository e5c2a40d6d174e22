"""What a user puts on an agent is what acts, trains and is saved."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from paceline import DQN, PPO, SAC, TD3, TRPO, BaseFeaturesExtractor, Policy, Schedule, StepProcessor
from paceline.common import logger
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import SettingError, SpaceError
from paceline.policies import ActionNoise, ActorCriticPolicy, RandomPolicy
from tests.probes import UNIT, Bandit, Counter, Steady, name_of, reloaded, small, usual_env, weights
from tests.training.test_agent import At


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def test_an_initial_entropy_weight_that_is_assigned_is_as_if_passed():
    passed, assigned = small(SAC, "Pendulum-v1", ent_coef="auto_0.01"), small(SAC, "Pendulum-v1")
    assigned.ent_coef = "auto_0.01"
    assert torch.equal(weights(assigned.learn(30)), weights(passed.learn(30)))
    learned = assigned.log_ent_coef.item()
    assigned.gamma, assigned.ent_coef = 0.9, "auto_0.01"
    assert assigned.learn(0).log_ent_coef.item() == learned != pytest.approx(0, abs=1)


@pytest.mark.parametrize("cls", [PPO, TRPO, DQN, SAC, TD3], ids=name_of)
@pytest.mark.thinned(4)
def test_an_agent_with_an_assigned_policy_is_as_if_built_with_it(cls):
    other = {"policy_kwargs": {"net_arch": [5]}, "normalize": True}
    built, assigned = small(cls, usual_env(cls), **other), small(cls, usual_env(cls))
    reloaded(built).policy.save(file := io.BytesIO())
    old, assigned.policy = assigned.policy, Policy.load(file)
    before = flat(old)
    assert torch.equal(weights(assigned.learn(64)), weights(built.learn(64)))
    assert torch.equal(flat(old), before)
    loaded = reloaded(assigned)
    assert (loaded.normalize, torch.equal(weights(loaded), weights(built))) == (True, True)


@pytest.mark.parametrize("cls", [PPO, DQN], ids=name_of)
def test_a_policy_that_is_assigned_in_mid_rollout_acts_from_the_next_step(cls):
    env = Bandit(spaces.Discrete(3), lambda action: 0)
    greedy = {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0} if cls is DQN else {}
    agent, donor = small(cls, env, **greedy), small(cls, Bandit(spaces.Discrete(3), float), seed=1)
    (donor.policy.action_net if cls is PPO else donor.q_net.q_net[-1]).bias.detach()[2] = 50
    agent.learn(64, At(10, lambda agent: setattr(agent, "policy", donor.policy)))
    assert agent.n_updates
    assert set(map(int, env.actions[10:])) == {2} != set(map(int, env.actions[:10]))


def test_a_policy_that_does_not_fit_is_refused():
    agent = small(PPO, "CartPole-v1")
    with pytest.raises(SettingError, match="must be a ActorCriticPolicy"):
        agent.policy = small(DQN, "CartPole-v1").policy
    with pytest.raises(SpaceError, match="policy's observation"):
        agent.policy = small(PPO, "Acrobot-v1").policy
    with pytest.raises(SettingError, match="normalize can't change a policy that is ready made"):
        PPO(agent.policy, "CartPole-v1", normalize=True)


def test_a_policy_that_was_made_by_hand_can_be_given_to_the_constructor():
    env = Counter()
    policy = ActorCriticPolicy(env.observation_space, env.action_space, lambda _: 1e-3, [3])
    agent = PPO(policy, env, n_steps=8, batch_size=8, engine="eager").learn(8)
    assert agent.policy is policy
    assert torch.equal(weights(reloaded(agent)), weights(agent))


OPTIMIZERS = {PPO: ("policy", lambda agent: agent.policy), SAC: ("critic", lambda agent: agent.critic)}


@pytest.mark.parametrize("way", ["attribute", "mapping"])
@pytest.mark.parametrize("cls", OPTIMIZERS, ids=name_of)
def test_an_assigned_optimizer_steps_follows_the_schedule_and_is_saved(cls, way):
    name, holder = OPTIMIZERS[cls]
    agent = small(cls, usual_env(cls), learning_rate=Schedule.linear(2e-3, 1e-3))
    sgd = torch.optim.SGD(holder(agent).parameters(), lr=0.5, momentum=0.7)
    setattr(holder(agent), "optimizer", sgd) if way == "attribute" else agent.optimizers.update({name: sgd})
    loaded = reloaded(agent.learn(64), env=usual_env(cls))
    assert holder(agent).optimizer is agent.optimizers[name] is sgd
    theirs = holder(loaded).optimizer
    assert (type(theirs), theirs.param_groups[0]["momentum"]) == (torch.optim.SGD, 0.7)
    assert sgd.param_groups[0]["lr"] == theirs.param_groups[0]["lr"] == pytest.approx(1e-3)
    for ours, other in zip(holder(agent).parameters(), holder(loaded).parameters(), strict=True):
        assert torch.equal(sgd.state[ours]["momentum_buffer"], theirs.state[other]["momentum_buffer"])


def test_an_assigned_optimizer_gets_the_critics_rate_and_a_warning_that_its_own_is_overridden():
    agent = small(PPO, "CartPole-v1", critic_learning_rate=0.01, engine="eager")
    agent.policy.optimizer = torch.optim.SGD(agent.policy.parameters(), lr=0.5)
    with pytest.warns(UserWarning, match="not its own 0.5"):
        agent.learn(64)
    for each in (agent, reloaded(agent)):
        actor, critic = each.policy.optimizer.param_groups
        assert (actor["lr"], critic["lr"], critic["params"]) == (3e-4, 0.01, each.policy.critic_parameters())


def test_a_head_that_is_replaced_in_training_is_trained():
    head = nn.Linear(16, 1)
    before = flat(head)
    agent = small(PPO, "CartPole-v1").learn(128, At(70, lambda agent: setattr(agent.policy, "value_net", head)))
    assert not torch.equal(flat(head), before)
    assert torch.equal(weights(reloaded(agent)), weights(agent))


def test_an_assigned_critic_is_trained_and_what_a_file_cannot_hold_of_it_is_named():
    agent, donor = small(TD3, "Pendulum-v1"), small(TD3, "Pendulum-v1", policy_kwargs={"net_arch": [3]})
    agent.critic, agent.critic_target = donor.critic, donor.critic_target
    before = flat(donor.critic)
    assert not torch.equal(flat(agent.learn(30).policy.critic), before)
    with pytest.warns(UserWarning, match=r"policy\.critic\.qf0\.3, which has been changed"):  # it has fewer layers
        agent.save(io.BytesIO())


def test_a_network_that_cannot_work_is_refused_by_name():
    agent = small(DQN, "CartPole-v1")
    agent.q_net = nn.Linear(4, 2)
    with pytest.raises(SettingError, match="q_net and q_net_target differ"):
        agent.learn(1)
    agent.q_net_target = nn.Linear(4, 2)
    with pytest.raises(SettingError, match=r"q_net must be a paceline\.policies\.Network"):
        agent.learn(1)


def test_an_entropy_weight_that_is_assigned_as_in_sb3_is_trained_and_saved():
    agent = small(SAC, "Pendulum-v1", engine="eager")
    agent.log_ent_coef = weight = torch.full((1,), -2.0, requires_grad=True)
    assert reloaded(agent.learn(21)).log_ent_coef.item() == weight.item() == pytest.approx(-2 - 3e-4, abs=1e-6)


class Squashed(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.layers = scale, nn.Sequential(nn.Linear(16, 3), nn.ELU(0.5), nn.Linear(3, 1))

    def forward(self, features):
        return self.scale * self.layers(features).tanh()


@pytest.mark.filterwarnings("error:A file can't hold")
def test_a_head_of_another_class_is_trained_and_training_goes_on_alike_after_loading():
    agent = small(PPO, "CartPole-v1", engine="eager", n_epochs=1)
    agent.policy.value_net = Squashed(7)
    before = flat(agent.policy.value_net)
    loaded = reloaded(agent.learn(64), env="CartPole-v1")
    assert not torch.equal(flat(agent.policy.value_net), before)
    assert torch.equal(*(weights(each.learn(64, reset_num_timesteps=False)) for each in (agent, loaded)))


def test_a_masked_agent_masks_an_assigned_policy_too():
    given = {"observation_space": UNIT, "action_space": spaces.Discrete(2)}
    agent = PPO("MlpPolicy", use_masking=True, **given)
    agent.policy = PPO("MlpPolicy", **given).policy
    assert (agent.use_masking, agent.policy.use_masking, reloaded(agent).policy.use_masking) == (True, True, True)


class AroundBackbone(BaseFeaturesExtractor):
    def __init__(self, observation_space, backbone):
        super().__init__(observation_space, 4)
        self.backbone = backbone

    def forward(self, observations):
        return self.backbone(observations)


@pytest.mark.parametrize("cls", [DQN, SAC, TD3], ids=name_of)
def test_a_backbone_that_is_given_is_trained_and_the_target_lags_behind_it(cls):
    backbone = nn.Linear(4 if cls is DQN else 3, 4)
    before = flat(backbone)
    networks = {"features_extractor_class": AroundBackbone, "features_extractor_kwargs": {"backbone": backbone}}
    agent = small(cls, usual_env(cls), policy_kwargs=networks, tau=0, engine="eager").learn(30)
    target = agent.q_net_target if cls is DQN else agent.critic_target
    assert torch.equal(flat(target.features_extractor), before)
    assert not torch.equal(flat(backbone), before)
    assert torch.equal(weights(reloaded(agent)), weights(agent))


class Ramp(ActionNoise):
    """Rises by `step` at each call."""

    def __init__(self, step):
        super().__init__()
        self.options, self.value = {"step": step}, 0.0

    def __call__(self):
        self.value += self.options["step"]
        return np.array([self.value])


def test_a_change_to_a_noise_reaches_every_env_and_its_state_is_saved():
    def agent_and_envs(make):
        envs = [Bandit(UNIT, lambda action: 0) for _ in range(3)]
        agent = make(envs)
        agent.actor.mu[-2].weight.detach().zero_(), agent.actor.mu[-2].bias.detach().zero_()
        return agent, envs

    quiet = {"learning_starts": 0, "gradient_steps": 0}
    agent, envs = agent_and_envs(lambda envs: small(TD3, envs, action_noise=Ramp(0.1), **quiet))
    agent.learn(9, At(6, lambda agent: agent.action_noise.options.update(step=-0.05)))
    assert np.allclose([np.ravel(env.actions) for env in envs], [0.1, 0.2, 0.15])
    loaded, envs = agent_and_envs(lambda envs: reloaded(agent, env=envs))
    loaded.learn(3)
    assert np.allclose([env.actions for env in envs], 0.1)


class Bonus(StepProcessor):
    def __init__(self):
        self.steps = 0

    def process(self, step):
        self.steps += 1
        step.reward += 100
        return step


def test_a_step_processor_stays_through_set_env_and_loading():
    agent = small(DQN, Steady(spaces.Discrete(2)), engine="eager")
    agent.sampler.processor = Bonus()
    agent.learn(5).set_env(Steady(spaces.Discrete(2)))
    loaded = reloaded(agent.learn(5), env=Steady(spaces.Discrete(2))).learn(5)
    assert (loaded.sampler.processor.steps, loaded.replay_buffer[-1].reward) == (15, 101)


def test_a_step_processor_that_a_file_cannot_hold_is_named():
    agent = small(PPO, "CartPole-v1")
    agent.sampler.processor = Bonus()
    agent.sampler.processor.network = lambda: 0
    with pytest.warns(UserWarning, match="Bonus"), pytest.warns(UserWarning, match="sampler.processor.network"):
        assert reloaded(agent, env="CartPole-v1").sampler.processor is None


def test_a_step_processor_under_vec_normalize_leaves_the_replay_raw():
    agent = small(DQN, VecNormalize(make_vec_env(lambda: Counter((4,)))), engine="eager")
    agent.sampler.processor = Bonus()
    replay = agent.learn(3).replay_buffer
    assert [(replay[i].observation[1], replay[i].reward) for i in range(3)] == [(0, 101), (1, 102), (2, 103)]


def test_a_policy_that_is_assigned_to_the_sampler_acts_in_the_agents_place():
    env = Bandit(spaces.Discrete(3), lambda action: 0)
    agent = small(DQN, env, engine="eager")
    agent.sampler.policy = lambda observations: np.full(len(observations), 2)
    agent.learn(30).sampler.policy = agent.policy
    assert isinstance(agent.learn(10).sampler.policy, RandomPolicy)
    assert set(map(int, env.actions[:30])) == {2} != set(map(int, env.actions[30:]))


@pytest.mark.parametrize("cls", [PPO, DQN], ids=name_of)
def test_the_env_can_be_swapped_in_mid_rollout(cls):
    first, second = (Bandit(spaces.Discrete(2), float) for _ in range(2))
    agent = small(cls, first, engine="eager").learn(74, At(10, lambda agent: agent.set_env(second)))
    assert (len(first.actions), len(second.actions), agent.n_updates) == (10, 64, 4 if cls is PPO else 54)


@pytest.mark.parametrize("library", ["paceline", "stable_baselines3"])
def test_a_loggers_own_dump_gets_every_row(library):
    base, rows = logger if library == "paceline" else pytest.importorskip("stable_baselines3.common.logger"), []

    class Noting(base.Logger):
        def dump(self, step=0):
            rows.append((step, self.name_to_value["rollout/ep_rew_mean"]))
            super().dump(step)

    agent = small(PPO, Counter((4,)), engine="eager", n_epochs=1)
    agent.set_logger(Noting(None, []))
    agent.learn(128)
    assert rows == [(64, 10), (128, 10)]
