"""Leaves noise, such as times and random ids, out of a request's key. It does no I/O."""

from continuum.masks.patterns import BUILT_IN, GivenMasks, Masks, masks_of
from continuum.masks.replies import Conflict, adapted, with_values
from continuum.masks.requests import (
    Masked,
    helpful_masks,
    mask_request,
    masked_body,
    without_replies,
)

__all__ = [
    "BUILT_IN",
    "Conflict",
    "GivenMasks",
    "Masked",
    "Masks",
    "adapted",
    "helpful_masks",
    "mask_request",
    "masked_body",
    "masks_of",
    "with_values",
    "without_replies",
]
