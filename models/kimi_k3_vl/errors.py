"""The error for a request that cannot be served as it stands."""


class RequestError(ValueError):
    """`param` is the path of the field at fault, as in `messages[2].content`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
