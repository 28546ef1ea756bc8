"""The flags that set up local models."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from continuum.registry import BackendRegistry

ChatTemplateOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A Jinja chat template, in place of a local model's own."),
]


def local_backends(**settings: Any) -> BackendRegistry:
    """With `LocalBackend` under those of the settings that were given."""
    backends = BackendRegistry()
    if given := {name: value for name, value in settings.items() if value is not None}:
        from continuum.backends import LocalBackend

        backends.register("hf", LocalBackend(**given))
    return backends
