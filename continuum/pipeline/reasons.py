"""What the tiers say of a step, in its record and in a `CacheMiss`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import orjson

from continuum.calls import Reason, Tier, TierLookup
from continuum.errors import CacheMiss
from continuum.masks import helpful_masks, masked_body
from continuum.metrics.differences import distance, first_difference
from continuum.metrics.explain import MAX_CANDIDATES
from continuum.metrics.noise import as_options
from continuum.pipeline.call import Call
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Probe
from continuum.tiers.memo import MemoTable

STATELESS = (
    TierLookup(Tier.PREFIX_KV, Reason.NOT_APPLICABLE, "no model state to look at"),
    TierLookup(Tier.GDN_STATE, Reason.NOT_APPLICABLE, "no model state to look at"),
)
_DENSE = TierLookup(Tier.GDN_STATE, Reason.NOT_APPLICABLE, "the model has no recurrent layers")


def state_lookups(
    state: Probe, policy: ReusePolicy, skipped: int, has_run: bool
) -> tuple[TierLookup, TierLookup]:
    held = f"pages for {state.matched_len} of {state.total_tokens} tokens"
    if skipped:
        pages, checkpoint = (Reason.HIT, held), (Reason.HIT, f"restored at token {skipped}")
    elif policy.kind is ReusePolicyKind.NEVER:
        pages = checkpoint = (Reason.POLICY, "")
    elif state.miss is not Reason.FIRST_SEEN or not state.matched_len:
        pages = checkpoint = (state.miss, "")
    elif not has_run:
        pages, checkpoint = (Reason.NOT_NEEDED, held), (Reason.NOT_NEEDED, "")
    elif not state.usable_len:
        lone_token = (Reason.NOT_APPLICABLE, "a prompt's last token always runs")
        pages = checkpoint = (Reason.NO_CHECKPOINT, held) if state.hybrid else lone_token
    elif not policy.should_attempt((), state.usable_len):
        below = f"{state.usable_len} usable tokens, under the threshold of {policy.min_prefix_len}"
        pages = checkpoint = (Reason.POLICY, below)
    else:
        pages = checkpoint = (Reason.UNAVAILABLE, "no room to restore it")
    recurrent = TierLookup(Tier.GDN_STATE, *checkpoint) if state.hybrid else _DENSE
    detail = "; ".join(filter(None, (pages[1], state.diagnosis)))
    return TierLookup(Tier.PREFIX_KV, pages[0], detail), recurrent


def cache_miss(
    call: Call, identity: str, lookups: Iterable[TierLookup], memo: MemoTable | None
) -> CacheMiss:
    why = "; ".join(map(str, lookups)) or "no memo is attached"
    earlier = memo.read_newest(call.namespace, MAX_CANDIDATES) if memo else ()
    candidates = (entry for entry in earlier if entry.request)
    in_use = call.mask.names if call.mask else ()
    shown = partial(masked_body, in_use)
    own = shown(call.body)
    nearest = min(candidates, key=lambda entry: distance(own, shown(entry.request)), default=None)
    if nearest is None:
        hint = f"The namespace {call.namespace!r} has no stored replies."
    elif difference := first_difference(*map(orjson.loads, (own, shown(nearest.request)))):
        hint = f"Against the nearest stored request, {difference}."
        if names := helpful_masks(call.body, nearest.request, in_use):
            hint += f" Stored and replayed with {as_options(names)}, it would be a hit."
    elif nearest.model != identity:
        hint = "The same request is stored for another model, or another version of this one."
    else:
        hint = "The same request is stored, but expired, refused or for another draw."
    return CacheMiss(f"no stored reply for {call.name!r} ({why}). {hint}")
