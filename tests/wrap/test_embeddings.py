import asyncio
import base64
import json
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import openai
import pytest
from sqlalchemy import Engine, event

from continuum import CacheMiss, Session
from tests.support.providers import KEY, Turn, until
from tests.support.serving import serving
from tests.support.stores import problems, sql


def vector(one):
    return [zlib.crc32(json.dumps(one).encode()) % 997 / 8, 0.5]


def answer(seen):
    body, path = seen.body, seen.path.partition("?")[0]
    inputs = body.get("requests") or body.get("instances") or body.get("input")
    inputs = inputs if isinstance(inputs, list) and type(inputs[0]) is not int else [inputs]
    vectors, count = list(map(vector, inputs)), 3 * len(inputs)
    if body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack("2f", *one)).decode() for one in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    predictions = [{"embeddings": {"values": v, "statistics": {"token_count": 3}}} for v in vectors]
    usage = {"prompt_tokens": count, "total_tokens": count}
    replies = {
        "/api/embeddings": {"embedding": vector(body.get("prompt"))},
        "/embeddings": {"object": "list", "model": "e", "data": data[::-1], "usage": usage},
        "/api/embed": {"model": "e", "embeddings": vectors, "prompt_eval_count": count},
        ":batchEmbedContents": {"embeddings": [{"values": one} for one in vectors]},
        ":embedContent": {"embedding": {"values": vector(body.get("content"))}},
        ":predict": {"predictions": predictions, "metadata": {"billableCharacterCount": count}},
        "/invoke": {"embedding": vector(body), "inputTextTokenCount": 3},
    }
    return Turn(body=json.dumps(next(r for e, r in replies.items() if path.endswith(e))).encode())


@pytest.fixture(autouse=True)
def embedder(provider):
    provider.rule = answer


@pytest.fixture
def embed(session, provider):
    client = session.wrap(openai.OpenAI(base_url=provider.url, api_key=KEY, max_retries=0))
    return lambda texts, **more: client.embeddings.create(input=texts, **{"model": "e", **more})


@pytest.mark.parametrize("encoding", [openai.omit, "float", "base64"])
@pytest.mark.parametrize("way", ["plain", "async", "azure", "proxied"])
def test_a_batch_sends_only_what_is_new(session, provider, way, encoding):
    def ask(client, texts):
        made = client.embeddings.create(model="e", input=texts, encoding_format=encoding)
        return sorted(made.data, key=lambda item: item.index), made.usage

    async def ask_async(texts):
        async with session.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key=KEY)) as client:
            made = await client.embeddings.create(model="e", input=texts, encoding_format=encoding)
            return made.data, made.usage

    bare = openai.OpenAI(base_url=provider.url, api_key=KEY)
    azure = openai.AzureOpenAI(azure_endpoint=provider.root, api_key=KEY, api_version="1")
    batches = (["a", "b"], ["c", "b", "d", "c", "a"], ["d", "a"], "b")
    if way == "proxied":
        with serving(session, upstream=provider.url) as url:
            got = [ask(openai.OpenAI(base_url=url, api_key=KEY), texts) for texts in batches]
    elif way == "async":
        got = [asyncio.run(ask_async(texts)) for texts in batches]
    else:
        got = [ask(session.wrap(azure if way == "azure" else bare), texts) for texts in batches]
    assert [s.body["input"] for s in provider.seen if s.body] == [["a", "b"], ["c", "d"]]
    assert got == [ask(bare, texts) for texts in batches]
    assert session.metrics().total_tokens_saved == 5 * 3


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1beta/models/e:batchEmbedContents", "requests"),
        ("/v1/projects/p/publishers/google/models/text-embedding-5:predict", "instances"),
        ("/api/embed", "input"),
    ],
)
def test_other_providers_batches_too(session, provider, path, field):
    def ask(client, texts):
        return client.post(path, json={"model": "e", field: [{"text": t} for t in texts]}).json()

    client = session.wrap(bare := httpx.Client(base_url=provider.root))
    got = [ask(client, texts) for texts in ("ab", "bca", "c")]
    assert [len(seen.body[field]) for seen in provider.seen] == [2, 1]
    assert got == [ask(bare, texts) for texts in ("ab", "bca", "c")]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1beta/models/e:embedContent", "content"),
        ("/api/embeddings", "prompt"),
        ("/model/amazon.titan-embed-text-v2:0/invoke", "inputText"),
    ],
)
def test_routes_for_one_input(session, provider, path, field):
    client = session.wrap(bare := httpx.Client(base_url=provider.root))
    got = [client.post(path, json={field: text}).json() for text in "aba"]
    assert len(provider.seen) == 2
    assert got == [bare.post(path, json={field: text}).json() for text in "aba"]


def test_ollamas_client(session, provider):
    client = session.wrap(bare := ollama.Client(provider.root))
    got = [client.embed("e", texts) for texts in (["a"], ["b", "a"])]
    assert [seen.body["input"] for seen in provider.seen] == [["a"], ["b"]]
    assert got[1] == bare.embed("e", ["b", "a"])


def test_token_ids_are_one_input_and_options_are_in_the_key(embed, provider):
    embed([1, 2])
    assert [item.embedding for item in embed([[3], [1, 2]]).data] == [vector([3]), vector([1, 2])]
    embed([1, 2], dimensions=2), embed([1, 2], model="f")
    assert [seen.body["input"] for seen in provider.seen] == [[1, 2], [[3]], [1, 2], [1, 2]]


def test_a_failure_stores_nothing_and_a_short_reply_is_asked_for_whole(embed, provider):
    embed("a")
    provider.script = [Turn(status=500), Turn(body=b'{"data": []}')]
    with pytest.raises(openai.InternalServerError):
        embed(["a", "b"])
    assert len(embed(["a", "b"]).data) == 2
    assert [seen.body["input"] for seen in provider.seen[1:]] == [["b"], ["b"], ["a", "b"]]


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_large_batch_is_stored_in_a_few_commits_before_it_returns(
    tmp_path, provider, monkeypatch, is_forgotten
):
    def forget_and_answer(seen):
        with Session.open(db) as other:
            other.forget(namespace="" if is_forgotten else "another")
        commits.clear()
        return answer(seen)

    def count(connection):
        commits.append(connection)

    monkeypatch.setattr("continuum.store.rows.history.DELAY_SECONDS", 600)
    db, commits, provider.rule = tmp_path / "batch.db", [], forget_and_answer
    texts = [f"{number} " * 80 for number in range(300)]
    with Session.open(db) as session:
        client = session.wrap(openai.OpenAI(base_url=provider.url, api_key=KEY))
        event.listen(Engine, "commit", count)
        try:
            made = client.embeddings.create(model="e", input=texts)
        finally:
            event.remove(Engine, "commit", count)
        assert sql(db, "SELECT count(*) FROM replies") == [(0 if is_forgotten else 300,)]
        assert 0 < len(commits) <= 4 and problems(db) == []
        assert client.embeddings.create(model="e", input=texts).data == made.data
    assert len(provider.seen) == 1 + is_forgotten


def test_a_replay_serves_stored_inputs_in_any_batch_and_sends_none(embed, session, provider):
    embed(["a", "b"])
    with session.step(cache="only"):
        assert [item.embedding for item in embed(["b", "a"]).data] == [vector("b"), vector("a")]
        with pytest.raises(CacheMiss, match="embed"):
            embed(["a", "c"])
    assert len(provider.seen) == 1


def test_equal_batches_at_once_make_one_call_and_crossed_ones_do_not_deadlock(
    embed, provider, waiters
):
    hold = threading.Event()
    provider.rule = lambda seen: Turn(body=answer(seen).body, hold=hold)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(embed, [["a", "b"]] * 3 + [["b", "a"]])
        until(lambda: len(waiters) == 2 and len(provider.seen) == 2)
        hold.set()
        assert [len(result.data) for result in results] == [2] * 4
    assert len(provider.seen) == 2
