"""Which of SB3's methods a subclass, a mixin or an assignment has replaced, and which of those can't be called."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from paceline.errors import SettingError

_Class = TypeVar("_Class", bound=type)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


AT_EACH_STEP = _names("_sample_action _store_transition _update_info_buffer")
"""An algorithm's methods that need SB3's own way of collecting."""
IN_THE_LOOP = AT_EACH_STEP | _names("""
    train collect_rollouts predict _on_step dump_logs _dump_logs _update_learning_rate
    _update_current_progress_remaining
""")
BEFORE_THE_LOOP = _names("_setup_learn _init_callback logger")
IN_BUILDING = _names("""
    _setup_model _setup_lr_schedule set_random_seed _convert_train_freq _create_aliases _maybe_recommend_cpu
    policy_aliases _get_policy_from_name
""")
IN_SAVING = _names("_excluded_save_params _get_torch_save_params get_parameters set_parameters")
SETTING_RATES = _names("train _update_learning_rate")
"""With one of these overridden, only `_update_learning_rate` changes the optimisers' rates."""
OF_ALGORITHMS = IN_THE_LOOP | BEFORE_THE_LOOP | IN_BUILDING | IN_SAVING

IN_DECIDING = _names("""
    forward _predict evaluate_actions get_distribution extract_features _get_action_dist_from_latent _build
    make_q_net make_quantile_net make_actor make_critic action_log_prob get_action_dist_params q1_forward
""")
"""The methods of policies and their networks that a tape can hold."""
AROUND_DECIDING = _names("predict obs_to_tensor is_vectorized_observation scale_action unscale_action reset_noise")
"""Those that work on arrays, or at set steps."""
OF_POLICIES = IN_DECIDING | AROUND_DECIDING | _names("predict_values init_weights set_training_mode get_std")

OF_BUFFERS = _names("""
    add extend sample get reset size to_torch swap_and_flatten compute_returns_and_advantage _get_samples
    _normalize_obs _normalize_reward _maybe_cast_dtype
""")
OF_DISTRIBUTIONS = _names("""
    proba_distribution_net proba_distribution log_prob entropy sample mode get_actions actions_from_params
    log_prob_from_params apply_masking get_std sample_weights get_noise
""")

_NEVER_CALLED = {
    "Agent": {"_wrap_env": "Wrap the env before you pass it"},
    "TRPO": dict.fromkeys(("_compute_actor_grad", "hessian_vector_product"), "Override update, or train"),
    "NetworkPolicy": {"_process_sequence": 'Choose the memory with policy_kwargs, such as memory="gru"'},
    "HerReplayBuffer": dict.fromkeys(
        _names("""
            set_env truncate_last_trajectory reset to_torch _compute_episode_length _get_samples _get_real_samples
            _get_virtual_samples _sample_goals _normalize_obs _normalize_reward _maybe_cast_dtype
        """),
        "Use goal_selection_strategy and compute_reward, or override add or sample",
    ),
}
"""By the name of one of our classes, what may not be replaced in it, and what to do instead."""
REFUSED = frozenset(name for cures in _NEVER_CALLED.values() for name in cures)

_IDLE = {
    "Network": _names("_predict action_log_prob get_action_dist_params q1_forward"),
    "NetworkPolicy": _names("_predict _build _get_action_dist_from_latent make_quantile_net action_dist"),
    "ActorCriticPolicy": _names("forward evaluate_actions extract_features"),
}
"""What only SB3's class of a policy or a network calls, by the name of the core's."""

_ALIASES: dict[type, tuple[dict[str, Any], dict[str, Any]]] = {}
_WATCHED: list[tuple[type, frozenset[str]]] = []


def _is_ours(member: Any) -> bool:
    """By where its code is. `functools.wraps` copies `__module__`, so that would say nothing."""
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    home = member.__globals__.get("__name__") if hasattr(member, "__globals__") else type(member).__module__
    return str(home).startswith(("paceline.", "torch.nn.modules.module"))


def overridden(owner: Any, names: Iterable[str]) -> frozenset[str]:
    """Those of `names` for which an object or a class has something other than Paceline's member."""
    cls, own = (owner, {}) if isinstance(owner, type) else (type(owner), vars(owner))
    found, left = {*own.keys() & names}, {*names}
    for members in map(vars, cls.__mro__):
        defined = left & members.keys()
        found.update(name for name in defined if not _is_ours(members[name]))
        left -= defined
    return frozenset(found)


def refuse(owner: Any, name: str, why: str, cure: str) -> SettingError:
    cls = owner if isinstance(owner, type) else type(owner)
    return SettingError(f"{cls.__name__} overrides {name}, which Paceline doesn't call{why}. {cure}.")


def refuse_uncalled(owner: Any) -> None:
    """Raises if an object or a class replaces a method of SB3's that has no counterpart here."""
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        cures = _NEVER_CALLED.get(base.__name__, {}) if base.__module__.startswith("paceline.") else {}
        for name in overridden(owner, cures) if cures else ():
            raise refuse(owner, name, "", cures[name])


def refuse_idle(policy: Any) -> None:
    """Raises if a policy or a network that derives only from the core's class overrides what only SB3's calls."""
    for part in (policy, *policy.children()):
        ours = [cls for cls in type(part).__mro__ if cls.__module__.startswith("paceline.")]
        if not any(cls.__module__.startswith("paceline.common.policies") for cls in ours):
            for name in sorted(overridden(part, {name for cls in ours for name in _IDLE.get(cls.__name__, ())})):
                cure = "Use SB3's class of it, from a module such as paceline.ppo.policies or paceline.sac.policies"
                raise refuse(part, name, " in a class from paceline.policies", cure)


def own_class(cls: type) -> Any:
    """The nearest of Paceline's classes that it derives from."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("paceline."))


def aliases(algorithm: type, usual: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """An algorithm's `policy_aliases`, which scripts add to in place."""
    if (cls := own_class(algorithm)) not in _ALIASES:
        _ALIASES[cls] = usual(cls), usual(cls)
    return _ALIASES[cls][0]


def is_aliased(algorithm: type, policy: Any) -> bool:
    now, at_first = _ALIASES.get(own_class(algorithm), ({}, {}))
    return isinstance(policy, str) and now.get(policy) is not at_first.get(policy)


def patchable(names: frozenset[str]) -> Callable[[_Class], _Class]:
    """For a class that agents use only once a script has replaced one of these members on the class itself."""

    def watch(cls: _Class) -> _Class:
        _WATCHED.append((cls, names))
        return cls

    return watch


def patched(names: frozenset[str]) -> dict[type, frozenset[str]]:
    """The `patchable` classes of one kind that have been patched, with the names."""
    return {cls: found for cls, own in _WATCHED if own is names and (found := overridden(cls, names))}
