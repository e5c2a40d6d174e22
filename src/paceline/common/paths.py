"""SB3's import paths that only re-export. They are a table here, not files, and importing one imports little else."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paceline.common import unsupported

_Names = dict[str, str]
"""Where each name of a module comes from, as "module:name" within Paceline."""


def _from(module: str, names: str = "", **renamed: str) -> _Names:
    return {name: f"{module}:{own}" for name, own in ({name: name for name in names.split()} | renamed).items()}


def _missing(names: str) -> _Names:
    return _from("common.unsupported", names)


def _policies(mlp: str, cnn: str, multi_input: str, memory: str = "") -> _Names:
    kinds = {"Mlp": mlp, "Cnn": cnn, "MultiInput": multi_input}
    return _from("common.policies", **{f"{kind}{memory}Policy": name for kind, name in kinds.items()})


def _off_policy(family: str, **networks: str) -> _Names:
    names = _policies(f"{family}Policy", f"{family}CnnPolicy", f"{family}MultiInputPolicy")
    return names | _from("common.policies", f"{family}Policy") | _from("common.policies.networks", **networks)


def _algorithm(package: str, algorithm: _Names, policies: _Names) -> dict[str, _Names]:
    both = algorithm | policies
    return {package: both, f"{package}.{package}": both, f"{package}.policies": policies}


_ACTOR_CRITIC = "ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy"
_MASKABLE = "MaskableActorCriticPolicy", "MaskableActorCriticCnnPolicy", "MaskableMultiInputActorCriticPolicy"
_RECURRENT = "RecurrentActorCriticPolicy", "RecurrentActorCriticCnnPolicy", "RecurrentMultiInputActorCriticPolicy"
_ON_POLICY = _policies(*_ACTOR_CRITIC) | _from("common.policies", " ".join(_ACTOR_CRITIC))
_SOFT = {"Actor": "SACActor", "LOG_STD_MIN": "LOG_STD_MIN", "LOG_STD_MAX": "LOG_STD_MAX"}
_CROSS_Q = _from("policies", "CrossQPolicy", MlpPolicy="CrossQPolicy")
_CROSS_Q |= _from("common.unsupported", "CrossQCritic", Actor="CrossQActor")
_HER = _from("experience", "HerReplayBuffer") | _from(
    "common.type_aliases", "GoalSelectionStrategy KEY_TO_GOAL_STRATEGY"
)
_VEC_BASE = "VecEnv VecEnvWrapper VecEnvIndices VecEnvObs VecEnvStepReturn tile_images"
_VEC_MODULES = {
    "dummy_vec_env": "DummyVecEnv",
    "subproc_vec_env": "SubprocVecEnv",
    "stacked_observations": "StackedObservations",
    "vec_check_nan": "VecCheckNan",
    "vec_extract_dict_obs": "VecExtractDictObs",
    "vec_transpose": "VecTransposeImage",
}

MODULES: dict[str, _Names] = {
    **_algorithm("a2c", _from("algorithms", "A2C"), _ON_POLICY),
    **_algorithm("ppo", _from("algorithms", "PPO"), _ON_POLICY),
    **_algorithm("trpo", _from("algorithms", "TRPO"), _ON_POLICY),
    **_algorithm("ppo_mask", _from("algorithms", "MaskablePPO"), _policies(*_MASKABLE)),
    **_algorithm("ppo_recurrent", _from("algorithms", "RecurrentPPO"), _policies(*_RECURRENT, "Lstm")),
    **_algorithm("dqn", _from("algorithms", "DQN"), _off_policy("DQN", QNetwork="QNetwork")),
    **_algorithm("qrdqn", _from("algorithms", "QRDQN"), _off_policy("QRDQN", QuantileNetwork="QuantileNetwork")),
    **_algorithm("ddpg", _from("algorithms", "DDPG"), _off_policy("TD3")),
    **_algorithm("td3", _from("algorithms", "TD3"), _off_policy("TD3", Actor="TD3Actor")),
    **_algorithm("sac", _from("algorithms", "SAC"), _off_policy("SAC", **_SOFT)),
    **_algorithm("tqc", _from("algorithms", "TQC"), _off_policy("TQC", Critic="QuantileCritic", **_SOFT)),
    **_algorithm("ars", _missing("ARS"), _from("common.unsupported", MlpPolicy="ARS", LinearPolicy="ARS")),
    **_algorithm("crossq", _from("algorithms", "CrossQ"), _CROSS_Q),
    "her": _HER,
    "her.her_replay_buffer": _HER,
    "her.goal_selection_strategy": _HER,
    "common.base_class": _from("training", BaseAlgorithm="Agent") | _from("common.env_util", "maybe_make_env"),
    "common.on_policy_algorithm": _from("training", OnPolicyAlgorithm="OnPolicyAgent"),
    "common.off_policy_algorithm": _from("training", OffPolicyAlgorithm="OffPolicyAgent"),
    "common.env_checker": _from("envs", "check_env"),
    "common.cmd_util": _from("common.env_util", "make_vec_env make_atari_env"),
    "common.noise": _from(
        "policies.exploration.noise", "ActionNoise NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise"
    ),
    "common.sb2_compat": {},
    "common.sb2_compat.rmsprop_tf_like": _from("common.rmsprop_tf_like", "RMSpropTFLike"),
    "common.vec_env.base_vec_env": _from("common.vec_env.base", _VEC_BASE),
    "common.vec_env.async_eval": {},
    "common.vec_env.patch_gym": _from("envs.old_gym", _patch_env="as_gymnasium"),
    **{f"common.vec_env.{module}": _from("common.vec_env", name) for module, name in _VEC_MODULES.items()},
    "common.maskable.evaluation": _from("common.evaluation", "evaluate_policy"),
    "common.maskable.policies": _from("common.policies", " ".join(_MASKABLE)),
    "common.maskable.buffers": _from(
        "common.adapters.array_buffers",
        "MaskableRolloutBuffer MaskableRolloutBufferSamples",
        MaskableDictRolloutBuffer="MaskableRolloutBuffer",
        MaskableDictRolloutBufferSamples="MaskableRolloutBufferSamples",
    ),
    "common.recurrent": {},
    "common.recurrent.policies": _from("common.policies", " ".join(_RECURRENT)),
    "common.recurrent.buffers": _from(
        "common.buffers", RecurrentRolloutBuffer="RolloutBuffer", RecurrentDictRolloutBuffer="RolloutBuffer"
    ),
    "common.recurrent.type_aliases": {},
    "common.wrappers.action_masker": _from("common.wrappers", "ActionMasker"),
    "common.wrappers.time_feature": _from("common.wrappers", "TimeFeatureWrapper"),
    "common.envs.bit_flipping_env": _from("common.envs", "BitFlippingEnv"),
    "common.envs.multi_input_envs": _from("common.envs", "SimpleMultiObsEnv"),
}
TOP_LEVEL = _missing("ARS HER") | _from("reporting.system", "get_system_info")
_IMPORTED = {
    **_from("common.base_class", "BaseAlgorithm"),
    **_from("common.on_policy_algorithm", "OnPolicyAlgorithm"),
    **_from("common.off_policy_algorithm", "OffPolicyAlgorithm"),
    **_from("common.noise", "ActionNoise VectorizedActionNoise"),
    **_from("common.buffers", "ReplayBuffer DictReplayBuffer NStepReplayBuffer RolloutBuffer DictRolloutBuffer"),
    **_from("common.callbacks", "BaseCallback CallbackList ConvertCallback ProgressBarCallback"),
    **_from(
        "common.distributions",
        """Distribution BernoulliDistribution CategoricalDistribution DiagGaussianDistribution kl_divergence
        MultiCategoricalDistribution SquashedDiagGaussianDistribution StateDependentNoiseDistribution
        make_proba_distribution""",
    ),
    **_from("common.env_util", "is_wrapped"),
    **_from("common.evaluation", "evaluate_policy"),
    **_from("common.logger", "Logger"),
    **_from("common.monitor", "Monitor"),
    **_from("common.maskable.buffers", "MaskableRolloutBuffer MaskableDictRolloutBuffer"),
    **_from("common.maskable.distributions", "MaskableDistribution make_masked_proba_distribution"),
    **_from("common.maskable.utils", "get_action_masks is_masking_supported"),
    **_from(
        "common.policies", " ".join(("BaseModel BasePolicy ContinuousCritic", *_ACTOR_CRITIC, *_MASKABLE, *_RECURRENT))
    ),
    **_from(
        "common.preprocessing",
        """check_for_nested_spaces get_action_dim get_flattened_obs_dim get_obs_shape is_image_space
        is_image_space_channels_first maybe_transpose preprocess_obs""",
    ),
    **_from("common.save_util", "load_from_zip_file recursive_getattr recursive_setattr"),
    **_from(
        "common.torch_layers",
        """BaseFeaturesExtractor CombinedExtractor FlattenExtractor MlpExtractor NatureCNN create_mlp
        get_actor_critic_arch""",
    ),
    **_from(
        "common.type_aliases",
        """DictReplayBufferSamples DictRolloutBufferSamples ReplayBufferSamples RolloutBufferSamples GymEnv
        GymStepReturn MaybeCallback PyTorchObs RolloutReturn Schedule TensorDict TrainFreq TrainFrequencyUnit""",
    ),
    **_from(
        "common.utils",
        """FloatSchedule LinearSchedule check_for_correct_spaces explained_variance get_device get_linear_fn
        get_parameters_by_name get_schedule_fn get_system_info is_vectorized_observation obs_as_tensor polyak_update
        quantile_huber_loss safe_mean set_random_seed should_collect_more_steps update_learning_rate""",
    ),
    **_from(
        "common.vec_env",
        """DummyVecEnv SubprocVecEnv VecCheckNan VecEnv VecEnvWrapper VecMonitor VecNormalize VecTransposeImage
        is_vecenv_wrapped sync_envs_normalization unwrap_vec_normalize""",
    ),
    **_from("experience", "HerReplayBuffer"),
}
"""What SB3's modules import from one another. Scripts import a name from wherever they saw it, so each has all."""
_OF_OTHERS = {
    **{name: name for name in ("os", "sys", "time", "warnings", "torch")},
    **{name: f"typing:{name}" for name in ("Any", "ClassVar", "Optional", "TypeVar", "Union")},
    "np": "numpy",
    "th": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "gym": "gymnasium",
    "spaces": "gymnasium.spaces",
    "partial": "functools:partial",
    "deepcopy": "copy:deepcopy",
}


def _imported(name: str) -> Any:
    if name == "tqdm":  # None if it isn't installed, as in SB3
        return pkgutil.resolve_name("tqdm.rich:tqdm") if importlib.util.find_spec("tqdm") else None
    return resolve(_IMPORTED[name]) if name in _IMPORTED else pkgutil.resolve_name(_OF_OTHERS[name])


def resolve(source: str) -> Any:
    module, _, name = source.partition(":")
    return getattr(importlib.import_module(f"paceline.{module}"), name)


def submodule_getter(package: str, names: _Names | None = None) -> Callable[[str], Any]:
    """A module's `__getattr__`, which gives `names` and imports submodules, so that dotted access needs no import."""

    def get(name: str) -> Any:
        if names and name in names:
            return resolve(names[name])
        if name in unsupported.REPLACEMENTS:
            return getattr(unsupported, name)
        is_imported = name in _IMPORTED or name in _OF_OTHERS or name == "tqdm"
        is_at_home = _IMPORTED.get(name, "").startswith(f"{package.removeprefix('paceline.')}:")
        if is_imported and not is_at_home and package not in ("paceline", "paceline.common"):
            return _imported(name)
        try:
            if not name.startswith("_"):
                return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{package}.{name}":
                raise
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get


class _Importer:
    """Python asks it last, for what no file provides."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.startswith("paceline.") and name.removeprefix("paceline.") in MODULES
        return ModuleSpec(name, cls, is_package=True) if is_ours else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        pass

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        names = MODULES[module.__name__.removeprefix("paceline.")]
        getter, parts = submodule_getter(module.__name__, names), module.__name__.split(".")
        # Whoever pastes a method from `ppo.ppo` or `ppo.policies` may import all of that module for it.
        more = [*_IMPORTED, *_OF_OTHERS] if len(parts) == 3 and parts[2] in (parts[1], "policies") else []
        vars(module).update(__all__=[*dict.fromkeys([*names, *more])], __getattr__=getter, __dir__=lambda: list(names))


def install() -> None:
    if _Importer not in sys.meta_path:
        sys.meta_path.append(_Importer)
