"""Moves a namespace's cache between stores through one file.

The file is an uncompressed tar of a small store: its segments, then `store.db`. That comes last,
so that a file cut short anywhere is refused as a whole.
"""

from __future__ import annotations

import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sqlalchemy import select, union

from continuum.batches import batched
from continuum.errors import InvalidRequest, StoreError, warn
from continuum.pipeline.models import ModelDirectory
from continuum.registry import BackendRegistry
from continuum.store import schema
from continuum.store.db import opening
from continuum.store.db.connections import FAILURES, cause_of
from continuum.store.db.local import LocalDatabase
from continuum.store.rows.facts import FactRows
from continuum.store.rows.memories import MemoryRows
from continuum.store.rows.questions import QuestionRows
from continuum.store.rows.replies import ReplyRows
from continuum.store.store import UNLIMITED, Store
from continuum.store.tensors.blobs import FolderBlobs
from continuum.store.tensors.segments import SegmentRows
from continuum.tiers.memo import MemoTable

_ROWS = "store.db"
_TIERS = {
    "memo": schema.replies,
    "semantic": schema.questions,
    "layer_kv": schema.segments,
    "memory_graph": schema.memories,
}


class Moved(NamedTuple):
    entries: dict[str, int]
    """In the file, by tier."""
    namespace: str
    num_damaged: int
    """Entries that failed their checksums, and were left out."""


def write(source: Store, namespace: str, path: Path) -> Moved:
    """The file appears whole or not at all, and is private to its owner."""
    path = path.resolve()
    if path.exists() and not _is_archive(path):
        raise InvalidRequest(f"{path} exists and is not an export, so it is not overwritten")
    try:
        with TemporaryDirectory(prefix=".continuum-export-", dir=path.parent) as scratch:
            rows, draft = Path(scratch, _ROWS), Path(scratch, "draft")
            with Store.open(rows, clock=source.clock) as target:
                _copy(source, target, namespace)
                entries = _count(target)
            if not any(entries.values()):
                raise InvalidRequest(f"{source.name} holds nothing of the namespace {namespace!r}")
            _pack([*FolderBlobs.beside(rows).folder.glob("*.seg"), rows], draft)
            draft.replace(path)
    except FAILURES as error:
        raise StoreError(f"nothing was exported to {path}: {cause_of(error)}") from error
    return Moved(entries, namespace, source.num_damaged)


def _pack(files: Iterable[Path], path: Path) -> None:
    path.touch(mode=0o600)
    with path.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for each in files:
                archive.add(each, each.name)
                each.unlink()  # so that the export does not need twice its size
        file.flush()
        os.fsync(file.fileno())


def _is_archive(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return _ROWS in archive.getnames()
    except (OSError, tarfile.TarError):
        return False


@contextmanager
def opened(path: Path) -> Iterator[Store]:
    """An export as a store to read. Only its rows are unpacked, to a name of our own."""
    with ExitStack() as stack:
        rows = Path(stack.enter_context(TemporaryDirectory(prefix="continuum-import-")), _ROWS)
        try:
            archive = stack.enter_context(tarfile.open(path, "r:"))
            members = {m.name: m for m in archive if m.isfile() and not m.issparse()}
            packed = archive.extractfile(members[_ROWS])
            assert packed
            with rows.open("wb") as file:
                shutil.copyfileobj(packed, file)
            if opening.format_version(rows) is None:
                raise KeyError(_ROWS)
            opening.prepare(rows)
        except OSError as error:
            raise StoreError(f"{path} cannot be read: {error.strerror}") from error
        except (tarfile.TarError, KeyError, opening.Damaged):
            raise StoreError(f"{path} is not a Continuum export, or is cut or damaged") from None
        except StoreError as error:
            raise StoreError(str(error).replace(str(rows), str(path))) from None
        blobs = _PackedBlobs(archive, members)
        yield stack.enter_context(Store(LocalDatabase(rows, UNLIMITED, readonly=True, blobs=blobs)))


def merge(source: Store, target: Store) -> Moved:
    """Adds what `opened` gave. Of two replies to one request, the newer stays."""
    entries = _count(source)
    owners = union(*(select(table.c.namespace) for table in _TIERS.values()))
    namespace = next((row["namespace"] for row in source.rows(owners)), "")
    if entries["layer_kv"] and not target.blobs.is_available:
        warn(f"{target.name} has no place for tensors, so model state is left out; give it blobs")
    _copy(source, target, namespace)
    return Moved(entries, namespace, source.num_damaged)


def _count(store: Store) -> dict[str, int]:
    return {tier: store.totals(table)[0] for tier, table in _TIERS.items()}


def _copy(source: Store, target: Store, namespace: str) -> None:
    """History and the journal stay behind: they are about runs, and save no work elsewhere."""
    target.failure, now = "", source.clock()  # no warning of its own: a failure is an error here
    memo, questions = MemoTable(memory=1, rows=ReplyRows(target)), QuestionRows(target, UNLIMITED)
    replies = ReplyRows(source).of_namespace(namespace)
    memo.put_all(r for r in replies if not r.has_expired(now, None) and memo.is_news(r))
    asked = QuestionRows(source, UNLIMITED).of_namespace(namespace)
    fresh = (q for q in asked if not q.entry.has_expired(now, None) and memo.is_current(q.entry))
    for batch in batched((q for q in fresh if questions.is_news(q.entry)), 256):
        questions.put(batch)
    MemoryRows(target, 2**40).copy_from(MemoryRows(source, 2**40), namespace)
    SegmentRows(target).copy_from(SegmentRows(source), namespace)

    # So that a replay needs no weights, and `forget(model=)` knows the names.
    used = union(*(select(t.c.model).where(t.c.namespace == namespace) for t in _TIERS.values()))
    ours, theirs = (ModelDirectory(BackendRegistry(), FactRows(s)) for s in (target, source))
    ours.adopt(theirs, {row["model"] for row in source.rows(used)})
    if target.failure:
        raise StoreError(f"{target.name} could not be written: {target.failure}")


class _PackedBlobs:
    run_bytes, is_available = 0, True

    def __init__(self, archive: tarfile.TarFile, members: dict[str, tarfile.TarInfo]) -> None:
        self._archive, self._members = archive, members

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        member = self._members.get(f"{name}.seg")
        if member is None or not 0 <= offset_bytes <= offset_bytes + size_bytes <= member.size:
            return b""
        file = self._archive.extractfile(member)
        assert file
        file.seek(offset_bytes)
        return file.read(size_bytes)

    def writing(self, name: str) -> AbstractContextManager[object]:
        raise StoreError("an export is only read")

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        raise StoreError("an export is only read")

    def delete(self, names: Iterable[str]) -> None:
        raise StoreError("an export is only read")
