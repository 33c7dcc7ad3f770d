"""Notices that a tritonserver, or one of its stubs, has died or no longer runs."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import psutil

from bulkhead.errors import Unavailable
from bulkhead.launch.exit_cause import describe_status
from bulkhead.launch.process_scope import process_status
from bulkhead.launch.server import Server
from bulkhead.server.launcher_channel import DUMP_SIGNAL, LoadReport

_MAX_TICK_S = 0.25
_QUERY_INTERVAL_S = 0.25
_READY_LAG_S = 2.0
"""A stub reports that it has loaded a moment before Triton serves its model."""
_MIN_STOPPED_S = 2.0
_SILENT_STUB_S = 15.0
"""Added to the model's `hang_timeout_s`, as for a stuck loop."""
_SILENT_SERVER_S = 30.0
_HALTED = (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
_DUMP_S = 0.1
_LIST_INTERVAL_S = 0.5
_HUNG_LOAD_S = 5.0
"""Where Triton notices that a loading stub has died, it takes 2 s."""


@dataclass
class Fault:
    cause: str
    detail: str
    uptime_s: float
    stub: LoadReport | None = None
    """None if it is the server's."""
    holds_streams: bool = False
    """The stub died with requests open. Triton will neither end them nor free that copy of the model."""
    stall_s: float = 0.0
    stack: str = ""
    noticed: datetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass
class _StubWatch:
    beat: int = -1
    silent_s: float = 0.0
    stopped_s: float = 0.0
    asked_for_reload: bool = False
    hang: str = ""
    """Why we have killed it."""


class HealthMonitor:
    """For one run of a server.

    Silence is measured on a clock that stands still while this process does not run, as in a paused
    container or on a machine that thrashes.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._root = psutil.Process(server.process.pid)
        self._last_tick = self._ready_at = time.monotonic()
        self._clock = self._answered = self._running = self._listed = self._tick_s = 0.0
        self._stubs: dict[int, _StubWatch] = {}
        self._halted: dict[int, float] = {}
        self._reported: set[int] = set()
        self._asked = 0.0
        self._last_served: dict[str, float] = {}
        """For each model, the time of the latest question whose answer listed it."""
        self._served_lock = threading.Lock()
        self._querying = False
        self._closed = threading.Event()
        self.reports: dict[str, LoadReport] = {}
        """The latest of each model, also after its stub has gone."""

    def begin_serving(self) -> None:
        self._ready_at, self._answered, self._querying = time.monotonic(), self._clock, True
        self.read_reports()
        self._query()
        threading.Thread(target=self._keep_querying, name="tritonserver-monitor", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def tick(self) -> None:
        now = time.monotonic()
        self._tick_s, self._last_tick = min(now - self._last_tick, _MAX_TICK_S), now
        self._clock += self._tick_s

    def served_models(self) -> set[str]:
        """When the server last answered, and those that were too new to be in that answer."""
        with self._served_lock:
            seen, asked = dict(self._last_served), self._asked
        new = {
            name
            for name, report in self.reports.items()
            if report.started > max(seen.get(name, 0.0), asked - _READY_LAG_S)
        }
        return new | {name for name, when in seen.items() if when == asked}

    def model_states(self) -> dict[tuple[str, str], str] | None:
        """Asked now. None if the server does not answer."""
        asked = time.monotonic()
        if (states := self._server.queries.model_states()) is not None:
            self._note_served(asked, [model for model, state in states.items() if state == "READY"])
        return states

    def server_hang(self) -> Fault | None:
        if process_status(self._root.pid) != psutil.STATUS_STOPPED:
            self._running = self._clock
        stopped_s, silent_s = self._clock - self._running, self._clock - self._answered
        limit_s = max([_MIN_STOPPED_S, *(report.hang_timeout_s for report in self.reports.values())])
        if stopped_s > limit_s:
            return self.server_fault("hang", f"was stopped for {stopped_s:.1f} s", stopped_s)
        if self._querying and silent_s > limit_s + _SILENT_SERVER_S:
            return self.server_fault("hang", f"did not answer for {silent_s:.1f} s", silent_s)
        return None

    def server_fault(self, cause: str, detail: str, stall_s: float = 0.0) -> Fault:
        return Fault(cause, detail, time.monotonic() - self._ready_at, stall_s=stall_s)

    def stub_faults(self, kill_hung: bool) -> list[Fault]:
        """Each is given once. A hung stub is killed first, and shows here when it has died."""
        faults, reports = [], self.read_reports()
        for report in self._server.take_dead_stubs():
            watch = self._stubs.get(report.stub_pid, _StubWatch())
            if not watch.asked_for_reload:
                faults.append(self._death(report, watch))
            self._server.remove_stub_files(report)
        self._stubs = {each.stub_pid: self._stubs.get(each.stub_pid, _StubWatch()) for each in reports}
        for report in reports:
            watch, vitals = self._stubs[report.stub_pid], self._server.channel.vitals(report.stub_pid)
            if vitals and vitals.stuck and not watch.asked_for_reload:
                watch.asked_for_reload = True
                faults.append(Fault("stuck", "had a stuck engine loop", _uptime_s(report), report))
            elif vitals and kill_hung and not watch.hang:
                self._kill_if_hung(report, watch, vitals.beat)
        return faults

    def children(self) -> set[int]:
        with contextlib.suppress(psutil.Error):
            return {child.pid for child in self._root.children()}
        return set()

    def load_is_hung(self, children_before: set[int]) -> bool:
        """Triton waits for ever for a stub that dies before its `initialize`, or is stopped in it."""
        # Listing children reads every process of the machine.
        if self._clock - self._listed > _LIST_INTERVAL_S:
            self._listed = self._clock
            self.read_reports()
            halted = [pid for pid in self.children() - self._reported if process_status(pid) in _HALTED]
            self._halted = {pid: self._halted.get(pid, self._clock) for pid in halted}
        since = [then for pid, then in self._halted.items() if pid not in children_before]
        return any(self._listed - then > _HUNG_LOAD_S for then in since)

    def check_start(self) -> None:
        """Raises if a server that is starting will wait for ever."""
        if self.load_is_hung(set()):
            raise Unavailable("a model's stub died or was stopped as it started, and Triton waits for it")

    def read_reports(self) -> list[LoadReport]:
        reports = self._server.loaded()
        self.reports |= {report.name: report for report in sorted(reports, key=lambda each: each.started)}
        self._reported.update(report.stub_pid for report in reports)
        return reports

    def _death(self, report: LoadReport, watch: _StubWatch) -> Fault:
        vitals = self._server.channel.vitals(report.stub_pid)
        return Fault(
            "hang" if watch.hang else "crash",
            watch.hang or _describe_death(report.stub_pid),
            _uptime_s(report),
            report,
            holds_streams=bool(vitals and vitals.busy),
            stall_s=watch.silent_s if watch.hang else 0.0,
            stack=self._server.channel.stacks(report.stub_pid),
        )

    def _kill_if_hung(self, report: LoadReport, watch: _StubWatch, beat: int) -> None:
        status = process_status(report.stub_pid)
        watch.stopped_s = watch.stopped_s + self._tick_s if status == psutil.STATUS_STOPPED else 0.0
        if beat != watch.beat or status == psutil.STATUS_TRACING_STOP:
            watch.beat, watch.silent_s = beat, 0.0
        # A stub keeps the GIL while it waits for Triton, so a silent server silences it too.
        elif self._clock - self._answered < _MIN_STOPPED_S:
            watch.silent_s += self._tick_s
        with contextlib.suppress(ProcessLookupError):
            if watch.stopped_s > max(_MIN_STOPPED_S, report.hang_timeout_s):
                watch.hang = f"was stopped for {watch.stopped_s:.1f} s"
            elif watch.silent_s > report.hang_timeout_s + _SILENT_STUB_S:
                watch.hang = f"ran no thread for {watch.silent_s:.1f} s"
                os.kill(report.stub_pid, DUMP_SIGNAL)
                time.sleep(_DUMP_S)
            else:
                return
            os.kill(report.stub_pid, signal.SIGKILL)

    def _keep_querying(self) -> None:
        while not self._closed.wait(_QUERY_INTERVAL_S):
            self._query()

    def _query(self) -> None:
        queries, asked = self._server.queries, time.monotonic()
        if (served := queries.served_models()) is not None:
            self._note_served(asked, served)
        debugged = process_status(self._root.pid) == psutil.STATUS_TRACING_STOP
        if served is not None or debugged or queries.has_metrics() or queries.is_healthy("live"):
            self._answered = self._clock

    def _note_served(self, asked: float, served: Iterable[tuple[str, str]]) -> None:
        with self._served_lock:
            if asked > self._asked:
                self._asked = asked
                self._last_served |= {name: asked for name, _ in served}


def _uptime_s(report: LoadReport) -> float:
    return time.monotonic() - report.started


def _describe_death(pid: int) -> str:
    """Triton leaves a dead stub a zombie, whose wait status is the last field of its `stat`."""
    try:
        return describe_status(
            os.waitstatus_to_exitcode(int(Path(f"/proc/{pid}/stat").read_bytes().split()[-1]))
        )
    except (OSError, ValueError, IndexError):
        return "died"
