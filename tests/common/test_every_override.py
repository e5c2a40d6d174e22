"""Each method of SB3's and sb3-contrib's classes, as installed: if SB3 calls an override of it, we do, or refuse it."""

import inspect
import io
import re

import gymnasium as gym
import pytest
import torch

from paceline.errors import SettingError
from tests.common.idioms import ON_POLICY, contrib, env_for, part, sb3, small, theirs, weights

ALGORITHMS = sorted({*sb3.__all__, *contrib.__all__} - {"HerReplayBuffer", "get_system_info", "ARS", "CrossQ"})


def members_of(cls):
    """What SB3's own classes define, among the class and its bases."""
    own = [base for base in cls.__mro__ if base.__module__.startswith(("stable_baselines3", "sb3_contrib"))]
    return sorted({name for base in own for name in vars(base) if not name.startswith(("__", "_abc_"))})


def overriding(base, oracle, names, used):
    """A subclass that notes in `used` which of these members are called or read, and passes that on."""

    class Member:
        def __init__(self, name):
            self.name, self.is_method = name, inspect.isroutine(getattr(oracle, name))

        def __get__(self, holder, owner):
            def inherited():
                used.add(self.name)
                return getattr(super(cls, owner if holder is None else holder), self.name)

            return (lambda *args, **kwargs: inherited()(*args, **kwargs)) if self.is_method else inherited()

    return (cls := type(f"Own{base.__name__}", (base,), {name: Member(name) for name in names}))


def use(model):
    model.learn(16, log_interval=1)
    for deterministic in (True, False):
        model.predict(model.observation_space.sample(), deterministic=deterministic)
    return model


def ignored(path, scenario):
    """The members of the class at `path` whose override SB3 uses in `scenario(find, subclass)`, and we pass over."""
    oracle, passed_over = theirs(path), []
    scenario(theirs, overriding(oracle, oracle, members_of(oracle), needed := set()))
    assert needed
    for name in sorted(needed):
        try:
            scenario(part, overriding(part(path), oracle, [name], used := set()))
        except SettingError as error:
            used = set(re.findall(r"(?:overrides|its own) (\w+)", str(error)))
        passed_over += [name] * (name not in used)
    return passed_over


def agent(find, name, cls=None, **settings):
    settings |= {"exploration_final_eps": 0.9} if "DQN" in name else {}
    return small(name, cls or find(name), **settings, **{"engine": "eager"} if find is part else {})


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.thinned(4)
def test_of_an_algorithm(name):
    def scenario(find, cls):
        use(agent(find, name, cls)).save(file := io.BytesIO())
        file.seek(0)
        cls.load(file, env_for(name))

    assert ignored(name, scenario) == []


POLICIES = [
    ("PPO", "common.policies.ActorCriticPolicy", {}),
    ("TRPO", "common.policies.ActorCriticPolicy", {}),
    ("MaskablePPO", "common.maskable.policies.MaskableActorCriticPolicy", {}),
    ("RecurrentPPO", "common.recurrent.policies.RecurrentActorCriticPolicy", {}),
    *((name, f"{name.lower()}.policies.{name}Policy", {}) for name in ("DQN", "QRDQN", "TD3", "SAC", "TQC")),
    ("SAC", "sac.policies.SACPolicy", {"use_sde": True}),
    ("A2C", "common.policies.ActorCriticPolicy", {"use_sde": True, "env": "Pendulum-v1"}),
]


@pytest.mark.parametrize(("name", "path", "settings"), POLICIES)
@pytest.mark.thinned(4)
def test_of_a_policy(name, path, settings):
    assert ignored(path, lambda find, cls: use(agent(find, name, policy=cls, **settings))) == []


@pytest.mark.parametrize(
    ("name", "path", "factory", "arguments"),
    [
        ("DQN", "dqn.policies.QNetwork", "make_q_net", "net_args"),
        ("QRDQN", "qrdqn.policies.QuantileNetwork", "make_quantile_net", "net_args"),
        ("TD3", "td3.policies.Actor", "make_actor", "actor_kwargs"),
        ("SAC", "sac.policies.Actor", "make_actor", "actor_kwargs"),
        ("TD3", "common.policies.ContinuousCritic", "make_critic", "critic_kwargs"),
        ("TQC", "tqc.policies.Critic", "make_critic", "critic_kwargs"),
    ],
)
def test_of_a_network(name, path, factory, arguments):
    def scenario(find, cls):
        def make(self, features_extractor=None):
            return cls(**self._update_features_extractor(getattr(self, arguments), features_extractor))

        use(agent(find, name, policy=type("Own", (find(f"{name.lower()}.policies.MlpPolicy"),), {factory: make})))

    assert ignored(path, scenario) == []


@pytest.mark.parametrize(
    ("name", "path", "settings"),
    [
        ("PPO", "common.buffers.RolloutBuffer", {}),
        ("MaskablePPO", "common.maskable.buffers.MaskableRolloutBuffer", {}),
        ("DQN", "common.buffers.ReplayBuffer", {}),
        ("SAC", "common.buffers.NStepReplayBuffer", {}),
        ("DQN", "HerReplayBuffer", {"policy": "MultiInputPolicy"}),
    ],
)
def test_of_a_buffer(name, path, settings):
    def scenario(find, cls):
        kind = "rollout" if name in ON_POLICY else "replay"
        env = find("common.envs.BitFlippingEnv")(3, max_steps=3) if settings else None
        use(agent(find, name, env=env, **{f"{kind}_buffer_class": cls}, **settings))

    assert ignored(path, scenario) == []


@pytest.mark.parametrize(
    ("kind", "space", "size"),
    [
        ("Categorical", gym.spaces.Discrete(2), 2),
        ("DiagGaussian", gym.spaces.Box(-1, 1, (2,)), 2),
        ("MultiCategorical", gym.spaces.MultiDiscrete([2, 3]), [2, 3]),
        ("Bernoulli", gym.spaces.MultiBinary(2), 2),
    ],
)
def test_of_a_distribution(kind, space, size):
    def scenario(find, cls):
        class Own(find("common.policies.ActorCriticPolicy")):
            def _build(self, lr_schedule):
                self.action_dist = cls(size)
                super()._build(lr_schedule)

        use(agent(find, "PPO", policy=Own, env=type(env_for("PPO"))(space)))

    assert ignored(f"common.distributions.{kind}Distribution", scenario) == []


@pytest.mark.parametrize("name", ALGORITHMS)
def test_listing_every_member_changes_nothing(name):
    """As a debugger or a notebook does."""
    plain, listed = agent(part, name), agent(part, name)
    for each in (listed, listed.policy, *listed.policy.children()):
        inspect.getmembers(each)
    assert torch.equal(weights(listed.learn(16)), weights(plain.learn(16)))
