"""Continuum's own store: the history of its steps."""

from __future__ import annotations

from collections.abc import Iterator

import orjson

from continuum.calls import ReuseStepRecord, load_steps
from continuum.errors import InvalidRequest
from continuum.reporting.logs.bodies import TEXT_KINDS, form_of, read_body
from continuum.reporting.logs.reader import Logged, Reading, check, given
from continuum.reporting.scratch import DiskDict
from continuum.store.rows import records
from continuum.store.rows.pieces import PieceReader
from continuum.store.rows.replies import ReplyRows
from continuum.store.schema import steps
from continuum.store.store import Store
from continuum.stored import StoredReply
from continuum.wire.api import MALFORMED, Api, Json
from continuum.wire.chat import COMPLETIONS
from continuum.wire.registry import APIS


def read_store(location: str, reading: Reading) -> Iterator[Logged]:
    with Store.open(location, readonly=True) as store:
        pieces, replies, requests = PieceReader(store.intact), ReplyRows(store), DiskDict()
        for row in store.scan(steps):
            for step in load_steps(records.inflate(row["records"])):
                # A memo hit keeps no text: the step that made its reply has it, or the reply does.
                key = bytes.fromhex(step.key)
                if row["request"] and step.served_by == "backend":
                    requests[key] = row["request"]
                text = pieces.read(row["request"] or (step.memo_hit and requests.get(key)) or b"")
                needs_reply = not text or b'"route":"/responses"' in text
                stored = replies.get(key) if needs_reply else None
                if isinstance(stored, StoredReply):
                    text = text or pieces.read(stored.request)
                if not text:
                    reading.notes["Left out, steps whose request the store does not hold"] += 1
                    continue
                response = _response(stored) if isinstance(stored, StoredReply) else None
                try:
                    yield from read_step(step, orjson.loads(text), response, reading)
                except (InvalidRequest, *MALFORMED):
                    reading.notes["Left out, steps whose request has another shape"] += 1


def _response(stored: StoredReply) -> Json | None:
    raw: Json | None = orjson.loads(stored.reply).get("raw")
    return raw


def read_step(
    step: ReuseStepRecord, request: Json, response: Json | None, reading: Reading
) -> Iterator[Logged]:
    options = request.pop("options")
    ((kind, prompt),) = request.items()
    api: Api | None = COMPLETIONS if kind == "prompt" else None
    if route := options.get("<http>", {}).get("route"):
        api = next((api for api in APIS if (api.route, api.kind) == (route, kind)), None)
    body = given(options, "<http>") | {api.prompt_field if api else kind: prompt}
    if kind not in TEXT_KINDS or not form_of(body, api):
        reading.notes["Left out, requests that ask for no text, such as embeddings"] += 1
        return
    backend, _, name = step.model.partition(":")
    known = {"time": step.started_at, "prompt_tokens": step.total_tokens}
    model = step.model if backend == "hf" else name
    check(logged := read_body(body, reading, response, api, model=model, **known))
    yield logged
