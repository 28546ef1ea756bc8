"""The pytest plugin. Without `--continuum` it adds its options, and imports nothing more."""

from __future__ import annotations

import pytest

_NAME = "continuum-recorder"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("continuum").addoption(
        "--continuum",
        choices=("record", "replay", "refresh"),
        help="serve model calls from recordings. record: ask the provider for what is missing; "
        "replay: never ask it; refresh: ask it for everything",
    )
    masks = (
        "timestamps, uuids, temp_paths or a regular expression: text that may differ in a replay"
    )
    parser.getgroup("continuum").addoption(
        "--continuum-mask", action="append", metavar="MASK", help=f"{masks}; may be repeated"
    )
    parser.addini("continuum_mask", f"{masks}; one a line", type="linelist")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace.continuum)


def pytest_configure(config: pytest.Config) -> None:
    """A plugin that a conftest names comes too late for the hook above."""
    _start(config, config.getoption("continuum"))


def _start(config: pytest.Config, mode: str | None) -> None:
    if mode and not config.pluginmanager.has_plugin(_NAME):
        from continuum.integrations.pytest.plugin import Plugin

        config.pluginmanager.register(Plugin(config, mode), _NAME)
