"""The errors that callers catch."""


class ConfigError(ValueError):
    """A configuration that cannot be read, or that asks for something not implemented."""


class RequestError(ValueError):
    """A request that cannot be served. `param` is the field at fault, as in `messages[2].role`.

    A server logs `cause`, so a message that quotes the request must come with one that does not.
    """

    def __init__(self, message: str, param: str | None = None, cause: str | None = None) -> None:
        super().__init__(message)
        self.param, self.cause = param, cause or message


class ContextLengthError(RequestError):
    """A prompt that leaves no room for a reply. Unless `exact`, counting stopped at `tokens`."""

    def __init__(self, tokens: int, exact: bool, limit: int, rule: str, param: str) -> None:
        # Agents and gateways look for OpenAI's first sentence, and then compact the prompt.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. The prompt has "
            f"{'' if exact else 'at least '}{tokens} tokens, but {rule}",
            param,
        )
        self.tokens, self.limit = tokens, limit


class GenerationError(RuntimeError):
    """A request that was accepted and then failed."""
