"""SB3's policy classes. Each of ours serves all kinds of observation, so most of these only choose defaults."""

from typing import Any

from gymnasium import Space

from paceline.common.unsupported import stand_in
from paceline.policies import ActorCriticPolicy, DQNPolicy, QRDQNPolicy, SACPolicy, TD3Policy, TQCPolicy
from paceline.policies import Policy as BasePolicy  # noqa: F401
from paceline.policies.families.critics import Critic as ContinuousCritic  # noqa: F401
from paceline.policies.families.deterministic import DeterministicActor  # noqa: F401
from paceline.policies.families.q_values import QNetwork  # noqa: F401
from paceline.policies.families.soft import SoftActor  # noqa: F401
from paceline.policies.names import arguments_for


def _preset(class_name: str, family: Any, name: str) -> Any:
    """A subclass of `family` with the defaults of the policy called `name`. An agent takes it for that name."""

    class Preset(family):
        stands_for = name

        def __init__(self, observation_space: Space, action_space: Space, *args: Any, **kwargs: Any) -> None:
            super().__init__(observation_space, action_space, *args, **arguments_for(name, observation_space, kwargs))

        @classmethod
        def load(cls, *args: Any, **overrides: Any) -> Any:
            return family.load(*args, **overrides)

    Preset.__name__ = Preset.__qualname__ = class_name
    return Preset


BaseModel = stand_in("BaseModel")

ActorCriticCnnPolicy = _preset("ActorCriticCnnPolicy", ActorCriticPolicy, "CnnPolicy")
MultiInputActorCriticPolicy = _preset("MultiInputActorCriticPolicy", ActorCriticPolicy, "MultiInputPolicy")
MaskableActorCriticPolicy = ActorCriticPolicy
MaskableActorCriticCnnPolicy = ActorCriticCnnPolicy
MaskableMultiInputActorCriticPolicy = MultiInputActorCriticPolicy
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
