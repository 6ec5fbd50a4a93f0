"""A LoRA adapter, as peft saves it, merged into its base one tensor at a time."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from genbench.models.tensor_files import plain_name, read_tensors
from genbench.spec.errors import ModelUnavailable
from genbench.spec.model import Adapter

MERGE_IT_FIRST = "Merge it with peft's merge_and_unload, and name the folder that save_pretrained then writes."
# Each of these computes something else than the base's weight plus a product of two matrices.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_qalora"),
)
# The others (PiSSA, OLoRA, LoftQ and the like) change the base as training starts, and the adapter does not hold that.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?",
)
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(?:base_layer|modules_to_save(?:\.default)?)\.")


@dataclass
class Update:
    """What the adapter does to one tensor of the base."""

    replacement: torch.Tensor | None = None
    a: torch.Tensor | None = None
    b: torch.Tensor | None = None
    # DoRA's.
    magnitude: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: float = 1.0
    # Embeddings and GPT-2's layers hold their weights as inputs by outputs.
    transposed: bool = False

    def applied_to(self, stored: torch.Tensor) -> torch.Tensor:
        """Raises ValueError if their sizes differ."""
        weight = (stored if self.replacement is None else self.replacement).float()
        if self.bias is not None:
            weight = weight + self.scale * self.bias.float()
        if self.a is not None and self.b is not None:
            weight = weight.T if self.transposed else weight
            if weight.shape != (len(self.b), self.a.shape[-1]):
                raise ValueError
            weight = torch.addmm(weight, self.b.float(), self.a.float(), alpha=self.scale)
            if self.magnitude is not None:
                weight *= (self.magnitude.float() / weight.norm(dim=1))[:, None]
            weight = weight.T if self.transposed else weight
        return weight.to(stored.dtype)


def identity_of(adapter: Adapter) -> dict[str, Any]:
    """All that the merged weights depend on, beside the base's."""
    alpha, by_module, is_rank_stabilized = _scaling(adapter)
    return {
        "weights": adapter.weights and adapter.weights.sha256,
        "alpha": [alpha, by_module],
        "rs": is_rank_stabilized,
    }


def fit(name: str, adapter: Adapter, skeleton: Any) -> Adapter:
    """With what it must know of its base's layers. Raises ModelUnavailable if it cannot be merged."""
    updates = read_updates(name, adapter)
    modules = {module: f"{path}.weight" for path, module in skeleton.named_modules()}
    table, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    on_table, on_head = updates.get(modules[table]), updates.get(modules.get(head, ""))
    transposed = [key for module, key in modules.items() if isinstance(module, Conv1D) and key in updates]
    fitted = adapter.model_copy(update={"transposed": transposed, "config_changes": {}})
    if on_table and on_table.replacement is not None and len(on_table.replacement) != len(table.weight):
        # Tokens were added for the fine-tune.
        fitted.config_changes["vocab_size"] = len(on_table.replacement)
    if head is not None and head.weight is table.weight and (on_table or on_head):
        fitted.tied = (modules[table], modules[head])
        if not _stay_equal(on_table, on_head):
            fitted.config_changes["tie_word_embeddings"] = False
    return fitted


def read_updates(name: str, adapter: Adapter) -> dict[str, Update]:
    """By the name of the base's tensor."""
    assert adapter.weights is not None
    _check_plain(name, adapter.config)
    updates: dict[str, Update] = defaultdict(Update)
    for saved, tensor in read_tensors(Path(adapter.folder, adapter.weights.name)):
        if ".original_module." in saved:
            # The copy that modules_to_save puts out of use.
            continue
        key = _PEFT_WRAPPERS.sub("", plain_name(saved))
        if not (match := _FACTOR.fullmatch(key)):
            updates[key].replacement = tensor
            continue
        module, part, is_bias = match.groups()
        update = updates[f"{module}.bias" if is_bias else f"{module}.weight"]
        field = "bias" if is_bias else part.removeprefix("embedding_").removesuffix("_vector").lower()
        setattr(update, field, tensor)
        update.transposed = (
            part.startswith("embedding_") or update.transposed or f"{module}.weight" in adapter.transposed
        )
        if part.endswith("B"):
            update.scale = update.scale if is_bias else _scale(adapter, module, rank=tensor.shape[-1])
    for key, update in updates.items():
        if update.bias is not None:
            update.scale = updates.get(key.removesuffix("bias") + "weight", update).scale
        if (update.a is None) != (update.b is None) or (update.a is not None and update.a.ndim != 2):
            raise ModelUnavailable(f"the adapter of {name} has no pair of matrices for {key}. {MERGE_IT_FIRST}")
    if not updates:
        raise ModelUnavailable(f"the adapter of {name} holds no tensors. Save it again, from the unsharded model.")
    return dict(updates)


def _check_plain(name: str, config: dict[str, Any]) -> None:
    found = [key for key in _VARIANTS if config.get(key)]
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        found = [f"init_lora_weights {start}"]
    if (kind := config.get("peft_type")) != "LORA":
        found = [f"peft_type {kind}"]
    if found:
        raise ModelUnavailable(
            f"the adapter of {name} has {found[0]}, and genbench merges LoRA and DoRA. {MERGE_IT_FIRST}"
        )


def _scaling(adapter: Adapter) -> tuple[float, list[tuple[str, float]], bool]:
    config = adapter.config
    try:
        by_module = [
            (re.compile(key).pattern, float(alpha)) for key, alpha in (config.get("alpha_pattern") or {}).items()
        ]
        return float(config.get("lora_alpha", 8)), by_module, bool(config.get("use_rslora"))
    except (TypeError, ValueError, AttributeError, re.error):
        raise ModelUnavailable(
            f"the adapter in {adapter.folder} has no usable lora_alpha or alpha_pattern. Mend its config."
        ) from None


def _scale(adapter: Adapter, module: str, rank: int) -> float:
    alpha, by_module, is_rank_stabilized = _scaling(adapter)
    alpha = next((own for pattern, own in by_module if re.fullmatch(rf"(.*\.)?({pattern})", module)), alpha)
    return alpha / (math.sqrt(rank) if is_rank_stabilized else rank)


def _stay_equal(table: Update | None, head: Update | None) -> bool:
    """peft saves a tied table under both its names when it has grown."""
    if not (table and head) or table.a is not None or head.a is not None:
        return False
    return table.replacement is not None and head.replacement is not None and table.replacement.equal(head.replacement)
