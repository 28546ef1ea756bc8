"""A session's `ignore` holds for the calls of a graph too."""

from continuum import BackendRegistry, Graph, Session
from continuum.backends import FunctionBackend


def test_an_ignored_option_does_not_key_a_graphs_call():
    asked, backends = [], BackendRegistry()
    backends.register("f", FunctionBackend(lambda request: asked.append(request) or "yes"))
    with Session.open(":memory:", backends=backends, model="f:m", ignore=["user"]) as session:
        for user in ("one", "two"):
            g = Graph()
            g.output(g.llm("ask", g.prompt("prompt", "Well?"), user=user))
            [reply] = session.run(g, {})
    assert (reply.text, reply.step.tier, len(asked)) == ("yes", "memo", 1)
