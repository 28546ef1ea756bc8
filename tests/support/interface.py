"""Lists the public names and signatures of whichever Continuum is imported.

`python tests/support/interface.py`, with a release on PYTHONPATH, prints that release's list.
"""

import dataclasses
import enum
import inspect
import json
from importlib import import_module

MODULES = """
    continuum continuum.backends continuum.backends.anthropic continuum.backends.embeddings
    continuum.backends.local continuum.backends.parallel continuum.backends.replicas
    continuum.context continuum.context.gdn continuum.graph continuum.integrations.dspy
    continuum.integrations.langchain continuum.integrations.langchain.cache continuum.metrics.otel
    continuum.protocols continuum.server continuum.tiers.semantic continuum.transfer
""".split()  # noqa: SIM905
OTHERS = {"continuum.pipeline.call": ["Foreign"], "continuum.concurrency": ["Cancellation"]}


def _is_ours(value, package="continuum"):
    return str(getattr(value, "__module__", "")).startswith(package)


def _parameters(function):
    """Each as name, or name=default; those that must be named come after "*"."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    listed = []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and not any(each.startswith("*") for each in listed):
            listed.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        is_plain = isinstance(p.default, str | int | float | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "=..."
        listed.append(f"{stars}{p.name}{default}")
    return listed


def _members(kind):
    if issubclass(kind, enum.Enum):
        yield from ((name, []) for name in kind.__members__)
    elif dataclasses.is_dataclass(kind):
        yield from ((field.name, []) for field in dataclasses.fields(kind))
    for name in {name for base in filter(_is_ours, kind.__mro__) for name in vars(base)}:
        if not name.startswith("_") and _is_ours(member := getattr(kind, name, None)):
            yield name, _parameters(member) if inspect.isroutine(member) else []
        elif not name.startswith("_"):
            yield name, []


def _commands():
    from typer.main import get_command

    from continuum.cli import app

    for name, command in get_command(app).commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"continuum {name} {flag}", []


def interface():
    found = dict(_commands())
    for path in (*MODULES, *OTHERS):
        module = import_module(path)
        own = [n for n, value in vars(module).items() if n[0] != "_" and _is_ours(value, path)]
        for name in OTHERS.get(path) or getattr(module, "__all__", own):
            value = getattr(module, name)
            found[f"{path}:{name}"] = _parameters(value) if callable(value) else []
            if inspect.isclass(value):
                found |= {f"{path}:{name}.{member}": given for member, given in _members(value)}
    return found


if __name__ == "__main__":
    for name, parameters in sorted(interface().items()):
        print(json.dumps([name, *parameters]))
