"""One completion request: admitted, read, answered, and dropped if its client leaves."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from continuum.server import served
from continuum.server.answers import Answer, error_body, refusal_for, refused
from continuum.server.metrics import Metrics
from continuum.server.proxy import Proxy
from continuum.server.requests import cache_options, parse_body, read_body, tenant_of
from continuum.server.settings import Settings
from continuum.session import Session
from continuum.wire import registry
from continuum.wire.api import Api, Refusal

CLIENT_LEFT = 499


class Completions:
    """The ASGI app of the APIs. Starlette's own responses notice a disconnect only once they
    have begun, and a call spends most of its life before that."""

    def __init__(
        self, session: Session, settings: Settings, proxy: Proxy | None, metrics: Metrics
    ) -> None:
        self._session, self._settings = session, settings
        self._proxy, self._metrics = proxy, metrics
        self._num_admitted = 0
        metrics.in_flight.set_function(lambda: self._num_admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began = Request(scope, receive), time.perf_counter()
        api = registry.find(scope["path"])
        assert api
        answer: Answer | None = None
        try:
            tenant = tenant_of(request.headers, self._settings)
            if self._num_admitted >= self._settings.max_requests:
                message = f"the server already has {self._num_admitted} requests"
                raise Refusal(429, message, code="queue_full", headers={"retry-after": "1"})
            self._num_admitted += 1
            try:
                answer = await self._until_client_leaves(request, api, tenant, send)
            finally:
                self._num_admitted -= 1
        except Refusal as refusal:
            await _start(answer := refused(refusal, api), send)
        status = answer.status if answer else CLIENT_LEFT
        self._metrics.requests.labels(f"/v1{api.route}", status).inc()
        if answer:
            if tier := dict(answer.headers).get(b"x-continuum-tier"):
                self._metrics.seconds.labels(tier.decode()).observe(time.perf_counter() - began)
            # Last, so that a client that comes straight back finds its place free.
            await send({"type": "http.response.body", "body": answer.body})

    async def _until_client_leaves(
        self, request: Request, api: Api, tenant: str, send: Send
    ) -> Answer | None:
        """Sends all of the answer but the body that it returns."""
        try:
            content = await read_body(request, self._settings.max_body_bytes)
        except ClientDisconnect:
            return None
        work = asyncio.create_task(self._respond(request, api, tenant, content, send))
        leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            work.cancel()
        await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    async def _respond(
        self, request: Request, api: Api, tenant: str, content: bytes, send: Send
    ) -> Answer:
        body = parse_body(content, api.prompt_field, request.path_params)
        options = cache_options(request.headers, self._settings.ttl)
        namespace = "/".join(filter(None, (self._session.cache_namespace(), tenant)))
        session = self._session.using(namespace, **options)
        try:
            if model := self._settings.models.get(body["model"]):
                answer = await served.serve(session, model, api, request.scope["path"], body)
            elif self._proxy:
                answer = await self._proxy.serve(session, api, request, content)
            else:
                raise unknown_model(body["model"], self._settings)
        except Exception as error:
            raise refusal_for(error, body) from None
        if isinstance(answer.body, bytes):
            await _start(answer, send)
            return answer
        last, ending = b"", (api.framing.encode(api.last_event),) if api.last_event else ()
        async with aclosing(answer.body) as chunks:
            await _start(answer, send)
            try:
                async for chunk in chunks:
                    if chunk.endswith(ending):  # a client hangs up on reading it
                        last = chunk
                    else:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as error:
                last = api.framing.encode(error_body(refusal_for(error, body), api))
        return answer._replace(body=last)


def unknown_model(name: str, settings: Settings) -> Refusal:
    message = f"the model {name[:80]!r} is not served here; there are: {', '.join(settings.models)}"
    return Refusal(404, message, "model", "model_not_found")


async def _start(answer: Answer, send: Send) -> None:
    headers = list(answer.headers)
    if isinstance(answer.body, bytes):
        headers.append((b"content-length", b"%d" % len(answer.body)))
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
