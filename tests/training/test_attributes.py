"""What a subclass or a user adds to an agent is saved with it, or named in a warning."""

import collections
import copy
import functools
import io
import logging
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import nn

import paceline
from paceline import PPO, Policy
from paceline.common.running_mean_std import RunningMeanStd
from tests.probes import reloaded, small, weights
from tests.training.test_agent import At
from tests.training.test_model_file import edited

pytestmark = pytest.mark.filterwarnings("error:A file can't hold", "error:The saved")
TINY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "engine": "eager"}


class Curious(PPO):
    """Keeps state in each kind of place, all of which feeds back into its policy."""

    def setup(self):
        super().setup()
        self.predictor, self.frozen = nn.Linear(4, 1), nn.BatchNorm1d(4)
        self.ensemble = [nn.Linear(4, 1), {"last": nn.Linear(4, 1)}]
        parameters = [*self.predictor.parameters(), *self.ensemble[0].parameters()]
        self.add_optimizer("curiosity", parameters)
        self.own_optimizer = torch.optim.SGD(self.ensemble[1]["last"].parameters(), 0.1, momentum=0.9)
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.own_optimizer, 0.5)
        self.moments, self.visits = RunningMeanStd(), collections.defaultdict(int)
        self.rng, self.twice_gamma = np.random.default_rng(0), 2 * self.gamma

    def update(self):
        x = self.frozen(self.rollout.whole().observation)
        loss = sum(each(x).square().mean() for each in (self.predictor, self.ensemble[0], self.ensemble[1]["last"]))
        optimizers = self.optimizers["curiosity"], self.own_optimizer
        [each.zero_grad() for each in optimizers], loss.backward(), [each.step() for each in optimizers]
        self.decay.step()
        self.moments.update(np.array([loss.item(), self.rng.random()]))
        self.visits[self.n_updates % 2] += 1
        self.policy.action_net.bias.detach()[0] += self.moments.mean + self.visits[0] + self.frozen.running_mean.sum()
        super().update()


def test_a_run_with_state_of_its_own_resumes_to_the_weights_of_an_unbroken_one(tmp_path):
    unbroken = small(Curious, "CartPole-v1", **TINY).learn(80)
    small(Curious, "CartPole-v1", **TINY).learn(80, At(40, lambda agent: agent.stop()), out=tmp_path)
    with pytest.warns(UserWarning, match="had a At callback"):
        assert torch.equal(weights(paceline.resume(tmp_path)), weights(unbroken))


def test_what_setup_derives_from_a_setting_follows_an_override():
    assert reloaded(small(Curious, "CartPole-v1", **TINY), gamma=0.5).twice_gamma == 1


def test_set_parameters_and_deepcopy_take_the_added_modules():
    agent, other = small(Curious, "CartPole-v1", **TINY).learn(16), small(Curious, "CartPole-v1", **TINY, seed=1)
    agent.save(file := io.BytesIO())
    other.set_parameters(file)
    agent.helper = nn.GRU(1, 1)
    twin = copy.deepcopy(agent)
    assert torch.equal(other.predictor.weight, agent.predictor.weight)
    assert torch.equal(twin.predictor.weight, agent.predictor.weight)
    assert torch.equal(twin.helper.weight_ih_l0, agent.helper.weight_ih_l0)
    assert twin.helper is not agent.helper


PLAIN = {
    "stage": 3,
    "_private": None,
    "table": {1: (2.5, "x"), "nested": [np.arange(3), {"inf": float("inf")}]},
    "seen": {1, 2},
    "recent": collections.deque([1.0], maxlen=4),
    "folder": Path("a/b"),
}


def test_plain_values_come_back_as_they_were():
    agent = small(PPO, "CartPole-v1")
    vars(agent).update(PLAIN, scale=torch.tensor([2.0]))
    loaded = reloaded(agent)
    assert all(data_equivalence(getattr(loaded, name), value, exact=True) for name, value in PLAIN.items())
    assert (loaded.scale.tolist(), loaded.recent.maxlen, reloaded(agent, stage=4).stage) == ([2], 4, 4)


@pytest.mark.parametrize("value", [threading.Lock(), lambda: 0, nn.GRU(1, 1), [1, object()]], ids=type)
def test_any_other_attribute_is_named_unless_it_is_excluded(value):
    agent = small(PPO, "CartPole-v1")
    agent.mine = value
    agent.save(io.BytesIO(), exclude=["mine"])
    with pytest.warns(UserWarning, match="can't hold mine"):
        agent.save(io.BytesIO())


def test_a_module_and_its_optimizer_that_are_added_outside_setup_come_back():
    agent = small(PPO, "CartPole-v1")
    agent.head = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.LeakyReLU(0.4))
    agent.add_optimizer("head", agent.head.parameters())
    agent.teacher = small(PPO, "CartPole-v1", seed=1).policy

    def step(each):
        paceline.engine.minimize(each.head(torch.eye(2)).exp().sum(), each.optimizers["head"])
        return [*each.head.state_dict().values(), *each.teacher.parameters()]

    step(agent)
    loaded = reloaded(agent)
    assert all(map(torch.equal, step(agent), step(loaded)))


def test_a_module_that_takes_the_place_of_one_from_setup_is_trained_and_saved():
    agent = small(Curious, "CartPole-v1", **TINY)
    agent.predictor = head = nn.Linear(4, 2)
    before = head.weight.clone()
    loaded = reloaded(agent.learn(16), env="CartPole-v1")
    assert not torch.equal(head.weight, before)
    assert torch.equal(*(each.learn(16, reset_num_timesteps=False).predictor.weight for each in (agent, loaded)))


def test_another_librarys_object_is_not_looked_into():
    class Logging(PPO):
        def setup(self):
            super().setup()
            self.log = logging.getLogger("mine")

    with pytest.warns(UserWarning, match=r"can't hold log \(a Logger\)\. Plain"):
        small(Logging, "CartPole-v1").save(io.BytesIO())


def test_a_file_cannot_replace_a_method_or_a_part(tmp_path):
    small(PPO, "CartPole-v1").save(tmp_path / "model")
    one = {"kind": "value", "type": "encoded", "value": 1}
    attributes = dict.fromkeys(["learn", "_parts", "__class__", "gamma", "fine"], one)
    loaded = PPO.load(edited(tmp_path / "model.zip", lambda file: file["content"].update(attributes=attributes)))
    assert (loaded.fine, loaded.gamma, callable(loaded.learn), type(loaded)) == (1, 0.99, True, PPO)


def test_a_number_that_is_assigned_within_the_policy_is_saved():
    agent = small(PPO, "CartPole-v1", policy_kwargs={"activation_fn": functools.partial(nn.LeakyReLU, 0.3)})
    agent.policy.mlp_extractor.policy_net[1].negative_slope = 0.7
    agent.policy.save(file := io.BytesIO())
    for policy in (reloaded(agent).policy, Policy.load(file)):
        assert [policy.mlp_extractor.policy_net[i].negative_slope for i in (1, 3)] == [0.7, 0.3]


def test_weights_can_be_copied_between_agents_whose_activation_no_file_can_hold():
    networks = {"activation_fn": lambda: nn.LeakyReLU(0.3)}
    agent, other = (small(PPO, "CartPole-v1", policy_kwargs=networks, seed=seed) for seed in (0, 1))
    with pytest.warns(UserWarning, match="policy_kwargs.activation_fn"):
        agent.save(file := io.BytesIO())
    other.set_parameters(file)
    assert torch.equal(weights(other), weights(agent))
    assert torch.equal(weights(copy.deepcopy(agent)), weights(agent))


class Decay:
    def __init__(self):
        self.rate = 0.01

    def __call__(self, remaining):
        self.rate *= 0.9
        return self.rate


def decaying_closure():
    rate = 0.01

    def schedule(remaining):
        nonlocal rate
        rate *= 0.9
        return rate

    return schedule


@pytest.mark.parametrize("make", [Decay, decaying_closure, lambda: Decay().__call__])
def test_saving_leaves_a_schedule_with_a_state_alone_and_keeps_its_present_value(make):
    plain, saved = (small(PPO, "CartPole-v1", learning_rate=make(), **TINY).learn(16) for _ in range(2))
    with pytest.warns(UserWarning, match="state of learning_rate"):
        loaded = reloaded(saved)
    saved.gamma = plain.gamma
    assert loaded.learning_rate(0.5) == plain.numbers["learning_rate"]
    assert saved.learning_rate(0.5) == plain.learning_rate(0.5)


def test_a_schedule_that_reads_its_agent_is_saved():
    agent = small(PPO, "CartPole-v1")
    agent.learning_rate = lambda remaining: remaining * agent.gamma / 100
    assert reloaded(agent).learning_rate(0.5) == pytest.approx(0.00495)
