"""Who runs a tool, where its type is newer than our lists."""

from __future__ import annotations

from continuum.wire.api import Json
from continuum.wire.endpoints import is_credential


def reaches_a_service(tool: Json) -> bool:
    """Only a tool that the provider runs needs an address or a credential."""
    return any(
        is_credential(name)
        or name.endswith(("url", "headers"))
        or (isinstance(value, dict) and name not in _SCHEMAS and reaches_a_service(value))
        or (isinstance(value, list) and any(reaches_a_service(v) for v in value if type(v) is dict))
        for name, value in tool.items()
    )


_SCHEMAS = ("parameters", "input_schema", "output_schema")
