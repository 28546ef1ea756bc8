"""The local engine across the ranks of a `torchrun` job, and prefill by one job for another."""

from continuum.backends.parallel.backend import ParallelBackend

__all__ = ["ParallelBackend"]
