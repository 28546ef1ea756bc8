"""Channels for botocore and requests, whose responses are read through urllib3."""

from __future__ import annotations

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import urllib3

from continuum.ambient import handled
from continuum.wrap.responding import OUTDATED, AsyncBody, Body, Headers


class _Upstream:
    def __init__(self, response: Any) -> None:
        self.status_code, self.headers = response.status_code, response.headers
        self._response, self._raw = response, response.raw

    def iter_bytes(self) -> Iterator[bytes]:
        return filter(None, self._raw.stream(decode_content=True))

    def read(self) -> bytes:
        return bytes(self._response.content)  # botocore may have read it already

    def close(self) -> None:
        self._raw.close()
        self._raw.release_conn()


class _Streamed(urllib3.HTTPResponse):
    """Gives each chunk as it comes, where urllib3 would wait to fill the size that was asked."""

    def __init__(self, body: Body, **head: Any) -> None:
        self._chunks, self._source = filter(None, body), body
        super().__init__(io.BufferedReader(_Reader(self._chunks)), **head)

    def stream(self, *arguments: Any, **options: Any) -> Any:
        return self._chunks

    def close(self) -> None:
        self._source.close()
        super().close()


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or next(self._chunks, b"")
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size


class _Channel(ABC):
    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        self._request, self._send = request, send

    def send(self, body: bytes | None) -> _Upstream:
        request = self._request
        if body is not None:
            request = copy.copy(request)
            request.body, request.headers = body, request.headers.copy()
            request.headers["Content-Length"] = str(len(body))
        return _Upstream(handled(self._send, request))

    def pass_through(self) -> Any:
        return handled(self._send, self._request)

    def response(self, upstream: Any, headers: Headers, content: bytes | Body | AsyncBody) -> Any:
        theirs = upstream.headers.items() if upstream else ()
        fields = {n: v for n, v in theirs if not n.lower().encode().startswith(_NOT_PASSED)}
        fields |= {name.decode(): value.decode() for name, value in headers}
        head = {"status": upstream.status_code if upstream else 200, "preload_content": False}
        if isinstance(content, Body):
            return self._build(_Streamed(content, headers=fields, **head))
        assert isinstance(content, bytes)
        fields["content-length"] = str(len(content))
        return self._build(urllib3.HTTPResponse(io.BytesIO(content), fields, **head))  # type: ignore[arg-type]

    @abstractmethod
    def _build(self, raw: urllib3.HTTPResponse) -> Any: ...


_NOT_PASSED = (*OUTDATED, b"transfer-encoding")


class BotocoreChannel(_Channel):
    def _build(self, raw: urllib3.HTTPResponse) -> Any:
        from botocore.awsrequest import AWSResponse

        return AWSResponse(self._request.url, raw.status, raw.headers, raw)


class RequestsChannel(_Channel):
    def __init__(self, request: Any, send: Callable[[Any], Any], adapter: Any) -> None:
        super().__init__(request, send)
        self._adapter = adapter

    def _build(self, raw: urllib3.HTTPResponse) -> Any:
        return self._adapter.build_response(self._request, raw)
