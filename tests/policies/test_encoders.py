import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces

from paceline import DQN, PPO, SAC
from paceline.errors import PacelineError, SettingError
from paceline.policies import ActorCriticPolicy, ImpalaCNN, NatureCNN, SymbolEncoder
from paceline.policies.networks.preprocessing import Preprocessor
from tests.probes import UNIT, Sampled, name_of, small, weights

GLYPHS = spaces.Box(0, 5976, (21, 79), np.int16)


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def policy_for(space, name, **settings):
    return small(PPO, Sampled(space, spaces.Discrete(3)), name, engine="eager", n_steps=4, **settings).policy


@pytest.mark.parametrize(
    ("space", "name", "expected"),
    [
        (picture(40, 36, 3), "CnnPolicy", NatureCNN),
        (picture(36, 36), "CnnPolicy", NatureCNN),
        (picture(2, 36, 36, 3), "CnnPolicy", NatureCNN),
        (picture(10, 10, 4), "CnnPolicy", ImpalaCNN),
        (picture(3, 36, 36), "ImpalaPolicy", ImpalaCNN),
        (GLYPHS, "CnnPolicy", SymbolEncoder),
        (picture(21, 79), "CnnPolicy", SymbolEncoder),
    ],
)
def test_the_space_chooses_the_encoder_which_sees_pixels_in_0_to_1(space, name, expected):
    policy, seen = policy_for(space, name, normalize=True), []
    assert type(policy.features_extractor) is expected
    assert not policy.normalizer.observations
    policy.features_extractor.cnn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy.predict(space.high)
    assert expected is SymbolEncoder or (seen[0] == 1).all()


@pytest.mark.parametrize(
    ("space", "as_planes"),
    [
        (spaces.Box(0, 1, (5, 6, 2)), lambda x: np.moveaxis(x, 2, 0)),
        (picture(2, 5, 6, 3), lambda x: np.moveaxis(x, 3, 1).reshape(6, 5, 6) / 255),
        (spaces.MultiBinary([5, 6]), lambda x: x[None]),
        (spaces.MultiDiscrete(np.full((5, 6), 3)), lambda x: np.stack([x == value for value in range(3)])),
    ],
)
def test_a_cnn_gets_the_planes_of_any_board(space, as_planes):
    policy, seen = policy_for(space, "CnnPolicy"), []
    policy.features_extractor.cnn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy.predict(observation := space.sample())
    np.testing.assert_allclose(seen[0][0], as_planes(observation), rtol=1e-6)


def test_a_symbol_outside_its_space_is_named():
    with pytest.raises(PacelineError, match="outside its space's bounds"):
        policy_for(GLYPHS, "CnnPolicy").predict(GLYPHS.high + 1)


@pytest.mark.parametrize("shape", [(36, 40, 3), (3, 36, 40)])
def test_a_dict_with_an_image_gives_sb3s_values_from_its_weights(shape):
    space = spaces.Dict(view=picture(*shape), gear=spaces.Discrete(3), grid=spaces.MultiDiscrete([2, 3]), x=UNIT)
    env, options = Sampled(space, UNIT), {"features_extractor_kwargs": {"cnn_output_dim": 8}}
    theirs = stable_baselines3.PPO("MultiInputPolicy", env, n_steps=64, policy_kwargs=dict(options)).policy
    ours = PPO("MultiInputPolicy", env, n_steps=64, policy_kwargs=options, engine="eager").policy
    ours.load_state_dict({k: v for k, v in theirs.state_dict().items() if not k.startswith(("pi_", "vf_"))})
    observation = space.sample()
    results = [each(each.obs_to_tensor(observation)[0], deterministic=True) for each in (ours, theirs)]
    torch.testing.assert_close(*results)
    turned = observation | {"view": np.moveaxis(observation["view"], *((2, 0) if shape[2] == 3 else (0, 2)))}
    assert ours.predict(turned, deterministic=True)[0] == ours.predict(observation, deterministic=True)[0]


def test_discrete_parts_of_any_shape_and_start_become_one_hot():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[5, -1]])])
    single, grid = Preprocessor(space, True)((torch.tensor([-1, 1]), torch.tensor([[[6, -1]], [[5, 1]]])))
    assert single.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert grid.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


def test_grids_of_symbols_are_embedded_and_never_normalised():
    space = spaces.Dict(glyphs=GLYPHS, items=spaces.Box(-1, 9, (5,), np.int8), stats=spaces.Box(0, 99, (3,), np.int64))

    def embedded(**options):
        policy = policy_for(
            space, "MultiInputPolicy", normalize=True, policy_kwargs={"features_extractor_kwargs": options}
        )
        policy.predict(space.sample())
        found = [isinstance(each, SymbolEncoder) for each in policy.features_extractor.extractors.values()]
        assert [str(i) not in policy.normalizer.observations for i in range(3)] == found
        return found

    assert embedded() == [True, False, False]
    assert embedded(embed=["items"]) == [False, True, False]
    assert embedded(embed=False) == [False] * 3
    with pytest.raises(SettingError, match="Did you mean 'glyphs'"):
        embedded(embed=["glyph"])


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_only_the_critic_sees_its_keys(cls):
    space = spaces.Dict(seen=spaces.Box(-1, 1, (2,)), secret=spaces.Discrete(3, start=1))
    agent = small(cls, Sampled(space, UNIT), policy_kwargs={"critic_only_keys": ["secret"]}, engine="eager").learn(25)
    seen = np.ones((2, 2), np.float32)
    actions = agent.predict({"seen": seen, "secret": [1, 3]}, deterministic=True)[0]
    assert actions[0] == actions[1] == agent.predict({"seen": seen}, deterministic=True)[0][0]
    batch = agent.policy.obs_to_tensor({"seen": seen, "secret": [1, 3]})[0]
    values = agent.policy.predict_values(batch) if cls is PPO else agent.critic(batch, torch.zeros(2, 1))[0]
    assert values[0] != values[1]
    for keys, complaint in ((["secrets"], "Did you mean 'secret'"), (["seen", "secret"], "leave the actor")):
        with pytest.raises(SettingError, match=complaint):
            small(cls, Sampled(space, UNIT), policy_kwargs={"critic_only_keys": keys})


def test_convolutions_on_the_tape_learn_as_in_eager_mode():
    space = spaces.Dict(view=picture(8, 8, 3), glyphs=spaces.Box(0, 9, (12, 12), np.int16))
    options = {"features_extractor_kwargs": {"cnn_output_dim": 8}}
    tape, eager = (
        small(DQN, Sampled(space, spaces.Discrete(2)), "CnnPolicy", batch_size=4, policy_kwargs=options, engine=engine)
        for engine in ("auto", "eager")
    )
    torch.testing.assert_close(weights(tape.learn(24)), weights(eager.learn(24)), atol=1e-4, rtol=0)


def test_a_subclass_written_for_sb3_brings_its_own_network_and_no_override_is_ignored():
    class Trunk(torch.nn.Linear):
        latent_dim_pi = latent_dim_vf = 3
        forward_actor = forward_critic = torch.nn.Linear.forward

    class Custom(ActorCriticPolicy):
        def __init__(self, observation_space, action_space, lr_schedule, *args, **kwargs):
            super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)

        def _build_mlp_extractor(self):
            self.mlp_extractor = Trunk(self.features_dim, 3)

    agent = small(PPO, "CartPole-v1", Custom, engine="eager")
    before = agent.policy.mlp_extractor.weight.clone()
    assert not torch.equal(agent.learn(1).policy.mlp_extractor.weight, before)
    with pytest.raises(SettingError, match="overrides forward"):
        small(PPO, "CartPole-v1", type("Idle", (Custom,), {"forward": lambda self, x: x}))
