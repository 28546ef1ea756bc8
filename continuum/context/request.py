"""The life of one request's cache resources."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn, Self

from continuum.context import adoption
from continuum.context.coordinator import ContextCacheCoordinator, Lease
from continuum.context.demand import CacheDemand, DecodeContext, HiddenRows
from continuum.context.gdn import GdnCachePlan
from continuum.context.media import keyed_tokens
from continuum.context.slot import Slot, lease_all
from continuum.context.spec import PAGE_TOKENS, pages_for
from continuum.errors import InvalidRequest, LifecycleError


class _Phase(enum.Enum):
    ADMITTED = "admitted"
    PREFILL = "in prefill"
    SETTLED = "settled"
    STEP = "in a decode step"
    COMPACTION = "in a compaction"
    FINISHED = "finished"


class ContextCacheRequest:
    """The only way to take, publish or free model state. Make one with `begin`.

    A call out of order raises `LifecycleError` and changes nothing; lack of room is a return value.
    """

    def __init__(
        self,
        coordinator: ContextCacheCoordinator,
        demand: CacheDemand,
        slots: list[Slot],
        speculative: bool,
    ) -> None:
        self.coordinator, self.demand = coordinator, demand
        self._slots, self._speculative = slots, speculative
        self._phase = _Phase.ADMITTED
        self._survivors: list[Slot] = []

    @classmethod
    def begin(
        cls,
        coordinator: ContextCacheCoordinator,
        request: CacheDemand,
        context: DecodeContext,
        speculative: bool,
        headroom: int,
        media_token_ids: Collection[int] = (),
    ) -> Self | None:
        """Leases every slot's prompt and `headroom` tokens more, or returns None."""
        if not context.histories or not all(context.histories) or headroom < 0:
            raise InvalidRequest("a request needs prompts of at least one token, and headroom >= 0")
        media = request.media or [()] * len(context.histories)
        if len(media) != len(context.histories):
            raise InvalidRequest(
                f"there are {len(context.histories)} slots but media for {len(media)}"
            )
        prompts = [
            keyed_tokens(history, items, media_token_ids)
            for history, items in zip(context.histories, media, strict=True)
        ]
        with coordinator.lock:
            coordinator.check_sound()
            slots = [Slot(coordinator, request.namespace, request.policy, p) for p in prompts]
            if not lease_all(coordinator, slots, headroom):
                for slot in slots:
                    slot.go_cold()
                if not lease_all(coordinator, slots, headroom):
                    return None
            for slot in slots:
                slot.count_hit()
        return cls(coordinator, request, slots, speculative)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a ContextCacheRequest owns its leases and cannot be copied")

    # What the worker needs to know

    def prefill_starts(self) -> list[int]:
        return [slot.start for slot in self._slots]

    def reuse_token_length(self, slot: int) -> int:
        return self._slots[slot].start

    def matched_length(self, slot: int) -> int:
        """How much of the prompt had pages, whether or not it could be skipped."""
        return self._slots[slot].matched_len

    def usable_length(self, slot: int) -> int:
        """How much could have been skipped, policy and room aside."""
        return self._slots[slot].usable_len

    def computed_length(self, slot: int) -> int:
        return self._slots[slot].length

    def prompt_length(self, slot: int) -> int:
        return self._slots[slot].prompt_len

    def keyed_prompt(self, slot: int) -> list[int]:
        return self._slots[slot].tokens[: self._slots[slot].prompt_len]

    def page_table(self, slot: int) -> list[int]:
        """Valid for one step: publishing may swap a page for an equal, shared one."""
        return [block.handle for block in self._slots[slot].pages]

    def state_handle(self, slot: int) -> int | None:
        state = self._slots[slot].state
        return state.handle if state else None

    # Prefill

    def prepare_prefill(self) -> None:
        """Copies shared partial pages. The first step's plan restores the recurrent state."""
        self._expect("prepare_prefill", _Phase.ADMITTED)
        for slot in self._slots:
            if slot.start % PAGE_TOKENS:
                private = slot.pages[slot.start // PAGE_TOKENS]
                self.coordinator.pool.copy(False, slot.sources[0].handle, private.handle)
        self._phase = _Phase.PREFILL

    def adopt(
        self,
        index: int,
        matched_len: int,
        usable_len: int,
        read_page: Callable[[int], bytes | None],
        read_state: Callable[[], bytes | None],
    ) -> None:
        """Skips to `usable_len` with state from elsewhere. A reader gives None for damage."""
        slot = self._idle_slot("adopt", index)
        adoption.adopt(slot, self.demand.policy, matched_len, usable_len, read_page, read_state)

    def receive(self, index: int, usable_len: int, fill: adoption.Fill, is_exact: bool) -> bool:
        """Skips to `usable_len` with state that `fill` writes into the pool; says whether it did.

        State that is not exact serves this request alone: nothing more of the slot is published.
        """
        slot = self._idle_slot("receive", index)
        return adoption.receive(slot, self.demand.policy, usable_len, fill, is_exact)

    def enqueue_prefill_captures(self) -> None:
        """Reserves the planned checkpoints. Those with no room are skipped, and counted."""
        self._expect("enqueue_prefill_captures", _Phase.PREFILL)
        with self.coordinator.lock:
            for index, slot in enumerate(self._slots):
                if slot.state and slot.shares:
                    wishes = self.demand.resume_points[index] if self.demand.resume_points else ()
                    for position in sorted(
                        slot.plan.targets(slot.length, slot.matched_len, wishes)
                    ):
                        slot.reserve_capture(position)

    def offer_prefix(self, index: int, num_tokens: int) -> int:
        """Arranges that others can resume within the prompt's first `num_tokens`; says where."""
        slot = self._idle_slot("offer_prefix", index)
        if not slot.shares:
            return 0
        if not slot.state:
            return num_tokens
        with self.coordinator.lock:
            position = slot.plan.place(num_tokens)
            if position and position > slot.length:
                slot.reserve_capture(position)
            return max((at for at in slot.captures if at <= num_tokens), default=0)

    def next_prefill_step(self, index: int, limit: int | None = None) -> tuple[int, GdnCachePlan]:
        """Where the next chunk of the prompt ends, at `limit` or before, and its plan."""
        slot = self._idle_slot("next_prefill_step", index)
        if slot.length == slot.prompt_len:
            raise LifecycleError("next_prefill_step: the whole prompt has been computed")
        end, capture_at = slot.plan.step(slot.length, slot.captures)
        slot.step_end = end = min(end, limit or end)
        return end, slot.gdn_plan([at for at in capture_at if at <= end])

    def commit_prefill_step(self, index: int, common_state_length: int | None = None) -> None:
        """The chunk has been computed. It becomes findable, as far as a draft has kept up."""
        self._expect("commit_prefill_step", _Phase.PREFILL)
        slot = self._slots[index]
        if slot.step_end is None:
            raise LifecycleError("commit_prefill_step must follow next_prefill_step")
        self.coordinator.wait_for_device()
        with self.coordinator.lock:
            slot.advance(slot.step_end)
            slot.publish(self._limit(slot, common_state_length))

    def stop_prefill(self, index: int) -> None:
        """After a step: publishes the state so far, for another request to go on from. Finishes."""
        slot = self._idle_slot("stop_prefill", index)
        with self.coordinator.lock:
            self._publish(slot, slot.length, is_finished=True)
        self.finish()

    def complete_prefill(
        self, context: DecodeContext, common_state_lengths: Sequence[int] | None = None
    ) -> None:
        """The prompts have been computed, and each history has one sampled token more."""
        self._expect("complete_prefill", _Phase.PREFILL)
        if [len(h) - 1 for h in context.histories] != [slot.prompt_len for slot in self._slots]:
            raise LifecycleError("complete_prefill: each history must be its prompt and one token")
        limits = self._limits(context, common_state_lengths)
        self.coordinator.wait_for_device()
        with self.coordinator.lock:
            for index, slot in enumerate(self._slots):
                for position in [at for at in slot.captures if at > slot.length]:
                    self.coordinator.release([slot.captures.pop(position)])  # no step saved it
                slot.advance(slot.prompt_len)
                self._publish(slot, limits[index], index in context.finished)
        self._phase = _Phase.SETTLED

    # Decode

    def prepare_decode_step(self, context: DecodeContext, headroom: int) -> bool:
        """Grows every running slot's lease by `headroom` tokens, or none and returns False."""
        self._expect("prepare_decode_step", _Phase.SETTLED)
        if headroom < 1 or [len(h) - 1 for h in context.histories] != [
            s.length for s in self._slots
        ]:
            raise LifecycleError(
                "prepare_decode_step needs headroom, and histories one token ahead of the state"
            )
        running = [slot for slot in self._slots if not slot.is_finished]
        needs = [max(0, pages_for(slot.length + headroom) - len(slot.pages)) for slot in running]
        with self.coordinator.lock:
            blocks = self.coordinator.allocate(sum(needs), 0)
            if blocks is None:
                return False
            for slot, need in zip(running, needs, strict=True):
                slot.pages += [blocks.pop() for _ in range(need)]
                slot.step_end = slot.length + min(
                    headroom if self._speculative else 1, slot.most_decode_tokens()
                )
                slot.reserve_aligned_capture()
        self._phase = _Phase.STEP
        return True

    def decode_room(self, index: int) -> int:
        """How many tokens the step may run: its headroom, but none past a planned checkpoint."""
        self._expect("decode_room", _Phase.STEP)
        slot = self._slots[index]
        return 0 if slot.step_end is None else slot.step_end - slot.length

    def decode_plan(self, index: int) -> GdnCachePlan:
        self._expect("decode_plan", _Phase.STEP)
        slot = self._slots[index]
        return slot.gdn_plan([at for at in slot.captures if at > slot.length])

    def complete_decode_step(
        self, context: DecodeContext, common_state_lengths: Sequence[int] | None = None
    ) -> None:
        """Advances by the tokens accepted, and publishes the slots that have finished."""
        self._expect("complete_decode_step", _Phase.STEP)
        limits = self._limits(context, common_state_lengths)
        for slot, history in zip(self._slots, context.histories, strict=True):
            if slot.step_end is not None and not slot.length < len(history) - 1 <= slot.step_end:
                raise LifecycleError(
                    f"complete_decode_step: a slot must advance by 1 to "
                    f"{slot.step_end - slot.length} tokens, not {len(history) - 1 - slot.length}"
                )
        self.coordinator.wait_for_device()
        with self.coordinator.lock:
            for index, (slot, history) in enumerate(
                zip(self._slots, context.histories, strict=True)
            ):
                if not slot.is_finished:
                    slot.tokens += history[slot.length : -1]
                    slot.advance(len(history) - 1)
                    if index in context.finished:
                        self._publish(slot, limits[index], is_finished=True)
        self._phase = _Phase.SETTLED

    def begin_batch_compaction(self, old_to_new: Sequence[int], new_batch_size: int) -> None:
        """Slots mapped to -1 are to be dropped. The others keep their order, numbered from 0."""
        self._expect("begin_batch_compaction", _Phase.SETTLED)
        kept = [new for new in old_to_new if new != -1]
        if len(old_to_new) != len(self._slots) or kept != list(range(new_batch_size)):
            raise InvalidRequest(
                f"{list(old_to_new)} does not map {len(self._slots)} slots, in order, "
                f"to {new_batch_size}"
            )
        self._survivors = [s for s, new in zip(self._slots, old_to_new, strict=True) if new != -1]
        self._phase = _Phase.COMPACTION

    def complete_batch_compaction(self) -> None:
        self._expect("complete_batch_compaction", _Phase.COMPACTION)
        self.coordinator.wait_for_device()
        with self.coordinator.lock:
            for slot in self._slots:
                if slot not in self._survivors:
                    slot.release()
        self._slots, self._phase = self._survivors, _Phase.SETTLED

    # A draft head's boundary

    def publish_hybrid_mtp_endpoint(
        self,
        slot: int,
        resident_state_length: int,
        base_hidden_states: HiddenRows,
        boundary_hidden_row: int,
    ) -> None:
        """Saves the last token's hidden row with this step's state of that length.

        That is its checkpoint, if one is planned there, and the running state. Call it for each
        length in rising order, the step's own end last, and before the step is committed.
        """
        own = self._stepping_slot("publish_hybrid_mtp_endpoint", slot)
        for block in own.states_at(resident_state_length):
            base_hidden_states.save(boundary_hidden_row, block.handle)

    def restore_hybrid_mtp_boundary_hidden(
        self, slot: int, base_hidden_states: HiddenRows, destination_row: int
    ) -> None:
        """Gives the hidden row of the token before the step, once its plan has been obeyed."""
        own = self._stepping_slot("restore_hybrid_mtp_boundary_hidden", slot)
        assert own.state
        base_hidden_states.load(own.state.handle, destination_row)

    # Ending

    def lease_prefix(self, index: int) -> Lease:
        """A lease of its own on what the slot has published, for the layer tier."""
        slot = self._slots[index]
        tokens = slot.tokens[: slot.length * slot.may_publish]
        return self.coordinator.lease_prefix(slot.namespace, tokens)

    def preempt(self, common_state_lengths: Sequence[int] | None = None) -> None:
        """Publishes what has been computed, so that resuming may be cheap, and finishes."""
        self._expect("preempt", _Phase.SETTLED)
        with self.coordinator.lock:
            for index, slot in enumerate(self._slots):
                if not slot.is_finished:
                    common = common_state_lengths[index] if common_state_lengths else None
                    self._publish(slot, self._limit(slot, common), is_finished=True)
        self.finish()

    hold, set_aside = lease_prefix, preempt

    def finish(self) -> None:
        """Releases everything. A second call does nothing."""
        if self._phase in (_Phase.STEP, _Phase.COMPACTION):
            raise LifecycleError(f"finish cannot be called {self._phase.value}")
        self.abort()

    def abort(self) -> None:
        """Releases everything in any phase, and publishes nothing more."""
        if self._phase is not _Phase.FINISHED:
            self._phase = _Phase.FINISHED
            self.coordinator.drain()
            with self.coordinator.lock:
                for slot in self._slots:
                    slot.release()

    def leases(self) -> list[object]:
        """Every block that this request holds, once for each lease. For audits."""
        return [block for slot in self._slots for block in slot.blocks()]

    def _publish(self, slot: Slot, limit: int, is_finished: bool) -> None:
        slot.is_finished = is_finished
        slot.publish(limit, donate_state=is_finished and slot.plan.alignment == 1)

    def _limit(self, slot: Slot, common: int | None) -> int:
        return slot.length * (not self._speculative) if common is None else min(slot.length, common)

    def _limits(self, context: DecodeContext, common: Sequence[int] | None) -> list[int]:
        lengths = [len(history) - 1 for history in context.histories]
        if common is None and self._speculative:
            raise LifecycleError("a speculative request must give common_state_lengths")
        if {len(lengths), len(lengths if common is None else common)} != {len(self._slots)}:
            raise LifecycleError(f"expected a history and a length for {len(self._slots)} slots")
        return lengths if common is None else list(map(min, lengths, common))

    def _idle_slot(self, call: str, index: int) -> Slot:
        self._expect(call, _Phase.PREFILL)
        if self._slots[index].step_end is not None:
            raise LifecycleError(f"{call} cannot be called before commit_prefill_step")
        return self._slots[index]

    def _stepping_slot(self, call: str, index: int) -> Slot:
        slot = self._slots[index]
        if not (self._speculative and slot.state) or slot.step_end is None:
            raise LifecycleError(f"{call} needs a speculative request of a hybrid model, in a step")
        return slot

    def _expect(self, call: str, phase: _Phase) -> None:
        if self._phase is not phase:
            raise LifecycleError(
                f"{call} needs a request that is {phase.value}, but this one is {self._phase.value}"
            )
        self.coordinator.check_sound()
