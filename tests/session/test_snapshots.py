import sqlite3

import pytest

from continuum import ContinuumWarning, LayerKVCacheIndex, MemoTable, Session, StoreError
from tests.support.sessions import ECHO, EXACT, Echo, cold, same_bits, tokens, user
from tests.support.stores import new_store  # noqa: F401


@pytest.fixture(params=["memory", "layers in memory", "sqlite", "bucket"])
def make_session(request, new_store):  # noqa: F811
    def make():
        if "memory" not in request.param:
            return Session.open(new_store(request.param))
        session = Session()
        session.set_memo_table(MemoTable())
        session.set_layer_cache(LayerKVCacheIndex() if "layers" in request.param else None)
        return session

    return make


def test_what_is_loaded_really_skips_work(model, make_session, tmp_path):
    with make_session() as first:
        saved = first.generate(tokens(50), model=model, max_tokens=1, logprobs=5)
        first.using(namespace="other").generate(tokens(20), model=model, max_tokens=1)
        assert first.save_cache_metadata(tmp_path / "saved.db") is True
    with make_session() as second:
        second.generate(tokens(30, seed=1), model=model, max_tokens=1)
        assert second.load_cache_metadata(tmp_path / "saved.db") is True
        again = second.generate(tokens(50), model=model, max_tokens=1, logprobs=5)
        prompts = {"": [tokens(60), tokens(31, seed=1)], "other": [tokens(60)]}
        warm = [
            (p, second.using(n).generate(p, model=model, **EXACT))
            for n in prompts
            for p in prompts[n]
        ]
    assert same_bits(again, saved) and again.step.memo_hit
    assert all(same_bits(reply, cold(prompt, model, **EXACT)) for prompt, reply in warm)
    assert [reply.step.prefix_hit_len for _, reply in warm] == [50, 30, 20]


def memo_session(*texts):
    session = Session("s", Echo().backends)
    session.set_memo_table(MemoTable())
    for text in texts:
        session.chat(user(text), model=ECHO)
    return session


def test_saving_replaces_a_store_even_one_that_is_open(tmp_path):
    assert memo_session("old").save_cache_metadata(tmp_path / "saved.db")
    with Session.open(tmp_path / "saved.db", backends=Echo().backends, model=ECHO) as reader:
        assert reader.chat(user("old")).step.memo_hit
        assert memo_session("new").save_cache_metadata(tmp_path / "saved.db")
        assert [reader.chat(user(text)).step.memo_hit for text in ("new", "old")] == [True, False]


def test_a_save_that_fails_leaves_the_last_one_whole(tmp_path, monkeypatch):
    memo_session("old").save_cache_metadata(tmp_path / "saved.db")
    with monkeypatch.context() as patch:
        patch.setattr("continuum.store.rows.budget.standing", lambda *_: open("/nowhere/full"))  # noqa: PTH123, SIM115
        with pytest.warns(ContinuumWarning, match="nothing was saved"):
            assert memo_session("new").save_cache_metadata(tmp_path / "saved.db") is False
    session = memo_session()
    session.load_cache_metadata(tmp_path / "saved.db")
    assert (session.chat(user("old"), model=ECHO).step.memo_hit, session.memo_table().size()) == (
        True,
        1,
    )


def test_a_missing_file_is_false_and_a_foreign_one_an_error(tmp_path):
    session = memo_session("a")
    assert session.load_cache_metadata(tmp_path / "none.db") is False
    sqlite3.connect(tmp_path / "theirs.db").executescript("CREATE TABLE t (a)").connection.close()
    for method in (session.load_cache_metadata, session.save_cache_metadata):
        with pytest.raises(StoreError, match=r"theirs.db.*another program"):
            method(tmp_path / "theirs.db")
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.db"]


def test_construct_load_run_save_gets_its_replies_back(tmp_path):
    echo, served = Echo(), []
    for is_there in (False, True):
        session = Session("plain", echo.backends)
        assert session.load_cache_metadata(tmp_path / "saved.db") is is_there
        served.append(session.chat(user("Hi"), model=ECHO))
        assert session.save_cache_metadata(tmp_path / "saved.db")
    assert served[0] == served[1] and (served[1].step.memo_hit, len(echo.calls)) == (True, 1)
