"""Stand-ins for what Paceline lacks. Importing one is harmless, and using it names the replacement."""

from typing import Any, NoReturn

from paceline.errors import SettingError


def _all(names: str, replacement: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), replacement)


_FILES = "Use model.save and load, get_parameters and set_parameters, or save_replay_buffer and load_replay_buffer"
REPLACEMENTS = {
    **_all("ARS ARSPolicy ARSLinearPolicy", "For a small, quick learner, use PPO with policy_kwargs=dict(net_arch=[])"),
    **_all("CrossQActor CrossQCritic", "Override make_actor or make_critic in a subclass of CrossQPolicy"),
    "HER": "Pass replay_buffer_class=HerReplayBuffer to SAC, TQC, TD3, DDPG or DQN",
    "AsyncEval": "Use evaluate_policy on a SubprocVecEnv",
    "BatchRenorm": "Use BatchRenorm1d",
    "CloudpickleWrapper": "SubprocVecEnv takes lambdas as they are",
    **_all("conjugate_gradient_solver flat_grad", "TRPO's steps are in paceline.algorithms.trpo"),
    "RNNStates": "predict takes and gives the state, so keep what it returns",
    **_all("load_from_pkl save_to_pkl save_to_zip_file data_to_json json_to_data is_json_serializable", _FILES),
    **_all("open_path_str open_path_pathlib", "Use open_path"),
    **_all(
        "pad pad_and_flatten create_sequencers RecurrentRolloutBufferSamples RecurrentDictRolloutBufferSamples",
        "Its recurrent batches need no padding. To change their loss, override a method such as value_loss",
    ),
}


class _Refusing(type):
    """Of a class that can't be called, subclassed, checked against or asked for an attribute."""

    _message: str

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        if bases:
            cls._refuse()

    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise SettingError(cls._message)

    __call__ = __instancecheck__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        cls._refuse()


def stand_in(name: str) -> Any:
    return _Refusing(name, (), {"_message": f"Paceline has no {name}. {REPLACEMENTS[name]}."})


def __getattr__(name: str) -> Any:
    if name not in REPLACEMENTS:
        raise AttributeError(name)
    return globals().setdefault(name, stand_in(name))
