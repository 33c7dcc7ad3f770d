"""One try to replace a failed stub's copy of a model. It runs on a thread, since a load takes long."""

import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from bulkhead.launch.server import Server
from bulkhead.server.launcher_channel import LoadReport

if TYPE_CHECKING:
    from bulkhead.launch.model_control import ModelControl

NOT_NEEDED = "no reload needed (that copy had been unloaded or replaced)"


def find_control(server: Server) -> "ModelControl | None":
    """None if this server's models cannot be reloaded from here."""
    if (headers := server.control_headers()) is None:
        return None
    try:
        from bulkhead.launch.model_control import ModelControl
    except ImportError:
        return None
    return ModelControl(server.grpc_address, headers)


def is_replaced(server: Server, stub: LoadReport) -> bool:
    place = stub.name, stub.version, stub.instance
    return any(
        (each.name, each.version, each.instance) == place and each.started > stub.started
        for each in server.loaded()
    )


def start_reload(server: Server, control: "ModelControl", stub: LoadReport, first_try: bool) -> Future[str]:
    """The result is the incident's outcome."""
    result: Future[str] = Future()

    def run() -> None:
        try:
            result.set_result(_reload(server, control, stub, first_try))
        except Exception as error:
            result.set_exception(error)

    # Not an executor's thread, for which an exit would wait.
    threading.Thread(target=run, name="bulkhead-reload", daemon=True).start()
    return result


def _reload(server: Server, control: "ModelControl", stub: LoadReport, first_try: bool) -> str:
    served = {(model.name, model.version) for model in control.index() if model.state == "READY"}
    is_served = (stub.name, stub.version) in served
    # An operator may have acted during the backoff. After our own first try, it is unloaded anyway.
    if is_replaced(server, stub) if is_served else first_try:
        return NOT_NEEDED
    if first_try and any(each.name == stub.name and each != stub for each in server.loaded()):
        # Its other instances and versions serve meanwhile. That takes memory for two copies, so once only.
        server.await_orphans()
        control.force_load(stub.name)
    else:
        # Unloaded, a model refuses requests at once. With a dead stub, each waits a second for its error.
        control.unload(stub.name)
        server.await_orphans()
        control.load(stub.name)
    return "recovered"
