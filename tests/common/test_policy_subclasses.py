"""Subclasses of the policies, their networks, the distributions and the buffers, written as SB3's users write them."""

import copy
import inspect
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from tests.common.idioms import (
    IS_OURS,
    Unmasked,
    best_actions,
    env_for,
    noting,
    only_ours,
    part,
    pasted,
    reloaded,
    small,
    theirs,
    weights,
)

ActorCriticPolicy, BasePolicy = part("common.policies.ActorCriticPolicy"), part("common.policies.BasePolicy")
ReplayBuffer, RolloutBuffer = part("common.buffers.ReplayBuffer"), part("common.buffers.RolloutBuffer")
EAGER = {"engine": "eager"} if IS_OURS else {}
BOX = gym.spaces.Box(-1, 1, (2,))
PPO_QUICK = {"n_steps": 64, "batch_size": 64, "n_epochs": 4, "learning_rate": 0.02, "gamma": 0.1}


def is_all_on_tapes(model):
    return not IS_OURS or not any(each.explain().eager_calls for each in model._parts.feed.captured_functions())


@only_ours
@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("DiagGaussianDistribution", (2,), [(5, 2), (2,)]),
        ("SquashedDiagGaussianDistribution", (2,), [(5, 2), (5, 2)]),
        ("CategoricalDistribution", (3,), [(5, 3)]),
        ("MultiCategoricalDistribution", ([2, 3],), [(5, 5)]),
        ("BernoulliDistribution", (3,), [(5, 3)]),
        ("StateDependentNoiseDistribution", (2, False, True, True), [(5, 2), (4, 1), (5, 4)]),
        ("MaskableMultiCategoricalDistribution", ([2, 3],), [(5, 5)]),
    ],
)
def test_a_distribution_has_sb3s_numbers_and_draws_by_them(name, arguments, shapes):
    torch.manual_seed(0)
    parameters, path = (
        [0.5 * torch.randn(shape) for shape in shapes],
        f"common.{'maskable.' * ('Mask' in name)}distributions.{name}",
    )
    ours, oracle = part(path)(*arguments), theirs(path)(*arguments)
    for each in (ours, oracle):
        each.proba_distribution_net(4)
        each.proba_distribution(*parameters)
        if "Mask" in name:
            each.apply_masking(np.tile([1, 1, 1, 0, 1], (5, 1)))
    actions = ours.sample()
    for method, given in (("log_prob", [actions]), ("entropy", []), ("mode", [])):
        torch.testing.assert_close(getattr(ours, method)(*given), getattr(oracle, method)(*given), atol=1e-4, rtol=1e-4)

    def draws(distribution):
        distribution.proba_distribution(*(x[:1].expand(4000, -1) if len(x) == 5 else x for x in parameters))
        if "State" in name:
            distribution.sample_weights(parameters[1], 4000)
        return torch.stack(torch.std_mean(distribution.sample().float(), dim=0))

    torch.testing.assert_close(draws(ours), draws(oracle), atol=0.12, rtol=0)


@pytest.mark.parametrize(("name", "space"), [("PPO", gym.spaces.Box(0, 4, (1,))), ("MaskablePPO", None)])
def test_a_pasted_actor_critic_learns_on_tapes(name, space):
    path = "common.policies.ActorCriticPolicy" if space else "common.maskable.policies.MaskableActorCriticPolicy"
    policy = pasted(path, "_build", "forward", "evaluate_actions", "_get_action_dist_from_latent", "_predict")
    model = small(name, policy=policy, env=space and Unmasked(space), **PPO_QUICK).learn(1920 if space else 640)
    assert best_actions(model) == pytest.approx([1, 3] if space else [0, 1], abs=0.5)
    assert is_all_on_tapes(model)


@pytest.mark.parametrize(
    ("name", "path", "methods"),
    [
        (
            "PPO",
            "common.policies.ActorCriticPolicy",
            "forward evaluate_actions extract_features predict_values _build init_weights "
            "make_features_extractor set_training_mode obs_to_tensor",
        ),
        ("TRPO", "common.policies.ActorCriticPolicy", "get_distribution"),
        ("DQN", "dqn.policies.DQNPolicy", "_predict predict _build _update_features_extractor"),
        ("QRDQN", "qrdqn.policies.QRDQNPolicy", "make_quantile_net"),
        ("TD3", "td3.policies.TD3Policy", "scale_action unscale_action _predict"),
        ("TQC", "tqc.policies.TQCPolicy", "make_critic"),
    ],
)
def test_each_method_of_a_policy_is_called(name, path, methods):
    for method in methods.split():
        policy = noting(part(path), method, calls := [])
        before = weights(model := small(name, policy=policy, **EAGER))
        assert not torch.equal(weights(model.learn(16)), before)
        assert calls, method


@pytest.mark.parametrize(
    ("name", "holder", "method"),
    [
        ("PPO", "policy", "evaluate_actions"),
        ("PPO", "policy", "_get_action_dist_from_latent"),
        ("PPO", "policy.action_dist", "entropy"),
        ("PPO", "rollout_buffer", "compute_returns_and_advantage"),
        ("DQN", "q_net", "_predict"),
        ("DQN", "policy", "predict"),
        ("DQN", "replay_buffer", "add"),
        ("DQN", "replay_buffer", "sample"),
        ("SAC", "actor", "action_log_prob"),
        ("SAC", "actor", "get_action_dist_params"),
        ("TD3", "critic", "q1_forward"),
    ],
)
def test_a_method_that_is_assigned_to_a_plain_agents_part_is_called(name, holder, method):
    model, calls = small(name), []
    owner = part("common.save_util.recursive_getattr")(model, holder)
    original = getattr(type(owner), method, None) or getattr(owner, method).__func__

    def noted(*args, **kwargs):
        calls.append(1)
        return (getattr(type(owner), method, original))(owner, *args, **kwargs)

    setattr(owner, method, noted)
    model.learn(16)
    assert calls


@pytest.mark.parametrize("is_before", [True, False])
def test_a_patch_of_a_policys_class_reaches_plain_agents(monkeypatch, is_before):
    model = None if is_before else small("PPO")
    monkeypatch.setattr(ActorCriticPolicy, "_predict", lambda self, obs, deterministic: torch.ones(len(obs)).long() * 7)
    assert (model or small("PPO")).predict(np.zeros(2, np.float32))[0] == 7


def test_rollouts_keep_the_values_that_forward_gave():
    class Shifted(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            actions, values, log_prob = super().forward(obs, deterministic)
            return actions, values * 0 + 3, log_prob

    assert (small("PPO", policy=Shifted).learn(8).rollout_buffer.values == 3).all()


class Beta(part("common.distributions.Distribution")):
    def proba_distribution_net(self, latent_dim):
        return nn.Linear(latent_dim, 2)

    def proba_distribution(self, output):
        self.distribution = torch.distributions.Beta(*(1 + nn.functional.softplus(output)).chunk(2, dim=1))
        return self

    def log_prob(self, actions):
        return self.distribution.log_prob(actions).sum(dim=1)

    def entropy(self):
        return None

    def sample(self):
        return self.distribution.sample()

    def mode(self):
        return self.distribution.mean

    actions_from_params = log_prob_from_params = None


class BetaPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = Beta()
        self._build_mlp_extractor()
        self.action_net = self.action_dist.proba_distribution_net(self.mlp_extractor.latent_dim_pi)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)

    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.action_net(latent_pi))


def test_a_distribution_of_ones_own_acts_in_the_envs_terms():
    env = Unmasked(gym.spaces.Box(0, 1, (1,)))
    model = small("PPO", policy=BetaPolicy, env=env, **PPO_QUICK).learn(640)
    assert best_actions(model) == pytest.approx([0.25, 0.75], abs=0.15)
    np.testing.assert_array_equal(model.rollout_buffer.actions.ravel(), np.ravel(env.taken[-64:]))
    np.testing.assert_array_equal(best_actions(reloaded(model)), best_actions(model))


@pytest.mark.parametrize("settings", [{}, {"use_sde": True, "policy_kwargs": {"squash_output": True}}])
def test_a_pasted_train_sees_the_log_probabilities_that_were_acted_with(settings):
    errors = []

    class Checking(part("PPO")):
        def train(self):
            data = next(self.rollout_buffer.get())
            errors.append(self.policy.evaluate_actions(data.observations, data.actions)[1] - data.old_log_prob)
            errors.append(self.policy.get_distribution(data.observations).log_prob(data.actions) - data.old_log_prob)
            super().train()

    settings = settings | {"policy_kwargs": settings.get("policy_kwargs", {}) | {"log_std_init": -1}}
    small("PPO", Checking, env=Unmasked(gym.spaces.Box(0, 6, (2,))), **settings).learn(16)
    assert torch.cat(errors).abs().max() < 1e-2


class DuelingNetwork(part("dqn.policies.QNetwork")):
    def __init__(self, observation_space, action_space, features_extractor, features_dim, **kwargs):
        super().__init__(observation_space, action_space, features_extractor, features_dim, **kwargs)
        self.value_net, self.act = nn.Linear(features_dim, 1), nn.Tanh()

    def forward(self, obs):
        advantages = super().forward(obs)
        value = self.value_net(self.act(self.extract_features(obs, self.features_extractor)))
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class DuelingPolicy(part("dqn.policies.DQNPolicy")):
    def make_q_net(self):
        return DuelingNetwork(**self._update_features_extractor(self.net_args, features_extractor=None)).to(self.device)


def test_a_dueling_network_is_trained_saved_and_loaded():
    model = small("DQN", policy=DuelingPolicy, learning_rate=0.02, gamma=0.5, target_update_interval=20)
    before = model.q_net.value_net.bias.item()
    assert best_actions(model.learn(400)).tolist() == [0, 1]
    assert model.q_net.value_net.bias.item() != before
    assert is_all_on_tapes(model)
    assert torch.equal(weights(reloaded(model)), weights(model))
    model.policy.save(file := io.BytesIO())
    file.seek(0)
    assert type(DuelingPolicy.load(file).q_net) is DuelingNetwork


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_pasted_actor_and_critic_train_on_tapes(use_sde):
    actor = pasted("sac.policies.Actor", "get_action_dist_params", "forward", "action_log_prob")
    critic = pasted("common.policies.ContinuousCritic", "forward")
    policy = pasted("sac.policies.SACPolicy", "_build", "make_actor", "make_critic")
    policy.make_actor.__globals__.update(Actor=actor, ContinuousCritic=critic)
    settings = {"learning_rate": 0.01, "gamma": 0.1, "ent_coef": 0.01, "batch_size": 32, "learning_starts": 100}
    model = small("SAC", policy=policy, use_sde=use_sde, policy_kwargs={"net_arch": [16]}, **settings).learn(600)
    assert (type(model.actor), type(model.critic_target)) == (actor, critic)
    assert best_actions(model) == pytest.approx([-1, 1], abs=0.5)
    assert is_all_on_tapes(model)


class Linear(BasePolicy):
    """A policy from scratch."""

    def __init__(self, observation_space, action_space, lr_schedule, use_sde=False, net_arch=None):
        super().__init__(observation_space, action_space)
        self.head = nn.Linear(2, 3)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=lr_schedule(1))

    def forward(self, obs, deterministic=False):
        logits = self.head(obs)[:, :2]
        actions = logits.argmax(1) if deterministic else torch.distributions.Categorical(logits=logits).sample()
        return actions, *self.evaluate_actions(obs, actions)[:2]

    def evaluate_actions(self, obs, actions):
        choice = torch.distributions.Categorical(logits=self.head(obs)[:, :2])
        return self.predict_values(obs), choice.log_prob(actions), choice.entropy()

    def predict_values(self, obs):
        return self.head(obs)[:, 2:]

    def _predict(self, observation, deterministic=False):
        return self(observation, deterministic)[0]


def test_a_policy_from_scratch_learns_with_its_own_optimizer():
    model = small("PPO", policy=Linear, **PPO_QUICK | {"learning_rate": 0.5}).learn(640)
    assert type(model.policy.optimizer) is torch.optim.SGD
    assert best_actions(reloaded(model)).tolist() == [0, 1]


def test_a_scripted_policy_is_evaluated():
    class Scripted(BasePolicy):
        def _predict(self, observation, deterministic=False):
            return (observation[:, 0] > 0).long()

    env = part("common.monitor.Monitor")(env_for("PPO"))
    assert part("common.evaluation.evaluate_policy")(Scripted(env.observation_space, env.action_space), env) == (3, 0)


def test_parameters_that_a_policys_optimizer_leaves_out_stay_as_they_are():
    class FrozenCritic(ActorCriticPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.optimizer = self.optimizer_class(self.action_net.parameters(), lr=1, **self.optimizer_kwargs)

    model = small("A2C", policy=FrozenCritic)
    before = copy.deepcopy(model.policy.state_dict())
    changed = [name for name, x in model.learn(8).policy.state_dict().items() if not torch.equal(x, before[name])]
    assert changed == ["action_net.weight", "action_net.bias"]
    assert type(model.policy.optimizer).__name__ == "RMSprop"


@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_a_plain_agent_has_sb3s_members_and_trains_on_as_before(name):
    plain, asked = small(name), small(name)
    assert isinstance(asked.policy, part(f"{name.lower()}.MlpPolicy"))
    assert asked.policy.optimizer_class is torch.optim.Adam
    observation = torch.zeros(3, 2)
    if name == "PPO":
        latent = asked.policy.mlp_extractor.forward_actor(asked.policy.extract_features(observation))
        ours = asked.policy._get_action_dist_from_latent(latent)
        assert part("common.distributions.kl_divergence")(ours, plain.policy.get_distribution(observation)).max() < 1e-6
    elif name == "SAC":
        mean = asked.actor.get_action_dist_params(observation)[0]
        torch.testing.assert_close(mean.tanh(), plain.actor(observation, deterministic=True))
    else:
        assert asked.q_net._predict(observation).shape == (3,)
    if IS_OURS:
        torch.testing.assert_close(weights(asked.learn(16)), weights(plain.learn(16)))
    assert torch.equal(weights(reloaded(asked)), weights(asked))
    assert torch.equal(
        weights(asked), torch.nn.utils.parameters_to_vector(pickle.loads(pickle.dumps(asked.policy)).parameters())
    )


@only_ours
@pytest.mark.parametrize("name", ["ReplayBuffer", "NStepReplayBuffer", "RolloutBuffer"])
@pytest.mark.parametrize("space", [BOX, gym.spaces.Discrete(5)])
def test_a_subclass_of_a_buffer_holds_and_draws_what_sb3s_does(name, space):
    results = []
    for find in (part, theirs):
        options = {"gamma": 0.9, "gae_lambda": 0.8} if name == "RolloutBuffer" else {}
        buffer = type("Own", (find(f"common.buffers.{name}"),), {})(12, space, BOX, "cpu", n_envs=2, **options)
        rng = np.random.default_rng(0)
        for _ in range(12 if name == "RolloutBuffer" else 9):
            before, after = rng.integers(5, size=(2, 2, *space.shape)).astype(space.dtype)
            action, (reward, value, log_prob), done = (
                rng.random((2, 2), np.float32),
                rng.random((3, 2), np.float32),
                rng.random(2) < 0.3,
            )
            if name == "RolloutBuffer":
                buffer.add(before, action, reward, done, torch.tensor(value), torch.tensor(log_prob))
            else:
                buffer.add(
                    before,
                    after,
                    action,
                    reward,
                    done,
                    [{"TimeLimit.truncated": each} for each in done & (reward < 0.5)],
                )
        np.random.seed(0)
        if name == "RolloutBuffer":
            buffer.compute_returns_and_advantage(torch.ones(2, 1), done)
        results.append([tuple(each) for each in (buffer.get(10) if name == "RolloutBuffer" else [buffer.sample(50)])])
    torch.testing.assert_close(*results, check_dtype=name != "NStepReplayBuffer")


class Recent(ReplayBuffer):
    """Draws the newest steps, and notes when each came."""

    def __init__(self, *args, window, **kwargs):
        super().__init__(*args, **kwargs)
        self.window, self.times, self.count = window, np.zeros(self.buffer_size), 0

    def add(self, obs, next_obs, action, reward, done, infos):
        self.times[self.pos] = self.count = self.count + 1
        super().add(obs, next_obs, action, 1 - reward, done, infos)

    def sample(self, batch_size, env=None):
        return self._get_samples(
            (self.pos - 1 - np.random.randint(min(self.window, self.count), size=batch_size)) % self.buffer_size, env
        )


def test_a_replay_buffer_of_ones_own_is_learned_from_and_saved(tmp_path):
    options = {
        "replay_buffer_class": Recent,
        "replay_buffer_kwargs": {"window": 50, "handle_timeout_termination": False},
    }
    model = small("DQN", learning_rate=0.02, gamma=0.5, buffer_size=64, exploration_fraction=1, **options).learn(300)
    assert best_actions(model).tolist() == [1, 0]
    model.save_replay_buffer(tmp_path / "replay")
    loaded = reloaded(model, env=env_for("DQN"))
    loaded.load_replay_buffer(tmp_path / "replay")
    assert loaded.learn(4, reset_num_timesteps=False).replay_buffer.times.max() == 304
    assert type(loaded.replay_buffer) is Recent


def test_advantages_come_from_an_assigned_rollout_buffer():
    class Reversed(RolloutBuffer):
        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages *= -1

    model = small("PPO", **PPO_QUICK)
    model.rollout_buffer = Reversed(64, model.observation_space, model.action_space, gamma=0.1)
    assert best_actions(model.learn(640)).tolist() == [1, 0]


def test_a_subclass_of_hindsight_gets_sb3s_calls():
    calls, env = [], part("common.envs.BitFlippingEnv")(3, max_steps=3)
    cls = noting(noting(part("HerReplayBuffer"), "add", calls), "sample", calls)
    small("DQN", policy="MultiInputPolicy", env=env, replay_buffer_class=cls).learn(16)
    assert (calls.count("add"), calls.count("sample")) == (16, 2)


def test_a_replay_buffer_can_be_copied_and_pickled():
    buffer, step = (
        ReplayBuffer(8, BOX, BOX),
        (np.zeros((1, 2)), np.ones((1, 2)), np.zeros((1, 2)), [1.0], [False], [{}]),
    )
    buffer.add(*step)
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        twin.add(*step)
        assert (twin.size(), buffer.size()) == (2, 1)


@pytest.mark.parametrize(
    "path",
    [
        "common.policies.MultiInputActorCriticPolicy",
        "common.maskable.policies.MaskableActorCriticPolicy",
        "dqn.policies.DQNPolicy",
        "dqn.policies.MultiInputPolicy",
    ],
)
def test_an_argument_too_many_is_an_error_as_in_sb3(path):
    parameters = [*inspect.signature(theirs(path)).parameters.values()][3:]
    arguments = gym.spaces.Dict({"x": BOX}), gym.spaces.Discrete(2), lambda _: 0.1
    extractor = part("common.torch_layers.CombinedExtractor")
    arguments += tuple(extractor if x.name == "features_extractor_class" else x.default for x in parameters)
    assert part(path)(*arguments).normalize_images
    with pytest.raises(TypeError, match="takes"):
        part(path)(*arguments, *[None] * 6)
