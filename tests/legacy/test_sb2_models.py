"""The files follow Stable-Baselines 2's source, and the expected actions are worked out here in NumPy."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view

from paceline import A2C, DDPG, DQN, PPO, SAC, TD3, TRPO, Agent, Policy, Schedule
from paceline.errors import FileError
from tests.legacy.old_files import CHOICE, OFF_CENTRE, VECTOR, Noise, observations, old, saved, sb2_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(starts afresh|starts at 0)")
BATCH = observations(VECTOR)
PPO2 = {"noptepochs": 2, "n_steps": 8, "nminibatches": 4, "lam": 0.8, "cliprange": 0.1, "learning_rate": 0.01}
OFF_POLICY = {"tau": 0.1, "learning_starts": 2, "batch_size": 4, "buffer_size": 50, "n_envs": 1}


def relu(x):
    return np.maximum(x, 0)


class Graph(dict):
    """Makes variables in order as it computes, as TensorFlow does."""

    def __init__(self, norm=False):
        self.rng, self.norm = np.random.default_rng(0), norm

    def variable(self, name, *shape, scale=0.5):
        return self.setdefault(f"{name}:0", self.rng.normal(0, scale, shape).astype(np.float32))

    def dense(self, name, x, width):
        weight = self.variable(f"{name}/w", x.shape[1], width, scale=x.shape[1] ** -0.5)
        return x @ weight + self.variable(f"{name}/b", width, scale=0.1)

    def hidden(self, name, x, widths=(6, 5)):
        for i, width in enumerate(widths):
            x = self.dense(f"{name}/fc{i}", x, width)
            if self.norm:
                offset, gain = (self.variable(f"{name}/LayerNorm_{i}/{part}", width) for part in ("beta", "gamma"))
                x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gain + offset
            x = relu(x)
        return x

    def mlp(self, name, x, outputs):
        return self.dense(f"{name}/out", self.hidden(name, x), outputs)

    def cnn(self, name, images):
        x = images / 255
        for i, (filters, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            kernel = self.variable(f"{name}/c{i}/w", size, size, x.shape[3], filters, scale=0.1)
            windows = sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]
            bias = self.variable(f"{name}/c{i}/b", 1, filters, 1, 1).ravel()
            x = relu(np.einsum("nyxchw,hwcf->nyxf", windows, kernel, optimize=True) + bias)
        return relu(self.dense(f"{name}/fc1", x.reshape(len(x), -1), 8))

    def actor_critic(self, x, outputs, shared=(), pi=(6, 5), vf=(6, 5), activation=np.tanh):
        for i, width in enumerate(shared):
            x = activation(self.dense(f"model/shared_fc{i}", x, width))
        actor = critic = x
        for i in range(max(len(pi), len(vf))):
            actor = activation(self.dense(f"model/pi_fc{i}", actor, pi[i])) if i < len(pi) else actor
            critic = activation(self.dense(f"model/vf_fc{i}", critic, vf[i])) if i < len(vf) else critic
        value, output = self.dense("model/vf", critic, 1), self.dense("model/pi", actor, outputs)
        if outputs == 2:
            self.variable("model/pi/logstd", 1, 2)
        self.dense("model/q", critic, outputs)
        return output, value


def stretched(unit):
    return OFF_CENTRE.low + (unit + 1) / 2 * (OFF_CENTRE.high - OFF_CENTRE.low)


def assert_acts(agent, expected, batch=BATCH):
    """Also after a round trip through a file of ours."""
    for each in (agent, Agent.load(saved(agent), engine="eager")):
        np.testing.assert_allclose(each.predict(batch, deterministic=True)[0], expected, atol=1e-5)


@pytest.mark.parametrize("form", ["zip", "pkl", "unnamed"])
@pytest.mark.parametrize(
    ("shape", "kwargs"),
    [
        ({}, {}),
        ({"shared": (7, 4), "pi": (), "vf": ()}, {}),
        (
            {"shared": (7,), "pi": (4,), "vf": (5, 6), "activation": relu},
            {"net_arch": [7, {"pi": [4], "vf": [5, 6]}], "act_fun": old("tensorflow.python.ops.gen_nn_ops.relu")},
        ),
    ],
)
def test_ppo2(form, shape, kwargs):
    mean, value = (graph := Graph()).actor_critic(BATCH, 2, **shape)
    file = sb2_file(PPO2 | {"policy_kwargs": kwargs}, dict(graph), VECTOR, OFF_CENTRE, form)
    agent = PPO.load(file, engine="eager")
    assert_acts(agent, mean.clip(OFF_CENTRE.low, OFF_CENTRE.high))
    np.testing.assert_allclose(agent.policy.predict_values(torch.from_numpy(BATCH)).detach(), value, atol=1e-5)
    np.testing.assert_array_equal(agent.policy.log_std.detach(), graph["model/pi/logstd:0"][0])
    assert (agent.batch_size, agent.gae_lambda, agent.clip_range, agent.n_epochs, agent.n_envs) == (4, 0.8, 0.1, 2, 2)


def test_a2c_trpo_and_the_algorithms_that_only_act():
    logits, _ = (graph := Graph()).actor_critic(BATCH, 3)
    a2c = A2C.load(
        sb2_file({"vf_coef": 0.25, "learning_rate": 0.1, "lr_schedule": "linear"}, dict(graph)), engine="eager"
    )
    assert a2c.learning_rate == Schedule.linear(0.1)
    both = dict(graph) | {f"oldpi/{name}": array + 1 for name, array in graph.items()}
    trpo = [TRPO.load(sb2_file({"max_kl": 0.02}, both, form=form), engine="eager") for form in ("zip", "unnamed")]
    for agent in (a2c, *trpo):
        assert_acts(agent, logits.argmax(1))
    for sign, name in {"kfac_clip": "ACKTR", "replay_ratio": "ACER"}.items():
        file = sb2_file({sign: 1, "vf_coef": 0.25}, dict(graph))
        (policy := Policy.load(file))._seed_predict(0, eager=True)
        np.testing.assert_array_equal(policy.predict(BATCH, deterministic=True)[0], logits.argmax(1))
        with pytest.raises(FileError, match=f"lacks Stable-Baselines 2's {name}"):
            A2C.load(file)


@pytest.mark.parametrize(("norm", "dueling"), [(False, False), (True, True)])
def test_dqn(norm, dueling):
    graph, values = Graph(norm), {}
    graph["deepq/eps:0"] = np.float32(0.25)
    for net in ("model", "target"):
        values[net] = graph.mlp(f"{net}/action_value", BATCH, 3)
        if dueling:
            values[net] += graph.mlp(f"{net}/state_value", BATCH, 1) - values[net].mean(1, keepdims=True)
    agent = DQN.load(sb2_file({"exploration_fraction": 0.2}, dict(graph), form="unnamed"), engine="eager")
    assert_acts(agent, values["model"].argmax(1))
    assert agent.exploration_rate == 0.25
    for net, expected in zip((agent.q_net, agent.q_net_target), values.values(), strict=True):
        np.testing.assert_allclose(net(torch.from_numpy(BATCH)).detach(), expected, atol=1e-5)


def test_convolutions():
    space = spaces.Box(0, 255, (44, 52, 2), np.uint8)
    images = observations(space, 4)
    mean, _ = (graph := Graph()).actor_critic(graph.cnn("model", images), 2, pi=(), vf=())
    wide = spaces.Box(-99, 99, (2,))
    assert_acts(PPO.load(sb2_file(PPO2, dict(graph), space, wide, "unnamed"), engine="eager"), mean, images)

    graph, advantages = Graph(), []
    graph["deepq/eps:0"] = np.float32(0.25)
    for net in ("model", "target"):
        advantages.append(graph.dense(f"{net}/action_value", features := graph.cnn(net, images), 3))
        graph.mlp(f"{net}/state_value", features, 1)
    agent = DQN.load(sb2_file({"exploration_fraction": 0.2}, dict(graph), space, CHOICE), engine="eager")
    expected = advantages[0] - advantages[0].mean(1, keepdims=True)
    np.testing.assert_allclose(agent.q_net(torch.from_numpy(images)).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("cls", [SAC, TD3])
def test_sac_and_td3(cls, norm):
    graph, unit = Graph(norm), np.full((16, 2), 0.5, np.float32)
    mean = graph.dense("model/pi/dense", latent := graph.hidden("model/pi", BATCH), 2)
    if cls is SAC:
        graph.dense("model/pi/dense_1", latent, 2)
        graph.mlp("model/vf", BATCH, 1)
    values = [graph.mlp(f"model/qf{i}", np.hstack([BATCH, unit]), 1) for i in (1, 2)]
    if cls is SAC:
        graph["model/log_ent_coef:0"] = np.float32(-2)
        graph.mlp("target/vf", BATCH, 1)
    else:
        graph.mlp("target/pi", BATCH, 2)
        for i in (1, 2):
            graph.mlp(f"target/qf{i}", np.hstack([BATCH, unit]), 1)
    data = OFF_POLICY | ({"ent_coef": "auto"} if cls is SAC else {"policy_delay": 2})
    agent = cls.load(sb2_file(data, dict(graph), VECTOR, OFF_CENTRE), Noise(VECTOR, OFF_CENTRE), engine="eager")
    assert_acts(agent, stretched(np.tanh(mean)))
    found = agent.critic(torch.from_numpy(BATCH), torch.from_numpy(unit))
    np.testing.assert_allclose(torch.stack(found).detach(), values, atol=1e-5)
    assert cls is TD3 or agent.log_ent_coef.item() == -2
    assert agent.learn(4).n_updates == 2


@pytest.mark.parametrize("normalizes", [False, True])
def test_ddpg_keeps_its_own_clipping_and_normalisation(normalizes):
    graph, mean, variance = Graph(norm=True), np.array([1.0, 0, -1]), np.array([4.0, 1e-4, 9])
    seen = ((BATCH - mean) / np.sqrt(np.maximum(variance, 1e-2)) if normalizes else BATCH).clip(-2, 2)
    unit = np.tanh(graph.mlp("model/pi", seen, 2))
    graph.mlp("model/qf", seen, 1)
    if normalizes:
        graph |= {"obs_rms/sum": 10 * mean, "obs_rms/sumsq": 10 * (variance + mean**2), "obs_rms/count": np.float64(10)}
    data = {"actor_lr": 0.1, "observation_range": (-2, 2), "normalize_returns": False}
    file = sb2_file(OFF_POLICY | data | {"normalize_observations": normalizes}, dict(graph), VECTOR, OFF_CENTRE)
    with pytest.warns(UserWarning, match="critic is of another shape"):
        assert_acts(DDPG.load(file, engine="eager"), stretched(unit))


def test_what_is_only_code_is_reported():
    (graph := Graph()).actor_critic(BATCH, 3)
    with pytest.warns(UserWarning, match=r"The policy was utils\.Custom, which is code"):
        PPO.load(sb2_file(PPO2 | {"policy": old("utils.Custom")}, dict(graph)))
    file = sb2_file(PPO2 | {"policy_kwargs": {"act_fun": old("mine.swish")}}, dict(graph))
    with pytest.raises(FileError, match=r"activation_fn was mine\.swish"):
        PPO.load(file)
    assert PPO.load(file, policy_kwargs={"activation_fn": torch.nn.SiLU}).policy.activation_fn is torch.nn.SiLU
    with pytest.raises(FileError, match="LSTM"):
        PPO.load(sb2_file(PPO2 | {"policy": old("stable_baselines.common.policies.MlpLstmPolicy")}, dict(graph)))
