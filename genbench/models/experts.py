"""A mixture's experts: where transformers keeps them, and a forward pass that reads only those that got a token.

transformers packs the experts of a layer into 3-D parameters, but for most families in version 4, where each expert is
a few ordinary linear layers.
"""

import mmap
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from genbench.core.observed import Observed
from genbench.models.grouped import GroupedLinear, plain_product
from genbench.targets.cache import own_folder, writable_folder
from genbench.targets.host import available_host_memory

_MATRICES = ("gate_up_proj", "up_proj", "down_proj", "weight")
# The classes that lack transformers' common interface, and whether their matrices are inputs by outputs.
_TRANSPOSED = {
    "Llama4TextExperts": True,
    "GptOssExperts": True,
    "AriaGroupedExpertsGemm": True,
    "JetMoeParallelExperts": False,
    "GraniteMoeParallelExperts": False,
    "GraniteMoeHybridParallelExperts": False,
    "GraniteMoeSharedParallelExperts": False,
}
# These route only where they stand beside experts.
_GATES = ("gate", "shared_expert_gate")
# Of the free memory, what the reference's plain experts may take.
_SHARE_IN_MEMORY = 0.25


def matrices_of(module: nn.Module) -> list[str]:
    """The names of its packed matrices, quantized or not. Only a module of experts has any."""
    packs = _has_interface(module) or type(module).__name__ in _TRANSPOSED
    return [name for name in _MATRICES if hasattr(module, name)] if packs else []


def is_transposed(module: nn.Module) -> bool:
    """Whether it holds experts, and each as inputs by outputs."""
    return bool(getattr(module, "is_transposed", _TRANSPOSED.get(type(module).__name__)))


def packed_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that are still plain."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        for name in matrices_of(module)
        if isinstance(weight := getattr(module, name), nn.Parameter)
    }


def routers(model: nn.Module) -> set[str]:
    """The names of the modules that choose or weigh the experts, and of their parts."""
    return {
        part
        for path, module in model.named_modules()
        for name, child in module.named_children()
        if name == "router" or (name in _GATES and hasattr(module, "experts"))
        for part, _ in child.named_modules(prefix=f"{path}.{name}".removeprefix("."))
    }


def on_arrival(take: Callable[[nn.Module, nn.Parameter], None]) -> AbstractContextManager[object]:
    """Calls it with each packed weight that a model is given.

    Packing copies experts out of a checkpoint's mapped files, and all of them together may not fit in memory.
    """

    def hook(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if not weight.is_meta and name in matrices_of(module):
            take(module, weight)

    handle: AbstractContextManager[object] = register_module_parameter_registration_hook(hook)
    return handle


def spilling() -> AbstractContextManager[object]:
    """Within it, packed weights past a share of the memory go to nameless files, and are mapped from there."""
    room = _SHARE_IN_MEMORY * available_host_memory()

    def spill(_: nn.Module, weight: nn.Parameter) -> None:
        nonlocal room
        # One that was saved packed is mapped already.
        if not weight.untyped_storage().resizable() or (room := room - weight.nbytes) >= 0:
            return
        with tempfile.TemporaryFile(dir=writable_folder(own_folder("weights"))) as file:
            file.write(weight.data.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        weight.data = torch.frombuffer(mapped, dtype=weight.dtype).view(weight.shape)

    return on_arrival(spill)


def observe(model: nn.Module) -> Observed:
    """What runs its packed experts outside a compiled step, if it has any."""
    module: Any = next(filter(matrices_of, model.modules()), None)
    if module is None:
        return {}
    if _is_quantized(module) or ("forward" in vars(module) and not _has_interface(module)):
        return {"experts_kernel": "genbench's"}
    chosen = module.config._experts_implementation if _has_interface(module) else "eager"
    # Only on a GPU does `auto` choose.
    chosen = "grouped_mm" if chosen == "auto" and module.down_proj.is_cpu else chosen
    return {"experts_kernel": f"transformers' {chosen}"}


def run_quantized(model: nn.Module) -> None:
    """Give the experts whose matrices have become layers a forward pass that calls them."""
    for module in filter(matrices_of, model.modules()):
        if _has_interface(module):
            module.forward = partial(_routed, module, gathers=False)
        elif hasattr(module, "weight"):
            module.forward = partial(_counted, module)
        elif hasattr(module, "down_proj_bias"):
            module.forward = partial(_gpt_oss_4, module)
    skip_idle(model)


def skip_idle(model: nn.Module, *, gathers: bool = False) -> bool:
    """transformers multiplies all of Llama 4's experts by every token, most by zeros. Returns whether it has any."""
    blocks: list[Any] = [each for each in model.modules() if type(each).__name__ == "Llama4TextMoe"]
    for block in blocks:
        block.forward = partial(_llama4_block, block)
        block.experts.forward = partial(_llama4, block.experts, gathers=gathers)
    return bool(blocks)


def compile_plain(model: nn.Module, *, gathers: bool, keeps_transformers: bool) -> bool:
    """Have torch.compile trace our pass over plain experts. Returns whether it will.

    transformers' own sorts the tokens at each step or, in a CUDA graph, copies an expert for each of them.
    """
    plain = [each for each in model.modules() if matrices_of(each) and not _is_quantized(each)]
    common = list(filter(_has_interface, plain))
    for module in common:
        own = partial(type(module).forward, module)
        ours = own if keeps_transformers else partial(_routed, module, gathers=gathers)
        module.forward = partial(_when_compiled, ours, own)
    return bool(plain) and (skip_idle(model, gathers=gathers) or (bool(common) and not keeps_transformers))


def _has_interface(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(getattr(module, matrices_of(module)[0]), GroupedLinear)


def _when_compiled(compiled: Callable[..., Any], otherwise: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (compiled if torch.compiler.is_compiling() else otherwise)(*args, **kwargs)


def _project(module: Any, name: str, rows: torch.Tensor, experts: torch.Tensor, gathers: bool = False) -> torch.Tensor:
    """Each row times that matrix of its own expert."""
    matrices, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
    out: torch.Tensor
    if isinstance(matrices, GroupedLinear):
        out = matrices(rows, experts)
    else:
        out = plain_product(rows, experts, matrices.mT if is_transposed(module) else matrices, gathers=gathers)
    return out if bias is None else out + bias[experts]


def _routed(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, *, gathers: bool
) -> torch.Tensor:
    """transformers' common interface."""
    rows, experts = hidden_states.repeat_interleave(top_k_index.shape[1], 0), top_k_index.flatten()
    inner = _project(module, "gate_up_proj" if module.has_gate else "up_proj", rows, experts, gathers)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    out = _project(module, "down_proj", inner, experts, gathers)
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out, experts)
    return _weighted_sum(out, top_k_weights).to(hidden_states.dtype)


def _weighted_sum(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1)


def _counted(module: Any, rows: torch.Tensor, counts: list[int] | torch.Tensor) -> torch.Tensor:
    """For a single matrix, whose rows come sorted by expert."""
    return _project(module, "weight", rows, torch.repeat_interleave(torch.as_tensor(counts, device=rows.device)))


def _gpt_oss_4(
    module: Any, hidden_states: torch.Tensor, router_indices: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """As transformers 4 calls it, with a weight for every expert."""
    rows, experts = hidden_states.flatten(0, 1).repeat_interleave(router_indices.shape[1], 0), router_indices.flatten()
    inner = _project(module, "gate_up_proj", rows, experts)
    gate, up = inner[:, ::2].clamp(max=module.limit), inner[:, 1::2].clamp(-module.limit, module.limit)
    out = _project(module, "down_proj", (up + 1) * gate * torch.sigmoid(gate * module.alpha), experts)
    return _weighted_sum(out, routing_weights.gather(1, router_indices)).view_as(hidden_states)


def _llama4_block(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(tokens) + block.experts(tokens, chosen, scores.gather(1, chosen)), logits


def _llama4(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, *, gathers: bool
) -> torch.Tensor:
    """It weighs an expert's input, not its output."""
    rows, experts = (hidden_states[:, None] * top_k_weights[..., None]).flatten(0, 1), top_k_index.flatten()
    gate, up = _project(module, "gate_up_proj", rows, experts, gathers).chunk(2, -1)
    return _project(module, "down_proj", up * module.act_fn(gate), experts, gathers).view(*top_k_index.shape, -1).sum(1)
