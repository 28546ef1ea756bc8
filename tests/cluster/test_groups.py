"""Two real ranks under torchrun, in several layouts. The tests that cost a rank come last."""

import base64
import io
import re
import runpy
import signal
import socket
import subprocess
import sys
import time

import pytest
from PIL import Image

from continuum import ContinuumWarning, Session
from continuum.backends import ParallelBackend
from continuum.backends.parallel.handover import Handover
from continuum.transfer.frames import Frames
from tests.support.groups import Job, end, torchrun
from tests.support.sessions import EXACT, ROOT, cold, registry, same_bits, tokens, user
from tests.support.sockets import beyond_loopback

TOLERANCE = 2e-4
"""For every log-probability at every position, when a sum has been cut among TP ranks."""
DECODING = {"prefill_timeout": 60}


def close_to(a, b):
    gaps = [abs(x[t] - y[t]) for x, y in zip(a.logprobs, b.logprobs, strict=True) for t in x]
    return a.tokens == b.tokens and max(gaps) < TOLERANCE


def folders(*models):
    return [model.removeprefix("hf:") for model in models]


@pytest.fixture(scope="module")
def duplicated(seeded):
    """One KV head, which both TP ranks hold, beside recurrent heads that they split."""
    return seeded("qwen3_5", num_key_value_heads=1)


@pytest.fixture(scope="module")
def one_rank(dense, hybrid, duplicated):
    with ParallelBackend().serve_prefill(folders(dense, hybrid, duplicated)) as server:
        yield server.address


@pytest.fixture(scope="module")
def tp_address():
    with socket.create_server(("127.0.0.1", 0)) as place:
        return f"127.0.0.1:{place.getsockname()[1]}"


@pytest.fixture(scope="module")
def job(one_rank, tp_address, dense, hybrid, duplicated):
    layouts = {
        "tp": {"tp": 2},
        "pp": {"pp": 2},
        "one to pp": {"pp": 2, "prefill": one_rank, **DECODING},
        "one to tp": {"tp": 2, "prefill": one_rank, **DECODING},
        "tp to pp": {"pp": 2, "prefill": tp_address, **DECODING},
        "impatient": {"pp": 2, "timeout": 3},
    }
    job = Job(2, layouts)
    try:
        job("tp", "serve", folders(dense, hybrid, duplicated), tp_address)
        yield job
    finally:
        end(job.process)


@pytest.fixture(params=["dense", "hybrid", "duplicated"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def follower(job):
    [rank] = [p for p in job.processes()[1:] if p.environ().get("RANK") == "1"]
    return rank


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 3}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("qwen3_5", {"num_hidden_layers": 9}),
        ("qwen3_5_moe", {"stacks_experts": True}),
        ("qwen3_next", {}),
        ("qwen3_moe", {}),
        ("ministral", {}),
        ("ministral3", {"multimodal": True}),
    ],
)
def test_every_family_runs_sharded(job, seeded, family, changes):
    model = seeded(family, **changes)
    expected = cold(tokens(50), model, **EXACT)
    assert close_to(*job.generate("tp", tokens(50), model=model, **EXACT), expected)
    assert same_bits(*job.generate("pp", tokens(50), model=model, **EXACT), expected)


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "phi3"])
def test_some_families_run_only_in_stages(job, seeded, family):
    model = seeded(family)
    expected = cold(tokens(50), model, **EXACT)
    assert same_bits(*job.generate("pp", tokens(50), model=model, **EXACT), expected)
    with pytest.raises(RuntimeError, match="cannot be split among tp ranks; use pp"):
        job.generate("tp", [1], model=model)


def test_images_run_sharded(job, seeded):
    model, png = seeded("qwen3_5", images=True), io.BytesIO()
    Image.linear_gradient("L").resize((48, 32)).save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    messages = user([{"type": "image_url", "image_url": {"url": url}}])
    expected = cold(messages, model, **EXACT)
    assert close_to(*job.generate("tp", messages, model=model, **EXACT), expected)
    assert same_bits(*job.generate("pp", messages, model=model, **EXACT), expected)


@pytest.mark.parametrize(
    ("layout", "model"),
    [("tp", "hybrid"), ("tp", "duplicated"), ("pp", "hybrid")],
    indirect=["model"],
)
def test_within_a_layout_reuse_is_exact_in_any_batch_and_from_disk(job, layout, model, tmp_path):
    options = {"model": model, "namespace": "exact", **EXACT}
    [first] = job.generate(layout, tokens(300), store=str(tmp_path / "store.db"), **options)
    prompts = [tokens(300) + first.tokens + tokens(9 * n, n) for n in (1, 2, 3)]
    alone = [job.generate(layout, prompt, cache="off", **options)[0] for prompt in prompts]
    for source in ("store", "snapshot"):
        warm = job.generate(layout, *prompts, **{source: str(tmp_path / "store.db")}, **options)
        assert all(map(same_bits, warm, alone))
        assert min(reply.step.tokens_saved for reply in warm) >= 305


def test_a_model_that_cannot_be_split_is_refused_and_the_group_goes_on(job, seeded, dense):
    with pytest.raises(RuntimeError, match=r"InvalidRequest: .* 3 KV heads cannot be split"):
        job.generate("tp", [1], model=seeded("llama", num_key_value_heads=3))
    with pytest.raises(RuntimeError, match="InvalidRequest: 1 layers do not make 2 stages"):
        job.generate("pp", [1], model=seeded("llama", num_hidden_layers=1))
    with pytest.raises(RuntimeError, match="does not run on the kernels"):
        job.generate("pp", [1], model=seeded("gemma2"))
    with pytest.raises(RuntimeError, match="'gemma4_text' model does not run on a group"):
        job.generate("pp", [1], model=seeded("gemma4"))
    lacking = seeded("llama", seed=5)
    config = ROOT / folders(lacking)[0] / "config.json"
    config.write_text(config.read_text().replace('hidden_layers": 2', 'hidden_layers": 3'))
    with pytest.raises(RuntimeError, match=r"InvalidRequest: rank 1: .* lacks the weight layers.2"):
        job.generate("pp", [1], model=lacking)
    assert job.generate("pp", [1], model=dense, **EXACT)[0].tokens


def test_prefill_on_tp_2_and_decode_on_one_rank(job, tp_address, model):
    backend = ParallelBackend(prefill=tp_address, **DECODING)
    session = Session("decoder", registry(hf=backend))
    session.generate(tokens(21), model=model, max_tokens=1)
    kept, stats = session.cache_size(), backend.stats

    reply = session.generate(tokens(300), model=model, **EXACT)
    assert close_to(reply, cold(tokens(300), model, **EXACT))
    assert (stats.tokens_received, stats.tokens_computed) == (299 - 21, 21 + 6)

    # Its bits are not this rank's: nothing was published, and what was there is as it was.
    assert session.cache_size() == kept
    again = session.generate(tokens(30), model=model, **EXACT)
    assert again.step.tokens_saved == 21
    assert same_bits(again, cold(tokens(30), model, **EXACT))
    session.cache().audit()


def test_prefill_on_one_rank_and_decode_on_pp_2(job, model):
    [reply] = job.generate("one to pp", tokens(300), model=model, **EXACT)
    assert same_bits(reply, cold(tokens(300), model, **EXACT))
    assert (reply.stats.tokens_received, reply.stats.tokens_computed) == (299, 6)

    # Stages change no bit, so this state was published.
    [again] = job.generate("one to pp", tokens(300), model=model, **EXACT)
    assert same_bits(again, reply)
    assert (again.step.tokens_saved, again.stats.tokens_received) == (299, 0)


@pytest.mark.parametrize(
    ("layout", "model"),
    [("one to tp", "dense"), ("one to tp", "duplicated"), ("tp to pp", "hybrid")],
    indirect=["model"],
)
def test_other_pairs_of_layouts(job, layout, model):
    prompts = [tokens(100, seed) for seed in range(3)]
    for _ in range(2):
        replies = job.generate(layout, *prompts, model=model, **EXACT)
        for reply, prompt in zip(replies, prompts, strict=True):
            assert close_to(reply, cold(prompt, model, **EXACT))
        assert (reply.stats.tokens_received, reply.stats.tokens_computed) == (3 * 99, 3 * 6)


def test_the_job_stays_on_loopback(job):
    assert not beyond_loopback(job.processes())


@pytest.mark.soak
def test_a_rank_that_stalls_in_a_transfer_times_out(
    job, follower, tp_address, hybrid, monkeypatch, caplog
):
    backend = ParallelBackend(prefill=tp_address, prefill_timeout=3)
    session, restore = Session("decoder", registry(hf=backend)), Handover.restore
    with monkeypatch.context() as patched:
        patched.setattr(Handover, "restore", lambda *a: follower.suspend() or restore(*a))
        reply = session.generate(tokens(100, seed=7), model=hybrid, **EXACT)
    follower.resume()
    assert same_bits(reply, cold(tokens(100, seed=7), hybrid, **EXACT))
    assert backend.stats.tokens_computed == 105 and "prefilling here" in caplog.text

    backend = ParallelBackend(prefill=tp_address, **DECODING)
    Session("next", registry(hf=backend)).generate(tokens(100, seed=7), model=hybrid, **EXACT)
    assert backend.stats.tokens_received == 99


def test_a_rank_that_stalls_in_a_step_ends_its_group(job, follower, dense):
    job.generate("impatient", [1], model=dense, max_tokens=1)
    follower.suspend()
    try:
        with pytest.raises(RuntimeError, match=r"BackendError: a rank has failed.*Timed out"):
            job.generate("impatient", [2], model=dense, max_tokens=1)
    finally:
        follower.resume()
    with pytest.raises(RuntimeError, match="takes no more work"):
        job.generate("impatient", [3], model=dense, max_tokens=1)


def test_a_rank_that_dies_halfway_through_a_transfer_leaves_no_trace(
    job, follower, tp_address, hybrid, monkeypatch, caplog
):
    backend = ParallelBackend(prefill=tp_address, **DECODING)
    session, recv = Session("decoder", registry(hf=backend)), Frames.recv
    monkeypatch.setattr(Frames, "recv", lambda *a: recv(*a) or follower.kill())
    began, reply = time.monotonic(), session.generate(tokens(100, seed=8), model=hybrid, **EXACT)
    assert time.monotonic() - began < 50 and "prefilling here" in caplog.text
    assert same_bits(reply, cold(tokens(100, seed=8), hybrid, **EXACT))
    assert (backend.stats.tokens_received, backend.stats.tokens_computed) == (0, 105)

    assert job.process.wait(60) != 0
    with pytest.warns(ContinuumWarning, match="refused"):
        later = session.generate(tokens(200, seed=8), model=hybrid, **EXACT)
    assert same_bits(later, cold(tokens(200, seed=8), hybrid, **EXACT))


SHARDED_OUTPUT = r"backend, 0 tokens saved: .*\nprefix_kv, 87 tokens saved: .*\n"


def test_the_sharded_example_on_one_rank(dense, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *folders(dense), "1", "1"])
    runpy.run_path(str(ROOT / "examples" / "sharded.py"), run_name="__main__")
    assert re.fullmatch(SHARDED_OUTPUT, capsys.readouterr().out)


@pytest.mark.soak
def test_the_sharded_example_on_two(dense):
    example = torchrun(2, "examples/sharded.py", *folders(dense), 2, 1, stdout=subprocess.PIPE)
    try:
        printed = example.communicate(timeout=300)[0]
    finally:
        end(example)
    assert example.returncode == 0
    assert re.fullmatch(SHARDED_OUTPUT, printed)


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.soak)])
@pytest.mark.soak
def test_the_prefill_command_and_its_example(hybrid, pp, monkeypatch, capsys):
    arguments = ("-m", "continuum.backends.parallel", hybrid, f"--pp={pp}", "--listen=127.0.0.1:0")
    if pp == 1:
        command = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    else:
        command = torchrun(pp, *arguments, stdout=subprocess.PIPE)
    try:
        address = command.stdout.readline().split()[-1]
        monkeypatch.setattr(sys, "argv", ["example", *folders(hybrid), address])
        runpy.run_path(str(ROOT / "examples" / "prefill_decode.py"), run_name="__main__")
        command.send_signal(signal.SIGTERM)
        command.communicate(timeout=25)  # torchrun would wait longer before it kills
    finally:
        end(command)
    assert "684 of 685 prompt tokens were received" in capsys.readouterr().out
