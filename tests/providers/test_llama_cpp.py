"""OpenAIBackend and wrap against llama.cpp's own server."""

import shutil
import socket
import subprocess
from contextlib import suppress

import httpx2
import openai
import pytest

from continuum import Session
from continuum.backends import OpenAIBackend
from continuum.backends.local.loading.folder import find_folder
from tests.support.models import SMOL
from tests.support.providers import until
from tests.support.sessions import registry, user

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
]
SYSTEM = {"role": "system", "content": "You answer questions on geography. " * 12}


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    from tests.support.gguf import write_gguf

    folder = tmp_path_factory.mktemp("llama")
    model = write_gguf(find_folder(SMOL.removeprefix("hf:"), False), folder / "smol.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "1024", "-np", "1", "-t", "1"]

    def is_ready():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            until(is_ready, 120)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
            model.unlink()


def test_its_cached_tokens_are_in_the_record(llama_url, record_property):
    session = Session("llama", registry(llama=OpenAIBackend(llama_url)))

    def ask(land, **options):
        history = [SYSTEM, *user(f"What is the capital of {land}?")]
        return session.chat(history, model="llama:smol", max_tokens=12, **options)

    cold = ask("France", cache_prompt=False)
    ask("Peru")
    warm = ask("France")
    step = warm.step
    record_property("cached_tokens", f"{step.prefix_hit_len} of {step.total_tokens}")
    assert "Paris" in warm.text and warm.text == cold.text
    assert cold.step.prefix_hit_len == 0
    assert 80 <= step.prefix_hit_len == warm.raw["timings"]["cache_n"] < step.total_tokens
    assert step.tokens_sent == step.total_tokens == cold.step.total_tokens


def test_its_stream_is_replayed_to_a_wrapped_client(llama_url, tmp_path):
    with Session.open(tmp_path / "a.db") as session, session.step() as step:
        client = session.wrap(openai.OpenAI(base_url=llama_url, api_key="any"))
        ask = {
            "model": "smol",
            "messages": user("Name a colour."),
            "temperature": 0,
            "max_tokens": 8,
        }
        chunks = client.chat.completions.create(**ask, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        whole = client.chat.completions.create(**ask)
    assert text and whole.choices[0].message.content == text
    assert (
        step.records[1].memo_hit and step.records[1].tokens_saved == whole.usage.prompt_tokens > 0
    )
