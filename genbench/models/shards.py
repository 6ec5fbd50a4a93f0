"""Tensor parallelism, as a pass over a model whose weights are not in memory yet.

Each rank keeps some of the attention heads, some of the MLP's width and some of the vocabulary. The layers that read
those parts give partial sums, so a decoder layer takes two all-reduces. The embedding takes one more, and the logits
are gathered.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import pad

from genbench.core.errors import Unsupported
from genbench.models.architecture import SHARDED_FAMILIES
from genbench.models.info import Library, ModelInfo, library_of
from genbench.models.integer import ALL, GROUP
from genbench.models.quantizer import Quantizer
from genbench.targets.ranks import Ranks

# Each may hold a whole matrix on the host.
_MOST_THREADS = 8


class _Cut(NamedTuple):
    """What a rank keeps of the layer `name` of `owner`."""

    owner: nn.Module
    name: str
    outputs: slice = ALL
    inputs: slice = ALL


class ShardedEmbedding(nn.Module):
    """`table` holds the entries from `first` on. Each token's entry comes from the rank that has it."""

    def __init__(self, table: Any, vocabulary: int, ranks: Ranks) -> None:
        super().__init__()
        self.table, self.vocabulary, self.ranks = table, vocabulary, ranks
        self.first = _vocabulary_part(vocabulary, ranks).start

    @property
    def weight(self) -> Any:
        return self.table.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        own = (ids - self.first).clamp(0, self.table.num_embeddings - 1)
        return self.ranks.all_reduce(torch.where((own + self.first == ids)[..., None], self.table(own), 0))

    def gather_logits(self, own: torch.Tensor) -> torch.Tensor:
        """Those of the whole vocabulary, which the head shares out as this does."""
        width = -(-self.vocabulary // self.ranks.size)
        gathered = self.ranks.all_gather(pad(own, (0, width - own.shape[-1])))
        return gathered.movedim(0, -2).flatten(-2)[..., : self.vocabulary]


def rank_counts(skeleton: Any) -> list[int]:
    """The numbers of ranks that the model splits over. With more ranks than KV heads, several hold each."""
    config = skeleton.config
    if config.model_type not in SHARDED_FAMILIES or not type(skeleton).__module__.startswith("transformers.models."):
        return [1]
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    most = min(heads, config.intermediate_size // GROUP, int(config.vocab_size**0.5))
    return [1, *(n for n in range(2, most + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0))]


def usable_counts(model: ModelInfo, quantization: str) -> list[int]:
    return model.rank_counts if _splits(quantization) else [1]


def check_supported(model: ModelInfo, quantization: str, count: int) -> None:
    if count in usable_counts(model, quantization):
        return
    if not _splits(quantization):
        raise Unsupported(f"{quantization} weights cannot be sharded. Use plain weights, int8, int4 or fp8.")
    if len(model.rank_counts) == 1:
        raise Unsupported(
            f"this model cannot be sharded; only {', '.join(SHARDED_FAMILIES)} can. Drop --tensor-parallel."
        )
    counts = ", ".join(map(str, model.rank_counts))
    raise Unsupported(f"the model's heads do not split over {count} ranks. Use a --tensor-parallel of: {counts}.")


def _splits(quantization: str) -> bool:
    return quantization == "none" or library_of(quantization) is Library.GENBENCH


def take_shard(
    model: Any, read: Callable[[Any, slice], torch.Tensor], quantizer: Quantizer, skeleton: Callable[[], Any]
) -> None:
    """Leave this rank's part of the model on its device. `read` gives some rows of a matrix, on the host."""
    ranks, config, body = quantizer.target.ranks, model.config, model.model
    head_width, head, table = body.layers[0].self_attn.head_dim, model.lm_head, body.embed_tokens
    # Quantizing a layer takes several times its size for a moment.
    quantizing = Lock()

    def keep(cut: _Cut) -> None:
        layer = cut.owner.get_submodule(cut.name)
        assert isinstance(layer, nn.Linear)
        weight, is_partial = read(layer.weight, cut.outputs), cut.inputs != ALL
        if layer.bias is not None:
            # The sum of the ranks' results must hold it once.
            layer.bias = _frozen(layer.bias[cut.outputs] * (0 if is_partial and ranks.rank else 1))
        with quantizing:
            shard = quantizer.shard_layer(layer, weight, cut.inputs)
        if is_partial:
            shard.register_forward_hook(lambda _, __, output: ranks.all_reduce(output))
        setattr(cut.owner, cut.name, shard)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        list(pool.map(keep, (cut for layer in body.layers for cut in _cuts(layer, config, ranks))))
    entries, is_tied = _vocabulary_part(config.vocab_size, ranks), head.weight is table.weight
    table.weight = _frozen(read(table.weight, entries))
    head.weight = table.weight if is_tied else _frozen(read(head.weight, entries))
    table.num_embeddings, table.padding_idx, head.out_features = len(table.weight), None, len(head.weight)
    quantizer.move_to_device(model, skeleton)
    body.embed_tokens = embedding = ShardedEmbedding(body.embed_tokens, config.vocab_size, ranks)
    # A tied table reads the head's codes, and does not call it.
    model.lm_head.register_forward_hook(lambda _, __, logits: embedding.gather_logits(logits))

    # The engines, and the counts of bytes and FLOPs, go by these.
    config.head_dim = head_width
    config.kv_head_copies = max(1, ranks.size // config.num_key_value_heads)
    config.num_attention_heads //= ranks.size
    config.num_key_value_heads = max(1, config.num_key_value_heads // ranks.size)
    for layer in body.layers:
        layer.self_attn.k_proj.copies = layer.self_attn.v_proj.copies = config.kv_head_copies
        layer.self_attn.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
    quantizer.target.release_freed_memory()


def _cuts(layer: Any, config: Any, ranks: Ranks) -> Iterator[_Cut]:
    attention, mlp, width = layer.self_attn, layer.mlp, layer.self_attn.head_dim
    queries = _part(config.num_attention_heads, width, ranks)
    keys = _part(config.num_key_value_heads, width, ranks)
    # In whole int4 groups, so that the weights are rounded as they are on one device.
    inner = _part(-(-config.intermediate_size // GROUP), GROUP, ranks)
    yield _Cut(attention, "q_proj", outputs=queries)
    yield _Cut(attention, "k_proj", outputs=keys)
    yield _Cut(attention, "v_proj", outputs=keys)
    yield _Cut(attention, "o_proj", inputs=queries)
    yield _Cut(mlp, "gate_proj", outputs=inner)
    yield _Cut(mlp, "up_proj", outputs=inner)
    yield _Cut(mlp, "down_proj", inputs=inner)


def _part(units: int, unit_width: int, ranks: Ranks) -> slice:
    """At least one unit."""
    first = units * ranks.rank // ranks.size
    return slice(first * unit_width, max(first + 1, units * (ranks.rank + 1) // ranks.size) * unit_width)


def _vocabulary_part(vocabulary: int, ranks: Ranks) -> slice:
    width = -(-vocabulary // ranks.size)
    return slice(ranks.rank * width, (ranks.rank + 1) * width)


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
