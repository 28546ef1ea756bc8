"""Block policies for recurrent state: where it is saved, and where it may be restored.

They serve chunked kernels, whose rounding depends on where a prompt is cut. A key is
`(block_count, digest)` and stands at token `block_count * block_size`.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from continuum.errors import InvalidRequest

GDN_KERNEL_CHUNK_TOKENS = 64
GDN_DIRECT_MIN_REPLAY_TOKENS = 2  # a prefill of one token takes other kernels

BLOCK_POLICY_SLOTS = {"off": 0, "fine32": 32, "admission64": 64}
BLOCK_MODES = ("direct", "hybrid64", "chunk64", "aligned")
POLICIES = ("planned", *BLOCK_POLICY_SLOTS)
RESTORE_MODES = ("exact", *BLOCK_MODES)

PrefixKey = tuple[int, bytes]


@dataclass(frozen=True, slots=True)
class GdnCachePlan:
    """What the worker does with recurrent state in one step: evict, restore, forward, save.

    Its keys are handles of the pool. A sequence at position 0 starts from zeros.
    """

    restore_key: int | None = None
    capture_points: tuple[tuple[int, int], ...] = ()
    """(tokens into the step, where to save the state that has seen them)"""
    evict_keys: tuple[int, ...] = ()


def _choice(value: object, choices: Iterable[str], what: str) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name is None or name not in choices:
        raise InvalidRequest(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return name


def _from_env(suffix: str, choices: Iterable[str]) -> str | None:
    for variable in (f"CONTINUUM_{suffix}", f"BI100_{suffix}"):
        if value := os.environ.get(variable, "").strip():
            return _choice(value, choices, variable)
    return None


def _default_mode(policy: str) -> str:
    return "exact" if policy == "planned" else "direct"


def gdn_cache_policy_from_env() -> str:
    return _from_env("GDN_CACHE_POLICY", POLICIES) or "planned"


def gdn_restore_mode_from_env() -> str:
    mode = _from_env("GDN_RESTORE_MODE", RESTORE_MODES)
    return mode or _default_mode(gdn_cache_policy_from_env())


def resolve_gdn_settings(policy: str | None, mode: str | None) -> tuple[str, str]:
    """The policy and restore mode in force: arguments first, then the environment."""
    policy = gdn_cache_policy_from_env() if policy is None else policy
    policy = _choice(policy, POLICIES, "gdn_policy")
    if mode is None:
        mode = _from_env("GDN_RESTORE_MODE", RESTORE_MODES) or _default_mode(policy)
    mode = _choice(mode, RESTORE_MODES, "gdn_restore")
    if policy != "planned" and mode == "exact":
        raise InvalidRequest(
            f"gdn_policy {policy!r} saves state at block boundaries, so gdn_restore must be one "
            f"of {', '.join(BLOCK_MODES)}, not 'exact'"
        )
    return policy, mode


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size <= 0:
            raise InvalidRequest(f"{name} must be positive, not {size}")


def _require_range(start: int, end: int) -> None:
    if not 0 <= start <= end:
        raise InvalidRequest(f"positions must satisfy 0 <= start <= end, not {start} and {end}")


def make_prefix_key(block_count: int, digest: bytes) -> PrefixKey:
    if not isinstance(block_count, int) or isinstance(block_count, bool) or block_count < 1:
        raise InvalidRequest(f"a key's block count must be at least 1, not {block_count!r}")
    if not isinstance(digest, bytes) or len(digest) != 32:
        raise InvalidRequest(f"a key's digest must be 32 bytes, not {digest!r:.80}")
    return block_count, digest


def _checked(key: PrefixKey) -> PrefixKey:
    if not isinstance(key, tuple | list) or len(key) != 2:
        raise InvalidRequest(f"a key must be (block_count, digest), not {key!r:.80}")
    return make_prefix_key(*key)


def _key_of_block(hashes: Sequence[bytes], block_count: int) -> PrefixKey | None:
    block_count = min(block_count, len(hashes))
    return make_prefix_key(block_count, hashes[block_count - 1]) if block_count > 0 else None


def keys_from_block_hashes(hashes: Sequence[bytes]) -> list[PrefixKey]:
    return [make_prefix_key(count, digest) for count, digest in enumerate(hashes, start=1)]


def gdn_restore_alignment(mode: str, block_size: int, step_tokens: int) -> int:
    _require_positive(block_size=block_size)
    by_mode = {"direct": block_size, "aligned": step_tokens}
    alignment = by_mode.get(_choice(mode, BLOCK_MODES, "mode"), GDN_KERNEL_CHUNK_TOKENS)
    if alignment <= 0 or alignment % block_size:
        raise InvalidRequest(
            f"{mode} aligns to {alignment} tokens, which is no positive multiple of {block_size}"
        )
    return alignment


def strict_prefix_block_count(num_tokens: int, block_size: int) -> int:
    """The whole blocks that leave at least one token to run."""
    _require_positive(block_size=block_size)
    _require_range(0, num_tokens)
    return max(0, num_tokens - 1) // block_size


def key_at_strict_boundary(
    hashes: Sequence[bytes], num_tokens: int, block_size: int
) -> PrefixKey | None:
    return _key_of_block(hashes, strict_prefix_block_count(num_tokens, block_size))


def final_capture_key(
    hashes: Sequence[bytes], num_tokens: int, block_size: int, mode: str, alignment: int
) -> PrefixKey | None:
    """The deepest key that the same prompt could restore."""
    block_count = strict_prefix_block_count(num_tokens, block_size)
    if _choice(mode, BLOCK_MODES, "mode") in ("direct", "hybrid64"):
        too_few = num_tokens - block_count * block_size < GDN_DIRECT_MIN_REPLAY_TOKENS
        return _key_of_block(hashes, block_count - too_few)
    if alignment <= 0 or alignment % block_size:
        return None
    return _key_of_block(hashes, block_count - block_count % (alignment // block_size))


def restore_key_is_eligible(
    key: PrefixKey,
    num_tokens: int,
    block_size: int,
    mode: str,
    alignment: int,
    direct_final_key: PrefixKey | None = None,
) -> bool:
    _require_positive(block_size=block_size)
    _require_range(0, num_tokens)
    mode, key = _choice(mode, BLOCK_MODES, "mode"), _checked(key)
    position = key[0] * block_size
    enough_left = num_tokens - position >= GDN_DIRECT_MIN_REPLAY_TOKENS
    if mode == "direct":
        return enough_left
    if alignment < 1:
        return False
    if mode == "hybrid64":
        return enough_left and (position % alignment == 0 or key == direct_final_key)
    return position < num_tokens and position % alignment == 0


def capture_points_for_step(
    targets: Iterable[PrefixKey], start: int, end: int, block_size: int
) -> list[tuple[int, PrefixKey]]:
    """(offset from `start`, key) for the targets in (start, end]."""
    _require_positive(block_size=block_size)
    _require_range(start, end)
    keys = {_checked(key) for key in targets}
    points = sorted(
        (k[0] * block_size - start, k) for k in keys if start < k[0] * block_size <= end
    )
    if len(points) > 2:
        raise InvalidRequest(f"a step may capture two states at most, not {len(points)}")
    return points


def cap_prefill_end_at_capture_boundary(
    start: int, end: int, targets: Iterable[PrefixKey], block_size: int
) -> int:
    """Ends a step at its first target, so that cold and warm runs cut at the same place."""
    _require_positive(block_size=block_size)
    _require_range(start, end)
    positions = (_checked(key)[0] * block_size for key in targets)
    return min((position for position in positions if start < position < end), default=end)


def canonical_direct_segment_offsets(
    hashes: Sequence[bytes], start: int, end: int, block_size: int, step_tokens: int
) -> list[int]:
    """Where a cold `fine32` run in `direct` mode would cut (start, end), less `start`."""
    gdn_restore_alignment("aligned", block_size, step_tokens)
    _require_range(start, end)
    step_ends = range(step_tokens, end, step_tokens)
    keys = (
        final_capture_key(hashes, n, block_size, "direct", block_size) for n in (*step_ends, end)
    )
    cuts = {*step_ends, *(key[0] * block_size for key in keys if key)}
    return sorted(cut - start for cut in cuts if start < cut < end)


class GdnPrefixStatePolicy:
    """A least-recently-used index of the keys whose state is resident."""

    def __init__(self, name: str) -> None:
        self.policy = _choice(name, BLOCK_POLICY_SLOTS, "a block policy")
        self.capacity = BLOCK_POLICY_SLOTS[self.policy]
        self._resident: OrderedDict[PrefixKey, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._resident)

    def contains(self, key: PrefixKey) -> bool:
        return _checked(key) in self._resident

    __contains__ = contains

    def resident_keys(self) -> list[PrefixKey]:
        """Oldest first."""
        return list(self._resident)

    def forget(self, keys: Iterable[PrefixKey]) -> None:
        for key in keys:
            self._resident.pop(_checked(key), None)

    def admit(self, keys: Iterable[PrefixKey]) -> list[PrefixKey]:
        """Refreshes or adds each key, and returns those that this evicted."""
        evicted = []
        for key in [_checked(key) for key in keys]:
            if self.capacity:
                self._resident[key] = None
                self._resident.move_to_end(key)
            if len(self._resident) > self.capacity:
                evicted.append(self._resident.popitem(last=False)[0])
        return [key for key in evicted if key not in self._resident]

    def select_restore(self, live_keys: Sequence[PrefixKey], max_blocks: int) -> PrefixKey | None:
        """The deepest resident key among the first `max_blocks`, which it refreshes."""
        for key in reversed(live_keys[: max(0, max_blocks)]):
            if self.contains(key):
                self._resident.move_to_end(_checked(key))
                return key
        return None

    def should_capture_final(self, key: PrefixKey) -> bool:
        resident = self.contains(key)
        return self.policy == "fine32" or (self.policy == "admission64" and not resident)

    def repeated_branch_candidate(
        self, live_keys: Sequence[PrefixKey], max_blocks: int
    ) -> PrefixKey | None:
        """The deepest prefix with live KV, which has therefore been seen before."""
        seen = live_keys[: max(0, max_blocks)]
        if self.policy != "admission64" or not seen or self.contains(seen[-1]):
            return None
        return seen[-1]
