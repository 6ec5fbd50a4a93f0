"""A decoder as plain data: all that the C++ and Triton steps know of a model. It holds the model's own tensors.

Each layer adds two blocks to the residual stream, rotary attention and then a gated MLP:

    stream += residual_scale * output_norm(block(norm(stream)))

Every norm is an RMS norm, and is left out where its weight is None. A soft cap of c turns x into c * tanh(x / c).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from genbench.models.rotary import LengthDependentRotary
from genbench.models.shards import ShardedEmbedding

Activation = Literal["silu", "gelu_tanh", "gelu"]


class Linear(NamedTuple):
    # Plain weights, or codes as the target's integer layer packs them.
    values: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    # 0 for plain weights.
    bits: int
    outputs: int
    inputs: int

    def split(self, sizes: Sequence[int]) -> list["Linear"]:
        """Views of that many outputs each. Codes are tiled by outputs, so each size must be whole tiles."""

        def view(first: int, end: int) -> Linear:
            def part(tensor: Any) -> Any:
                return tensor[len(tensor) * first // self.outputs : len(tensor) * end // self.outputs]

            scales, bias = (None if each is None else part(each) for each in (self.scales, self.bias))
            return Linear(part(self.values), scales, bias, self.bits, end - first, self.inputs)

        return [view(*edges) for edges in pairwise(accumulate(sizes, initial=0))]


class Rotary(NamedTuple):
    # transformers' own, and what it takes after the positions.
    module: Any
    arguments: tuple[str, ...]
    # It turns this many of a head's first values, pairing their first half with their second.
    width: int


class Layer(NamedTuple):
    # Three matrices and two, or one each where the model has fused them.
    qkv: tuple[Linear, ...]
    gate_up: tuple[Linear, ...]
    output: Linear
    down: Linear
    attention_norm: torch.Tensor | None
    attention_output_norm: torch.Tensor | None
    mlp_norm: torch.Tensor | None
    mlp_output_norm: torch.Tensor | None
    # Before the rotation.
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    rotary: Rotary | None
    # How far back it attends, if not to the start.
    window: int | None


@dataclass(frozen=True)
class Decoder:
    embedding: nn.Module
    # The embedding's tensors: the head's own, where an int8 head is tied to it.
    table: Linear
    # What the embedding itself multiplies its table by, and what the model then multiplies the embedding by.
    table_scale: float
    embedding_scale: float
    layers: list[Layer]
    norm: torch.Tensor
    head: Linear
    heads: int
    heads_per_kv: int
    head_width: int
    norm_epsilon: float
    # Added to the weights of every norm.
    norm_offset: float
    # Whether the query's and the key's norm each take all heads as one vector, and not one head at a time.
    norms_span_heads: bool
    activation: Activation
    attention_scale: float
    attention_cap: float | None
    # The queries at position p are multiplied by 1 + the first * log(1 + p // the second).
    query_growth: tuple[float, int] | None
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    length_dependent: LengthDependentRotary
    # Set on a tensor-parallel rank. The heads, the MLP and the vocabulary are then its own part, and the results of
    # `output` and `down` are to be summed over the ranks.
    sharded: ShardedEmbedding | None = None

    @property
    def bits(self) -> int:
        """Of the layers' matrices."""
        return self.layers[0].down.bits

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """The residual stream before the first layer."""
        embeddings: torch.Tensor = self.embedding(ids)
        return embeddings if self.embedding_scale == 1 else embeddings * self.embedding_scale

    def matrices(self, layer: Layer) -> list[Linear]:
        """Query, key, value, output, gate, up and down, whether or not the model has fused some."""
        queries, keys = self.heads * self.head_width, self.heads // self.heads_per_kv * self.head_width
        qkv = layer.qkv if len(layer.qkv) > 1 else layer.qkv[0].split([queries, keys, keys])
        gate_up = layer.gate_up if len(layer.gate_up) > 1 else layer.gate_up[0].split([layer.down.inputs] * 2)
        return [*qkv, layer.output, *gate_up, layer.down]

    def rotations(self, capacity: int, prompt_tokens: int) -> list[torch.Tensor | None]:
        """For each layer that rotates: each position's cosines and then its sines, in float32.

        Where the frequencies change at some length, they are the prompt's. No case with a static cache crosses it.
        """
        positions, switch = torch.arange(capacity, device=self.norm.device)[None], self.length_dependent.switch
        if switch and prompt_tokens <= switch:
            positions = positions.clamp(max=switch - 1)
        self.length_dependent.rewind()

        def table(rotary: Rotary) -> torch.Tensor:
            both = rotary.module(positions.float(), positions, *rotary.arguments)
            return torch.cat([each[0].chunk(2, -1)[0] for each in both], -1)

        tables = {each: table(each) for each in {layer.rotary for layer in self.layers} if each}
        return [tables[layer.rotary] if layer.rotary else None for layer in self.layers]

    def query_scales(self, capacity: int) -> torch.Tensor | None:
        """`query_growth` at each position, in float32."""
        if not self.query_growth:
            return None
        rate, period = self.query_growth
        return 1 + rate * (torch.arange(capacity, device=self.norm.device) // period).float().log1p()
