"""`bulkhead bench`: the table on stdout, a line as each load is done."""

import argparse
import asyncio
import math
import os
import random
import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from bulkhead import values
from bulkhead.bench import table
from bulkhead.bench.load_generator import LoadGenerator
from bulkhead.bench.result import LoadResult
from bulkhead.bench.target import BenchRequest, Target, random_requests
from bulkhead.cli.addresses import MODEL_NAME, add_address, address, servers
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import printable, say
from bulkhead.errors import InvalidArgument

_MAX_TOKENS = 20_000_000
"""Of one load, whose prompts and responses all stay in memory until it ends."""
_PLOTS = (".png", ".svg", ".pdf")
_RATE_S = 30


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    # What can fail at once should do so before a long run.
    target = _target(options)
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InvalidArgument(f"cannot write {path}; name a file in a folder that exists")
    if options.plot:
        from bulkhead.bench.plot import plot
    with suppress(OSError, ValueError):
        # Over HTTP each open request has a socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    points = asyncio.run(_sweep(target, options))
    if options.json:
        keys = ("address", "protocol", "model", "prompt_tokens", "answer_tokens", "vocab_size", "seed")
        report = {key: getattr(options, key) for key in keys} | {"points": points}
        options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if options.plot:
        title = f"{options.prompt_tokens:,} tokens in, {options.answer_tokens:,} out"
        plot({options.address: points}, title, options.plot)
    return 1 if any(point.failed for point in points) else 0


async def _sweep(target: Target, options: argparse.Namespace) -> list[LoadResult]:
    rng, driver, points = random.Random(options.seed), LoadGenerator(target, options.timeout), []

    def requests(count: int, answer_tokens: int = options.answer_tokens) -> list[BenchRequest]:
        return random_requests(rng, count, options.prompt_tokens, answer_tokens, options.vocab_size)

    async with target.connect():
        for request in requests(len(options.servers) or 1, min(options.answer_tokens, 4)):
            await driver.warm_up(request)
        print(table.HEADER, flush=True)
        for load, count in options.loads:
            if options.rate:
                point = await driver.run_at_rate(requests(count), load, rng)
            else:
                point = await driver.run_concurrent(requests(count), load)
            points.append(point)
            print(printable(table.line(point)), flush=True)
            if point.first_error:
                say(f"{point.failed:,} failed, the first with {' '.join(point.first_error.split())}")
    return points


def _target(options: argparse.Namespace) -> Target:
    if options.address and options.servers:
        raise InvalidArgument("give either ADDRESS or --server")
    replicas = [options.address] if options.address else servers(options)
    if not options.address and options.protocol in ("openai", "llama"):
        if options.openai_port is None:
            raise InvalidArgument(f"--protocol {options.protocol} needs a URL, or --openai-port")
        replicas = [address(options, "openai")]
    options.address = ", ".join(replicas)
    is_url = options.address.startswith(("http://", "https://"))
    options.protocol = options.protocol or ("openai" if is_url else "grpc")
    if options.protocol == "grpc":
        if "://" in options.address:
            raise values.wrong("a gRPC address", "HOST:PORT", options.address)
        from bulkhead.bench.grpc_target import GrpcTarget

        return GrpcTarget(replicas, options.model)

    from bulkhead.bench.http_targets import LlamaTarget, OpenAiTarget

    url = options.address if "://" in options.address else f"http://{options.address}"
    key = options.key_variable and os.environ.get(options.key_variable)
    if options.key_variable and not key:
        raise InvalidArgument(f"--key-variable names {options.key_variable}, which is not set")
    return LlamaTarget(url, key) if options.protocol == "llama" else OpenAiTarget(url, options.model, key)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("bench", usage="%(prog)s [ADDRESS] [--streams N,... | --rate R,...] [options]")

    def add(
        group: Any, flag: str, name: str, read: Callable[[str, Any], Any], line: str, default: Any
    ) -> None:
        def checked(text: str) -> Any:
            try:
                return read("it", text)
            except InvalidArgument as error:
                raise argparse.ArgumentTypeError(error.reason) from None

        line += "" if default is None else " (default: %(default)s)"
        group.add_argument(flag, metavar=name, type=checked, default=default, help=line)

    def listed(read: values.Reader) -> values.Reader:
        return lambda _, text: [read("each entry", entry) for entry in text.split(",")]

    line = "HOST:PORT of Triton's gRPC service, or the URL of another server (default: by the flags)"
    parser.add_argument("address", metavar="ADDRESS", nargs="?", help=line)
    line = "llama is llama-server's own (default: openai for a URL, else grpc)"
    parser.add_argument("--protocol", choices=("grpc", "openai", "llama"), help=line)
    parser.add_argument(
        "--model", "--name", default=MODEL_NAME, help="the model's name on the server (default: %(default)s)"
    )
    parser.add_argument("--key-variable", metavar="NAME", help="the environment variable with the API key")
    count, loads = values.integer(1, 1_000_000), parser.add_mutually_exclusive_group()
    add(loads, "--streams", "N,...", listed(count), "requests kept open at once", "1,8,32")
    add(loads, "--rate", "R,...", listed(values.number(0.001, 100_000)), "Poisson arrivals a second", None)
    line = f"for each load (default: 2 a stream and at least 4, or {_RATE_S} s of arrivals)"
    add(parser, "--requests", "N", count, line, None)
    add(parser, "--prompt-tokens", "N", count, "in each prompt", 128)
    add(parser, "--answer-tokens", "N", count, "in each answer", 128)
    add(parser, "--vocab-size", "N", values.integer(2), "prompts are random ids below this", 30_000)
    line = "of prompts and arrivals (default: a new one, so that no prompt is in the server's cache)"
    add(parser, "--seed", "N", values.integer(0, values.INT64_MAX), line, None)
    add(parser, "--timeout", "S", values.number(0, 86_400, above=True), "seconds for one request", 600.0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there")
    line = f"draw latency against throughput ({', '.join(_PLOTS)})"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=line)
    add_address(parser)
    options = parser.parse(arguments)

    if options.seed is None:
        options.seed = random.randrange(1 << 32)
    if options.plot and options.plot.suffix.lower() not in _PLOTS:
        parser.error(f"--plot must end in one of {', '.join(_PLOTS)}")
    if options.rate:
        options.loads = [(rate, options.requests or math.ceil(rate * _RATE_S)) for rate in options.rate]
    else:
        options.loads = [(streams, options.requests or max(2 * streams, 4)) for streams in options.streams]
        if any(requests < streams for streams, requests in options.loads):
            parser.error(f"--requests must be at least {max(options.streams):,}, to fill every stream")
    tokens = max(requests for _, requests in options.loads) * (options.prompt_tokens + options.answer_tokens)
    if tokens > _MAX_TOKENS:
        parser.error(
            f"one load would hold {tokens:,} tokens and the limit is {_MAX_TOKENS:,}; lower --requests"
        )
    return options
