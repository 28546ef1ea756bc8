"""Programs written against the released version keep working."""

import json
from pathlib import Path

import pytest

from tests.support.interface import interface

RELEASED = Path(__file__).with_name("released.jsonl")


def _split(parameters):
    named = next((n for n, p in enumerate(parameters) if p.startswith("*")), len(parameters))
    return parameters[:named], parameters[named:]


def accepts(now, before):
    """Whether every call that was valid still is, and means the same."""
    (by_place, _), (by_place_before, _) = _split(now), _split(before)
    names = {parameter.partition("=")[0] for parameter in before}
    is_in_place = [p.partition("=")[0] for p in by_place[: len(by_place_before)]] == [
        p.partition("=")[0] for p in by_place_before
    ]
    are_kept = all(
        p in now or p == "*" or ("=" not in p and any(q.startswith(f"{p}=") for q in now))
        for p in before
    )
    return is_in_place and are_kept and all("=" in p or "*" in p or p in names for p in now)


def test_every_released_name_is_there_with_its_signature():
    now, rows = interface(), [json.loads(line) for line in RELEASED.read_text().splitlines()]
    broken = {
        name: (before, now.get(name))
        for name, *before in rows
        if name not in now or (before and not accepts(now[name], before))
    }
    assert len(rows) > 500 and broken == {}


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        (["a", "b=1", "d=0", "*", "c=2", "e=3"], True),
        (["b=1", "a", "*", "c=2"], False),
        (["a", "b=5", "*", "c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*", "c=2", "d"], False),
    ],
)
def test_only_added_options_count_as_compatible(now, is_compatible):
    assert accepts(now, ["a", "b=1", "*", "c=2"]) is is_compatible
