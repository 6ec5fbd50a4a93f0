"""What genbench makes of a model's config: its run hints, its context length and its rotary positions."""

from collections.abc import Iterator
from typing import Any

from transformers import PretrainedConfig

KERNEL_HINTS = ("attn_implementation", "experts_implementation")
# These say how its author last ran the model. They would add to the timed work, or change what a call returns.
_RUN_HINTS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
    "torchscript": False,
    "gradient_checkpointing": False,
}
_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
# With these, as with Gemma 3's, the config's length is the scaled one already.
_SCALED_ALREADY = ("su", "longrope", "llama3")


def drop_run_hints(config: Any) -> None:
    for part in _parts(config):
        for name, value in _RUN_HINTS.items():
            if getattr(part, name, value) != value:
                setattr(part, name, value)
        for name in KERNEL_HINTS:
            if getattr(part, f"_{name}", None):
                setattr(part, f"_{name}", None)


def context_length(config: Any) -> int | None:
    """As vLLM reckons it: scaled rotary positions reach further than the config's own length."""
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) for name in _CONTEXT_FIELDS)
    length = next((each for each in lengths if isinstance(each, int) and each > 0), None)
    rope = getattr(text, "rope_scaling", None)
    if length is None or not isinstance(rope, dict) or "gemma3" in config.model_type:
        return length
    factor = 1.0
    for scheme in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if (kind := scheme.get("rope_type") or scheme.get("type")) not in _SCALED_ALREADY:
            factor = scheme.get("factor") or factor
            if kind == "yarn" and scheme.get("factor"):
                length = scheme.get("original_max_position_embeddings") or length
    return int(length * factor)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PretrainedConfig):
            yield from _parts(value)


def backport_rope(config: Any, saved: dict[str, Any]) -> None:
    """transformers 5 saves these under a key that 4 ignores, which would run another model under the same name."""
    if "rope_theta" not in saved:
        raise ValueError("its rope_parameters differ by layer, which needs transformers 5")
    scaling = dict(saved)
    config.rope_theta = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        config.partial_rotary_factor = scaling.pop("partial_rotary_factor")
    config.rope_scaling = None if scaling.get("rope_type", "default") == "default" else scaling
