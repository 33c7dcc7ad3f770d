"""Errors in Anthropic's shape."""

import json

from starlette.responses import Response

from bulkhead.gateway.api_errors import ApiError

PATH = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_response(path: str, error: ApiError) -> Response:
    """In the shape of the API that `path` belongs to."""
    return error.response(_body(error) if path.startswith(PATH) else None)


def error_event(error: ApiError) -> bytes:
    return b"event: error\ndata: %b\n\n" % _body(error)


def _body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return json.dumps({"type": "error", "error": {"type": kind, "message": error.message}}).encode()
