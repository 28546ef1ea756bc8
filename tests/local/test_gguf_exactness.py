"""On quantised weights and keys, warm equals cold bit for bit, also after a restart."""

import json
from functools import cache
from itertools import cycle, product

import numpy as np
import pytest

from continuum import Session
from continuum.backends import LocalBackend
from continuum.backends.local.kernels.quantised import TUNED_TYPES
from tests.local.test_accuracy import as_array
from tests.support.gguf import WIDE, WIDE_EXPERTS, WIDE_HYBRID, write_gguf
from tests.support.groups import Job, end
from tests.support.sessions import (
    EXACT,
    cold,
    local_session,
    python,
    registry,
    same_bits,
    tokens,
    user,
)

SHAPES = {"dense": ("llama", WIDE), "hybrid": ("qwen3_5", WIDE_HYBRID)}
SHAPES["experts"] = ("qwen3_5_moe", WIDE_EXPERTS)
TYPES = [*(type.name for type in TUNED_TYPES), "F16", "BF16", "F32"]
KVS = ["f32", "f16", "q8_0"]
PROMPT = tokens(70)


@pytest.fixture(scope="module")
def quantised(seeded, tmp_path_factory):
    @cache
    def model(kind, type):
        family, shape = SHAPES[kind]
        path = tmp_path_factory.mktemp("gguf") / f"{kind}-{type}.gguf"
        return f"hf:{write_gguf(seeded(family, **shape), path, type)}"

    return model


def cases():
    """`make test` has each tuned type once, with dense, hybrid and each `kv` in turn."""
    quick = set(zip(cycle(["dense", "hybrid"]), TYPES[: len(TUNED_TYPES)], cycle(KVS)))
    for case in product(SHAPES, TYPES, KVS):
        yield pytest.param(*case, marks=[] if case in quick else pytest.mark.soak)


def cold_at(kv, prompt, model):
    reply = (
        local_session(kv=kv, draft=None).using(cache="off").generate(prompt, model=model, **EXACT)
    )
    assert reply.step.tokens_saved == 0
    return reply


@pytest.mark.parametrize(("kind", "type", "kv"), list(cases()))
def test_warm_equals_cold_for_any_split_and_from_disk(quantised, tmp_path, kind, type, kv):
    model, backends = (
        quantised(kind, type),
        registry(hf=LocalBackend(kv=kv, threads=2, step_tokens=32)),
    )
    with Session.open(tmp_path / "s.db", backends=backends) as session:
        for reused, split in zip([0, 1, 17, 64], [1, 17, 64, 70], strict=True):
            step = session.generate(PROMPT[:split], model=model, max_tokens=1).step
            assert step.prefix_hit_len == reused
        reply = session.generate([*PROMPT, 1], model=model, **EXACT)
    assert reply.step.prefix_hit_len == 70
    assert same_bits(reply, cold_at(kv, [*PROMPT, 1], model))

    longer = [*PROMPT, 1, *reply.tokens, 2]  # on state that decoding wrote
    with Session.open(tmp_path / "s.db", backends=backends) as session:
        restored = session.generate(longer, model=model, **EXACT)
    assert restored.step.prefix_hit_len == 76
    assert same_bits(restored, cold_at(kv, longer, model))


RESTART = """
    import json, sys
    from continuum import BackendRegistry, Session
    from continuum.backends import LocalBackend
    prompt, options, runs = json.loads(sys.stdin.read())
    for model, kv in runs:
        (backends := BackendRegistry()).register("hf", LocalBackend(kv=kv))
        with Session.open(sys.argv[1], backends=backends) as session:
            reply = session.generate(prompt, model=model, **options)
        print(json.dumps([reply.step.prefix_hit_len, reply.logprobs]))
"""


@pytest.mark.soak
def test_another_process_goes_on_from_stored_state_with_the_same_bits(quantised, tmp_path):
    runs = [(quantised(kind, type), kv) for kind in SHAPES for type in TYPES for kv in KVS]
    for model, kv in runs:
        with Session.open(tmp_path / "s.db", backends=registry(hf=LocalBackend(kv=kv))) as session:
            assert session.generate(PROMPT[:53], model=model, max_tokens=1).step.prefix_hit_len == 0
    lines = python(RESTART, tmp_path / "s.db", input=json.dumps([PROMPT, EXACT, runs])).splitlines()
    for (model, kv), line in zip(runs, lines, strict=True):
        assert line == json.dumps([53, cold_at(kv, PROMPT, model).logprobs]), (model, kv)


@pytest.mark.parametrize("kind", SHAPES)
def test_a_file_at_8_bits_stays_close_to_its_folder(quantised, seeded, kind):
    """Equal bits would not show a wrong order of columns, which is off by 1 or more."""
    family, shape = SHAPES[kind]
    ours, theirs = (
        as_array(cold(PROMPT, model, **EXACT | {"max_tokens": 1}))
        for model in (quantised(kind, "Q8_0"), seeded(family, **shape))
    )
    assert np.abs(ours - theirs).max() < 0.15


@pytest.mark.soak
def test_a_group_of_ranks_runs_a_file_under_a_given_template(quantised):
    settings = {"chat_template": "{{ messages[0].content }}"}
    job = Job(2, {"tp": {"tp": 2, **settings}, "pp": {"pp": 2, **settings}})
    try:
        for kind in ("dense", "hybrid"):
            model, text = quantised(kind, "Q8_0"), "To be continued. " * 4
            expected = cold_at(None, text, model)
            [stages], [split] = (
                job.generate(way, user(text), model=model, **EXACT) for way in ("pp", "tp")
            )
            assert same_bits(stages, expected)
            assert np.abs(as_array(split)[0] - as_array(expected)[0]).max() < 0.15
    finally:
        end(job.process)
