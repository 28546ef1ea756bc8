"""Recognises, creates and migrates a store's file. What is not ours is never written to."""

from __future__ import annotations

import os
import shlex
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, select, update

from continuum.errors import StoreError
from continuum.store.db.connections import FAILURES, SqliteChannel, cause_of, is_damage
from continuum.store.rows import pieces, records
from continuum.store.schema import (
    APPLICATION_ID,
    FORMAT_VERSION,
    PAGE_BYTES,
    SHARED_COLUMNS,
    is_intact,
    sealed,
    steps,
    tables_of,
)
from continuum.store.tensors.blobs import FolderBlobs

_COLUMNS = (
    "SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c"
    " WHERE t.type = 'table'"
)


class Damaged(StoreError):
    """The file is a store, but SQLite cannot make sense of it."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged ({cause}); `continuum check --fix {shlex.quote(str(path))}` "
            "saves all that can be read"
        )
        self.path, self.cause = path, cause


def stored_version(connection: Connection) -> str:
    return str(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar())


def known_version(version: str, store: object) -> str:
    if not version.isdecimal() or not 1 <= int(version) <= int(FORMAT_VERSION):
        raise StoreError(
            f"{store} was written by a newer version of Continuum (format {version!r}; "
            f"this one reads up to {FORMAT_VERSION!r}). Upgrade continuum-runtime to open it."
        )
    return version


def format_version(path: Path) -> str | None:
    """The store's version; None where there is nothing yet. Raises for anything else."""
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "no regular file"
        raise StoreError(f"{path} is not a usable Continuum store: it is {what}")
    try:
        if not path.exists() or not path.stat().st_size:
            return None
        with closing(SqliteChannel(path, readonly=True)) as channel, channel.snapshot() as moment:
            version = _read_version(moment)
    except FAILURES as error:
        is_broken = isinstance(error, StoreError) or is_damage(error)
        if is_broken and _looks_like_a_store(path):
            raise Damaged(path, cause_of(error)) from error
        raise StoreError(f"{path} is not a usable Continuum store: {cause_of(error)}") from error
    return known_version(version, path)


def _read_version(connection: Connection) -> str:
    if connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
        raise StoreError("its header says that it is another program's SQLite database")
    in_row, in_index = (
        connection.exec_driver_sql(f"SELECT version_num FROM alembic_version {way}").scalar()
        for way in ("NOT INDEXED", "INDEXED BY sqlite_autoindex_alembic_version_1")
    )
    if in_row != in_index or not isinstance(in_row, str):
        raise StoreError("its format version has been altered")
    found = set(map(tuple, connection.exec_driver_sql(_COLUMNS)))
    if not found >= {(table.name, c.name) for table in tables_of(in_row) for c in table.c}:
        raise StoreError("its tables have been altered")
    return in_row


def _looks_like_a_store(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256 << 10)
    has_schema = b"\0" in start and b"CREATE INDEX ix_states_siblings" in start
    return has_schema or start[68:72] == APPLICATION_ID.to_bytes(4)


def migrate(connection: Connection) -> None:
    """Brings the tables and their rows to the current format, within the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    from continuum import migrations

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", migrations.__path__[0].replace("%", "%%"))
    with migrations.ONE_AT_A_TIME:
        command.upgrade(config, "head")
    _share_rows(connection)


def _share_rows(connection: Connection) -> None:
    """One at a time, as each may hold a whole conversation. A damaged one is left for `check`."""
    for table in SHARED_COLUMNS:
        query, last = select(table).order_by(table.c.id).limit(1), 0
        while found := connection.execute(query.where(table.c.id > last)).mappings().first():
            row, last = dict(found), max(last + 1, found["id"])
            if is_intact(table, row):
                pieces.share(connection, [(row, pieces.trees_of(table, row))])
                if table is steps:
                    row["records"] = records.deflate(records.inflate(row["records"]))
                    row["size_bytes"] += len(row["records"]) - len(found["records"])
                if row != found:
                    connection.execute(update(table).filter_by(id=last), sealed(table, **row))


@cache
def _empty_store(page_bytes: int) -> bytes:
    with closing(SqliteChannel(None)) as channel, channel.driver() as driver:
        driver.executescript(
            f"PRAGMA page_size={page_bytes}; PRAGMA auto_vacuum=INCREMENTAL; "
            f"PRAGMA application_id={APPLICATION_ID}"
        )
        channel.write(migrate)
        return bytes(driver.serialize())


def initialise(channel: SqliteChannel) -> None:
    """For a store in memory."""
    with closing(sqlite3.connect(":memory:")) as empty, channel.driver() as driver:
        empty.deserialize(_empty_store(PAGE_BYTES))
        driver.executescript(f"PRAGMA page_size={PAGE_BYTES}")
        empty.backup(driver)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty file, which is removed at the end unless it has been put in place."""
    blobs = FolderBlobs.beside(path)
    with blobs.writing():
        draft = blobs.folder / f"{uuid.uuid4().hex}.tmp"
        draft.touch(mode=0o600, exist_ok=False)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def create(draft: Path, page_bytes: int = PAGE_BYTES) -> None:
    """Makes a new, empty store of a draft."""
    draft.write_bytes(_empty_store(page_bytes))
    use_log(draft)


def page_bytes(path: Path) -> int:
    with closing(SqliteChannel(path, readonly=True)) as channel, channel.driver() as driver:
        return int(driver.execute("PRAGMA page_size").fetchone()[0])


def use_log(path: Path) -> None:
    with closing(SqliteChannel(path)) as channel, channel.driver() as driver:
        driver.execute("PRAGMA journal_mode=WAL").fetchall()


def _successor(path: Path) -> Path:
    return FolderBlobs.beside(path).folder / "next.tmp"


def put_in_place(draft: Path, path: Path, aside: Path | None = None) -> None:
    """In its turn. A file and its log cannot be replaced in one step, so the old file goes first.

    If the process dies before the new one is there, the next to open the store finishes the job.
    """
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(_successor(path))
    if aside:
        path.replace(aside)
        with suppress(FileNotFoundError):
            Path(f"{path}-wal").replace(f"{aside}-wal")
    path.unlink(missing_ok=True)
    _finish_replacing(path)


def _finish_replacing(path: Path) -> None:
    for log in ("wal", "shm", "journal"):  # a deleted store's log would be applied to this one
        Path(f"{path}-{log}").unlink(missing_ok=True)
    _successor(path).replace(path)


def is_there(path: Path) -> bool:
    return _successor(path).exists() or format_version(path) is not None


def prepare(path: Path) -> None:
    """Leaves a store of the current version at `path`. Any number of processes may try at once."""
    if format_version(path) != FORMAT_VERSION:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FolderBlobs.beside(path).turn():
                prepare_in_turn(path)
        except StoreError:
            raise
        except FAILURES as error:
            if is_damage(error):
                raise Damaged(path, cause_of(error)) from error
            raise StoreError(f"a store cannot be set up at {path}: {cause_of(error)}") from error


def prepare_in_turn(path: Path) -> None:
    if not path.exists() and _successor(path).exists():
        _finish_replacing(path)
    version = format_version(path)
    if version is None:
        with drafting(path) as draft:
            create(draft)
            put_in_place(draft, path)
    elif version != FORMAT_VERSION:
        with closing(SqliteChannel(path, pragmas=["secure_delete=ON"])) as channel:
            channel.write(migrate)
            with suppress(*FAILURES), channel.driver() as driver:
                driver.executescript("VACUUM")
