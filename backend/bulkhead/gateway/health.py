"""The answer of `/health`, which leaves out a model that was unloaded on purpose."""

import hmac
import os
from collections.abc import Mapping

from fastapi import Request, Response

from bulkhead.client.cards import ModelCard
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.catalog import Catalog
from bulkhead.gateway.replies import json_response
from bulkhead.launch.access import KEY_HEADER, KEY_VARIABLE, is_loopback

UNLOAD_WITHIN_S = 60.0


class PlannedUnloads:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        """A plan ends when its model is seen serving after this time."""

    @property
    def models(self) -> list[str]:
        return list(self._deadlines)

    def add(self, model: str, now: float) -> None:
        self._deadlines[model] = now + UNLOAD_WITHIN_S

    def excuses(self, model: str, card: ModelCard, now: float) -> bool:
        """Note the model's state. True if it is gone as planned."""
        if model not in self._deadlines:
            return False
        if card.state == "unloaded":
            self._deadlines[model] = now
        elif card.is_serving and now >= self._deadlines[model]:
            del self._deadlines[model]
        return not card.is_serving


def check_operator(request: Request) -> None:
    """Whoever has the API key is a user, and should not be able to hide a failed model."""
    if key := os.environ.get(KEY_VARIABLE):
        if not hmac.compare_digest(request.headers.get(KEY_HEADER, "").encode(), key.encode()):
            raise ApiError(403, "forbidden", f"planning an unload needs ${KEY_VARIABLE} as {KEY_HEADER}")
    elif request.client is None or not is_loopback(request.client.host.removeprefix("::ffff:")):
        advice = f"call it on the gateway's host, or give the gateway ${KEY_VARIABLE}"
        raise ApiError(403, "forbidden", f"only an operator may plan an unload; {advice}")


def health_response(catalog: Catalog, models: Mapping[str, ModelCard]) -> Response:
    healthy = bool(models) and all(card.is_serving for card in models.values())
    body = {"healthy": healthy, "models": {model: card.state for model, card in models.items()}}
    replicas: dict[str, dict[str, str]] = {}
    for model in models:
        for address, state in catalog.replica_states(model).items():
            replicas.setdefault(address, {})[model] = state
    return json_response(
        body | ({"replicas": replicas} if len(replicas) > 1 else {}), 200 if healthy else 503
    )
