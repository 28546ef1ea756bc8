"""Recent replies, found by how alike their prompts are to a new one."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.state_kind import StateKind
from continuum.calls import Reply
from continuum.concurrency import ForkSafe
from continuum.keys import unpack_tokens
from continuum.protocols import Context

MAX_REPLIES, MAX_REPLY_TOKENS = 1024, 4096
NUM_CLOSEST = 3
_SKETCH_BITS = 14

Sketch = NDArray[np.uint64]
Exchange = tuple[Sequence[int], Sequence[int]]
"""A prompt and its reply."""
Owner = tuple[str, str]
"""A model's identity and a namespace."""


def sketch(prompt: Sequence[int]) -> Sketch:
    """A bit for each pair of neighbouring tokens: few bits differ where few pairs do."""
    ids = np.array([token & 0xFFFFFFFF for token in prompt], np.uint64)
    pairs = (ids[:-1] << np.uint64(32) | ids[1:]) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.zeros(1 << _SKETCH_BITS, bool)
    bits[pairs >> np.uint64(64 - _SKETCH_BITS)] = True
    return np.packbits(bits).view(np.uint64)


class EarlierReplies(ForkSafe):
    """An owner finds only its own. The oldest reply of all makes room for a new one."""

    def __init__(self) -> None:
        super().__init__()
        self._owners: dict[Owner, dict[bytes, array[int]]] = {}
        self._order: OrderedDict[tuple[Owner, bytes], None] = OrderedDict()

    def closest(self, owner: Owner, wanted: Sketch, stored: Iterable[Exchange]) -> list[array[int]]:
        """`stored`, read for a new owner only, is what earlier processes left, oldest first."""
        if owner not in self._owners:
            for prompt, reply in stored:
                self.add(owner, sketch(prompt), reply)
        with self.lock:
            newest_first = [*reversed(self._owners.get(owner, {}).items())]
        sketches = np.frombuffer(b"".join(key for key, _ in newest_first), np.uint64)
        distances = np.bitwise_count(sketches.reshape(-1, len(wanted)) ^ wanted).sum(axis=1)
        return [newest_first[n][1] for n in distances.argsort(kind="stable")[:NUM_CLOSEST]]

    def add(self, owner: Owner, prompt: Sketch, reply: Sequence[int]) -> None:
        key = prompt.tobytes()
        with self.lock:
            own = self._owners.setdefault(owner, {})
            own.pop(key, None)
            own[key] = array("i", reply[:MAX_REPLY_TOKENS])
            self._order[owner, key] = None
            self._order.move_to_end((owner, key))
            if len(self._order) > MAX_REPLIES:
                (owner, key), _ = self._order.popitem(last=False)
                del self._owners[owner][key]
                if not self._owners[owner]:
                    del self._owners[owner]

    def clear(self, *, namespace: str | None = None, model: str | None = None) -> None:
        """`forget` reaches it as a mirror of the session's model state."""
        with self.lock:
            for owner in list(self._owners):
                if model in (None, owner[0]) and namespace in (None, owner[1]):
                    for key in self._owners.pop(owner):
                        del self._order[owner, key]


def stored_exchanges(context: Context) -> Iterator[Exchange]:
    assert context.stored_replies
    for entry in reversed(context.stored_replies()):
        if entry.model == context.identity and entry.prompt_ids:
            prompt = unpack_tokens(StateKind.unpack(entry.prompt_ids)[1])
            yield prompt, Reply.from_json(entry.reply).tokens or ()
