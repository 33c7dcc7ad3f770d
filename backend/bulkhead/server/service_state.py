"""The states of a loaded model, and the transitions between them."""

import threading
from enum import Enum, auto

from bulkhead.errors import Unavailable


class ServiceState(Enum):
    SERVING = auto()
    """The only state that accepts requests."""
    FAILED = auto()
    """The engine has failed, and its open requests are being sent their errors."""
    UNLOADING = auto()
    """Triton will finalize this copy: it or the launcher was asked to, or a newer copy has replaced it."""
    RESTARTING = auto()
    """The model cannot be unloaded, so new engines are started until one loads."""
    DRAINING = auto()
    """The launcher is stopping the server. Open requests may finish until its deadline."""
    CLOSED = auto()

    @property
    def is_ready(self) -> bool:
        """One unready model makes all of Triton unready, so a model that may soon unload counts as ready."""
        return self in (ServiceState.SERVING, ServiceState.FAILED, ServiceState.UNLOADING)


_S = ServiceState
_TRANSITIONS = {
    _S.SERVING: {_S.FAILED, _S.DRAINING, _S.CLOSED},
    _S.FAILED: {_S.UNLOADING, _S.RESTARTING, _S.DRAINING, _S.CLOSED},
    _S.UNLOADING: {_S.DRAINING, _S.CLOSED},
    _S.RESTARTING: {_S.SERVING, _S.DRAINING, _S.CLOSED},
    _S.DRAINING: {_S.CLOSED},
    _S.CLOSED: set(),
}


class ServiceStateMachine:
    """Safe on any thread."""

    def __init__(self) -> None:
        self.state = ServiceState.SERVING
        self.error = Unavailable("the model is shutting down")
        """What a request gets in any state but SERVING."""
        self._changed = threading.Condition()

    def move_to(self, state: ServiceState, error: Unavailable | None = None) -> bool:
        """False if the present state does not lead there, as when another thread has closed the model."""
        with self._changed:
            if state not in _TRANSITIONS[self.state]:
                return False
            self.error = error or self.error
            self.state = state
            self._changed.notify_all()
            return True

    def wait_for(self, *states: ServiceState, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.state in states, timeout_s)
