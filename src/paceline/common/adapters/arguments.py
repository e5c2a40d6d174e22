"""SB3's arguments and class names in the core's terms, and its forms of the settings."""

import enum
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.common.overrides import overridden, own_class, refuse_uncalled
from paceline.errors import SettingError
from paceline.extensions import Buffer
from paceline.schedules import Schedule

_LOGGING = "stats_window_size tensorboard_log policy_kwargs verbose seed device _init_setup_model"
_SDE, _ROLLOUT = "use_sde sde_sample_freq", "rollout_buffer_class rollout_buffer_kwargs"
_WEIGHTS = "ent_coef vf_coef max_grad_norm"
_PPO = f"n_steps batch_size n_epochs gamma gae_lambda clip_range clip_range_vf normalize_advantage {_WEIGHTS}"
_UPDATES = "buffer_size learning_starts batch_size tau gamma train_freq gradient_steps"
_REPLAY = "replay_buffer_class replay_buffer_kwargs optimize_memory_usage n_steps"
_SAC = f"{_UPDATES} action_noise {_REPLAY} ent_coef target_update_interval target_entropy"
_BASE = "policy_kwargs stats_window_size tensorboard_log verbose device support_multi_env monitor_wrapper seed"
_POSITIONAL = {
    "Agent": f"{_BASE} {_SDE} supported_action_spaces",
    "OnPolicyAgent": f"""n_steps gamma gae_lambda {_WEIGHTS} {_SDE} {_ROLLOUT} stats_window_size tensorboard_log
        monitor_wrapper policy_kwargs verbose seed device _init_setup_model supported_action_spaces""",
    "OffPolicyAgent": f"""{_UPDATES} action_noise {_REPLAY} {_BASE} {_SDE} use_sde_at_warmup sde_support
        supported_action_spaces""",
    "A2C": f"""n_steps gamma gae_lambda {_WEIGHTS} rms_prop_eps use_rms_prop {_SDE} {_ROLLOUT} normalize_advantage
        {_LOGGING}""",
    "PPO": f"{_PPO} {_SDE} {_ROLLOUT} target_kl {_LOGGING}",
    "MaskablePPO": f"{_PPO} {_ROLLOUT} target_kl {_LOGGING}",
    "RecurrentPPO": f"{_PPO} {_SDE} target_kl {_LOGGING}",
    "TRPO": f"""n_steps batch_size gamma cg_max_steps cg_damping line_search_shrinking_factor line_search_max_iter
        n_critic_updates gae_lambda {_SDE} {_ROLLOUT} normalize_advantage target_kl sub_sampling_factor {_LOGGING}""",
    **dict.fromkeys(
        ("DQN", "QRDQN"),
        f"""{_UPDATES} {_REPLAY} target_update_interval exploration_fraction exploration_initial_eps
        exploration_final_eps max_grad_norm {_LOGGING}""",
    ),
    "DDPG": f"{_UPDATES} action_noise {_REPLAY} {_LOGGING.removeprefix('stats_window_size')}",
    "TD3": f"{_UPDATES} action_noise {_REPLAY} policy_delay target_policy_noise target_noise_clip {_LOGGING}",
    **dict.fromkeys(("SAC", "DroQ"), f"{_SAC} {_SDE} use_sde_at_warmup {_LOGGING}"),
    "CrossQ": f"""{_UPDATES.replace(" tau", "")} action_noise {_REPLAY} ent_coef target_entropy policy_delay {_SDE}
        use_sde_at_warmup {_LOGGING}""",
    "TQC": f"{_SAC} top_quantiles_to_drop_per_net {_SDE} use_sde_at_warmup {_LOGGING}",
}
"""The order of SB3's arguments after `learning_rate`."""
DICT_SETTINGS = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs")
_FOR_A_BASE_CLASS = ("support_multi_env", "monitor_wrapper", "supported_action_spaces", "sde_support")
_OF_A_RUN = """
    _last_obs _last_original_obs _last_episode_starts ep_info_buffer ep_success_buffer env replay_buffer
    rollout_buffer action_noise
""".split()  # noqa: SIM905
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


class TrainFrequencyUnit(enum.StrEnum):
    STEP = "step"
    EPISODE = "episode"


class TrainFreq(NamedTuple):
    frequency: int
    unit: TrainFrequencyUnit


class RolloutReturn(NamedTuple):
    episode_timesteps: int
    n_episodes: int
    continue_training: bool


def _is_subclassed(agent: Any) -> bool:
    """Whether SB3's code may be reading its settings."""
    feed = agent._parts.feed  # noqa: SLF001
    return bool(vars(feed).get("overridden") or getattr(feed, "is_by_hand", False))


def _train_freq(agent: Any, value: Any) -> Any:
    count, unit = value if isinstance(value, tuple) else (value, "step")
    return TrainFreq(count, TrainFrequencyUnit(unit)) if _is_subclassed(agent) else value


def _target_entropy(agent: Any, value: Any) -> Any:
    return agent._default_target_entropy if value == "auto" and _is_subclassed(agent) else value  # noqa: SLF001


_AS_SB3_HAS_IT: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("clip_range", "clip_range_vf"), lambda _, value: value and as_callable(value)),
    **dict.fromkeys(DICT_SETTINGS, lambda agent, value: {} if value is None and _is_subclassed(agent) else value),
    "train_freq": _train_freq,
    "target_entropy": _target_entropy,
}


def _shown(setting: Any, convert: Callable[[Any, Any], Any]) -> property:
    return property(lambda agent: convert(agent, setting.fget(agent)), setting.fset)


def adapt_algorithm(cls: Any) -> None:
    for name in _AS_SB3_HAS_IT.keys() & cls.Settings.kinds().keys():
        setattr(cls, name, _shown(getattr(cls, name), _AS_SB3_HAS_IT[name]))
    refuse_uncalled(cls)


def by_name(agent: Any, more: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments after `env`. What only SB3's base classes take becomes an attribute, or is met anyway."""
    cls = type(agent)
    names = ["learning_rate", *_POSITIONAL.get(own_class(cls).__name__, "").split()]
    if len(more) > len(names) or named.keys() & names[: len(more)]:
        raise TypeError(f"After policy and env, {cls.__name__} takes these by position, each once: {', '.join(names)}.")
    named = dict(zip(names, more, strict=False)) | named
    if cls is own_class(cls):
        return named
    if own_class(cls).__name__.endswith("Agent"):
        if own_class(cls).__name__ != "OnPolicyAgent" and overridden(cls, ["_setup_model"]):
            named.setdefault("_init_setup_model", False)  # these of SB3's base classes leave that to the subclass
        if named.get("use_sde") and "use_sde" not in cls.Settings.kinds():
            named["policy_kwargs"] = (named.get("policy_kwargs") or {}) | {"use_sde": True}
        for name in named.keys() & {*names} - {*cls.Settings.kinds(), *_FOR_A_BASE_CLASS, "_init_setup_model"}:
            setattr(agent, name, named.pop(name))
    return {name: x for name, x in named.items() if name not in _FOR_A_BASE_CLASS or name in cls.Settings.kinds()}


def applicable(custom_objects: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    """Scripts pass one dict for the files of all algorithms. A name that none of SB3's has is still an error."""
    has = {*content["settings"], *content.get("attributes", ()), "observation_space", "action_space", "policy_class"}
    of_any = {name for names in _POSITIONAL.values() for name in names.split()} | {*_OF_A_RUN}
    return {name: value for name, value in custom_objects.items() if name in has or name not in of_any}


def define_classes() -> None:
    for module in ("legacy.networks", "rmsprop_tf_like", "policies", "buffers"):
        importlib.import_module(f"paceline.common.{module}")


def in_our_terms(arguments: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    """Without those of SB3's arguments that only ask for what Paceline always does."""
    ours = dict(arguments)
    for name in ours.keys() & {"replay_buffer_class", "rollout_buffer_class"}:
        if isinstance(choice := ours[name], type):  # some of SB3's classes are only names for a choice of ours
            ours[name] = vars(choice).get("stands_for", choice)
    is_own = isinstance(cls := ours.get("replay_buffer_class"), type) and issubclass(cls, Buffer)
    if isinstance(options := ours.get("replay_buffer_kwargs"), dict) and not is_own:
        for name, (value, reason) in _ALWAYS_SO.items():
            if options.get(name, value) != value:
                raise SettingError(f"Leave {name} out of replay_buffer_kwargs. {reason}")
        ours["replay_buffer_kwargs"] = {name: x for name, x in options.items() if name not in _ALWAYS_SO}
    if is_loading:  # scripts replace the schedules that SB3 derives from settings, to avoid unpickling them
        ours.pop("exploration_schedule", None)
        if "lr_schedule" in ours:
            ours.setdefault("learning_rate", ours.pop("lr_schedule"))
        if ours.get("clip_range") == 0:  # as a plain setting that would be a mistake
            ours["clip_range"] = Schedule.linear(0)
    return ours
