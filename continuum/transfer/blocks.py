"""Which of a request's blocks travel. Both sides name a block by a key of its whole prefix."""

from __future__ import annotations

from collections.abc import Sequence

from continuum.errors import InvalidRequest
from continuum.transfer.frames import TransferError


def get_block_range_for_receiving(
    keys: Sequence[bytes], num_cached: int, *, sender_reuses: bool = True, cp: int = 1
) -> range:
    """The blocks to ask for, given that the first `num_cached` are here.

    The last is always among them: its key is how the sender finds the others. A sender with no
    block reuse keeps no keys to count back from, and CP deals blocks out from the first.
    """
    if not keys or not 0 <= num_cached <= len(keys):
        raise InvalidRequest(
            f"a transfer needs a block at least, and cannot have {num_cached} of {len(keys)} cached"
        )
    first = min(num_cached, len(keys) - 1) if sender_reuses and cp == 1 else 0
    return range(first, len(keys))


def get_block_range_for_sending(keys: Sequence[bytes], last_key: bytes, num_blocks: int) -> range:
    """The receiver's range among the sender's blocks, which may go on beyond it."""
    if last_key not in keys:
        raise TransferError("the sender does not hold the last block that was asked for")
    end = keys.index(last_key) + 1
    if not 1 <= num_blocks <= end:
        raise TransferError(f"{num_blocks} blocks were asked for, of a prefix that has {end}")
    return range(end - num_blocks, end)
