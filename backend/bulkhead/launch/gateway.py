"""The gateway as a child process of `serve`."""

import importlib.util
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from bulkhead.errors import DeadlineExceeded, Unavailable, Unsupported
from bulkhead.launch import traces
from bulkhead.launch.api_key import api_key
from bulkhead.launch.http_queries import ask
from bulkhead.launch.ports import reachable
from bulkhead.launch.process_scope import ProcessScope

_START_TIMEOUT_S = 120.0
_EARLY_EXIT_S = 30.0
_MAX_EARLY_EXITS = 3
_CLOSE_S = 5.0
"""Time to send the last events, after the drain's timeout."""


class Gateway:
    """`bulkhead gateway`, which does not outlive this process. Creating one only checks that it can run."""

    def __init__(
        self,
        host: str,
        port: int,
        grpc_address: str,
        exit_timeout_s: float,
        traces_endpoint: str | None = None,
    ) -> None:
        api_key()
        for module in ("fastapi", "uvicorn", "uvloop", "tritonclient"):
            if importlib.util.find_spec(module) is None:
                raise Unsupported(f"--openai-port needs {module}; run: pip install 'triton-bulkhead[openai]'")
        self.port, self.address = port, reachable(host, port)
        self._exit_timeout_s = exit_timeout_s
        # -P, so that no file in the working directory is taken for a module.
        self._command = [sys.executable, "-P", "-m", "bulkhead.cli", "gateway", f"--server={grpc_address}"]
        self._command += [f"--host={host}", f"--port={port}", f"--exit-timeout-s={exit_timeout_s}"]
        if traces_endpoint:
            self._command.append(f"{traces.FLAG}={traces_endpoint}")
        self._scope: ProcessScope | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._started = self._deadline = 0.0
        self._early_exits = 0

    @property
    def status(self) -> int | None:
        """None unless it has ended."""
        return self._process.poll() if self._process else None

    def start(self) -> None:
        self._started = time.monotonic()
        self._scope = self._scope or ProcessScope()
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=self._scope.process_group,
        )

    def restart(self) -> None:
        """Start it again, so that Triton goes on serving. Raises if it keeps exiting soon after a start."""
        early = time.monotonic() - self._started < _EARLY_EXIT_S
        self._early_exits = self._early_exits + 1 if early else 0
        if self._early_exits >= _MAX_EARLY_EXITS:
            raise Unavailable(f"the gateway keeps ending, now with status {self.status}")
        self.start()

    def wait_until_ready(self, tick: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while ask(self.address, "GET", "/health", {}) is None:
            if self.status is not None:
                raise Unavailable(f"the gateway ended with status {self.status}")
            if time.monotonic() > deadline:
                raise DeadlineExceeded(f"the gateway was not ready after {_START_TIMEOUT_S:g} s")
            tick()
            time.sleep(0.05)

    def begin_drain(self) -> None:
        self._deadline = time.monotonic() + self._exit_timeout_s + _CLOSE_S
        if self._process:
            self._process.terminate()

    def finish_drain(self, tick: Callable[[], object]) -> None:
        """A slow client may still be reading what Triton has long since sent."""
        while self.status is None and time.monotonic() < self._deadline:
            tick()
            time.sleep(0.02)

    def stop(self) -> None:
        """End it now. Open streams get an error."""
        left = []
        if self._process:
            self._process.send_signal(signal.SIGINT)
            try:
                self._process.wait(_CLOSE_S)
            except subprocess.TimeoutExpired:
                left.append(psutil.Process(self._process.pid))
        if self._scope:
            self._scope.close(left)
            self._scope = None
