"""Loads the kernels for a card. Only those that were not asked for by name fall back."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from continuum.backends.local.kernels.card import Card, open_card
from continuum.backends.local.kernels.reference import CardReference
from continuum.errors import BackendError, ContinuumError, InvalidRequest, describe, warn

if TYPE_CHECKING:
    from continuum.backends.local.kernels.triton import TritonKernels


def load_kernels(name: str, ordinal: int | None) -> TritonKernels | CardReference:
    card = open_card(ordinal)
    if name == "reference":
        return CardReference(card)
    if ordinal is None:
        return _interpreted(card)
    if not isinstance(outcome := _checked(card), str):
        return outcome
    failure = f"the Triton kernels cannot be used on {card.device}: {outcome}"
    if name == "triton":
        raise BackendError(failure)
    warn(f"{failure}. Using torch on the device, which is slower and not bit-exact.")
    return CardReference(card)


def _interpreted(card: Card) -> TritonKernels:
    from continuum.backends.local.kernels.triton import IS_INTERPRETED, TritonKernels

    if not IS_INTERPRETED:
        raise InvalidRequest("TRITON_INTERPRET=1 must be set before Triton is first imported")
    return TritonKernels.for_interpreter(card)


@cache
def _checked(card: Card) -> TritonKernels | str:
    """The kernels, or what is wrong with them."""
    try:
        from continuum.backends.local.kernels.triton.check import self_check

        with card.working():
            return self_check(card)
    except ContinuumError:
        raise  # the card is out of memory, which says nothing of the kernels and may pass
    except Exception as error:
        return describe(error)
