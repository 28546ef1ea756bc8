"""Servers on loopback, and the fixtures of the tests that use them."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache

import pytest

from continuum import Session
from continuum.backends import AnthropicBackend, OpenAIBackend
from continuum.server import Settings, listen, make_server
from continuum.tiers.inflight import CallsInFlight
from tests.support.providers import KEY, Provider, until
from tests.support.sessions import ROOT, registry

COMMAND = [sys.executable, "-c", "from continuum.cli import main; main()"]
_AMBIENT = ("AWS_", "AZURE_", "GOOGLE_", "GEMINI_", "OLLAMA_")
_AMBIENT += ("OPENAI_", "ANTHROPIC_", "CONTINUUM_API", "CONTINUUM_UP", "LANGSMITH_", "LANGCHAIN_")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path):
    """No key, endpoint or tracing of the developer's own is used."""
    for name in [name for name in os.environ if name.startswith(_AMBIENT)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if not request.node.get_closest_marker("real"):  # loading certificates slows every new client
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def waiters(monkeypatch):
    """The claims of the calls that have had to wait for an identical one."""
    waiting, take = set(), CallsInFlight.take

    def noting(self, claim, key, on_wait):
        take(self, claim, key, lambda: (waiting.add(claim), on_wait()))

    monkeypatch.setattr(CallsInFlight, "take", noting)
    return waiting


def remote_backends(provider, **settings):
    settings = {"max_retries": 0, **settings}
    return registry(
        openai=OpenAIBackend(provider.url, KEY, **settings),
        anthropic=AnthropicBackend(provider.root, KEY, **settings),
    )


@cache
def _new_store(folder):
    """To copy it is quicker than to make another."""
    folder.mkdir()
    Session.open(folder / "agent.db").close()
    return folder


@pytest.fixture
def session(tmp_path, tmp_path_factory, provider):
    shutil.copytree(
        _new_store(tmp_path_factory.getbasetemp() / "new-store"), tmp_path, dirs_exist_ok=True
    )
    with Session.open(tmp_path / "agent.db", backends=remote_backends(provider)) as opened:
        yield opened


@contextmanager
def serving(session, **settings):
    """The base URL of a server on a thread of this process."""
    settings = Settings(**settings)
    with listen(settings, port=0) as listener:
        server = make_server(session, settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join(30)
            assert not thread.is_alive()


@contextmanager
def serve_process(*arguments, log, **environment):
    """`continuum serve` and its base URL. It must stop cleanly."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=ROOT, env=os.environ | environment
        )
    try:
        until(lambda: "/v1" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield process, re.search(r"http://\S+/v1", log.read_text())[0]
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def serve_command(*arguments, **settings):
    with serve_process(*arguments, **settings) as (_, url):
        yield url
