"""Calling the decode step in kernels/step.cpp on a transformers model's own tensors."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import nn

from genbench.kernels.library import Matrix, address, build
from genbench.models.integer_layers import DynamicLinear, IntegerLinear, TiedEmbedding
from genbench.models.packing import GROUP
from genbench.profiling.labels import as_operator
from genbench.targets.instructions import InstructionSet

# Whose layers are all: RMS norm, rotary attention, RMS norm, gated MLP.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
# The others change their frequencies with the length.
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
_HEAD_STEP = 16


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, Matrix) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        ("window", c_int64),
    )


class _Model(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(_Layer)),
        ("layer_count", c_int64),
        ("norm", c_void_p),
        *((name, Matrix) for name in ("table", "head")),
        *((name, c_float) for name in ("epsilon", "attention_scale")),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "capacity", "threads")),
        ("cache", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("rotations", "logits", "scratch")),
    )


def why_no_step(model: Any) -> str | None:
    """None if the kernel computes just what this model does."""
    kind, config = type(model), model.config
    if not (
        kind.__module__.startswith("transformers.models.") and kind.__name__.removesuffix("ForCausalLM") in _FAMILIES
    ):
        return f"it is written for {', '.join(_FAMILIES)}, not for {kind.__name__}"
    if config.hidden_act != "silu":
        return f"it has no {config.hidden_act} activation"
    if (rotation := model.model.rotary_emb.rope_type) not in _FIXED_ROTATIONS:
        return f"it has no {rotation} rotary scaling"
    if not model.model.layers:
        return "the model has no layers"
    formats = {_format_of(each) for layer in model.model.layers for each in _linears(layer)}
    dtype = model.get_input_embeddings().weight.dtype
    held = [each for module in model.modules() for each in _unquantized(module)]
    if len(formats) > 1 or None in (*formats, _format_of(model.lm_head)) or any(each.dtype != dtype for each in held):
        return "it does not read these weights' format"
    head_width = model.model.layers[0].self_attn.head_dim
    widths = (config.hidden_size, config.intermediate_size, config.num_attention_heads * head_width)
    if head_width % _HEAD_STEP or any(width % GROUP for width in widths):
        return f"it needs widths that are multiples of {GROUP}, and heads of a multiple of {_HEAD_STEP}"
    if 2 * len(model.model.rotary_emb.inv_freq) != head_width or not all(each.is_contiguous() for each in held):
        return "it needs whole rotary heads, and contiguous weights"
    return None


class StepKernel:
    """For a model that `why_no_step` passes. It copies no weights."""

    def __init__(self, model: Any, windows: Sequence[int | None], instructions: InstructionSet) -> None:
        self.model, body = model, model.model
        attention, table = body.layers[0].self_attn, body.embed_tokens
        tied = isinstance(table, TiedEmbedding)
        self.functions, self.compilation = build(
            "step.cpp",
            instructions,
            body.norm.weight.dtype,
            BODY_FORMAT=_format_of(attention.q_proj),
            HEAD_FORMAT=_format_of(model.lm_head),
            TABLE_FORMAT=_format_of(table.head) if tied else "Plain",
            HEAD_WIDTH=attention.head_dim,
            HEADS_PER_KV=attention.num_key_value_groups,
        )
        self.functions.scratch_bytes.argtypes = (POINTER(_Model), POINTER(_Batch))
        self.functions.scratch_bytes.restype = c_int64
        self.functions.step.argtypes = (POINTER(_Model), POINTER(_Batch), c_int64, *[c_void_p] * 4)
        layers = (_Layer * len(windows))(*(_layer(*pair) for pair in zip(body.layers, windows, strict=True)))
        self.addresses = _Model(
            layers,
            len(layers),
            address(body.norm.weight),
            _matrix(table.head) if tied else Matrix(address(table.weight), None, None, *table.weight.shape),
            _matrix(model.lm_head),
            body.norm.variance_epsilon,
            attention.scaling,
        )


class Decoder:
    """The kernel on one KV cache, with its working memory."""

    def __init__(self, kernel: StepKernel, cache: Sequence[torch.Tensor]) -> None:
        self._kernel, self._cache = kernel, cache
        rows, _, capacity, head_width = cache[0].shape
        # Those of the last step.
        self.logits = torch.zeros(rows, kernel.model.lm_head.out_features)
        rotations = kernel.model.model.rotary_emb(self.logits, torch.arange(capacity)[None])
        self._rotations = torch.cat([each[0, :, : head_width // 2] for each in rotations], -1).contiguous()
        self._batch = _Batch(
            rows,
            capacity,
            torch.get_num_threads(),
            (c_void_p * len(cache))(*map(address, cache)),
            *map(address, (self._rotations, self.logits)),
        )
        self._scratch = torch.zeros(kernel.functions.scratch_bytes(kernel.addresses, self._batch), dtype=torch.uint8)
        self._batch.scratch = address(self._scratch)

    def step(self, tokens: torch.Tensor, position: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's largest logit, and its token."""
        assert tokens.shape == (self._batch.rows,) and tokens.dtype == torch.long
        return self._run(position, tokens.contiguous(), None)

    def step_from(self, embeddings: torch.Tensor, position: int) -> torch.Tensor:
        """All logits, until the next step overwrites them."""
        assert embeddings.shape == (self._batch.rows, self._kernel.addresses.head.inputs)
        self._run(position, None, embeddings.float().contiguous())
        return self.logits

    def _run(
        self, position: int, tokens: torch.Tensor | None, embeddings: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, logits = torch.empty(self._batch.rows, dtype=torch.long), torch.empty(self._batch.rows)
        pointers = position, address(tokens), address(embeddings), chosen.data_ptr(), logits.data_ptr()
        with as_operator("decode_step"):
            ran = self._kernel.functions.step(self._kernel.addresses, self._batch, *pointers)
        if not ran:
            raise IndexError(f"position {position} is outside the cache, or a token is outside the vocabulary")
        return logits, chosen


def _linears(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    return [*(getattr(attention, f"{name}_proj") for name in "qkvo"), mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _unquantized(module: nn.Module) -> list[nn.Parameter]:
    return [each for name, each in module.named_parameters(recurse=False) if name in ("weight", "bias")]


def _format_of(linear: Any) -> str | None:
    if isinstance(linear, IntegerLinear):
        return f"Int{linear.bits}"
    return "Plain" if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter else None


def _matrix(linear: Any) -> Matrix:
    tensors = (linear.codes, linear.scales) if isinstance(linear, DynamicLinear) else (linear.weight, None)
    return Matrix(*map(address, (*tensors, linear.bias)), linear.out_features, linear.in_features)


def _layer(layer: Any, window: int | None) -> _Layer:
    of_heads = (getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm"))
    norms = (layer.input_layernorm, layer.post_attention_layernorm, *of_heads)
    return _Layer(*map(_matrix, _linears(layer)), *(norm and address(norm.weight) for norm in norms), window or 0)
