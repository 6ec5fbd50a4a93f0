"""A model that computes in float32 on the very weights that a variant runs on.

Each matrix is restored for the moment that it is used. Between uses it is held in its compact form or, where memory
is short, read or drawn again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from genbench.models import bnb_quantization as bnb
from genbench.models import packing
from genbench.models.inspection import load_config
from genbench.models.integer_quantization import BITS, keeps_tied_table
from genbench.models.loading import load_checkpoint
from genbench.models.quantization import candidates
from genbench.models.random_weights import build_undrawn, draw, names_of
from genbench.spec.errors import Unsupported
from genbench.spec.model import ModelInfo
from genbench.targets.base import Target
from genbench.targets.cpu import CpuTarget

Fetch = Callable[[], torch.Tensor]

# Rounding takes several float32 copies of this many values, at a time.
_BLOCK = 2**22
# Left free for computing: this share of the memory, or this many float32 copies of the largest matrix if that is more.
_FREE_SHARE, _FREE_COPIES = 0.25, 3
_BYTES = {"int8": 1.0, "int4": 0.7, "bnb-int8": 1.0, "bnb-nf4": 0.6, "bnb-fp4": 0.6}


class Restored(NamedTuple):
    model: Any
    # Whether these are the checkpoint's own weights, neither quantized nor rounded to a narrower dtype.
    is_unrounded: bool


class _Matrix(nn.Module):
    """A parametrization. `compact` turns what `fetch` gives into a function that restores it."""

    _compacting = Lock()

    def __init__(self, fetch: Fetch, compact: Callable[[torch.Tensor], Fetch], values: int, bytes_each: float) -> None:
        super().__init__()
        self._fetch, self._compact = fetch, compact
        self.values, self.compact_bytes = values, values * bytes_each
        self._kept: Fetch | None = None

    def keep(self) -> None:
        weight = self._fetch()
        with self._compacting:
            self._kept = self._compact(weight)

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return (self._kept or self._compact(self._fetch()))()


@torch.no_grad()
def restore_model(
    info: ModelInfo, dtype: torch.dtype, quantization: str, target: Target, *, trust_remote_code: bool
) -> Restored:
    """Raises Unsupported for a checkpoint whose quantization cannot be undone."""
    model, to_apply = _source_model(info, dtype, quantization, target, trust_remote_code)
    device, kinds = target.device, _quantized_layers(model, to_apply)
    exact = quantization == "none" and all(_holds(dtype, each.dtype) for each in model.parameters() if each.ndim > 1)
    matrices: dict[_Matrix, list[str]] = {}
    for name, layer in bnb.layers_of(model).items():
        plain = nn.Linear(layer.in_features, layer.out_features, False, device="meta")
        del plain.weight
        plain.bias = layer.bias
        model.set_submodule(name, plain)
        matrix = _Matrix(partial(bnb.restore, layer), lambda weight: weight.float, 0, 0)
        matrices[matrix] = [f"{name}.weight"]
    loaded_quantized = set(matrices)
    for parameter, names in names_of(model).items():
        if parameter.ndim < 2:
            parameter.data = parameter.data.to(dtype).to(device, torch.float32)
            continue
        fetch: Fetch = partial(draw, parameter, f"{info.seed}:{names[0]}", device)
        fetch = fetch if parameter.is_meta else partial(parameter.data.to, device)
        forms: dict[str, list[str]] = {}
        for name in names:
            forms.setdefault(kinds.get(name, "none"), []).append(name)
        for kind, sharing in forms.items():
            layer = model.get_submodule(sharing[0].rpartition(".")[0])
            compact = partial(_compacted, kind=kind, dtype=dtype, transposed=isinstance(layer, Conv1D))
            size = _BYTES.get(kind, min(dtype.itemsize, parameter.itemsize))
            matrices[_Matrix(fetch, compact, parameter.numel(), size)] = sharing
    for matrix, names in matrices.items():
        for name in names:
            _attach(model, name, matrix, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, torch.float32 if buffer.is_floating_point() else buffer.dtype)
    _keep_what_fits([each for each in matrices if each not in loaded_quantized], target)
    model.config.dtype = torch.float32
    return Restored(model.eval().requires_grad_(False), exact)


def _source_model(
    info: ModelInfo, dtype: torch.dtype, quantization: str, target: Target, trust: bool
) -> tuple[Any, str]:
    """The model at the least cost in memory, and the quantization that is still to be applied to it."""
    config = load_config(info.source, trust_remote_code=trust)
    if quantization in bnb.BITSANDBYTES:
        bnb.import_bitsandbytes()
    if info.facts.random_weights:
        vars(config).pop("quantization_config", None)
        return build_undrawn(config, dtype, info.seed, trust_remote_code=trust), quantization
    if quantization in bnb.BITSANDBYTES:
        # transformers chooses the layers, so only loading shows which they are.
        return load_checkpoint(info, config, dtype, quantization, target, trust)[0], "none"
    if not info.checkpoint_quantization:
        as_stored: Any = "auto"  # It is then only mapped from its files.
        return load_checkpoint(info, config, as_stored, "none", CpuTarget(), trust)[0], quantization
    config.quantization_config["dequantize"] = True
    model = load_checkpoint(info, config, dtype, quantization, CpuTarget(), trust)[0]
    if any(not each.is_floating_point() or each.itemsize < 2 for each in model.parameters()):
        raise Unsupported(f"transformers cannot restore {quantization} weights from their codes")
    return model, "none"


def _quantized_layers(model: Any, quantization: str) -> dict[str, str]:
    """By the name of its weight, what each becomes."""
    if quantization == "none":
        return {}
    kinds = {f"{name}.weight": quantization for name in candidates(model)}
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if quantization in BITS and type(head) is nn.Linear:
        reads_head = head.weight is getattr(table, "weight", None) and not keeps_tied_table(model)
        for name, module in model.named_modules(remove_duplicate=False):
            if module is head or (reads_head and module is table):
                kinds[f"{name}.weight"] = "int8"
    return kinds


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def _compacted(weight: torch.Tensor, kind: str, dtype: torch.dtype, *, transposed: bool) -> Fetch:
    if kind == "none":
        return (weight if _holds(dtype, weight.dtype) else weight.to(dtype)).float
    if transposed:
        restore = _compacted(weight.T.contiguous(), kind, dtype, transposed=False)
        return lambda: restore().T
    shape, device = weight.shape, weight.device
    if kind in bnb.BITSANDBYTES:
        layer = bnb.quantize_layer(nn.Linear(1, 1, False, device="meta"), weight.cpu(), kind, device)
        return partial(bnb.restore, layer)
    rounder, restorer = packing.ROUNDERS[BITS[kind]], packing.RESTORERS[BITS[kind]]
    rows = max(1, _BLOCK // shape[1])
    blocks = [rounder(block) for block in weight.split(rows)]

    def restored() -> torch.Tensor:
        whole = torch.empty(shape, dtype=torch.float32, device=device)
        for part, block in zip(whole.split(rows), blocks, strict=True):
            part.copy_(restorer(block)[:, : shape[1]])
        return whole

    return restored


def _attach(model: Any, name: str, matrix: _Matrix, device: torch.device) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if parametrize.is_parametrized(owner, attribute):
        return  # One module, under two names.
    if not any(owner.children()):
        # A layer of experts reads its matrix once for each of them.
        owner.forward = parametrize.cached()(owner.forward)
    setattr(owner, attribute, nn.Parameter(torch.empty(0, dtype=torch.float32, device=device), requires_grad=False))
    parametrize.register_parametrization(owner, attribute, matrix, unsafe=True)


def _keep_what_fits(matrices: list[_Matrix], target: Target) -> None:
    available, largest = target.available_memory(), max((each.values for each in matrices), default=0)
    room = available - max(_FREE_SHARE * available, _FREE_COPIES * torch.float32.itemsize * largest)
    fitting = [each for each in matrices if (room := room - each.compact_bytes) >= 0]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(_Matrix.keep, fitting))
    target.release_freed_memory()
