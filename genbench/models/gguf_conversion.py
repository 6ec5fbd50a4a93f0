"""Converting a checkpoint for llama.cpp, into the cache.

`gguf` is imported where it is used, since only this server needs it.
"""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from genbench.core.base import digest
from genbench.core.errors import ModelUnavailable, Unsupported
from genbench.core.format import format_bytes
from genbench.models.gguf_file import PLAIN_TYPES, ROPE_FACTORS_TENSOR
from genbench.models.gguf_vocabulary import Vocabulary, read_vocabulary
from genbench.models.info import ModelInfo
from genbench.models.inspection import load_config
from genbench.models.loader import load_checkpoint
from genbench.models.quantization import GGUF_BLOCK, GgufQuantizer
from genbench.models.quantizer import Quantizer, quantized_weights
from genbench.targets.cache import own_folder, scratch_folder, writable_folder
from genbench.targets.cpu.target import CpuTarget

# By model_type, llama.cpp's name.
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# Raise it with any change to what is written.
_REVISION = 1
_PROGRESS_STEP = 10


def check_convertible(model: ModelInfo, quantization: str, longest: int) -> None:
    """Raises Unsupported unless llama.cpp would compute the same model, for requests of this many tokens."""
    if (family := model.source.config.get("model_type")) not in ARCHITECTURES or "auto_map" in model.source.config:
        own_code = " with code of its own" * (family in ARCHITECTURES)
        raise _refusal(f"is a {family}{own_code}, and only {', '.join(ARCHITECTURES)} are converted")
    config = load_config(model.source, trust_remote_code=False)
    rope, window = _rope(config), getattr(config, "sliding_window", None)
    if rope["rope_type"] not in ("default", "linear", *["llama3"] * (ARCHITECTURES[family] == "llama")):
        raise _refusal(f"scales its rotary positions by {rope['rope_type']}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _refusal("rotates only part of each head")
    if config.hidden_act != "silu":
        raise _refusal(f"has {config.hidden_act} as its activation")
    if family == "qwen3" and config.attention_bias:
        raise _refusal("is a qwen3 with biases")
    if family == "qwen2" and _head_width(config) * config.num_attention_heads != config.hidden_size:
        raise _refusal("is a qwen2 whose heads do not add up to its width")
    slides = family == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    if slides and window and longest > window:
        raise Unsupported(f"llama.cpp would ignore the model's sliding window of {window:,} tokens. Ask for fewer.")
    widths = config.hidden_size, config.intermediate_size, _head_width(config) * config.num_attention_heads
    if quantization != "none" and any(width % GGUF_BLOCK for width in widths):
        raise Unsupported(f"{quantization} needs layers whose widths are multiples of {GGUF_BLOCK}. Drop --quantize.")
    _vocabulary(model)


def path_of(model: ModelInfo, dtype: str, quantization: str) -> Path:
    """Where `convert` puts it. A model's identity does not cover its tokenizer."""
    key = digest([_REVISION, model.identity, _vocabulary(model)])[-24:]
    return own_folder("gguf") / f"{key}-{dtype}-{quantization}.gguf"


def convert(model: ModelInfo, dtype: str, quantization: str, say: Callable[[str], None] = lambda _: None) -> Path:
    path = path_of(model, dtype, quantization)
    say("converting to GGUF")
    with scratch_folder(writable_folder(path.parent)) as scratch:
        if (needed := model.weights_bytes(dtype, quantization)) > (free := shutil.disk_usage(scratch).free):
            raise ModelUnavailable(
                f"{model.facts.name} needs {format_bytes(needed)} of disk as GGUF, and the cache has "
                f"{format_bytes(free)} free. Free some, or point GENBENCH_CACHE (in a container, /cache) elsewhere."
            )
        _write(model, dtype, quantization, draft := scratch / path.name, say)
        draft.replace(path)
    return path


@torch.no_grad()
def _write(model: ModelInfo, dtype: str, quantization: str, path: Path, say: Callable[[str], None]) -> None:
    import gguf

    config, width = load_config(model.source, trust_remote_code=False), getattr(torch, dtype)
    # In their own dtype the weights are only mapped from their files, so memory holds one converted tensor at a time.
    module = load_checkpoint(
        model, config, Quantizer("none", width, CpuTarget()), trust_remote_code=False, dtype="auto"
    )[0]
    architecture, kinds = ARCHITECTURES[config.model_type], quantized_weights(module, quantization)
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, config, model.facts.context_length or config.max_position_embeddings)
    label = PLAIN_TYPES[dtype] if quantization == "none" else GgufQuantizer.type_of(quantization).name
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _vocabulary(model).write(writer)
    tensors = []
    for name, tensor in module.named_parameters():
        kind = gguf.GGMLQuantizationType[PLAIN_TYPES[dtype] if tensor.ndim > 1 else "F32"]
        kind = GgufQuantizer.type_of(kinds[name]) if name in kinds else kind
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        place = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert place is not None
        writer.add_tensor_info(place, tensor.shape, np.dtype("f4"), tensor.numel() // block * block_bytes, kind)
        tensors.append((name, tensor.data))
    if (factors := _rope_factors(config)) is not None:
        writer.add_tensor_info(ROPE_FACTORS_TENSOR, factors.shape, factors.dtype, factors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, told, total = 0, 0, sum(tensor.numel() for _, tensor in tensors)
        for name, tensor in tensors:
            if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
                # llama.cpp rotates neighbouring values, and transformers a head's two halves.
                halves = tensor.view(-1, 2, _head_width(config) // 2, *tensor.shape[1:])
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            writer.write_tensor_data(_encoded(tensor, width, kinds.get(name)))
            done += tensor.numel()
            if told < (told := 100 * done // total // _PROGRESS_STEP * _PROGRESS_STEP):
                say(f"converting to GGUF, {told}%")
        if factors is not None:
            writer.write_tensor_data(factors)
    finally:
        writer.close()


def _encoded(tensor: torch.Tensor, dtype: torch.dtype, quantization: str | None) -> np.ndarray:
    if quantization:
        return GgufQuantizer(quantization, dtype, CpuTarget()).encode(tensor)
    # llama.cpp takes norms and biases only in float32. They are rounded all the same, as on any other engine.
    rounded = tensor.to(dtype) if tensor.ndim > 1 else tensor.to(dtype).float()
    return rounded.contiguous().view(torch.uint8).numpy()


def _describe(writer: Any, config: Any, context_length: int) -> None:
    import gguf

    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _rope(config: Any) -> dict[str, Any]:
    """transformers 4 has the base beside the scaling, and 5 within it."""
    scaling = getattr(config, "rope_scaling", None) or {}
    return {"rope_theta": getattr(config, "rope_theta", None), "rope_type": scaling.get("type", "default"), **scaling}


def _rope_factors(config: Any) -> np.ndarray | None:
    """For Llama 3's scaling, what divides each frequency: 1 for short waves, the whole factor for long ones."""
    if (rope := _rope(config))["rope_type"] != "llama3":
        return None
    width, low, high = _head_width(config), rope["low_freq_factor"], rope["high_freq_factor"]
    wavelengths = 2 * math.pi * float(rope["rope_theta"]) ** (np.arange(0, width, 2) / width)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _vocabulary(model: ModelInfo) -> Vocabulary:
    return read_vocabulary(str(model.source.tokenizer_folder), model.vocabulary)


def _refusal(why: str) -> Unsupported:
    return Unsupported(f"the model cannot be converted for llama.cpp: it {why}. Give --model a GGUF file of it.")
