"""The user that every scenario builds on: it streams over gRPC, and reports what it saw to Locust."""

import argparse
import random
from dataclasses import dataclass
from typing import Any, ClassVar

import gevent
from grpc.experimental.gevent import init_gevent
from latency_limits import BETWEEN_TOKENS, FIRST_TOKEN, LONGEST_PAUSE, Limits
from locust import User, events
from locust.env import Environment
from locust.exception import StopUser

from bulkhead.client import Answer, Call, Client, Request
from bulkhead.errors import Unavailable
from bulkhead.prompts import Prompt

# Without this, a wait in gRPC's core would hold up every greenlet.
init_gevent()


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="llm", help="the model's name under Triton")
    add("--prompt-tokens", type=int, default=128, help="in a prompt of random ids")
    add("--answer-tokens", type=int, default=128, help="in an answer")
    add("--vocab-size", type=int, default=30_000, help="random ids are below this")
    add("--requests", type=int, default=0, help="end a headless run after so many, for each process")
    add("--request-timeout", type=float, default=600.0, help="seconds")


@dataclass
class _Count:
    started: int = 0
    ended: int = 0


_count = _Count()
_clients: dict[str, Client] = {}
"""By address. Each channel takes one of gevent's few native threads, so users share it."""


@events.test_start.add_listener
def _begin(**_: Any) -> None:
    _count.started = _count.ended = 0


@events.quitting.add_listener
def _close_clients(**_: Any) -> None:
    while _clients:
        _clients.popitem()[1].close()


def finish(environment: Environment) -> None:
    """End a headless run. Under the web page only the users stop, so that the figures can be read."""
    runner, options = environment.runner, environment.parsed_options
    if runner and options:
        gevent.spawn(runner.quit if options.headless else runner.stop)


class StreamingUser(User):
    abstract = True
    host = "127.0.0.1:8001"
    limits: ClassVar[dict[str, Limits]] = {}
    """By the kind of request."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        assert environment.parsed_options
        self.options = environment.parsed_options
        address = self.host.rpartition("://")[2].rstrip("/")
        if address not in _clients:
            _clients[address] = Client(address, timeout_s=self.options.request_timeout, resume=False)
        self._client = _clients[address]

    def random_prompt(self, tokens: int | None = None) -> list[int]:
        size = self.options.vocab_size
        return random.choices(range(size // 100, size), k=tokens or self.options.prompt_tokens)

    def ask(
        self, kind: str, prompt: Prompt, *, tokens: int | None = None, leave_after: int | None = None
    ) -> None:
        """Stream one answer, or with `leave_after` cancel it once so many tokens have come."""
        if 0 < self.options.requests <= _count.started:
            raise StopUser
        _count.started += 1
        tokens = tokens or self.options.answer_tokens
        sampling = {"max_tokens": tokens, "temperature": 0.7, "ignore_eos": True}
        call = self._client.submit(Request(prompt, sampling, model=self.options.model))
        try:
            self._follow(kind, call, tokens, leave_after)
        finally:
            call.cancel()
        _count.ended += 1
        if _count.ended == self.options.requests:
            finish(self.environment)

    def _follow(self, kind: str, call: Call, tokens: int, leave_after: int | None) -> None:
        answer = call.answer
        if leave_after:
            call.wait_for_tokens(leave_after)
        error = call.error if leave_after else call.wait()
        if not error and not leave_after and answer.num_tokens != tokens:
            error = Unavailable(f"the answer has {answer.num_tokens} tokens, not {tokens}")
        if error:
            self.report(kind, "answer", None, error)
            # A server that refuses at once would otherwise be asked without a break.
            gevent.sleep(0.1)
            return
        self.report(kind, FIRST_TOKEN, 1000 * answer.first_token_s)
        if not leave_after:
            self._report_stream(kind, answer)

    def _report_stream(self, kind: str, answer: Answer) -> None:
        chunks = answer.chunks
        seconds = chunks[-1].time - answer.time
        self.report(kind, "answer", 1000 * seconds)
        self.report(kind, "tokens a second", answer.num_tokens / seconds)
        # Responses may be merged, so tokens are counted and not responses.
        if later := answer.num_tokens - chunks[0].num_tokens:
            self.report(kind, BETWEEN_TOKENS, 1000 * (chunks[-1].time - chunks[0].time) / later)
            self.report(kind, LONGEST_PAUSE, 1000 * answer.longest_pause_s)

    def report(self, kind: str, name: str, value: float | None, error: Exception | None = None) -> None:
        self.environment.events.request.fire(
            request_type=kind, name=name, response_time=value, response_length=0, exception=error, context={}
        )
