"""What `load`, `unload` and `reload` share: their flags, and going through the replicas in turn."""

import argparse
import re
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread

from bulkhead.cli.addresses import MODEL_NAME, add_address, servers
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import WaitIndicator, one_line
from bulkhead.client.addresses import resolve
from bulkhead.errors import BulkheadError, DeadlineExceeded, NotFound, Unavailable, error_for
from bulkhead.launch.access import KEY_VARIABLE
from bulkhead.launch.model_control import ModelControl
from bulkhead.values import number, unknown


class ModelOnReplica:
    """Creating one shows that the server answers, takes the key and has a model of that name."""

    def __init__(self, address: str, name: str, timeout_s: float) -> None:
        self.address, self.name, self.timeout_s = address, name, timeout_s
        self.control = ModelControl(address, timeout_s=timeout_s)
        try:
            names = sorted({model.name for model in self.control.index()})
        except Unavailable as error:
            raise Unavailable(f"{error.reason}; start bulkhead serve, or check its address") from None
        if name not in names:
            raise NotFound(f"at {address}: {unknown('model', name, names).reason}")

    def __str__(self) -> str:
        return one_line(f"{self.name} at {self.address}")

    def is_in(self, state: str) -> bool:
        """Whether any of its versions is."""
        return any((model.name, model.state) == (self.name, state) for model in self.control.index())

    def load_with(self, call: Callable[[str], None]) -> None:
        progress, result = WaitIndicator(f"Loading {self}"), Future[None]()

        def run() -> None:
            try:
                call(self.name)
                result.set_result(None)
            except Exception as error:
                result.set_exception(error)

        Thread(target=run, daemon=True).start()
        try:
            while not wait([result], timeout=0.5).done:
                progress.tick()
            result.result()
        except DeadlineExceeded:
            raise DeadlineExceeded(
                f"{self} has not loaded in {self.timeout_s:g} s; the server goes on with it"
            ) from None
        except BulkheadError as error:
            left = (
                ""
                if isinstance(error, Unavailable) or not self.is_in("READY")
                else "; the old copy still serves"
            )
            raise error_for(error.code, f"{self} did not load: {_cause(error.reason)}{left}") from None
        finally:
            progress.clear()


def parse(command: str, arguments: list[str], timeout_s: float) -> argparse.Namespace:
    parser = Parser(command, epilog=f"A server that restricts its control calls needs ${KEY_VARIABLE}.")
    parser.add_argument("model", metavar="NAME", nargs="?", help=f"default: {MODEL_NAME}")
    parser.add_argument("--name", help="the same as NAME")
    line = "how long to wait for each replica (default: %(default)s)"
    parser.add_argument("--timeout", default=timeout_s, metavar="SECONDS", help=line)
    add_address(parser)
    options = parser.parse(arguments)
    if options.model and options.name not in (None, options.model):
        parser.error("NAME and --name differ")
    return options


def find(options: argparse.Namespace) -> list[ModelOnReplica]:
    """All are checked before the first is changed."""
    name = options.model or options.name or MODEL_NAME
    timeout_s = number(0, 86_400, above=True)("--timeout", options.timeout)
    # A name that does not resolve stays, and gets gRPC's own error.
    addresses = (address for server in servers(options) for address in resolve(server) or [server])
    return [ModelOnReplica(address, name, timeout_s) for address in dict.fromkeys(addresses)]


def _cause(reason: str) -> str:
    """Without Triton's wrapping, and the stack of our own `raise`."""
    ours = re.search(r"TritonModelException: [A-Z_]+: (.*?)\s+At:\n", reason, re.DOTALL)
    if "failed to poll" in reason:
        return "Triton cannot read its config.pbtxt or its folder, and says why in the server's log"
    return one_line(ours[1] if ours else reason)
