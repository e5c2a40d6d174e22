"""On-policy algorithms that several processes can train together, under torchrun."""

from dataclasses import dataclass
from typing import Annotated

from paceline.errors import SettingError
from paceline.training.agent import Hook
from paceline.training.kinds import FLAG, NONE, Either
from paceline.training.lockstep import Lockstep
from paceline.training.on_policy import OnPolicyAgent, OnPolicySettings
from paceline.training.team import Team, launched_ranks


@dataclass(frozen=True, kw_only=True, repr=False)
class DataParallelSettings(OnPolicySettings):
    distributed: Annotated[bool | None, Either(NONE, FLAG)] = None
    """Whether the ranks of torchrun train this agent together. None does so if there are several."""


class DataParallelAgent(OnPolicyAgent):
    """A subclass passes `self.team.average` to `engine.minimize`, and averages whatever else it decides by."""

    Settings = DataParallelSettings
    _lockstep: Lockstep | None = None

    def _join_team(self) -> None:
        wanted, has_others = self.settings.distributed, launched_ranks()[1] > 1
        if wanted and not has_others:
            raise SettingError("distributed=True needs two or more ranks. Start the script with torchrun.")
        if self._lockstep is None and has_others and wanted is not False:
            self.team = team = Team()
            self._lockstep = Lockstep(self, team)

    def _restart(self) -> None:
        super()._restart()
        if self._lockstep:
            self._lockstep.start()

    def _carry_on(self) -> None:
        """A file holds only the leader's episodes, so after loading, all ranks start new ones."""
        if self._lockstep is None:
            return super()._carry_on()
        self._saved_position = self._under_way = None
        self._lockstep.start()

    def stop(self, reason: str = "a callback") -> None:
        if self._lockstep is None:
            return super().stop(reason)
        self._lockstep.wish_to_stop = reason

    def _collect(self, on_step: Hook, on_episodes: Hook) -> bool:
        if self._lockstep is None:
            return super()._collect(on_step, on_episodes)
        self.rollout.fills_up = True
        return self._lockstep.collect(on_step)

    def _learn_from_rollout(self, first_step: int) -> None:
        super()._learn_from_rollout(first_step)
        if self._lockstep:
            self._lockstep.after_update()
