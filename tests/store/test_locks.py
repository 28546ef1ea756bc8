"""The locks that keep processes from making the same call."""

import gc

import pytest

from continuum.store.store import Store
from continuum.store.tensors.blobs import FolderBlobs
from tests.support.sessions import python

_TRY = """
    import sys
    from continuum.store.store import Store
    database = Store.open(sys.argv[1]).database
    print(*(database.lock(name).try_acquire() for name in "ab"))
"""


@pytest.fixture
def db(tmp_path):
    return tmp_path / "agent.db"


def test_a_lock_excludes_its_own_name_only_here_and_in_other_processes(db):
    with Store.open(db) as one, Store.open(db) as other:
        ours, theirs = one.database.lock("a"), other.database.lock("a")
        assert ours.try_acquire() and not theirs.try_acquire()
        theirs.release()  # which it does not hold
        assert python(_TRY, db).split() == ["False", "True"]
        ours.release()
        assert python(_TRY, db).split() == ["True", "True"] and theirs.try_acquire()


def test_closing_a_store_under_any_name_leaves_the_locks_of_others(db, tmp_path):
    with Store.open(db) as one:
        ours = one.database.lock("a")
        assert ours.try_acquire()
        (tmp_path / "link").symlink_to(db.parent)
        with Store.open(tmp_path / "link" / db.name) as other:
            assert not other.database.lock("a").try_acquire()
        del other
        gc.collect()
        assert python(_TRY, db).split() == ["False", "True"]
    ours.release()
    assert python(_TRY, db).split() == ["True", "True"]


def test_the_turn_is_free_between_writes_and_its_file_goes_with_the_store(db):
    folder = FolderBlobs.beside(db)
    with Store.open(db) as one, Store.open(db) as other:
        for store in (one, other, one, one):
            theirs = folder.turn()
            assert store.write(lambda _, theirs=theirs: theirs.try_acquire()) is False
            assert theirs.try_acquire()
            theirs.release()  # which removes the file that the store has kept open
        for store in (one, other):
            store.write(lambda _: None)
        assert other.write(lambda _: one.close() or folder.turn().try_acquire()) is False
    assert list(folder.folder.glob("*.lock")) == []


def test_a_forked_child_neither_holds_nor_frees_its_parents_lock(db):
    script = """
        import os, sys
        from continuum.store.store import Store
        database = Store.open(sys.argv[1]).database
        assert (lock := database.lock("a")).try_acquire()
        (tried, has_tried), (freed, has_freed) = os.pipe(), os.pipe()
        if os.fork():
            os.read(tried, 1), lock.release(), os.write(has_freed, b".")
            os.wait()
        else:
            lock.release()
            print(database.lock("a").try_acquire())
            os.write(has_tried, b"."), os.read(freed, 1)
            print(database.lock("a").try_acquire())
    """
    assert python(script, db).split() == ["False", "True"]
