"""What the released code stored, in format 1, opens whole."""

import itertools
import os
import shutil
import signal
import time

import pytest
from sqlalchemy import Engine, event

from continuum import Session
from continuum.pipeline import archives
from continuum.store.db.statements import Change
from continuum.store.rows.history import History
from continuum.store.rows.replies import ReplyRows
from continuum.store.store import Store
from tests.store import samples
from tests.support.conversations import converse
from tests.support.processes import exit_codes, start
from tests.support.released import released  # noqa: F401
from tests.support.stores import contents, problems, size_on_disk, sql

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

WRITE = """
    import sys
    from pathlib import Path
    from continuum import Session
    from continuum.pipeline import archives
    from continuum.store.store import Store
    from tests.store import samples
    from tests.support.conversations import converse, talker

    db, folder = sys.argv[1], Path(sys.argv[2])
    with Session.open(db, backends=talker().backends) as session:
        converse(session, 20)
        converse(session, 20)
        session.save_cache_metadata(folder / "snapshot.db")
    with Store.open(db, readonly=True) as store:
        archives.write(store, "", folder / "export.tar")
    samples.write(db)
"""
WRITE_MORE = """
    with Session.open(db, backends=talker().backends, namespace="more") as session:
        converse(session, 20)
"""
UNTOUCHED = ("journal", "states", "segments", "questions", "memories", "edges", "runs", "facts")


def everything(db):
    with Store.open(db, readonly=True) as store:
        history = History(store)
        steps = [history.find(step.id) for step in history.steps()]
        replies = list(ReplyRows(store))
    return replies, steps, [sql(db, f"SELECT * FROM {name} ORDER BY 1") for name in UNTOUCHED]


def version(db):
    return sql(db, "SELECT version_num FROM alembic_version")[0][0]


def replays(db, **options):
    with Session.open(db, cache="only", **options) as session:
        return all(reply.step.memo_hit for reply in converse(session, 20)[0])


@pytest.fixture(scope="module")
def old(released, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("old")
    released(WRITE, folder / "a.db", folder)
    return folder


@pytest.mark.parametrize("kind", ["sqlite", "folder"])
def test_a_released_store_is_read_untouched_and_migrates_whole(released, db, tmp_path):  # noqa: F811
    released(WRITE, db, tmp_path)
    files, size_bytes, before = contents(db), size_on_disk(db), everything(db)
    assert replays(db, readonly=True) and problems(db) == []
    assert (contents(db), version(db)) == (files, "1")
    assert (len(before[0]), len(before[1])) == (23, 44) and len(before[0][19].request) > 39_000

    Session.open(db).close()
    assert (version(db), everything(db), problems(db)) == ("2", before, [])
    assert replays(db) and (size_on_disk(db) < size_bytes / 3 or not isinstance(db, os.PathLike))
    with Session.open(db) as session:
        session.forget(namespace="")
    samples.verify(db)


def migrate_and_die(db, last_step):
    steps = itertools.count()

    def step(*_):
        if next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    for moment in ("after_cursor_execute", "commit"):
        event.listen(Engine, moment, step)
    apply = Change.apply
    Change.apply = lambda *given: apply(*given) or step()
    Store.open(db).close()


@pytest.mark.parametrize(
    ("kind", "stride"),
    [
        ("sqlite", 41),
        pytest.param("folder", 59, marks=pytest.mark.soak),
        pytest.param("sqlite", 3, marks=pytest.mark.soak),
    ],
)
def test_a_migration_killed_at_any_statement_loses_nothing(released, db, tmp_path, stride):  # noqa: F811
    released(WRITE + WRITE_MORE, db, tmp_path)
    before = everything(db)
    for last_step in itertools.count(0, stride):
        [code] = exit_codes([start(migrate_and_die, db, last_step)])
        assert everything(db) == before
        if version(db) == "2":
            break
        assert code == -signal.SIGKILL
    assert last_step > 200 and problems(db) == [] and replays(db)


@pytest.mark.soak
def test_a_migration_killed_at_any_moment_loses_nothing(old, tmp_path):
    def copy(name):
        return shutil.copytree(old, tmp_path / str(name)) / "a.db"

    num_kills = 100
    before, began = everything(old / "a.db"), time.monotonic()
    assert exit_codes([start(migrate_and_die, copy("whole"), -1)]) == [0]
    seconds = time.monotonic() - began
    for number in range(num_kills):
        process = start(migrate_and_die, db := copy(number), -1)
        process.join(seconds * (number + 1) / num_kills)
        process.kill()
        process.join()
        Session.open(db).close()
        assert (everything(db), problems(db)) == (before, [])


def test_a_released_export_and_snapshot_load_and_stay_as_they_are(old, tmp_path):
    before = contents(old / "a.db")
    with archives.opened(old / "export.tar") as source, Store.open(tmp_path / "a.db") as target:
        assert archives.merge(source, target).entries["memo"] == 20
    with Session.open(tmp_path / "b.db") as session:
        assert session.load_cache_metadata(old / "snapshot.db")
    assert replays(tmp_path / "a.db") and replays(tmp_path / "b.db")
    assert everything(tmp_path / "a.db")[0] == everything(old / "snapshot.db")[0]
    assert contents(old / "a.db") == before
