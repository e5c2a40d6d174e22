import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from torch import nn

from benchmarks.tasks import CueRecall
from paceline import A2C, DQN, PPO, SAC, HerReplayBuffer, evaluate
from paceline.algorithms import RecurrentPPO
from paceline.errors import SettingError
from paceline.experience.situation import History, Situation
from paceline.policies.networks.memory import MemoryPlan
from tests.probes import MODES, Counter, small, vector, weights

TINY = {"lstm_hidden_size": 8}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_cells_are_those_of_pytorch_and_restart_where_told(kind):
    torch.manual_seed(0)
    memory, x = MemoryPlan(kind, 5, 2, None).make(3), torch.randn(7, 2, 3)
    stock = {"lstm": nn.LSTM, "gru": nn.GRU}[kind](3, 5, 2)
    stock.load_state_dict(memory.state_dict())
    starts = torch.zeros(7, 2, dtype=torch.bool)
    starts[0] = starts[4, 1] = True
    expected = torch.stack([stock(x[:, 0])[0], torch.cat([stock(x[:4, 1])[0], stock(x[4:, 1])[0]])], dim=1)

    def recall(burn_in):
        return memory.recall(
            lambda x: x, Situation(None, history=History(x.flatten(0, 1), starts, {}, burn_in, 7 - burn_in))
        )

    torch.testing.assert_close(recall(0), expected.flatten(0, 1))
    torch.testing.assert_close(recall(2), expected[2:].flatten(0, 1))
    ours = torch.autograd.grad(recall(0).square().sum(), list(memory.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(expected.square().sum(), list(stock.parameters())))


@pytest.mark.parametrize(
    "options", [{"n_lstm_layers": 2}, {"shared_lstm": True, "enable_critic_lstm": False}, {"enable_critic_lstm": False}]
)
def test_states_actions_and_values_are_those_of_sb3_contrib(options):
    theirs = sb3_contrib.RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=TINY | options, seed=0)
    ours = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=TINY | options, engine="eager")
    ours.policy.load_state_dict(theirs.policy.state_dict())
    observations = np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32)
    starts, our_state, their_state = np.zeros((6, 2), bool), None, None
    starts[0] = starts[3, 1] = True
    for observation, start in zip(observations, starts, strict=True):
        our_action, our_state = ours.predict(observation, our_state, start, deterministic=True)
        their_action, their_state = theirs.predict(observation, their_state, start, deterministic=True)
        np.testing.assert_allclose(our_action, their_action, atol=1e-6)
        np.testing.assert_allclose(our_state, their_state, atol=1e-6)

    x, zeros = torch.from_numpy(observations), torch.zeros(their_state[0].shape)
    history = History(x.flatten(0, 1), torch.from_numpy(starts), {}, 0, 6)
    values = ours.policy.predict_values(Situation(history.observation, history=history))
    expected = theirs.policy.predict_values(
        x.swapaxes(0, 1).flatten(0, 1), (zeros, zeros), history.starts.T.flatten().float()
    )
    torch.testing.assert_close(values.view(6, 2), expected.view(2, 6).T)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [3, 10])
def test_learning_sees_the_memory_that_acted(mode, length):
    """Before any update, log-probabilities and values in every batch are those that the sampler's carry gave."""
    envs = vector([lambda: Counter((4, 7)), lambda: Counter((13,))], mode)
    agent = small(PPO, envs, "MlpLstmPolicy", policy_kwargs=TINY, n_steps=10, learning_rate=0, engine="eager")
    agent.sequence_length, agent.n_epochs = length, 1
    agent.learn(30)
    seen = set()
    for batch in agent.rollout.epoch(2 * length):
        values, log_prob, _ = agent.policy.assess(batch)
        torch.testing.assert_close((log_prob, values), (batch.extras["log_prob"], batch.extras["value"]))
        seen |= set(batch.index.tolist())
    assert seen == set(agent.rollout.store.filled_slots().tolist())


def q_values_by_hand(policy, episode, step):
    """For `Counter`'s observation (episode, step), after all those before it in the episode."""
    carry = {name: torch.zeros(1, *shape) for name, shape in policy.carry_shapes().items()}
    for time in range(int(step) + 1):
        values = policy.q_net(situation := Situation.of(torch.tensor([[episode, time]]).float(), carry))
        carry = situation.carry
    return values[0]


@pytest.mark.parametrize("mode", MODES[:2])
@torch.no_grad()
def test_a_replayed_sequence_gives_each_state_and_its_n_step_successor_the_memory_of_its_own_episode(mode):
    envs = vector([lambda: Counter((3, 5)), lambda: Counter((4,))], mode)
    agent = small(DQN, envs, "MlpLstmPolicy", policy_kwargs=TINY, buffer_size=40, learning_starts=99, engine="eager")
    replay = agent.learn(70).replay_buffer
    replay.n_steps, store = 3, replay.store
    reader = replay._draw_sequences(12, 4, burn_in=4)
    batch, oldest = reader.tensors, store.read(store.filled_slots()[:2]).observation[:, 0].max()
    for situation in (batch.observation, batch.next_observation):
        values = agent.policy.q_net(situation)
        rows = ((batch.weight > 0) & (situation.observation[:, 0] > oldest)).nonzero()[:, 0]
        expected = [q_values_by_hand(agent.policy, *situation.observation[row].tolist()) for row in rows]
        assert len(rows) > 10
        torch.testing.assert_close(values[rows], torch.stack(expected))
    assert store.is_filled(reader.arrays.index).all()


@pytest.mark.parametrize(
    ("cls", "policy", "steps", "settings"),
    [
        (PPO, "MlpLstmPolicy", 3000, {"n_steps": 32, "n_envs": 4, "sequence_length": 8}),
        (A2C, "MlpGruPolicy", 6000, {"n_steps": 8, "n_envs": 8}),
        (DQN, "MlpGruPolicy", 1200, {"sequence_length": 4, "burn_in": 2, "exploration_fraction": 0.5}),
        (SAC, "MlpLstmPolicy", 1200, {"sequence_length": 4, "burn_in": 2, "ent_coef": 0.05}),
    ],
    ids=["PPO", "A2C", "DQN", "SAC"],
)
def test_a_cue_is_recalled_and_forgotten_with_its_episode(cls, policy, steps, settings):
    agent = small(
        cls, lambda: CueRecall(2), policy, policy_kwargs={"lstm_hidden_size": 16}, learning_rate=5e-3, **settings
    )
    assert evaluate(agent.learn(steps), lambda: CueRecall(2), 20, seed=0).mean_return == 1
    cue = np.array([1, 0], np.float32)
    fresh, used = agent.predict(cue)[1], agent.predict(-cue)[1]
    np.testing.assert_array_equal(agent.predict(cue, used, episode_start=[True])[1], fresh)
    assert not np.array_equal(agent.predict(cue, used, episode_start=[False])[1], fresh)


@pytest.mark.parametrize(("cls", "policy"), [(PPO, "MlpLstmPolicy"), (DQN, "MlpGruPolicy")], ids=["PPO", "DQN"])
def test_small_cells_run_natively_and_as_in_eager_mode(cls, policy):
    settings = {"policy_kwargs": TINY, "sequence_length": 4}
    tape, eager = (small(cls, "CartPole-v1", policy, engine=e, **settings).learn(40) for e in ("auto", "eager"))
    torch.testing.assert_close(weights(tape), weights(eager), atol=1e-4, rtol=0)
    assert "PyTorch" not in tape.explain()


def test_mistakes_are_named():
    with pytest.raises(SettingError, match="MlpLstmPolicy"):
        PPO("MlpPolicy", "CartPole-v1", policy_kwargs=TINY)
    with pytest.raises(SettingError, match="burn_in needs a policy with memory"):
        DQN("MlpPolicy", "CartPole-v1", burn_in=4)
    agent = small(PPO, "CartPole-v1", "MlpGruPolicy", policy_kwargs=TINY, engine="eager")
    with pytest.raises(SettingError, match=r"\(1, 1, 8\)\], not \[\(1, 3, 8\)"):
        agent.predict(np.zeros((3, 4)), agent.predict(np.zeros(4))[1])
    with pytest.raises(SettingError, match="episode_start"):
        agent.policy.predict_values(torch.zeros(1, 4))
    env = gym.make("paceline/BitFlipping-v0")
    with pytest.raises(SettingError, match="Hindsight"):
        small(DQN, env, "MultiInputGruPolicy", replay_buffer_class=HerReplayBuffer, engine="eager").learn(30)


def test_two_speed_is_two_of_pytorchs_cells_of_which_one_ticks_every_third_step():
    memory = MemoryPlan("two_speed", 5, 1, {"period": 3}).make(2)
    fast, slow = nn.LSTMCell(2 + 5, 5), nn.LSTMCell(5, 5)
    fast.weight_ih.data = torch.cat([memory.weight_ih_l0, memory.slow_to_fast[0].weight], dim=1)
    fast.weight_hh, fast.bias_ih, fast.bias_hh = memory.weight_hh_l0, memory.bias_ih_l0, memory.bias_hh_l0
    slow.weight_ih.data, slow.weight_hh.data = memory.slow[0].weight.chunk(2, dim=1)
    slow.bias_ih, slow.bias_hh.data = memory.slow[0].bias, torch.zeros(20)
    inputs, expected = torch.randn(8, 4, 2), []
    fast_state = slow_state = (torch.zeros(4, 5), torch.zeros(4, 5))
    for t, x in enumerate(inputs):
        fast_state = fast(torch.cat([x, slow_state[0]], dim=1), fast_state)
        slow_state = slow_state if t % 3 else slow(fast_state[0], slow_state)
        expected.append(fast_state[0])
    torch.testing.assert_close(memory(inputs, (torch.zeros(1, 4, 5),) * 5)[0], torch.stack(expected))
