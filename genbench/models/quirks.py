"""Architectures that transformers would build, and then fail on or run as another model.

scripts/check_architectures.py finds them.
"""

from typing import Any

import transformers

_NEEDS_MORE = "needs an image or a sound beside its text"
_DRAFTS = "only drafts tokens from another model's cache"
# By model_type.
_NOT_CAUSAL = {
    **dict.fromkeys(("blip", "blip-2", "instructblip", "instructblipvideo", "kosmos-2"), _NEEDS_MORE),
    **dict.fromkeys(("paligemma", "voxtral_realtime"), _NEEDS_MORE),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _DRAFTS),
    **dict.fromkeys(("cpmant", "xlnet"), "attends both ways"),
    "blt": "does not decode over a cache in transformers",
    "diffusion_gemma": "denoises whole blocks of tokens",
    "prophetnet": "gives other tokens over transformers' cache than in its own forward pass",
    "xlm": "fills in a masked position for each token",
}


def why_not_causal(saved: dict[str, Any]) -> str | None:
    """From a config.json."""
    return _NOT_CAUSAL.get(str(saved.get("model_type")))


def mend_config(config: Any) -> None:
    if config.model_type == "gemma2" and config.attn_logit_softcapping and transformers.__version__.startswith("4."):
        # It would choose sdpa, which leaves the cap out.
        config._attn_implementation = "eager"
    if {"encoder_layers", "decoder_layers"} <= vars(config).keys() and not config.is_encoder_decoder:
        # A decoder that was saved alone. Its cache and its counts would go by the sizes of the encoder that it lacks.
        config.encoder_layers, config.encoder_attention_heads = config.decoder_layers, config.decoder_attention_heads


def mend_model(model: Any) -> None:
    """RoBERTa and its kin count positions from after their padding id, and `generate` hands them ones from 0."""
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_inputs_embeds"):
        embeddings.register_forward_pre_hook(_without_positions, with_kwargs=True)


def _without_positions(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"position_ids": None}
