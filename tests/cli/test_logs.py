"""`run` and `analyze`, and logs as people save them."""

import gzip
import json

import pytest

from tests.support.commands import as_json, continuum, write_log
from tests.support.models import SMOL
from tests.support.sessions import cold, user

RULES = "Answer questions about the harbour, briefly and politely. " * 6
SYSTEM = {"role": "system", "content": RULES}
REQUESTS = [
    {"messages": [SYSTEM, *user(text)], "max_tokens": 3} for text in ("Café?", "Tides?", "Café?")
]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
CLEAN = "\n".join(LINES) + "\n"


def as_parts(request):
    messages = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} for m in request["messages"]
    ]
    return {**request, "messages": messages, "stream": True, "model": "theirs", "stop": None}


FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF and blank lines": ("\r\n" + "\r\n \r\n".join(LINES)).encode(),
    "array": json.dumps(REQUESTS, indent=2).encode(),
    "one after another": "\n".join(json.dumps(request, indent=2) for request in REQUESTS).encode(),
    "batch": "\n".join(
        json.dumps({"custom_id": "x", "url": "/v1/chat/completions", "body": r}) for r in REQUESTS
    ).encode(),
    "parts": "\n".join(
        json.dumps(as_parts(r)) if n else LINES[0] for n, r in enumerate(REQUESTS)
    ).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


def test_run_writes_the_replies_and_a_second_run_computes_nothing(dense, tmp_path):
    command = (
        "run",
        write_log(tmp_path / "log", REQUESTS),
        "--model",
        dense,
        "--store",
        tmp_path / "a.db",
        "--max-tokens",
        5,
    )
    first, second = as_json(*command), as_json(*command, "--output", tmp_path / "out")
    texts = [cold(request["messages"], dense, max_tokens=5).text for request in REQUESTS]
    written = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    assert (
        [reply["text"] for reply in first["replies"]]
        == [reply["text"] for reply in written]
        == texts
    )
    assert [reply["tier"] for reply in first["replies"]] == ["backend", "prefix_kv", "memo"]
    assert (second["tokens_processed"], second["compute_steps"], second["hit_rate"]) == (0, 0, 1)
    ideal = as_json("analyze", tmp_path / "log", "--model", dense)
    assert (ideal["ideal_tokens_saved"], ideal["exact_repeats"]) == (first["tokens_saved"], 1)


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(dense, tmp_path, form):
    (tmp_path / "log").write_bytes(FORMS[form])
    for command in (("analyze",), ("run", "--store", ":memory:")):
        expected = continuum(*command, "-", "-m", dense, "--json", input=CLEAN.encode()).stdout
        assert continuum(*command, tmp_path / "log", "-m", dense, "--json").stdout == expected


@pytest.mark.parametrize(
    ("third_line", "cause"),
    [
        (LINES[0][:-9].encode(), "not valid JSON"),
        (b"7", "expected a JSON object"),
        (b'{"prompt": "Hi"}', "needs 'messages'"),
        (b'{"messages": [{"role": "robot", "content": ""}]}', "messages[0].role"),
        (b'{"messages": [], "top_p": NaN}', "NaN"),
        (LINES[0].encode("cp1252"), "save the file as UTF-8"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested deeper than the limit"),
        (b'{"a":' + b"[" * 10**5, "nested deeper than the limit"),
        (b"x" * 2**24, "longer than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_line_is_named_before_any_work_starts(dense, tmp_path, third_line, cause):
    (tmp_path / "log").write_bytes(LINES[0].encode() + b"\n\n" + third_line)
    result = continuum(
        "run", tmp_path / "log", "-m", dense, "-s", tmp_path / "a.db", "--json", code=2
    )
    assert "line 3: " in result.stderr and cause in result.stderr
    assert (result.stdout, (tmp_path / "a.db").exists()) == ("", False)


def test_a_request_that_fails_does_not_stop_the_others(dense, tmp_path):
    log = write_log(tmp_path / "log", [{"messages": user("x" * 5000)}, REQUESTS[0]])
    failed, served = as_json("run", log, "-m", dense, "-s", ":memory:", "--concurrency", 2, code=1)[
        "replies"
    ]
    assert "context of 4096" in failed["error"] and served["output_tokens"] == 3
    assert "unknown backend" in continuum("run", log, "-m", "no:m", "-s", ":memory:", code=2).stderr
    assert (
        "would overwrite"
        in continuum("run", log, "-m", dense, "-s", ":memory:", "-o", log, code=2).stderr
    )


def with_system(prefix):
    return lambda n: {
        "messages": [{"role": "system", "content": prefix(n) + RULES}, *user(f"Question {n}")]
    }


def with_tools(n):
    tools = [
        {"type": "function", "function": {"name": name, "description": RULES}} for name in "abcd"
    ]
    return {"messages": [SYSTEM, *user(f"Question {n}")], "tools": tools[n % 4 :] + tools[: n % 4]}


def with_sliding_history(n):
    turns = [
        [*user(f"{k} {RULES}"), {"role": "assistant", "content": f"Answer {k}"}]
        for k in range(n + 1)
    ]
    return {"messages": [SYSTEM, *(message for turn in turns[-3:] for message in turn)][:-1]}


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (with_system(lambda n: f"Now: 2026-03-0{n + 1}T09:{n}5:00Z. "), "timestamp"),
        (with_system(lambda n: f"It is Monday, March {n + 1}, 2026 at 9:0{n} PM. "), "timestamp"),
        (with_system(lambda n: f"Trace {n}f3a9c1e-0000-4000-8000-00000000000{n}. "), "identifier"),
        (with_system(lambda n: f"The plan is {'abcdef'[n] * 5}.\n"), "system_prompt"),
        (with_tools, "reordered_tools"),
        (with_sliding_history, "rewritten_history"),
        (with_system(lambda n: "Founded on 2001-02-03. "), None),
    ],
)
def test_analyze_names_what_breaks_the_prefix(dense, tmp_path, make, kind):
    log = write_log(tmp_path / "log", map(make, range(6)))
    assert [breaker["kind"] for breaker in as_json("analyze", log, "-m", dense)["breakers"]] == [
        kind
    ] * bool(kind)


def test_a_breakers_saving_is_what_mending_it_really_saves(dense, tmp_path):
    def computed(report):
        return report["total_tokens"] - report["ideal_prefix_tokens"]

    broken, mended = (
        as_json(
            "analyze",
            write_log(tmp_path / "log", map(with_system(stamp), range(6))),
            "-m",
            dense,
            "--memory",
            "50kB",
            "--memory",
            "1GB",
        )
        for stamp in (lambda n: f"09:1{n} ", lambda n: "09:10 ")
    )
    assert (
        broken["breakers"][0]["tokens_saved_if_mended"]
        == computed(broken) - computed(mended)
        > 1500
    )
    small, large = (budget["tokens_saved"] for budget in mended["by_memory"])
    assert (small, large) == (5 * 6 * 16, mended["ideal_prefix_tokens"])  # six pages fit in 50 kB


@pytest.mark.real
@pytest.mark.soak
def test_run_reuses_what_analyze_foretells_on_a_real_log(data, tmp_path):
    log = data / "workloads/fewshot.jsonl"
    ideal = as_json("analyze", log, "-m", SMOL)
    ran = as_json("run", log, "-m", SMOL, "-s", tmp_path / "a.db", "--max-tokens", 1)
    assert (ran["total_tokens"], ran["tokens_saved"]) == (
        ideal["total_tokens"],
        ideal["ideal_prefix_tokens"],
    )
    assert round(ideal["ideal_prefix_reuse"], 3) == 0.914
