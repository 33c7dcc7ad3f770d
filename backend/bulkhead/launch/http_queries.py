"""What a launcher asks its own children over HTTP. A query that gets no answer gives None."""

import contextlib
import http.client
import json
from collections.abc import Mapping
from typing import Any

_TIMEOUT_S = 2.0


def ask(address: str, method: str, path: str, headers: Mapping[str, str]) -> tuple[int, bytes] | None:
    """The answer's status and body."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT_S)) as connection:
        try:
            connection.request(method, path, headers=dict(headers))
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return None


class HttpQueries:
    def __init__(self, http_address: str, metrics_address: str, headers: Mapping[str, str]) -> None:
        self._http_address, self._metrics_address, self._headers = http_address, metrics_address, headers

    def is_healthy(self, probe: str) -> bool:
        return self._ask(self._http_address, "GET", f"/v2/health/{probe}") is not None

    def has_metrics(self) -> bool:
        """Their port has a thread of its own, so it answers however busy the other is."""
        return self._ask(self._metrics_address, "GET", "/metrics") is not None

    def served_models(self) -> set[tuple[str, str]] | None:
        """The names and versions that take requests."""
        found = self._json("GET", "/v2/models/stats")
        return None if found is None else {(each["name"], each["version"]) for each in found["model_stats"]}

    def model_states(self) -> dict[tuple[str, str], str] | None:
        """READY, LOADING or UNLOADING, by name and version. For this Triton lists its repositories."""
        if (index := self._json("POST", "/v2/repository/index")) is None:
            return None
        present = (each for each in index if each.get("state", "UNAVAILABLE") != "UNAVAILABLE")
        return {(each["name"], each["version"]): each["state"] for each in present}

    def _json(self, method: str, path: str) -> Any:
        body = self._ask(self._http_address, method, path)
        return None if body is None else json.loads(body.decode(errors="replace"))

    def _ask(self, address: str, method: str, path: str) -> bytes | None:
        status, body = ask(address, method, path, self._headers) or (None, None)
        return body if status == 200 else None
