"""Reinforcement learning with the interface of Stable-Baselines3, many times faster.

The public interface is what docs/reference.md lists. Everything else is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from paceline import common, extensions
from paceline.common import paths
from paceline.common.patching import patch_sb3
from paceline.version import __version__

if TYPE_CHECKING:
    from paceline import engine
    from paceline.algorithms import (
        A2C,
        DDPG,
        DQN,
        PPO,
        PQN,
        QRDQN,
        SAC,
        TD3,
        TD7,
        TQC,
        TRPO,
        CrossQ,
        DroQ,
        MaskablePPO,
        RecurrentPPO,
    )
    from paceline.envs import WorkerEnvs, check_env, compile_env, make_atari, make_wrapped
    from paceline.errors import PacelineError
    from paceline.experience import Batch, EpisodicReplay, HerReplayBuffer, RandomAccessQueue, Replay, Transition
    from paceline.experiments import auto, examine_env, from_config, resume, sweep, tune
    from paceline.multiagent import Lineup, Match
    from paceline.policies import (
        BaseFeaturesExtractor,
        FractalPolicy,
        NoisyPolicy,
        NormalActionNoise,
        OrnsteinUhlenbeckActionNoise,
        Policy,
    )
    from paceline.reporting import Episode
    from paceline.schedules import Schedule
    from paceline.training import (
        Agent,
        Callback,
        Evaluation,
        Evaluator,
        RunFolder,
        Sampler,
        StepProcessor,
        Variant,
        evaluate,
        grow,
    )

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TD7",
    "TQC",
    "TRPO",
    "Agent",
    "BaseFeaturesExtractor",
    "Batch",
    "Callback",
    "CrossQ",
    "DroQ",
    "Episode",
    "EpisodicReplay",
    "Evaluation",
    "Evaluator",
    "FractalPolicy",
    "HerReplayBuffer",
    "Lineup",
    "MaskablePPO",
    "Match",
    "NoisyPolicy",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "PacelineError",
    "Policy",
    "RandomAccessQueue",
    "RecurrentPPO",
    "Replay",
    "RunFolder",
    "Sampler",
    "Schedule",
    "StepProcessor",
    "Transition",
    "Variant",
    "WorkerEnvs",
    "__version__",
    "auto",
    "check_env",
    "compile_env",
    "engine",
    "evaluate",
    "examine_env",
    "from_config",
    "grow",
    "make_atari",
    "make_wrapped",
    "patch_sb3",
    "resume",
    "sweep",
    "tune",
]

_PACKAGES = (
    "errors",
    "schedules",
    "envs",
    "reporting",
    "engine",
    "experience",
    "policies",
    "training",
    "algorithms",
    "multiagent",
    "experiments",
)


# Here the core is joined to the packages above it.
extensions.FUNCTIONS.update(
    common.FUNCTIONS,
    export_policy="paceline.policies.export.formats:export",
    batch_games="paceline.multiagent.batch:GameEnvs",
    fit_to_game="paceline.multiagent.seating:fit_to_game",
    take_seats="paceline.multiagent.seating:take_seats",
    pretrain="paceline.imitation.pretraining:pretrain",
)
extensions.MEMBERS.update(common.MEMBERS)
extensions.WRAPPERS.update(common.WRAPPERS, play_episodes="paceline.multiagent.matches:play_episodes")
extensions.WRAPPERS["Agent._opened"] = "paceline.imitation.guidance:open_session"
extensions.WRAPPERS["OffPolicyAgent.train"] = "paceline.imitation.guidance:train"
extensions.WATCHERS.update(common.WATCHERS)
paths.install()
_submodule_or_sb3_name = paths.submodule_getter(__name__, paths.TOP_LEVEL)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `paceline --help` doesn't wait for PyTorch."""
    if name not in __all__ or name in _PACKAGES:
        return _submodule_or_sb3_name(name)
    if name == "Agent":  # its `load` looks for a file's algorithm among those already defined
        importlib.import_module("paceline.algorithms")
    modules = (importlib.import_module(f"paceline.{package}") for package in _PACKAGES)
    return next(vars(module)[name] for module in modules if name in vars(module))


def __dir__() -> list[str]:
    return __all__
