"""What a launcher and the stubs of its server tell each other, as files in a private folder.

Triton offers no way to do this: it hides a load's error in a table, and on SIGTERM it tells a model
nothing until the last stream has ended.
"""

import os
from pathlib import Path
from typing import Any

import msgspec

from bulkhead.engine.core.stats import ModelInfo

FOLDER_VARIABLE = "BULKHEAD_NOTICES"
LOG_MARK = "[bulkhead]"
"""Starts each of our lines in Triton's log."""


class LoadReport(msgspec.Struct):
    name: str
    stub_pid: int
    info: ModelInfo
    standby: bool
    max_pooled_tokens: int | None = None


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
        draft = self.folder / f"{os.getpid()}.draft"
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
