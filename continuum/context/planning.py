"""Where one prompt's prefill is cut, saves recurrent state, and may start from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from continuum.context import gdn
from continuum.context.spec import PAGE_TOKENS, StateSpec

SEEN_TWICE_TOKENS = 8
"""KV that matches this far beyond the restored state earns a checkpoint of its own."""


class PlannedPrefill:
    """The `planned` policy: checkpoints where the caller expects a later request to resume."""

    def __init__(self, spec: StateSpec, num_tokens: int) -> None:
        self.spec, self.num_tokens = spec, num_tokens
        mode = spec.gdn_restore
        self.alignment = (
            1 if mode == "exact" else gdn.gdn_restore_alignment(mode, PAGE_TOKENS, spec.step_tokens)
        )
        replay = gdn.GDN_DIRECT_MIN_REPLAY_TOKENS if mode in ("direct", "hybrid64") else 1
        self._last_start = num_tokens - replay

    def can_restore(self, position: int) -> bool:
        return position <= self._last_start and position % self.alignment == 0

    def restored(self, position: int) -> None:
        """Hears which checkpoint was chosen."""

    def place(self, position: int) -> int | None:
        """Where a checkpoint wanted at `position` would stand, if this policy takes wishes."""
        position = min(position, self._last_start)
        return position - position % self.alignment

    def targets(self, start: int, matched_len: int, wishes: Iterable[int]) -> set[int]:
        wanted = {*wishes, self.num_tokens}
        if matched_len - start >= SEEN_TWICE_TOKENS:
            wanted.add(matched_len)
        return {at for position in wanted if (at := self.place(position)) and at > start}

    def step(self, start: int, targets: Collection[int]) -> tuple[int, list[int]]:
        """Where the step from `start` ends, and the targets that it passes."""
        first = start if self.alignment == 1 else start - start % self.spec.step_tokens
        end = min(first + self.spec.step_tokens, self.num_tokens)
        return end, sorted(target for target in targets if start < target <= end)


class BlockPrefill(PlannedPrefill):
    """`off`, `fine32` and `admission64`: checkpoints at block boundaries, by fixed rules."""

    def __init__(
        self,
        spec: StateSpec,
        num_tokens: int,
        hashes: Sequence[bytes],
        slots: gdn.GdnPrefixStatePolicy,
    ) -> None:
        super().__init__(spec, num_tokens)
        self._hashes, self._slots = hashes, slots
        self._keys = gdn.keys_from_block_hashes(hashes)
        self._final = self._final_key(num_tokens)

    def _final_key(self, end: int) -> gdn.PrefixKey | None:
        mode = self.spec.gdn_restore
        return gdn.final_capture_key(self._hashes, end, PAGE_TOKENS, mode, self.alignment)

    def _eligible(self, key: gdn.PrefixKey) -> bool:
        return gdn.restore_key_is_eligible(
            key, self.num_tokens, PAGE_TOKENS, self.spec.gdn_restore, self.alignment, self._final
        )

    def can_restore(self, position: int) -> bool:
        count, rest = divmod(position, PAGE_TOKENS)
        return rest == 0 and self._eligible(self._keys[count - 1])

    def restored(self, position: int) -> None:
        self._slots.select_restore(self._keys, position // PAGE_TOKENS)

    def place(self, position: int) -> None:
        return None

    def targets(self, start: int, matched_len: int, wishes: Iterable[int]) -> set[int]:
        step = self.spec.step_tokens
        ends = range(step, self.num_tokens, step) if self._slots.policy == "fine32" else ()
        finals = filter(None, [*map(self._final_key, ends), self._final])
        keys = [key for key in finals if self._slots.should_capture_final(key)]
        live = [key for key in self._keys[: matched_len // PAGE_TOKENS] if self._eligible(key)]
        limit = gdn.strict_prefix_block_count(self.num_tokens, PAGE_TOKENS)
        if branch := self._slots.repeated_branch_candidate(live, limit):
            keys.append(branch)
        return {count * PAGE_TOKENS for count, _ in keys if count * PAGE_TOKENS > start}

    def step(self, start: int, targets: Collection[int]) -> tuple[int, list[int]]:
        keys = [self._keys[target // PAGE_TOKENS - 1] for target in targets]
        end, _ = super().step(start, ())
        if self.spec.gdn_restore == "direct":
            cuts = gdn.canonical_direct_segment_offsets(
                self._hashes, start, end, PAGE_TOKENS, self.spec.step_tokens
            )
            end = start + cuts[0] if cuts else end
        end = gdn.cap_prefill_end_at_capture_boundary(start, end, keys, PAGE_TOKENS)
        points = gdn.capture_points_for_step(keys, start, end, PAGE_TOKENS)
        return end, [start + offset for offset, _ in points]


def plan_prefill(
    spec: StateSpec,
    namespace: str,
    tokens: Sequence[int],
    slots: gdn.GdnPrefixStatePolicy | None = None,
) -> PlannedPrefill:
    if spec.gdn_policy == "planned":
        return PlannedPrefill(spec, len(tokens))
    if slots is None:
        slots = gdn.GdnPrefixStatePolicy(spec.gdn_policy)
    return BlockPrefill(spec, len(tokens), spec.page_keys(namespace, tokens)[1:], slots)
