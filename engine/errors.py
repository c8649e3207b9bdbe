"""Errors whose message is written for the user."""


class StartupError(ValueError):
    """The settings, the model or the machine rule out starting an engine."""


class RequestError(ValueError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """A prompt, with the answer that is asked for, exceeds `max_model_len`."""
