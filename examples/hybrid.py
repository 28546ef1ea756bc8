"""Reuse on a hybrid (Gated DeltaNet) model, which is bit for bit what a cold run gives."""

import sys
import tempfile

from continuum import Graph, InvalidRequest, Session

NAMED = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen3.5-0.8B"
NOTICE = "The harbour opens at six, closes at dusk, and charges by the length of the hull. " * 8


def write_seeded_model(folder: str) -> None:
    """Qwen3.5's architecture at a small size, with random weights and another model's tokenizer."""
    import torch
    from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 32}
    torch.manual_seed(0)
    Qwen3_5ForCausalLM(Qwen3_5TextConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


with tempfile.TemporaryDirectory() as folder, Session() as session:
    try:
        session.identify(model := f"hf:{NAMED}")
        print(f"Model: {NAMED}")
    except InvalidRequest:
        print(f"Model: a small seeded one, since {NAMED} is not to be had; its text is noise")
        write_seeded_model(folder)
        model = f"hf:{folder}"

    g = Graph()
    notice = g.input("notice")
    for n, question in enumerate(
        ("When does it open?", "How are fees set?", "Is it open at night?")
    ):
        prompt = g.prompt(f"prompt{n}", "{notice}\n{question}", notice=notice, question=question)
        g.output(g.llm(f"answer{n}", prompt, model=model, max_tokens=12, logprobs=5))

    warm = session.run(g, {"notice": NOTICE})
    cold = session.using(cache="off").run(g, {"notice": NOTICE})
    for reply, alone in zip(warm, cold, strict=True):
        step, is_same = reply.step, reply.logprobs == alone.logprobs
        print(f"{step.tier}: {step.tokens_saved} tokens saved; same bits as cold: {is_same}")
