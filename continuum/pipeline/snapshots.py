"""Saves a session's tiers as a store of their own, and merges such a store back in."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from continuum.errors import StoreError, warn
from continuum.pipeline.runtime import Runtime
from continuum.store.db import opening
from continuum.store.db.addresses import Location, Server, locate
from continuum.store.db.connections import FAILURES, cause_of
from continuum.store.db.local import LocalDatabase
from continuum.store.rows.facts import FactRows
from continuum.store.rows.replies import ReplyRows
from continuum.store.schema import PAGE_BYTES
from continuum.store.store import UNLIMITED, Store
from continuum.store.tensors.blobs import FolderBlobs
from continuum.tiers.layers import LayerKVCacheIndex
from continuum.tiers.memo import MemoTable
from continuum.tiers.memory_graph import MemoryGraphStore
from continuum.tiers.semantic import SemanticCacheIndex


def _is_own(runtime: Runtime, place: Path | Server | None) -> bool:
    name = place.name if isinstance(place, Server) else place and str(place)
    return runtime.store is not None and runtime.store.name == name


def save(runtime: Runtime, location: Location) -> bool:
    path = locate(location)
    runtime.flush()
    if runtime.store and _is_own(runtime, path):
        store = runtime.store
        return store.failure is None and not (store.readonly or store.database.is_unreachable)
    if not isinstance(path, Path):
        raise StoreError("a snapshot needs a file")
    replaces = opening.format_version(path) is not None
    blobs = FolderBlobs.beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with opening.drafting(path) as draft:
            opening.create(draft, opening.page_bytes(path) if replaces else PAGE_BYTES)
            _write(runtime, draft, blobs, path if replaces else None)
            if not replaces:
                with blobs.turn():
                    opening.put_in_place(draft, path)
    except FAILURES as error:
        warn(f"nothing was saved to {path}: {cause_of(error)}")
        return False
    Store.open(path).close()  # collects the tensors of what was there before
    return True


def _write(runtime: Runtime, draft: Path, blobs: FolderBlobs, over: Path | None) -> None:
    with Store(LocalDatabase(draft, UNLIMITED, blobs=blobs), clock=runtime.clock) as target:
        target.failure = ""  # no warning of its own: a failure here fails the save
        with runtime.undisturbed("the snapshot would be incomplete"):
            _copy_tiers(runtime, target)
        if target.failure:
            raise StoreError(target.failure)
        if over:
            # Others may have that store open, so it takes a transaction, not a rename.
            with closing(Store(over)) as old:
                old.overwrite_with(target)


def _copy_tiers(runtime: Runtime, target: Store) -> None:
    layers, facts = LayerKVCacheIndex(store=target), FactRows(target)
    layers.save_all(runtime.cache)
    if runtime.layers:
        layers.merge(runtime.layers)
    if runtime.memo:
        MemoTable(memory=1, rows=ReplyRows(target)).put_all(runtime.memo.entries())
    if runtime.semantic is not None:
        SemanticCacheIndex(runtime.semantic.max_entries, store=target).merge(runtime.semantic)
    if graph := runtime.memory_graph:
        MemoryGraphStore(graph.max_entries, store=target).merge(graph)
    for key, value in runtime.models.facts().items():
        facts.put(key, value)


def load(runtime: Runtime, location: Location) -> bool:
    if (place := locate(location)) is None:
        raise StoreError("a snapshot needs a file")
    if isinstance(place, Path) and not place.exists():
        return False
    if _is_own(runtime, place):
        return True
    with Store.open(location, readonly=True) as source:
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
