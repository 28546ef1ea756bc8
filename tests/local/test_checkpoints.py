"""Where a hybrid model's recurrent state is saved, and what later requests gain."""

import asyncio
import time

import pytest

from continuum import Graph, InvalidRequest, Session
from continuum.backends import LocalBackend
from tests.support.models import CHATML_WITH_TAIL
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user

DOCUMENT = "The harbour opens at six and closes at dusk. " * 12
QUESTIONS = [f"{letter} asks a long question about it, at some length." * 2 for letter in "ABCDEF"]
USER_TAG = 6  # <|im_start|> and "user\n"; a seeded model has a token for each byte


def test_six_questions_prefill_their_document_once_on_the_first_run(model):
    g = Graph()
    doc = g.input("doc")
    for n, question in enumerate(QUESTIONS):
        g.output(
            g.llm(
                f"q{n}", g.prompt(f"p{n}", "{doc}|{q}", doc=doc, q=question), model=model, **EXACT
            )
        )
    replies = local_session().run(g, {"doc": DOCUMENT})
    for reply, question in zip(replies, QUESTIONS, strict=True):
        assert same_bits(reply, cold(user(f"{DOCUMENT}|{question}"), model, **EXACT))
    assert [r.step.prefix_hit_len for r in replies] == [0] + [USER_TAG + len(DOCUMENT) + 1] * 5


def test_a_node_that_waits_for_another_finds_a_checkpoint_where_their_prompts_part(hybrid):
    g = Graph()
    doc = g.input("doc")
    first = g.llm("first", g.prompt("p1", "{doc}|Summarise.", doc=doc), model=hybrid, max_tokens=3)
    g.output(
        first,
        g.llm("second", g.prompt("p2", "{doc}|Check {a}", doc=doc, a=first), model=hybrid, **EXACT),
    )
    first, second = local_session().run(g, {"doc": DOCUMENT})
    assert same_bits(second, cold(user(f"{DOCUMENT}|Check {first.text}"), hybrid, **EXACT))
    assert second.step.prefix_hit_len == USER_TAG + len(DOCUMENT) + 1


def test_a_second_run_resumes_at_the_end_of_the_templates_fixed_text(hybrid):
    g, session = Graph(), local_session()
    g.output(g.llm("a", g.prompt("p", DOCUMENT + "|{q}", q=g.input("q")), model=hybrid, **EXACT))
    session.run(g, {"q": "first"})
    [reply] = session.run(g, {"q": "second"})
    assert same_bits(reply, cold(user(f"{DOCUMENT}|second"), hybrid, **EXACT))
    assert reply.step.prefix_hit_len == USER_TAG + len(DOCUMENT) + 1


def test_concurrent_calls_wait_for_one_prefill_of_what_they_share(model, monkeypatch):
    from continuum.backends.local.engine.scheduler import Scheduler

    # Nothing runs until all have arrived, as when an earlier pass is still under way.
    schedule, seen = Scheduler.schedule, set()

    def schedule_when_all_are_here(scheduler):
        seen.update(scheduler.waiting)
        return schedule(scheduler) if len(seen) >= 6 else {}

    prompts = [[*tokens(600), n, *tokens(30, n)] for n in range(6)]
    alone = [cold(prompt, model, **EXACT) for prompt in prompts]
    monkeypatch.setattr(Scheduler, "schedule", schedule_when_all_are_here)
    session = local_session()

    async def together():
        return await asyncio.gather(*(session.agenerate(p, model=model, **EXACT) for p in prompts))

    replies = asyncio.run(together())
    assert all(map(same_bits, replies, alone))
    assert sorted(reply.step.prefix_hit_len for reply in replies) == [0] + [600] * 5


def test_the_next_turn_reuses_up_to_the_stable_boundary(seeded):
    model, session = seeded("qwen3_5", template=CHATML_WITH_TAIL), local_session()
    history, boundary = [], 0
    for turn in range(3):
        history += user(f"Question number {turn}?")
        reply = session.chat(history, model=model, **EXACT)
        assert same_bits(reply, cold(history, model, **EXACT))
        assert reply.step.prefix_hit_len == boundary
        boundary = reply.step.total_tokens - 6  # <think>, </think> and four newlines
        history.append({"role": "assistant", "content": "An answer."})


def test_another_question_resumes_after_the_system_prompt_or_before_the_last_turn(hybrid):
    session, system = local_session(), [{"role": "system", "content": DOCUMENT}]
    past = [*system, *user("Hello"), {"role": "assistant", "content": "Hi"}]
    session.chat([*past, *user("First")], model=hybrid, max_tokens=1)
    after_system = 8 + len(DOCUMENT) + 2 + USER_TAG
    for messages, reused in (
        ([*past, *user("Second")], after_system + 7 + 11 + 4 + USER_TAG),
        ([*system, *user("Anew")], after_system),
    ):
        reply = session.chat(messages, model=hybrid, **EXACT)
        assert same_bits(reply, cold(messages, hybrid, **EXACT))
        assert reply.step.prefix_hit_len == reused


def test_a_long_messages_last_paragraph_gets_a_checkpoint(hybrid):
    session = local_session()
    session.chat(user(f"{DOCUMENT}\n\nWhen?"), model=hybrid, max_tokens=1)
    reply = session.chat(messages := user(f"{DOCUMENT}\n\nIs it open?"), model=hybrid, **EXACT)
    assert same_bits(reply, cold(messages, hybrid, **EXACT))
    assert reply.step.prefix_hit_len == USER_TAG + len(DOCUMENT) + 2


@pytest.mark.parametrize(
    ("policy", "mode", "branches", "repeat"),
    [
        ("off", None, [0, 0, 0], 0),
        ("fine32", None, [0, 240, 240], 384),
        ("fine32", "chunk64", [0, 192, 192], 384),
        ("admission64", None, [0, 0, 288], 384),
        ("admission64", "hybrid64", [0, 0, 256], 384),
        ("admission64", "aligned", [0, 256, 256], 256),
        ("planned", "direct", [0, 0, 288], 384),
        ("planned", "chunk64", [0, 0, 256], 384),
    ],
)
def test_block_policies_and_modes_drive_the_engine(hybrid, policy, mode, branches, repeat):
    session = local_session(gdn_policy=policy, gdn_restore=mode)
    prompts = [[*tokens(300), n, *tokens(99, n)] for n in (1, 2, 3, 3)]
    replies = [session.generate(prompt, model=hybrid, **EXACT) for prompt in prompts]
    assert all(
        same_bits(r, cold(p, hybrid, **EXACT)) for r, p in zip(replies, prompts, strict=True)
    )
    assert [reply.step.prefix_hit_len for reply in replies] == [*branches, repeat]
    session.cache().audit()


def test_a_block_mode_rounds_the_replys_checkpoint_down(hybrid):
    session, prompt = local_session(gdn_restore="direct"), tokens(20)
    reply = session.generate(prompt, model=hybrid, max_tokens=50, ignore_eos=True)
    warm = session.generate(prompt + reply.tokens, model=hybrid, **EXACT)
    assert same_bits(warm, cold(prompt + reply.tokens, hybrid, **EXACT))
    assert warm.step.prefix_hit_len == 64


def test_fine32_keeps_32_checkpoints(hybrid):
    session = local_session(gdn_policy="fine32")
    for seed in range(40):
        session.generate(tokens(20, seed), model=hybrid, max_tokens=2)
    assert session.cache_stats()[1].entries == 32
    reused = [
        session.generate(tokens(20, s), model=hybrid, max_tokens=1).step.prefix_hit_len
        for s in (39, 0)
    ]
    assert reused == [16, 0]
    session.cache().audit()


def test_arguments_beat_the_environment_and_bad_names_list_the_choices(monkeypatch):
    monkeypatch.setenv("BI100_GDN_CACHE_POLICY", " Fine32 ")
    assert (LocalBackend().gdn_policy, LocalBackend().gdn_restore) == ("fine32", "direct")
    assert LocalBackend(gdn_policy="planned").gdn_restore == "exact"
    monkeypatch.setenv("CONTINUUM_GDN_CACHE_POLICY", "best")
    with pytest.raises(
        InvalidRequest, match=r"CONTINUUM_GDN_CACHE_POLICY.*planned, off, fine32, admission64"
    ):
        LocalBackend()
    with pytest.raises(InvalidRequest, match="not 'exact'"):
        LocalBackend(gdn_policy="fine32", gdn_restore="exact")


def test_a_pending_nodes_prefix_is_fetched_from_disk_while_a_tool_runs(model, tmp_path):
    with Session.open(tmp_path / "a.db") as session:

        def wait_for_pages():
            deadline = time.monotonic() + 20
            while session.cache_size() < len(DOCUMENT) // 16 and time.monotonic() < deadline:
                time.sleep(0.01)
            return f"found {session.cache_size() >= len(DOCUMENT) // 16}"

        g = Graph()
        g.output(
            g.llm(
                "a",
                g.prompt("p", DOCUMENT + "|{t}", t=g.tool("t", wait_for_pages)),
                model=model,
                **EXACT,
            )
        )
        session.run(g, {"t": "given"})
        session.cache_stats()
        session.cache().clear()
        [reply] = session.run(g, {})
    assert same_bits(reply, cold(user(f"{DOCUMENT}|found True"), model, **EXACT))
    assert reply.step.prefix_hit_len == USER_TAG + len(DOCUMENT) + 1
