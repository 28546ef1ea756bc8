"""Pages and checkpoints on disk.

A segment is one file: what one request added to a stored prefix, each item layer after layer. It
rests on the segment that holds the page before its first, and is evicted before that one.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, RowMapping, bindparam, insert, select, true

from continuum.batches import batched
from continuum.context.spec import PAGE_TOKENS, StateSpec
from continuum.errors import StoreError
from continuum.keys import common_prefix_len, pack_tokens, unpack_tokens
from continuum.store.db.connections import FAILURES
from continuum.store.db.outage import Unreachable
from continuum.store.rows import budget
from continuum.store.schema import sealed, segments, states
from continuum.store.store import Store
from continuum.store.tensors.reading import Reader, layer_checksums

_ROW_BYTES = 512
_KEYS_PER_QUERY = 256
_ATTEMPTS = 3

_PAGES = select(states).where(states.c.is_checkpoint == 0)
_PAGES_BY_KEY = _PAGES.where(states.c.key.in_(bindparam("keys", expanding=True)))
_CHECKPOINTS_AFTER = select(states).where(
    states.c.parent_key.in_(bindparam("keys", expanding=True)), states.c.is_checkpoint == 1
)
_SIBLINGS = _PAGES.where(states.c.parent_key == bindparam("parent")).limit(1)
_NEIGHBOURS = (
    _SIBLINGS.where(states.c.tokens >= bindparam("near")).order_by(states.c.tokens),
    _SIBLINGS.where(states.c.tokens < bindparam("near")).order_by(states.c.tokens.desc()),
)


class Item(NamedTuple):
    """A page or checkpoint to be stored. `read` gives None if its source is damaged."""

    key: bytes
    parent_key: bytes
    tokens: tuple[int, ...]
    is_checkpoint: bool
    read: Callable[[], bytes | None]


@dataclass(frozen=True, slots=True)
class Found:
    """The longest stored prefix of some tokens. Only a part of the last page may match."""

    pages: list[RowMapping]
    num_tokens: int
    checkpoints: dict[int, RowMapping]
    """By position."""


class _Stale(Exception):
    """What the new segment was planned on has changed."""


class SegmentRows:
    def __init__(self, store: Store) -> None:
        self.store, self.capacity = store, store.disk_bytes // _ROW_BYTES

    def find(
        self, spec: StateSpec, namespace: str, tokens: Sequence[int], first_page: int = 0
    ) -> Found:
        """The pages before `first_page` are the caller's own: they are not looked up or listed."""
        if not self.store.blobs.is_available:
            return Found([], 0, {})
        keys, pages = spec.page_keys(namespace, tokens)[first_page:], list[RowMapping]()
        for wanted in batched(keys[1:], _KEYS_PER_QUERY):
            rows = {r["key"]: r for r in self.store.intact(states, _PAGES_BY_KEY, keys=wanted)}
            leading = [rows[key] for key in takewhile(rows.__contains__, wanted)]
            pages += leading
            if len(leading) < len(wanted):
                break
        del keys[len(pages) + 1 :]
        num_tokens = (first_page + len(pages)) * PAGE_TOKENS
        if rest := tuple(tokens[num_tokens : num_tokens + PAGE_TOKENS]):
            near = [
                (common_prefix_len(rest, unpack_tokens(row["tokens"])), row)
                for query in _NEIGHBOURS
                for row in self.store.intact(states, query, parent=keys[-1], near=pack_tokens(rest))
                if row["parent_key"] == keys[-1] and not row["is_checkpoint"]
            ]
            if near and (best := max(near, key=lambda pair: pair[0]))[0]:
                num_tokens += best[0]
                pages.append(best[1])
        if not pages:
            return Found([], 0, {})
        states_at = self._checkpoints(keys, first_page, tokens[:num_tokens]) if spec.hybrid else {}
        return Found(pages, num_tokens, states_at)

    def _checkpoints(
        self, keys: list[bytes], first_page: int, tokens: Sequence[int]
    ) -> dict[int, RowMapping]:
        starts, found = {key: n * PAGE_TOKENS for n, key in enumerate(keys, first_page)}, {}
        for wanted in batched(keys, _KEYS_PER_QUERY):
            for row in self.store.intact(states, _CHECKPOINTS_AFTER, keys=wanted):
                start = starts.get(row["parent_key"], len(tokens))
                tail = unpack_tokens(row["tokens"])
                if row["is_checkpoint"] and tuple(tokens[start : start + len(tail)]) == tail:
                    found[start + len(tail)] = row
        return found

    def read_or_drop(self, reader: Reader, number: int) -> bytes | None:
        """A damaged segment is dropped, so that the recomputed state can take its place."""
        try:
            data = reader.read(number)
        except Unreachable as error:
            self.store.tolerate(error)
            return None
        if data is None:
            self.store.num_damaged += 1
            drop = partial(budget.drop_segments, names=[reader.rows[number]["segment"]])
            self.store.blobs.delete(self.store.write(drop) or ())
        return data

    def write(
        self,
        spec: StateSpec,
        namespace: str,
        items: Sequence[Item],
        is_forgotten: Callable[[], bool] = lambda: False,
    ) -> None:
        """Stores what is new of a prefix: its pages in order, then its checkpoints."""
        for _ in range(_ATTEMPTS):
            self.store.invalidations.deliver()
            if is_forgotten() or not self.store.blobs.is_available:
                return
            try:
                self._write(spec, namespace, items)
            except _Stale:
                continue
            except FAILURES as error:
                self.store.report_failure(error)
            return

    def _write(self, spec: StateSpec, namespace: str, items: Sequence[Item]) -> None:
        pages = [item for item in items if not item.is_checkpoint]
        tokens = [token for page in pages for token in page.tokens]
        found = self.find(spec, namespace, tokens)
        num_old = len(pages) if found.num_tokens == len(tokens) else found.num_tokens // PAGE_TOKENS
        old_keys = {row["key"] for row in found.checkpoints.values()}
        new = pages[num_old:] + [i for i in items if i.is_checkpoint and i.key not in old_keys]
        used = {row["segment"]: 1 for row in (*found.pages[:num_old], *found.checkpoints.values())}
        if used:
            self.store.write(lambda db: budget.touch(db, segments, used))

        sizes = [spec.checkpoint_bytes if item.is_checkpoint else spec.page_bytes for item in new]
        # What does not fit whole is cut short: the start of a prefix is the likeliest to return.
        while new and not self.store.make_room(sum(sizes) + len(new) * _ROW_BYTES, used):
            del new[len(new) * 3 // 4 :], sizes[len(new) :]
        if not new:
            return

        name, rows = uuid.uuid4().hex, list[dict[str, Any]]()
        segment = {
            "name": name,
            "parent": found.pages[num_old - 1]["segment"] if num_old else None,
            "namespace": namespace,
            "model": spec.model,
            "spec": spec.json,
        }
        with self.store.blobs.writing(name):
            self.store.blobs.write(name, _chunks(spec, name, new, rows))
            segment["size_bytes"] = sum(sizes[: len(rows)])
            commit = partial(self._commit, segment, rows)
            outcome = self.store.write(commit, len(rows) * _ROW_BYTES) if rows else None
            self.store.blobs.delete(outcome if isinstance(outcome, list) else [])
            if outcome is not True:  # a commit whose answer was lost leaves rows that are a miss
                self.store.blobs.delete([name])
        if isinstance(outcome, list):
            raise _Stale

    def _commit(
        self, segment: dict[str, Any], rows: list[dict[str, Any]], db: Connection
    ) -> bool | list[str]:
        """True if it was added; else the blobs of any damaged segments that stood in its way."""
        parent = select(segments.c.name).where(segments.c.name == segment["parent"])
        if self.store.invalidations.has_unheard_forgetting(db):
            return []
        if segment["parent"] and db.scalar(parent) is None:
            return budget.drop_segments(db, [segment["parent"]])
        rivals = {}
        for keys in batched((row["key"] for row in rows), _KEYS_PER_QUERY):
            for found in db.execute(select(states).where(states.c.key.in_(keys))).mappings():
                rivals[found["key"], found["is_checkpoint"]] = found
        for number, row in enumerate(rows):
            if rival := rivals.get((row["key"], row["is_checkpoint"])):
                # Either another process was quicker, or this is left over from beyond a gap.
                may_be_race = number == 0 or row["is_checkpoint"]
                was_quicker = may_be_race and self.store.verify(states, rival)
                return [] if was_quicker else budget.drop_segments(db, [rival["segment"]])
        saves_tokens = sum(len(row["tokens"]) // 4 for row in rows)
        standing = budget.standing(budget.floor(db, segments), saves_tokens, segment["size_bytes"])
        db.execute(insert(segments), sealed(segments, **segment, **standing))
        db.execute(insert(states), rows)
        return True

    def items(self, spec: StateSpec, namespace: str, tokens: Sequence[int]) -> list[Item]:
        """A stored prefix, ready to be written to another store."""
        found = self.find(spec, namespace, tokens)
        reader = Reader(self.store.blobs, [*found.pages, *found.checkpoints.values()])
        return [
            Item(
                row["key"],
                row["parent_key"],
                unpack_tokens(row["tokens"]),
                bool(row["is_checkpoint"]),
                partial(self._copy, reader, number),
            )
            for number, row in enumerate(reader.rows)
        ]

    def _copy(self, reader: Reader, number: int) -> bytes | None:
        data = reader.read(number)
        self.store.num_damaged += data is None
        return data

    def prefixes(self, namespace: str | None = None) -> Iterator[tuple[StateSpec, str, list[int]]]:
        """Every stored prefix that no other extends by a page; of one namespace, if given."""
        wanted = select(segments).where(
            true() if namespace is None else segments.c.namespace == namespace
        )
        owners = {row["name"]: row for row in self.store.intact(segments, wanted)}
        theirs = _PAGES.where(states.c.segment.in_(wanted.with_only_columns(segments.c.name)))
        pages = {row["key"]: row for row in self.store.intact(states, theirs)}
        for key in pages.keys() - {row["parent_key"] for row in pages.values()}:
            if owner := owners.get(pages[key]["segment"]):
                parts = []
                while row := pages.get(key):
                    parts.append(row["tokens"])
                    key = row["parent_key"]
                spec = StateSpec(*orjson.loads(owner["spec"]))
                if key == spec.root_key(owner["namespace"]):
                    yield spec, owner["namespace"], list(unpack_tokens(b"".join(reversed(parts))))

    def copy_from(self, source: SegmentRows, namespace: str | None = None) -> None:
        for spec, owner, tokens in source.prefixes(namespace):
            if not source.store.blobs.is_available:
                raise StoreError(f"the tensors of {source.store.name} cannot be reached")
            self.write(spec, owner, source.items(spec, owner, tokens))

    def totals(self) -> tuple[int, int]:
        return self.store.totals(segments)


def _chunks(
    spec: StateSpec, segment: str, items: Sequence[Item], rows: list[dict[str, Any]]
) -> Iterator[bytes]:
    """The items' bytes, up to the first that is damaged. Each one's row is added to `rows`."""
    offset_bytes = 0
    for item in items:
        if (data := item.read()) is None:
            return
        layer_bytes = spec.checkpoint_layer_bytes if item.is_checkpoint else spec.page_layer_bytes
        row = sealed(
            states,
            key=item.key,
            is_checkpoint=int(item.is_checkpoint),
            parent_key=item.parent_key,
            tokens=pack_tokens(item.tokens),
            segment=segment,
            offset_bytes=offset_bytes,
            layer_bytes=layer_bytes,
            layer_checksums=layer_checksums(data, layer_bytes),
        )
        rows.append(row)
        offset_bytes += len(data)
        yield data
