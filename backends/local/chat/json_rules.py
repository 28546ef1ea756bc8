"""From a JSON schema to a rule of llguidance's that allows only what the schema does."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from continuum.errors import InvalidRequest
from continuum.wire.schemas import Schema, closed, mapped

LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses along references and fields, and a full stack would end the process. Its time
# grows with the square of the optional properties.
MAX_VALUES, MAX_PROPERTIES, MAX_REFERRING = 5_000, 1_000, 1_000

# With free white space, a small model may write nothing else until its tokens run out.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance's own formats allow the year 0, a leap day in any year, and a 60th second.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CALENDAR = {"date": f"^{_DATE}$", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}T..:..:[0-5]"}


def json_rule(schema: Schema, what: str, is_compact: bool = False) -> str:
    try:
        _check_size(schema)
        # It is judged as it was given: closing it could make overlapping `oneOf`s seem apart.
        if error := LLMatcher.validate_grammar(f"start: {_rule(schema)}", limits=LIMITS):
            raise InvalidRequest(cause_of(error))
        return _rule(closed(mapped(schema, _tightened)), is_compact)
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: the grammar cannot express this schema: {error}") from None


def cause_of(message: str) -> str:
    """Less llguidance's quotation of the grammar, which the caller did not write."""
    cause = re.split(r"\n +\d+ \| |\n<", message)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return " ".join(cause.partition(". Enable '")[0].split())[:400]


def _rule(schema: Schema, is_compact: bool = False) -> str:
    style = _STYLE | ({"item_separator": ",", "key_separator": ":"} if is_compact else {})
    return f"%json {json.dumps({**schema, 'x-guidance': style}, ensure_ascii=False)}"


def _tightened(schema: Schema) -> Schema:
    fewest, required = schema.get("minProperties"), schema.get("required")
    num_distinct = max(1, len(required) if isinstance(required, list) else 0)
    if isinstance(fewest, int | float) and fewest > num_distinct:
        raise InvalidRequest("minProperties could be met by writing one key twice")
    if "pattern" not in schema and (pattern := _CALENDAR.get(str(schema.get("format")))):
        return {**schema, "pattern": pattern}
    return schema


def _check_size(schema: Schema) -> None:
    num_values = num_properties = num_referring = 0

    def refers(value: Any) -> bool:
        nonlocal num_values, num_properties, num_referring
        if (num_values := num_values + 1) > MAX_VALUES:
            raise InvalidRequest(f"it has over {MAX_VALUES:,} values")
        if not isinstance(value, dict):
            return isinstance(value, list) and sum(map(refers, value)) > 0
        num_properties += len(named) if isinstance(named := value.get("properties"), dict) else 0
        if num_properties > MAX_PROPERTIES:
            raise InvalidRequest(f"it has over {MAX_PROPERTIES:,} properties")
        has_reference = sum(map(refers, value.values())) > 0 or "$ref" in value
        if (num_referring := num_referring + has_reference) > MAX_REFERRING:
            raise InvalidRequest(f"over {MAX_REFERRING:,} of its objects lead to a $ref")
        return has_reference

    refers(schema)
