"""A model that computes in float32 on the very weights that a case ran on, for the output check."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from genbench.core.base import grouped
from genbench.core.errors import Unsupported
from genbench.models import experts, gguf_file, stored_format
from genbench.models.info import FORMATS, Library, ModelInfo, library_of
from genbench.models.inspection import load_config
from genbench.models.loader import build_undrawn, draw, draw_key, load_checkpoint, names_of
from genbench.models.quantization import bnb_layers, quantizer_for, restore_bnb
from genbench.models.quantizer import Quantizer, Restore, holds, is_transposed, quantized_weights
from genbench.models.stored import StoredReference
from genbench.targets.base import Target
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.host import available_host_memory

Compress = Callable[[torch.Tensor], Restore]

# Left free for computing: this share of the memory, or this many float32 copies of the largest matrix if that is more.
_FREE_SHARE, _FREE_COPIES = 0.25, 3
# Each holds an uncompressed matrix on the device.
_MOST_THREADS = 8


class Restored(NamedTuple):
    model: Any
    # Whether these are the checkpoint's own weights, neither quantized nor rounded to a narrower dtype.
    is_unrounded: bool


class _Matrix(nn.Module):
    """A parametrization that restores a matrix for the moment that it is used.

    Between uses it is held as its quantizer compressed it or, where memory is short, read or drawn again.
    """

    _compressing = Lock()

    def __init__(self, fetch: Restore, compress: Compress, values: int, bytes_each: float) -> None:
        super().__init__()
        self._fetch, self._compress = fetch, compress
        self.values, self.compressed_bytes = values, values * bytes_each
        self._kept: Restore | None = None

    def keep(self) -> None:
        weight = self._fetch()
        with self._compressing:
            self._kept = self._compress(weight)

    def keep_on_host(self) -> None:
        weight = self._fetch()
        self._fetch = partial(weight.to("cpu").to, weight.device)

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return (self._kept or self._compress(self._fetch()))()


@torch.no_grad()
def restore_model(
    info: ModelInfo, dtype: torch.dtype, quantization: str, target: Target, *, trust_remote_code: bool
) -> Restored:
    """A model that computes in float32 on a variant's weights. Raises Unsupported if they cannot be restored."""
    if info.source.gguf_file:
        # The file holds them as they ran.
        dtype, quantization = torch.float32, "none"
    model, to_apply, deferred = _source_model(info, quantizer_for(quantization, dtype, target), trust_remote_code)
    device, kinds = target.device, quantized_weights(model, to_apply)
    exact = quantization == "none" and all(holds(dtype, each.dtype) for each in model.parameters() if each.ndim > 1)
    packed = _replace_bnb_layers(model)
    matrices: dict[_Matrix, list[str]] = {}
    for parameter, names in names_of(model).items():
        if parameter.ndim < 2:
            parameter.data = parameter.data.to(dtype).to(device, torch.float32)
            continue
        fetch: Restore = partial(draw, parameter, draw_key(model, info.seed, names[0]), device)
        fetch = deferred.get(names[0]) or (fetch if parameter.is_meta else partial(parameter.data.to, device))
        # A tied table may stay plain while its head is quantized.
        for sharing in grouped(names, kinds.get):
            kind, layer = kinds.get(sharing[0], "none"), model.get_submodule(sharing[0].rpartition(".")[0])
            compress: Compress = quantizer_for(kind, dtype, target).compress
            size: float = min(dtype.itemsize, parameter.itemsize)
            if kind != "none":
                compress = _transposed(compress) if is_transposed(layer) else compress
                size = FORMATS[kind].bytes_per_weight
            matrices[_Matrix(fetch, compress, parameter.numel(), size)] = sharing
    for matrix, names in (packed | matrices).items():
        for name in names:
            _attach(model, name, matrix, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device, torch.float32 if buffer.is_floating_point() else buffer.dtype)
    _keep_what_fits(list(matrices), target, dtype.itemsize if info.facts.random_weights else 0)
    model.config.dtype = torch.float32
    return Restored(model.eval().requires_grad_(False), exact)


def _source_model(info: ModelInfo, quantizer: Quantizer, trust: bool) -> tuple[Any, str, dict[str, Restore]]:
    """The model at the least cost in memory, the quantization still to be applied, and the weights still to be read."""
    config = load_config(info.source, trust_remote_code=trust)
    if info.facts.random_weights:
        return build_undrawn(config, quantizer.dtype, info.seed, trust_remote_code=trust), quantizer.name, {}
    if info.source.gguf_file:
        return gguf_file.load_restored(info.source, config), "none", {}
    load = partial(load_checkpoint, info, config, trust_remote_code=trust)
    if library_of(quantizer.name) is Library.BITSANDBYTES:
        # transformers chooses the layers, so only loading shows which they are.
        return load(quantizer)[0], "none", {}
    if stored_format.read(info.source.config):
        reader = StoredReference(quantizer.name, quantizer.dtype, CpuTarget())
        model, restore = load(reader)[0], partial(reader.restore, device=quantizer.device)
        return model, "none", {name: partial(restore, name, each) for name, each in reader.deferred.items()}
    on_host = Quantizer("none", quantizer.dtype, CpuTarget())
    if not info.checkpoint_quantization:
        # In the checkpoint's own dtype, the weights are only memory-mapped.
        with experts.spilling():
            return load(on_host, dtype="auto")[0], quantizer.name, {}
    if not getattr(config, "quantization_config", None):
        raise Unsupported(f"the settings of its {quantizer.name} weights are outside config.json")
    config.quantization_config["dequantize"] = True
    model = load(on_host)[0]
    if any(not each.is_floating_point() or each.itemsize < 2 for each in model.parameters()):
        raise Unsupported(f"transformers cannot restore {quantizer.name} weights from their codes")
    return model, "none", {}


def _replace_bnb_layers(model: Any) -> dict[_Matrix, list[str]]:
    """Replace each with a plain layer that has no weight yet. Returns their matrices, which stay compressed."""
    matrices = {}
    for name, layer in bnb_layers(model).items():
        plain = nn.Linear(layer.in_features, layer.out_features, False, device="meta")
        del plain.weight
        plain.bias = layer.bias
        model.set_submodule(name, plain)
        matrices[_Matrix(partial(restore_bnb, layer), lambda weight: weight.float, 0, 0)] = [f"{name}.weight"]
    return matrices


def _transposed(compress: Compress) -> Compress:
    """For a layer that holds its weight as inputs by outputs."""

    def compress_transposed(weight: torch.Tensor) -> Restore:
        restore = compress(weight.mT.contiguous())
        return lambda: restore().mT

    return compress_transposed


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


def _keep_what_fits(matrices: list[_Matrix], target: Target, drawn_bytes_each: int) -> None:
    """Drawing is slow, so random matrices that the device cannot hold stay on the host, as far as that has room."""
    available, largest = target.available_memory(), max((each.values for each in matrices), default=0)
    room = available - max(_FREE_SHARE * available, _FREE_COPIES * torch.float32.itemsize * largest)
    fitting = [each for each in matrices if (room := room - each.compressed_bytes) >= 0]
    rest = matrices[len(fitting) :] if drawn_bytes_each and not isinstance(target, CpuTarget) else []
    room = (1 - _FREE_SHARE) * available_host_memory()
    on_host = [each for each in rest if (room := room - each.values * drawn_bytes_each) >= 0]
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        list(pool.map(_Matrix.keep_on_host, on_host))
        list(pool.map(_Matrix.keep, fitting))
    target.release_freed_memory()
