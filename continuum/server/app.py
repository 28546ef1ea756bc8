"""The routes."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from continuum.server.answers import refusal_for, refused
from continuum.server.calls import Calls
from continuum.server.credentials import tenant_of
from continuum.server.metrics import Metrics
from continuum.server.proxy import Proxy
from continuum.server.settings import Settings
from continuum.session import Session
from continuum.wire.api import Refusal
from continuum.wire.chat import CHAT

_EXPOSED = (
    *("x-continuum-tier", "x-continuum-tokens-saved", "x-continuum-step"),
    *("retry-after", "retry-after-ms", "x-should-retry", "x-request-id", "request-id"),
)


def create_app(session: Session, settings: Settings) -> Starlette:
    """An ASGI app. The session stays the caller's to close."""
    metrics = Metrics(session)
    proxy = Proxy(settings, session.replays())

    def scrape(request: Request) -> Response:
        tenant_of(request, settings)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await proxy.client.aclose()

    routes = [
        Route("/health", health),
        Route("/metrics", scrape),
        Route("/{path:path}", Calls(session, settings, proxy, metrics)),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=_EXPOSED,
    )
    return Starlette(
        routes=routes,
        middleware=[cors] if settings.cors_origins else [],
        exception_handlers=dict.fromkeys((Refusal, HTTPException), _refuse),
        lifespan=lifespan,
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    answer = refused(refusal_for(error), CHAT)
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in answer.headers}
    return Response(answer.body, answer.status, headers)
