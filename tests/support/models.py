"""Small checkpoints with seeded weights, written by `transformers` itself."""

import copy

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
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 28,
    "shared_expert_intermediate_size": 44,
}
QWEN3_EXPERTS = {
    "head_dim": 24,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 28,
    "norm_topk_prob": True,
}
ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 64.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
GEMMA4 = {
    "num_hidden_layers": 5,
    "sliding_window": 8,
    "layer_types": [f"{k}_attention" for k in ("sliding", "sliding", "full", "sliding", "full")],
    "head_dim": 20,
    "global_head_dim": 40,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 5.0,
}
GEMMA4_LARGE = ALTERNATING | {
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 28,
}
GPT_OSS = ALTERNATING | {
    "head_dim": 20,
    "intermediate_size": 28,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 131072,
}
PIXELS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
PIXELS |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
OUTER_CONFIGS = {
    "mistral": ("Mistral3Config", {"vision_config": PIXELS, "tie_word_embeddings": False}),
    "ministral3": ("Mistral3Config", {"vision_config": PIXELS, "tie_word_embeddings": False}),
    "gemma3": ("Gemma3Config", {"vision_config": PIXELS, "mm_tokens_per_image": 4}),
    "gemma4": ("Gemma4Config", {}),
}
"""The multimodal layouts of which only the text model is run."""
FAMILIES = {
    "llama": ("LlamaConfig", {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 24}),
    "qwen3_5": ("Qwen3_5TextConfig", HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", HYBRID | EXPERTS),
    "qwen3_next": ("Qwen3NextConfig", HYBRID | EXPERTS),
    "mistral": ("MistralConfig", {"sliding_window": 8}),
    "ministral": ("MinistralConfig", ALTERNATING | {"head_dim": 20}),
    "ministral3": ("Ministral3Config", {"head_dim": 20, "rope_parameters": MINISTRAL3_ROPE}),
    "gemma3": ("Gemma3TextConfig", ALTERNATING | {"head_dim": 20, "query_pre_attn_scalar": 12}),
    "gemma4": ("Gemma4TextConfig", GEMMA4),
    "gemma4_unified": ("Gemma4UnifiedTextConfig", GEMMA4 | GEMMA4_LARGE),
    "gemma4_moe": ("Gemma4TextConfig", GEMMA4 | GEMMA4_LARGE | GEMMA4_EXPERTS),
    "qwen3_moe": ("Qwen3MoeConfig", QWEN3_EXPERTS),
    "gpt_oss": ("GptOssConfig", GPT_OSS),
    "phi3": ("Phi3Config", {"pad_token_id": None, "sliding_window": 8}),
    # These run on the transformers runner.
    "gemma2": ("Gemma2Config", {"sliding_window": 8, "head_dim": 16}),
    "mamba": ("MambaConfig", {"state_size": 6}),
    "mamba2": (
        "Mamba2Config",
        {"state_size": 6, "num_heads": 6, "head_dim": 24, "n_groups": 2, "chunk_size": 16},
    ),
    "lfm2": ("Lfm2Config", {"layer_types": ["conv", "full_attention"]}),
    "rwkv": ("RwkvConfig", {}),
    "recurrent_gemma": (
        "RecurrentGemmaConfig",
        {"num_hidden_layers": 3, "lru_width": 72, "attention_window_size": 16},
    ),
    "minimax": ("MiniMaxConfig", {"head_dim": 12, "num_local_experts": 2}),
    "bert": ("BertConfig", {}),
}
IMAGE_MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
# A token for each 8 by 8 pixels, from 2 to 400 of them.
IMAGE_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 128, "longest_edge": 25600}}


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
    images=False,
    shard_size="1GB",
    stacks_experts=False,
    **changes,
):
    config_class, own = FAMILIES[family]
    tokenizer = tokenizer or byte_tokenizer(template)
    if images:
        tokenizer.add_tokens(IMAGE_MARKERS, special_tokens=True)
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
        rope["mrope_section"] = [5, 3, 2]
        own = {**own, "vocab_size": len(tokenizer), "rope_parameters": rope}
    config = getattr(transformers, config_class)(**copy.deepcopy({**SHAPE, **own, **changes}))
    torch.manual_seed(seed)
    if multimodal and family in OUTER_CONFIGS:
        outer, settings = OUTER_CONFIGS[family]
        whole = getattr(transformers, outer)(text_config=config, **copy.deepcopy(settings))
        model = transformers.AutoModelForImageTextToText.from_config(whole)
    elif multimodal or images:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": config.hidden_size, "num_position_embeddings": 4}
        ids = {}
        if images:
            vision |= {"patch_size": 4, "initializer_range": 0.15}
            names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
            ids = dict(zip(names, tokenizer.convert_tokens_to_ids(IMAGE_MARKERS), strict=True))
            transformers.Qwen2VLImageProcessorPil(**IMAGE_PROCESSOR).save_pretrained(folder)
        outer = getattr(transformers, config_class.replace("Text", ""))
        model = transformers.AutoModelForImageTextToText.from_config(
            outer(text_config=config.to_dict(), vision_config=vision, **ids)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-7, -4)  # slow decay, so that a lost state shows
            elif name.endswith("mlp.gate.weight"):
                weight.normal_(0, 0.15)  # a router may start as zeros
            elif weight.ndim == 1 or name.endswith("proj_bias"):
                weight += 0.1 * torch.randn_like(weight)  # norms and biases start as constants
        for name, scalar in model.named_buffers():
            if name.endswith("layer_scalar"):
                scalar.uniform_(0.5, 1.5)
    transformers.logging.disable_progress_bar()
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not stacks_experts
    )
    tokenizer.save_pretrained(folder)
    return folder
