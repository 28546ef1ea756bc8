"""The record of steps and runs, written behind the calls that made them."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing import current_process
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, RowMapping, Table, func, insert, select

from continuum.batches import batched, batched_by_size
from continuum.calls import ReuseStepRecord, dump_steps, load_steps
from continuum.concurrency import ForkSafe, start_thread
from continuum.scope import Origin
from continuum.store.rows import budget, pieces, records
from continuum.store.rows.chunks import Tree
from continuum.store.rows.forgettings import Fence
from continuum.store.schema import evictions, runs, sealed, steps
from continuum.store.store import Store
from continuum.stored import LoggedStep

DELAY_SECONDS = 0.5
MAX_PENDING = 50_000
MAX_PENDING_BYTES = 32 << 20
"""Past these, steps and their requests' text are left out rather than make a call wait."""
_RECORD_BYTES = 600


class _Row(NamedTuple):
    values: dict[str, Any]
    """Yet to be sealed."""
    trees: Mapping[str, Tree]
    origin: Origin | None


class History(ForkSafe):
    def __init__(self, store: Store, memory_evictions: Mapping[str, int] | None = None) -> None:
        """`memory_evictions` is a live count by tier, whose growth is recorded."""
        super().__init__()
        self._store = store
        self._batch_bytes = budget.batch_bytes(store.disk_bytes)
        self._evictions = {} if memory_evictions is None else memory_evictions
        self.after_fork()

    def after_fork(self) -> None:
        self._steps: list[LoggedStep] = []
        self._runs: list[_Row] = []
        self._pending_bytes = 0
        self._recorded_evictions = Counter(self._evictions)
        self._timer: threading.Timer | None = None
        self._flushing = threading.Lock()

    def add(self, logged: LoggedStep) -> None:
        with self.lock:
            if size_bytes := len(logged.request):
                self._pending_bytes += size_bytes
                if (
                    self._pending_bytes > MAX_PENDING_BYTES
                    or size_bytes > self._store.disk_bytes // 64
                ):
                    logged = logged._replace(request=b"")
            self._queue(self._steps, logged)
        self._flush_in_worker()

    def add_run(self, run: dict[str, Any], origin: Origin | None = None) -> None:
        record = orjson.dumps(run)
        row = {"namespace": run["namespace"], "started_at": float(run["started_at"])}
        row |= {"size_bytes": len(record) + 100, "record": record}
        with self.lock:
            self._queue(self._runs, _Row(row, {}, origin))
        self._flush_in_worker()

    def _flush_in_worker(self) -> None:
        """A `multiprocessing` pool kills its workers as soon as it has their results."""
        if current_process().daemon:
            self.flush()

    def _queue(self, pending: list[Any], item: object) -> None:
        if len(pending) < MAX_PENDING and not self._store.readonly:
            if self._timer is None:
                timer = threading.Timer(DELAY_SECONDS, self.flush)
                timer.name, timer.daemon = "continuum-history", False
                start_thread(timer)
                self._timer = timer
            pending.append(item)

    def flush(self) -> None:
        with self._flushing:
            with self.lock:
                new_steps, new_runs = self._steps, self._runs
                self._steps, self._runs, self._pending_bytes = [], [], 0
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            self._insert(steps, self._step_rows(new_steps))
            self._insert(runs, new_runs)
            if new_steps or new_runs:
                self._store.write(self._save_counts)

    def _step_rows(self, pending: list[LoggedStep]) -> Iterator[_Row]:
        """Memo hits share rows: a row of its own would cost more than the hit did."""
        hits = defaultdict[object, list[LoggedStep]](list)
        for logged in pending:
            step, model, request, origin = logged
            if step.served_by == "memo":
                hits[step.namespace, model, origin and origin.invalidation].append(logged)
            else:
                yield _step_row([logged], step.id, bytes.fromhex(step.key), request)
        size = max(1, min(256, self._batch_bytes // _RECORD_BYTES))
        for alike in hits.values():
            for batch in batched(alike, size):
                yield _step_row(batch, "", b"", b"")

    def _insert(self, table: Table, rows: Iterable[_Row]) -> None:
        for batch in batched_by_size(rows, lambda row: row.values["size_bytes"], self._batch_bytes):
            size_bytes = sum(row.values["size_bytes"] for row in batch)
            self._store.write(partial(_append, table, batch), size_bytes)

    def _save_counts(self, connection: Connection) -> None:
        evicted = Counter(dict(self._evictions)) - self._recorded_evictions
        self._recorded_evictions += evicted
        budget.count_evictions(connection, evicted, self._store.clock(), self._store.disk_bytes)
        self._store.save_uses(connection)

    def find(self, step_id: str) -> LoggedStep | None:
        self.flush()
        wanted = orjson.dumps(step_id)
        for own_id in (step_id, "") if step_id else ():
            for row in self._store.scan(steps, steps.c.step_id == own_id, newest_first=True):
                json = records.inflate(row["records"])
                found = load_steps(json) if wanted in json else ()
                for step in (step for step in found if step.id == step_id):
                    request = pieces.PieceReader(self._store.intact).read(row["request"])
                    return LoggedStep(step, row["model"], request)
        return None

    def before(
        self, step: ReuseStepRecord, count: int, is_wanted: Callable[[ReuseStepRecord], bool] = bool
    ) -> Iterator[LoggedStep]:
        """The newest steps of its namespace that began before this one and kept their requests."""
        rows = self._store.scan(
            steps,
            steps.c.namespace == step.namespace,
            steps.c.started_at < step.started_at,
            func.length(steps.c.request) > 0,
            newest_first=True,
        )
        reader = pieces.PieceReader(self._store.intact)
        for row in islice(rows, count):
            if is_wanted(record := _records(row)[0]) and (request := reader.read(row["request"])):
                yield LoggedStep(record, row["model"], request)

    def steps(self, since: float = 0, until: float = 1e18) -> Iterator[ReuseStepRecord]:
        found = (step for row in self._store.scan(steps) for step in _records(row))
        return (step for step in found if since <= step.started_at <= until)

    def runs(self, since: float = 0, until: float = 1e18) -> Iterator[dict[str, Any]]:
        rows = self._store.scan(runs, runs.c.started_at.between(since, until))
        return (orjson.loads(row["record"]) for row in rows)

    def evictions(self, since: float = 0, until: float = 1e18) -> Counter[str]:
        counts = Counter[str]()
        for row in self._store.scan(evictions, evictions.c.happened_at.between(since, until)):
            counts[row["tier"]] += row["count"]
        return counts


def _append(table: Table, rows: list[_Row], connection: Connection) -> None:
    newest = connection.scalar(select(func.max(table.c.id))) or 0
    fence = Fence(
        connection, min((row.origin.invalidation for row in rows if row.origin), default=0)
    )
    kept = []
    for values, trees, origin in rows:
        if not (origin and fence.covering(origin)):
            newest += values.get("num_steps", 1)
            kept.append(({**values, "id": newest}, trees))
    if kept:
        pieces.share(connection, kept)
        connection.execute(insert(table), [sealed(table, **values) for values, _ in kept])


def _records(row: RowMapping) -> list[ReuseStepRecord]:
    return load_steps(records.inflate(row["records"]))


def _step_row(alike: list[LoggedStep], step_id: str, key: bytes, request: bytes) -> _Row:
    step, model, _, origin = alike[0]
    data = records.deflate(dump_steps([logged.step for logged in alike]))
    values = {
        "step_id": step_id,
        "key": key,
        "namespace": step.namespace,
        "model": model,
        "started_at": float(step.started_at),
        "num_steps": len(alike),
        "size_bytes": len(data) + len(request) + 200,
        "records": data,
        "request": request,
    }
    return _Row(values, pieces.trees_of(steps, values), origin and replace(origin, key=key))
