"""A model's mixtures of experts, and how many of them the decode steps of a case were routed to."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts", "moe_top_k")
# Of one forward pass, so that it needs little memory beside the case's own.
_ROWS, _TOKENS = 8, 256


def experts_per_token(config: Any) -> Any:
    """None for a dense model."""
    parts = config, getattr(config, "ffn_config", None)
    return next(filter(None, (getattr(part, name, None) for part in parts for name in _CHOSEN)), None)


def routed_blocks(model: nn.Module) -> dict[str, Any]:
    """By name, the modules that have `experts`: a list of them, or their stacked weights."""
    blocks = {name: each for name, each in model.named_modules() if "experts" in dict(each.named_children())}
    # ERNIE-VL has a second set in each layer, which text never reaches.
    return {name: each for name, each in blocks.items() if not name.endswith(".vision_moe")}


@torch.no_grad()
def experts_read(model: Any, fed: torch.Tensor, steps: int) -> list[float] | None:
    """For each layer, the distinct experts of all rows at a position, on average over the last `steps` of `fed`.

    An engine's compiled code cannot be watched, so this is a pass of its own. None if it shows no routing.
    """
    blocks = list(routed_blocks(model).values())
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    watch = _RoutingWatch(blocks, experts_per_token(model.config.get_text_config(decoder=True)))
    routes = []
    for rows in fed.split(_ROWS):
        cache: dict[str, Any] = {}
        pieces = []
        for ids in rows.split(_TOKENS, dim=1):
            output, chosen = watch.run(partial(model, input_ids=ids, use_cache=True, **cache, **options))
            if any(each is None or each.numel() != ids.numel() * watch.chosen for each in chosen):
                return None
            cache = next({name: output[name]} for name in ("cache", "past_key_values") if name in output)
            pieces.append(torch.stack([each.reshape(*ids.shape, -1) for each in chosen]).cpu())
        routes.append(torch.cat(pieces, dim=2)[:, :, -steps:])
    # By layer and step, the choices of all rows in order.
    ordered = torch.cat(routes, dim=1).transpose(1, 2).flatten(2).sort().values
    return (1 + ordered.diff().count_nonzero(-1)).double().mean(1).tolist()


class _RoutingWatch(TorchFunctionMode):
    """Stacked experts are handed each token's choice. Where they are not, it is the last top-k within their block."""

    def __init__(self, blocks: list[Any], chosen: int) -> None:
        super().__init__()
        self._blocks, self.chosen = blocks, chosen
        self._latest: torch.Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            self._latest = result.indices
        return result

    def run(self, forward: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """Its output, and for each block the experts of each token, or None."""
        found: dict[nn.Module, torch.Tensor | None] = {}

        def on_experts(_: nn.Module, args: Any, kwargs: Any) -> None:
            given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
            self._latest = next((each for each in given if not each.is_floating_point()), self._latest)

        def after_block(block: nn.Module, *_: Any) -> None:
            found[block], self._latest = self._latest, None

        with self, ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.experts.register_forward_pre_hook(on_experts, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(after_block))
            return forward(), [found.get(block) for block in self._blocks]
