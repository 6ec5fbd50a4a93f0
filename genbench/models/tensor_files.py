"""Reading the tensors in a weights file, and their names without what training wrapped around the model."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from genbench.spec.errors import ModelUnavailable, summarize

# torch.compile, FSDP and activation checkpointing may wrap any layer. DDP and Lightning wrap the whole.
_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(?:(?:module|_forward_module)\.)+")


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
