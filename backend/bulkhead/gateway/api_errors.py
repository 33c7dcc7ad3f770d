"""Errors in OpenAI's shape, with the status that tells a client whether to try again."""

import json
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.responses import Response

from bulkhead.client.failures import Failure, failure_of
from bulkhead.errors import BulkheadError, error_for

log = logging.getLogger("bulkhead")

_STATUSES = {
    "INVALID_ARG": 400,
    "UNSUPPORTED": 400,
    "NOT_FOUND": 404,
    "UNAVAILABLE": 503,
    "CANCELLED": 503,
    "DEADLINE_EXCEEDED": 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HARMFUL = re.compile(r"do not send it again|on board, so it is not sent again")
_STRUCTURED_OUTPUTS = re.compile(r"structured_outputs(\.\w+)?")
_TOO_LONG = re.compile(r"the prompt has (over )?([\d,]+) .*this model takes ([\d,]*\d)(, the answer)?")

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    def details(self) -> dict[str, str | None]:
        kind = "server" if self.status >= 500 else "rate_limit" if self.status == 429 else "invalid_request"
        return {"message": self.message, "type": f"{kind}_error", "param": self.param, "code": self.code}

    def body(self) -> bytes:
        return json.dumps({"error": self.details()}).encode()

    def response(self, body: bytes | None = None) -> Response:
        """`body` is the error in another API's shape."""
        headers = _HEADERS.get(self.status)
        if self.status >= 500 and _HARMFUL.search(self.message):
            # OpenAI's and Anthropic's clients would send it twice more, perhaps to other replicas.
            headers = {"X-Should-Retry": "false"}
        return Response(body or self.body(), self.status, headers, "application/json")

    def event(self) -> bytes:
        """For a stream whose status line has already been sent."""
        return b"data: " + self.body() + b"\n\n"


def api_error_for(error: BaseException) -> ApiError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, BulkheadError):
        # Without the error's own text, which may quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed in the gateway with %s:\n%s", type(error).__name__, where)
        return ApiError(500, "internal", f"the gateway failed with {type(error).__name__}; see its log")
    reason, failure = error.reason, failure_of(error)
    if failure is Failure.QUEUE_FULL:
        return ApiError(429, "rate_limit_exceeded", reason)
    if too_long := _TOO_LONG.match(reason):
        return ApiError(400, CONTEXT_LENGTH_EXCEEDED, f"{reason} ({_overflow_words(too_long)})")
    if failure in (Failure.UNLOADED, Failure.STUB_DEAD):
        return ApiError(503, "unavailable", f"the model is not running: {reason}")
    return ApiError(_STATUSES.get(error.code, 500), error.code.lower(), reason)


def _overflow_words(too_long: re.Match[str]) -> str:
    """LangChain and LiteLLM know by these words to shorten a chat, and Claude Code reads by how much."""
    over, count, length, needs_answer = too_long.groups()
    count, length = (int(each.replace(",", "")) for each in (count, length))
    return f"prompt is too long: {count + bool(over)} tokens > {length - bool(needs_answer)} maximum"


@contextmanager
def prefix_batch_index(key: str, index: int, total: int) -> Iterator[None]:
    """Put `key[index]` before an error about one entry of a batch, but not one that all entries share."""
    try:
        yield
    except BulkheadError as error:
        if total == 1 or not (error.reason.startswith("the prompt") or error.code == "INTERNAL"):
            raise
        api_error, entry = api_error_for(error), f"{key}[{index}]"
        raise ApiError(api_error.status, api_error.code, f"{entry}: {api_error.message}", entry) from error


@contextmanager
def rename_structured_outputs(source: str | None) -> Iterator[None]:
    """Make errors about `structured_outputs` name `source`, the key that the gateway built it from."""
    try:
        yield
    except BulkheadError as error:
        if source and (key := _STRUCTURED_OUTPUTS.match(error.reason)):
            raise error_for(error.code, source + error.reason[key.end() :]) from error
        raise
