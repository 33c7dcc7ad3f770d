"""`bulkhead chat`: a streamed conversation with a running server."""

import contextlib
import io
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from bulkhead.cli.addresses import MODEL_NAME, MODEL_NAME_HELP, add_address, servers
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import one_line, say, show
from bulkhead.client import Client, Request
from bulkhead.errors import BulkheadError, NotFound, Unavailable
from bulkhead.prompts import Chat
from bulkhead.sampling_params import SamplingParams

_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves."
_SAMPLING = ("max_tokens", "temperature", "lora_name")


def main(arguments: list[str]) -> None:
    parser = Parser("chat", epilog=f"Each line is a message. {_KEYS}")
    parser.add_argument("--name", default=MODEL_NAME, help=MODEL_NAME_HELP)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--max-tokens", default="1024", metavar="N", help="for each answer; default: %(default)s"
    )
    parser.add_argument("--temperature", default="0.7", metavar="T", help="0 is greedy; default: %(default)s")
    parser.add_argument("--lora-name", metavar="NAME", help="an adapter of the model")
    add_address(parser)
    options = parser.parse(arguments)
    sampling = {key: value for key in _SAMPLING if (value := getattr(options, key)) is not None}
    SamplingParams.from_mapping(sampling)

    opening = [{"role": "system", "content": options.system}] if options.system else []
    history, interactive = opening, sys.stdin.isatty()
    with Client(servers(options), options.name) as client:
        if interactive:
            say(f"{options.name} at {client.address}. {_KEYS}")
        for line in _lines(interactive):
            if line == "/exit":
                return
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _answer(client, asked, sampling, interactive)
                history = [*asked, {"role": "assistant", "content": answer}]
            except BulkheadError as error:
                reason = one_line(error.reason) + _advice(error, len(history) > len(opening))
                if not interactive:
                    raise type(error)(reason) from None
                say(reason)


def _lines(interactive: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if interactive:
        with contextlib.suppress(ImportError):
            import_module("readline")
    while True:
        try:
            if line := input("> " if interactive else "").strip():
                yield line
        except EOFError:
            if interactive:
                show()
            return


def _answer(
    client: Client, messages: list[dict[str, str]], sampling: dict[str, Any], interactive: bool
) -> str:
    call, shown = client.submit(Request(Chat(messages), sampling)), ""
    try:
        for chunk in call:
            shown += chunk.text
            show(chunk.text, end="")
    except KeyboardInterrupt:
        if not interactive:
            raise
    finally:
        call.cancel()
        if shown or not call.error:
            show()
    if interactive and call.answer.finish_reason == "length":
        say("(cut off by --max-tokens or the model's length)")
    return shown


def _advice(error: BulkheadError, has_history: bool) -> str:
    if isinstance(error, NotFound) and "unknown model" in error.reason:
        return "; bulkhead status lists the models, and --name picks one"
    if isinstance(error, Unavailable) and "failed to connect" in error.reason:
        return "; start bulkhead serve, or check --host and --grpc-port"
    if has_history and "this model takes" in error.reason:
        return " (/clear forgets the conversation)"
    return ""
