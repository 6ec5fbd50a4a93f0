"""Configs of every architecture that an estimate counts: tiny ones, and those of published models."""

import json

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DEEPSEEK = _ROUTED | {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
_LATENT = {
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "num_key_value_heads": 4,
}
_SLIDES = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}
_FALCON = {"num_key_value_heads": None, "intermediate_size": None}
_VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 8, "vision_use_head": False}

# By a name that starts with the model_type.
_TINY = {
    "llama": {},
    "llama dense": {"num_key_value_heads": None, "tie_word_embeddings": True},
    "llama biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 64},
    "granite": {},
    "mistral": {"sliding_window": 8},
    "smollm3": {},
    "smollm3 sliding": {"use_sliding_window": True, "sliding_window": 8},
    "phi3": {"sliding_window": 8},
    "olmo2": {},
    "qwen2": {"sliding_window": 8},
    "qwen2 sliding": _SLIDES,
    "qwen3": {"layer_types": ["sliding_attention", *["full_attention"] * 3], **_SLIDES},
    "gemma": {},
    "gemma2": {"sliding_window": 8, "head_dim": 32},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 3},
    "gpt_neox": {"num_key_value_heads": None},
    "ministral3": {},
    "falcon": _FALCON,
    "falcon grouped": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 192},
    "falcon serial": _FALCON | {"multi_query": False, "parallel_attn": False, "bias": True},
    "llama4_text": {"num_local_experts": 4, "interleave_moe_layer_step": 2, "attention_chunk_size": 8}
    | {"intermediate_size_mlp": 256, "head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128, "mlp_only_layers": [0]},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "decoder_sparse_step": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "glm4_moe": _DEEPSEEK | {"attention_bias": True, "use_qk_norm": True, "head_dim": 64},
    "deepseek_v2": _DEEPSEEK | _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | _LATENT | {"q_lora_rank": 64},
}
TINY = {
    name: {key: value for key, value in (_SMALL | own).items() if value is not None or key == "q_lora_rank"}
    | {"model_type": name.split()[0]}
    for name, own in _TINY.items()
}
TINY["gpt2"] = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 64}

# Multimodal models, by the family of their text models.
_WRAPPED = {"gemma3": "gemma3_text", "mistral3": "mistral", "llama4": "llama4_text"}
_WRAPPED |= {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
WRAPPERS = {
    name: {"model_type": name, "text_config": TINY[text] | ({"model_type": f"{name}_text"} if "_vl" in name else {})}
    for name, text in _WRAPPED.items()
}
WRAPPERS["gemma3"] |= {"vision_config": _VISION, "mm_tokens_per_image": 4}
WRAPPERS["qwen2_5_vl flat"] = TINY["qwen2"] | {"model_type": "qwen2_5_vl", "tie_word_embeddings": True}
WRAPPERS["mistral3 tied"] = WRAPPERS["mistral3"] | {"tie_word_embeddings": True}


def _sized(family, layers, width, heads, kv_heads, inner, vocabulary, **rest):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    sizes = dict(zip(names, (layers, width, heads, kv_heads, inner), strict=True))
    return {"model_type": family, **sizes, "vocab_size": vocabulary, **rest}


def _deepseek(experts, chosen, shared, inner, dense, query_rank):
    return {
        **{"n_routed_experts": experts, "num_experts_per_tok": chosen, "n_shared_experts": shared},
        **{"moe_intermediate_size": inner, "first_k_dense_replace": dense, "q_lora_rank": query_rank},
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    }


LLAMA_2_7B = _sized("llama", 32, 4096, 32, 32, 11_008, 32_000, max_position_embeddings=4096)
LLAMA_2_70B = _sized("llama", 80, 8192, 64, 8, 28_672, 32_000, max_position_embeddings=4096)
MIXTRAL = _sized("mixtral", 32, 4096, 32, 8, 14_336, 32_000, num_local_experts=8, num_experts_per_tok=2)
MISTRAL = _sized("mistral", 32, 4096, 32, 8, 14_336, 32_000, sliding_window=4096)
DEEPSEEK_V3 = _sized("deepseek_v3", 61, 7168, 128, 128, 18_432, 129_280, **_deepseek(256, 8, 1, 2048, 3, 1536))
_GEMMA_3_4B = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
}
# Each with the parameters that its checkpoint is known to have, less a vision tower.
PUBLISHED = {
    "Mistral-7B-v0.1": (MISTRAL, 7_241_732_096),
    "Mixtral-8x7B": (MIXTRAL, 46_702_792_704),
    "Qwen3-8B": (_sized("qwen3", 36, 4096, 32, 8, 12_288, 151_936, head_dim=128), 8_190_735_360),
    "OLMo-2-7B": (_sized("olmo2", 32, 4096, 32, 32, 11_008, 100_352), 7_298_617_344),
    "OLMoE-1B-7B": (
        _sized("olmoe", 16, 2048, 16, 16, 1024, 50_304, num_experts=64, num_experts_per_tok=8),
        6_919_161_856,
    ),
    "gemma-2-2b": (_sized("gemma2", 26, 2304, 8, 4, 9216, 256_000), 2_614_341_888),
    "gemma-3-4b": (_GEMMA_3_4B, 3_880_263_168),
    "DeepSeek-V2-Lite": (
        _sized("deepseek_v2", 27, 2048, 16, 16, 10_944, 102_400, **_deepseek(64, 6, 2, 1408, 1, None)),
        15_706_484_224,
    ),
    "DeepSeek-V3": (DEEPSEEK_V3, 671_026_404_352),
}


def save_config(folder, config, *, with_weights=False):
    """An estimate opens no weights, so an empty file stands for them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if with_weights:
        (folder / "model.safetensors").touch()
    return folder
