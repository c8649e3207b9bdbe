"""The errors that an engine raises. Their messages are written for the user."""


class StartupError(ValueError):
    """The settings, the model or the machine rule out starting an engine."""


class SwapError(ValueError):
    """Some weights cannot take the place of those that are loaded, which therefore stay."""


class WeightsChangedError(RuntimeError):
    """A request is for other weights than the engine has. An HTTP client gets a 503."""

    def __str__(self) -> str:
        return "The model's weights were replaced before this answer was done. Ask again."


class RequestError(ValueError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """A prompt, with the answer that is asked for, exceeds `max_model_len`."""


class AdapterError(ValueError):
    """An adapter's files cannot be served. The message names neither the adapter nor a path."""


class OverloadedError(RuntimeError):
    """There is no room to wait in, or the wait was too long. An HTTP client gets a 429."""


class WithdrawnError(Exception):
    """A request that had not started was taken back, so that another engine can have it."""


class AuditError(Exception):
    """The engine has broken one of its own invariants, and cannot be trusted any more."""


class EngineFailedError(RuntimeError):
    """The step loop has ended or is stuck. The engine will not serve again."""
