"""A small store with something in every table.

Before a format version lands, `python -m tests.store.samples` writes its sample beside this file.
A sample is never rewritten afterwards: every later release must still pass `verify` on it.
"""

from pathlib import Path

from continuum import Graph, Session
from continuum.context import CacheDemand, ContextCacheRequest, DecodeContext, StateSpec
from continuum.store.schema import FORMAT_VERSION
from continuum.tiers.host_pool import HostPool
from continuum.tiers.semantic.embeddings import CallableEmbeddings
from tests.support.sessions import ECHO, Echo, user

SPEC = StateSpec("sample", "made up", 2, 32, 1, 48)
PROMPT = list(range(40))
LONG = " ".join(map(str, range(2000)))
"""From format 2 on, one request has it, and is kept in pieces."""


def open_session(path, echo):
    session = Session.open(
        path, backends=echo.backends, model=ECHO, namespace="shop", semantic=True
    )
    session.set_embedding_provider(
        CallableEmbeddings(lambda texts: [[len(text), 1] for text in texts], "length")
    )
    session.semantic_cache().configure(verifier=lambda stored, asked: False)
    return session


def graph(effects):
    g = Graph()
    answer = g.llm("answer", "Where is my parcel?")
    g.output(
        answer,
        g.llm("summary", answer),
        g.tool("send", lambda out: out.append(1) or ("sent", 1), effects),
    )
    return g


def begin(session, prompt):
    cache, context = session.cache().coordinator(SPEC, HostPool), DecodeContext([list(prompt)], {0})
    request = ContextCacheRequest.begin(cache, CacheDemand("shop"), context, False, 0)
    request.prepare_prefill()
    return request, context, cache.pool


def write(path):
    with open_session(path, Echo()) as session:
        session.run(graph([]), run_id="sample")
        session.chat(user("Gone"), ttl=0)
        session.chat(user("Where is my parcel?"), cache="refresh", stop=LONG)
        session.forget(namespace="nobody")
        request, context, pool = begin(session, PROMPT)
        with request:
            for page, handle in enumerate(request.page_table(0)):
                pool.write(False, handle, bytes([page]) * SPEC.page_bytes)
            pool.write(True, request.state_handle(0), b"s" * SPEC.checkpoint_bytes)
            context.histories[0].append(0)
            request.complete_prefill(context)
            session.layer_cache().save(request.hold(0))


def verify(path):
    echo, effects = Echo(), []
    with open_session(path, echo) as session:
        answer, summary, receipt = session.run(graph(effects), run_id="sample")
        assert (summary.text, receipt, effects) == ("Where is my parcel? #1 #2", ("sent", 1), [])
        assert (session.chat(user("Where is my parcel?")), echo.calls) == (answer, [])
        held = {tier.tier: tier.entries for tier in session.cache_stats()}
        assert [held[tier] for tier in ("memo", "semantic", "layer_kv", "memory_graph")] == [
            3,
            3,
            4,
            3,
        ]
        request, _, pool = begin(session, [*PROMPT, 1])
        with request:
            session.layer_cache().restore(request, 0)
            assert request.reuse_token_length(0) == 40
            assert [pool.read(False, handle)[-1] for handle in request.page_table(0)] == [0, 1, 2]
            assert pool.read(True, request.state_handle(0)) == b"s" * SPEC.checkpoint_bytes
        assert session.forget(answer.step.id) == 2


if __name__ == "__main__":
    (folder := Path(__file__).parent / f"v{FORMAT_VERSION}").mkdir()
    write(folder / "sample.db")
    for passing in (*folder.rglob("*.lock"), *folder.rglob("*.stamp")):
        passing.unlink()
