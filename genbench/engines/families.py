"""The families that genbench's own kernels run, a row each, and reading a transformers model as a Decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from genbench.engines.decoder import Activation, Decoder, Layer, Linear, Rotary
from genbench.models.integer import GROUP, IntegerLinear, TiedEmbedding
from genbench.models.rotary import LengthDependentRotary
from genbench.models.shards import ShardedEmbedding


class Norms(NamedTuple):
    """The names of a layer's norms, by where they stand."""

    attention: str | None = None
    attention_output: str | None = None
    mlp: str | None = None
    mlp_output: str | None = None
    query: str | None = None
    key: str | None = None


_BEFORE = Norms(attention="input_layernorm", mlp="post_attention_layernorm")
_AFTER = Norms(attention_output="post_attention_layernorm", mlp_output="post_feedforward_layernorm")
_AROUND = _AFTER._replace(attention="input_layernorm", mlp="pre_feedforward_layernorm")
_OF_HEADS = {"query": "self_attn.q_norm", "key": "self_attn.k_norm"}


@dataclass(frozen=True)
class Family:
    """How its modeling file differs from Llama's. Sizes, biases, windows and frequencies are read off the model."""

    norms: Norms = _BEFORE
    norm_offset: float = 0
    norms_span_heads: bool = False
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    output: str = "self_attn.o_proj"
    down: str = "mlp.down_proj"
    # Given a layer's attention module.
    rotates: Callable[[Any], bool] = lambda _: True
    # Whether embeddings are multiplied by the square root of their width.
    scales_embeddings: bool = False
    # Whether it reads the config's llama_4_scaling_beta.
    grows_queries: bool = False
    # The rest are names in the config.
    activation: str = "hidden_act"
    embedding_scale: str | None = None
    residual_scale: str | None = None
    logit_divisor: str | None = None
    attention_cap: str | None = None
    logit_cap: str | None = None

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.qkv, *self.gate_up, self.output, self.down


_GEMMA = Family(norm_offset=1, scales_embeddings=True)
_LATER_GEMMA = replace(_GEMMA, norms=_AROUND, activation="hidden_activation", logit_cap="final_logit_softcapping")
_OLMO = Family(norms=_AFTER._replace(**_OF_HEADS), norms_span_heads=True)
_GRANITE = Family(
    embedding_scale="embedding_multiplier", residual_scale="residual_multiplier", logit_divisor="logits_scaling"
)

# By transformers' class, less "ForCausalLM".
FAMILIES = {
    "Llama": Family(),
    "Mistral": Family(),
    "Ministral": Family(),
    "Ministral3": Family(grows_queries=True),
    "Qwen2": Family(),
    "Qwen3": Family(norms=_BEFORE._replace(**_OF_HEADS)),
    "Gemma": _GEMMA,
    "Gemma2": replace(_LATER_GEMMA, attention_cap="attn_logit_softcapping"),
    "Gemma3": replace(_LATER_GEMMA, norms=_AROUND._replace(**_OF_HEADS)),
    "Phi3": Family(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    "SmolLM3": Family(rotates=lambda attention: attention.use_rope),
    "Granite": _GRANITE,
    # Granite 4, in the sizes that have neither experts nor Mamba layers.
    "GraniteMoeHybrid": replace(
        _GRANITE,
        gate_up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
        rotates=lambda attention: attention.config.position_embedding_type == "rope",
    ),
    "Olmo2": _OLMO,
    "Olmo3": _OLMO,
    "Exaone4": Family(
        norms=_AFTER._replace(**_OF_HEADS),
        rotates=lambda attention: attention.is_sliding or not attention.sliding_window,
    ),
    "SeedOss": Family(),
}

# By transformers' names.
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROTATIONS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic")
_HEAD_WIDTH_MULTIPLE = 16


def why_not_fused(model: Any) -> str | None:
    """None if a Decoder holds all that this model computes, in sizes that the kernels take. A skeleton will do."""
    config = model.config
    if (family := _family_of(model)) is None:
        return f"it is written for {', '.join(FAMILIES)}, not for {type(model).__name__}"
    if (activation := getattr(config, family.activation)) not in _ACTIVATIONS:
        return f"it has no {activation} activation"
    body = model.model
    if not body.layers:
        return "the model has no layers"
    known = tuple(f"{name}." for name in (*family.linears, *family.norms) if name)
    for name, _ in (each for layer in body.layers for each in layer.named_parameters()):
        if not name.startswith(known):
            return f"it has no place for a layer's {name}"
    for kind in (each.rope_type for each in body.modules() if hasattr(each, "rope_type")):
        if unknown := set(kind.values() if isinstance(kind, dict) else [kind]).difference(_ROTATIONS):
            return f"it has no {min(unknown)} rotary scaling"
    if not (body.layers[0].self_attn.is_causal and getattr(config, "is_causal", True)):
        return "it has no bidirectional attention"
    # transformers 4 does so without a word. The step would then disagree with the prefill, and with the reference.
    if _setting(config, family.attention_cap) and config._attn_implementation == "sdpa":
        return "the model was loaded with sdpa attention, which leaves out its soft cap"
    bits = {_bits(layer.get_submodule(name)) for layer in body.layers for name in family.linears}
    plain = [each for name, each in model.named_parameters() if name.endswith((".weight", ".bias"))]
    one_dtype = all(each.dtype == body.embed_tokens.weight.dtype for each in plain)
    if len(bits) > 1 or None in bits or _bits(model.lm_head) is None or not one_dtype:
        return "it does not read these weights' format"
    head_width = body.layers[0].self_attn.head_dim
    mlp_width = body.layers[0].get_submodule(family.down).in_features
    widths = (config.hidden_size, mlp_width, config.num_attention_heads * head_width)
    if head_width % _HEAD_WIDTH_MULTIPLE or any(width % GROUP for width in widths):
        return f"it needs widths that are multiples of {GROUP}, and heads of a multiple of {_HEAD_WIDTH_MULTIPLE}"
    if not all(each.is_contiguous() for each in plain):
        return "it needs contiguous weights"
    return None


def describe_decoder(model: Any, windows: Sequence[int | None]) -> Decoder:
    """For a model that `why_not_fused` passes."""
    family, config, body = _family_of(model), model.config, model.model
    assert family is not None
    attention, embedding = body.layers[0].self_attn, body.embed_tokens
    sharded = embedding if isinstance(embedding, ShardedEmbedding) else None
    own = sharded.table if sharded else embedding
    # Gemma rounds it to the dtype. Its embedding applies it, or in transformers 4 perhaps its body.
    root = float(torch.tensor(config.hidden_size**0.5, dtype=body.norm.weight.dtype, device="cpu"))
    if isinstance(own, TiedEmbedding):
        table, table_scale = _linear(own.head), own.scale
    else:
        table = Linear(own.weight, None, None, 0, *own.weight.shape)
        table_scale = root if hasattr(own, "embed_scale") else 1
    is_left_to_body = family.scales_embeddings and table_scale == 1
    return Decoder(
        embedding=embedding,
        table=table,
        table_scale=table_scale,
        embedding_scale=root if is_left_to_body else _setting(config, family.embedding_scale, 1),
        layers=[_layer(body, *each, family) for each in zip(range(len(body.layers)), windows, strict=True)],
        norm=body.norm.weight,
        head=_linear(model.lm_head),
        heads=config.num_attention_heads,
        heads_per_kv=attention.num_key_value_groups,
        head_width=attention.head_dim,
        norm_epsilon=config.rms_norm_eps,
        norm_offset=family.norm_offset,
        norms_span_heads=family.norms_span_heads,
        activation=_ACTIVATIONS[getattr(config, family.activation)],
        attention_scale=attention.scaling,
        attention_cap=_setting(config, family.attention_cap),
        query_growth=_query_growth(config.rope_parameters) if family.grows_queries else None,
        residual_scale=_setting(config, family.residual_scale, 1),
        logit_scale=1 / _setting(config, family.logit_divisor, 1),
        logit_cap=_setting(config, family.logit_cap),
        length_dependent=LengthDependentRotary(model),
        sharded=sharded,
    )


def _family_of(model: Any) -> Family | None:
    """A checkpoint's own code may compute anything, whatever it calls its class."""
    kind = type(model)
    is_transformers_own = kind.__module__.startswith("transformers.models.")
    return FAMILIES.get(kind.__name__.removesuffix("ForCausalLM")) if is_transformers_own else None


def _setting(config: Any, name: str | None, otherwise: float | None = None) -> Any:
    return getattr(config, name) if name else otherwise


def _query_growth(rope: dict[str, Any]) -> tuple[float, int]:
    return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]


def _layer(body: Any, number: int, window: int | None, family: Family) -> Layer:
    layer = body.layers[number]
    groups = family.qkv, family.gate_up, (family.output, family.down)
    qkv, gate_up, (output, down) = (tuple(_linear(layer.get_submodule(name)) for name in each) for each in groups)
    norms = (layer.get_submodule(name).weight if name else None for name in family.norms)
    rotary = _rotary(body, number) if family.rotates(layer.self_attn) else None
    return Layer._make((qkv, gate_up, output, down, *norms, rotary, window))


def _rotary(body: Any, number: int) -> Rotary:
    """Gemma 3 and OLMo 3 rotate their sliding layers by other frequencies, which transformers keeps in three ways."""
    kinds = getattr(body.config, "layer_types", None)
    kind = kinds[number] if kinds else ""
    if hasattr(body, "rotary_embs"):
        module = body.rotary_embs[kind]
    elif hasattr(body, "rotary_emb_local") and kind == "sliding_attention":
        module = body.rotary_emb_local
    elif isinstance((module := body.rotary_emb).rope_type, dict):
        return Rotary(module, (kind,), 2 * len(getattr(module, f"{kind}_inv_freq")))
    return Rotary(module, (), 2 * len(module.inv_freq))


def _linear(module: Any) -> Linear:
    if isinstance(module, IntegerLinear):
        return Linear(module.codes, module.scales, module.bias, module.bits, module.out_features, module.in_features)
    return Linear(module.weight, None, module.bias, 0, module.out_features, module.in_features)


def _bits(module: nn.Module) -> int | None:
    """None for a format that the kernels do not read, such as bitsandbytes'."""
    if isinstance(module, IntegerLinear):
        return module.bits
    return 0 if type(module) is nn.Linear and type(module.weight) is nn.Parameter else None
