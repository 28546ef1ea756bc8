"""After Ctrl-C, wherever it falls, the session works on, as it must in a notebook."""

import json

import pytest

from tests.support.sessions import python
from tests.support.stores import new_store  # noqa: F401

CAMPAIGN = """
    import faulthandler, json, random, signal, statistics, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    from continuum import Graph, Session
    from continuum.store.check import check_at
    from tests.support.sessions import ECHO, Echo, tokens, user

    db, model, way, wanted = *sys.argv[1:4], int(sys.argv[4])
    errors, tracebacks, generator = [], [], random.Random(0)
    threading.excepthook = lambda failure: errors.append(repr(failure.exc_value))

    def ctrl_c(*_):
        global is_armed
        if is_armed:  # on a busy machine the timer may go off after its call
            is_armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, ctrl_c)
    echo = Echo(lambda request: request.messages[0]["content"])
    session, pool = Session.open(db, backends=echo.backends, model=model), ThreadPoolExecutor(1)

    def call(number, **options):
        if model != ECHO:
            prompt = [*tokens(20), *tokens(20, number)]
            return session.generate(prompt, max_tokens=2, logprobs=9, **options).logprobs
        if way == "graph":
            g = Graph()
            g.output(g.llm("b", g.llm("a", f"{number} " * 200, **options), **options))
            return session.run(g, run_id=None if options else str(number))[0].text
        return "".join(map(str, session.stream(user(f"{number} " * 200), **options)))

    seconds = []
    for number in range(9):
        began = time.perf_counter()
        call(number)
        seconds.append(time.perf_counter() - began)
    while len(tracebacks) < wanted:
        number += 1
        faulthandler.dump_traceback_later(60, exit=True)
        delay = generator.uniform(1e-6, statistics.median(seconds))
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            call(number)
            is_armed = False
        except KeyboardInterrupt as interrupt:
            tracebacks.append(interrupt)  # a notebook keeps them too, with all their frames
        # On another thread, which is not let in by a lock that this one has kept.
        assert pool.submit(call, number).result() == call(number, cache="off")
        if way != "graph":
            call(number)
            assert session.metrics().steps[-1].memo_hit
    session.cache_stats()
    session.cache().audit()
    session.close()
    print(json.dumps([errors, check_at(db, fix=False).problems if db != ":memory:" else []]))
"""


@pytest.mark.parametrize(
    ("kind", "way", "count"),
    [
        ("sqlite", "function", 200),
        ("memory", "function", 100),
        ("no blobs", "function", 30),
        ("sqlite", "graph", 50),
        ("sqlite", "engine", 40),
        *(
            pytest.param("sqlite", way, 1000, marks=pytest.mark.soak)
            for way in ("function", "graph", "engine")
        ),
    ],
)
def test_interrupts_leave_no_hang_and_no_exception_in_a_thread(request, kind, way, count):
    db = ":memory:" if kind == "memory" else request.getfixturevalue("new_store")(kind)
    model = request.getfixturevalue("hybrid") if way == "engine" else "fn:echo"
    assert json.loads(python(CAMPAIGN, db, model, way, count)) == [[], []]
