"""The choice of a replica, and what needs no Ray."""

import pytest

from continuum import BackendError, Delta, InvalidRequest, Reply, Request, Session
from continuum.backends import ReplicaBackend
from continuum.backends.replicas.backend import _resumed
from continuum.backends.replicas.routing import Candidate, Prompt, choose
from continuum.protocols import Finished
from tests.support.sessions import python, user

DOCUMENT = "A long report on the harbour. " * 20


def prompt(text, namespace=""):
    return Prompt.of(Request("model", user(text), {}), namespace)


def replica(usable_len=0, running=0, last_turn=0):
    return Candidate(usable_len, [prompt("other")] * running, last_turn)


def test_the_longest_prefix_wins_unless_its_replica_is_overloaded():
    assert choose(prompt("hi"), [replica(40), replica(200, running=3), replica()], 4) == 1
    assert choose(prompt("hi"), [replica(40), replica(200, running=4), replica()], 4) == 0
    assert choose(prompt("hi"), [replica(40, running=9), replica(200, running=12)], 4) == 1


def test_a_short_prefix_does_not_draw_every_call():
    assert choose(prompt("hi"), [replica(31, running=1), replica()], 4) == 1
    assert choose(prompt("hi"), [replica(15, last_turn=2), replica(last_turn=1)], 4) == 1


def test_a_prefix_that_is_still_being_computed_counts_within_its_namespace():
    busy = Candidate(0, [prompt(DOCUMENT + "Who?")], 1)
    assert choose(prompt(DOCUMENT + "When?"), [replica(), busy], 4) == 1
    assert choose(prompt(DOCUMENT + "When?", "another tenant"), [replica(), busy], 4) == 0


def test_round_robin_looks_only_at_whose_turn_it_is():
    assert choose(None, [replica(200, last_turn=2), replica(running=9, last_turn=1)], 0) == 1


def test_a_stream_is_taken_up_where_it_broke_or_not_at_all():
    def attempt(*texts):
        yield from map(Delta, texts)
        yield end

    end = Finished(Reply())
    assert list(_resumed(attempt("a", "b", "c"), [Delta("a"), Delta("b")])) == [Delta("c"), end]
    for other in (attempt("a", "x", "c"), attempt("a")):
        with pytest.raises(BackendError, match="another reply"):
            list(_resumed(other, [Delta("a"), Delta("b")]))


@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 0},
        {"routing": "random"},
        {"max_lead": 0},
        {"timeout": 0},
        {"memory": "much"},
        {"step_tokens": 7},
    ],
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(InvalidRequest, match=next(iter(settings))):
        ReplicaBackend(**settings)


def test_a_stored_reply_needs_neither_ray_nor_torch(dense, tmp_path):
    with Session.open(tmp_path / "store.db") as session:
        session.generate([1, 2, 3], model=dense, max_tokens=2)
    code = """
        import sys
        from continuum import BackendError, BackendRegistry, Session
        from continuum.backends import ReplicaBackend
        sys.modules["ray"] = None
        backends = BackendRegistry()
        backends.register("hf", ReplicaBackend())
        with Session.open(sys.argv[1], backends=backends, model=sys.argv[2]) as session:
            print(session.generate([1, 2, 3], max_tokens=2).step.served_by, "torch" in sys.modules)
            try:
                session.generate([4])
            except BackendError as error:
                print(error)
    """
    printed = python(code, tmp_path / "store.db", dense)
    assert printed.startswith("memo False\na fleet of replicas needs ray: pip install")
