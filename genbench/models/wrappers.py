"""The text model inside a multimodal wrapper, which is all of it that runs, is loaded or is counted.

Where transformers has a causal class for it, it becomes that plain model. Otherwise the wrapper is built without its
towers.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from functools import cache
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

# Text models with no causal class, and the family that computes the same on text, where a position's axes are equal.
_TWINS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen2_5_omni_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
# In a text model that has no wrapper around it.
_INNER_TOWERS = {
    "chameleon": ["model.vqmodel"],
    "git": ["git.image_encoder", "git.visual_projection"],
    "phi4_multimodal": ["model.embed_tokens_extend.image_embed", "model.embed_tokens_extend.audio_embed"],
}
# Only the wrapper's own class knows how their checkpoints name and lay out the text model's tensors.
_READ_BY_WRAPPER = (
    *("cosmos3_omni", "inkling2", "inkling2_loop", "inkling_mm_model"),
    *("kimi_k25", "minimax_m3_vl", "qianfan_ocr"),
)
# Reports identify these models' random weights as drawn by the wrapper's names.
_DRAWN_AS_WRAPPED = ("fuyu", "gemma3", "gemma3n", "gemma4", "gemma4_unified", "got_ocr2", "moss_transcribe_diarize")
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_TASKS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
# Where checkpoints keep the text model. In a quantization_config the dots may be escaped.
_PLACE = r"(?:model\\?\.)?(?:language_model|text_model|llm)\b(?:\\?\.model\b)*"
_HEAD = re.compile(rf"(?<!\w){_PLACE}\\?\.(?=lm_head\b)")
_BODY = re.compile(rf"(?<!\w){_PLACE}")
_OUTER = re.compile(r"^thinker\.")
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.)(?:gate_up|down)_proj\w*")


def is_wrapper(config: Any) -> bool:
    if config.is_encoder_decoder or not type(config).__module__.startswith("transformers."):
        return False
    if config.get_text_config(decoder=True) is config:
        return config.model_type in _INNER_TOWERS
    return _class_name(config) is not None


def unwrap(wrapper: Any, saved: dict[str, Any], tensor_names: Collection[str]) -> Any:
    """The plain text model's config if there is one, and otherwise the wrapper's. The names may be unknown."""
    text = deepcopy(wrapper.get_text_config(decoder=True))
    is_tied = _is_tied(wrapper, text, saved, tensor_names)
    text = _twin(text) if type(text).model_type in _TWINS else text
    has_class = text.model_type in _CAUSAL or wrapper.model_type in _CAUSAL
    if not has_class or wrapper.model_type in (*_INNER_TOWERS, *_READ_BY_WRAPPER):
        return wrapper
    text.tie_word_embeddings, text.unwrapped_from = is_tied, wrapper.model_type
    text.dtype = wrapper.dtype or text.dtype
    if stored := getattr(wrapper, "quantization_config", None) or getattr(text, "quantization_config", None):
        text.quantization_config = _renamed(stored)
    return text


def wrapper_type(config: Any) -> str:
    """For a config that `unwrap` gave. Empty for any other."""
    return str(config.model_type if is_wrapper(config) else getattr(config, "unwrapped_from", ""))


def is_unwrapped(config: Any) -> bool:
    return hasattr(config, "unwrapped_from")


def _class_name(config: Any) -> str | None:
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in _TASKS)
    return next((table[config.model_type] for table in tables if config.model_type in table), None)


def _is_tied(wrapper: Any, text: Any, saved: dict[str, Any], tensor_names: Collection[str]) -> bool:
    """transformers 4 goes by the text model's setting and 5 by the wrapper's, and the other is often a mere default."""
    key = "tie_word_embeddings"
    inner = bool(getattr(text, key, getattr(wrapper, key, False)))
    outer = bool(getattr(wrapper, key, inner))
    if inner != outer and tensor_names:
        return not any(text_name(name).startswith("lm_head.") for name in tensor_names)
    return outer if key in saved else inner


def _twin(text: Any) -> Any:
    settings = {key: value for key, value in text.to_dict().items() if key not in ("model_type", "architectures")}
    for key in ("rope_parameters", "rope_scaling"):
        if rope := settings.get(key):
            settings[key] = {name: value for name, value in rope.items() if "mrope" not in f"{name} {value}"}
    if (family := _TWINS[type(text).model_type]) == "qwen3_moe":
        settings["norm_topk_prob"] = True
    return AutoConfig.for_model(family, **settings)


def _renamed(setting: Any) -> Any:
    """A quantization_config names the layers that it takes or leaves, each format under keys of its own."""
    if isinstance(setting, dict):
        return {_renamed(key): _renamed(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return [_renamed(each) for each in setting]
    return _BODY.sub("model", _HEAD.sub("", _OUTER.sub("", setting))) if isinstance(setting, str) else setting


def text_name(name: str) -> str:
    """A tensor's name in the plain text model. A tower's stays as it is."""
    name = _OUTER.sub("", name)
    if place := _HEAD.match(name):
        return name[place.end() :]
    return f"model{name[place.end() :]}" if (place := _BODY.match(name)) else name


def text_names(names: Collection[str]) -> dict[str, str]:
    """Those of a wrapper's tensors that are the text model's, each with its name there."""
    placed = {name for name in names if _BODY.match(_OUTER.sub("", name))}
    # Qwen's older checkpoints have the text model where a plain one has it, and the towers beside that.
    own = ("lm_head.",) if placed else ("lm_head.", "model.")
    return {name: text_name(name) for name in names if name in placed or text_name(name).startswith(own)}


def text_tensors(config: Any, stored: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """From a wrapper's, which are only mapped from their files, so a tower's are never read."""
    everything = dict(stored)
    tensors = {new: everything[old] for old, new in text_names(everything).items()}
    return tensors | dict(_transposed_experts(config, tensors)) if config.model_type == "qwen3_moe" else tensors


def _transposed_experts(config: Any, tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Qwen3-VL's were published as inputs by outputs."""
    for name, tensor in tensors.items():
        if (stack := _STACKED_EXPERTS.fullmatch(name)) and tensor.ndim == 3:
            down = tensors.get(f"{stack[1]}down_proj")
            if down is not None and down.shape[1] != config.hidden_size:
                yield name, tensor.transpose(1, 2).contiguous()


def drawn_name(config: Any, name: str) -> str:
    """The name that seeds a random matrix, which is part of the model's identity."""
    is_wrapped = getattr(config, "unwrapped_from", None) in _DRAWN_AS_WRAPPED
    return re.sub(r"^model\.", "model.language_model.", name) if is_wrapped else name


def model_class(config: Any) -> Any:
    """For a config that `unwrap` gave. None for any other."""
    if not wrapper_type(config):
        # transformers lists this causal model only among the multimodal ones.
        return getattr(transformers, str(_class_name(config))) if config.model_type == "mistral4" else None
    name = _CAUSAL.get(config.model_type) or _CAUSAL.get(wrapper_type(config)) or str(_class_name(config))
    is_plain = is_unwrapped(config) and not getattr(config, "cross_attention_layers", None)
    return getattr(transformers, name) if is_plain else _without_towers(name)


def is_of_a_tower(model: Any, tensor_name: str) -> bool:
    return any(f"{tensor_name}.".startswith(f"{each}.") for each in getattr(model, "dropped_towers", ()))


@cache
def _without_towers(name: str) -> Any:
    whole = getattr(transformers, name)

    def post_init(model: Any) -> None:
        model.dropped_towers = _towers(model)
        for path in model.dropped_towers:
            owner, _, attribute = path.rpartition(".")
            setattr(model.get_submodule(owner), attribute, None)
            # Or transformers would try to fill a parameter that has gone.
            model.get_submodule(owner)._is_hf_initialized = True
        whole.post_init(model)

    # transformers looks up how to read a checkpoint by the class's name and module.
    return type(name, (whole,), {"post_init": post_init, "__module__": whole.__module__})


def _towers(model: Any) -> list[str]:
    if is_unwrapped(model.config):
        # Llama 3.2 Vision skips these on text.
        return [f"model.layers.{at}" for at in model.config.cross_attention_layers if at < len(model.model.layers)]
    text = {model.get_decoder(), model.get_output_embeddings()}
    return _INNER_TOWERS.get(model.config.model_type) or list(_all_but(model, text))


def _all_but(module: torch.nn.Module, kept: set[Any], path: str = "") -> Iterator[str]:
    yield from (path + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if kept.isdisjoint(child.modules()):
            # One with no weights costs nothing, and may be part of the head.
            yield from [path + name] if child.state_dict() else ()
        elif child not in kept:
            yield from _all_but(child, kept, f"{path}{name}.")
