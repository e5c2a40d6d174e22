import pytest
import torch

from paceline import PPO, SAC, TRPO, Callback, Evaluator
from paceline.errors import SettingError, TooLargeError
from paceline.training.learning import footprint
from tests.probes import weights


@pytest.fixture(autouse=True)
def _with_one_gigabyte(monkeypatch):
    monkeypatch.setattr(footprint, "available_memory", lambda: 10**9)


@pytest.mark.parametrize(
    "sizes",
    [
        {"net_arch": [10**6, 10**6]},
        {"net_arch": [10**30]},
        {"net_arch": [1024] * 10**4},
        {"n_critics": 10**9},
        {"memory": "lstm", "n_lstm_layers": 10**9},
    ],
    ids=lambda sizes: str(sizes)[:30],
)
def test_networks_that_cannot_fit_are_refused_before_they_are_built(sizes):
    built = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda *found: built.append(found[2])), pytest.raises(TooLargeError) as caught:
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs=sizes)
    assert not isinstance(caught.value.__cause__, MemoryError)
    assert sum(each.nbytes for each in built if each is not None and not each.is_meta) < 50e6


def test_the_rehearsal_changes_no_weight(monkeypatch):
    expected = weights(PPO("MlpPolicy", "CartPole-v1", seed=0))
    monkeypatch.setattr(footprint, "_SMALL_TENSORS", 3)
    assert torch.equal(weights(PPO("MlpPolicy", "CartPole-v1", seed=0)), expected)


@pytest.mark.parametrize(
    ("cls", "sizes", "words"),
    [
        (SAC, {"batch_size": 10**8, "buffer_size": 10}, "100,000,000 transitions at once"),
        (SAC, {"gradient_steps": 10**12, "buffer_size": 10}, "days"),
        (PPO, {"n_epochs": 10**9}, "days"),
        (TRPO, {"cg_max_steps": 10**9}, "days"),
    ],
)
def test_an_update_that_cannot_fit_or_end_is_refused_before_any_step(cls, sizes, words, tmp_path):
    agent = cls("MlpPolicy", "Pendulum-v1", engine="eager", **sizes)
    with pytest.raises(TooLargeError, match=words):
        agent.learn(10_000, out=tmp_path)
    assert (agent.num_timesteps, list(tmp_path.iterdir())) == (0, [])


def test_what_the_estimate_misses_is_still_explained():
    class Greedy(Callback):
        def on_rollout_start(self, agent):
            torch.empty(10**17)

    with pytest.raises(TooLargeError, match="lower the sizes"):
        PPO("MlpPolicy", "CartPole-v1", engine="eager").learn(1, Greedy())


def test_other_sizes_are_refused_in_few_words():
    with pytest.raises(TooLargeError, match="episodes"):
        Evaluator("CartPole-v1", episodes=10**15)
    for gamma in ([0] * 10**5, 10**5000):
        with pytest.raises(SettingError, match=r"^gamma.{,400}$"):
            PPO("MlpPolicy", "CartPole-v1", gamma=gamma)
