"""Where the gateway sends its spans."""

import importlib.util
from contextlib import suppress
from urllib.parse import urlsplit

from bulkhead.errors import InvalidArgument, Unsupported

FLAG = "--otlp-traces-endpoint"


def check_endpoint(url: str) -> str:
    """The whole URL. It may hold a secret, so an error does not quote it."""
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            _check_installed()
            return parts._replace(path=parts.path.rstrip("/") or "/v1/traces").geturl()
    raise InvalidArgument(
        f"{FLAG} must be the URL of a collector's OTLP/HTTP port, such as http://127.0.0.1:4318"
    )


def _check_installed() -> None:
    with suppress(ModuleNotFoundError):
        if all(
            map(importlib.util.find_spec, ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"))
        ):
            return
    raise Unsupported(f"{FLAG} needs OpenTelemetry; run: pip install 'triton-bulkhead[otel]'")
