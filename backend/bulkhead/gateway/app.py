"""The routes. They run behind `Middleware`, which reads the body and turns errors into responses."""

import time
from collections.abc import Collection

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from bulkhead.client import AsyncClient
from bulkhead.client.cards import ModelCard
from bulkhead.errors import Unavailable
from bulkhead.gateway.anthropic import models as anthropic_models
from bulkhead.gateway.anthropic import route as messages
from bulkhead.gateway.anthropic.errors import error_response
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.catalog import Catalog, ServedModel
from bulkhead.gateway.fields import Body, NoOpValues, read_body
from bulkhead.gateway.health import PlannedUnloads, check_operator, health_response
from bulkhead.gateway.incoming import Incoming
from bulkhead.gateway.middleware import OpenRequest
from bulkhead.gateway.offload import offload
from bulkhead.gateway.openai import chat, completions, embeddings, tokens
from bulkhead.gateway.pooling import classify, scores
from bulkhead.gateway.replies import json_response
from bulkhead.gateway.responses import route as responses
from bulkhead.values import show


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Without the outermost layer, which would answer 500 before an error reached `Middleware`."""
        stack = super().build_middleware_stack()
        return stack.app if isinstance(stack, ServerErrorMiddleware) else stack


def make_app(client: AsyncClient, catalog: Catalog, planned: PlannedUnloads | None = None) -> FastAPI:
    unloads = planned or PlannedUnloads()
    app = _App(openapi_url=None, redirect_slashes=False)
    started = int(time.time())

    async def read_request(
        request: Request, keys: Collection[str], no_ops: NoOpValues, model: str | None = None
    ) -> tuple[ServedModel, Body, int]:
        open_request: OpenRequest = request.scope["open_request"]
        size = len(open_request.body)
        body = await offload(size, lambda: read_body(bytes(open_request.body), keys, no_ops, model))
        return await catalog.find(body["model"]), body, size

    async def read_incoming(
        request: Request, keys: Collection[str], no_ops: NoOpValues, model: str | None = None
    ) -> Incoming:
        target, body, size = await read_request(request, keys, no_ops, model)
        return Incoming(client, target, await catalog.card_for_request(target.model), body, size)

    async def only_model() -> str | None:
        """vLLM's own routes need no `model`."""
        names = await catalog.names()
        return names[0] if len(names) == 1 else None

    def model_object(target: ServedModel, card: ModelCard) -> Body:
        return {
            "id": target.id,
            "object": "model",
            "created": started,
            "owned_by": "bulkhead",
            "parent": None if target.adapter is None else target.model,
            "max_model_len": card.max_model_len,
            "tasks": card.tasks
            if target.adapter is None
            else [task for task in card.tasks if task == "generate"],
            "input_modalities": ["text", "image"] if card.max_images else ["text"],
        }

    @app.post("/v1/completions")
    async def post_completion(request: Request) -> Response:
        return await completions.complete(
            await read_incoming(request, completions.KEYS, completions.NO_OP_VALUES)
        )

    @app.post("/v1/chat/completions")
    async def post_chat(request: Request) -> Response:
        return await chat.chat(await read_incoming(request, chat.KEYS, chat.NO_OP_VALUES))

    @app.post("/v1/responses")
    async def post_response(request: Request) -> Response:
        incoming = await read_incoming(request, responses.KEYS, responses.NO_OP_VALUES)
        return await responses.respond(incoming, request.headers)

    @app.post("/v1/messages")
    async def post_message(request: Request) -> Response:
        return await messages.create_message(
            await read_incoming(request, messages.KEYS, messages.NO_OP_VALUES)
        )

    @app.post("/v1/messages/count_tokens")
    async def post_count_tokens(request: Request) -> Response:
        return await messages.count_tokens(await read_incoming(request, messages.KEYS, messages.NO_OP_VALUES))

    @app.post("/tokenize")
    async def post_tokenize(request: Request) -> Response:
        return await tokens.tokenize(
            await read_incoming(request, tokens.TOKENIZE_KEYS, {}, await only_model())
        )

    @app.post("/detokenize")
    async def post_detokenize(request: Request) -> Response:
        return await tokens.detokenize(
            await read_incoming(request, tokens.DETOKENIZE_KEYS, {}, await only_model())
        )

    @app.post("/v1/embeddings")
    async def post_embeddings(request: Request) -> Response:
        return await embeddings.embed(await read_incoming(request, embeddings.KEYS, embeddings.NO_OP_VALUES))

    @app.post("/rerank")
    @app.post("/v2/rerank")
    @app.post("/v1/rerank")
    async def post_rerank(request: Request) -> Response:
        return await scores.rerank(
            await read_incoming(request, scores.RERANK_KEYS, scores.NO_OP_VALUES, await only_model())
        )

    @app.post("/score")
    @app.post("/v1/score")
    async def post_score(request: Request) -> Response:
        return await scores.score(
            await read_incoming(request, scores.SCORE_KEYS, scores.NO_OP_VALUES, await only_model())
        )

    @app.post("/classify")
    async def post_classify(request: Request) -> Response:
        return await classify.classify(
            await read_incoming(request, classify.KEYS, classify.NO_OP_VALUES, await only_model())
        )

    @app.get("/v1/models")
    async def get_models(request: Request) -> Response:
        models = await catalog.describe_all()
        if models and all(card.state == "unreachable" for card in models.values()):
            raise Unavailable(next(iter(models.values())).reason)
        data = [
            model_object(ServedModel(model, adapter), card)
            for model, card in models.items()
            if card.is_serving
            for adapter in (None, *card.adapters)
        ]
        if anthropic_models.HEADER in request.headers:
            return json_response(anthropic_models.as_page(data))
        return json_response({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        target = await catalog.find(name)
        entry = model_object(target, await catalog.describe_serving(target.model))
        return json_response(
            anthropic_models.as_model(entry) if anthropic_models.HEADER in request.headers else entry
        )

    @app.delete("/v1/models/{name:path}")
    async def plan_unload(request: Request, name: str) -> Response:
        check_operator(request)
        if (await catalog.find(name)).adapter:
            raise ApiError(400, "invalid_arg", f"{show(name)} is an adapter, and /health counts only models")
        unloads.add(name, time.monotonic())
        return json_response({"id": name, "object": "model", "deleted": False, "unload_planned": True})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> Response:
        models, now = await catalog.describe_all(), time.monotonic()
        counted = {name: card for name, card in models.items() if not unloads.excuses(name, card, now)}
        return health_response(catalog, counted)

    @app.api_route("/health/{model}", methods=["GET", "HEAD"])
    async def get_model_health(model: str) -> Response:
        known = model in await catalog.names()
        card = await catalog.describe(model) if known else ModelCard("unloaded")
        return health_response(catalog, {model: card})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        routes = ", ".join(
            each.path for each in app.routes if isinstance(each, Route) and "{" not in each.path
        )
        reason = f"there is no {request.method} {show(path)}; the routes are {routes}"
        response = error_response(path, ApiError(error.status_code, "no_route", reason))
        response.headers.update(error.headers or {})
        return response

    return app
