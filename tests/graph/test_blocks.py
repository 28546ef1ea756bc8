"""`session.step` blocks cover graph runs as they do single calls."""

import asyncio

import pytest

from continuum import Graph, Rejected, Session
from tests.support.sessions import ECHO, Echo


@pytest.fixture
def session():
    with Session.open(":memory:", backends=Echo().backends, model=ECHO) as session:
        yield session


def graph():
    g = Graph()
    g.output(g.llm("second", g.llm("first", "Hi")))
    return g


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_takes_a_blocks_tenant_and_options_and_fills_its_records(session, is_async):
    with session.using(namespace="a").step("block", ttl=60) as block:
        asyncio.run(session.arun(graph())) if is_async else session.run(graph())
    assert [(r.node_name, r.namespace) for r in block.records] == [("first", "a"), ("second", "a")]
    assert all(entry.expires_at for entry in session.memo_table().entries())
    assert [session.using(name).run(graph())[0].step.memo_hit for name in ("a", "")] == [
        True,
        False,
    ]
    assert len(block.records) == 2


def test_a_rejected_reply_is_on_record(session):
    with session.step(accept=lambda reply: False) as block, pytest.raises(Rejected):
        session.run(graph())
    assert [record.node_name for record in block.records] == ["first"]
