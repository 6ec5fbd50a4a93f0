"""A checkpoint's weights as the plain model names and holds them.

One with an adapter, or with a wrapper in its names, is written again into the cache. Every engine and the reference
then load the same ordinary files, so that neither the load time nor the memory includes the merge.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from genbench.models import lora
from genbench.models.checkpoint import CONFIG
from genbench.models.tensor_files import plain_name, read_tensors, tensor_names
from genbench.spec.base import digest, format_bytes
from genbench.spec.errors import ModelUnavailable
from genbench.spec.model import ModelSource
from genbench.targets.cache import own_folder, scratch_folder, writable_folder

_INDEX = "model.safetensors.index.json"
# What is in memory at once.
_SHARD_BYTES = 2**30
# A checkpoint may be saved without the body's own name, or with it in another place, and transformers takes either.
_BODIES = ("model", "transformer", "gpt_neox")

Tensors = Iterator[tuple[str, torch.Tensor]]


def weights_folder(source: ModelSource) -> Path:
    """What from_pretrained takes, once the weights are downloaded. The config comes from `load_config`."""
    own = Path(source.folder or "")
    is_wrapped = (_is_wrapped(own / file.name, file.sha256) for file in source.weights)
    if not source.weights or not (source.adapter or any(is_wrapped)):
        return own
    code = {path.name: path.read_text(errors="replace") for path in own.glob("*.py")}
    adapter = lora.identity_of(source.adapter) if source.adapter else None
    folder = own_folder("weights") / digest([source.config, [f.sha256 for f in source.weights], adapter, code])[-24:]
    if not (folder / _INDEX).exists():
        _write(source, folder)
    return folder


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
        (staged / CONFIG).write_text(
            json.dumps(source.config | (source.adapter.config_changes if source.adapter else {}))
        )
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
    updates = {_bodiless(key): (key, each) for key, each in lora.read_updates(name, adapter).items()} if adapter else {}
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
    if stray := [key for key, _ in updates.values()]:
        raise ModelUnavailable(
            f"the adapter of {name} changes {stray[0]}, which its base lacks. Check that this is the base that it was "
            f"trained on. If so: {lora.MERGE_IT_FIRST}"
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
