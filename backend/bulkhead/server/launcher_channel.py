"""What a launcher and the stubs of its server tell each other, as files in a private folder.

Triton offers no way to do this: it hides a load's error in a table, and on SIGTERM it tells a model
nothing until the last stream has ended.
"""

import os
import signal
import threading
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bulkhead.engine.core.stats import ModelInfo

FOLDER_VARIABLE = "BULKHEAD_NOTICES"
LOG_MARK = "[bulkhead]"
"""Starts each of our lines in Triton's log."""
DUMP_SIGNAL = signal.SIGUSR2
"""Makes a stub write its threads' stacks."""
_MAX_STACKS_BYTES = 1 << 16

GaugeKey = tuple[str, tuple[tuple[str, str], ...]]


class LoadReport(msgspec.Struct):
    name: str
    stub_pid: int
    info: ModelInfo
    standby: bool
    max_pooled_tokens: int | None
    version: str
    instance: str | None
    started: float
    """By `time.monotonic`."""
    hang_timeout_s: float
    incident_dir: str
    shm_region: str
    """The one through which it speaks with Triton."""


class Vitals(NamedTuple):
    """A byte each."""

    beat: int = 0
    """Changes as long as the stub's threads can run."""
    busy: int = 0
    """Whether a request may be open."""
    stuck: int = 0
    """Whether its engine's loop is stuck, and it waits to be reloaded."""


class HealNotice(msgspec.Struct):
    reloads: bool = False
    """Whether the launcher reloads a model whose loop is stuck."""
    counts: dict[str, int] = {}
    """How often it has had to bring each model back."""


class FailureReport(msgspec.Struct):
    name: str
    code: str
    reason: str


class LauncherChannel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_this_server(cls) -> "LauncherChannel | None":
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder)) if folder else None

    def post_overrides(self, settings: dict[str, Any]) -> None:
        self._post("overrides", settings)

    def overrides(self) -> dict[str, Any]:
        return next(iter(self._read("overrides", dict)), {})

    def post_drain(self, deadline: float) -> None:
        """By `time.monotonic`, which all processes of a host share."""
        self._post("drain", deadline)

    def drain_deadline(self) -> float | None:
        return next(iter(self._read("drain", float)), None)

    def post_heals(self, notice: HealNotice) -> None:
        self._post("heals", notice)

    def heals(self) -> HealNotice:
        return next(iter(self._read("heals", HealNotice)), HealNotice())

    def post_gauges(self, owner: str, keys: list[GaugeKey]) -> None:
        """For the next stub in this one's place."""
        self._post(f"{owner}.gauges", keys)

    def gauges(self, owner: str) -> list[GaugeKey]:
        return next(iter(self._read(f"{owner}.gauges", list[GaugeKey])), [])

    def vitals_path(self, stub_pid: int) -> Path:
        return self.folder / f"{stub_pid}.vitals"

    def vitals(self, stub_pid: int) -> Vitals | None:
        try:
            return Vitals(*self.vitals_path(stub_pid).read_bytes())
        except FileNotFoundError:
            return None

    def stacks_path(self, stub_pid: int) -> Path:
        return self.folder / f"{stub_pid}.stacks"

    def stacks(self, stub_pid: int) -> str:
        try:
            return self.stacks_path(stub_pid).read_bytes()[-_MAX_STACKS_BYTES:].decode(errors="replace")
        except FileNotFoundError:
            return ""

    def remove_files(self, stub_pid: int) -> None:
        for path in self.folder.glob(f"{stub_pid}.*"):
            path.unlink(missing_ok=True)

    def post_loaded(self, report: LoadReport) -> None:
        self._post(f"{report.stub_pid}.loaded", report)

    def withdraw_loaded(self, stub_pid: int) -> None:
        (self.folder / f"{stub_pid}.loaded").unlink(missing_ok=True)

    def loaded(self) -> list[LoadReport]:
        return sorted(self._read("*.loaded", LoadReport), key=lambda report: report.name)

    def post_failed(self, report: FailureReport) -> None:
        self._post("failed", report)

    def failed(self) -> FailureReport | None:
        """The latest load that failed."""
        return next(iter(self._read("failed", FailureReport)), None)

    def _post(self, name: str, value: object) -> None:
        draft = self.folder / f"{os.getpid()}.{threading.get_ident()}.draft"
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(self.folder / name)

    def _read(self, pattern: str, kind: type[Any]) -> list[Any]:
        found = []
        for path in self.folder.glob(pattern) if "*" in pattern else [self.folder / pattern]:
            try:
                found.append(msgspec.json.decode(path.read_bytes(), type=kind))
            except FileNotFoundError:
                continue
        return found
