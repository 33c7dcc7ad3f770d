"""Logs each incident and writes its report, on a thread, so that a slow disk cannot delay a recovery."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from bulkhead.files import path_text
from bulkhead.supervisor.incidents.reports import Incident, report_path, write_report

log = logging.getLogger("bulkhead")


class IncidentWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._executor = ThreadPoolExecutor(1, "bulkhead-incidents")
        self._last_write: Future[None] | None = None

    def record(self, incident: Incident, action: str, outcome: str) -> None:
        incident.action, incident.outcome = action, outcome
        incident.duration_s = round((datetime.now(UTC) - incident.noticed).total_seconds(), 3)
        self._last_write = self._executor.submit(self._write, incident)

    def _write(self, incident: Incident) -> None:
        path = report_path(self._folder, incident)
        try:
            write_report(path, incident)
            where = f"report: {path_text(path)}"
        except OSError as error:
            where = f"no report in {path_text(self._folder)} ({error.strerror}); set incident_dir"
        log.log(
            logging.ERROR if incident.action in ("unload", "report") else logging.WARNING,
            "%s: %s; %s: %s after %.2f s; %s",
            incident.model,
            incident.summary(),
            incident.action_text,
            incident.outcome,
            incident.duration_s,
            where,
        )

    async def close(self) -> None:
        if self._last_write:
            await asyncio.wait([asyncio.wrap_future(self._last_write)], timeout=2)
        self._executor.shutdown(wait=False)
