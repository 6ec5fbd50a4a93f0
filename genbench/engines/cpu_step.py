"""A Decoder's decode step or prefill as calls into C++ (kernels/step.cpp), on the model's own tensors."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_float, c_int64, c_void_p
from enum import IntEnum
from functools import partial
from typing import Any, get_args

import torch

from genbench.engines.cache import Choice, KVCache
from genbench.engines.decoder import Activation, Decoder, Layer, Linear
from genbench.engines.parts import Chunk
from genbench.kernels.cpu import Matrix, Threads, address, as_operator, build, fresh_pages, pinned_threads
from genbench.targets.host import InstructionSet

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
# Tokens in one pass. Fewer would read the weights more often, and more would only take memory.
_PASS_TOKENS = 768
_AllReduce = ctypes.CFUNCTYPE(None, c_void_p, c_int64)
_Library = ctypes.CFUNCTYPE(None, *[c_void_p] * 3, *[c_int64] * 3)


class Method(IntEnum):
    """Of multiplying by the weights, as in matmul.h."""

    STREAMED = 0
    BLOCKED = 1
    LIBRARY = 2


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
        *((name, c_int64) for name in ("sequences", "tokens", "first_sequence", "capacity")),
        ("threads", Threads),
        ("method", c_int64),
        ("library", _Library),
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


def largest_pass(whole: Chunk) -> Chunk:
    """The part of a prompt that one call takes. The parts are about equal."""

    def even(count: int, most: int) -> int:
        return -(-count // -(-count // most))

    tokens = even(whole.tokens, _PASS_TOKENS)
    return Chunk(even(whole.rows, _PASS_TOKENS // tokens), tokens)


class CppStep:
    """The kernel on one KV cache, with its working memory."""

    def __init__(self, kernel: StepKernel, cache: KVCache, prompt_tokens: int) -> None:
        self._kernel, self._cache, decoder = kernel, cache, kernel.decoder
        self._rows, _, capacity, _ = cache[0].shape
        self.prefill_method, self.decode_method = Method.BLOCKED, Method.STREAMED
        # Those of each row's last token, for this rank's part of the vocabulary.
        self.logits = torch.zeros(self._rows, decoder.head.outputs)
        self._rotations = decoder.rotations(capacity, prompt_tokens)
        self._query_scales = decoder.query_scales(capacity)
        self._scratch = torch.empty(0, dtype=torch.uint8)
        # ctypes lets no exception out of a callback.
        self._errors: list[Exception] = []
        self._batch = _Batch(
            capacity=capacity,
            threads=pinned_threads(),
            library=_Library(partial(_guarded, self._errors, partial(_multiply, decoder))),
            cache=(c_void_p * len(cache))(*map(address, cache)),
            rotations=(c_void_p * len(self._rotations))(*map(address, self._rotations)),
            query_scales=address(self._query_scales),
        )
        if sharded := decoder.sharded:
            ranks = sharded.ranks
            self._batch.rank = ranks.rank
            self._batch.all_reduce = _AllReduce(
                partial(_guarded, self._errors, lambda at, count: ranks.all_reduce(_at(at, torch.float32, count)))
            )

    def __call__(self, tokens: torch.Tensor, position: int) -> Choice:
        """A codebook model's tokens are [rows, streams]. Its choice is for the caller to make from `logits`."""
        assert len(tokens) == self._rows and tokens.dtype == torch.long
        with as_operator("decode_step"):
            return self._across_ranks(*self._run(tokens[:, None], position, self.decode_method))

    def prefill(self, prompt: torch.Tensor) -> Choice:
        assert len(prompt) == self._rows and prompt.dtype == torch.long
        (rows, tokens), length, choices = largest_pass(Chunk(*prompt.shape)), prompt.shape[1], []
        with as_operator("prefill"):
            for first in range(0, self._rows, rows):
                for start in range(0, length, tokens):
                    ids = prompt[first : first + rows, start : start + tokens]
                    choice = self._run(ids, start, self.prefill_method, first, chooses=start + tokens >= length)
                choices.append(choice)
            return self._across_ranks(*map(torch.cat, zip(*choices, strict=True)))

    def trial(self, chunk: Chunk, layers: int, method: Method) -> Callable[[], object]:
        """The first layers alone, with no other rank. It overwrites the start of the cache."""
        model = _Model.from_buffer_copy(self._kernel.addresses)
        model.layer_count = layers
        inputs = torch.randn(*chunk, self._kernel.decoder.head.inputs, generator=torch.Generator().manual_seed(0))

        def run() -> None:
            self._shape(chunk, method)
            alone = _Batch.from_buffer_copy(self._batch)
            alone.all_reduce, alone.logits, alone.first_sequence = _AllReduce(), None, 0
            self._call(model, alone, 0, None, address(inputs), None, None)

        return run

    def drop_scratch(self) -> None:
        """The next call takes what it needs, and no more."""
        self._scratch, self._batch.sequences = torch.empty(0, dtype=torch.uint8), 0

    def _run(
        self, ids: torch.Tensor, position: int, method: Method, first_row: int = 0, *, chooses: bool = True
    ) -> Choice:
        decoder, batch, rows = self._kernel.decoder, self._batch, len(ids)
        self._shape(Chunk(rows, ids.shape[1]), method)
        batch.first_sequence = first_row
        batch.logits = self.logits.data_ptr() + first_row * decoder.head.outputs * 4 if chooses else None
        looks_up = ids.dim() == 2 and not decoder.sharded
        given = (ids if looks_up else decoder.embed(ids).float()).contiguous()
        inputs = (given.data_ptr(), None) if looks_up else (None, given.data_ptr())
        chosen, logits = torch.empty(rows, dtype=torch.long), torch.empty(rows)
        self._call(self._kernel.addresses, batch, position, *inputs, chosen.data_ptr(), logits.data_ptr())
        return logits, chosen

    def _shape(self, chunk: Chunk, method: Method) -> None:
        batch = self._batch
        if (batch.sequences, batch.tokens, batch.method) == (*chunk, method):
            return
        wanted = _Batch.from_buffer_copy(batch)
        (wanted.sequences, wanted.tokens), wanted.method = chunk, method
        if (size := self._kernel.functions.scratch_bytes(self._kernel.addresses, wanted)) > len(self._scratch):
            self._scratch = fresh_pages(size)
        (batch.sequences, batch.tokens), batch.method, batch.scratch = chunk, method, address(self._scratch)

    def _call(self, model: _Model, batch: _Batch, position: int, *pointers: int | None) -> None:
        ran = self._kernel.functions.step(model, batch, position, *pointers)
        if self._errors:
            raise self._errors.pop()
        if not ran:
            raise IndexError(f"position {position} is outside the cache, or a token is outside the vocabulary")

    def _across_ranks(self, logits: torch.Tensor, chosen: torch.Tensor) -> Choice:
        if not (sharded := self._kernel.decoder.sharded):
            return logits, chosen
        # Each rank's best is all that the choice needs.
        logits, chosen = sharded.ranks.all_gather(torch.stack([logits.double(), chosen + sharded.first])).unbind(1)
        largest, rank = logits.max(0)
        return largest.float(), chosen.gather(0, rank[None])[0].long()


def _guarded(errors: list[Exception], callback: Callable[..., object], *arguments: Any) -> None:
    """After one failure, the rest of the pass waits for no rank."""
    try:
        if not errors:
            callback(*arguments)
    except Exception as error:
        errors.append(error)


def _multiply(decoder: Decoder, out: int, x: int, weights: int, rows: int, outputs: int, inputs: int) -> None:
    """matmul.h's Library."""
    is_restored = decoder.bits and weights != decoder.head.values.data_ptr()
    dtype = torch.bfloat16 if is_restored else decoder.norm.dtype
    matrix = _at(weights, dtype, inputs, outputs) if is_restored else _at(weights, dtype, outputs, inputs).T
    torch.mm(_at(x, dtype, rows, inputs), matrix, out=_at(out, dtype, rows, outputs))


def _at(place: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(place)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _matrix(linear: Linear) -> Matrix:
    return Matrix(address(linear.values), address(linear.scales), address(linear.bias), linear.outputs, linear.inputs)


def _layer(decoder: Decoder, layer: Layer) -> _Layer:
    matrices, norms = map(_matrix, decoder.matrices(layer)), (address(getattr(layer, name)) for name in _NORMS)
    return _Layer(*matrices, *norms, layer.rotary.width if layer.rotary else 0, layer.window or 0)
