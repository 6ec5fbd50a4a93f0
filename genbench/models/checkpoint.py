"""A checkpoint folder: which files hold its config and weights. Works without torch."""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from genbench.spec.artifact import NEURON_CONFIG
from genbench.spec.errors import ModelUnavailable
from genbench.spec.model import ModelSource, WeightFile
from genbench.spec.plan import ModelRef

CONFIG = "config.json"
# What a config or a tokenizer may be saved in.
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_LFS_POINTER = b"version https://git-lfs"
# In the order that transformers looks for them, so that the files digested are the files loaded.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


# From a model, its folder and the names of its files, to those that hold its weights.
FindWeights = Callable[[ModelRef, Path, Collection[str]], list[str]]


def folder_source(
    ref: ModelRef, folder: Path, describe: Callable[[Path], WeightFile] | None = None, find: FindWeights | None = None
) -> ModelSource:
    try:
        names = [path.name for path in folder.iterdir() if path.is_file()]
        config = read_config(ref, folder, names)
        weights = [(describe or describe_file)(folder / name) for name in (find or weight_names)(ref, folder, names)]
    except OSError as error:
        raise ModelUnavailable(f"cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    return ModelSource(ref=ref, config=config, folder=str(folder), weights=weights)


def read_config(ref: ModelRef, folder: Path, names: Collection[str]) -> dict[str, Any]:
    if CONFIG not in names:
        raise ModelUnavailable(
            f"{ref.path or ref.name} has no {CONFIG}. Name a transformers checkpoint, as save_pretrained "
            "writes it; GGUF files and adapters are not that."
        )
    return read_object(ref, folder / CONFIG)


def weight_names(ref: ModelRef, folder: Path, names: Collection[str]) -> list[str]:
    """The weight files among `names`. An index file must already be in `folder`."""
    if ref.random_weights:
        return []
    if NEURON_CONFIG in names:
        raise ModelUnavailable(
            f"{ref.name} is compiled for Neuron. Download it to a folder and name that, or name its source checkpoint."
        )
    first = next((name for name in WEIGHT_FILES if name in names), None)
    if first is None:
        raise ModelUnavailable(
            f"{ref.path or ref.name} has no weights (model.safetensors or pytorch_model.bin). "
            "Add them, or measure its architecture with --random-weights."
        )
    if not first.endswith(".json"):
        return [first]
    shards = sorted(set(read_object(ref, folder / first).get("weight_map", {}).values()))
    missing = [shard for shard in shards if shard not in names]
    if missing or not shards:
        raise ModelUnavailable(
            f"{ref.name} lacks weights that {first} should name: {', '.join(missing) or 'all of them'}. "
            "Copy or download the whole checkpoint again."
        )
    return shards


def describe_file(path: Path) -> WeightFile:
    _check_intact(path)
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return WeightFile(name=path.name, size_bytes=path.stat().st_size, sha256=sha256)


def _check_intact(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelUnavailable(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if path.suffix == ".safetensors":
        try:
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise ModelUnavailable(f"{path} is damaged ({error}). Copy or download it again.") from None


def read_object(ref: ModelRef, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
    except OSError as error:
        raise ModelUnavailable(f"cannot read {path}: {error.strerror}. Check its permissions.") from None
    except ValueError as error:
        raise ModelUnavailable(
            f"{path.name} of {ref.name} is not valid JSON ({error}). Mend it, or fetch it again."
        ) from None
    return content
