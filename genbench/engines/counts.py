"""The bytes that a decode step reads and the FLOPs of a prefill or a training step, from watching one forward pass."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from genbench.core.case import TokenRows
from genbench.core.counts import AttentionLayer, ExpertLayer
from genbench.core.counts import Traffic as Traffic
from genbench.core.errors import Unsupported, summarize
from genbench.core.observed import Observed
from genbench.engines.cache import CacheLayout
from genbench.engines.routing import experts_per_token, experts_read, routed_blocks
from genbench.models import quantization
from genbench.models.architecture import Storage, count_architecture
from genbench.models.codebooks import SummedEmbedding
from genbench.models.integer import TiedEmbedding


def count_case(traffic: Traffic | str, model: Any, prompts: torch.Tensor, output: TokenRows, new: int) -> Observed:
    """For a mixture of experts in a batch this runs the model again, so it belongs outside the timed region."""
    if isinstance(traffic, str):
        return {"uncounted": traffic}
    rows, length = prompts.shape
    is_in_torch = isinstance(model, nn.Module)
    if not (traffic.depends_on_routing(rows, new) and is_in_torch and routed_blocks(model)):
        return traffic.of(rows, length, new)
    # The last token is never fed back.
    fed = torch.cat([prompts, torch.tensor(output)[:, :-1]], dim=1)
    try:
        if fed.min() < 0 or fed.max() >= model.config.get_text_config(decoder=True).vocab_size:
            raise ValueError("the output has an id that is no token")
        read = experts_read(model, fed.to(model.get_input_embeddings().weight.device), new - 1)
    except Exception as error:
        return traffic.of(rows, length, new, f"watching the routing failed ({summarize(error, 160)})")
    return traffic.of(rows, length, new, read or "the model's kernels do not show its routing")


def count_traffic_of_config(config: Any, dtype: torch.dtype) -> Traffic | str:
    """For a model that is not in torch's hands."""
    try:
        return count_architecture(config.to_dict()).traffic(Storage(str(dtype).removeprefix("torch.")))
    except Unsupported as why:
        return str(why)


def count_traffic(model: Any) -> Traffic | str:
    """Returns the reason where the model cannot be counted."""
    try:
        used, layout = _watch_one_pass(model)
    except Unsupported:
        return "the model keeps a state other than plain keys and values"
    except Exception as error:
        return f"watching a forward pass failed ({summarize(error, 160)})"
    stacks = {name: block.experts for name, block in routed_blocks(model).items()}
    routed = {module for stack in stacks.values() for module in stack.modules()}
    head = model.get_output_embeddings()
    tables = [each for each in used if isinstance(each, nn.Embedding)]
    # A tied table is read whole all the same, as the head.
    others = [each for each in used if each is not head and each not in tables and each not in routed]
    if any(used[block] > 1 for block in routed_blocks(model).values()):
        return "the model loops over its experts' layers, and genbench does not count such a mixture"
    multiply_adds = sum(used[each] * _multiply_adds(each) // _copies(each) for each in others)
    try:
        experts, routed_multiply_adds = _count_experts(model, stacks)
        layers = _count_attention(model.config.get_text_config(decoder=True), layout)
    except Unsupported as why:
        return str(why)
    return Traffic(
        weight_bytes=_bytes([head, *others]) + sum(each.chosen * each.bytes_per_expert for each in experts),
        lookup_bytes=sum(map(_entry_bytes, tables)),
        body_multiply_adds=multiply_adds + routed_multiply_adds,
        head_multiply_adds=_multiply_adds(head),
        layers=layers,
        experts=experts,
    )


def _count_experts(model: Any, stacks: dict[str, Any]) -> tuple[list[ExpertLayer], int]:
    """With the multiply-adds of one token's experts."""
    config = model.config.get_text_config(decoder=True)
    if not (chosen := experts_per_token(config)) and not stacks:
        return [], 0
    if getattr(config, "zero_expert_num", None):
        raise Unsupported("some of the model's experts do no work, and genbench does not count such a mixture")
    # Packed weights do not show their sizes.
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    plain = routed_blocks(skeleton)
    known = tuple(f"{name}.experts." for name in stacks)
    elsewhere = any(each.dim() > 2 and not key.startswith(known) for key, each in skeleton.named_parameters())
    if elsewhere or (stacks and not isinstance(chosen, int)):
        raise Unsupported("the model's experts are laid out in a way that genbench does not count")
    layers, multiply_adds = [], 0
    for name, stack in stacks.items():
        like = plain[name].experts
        matrices = [each for key, each in like.named_parameters() if each.dim() > 1 and not key.endswith("bias")]
        count = len(like) if isinstance(like, nn.ModuleList) else getattr(like, "num_experts", len(matrices[0]))
        layers.append(ExpertLayer(count, chosen, _bytes(stack.modules()) // count))
        multiply_adds += chosen * sum(each.numel() for each in matrices) // count
    return layers, multiply_adds


def _count_attention(config: Any, layout: CacheLayout) -> list[AttentionLayer]:
    """An engine may cache a copy of the keys and values for every head that shares them. The work needs one."""
    if getattr(config, "num_kv_shared_layers", None):
        raise Unsupported("some of the model's layers read another's keys and values, which genbench does not count")
    heads, copies = config.num_attention_heads, getattr(config, "kv_head_copies", 1)
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    layers = []
    for keys, values, window in zip(layout.samples[::2], layout.samples[1::2], layout.windows, strict=True):
        held, widths = keys[0, :, 0].numel() + values[0, :, 0].numel(), keys.shape[3] + values.shape[3]
        if latent := getattr(config, "kv_lora_rank", None):
            held, whole = latent + config.qk_rope_head_dim, config.qk_nope_head_dim + config.qk_rope_head_dim
            if widths not in (held, whole + config.v_head_dim):
                raise Unsupported("the model's attention is latent in a way that genbench does not count")
            widths = whole + config.v_head_dim
        elif getattr(config, "new_decoder_architecture", False):
            held = config.num_kv_heads * widths  # Falcon's.
        chunked = is_chunked and window is not None
        layers.append(AttentionLayer(held * keys.element_size() // copies, 2 * heads * widths, window, chunked))
    return layers


def may_be_recurrent(model: Any) -> bool:
    """Going by its cache, since no flag says so in every version of transformers."""
    try:
        _watch_one_pass(model)
    except Exception as error:
        return isinstance(error, Unsupported)
    return False


@torch.no_grad()
def _watch_one_pass(model: Any) -> tuple[Counter[nn.Module], CacheLayout]:
    """How often each module ran: some models loop over their layers, and some have parts that text never meets."""
    used: Counter[nn.Module] = Counter()
    hooks = [each.register_forward_pre_hook(lambda module, _: used.update([module])) for each in model.modules()]
    try:
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
        output = model(input_ids=ids, use_cache=True, return_dict=True)
        return used, CacheLayout.of(output)
    finally:
        for hook in hooks:
            hook.remove()


def _bytes(modules: Iterable[nn.Module]) -> int:
    """Of their own tensors, and not their children's, which may not have run. One that is shared counts once."""
    sizes: dict[int, int] = {}
    for module in modules:
        below = {each.data_ptr() for child in module.children() for each in quantization.scales(child)}
        scales = (each for each in quantization.scales(module) if each.data_ptr() not in below)
        sizes |= {each.data_ptr(): each.nbytes // _copies(module) for each in (*module.parameters(False), *scales)}
    return sum(sizes.values())


def _copies(module: nn.Module) -> int:
    """How many tensor-parallel ranks hold it. Their counts are summed, and the work needs it once."""
    return getattr(module, "copies", 1)


def _multiply_adds(module: Any) -> int:
    """Its multiply-adds for one token. Packed weights have fewer elements than that."""
    if hasattr(module, "in_features"):
        return int(module.in_features * module.out_features)
    return sum(each.numel() for each in module.parameters(recurse=False) if each.dim() == 2)


def _entry_bytes(table: nn.Embedding) -> int:
    entries = table.streams if isinstance(table, SummedEmbedding) else 1
    return entries * table.embedding_dim * (1 if isinstance(table, TiedEmbedding) else table.weight.element_size())
