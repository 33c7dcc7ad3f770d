"""`bulkhead incidents`: the reports in a folder, or one of them in full."""

import os
import textwrap
from datetime import datetime
from pathlib import Path

from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import one_line, say, show, table
from bulkhead.errors import BulkheadError, InvalidArgument, NotFound
from bulkhead.supervisor.incidents.reports import (
    Incident,
    RankReport,
    incident_folder,
    list_reports,
    read_report,
)


def main(arguments: list[str]) -> int:
    parser = Parser("incidents")
    parser.add_argument("report", metavar="REPORT", nargs="?", help="an id from the list, a file, or: last")
    parser.add_argument(
        "--incident-dir", metavar="DIR", help="the server's incident_dir (default: the same as the server's)"
    )
    options = parser.parse(arguments)
    folder = incident_folder(options.incident_dir)
    if options.report is not None and os.path.isfile(options.report):
        show(_in_full(Path(options.report)))
        return 0

    if options.incident_dir or folder.exists():
        # A glob would take a folder that is missing or unreadable for an empty one.
        os.listdir(folder)
    paths = list_reports(folder)
    if options.report is None:
        return _list(folder, paths)
    chosen = (
        paths[-1:] if options.report == "last" else [p for p in paths if options.report in (_id(p), p.name)]
    )
    if not chosen:
        raise NotFound(f"there is no report {options.report!r} in {folder}; bulkhead incidents lists them")
    show("\n\n".join(map(_in_full, chosen)))
    return 0


def _id(path: Path) -> str:
    return path.stem.rpartition("-")[2]


def _read(path: Path) -> Incident:
    try:
        return read_report(path)
    except RecursionError:
        raise InvalidArgument(f"{path} is not an incident report: it is nested too deeply") from None


def _list(folder: Path, paths: list[Path]) -> int:
    rows, broken = [], []
    for path in paths:
        try:
            incident = _read(path)
        except BulkheadError as error:
            broken.append(error.reason)
        else:
            when = f"{incident.noticed:%Y-%m-%d %H:%M:%S}"
            took = f"{incident.duration_s:.2f} s"
            rows.append(
                (_id(path), when, incident.model, incident.cause, incident.action, took, incident.summary())
            )
    if rows:
        show(table([("id", "noticed (UTC)", "model", "cause", "action", "took", "finding"), *rows]))
    elif not broken:
        show(f"No incidents in {folder}")
    for reason in broken:
        say(f"bulkhead incidents: {one_line(reason)}")
    return 1 if broken else 0


def _in_full(path: Path) -> str:
    incident = _read(path)
    facts = [
        ("Cause", incident.cause),
        *([] if incident.role in ("stub", "server") else [("Epoch", str(incident.epoch))]),
        ("Last progress", _time(incident.since)),
        ("Noticed", _time(incident.noticed)),
    ]
    if (work := incident.work) and work.kind == "step":
        facts.append(("Lost step", f"{work.number} (sequences: {work.sequences}, tokens: {work.tokens})"))
    facts += [
        ("Action", incident.action_text),
        ("Outcome", f"{incident.outcome} after {incident.duration_s:.2f} s"),
        ("File", str(path)),
    ]
    parts = [one_line(f"{incident.model}: {incident.summary()}"), table(facts)]
    if incident.stack:
        parts.append("Stack:\n" + textwrap.indent(incident.stack.rstrip(), "  "))
    return "\n\n".join(parts + [_rank(rank, rank.rank == incident.culprit) for rank in incident.ranks])


def _time(moment: datetime) -> str:
    return moment.isoformat(" ", "milliseconds")


def _rank(rank: RankReport, at_fault: bool) -> str:
    place = f"took up command {rank.command} and answered {rank.answered}"
    if rank.layer is not None:
        place += f"; in layer {rank.layer}"
    place += f"; entered {rank.collectives_entered} collectives"
    if rank.waiting_in:
        place += f" and waits in {rank.waiting_in.operation} {rank.waiting_in.number}"
    lines = [one_line(place)]
    if rank.flight_recorder:
        entries = [" ".join(f"{key}={value}" for key, value in e.items()) for e in rank.flight_recorder]
        lines += ["Last collectives:", *(f"  {one_line(entry)}" for entry in entries)]
    lines += ["Stack:", textwrap.indent(rank.stack.rstrip(), "  ")] if rank.stack else ["It gave no stack."]
    name = f"Rank {rank.rank} (at fault)" if at_fault else f"Rank {rank.rank}"
    title = f"{name}: {rank.condition}, pid {rank.pid} on {rank.host}"
    return one_line(title) + "\n" + textwrap.indent("\n".join(lines), "  ")
