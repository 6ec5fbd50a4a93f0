"""A Llama's forward pass on genbench's Triton kernels, over a transformers model's own tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from genbench.engines.race import Races
from genbench.engines.static_cache import Buffers
from genbench.kernels.gpu_attention import Attention, attention_kernels, plain_attention
from genbench.kernels.gpu_layers import add_and_norm, gate, rotate_and_cache
from genbench.kernels.gpu_products import Matrix, Product, product_kernels
from genbench.models import packing
from genbench.models.integer_layers import WeightOnlyLinear

# Outputs that the reference restores at a time, in float32.
_REFERENCE_BLOCK = 4096


class Kernels(NamedTuple):
    """Those that won for one number of rows."""

    qkv: Product
    output: Product
    gate_up: Product
    down: Product
    head: Product


class TunedStep:
    """For a model that `why_no_step` passes. Merged matrices take the place of their parts, so none is kept twice."""

    def __init__(self, model: Any, windows: Sequence[int | None], multiprocessors: int) -> None:
        self._model, self._layers, self.windows = model, model.model.layers, windows
        self._multiprocessors = multiprocessors
        self._epsilon, self._scale = model.model.norm.variance_epsilon, self._layers[0].self_attn.scaling
        attentions, mlps = [each.self_attn for each in self._layers], [each.mlp for each in self._layers]
        self._linears: dict[str, list[tuple[Any, ...]]] = {
            "qkv": [(each.q_proj, each.k_proj, each.v_proj) for each in attentions],
            "output": [(each.o_proj,) for each in attentions],
            "gate_up": [(each.gate_proj, each.up_proj) for each in mlps],
            "down": [(each.down_proj,) for each in mlps],
            "head": [(model.lm_head,)],
        }
        self._matrices = {name: [_merged(each) for each in layers] for name, layers in self._linears.items()}

    def rotations(self, capacity: int) -> torch.Tensor:
        """For each position, its cosines and then its sines."""
        positions = torch.arange(capacity, device=self._model.device)[None]
        both = self._model.model.rotary_emb(positions.float(), positions)
        return torch.cat([each[0].chunk(2, -1)[0] for each in both], -1)

    def race_products(self, races: Races, rows: int, tokens: int) -> Kernels:
        return Kernels(*(self._race(races, name, rows * (1 if name == "head" else tokens)) for name in Kernels._fields))

    def race_attention(self, races: Races, buffers: Buffers, position: int) -> Attention:
        """It overwrites the cache."""
        rows, kv_heads, capacity, width = buffers[0].shape
        heads, window = self._model.config.num_attention_heads, self.windows[0] or capacity
        queries, at = self._random(rows, 1, heads, width), torch.full((1,), position, device=self._model.device)
        for buffer in buffers:
            buffer.normal_()
        kernels = attention_kernels(rows * kv_heads, min(position + 1, window), self._multiprocessors)

        def attend(kernel: Attention, layer: int) -> torch.Tensor:
            keys, values = buffers[2 * layer : 2 * layer + 2]
            return kernel(queries, keys, values, at, self.windows[layer] or capacity, self._scale)

        expected = torch.cat(
            [
                plain_attention(query.float(), keys.float(), values.float(), at, window, self._scale)
                for query, keys, values in zip(*(each.split(8) for each in (queries, *buffers[:2])), strict=True)
            ]
        )
        race = f"attention, {rows} x {heads} heads of {width} over {kv_heads} x {position + 1} keys"
        entrants = {name: partial(attend, kernel) for name, kernel in kernels.items()}
        return kernels[races.winner(race, entrants, len(self._layers), expected)]

    def logits(
        self,
        ids: torch.Tensor,
        start: torch.Tensor,
        buffers: Buffers,
        rotations: torch.Tensor,
        kernels: Kernels,
        attention: Attention | None,
    ) -> torch.Tensor:
        """Of the last position. With no `attention`, `ids` are whole prompts that no window cuts."""
        rows, tokens = ids.shape[:2]
        state, change = self._model.get_input_embeddings()(ids).flatten(0, 1), None
        for number, layer in enumerate(self._layers):
            keys, values = buffers[2 * number : 2 * number + 2]
            qkv, output, gate_up, down = (self._matrices[name][number] for name in Kernels._fields[:4])
            norms = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
            merged = kernels.qkv(add_and_norm(state, change, layer.input_layernorm.weight, self._epsilon), qkv)
            gains = norms[0] and norms[0].weight, norms[1] and norms[1].weight
            queries = rotate_and_cache(merged, keys, values, rotations, start, gains, self._epsilon)
            if attention:
                mixed = attention(queries, keys, values, start, self.windows[number] or keys.shape[2], self._scale)
            else:
                mixed = self._attend_causally(queries, keys[:, :, :tokens], values[:, :, :tokens])
            change = kernels.output(mixed.reshape(rows * tokens, -1), output)
            normed = add_and_norm(state, change, layer.post_attention_layernorm.weight, self._epsilon)
            change = kernels.down(gate(kernels.gate_up(normed, gate_up), state.dtype), down)
        assert change is not None
        last = slice(tokens - 1, None, tokens)
        state, change = state[last].contiguous(), change[:, last].contiguous()
        normed = add_and_norm(state, change, self._model.model.norm.weight, self._epsilon)
        logits = kernels.head(normed, self._matrices["head"][0])
        return logits[0] if len(logits) == 1 else logits.sum(0)

    def _attend_causally(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        queries = queries.transpose(1, 2)
        # Of the fused kernels only flash attention shares KV heads, and it has no float32.
        if queries.dtype == torch.float32:
            keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        shared = keys.shape[1] != queries.shape[1]
        mixed = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=self._scale, enable_gqa=shared
        )
        return mixed.transpose(1, 2)

    def _race(self, races: Races, name: str, rows: int) -> Product:
        matrices, parts = self._matrices[name], self._linears[name][0]
        outputs, inputs, bits = len(matrices[0].values), parts[0].in_features, matrices[0].bits
        kernels = product_kernels(rows, outputs, inputs, bits, self._multiprocessors)
        if len(kernels) == 1:
            return next(iter(kernels.values()))
        x, state = self._random(rows, inputs), self._random(rows, self._model.config.hidden_size)

        def multiply(kernel: Product, layer: int) -> torch.Tensor:
            product = kernel(x, matrices[layer])
            # More splits are more work for the kernel that reads them. The gate stands in for the rotation.
            if name in ("output", "down"):
                add_and_norm(state, product, self._model.model.norm.weight, self._epsilon)
            elif name != "head":
                gate(product, x.dtype)
            return product

        race = f"{name}, {rows} x {inputs} to {outputs}{f' in int{bits}' if bits else ''}"
        entrants = {label: partial(multiply, kernel) for label, kernel in kernels.items()}
        expected = torch.cat([_in_float32(x, each) for each in parts], -1)
        return kernels[races.winner(race, entrants, len(matrices), expected)]

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._model.dtype, device=self._model.device)


def _in_float32(x: torch.Tensor, linear: Any) -> torch.Tensor:
    """The layer's product by torch alone."""
    if isinstance(linear, WeightOnlyLinear):
        rounded = map(packing.Rounded, linear.codes.split(_REFERENCE_BLOCK), linear.scales.split(_REFERENCE_BLOCK))
        blocks = map(packing.RESTORERS[linear.bits], rounded)
    else:
        blocks = map(torch.Tensor.float, linear.weight.split(_REFERENCE_BLOCK))
    product = torch.cat([x.float() @ block.T for block in blocks], -1)
    return product if linear.bias is None else product + linear.bias


def _merged(linears: Sequence[Any]) -> Matrix:
    def joined(name: str) -> torch.Tensor | None:
        parts = [getattr(each, name) for each in linears]
        if len(parts) == 1 or parts[0] is None:
            return parts[0]  # type: ignore[no-any-return]
        whole = torch.cat(parts)
        for part, view in zip(parts, whole.split([len(each) for each in parts]), strict=True):
            part.data = view
        return whole

    quantized = isinstance(linears[0], WeightOnlyLinear)
    values = joined("codes" if quantized else "weight")
    assert values is not None
    return Matrix(values, joined("scales") if quantized else None, joined("bias"), linears[0].bits if quantized else 0)
