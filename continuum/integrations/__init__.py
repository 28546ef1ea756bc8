"""Continuum inside other frameworks. Each module imports its framework, and is an extra."""
