import json
from hashlib import sha256

import pytest

from continuum.context import gdn

HASHES = [sha256(bytes([n])).digest() for n in range(100)]
KEYS = [None, *gdn.keys_from_block_hashes(HASHES)]


def expand(value):
    if isinstance(value, dict):
        return HASHES[: value["hashes"]] if "hashes" in value else KEYS[value["key"]]
    return [expand(item) for item in value] if isinstance(value, list) else value


def test_every_published_case(data):
    cases = [json.loads(line) for line in (data / "vectors/gdn.jsonl").read_text().splitlines()]
    assert cases
    for case in cases:
        try:
            result = getattr(gdn, case["function"])(*expand(case["args"]))
        except ValueError:
            result = "ValueError"
        if isinstance(result, list):
            result = [list(item) if isinstance(item, tuple) else item for item in result]
        assert result == expand(case["expected"]), case


def test_the_final_key_leaves_two_tokens_or_stands_on_the_alignment():
    def final(num_tokens, mode):
        return gdn.final_capture_key(HASHES, num_tokens, 16, mode, 64)

    assert [final(n, "direct") for n in (17, 18, 32, 33, 34)] == [
        None,
        KEYS[1],
        KEYS[1],
        KEYS[1],
        KEYS[2],
    ]
    assert [final(n, "chunk64") for n in (64, 65, 128)] == [None, KEYS[4], KEYS[4]]


@pytest.mark.parametrize(
    "call",
    [
        lambda: gdn.make_prefix_key(0, HASHES[0]),
        lambda: gdn.make_prefix_key(1, b"short"),
        lambda: gdn.strict_prefix_block_count(5, 0),
        lambda: gdn.capture_points_for_step(KEYS[1:4], 0, 100, 16),
        lambda: gdn.cap_prefill_end_at_capture_boundary(-1, 5, [], 16),
        lambda: gdn.gdn_restore_alignment("exact", 16, 256),
        lambda: gdn.GdnPrefixStatePolicy("planned"),
    ],
)
def test_bad_arguments_are_value_errors(call):
    with pytest.raises(ValueError, match="not"):
        call()


def test_the_policy_index_is_lru_and_a_restore_refreshes_one_key():
    policy = gdn.GdnPrefixStatePolicy("fine32")
    assert policy.admit(KEYS[1:33]) == []
    assert policy.select_restore(KEYS[1:], 2) == KEYS[2]
    assert policy.admit(KEYS[33:35]) == [KEYS[1], KEYS[3]]
    assert policy.resident_keys()[-3:] == [KEYS[2], KEYS[33], KEYS[34]]
    assert (gdn.GdnPrefixStatePolicy("off").admit(KEYS[1:3]), len(policy)) == ([], 32)


def test_admission64_saves_a_branch_only_until_it_is_resident():
    policy = gdn.GdnPrefixStatePolicy("admission64")
    assert policy.repeated_branch_candidate(KEYS[1:9], 5) == KEYS[5]
    policy.admit([KEYS[5]])
    assert (
        policy.repeated_branch_candidate(KEYS[1:9], 5),
        policy.should_capture_final(KEYS[5]),
    ) == (None, False)
