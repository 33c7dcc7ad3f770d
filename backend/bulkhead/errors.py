"""The errors that users see. A gRPC stream delivers only the text, so each starts with its code."""


class BulkheadError(Exception):
    code = "INTERNAL"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.code}: {self.reason}"


class InvalidArgument(BulkheadError, ValueError):
    """A request, a setting or a checkpoint is wrong; trying again will not help."""

    code = "INVALID_ARG"


class NotFound(BulkheadError):
    code = "NOT_FOUND"


class Unsupported(BulkheadError):
    code = "UNSUPPORTED"


class Unavailable(BulkheadError):
    """The model cannot take the request now; another replica, or a later try, may."""

    code = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The queue is full."""


class Cancelled(BulkheadError):
    code = "CANCELLED"

    def __init__(self, reason: str = "Request was cancelled") -> None:
        super().__init__(reason)


class DeadlineExceeded(BulkheadError):
    code = "DEADLINE_EXCEEDED"


def error_for(code: str, reason: str) -> BulkheadError:
    """Rebuild an error that crossed a process boundary."""
    kinds = {kind.code: kind for kind in BulkheadError.__subclasses__()}
    return kinds.get(code, BulkheadError)(reason)
