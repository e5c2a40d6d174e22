"""`Agent.pretrain`: the normaliser, the clone, and then the critic."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline import engine
from paceline.errors import DataError, SettingError
from paceline.experience import Batch, Replay
from paceline.experience.situation import MASK, NEXT_MASK, mask_columns
from paceline.imitation import guidance
from paceline.imitation.demonstrations import Demonstrations, read_demonstrations
from paceline.imitation.families import family_of
from paceline.imitation.lessons import Lessons
from paceline.policies import ActorCriticPolicy, TD7Policy
from paceline.training import Agent, OffPolicyAgent
from paceline.training.kinds import Number, Whole
from paceline.training.parts import parts_of
from paceline.training.settings import convert

_KINDS = {
    **dict.fromkeys(("epochs", "patience", "batch_size"), Whole(1)),
    "held_out": Number(0, 0.9, varies=False),
    "learning_rate": Number(0, 1, above=True, varies=False),
    "critic_updates": Whole(0),
}
_FEWEST_UPDATES = 100
"""In a pass."""
_SHORTEST_SEQUENCE = 64
_UPDATES_A_TARGET = 25
_HOLDING = 30.0
"""The share of the cloning term while an off-policy critic warms up."""
_LEAST_EXPLORATION, _LEAST_STD = 0.5, 0.05


@dataclass(frozen=True)
class Options:
    epochs: int
    held_out: float
    patience: int
    batch_size: int
    learning_rate: float
    critic_updates: int


def pretrain(agent: Agent, data: Any, given: dict[str, Any]) -> None:
    """Whatever is refused is refused before the agent changes."""
    options = Options(**{name: convert(name, value, _KINDS[name]) for name, value in given.items()})
    parts, policy = parts_of(agent), agent.policy
    if parts.session:
        raise SettingError("pretrain can't be called during learn.")
    if agent.envs and agent.envs.normalization:
        raise SettingError(
            "pretrain can't fit a VecNormalize, whose statistics would move. Use normalize=True instead."
        )
    family_of(policy)
    shown = read_demonstrations(data, agent.observation_space, agent.action_space, policy.use_masking)
    _complete_masks(agent, shown)
    fills_replay = isinstance(agent, OffPolicyAgent) and shown.has_rewards
    if getattr(agent, "offline", False) and not fills_replay:
        raise DataError("Learning offline needs rewards, and the demonstrations have none.")
    if isinstance(agent, OffPolicyAgent) and fills_replay and data is not agent.replay_buffer:
        _fill_replay(agent.replay_buffer, shown)
    parts.learner.notice_changes()
    parts.feed.follow_policy()  # a rollout under way is of another policy
    guidance.forget(agent)
    course = _Course(agent, shown, options)
    try:
        course.fit_normalizer(shown.has_rewards)
        results = course.clone()
        _temper_exploration(agent, shown)
        updates = options.critic_updates if shown.has_rewards else 0
        if isinstance(agent, OffPolicyAgent):
            _warm_up_q(agent, updates)
        else:
            course.warm_up_values(updates)
    finally:
        parts.learner.tapes.clear()
        guidance.begin(agent)
    parts.clock.n_updates += results["epochs"]
    parts.log.record("pretrain/", results | {"transitions": len(shown.steps)})


def _complete_masks(agent: Agent, shown: Demonstrations) -> None:
    """A clone can do without masks. A value of the best legal action can't."""
    if not agent.policy.use_masking or MASK in shown.steps.extras:
        return
    if agent.policy.values_need_masks and shown.has_rewards:
        raise DataError("This agent needs action_masks in its demonstrations. Give the Sampler use_masking=True.")
    for name, (shape, _) in mask_columns(agent.action_space, MASK, NEXT_MASK).items():
        shown.steps.extras[name] = np.ones((len(shown.steps), *shape), bool)


def _fill_replay(replay: Replay, shown: Demonstrations) -> None:
    if (count := len(shown.steps)) > replay.capacity:
        raise SettingError(
            f"The {count:,} transitions don't fit in a replay of {replay.capacity:,}. Raise buffer_size."
        )
    shown.add_to(replay)
    if len(replay) < count:
        warnings.warn(f"Only {len(replay):,} of {count:,} transitions fit the replay. Raise buffer_size.", stacklevel=5)


def _temper_exploration(agent: Any, shown: Demonstrations) -> None:
    """The defaults are for a policy that knows nothing. A setting that isn't at its default stays."""
    settings, rewards = agent.settings, agent.policy.normalizer.scale_reward
    typical = rewards(torch.as_tensor(shown.steps.reward, device=agent.policy.device)).abs().mean().item()
    gentle: dict[str, Any] = {"learning_starts": 0, "exploration_initial_eps": 0.1}
    if getattr(settings, "ent_coef", None) == "auto":
        gentle["ent_coef"] = f"auto_{min(max(0.02 * typical, 1e-4), 0.1):.1g}" if typical else "auto_0.01"
    for name in gentle.keys() & settings.kinds().keys() - settings.changed().keys():
        setattr(agent, name, gentle[name])


def _warm_up_q(agent: Any, updates: int) -> None:
    """By the algorithm's own updates, with the actor held in place, and targets that follow far sooner than usual."""
    policy = agent.policy
    followed = [name for name in ("actor", "critic", "q_net") if getattr(policy, f"{name}_target", None) is not None]
    guidance.begin(agent, _HOLDING)
    for done in range(0, updates + 1, _UPDATES_A_TARGET):
        for name in () if done and isinstance(policy, TD7Policy) else followed:  # TD7's go with its embeddings
            engine.polyak_update(getattr(policy, name), getattr(policy, f"{name}_target"), 1.0)
        agent.train(min(_UPDATES_A_TARGET, updates - done), agent.batch_size)
    agent.metrics.drain()


class _Course:
    def __init__(self, agent: Agent, shown: Demonstrations, options: Options) -> None:
        self._agent, self._learner, self._options = agent, (learner := parts_of(agent).learner), options
        self._policy, self._family = learner.policy, family_of(learner.policy)
        spaces = agent.observation_space, agent.action_space
        shown.add_to(own := Replay(len(shown.steps), *spaces, use_masking=self._policy.use_masking))
        length = max(agent.settings.sequence_length, _SHORTEST_SEQUENCE) if learner.has_memory else None
        self._lessons = Lessons(own.store, learner.device, options.batch_size, length)
        self._generator = np.random.default_rng(learner.seed_for("draws", 0, agent.n_updates))

    def fit_normalizer(self, has_rewards: bool) -> None:
        """Then it stands still, or the clone would see other inputs from the first step on."""
        normalizer, gamma = self._policy.normalizer, self._learner.numbers["gamma"]
        returns = copy.deepcopy(normalizer.returns)
        normalizer.observe_stored(self._lessons.store, 0, gamma)
        for moments in normalizer.observations.values():
            moments.freeze()
        if returns and has_rewards and self._lessons.store.columns["reward"].any():
            normalizer.returns.freeze()
        elif returns:
            normalizer.returns.load_state_dict(returns.state_dict())

    def _stepper(self, loss: Callable[[Batch], Tensor], weights: list[nn.Parameter]) -> tuple[Any, Any]:
        optimizer = engine.Adam([x for x in weights if x.requires_grad], lr=self._options.learning_rate)

        def pretraining_step(batch: Batch) -> None:
            engine.minimize((batch.weight * loss(batch)).sum() / batch.weight.sum(), optimizer, 10.0)

        return self._learner.tape(pretraining_step, training=True), optimizer

    def _measure(self, function: Callable[[Batch], Tensor], units: np.ndarray, with_successors: bool = False) -> Any:
        """Its result for each row of the units, in the order of their slots."""
        tape = self._learner.tape(torch.no_grad()(function), training=False, key=function)
        results, slots = [], []
        for batch, own in self._lessons.batches(units, with_successors):
            results.append(tape(batch).numpy(force=True)[own >= 0])
            slots.append(own[own >= 0])
        return np.concatenate(results)[np.argsort(np.concatenate(slots))]

    def _cloning_loss(self, batch: Batch) -> Tensor:
        return self._family.cloning_loss(self._policy, batch)

    def clone(self) -> dict[str, Any]:
        """The learning rate halves after each pass without a gain, and the best weights are kept."""
        policy, lessons, options = self._policy, self._lessons, self._options
        taught, held_out = lessons.split(options.held_out, self._generator)
        weights = [x for x in policy.parameters() if x is not getattr(policy, "log_std", None)]
        step, optimizer = self._stepper(self._cloning_loss, weights)
        best, best_state, waited, epochs = math.inf, policy.state_dict(), 0, 0
        while epochs < options.epochs and waited < options.patience:
            for batch, _ in lessons.batches(lessons.shuffled(taught, self._generator, _FEWEST_UPDATES, whole=True)):
                step(batch)
            epochs, waited = epochs + 1, waited + 1
            if (loss := float(self._measure(self._cloning_loss, held_out).mean())) < best:
                best, best_state, waited = loss, copy.deepcopy(policy.state_dict()), 0
            else:
                optimizer.param_groups[0]["lr"] /= 2
        policy.load_state_dict(best_state)
        if isinstance(policy, ActorCriticPolicy) and policy.actions.continuous and not policy.sde:
            self._set_spread(held_out)
        return {"epochs": epochs, "held_out_loss": best}

    def _set_spread(self, held_out: np.ndarray) -> None:
        """As wide as the clone's errors, but wide enough to find something better."""
        policy, family = self._policy, self._family

        def actions(batch: Batch) -> Tensor:
            both = torch.stack([family.shown(policy, batch), family.choice(policy, batch.observation)], dim=1)
            return both[..., : policy.actions.continuous]

        if "log_std_init" not in (self._agent.settings.policy_kwargs or {}):
            shown, chosen = self._measure(actions, held_out).swapaxes(0, 1)
            std = np.maximum(np.sqrt(np.square(shown - chosen).mean(axis=0)), _LEAST_EXPLORATION * shown.std(axis=0))
            policy.log_std.detach().copy_(torch.as_tensor(np.log(np.maximum(std, _LEAST_STD))))

    def _values(self, batch: Batch) -> Tensor:
        values = (self._policy.predict_values(each)[:, 0] for each in (batch.observation, batch.next_observation))
        return torch.stack([*values, self._agent.rewards(batch)], dim=1)

    def warm_up_values(self, updates: int) -> None:
        """On λ-returns, which are estimated anew as the values change. A time-out is worth its next state's value."""
        from paceline.experience import kernels

        policy, lessons, store = self._policy, self._lessons, self._lessons.store
        has_critic = isinstance(policy, ActorCriticPolicy)

        def loss(batch: Batch) -> Tensor:
            error = (policy.predict_values(batch.observation)[:, 0] - batch.extras["target"]).square()
            return error if has_critic else 0.5 * error + _HOLDING * self._cloning_loss(batch)

        step, _ = self._stepper(loss, policy.critic_parameters() if has_critic else [*policy.parameters()])
        discounts = np.array([self._learner.numbers["gamma"], 0.95])
        advantages, values, next_values, rewards = columns = np.zeros((4, len(store.links)), np.float32)
        ends = store.links, store.columns["terminated"], store.columns["truncated"], 1
        period = max(_UPDATES_A_TARGET, min(len(store) // 1000, updates // 10))
        for done in range(0, updates, period):
            columns[1:, : len(store)] = self._measure(self._values, lessons.units, with_successors=True).T
            kernels.generalized_advantages(advantages, rewards, values, next_values, *ends, discounts)
            lessons.targets[:] = advantages + values
            if has_critic and (bias := getattr(policy.value_net, "bias", None)) is not None:
                bias.detach().add_(float(advantages[: len(store)].mean()))  # steps of the learning rate would take long
            units = lessons.shuffled(lessons.units, self._generator, min(period, updates - done), whole=False)
            for batch, _ in lessons.batches(units):
                step(batch)
