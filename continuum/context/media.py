"""Keys for the positions that an image or other media item fills."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from continuum.errors import InvalidRequest
from continuum.keys import digest

MAX_IMAGE_BYTES = 20 * 10**6


@dataclass(frozen=True, slots=True)
class MediaItem:
    content_digest: bytes
    num_tokens: int


def keyed_tokens(
    tokens: Sequence[int], items: Sequence[MediaItem], media_token_ids: Collection[int]
) -> list[int]:
    """The tokens, each placeholder replaced by a negative number made of its item's content."""
    keyed = list(tokens)
    places = [i for i, t in enumerate(keyed) if t in media_token_ids] if media_token_ids else []
    owners = [item for item in items for _ in range(item.num_tokens)]
    if len(places) != len(owners):
        raise InvalidRequest(
            f"the prompt has {len(places)} media placeholders, "
            f"but its {len(items)} media items fill {len(owners)}"
        )
    for place, item in zip(places, owners, strict=True):
        key = digest(item.content_digest, f"{item.num_tokens} of {keyed[place]}")
        keyed[place] = ~int.from_bytes(key)
    return keyed
