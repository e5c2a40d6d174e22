"""What a policy's name, such as "CnnLstmPolicy", stands for: an encoder, and perhaps a memory."""

from typing import Any

from gymnasium import Space, spaces

from paceline.errors import SettingError, suggest
from paceline.policies.fractal.policy import FractalPolicy
from paceline.policies.networks.base import NetworkPolicy
from paceline.policies.networks.encoders import CombinedExtractor, ImpalaCNN, SymbolEncoder, cnn_for, is_symbol_grid
from paceline.policies.networks.preprocessing import encoded_space

NAMES = {
    f"{encoder}{memory}Policy": (encoder, memory.lower())
    for memory in ("", "Lstm", "Gru")
    for encoder in ("Mlp", "MultiInput", "Cnn", "Impala")
}


def resolve(
    choice: Any, family: type[NetworkPolicy], space: Space, kwargs: dict[str, Any]
) -> tuple[type[NetworkPolicy], dict[str, Any]]:
    """The class and arguments for a name or a subclass of `family`. The given `kwargs` win."""
    if choice in ("FractalPolicy", FractalPolicy):
        if not issubclass(FractalPolicy, family):
            raise SettingError("FractalPolicy is an actor-critic, for PPO, A2C and TRPO.")
        return FractalPolicy, kwargs
    if isinstance(choice, type) and issubclass(choice, family):
        return choice, kwargs
    if not (isinstance(choice, str) and choice in NAMES):
        hint = suggest(str(choice), [*NAMES, "FractalPolicy"])
        raise SettingError(f"The policy must be a name or a subclass of {family.__name__}, not {choice!r}. {hint}")
    return family, arguments_for(choice, space, kwargs)


def arguments_for(name: str, space: Space, kwargs: dict[str, Any]) -> dict[str, Any]:
    encoder, memory = NAMES[name]
    kwargs = ({"memory": memory} if memory else {}) | kwargs
    if encoder == "Mlp" or "features_extractor_class" in kwargs:
        return kwargs
    space, options = encoded_space(space), kwargs.get("features_extractor_kwargs") or {}
    if encoder == "MultiInput" or isinstance(space, spaces.Dict | spaces.Tuple):
        impala = {"features_extractor_kwargs": {"cnn_class": ImpalaCNN} | options} if encoder == "Impala" else {}
        return kwargs | impala | {"features_extractor_class": CombinedExtractor}
    chosen = SymbolEncoder if is_symbol_grid(space) else ImpalaCNN if encoder == "Impala" else cnn_for(space)
    return kwargs | {"features_extractor_class": chosen}
