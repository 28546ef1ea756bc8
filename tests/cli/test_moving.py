"""`continuum export` and `continuum import`."""

import tarfile

import pytest

from continuum import CacheMiss, Session
from tests.semantic.support import QUESTION, REWORDED, ask, opened
from tests.support.commands import as_json, continuum
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import contents, flip, new_store, problems, segments  # noqa: F401


@pytest.fixture
def stores(new_store):  # noqa: F811
    return new_store


def fill(db, *models):
    with opened(db, Echo(), namespace="shop") as session:
        ask(session, QUESTION)
        ask(session, "expired by now", ttl=0)
        ask(session.using("private"), "another tenant's words")
        for model in models:
            for prompt in (tokens(50), [*tokens(32), *tokens(30, 1)]):
                session.generate(prompt, model=model, max_tokens=1)
            session.using("private").generate(tokens(20, 2), model=model, max_tokens=1)
    return db


@pytest.fixture
def file(dense, stores, tmp_path):
    continuum(
        "export", tmp_path / "out", "-s", fill(stores("sqlite"), dense), "--namespace", "shop"
    )
    return tmp_path / "out"


@pytest.mark.parametrize("kinds", [("sqlite", "bucket"), ("bucket", "sqlite")], ids="-".join)
def test_a_namespace_moves_whole_and_alone(dense, hybrid, stores, tmp_path, kinds):
    source, target, file = fill(stores(kinds[0]), dense, hybrid), stores(kinds[1]), tmp_path / "out"
    before = contents(source)
    written = as_json("export", file, "--store", source, "--namespace", "shop")
    assert (written["entries"]["memo"], contents(source)) == (5, before)
    assert not any(text in file.read_bytes() for text in (b"private", b"tenant", bytes(tmp_path)))
    assert file.stat().st_mode & 0o077 == 0

    assert as_json("import", file, "--store", target) == written
    num_segments = len(segments(target))
    assert "namespace 'shop', 5 replies" in continuum("import", file, "--store", target).stdout
    assert (len(segments(target)), problems(target)) == (num_segments, [])

    with Session.open(target, namespace="shop", cache="only", readonly=True) as replay:
        assert replay.chat(user(QUESTION), model=ECHO).text == f"{QUESTION} #1"
        with pytest.raises(CacheMiss):
            replay.chat(user("expired by now"), model=ECHO)
    with opened(target, Echo(), namespace="shop") as session:
        assert ask(session, REWORDED).step.served_by == "semantic"
        for model in (dense, hybrid):
            for prompt in ([*tokens(50), 1], [*tokens(32), *tokens(30, 1), 1]):
                warm = session.generate(prompt, model=model, **EXACT)
                assert same_bits(warm, cold(prompt, model, **EXACT))
                assert warm.step.prefix_hit_len == len(prompt) - 1
            assert not session.using("private").generate(tokens(20, 2), model=model).step.hit


def test_a_newer_reply_in_the_store_stays_in_every_tier(file, stores):
    db, echo = stores("sqlite"), Echo(lambda _: "newer")
    with Session.open(db, backends=echo.backends, namespace="shop") as session:
        ask(session, QUESTION)
    continuum("import", file, "--store", db)
    with opened(db, echo, namespace="shop") as session:
        assert [ask(session, text).text for text in (QUESTION, REWORDED)] == ["newer", "newer"]


def test_a_file_that_is_cut_or_foreign_is_refused_before_a_store_is_made(file, tmp_path):
    whole = file.read_bytes()
    with tarfile.open(file) as archive:
        rows = archive.getmember("store.db")
    ends = (0, 100, rows.offset // 2, rows.offset, rows.offset_data + rows.size - 1)
    spoilt = whole[: rows.offset_data] + b"x" + whole[rows.offset_data + 1 :]
    for data in (*(whole[:end] for end in ends), b"my notes\n" * 999, spoilt):
        file.write_bytes(data)
        assert "out is not a" in continuum("import", file, "-s", tmp_path / "new.db", code=2).stderr
    assert "cannot be read" in continuum("import", tmp_path / "none", code=2).stderr
    assert not list(tmp_path.glob("new.db*"))


def test_what_is_damaged_in_a_file_is_left_out_and_reported(dense, file, stores):
    with tarfile.open(file) as archive:
        blobs = [member for member in archive if member.name.endswith(".seg")]
    for blob in blobs:
        flip(file, blob.offset_data + blob.size - 1)
    flip(file, file.read_bytes().index(f"{QUESTION} #1".encode()))
    db = stores("sqlite")
    assert "damaged" in continuum("import", file, "-s", db, code=1).stderr
    with Session.open(db, namespace="shop") as session:
        warm = session.generate(prompt := [*tokens(50), 1], model=dense, **EXACT)
    assert same_bits(warm, cold(prompt, dense, **EXACT))
    assert warm.step.prefix_hit_len in (32, 48) and problems(db) == []


def test_an_export_overwrites_only_an_export_and_leaves_nothing_when_it_fails(stores, tmp_path):
    db, folder = fill(stores("sqlite")), tmp_path / "folder"
    folder.mkdir()

    def export(file, namespace, code=2):
        return continuum("export", file, "-s", db, "--namespace", namespace, code=code).stderr

    before = contents(db)
    assert "is not an export" in export(db, "shop") and contents(db) == before
    assert "nothing of the namespace 'typo'" in export(folder / "out", "typo")
    assert "No such file" in export(folder / "missing" / "out", "shop")
    assert not list(folder.iterdir())
    for namespace in ("shop", "private"):
        export(folder / "out", namespace, code=0)
    assert as_json("import", folder / "out", "-s", stores("sqlite"))["namespace"] == "private"


def test_a_store_with_no_place_for_tensors_takes_the_replies_and_says_so(file, stores):
    db = stores("no blobs")
    assert "left out" in continuum("import", file, "-s", db).stderr
    assert {tier["tier"]: tier["entries"] for tier in as_json("stats", db)["stored"]}["memo"] == 3
