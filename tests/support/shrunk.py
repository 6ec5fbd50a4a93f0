"""A tiny model of any architecture that transformers knows, from its default config."""

import inspect
from copy import deepcopy
from itertools import count

import torch
import transformers
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
LAYERS, WIDTH, HEADS, HEAD_WIDTH = 4, 64, 4, 16
# The tokenizer has the first 512, and special ids are moved to the rest.
_ORDINARY, _VOCABULARY = 512, 576
_MOST_PARAMETERS = 40e6

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks layers"
# A size is lowered to this, and never raised.
_NAMES_BY_SIZE = {
    1: "n_group topk_group n_groups num_expert_group mamba_n_groups first_k_dense_replace num_dense_layers",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk
        top_k_experts linear_num_key_heads o_groups max_window_layers index_n_heads indexer_n_heads index_num_heads
        heads_per_ngram split_ngram_parts num_kv_shared_layers zero_expert_num n_layers_per_attn_res_block
        num_layers_per_stack depth resampler_depth aligner_num_add_layers""",
    4: f"""{_DEPTHS} num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_kv_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        num_sliding_attention_heads linear_num_value_heads linear_num_heads num_query_groups encoder_layers
        num_encoder_layers""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim state_size mamba_d_state
        ssm_state_size time_step_rank mamba_dt_rank mamba_n_heads mamba_num_heads sliding_window sliding_window_size
        window_size attention_chunk_size attention_window_size chunk_size mamba_chunk_size laurel_rank adapter_rank""",
    16: """head_dim d_head dim_head kv_channels swa_head_dim global_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim mamba_d_head mamba_head_dim mamba_headdim
        query_pre_attn_scalar attention_head_size local_attention""",
    32: """moe_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim qk_head_dim
        indexer_head_dim hidden_size_per_layer_input hc_lowrank router_hidden_size moe_hidden_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size input_embedding_size input_size
        output_embedding_size word_embed_proj_dim lru_width attention_hidden_size out_hidden_size ple_embed_dim
        projection_dim projector_hidden_size projection_hidden_size vision_hidden_size merged_hidden_size
        pronunciation_embed_dim shape_embed_dim shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim alignment_intermediate_size
        vision_output_dim projector_input_dim projector_output_dim output_dim text_hidden_size mm_embed_dim
        hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size output_channels
        nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel base_channels num_filters mlp_dim
        codebook_dim""",
    128: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff ffn_hidden_size mamba_d_ssm
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        feed_forward_size""",
    _VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab vision_vocab_size""",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# By model_type: the sizes that depend on one another in a way of its own, and what its defaults leave unset.
_SHARED_CACHE = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_BYTES = {"vocab_size": _VOCABULARY}
_HYBRID = ["linear_attention", "hybrid"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_OWN = {
    "apertus1p5": {"image_token_offset": 540, "audio_token_offset": 556},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": _BYTES,
    "blt_local_decoder": _BYTES,
    "blt_local_encoder": _BYTES,
    "blt_patcher": _BYTES,
    "chameleon": {"vocabulary_map": {"<image>": 570}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", *["sparse"] * 3], "num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 32, "use_dsa": True},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 2, 4], "mlp_layer_types": None},
    "emu3": {"vocabulary_map": {"<image>": 570, "<|extra_200|>": 571}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": _SHARED_CACHE | {"intermediate_size": 128},
    "gemma4_text": _SHARED_CACHE | {"global_head_dim": 32},
    "gemma4_unified_text": _SHARED_CACHE | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "molmo2_adapter": {"vision_feature_layer": [-1, -2]},
    "molmo3_adapter": {"vision_feature_layer": [-1, -2]},
    # Only its cache slides, and no real one's window is shorter than its context.
    "moshi": {"sliding_window": 3000},
    "muse_spark_audio": {"hidden_sizes": [8, 8, 8, 8]},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": {"rope_parameters": _AXES},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 570},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 570},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": _BYTES | {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * LAYERS},
    "step3p5": {"sliding_window": 8},
    "unlimited_ocr_text": {"num_key_value_heads": HEADS},
    "wavtokenizer_encoder": {"codebook_size": 16},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID},
    "zamba2": {"layers_block_type": _HYBRID},
}


def shrunk_config(model_type):
    kind = CONFIG_MAPPING[model_type]
    return kind(**_settings(kind(), count(_ORDINARY)))


def _settings(default, spare_ids):
    """Only what is passed, so that the class works out the rest anew."""
    declared = inspect.signature(type(default).__init__).parameters
    depth = next((each for name in _DEPTHS.split() if type(each := vars(default).get(name)) is int), None)
    settings = {"is_decoder": True} if hasattr(default, "is_decoder") else {}
    aliased = {name: vars(default).get(own) for name, own in default.attribute_map.items() if name in declared}
    for name, value in (vars(default) | aliased).items():
        is_derived = name not in declared or declared[name].default is None
        if isinstance(value, PretrainedConfig):
            settings[name] = {"model_type": value.model_type} | _settings(value, spare_ids)
        elif name.endswith(("_id", "_token_index")) and name in declared:
            if isinstance(value, list) or (type(value) is int and value >= _ORDINARY):
                settings[name] = next(spare_ids)
        elif name in _SIZES and name in declared and type(value) is int:
            if not is_derived or name in ("num_key_value_heads", "head_dim"):
                settings[name] = min(value, _SIZES[name])
        elif isinstance(value, list | tuple) and len(value) == depth > LAYERS and name.endswith(("types", "type")):
            settings[name] = _each_kind(value)
    rope = vars(default).get("rope_parameters") or {}
    if "rope_theta" in rope and "mrope_section" in {*rope, *getattr(default, "ignore_keys_at_rope_validation", ())}:
        settings["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
    if vars(default).get("kv_lora_rank"):
        settings["num_key_value_heads"] = HEADS
    elif "head_dim" in declared:
        settings["head_dim"] = HEAD_WIDTH
    return settings | deepcopy(_OWN.get(default.model_type, {}))


def _each_kind(kinds):
    """The first layers', with the last of them giving way to any kind that comes only later."""
    later = [kind for kind in dict.fromkeys(kinds) if kind not in kinds[:LAYERS]]
    return [*kinds[: LAYERS - len(later)], *later]


def shrunk_model(config):
    """As its checkpoint would hold it, so a multimodal one is whole. Every weight bears on its logits."""
    kind = getattr(transformers, WRAPPERS.get(config.model_type) or CAUSAL[config.model_type])
    with torch.device("meta"):
        if (size := kind._from_config(deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(deepcopy(config), attn_implementation="eager", experts_implementation="eager")
    for name, parameter in model.float().eval().requires_grad_(False).named_parameters():
        if parameter.is_floating_point() and parameter.ndim > 1 and name.endswith(("weight", "proj")):
            parameter.normal_(0, WIDTH**-0.5)
        elif parameter.is_floating_point():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_shrunk(config, folder):
    """Returns the model, which is what genbench should agree with."""
    try:
        (model := shrunk_model(config)).save_pretrained(folder)
    except ImportError:
        # Its tower comes from timm, which genbench does not need. The checkpoint then holds the rest.
        model = shrunk_model(config.text_config)
        tensors = {f"language_model.{name}": each.clone() for name, each in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        config.tie_word_embeddings = model.config.tie_word_embeddings
        config.save_pretrained(folder)
    return model
