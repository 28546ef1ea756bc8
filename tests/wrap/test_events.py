import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from continuum.wire.dialect import EventSplitter


@given(st.sampled_from([b"\n", b"\r\n"]), st.sets(st.integers(0, 80)))
def test_events_and_their_bytes_survive_any_chunking(newline, cuts):
    lines = [b": ping", b"", b"event: a", "data: é".encode(), b"data:2", b"", b"data: [DONE]"]
    stream, places = newline.join(lines), [0, *sorted(cuts), 81]
    chunks = [stream[a:b] for a, b in pairwise(places)]
    splitter = EventSplitter()
    events = [event for chunk in (*filter(None, chunks), b"") for event in splitter.feed(chunk)]
    assert b"".join(raw for raw, _ in events) == stream
    assert [data for _, data in events] == [b"", "é\n2".encode(), b"[DONE]"]


_PIECES = [b"\n", b"\n", b"\r\n", b"\r", b"data: ", b"data:", b"event: a", b":", b" ", b"x"]


@given(st.lists(st.sampled_from(_PIECES), max_size=30), st.sets(st.integers(0, 60)))
def test_any_mix_of_lines_is_split_as_reading_it_line_by_line_would(pieces, cuts):
    stream, expected, event = b"".join(pieces), [], []
    for line in re.findall(rb"[^\n]*\n|[^\n]+", stream):
        event.append(line)
        if line in (b"\n", b"\r\n") and len(event) > 1:
            expected, event = [*expected, event], []
    expected = [
        (b"".join(lines), b"\n".join(_value(line) for line in lines if line.startswith(b"data:")))
        for lines in filter(None, [*expected, event])
    ]
    chunks = [stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    splitter = EventSplitter()
    assert [e for chunk in (*filter(None, chunks), b"") for e in splitter.feed(chunk)] == expected


def _value(line):
    return re.split(rb"[\r\n]", line[5:].removeprefix(b" "))[0]
