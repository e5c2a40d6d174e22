"""The steps of SB3's loop, as methods of the agents. `paceline.common.MEMBERS` lists those that each class gets.

`collect_rollouts` leaves the work to Paceline's sampler where it can. Otherwise it takes each step in Python, with the
policy on a tape, and with the local variables that SB3's callbacks expect.
"""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from paceline.common.adapters.arguments import RolloutReturn
from paceline.common.distributions import passing
from paceline.common.maskable.utils import get_action_masks
from paceline.common.policies import promote
from paceline.common.subclassing.feeds import sb3_feed
from paceline.common.subclassing.feeds.replay import SCHEDULE
from paceline.common.subclassing.session import Handle
from paceline.common.utils import LinearSchedule, get_parameters_by_name, obs_as_tensor, should_collect_more_steps
from paceline.common.vec_env.base import CUT, FINAL
from paceline.engine.primitives import allow_eager
from paceline.errors import SettingError
from paceline.spaces import Tree
from paceline.training import Agent, OffPolicyAgent, OnPolicyAgent


def unless_assigned(name: str, default: Any) -> Any:
    """An attribute that SB3 sets up, and a subclass may set for itself. It is saved only then."""
    key = f"_assigned_{name}"

    def get(agent: Agent) -> Any:
        return vars(agent)[key] if key in vars(agent) else default(agent)

    return property(get, lambda agent, value: vars(agent).update({key: value}))


def _statistics(name: str, *networks: str) -> Any:
    """The running statistics of the first of these networks that the policy has."""

    def find(agent: Agent) -> list[Tensor]:
        network = next((getattr(agent.policy, each) for each in networks if hasattr(agent.policy, each)), None)
        found = [] if network is None else [x for key, x in network.named_buffers() if "running_" in key]
        return found and get_parameters_by_name(network, ["running_"])  # type: ignore[arg-type]

    return unless_assigned(name, find)


def _samples_itself(agent: Agent, env: Any, callback: Any) -> bool:
    return type(callback) is Handle and callback.session.can_sample(callback) and env is agent.env


def _start_in_python(agent: Agent) -> Any:
    feed, policy = sb3_feed(agent), agent.policy
    feed.check_steps_in_python()
    if promote(policy) and (policy.sde is not None or getattr(policy, "keeps_own_form", False)):
        policy.route()
    if policy.training:
        policy.set_training_mode(False)
    feed.sync()
    return feed.hold_position()


def _renews_noise(agent: Any, step: int) -> bool:
    return agent.use_sde and (step % agent.sde_sample_freq if agent.sde_sample_freq > 0 else step) == 0


class OnPolicySteps(OnPolicyAgent):
    """Nothing is an instance of this."""

    n_steps: Any
    gamma: Any

    @property
    def rollout_buffer(self) -> Any:
        return sb3_feed(self).rollout_buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: Any) -> None:
        (feed := sb3_feed(self)).rollout_buffer = buffer
        feed.notice()

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        """`device="auto"` has made that choice already."""

    def collect_rollouts(
        self: Any, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        """Fills `rollout_buffer`, advantages included. False if a callback has stopped training."""
        feed = sb3_feed(self)
        is_as_usual = rollout_buffer is feed.buffer and feed.is_viewed and n_rollout_steps == self.n_steps
        if is_as_usual and _samples_itself(self, env, callback):
            if feed.sampler.masks is not None:
                feed.sampler.masks.is_on = use_masking
            return callback.session.sample()

        position, policy = _start_in_python(self), self.policy
        decide, value_of = (self._parts.learner.tape(each, training=False) for each in (self._decided, self._valued))
        masks: dict[str, Any] = {}
        rollout_buffer.reset()
        callback.on_rollout_start()
        for n_steps in range(n_rollout_steps):
            if _renews_noise(self, n_steps):
                policy.reset_noise(env.num_envs)
            if policy.use_masking and use_masking:
                masks["action_masks"] = action_masks = get_action_masks(env)
            obs_tensor = obs_as_tensor(position.observation, self.device)
            actions, values, log_probs = decide(obs_tensor, **masks)
            clipped_actions = actions = actions.numpy(force=True)
            if isinstance(space := self.action_space, spaces.Box):
                is_unit = policy.squash_output
                clipped_actions = policy.unscale_action(actions) if is_unit else actions.clip(space.low, space.high)
            new_obs, rewards, dones, infos = env.step(clipped_actions + getattr(space, "start", 0))
            self._parts.clock.steps += env.num_envs
            callback.update_locals(locals())
            if not callback.on_step():
                position.observation, position.starts = new_obs, dones
                return False
            self._update_info_buffer(infos, dones)
            for i in np.flatnonzero(dones):
                if infos[i].get(CUT) and infos[i].get(FINAL) is not None:
                    rewards[i] += self.numbers["gamma"] * value_of(policy.obs_to_tensor(infos[i][FINAL])[0]).item()
            stored = actions[:, None] if actions.ndim == 1 else actions
            rollout_buffer.add(position.observation, stored, rewards, position.starts, values, log_probs, **masks)
            position.observation, position.starts = new_obs, dones
        values = value_of(obs_as_tensor(position.observation, self.device))
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=position.starts)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    @torch.no_grad()
    def _decided(self, observation: Tree, **masks: Any) -> tuple[Tensor, ...]:
        allow_eager()
        with passing(vars(self.policy).get("action_dist")):
            return self.policy(observation, **masks)

    @torch.no_grad()
    def _valued(self, observation: Tree) -> Tensor:
        allow_eager()
        return self.policy.predict_values(observation)


class OffPolicySteps(OffPolicyAgent):
    """Nothing is an instance of this."""

    use_sde = unless_assigned("use_sde", lambda agent: False)
    use_sde_at_warmup = unless_assigned("use_sde_at_warmup", lambda agent: False)
    sde_sample_freq = unless_assigned("sde_sample_freq", lambda agent: -1)
    action_noise = unless_assigned("action_noise", lambda agent: None)
    n_quantiles = unless_assigned("n_quantiles", lambda agent: agent.policy.n_quantiles)
    batch_norm_stats = _statistics("batch_norm_stats", "q_net", "critic")
    batch_norm_stats_target = _statistics("batch_norm_stats_target", "q_net_target", "critic_target")
    actor_batch_norm_stats = _statistics("actor_batch_norm_stats", "actor")
    actor_batch_norm_stats_target = _statistics("actor_batch_norm_stats_target", "actor_target")
    critic_batch_norm_stats = _statistics("critic_batch_norm_stats", "critic")
    critic_batch_norm_stats_target = _statistics("critic_batch_norm_stats_target", "critic_target")
    quantile_net = property(lambda self: self.policy.q_net, lambda self, x: setattr(self.policy, "q_net", x))
    quantile_net_target = property(
        lambda self: self.policy.q_net_target, lambda self, x: setattr(self.policy, "q_net_target", x)
    )
    _n_calls = property(lambda self: sb3_feed(self).n_calls, lambda self, x: setattr(sb3_feed(self), "n_calls", x))

    @property
    def ent_coef_tensor(self) -> Tensor:
        if "_assigned_ent_coef_tensor" in vars(self):
            return vars(self)["_assigned_ent_coef_tensor"]
        if "ent_coef" not in self.numbers:
            raise AttributeError("Only an agent with a fixed ent_coef has an ent_coef_tensor.")
        return torch.tensor(self.numbers["ent_coef"], device=self.policy.device)

    @ent_coef_tensor.setter
    def ent_coef_tensor(self, value: Tensor) -> None:
        if "ent_coef" not in self.Settings.kinds():
            vars(self)["_assigned_ent_coef_tensor"] = value
        else:
            self.ent_coef = float(value)
            self._parts.feed.sync()

    @property
    def exploration_schedule(self) -> Any:
        if SCHEDULE in vars(self):
            return vars(self)[SCHEDULE]
        if "exploration_fraction" not in self.numbers:
            raise AttributeError(f"{type(self).__name__} has no exploration_schedule.")
        start, end, fraction = (self.numbers[f"exploration_{x}"] for x in ("initial_eps", "final_eps", "fraction"))
        return LinearSchedule(start if fraction else end, end, fraction)

    @exploration_schedule.setter
    def exploration_schedule(self, schedule: Any) -> None:
        """It takes the place of the `exploration_` settings."""
        if not callable(schedule):
            raise SettingError(
                f"exploration_schedule must be a function of the progress that remains, not {schedule!r}. "
                "For a straight line, set exploration_initial_eps, exploration_final_eps and exploration_fraction."
            )
        vars(self)[SCHEDULE] = schedule
        sb3_feed(self).notice()

    def _convert_train_freq(self) -> None:
        """`train_freq` is given as SB3's `TrainFreq` anyway."""

    def _create_aliases(self) -> None:
        """`actor`, `q_net` and the like always lead to the policy's."""

    def _on_step(self) -> None:
        """After each step of all envs: DQN's ε, and its target network."""
        feed = sb3_feed(self)
        feed.n_calls += 1
        self.after_rollout(self.num_timesteps - feed.n_envs)
        self.before_rollout()
        feed.follow_schedule()

    def _sample_action(
        self: Any, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the envs, and for the buffer, which has a Box's in [-1, 1]."""
        if self.num_timesteps >= learning_starts or (self.use_sde and self.use_sde_at_warmup):
            action = self.predict(self._last_obs, deterministic=False)[0]
        else:
            action = np.stack([self.action_space.sample() for _ in range(n_envs)])
        if not isinstance(self.action_space, spaces.Box):
            return action, action
        unit = self.policy.scale_action(action)
        unit = unit if action_noise is None else (unit + action_noise()).clip(-1, 1)
        return self.policy.unscale_action(unit), unit

    def _store_transition(
        self: Any, replay_buffer: Any, buffer_action: np.ndarray, new_obs: Tree, reward: Any, dones: Any, infos: Any
    ) -> None:
        """Adds the step, without a VecNormalize's changes, and moves `_last_obs` on."""
        feed = sb3_feed(self)
        position, normalizer = feed.hold_position(), self.get_vec_normalize_env() if feed.keeps_raw_steps else None
        before, after = position.observation, new_obs
        if normalizer is not None:
            before, after, reward = position.original, normalizer.get_original_obs(), normalizer.get_original_reward()
        successor = copy.deepcopy(after) if isinstance(after, dict | tuple) else np.array(after)
        for i in np.flatnonzero(dones).tolist():
            if (final := infos[i].get(FINAL)) is not None:
                _put_row(successor, i, final if normalizer is None else normalizer.unnormalize_obs(final))
        replay_buffer.add(before, successor, buffer_action, reward, dones, infos)
        position.observation, position.original, position.starts = new_obs, after, dones

    def collect_rollouts(
        self: Any,
        env: Any,
        callback: Any,
        train_freq: Any,
        replay_buffer: Any,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Adds the steps or episodes of `train_freq` to `replay_buffer`."""
        clock, session = self._parts.clock, self._parts.session
        given = train_freq, replay_buffer, action_noise, learning_starts
        usual = self.train_freq, self.replay_buffer, self.action_noise, self.learning_starts
        if given == usual and _samples_itself(self, env, callback):
            return RolloutReturn(*callback.session.sample_off_policy(log_interval))

        position = _start_in_python(self)
        num_collected_steps = num_collected_episodes = 0
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if _renews_noise(self, num_collected_steps):
                self.policy.actor.reset_noise(env.num_envs)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            clock.steps += env.num_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            if not callback.on_step():
                position.observation = new_obs
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(clock.steps, clock.budget.steps)
            self._on_step()
            for i in np.flatnonzero(dones).tolist():
                num_collected_episodes += 1
                clock.episodes += 1
                if action_noise is not None:
                    action_noise.reset(**{"indices": [i]} if env.num_envs > 1 else {})
                if log_interval and clock.episodes % log_interval == 0:
                    (getattr(session, "dump", None) or self.dump_logs)()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)


def _put_row(batch: Tree, row: int, value: Tree) -> None:
    if isinstance(batch, np.ndarray):
        batch[row] = value
    else:
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _put_row(batch[key], row, value[key])
