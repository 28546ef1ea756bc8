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
