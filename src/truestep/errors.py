"""The errors that truestep raises on purpose."""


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


class UnknownModelError(InvalidRequestError):
    """A request names a model or adapter that is not loaded."""


class OverloadedError(TruestepError):
    """Too many calls are waiting. The same call may succeed later."""


class NumericalError(TruestepError):
    """The model produced NaN or Inf for this request."""


class EngineStoppedError(TruestepError):
    """The engine was closed, or died."""


class EncoderUnavailableError(TruestepError):
    """No encoder worker could take an image. Requests without images are not affected."""
