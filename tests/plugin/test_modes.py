"""What record, replay and refresh do."""

import anthropic  # noqa: F401
import openai.resources  # noqa: F401
import orjson
import pytest

from tests.support.providers import RICH, Turn
from tests.support.sessions import ROOT

ONE = """
    import os
    from helpers import ask

    def test_one():
        for text in os.environ["ASKED"].split(","):
            print("got", ask(text, user=os.urandom(4).hex()))
"""


@pytest.fixture
def asking(suite, monkeypatch):
    suite.write(ONE)

    def run(mode, asked):
        monkeypatch.setenv("ASKED", asked)
        return suite.run(mode, "-s")

    return run


def got(result):
    return [line.partition("got ")[2] for line in result.outlines if "got reply" in line]


def test_the_example_replays_with_a_dummy_key_and_leaves_its_recordings_alone(suite, provider):
    suite.write((ROOT / "examples/replay_suite/test_triage.py").read_text())
    provider.script = [Turn("Billing."), Turn("Technical.")]
    suite.run("record").stdout.fnmatch_lines(["continuum: model calls: 2 recorded", "*2 passed*"])
    recorded = suite.state()
    for mode in ("replay", "record"):
        suite.run(mode).stdout.fnmatch_lines(["continuum: model calls: 2 replayed", "*2 passed*"])
    assert (len(provider.seen), len(recorded), suite.state()) == (2, 2, recorded)


def test_without_its_flag_it_records_nothing_and_imports_nothing_more(suite, provider):
    suite.write("""
        import sys

        def test_idle():
            loaded = {name for name in sys.modules if name.startswith(("continuum", "orjson"))}
            assert all("continuum.integrations.pytest".startswith(name) for name in loaded)
    """)
    result = suite.run(None, apart=True)
    assert result.ret == 0 and "continuum:" not in result.stdout.str() and not suite.files()


def test_every_api_replays_plain_streamed_async_and_in_threads(suite, provider):
    suite.write("""
        import asyncio, pathlib, pytest
        from concurrent.futures import ThreadPoolExecutor
        from types import SimpleNamespace
        from os import environ
        from tests.support.sdks import Api

        AT = SimpleNamespace(url=environ["OPENAI_BASE_URL"], root=environ["ANTHROPIC_BASE_URL"])

        @pytest.mark.parametrize("name", ["chat", "responses", "messages"])
        def test_api(name):
            api = Api(name, AT)
            client = api.client()

            async def both():
                async with api.client(is_async=True) as own:
                    return await asyncio.gather(api.ask(own, "c", None), api.astream(own, "d"))

            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(lambda text: api.ask(client, text, None), "wxyz"))
            results += [api.ask(client, "a", None), api.stream(client, "a", None)]
            results += asyncio.run(both())
            said = repr([result.model_dump(warnings=False) for result in results])
            before = pathlib.Path(name)
            assert not before.exists() or before.read_text() == said
            before.write_text(said)
    """)
    provider.rule = lambda seen: Turn(**RICH)
    suite.run("record").assert_outcomes(passed=3)
    suite.run("replay").stdout.fnmatch_lines(["*: 24 replayed", "*3 passed*"])
    assert len(provider.seen) == 24
    assert not any(b"  reply:" in content for content, _ in suite.state().values())


def test_embeddings_replay_with_a_line_for_each_vector(suite, provider):
    suite.write("""
        import openai

        def test_embed():
            made = openai.OpenAI().embeddings.create(
                model="e", input=["a", "b"], encoding_format="float"
            )
            assert [item.embedding for item in made.data] == [[0.5, 1e-7], [0.25, -1.0]]
    """)
    data = [{"index": n, "embedding": v} for n, v in enumerate([[0.5, 1e-7], [0.25, -1.0]])]
    provider.script = [Turn(body=orjson.dumps({"data": data, "usage": {"prompt_tokens": 2}}))]
    for mode in ("record", "replay"):
        suite.run(mode).assert_outcomes(passed=1)
    assert len(provider.seen) == 1
    assert "embedding: [0.25, -1.0]\n" in suite.files()["test_embed.yaml"].read_text()


def test_record_adds_what_is_missing_and_samples_keep_their_order(suite, asking, provider):
    assert got(asking("record", "a,a")) == ["reply 1", "reply 2"]
    before = suite.files()["test_one.yaml"].read_text()
    assert got(asking("record", "b,a,a,a")) == ["reply 3", "reply 1", "reply 2", "reply 4"]
    assert suite.files()["test_one.yaml"].read_text().startswith(before.removesuffix("...\n"))
    assert got(asking("replay", "a,a,a,b")) == ["reply 1", "reply 2", "reply 4", "reply 3"]
    assert len(provider.seen) == 4


def test_refresh_asks_again_and_drops_what_is_no_longer_asked(suite, asking, provider):
    asking("record", "a,b")
    assert got(asking("refresh", "b")) == got(asking("replay", "b")) == ["reply 3"]
    asking("replay", "a").assert_outcomes(failed=1)
    suite.write("def test_one(): pass")
    suite.run("refresh").assert_outcomes(passed=1)
    assert suite.files() == {}


def test_a_refresh_that_changes_only_ids_writes_nothing(suite, asking, provider):
    provider.rule = lambda seen: Turn("the same")
    asking("record", "a,b")
    recorded = suite.state()
    asking("refresh", "b,a").assert_outcomes(passed=1)
    assert (len(provider.seen), suite.state()) == (4, recorded)


def test_a_refresh_that_fails_loses_nothing(asking, provider):
    asking("record", "a,b")
    provider.script = [Turn(), Turn(status=500)]
    result = asking("refresh", "a,b")
    result.stdout.fnmatch_lines(["*1 recorded, 1 not recorded (no finished reply)", "*1 failed*"])
    assert got(asking("replay", "a,b")) == ["reply 3", "reply 2"]


def test_an_unrecorded_call_shows_how_the_nearest_differs(asking, provider, monkeypatch):
    asking("replay", "a").stdout.fnmatch_lines(["*is not recorded: there is no *test_one.yaml"])
    asking("record", "Name a fish,What is the capital of Austria?")
    asking("replay", "What is the capital of Australia?").stdout.fnmatch_lines(
        ["*call 2, messages*content differs*Australia*was*Austria*", "*--continuum=record*"]
    )
    asking("replay", "Name a fish,Name a fish").stdout.fnmatch_lines(["*call 1, but*more often*"])
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.root}/v2")
    asking("replay", "Name a fish").stdout.fnmatch_lines(["*call 1, but*another base URL*"])
    assert len(provider.seen) == 2


def test_no_way_of_hiding_an_unrecorded_call_passes_or_reaches_the_provider(suite, provider):
    suite.write("""
        import contextlib, subprocess, sys, threading, openai, pytest
        from helpers import ask

        def quietly(call=lambda: ask("hi")):
            with contextlib.suppress(Exception):
                call()

        def test_swallowed():
            quietly()

        def test_thread():
            (thread := threading.Thread(target=quietly)).start()
            thread.join()

        def test_skipped():
            quietly()
            pytest.skip()

        @pytest.mark.xfail
        def test_expected_to_fail():
            ask("hi")

        def test_other_route():
            quietly(lambda: openai.OpenAI().images.generate(prompt="a cat"))

        def test_state_at_the_provider():
            tools = [{"type": "web_search"}]
            quietly(lambda: openai.OpenAI().responses.create(model="m", input="hi", tools=tools))

        def test_child_process():
            subprocess.run([sys.executable, "-c", "import helpers; helpers.ask('hi')"])

        @pytest.fixture
        def ending():
            yield
            quietly()

        def test_teardown(ending):
            pass

        def test_innocent():
            pass
    """)
    suite.run("replay").assert_outcomes(failed=7, errors=1, passed=2)
    assert (provider.seen, suite.files()) == ([], {})


def test_what_the_programs_own_sessions_send_is_recorded_too(suite, provider):
    suite.write("""
        import continuum, openai
        from helpers import ask

        def test_sessions(tmp_path):
            with continuum.Session() as session:
                assert ask("a", client=session.wrap(openai.OpenAI())) == "reply 1"
                assert session.generate("b", model="openai:m").text == "reply 2"
            with continuum.enable(tmp_path / "own.db"):
                assert ask("c") == "reply 3"
            assert ask("d") == "reply 4"
    """)
    for mode in ("record", "replay"):
        suite.run(mode, apart=True).assert_outcomes(passed=1)
    assert len(provider.seen) == 4
