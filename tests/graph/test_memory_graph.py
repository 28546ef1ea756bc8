import pytest

from continuum import Graph, InvalidRequest, MemoryGraphStore, MemoTable, Session
from tests.support.sessions import ECHO, Echo, user

TOPICS = ("tea", "rum", "ink")


def by_topic(texts):
    return [[text.count(topic) + 0.01 for topic in TOPICS] for text in texts]


def open_session(path, echo):
    session = Session.open(path, backends=echo.backends, semantic=True, model=ECHO)
    session.set_embedding_provider(by_topic)
    session.set_semantic_cache(None)
    return session


def recalling(k=1):
    g = Graph()
    found = g.recall("found", g.input("query"), k=k)
    g.output(found, g.llm("answer", g.prompt("p", "Given {found}", found=found)))
    return g


def test_recall_feeds_earlier_runs_results_of_its_own_namespace_into_a_prompt(tmp_path):
    with open_session(tmp_path / "a.db", Echo()) as session:
        first = [session.chat(user(f"About {topic}")) for topic in TOPICS]
        session.using(namespace="other").chat(user("rum rum, a secret"))
    with open_session(tmp_path / "a.db", Echo()) as session:
        [memory], answer = session.run(recalling(), {"query": "rum"})
        assert session.memory_graph().sources(answer.step) == {first[1].step.key}
        everything, _ = session.run(recalling(9), {"query": "rum"})
    assert (memory.step_id, answer.text) == (
        first[1].step.id,
        "Given Q: About rum\nA: About rum #2 #1",
    )
    assert len(everything) == 4 and not any("secret" in each.prompt for each in everything)


@pytest.mark.parametrize(
    ("derived", "served_again"),
    [(True, [False, False, False, True]), (False, [False, True, True, True])],
)
def test_forgetting_a_reply_can_forget_all_that_came_from_it(tmp_path, derived, served_again):
    g = Graph()
    root = g.llm("root", "tea")
    leaves = g.map(
        "each",
        lambda word: g.llm("leaf", f"Spell {word}"),
        g.tool("words", lambda r: r.text.split()[:1], root),
    )
    g.output(root, leaves, g.llm("apart", "ink"))
    echo = Echo(lambda request: f"{request.messages[-1]['content']}!")
    with open_session(tmp_path / "a.db", echo) as session:
        root, [leaf], _ = session.run(g)
        follow_up = [*user("Hello"), leaf.message, *user("Why?")]
        session.chat(follow_up)
    with open_session(tmp_path / "a.db", echo) as session:
        assert session.forget(root.step.id, derived=derived) == served_again.count(False)
        assert session.memory_graph().size() == served_again.count(True)
        root, [leaf], apart = session.run(g)
        replies = [root, leaf, session.chat(follow_up), apart]
    assert [reply.step.memo_hit for reply in replies] == served_again


def test_it_keeps_only_its_newest_entries_and_none_that_has_expired():
    session = Session("test", Echo().backends)
    with pytest.raises(InvalidRequest, match="needs a memory graph"):
        session.using(model=ECHO).run(recalling(), {"query": "tea"})
    session.set_memo_table(MemoTable())
    session.set_memory_graph(MemoryGraphStore(max_entries=3))
    session.set_embedding_provider(by_topic)
    for n in range(5):
        session.chat(user(f"tea {n}"), model=ECHO, ttl=0 if n == 4 else None)
    found, _ = session.using(model=ECHO).run(recalling(9), {"query": "tea"})
    assert sorted(memory.prompt for memory in found) == ["tea 2", "tea 3"]
