"""Arithmetic for grids. Triton's own helpers cost microseconds a call, on every launch."""


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
