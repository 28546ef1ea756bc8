"""The flags that set up local models."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from continuum.registry import BackendRegistry

ChatTemplateOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A Jinja chat template, in place of a local model's own."),
]
QuantizeOption = Annotated[
    str | None,
    typer.Option(metavar="q8_0|q4_0", help="Round a local model's weights as they are loaded."),
]
KvOption = Annotated[
    str | None,
    typer.Option(
        metavar="f32|f16|q8_0",
        help="How keys and values are held; by default f16 with quantised weights, else f32.",
    ),
]


def local_backends(**settings: Any) -> BackendRegistry:
    """With `LocalBackend` under those of the settings that were given."""
    backends = BackendRegistry()
    if given := {name: value for name, value in settings.items() if value is not None}:
        from continuum.backends import LocalBackend

        backends.register("hf", LocalBackend(**given))
    return backends
