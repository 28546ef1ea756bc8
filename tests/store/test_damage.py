"""Damage may cost a recomputation, never a wrong answer."""

import os
import random
import shutil

import pytest

from continuum import CacheMiss, Reason, Session, StoreError
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import flip, problems, segments, sql

SECOND_PAGE = "rowid = (SELECT min(rowid) + 1 FROM states)"
DAMAGE = {
    "first byte of a blob": lambda db: flip(segments(db)[0], 0),
    "last byte of a blob": lambda db: flip(segments(db)[0], -1),
    "cut blob": lambda db: os.truncate(segments(db)[0], 20000),
    "deleted blob": lambda db: segments(db)[0].unlink(),
    "deleted folder": lambda db: shutil.rmtree(f"{db}.tensors"),
    "swapped blob": lambda db: shutil.copy(segments(db)[1], segments(db)[0]),
    "altered offset": lambda db: sql(db, f"UPDATE states SET offset_bytes = 0 WHERE {SECOND_PAGE}"),
    "altered type": lambda db: sql(db, "UPDATE states SET tokens = 'text', layer_bytes = 'x'"),
    "deleted page row": lambda db: sql(db, f"DELETE FROM states WHERE {SECOND_PAGE}"),
    "deleted segment row": lambda db: sql(db, "DELETE FROM segments"),
}


@pytest.mark.parametrize("fixes", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_recomputed_and_stored_again(model, tmp_path, damage, fixes):
    db = tmp_path / "a.db"
    with Session.open(db) as session:
        session.generate(tokens(100), model=model, max_tokens=1)
        session.generate(tokens(90, seed=1), model=model, max_tokens=1)
    DAMAGE[damage](db)
    assert problems(db, fix=fixes)
    assert not (fixes and problems(db))

    reused = []
    for turn in (1, 2):
        with Session.open(db) as session:
            prompt = [*tokens(100), *[256] * turn]
            reply = session.generate(prompt, model=model, max_tokens=1, logprobs=261)
        assert same_bits(reply, cold(prompt, model, max_tokens=1, logprobs=261))
        reused.append(reply.step.prefix_hit_len)
    is_unused_checkpoint = damage == "last byte of a blob" and reply.step.gdn_hit and not fixes
    assert (reused[0] == 100) == is_unused_checkpoint and reused[1] == 101


def test_a_damaged_blob_is_a_counted_miss(dense, tmp_path):
    with Session.open(db := tmp_path / "a.db") as session:
        session.generate(tokens(40), model=dense, max_tokens=1)
    flip(segments(db)[0], 0)
    with Session.open(db) as session:
        step = session.generate(tokens(50), model=dense, **EXACT).step
        assert (step.prefix_hit_len, session.metrics().reasons["prefix_kv", Reason.DAMAGED]) == (
            0,
            1,
        )


def test_one_altered_byte_in_a_reply_is_a_counted_miss(tmp_path):
    db, echo = tmp_path / "a.db", Echo(lambda _: "You owe 100.")
    with Session.open(db, backends=echo.backends) as session:
        session.chat(user("How much?"), model=ECHO)
    flip(db, db.read_bytes().index(b"You owe 100") + 8)
    assert problems(db) == ["row 1 of replies fails its checksum"]
    with Session.open(db, backends=echo.backends) as session:
        replies = [session.chat(user("How much?"), model=ECHO) for _ in range(2)]
    assert [(r.text, r.step.lookups[2].reason) for r in replies] == [
        ("You owe 100.", "damaged"),
        ("You owe 100.", "hit"),
    ]
    assert problems(db) == []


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
