"""The values that tuning may give each setting."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import SettingError
from paceline.experiments import documents, values
from paceline.experiments.studies import spelling

_SCALES = ("uniform", "log", "1-log", "int", "pow2")
_EVERY = {"learning_rate": "log(3e-5, 3e-3)", "gamma": "1-log(0.001, 0.1)"}
_ON_POLICY = _EVERY | {"gae_lambda": "1-log(0.01, 0.2)", "n_steps": "pow2(128, 2048)", "normalize": "false, true"}
_PPO = _ON_POLICY | {
    "batch_size": "pow2(32, 256)",
    "n_epochs": "int(3, 20)",
    "clip_range": "uniform(0.1, 0.4)",
    "ent_coef": "log(1e-6, 0.03)",
}
_OFF_POLICY = _EVERY | {"batch_size": "pow2(32, 512)", "n_steps": "int(1, 5)"}
_DQN = _OFF_POLICY | {
    "train_freq": "pow2(1, 16)",
    "target_update_interval": "pow2(64, 16384)",
    "exploration_fraction": "uniform(0.02, 0.5)",
    "exploration_final_eps": "log(0.005, 0.2)",
}
_SAC = _OFF_POLICY | {"tau": "log(0.001, 0.05)"}
_DDPG = _SAC | {"action_noise": [f"NormalActionNoise(0, {sigma})" for sigma in (0.05, 0.1, 0.2, 0.5)]}
DEFAULT_SPACES: dict[str, Mapping[str, Any]] = {
    "a2c": _ON_POLICY | {"n_steps": "pow2(4, 128)", "ent_coef": "log(1e-6, 0.03)", "vf_coef": "uniform(0.2, 1)"},
    "ppo": _PPO,
    "maskableppo": _PPO,
    "recurrentppo": _PPO,
    "trpo": _ON_POLICY | {"target_kl": "log(0.002, 0.05)", "n_critic_updates": "int(5, 30)"},
    "dqn": _DQN,
    "qrdqn": _DQN,
    "pqn": _EVERY | {"gae_lambda": "uniform(0.3, 0.98)", "n_steps": "pow2(16, 256)", "n_epochs": "int(1, 8)"},
    "td7": _EVERY | {"batch_size": "pow2(64, 512)", "target_update_interval": "pow2(64, 1024)"},
    "crossq": _OFF_POLICY,
    "ddpg": _DDPG,
    "td3": _DDPG,
    "sac": _SAC,
    "droq": _SAC,
    "tqc": _SAC | {"top_quantiles_to_drop_per_net": "int(0, 5)"},
}


@dataclass(frozen=True)
class Range:
    scale: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.scale}({self.low!r}, {self.high!r})"

    def suggest(self, trial: Any, key: str) -> Any:
        match self.scale:
            case "int":
                return trial.suggest_int(key, int(self.low), int(self.high))
            case "pow2":
                return 2 ** trial.suggest_int(f"log2({key})", int(math.log2(self.low)), int(math.log2(self.high)))
        name = f"1-{key}" if self.scale == "1-log" else key
        return self._value(trial.suggest_float(name, self.low, self.high, log=self.scale != "uniform"))

    def _value(self, drawn: float) -> float:
        """To three digits, for people to read, or to as many more as a narrow range needs."""
        digits = 3 + max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        drawn = min(max(float(f"{drawn:.{digits}g}"), self.low), self.high)
        return round(1 - drawn, 15) if self.scale == "1-log" else drawn

    def extremes(self) -> list[Any]:
        return [int(end) if self.scale in ("int", "pow2") else self._value(end) for end in (self.low, self.high)]


@dataclass(frozen=True)
class Choices:
    by_label: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(self.by_label)

    def suggest(self, trial: Any, key: str) -> Any:
        return self.by_label[trial.suggest_categorical(key, list(self.by_label))]

    def extremes(self) -> list[Any]:
        return list(self.by_label.values())


Space = dict[str, Range | Choices]


def read_space(source: Mapping[str, Any] | str | os.PathLike[str]) -> Space:
    if isinstance(source, Mapping):
        return {key: _dimension(key, spec) for key, spec in values.by_full_key(_dotted(source)).items()}
    content = documents.read(Path(source))
    try:
        if not isinstance(content, dict):
            raise SettingError("It must hold settings with their ranges, such as gamma and uniform(0.9, 0.99).")
        return read_space(content)
    except SettingError as error:
        raise SettingError(f"{source}: {error}") from None


def _dotted(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, spec in tree.items():
        flat |= _dotted(spec, f"{prefix}{key}.") if isinstance(spec, Mapping) else {f"{prefix}{key}": spec}
    return flat


def _dimension(key: str, spec: Any) -> Range | Choices:
    call = re.fullmatch(r"([\w-]+)\(([^()]*)\)", "".join(spec.lower().split())) if isinstance(spec, str) else None
    if call:
        return _range(key, *call.groups())
    options = {spelling.text(value): value for value in spelling.choices(key, spec)}
    if len(options) < 2:
        raise SettingError(
            f"{key} needs a range, such as log(1e-5, 1e-2), or several choices. One value goes in --set."
        )
    return Choices(options)


def _range(key: str, scale: str, arguments: str) -> Range:
    if scale not in _SCALES:
        raise SettingError(f"There is no range {scale!r}, for {key}. Choose from: {', '.join(_SCALES)}.")
    try:
        low, high = map(float, arguments.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise SettingError(f"{key} needs {scale}(LOW, HIGH) with two rising numbers, not {scale}({arguments:.60}).")
    if scale not in ("uniform", "int") and low <= 0:
        raise SettingError(f"The range {scale} of {key} must lie above 0.")
    if scale == "int" and not (low.is_integer() and high.is_integer()):
        raise SettingError(f"The range int of {key} must end at whole numbers.")
    if scale == "pow2" and not (low >= 1 and math.log2(low).is_integer() and math.log2(high).is_integer()):
        raise SettingError(f"The range pow2 of {key} must end at powers of two, such as pow2(32, 512).")
    return Range(scale, low, high)
