"""The commands that read and look after a store."""

import shutil
import tracemalloc
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from continuum import Graph, Session
from tests.support.commands import as_json, continuum, write_log
from tests.support.sessions import ECHO, Echo, tokens, user
from tests.support.stores import contents, flip, kind, new_store, segments  # noqa: F401

HOSTILE = "<script>alert(1)</script>[red]\x1b[2J"


@pytest.fixture
def db(dense, new_store, kind):  # noqa: F811
    db, g, now = new_store(kind), Graph(), [1e9]
    g.output(
        g.tool(
            "count",
            len,
            g.map("each", lambda text: g.llm("ask", text, model=ECHO), g.input("texts")),
        )
    )
    with Session.open(db, backends=Echo().backends, clock=lambda: now[0]) as session:
        session.chat(user("old one"), model=ECHO, temperature=1)
    with Session.open(db, backends=Echo().backends, namespace="shop") as session:
        for texts in (["one two three"], ["one two three", HOSTILE]):
            session.run(g, {"texts": texts}, run_id=HOSTILE + str(len(texts)))
        for length in (40, 50):
            session.generate(tokens(length), model=dense, max_tokens=1, name=HOSTILE)
    return db


def test_stats_groups_the_history_and_prices_it(db, dense):
    before = contents(db)
    stats = as_json("stats", "--store", db, "--price", f"{ECHO}=1e6,2e6", "--price", "10e6,0,1e6")

    def calls(grouping):
        return {label: totals["calls"] for label, totals in stats[f"by_{grouping}"].items()}

    assert calls("tier") == {"backend": 4, "memo": 1, "prefix_kv": 1}
    assert calls("name") == {"chat": 1, "each[]/ask": 3, HOSTILE: 2}
    assert (calls("reason"), calls("namespace")) == (
        {"sampled": 1, "first_seen": 4},
        {"": 1, "shop": 5},
    )
    assert (calls("model"), sorted(calls("run").values())) == ({ECHO: 4, dense: 2}, [1, 1, 1, 1, 2])
    assert (stats["tokens_saved"], stats["money_saved"]) == (3 + 40, (3 + 2 * 4) + 40 * 9)
    assert stats["by_tier"]["prefix_kv"]["seconds_saved"] > 0
    assert [
        as_json("stats", db, *window)["calls"]
        for window in (("--since", "1d"), ("--until", "2002-01-01"))
    ] == [5, 1]
    assert contents(db) == before


def test_users_text_stays_text_in_the_terminal(db):
    for command in (("stats", "--by", "name"), ("explain", "each[1]/ask")):
        printed = continuum(*command, "--store", db).stdout
        assert "\x1b" not in printed and "[red]" in printed.replace("\n", "")


def test_explain_reads_a_stored_step_back(db):
    newest = as_json("explain", "--store", db)
    assert (
        "prompt[40] is" in newest["explanation"]
        and "cost: 10 prompt tokens, from token 40 on" in newest["explanation"]
    )
    assert as_json("explain", newest["id"], "--store", db) == newest
    assert "has no step 'nope'" in continuum("explain", "nope", "--store", db, code=2).stderr


def test_check_finds_damage_and_fix_drops_it(db):
    assert as_json("check", db)["ok"]
    flip(segments(db)[0], 0)
    segments(db)[0].with_name("orphan.seg").write_bytes(b"left by a killed writer")
    assert as_json("check", db, code=1)["orphans"] == 1
    assert "altered" in continuum("check", db, code=1).stdout
    assert as_json("check", db, "--fix")["fixed"]
    assert (as_json("check", db)["problems"], segments(db)) == ([], [])


def test_prune_forgets_and_shrinks_and_the_evictions_are_counted(db):
    # An empty SQLite file already takes some room.
    least, limit = (90_000, 100_000) if isinstance(db, Path) else (30_000, 20_000)
    assert as_json("prune", db, "--model", ECHO)["bytes_after"] > least
    assert {tier["tier"]: tier["entries"] for tier in as_json("stats", db)["stored"]}["memo"] == 2
    assert as_json("prune", db, "--disk", limit)["bytes_after"] <= limit
    assert (as_json("stats", db)["evictions"]["layer_kv"], segments(db)) == (2, [])


def test_no_command_makes_a_store_where_there_is_none(new_store, kind):  # noqa: F811
    db = new_store(kind)
    for command in ("stats", "explain", "check", "check --fix", "prune", "report", "export out"):
        assert "no store at" in continuum(*command.split(), "--store", db, code=2).stderr
    assert contents(db) == {}


def test_simulate_prints_the_hit_rate_beside_lru_and_the_optimum(tmp_path):
    trace = [{"input_length": 1000, "hash_ids": ids} for ids in ([1, 2], [1, 2], [3, 4], [1, 5])]
    rates = as_json("simulate", write_log(tmp_path / "trace", trace), "--blocks", 2)
    assert rates["token_hit_rate"] == rates["lru_token_hit_rate"] == 0.25
    assert rates["optimal_token_hit_rate"] == (1000 + 512) / 4000


@pytest.mark.parametrize("kind", ["bucket"])
def test_commands_take_the_url_from_the_environment_and_never_show_its_password(
    db, dense, tmp_path
):
    log = write_log(tmp_path / "log", [{"messages": user("Hi"), "max_tokens": 1}] * 2)
    commands = {
        f"run {log} --model {dense}": 0,
        f"report -o {tmp_path}/page": 0,
        f"export {tmp_path}/out": 0,
        f"import {tmp_path}/out": 0,
        "explain nope": 2,
        "stats --help": 0,
    }
    results = [
        continuum(*command.split(), code=code, env={"CONTINUUM_STORE": db})
        for command, code in commands.items()
    ]
    shown = "".join(result.output for result in results) + (tmp_path / "page").read_text()
    assert "postgresql://tester@127.0.0.1" in shown and "s3cr3t" not in shown
    assert as_json("stats", db)["calls"] == 8 and "s3cr3t" not in repr(contents(db))


@pytest.mark.parametrize("kind", ["sqlite"])
def test_the_report_shows_runs_and_misses_and_a_script_tag_as_text(db, tmp_path):
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("no Chromium on PATH")
    continuum("report", db, "--output", tmp_path / "report.html")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(), []
        for event in ("dialog", "request", "pageerror"):
            page.on(event, events.append)
        page.goto((tmp_path / "report.html").as_uri())
        assert (
            page.inner_text("#calls"),
            page.locator(".run").count(),
            page.locator("script").count(),
        ) == ("6", 4, 0)
        colours = [
            page.locator(f".node.{tier} rect").first.evaluate("r => getComputedStyle(r).stroke")
            for tier in ("memo", "backend", "plain")
        ]
        assert len(set(colours)) == 3 and page.locator(".timeline .track.prefix_kv i").is_visible()
        assert "<script>alert(1)</script>" in page.inner_text(
            "#misses"
        ) and "layer_kv" in page.inner_text("#occupancy")
        assert len(events) == 1  # the page itself


@pytest.mark.parametrize("command", ["explain", "stats", "report", "check"])
def test_commands_hold_only_a_few_requests_at_a_time(long_requests, command, tmp_path):
    arguments = (command, "--store", long_requests, *["-o", tmp_path / "r"] * (command == "report"))
    continuum(*arguments)  # for its imports
    tracemalloc.start()
    try:
        continuum(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 12e6  # of 20 MB, twice
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def long_requests(tmp_path_factory):
    with Session.open(
        db := tmp_path_factory.mktemp("long") / "a.db", backends=Echo(lambda _: "ok").backends
    ) as session:
        for number in range(40):
            session.chat(user("long " * 100_000 + str(number)), model=ECHO)
    return db
