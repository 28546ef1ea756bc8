"""Money in `stats` and in the report."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from continuum import Session
from continuum.prices import Prices
from continuum.reporting.advice import best_changes
from continuum.reporting.repricing import PricedHistory
from continuum.store.store import Store
from tests.support.billing import CLAUDE, CLAUDE_USAGE, GPT, billing, costs
from tests.support.commands import as_json, continuum
from tests.support.providers import KEY
from tests.support.released import released  # noqa: F401
from tests.support.sdks import Api
from tests.support.serving import remote_backends
from tests.support.sessions import user
from tests.support.spending import work

MODELS = (f"openai:{GPT}", f"anthropic:{CLAUDE}")


def money(stats):
    names = ("money_spent", "money_saved", "cache_discount", "unpriced_calls")
    return pytest.approx([stats[name] for name in names])


def test_stats_keeps_recorded_costs_and_reprices_on_request(provider, tmp_path):
    provider.rule, db = billing, tmp_path / "a.db"
    with Session.open(db, backends=remote_backends(provider), prices={"own": (10, 0)}) as session:
        for model in [MODELS[0]] * 11 + ["openai:own", "openai:unheard-of"]:
            session.chat(user("hi"), model=model)
    assert money(as_json("stats", db)) == [0.16 + 1, 1.6, 0.12, 1]
    assert money(as_json("stats", db, "--price", f"{GPT}=4,16")) == [0.32 + 1, 3.2, 0.24, 1]
    assert money(as_json("stats", db)["by_model"]["openai:unheard-of"]) == [None, None, None, 1]
    printed = continuum("stats", db, "--price", "gpt=1,1")
    assert f"'gpt' matches no model; those seen are 'openai:{GPT}', " in printed.stderr
    line = "$1.16 spent, $1.60 saved, $0.12 provider's cache discount; 1 call had no price\n"
    assert printed.stdout.endswith(line)


def test_a_released_store_is_priced_and_so_are_hits_on_it(released, provider, tmp_path):  # noqa: F811
    hour = CLAUDE_USAGE | {"cache_creation": {"ephemeral_1h_input_tokens": 40_000}}
    provider.rule = lambda seen: billing(seen, hour if "messages" in seen.path else None)
    code = """
        import sys
        from continuum import BackendRegistry, Session
        from continuum.backends import AnthropicBackend, FunctionBackend, OpenAIBackend
        db, root, key, *models = sys.argv[1:]
        backends, asked = BackendRegistry(), [{"role": "user", "content": "hi"}]
        backends.register("openai", OpenAIBackend(root + "/v1", key))
        backends.register("anthropic", AnthropicBackend(root, key))
        backends.register("fn", FunctionBackend(lambda request: "ok"))
        with Session.open(db, backends=backends) as session:
            for model in [*models, "fn:gpt-4.1"] * 2:
                session.chat(asked, model=model)
            session.chat(asked, model=models[0], temperature=1)
    """
    released(code, db := tmp_path / "a.db", provider.root, KEY, *MODELS)
    assert money(as_json("stats", db)) == [0.16 + 0.33 + 0.16, 0.16 + 0.33, 0.12 + 0.15 + 0.12, 2]
    with Session.open(db, backends=remote_backends(provider)) as session:
        steps = [session.chat(user("hi"), model=model).step for model in MODELS]
    assert [*map(costs, steps)] == [(0, 0.16, 0), (0, 0.33, 0)] and len(provider.seen) == 3


def changes(db):
    with Store.open(db, readonly=True) as store:
        return best_changes(PricedHistory(store, Prices()), 9)


def test_only_misses_that_a_setting_would_have_served_are_advised_on(provider, tmp_path):
    provider.rule, db, now = billing, tmp_path / "a.db", [1.8e9]
    backends = remote_backends(provider)
    with Session.open(db, backends=backends, clock=lambda: now[0], model=MODELS[0]) as session:
        for number in range(4):
            now[0] += 10
            session.chat(user("brief"), ttl=5, name="brief")
            session.chat(user(f"new {number}"), temperature=1, name="new")
            session.chat(user(f"off {number % 3}"), cache="off", name="off")
    found = [(round(c.dollars, 9), c.place, c.num_calls) for c in changes(db)]
    assert found == [(0.48, "brief", 3), (0.16, "off", 1)]


def test_the_report_opens_with_money_and_the_best_three_changes(provider, tmp_path):
    work(db := tmp_path / "a.db", provider)
    with Session.open(db) as session, session.step("<script>alert(1)</script>"):
        Api("chat", provider).ask(session.wrap(Api("chat", provider).client()), model="<b>own")
    sites = {s.rpartition(" in ")[2]: t for s, t in as_json("stats", db)["by_site"].items()}
    prefix, breaker, sampled = changes(db)
    assert [c.place.rpartition(" in ")[2] for c in (prefix, breaker, sampled)] == [
        *("answer", "triage", "summarise")
    ]
    # Of nine prompts, one is written at 1.25 and eight are read: at 0.1 for Claude, 0.25 for GPT.
    claude, gpt = (sites[name]["total_tokens"] / 18e6 for name in ("answer", "triage"))
    assert prefix.dollars == pytest.approx(3 * claude * (9 - 1.25 - 0.8), rel=0.02)
    assert breaker.dollars == pytest.approx(2 * gpt * 8 * 0.75, rel=0.03)
    assert sampled.dollars == pytest.approx(sites["summarise"]["money_spent"] * 2 / 3)

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    continuum("report", db, "--output", tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        stats = as_json("stats", db)
        for name in ("spent", "saved"):
            assert page.inner_text(f"#{name}") == f"${stats[f'money_{name}']:.2f}"
        first, second, third = page.locator(".change").all_inner_texts()
        assert "prompt_cache=True" in first and "spending.py" in first and "It is 09:" in second
        assert "sampled='replay'" in third and "<b>own" in page.inner_text("#models")
        assert page.inner_text("#unpriced").startswith("1 of 40 calls had no price")
        assert "in triage" in page.inner_text("#sites") and not page.locator("script").count()
        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 420
