"""Moves one request's model state between groups of ranks that are sharded differently.

Planning needs no torch. `continuum.transfer.distributed` has the connections, and does.
"""

from continuum.transfer.blocks import (
    get_block_range_for_receiving,
    get_block_range_for_sending,
)
from continuum.transfer.buffers import BufferManager
from continuum.transfer.formatter import (
    BaseCacheFormatter,
    CacheFormatter,
    MLACacheFormatter,
    create_cache_formatter,
)
from continuum.transfer.frames import Connection, TransferError
from continuum.transfer.layout import CacheState, RecurrentState
from continuum.transfer.session import CacheManager, TransferSession

__all__ = [
    "BaseCacheFormatter",
    "BufferManager",
    "CacheFormatter",
    "CacheManager",
    "CacheState",
    "Connection",
    "MLACacheFormatter",
    "RecurrentState",
    "TransferError",
    "TransferSession",
    "create_cache_formatter",
    "get_block_range_for_receiving",
    "get_block_range_for_sending",
]
