"""Recognises, creates and migrates a store's file. What is not ours is never written to."""

from __future__ import annotations

import uuid
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection

from continuum.errors import StoreError
from continuum.store.blobs import FolderBlobs
from continuum.store.connections import FAILURES, SqliteChannel, cause_of
from continuum.store.schema import APPLICATION_ID, FORMAT_VERSION

PAGE_BYTES = 2048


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
    try:
        if path.exists() and not path.is_file():
            raise StoreError("it is a folder" if path.is_dir() else "it is no regular file")
        if not path.exists() or not path.stat().st_size:
            return None
        with (
            closing(SqliteChannel(path, readonly=True)) as channel,
            channel.reading() as connection,
        ):
            if connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
                raise StoreError("it is another program's SQLite database")
            version = stored_version(connection)
    except FAILURES as error:
        raise StoreError(f"{path} is not a usable Continuum store: {cause_of(error)}") from error
    return known_version(version, path)


def migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    from continuum import migrations

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", migrations.__path__[0].replace("%", "%%"))
    with migrations.ONE_AT_A_TIME:
        command.upgrade(config, "head")


def initialise(channel: SqliteChannel) -> None:
    with channel.driver() as driver:
        driver.executescript(
            f"PRAGMA page_size={PAGE_BYTES}; PRAGMA auto_vacuum=INCREMENTAL; "
            f"PRAGMA application_id={APPLICATION_ID}"
        )
    with channel.transaction() as connection:
        migrate(connection)


def create_beside(path: Path) -> Path:
    """A new, empty store under a temporary name, which the caller must remove or rename."""
    draft = FolderBlobs.beside(path).folder / f"{uuid.uuid4().hex}.tmp"
    draft.touch(mode=0o600, exist_ok=False)
    try:
        with closing(SqliteChannel(draft, pragmas=["journal_mode=MEMORY"])) as channel:
            initialise(channel)
            with channel.driver() as driver:
                driver.execute("PRAGMA journal_mode=WAL").fetchall()
    except BaseException:
        draft.unlink()
        raise
    return draft


def put_in_place(draft: Path, path: Path) -> None:
    for log in ("wal", "shm", "journal"):  # a deleted store's log would be applied to this one
        Path(f"{path}-{log}").unlink(missing_ok=True)
    draft.replace(path)


def prepare(path: Path) -> None:
    """Leaves a store of the current version at `path`. Any number of processes may try at once."""
    if format_version(path) == FORMAT_VERSION:
        return
    blobs = FolderBlobs.beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with blobs.lock("open"), blobs.writing():
            version = format_version(path)
            if version is None:
                put_in_place(create_beside(path), path)
            elif version != FORMAT_VERSION:
                with closing(SqliteChannel(path)) as channel, channel.transaction() as connection:
                    migrate(connection)
    except StoreError:
        raise
    except FAILURES as error:
        raise StoreError(f"a store cannot be set up at {path}: {cause_of(error)}") from error
