"""What a check has found: mistakes, which break training, and advice."""

from paceline.errors import EnvError


class EnvCheckError(EnvError, AssertionError):
    """`mistakes` has a sentence or two for each."""

    def __init__(self, message: str, mistakes: list[str] | None = None) -> None:
        super().__init__(message)
        self.mistakes = mistakes or []


class EnvWarning(UserWarning):
    """Something about an env that is allowed, but is often unintended or slows learning."""


class Findings:
    """Only the first finding on each topic is kept, since most mistakes recur at every step."""

    def __init__(self) -> None:
        self.mistakes: dict[str, str] = {}
        self.advice: dict[str, str] = {}
        self._cause: Exception | None = None

    def mistake(self, topic: str, text: str, cause: Exception | None = None) -> None:
        self.mistakes.setdefault(topic, text)
        self._cause = self._cause or cause

    def advise(self, topic: str, text: str) -> None:
        self.advice.setdefault(topic, text)

    def raise_mistakes(self, name: str) -> None:
        if mistakes := list(self.mistakes.values()):
            count = "a mistake" if len(mistakes) == 1 else f"{len(mistakes)} mistakes"
            raise EnvCheckError("\n- ".join([f"{name} has {count}:", *mistakes]), mistakes) from self._cause


def kind_of(value: object) -> str:
    """As a message names a value of the wrong type."""
    shape = getattr(value, "shape", None)
    return "None" if value is None else f"of type {type(value).__name__}" + (f" and shape {(*shape,)}" if shape else "")
