"""The installed SB3 writes the files, and is the judge of what they mean."""

import io
import warnings

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import noise, utils
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

import paceline
from paceline import A2C, PPO, SAC, TD3, Agent, Policy, Schedule
from paceline.errors import FileError, SettingError
from tests.legacy import old_files
from tests.legacy.old_files import CHOICE, IMAGE, MIXED, OFF_CENTRE, VECTOR, Noise, made_by_sb3, observations, saved

SDE = {"use_sde": True}
UNSHARED, SHARED = ({"policy_kwargs": {"share_features_extractor": each}} for each in (False, True))
FLOAT_IMAGES = {"normalize_images": False, "features_extractor_kwargs": {"features_dim": 4, "normalized_image": True}}
GREY = spaces.Dict(grey=spaces.Box(0, 255, (36, 36), np.uint8))
NORMALIZED = spaces.Box(0, 1, (2, 36, 36))


def lstm(**kwargs):
    return {"policy_kwargs": {"lstm_hidden_size": 4, **kwargs}}


CASES = [
    ("A2C", "MlpPolicy", VECTOR, CHOICE, {}),
    ("A2C", "MlpPolicy", spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), {"use_rms_prop": False}),
    ("A2C", "MlpPolicy", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), {}),
    ("PPO", "MlpPolicy", VECTOR, OFF_CENTRE, {"policy_kwargs": {"activation_fn": nn.ELU, "net_arch": {"pi": [4]}}}),
    ("PPO", "MlpPolicy", VECTOR, OFF_CENTRE, SDE),
    ("PPO", "MlpPolicy", VECTOR, OFF_CENTRE, SDE | {"policy_kwargs": {"squash_output": True, "full_std": False}}),
    ("PPO", "CnnPolicy", IMAGE, OFF_CENTRE, {}),
    ("PPO", "CnnPolicy", IMAGE, OFF_CENTRE, UNSHARED),
    ("PPO", "CnnPolicy", NORMALIZED, OFF_CENTRE, {"policy_kwargs": FLOAT_IMAGES}),
    ("PPO", "MultiInputPolicy", MIXED, OFF_CENTRE, {}),
    ("TRPO", "MlpPolicy", VECTOR, OFF_CENTRE, {}),
    ("MaskablePPO", "MlpPolicy", VECTOR, CHOICE, {}),
    ("MaskablePPO", "MultiInputPolicy", GREY, spaces.MultiBinary(2), {}),
    ("RecurrentPPO", "MlpLstmPolicy", VECTOR, OFF_CENTRE, lstm(n_lstm_layers=2)),
    ("RecurrentPPO", "MlpLstmPolicy", VECTOR, OFF_CENTRE, lstm(enable_critic_lstm=False)),
    ("RecurrentPPO", "MultiInputLstmPolicy", MIXED, OFF_CENTRE, lstm(enable_critic_lstm=False, shared_lstm=True)),
    ("DQN", "MlpPolicy", VECTOR, CHOICE, {}),
    ("DQN", "CnnPolicy", IMAGE, CHOICE, {}),
    ("QRDQN", "MultiInputPolicy", MIXED, CHOICE, {"policy_kwargs": {"n_quantiles": 3}}),
    ("DDPG", "MlpPolicy", VECTOR, OFF_CENTRE, {}),
    ("TD3", "CnnPolicy", IMAGE, OFF_CENTRE, SHARED),
    ("SAC", "MlpPolicy", VECTOR, OFF_CENTRE, {}),
    ("SAC", "MultiInputPolicy", MIXED, OFF_CENTRE, SDE | SHARED),
    ("TQC", "MlpPolicy", VECTOR, OFF_CENTRE, SDE),
]


def their_class(name):
    return getattr(sb3, name, None) or getattr(sb3_contrib, name)


def assert_acts_alike(ours, theirs, space, **options):
    batch, states = observations(space), [None, None]
    for starts in (np.ones(16, bool), np.zeros(16, bool), np.arange(16) % 2 == 0):
        (found, states[0]), (expected, states[1]) = (
            each.predict(batch, state, starts, deterministic=True, **options)
            for each, state in zip((ours, theirs), states, strict=True)
        )
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


def eagerly(policy):
    policy._seed_predict(0, eager=True)
    return policy


@pytest.mark.filterwarnings("error::UserWarning:paceline")
@pytest.mark.parametrize(("name", "policy", "observed", "actions", "settings"), CASES, ids=lambda x: str(x)[:12])
def test_deterministic_actions_are_sb3s(name, policy, observed, actions, settings):
    theirs = made_by_sb3(their_class(name), Noise(observed, actions), policy, **settings)
    file = saved(theirs)
    options = (
        {"action_masks": np.tile([1, 0, 1] if actions is CHOICE else [1, 1, 0, 1], (16, 1)) > 0}
        if name == "MaskablePPO"
        else {}
    )
    ours = getattr(paceline.algorithms, name).load(file, Noise(observed, actions), engine="eager")
    assert type(ours).__name__ == name
    for each in (ours, eagerly(Policy.load(file)), eagerly(Policy.load(saved(ours)))):
        assert_acts_alike(each, theirs, observed, **options)


@pytest.mark.parametrize(("kwargs", "settings"), [({}, {}), ({"batch_norm": False}, {}), ({}, {"use_sde": True})])
def test_crossq_acts_with_its_running_statistics(kwargs, settings):
    kwargs = kwargs | {"net_arch": [8, 6]}
    theirs = made_by_sb3(their_class("CrossQ"), Noise(VECTOR, OFF_CENTRE), policy_kwargs=kwargs, **settings)
    for statistic in theirs.policy.buffers():
        statistic += 1
    assert_acts_alike(paceline.CrossQ.load(saved(theirs), engine="eager"), theirs, VECTOR)


@pytest.mark.parametrize(
    ("name", "policy", "actions", "kwargs"),
    [
        ("ARS", "MlpPolicy", OFF_CENTRE, {}),
        ("ARS", "MlpPolicy", CHOICE, {"with_bias": False}),
        ("ARS", "LinearPolicy", OFF_CENTRE, {}),
    ],
)
def test_an_algorithm_that_we_lack_gives_a_policy(name, policy, actions, kwargs):
    theirs = made_by_sb3(their_class(name), Noise(VECTOR, actions), policy, policy_kwargs=kwargs)
    assert_acts_alike(eagerly(Policy.load(saved(theirs))), theirs, VECTOR)
    with pytest.raises(FileError, match=f"lacks SB3's {name}.*Policy.load"):
        Agent.load(saved(theirs))


@pytest.mark.parametrize(
    ("name", "actions", "settings"),
    [
        ("A2C", CHOICE, {}),
        ("A2C", CHOICE, {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}}),
        ("PPO", OFF_CENTRE, {"n_epochs": 1, **SDE}),
        ("RecurrentPPO", CHOICE, {"n_epochs": 1, "policy": "MlpLstmPolicy", **lstm()}),
        ("TRPO", CHOICE, {"n_critic_updates": 1, "cg_max_steps": 2}),
        ("QRDQN", CHOICE, {"policy_kwargs": {"n_quantiles": 3}}),
        ("TD3", OFF_CENTRE, {"action_noise": noise.OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2), theta=0.3)}),
        ("SAC", OFF_CENTRE, {"train_freq": (1, "episode"), "ent_coef": "auto_0.3"}),
        ("CrossQ", OFF_CENTRE, {"policy_kwargs": {"net_arch": [8]}}),
    ],
)
def test_training_goes_on_from_sb3s_state(name, actions, settings):
    theirs = made_by_sb3(their_class(name), Noise(VECTOR, actions), gamma=0.7, **settings).learn(16)
    ours = Agent.load(saved(theirs), Noise(VECTOR, actions), engine="eager")
    assert all(type(each).__module__.startswith("paceline") for each in ours.optimizers.values())
    assert (ours.num_timesteps, ours.n_updates, ours.gamma) == (theirs.num_timesteps, theirs._n_updates, 0.7)
    assert [each.total_reward for each in ours._parts.clock.recent] == [each["r"] for each in theirs.ep_info_buffer]

    weights = {key.replace("quantile_net", "q_net"): each for key, each in theirs.policy.named_parameters()}
    pairs = {weights[key]: each for key, each in ours.policy.named_parameters()}
    optimizers = [part.optimizer for part in theirs.policy.modules() if getattr(part, "optimizer", None)]
    if name == "SAC":
        pairs[theirs.log_ent_coef] = ours.log_ent_coef
        optimizers.append(theirs.ent_coef_optimizer)
        assert ours.log_ent_coef.item() == theirs.log_ent_coef.item() != 0
        assert ours.train_freq == (1, "episode")
    if name == "TD3":
        assert ours.action_noise.theta == 0.3
    states = {each: state for optimizer in ours.optimizers.values() for each, state in optimizer.state.items()}
    expected = [(each, *item) for one in optimizers for each, state in one.state.items() for item in state.items()]
    assert len(expected) >= 12
    for parameter, key, value in expected:
        np.testing.assert_array_equal(np.ravel(states[pairs[parameter]][key]), np.ravel(value))

    with warnings.catch_warnings(action="ignore"):  # of the empty replay
        assert ours.learn(16, reset_num_timesteps=False).n_updates > theirs._n_updates
    assert ours.num_timesteps >= theirs.num_timesteps + 16


def falling(initial):
    def func(progress_remaining):
        """As in SB3's documentation."""
        return progress_remaining * initial

    return func


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: utils.LinearSchedule(0.3, 0.1, 0.5),
        lambda: utils.LinearSchedule(0.3, 0.1, 2.0),
        lambda: utils.get_schedule_fn(utils.get_linear_fn(0.3, 0.1, 0.5)),
        lambda: utils.get_schedule_fn(0.25),
        lambda: falling(0.3),
        lambda: lambda left: 0.3 * left,
        lambda: lambda _: 0.125,
    ],
)
def test_a_schedule_is_recognised_without_running_it(make):
    schedule = make()
    ours = PPO.load(saved(made_by_sb3(sb3.PPO, Noise(), learning_rate=schedule, clip_range=schedule)))
    for found in (ours.learning_rate, ours.clip_range):
        for left in (1, 0.7, 0.2, 0):
            assert (found(left) if isinstance(found, Schedule) else found) == pytest.approx(schedule(left))


@pytest.mark.parametrize("schedule", [lambda left: 0.3 * left**2, lambda left: left + 0.3, lambda left: left / 3])
def test_a_schedule_that_is_only_code_is_reported_and_can_be_supplied(schedule):
    theirs = made_by_sb3(sb3.A2C, Noise(), learning_rate=schedule)
    with pytest.warns(UserWarning, match="learning_rate was .*<lambda>, which the file holds only as code"):
        ours = A2C.load(saved(theirs), Noise(), engine="eager")
    assert_acts_alike(ours, theirs, VECTOR)
    for each in (ours, A2C.load(saved(ours), Noise())):
        with pytest.raises(SettingError, match=r"custom_objects=..learning_rate"):
            each.learn(8)
    ours.learning_rate = 0.01
    assert ours.learn(8).n_updates == 1
    with warnings.catch_warnings(action="error"):
        supplied = {"learning_rate": 0.5, "lr_schedule": lambda _: 0.0, "observation_space": VECTOR}
        assert A2C.load(saved(theirs), custom_objects=supplied).learning_rate == 0.5


class Doubling(paceline.BaseFeaturesExtractor):
    def __init__(self, observation_space, width):
        super().__init__(observation_space, width)
        self.layers = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))

    def forward(self, observations):
        return 2 * self.layers(observations)


def test_a_users_class_is_found_if_it_is_defined_and_otherwise_asked_for():
    kwargs = {"features_extractor_class": Doubling, "features_extractor_kwargs": {"width": 4}}
    theirs = made_by_sb3(sb3.SAC, Noise(VECTOR, OFF_CENTRE), policy_kwargs=kwargs).learn(6)
    with warnings.catch_warnings(action="error"):
        assert_acts_alike(SAC.load(saved(theirs), engine="eager"), theirs, VECTOR)

    kwargs |= {"features_extractor_class": old_files.old("my_project.Lost"), "optimizer_class": old_files.old("my.Opt")}
    members = old_files.members_of(saved(theirs))
    file = old_files.zipped(old_files.with_data(members, policy_kwargs=old_files.serialized(old_files.dumps(kwargs))))
    with warnings.catch_warnings(action="ignore"), pytest.raises(FileError, match="class Lost from my_project"):
        SAC.load(file)
    with pytest.warns(UserWarning, match="optimizer_class was my:Opt"):
        ours = SAC.load(file, custom_objects={"policy_kwargs": {"features_extractor_class": Doubling}}, engine="eager")
    assert_acts_alike(ours, theirs, VECTOR)


class Narrow(paceline.policies.ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, net_arch=[6, 5], **kwargs)


def test_a_users_policy_class_is_found_by_its_name():
    theirs = made_by_sb3(sb3.A2C, Noise(VECTOR, OFF_CENTRE))
    named = old_files.serialized(old_files.dumps(old_files.old("script.Narrow")))
    members = old_files.with_data(old_files.members_of(saved(theirs)), policy_class=named, policy_kwargs={})
    ours = A2C.load(old_files.zipped(members), engine="eager")
    assert type(ours.policy) is Narrow
    assert_acts_alike(ours, theirs, VECTOR)


def test_a_file_of_version_0_opens():
    """With layers that actor and critic share, Gym's spaces, PyTorch's old format and tensors on a GPU."""
    torch.manual_seed(0)
    shared, actor, head, value = nn.Linear(3, 7), nn.Linear(7, 4), nn.Linear(4, 3), nn.Linear(7, 1)
    layers = {"mlp_extractor.shared_net.0": shared, "mlp_extractor.policy_net.0": actor}
    layers |= {"action_net": head, "value_net": value}
    weights = {f"{name}.{key}": x for name, layer in layers.items() for key, x in layer.state_dict().items()}
    state = {10**14 - i: {"step": 9, "exp_avg": x, "exp_avg_sq": x * x} for i, x in enumerate(weights.values())}
    optimizer = {"state": state, "param_groups": [{"lr": np.float64(0.1), "params": list(state)}]}
    endless = spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (3,))
    members = old_files.with_data(
        {"data": old_files.members_of(saved(made_by_sb3(sb3.PPO, Noise())))["data"]},
        policy_kwargs={"net_arch": [7, {"pi": [4]}], "sde_net_arch": None},
        observation_space=old_files.serialized(old_files.dumps(old_files.gym_space(endless), 3)),
    )
    for name, content in {"policy.pth": weights, "policy.optimizer.pth": optimizer}.items():
        data = old_files.torch_bytes(content, _use_new_zipfile_serialization=False)
        members[name] = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
        assert members[name] != data

    ours = PPO.load(old_files.zipped(members), Noise(spaces.Box(-np.inf, np.inf, (3,))), engine="eager")
    batch = torch.from_numpy(observations(VECTOR))
    np.testing.assert_array_equal(
        ours.predict(batch.numpy(), deterministic=True)[0], head(actor(shared(batch).tanh()).tanh()).argmax(1)
    )
    torch.testing.assert_close(ours.policy.predict_values(batch), value(shared(batch).tanh()))
    first = ours.policy.features_extractor.shared_net[0].weight
    assert torch.equal(ours.policy.optimizer.state[first]["exp_avg"], shared.weight)
    assert PPO.load(saved(ours.learn(8))).policy.shared_arch == [7]


@pytest.mark.parametrize("channels_first", [False, True])
def test_images_may_come_as_the_env_gives_them(channels_first):
    space = spaces.Box(0, 255, (3, 36, 40), np.uint8) if channels_first else IMAGE
    theirs = made_by_sb3(sb3.TD3, Noise(space, OFF_CENTRE), "CnnPolicy")
    ours, env = TD3.load(saved(theirs), engine="eager"), Noise(space, OFF_CENTRE)
    paceline.evaluate(ours, env, 1)
    for observation, action, *_ in env.steps:
        np.testing.assert_allclose(action, theirs.predict(observation, deterministic=True)[0], atol=1e-5)
    ours.set_env(env := Noise(space, OFF_CENTRE))
    assert ours.learn(6).n_updates == 2
    stored = ours.replay_buffer[4].next_observation
    np.testing.assert_array_equal(stored if channels_first else stored.transpose(1, 2, 0), env.steps[4][3])


def test_the_wrong_algorithm_is_named_and_the_file_is_left_alone(tmp_path):
    made_by_sb3(sb3.A2C, Noise()).save(tmp_path / "old")
    before = (tmp_path / "old.zip").read_bytes()
    with pytest.raises(FileError, match=r"holds a A2C agent. Open it with A2C\.load"):
        PPO.load(tmp_path / "old")
    assert type(Agent.load(tmp_path / "old")) is A2C
    assert (tmp_path / "old.zip").read_bytes() == before
    with pytest.raises(FileError, match="is a model file, not a replay file"):
        paceline.Replay.load(io.BytesIO(before))
