"""Bulkhead against llama-server, OpenVINO GenAI and itself, in alternating runs. See docs/performance.md.

    python load_tests/compare.py headline --peer-command 'llama-server -m {name}.{format}.gguf' \\
      --openvino-python openvino/bin/python --json speed.json
    python load_tests/compare.py front-end 'ranks-*' --rounds 1

The table goes to stdout and each run to stderr. The exit status is 1 if a target is missed.
"""

import argparse
import fnmatch
import json
import signal
import statistics
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
from harness.factory import LLAMA_FORMATS, OPENVINO_FORMATS, SystemFactory
from harness.results import HEADER
from harness.rows import HEADLINE, ON_REQUEST, ROWS, Row
from harness.runner import RowOutcome, run_rows

from bulkhead.bench.result import LoadResult
from bulkhead.cli.terminal import say
from bulkhead.errors import BulkheadError

_SIDES = ", ".join(LLAMA_FORMATS)
_PLOTTED = {
    "ours": "Bulkhead",
    "int16": "Bulkhead int16",
    "peer": "llama-server f16",
    "int8": "Bulkhead int8",
    "peer-q8": "llama-server Q8_0",
}


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    factory = _factory(parser, options)
    rows = _choose_rows(parser, options, factory)
    outcomes: dict[str, RowOutcome] = {}
    if options.json and options.json.exists():
        try:
            outcomes = msgspec.json.decode(options.json.read_bytes(), type=dict[str, RowOutcome])
        except msgspec.DecodeError:
            parser.error(f"{options.json} holds something else than results of this script")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name, outcome in run_rows(rows, factory, options.rounds, say):
        outcomes[name] = outcome
        if options.json:
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(outcomes)) + b"\n")
    print(HEADER, *(outcomes[name].result.line() for name in ROWS if name in outcomes), sep="\n")
    for processor in sorted({outcome.processor for outcome in outcomes.values()} - {""}):
        here = [outcome for outcome in outcomes.values() if outcome.processor == processor]
        peers = ", ".join(sorted({peer for outcome in here for peer in outcome.peers.values()}))
        print(f"\nOn {processor}{peers and ', with '}{peers}.")
    if options.plot:
        _plot(outcomes, Path(factory.model).name, options.plot)
    return int(any(outcomes[name].result.met is False for name in rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    line = f"headline, or names or patterns of: {', '.join(ROWS)} (default: all but {', '.join(ON_REQUEST)})"
    add("rows", nargs="*", metavar="ROW", help=line)
    add(
        "--rounds", type=int, default=5, help="runs of each side; 0 only shows what --json holds (default: 5)"
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--larger-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--largest-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="--model is its draft model")
    add("--tokens", type=int, metavar="N", help="shortens prompts and answers to N, to try a setup quickly")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="for each of our sides")
    line = "starts llama-server; {model}, {name} (its last part) and {format} (f16 or q8_0) are filled in"
    add("--peer-command", metavar="COMMAND", help=line)
    add("--peer-flags", default="", metavar="FLAGS", help="put after those that this script adds")
    line = f"a running llama-server, or with /v1 any OpenAI-style server; SIDE is one of {_SIDES}"
    add("--peer-address", action="append", default=[], metavar="[SIDE=]URL", help=line)
    add("--openvino-python", metavar="PATH", help="an interpreter that has openvino-genai")
    line = "a converted model, filled in as above with fp16 or int8 (default: %(default)s)"
    add("--openvino-model", default="{name}.{format}.openvino", metavar="FOLDER", help=line)
    line = "fields of its SchedulerConfig, and in capitals its device properties"
    add("--openvino-options", type=json.loads, default={}, metavar="JSON", help=line)
    add("--json", type=Path, metavar="FILE", help="every run's figures; rows that are not run again are kept")
    add("--plot", type=Path, metavar="FILE", help="latency against throughput, from streams-* and int*")
    return parser


def _factory(parser: argparse.ArgumentParser, options: argparse.Namespace) -> SystemFactory:
    addresses = {}
    for given in options.peer_address:
        system, _, url = given.partition("=") if given.startswith("peer") else ("peer", "", given)
        if system not in LLAMA_FORMATS or not url.startswith(("http://", "https://")):
            parser.error(f"--peer-address takes a URL, or SIDE=URL with one of {_SIDES}")
        addresses[system] = url
    if not isinstance(options.settings, dict) or not isinstance(options.openvino_options, dict):
        parser.error("--settings and --openvino-options take a JSON object")
    if options.tokens is not None and options.tokens < 1:
        parser.error("--tokens takes at least 1")
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    model, larger, largest = (
        str(Path(each).resolve()) if Path(each).is_dir() else each
        for each in (options.model, options.larger_model, options.largest_model)
    )
    return SystemFactory(
        model,
        larger,
        options.settings,
        options.peer_command,
        options.peer_flags,
        addresses,
        largest,
        options.openvino_python,
        options.openvino_model,
        options.openvino_options,
    )


def _choose_rows(
    parser: argparse.ArgumentParser, options: argparse.Namespace, factory: SystemFactory
) -> dict[str, Row]:
    names = set() if options.rows else set(ROWS) - _matching(ON_REQUEST)
    if not options.openvino_python:
        names -= {name for name, row in ROWS.items() if OPENVINO_FORMATS.keys() & row.baselines}
    for pattern in options.rows:
        if not (found := _matching(HEADLINE if pattern == "headline" else [pattern])):
            parser.error(f"no row is named {pattern!r}; there are {', '.join(ROWS)}")
        names.update(found)
    rows = {name: row for name, row in ROWS.items() if name in names and options.rounds > 0}
    if lacking := [name for name, row in rows.items() if not all(map(factory.has, row.baselines))]:
        parser.error(
            f"{', '.join(lacking)}: no peer; give --peer-command or --peer-address for llama-server and "
            "--openvino-python for OpenVINO GenAI, or name other rows"
        )
    return {name: _shorten(row, options.tokens) for name, row in rows.items()} if options.tokens else rows


def _matching(patterns: Iterable[str]) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(ROWS, pattern)}


def _shorten(row: Row, tokens: int) -> Row:
    load = replace(row.load, prompt_tokens=tokens, answer_tokens=min(tokens, row.load.answer_tokens))
    return replace(row, title=f"{row.title}, shortened to {tokens} tokens", load=load)


def _plot(outcomes: dict[str, RowOutcome], model: str, path: Path) -> None:
    from bulkhead.bench.plot import plot

    series: dict[str, list[LoadResult]] = {}
    for name in ROWS:
        if name.startswith(("streams-", "int")) and name in outcomes:
            for system, runs in outcomes[name].runs.items():
                points = {run.point.tokens_per_s: run.point for run in runs}
                drawn, middle = series.setdefault(_PLOTTED[system], []), points[statistics.median_low(points)]
                if all(point.load != middle.load for point in drawn):
                    drawn.append(middle)
    if series:
        plot(series, f"{model}, 128 tokens in and 128 out", path)
    else:
        say("There is nothing to plot without a row of streams-* or int*.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BulkheadError, OSError) as error:
        say(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
