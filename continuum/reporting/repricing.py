"""A store's steps, with their costs at the prices that are given now."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from continuum.calls import Reason, Reply, ReuseStepRecord, Tier
from continuum.metrics.money import find_price, set_costs
from continuum.prices import Prices, Usage
from continuum.store.rows.history import History
from continuum.store.rows.replies import ReplyRows
from continuum.store.store import Store
from continuum.stored import StoredReply
from continuum.wire.usage import billed


class PricedHistory:
    def __init__(self, store: Store, prices: Prices, since: float = 0, until: float = 1e18) -> None:
        self.store, self.prices, self.window = store, prices, (since, until)
        self._stored = lru_cache(256)(self._read_reply)

    def __iter__(self) -> Iterator[ReuseStepRecord]:
        return map(self.price, History(self.store).steps(*self.window))

    def price(self, step: ReuseStepRecord) -> ReuseStepRecord:
        """A step keeps the costs that it was recorded with, unless its model's price is given."""
        if step.usage is None:
            self._price_without_usage(step)
        elif self.prices.is_given(step.model):
            set_costs(step, self.prices.find(step.model, step.started_at))
        return step

    def _price_without_usage(self, step: ReuseStepRecord) -> None:
        """A record of format 1 lacks cache writes, and a hit's lacks reads. Its reply has both."""
        maker, reply = self._stored(step.key)
        if reply and reply.raw and (step.served_by != "backend" or maker == step.id):
            step.usage, listed = billed(reply), True
        else:
            read = step.prefix_hit_len
            step.usage = Usage(step.total_tokens - read, step.output_tokens, read)
            is_function = (Tier.PREFIX_KV, Reason.NOT_APPLICABLE) in (x[:2] for x in step.lookups)
            listed = not is_function if step.served_by == "backend" else reply is None
            reply = Reply()
        set_costs(step, find_price(self.prices, step, reply, listed))

    def _read_reply(self, key: str) -> tuple[str, Reply | None]:
        """With the id of the step that made it."""
        entry = ReplyRows(self.store).get(bytes.fromhex(key))
        if not isinstance(entry, StoredReply):
            return "", None
        return entry.step_id, Reply.from_json(entry.reply)
