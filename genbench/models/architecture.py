"""A language model's tensors, counted from its config.json alone. Works without torch.

Each family is written out as transformers builds it. One that is not listed is refused, since a guess would pass for
a count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from genbench.core.counts import AttentionLayer, ExpertLayer, Traffic
from genbench.core.errors import Unsupported
from genbench.core.shapes import MAX_LAYERS
from genbench.models.info import DTYPE_BYTES, QUANTIZATIONS, Library
from genbench.models.stored_format import StoredFormat

# Those that genbench's engines shard. Their layers have seven separate matrices, and no norm that spans the heads.
SHARDED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "smollm3")
_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
# With these, as with Gemma 3's, the config's length is the scaled one already.
_SCALED_ALREADY = ("su", "longrope", "llama3")
_INT4_GROUP, _BNB_BLOCK = 32, 64


class Storage(NamedTuple):
    """How a run holds the weights."""

    dtype: str
    quantization: str = "none"
    # What bitsandbytes keeps for each block of 4-bit values.
    block_scale_bytes: float = 4
    is_served: bool = False
    # A checkpoint's own format, whose label `quantization` then is. A server holds it as it is stored.
    stored: StoredFormat | None = None
    # The quantization in whose layers genbench's engines hold that.
    held_as: str = "none"

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        if self.stored and self.is_served and not self.stored.experts_only:
            return int(outputs * inputs * (self.stored.bytes_per_weight or 0))
        if self.layout == "none":
            return outputs * inputs * DTYPE_BYTES[self.dtype]
        kind = QUANTIZATIONS[self.layout]
        if kind.bits == 8:
            return outputs * (inputs + 4)  # With a float32 scale for each output.
        if kind.library is Library.GENBENCH:
            return int(outputs * math.ceil(inputs / _INT4_GROUP) * _INT4_GROUP * kind.bytes_per_weight)
        # Each layer has its own table of the 16 values, in float32.
        return int(outputs * inputs * (1 / 2 + self.block_scale_bytes / _BNB_BLOCK)) + 16 * 4

    @property
    def layout(self) -> str:
        return self.held_as if self.stored else self.quantization

    @property
    def cache_value_bytes(self) -> int:
        """A server quantizes its cache if the checkpoint asks for that."""
        return 1 if self.is_served and "-kv" in self.quantization else DTYPE_BYTES[self.dtype]

    @property
    def of_head(self) -> "Storage":
        kind = QUANTIZATIONS.get(self.quantization)
        return Storage(self.dtype, kind.head if kind and kind.head else "none")

    @property
    def of_experts(self) -> "Storage":
        """transformers 5 stacks them in tensors that are no linear layers, which only some formats take."""
        if self.stored and self.is_served:
            # Whichever method it is, it takes the experts.
            return self._replace(stored=self.stored._replace(method=""))
        takes = self.layout in ("int8", "int4") or (self.is_served and self.quantization == "fp8")
        return self if takes else Storage(self.dtype)


@dataclass
class _Tensors:
    # The outputs and inputs of each linear layer, which --quantize takes.
    matrices: list[tuple[int, int]] = field(default_factory=list)
    # The values of all else, which stay in the dtype.
    plain: int = 0

    def linear(self, outputs: int, inputs: int, bias: object = False) -> None:
        self.matrices.append((outputs, inputs))
        self.plain += outputs if bias else 0

    def gated_mlp(self, width: int, inner: int, bias: object = False) -> "_Tensors":
        for outputs, inputs in ((inner, width), (inner, width), (width, inner)):
            self.linear(outputs, inputs, bias)
        return self

    @property
    def linear_values(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices)

    @property
    def values(self) -> int:
        return self.linear_values + self.plain

    def size(self, storage: Storage) -> int:
        return sum(storage.matrix_bytes(*each) for each in self.matrices) + self.plain * DTYPE_BYTES[storage.dtype]


class _Experts(NamedTuple):
    total: int
    chosen: int
    one: _Tensors
    # The multiply-adds of choosing.
    router: int


@dataclass
class Architecture:
    family: str
    # That of the language model, with its family's defaults.
    config: dict[str, Any]
    width: int
    vocabulary: int
    is_tied: bool
    context_length: int | None = None
    # What every token passes through.
    body: _Tensors = field(default_factory=_Tensors)
    # Of each layer that has them.
    experts: list[_Experts] = field(default_factory=list)
    # The length of its table of positions, if it has one.
    positions: int = 0
    # With values for bytes.
    attention: list[AttentionLayer] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A wrapper's name may replace the family later.
        self.is_sharded = self.family in SHARDED_FAMILIES

    @property
    def parameters(self) -> int:
        tables = (self.vocabulary * (1 if self.is_tied else 2) + self.positions) * self.width
        return tables + self.body.values + sum(each.total * each.one.values for each in self.experts)

    @property
    def has_experts(self) -> bool:
        return bool(self.experts)

    def weights_bytes(self, storage: Storage) -> int:
        tables = ((0 if self.is_tied else self.vocabulary) + self.positions) * self.width * DTYPE_BYTES[storage.dtype]
        experts = sum(each.total * each.one.size(storage.of_experts) for each in self.experts)
        return self.body.size(storage) + experts + self._head_bytes(storage) + tables

    def kv_bytes_per_token(self, storage: Storage) -> int:
        return storage.cache_value_bytes * sum(layer.bytes_per_position for layer in self.attention)

    def traffic(self, storage: Storage) -> Traffic:
        size, cached = DTYPE_BYTES[storage.dtype], storage.cache_value_bytes
        entry = 1 if self.is_tied and storage.of_head.quantization in QUANTIZATIONS else size
        experts = [ExpertLayer(each.total, each.chosen, each.one.size(storage.of_experts)) for each in self.experts]
        routed = sum(each.chosen * each.bytes_per_expert for each in experts)
        multiply_adds = sum(each.chosen * each.one.linear_values + each.router for each in self.experts)
        return Traffic(
            weight_bytes=self.body.size(storage) + routed + self._head_bytes(storage),
            lookup_bytes=self.width * (entry + size * bool(self.positions)),
            body_multiply_adds=self.body.linear_values + multiply_adds,
            head_multiply_adds=self.vocabulary * self.width,
            layers=[replace(each, bytes_per_position=cached * each.bytes_per_position) for each in self.attention],
            experts=experts,
        )

    def _head_bytes(self, storage: Storage) -> int:
        return storage.of_head.matrix_bytes(self.vocabulary, self.width)


class _Config(dict[str, Any]):
    def size(self, *names: str, least: int = 1, default: int | None = None) -> int:
        """By the first of its names that is set."""
        name = next((each for each in names if self.get(each) is not None), names[0])
        value = default if self.get(name) is None else self[name]
        if value is None:
            raise Unsupported(f"its config has no {name}")
        if type(value) is not int or not least <= value < 2**31:
            raise Unsupported(f"its config's {name} is {value!r:.40}, which is no size")
        return value


def _every_layer(config: _Config, layer: int) -> bool:
    return True


def _but_every_second(config: _Config, layer: int) -> bool:
    return layer % 2 == 0


class _Family(NamedTuple):
    # transformers' own, for what a published config may leave out.
    defaults: dict[str, Any] = {}
    # Whether a layer slides, where the config has a window and no layer_types.
    slides: Callable[[_Config, int], bool] = _every_layer
    # The config's keys that give a bias to the query, key and value, to attention's output, and to the MLP.
    biases: tuple[str, str, str] = ("attention_bias", "attention_bias", "")
    norms: int = 2
    # The norms of queries and keys: one of a head's width for each, or one over all heads.
    head_norms: str = ""
    # Whether a layer has experts.
    routes: Callable[[_Config, int], bool] | None = None
    # LayerNorm and a two-matrix MLP.
    is_gpt: bool = False
    is_latent: bool = False


def _qwen_slides(config: _Config, layer: int) -> bool:
    return layer >= config.size("max_window_layers", least=0, default=28)


def _qwen_routes(config: _Config, layer: int) -> bool:
    dense = config.get("mlp_only_layers")
    return (
        not (isinstance(dense, list) and layer in dense)
        and (layer + 1) % config.size("decoder_sparse_step", default=1) == 0
    )


def _after_dense_layers(config: _Config, layer: int) -> bool:
    return layer >= config.size("first_k_dense_replace", least=0)


def _llama4_routes(config: _Config, layer: int) -> bool:
    if isinstance(listed := config.get("moe_layers"), list):
        return layer in listed
    return (layer + 1) % config.size("interleave_moe_layer_step", default=1) == 0


def _has_rotary_positions(config: _Config, layer: int) -> bool:
    if isinstance(listed := config.get("no_rope_layers"), list) and layer < len(listed):
        return bool(listed[layer])
    return (layer + 1) % config.size("no_rope_layer_interval", default=4) != 0


_NO_BIAS, _LLAMA_BIAS = ("", "", ""), ("attention_bias", "attention_bias", "mlp_bias")
_QWEN = {
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_position_embeddings": 32_768,
}
_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "sliding_window": 4096}
_GPT = {"attention_bias": True, "mlp_bias": True}
_FAMILIES = {
    "llama": _Family(biases=_LLAMA_BIAS),
    "granite": _Family(biases=_LLAMA_BIAS),
    "mistral": _Family({"num_key_value_heads": 8, "sliding_window": 4096}, biases=_NO_BIAS),
    "ministral3": _Family({"num_key_value_heads": 8, "head_dim": 128}, biases=_NO_BIAS),
    "smollm3": _Family(
        {"num_key_value_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False},
        lambda config, layer: not _has_rotary_positions(config, layer),
        _LLAMA_BIAS,
    ),
    "phi3": _Family(biases=_NO_BIAS),
    "olmo2": _Family(head_norms="all"),
    "qwen2": _Family(_QWEN | {"qkv_bias": True}, _qwen_slides, ("qkv_bias", "", "")),
    "qwen3": _Family(_QWEN | {"head_dim": 128}, _qwen_slides, head_norms="one"),
    "gemma": _Family(_GEMMA | {"num_key_value_heads": 16, "sliding_window": None}),
    "gemma2": _Family(_GEMMA, _but_every_second, norms=4),
    "gemma3_text": _Family(
        _GEMMA | {"vocab_size": 262_208, "num_attention_heads": 8, "max_position_embeddings": 131_072},
        lambda config, layer: (layer + 1) % config.size("sliding_window_pattern", default=6) != 0,
        norms=4,
        head_norms="one",
    ),
    "gpt2": _Family(_GPT | {"tie_word_embeddings": True}, biases=_LLAMA_BIAS, is_gpt=True),
    "gpt_neox": _Family(_GPT, biases=_LLAMA_BIAS, is_gpt=True),
    "falcon": _Family(
        {"tie_word_embeddings": True, "multi_query": True, "parallel_attn": True, "max_position_embeddings": 2048},
        biases=("bias", "bias", "bias"),
        is_gpt=True,
    ),
    "mixtral": _Family({"num_key_value_heads": 8}, biases=_NO_BIAS, routes=_every_layer),
    "olmoe": _Family(head_norms="all", routes=_every_layer),
    "qwen2_moe": _Family(
        _QWEN | {"num_key_value_heads": 16, "qkv_bias": True},
        lambda config, layer: layer % 2 == 0 and not _qwen_slides(config, layer),
        ("qkv_bias", "", ""),
        routes=_qwen_routes,
    ),
    "qwen3_moe": _Family(_QWEN | {"num_key_value_heads": 4}, head_norms="one", routes=_qwen_routes),
    "gpt_oss": _Family(
        {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True},
        _but_every_second,
        routes=_every_layer,
    ),
    "llama4_text": _Family(
        {"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192, "num_experts_per_tok": 1},
        _has_rotary_positions,
        routes=_llama4_routes,
    ),
    "glm4_moe": _Family(
        {"num_key_value_heads": 8, "n_shared_experts": 1}, biases=("attention_bias", "", ""), routes=_after_dense_layers
    ),
    "deepseek_v2": _Family(
        {"q_lora_rank": 1536, "n_shared_experts": 2}, biases=_LLAMA_BIAS, routes=_after_dense_layers, is_latent=True
    ),
    "deepseek_v3": _Family({"q_lora_rank": 1536, "n_shared_experts": 1}, routes=_after_dense_layers, is_latent=True),
}
# Of a multimodal model a run loads only the text model. This is its family, unless its config names another.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "llama4": "llama4_text",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
COUNTED_FAMILIES = tuple(sorted([*_FAMILIES, *_WRAPPERS]))
_GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
# Each adds tensors, or changes what a layer attends to.
_UNCOUNTED_KEYS = ("per_layer_config", "add_cross_attention", "use_bidirectional_attention")


def count_architecture(saved: dict[str, Any]) -> Architecture:
    """Raises Unsupported, with what stands in the way."""
    name = saved.get("model_type")
    if not isinstance(name, str):
        raise Unsupported("its config has no model_type")
    if name in _WRAPPERS:
        return _count_text_model(name, saved)
    if name not in _FAMILIES:
        raise Unsupported(f"its architecture is {name:.60}, and genbench counts only {', '.join(COUNTED_FAMILIES)}")
    if key := next((each for each in _UNCOUNTED_KEYS if saved.get(each)), None):
        raise Unsupported(f"genbench does not count a {name} with {key}")
    family = _FAMILIES[name]
    config = _Config(family.defaults | saved)
    if name == "falcon":
        family = _fit_falcon(config, family)
    if name == "gpt2":
        config |= {ours: config[theirs] for theirs, ours in _GPT2_NAMES.items() if theirs in config}
        config["intermediate_size"] = config.size("intermediate_size", default=4 * config.size("hidden_size"))
    width, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise Unsupported(f"its config has {layers:,} layers, and the limit is {MAX_LAYERS:,}")
    model = Architecture(name, config, width, config.size("vocab_size"), bool(config.get("tie_word_embeddings")))
    # Sharding goes by these too.
    config["num_key_value_heads"] = config.size("num_key_value_heads", "num_attention_heads")
    if not all(isinstance(config.get(key) or {}, dict) for key in ("rope_scaling", "rope_parameters")):
        raise Unsupported("its config's rope_scaling or rope_parameters is no object")
    try:
        model.context_length = reach_of_positions(name, config.get)
    except (TypeError, ValueError, OverflowError):
        raise Unsupported("its config's rope_scaling holds something other than numbers") from None
    add_attention = _add_latent_attention if family.is_latent else _add_attention
    for layer, window in enumerate(_windows(config, family, layers)):
        add_attention(model, config, family, window)
        if family.routes and family.routes(config, layer):
            _add_experts(model, config)
            continue
        inner = config.size("intermediate_size_mlp" if name == "llama4_text" else "intermediate_size")
        if family.is_gpt:
            model.body.linear(inner, width, config.get(family.biases[2]))
            model.body.linear(width, inner, config.get(family.biases[2]))
        else:
            model.body.gated_mlp(width, inner, config.get(family.biases[2]))
    model.body.plain += (layers * family.norms + 1) * width * (2 if family.is_gpt else 1)
    if name == "gpt2":
        model.positions = config.size("max_position_embeddings")
    return model


def _count_text_model(name: str, saved: dict[str, Any]) -> Architecture:
    # Qwen2-VL's published configs are flat.
    text = saved.get("text_config") or (saved if "hidden_size" in saved else None)
    if not isinstance(text, dict):
        raise Unsupported("its config has no text_config")
    own = text.get("model_type")
    family = _WRAPPERS[name] if own in (None, name, f"{name}_text", *_WRAPPERS) else own
    # Where the two disagree only the weights can tell, and a tied head is the smaller.
    key = "tie_word_embeddings"
    stated = [each[key] for each in (saved, text) if key in each] or [True] * (name == "qwen3_vl_moe")
    tied = {key: any(stated)} if stated else {}
    model = count_architecture(text | tied | {"model_type": family})
    model.family = model.config["model_type"] = name
    return model


def _fit_falcon(config: _Config, family: _Family) -> _Family:
    """Gives the config the usual keys."""
    is_new = config.get("new_decoder_architecture")
    kv_heads = config.size(*["num_kv_heads"] * bool(is_new), "num_attention_heads")
    config["num_key_value_heads"] = 1 if config["multi_query"] and not is_new else kv_heads
    config["intermediate_size"] = config.size("ffn_hidden_size", default=4 * config.size("hidden_size"))
    norms = config.size("num_ln_in_parallel_attn", default=2 if is_new else 1)
    return family._replace(norms=2 if norms == 2 or not config["parallel_attn"] else 1)


def _windows(config: _Config, family: _Family, layers: int) -> list[int | None]:
    key, local = ("attention_chunk_size", "chunked") if _is_chunked(config) else ("sliding_window", "sliding")
    window = config.size(key) if config.get(key) and config.get("use_sliding_window", True) else None
    kinds = config.get("layer_types")
    if kinds is None:
        return [window if window and family.slides(config, layer) else None for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise Unsupported("its config's layer_types does not name each layer")
    for kind in kinds:
        if kind not in ("full_attention", f"{local}_attention"):
            raise Unsupported(f"genbench does not count layers of the type {kind!r:.60}")
    return [None if kind == "full_attention" else window for kind in kinds]


def _is_chunked(config: _Config) -> bool:
    return bool(config.get("attention_chunk_size"))


def _add_attention(model: Architecture, config: _Config, family: _Family, window: int | None) -> None:
    body, width, heads = model.body, model.width, config.size("num_attention_heads")
    head = config.size("head_dim", default=width // heads)
    queries, keys = heads * head, config.size("num_key_value_heads") * head
    for outputs in (queries, keys, keys):
        body.linear(outputs, width, config.get(family.biases[0]))
    body.linear(width, queries, config.get(family.biases[1]))
    norms = "one" if model.family == "glm4_moe" and config.get("use_qk_norm") else family.head_norms
    body.plain += {"": 0, "one": 2 * head, "all": queries + keys}[norms]
    # An attention sink for each head.
    body.plain += heads if model.family == "gpt_oss" else 0
    model.attention.append(AttentionLayer(2 * keys, 4 * queries, window, bool(window) and _is_chunked(config)))


def _add_latent_attention(model: Architecture, config: _Config, family: _Family, window: int | None) -> None:
    """The cache holds the latent and the rotary key, as it does in transformers 5 and in servers."""
    body, width, heads, bias = model.body, model.width, config.size("num_attention_heads"), config.get("attention_bias")
    latent, plain, rotary, value = map(
        config.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    if rank := config.size("q_lora_rank", least=0, default=0):
        body.linear(rank, width, bias)
    body.linear(heads * (plain + rotary), rank or width)
    body.linear(latent + rotary, width, bias)
    body.linear(heads * (plain + value), latent)
    body.linear(width, heads * value, bias)
    body.plain += rank + latent
    model.attention.append(AttentionLayer(latent + rotary, 2 * heads * (plain + rotary + value), window))


def _add_experts(model: Architecture, config: _Config) -> None:
    width, experts = model.width, config.size("n_routed_experts", "num_local_experts", "num_experts")
    if (chosen := config.size("num_experts_per_tok")) > experts:
        raise Unsupported(f"its config routes each token to {chosen} of {experts} experts")
    is_wide = model.family in ("mixtral", "olmoe", "gpt_oss", "llama4_text")
    inner = config.size("intermediate_size" if is_wide else "moe_intermediate_size")
    has_bias = model.family == "gpt_oss"
    # No quantization takes a router, nor the gate of Qwen2's shared expert.
    router = (experts + (model.family == "qwen2_moe")) * width
    model.body.plain += router + (experts if has_bias else 0)
    model.experts.append(_Experts(experts, chosen, _Tensors().gated_mlp(width, inner, has_bias), router))
    if model.family == "qwen2_moe":
        model.body.gated_mlp(width, config.size("shared_expert_intermediate_size"))
    elif model.family == "llama4_text":
        model.body.gated_mlp(width, inner)
    elif "n_shared_experts" in _FAMILIES[model.family].defaults:
        shared = config.size("n_shared_experts", least=0, default=0)
        bias = model.family == "deepseek_v2" and config.get("mlp_bias")
        model.body.gated_mlp(width, shared * inner, bias)


def reach_of_positions(family: str, setting: Callable[[str], Any]) -> int | None:
    """The context length as vLLM reckons it: scaled rotary positions reach further than the config's own length."""
    length = next((each for each in map(setting, _CONTEXT_FIELDS) if isinstance(each, int) and each > 0), None)
    rope = setting("rope_scaling") or setting("rope_parameters")
    if length is None or not isinstance(rope, dict) or "gemma3" in family:
        return length
    factor = 1.0
    for scheme in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if (kind := scheme.get("rope_type") or scheme.get("type")) not in _SCALED_ALREADY:
            factor = scheme.get("factor") or factor
            if kind == "yarn" and scheme.get("factor"):
                length = scheme.get("original_max_position_embeddings") or length
    return int(float(length) * factor)
