"""Where each HTTP library sends a request, and what stands there while a hook is in force.

Each function takes the hook, the method that it stands in for, and that method's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from continuum.ambient import announce
from continuum.integrations.hook.traffic import Body, Head, Hook

if TYPE_CHECKING:
    from continuum.wire.api import Api

Method = Callable[..., Any]
_OWN_APPS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
"""They call the program's own server, whose model calls are hooked in their turn."""


def _api_of(hook: Hook, head: Head, body: Body) -> Api | None:
    """With the hook's session ready. None for a request that is to be sent as it is."""
    with _survived(hook):
        if (api := hook.api_of(head, body)) and hook.session:
            return api
    hook.guard(head, body)
    return None


@contextmanager
def _survived(hook: Hook) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from continuum.errors import describe
        from continuum.wrap.errors import not_replayable, warn_once

        if hook.is_replay:
            raise not_replayable("the call", describe(error)) from error
        warn_once(hook, f"this Python cannot run Continuum ({describe(error)}); calls go through")


def _in_memory(body: object) -> bytes | None:
    if isinstance(body, bytes | bytearray):
        return bytes(body)
    return body.encode(errors="replace") if isinstance(body, str) else None


def _texts(headers: Any) -> dict[str, str]:
    def text(value: object) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    return {text(name).lower(): text(value) for name, value in dict(headers or ()).items()}


class _Transport:
    """Around whichever transport an httpx client has picked: its own, a mounted or a custom one."""

    def __init__(self, hook: Hook, inner: Any) -> None:
        self._hook, self._inner = hook, inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _api_of(self, request: Any) -> Api | None:
        head = Head(request.method, str(request.url), request.headers)
        return _api_of(self._hook, head, lambda: getattr(request, "_content", None))

    def handle_request(self, request: Any) -> Any:
        try:
            api = self._api_of(request)
        except Exception as error:
            return _refusal(request, error)
        if api is None:
            return self._inner.handle_request(request)
        from continuum.wrap.transports import handle

        return handle(self._hook.session, api, request, self._inner.handle_request)

    async def handle_async_request(self, request: Any) -> Any:
        try:
            api = self._api_of(request)
        except Exception as error:
            return _refusal(request, error)
        if api is None:
            return await self._inner.handle_async_request(request)
        from continuum.wrap.transports import ahandle

        return await ahandle(self._hook.session, api, request, self._inner.handle_async_request)


def _refusal(request: Any, error: Exception) -> Any:
    from continuum.wrap.transports import refusal

    return refusal(request, error)


def _httpx(hook: Hook, pick: Method, client: Any, url: Any) -> Any:
    transport = pick(client, url)
    kind = type(transport)
    if kind.__name__ in _OWN_APPS or kind.__module__ == "continuum.wrap.transports":
        return transport
    return _Transport(hook, transport)


def _botocore(hook: Hook, send: Method, endpoint: Any, request: Any) -> Any:
    """It follows the `before-send` event, whose handlers each client copies when it is made."""
    if not endpoint._endpoint_prefix.startswith(("bedrock", "runtime.sagemaker")):
        return send(endpoint, request)
    head = Head(request.method, request.url, _texts(request.headers), is_providers=True)
    if (api := _api_of(hook, head, lambda: None)) is None:
        return send(endpoint, request)
    from continuum.wrap.responding import ModelCall, respond
    from continuum.wrap.urllib3_channels import BotocoreChannel

    if hasattr(body := request.body, "seek"):  # a file, which botocore too reads to sign it
        start, body = body.tell(), body.read()
        request.body.seek(start)
    call = ModelCall(api, head.url, head.headers, _in_memory(body) or b"")
    return respond(hook.session, call, BotocoreChannel(request, lambda one: send(endpoint, one)))


def _requests(hook: Hook, send: Method, adapter: Any, request: Any, *more: Any, **rest: Any) -> Any:
    head = Head(request.method, request.url, _texts(request.headers))
    content = _in_memory(request.body)
    if content is None:
        _not_reused(hook, "a streamed body", head, lambda: None)
    if content is None or (api := _api_of(hook, head, lambda: content)) is None:
        return send(adapter, request, *more, **rest)
    from continuum.wrap.responding import ModelCall, respond
    from continuum.wrap.urllib3_channels import RequestsChannel

    call = ModelCall(api, head.url, head.headers, content)
    channel = RequestsChannel(request, lambda one: send(adapter, one, *more, **rest), adapter)
    return respond(hook.session, call, channel)


def _lm15(hook: Hook, send: Method, transport: Any, request: Any) -> Any:
    head = Head(request.method, request.url, _texts(request.headers))
    if (api := _api_of(hook, head, lambda: request.body)) is None:
        return send(transport, request)
    from continuum.wrap.lm15_channels import Lm15Channel
    from continuum.wrap.responding import ModelCall, respond

    call = ModelCall(api, head.url, head.headers, request.body)
    return respond(hook.session, call, Lm15Channel(request, lambda one: send(transport, one)))


async def _async_lm15(hook: Hook, send: Method, transport: Any, request: Any) -> Any:
    head = Head(request.method, request.url, _texts(request.headers))
    if (api := _api_of(hook, head, lambda: request.body)) is None:
        return await send(transport, request)
    from continuum.wrap.lm15_channels import AsyncLm15Channel
    from continuum.wrap.responding import ModelCall, arespond

    call = ModelCall(api, head.url, head.headers, request.body)
    channel = AsyncLm15Channel(request, lambda one: send(transport, one))
    return await arespond(hook.session, call, channel, restates_usage=False)


def _not_reused(hook: Hook, library: str, head: Head, body: Body) -> None:
    """For a library whose responses cannot be made from outside."""
    api = None
    with _survived(hook):
        api = hook.api_of(head, body)
    hook.guard(head, body)
    if api:
        from continuum.wrap.errors import warn_once

        announce(f"sent with {library}")
        warn_once(_not_reused, f"model calls sent with {library} are not stored, but go through")


def _aiohttp(
    hook: Hook, request: Method, session: Any, method: str, str_or_url: Any, **options: Any
) -> Any:
    def body() -> bytes | None:
        import json

        fields = options.get("json")
        named = json.dumps({"model": fields.get("model")}) if isinstance(fields, dict) else None
        return _in_memory(named or options.get("data"))

    async def checked() -> Any:
        url = str(session._build_url(str_or_url))
        headers = _texts(session.headers) | _texts(options.get("headers"))
        _not_reused(hook, "aiohttp", Head(method.upper(), url, headers), body)
        return await request(session, method, str_or_url, **options)

    return checked()


def _urllib(hook: Hook, do_open: Method, handler: Any, *arguments: Any, **options: Any) -> Any:
    request = arguments[1]
    head = Head(request.get_method(), request.full_url, _texts(request.header_items()))
    _not_reused(hook, "urllib", head, lambda: _in_memory(request.data))
    return do_open(handler, *arguments, **options)


def _litellm(hook: Hook, run: Method, dispatch: Any, *arguments: Any, **options: Any) -> Any:
    """LiteLLM sends some of its routes from Rust, where no request can be seen."""

    def native(*given: Any) -> Any:
        from continuum.wrap.errors import warn_once

        route = dispatch.route.value
        hook.guard(Head("LiteLLM's route", route, {}, is_providers=True), lambda: None)
        announce("sent from Rust")
        warn_once(_litellm, f"LiteLLM sends its {route} calls from Rust, so they are not hooked")
        return options["native"](*given)

    return run(
        dispatch, *arguments, **options | ({"native": native} if "native" in options else {})
    )


def _genai(hook: Hook, uses_aiohttp: Method, client: Any) -> Any:
    """google-genai prefers aiohttp, but keeps an httpx client ready unless it has a certificate."""
    is_ready = getattr(client, "_async_httpx_client", None) is not None
    is_chosen = getattr(client._http_options, "aiohttp_client", None) is not None
    is_built = hasattr(client, "_websocket_ssl_ctx")  # it is built for both, to outlive the hook
    return uses_aiohttp(client) and not (is_ready and is_built and not is_chosen)


_HTTPX = [("Client", "_transport_for_url", _httpx), ("AsyncClient", "_transport_for_url", _httpx)]
_LM15 = [("StdlibTransport", "stream", _lm15), ("StdlibAsyncTransport", "_do_stream", _async_lm15)]

PATCHES: dict[str, list[tuple[str, str, Any]]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "botocore.endpoint": [("Endpoint", "_send", _botocore)],
    "requests.adapters": [("HTTPAdapter", "send", _requests)],
    "lm15.transports": _LM15,
    "dspy._vendor.lm15.transports": _LM15,
    "aiohttp.client": [("ClientSession", "_request", _aiohttp)],
    "urllib.request": [("AbstractHTTPHandler", "do_open", _urllib)],
    "litellm.rust_bridge.dispatch": [("PublicDispatch", run, _litellm) for run in ("run", "arun")],
    "google.genai._api_client": [("BaseApiClient", "_use_aiohttp", _genai)],
}
"""By module: a class, its method, and what stands in for it."""
