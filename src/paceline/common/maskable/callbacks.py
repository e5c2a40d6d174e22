"""Evaluation under masks."""

from typing import Any

from paceline.common.callbacks import EvalCallback
from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)


class MaskableEvalCallback(EvalCallback):
    """An `EvalCallback` whose masks can be turned off."""

    def __init__(self, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_masking = use_masking
