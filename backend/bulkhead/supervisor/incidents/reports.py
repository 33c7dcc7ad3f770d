"""Incident reports: their format, and the folder that keeps them. A report holds no text and no token."""

import os
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from bulkhead.errors import InvalidArgument
from bulkhead.files import locate, path_text, read_bytes, to_path

VERSION = 1
MAX_REPORTS = 100
_PATTERN = "incident-*.json"


class Collective(Struct):
    number: int
    operation: str


class RankReport(Struct, kw_only=True):
    rank: int
    pid: int
    host: str
    condition: str
    command: int
    """The last command that it began."""
    answered: int
    layer: int | None
    """Counted from 0. None unless it was in a step."""
    collectives_entered: int
    waiting_in: Collective | None
    stack: str | None = None
    flight_recorder: list[dict[str, Any]] = []
    gpu: str | UnsetType = UNSET
    """`working`, `failed`, or `unknown` if the rank did not say. Unset on the CPU, and if it is dead."""


class Work(Struct, kw_only=True):
    """The oldest command that was lost."""

    kind: str
    number: int
    tokens: int = 0
    sequences: int = 0


class Incident(Struct, kw_only=True):
    version: int = VERSION
    model: str
    epoch: int
    role: str
    """`active` or `standby`; `engine` for its own loop; `stub` or `server` for what `serve` heals."""
    cause: str
    culprit: int | str
    """A rank, or `undetermined`."""
    detail: str
    since: datetime
    """When the ranks last showed progress."""
    noticed: datetime
    work: Work | None
    layer: int | None
    collective: Collective | None
    """The one that the other ranks wait in."""
    ranks: list[RankReport]
    action: str = ""
    """`swap`, `replay`, `shrink`, `unload`, `replace standby`, `report`, `reload` or `restart`."""
    outcome: str = ""
    duration_s: float = 0.0
    """From noticing the fault to the outcome."""
    stack: str | UnsetType = UNSET
    """The stack of the engine's loop, if that is what is stuck."""
    tensor_parallel_size: int | UnsetType = UNSET
    """The size with which the model goes on after a `shrink`."""

    @property
    def gpus_trusted(self) -> bool:
        return all(rank.gpu in (UNSET, "working") for rank in self.ranks)

    @property
    def action_text(self) -> str:
        if self.tensor_parallel_size is UNSET:
            return self.action
        return f"{self.action} to tensor_parallel_size {self.tensor_parallel_size}"

    def summary(self) -> str:
        """What went wrong, in one line."""
        if self.role == "engine":
            return f"the engine's loop {self.detail}"
        if self.role in ("stub", "server"):
            return f"the {self.role} {self.detail}"
        who = f"rank {self.culprit}" if isinstance(self.culprit, int) else "an undetermined rank"
        text = f"standby {who} {self.detail}" if self.role == "standby" else f"{who} {self.detail}"
        if self.work is None or self.work.kind == "probe":
            text += " while idle"
        elif self.work.kind == "step":
            text += f" in step {self.work.number}" + ("" if self.layer is None else f", layer {self.layer}")
        else:
            text += f" while {self.work.kind}"
        if self.collective:
            text += f"; the others wait in {self.collective.operation} {self.collective.number}"
        return text


def incident_folder(setting: str | None) -> Path:
    """By default outside any model repository: a newer file there would make Triton reload the model."""
    if setting:
        return locate(setting)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "bulkhead" / "incidents"


def list_reports(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(to_path(folder).glob(_PATTERN))


def report_path(folder: Path, incident: Incident) -> Path:
    return folder / f"incident-{incident.noticed:%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(2)}.json"


def write_report(path: Path, incident: Incident) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    try:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(incident)) + b"\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for old in list_reports(path.parent)[:-MAX_REPORTS]:
        old.unlink(missing_ok=True)


class _Versioned(Struct):
    version: int


def read_report(path: Path) -> Incident:
    data = read_bytes(path)
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise InvalidArgument(f"{path_text(path)} has format {version}; upgrade Bulkhead to read it")
        return msgspec.json.decode(data, type=Incident)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"{path_text(path)} is not an incident report: {error}") from None
