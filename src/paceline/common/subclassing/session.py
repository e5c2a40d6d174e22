"""A `learn` that goes through `collect_rollouts` and `train`, as SB3's does, once either may have been overridden."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from paceline.common.adapters.callbacks import Sb3Callbacks
from paceline.common.callbacks import BaseCallback
from paceline.common.overrides import refuse
from paceline.common.subclassing.feeds import sb3_feed
from paceline.common.subclassing.feeds.replay import Sb3ReplayFeed
from paceline.errors import SettingError
from paceline.policies.exploration.noise import VectorizedActionNoise
from paceline.reporting.episodes import Episode
from paceline.training import Agent
from paceline.training.callbacks.base import listeners
from paceline.training.parts import parts_of
from paceline.training.session import Session


class Handle(BaseCallback):
    """The `callback` that SB3's methods are given. It stands for all those of one `learn`."""

    def __init__(self, session: "Sb3Session", agent: Agent) -> None:
        super().__init__()
        self.session, self.model = session, agent

    def init_callback(self, model: Any) -> None:
        pass

    def _on_training_start(self) -> None:
        self.session.start()

    def _on_rollout_start(self) -> None:
        self.session.fire("on_rollout_start")

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals = self.session.show(locals_)

    def _on_step(self) -> bool:
        return self.session.step_in_python()

    def _on_rollout_end(self) -> None:
        self.session.fire("on_rollout_end")

    def _on_training_end(self) -> None:
        self.session.close()


class Sb3Session(Session):
    """It runs Paceline's own loop until something is overridden, which a callback may do at any time.

    A `learn` of the user's opens one through `_setup_learn`. Nothing runs that: its `handle` starts and closes it.
    """

    _agent: Any
    _feed: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.handle = self.callback = Handle(self, self._agent)
        """What `_setup_learn` gave, which a subclass may have wrapped."""
        self.opened = contextlib.ExitStack()
        """Closing it stops the clock and closes the log's outputs."""
        self.is_run, self.follows_sb3 = self._feed.opening is not None, False
        self._started: list[Any] | None = None
        self._has_stepped_in_python = False
        self._sb3_callbacks = next((each for each in self.callbacks if isinstance(each, Sb3Callbacks)), None)
        self._hooks = functools.cache(self._hook)

    # For a `learn` of the user's

    def start(self) -> None:
        if self.is_run or self._started is not None:
            return
        self._started, self.follows_sb3 = [], True
        self._set_alarms()
        for callback in self.callbacks:
            callback.on_training_start(self._agent)
            self._started.append(callback)
        self._feed.review()
        self._prepare()

    def close(self, has_finished: bool = True) -> None:
        if not self.is_run:
            with self.opened, self.ending:
                self.has_finished, started, self._started = has_finished, self._started or [], []
                self._end(started)

    # The loop

    def _iterate(self) -> None:
        feed = self._feed
        feed.review()
        if not self._wants_sb3:
            super()._iterate()
        if self._wants_sb3:
            self.follows_sb3 = True
            self._prepare()
            self._loop()
        was_altered = feed.is_altered
        feed.review()
        if feed.is_altered and not was_altered:
            raise SettingError(
                f"{feed.step_by_step or min(feed.overridden, default='sample')} was replaced on a class or a buffer "
                "in the middle of learn, and hasn't been called. Do that before learn, or in _on_training_start."
            )

    @property
    def _wants_sb3(self) -> bool:
        return self._feed.is_altered or self.callback is not self.handle

    @property
    def counts_for_itself(self) -> bool:
        """Whether a loop of the user's may be what steps the envs."""
        return self.follows_sb3 or not self.is_run

    def goes_on(self) -> bool:
        return self.follows_sb3 == self._wants_sb3 and super().goes_on()

    def _prepare(self) -> None:
        agent, feed = self._agent, self._feed
        if feed.learner.team.size > 1:
            raise SettingError("Ranks can't share an agent that overrides SB3's loop. Override update instead.")
        if isinstance(feed, Sb3ReplayFeed) and feed.buffer is not None and self.folder:
            warnings.warn("Checkpoints lack a replay buffer of your own. Use save_replay_buffer.", stacklevel=1)
        noise, may_step = (
            getattr(agent, "action_noise", None),
            feed.step_by_step or "collect_rollouts" in feed.overridden,
        )
        if noise is not None and may_step and feed.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
            agent.action_noise = VectorizedActionNoise(noise, feed.n_envs)
        self._clock.run_to_next_alarm()
        feed.mark()

    def _end(self, started: list[Any]) -> None:
        self._feed.marked = None
        super()._end(started)

    def _loop(self) -> None:
        agent, clock, callback = self._agent, self._clock, self.callback
        iterate = self._iterate_off_policy if isinstance(self._feed, Sb3ReplayFeed) else self._iterate_on_policy
        if callback is not self.handle:
            callback.on_training_start({"self": agent, "total_timesteps": agent._total_timesteps}, {})  # noqa: SLF001
        if clock.rollout is None:
            self._fire_alarms()
        while super().goes_on() and iterate(agent):
            if clock.steps >= clock.pause_at:
                self._fire_alarms()
        if callback is not self.handle:
            callback.on_training_end()

    def _iterate_on_policy(self, agent: Any) -> bool:
        feed, arguments = self._feed, {"n_rollout_steps": agent.n_steps}
        feed.follow_settings()
        if feed.sampler.masks is not None and _is_maskable_ppo(agent):
            goes_on = agent.collect_rollouts(
                agent.env, self.callback, feed.buffer, agent.n_steps, feed.sampler.masks.is_on
            )
        else:
            goes_on = agent.collect_rollouts(agent.env, self.callback, feed.buffer, **arguments)
        if not goes_on:
            return False
        self._clock.rollout = None
        self.note_progress()
        self._update(agent.train)
        if self.log_interval and self.iterations % self.log_interval == 0:
            self.dump(self.iterations)
        return True

    def _iterate_off_policy(self, agent: Any) -> bool:
        feed, settings = self._feed, self._feed.learner.settings
        if "collect_rollouts" in feed.overridden or not self.can_sample(self.callback):
            steps, _, goes_on = agent.collect_rollouts(
                agent.env,
                train_freq=agent.train_freq,
                action_noise=agent.action_noise,
                callback=self.callback,
                learning_starts=settings.learning_starts,
                replay_buffer=feed.replay_buffer,
                log_interval=self.log_interval,
            )
        else:
            steps, _, goes_on = self.sample_off_policy(self.log_interval)
        if not goes_on:
            return False
        self._clock.rollout, settings = None, feed.learner.settings
        count = settings.gradient_steps if settings.gradient_steps >= 0 else steps
        train = functools.partial(agent.train, batch_size=settings.batch_size, gradient_steps=count)
        self._update(train if count and feed.is_ready() else None)
        return True

    def _update(self, train: Callable[[], None] | None) -> None:
        if train is not None:
            self._run_update(self._feed.sync)
            self._run_update(train)
        self.iterations += 1
        self.fire("on_update_end")

    def note_progress(self) -> None:
        if "_update_current_progress_remaining" in self._feed.overridden:
            self._agent._update_current_progress_remaining(self._clock.steps, self._clock.budget.steps)  # noqa: SLF001

    def dump(self, *iteration: int) -> None:
        """Older versions of SB3 have an underscore in the name, and subclasses from then still do."""
        is_old = self._feed.overridden & {"dump_logs", "_dump_logs"} == {"_dump_logs"}
        getattr(self._agent, "_dump_logs" if is_old else "dump_logs")(*iteration)
        self._logged_step = self._clock.steps

    def record_training(self) -> None:
        if self._feed.learner.optimizers:
            super().record_training()

    def fire(self, name: str) -> None:
        self.start()
        if hook := self._hooks(name):
            hook()

    # Collecting with the sampler

    def can_sample(self, callback: Any) -> bool:
        return callback is self.handle and self._feed.step_by_step is None and self._feed.position is None

    def sample(self) -> bool:
        """One rollout, as Paceline's own loop takes it. False if training is to stop."""
        feed, clock = self._feed, self._clock
        self.start()
        feed.marked = None
        if feed.learner.policy.training:
            feed.learner.policy.set_training_mode(False)
        on_step, on_episodes = self._listeners()
        if self._has_step_hooks:
            on_step = self._after_sampled_step
        while True:
            if clock.rollout is None:
                self.fire("on_rollout_start")
                feed.start_rollout()
            if self._collect(on_step, on_episodes):
                break
            self._fire_alarms()
            if clock.stop_reason or clock.is_cut_off:
                return False
        self.fire("on_rollout_end")
        feed.end_rollout()
        feed.mark()
        return True

    def sample_off_policy(self, log_interval: int | None) -> tuple[int, int, bool]:
        """The steps and episodes of one rollout, and whether training is to go on."""
        clock = self._clock
        steps, episodes = (clock.rollout.first_step if clock.rollout else clock.steps), clock.episodes
        goes_on = self.sample()
        if log_interval and clock.episodes // log_interval != episodes // log_interval:
            self.dump()
        return clock.steps - steps, clock.episodes - episodes, goes_on

    @property
    def _has_step_hooks(self) -> bool:
        names = "_on_step", "_update_current_progress_remaining"
        return isinstance(self._feed, Sb3ReplayFeed) and not self._feed.overridden.isdisjoint(names)

    def _after_sampled_step(self, finished: list[Episode]) -> bool:
        stops = self._after_step(finished) if self._on_step or finished else False
        self.note_progress()
        if "_on_step" in self._feed.overridden:
            self._agent._on_step()  # noqa: SLF001
        return stops

    # Collecting in Python

    def show(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Gives the callbacks the local variables of a loop in Python."""
        self.start()
        return variables if self._sb3_callbacks is None else self._sb3_callbacks.show(variables)

    def step_in_python(self) -> bool:
        """Gives whether training is to go on."""
        self.start()
        if not self._has_stepped_in_python:
            self._has_stepped_in_python = True
            self._feed.check_steps_in_python()
            for name in ("on_step", "on_episode_start"):
                for each in (each for each in listeners(name, self.callbacks) if each is not self._sb3_callbacks):
                    raise SettingError(
                        f"{type(each).__name__}.{name} needs Paceline's sampler, and this agent collects steps as "
                        "SB3 does. Use a BaseCallback's _on_step."
                    )
        if self._sb3_callbacks is not None and not self._sb3_callbacks.step():
            self.stop_at_once()
        return not self._clock.stop_reason

    def note_episode(self, episode: Episode) -> None:
        self._after_episodes([episode])


def run(agent: Any, arguments: dict[str, Any], built_in: list[Any], totals: dict[str, Any]) -> None:
    """Paceline's `learn`, by way of `_setup_learn`."""
    feed, names = sb3_feed(agent), ("total_timesteps", "callback", "reset_num_timesteps", "tb_log_name", "progress_bar")
    if totals["seconds"] is not None and "_update_current_progress_remaining" in feed.overridden:
        raise refuse(agent, "_update_current_progress_remaining", " under a budget of time", "Give total_timesteps")
    feed.opening = arguments, built_in, totals
    try:
        total, callback = agent._setup_learn(*(arguments[name] for name in names))  # noqa: SLF001
    except BaseException:
        close_any(agent)
        raise
    finally:
        feed.opening = None
    if not isinstance(session := parts_of(agent).session, Sb3Session):
        raise refuse(agent, "_setup_learn", " in place of its own", "Have it call super()._setup_learn")
    with session.opened:
        session.callback = callback
        if total is not None and total != agent.budget.steps:
            agent._total_timesteps = total  # noqa: SLF001
        session.run()


def close_any(agent: Agent) -> None:
    """A `learn` of the user's may have left its session open, and scripts call `_setup_learn` just for the logger."""
    if isinstance(session := parts_of(agent).session, Sb3Session):
        session.is_run = False
        session.close(has_finished=False)


def _is_maskable_ppo(agent: Any) -> bool:
    return bool(agent.Settings.use_masking)
