"""`continuum serve`, in a process of its own."""

import asyncio

import openai
import pytest
from typer.testing import CliRunner

from continuum.cli import app
from tests.support.clients import Chat, Messages
from tests.support.models import SMOL
from tests.support.providers import KEY, stored_bytes
from tests.support.serving import serve_command
from tests.support.sessions import cold, user


def test_a_proxy_keeps_its_replies_across_a_restart_and_writes_no_key(tmp_path, provider):
    (keys := tmp_path / "keys").write_text("# the team\nkey-of-ann\n")
    (folder := tmp_path / "written").mkdir()
    arguments = ("--upstream", provider.url, "--keys", keys, "--store", folder / "a.db")
    for run in ("first", "second"):
        with serve_command(*arguments, log=folder / run, CONTINUUM_UPSTREAM_KEY=KEY) as url:
            client = openai.OpenAI(base_url=url, api_key="key-of-ann", default_query={"key": KEY})
            whole = client.chat.completions.create(model="m", messages=user("hi"), temperature=0)
            assert whole.choices[0].message.content == "reply 1"
    assert len(provider.seen) == 1
    assert not any(key in stored_bytes(folder) for key in (KEY.encode(), b"key-of-ann"))


def test_samples_are_shared_and_then_replayed_with_no_provider(tmp_path, provider):
    upstreams = [f"--upstream=openai={provider.url}", f"--upstream=anthropic={provider.root}"]
    arguments = (*upstreams, "--sampled=same", "--ignore=user", "--store", tmp_path / "a.db")
    keys = {"CONTINUUM_UPSTREAM_KEY_ANTHROPIC": "for-claude"}
    for cache in ("use", "only"):
        with serve_command(*arguments, "--cache", cache, log=tmp_path / cache, **keys) as url:
            gpt, claude = (kind(url.removesuffix("/v1")) for kind in (Chat, Messages))
            assert [gpt.ask(False, user=cache + name)[1] for name in "ab"] == ["reply 1"] * 2
            assert claude.ask(True)["content"][0]["text"] == "reply 2"
    first, second = provider.seen
    assert (first.headers["authorization"], second.headers["x-api-key"]) == (
        f"Bearer {KEY}",
        "for-claude",
    )


def test_one_key_is_not_sent_to_several_upstreams(monkeypatch):
    monkeypatch.setenv("CONTINUUM_UPSTREAM_KEY", KEY)
    upstreams = [f"--upstream={name}=http://localhost" for name in ("openai", "gemini")]
    result = CliRunner().invoke(app, ["serve", *upstreams])
    assert result.exit_code == 2 and "CONTINUUM_UPSTREAM_KEY_GEMINI" in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to serve"),
        (["smol"], "backend:name"),
        (["--upstream", "localhost"], "base URL"),
        (["--upstream", "claude=http://localhost"], "must be one of"),
        (["--upstream", "azure"], "no single address"),
        (["--upstream", "ollama=http://localhost"] * 2, "twice"),
        (["openai:m", "--cors-origin", "*"], "CORS origin"),
        (["openai:m", "--replay-samples", "--sampled", "same"], "contradicts"),
        (["openai:m", "--host", "0.0.0.0"], "needs API keys"),
        (["openai:m", "--keys", "absent"], "cannot read the keys"),
        (["openai:m", "--max-body", "large"], "--max-body"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["serve", "--port", "0", *arguments])
    assert result.exit_code == 2 and cause in result.output


@pytest.mark.real
@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on text completions
@pytest.mark.soak
def test_smollm2_answers_the_sdk_as_a_cold_run_does(tmp_path):
    system = {"role": "system", "content": "You answer questions on geography. " * 12}
    histories = [[system, *user(f"What is the capital of {land}?")] for land in ("France", "Peru")]
    options = {"model": "smol", "temperature": 0, "max_tokens": 12}

    async def converse(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="any") as client:
            assert [model.id async for model in client.models.list()] == ["smol"]
            plain = await client.chat.completions.create(messages=histories[0], **options)
            async with client.chat.completions.stream(
                messages=histories[1], stream_options={"include_usage": True}, **options
            ) as stream:
                chunks = [event async for event in stream if event.type == "content.delta"]
                streamed = stream.current_completion_snapshot
            assert len(chunks) > 3
            again = await client.chat.completions.create(messages=histories[1], **options)
            text = await client.completions.create(prompt="One, two, three,", **options)
            return plain, streamed, again, text

    with serve_command(f"smol={SMOL}", "--store", tmp_path / "a.db", log=tmp_path / "log") as url:
        *wholes, text = asyncio.run(converse(url))
    expected = [cold(history, SMOL, max_tokens=12).text for history in (*histories, histories[1])]
    assert [whole.choices[0].message.content for whole in wholes] == expected
    assert "Paris" in expected[0]
    assert text.choices[0].text == cold("One, two, three,", SMOL, max_tokens=12).text
    first, shared, hit = (whole.usage.prompt_tokens_details.cached_tokens for whole in wholes)
    assert first == 0 and 80 <= shared < hit == wholes[2].usage.prompt_tokens
