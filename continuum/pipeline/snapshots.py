"""Saves a session's tiers as a store of their own, and merges such a store back in."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path

from continuum.errors import StoreError, warn
from continuum.pipeline.runtime import Runtime
from continuum.store import opening
from continuum.store.blobs import FolderBlobs
from continuum.store.connections import FAILURES, cause_of
from continuum.store.facts import FactRows
from continuum.store.replies import ReplyRows
from continuum.store.store import Store
from continuum.tiers.layers import LayerKVCacheIndex
from continuum.tiers.memo import MemoTable
from continuum.tiers.memory_graph import MemoryGraphStore
from continuum.tiers.semantic import SemanticCacheIndex


def _file(location: str | os.PathLike[str]) -> Path:
    if (path := opening.locate(location)) is None:
        raise StoreError("a snapshot needs a file")
    return path


def save(runtime: Runtime, location: str | os.PathLike[str]) -> bool:
    path = _file(location)
    runtime.flush()
    if runtime.store and runtime.store.path == path:
        return runtime.store.failure is None and not runtime.store.readonly
    replaces = opening.format_version(path) is not None
    blobs = FolderBlobs.beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with blobs.lock("open"), blobs.writing():
            draft = opening.create_beside(path)
            try:
                _write(runtime, draft, blobs, path if replaces else None)
                if not replaces:
                    opening.put_in_place(draft, path)
            finally:
                draft.unlink(missing_ok=True)
    except FAILURES as error:
        warn(f"nothing was saved to {path}: {cause_of(error)}")
        return False
    Store.open(path).close()  # collects the tensors of what was there before
    return True


def _write(runtime: Runtime, draft: Path, blobs: FolderBlobs, over: Path | None) -> None:
    with Store(draft, blobs=blobs, clock=runtime.clock) as target:
        target.failure = ""  # no warning of its own: a failure here fails the save
        layers, facts = LayerKVCacheIndex(store=target), FactRows(target)
        layers.save_all(runtime.cache)
        if runtime.layers:
            layers.merge(runtime.layers)
        if runtime.memo:
            MemoTable(memory=1, rows=ReplyRows(target)).put_all(runtime.memo.entries())
        if runtime.semantic is not None:
            SemanticCacheIndex(runtime.semantic.max_entries, store=target).merge(runtime.semantic)
        if runtime.memory_graph:
            MemoryGraphStore(runtime.memory_graph.max_entries, store=target).merge(
                runtime.memory_graph
            )
        for key, value in runtime.models.facts().items():
            facts.put(key, value)
        if target.failure:
            raise StoreError(target.failure)
        if over:
            # Others may have that store open, so it takes a transaction, not a rename.
            with closing(Store(over)) as old:
                old.overwrite_with(target)


def load(runtime: Runtime, location: str | os.PathLike[str]) -> bool:
    path = _file(location)
    if not path.exists():
        return False
    if runtime.store and runtime.store.path == path:
        return True
    with Store.open(path, readonly=True) as source:
        layers = LayerKVCacheIndex(store=source)
        if runtime.layers and not runtime.layers.store.readonly:
            runtime.layers.merge(layers)
        else:
            layers.load_all(runtime.cache)
        if memo := runtime.memo:
            memo.put_all(entry for entry in ReplyRows(source) if memo.is_news(entry))
        if runtime.semantic is not None:
            runtime.semantic.merge(SemanticCacheIndex(store=source))
        if runtime.memory_graph:
            runtime.memory_graph.merge(MemoryGraphStore(store=source))
        for key, value in FactRows(source).items().items():
            if runtime.models.recall(key) is None:
                runtime.models.remember(key, value)
    return True
