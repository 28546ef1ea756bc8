"""Qwen3.5's draft head."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5 import modeling_qwen3_5

from continuum import LifecycleError, Session
from continuum.backends.local.engine.drafts import Draft, Drafter
from continuum.backends.local.runners.mtp import MtpRunner
from tests.support import ledger
from tests.support.models import CHATML_WITH_TAIL, write_model
from tests.support.sessions import EXACT, cold, local_session, same_bits, tokens, user

LONG = EXACT | {"max_tokens": 24}


def write_with_head(folder, family="qwen3_5", skill=0, **changes):
    """The head's layer is a copy of the model's last. `skill` enlarges the embeddings, so that
    both it and the model go mostly by the last token."""
    file = write_model(folder, family, **changes) / "model.safetensors"
    weights, generator = load_file(file), torch.Generator().manual_seed(1)
    size = len(weights["model.norm.weight"])
    last = {n: w.clone() for n, w in weights.items() if n.startswith("model.layers.3.")}
    weights |= {n.replace("model.layers.3.", "mtp.layers.0."): w for n, w in last.items()}
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"mtp.{name}.weight"] = 0.1 * torch.randn(size, generator=generator)
    weights["mtp.fc.weight"] = 0.15 * torch.randn(size, 2 * size, generator=generator)
    if skill:
        weights["mtp.pre_fc_norm_embedding.weight"].zero_()
        weights["mtp.norm.weight"] = weights["model.norm.weight"].clone()
        weights["model.embed_tokens.weight"] *= skill
        weights["mtp.fc.weight"][:, :size] += 0.15 * skill * torch.eye(size)
    save_file(weights, file, {"format": "pt"})
    return f"hf:{folder}"


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("head"), template=CHATML_WITH_TAIL)


@pytest.fixture
def guesses(monkeypatch):
    """Makes every step ask the head, and lists where it was asked and the bits of its rows."""
    made, guess, rows = [], MtpRunner.guess, []
    monkeypatch.setattr(Drafter, "plan", lambda self, limit, _: Draft((), min(limit, 2)))

    def recorded(self, request, chunk):
        finish = self._head.finish
        with monkeypatch.context() as patch:
            patch.setattr(self._head, "finish", lambda x: rows.append(finish(x)) or rows[-1])
            chunk = guess(self, request, chunk)
        made.append((chunk.start, chunk.tokens, [row[0].tolist() for row in rows]))
        rows.clear()
        return chunk

    monkeypatch.setattr(MtpRunner, "guess", recorded)
    return made


def asked(guesses, call, prompt, model):
    guesses.clear()
    reply = call(prompt, model=model, **LONG)
    assert same_bits(reply, cold(prompt, model, **LONG)) and len(guesses) > 10
    return reply, list(guesses)


@torch.no_grad()
def test_the_head_matches_one_made_of_transformers_own_layer(headed, guesses):
    reply, made = asked(guesses, local_session().generate, tokens(40), headed)
    folder = headed.removeprefix("hf:")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).model
    weights, ids = (
        load_file(f"{folder}/model.safetensors"),
        torch.tensor([tokens(40) + reply.tokens]),
    )

    def norm(name, x):
        module = modeling_qwen3_5.Qwen3_5RMSNorm(x.shape[-1], model.config.rms_norm_eps)
        module.weight.copy_(weights[f"mtp.{name}.weight"])
        return module(x)

    hidden = model(ids).last_hidden_state
    before = torch.cat([torch.zeros_like(hidden[:, :1]), hidden[:, :-1]], dim=1)
    parts = [
        norm("pre_fc_norm_embedding", model.embed_tokens(ids)),
        norm("pre_fc_norm_hidden", before),
    ]
    x, count = torch.cat(parts, dim=-1) @ weights["mtp.fc.weight"].T, ids.shape[1]
    rope = model.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
    mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
    expected = norm("norm", model.layers[3](x, position_embeddings=rope, attention_mask=mask))[0]
    for start, _, rows in made:
        assert torch.allclose(torch.tensor(rows[0]), expected[start], atol=1e-3)


@pytest.mark.parametrize("split", [1, 16, 17, 63, 64])
def test_drafts_after_a_restore_equal_a_cold_runs(headed, guesses, split):
    prompt, session = tokens(65), local_session(step_tokens=32)
    # The earlier request went on with another token, which the head must not have kept.
    session.generate(prompt[:split], model=headed, max_tokens=1)
    session.generate([*prompt[:split], 260], model=headed, max_tokens=4)
    warm, made = asked(guesses, session.generate, prompt, headed)
    assert warm.step.prefix_hit_len == split
    assert made == asked(guesses, local_session().generate, prompt, headed)[1]


def test_they_do_so_from_the_stable_boundary_after_a_restart(headed, guesses, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        first = session.chat(user("Tell me more."), model=headed, max_tokens=3)
    history = [*user("Tell me more."), {"role": "assistant", "content": "No."}, *user("Why?")]
    with Session.open(tmp_path / "a.db") as session:
        warm, made = asked(guesses, session.chat, history, headed)
    assert warm.step.prefix_hit_len == first.step.total_tokens - 6  # less the thinking block
    assert made == asked(guesses, local_session().chat, history, headed)[1]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_they_do_so_from_the_end_of_a_reply_whose_drafts_were_partly_right(
    tmp_path, guesses, family
):
    model, session = write_with_head(tmp_path, family, skill=100), local_session()
    reply = session.generate(tokens(20), model=model, **EXACT | {"max_tokens": 40})
    assert 5 < reply.step.accepted_tokens < reply.step.drafted_tokens
    longer = tokens(20) + reply.tokens + [3]
    guesses.clear()
    warm, made = session.generate(longer, model=model, **LONG), list(guesses)
    guesses.clear()
    local_session().generate(longer, model=model, **LONG)
    assert same_bits(warm, cold(longer, model, **LONG)) and warm.step.prefix_hit_len == 59
    assert made and made == guesses


def test_a_head_is_used_by_default_and_left_alone_if_it_guesses_badly(tmp_path, headed):
    options = EXACT | {"max_tokens": 8}
    skilled = write_with_head(tmp_path, skill=10_000)
    reply = local_session().generate([1, 2, 3], model=skilled, **options)
    assert same_bits(reply, cold([1, 2, 3], skilled, **options))
    assert reply.step.accepted_tokens >= 3
    step = local_session().generate([1], model=headed, **LONG, temperature=9, seed=1).step
    assert 0 < step.drafted_tokens <= 6


def test_the_boundary_row_is_refused_outside_a_step_and_beyond_it():
    cache = ledger.new_cache(ledger.HYBRID)[1]
    request, _ = ledger.admit(cache, range(40), speculative=True)
    with request:
        request.prepare_prefill()
        with pytest.raises(LifecycleError, match="in a step"):
            request.restore_hybrid_mtp_boundary_hidden(0, None, 0)
        request.next_prefill_step(0)
        with pytest.raises(LifecycleError, match="from 0 to 32 tokens, not to 33"):
            request.publish_hybrid_mtp_endpoint(0, 33, None, 0)
