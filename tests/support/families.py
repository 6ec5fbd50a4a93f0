"""A tiny model of each family that the kernels run, with settings under which every feature changes its logits."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny import randomize_vectors

# One set of heads, so that one build of the C++ step serves all.
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": False,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
WINDOW, SWITCH = 5, 24
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2.0, 3, 4, 5, 6, 7]}
_GROWING = {"rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.15,
    "logits_scaling": 2,
}
_DENSE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 128}

# By model type.
SETTINGS = {
    "llama": {"hidden_act": "gelu_new", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": {"sliding_window": WINDOW},
    "ministral": _MIXED,
    "ministral3": {"rope_parameters": _YARN | _GROWING},
    "qwen2": {"hidden_act": "gelu"},
    "qwen3": {},
    "gemma": {},
    "gemma2": _MIXED | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _MIXED
    | {
        "query_pre_attn_scalar": 9,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"partial_rotary_factor": 0.75, "original_max_position_embeddings": SWITCH, "rope_scaling": _LONGROPE},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": _MULTIPLIERS | {"mlp_bias": True},
    "granitemoehybrid": _MULTIPLIERS | _DENSE | {"position_embedding_type": "rope"},
    "olmo2": {},
    "olmo3": _MIXED | {"rope_scaling": _YARN},
    "exaone4": _MIXED,
    "seed_oss": {"attention_bias": True, "attention_out_bias": True},
}


def settings_of(kind, **changes):
    if kind in ("ministral3", "granitemoehybrid") and transformers.__version__.startswith("4."):
        pytest.skip(f"transformers 4 has no {kind} with a plain cache")
    return copy.deepcopy(_SIZES | SETTINGS[kind] | changes)


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings_of(kind, **changes))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    randomize_vectors(model)
    return model
