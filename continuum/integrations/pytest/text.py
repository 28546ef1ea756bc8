"""JSON values as YAML, in which a prompt's lines are the file's lines."""

from __future__ import annotations

import re
from typing import Any

import yaml

_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})( |$)", re.MULTILINE)
_OTHER_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    """Not libyaml's, which escapes emoji and is not everywhere: all machines must write alike."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # A block that ends in blank lines would end the document early, or lose them to an editor.
        is_quoted = _OTHER_BREAKS.search(text) or text == "\n" or text.endswith("\n\n")
        style = '"' if is_quoted else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def items(self, items: list[Any]) -> yaml.Node:
        are_numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=are_numbers)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key comes twice", problem_mark=node.start_mark)
        return mapping


def dump(value: object) -> bytes:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 2**30}
    return str(yaml.dump(value, Dumper=_Dumper, explicit_end=True, **options)).encode()


def load(content: bytes) -> Any:
    """Raises ValueError, with the cause."""
    text = content.decode("utf-8-sig").replace("\r\n", "\n")
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise ValueError(f"it has a merge conflict at line {line}")
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    if not text.rstrip().endswith("\n..."):
        raise ValueError("it is cut short: its last line must be '...'")
    return value
