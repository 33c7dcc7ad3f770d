"""What an error says about its server. A gRPC stream delivers only text, so the wording tells."""

import re
from enum import Enum, auto

from bulkhead.errors import BulkheadError
from bulkhead.resume import OTHER_MODEL


class Failure(Enum):
    FINAL = auto()
    """The caller's own fault, or the request's end. No other replica gets it."""
    QUEUE_FULL = auto()
    NO_CONNECTION = auto()
    """The request never left the client."""
    NOT_RESUMABLE = auto()
    """The server has been replaced by one that does not know the inputs of a resumable stream."""
    CONNECTION_LOST = auto()
    STUB_DEAD = auto()
    STUCK = auto()
    SILENT = auto()
    """The client's own finding, for a copy of the model that no longer answers or is no longer loaded."""
    MODEL_FAILED = auto()
    STOPPING = auto()
    UNLOADED = auto()
    REFUSED = auto()
    """This copy of the model cannot serve the request, and another may."""

    @property
    def is_crash(self) -> bool:
        """Whether the model went down with the request on board, which may thus be the cause."""
        return self in _CRASHES


_CRASHES = (Failure.CONNECTION_LOST, Failure.STUB_DEAD, Failure.STUCK, Failure.SILENT, Failure.MODEL_FAILED)
_WORDINGS = [
    (re.compile(pattern, re.DOTALL), failure)
    for pattern, failure in (
        (r"UNAVAILABLE: the queue is full", Failure.QUEUE_FULL),
        (r"UNAVAILABLE: the call to \S+ failed: This protocol is restricted", Failure.FINAL),
        (r"UNAVAILABLE: the call to \S+ failed: (failed to connect|.*(DNS|resolv))", Failure.NO_CONNECTION),
        (r"UNAVAILABLE: the call to \S+ failed: Server exiting", Failure.STOPPING),
        (r"UNAVAILABLE: the call to \S+ failed", Failure.CONNECTION_LOST),
        (r"\w+: (Failed to process .*)?Stub process .*is not healthy", Failure.STUB_DEAD),
        (r"\w+: Request for unknown model", Failure.UNLOADED),
        (r"UNAVAILABLE: the model has failed: its engine's loop is stuck", Failure.STUCK),
        (r"UNAVAILABLE: the model has failed", Failure.MODEL_FAILED),
        (r"UNAVAILABLE: the (server|model) (is shutting|shut) down", Failure.STOPPING),
        (r"UNAVAILABLE: .*[Ss]erver (is )?(not ready|exiting|stopping)", Failure.STOPPING),
        (r"INVALID_ARG: .{0,99}unexpected inference input '(resum|hand_over)", Failure.NOT_RESUMABLE),
        (rf"UNAVAILABLE|NOT_FOUND|INVALID_ARG: {OTHER_MODEL}", Failure.REFUSED),
    )
]


def failure_of(error: BulkheadError) -> Failure:
    text = str(error)
    return next((failure for wording, failure in _WORDINGS if wording.match(text)), Failure.FINAL)
