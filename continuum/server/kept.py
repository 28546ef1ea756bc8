"""The served responses that a later request may name, in place of sending them again."""

from __future__ import annotations

from collections import OrderedDict

import orjson

from continuum.keys import exact
from continuum.wire.api import Json, Refusal
from continuum.wire.served.responses_request import items_of

MAX_BYTES = 64 * 10**6
_ENTRY_BYTES = 300


class KeptResponses:
    """In memory, the most recently used. Only the event loop touches it."""

    def __init__(self) -> None:
        self._items: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        """By namespace and id: a response's whole conversation, or one item."""
        self._size_bytes = 0

    def spelled_out(self, namespace: str, body: Json, max_bytes: int) -> Json:
        """The request, with all that it refers to in its input."""
        items: list[Json] = []
        size_bytes = 0

        def recall(id: object, field: str, code: str) -> None:
            nonlocal size_bytes
            if (key := (namespace, str(id))) not in self._items:
                message = (
                    f"{field} names {id!r:.80}, which is not kept: this server holds only its "
                    "recent responses, in memory. Send the whole history as input"
                )
                raise Refusal(400, message, field, code)
            if (size_bytes := size_bytes + len(self._items[key])) > max_bytes:
                message = f"with what {field} names, the input is over {max_bytes} bytes"
                raise Refusal(413, message, field, "request_too_large")
            self._items.move_to_end(key)
            items.extend(orjson.loads(self._items[key]))

        if previous := body.get("previous_response_id"):
            recall(previous, "previous_response_id", "previous_response_not_found")
        for index, item in enumerate(items_of(body)):
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                recall(item.get("id"), f"input[{index}]", "item_not_found")
            else:
                items.append(item)
        return body | {"input": items}

    def keep(self, namespace: str, items: list[Json], response: Json) -> None:
        if response["store"] is False:
            return
        kept = {item["id"]: [item] for item in response["output"]}
        for id, each in (kept | {response["id"]: items + response["output"]}).items():
            data = self._items[namespace, id] = exact(orjson.dumps(each))
            self._size_bytes += len(data) + _ENTRY_BYTES
        while self._size_bytes > MAX_BYTES:
            self._size_bytes -= len(self._items.popitem(last=False)[1]) + _ENTRY_BYTES
