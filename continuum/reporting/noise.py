"""Estimates what the built-in masks would save on a log."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import orjson

from continuum.keys import digest
from continuum.masks import BUILT_IN, Masked, mask_request, masks_of
from continuum.metrics.noise import as_options
from continuum.pipeline.call import make_call
from continuum.reporting.breakers import Breaker, Costs
from continuum.reporting.scratch import DiskDict
from continuum.reporting.spool import Spool


def find_masks(spool: Spool, costs: Costs, repeats: Sequence[int]) -> list[Breaker]:
    """Of the requests that they would make memo hits, it counts what prefix reuse leaves.

    A later turn repeats if all but the replies in it do, and the turn before it repeated.
    """
    masks, needed, hits, example = masks_of(BUILT_IN), set[str](), array("q"), ""
    first_values, was_hit = DiskDict(), DiskDict()
    assert masks
    for at, (number, request) in enumerate(spool):
        call = make_call("messages", request.messages, {**request.options, "model": ":"}, "")
        if call.is_sampled and not call.has_seed and call.draw is None:
            continue
        masked = mask_request(masks, call.body) or Masked(call.body, {})
        owner = digest(request.model, ascii(call.draw))
        asked, asked_before = _questions(owner, masked.body)
        own = [digest(*(v for v, mask in masked.values.items() if mask == n)) for n in BUILT_IN]
        same = first_values.setdefault(digest(owner, masked.body), (number, own))
        alike = first_values.setdefault(asked, (number, own))
        first, theirs = alike if same[0] == number and was_hit.get(asked_before) else same
        was_hit[asked] = first != number
        changed = {name for name, a, b in zip(BUILT_IN, own, theirs, strict=True) if a != b}
        if changed and not repeats[at]:
            needed |= changed
            hits.append(at)
            noise = " and ".join(sorted(changed))
            example = example or f"request {number}: it is request {first}, but for its {noise}"
    if not hits:
        return []
    prices = [costs.dollars[at] for at in hits if not math.isnan(costs.dollars[at])]
    return [
        Breaker(
            kind="mask",
            description="requests that repeat, but for times, UUIDs or temporary paths",
            advice=f"give {as_options([name for name in BUILT_IN if name in needed])}",
            tokens_saved_if_mended=sum(costs.tokens[at] for at in hits),
            requests=len(hits),
            example=example,
            cost_saved_if_mended=round(math.fsum(prices), 12) if prices else None,
        )
    ]


def _questions(owner: bytes, body: bytes) -> tuple[bytes, bytes]:
    """Digests of all but the model's turns: of the request, and of the one before it."""
    request = orjson.loads(body)
    key, before = digest(owner, orjson.dumps(request["options"])), b""
    for message in request["messages"]:
        if message["role"] == "assistant":
            before, key = key, digest(key)
        else:
            key = digest(key, orjson.dumps(message | {"tool_call_id": ""}))
    return key, before
