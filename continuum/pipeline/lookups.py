"""What tiers 1 and 2 say of a step, given what the backend found and did."""

from __future__ import annotations

from continuum.calls import Reason, Tier, TierLookup
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Probe

_STATELESS = (
    TierLookup(Tier.PREFIX_KV, Reason.NOT_APPLICABLE, "no model state to look at"),
    TierLookup(Tier.GDN_STATE, Reason.NOT_APPLICABLE, "no model state to look at"),
)
_DENSE = TierLookup(Tier.GDN_STATE, Reason.NOT_APPLICABLE, "the model has no recurrent layers")


def state_lookups(
    state: Probe | None, policy: ReusePolicy, skipped: int, has_run: bool
) -> tuple[TierLookup, TierLookup]:
    if state is None:
        return _STATELESS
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
    return TierLookup(Tier.PREFIX_KV, *pages), recurrent
