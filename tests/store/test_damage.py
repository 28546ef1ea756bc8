"""Damage may cost a recomputation, never a wrong answer."""

import random
import shutil
from itertools import product
from pathlib import Path

import pytest

from continuum import CacheMiss, Reason, Session, StoreError
from continuum.backends import LocalBackend
from tests.support.sessions import ECHO, EXACT, Echo, cold, registry, same_bits, tokens, user
from tests.support.stores import flip, problems, segments, sql


def rewrite(blob, change):
    blob.write_bytes(change(blob.read_bytes()))


SECOND_PAGE = (
    "is_checkpoint = 0 AND offset_bytes = (SELECT min(offset_bytes) FROM states"
    " WHERE offset_bytes > 0)"
)
DAMAGE = {
    "first byte of a blob": lambda db: flip(segments(db)[0], 0),
    "last byte of a blob": lambda db: flip(segments(db)[0], -1),
    "cut blob": lambda db: rewrite(segments(db)[0], lambda data: data[:20000]),
    "deleted blob": lambda db: segments(db)[0].unlink(),
    "all blobs deleted": lambda db: (
        shutil.rmtree(f"{db}.tensors")
        if isinstance(db, Path)
        else [blob.unlink() for blob in segments(db)]
    ),
    "swapped blob": lambda db: segments(db)[0].write_bytes(segments(db)[1].read_bytes()),
    "altered offset": lambda db: sql(db, f"UPDATE states SET offset_bytes = 0 WHERE {SECOND_PAGE}"),
    "altered columns": lambda db: sql(
        db,
        "UPDATE states SET tokens = 'text', layer_bytes = "
        + ("'x'" if isinstance(db, Path) else "0"),  # only SQLite takes a value of the wrong type
    ),
    "deleted page row": lambda db: sql(db, f"DELETE FROM states WHERE {SECOND_PAGE}"),
    "deleted segment row": lambda db: sql(db, "DELETE FROM segments"),
}


def cases():
    """Each damage meets both models in SQLite, and one shared store; in a soak, all of them."""
    places = [("sqlite", "dense"), ("sqlite", "hybrid"), ("folder", "dense"), ("bucket", "hybrid")]
    for (d, damage), (p, place), fixes in product(enumerate(DAMAGE), enumerate(places), (0, 1)):
        is_quick = fixes == p if p < 2 else (d + p) % 2 and fixes == d // 2 % 2
        yield pytest.param(*place, damage, bool(fixes), marks=() if is_quick else pytest.mark.soak)


@pytest.fixture(scope="module")
def backends():
    return registry(hf=LocalBackend())


@pytest.mark.parametrize(("kind", "model", "damage", "fixes"), list(cases()), indirect=["model"])
def test_damaged_state_is_recomputed_and_stored_again(model, db, backends, damage, fixes):
    with Session.open(db, backends=backends) as session:
        session.generate(tokens(100), model=model, max_tokens=1)
        session.generate(tokens(90, seed=1), model=model, max_tokens=1)
    DAMAGE[damage](db)
    assert problems(db, fix=fixes)
    assert not (fixes and problems(db))

    reused = []
    for turn in (1, 2):
        with Session.open(db, backends=backends) as session:
            prompt = [*tokens(100), *[256] * turn]
            reply = session.generate(prompt, model=model, max_tokens=1, logprobs=261)
        assert same_bits(reply, cold(prompt, model, max_tokens=1, logprobs=261))
        reused.append(reply.step.prefix_hit_len)
    is_unused_checkpoint = damage == "last byte of a blob" and reply.step.gdn_hit and not fixes
    # A shared store collects its orphans only once an hour, and this one's pages are sound.
    is_uncollected = damage == "deleted segment row" and not isinstance(db, Path) and not fixes
    assert (reused[0] == 100) == (is_unused_checkpoint or is_uncollected) and reused[1] == 101


def test_a_damaged_blob_is_a_counted_miss(dense, db):
    with Session.open(db) as session:
        session.generate(tokens(40), model=dense, max_tokens=1)
    flip(segments(db)[0], 0)
    with Session.open(db) as session:
        step = session.generate(tokens(50), model=dense, **EXACT).step
        assert (step.prefix_hit_len, session.metrics().reasons["prefix_kv", Reason.DAMAGED]) == (
            0,
            1,
        )


def test_one_altered_byte_in_a_reply_is_a_counted_miss(db):
    echo = Echo(lambda _: "You owe 100.")
    with Session.open(db, backends=echo.backends) as session:
        session.chat(user("How much?"), model=ECHO)
    if isinstance(db, Path):
        flip(db, db.read_bytes().index(b"You owe 100") + 8)
    else:
        sql(db, "UPDATE replies SET reply = set_byte(reply, position('owe 100' IN reply) + 3, 48)")
    assert problems(db) == ["row 1 of replies fails its checksum"]
    with Session.open(db, backends=echo.backends) as session:
        replies = [session.chat(user("How much?"), model=ECHO) for _ in range(2)]
    assert [(r.text, r.step.lookups[2].reason) for r in replies] == [
        ("You owe 100.", "damaged"),
        ("You owe 100.", "hit"),
    ]
    assert problems(db) == []


def test_whatever_column_of_a_reply_is_altered_it_is_not_served(db):
    echo = Echo()
    changes = {
        "reply": "(SELECT reply FROM replies ORDER BY id DESC LIMIT 1)",
        **dict.fromkeys(("request", "prompt_ids", "checksum"), "key"),
        **dict.fromkeys(("namespace", "model", "step_id"), "'other'"),
        **dict.fromkeys(("created_at", "expires_at", "seconds", "size_bytes"), "9e15"),
    }
    with Session.open(db, backends=echo.backends, model=ECHO) as session:
        for question in [*changes, "whole"]:
            session.chat(user(question))
    for number, (column, value) in enumerate(changes.items(), 1):
        sql(db, f"UPDATE replies SET {column} = {value} WHERE id = {number}")
    with Session.open(db, backends=echo.backends, model=ECHO, readonly=True) as session:
        reasons = [session.chat(user(q)).step.lookups[2].reason for q in [*changes, "whole"]]
    assert reasons == [Reason.DAMAGED] * len(changes) + [Reason.HIT]
    assert (len(problems(db, fix=True)), problems(db)) == (len(changes), [])
    assert sql(db, "SELECT count(*) FROM replies") == [(1,)]


# The structure of SQLite's own file


@pytest.mark.filterwarnings("ignore::continuum.ContinuumWarning")
def test_whatever_is_flipped_in_the_file_no_wrong_reply_is_served(tmp_path):
    db, echo = tmp_path / "a.db", Echo(lambda request: request.messages[0]["content"] * 20)
    questions, generator, served = [f"question {n}" for n in range(30)], random.Random(0), 0
    with Session.open(db, backends=echo.backends) as session:
        for question in questions:
            session.chat(user(question), model=ECHO)
    original = db.read_bytes()
    for trial in range(40):
        data = bytearray(original)
        for _ in range(12):
            # Half of the flips hit the start of a page, where SQLite keeps its own structure.
            within = generator.randrange(generator.choice([24, 2048]))
            data[generator.randrange(1, len(data) // 2048) * 2048 + within] ^= (
                1 << generator.randrange(8)
            )
        (copy := tmp_path / f"{trial}.db").write_bytes(data)
        try:
            session = Session.open(copy, backends=echo.backends, model=ECHO)
        except StoreError:
            continue
        with session:
            replies = [session.chat(user(question)) for question in questions]
        assert [reply.text for reply in replies] == [question * 20 for question in questions]
        served += sum(reply.step.memo_hit for reply in replies)
        problems(copy, fix=True)
        assert problems(copy) == []
    assert 300 < served < 1200


def test_fixing_a_broken_page_keeps_the_other_replies(tmp_path):
    db, echo = tmp_path / "a.db", Echo()
    with Session.open(db, backends=echo.backends) as session:
        for n in range(60):
            session.chat(user(f"question {n}."), model=ECHO)
    data = bytearray(db.read_bytes())
    start = data.index(b"question 30. #31") // 2048 * 2048
    data[start : start + 2048] = bytes(2048)
    db.write_bytes(data)
    assert "SQLite file is damaged" in problems(db, fix=True)[0]
    with Session.open(db, backends=echo.backends, model=ECHO, cache="only") as session:
        assert [session.chat(user(f"question {n}.")).text for n in (0, 59)] == [
            "question 0. #1",
            "question 59. #60",
        ]
        with pytest.raises(CacheMiss):
            session.chat(user("question 30."))
    assert problems(db) == []
