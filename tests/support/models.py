"""Small checkpoints with seeded weights, written by `transformers` itself."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 261  # a token for each byte, and five markers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in Qwen's templates, the empty thinking block is not rendered again in the history.
THINKING_TAIL = "<think>\n\n</think>\n\n"
CHATML_WITH_TAIL = CHATML.replace("assistant\n", "assistant\n" + THINKING_TAIL)

# Sizes that are no multiple of a vector's width.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": ("LlamaConfig", {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 24}),
    "qwen3_5": (
        "Qwen3_5TextConfig",
        {
            "num_hidden_layers": 4,
            "head_dim": 40,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 20,
            "linear_value_head_dim": 36,
        },
    ),
}


def byte_tokenizer(template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )


def write_model(
    folder,
    family,
    *,
    seed=0,
    dtype="float32",
    template=CHATML,
    tokenizer=None,
    multimodal=False,
    shard_size="1GB",
    **changes,
):
    config_class, own = FAMILIES[family]
    config = getattr(transformers, config_class)(**{**SHAPE, **own, **changes})
    torch.manual_seed(seed)
    if multimodal:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": config.hidden_size, "num_position_embeddings": 4}
        outer = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(outer)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-7, -4)  # slow decay, so that a lost state shows
            elif weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)  # norms and biases start as constants
    transformers.logging.disable_progress_bar()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_tokenizer(template)).save_pretrained(folder)
    return folder
