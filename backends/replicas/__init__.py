"""Engines in Ray actors, behind one backend. Ray is imported when the first must compute."""

from continuum.backends.replicas.backend import ReplicaBackend

__all__ = ["ReplicaBackend"]
