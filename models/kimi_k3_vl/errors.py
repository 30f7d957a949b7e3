"""The errors that callers catch."""


class ConfigError(ValueError):
    """A configuration that cannot be read, or that asks for something not implemented."""


class RequestError(ValueError):
    """A request that cannot be served. `param` is the field at fault, as in `messages[2].role`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(RuntimeError):
    """A request that was accepted and then failed."""
