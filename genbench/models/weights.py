"""A checkpoint's tensors as the plain model names and holds them, with any LoRA adapter merged in.

One with an adapter, or with a wrapper in its names, is written again into the cache. Every engine and the reference
then load the same ordinary files, so that neither the load time nor the memory includes the merge.
"""

import json
import math
import re
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from genbench.core.base import digest
from genbench.core.errors import ModelUnavailable, summarize
from genbench.core.format import format_bytes
from genbench.models import wrappers
from genbench.models.checkpoint import CONFIG, WEIGHT_FILES, read_object
from genbench.models.info import Adapter, ModelSource
from genbench.targets.cache import own_folder, scratch_folder, writable_folder

# torch.compile, FSDP and activation checkpointing may wrap any layer. DDP and Lightning wrap the whole.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(?:(?:module|_forward_module)\.)+")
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

_INDEX = "model.safetensors.index.json"
# What is in memory at once.
_SHARD_BYTES = 2**30
# A checkpoint may be saved without the body's own name, or with it in another place, and transformers takes either.
_BODIES = ("model", "transformer", "gpt_neox", "language_model", "text_model", "thinker")

Tensors = Iterator[tuple[str, torch.Tensor]]


def weights_folder(source: ModelSource) -> Path:
    """What from_pretrained takes, once the weights are downloaded. The config comes from `load_config`."""
    own = Path(source.folder or "")
    is_wrapped = (_is_wrapped(own / file.name, file.sha256) for file in source.weights)
    if not source.weights or not (source.adapter or any(is_wrapped)):
        return own
    code = {path.name: path.read_text(errors="replace") for path in own.glob("*.py")}
    adapter = adapter_identity(source.adapter) if source.adapter else None
    folder = own_folder("weights") / digest([source.config, [f.sha256 for f in source.weights], adapter, code])[-24:]
    if not (folder / _INDEX).exists():
        _write(source, folder)
    return folder


def plain_tensors(source: ModelSource) -> Tensors:
    """Those of `weights_folder`."""
    folder = weights_folder(source)
    is_own = folder == Path(source.folder or "")
    for path in [folder / file.name for file in source.weights] if is_own else sorted(folder.glob("*.safetensors")):
        yield from read_tensors(path)


def known_names(source: ModelSource) -> list[str]:
    """Of the stored tensors. None are known on random weights, or of a single file that is yet to be downloaded."""
    own = Path(source.folder or "")
    first = next((own / name for name in WEIGHT_FILES if (own / name).exists()), None)
    if not (source.weights and first):
        return []
    names = read_object(source.ref, first)["weight_map"] if first.suffix == ".json" else tensor_names(first)
    return [plain_name(name) for name in names]


@cache
def _is_wrapped(path: Path, sha256: str) -> bool:
    """The digest keys the cache."""
    return any(plain_name(name) != name for name in tensor_names(path))


def _write(source: ModelSource, folder: Path) -> None:
    parent, own = writable_folder(folder.parent), Path(source.folder or "")
    with scratch_folder(parent) as scratch:
        if (needed := sum(file.size_bytes for file in source.weights)) > (free := shutil.disk_usage(parent).free):
            raise ModelUnavailable(
                f"{source.ref.name} needs {format_bytes(needed)} of disk for its plain weights, and the cache has "
                f"{format_bytes(free)} free. Free some, or point GENBENCH_CACHE (in a container, /cache) elsewhere."
            )
        staged = scratch / "model"
        places: dict[str, str] = {}
        staged.mkdir()
        for path in own.glob("*.py"):
            shutil.copyfile(path, staged / path.name)
        (staged / CONFIG).write_text(json.dumps(source.merged_config))
        for number, shard in enumerate(_shards(_merged(source)), 1):
            save_file(shard, path := staged / f"model-{number:05}.safetensors", metadata={"format": "pt"})
            places |= dict.fromkeys(shard, path.name)
            shard.clear()
        (staged / _INDEX).write_text(json.dumps({"metadata": {"total_size": needed}, "weight_map": places}))
        if not (folder / _INDEX).exists():
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # Another run may have got there first.
            staged.rename(folder)


def _shards(tensors: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        # safetensors refuses tensors that share memory, as a pickle's tied ones do.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
    yield shard


def _merged(source: ModelSource) -> Tensors:
    name, adapter = source.ref.name, source.adapter
    updates = {_bodiless(key): (key, each) for key, each in read_updates(name, adapter).items()} if adapter else {}
    for key, tensor in _stored(source):
        _, update = updates.pop(_bodiless(key), (key, None))
        try:
            yield key, update.applied_to(tensor) if update else tensor
        except ValueError:
            raise ModelUnavailable(
                f"the adapter of {name} does not have the size of its base's {key}. Use the base it was trained on."
            ) from None
    if adapter and adapter.tied and not adapter.unties:
        updates.pop(_bodiless(adapter.tied[1]), None)
    stray = [key for key, _ in updates.values()]
    if stray and "text_config" in source.config and adapter:
        # A tower's layers have had several names, and text never passes through them.
        stray = [key for key in stray if key in wrappers.text_names(list(read_updates(name, adapter)))]
    if stray:
        raise ModelUnavailable(
            f"the adapter of {name} changes {stray[0]}, which its base lacks. Check that this is the base that it was "
            f"trained on. If so: {MERGE_IT_FIRST}"
        )


def _stored(source: ModelSource) -> Tensors:
    """Where an adapter changes a tied table or head, the head is left out, or else given a copy of its own."""
    adapter = source.adapter
    table, head = (adapter and adapter.tied) or ("", "")
    is_first = True
    for file in source.weights:
        for saved, tensor in read_tensors(Path(source.folder or "", file.name)):
            key = plain_name(saved)
            if not adapter or _bodiless(key) not in (_bodiless(table), _bodiless(head)):
                yield key, tensor
            elif is_first:
                is_first = False
                yield table if _bodiless(key) == _bodiless(head) else key, tensor
                if adapter.unties:
                    yield head, tensor


def _bodiless(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _BODIES)


def plain_name(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


def tensor_names(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_unpickle(path))
    with safe_open(path, framework="pt") as file:
        return list(file.keys())


def read_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Mapped from the file, where its format allows."""
    if path.suffix != ".safetensors":
        yield from _unpickle(path).items()
        return
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: tensor for name, tensor in saved.items() if isinstance(tensor, torch.Tensor)}
    except Exception as error:
        raise ModelUnavailable(
            f"{path} is not a file of tensors alone ({summarize(error, 160)}). Copy it again, or use safetensors."
        ) from error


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


def adapter_identity(adapter: Adapter) -> dict[str, Any]:
    """All that the merged weights depend on, beside the base's."""
    alpha, by_module, is_rank_stabilized = _scaling(adapter)
    return {
        "weights": adapter.weights and adapter.weights.sha256,
        "alpha": [alpha, by_module],
        "rs": is_rank_stabilized,
    }


def fit_adapter(name: str, adapter: Adapter, skeleton: Any) -> Adapter:
    """With what it must know of its base's layers. Raises ModelUnavailable if it cannot be merged."""
    updates = read_updates(name, adapter)
    if wrappers.is_unwrapped(skeleton.config):
        updates = {new: updates[old] for old, new in wrappers.text_names(updates).items()}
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
        update.transposed |= part.startswith("embedding_") or f"{module}.weight" in adapter.transposed
        if is_bias:
            update.bias = tensor
        elif part.endswith("A"):
            update.a = tensor
        elif part.endswith("B"):
            update.b, update.scale = tensor, _scale(adapter, module, rank=tensor.shape[-1])
        else:
            update.magnitude = tensor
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
