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
    ("function", "arguments", "expected"),
    [
        ("keys_from_block_hashes", (HASHES[:2],), [(1, HASHES[0]), (2, HASHES[1])]),
        ("gdn_restore_alignment", ("direct", 16, 256), 16),
        ("gdn_restore_alignment", ("hybrid64", 16, 256), 64),
        ("gdn_restore_alignment", ("chunk64", 32, 256), 64),
        ("gdn_restore_alignment", ("aligned", 16, 48), 48),
        ("strict_prefix_block_count", (0, 16), 0),
        ("strict_prefix_block_count", (32, 16), 1),
        ("strict_prefix_block_count", (33, 16), 2),
        ("key_at_strict_boundary", (HASHES, 16, 16), None),
        ("key_at_strict_boundary", (HASHES, 33, 16), KEYS[2]),
        ("key_at_strict_boundary", (HASHES[:3], 900, 16), KEYS[3]),
        ("final_capture_key", (HASHES, 97, 16, "hybrid64", 64), KEYS[5]),
        ("final_capture_key", (HASHES, 97, 16, "aligned", 48), KEYS[6]),
        ("final_capture_key", (HASHES, 96, 16, "aligned", 48), KEYS[3]),
        ("final_capture_key", (HASHES, 97, 16, "aligned", 40), None),
        ("final_capture_key", (HASHES[:3], 200, 16, "chunk64", 64), KEYS[3]),
        ("restore_key_is_eligible", (KEYS[2], 33, 16, "direct", 16), False),
        ("restore_key_is_eligible", (KEYS[2], 34, 16, "direct", 0), True),
        ("restore_key_is_eligible", (KEYS[4], 64, 16, "chunk64", 64), False),
        ("restore_key_is_eligible", (KEYS[4], 65, 16, "chunk64", 64), True),
        ("restore_key_is_eligible", (KEYS[5], 99, 16, "aligned", 64), False),
        ("restore_key_is_eligible", (KEYS[4], 99, 16, "aligned", 0), False),
        ("restore_key_is_eligible", (KEYS[4], 65, 16, "hybrid64", 64), False),
        ("restore_key_is_eligible", (KEYS[4], 66, 16, "hybrid64", 64), True),
        ("restore_key_is_eligible", (KEYS[5], 90, 16, "hybrid64", 64), False),
        ("restore_key_is_eligible", (KEYS[5], 90, 16, "hybrid64", 64, KEYS[5]), True),
        ("capture_points_for_step", (KEYS[5:0:-1] * 2, 16, 48, 16), [(16, KEYS[2]), (32, KEYS[3])]),
        ("cap_prefill_end_at_capture_boundary", (16, 99, [KEYS[5], KEYS[1], KEYS[3]], 16), 48),
        ("cap_prefill_end_at_capture_boundary", (16, 40, [KEYS[1], KEYS[3]], 16), 40),
        ("canonical_direct_segment_offsets", (HASHES, 0, 150, 16, 64), [48, 64, 112, 128, 144]),
        ("canonical_direct_segment_offsets", (HASHES, 64, 145, 16, 64), [48, 64]),
    ],
)
def test_a_block_rule(function, arguments, expected):
    assert getattr(gdn, function)(*arguments) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: gdn.make_prefix_key(0, HASHES[0]),
        lambda: gdn.make_prefix_key(1, b"short"),
        lambda: gdn.strict_prefix_block_count(5, 0),
        lambda: gdn.capture_points_for_step(KEYS[1:4], 0, 100, 16),
        lambda: gdn.cap_prefill_end_at_capture_boundary(-1, 5, [], 16),
        lambda: gdn.gdn_restore_alignment("exact", 16, 256),
        lambda: gdn.gdn_restore_alignment("aligned", 16, 40),
        lambda: gdn.cap_prefill_end_at_capture_boundary(9, 5, [], 16),
        lambda: gdn.canonical_direct_segment_offsets(HASHES, 0, 99, 16, 40),
        lambda: gdn.GdnPrefixStatePolicy("planned"),
    ],
)
def test_bad_arguments_are_value_errors(call):
    with pytest.raises(ValueError, match=r"\bnot?\b"):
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
