"""A Decoder's whole decode step as one call into C++ (kernels/step.cpp), on the model's own tensors."""

import ctypes
from ctypes import POINTER, c_float, c_int64, c_void_p
from functools import cached_property, partial
from typing import get_args

import torch

from genbench.core.errors import Unsupported
from genbench.engines.base import AttentionWatch
from genbench.engines.cache import CachedModel, Choice, KVCache
from genbench.engines.check import passes_on_sample
from genbench.engines.decoder import Activation, Decoder, Layer, Linear
from genbench.engines.families import describe_decoder, why_not_fused
from genbench.engines.parts import Parts
from genbench.kernels.cpu import Matrix, address, as_operator, build
from genbench.targets.host import InstructionSet
from genbench.targets.ranks import Ranks

# By the bits, as formats.h names them.
_FORMATS = {0: "Plain", 8: "Int8", 4: "Int4"}
_NORMS = ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm", "query_norm", "key_norm")
_NUMBERS = (
    "norm_epsilon",
    "norm_offset",
    "attention_scale",
    "attention_cap",
    "residual_scale",
    "logit_scale",
    "logit_cap",
)
_AllReduce = ctypes.CFUNCTYPE(None, c_void_p)


class CppBackend:
    """Builds the parts. It keeps what a worker's cases share: one build serves every batch size and length."""

    title = "genbench's fused step"

    def __init__(self, model: CachedModel, instructions: InstructionSet) -> None:
        self._model, self._instructions = model, instructions
        self._has_reported_build = False

    def why_not(self, rows: int) -> str | None:
        """Why it is not meant for this model or batch size. That is no failure, and gets no warning."""
        module, target = self._model.module, self._model.target
        if reason := why_not_fused(module):
            return reason
        if not self._decoder.head.bits and target.outruns_own_kernels(module.dtype, rows):
            return "torch's products use this CPU's matrix units at this batch size"
        return None

    def build(self, prompt: torch.Tensor, new_tokens: int, attention: AttentionWatch) -> Parts:
        kernel = self._kernel
        if isinstance(kernel, str):
            raise Unsupported(kernel)
        model, cache = self._model, self._model.allocate(prompt, new_tokens)
        step = CppStep(kernel, cache, prompt.shape[1])

        def codebook_step(tokens: torch.Tensor, position: int) -> Choice:
            return model.choose(step.from_embeddings(kernel.decoder.embed(tokens[:, None])[:, 0], position))

        parts = Parts.with_eager_prefill(model, cache, prompt, codebook_step if model.streams else step)
        parts.observed["decode_kernel"] = f"{self.title}, for {self._instructions.name}"
        parts.observed["compiled_for_any_batch"] = True
        if not self._has_reported_build:
            parts.compilation, self._has_reported_build = kernel.compilation, True
        return parts

    @cached_property
    def _decoder(self) -> Decoder:
        return describe_decoder(self._model.module, self._model.layout.windows)

    @cached_property
    def _kernel(self) -> "StepKernel | str":
        """Built and checked once. Where that fails, the reason."""
        try:
            with self._model.target.ranks.together():
                kernel = StepKernel(self._decoder, self._instructions)
        except Unsupported as refusal:
            return str(refusal)

        def logits(ids: torch.Tensor, position: int, cache: KVCache) -> torch.Tensor:
            step = CppStep(kernel, cache, position)
            step(ids[:, 0], position)
            return sharded.gather_logits(step.logits) if (sharded := kernel.decoder.sharded) else step.logits

        is_float32 = not self._decoder.head.bits and self._model.module.dtype == torch.float32
        if not passes_on_sample(self._model, logits, is_float32=is_float32):
            return "It gave other logits than transformers. Try --dtype float32 without --quantize."
        return kernel


class _Layer(ctypes.Structure):
    """This and the next two mirror the structs in step.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, c_void_p) for name in _NORMS),
        *((name, c_int64) for name in ("rotary_width", "window")),
    )


class _Model(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(_Layer)),
        ("layer_count", c_int64),
        ("norm", c_void_p),
        *((name, Matrix) for name in ("table", "head")),
        *((name, c_int64) for name in ("activation", "norms_span_heads")),
        *((name, c_float) for name in (*_NUMBERS, "table_scale")),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "capacity", "threads")),
        *((name, POINTER(c_void_p)) for name in ("cache", "rotations")),
        *((name, c_void_p) for name in ("query_scales", "logits", "scratch")),
        ("all_reduce", _AllReduce),
        ("rank", c_int64),
    )


class StepKernel:
    """The library, built for this decoder's formats and heads, and the addresses of its weights."""

    def __init__(self, decoder: Decoder, instructions: InstructionSet) -> None:
        self.decoder = decoder
        self.functions, self.compilation = build(
            "step.cpp",
            instructions,
            decoder.norm.dtype,
            BODY_FORMAT=_FORMATS[decoder.bits],
            HEAD_FORMAT=_FORMATS[decoder.head.bits],
            TABLE_FORMAT=_FORMATS[decoder.table.bits],
            HEAD_WIDTH=decoder.head_width,
            HEADS_PER_KV=decoder.heads_per_kv,
        )
        self.functions.scratch_bytes.argtypes = (POINTER(_Model), POINTER(_Batch))
        self.functions.scratch_bytes.restype = c_int64
        self.functions.step.argtypes = (POINTER(_Model), POINTER(_Batch), c_int64, *[c_void_p] * 4)
        layers = (_Layer * len(decoder.layers))(*(_layer(decoder, each) for each in decoder.layers))
        self.addresses = _Model(
            layers,
            len(layers),
            address(decoder.norm),
            _matrix(decoder.table),
            _matrix(decoder.head),
            get_args(Activation).index(decoder.activation),
            decoder.norms_span_heads,
            *(getattr(decoder, name) or 0 for name in _NUMBERS),
            decoder.table_scale * decoder.embedding_scale,
        )


class CppStep:
    """The kernel on one KV cache, with its working memory."""

    def __init__(self, kernel: StepKernel, cache: KVCache, prompt_tokens: int) -> None:
        self._kernel, self._cache = kernel, cache
        rows, _, capacity, _ = cache[0].shape
        # Those of the last step, for this rank's part of the vocabulary.
        self.logits = torch.zeros(rows, kernel.decoder.head.outputs)
        self._rotations = kernel.decoder.rotations(capacity, prompt_tokens)
        self._query_scales = kernel.decoder.query_scales(capacity)
        self._batch = _Batch(
            rows,
            capacity,
            torch.get_num_threads(),
            (c_void_p * len(cache))(*map(address, cache)),
            (c_void_p * len(self._rotations))(*map(address, self._rotations)),
            address(self._query_scales),
            address(self.logits),
        )
        self._scratch = torch.zeros(kernel.functions.scratch_bytes(kernel.addresses, self._batch), dtype=torch.uint8)
        self._batch.scratch = address(self._scratch)
        # ctypes lets no exception out of a callback.
        self._errors: list[Exception] = []
        if sharded := kernel.decoder.sharded:
            size = rows * kernel.decoder.head.inputs * torch.float32.itemsize
            self._batch.all_reduce = _AllReduce(partial(_all_reduce, sharded.ranks, self._scratch, size, self._errors))
            self._batch.rank = sharded.ranks.rank

    def __call__(self, tokens: torch.Tensor, position: int) -> Choice:
        assert tokens.shape == (self._batch.rows,) and tokens.dtype == torch.long
        if not (sharded := self._kernel.decoder.sharded):
            return self._run(position, tokens.contiguous(), None)
        logits, chosen = self._run(position, None, self._kernel.decoder.embed(tokens).float())
        # Each rank's best is all that the choice needs.
        logits, chosen = sharded.ranks.all_gather(torch.stack([logits.double(), chosen + sharded.first])).unbind(1)
        largest, rank = logits.max(0)
        return largest.float(), chosen.gather(0, rank[None])[0].long()

    def from_embeddings(self, embeddings: torch.Tensor, position: int) -> torch.Tensor:
        """All logits, until the next step overwrites them."""
        assert embeddings.shape == (self._batch.rows, self._kernel.decoder.head.inputs)
        self._run(position, None, embeddings.float().contiguous())
        return self.logits

    def _run(self, position: int, tokens: torch.Tensor | None, embeddings: torch.Tensor | None) -> Choice:
        chosen, logits = torch.empty(self._batch.rows, dtype=torch.long), torch.empty(self._batch.rows)
        pointers = address(tokens), address(embeddings), chosen.data_ptr(), logits.data_ptr()
        with as_operator("decode_step"):
            ran = self._kernel.functions.step(self._kernel.addresses, self._batch, position, *pointers)
        if self._errors:
            raise self._errors[0]
        if not ran:
            raise IndexError(f"position {position} is outside the cache, or a token is outside the vocabulary")
        return logits, chosen


def _all_reduce(ranks: Ranks, scratch: torch.Tensor, size: int, errors: list[Exception], place: int) -> None:
    """Of that many bytes at a place in `scratch`. After one failure, the rest of the step waits for no rank."""
    start = place - scratch.data_ptr()
    try:
        if not errors:
            ranks.all_reduce(scratch[start : start + size].view(torch.float32))
    except Exception as error:
        errors.append(error)


def _matrix(linear: Linear) -> Matrix:
    return Matrix(address(linear.values), address(linear.scales), address(linear.bias), linear.outputs, linear.inputs)


def _layer(decoder: Decoder, layer: Layer) -> _Layer:
    matrices, norms = map(_matrix, decoder.matrices(layer)), (address(getattr(layer, name)) for name in _NORMS)
    return _Layer(*matrices, *norms, layer.rotary.width if layer.rotary else 0, layer.window or 0)
