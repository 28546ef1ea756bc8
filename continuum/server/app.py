"""The routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from continuum.server.answers import Answer, refusal_for, refused
from continuum.server.completions import Completions, unknown_model
from continuum.server.metrics import Metrics
from continuum.server.proxy import Proxy
from continuum.server.requests import tenant_of
from continuum.server.settings import Settings
from continuum.session import Session
from continuum.wire.api import Refusal
from continuum.wire.chat import CHAT
from continuum.wire.registry import APIS


def create_app(session: Session, settings: Settings) -> Starlette:
    """An ASGI app. The session stays the caller's to close."""
    metrics, started_at = Metrics(session), int(time.time())
    proxy = Proxy(settings.upstream, settings) if settings.upstream else None
    completions = Completions(session, settings, proxy, metrics)
    card = {"object": "model", "created": started_at, "owned_by": "continuum"}

    async def models(request: Request) -> Response:
        tenant_of(request.headers, settings)
        name, cards = request.path_params.get("name"), [{"id": n, **card} for n in settings.models]
        if proxy and name not in settings.models:
            if isinstance(upstream := await proxy.models(request.headers), Answer):
                return _response(upstream)
            cards += upstream
        if name is None:
            return _json({"object": "list", "data": cards})
        if found := next((one for one in cards if one.get("id") == name), None):
            return _json(found)
        raise unknown_model(name, settings)

    def scrape(request: Request) -> Response:
        tenant_of(request.headers, settings)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(request: Request) -> Response:
        return _json({"status": "ok"})

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        if proxy:
            await proxy.client.aclose()

    paths = [path for api in APIS for path in (api.route, *api.other_routes)]
    routes = [
        *(Route(f"/v1{path}", completions, methods=["POST"]) for path in paths),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", scrape),
    ]
    handlers = dict.fromkeys((Refusal, HTTPException), _refuse)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        where = f"{request.method} {request.scope['path'][:80]!r}"
        error = Refusal(error.status_code, f"{error.detail}: {where}", headers=error.headers)
    return _response(refused(refusal_for(error), CHAT))


def _response(answer: Answer) -> Response:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in answer.headers}
    return Response(answer.body, answer.status, headers)


def _json(value: object) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")
