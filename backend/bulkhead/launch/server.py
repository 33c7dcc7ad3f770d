"""Starts one tritonserver process, waits until it is ready, reads its log, and stops it."""

import contextlib
import math
import re
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from bulkhead.errors import BulkheadError, DeadlineExceeded, Unavailable, error_for
from bulkhead.launch import access
from bulkhead.launch.exit_cause import STOP_SIGNALS, caught_stop_signal, describe_exit
from bulkhead.launch.http_queries import HttpQueries
from bulkhead.launch.installation import find_tritonserver
from bulkhead.launch.layout import make_backend_directory, write_model
from bulkhead.launch.ports import claim_ports, reachable
from bulkhead.launch.process_scope import ProcessScope, await_exit, process_status
from bulkhead.server.control import control_mode
from bulkhead.server.launcher_channel import FOLDER_VARIABLE, HealNotice, LauncherChannel, LoadReport

_LOG_LINES = 20_000
_CLOSE_S = 5.0
"""Time for an engine to end its streams and ranks, after the drain's timeout."""
_FLUSH_S = 0.2
"""Time for Triton to send the last responses."""
_EXIT_S = 2.5
"""Triton checks once a second whether its models are unloaded. Only an idle connection delays it more."""
_EXPLICIT = "--model-control-mode=explicit"
_ON, _OFF = "true|1|on", "false|0|off"
_UNLOADED = re.compile(r"successfully unloaded '(.*)' version (\d+)")


class Server:
    """A real tritonserver, with Bulkhead as the backends `bulkhead` and `vllm`.

    `models` is a model repository, or the settings of each model by its name. `overrides` are settings
    that win over those of every model. A port of 0 is a free one. Use it as a context manager.
    """

    def __init__(
        self,
        models: Path | Mapping[str, Mapping[str, object]],
        *,
        host: str = "127.0.0.1",
        http_port: int = 0,
        grpc_port: int = 0,
        metrics_port: int = 0,
        explicit: bool = True,
        overrides: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        exit_timeout_s: float = 30.0,
        ready_timeout_s: float = 180.0,
        on_line: Callable[[str], None] | None = None,
    ) -> None:
        self.host = host
        self.ports = claim_ports(host, {"http": http_port, "grpc": grpc_port, "metrics": metrics_port})
        self.http_address = reachable(host, self.ports["http"])
        self.grpc_address = reachable(host, self.ports["grpc"])
        self.metrics_address = reachable(host, self.ports["metrics"])
        self.exit_timeout_s = exit_timeout_s
        headers = access.headers_for(flags, access.HTTP_RESTRICTION)
        self.queries = HttpQueries(self.http_address, self.metrics_address, headers)
        self._installation = find_tritonserver()
        self._models = models
        self._explicit = explicit
        self.overrides = dict(overrides or {})
        self._flags = list(flags)
        self._env = dict(env or {})
        self._ready_timeout_s = ready_timeout_s
        self._on_line = on_line
        self._lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._scope: ProcessScope | None = None
        self._dead: set[str] = set()
        self._heals = HealNotice()
        self._killed_here = self._caught_stop_signal = False
        self._other_models: set[tuple[str, str]] = set()
        """In a drain, the names and versions of other backends' models that have yet to unload."""

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        """The latest lines that the server and its children wrote."""
        return "".join(self._lines.copy())

    def loaded(self) -> list[LoadReport]:
        """The Bulkhead models that are loaded now."""
        return self.channel.loaded()

    def take_dead_stubs(self) -> list[LoadReport]:
        """Those that have died since the last call. Before release 26.01, Triton calls their models ready."""
        not_running = [report for report in self.loaded() if not _is_running(report.stub_pid)]
        # A stub that exits normally withdraws its report first.
        dead = [report for report in not_running if report in self.loaded()]
        for report in dead:
            self.channel.withdraw_loaded(report.stub_pid)
            self._dead.add(report.name)
        return dead

    def remove_stub_files(self, dead: LoadReport) -> None:
        """Triton never removes the region of a stub that died with requests open."""
        self.channel.remove_files(dead.stub_pid)
        if self._scope:
            self._scope.remove_region(dead.shm_region)

    def await_orphans(self) -> None:
        """The kernel kills a dead stub's ranks. Their memory is free only once they have gone."""
        orphans = set(self._scope.members() if self._scope else []).difference(self.processes())
        await_exit([each for each in orphans if _name(each).startswith("bulkhead-")])

    def post_heals(self, notice: HealNotice) -> None:
        """It holds for later starts too."""
        self._heals = notice
        if self._scope:
            self.channel.post_heals(notice)

    def control_headers(self) -> dict[str, str] | None:
        """What a load over gRPC needs. None if the flags allow none."""
        if not self._is_explicit or self._has_flag("allow-grpc", _OFF) or self._has_flag("grpc-use-ssl", _ON):
            return None
        return access.headers_for(self._flags, access.GRPC_RESTRICTION)

    def processes(self) -> list[psutil.Process]:
        """The server and all that it has started."""
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def start(self, models: Collection[str] | None = None) -> None:
        """Start the process, without waiting. In explicit mode, `models` wins over the flags' choice."""
        self._lines.clear()
        self._dead.clear()
        self._killed_here = self._caught_stop_signal = False
        self._scope = scope = ProcessScope()
        self.repository = scope.folder / "repository"
        if isinstance(self._models, Path):
            # A link, since the stub cannot import a model.py whose path is not ASCII.
            self.repository.symlink_to(self._models.resolve())
        else:
            self.repository.mkdir()
            for name, settings in self._models.items():
                write_model(self.repository, name, settings)
        make_backend_directory(self._installation, scope.folder / "backends")
        self.channel = LauncherChannel(scope.folder / "launcher")
        self.channel.folder.mkdir()
        self.channel.post_overrides(self.overrides)
        self.channel.post_heals(self._heals)
        self.process = subprocess.Popen(
            self._command(scope, models),
            env={
                **self._installation.environment(),
                FOLDER_VARIABLE: str(self.channel.folder),
                **self._env,
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=scope.process_group,
        )
        self._root = psutil.Process(self.process.pid)
        self._reader = threading.Thread(target=self._read_log, name="tritonserver-log", daemon=True)
        self._reader.start()

    def wait_until_ready(self, tick: Callable[[], object] = lambda: None) -> None:
        """Raises the cause if a model does not load."""
        deadline = time.monotonic() + self._ready_timeout_s
        while not self.check_ready():
            if time.monotonic() > deadline:
                raise DeadlineExceeded(f"tritonserver was not ready after {self._ready_timeout_s:g} s")
            tick()
            time.sleep(0.03)

    def check_ready(self) -> bool:
        """Whether it has started. Raises the cause if it never will."""
        # Told not to exit on an error, Triton serves the models that did load and never turns ready.
        tolerant = self._has_flag("exit-on-error", _OFF)
        if self.queries.is_healthy("live" if tolerant else "ready") and self._metrics_port_is_open():
            return True
        ended = self.process.poll() is not None
        # A model that fails as the server is killed is not the cause.
        if not tolerant and not self.was_killed and (failed := self.channel.failed()):
            raise error_for(failed.code, f"model {failed.name} did not load: {failed.reason}")
        if ended:
            raise self.exit_error()
        return False

    @property
    def was_told_to_stop(self) -> bool:
        """Whether the process has got SIGTERM or SIGINT, however it then ends."""
        return self._caught_stop_signal or -(self.process.poll() or 0) in STOP_SIGNALS

    @property
    def was_killed(self) -> bool:
        """Whether a signal that is not ours has ended the process."""
        return not self._killed_here and (self.process.poll() or 0) < 0

    def exit_error(self) -> BulkheadError:
        """Why the process has ended, in one line."""
        self._reader.join(1)
        status = self.process.returncode
        return Unavailable(
            f"tritonserver ended with status {status}: {describe_exit(status, self._lines.copy())}"
        )

    def drain(self, tick: Callable[[], object] = lambda: None) -> None:
        """Refuse new requests and let open ones finish. At the exit timeout the rest get an error."""
        deadline = time.monotonic() + self.exit_timeout_s
        self._other_models = self._other_backends_models()
        self.channel.post_drain(deadline)
        self.process.terminate()
        self._await_engines(self.exit_timeout_s + _CLOSE_S, tick)
        # Only Triton knows whether a model of another backend still has work.
        soonest = time.monotonic() + _EXIT_S
        while self.process.poll() is None and time.monotonic() < max(
            soonest, deadline if self._other_models else 0
        ):
            tick()
            time.sleep(0.02)
        self.take_dead_stubs()
        if self._dead:
            # Triton holds a dead stub's streams open, and their clients wait for as long as it lives.
            self._killed_here = self.process.poll() is None
            self.process.kill()

    def stop(self) -> None:
        """End everything now. Open streams get an error, and no process or file is left."""
        processes = self.processes() if hasattr(self, "_reader") else []
        try:
            if self._scope and processes and self.process.poll() is None and self.loaded():
                self.channel.post_drain(0.0)
                self._await_engines(_CLOSE_S)
                time.sleep(_FLUSH_S)
        finally:
            self.kill(processes)

    def kill(self, known: Sequence[psutil.Process] = ()) -> None:
        """As `stop`, but streams only lose their connections. It can be started again on the same ports."""
        scope, self._scope = self._scope, None
        if scope is None:
            return
        if not hasattr(self, "_reader"):
            scope.close([])
            return
        scope.close([*known, *self.processes(), *scope.members()])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_CLOSE_S)
        self._reader.join(1)

    @property
    def _is_explicit(self) -> bool:
        return control_mode([_EXPLICIT] * self._explicit + self._flags) == "explicit"

    def _has_flag(self, name: str, values: str) -> bool:
        return bool(re.search(rf"--{name}[= ]({values})", " ".join(self._flags), re.IGNORECASE))

    def _command(self, scope: ProcessScope, models: Collection[str] | None) -> list[str]:
        command = [
            str(self._installation.binary),
            f"--model-repository={self.repository}",
            f"--backend-directory={scope.folder / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={scope.shm_prefix}",
            # Triton's own deadline cuts streams off without an error, so ours must come first.
            f"--exit-timeout-secs={math.ceil(self.exit_timeout_s + _CLOSE_S)}",
        ]
        for name, port in self.ports.items():
            host = f"[{self.host}]" if name == "grpc" and ":" in self.host else self.host
            command += [f"--{name}-address={host}", f"--{name}-port={port}"]
        if self._explicit:
            command.append(_EXPLICIT)
        if not self._is_explicit:
            return command + self._flags
        if models is None:
            chosen = any(flag.startswith("--load-model") for flag in self._flags)
            return command + self._flags + ([] if chosen else ["--load-model=*"])
        pairs = zip(["", *self._flags], self._flags, strict=False)
        command += [f for before, f in pairs if before != "--load-model" and not f.startswith("--load-model")]
        return command + [f"--load-model={name}" for name in sorted(models) if self._may_find(name)]

    def _may_find(self, model: str) -> bool:
        """One whose folder has been removed would keep all the others from starting."""
        return (self.repository / model).is_dir() or self._has_flag("model-(repository|store)", ".")

    def _metrics_port_is_open(self) -> bool:
        """Triton opens this port a moment after the others."""
        if self._has_flag("allow-metrics", _OFF):
            return True
        host, _, port = self.metrics_address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except OSError:
            return False
        return True

    def _other_backends_models(self) -> set[tuple[str, str]]:
        """Those that are loaded. If Triton does not answer, every folder counts, with an unknown version."""
        ours = {report.name for report in self.loaded()} | self._dead
        if (found := self.queries.served_models()) is None:
            found = {(entry.name, "") for entry in self.repository.iterdir() if entry.is_dir()}
        return {(name, version) for name, version in found if name not in ours}

    def _await_engines(self, timeout_s: float, tick: Callable[[], object] = lambda: None) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            if not any(_is_running(report.stub_pid) for report in self.loaded()):
                return
            tick()
            time.sleep(0.02)

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as pipe:
            for raw in pipe:
                line = raw.decode(errors="replace")
                self._lines.append(line)
                self._caught_stop_signal |= caught_stop_signal(line)
                # Only the log shows this: the ports are closed, and with a dead stub Triton never exits.
                if self._other_models and (unloaded := _UNLOADED.search(line)):
                    self._other_models.discard((unloaded[1], unloaded[2]))
                if self._on_line:
                    # A closed terminal must not stop the reading: a full pipe would block the server.
                    with contextlib.suppress(OSError, UnicodeError):
                        self._on_line(line)


def _name(process: psutil.Process) -> str:
    try:
        return process.name()
    except psutil.Error:
        return ""


def _is_running(pid: int) -> bool:
    return process_status(pid) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
