"""What opens, what is refused untouched, and what a store that cannot be written costs."""

import json
import shutil
import stat
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from continuum import CacheMiss, ContinuumWarning, Session, StoreError
from continuum.store import schema
from continuum.store.store import Store
from tests.store import samples
from tests.support.sessions import ECHO, Echo, python, tokens, user
from tests.support.stores import contents, flip, parameter, problems, sql


def our_store(path):
    with Session.open(path, backends=Echo().backends) as session:
        session.chat(user("Hi"), model=ECHO)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
        (lambda path: sql(path, "CREATE TABLE orders (id)"), "another program"),
        (
            lambda path: (sql(path, "PRAGMA journal_mode=WAL"), sql(path, "CREATE TABLE t (a)")),
            "another program",
        ),
        (lambda path: path.mkdir(), "folder"),
        (lambda path: (our_store(path), flip(path, 3)), "not a database"),
        (
            lambda path: (
                our_store(path),
                sql(path, "UPDATE alembic_version SET version_num = '99'"),
            ),
            "newer version.*'99'",
        ),
    ],
)
@pytest.mark.parametrize("readonly", [False, True])
def test_what_is_not_our_store_is_refused_by_name_and_left_untouched(
    tmp_path, make, cause, readonly
):
    make(tmp_path / "theirs.db")
    before = (contents(tmp_path / "theirs.db"), set(tmp_path.iterdir()))
    with pytest.raises(StoreError, match=f"theirs.db.*{cause}"):
        Session.open(tmp_path / "theirs.db", readonly=readonly)
    assert (contents(tmp_path / "theirs.db"), set(tmp_path.iterdir())) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda db, name: sql(db, f"CREATE SCHEMA {name} CREATE TABLE orders (id int)"), "another"),
        (
            lambda db, _: (our_store(db), sql(db, "UPDATE alembic_version SET version_num = '99'")),
            "newer version.*'99'",
        ),
    ],
)
@pytest.mark.parametrize("readonly", [False, True])
def test_a_schema_that_is_not_our_store_is_refused_and_left_untouched(
    new_store, make, cause, readonly
):
    make(db := new_store("folder"), name := parameter(db, "schema"))
    before = contents(db)
    with pytest.raises(StoreError, match=f"postgresql://tester@.*{name}.*{cause}"):
        Session.open(db, readonly=readonly)
    assert contents(db) == before


def test_an_unusable_address_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"cannot be set up at .*file/a.db"):
        Session.open(tmp_path / "file" / "a.db")
    with pytest.raises(StoreError, match=r"sqlite:// or postgresql://, not mysql://$"):
        Session.open("mysql://user:secret@localhost/db")
    with pytest.raises(StoreError, match="no store at"):
        Session.open(tmp_path / "none.db", readonly=True)


def test_a_url_an_empty_file_and_an_odd_name_all_open(tmp_path):
    (tmp_path / "empty.db").touch()
    for address in (
        f"sqlite:///{tmp_path}/url.db",
        tmp_path / "empty.db",
        tmp_path / "new folder" / "50% a?b#c.db",
    ):
        our_store(address)
        with Session.open(address, backends=Echo().backends) as session:
            assert session.chat(user("Hi"), model=ECHO).step.memo_hit


@pytest.mark.parametrize(
    ("kind", "suffixes"), [("sqlite", {".db", ".db-wal", ".tensors", ".seg"}), ("folder", {".seg"})]
)
def test_files_are_private_to_their_owner(dense, db, tmp_path, suffixes):
    with Session.open(db) as session:
        session.generate(tokens(20), model=dense, max_tokens=1)
        session.cache_stats()
        modes = {
            path: stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.glob("*/**/*")
        }
    assert suffixes <= {path.suffix for path in modes} and not any(modes.values())


def test_the_migrations_lead_to_the_schema(db, kind):
    tables = [schema.metadata, *[schema.server_metadata] * (kind != "sqlite")]
    with Store.open(db) as store, store.writer.reading() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.FORMAT_VERSION
        assert compare_metadata(context, tables) == []


def test_a_store_with_something_in_every_table_reads_back(db):
    samples.write(db)
    samples.verify(db)
    assert problems(db) == []


@pytest.mark.parametrize("version", range(1, int(schema.FORMAT_VERSION) + 1))
def test_a_store_of_each_released_version_opens_whole(tmp_path, version):
    shutil.copytree(Path(__file__).parent / f"v{version}", tmp_path, dirs_exist_ok=True)
    samples.verify(tmp_path / "sample.db")
    assert problems(tmp_path / "sample.db") == []
    with Session.open(tmp_path / "sample.db") as session:
        requests = [entry.request.decode() for entry in session.memo_table().entries()]
    assert any(samples.LONG in request for request in requests) == (version > 1)


def test_a_replay_changes_nothing_expires_nothing_and_cannot_be_overridden(db):
    with Session.open(db, backends=Echo().backends, model=ECHO, sampled="replay") as session:
        recorded = [session.chat(user("Hi"), temperature=1, ttl=3600) for _ in range(2)]
    before = contents(db)
    # No backend of that name is registered now.
    with Session.open(db, cache="only", readonly=True, model=ECHO, clock=lambda: 1e11) as session:
        assert [
            session.chat(user("Hi"), temperature=1, cache=cache) for cache in ("refresh", "off")
        ] == recorded
        with pytest.raises(CacheMiss):
            session.using(cache="use").chat(user("New"))
        with pytest.raises(StoreError, match="read-only"):
            session.forget(namespace="")
        assert contents(db) == before
    assert contents(db) == before


BAD_DAY = """
    import json, os, resource, sys, warnings
    from continuum import Session
    from tests.support.sessions import ECHO, Echo, user

    db, echo = sys.argv[1], Echo()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        {before}
        with Session.open(db, backends=echo.backends, model=ECHO) as session:
            {after}
            prompts = ["Hi", *(letter * 9000 for letter in "abcd")]
            texts = [session.chat(user(prompt)).text[-2:] for prompt in prompts]
    print(json.dumps([texts, [str(each.message) for each in heard]]))
"""
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
# The superuser may write anything, so it first loads what it will need and then steps down.
READ_ONLY = (
    "Session.open(':memory:', backends=echo.backends).chat(user(''), model=ECHO); "
    "echo.calls.clear(); "
    "os.chmod(db, 0o444); os.chmod(os.path.dirname(db), 0o555); os.getuid() or os.setuid(65534)"
)


@pytest.mark.parametrize(
    ("before", "after"), [("pass", FULL_DISK), (READ_ONLY, "pass")], ids=["full", "read-only"]
)
def test_a_store_that_cannot_be_written_costs_one_warning(before, after):
    with TemporaryDirectory() as folder:
        our_store(db := Path(folder, "a.db"))
        texts, warnings = json.loads(python(BAD_DAY.format(before=before, after=after), db))
        assert (texts, len(warnings)) == (["#1", "#1", "#2", "#3", "#4"], 1)
        assert "calls go on without being stored" in warnings[0]
        assert (problems(db), sql(db, "SELECT count(*) FROM replies")) == ([], [(1,)])


NO_ROOM = """
    CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;
    CREATE TRIGGER no_room BEFORE INSERT ON replies EXECUTE FUNCTION no_room()
"""


@pytest.mark.parametrize("cause", ["No space left", "read-only transaction"])
def test_a_database_that_cannot_be_written_costs_one_warning(new_store, cause):
    our_store(db := new_store("no blobs"))
    if cause == "No space left":
        sql(db, NO_ROOM)
    else:
        db += "&options=-c%20default_transaction_read_only%3Don"
    with (
        pytest.warns(ContinuumWarning, match=f"{cause}.*without being stored") as heard,
        Session.open(db, backends=Echo().backends, model=ECHO) as session,
    ):
        texts = [session.chat(user(prompt)).text for prompt in ("Hi", "a", "b", "a")]
    assert (texts, len(heard)) == (["Hi #1", "a #1", "b #2", "a #1"], 1)
    assert (problems(db), sql(db, "SELECT count(*) FROM replies")) == ([], [(1,)])
