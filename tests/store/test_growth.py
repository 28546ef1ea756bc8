"""A store grows with the text, since requests share their pieces."""

import base64
import random

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum import Reason, Reply, Session
from continuum.keys import pack_tokens
from continuum.pipeline import archives
from continuum.store.rows.chunks import Tree
from continuum.store.store import Store
from tests.support.conversations import converse, talker, words
from tests.support.sessions import ECHO, Echo, tokens, user
from tests.support.stores import contents, problems, size_on_disk, sql


def piece_bytes(db):
    return int(sql(db, "SELECT coalesce(sum(size_bytes), 0) FROM pieces")[0][0])


def test_a_long_conversation_takes_a_few_times_its_text_and_replays(new_store):
    sizes = {}
    for num_turns in (50, 500):
        with Session.open(db := new_store("sqlite"), backends=talker(600).backends) as session:
            first, text_bytes = converse(session, num_turns, 600)
        sizes[num_turns] = size_on_disk(db)
    assert sizes[500] <= 4 * text_bytes and sizes[500] <= 12 * sizes[50]
    with Session.open(db, cache="only", readonly=True) as session:
        again, _ = converse(session, 500, 600)
    assert again == first and all(reply.step.memo_hit for reply in again)
    assert problems(db) == []


SHAPES = {
    "a system prompt that changes": lambda h: [{"role": "system", "content": f"At {len(h)}"}, *h],
    "a window that slides": lambda h: h[-61:],
    "one message that grows": lambda h: user("\n".join(m["content"] for m in h)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_what_a_call_writes_grows_with_what_is_new_in_it(new_store, shape, temperature):
    echo = Echo(lambda request: words(repr(request.messages), 1000))
    with Session.open(db := new_store("sqlite"), backends=echo.backends) as session:
        _, text_bytes = converse(session, 60, shape=SHAPES[shape], temperature=temperature)
    assert text_bytes * 0.9 < piece_bytes(db) < text_bytes * 2.5  # whole, they would take 25 times


def test_tools_and_images_are_stored_once_in_a_namespace_and_never_across_two(db):
    url = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(150_000)).decode()
    tools = [
        {"type": "function", "function": {"name": f"tool{n}", "description": words(n, 2500)}}
        for n in range(40)
    ]

    def ask(namespace):
        with Session.open(db, backends=Echo(lambda _: "ok").backends, namespace=namespace) as s:
            for n in range(6):
                parts = [{"type": "text", "text": "?" * n}, {"type": "image_url", "image_url": url}]
                s.chat(user(parts), model=ECHO, tools=tools)
        return piece_bytes(db)

    one = ask("a")
    assert 300_000 < one < 360_000 and 1.9 * one < ask("b") < 2.1 * one


def test_token_ids_are_shared_and_come_back(dense, db):
    with Session.open(db, model=dense, max_tokens=1, cache="reply") as session:
        first = [session.generate(tokens(length)) for length in range(300, 900, 30)]
        entry = session.memo_table().get(key := bytes.fromhex(first[-1].step.key))
    with Session.open(db) as session:
        assert session.memo_table().get(key) == entry
    assert entry.prompt_ids.endswith(pack_tokens([*tokens(870)]))
    shared = [Tree("", pack_tokens(tokens(n))).pieces for n in range(300, 900, 30)]
    distinct = {key: piece for pieces in shared for key, piece in pieces.items()}
    assert sum(len(piece.data) for piece in distinct.values()) < 3 * 4 * 870


@given(st.lists(st.sampled_from(['},{"', '}],"options":{', "a" * 70, words(0, 3000), "é"])))
def test_pieces_add_up_to_their_value_however_it_is_cut(parts):
    for value in (("{" + "".join(parts)).encode(), orjson.dumps(parts)):
        tree = Tree("", value)

        def read(key, pieces=tree.pieces):
            return b"".join(map(read, pieces[key].members)) or pieces[key].data

        assert read(tree.reference.root) == value


@pytest.mark.parametrize("kind", ["sqlite", "no blobs"])
def test_a_piece_goes_with_its_last_holder(db):
    with Session.open(db, backends=talker().backends) as session:
        replies, _ = converse(session, 6)
        session.chat(user(words("0", 1000)), model=ECHO, cache="refresh")
        for reply in random.Random(0).sample(replies, 6):
            assert piece_bytes(db) > 0 and session.forget(reply.step) == 1
            assert problems(db) == []
    assert piece_bytes(db) == 0


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("no blobs", marks=pytest.mark.soak)])
def test_eviction_counts_shared_pieces_once_and_frees_them(db):
    """Whole, one conversation's requests would take three times the budget."""
    with Session.open(db, backends=talker().backends, disk="1MB") as session:
        converse(session, 40, topic="first")
        assert all(reply.step.memo_hit for reply in converse(session, 40, topic="first")[0])
        for topic in range(30):
            session.chat(user(words(topic, 14_000)), model=ECHO, temperature=1)  # only in history
            last, _ = converse(session, 8, 3000, topic=topic)
    assert 0.6e6 < size_on_disk(db) <= 1e6 and problems(db) == []
    with Session.open(db, backends=talker().backends, disk="1MB") as session:
        assert session.memo_table().size() > 40  # whole, a reply would take 30 kB on average
        again, _ = converse(session, 8, 3000, topic=29)
    assert again == last and again[-1].step.memo_hit


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM pieces WHERE id = 3",
        "UPDATE pieces SET data = key WHERE id = 3",
        "DELETE FROM pieces WHERE is_group = 1",
        "UPDATE pieces SET holders = holders + 1",
        "UPDATE pieces SET holders = 1",
    ],
)
def test_a_damaged_piece_costs_no_reply_and_is_mended(db, damage):
    with Session.open(db, backends=talker().backends) as session:
        first, _ = converse(session, 10)
    sql(db, damage)
    assert problems(db, fix=True) and problems(db) == []
    with Session.open(db, backends=talker().backends) as session:
        again, _ = converse(session, 11)
        assert again[:10] == first and again[10].step.lookups[2].reason is Reason.FIRST_SEEN
        assert all(reply.step.memo_hit for reply in again[:10])
    assert problems(db) == []
    with Session.open(db) as session:
        assert len(session.memo_table().get(bytes.fromhex(again[10].step.key)).request) > 21_000
        session.forget(model=ECHO)
    assert piece_bytes(db) == 0


def test_an_export_and_its_import_share_pieces_too(db, new_store, tmp_path):
    with Session.open(db, backends=talker().backends) as session:
        first, text_bytes = converse(session, 60)
        entries = list(session.memo_table().entries())
    with Store.open(db, readonly=True) as source:
        archives.write(source, "", tmp_path / "out.tar")
    with (
        archives.opened(tmp_path / "out.tar") as source,
        Store.open(new := new_store("sqlite")) as t,
    ):
        archives.merge(source, t)
    assert (tmp_path / "out.tar").stat().st_size < 5 * text_bytes and problems(new) == []
    before = contents(new)
    with Session.open(new, cache="only", readonly=True) as session:
        assert converse(session, 60)[0] == first and list(session.memo_table().entries()) == entries
    assert contents(new) == before


def test_a_providers_own_response_does_not_store_the_text_again(db):
    text = words(0, 5000) + ' "quoted", "reasoning": \0'
    echo = Echo(lambda _: Reply(text, raw={"choices": [text, {"content": text}, text[1:]]}))
    with Session.open(db, backends=echo.backends) as session:
        first = session.chat(user("Hi"), model=ECHO)
    with Session.open(db, cache="only") as session:
        assert session.chat(user("Hi"), model=ECHO) == first
    assert sql(db, "SELECT length(reply) FROM replies")[0][0] < 11_000
