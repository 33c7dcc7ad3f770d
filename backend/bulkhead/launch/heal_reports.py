"""Writes the incident reports of the faults that `serve` sees, each to its model's `incident_dir`."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from msgspec import UNSET

from bulkhead.launch.health_monitor import Fault
from bulkhead.server.launcher_channel import LoadReport
from bulkhead.supervisor.incidents.reports import Incident, incident_folder
from bulkhead.supervisor.incidents.writer import IncidentWriter


class HealReports:
    def __init__(self, incident_dir: str | None) -> None:
        """`incident_dir` is for a server that has no Bulkhead model."""
        self._default = {"tritonserver": incident_folder(incident_dir)}
        self._models = self._default
        self._writers: dict[Path, IncidentWriter] = {}

    def set_models(self, reports: Mapping[str, LoadReport], served: Iterable[str]) -> None:
        """Each of these gets a report of the server's next fault."""
        ours = {name: Path(reports[name].incident_dir) for name in sorted(served) if name in reports}
        self._models = ours or self._default

    def record(self, fault: Fault, action: str, outcome: str) -> None:
        models = {fault.stub.name: Path(fault.stub.incident_dir)} if fault.stub else self._models
        for model, folder in models.items():
            incident = Incident(
                model=model,
                epoch=0,
                role="stub" if fault.stub else "server",
                cause=fault.cause,
                culprit="undetermined",
                detail=fault.detail,
                since=fault.noticed - timedelta(seconds=fault.stall_s),
                noticed=fault.noticed,
                work=None,
                layer=None,
                collective=None,
                ranks=[],
                stack=fault.stack or UNSET,
            )
            if folder not in self._writers:
                self._writers[folder] = IncidentWriter(folder)
            self._writers[folder].record(incident, action, outcome)

    async def flush(self) -> None:
        while self._writers:
            await self._writers.popitem()[1].close()
