"""A `bulkhead serve` of a drill's own, and the processes in it that a fault can hit."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil

from bulkhead.client import Metrics, fetch_metrics
from bulkhead.errors import Unavailable
from bulkhead.launch.ports import claim_ports
from bulkhead.launch.process_scope import ProcessScope, is_alive
from bulkhead.server.launcher_channel import FOLDER_VARIABLE, LauncherChannel, LoadReport

_MARK = "BULKHEAD_DRILL"
"""In the environment of all its processes, so that an orphan is found too."""
_CLEANUP_S = 10.0


class Replica:
    """It keeps its loopback ports when it starts again, and does not outlive this process."""

    def __init__(self, repository: Path, models: Sequence[str], flags: Sequence[str] = ()) -> None:
        """Of the repository's models, only these are loaded. Faults are aimed at the first."""
        self.repository, self.model, self.flags = repository, models[0], list(flags)
        self._loads = [f"--load-model={name}" for name in models]
        self._ports = claim_ports("127.0.0.1", {"http": 0, "grpc": 0, "metrics": 0})
        self.grpc_address = f"127.0.0.1:{self._ports['grpc']}"
        self._scope = ProcessScope()
        self._log = self._scope.folder / "log"
        self._serve: psutil.Popen | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:
            self._scope.close(self.processes())

    def start(self) -> None:
        command = [sys.executable, "-P", "-m", "bulkhead.cli", "serve", str(self.repository), *self.flags]
        command += [f"--{name}-port={port}" for name, port in self._ports.items()]
        with self._log.open("wb") as log:
            self._serve = psutil.Popen(
                [*command, "--", *self._loads],
                env=os.environ | {_MARK: self._scope.folder.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._scope.process_group,
            )

    def stop(self) -> None:
        """At once, even if it is frozen."""
        processes = self.processes()
        for process in self.whole():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _CLEANUP_S
        while (self.is_running or any(map(is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.01)

    @property
    def is_running(self) -> bool:
        return self._serve is not None and self._serve.poll() is None

    @property
    def log(self) -> str:
        """What `serve` has printed since its latest start."""
        return self._log.read_text(errors="replace")

    def raise_if_ended(self) -> None:
        if not self.is_running:
            last_line = self.log.strip().rpartition("\n")[2]
            raise Unavailable(last_line.removeprefix("bulkhead serve: ") or "the server has ended")

    def has_started(self) -> bool:
        self.raise_if_ended()
        return any(line.startswith("Ready") for line in self.log.splitlines())

    def processes(self) -> list[psutil.Process]:
        """All that are alive, with those that their parents have left behind."""
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == self._scope.folder.name
        ]
        return list(filter(is_alive, dict.fromkeys([*self._tree(), *marked])))

    def whole(self) -> list[psutil.Process]:
        """Each before its children. The watchers that clean up after a killed `serve` are left out."""
        found = []
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                found += [] if "bulkhead-reaper" in process.cmdline() else [process]
        return found

    def tritonserver(self) -> psutil.Process | None:
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                if process.name() == "tritonserver" and is_alive(process):
                    return process
        return None

    def loaded(self) -> LoadReport | None:
        with contextlib.suppress(psutil.Error, KeyError):
            if server := self.tritonserver():
                reports = LauncherChannel(Path(server.environ()[FOLDER_VARIABLE])).loaded()
                return next((each for each in reports if each.name == self.model), None)
        return None

    def stub(self) -> psutil.Process | None:
        report = self.loaded()
        return next((each for each in self._tree() if report and each.pid == report.stub_pid), None)

    def metrics(self) -> Metrics:
        """An empty page while the server is down."""
        try:
            return fetch_metrics(f"127.0.0.1:{self._ports['metrics']}")
        except Unavailable:
            return Metrics("")

    def ranks(self, role: str = "active") -> list[psutil.Process]:
        """Empty unless each is in good health. Only this server's own processes count."""
        pids, ours = self.metrics().rank_pids(self.model, role), {each.pid: each for each in self._tree()}
        with contextlib.suppress(KeyError, psutil.NoSuchProcess):
            if all(is_alive(ours[pid]) and ours[pid].status() != psutil.STATUS_STOPPED for pid in pids):
                return [ours[pid] for pid in pids]
        return []

    def is_settled(self, has_standbys: bool) -> bool:
        """Whether it serves with all its ranks, and its standbys are warm."""
        if not (self.has_started() and (report := self.loaded())):
            return False
        roles = ("active", "standby") if has_standbys else ("active",)
        return self.metrics().state(self.model) == "ready" and all(
            len(self.ranks(role)) == report.info.ranks for role in roles
        )

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._serve and self.is_running:
                return [self._serve, *self._serve.children(recursive=True)]
        return []
