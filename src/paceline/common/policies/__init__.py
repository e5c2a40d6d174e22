"""SB3's policy classes, which derive from Paceline's. An agent takes one that isn't subclassed for its own."""

import inspect
from typing import Any

from gymnasium import Space

from paceline.common.overrides import OF_POLICIES, patchable
from paceline.common.paths import submodule_getter
from paceline.common.policies.actor_critic import AFTER_ORTHO_INIT, ActorCriticPolicy, MaskableActorCriticPolicy
from paceline.common.policies.base import STOCK, BaseModel, BasePolicy, by_position, promote
from paceline.common.policies.networks import ContinuousCritic
from paceline.common.policies.off_policy import DQNPolicy, QRDQNPolicy, SACPolicy, TD3Policy, TQCPolicy
from paceline.policies.names import arguments_for

__all__ = ["BaseModel", "BasePolicy", "ContinuousCritic", "promote"]
__getattr__ = submodule_getter(__name__)

_OF_MEMORY = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs")
_OF_ACTOR_CRITIC = (*inspect.getfullargspec(ActorCriticPolicy.__init__).args[4:], *_OF_MEMORY)
_POSITIONAL = {
    ActorCriticPolicy: _OF_ACTOR_CRITIC,
    MaskableActorCriticPolicy: (*_OF_ACTOR_CRITIC[:3], *AFTER_ORTHO_INIT),
}
_PRESETS: dict[tuple[type, str], Any] = {(family, "MlpPolicy"): family for family in (*STOCK.values(), *_POSITIONAL)}


def _preset(class_name: str, family: Any, name: str) -> Any:
    """A subclass of `family` with the defaults of the policy called `name`."""

    @patchable(OF_POLICIES)
    class Preset(family):
        stands_for = name

        def __init__(
            self, observation_space: Space, action_space: Space, lr_schedule: Any = None, *more: Any, **named: Any
        ) -> None:
            named |= by_position(self, _POSITIONAL.get(family) or family.positional, more)
            arguments = arguments_for(name, observation_space, named)
            super().__init__(observation_space, action_space, lr_schedule, **arguments)

    Preset.__name__ = Preset.__qualname__ = class_name
    _PRESETS[family, name] = Preset
    return Preset


def aliases_of(algorithm: Any) -> dict[str, Any]:
    """SB3's names of policies for an algorithm's class, each with its class."""
    is_masked = getattr(algorithm.Settings, "use_masking", None)
    family = MaskableActorCriticPolicy if is_masked else STOCK.get(getattr(algorithm, "policy_class", None))  # type: ignore[arg-type]
    has_memory = "memory" in algorithm.default_policy_kwargs
    return {name: cls for (base, name), cls in _PRESETS.items() if base is family and ("Lstm" in name) == has_memory}


def class_for(algorithm: Any, choice: Any) -> Any:
    """SB3's class for a name or for one of the core's classes. Anything else stays as it is."""
    return aliases_of(algorithm).get(choice, choice) if isinstance(choice, str) else STOCK.get(choice, choice)


ActorCriticCnnPolicy = _preset("ActorCriticCnnPolicy", ActorCriticPolicy, "CnnPolicy")
MultiInputActorCriticPolicy = _preset("MultiInputActorCriticPolicy", ActorCriticPolicy, "MultiInputPolicy")
MaskableActorCriticCnnPolicy = _preset("MaskableActorCriticCnnPolicy", MaskableActorCriticPolicy, "CnnPolicy")
MaskableMultiInputActorCriticPolicy = _preset(
    "MaskableMultiInputActorCriticPolicy", MaskableActorCriticPolicy, "MultiInputPolicy"
)
RecurrentActorCriticPolicy = _preset("RecurrentActorCriticPolicy", ActorCriticPolicy, "MlpLstmPolicy")
RecurrentActorCriticCnnPolicy = _preset("RecurrentActorCriticCnnPolicy", ActorCriticPolicy, "CnnLstmPolicy")
RecurrentMultiInputActorCriticPolicy = _preset(
    "RecurrentMultiInputActorCriticPolicy", ActorCriticPolicy, "MultiInputLstmPolicy"
)
DQNCnnPolicy = _preset("DQNCnnPolicy", DQNPolicy, "CnnPolicy")
DQNMultiInputPolicy = _preset("DQNMultiInputPolicy", DQNPolicy, "MultiInputPolicy")
QRDQNCnnPolicy = _preset("QRDQNCnnPolicy", QRDQNPolicy, "CnnPolicy")
QRDQNMultiInputPolicy = _preset("QRDQNMultiInputPolicy", QRDQNPolicy, "MultiInputPolicy")
SACCnnPolicy = _preset("SACCnnPolicy", SACPolicy, "CnnPolicy")
SACMultiInputPolicy = _preset("SACMultiInputPolicy", SACPolicy, "MultiInputPolicy")
TD3CnnPolicy = _preset("TD3CnnPolicy", TD3Policy, "CnnPolicy")
TD3MultiInputPolicy = _preset("TD3MultiInputPolicy", TD3Policy, "MultiInputPolicy")
TQCCnnPolicy = _preset("TQCCnnPolicy", TQCPolicy, "CnnPolicy")
TQCMultiInputPolicy = _preset("TQCMultiInputPolicy", TQCPolicy, "MultiInputPolicy")
