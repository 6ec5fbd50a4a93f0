"""Building a model with seeded random weights, straight into its final dtype and quantization."""

import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from genbench.models import bnb_quantization as bnb
from genbench.models import integer_quantization as integers
from genbench.models.codebooks import fit_codebooks
from genbench.models.quantization import candidates
from genbench.targets.base import Target

_STANDARD_DEVIATION = 0.02
# Values are drawn in float32 a block at a time, so that every dtype holds the same model, rounded.
_BLOCK = 2**18


def build_random(
    config: Any, dtype: torch.dtype, quantization: str, seed: int, target: Target, *, trust_remote_code: bool
) -> Any:
    model = build_undrawn(config, dtype, seed, trust_remote_code=trust_remote_code)
    layers = candidates(model) if quantization != "none" else {}
    names = {parameter: its_names for parameter, its_names in names_of(model).items() if parameter.is_meta}

    def quantize(layer: nn.Module, weight: torch.Tensor) -> nn.Module:
        if quantization in integers.BITS:
            return integers.quantize_layer(layer, weight, integers.BITS[quantization], dtype, target)
        return bnb.quantize_layer(layer, weight, quantization, target.device)

    def materialize(deferred: nn.Parameter) -> None:
        # bitsandbytes quantizes a layer as it moves from the host to the device.
        on_host = quantization in bnb.BITSANDBYTES and names[deferred][0].removesuffix(".weight") in layers
        drawn = draw(deferred, f"{seed}:{names[deferred][0]}", torch.device("cpu") if on_host else target.device)
        weight = nn.Parameter(drawn, requires_grad=False)
        for name in names[deferred]:
            owner, _, attribute = name.rpartition(".")
            if owner in layers and attribute == "weight":
                with quantizing:
                    model.set_submodule(owner, quantize(layers[owner], weight.data))
                    target.release_freed_memory()
            else:
                setattr(model.get_submodule(owner), attribute, weight)

    # Quantizing a layer takes several times its size for a moment, so layers go one at a time.
    quantizing = Lock()
    # On the host, those that wait for it would take the memory that quantizing is meant to save.
    waits_on_host = layers and (quantization in bnb.BITSANDBYTES or target.device.type == "cpu")
    with ThreadPoolExecutor(1 if waits_on_host else torch.get_num_threads()) as pool:
        list(pool.map(materialize, names))
    if quantization in integers.BITS:
        integers.quantize_head(model, dtype, target)
    return model.to(target.device)


def build_undrawn(config: Any, dtype: torch.dtype, seed: int, *, trust_remote_code: bool) -> Any:
    """Its matrices are on the meta device. Each is drawn with the key "SEED:ITS FIRST NAME"."""
    torch.manual_seed(seed)
    with register_module_parameter_registration_hook(_defer_matrix):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        return fit_codebooks(model)


def names_of(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """A tied parameter has several."""
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return names


def _defer_matrix(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Matrices wait without memory. Norms, biases and the like keep the model's own starting values."""
    standard = isinstance(module, nn.Linear | nn.Embedding | Conv1D)
    if parameter.is_meta or parameter.ndim < 2 or not (standard or parameter.numel() > _BLOCK):
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)


def draw(like: torch.Tensor, key: str, device: torch.device, deviation: float = _STANDARD_DEVIATION) -> torch.Tensor:
    """Always with the host's generator, since a GPU's would give another model. The host holds only one block."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    weight = torch.empty(like.shape, dtype=like.dtype, device=device)
    scratch = torch.empty(min(_BLOCK, weight.numel()), dtype=torch.float32)
    for block in weight.view(-1).split(_BLOCK):
        block.copy_(scratch[: len(block)].normal_(0, deviation, generator=generator))
    return weight
