"""`analyze` holds little in memory, needs no model's libraries, and finds the longest prefix."""

import json
import math
import random
import tracemalloc
from array import array

import pytest

from continuum.keys import common_prefix_len
from continuum.reporting import prefixes, scratch
from continuum.reporting.analysis import analyze
from continuum.reporting.logs import Reading, read_log
from tests.support.log_formats import WRITERS, Chat, lines
from tests.support.sessions import python, user


@pytest.mark.parametrize("lifetimes", [[math.inf], [3, 40]])
def test_the_tree_agrees_with_comparing_every_pair(monkeypatch, lifetimes):
    monkeypatch.setattr(prefixes, "BLOCK_TOKENS", 3)
    draw, tree, earlier = random.Random(0), prefixes.PrefixTree(), []
    for now in range(400):
        tokens = array("i", draw.choices([1, 256, -7], [8, 1, 1], k=draw.randint(1, 14)))
        model, lifetime = draw.choice("ab"), draw.choice(lifetimes)
        alive = [other for name, other, end in earlier if name == model and end >= now]
        longest = max((common_prefix_len(tokens, other) for other in alive), default=0)
        assert tree.add(model, tokens, now, lifetime) == min(longest, len(tokens) - 1)
        earlier.append((model, tokens, now + lifetime))


@pytest.mark.parametrize("dump", [lines, json.dumps])
@pytest.mark.soak
def test_ten_times_the_log_takes_less_than_twice_the_memory(write, monkeypatch, dump):
    monkeypatch.setattr(scratch, "_RECENT_BYTES", 20_000)

    def peak(num_requests):
        log = [{"messages": user(f"{n} " + "-" * 2400)} for n in range(num_requests)]
        path = str(write(dump(log)))
        tracemalloc.start()
        try:
            assert analyze(read_log(path, Reading())).requests == num_requests
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(600) < 2 * peak(60)


def test_it_imports_no_library_of_the_local_models(write):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "tokenizers", "numpy"]))
        from continuum.cli import main
        main()
    """
    found = json.loads(python(code, "analyze", write(WRITERS["cassette"](Chat())), "--json"))
    assert found["estimated"] and found["requests"] == 4 and found["input_cost"] > 0
