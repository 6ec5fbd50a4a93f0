"""The tuned step on a model whose weights hold nothing, with each of the autotuner's candidates in turn."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from genbench.core.shapes import NAMED_SHAPES, Shape
from genbench.engines.decoder import Linear
from genbench.engines.families import describe_decoder
from genbench.engines.gpu import TritonDecoder
from genbench.kernels.gpu_attention import attention_kernels
from genbench.kernels.gpu_fp8 import FP8
from genbench.kernels.gpu_matmul import library_matmul, matmul_kernels

SHAPES = {"8B": NAMED_SHAPES["llama-3.1-8b"], "70B": NAMED_SHAPES["llama-3.3-70b"]}
# Between them, these have every feature that a Llama lacks.
OTHER_SHAPES = {
    "gemma-2-9b": Shape(42, 16, 8, 3584, 14336, 256_000, 8192, family="gemma2", head_width=256),
    "gemma-3-1b": Shape(26, 4, 1, 1152, 6912, 262_144, 32768, family="gemma3_text", head_width=256),
    "phi-3-mini": Shape(32, 32, 32, 3072, 8192, 32_064, 4096, family="phi3"),
    "phi-4-mini": Shape(32, 24, 8, 3072, 8192, 200_064, 4096, family="phi3", extra={"partial_rotary_factor": 0.75}),
    "olmo-2-7b": Shape(32, 32, 32, 4096, 11008, 100_352, 4096, family="olmo2"),
}
FORMATS = ("none", "int8", "int4", "fp8")


def empty_decoder(shape, quantize, dtype, device, *, shards=1, multiprocessors=132, window=None):
    """One layer of the shape, as one of `shards` ranks holds it. All layers launch the same kernels."""
    shares = {name: getattr(shape, name) // shards for name in ("heads", "kv_heads", "mlp_width", "vocabulary")}
    settings = replace(shape, layers=1, **shares).config()
    config = AutoConfig.for_model(**{"head_dim": shape.width // shape.heads} | settings)
    with torch.device(device):
        weights = describe_decoder(
            AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False), [window]
        )
        (layer,) = weights.layers
        groups = layer.qkv, layer.gate_up, (layer.output, layer.down)
        qkv, gate_up, (output, down) = ([_in_format(each, quantize) for each in group] for group in groups)
        layer = layer._replace(qkv=qkv, gate_up=gate_up, output=output, down=down)
        head = _in_format(weights.head, "int8" if quantize.startswith("int") else "none")
    return TritonDecoder(replace(weights, layers=[layer], head=head), multiprocessors)


def _in_format(linear, quantize):
    if quantize == "none":
        return linear
    outputs, inputs = linear.outputs, linear.inputs
    if quantize == "int4":
        codes = torch.zeros(outputs, inputs // 32, 16, dtype=torch.uint8)
        return Linear(codes, torch.zeros(outputs, inputs // 32, 2, dtype=torch.float16), None, 4, outputs, inputs)
    codes = torch.zeros(outputs, inputs, dtype=FP8 if quantize == "fp8" else torch.int8)
    return Linear(codes, torch.zeros(outputs), None, 8, outputs, inputs)


def candidates(decoder, rows, length):
    """The matmuls by projection, and the attention kernels."""
    weights, processors = decoder.weights, decoder._multiprocessors
    matmuls = {
        name: matmul_kernels(rows, len(first.values), first.inputs, first.bits, processors)
        for name, (first,) in decoder._matrices.items()
    }
    return matmuls, attention_kernels(
        rows * weights.heads // weights.heads_per_kv, weights.head_width, length, processors
    )


def step_inputs(decoder, rows, length, capacity):
    """The token, its position, the cache and the position tables of a step that attends over `length` positions."""
    weights, like = decoder.weights, decoder.weights.norm
    cache = [like.new_zeros(rows, weights.heads // weights.heads_per_kv, capacity, weights.head_width) for _ in "kv"]
    ids, position = like.new_zeros(rows, 1, dtype=torch.long), like.new_full((1,), length - 1, dtype=torch.long)
    return ids, position, cache, decoder.position_tables(capacity, 1)


def prefill(decoder, rows, tokens):
    _, start, cache, tables = step_inputs(decoder, rows, 1, tokens + 64)
    matmuls = dict.fromkeys(decoder._matrices, library_matmul)
    return decoder.logits(start.new_zeros(rows, tokens), start, cache, tables, matmuls, None)


def every_step(decoder, rows, length):
    """The logits of as many steps as it takes for every candidate to run."""
    matmuls, attentions = candidates(decoder, rows, length)
    inputs = step_inputs(decoder, rows, length, length + 64)
    for turn in range(max(map(len, (attentions, *matmuls.values())))):
        chosen = {name: list(kernels.values())[turn % len(kernels)] for name, kernels in matmuls.items()}
        yield decoder.logits(*inputs, chosen, list(attentions.values())[turn % len(attentions)])
