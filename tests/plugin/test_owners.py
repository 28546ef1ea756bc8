"""Each call is in the recording of the test, fixture or module that made it."""

import re

import openai.resources  # noqa: F401

SHARED = """
    import pytest
    from helpers import ask

    @pytest.fixture(scope="session")
    def plan():
        yield ask("plan")
        ask("goodbye")
"""
TESTS = """
    import pytest
    from helpers import ask

    TITLE = ask("title")

    @pytest.fixture(scope="module", params=["x", "y"])
    def draft(request, plan):
        return ask(plan, request.param)

    @pytest.fixture
    def own():
        return ask("the same in every test")

    @pytest.mark.parametrize("n", range(2))
    def test_draft(draft, own, n):
        ask(TITLE, draft, own)

    class TestLate:
        @pytest.fixture(scope="class")
        @classmethod
        def outline(cls):
            return ask("outline")

        def test_asks_midway(self, request):
            ask(ask("first"), request.getfixturevalue("plan"), request.getfixturevalue("outline"))
"""
REVERSED = """
    import pytest

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(items):
        items.reverse()
"""


def test_tests_that_share_fixtures_replay_in_any_order_and_alone(suite, provider):
    suite.write(SHARED, "conftest"), suite.write(TESTS), suite.write(REVERSED, "backwards")
    suite.run("record").assert_outcomes(passed=5)
    recorded = suite.state()
    assert {name for name in recorded if "test_" not in name} == {
        *("fixture.plan.yaml", "fixture.plan.teardown.yaml", "fixture.draft.yaml"),
        *("TestLate.fixture.outline.yaml", "import.yaml"),
    }
    suite.pytester.syspathinsert()
    suite.run("replay", "-p", "backwards").assert_outcomes(passed=5)
    suite.run("replay", "-k", "y-1").assert_outcomes(passed=1)
    suite.run("record", "-k", "midway").assert_outcomes(passed=1)
    assert (len(provider.seen), suite.state()) == (16, recorded)


def test_workers_refresh_a_shared_fixture_once(suite, provider):
    suite.write(SHARED, "conftest"), suite.write(TESTS)
    suite.run("record").assert_outcomes(passed=5)
    for mode in ("refresh", "replay"):
        result = suite.run(mode, "-p", "xdist.plugin", "-n", "2", apart=True)
        result.assert_outcomes(passed=5)
        assert len(provider.seen) == 2 * 16
    result.stdout.re_match_lines([r"continuum: model calls: \d+ replayed$"])


def test_parameters_that_are_no_file_names_get_a_portable_file_each(suite, provider):
    suite.write(r"""
        import pytest
        from helpers import ask

        NAMES = ["a", "A", "a/b", "a:b", "../../up", "a\\b", "é ☕", "x" * 400, "x" * 401, "", "a."]

        @pytest.mark.parametrize("name", NAMES)
        def test_name(name):
            assert ask("the same") == f"reply {NAMES.index(name) + 1}"
    """)
    for mode in ("record", "replay"):
        suite.run(mode).assert_outcomes(passed=11)
    files = suite.files()
    assert len({name.lower() for name in files}) == len(provider.seen) == 11
    assert all(re.fullmatch(r"[\w.\[\]-]{1,100}", name, re.ASCII) for name in files)
    assert {path.parent for path in files.values()} == {suite.path / "recordings" / "test_agent"}


def test_a_call_that_belongs_to_nothing_is_refused(suite, provider):
    suite.write("def test_nothing(): pass")
    swallowing = """
        import helpers

        def pytest_runtestloop():
            try:
                helpers.ask("hi")
            except Exception:
                pass
    """
    suite.write(swallowing, "conftest")
    result = suite.run("replay")
    assert result.ret == 1 and "outside every test" in result.stdout.str() and not provider.seen
