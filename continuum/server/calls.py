"""One request: admitted, read, answered, and dropped if its client leaves."""

from __future__ import annotations

import asyncio
import re
import time
from contextlib import aclosing

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from continuum.server.answers import JSON, Answer, error_body, refusal_for, refused
from continuum.server.credentials import tenant_of
from continuum.server.metrics import Metrics
from continuum.server.providers import PREFIX, provider_of, upstream_name
from continuum.server.proxy import Proxy
from continuum.server.requests import cache_options, parse_body, read_body
from continuum.server.served import COUNTING, Served, is_served
from continuum.server.settings import Settings
from continuum.server.upstreams import Upstream, own_path
from continuum.session import Session
from continuum.wire import registry
from continuum.wire.api import Api, Json, Refusal

CLIENT_LEFT = 499


class Route:
    """Where a request leads."""

    def __init__(self, request: Request, settings: Settings) -> None:
        self.upstream, path = Upstream.of(request, settings), own_path(request)
        self.provider = upstream_name(path, request.headers)
        self.path = re.sub(r"^\w+://[^/]*", "", self.upstream.url(path)) if self.upstream else path
        self.api = registry.find(self.path)
        self.errors = self.api or provider_of(self.provider).errors
        if self.api and not is_served(self.api, settings) and not self.upstream:
            self.api = None
        self.is_stored = request.method == "POST" and "content-encoding" not in request.headers

    @property
    def label(self) -> str:
        if self.api is None:
            return "other"
        return f"/v1{self.api.route}" if self.api.provider == "openai" else self.api.route


class Calls:
    """The ASGI app of the APIs. Starlette's own responses notice a disconnect only once they
    have begun, and a call spends most of its life before that."""

    def __init__(
        self, session: Session, settings: Settings, proxy: Proxy, metrics: Metrics
    ) -> None:
        self._session, self._settings = session, settings
        self._proxy, self._metrics = proxy, metrics
        self._num_admitted = 0
        self._served = Served(settings)
        metrics.in_flight.set_function(lambda: self._num_admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began = Request(scope, receive), time.perf_counter()
        route = Route(request, self._settings)
        answer: Answer | None = None
        try:
            tenant = tenant_of(request, self._settings)
            if self._num_admitted >= self._settings.max_requests:
                message = f"the server already has {self._num_admitted} requests"
                raise Refusal(429, message, code="queue_full", headers={"retry-after": "1"})
            self._num_admitted += 1
            try:
                answer = await self._until_client_leaves(request, route, tenant, send)
            finally:
                self._num_admitted -= 1
        except Refusal as refusal:
            await _start(answer := refused(refusal, route.errors), send)
        self._metrics.requests.labels(route.label, answer.status if answer else CLIENT_LEFT).inc()
        if answer and isinstance(answer.body, bytes):
            if tier := dict(answer.headers).get(b"x-continuum-tier"):
                self._metrics.seconds.labels(tier.decode()).observe(time.perf_counter() - began)
            # Last, so that a client that comes straight back finds its place free.
            await send({"type": "http.response.body", "body": answer.body})

    async def _until_client_leaves(
        self, request: Request, route: Route, tenant: str, send: Send
    ) -> Answer | None:
        """Sends all of the answer but the body that it returns. If that is no bytes, it broke."""
        try:
            content = await read_body(request, self._settings.max_body_bytes)
        except ClientDisconnect:
            return None
        work = asyncio.create_task(self._respond(request, route, tenant, content, send))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            work.cancel()
        await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    async def _respond(
        self, request: Request, route: Route, tenant: str, content: bytes, send: Send
    ) -> Answer:
        options = cache_options(request.headers, self._settings.ttl)
        if self._session.replays():  # no header of a client's may make it spend
            options.pop("cache", None)
        namespace = "/".join(filter(None, (self._session.cache_namespace(), tenant)))
        session = self._session.using(namespace, **options)
        api = route.api if route.is_stored else None
        found = api and api.match(route.path)
        body = parse_body(content, found.groupdict()) if found else {}
        if self._settings.prefetch and body.get("model") in self._settings.models:
            session = session.using(prefetch=True)
        try:
            if api:
                answer = await self._call(session, request, route, api, body, content)
            else:
                answer = await self._other(session, request, route, content)
        except Exception as error:
            raise refusal_for(error, body) from None
        if isinstance(answer.body, bytes):
            await _start(answer, send)
            return answer
        last, ending = b"", (api.framing.encode(api.last_event),) if api and api.last_event else ()
        async with aclosing(answer.body) as chunks:
            await _start(answer, send)
            try:
                async for chunk in chunks:
                    if chunk.endswith(ending):  # a client hangs up on reading it
                        last = chunk
                    else:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as error:
                refusal = refusal_for(error, body)
                kind = dict(answer.headers).get(b"content-type", b"").decode("latin-1")
                if not api or not api.is_stream(200, {"content-type": kind}):
                    return answer._replace(status=refusal.status)
                last = api.framing.encode(api.error_event(error_body(refusal, api)))
        return answer._replace(body=last)

    async def _call(
        self, session: Session, request: Request, route: Route, api: Api, body: Json, content: bytes
    ) -> Answer:
        if route.upstream and not self._is_ours(request, body):
            return await self._proxy.serve(session, route.upstream, api, request, content)
        return await self._serve(session, request, route, api, body)

    def _is_ours(self, request: Request, body: Json) -> bool:
        return not own_path(request).startswith(PREFIX) and body.get("model") in self._served.names

    async def _serve(
        self, session: Session, request: Request, route: Route, api: Api, body: Json
    ) -> Answer:
        if not self._served.names or (path := own_path(request)).startswith(PREFIX):
            raise _unknown_route(request, route)
        for name in ("model", api.prompt_field):
            if body.get(name) is None:
                raise Refusal(400, f"{name} is required", name)
        if not self._is_ours(request, body):
            raise self._unknown_model(body["model"])
        return await self._served.serve(session, api, path, body)

    async def _other(
        self, session: Session, request: Request, route: Route, content: bytes
    ) -> Answer:
        names, path = self._served.names, own_path(request)
        if names and route.is_stored and (api := COUNTING.get(path)):
            body = parse_body(content, {})
            if not route.upstream or self._is_ours(request, body):
                return await self._serve(session, request, route, api, body)
        listing = re.fullmatch(r"/v1/models(?:/(.+))?", path)
        is_ours = names and (route.provider == "openai" or not route.upstream)
        if listing and is_ours and request.method in ("GET", "HEAD"):
            return await self._models(session, request, route, listing[1])
        if route.upstream:
            return await self._proxy.relay(session, route.upstream, request, content)
        if route.api and names and request.method != "POST":
            raise Refusal(405, f"{route.label} takes only POST", headers={"allow": "POST"})
        raise _unknown_route(request, route)

    async def _models(
        self, session: Session, request: Request, route: Route, name: str | None
    ) -> Answer:
        cards = self._served.cards(route.provider)
        if route.upstream and name not in self._served.names and not session.replays():
            if isinstance(theirs := await self._proxy.models(route.upstream, request), Answer):
                return theirs
            cards = cards + theirs
        if name is None:
            page: Json = {"object": "list"}
            if route.provider == "anthropic":
                page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
            return Answer(200, [JSON], orjson.dumps(page | {"data": cards}))
        if found := next((one for one in cards if one.get("id") == name), None):
            return Answer(200, [JSON], orjson.dumps(found))
        raise self._unknown_model(name)

    def _unknown_model(self, name: str) -> Refusal:
        names = ", ".join(self._served.names)
        message = f"the model {name[:80]!r} is not served here; there are: {names}"
        return Refusal(404, message, "model", "model_not_found")


def _unknown_route(request: Request, route: Route) -> Refusal:
    where, name = f"{request.method} {request.scope['path'][:80]!r}", route.provider[:80]
    message = f"{where} is not served here, and there is no upstream for {name!r}"
    if route.path == "/v1/embeddings":
        message += "; name a model with --embedding-model"
    return Refusal(404, message)


async def _start(answer: Answer, send: Send) -> None:
    headers = list(answer.headers)
    if isinstance(answer.body, bytes):
        headers.append((b"content-length", b"%d" % len(answer.body)))
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
