"""Masks and memoised functions in recordings."""

import re

import pytest

from tests.support.providers import KEY, Turn

NOISY = """
    import uuid
    from helpers import ask

    def test_ticket(tmp_path):
        id = uuid.uuid4()
        assert ask(f"Close {id} in {tmp_path}") == f"Closed {id}"
"""
SEARCHING = """
    import os, random, continuum
    from helpers import ask

    API_KEY = os.environ["OPENAI_API_KEY"]
    session = continuum.Session()

    @continuum.memo
    def search(query):
        return {"key": API_KEY[:0] + os.environ["OPENAI_API_KEY"], "hits": (query, random.random())}

    @session.memo
    async def rank(hits):
        return random.random()

    def test_search():
        import asyncio
        hits = search("tickets")["hits"]
        assert ask(f"{hits} {asyncio.run(rank(hits))}") == "reply 1"
"""


def test_a_recording_replays_under_masks_that_were_set_after_it_was_made(suite, provider):
    provider.rule = lambda seen: Turn(f"Closed {seen.body['messages'][0]['content'].split()[1]}")
    suite.write(NOISY)
    suite.run("record").assert_outcomes(passed=1)
    before, failed = suite.state(), suite.run("replay", "--continuum-mask=uuids")
    assert "It would replay with --continuum-mask=temp_paths." in failed.stdout.str()
    suite.pytester.makeini("[pytest]\ncontinuum_mask =\n  uuids\n  temp_paths")
    for mode in ("replay", "record"):
        suite.run(mode).assert_outcomes(passed=1)
    assert len(provider.seen) == 1 and suite.state() == before
    assert suite.run("replay", "--continuum-mask=uuid").ret == pytest.ExitCode.USAGE_ERROR


def test_memoised_functions_are_recorded_and_replay_with_other_credentials(suite, provider):
    suite.write(SEARCHING)
    assert "1 recorded; memoised functions: 2 recorded" in suite.run("record").stdout.str()
    before = suite.state()
    [text] = (path.read_text() for path in suite.files().values())
    assert "query='tickets'" in text and KEY not in text
    for mode in ("replay", "record"):
        (result := suite.run(mode)).assert_outcomes(passed=1)
        assert "1 replayed; memoised functions: 2 replayed" in result.stdout.str()
    assert len(provider.seen) == 1 and suite.state() == before

    suite.write(SEARCHING.replace("(query, random", "(query + '!', random"))
    (result := suite.run("replay")).assert_outcomes(failed=1)
    assert re.search(
        r"search\(query='tickets'\) is not recorded.*\n.*has changed", result.stdout.str()
    )


def test_a_frameworks_random_ids_of_tool_calls_need_no_mask(suite, provider):
    suite.write("""
        import uuid
        from helpers import ask

        def test_round():
            call = {"id": uuid.uuid4().hex[:9], "function": {"name": "f", "arguments": "{}"}}
            result = {"role": "tool", "tool_call_id": call["id"], "content": "sun"}
            assert ask(messages=[{"role": "assistant", "tool_calls": [call]}, result]) == "reply 1"
    """)
    for mode in ("record", "replay"):
        suite.run(mode).assert_outcomes(passed=1)
    assert len(provider.seen) == 1
