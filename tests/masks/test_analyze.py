from uuid import uuid4

from tests.support.commands import as_json, continuum, write_log
from tests.support.sessions import user


def turns(second, status="open"):
    """Two requests of one run. Its reply is worded anew, and its call has a new id."""
    first = [{"role": "system", "content": f"It is 2026-03-01 09:15:{second}."}, *user("Open one.")]
    call = {
        "id": f"call_{second}",
        "type": "function",
        "function": {"name": "f", "arguments": "{}"},
    }
    reply = {"role": "assistant", "content": f"Take {second}.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": f"{uuid4()} is {status}"}
    return [{"model": "gpt-4o", "messages": each} for each in (first, [*first, reply, result])]


def test_analyze_counts_the_requests_that_masks_would_make_hits(tmp_path):
    first = as_json("analyze", write_log(tmp_path / "a.jsonl", one := turns(10)))
    both = as_json("analyze", write_log(tmp_path / "a.jsonl", two := one + turns(11)))
    computed = [each["total_tokens"] - each["ideal_prefix_tokens"] for each in (first, both)]
    [found] = both["remedies"]
    assert first["remedies"] == [] and (found["kind"], found["requests"]) == ("mask", 2)
    assert found["tokens_saved_if_mended"] == computed[1] - computed[0]
    assert found["cost_saved_if_mended"] == round(both["input_cost"] - first["input_cost"], 12)

    log = write_log(tmp_path / "a.jsonl", [*two, *one, *turns(12, "late")])
    assert as_json("analyze", log)["remedies"][0]["requests"] == 3
    assert "--mask timestamps,uuids" in continuum("analyze", log).stdout
