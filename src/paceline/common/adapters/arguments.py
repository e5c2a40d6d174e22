"""SB3's arguments and class names in the core's terms, and the overrides of its methods that can't take effect."""

import importlib
from typing import Any

from paceline.errors import SettingError
from paceline.schedules import Schedule

_NEVER_CALLED = {
    "collect_rollouts": "Use a callback, or set model.sampler.processor",
    "train": "Override update, or the loss that it calls, as the files in paceline/algorithms do",
    "_store_transition": "Set model.sampler.processor to a paceline.StepProcessor",
    "_sample_action": "Use action_noise, or a paceline.Policy of your own",
    "_on_step": "Use a callback",
    "_setup_model": "Override setup",
    "_setup_learn": "Use a callback's _on_training_start",
    "_update_learning_rate": "Pass a schedule as learning_rate or critic_learning_rate",
    "dump_logs": "Record your values in a callback",
    "_dump_logs": "Record your values in a callback",
}
_ALWAYS_SO = {
    "handle_timeout_termination": (True, "Time-outs are always handled, and each observation is stored once."),
    "copy_info_dict": (False, "Replay keeps no infos: put what compute_reward needs in the goal."),
}


class CallableNumber(float):
    """SB3 turns a number into a schedule, so scripts call it."""

    def __call__(self, progress_remaining: float) -> float:
        return float(self)


def as_callable(value: Any) -> Any:
    return value if callable(value) else CallableNumber(value)


def adapt_algorithm(cls: Any) -> None:
    if "clip_range" in cls.Settings.kinds():
        setting = cls.clip_range
        cls.clip_range = property(lambda agent: as_callable(setting.fget(agent)), setting.fset)
    for name in () if cls.__module__.startswith("paceline.") else _NEVER_CALLED.keys() & vars(cls).keys():
        cure = _NEVER_CALLED[name]
        raise SettingError(f"{cls.__name__} overrides SB3's {name}, which Paceline's loop doesn't call. {cure}.")


def define_classes() -> None:
    for module in ("legacy.networks", "rmsprop_tf_like"):
        importlib.import_module(f"paceline.common.{module}")


def in_our_terms(arguments: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    """Without those of SB3's arguments that only ask for what Paceline always does."""
    ours = dict(arguments)
    if not ours.pop("_init_setup_model", True):
        raise SettingError(
            "An agent is always built whole. Leave out _init_setup_model, and use load or set_parameters."
        )
    if isinstance(options := ours.get("replay_buffer_kwargs"), dict):
        for name, (value, reason) in _ALWAYS_SO.items():
            if options.get(name, value) != value:
                raise SettingError(f"Leave {name} out of replay_buffer_kwargs. {reason}")
        ours["replay_buffer_kwargs"] = {name: x for name, x in options.items() if name not in _ALWAYS_SO}
    for name in ours.keys() & {"policy", "replay_buffer_class", "rollout_buffer_class"}:
        if isinstance(choice := ours[name], type):  # some of SB3's classes are only names for a choice of ours
            ours[name] = vars(choice).get("stands_for", choice)
    if is_loading:  # scripts replace the schedules that SB3 derives from settings, to avoid unpickling them
        ours.pop("exploration_schedule", None)
        if "lr_schedule" in ours:
            ours.setdefault("learning_rate", ours.pop("lr_schedule"))
        if ours.get("clip_range") == 0:  # as a plain setting that would be a mistake
            ours["clip_range"] = Schedule.linear(0)
    return ours
