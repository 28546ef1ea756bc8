"""The `continuum` command."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from continuum import ContinuumError, ContinuumWarning, __version__
from continuum.cli import calibrate, demo, history, logs, moving, serve, upkeep
from continuum.cli.console import err, say
from continuum.cli.exec import exec_

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"continuum {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run LLM work so that none of it is paid for twice."""


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    say(f"warning: {message}", "yellow", console=err)


def _add(command: Callable[..., None]) -> None:
    @functools.wraps(command)
    def guarded(*arguments: Any, **options: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("default", ContinuumWarning)
            warnings.showwarning = _show_warning
            try:
                command(*arguments, **options)
            except ContinuumError as error:
                say(f"error: {error}", "red", console=err)
                raise typer.Exit(2) from None

    # Whatever follows the name of the command that `exec` runs is that command's.
    settings = {"allow_interspersed_args": command is not exec_}
    app.command(command.__name__.rstrip("_"), context_settings=settings)(guarded)


for _command in (
    exec_,
    demo.demo,
    logs.run,
    logs.analyze,
    history.stats,
    history.explain,
    history.report,
    upkeep.check,
    upkeep.prune,
    moving.export,
    moving.import_,
    upkeep.simulate,
    calibrate.calibrate,
    serve.serve,
):
    _add(_command)


def main() -> None:
    app(prog_name="continuum")
