"""What all feeds share: the sampler, the course of a rollout, and the position that a loaded agent goes on from."""

import contextlib
import sys
import warnings
from typing import Any, NamedTuple, Protocol

import torch

from paceline import archive, engine, extensions
from paceline.engine.driver import Routine, Stage
from paceline.engine.driver.stages import Read, Watch, attributes
from paceline.envs import Envs
from paceline.envs.compiling import compile_as_set
from paceline.errors import FileError, SettingError
from paceline.policies import recipes, snapshots
from paceline.training.clock import Clock, RolloutProgress
from paceline.training.learning.learner import Learner, global_states, set_global_states
from paceline.training.sampling.agent_sampler import AgentSampler
from paceline.training.sampling.sampler import Listener, StepProcessor


class Configurable(Protocol):
    def configure(self) -> None: ...

    def before_rollout(self) -> None: ...


class Cycle(NamedTuple):
    """What `start_rollout` and `collect` do, and what `finish_rollout` does, as stages for the driver.

    Wherever those stop, the feed and the clock are as the methods would have left them, so that these can go on.
    """

    sampling: list[Any]
    learning: list[Any]
    reads: list[Read]
    """What to watch for a change to the stages."""


class Feed:
    """A session calls `start_rollout`, then `collect` until that gives True, and then `finish_rollout`."""

    def __init__(self, algorithm: Configurable, learner: Learner, clock: Clock, n_envs: int) -> None:
        self._algorithm, self.learner, self.clock, self.n_envs = algorithm, learner, clock, n_envs
        self.copies = n_envs
        """Of the env. In a game each may have several of the `n_envs` lanes."""
        self._sampler: Any = None
        """Within `learn` there always is one."""
        self._loaded: dict[str, Any] = {}
        """What a file says of the envs and the sampler. It waits here until the agent has them."""

    @property
    def sampler(self) -> AgentSampler:
        if self._sampler is None:
            raise SettingError("This agent has no env. Pass env= to load, or call set_env.")
        return self._sampler

    @property
    def envs(self) -> Envs | None:
        return self._sampler.envs if self._sampler else None

    def captured_functions(self) -> list[engine.Captured]:
        return [*(self._sampler.captured_functions() if self._sampler else ()), *self.learner.tapes.values()]

    def connect(self, envs: Envs) -> None:
        """Samples from `envs` from now on. What a user has put on the last sampler moves to the new one."""
        self.compile(envs)
        company = self.envs.company.state_dict() if self.envs else self._loaded.get("company")
        extensions.take_seats(envs, self.learner, company or {})
        old, new = self._sampler, AgentSampler(envs, self.learner, self.clock)
        new.processor = self._loaded_processor() if old is None or old.processor is None else old.processor
        new.on_episode_start = old.on_episode_start if old else None
        if old and old.has_users_policy:
            new.policy = old.policy
        self._sampler, self.n_envs, self.copies = new, envs.num_envs, envs.copies
        self._interrupt()

    def compile(self, envs: Envs) -> None:
        """If the setting `compile_env` says so."""
        compile_as_set(
            envs, self.learner.settings.compile_env, self.learner.policy.use_masking, torch.get_num_threads()
        )

    def disconnect(self) -> None:
        """Lets go of the envs, without closing them."""
        self._loaded |= {"company": self.envs.company.state_dict()} if self.envs else {}
        self._sampler, self.clock.rollout = None, None

    def check_policy(self, policy: Any) -> None:
        """Refuses a policy that can't take the place of the learner's."""

    def follow_policy(self) -> None:
        """After the learner's policy has been replaced or has grown."""
        if position := self._loaded.get("position"):
            self._loaded["position"] = position | {"rollout": None}
        if self._sampler:
            self._sampler.follow_learner()
        self._interrupt()

    def _interrupt(self) -> None:
        """Drops the rollout under way, which is of other envs or of another policy."""
        self.clock.rollout = None
        self.clock.pause()
        self.reconfigure()

    def reseed(self, seed: int) -> None:
        """Starts all random streams anew, and seeds the envs at their next reset."""
        self.learner.reseed(seed)
        self.learner.action_space.seed(seed)
        if self._sampler:
            self._sampler.envs.seed_next_reset(seed)
            self._sampler.reseed()

    # Settings

    def sync(self) -> None:
        """Puts into effect what has been assigned, and the schedules' present values."""
        learner = self.learner
        if learner.adopted is not learner.settings or learner.schedules:
            self._refresh(self.clock.progress_remaining)

    def reconfigure(self) -> None:
        self.learner.adopted = None
        self.sync()

    def _refresh(self, progress_remaining: float) -> None:
        if self.learner.advance(progress_remaining):
            self._configure()
            self._algorithm.configure()
        self.learner.optimizers.set_rates(self.learner.numbers)

    def _configure(self) -> None:
        if self._sampler:
            self._sampler.info_interval = self.learner.settings.info_interval

    # The course of training

    def join_ranks(self) -> None:
        """Before `learn`, a feed that several processes can share looks for the others."""

    def begin(self, from_zero: bool) -> None:
        """At the start of `learn`: new episodes, or else the rollout and the episodes that were saved."""
        self.sampler.reset_rate()
        self.learner.notice_changes()
        position = self._loaded.pop("position", None)
        if from_zero:
            self.sampler.reset()
        elif position is not None:
            self._go_to(position)

    def stop(self, reason: str) -> None:
        self.clock.stop(reason)

    def start_rollout(self) -> None:
        self.sync()
        clock = self.clock
        clock.rollout = RolloutProgress(clock.steps, clock.episodes, clock.progress_remaining)

    def collect(self, on_step: Listener, on_episodes: Listener) -> bool:
        """Samples on for the next update. False if it paused before there was enough."""
        raise NotImplementedError

    def finish_rollout(self) -> None:
        """Learns from what has been sampled, unless a callback has replaced the envs or the policy since."""
        rollout, self.clock.rollout = self.clock.rollout, None
        if rollout is not None:
            self.learner.notice_changes(is_thorough=False)
            self.sync()
            self._learn(rollout.first_step)

    def _learn(self, first_step: int) -> None:
        raise NotImplementedError

    def cycle(self) -> "Cycle | None":
        """A rollout and its update as stages, which hold until something is assigned. None if they can't be had now.

        Ask between rollouts, after a whole one has been taken in Python.
        """
        from paceline.training.feeds import kernels

        learner, clock, progress = self.learner, self.clock, RolloutProgress(0, 0, 1.0)
        learner.notice_changes(is_thorough=False)
        if learner.adopted is not learner.settings or not (own := self._own_cycle(progress)):
            return None
        reads = attributes(learner, "settings", "adopted", "policy") + attributes(clock, "budget", "stop_reason")
        watch = Watch([*reads, *attributes(self, "_sampler"), *learner.optimizers.sources(), *own.reads])
        is_under_way = Watch(attributes(clock, "rollout"), [progress])
        last_step = int(min(clock.budget.steps, sys.maxsize))
        start = Stage(None, kernels.start_rollout, (clock, progress, kernels.NAMES, last_step))
        learning = Routine([watch.stage(), *own.learning]).as_stage(self.finish_rollout)
        sampling = [watch.stage(), start, learner.schedules and self.sync, *own.sampling, is_under_way.stage()]
        return Cycle(sampling, [learning], [])

    def _own_cycle(self, progress: RolloutProgress) -> "Cycle | None":
        """If its learning stops, it must do so before it has changed anything. `finish_rollout` then takes over."""
        return None

    def log_count(self, iterations: int) -> int:
        """What `log_interval` counts."""
        return iterations

    # Saving

    def forget_position(self) -> None:
        """The next `learn` won't go on from the rollout and the episodes that were saved."""
        self._loaded.pop("position", None)

    def state_dict(self) -> dict[str, Any]:
        """A loaded agent that hasn't trained yet is still where it was saved."""
        sampler, loaded = self._sampler, self._loaded
        counts = {"n_envs": self.n_envs, "copies": self.copies}
        if sampler is None:
            return counts | {"env": None, "position": None, "wrapper_statistics": None} | loaded
        if sampler.has_users_policy:
            recipes.warn_of_unsaved(["sampler.policy"], "Assign it again after loading.")
        normalization = sampler.envs.normalization
        return counts | {
            "company": sampler.envs.company.state_dict(),
            "env": recipes.encode(sampler.envs.recipe),
            "position": loaded.get("position") or self._position(),
            "wrapper_statistics": normalization and normalization.state_dict(),
            "processor": sampler.processor and snapshots.describe_object(sampler.processor, "sampler.processor"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        names = "env", "position", "wrapper_statistics", "processor", "company"
        self._loaded = {name: state.get(name) for name in names}
        if state["n_envs"] == self.n_envs:
            self.copies = min(int(state.get("copies", self.n_envs)), self.n_envs)

    def _loaded_processor(self) -> StepProcessor | None:
        if not (saved := self._loaded.pop("processor", None)):
            return None
        with contextlib.suppress(FileError), archive.blaming("The saved agent"):
            return snapshots.rebuild_object(saved, StepProcessor)
        warnings.warn(
            f"The agent had the step processor {saved['name']}, which isn't defined or holds more than a file can. "
            "It goes on without, unless you assign sampler.processor, for example in a callback's on_training_start.",
            stacklevel=1,
        )
        return None

    def _position(self) -> dict[str, Any]:
        """Where the rollout, the episodes and the random streams are, so that training can go on bit for bit."""
        return {
            "n_envs": self.n_envs,
            "rollout": self.clock.rollout and vars(self.clock.rollout),
            "family": self._own_position(),
            "sampler": self.sampler.state_dict(),
            "global_generators": global_states(),
        }

    def _go_to(self, position: dict[str, Any]) -> None:
        """On another number of envs there is nothing to take up: that is a new start from the same weights."""
        with archive.blaming("The saved agent"):
            if position["n_envs"] != self.n_envs:
                return
            if position["rollout"]:
                self.clock.rollout = RolloutProgress(**position["rollout"])
                as_of = self.clock if self.clock.has_time_limit else self.clock.rollout
                self._refresh(as_of.progress_remaining)
            self._go_to_own(position["family"])
        lost = self.sampler.load_state_dict(position["sampler"])
        if lost and not self.sampler.envs.restarts_on_resume:
            warnings.warn(
                f"The open episodes of {len(lost)} of {self.n_envs} envs couldn't be repeated from seeds and actions, "
                "so they were cut. Training goes on soundly, but not bit for bit as an unbroken run would.",
                stacklevel=1,
            )
        set_global_states(position["global_generators"])

    def _own_position(self) -> dict[str, Any]:
        """What a kind of feed adds to the position."""
        return {}

    def _go_to_own(self, position: dict[str, Any]) -> None:
        """Takes what `_own_position` gave. The clock has its rollout already."""
