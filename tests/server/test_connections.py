"""No client keeps the server waiting for ever, and it stops without a traceback."""

import json
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from continuum.server import requests, running
from tests.support.providers import Turn, until
from tests.support.serving import serve_process, serving
from tests.support.sessions import user

ASK = {"model": "gpt", "messages": user("hi"), "temperature": 0}
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"
POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"


@pytest.fixture
def impatient(monkeypatch):
    for module in (requests, running):
        monkeypatch.setattr(module, "CLIENT_SECONDS", 0.3)
    monkeypatch.setattr(running, "KEEP_ALIVE_SECONDS", 0.2)


def connect(url, sent=b""):
    client = socket.create_connection(("127.0.0.1", httpx2.URL(url).port))
    client.sendall(sent)
    return client


def until_hung_up(url, sent, trickle):
    """All that the server answers."""
    answer = bytearray()

    def has_hung_up():
        with suppress(ConnectionError):
            if not select.select([client], [], [], 0.02)[0]:
                client.sendall(trickle)
                return False
            answer.extend(received := client.recv(65536))
            return not received
        return True

    with connect(url, sent) as client:
        until(has_hung_up)
    return bytes(answer[9:12])


def test_a_client_that_stalls_or_trickles_is_hung_up_on(impatient, session):
    cases = [
        (b"", b"", b""),
        (HEALTH, b"", b""),
        (HEALTH + b"x-slow: ", b"a", b""),
        (HEALTH + b"\r\n", b"", b"200"),
        (HEALTH + b"\r\n", b"G", b"200"),
        (HEALTH + b"content-length: 1\r\n\r\n", b"a", b"200"),
        (HEALTH + b"content-length: 99999\r\n\r\n", b"a", b"200"),
        (POST % 99999, b"", b"408"),
        (POST % 99999, b" ", b"408"),
        (POST % 10**9, b" ", b"413"),
    ]
    with serving(session, models={"gpt": "openai:m"}) as url, ThreadPoolExecutor(10) as pool:
        statuses = pool.map(lambda case: until_hung_up(url, *case[:2]), cases)
        assert list(statuses) == [status for *_, status in cases]


def test_a_slow_provider_is_no_stalled_client(impatient, session, provider):
    provider.script = [Turn(hold=(hold := threading.Event()))]
    with serving(session, upstream=provider.url) as url, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(httpx2.post, f"{url}/chat/completions", json=ASK, timeout=20)
        until(lambda: provider.seen)
        until_hung_up(url, b"", b"")  # it connected later, so its deadline was the later
        hold.set()
        assert slow.result().status_code == 200


def test_a_client_that_stops_reading_loses_its_place(session, provider, monkeypatch):
    """Only the wait for a reader is short, so that no slow request runs into another deadline."""

    def pause_writing(connection, pause=running._Connection.pause_writing):
        with monkeypatch.context() as patch:
            patch.setattr(running, "CLIENT_SECONDS", 0.05)
            pause(connection)

    def status():
        return other.post(f"{url}/chat/completions", json=ASK).status_code

    for module in (requests, running):
        monkeypatch.setattr(module, "CLIENT_SECONDS", 3600)
    monkeypatch.setattr(running._Connection, "pause_writing", pause_writing)
    provider.script = [Turn(text="a" * 2 * 10**7, hold=(hold := threading.Event()))]
    body = json.dumps(ASK | {"stream": True, "temperature": 1}).encode()
    with (
        serving(session, upstream=provider.url, max_requests=1) as url,
        connect(url, POST % len(body) + body),
        httpx2.Client(timeout=300) as other,
    ):
        until(lambda: provider.seen, 300)
        assert status() == 429
        hold.set()
        until(lambda: status() == 200, 300)


@pytest.mark.parametrize("way", ["served", "proxied"])
def test_stopping_ends_the_calls_that_are_late(session, provider, monkeypatch, caplog, way):
    monkeypatch.setattr(running, "SHUTDOWN_SECONDS", 0.2)
    settings = {"models": {"gpt": "openai:m"}} if way == "served" else {"upstream": provider.url}
    provider.rule = lambda seen: Turn(hold=threading.Event(), hold_after=2)
    with ThreadPoolExecutor(2) as pool, serving(session, **settings) as url:
        bodies = [ASK | {"stream": stream, "temperature": 1} for stream in (False, True)]
        calls = [pool.submit(httpx2.post, f"{url}/chat/completions", json=body) for body in bodies]
        until(lambda: len(provider.seen) == 2)
    assert all(isinstance(call.exception(), httpx2.TransportError) for call in calls)
    until(lambda: all(seen.has_left for seen in provider.seen))
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_signal_lets_calls_finish_and_a_second_ends_them(tmp_path, provider):
    def is_refused():
        with suppress(ConnectionError), connect(url):
            return False
        return True

    provider.script = [Turn(hold=(hold := threading.Event())), Turn(hold=threading.Event())]
    arguments, calls = ("--upstream", provider.url, "--store", tmp_path / "a.db"), []
    with (
        serve_process(*arguments, log=tmp_path / "log") as (process, url),
        ThreadPoolExecutor(2) as pool,
        connect(url, POST % 99),
    ):
        for name in "ab":
            body = ASK | {"model": name}
            calls.append(pool.submit(httpx2.post, f"{url}/chat/completions", json=body, timeout=60))
            until(lambda: len(provider.seen) == len(calls))
        process.send_signal(signal.SIGTERM)
        until(is_refused)
        hold.set()
        assert calls[0].result().status_code == 200
        process.send_signal(signal.SIGINT)
        assert isinstance(calls[1].exception(), httpx2.TransportError)
        process.wait(60)
    assert (tmp_path / "log").read_text() == f"Serving on {url}\n"
