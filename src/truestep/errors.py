"""The errors that truestep raises on purpose, and how other people's text is shown in messages."""

from collections.abc import Mapping

_C0 = {code: 0x2400 + code for code in range(0x20)}  # Unicode has a picture of each
_C1 = dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
_PRINTABLE = _C0 | _C1 | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


class TruestepError(Exception):
    """The base of every error below."""


class ConfigError(TruestepError, ValueError):
    """A setting cannot be honoured."""


class CheckpointError(TruestepError):
    """A model, tokenizer or adapter cannot be loaded."""


class InvalidRequestError(TruestepError, ValueError):
    """A request was refused before any work was done for it."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BadImageError(InvalidRequestError):
    """One of a prompt's images cannot be read, or is refused. `index` says which."""

    def __init__(self, message: str, param: str | None = None, index: int = 0) -> None:
        super().__init__(message, param)
        self.index = index


class UnknownModelError(InvalidRequestError):
    """A request names a model or adapter that is not loaded."""


class ContextLengthError(InvalidRequestError):
    """A prompt, or a prompt and its reply, is longer than the model's context."""


class UnknownResponseError(InvalidRequestError):
    """A request names a stored response that was never stored, or is no longer."""


class OverloadedError(TruestepError):
    """Too many calls are waiting. The same call may succeed later."""


class NumericalError(TruestepError):
    """The model produced NaN or Inf for this request."""


class EngineStoppedError(TruestepError):
    """The engine or the client was closed, or the engine died."""


class AsleepError(EngineStoppedError):
    """The model has lent its memory to a trainer, and runs nothing until it is woken."""


class ModelUnavailableError(TruestepError):
    """One of a server's models could not be loaded, or has no room. The others are not affected."""


class EncoderUnavailableError(TruestepError):
    """No encoder worker could take an image. Requests without images are not affected."""


class FleetUnavailableError(TruestepError):
    """Every server that might have served a call has failed. `causes` says why, for each one's URL."""

    # A message is read by people, and a fleet may have hundreds of servers.
    _SHOWN = 20

    def __init__(self, summary: str, causes: Mapping[str, str]) -> None:
        super().__init__(summary, causes)  # so that it can be raised across processes
        self.causes = dict(causes)

    def __str__(self) -> str:
        shown = [f"{url}: {cause}" for url, cause in self.causes.items()]
        if len(shown) > self._SHOWN:
            shown[self._SHOWN :] = [f"and {len(shown) - self._SHOWN} more"]
        return f"{self.args[0]} ({'; '.join(shown) or 'there are no servers'})"


def printable(text: str) -> str:
    """A model's or a server's text without the control characters that a terminal would obey."""
    return text.translate(_PRINTABLE)


def excerpt(text: str) -> str:
    """One short, printable line."""
    return printable(" ".join(text.split())[:300])
