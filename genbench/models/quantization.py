"""Which quantizer a case gets, and those that hand the work to another library."""

import logging
import sys
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from genbench.core.case import Notice, Scheme
from genbench.core.errors import BadInput, Unsupported, summarize
from genbench.core.observed import Observed
from genbench.models import stored, stored_format
from genbench.models.info import QUANTIZATIONS, Library, ModelInfo, ModelSource, library_of
from genbench.models.quantizer import (
    ROUNDING_BLOCK,
    Fp8Quantizer,
    IntegerQuantizer,
    Quantizer,
    Restore,
    coverage_warnings,
)
from genbench.targets.base import Target

# transformers' default: activations above it are multiplied in full precision.
_INT8_OUTLIER_THRESHOLD = 6.0
# bitsandbytes' AVX-512 kernel fails on a layer whose outputs are no multiple of this, or its inputs of a block.
_PACKED_OUTPUTS = 32
# The values that share a scale.
GGUF_BLOCK = 32
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_ON_HUB_KERNELS = ("eetq", "metal", "nvfp4")


def label_beside(source: ModelSource) -> str | None:
    """For a checkpoint whose config.json says nothing of it. transformers would take its codes for plain weights."""
    found = (label for name, label in _SIDE_FILES.items() if Path(source.folder or "", name).exists())
    return next(found, None) if source.weights else None


def label_of(config: dict[str, Any] | None) -> str | None:
    """The name for the `quantization_config` of a checkpoint."""
    if not config:
        return None
    if config.get("load_in_4bit"):
        return f"bnb-{config.get('bnb_4bit_quant_type', 'fp4')}"
    if config.get("load_in_8bit"):
        return "bnb-int8"
    if found := stored_format.read({"quantization_config": config}):
        return found.label
    method = str(config.get("quant_method", "unknown"))
    return f"stored-{method}" if library_of(method) is Library.GENBENCH else method


def resolve(requested: str | None, model: ModelInfo) -> str:
    held = model.checkpoint_quantization
    if held and requested not in (None, held):
        remedy = f"Use --quantize {held}" if held in QUANTIZATIONS else "Drop --quantize"
        raise BadInput(
            f"{model.facts.name} is already quantized as {held}, so it cannot run as {requested}. "
            f"{remedy}, or name its unquantized checkpoint."
        )
    return held or requested or "none"


def scheme_on(target: Target, quantization: str) -> Scheme | None:
    if library_of(quantization) is not Library.GENBENCH or not target.runs_torch:
        return None
    if quantization == "fp8":
        return None if target.why_no_fp8() else "row-wise"
    return "dynamic" if target.kernel_instructions() else "weight-only"


def check_supported(quantization: str, model: ModelInfo) -> None:
    if quantization == "none" or (model.checkpoint_quantization and not model.facts.random_weights):
        return
    if quantization not in QUANTIZATIONS:
        raise Unsupported(
            f"genbench cannot quantize random weights to {quantization}. Drop --random-weights, or name the "
            f"unquantized checkpoint, with --quantize {', '.join(QUANTIZATIONS)}."
        )
    if not model.quantizable_parameters:
        raise Unsupported(f"{quantization} would change nothing: the model has no plain linear layer but its head.")


def settle_checkpoint(model: ModelInfo, skeleton: Any, dtype: str, target: Target) -> ModelInfo:
    """How genbench's engines will hold a quantized checkpoint, from its config alone. Raises Unsupported."""
    if stored_format.read(model.source.config):
        found = stored.readable_format(model, skeleton)
        return model.model_copy(update={"held_as": stored.holding(found, skeleton, dtype, target)})
    if library_of(str(model.checkpoint_quantization)) is Library.TRANSFORMERS:
        _check_transformers_loads(model, target)
    return model


def _check_transformers_loads(model: ModelInfo, target: Target) -> None:
    start = f"{model.facts.name} is stored as {model.checkpoint_quantization}"
    if not (settings := stored_format.settings_of(model.source.config)):
        raise Unsupported(f"{start}, with its settings outside config.json, where they are not read. {stored.REMEDY}")
    if model.checkpoint_quantization in _ON_HUB_KERNELS:
        raise Unsupported(
            f"{start}, for which transformers fetches a kernel from the Hub, and genbench runs no fetched code. "
            f"{stored.REMEDY}"
        )
    try:
        quantizer = AutoHfQuantizer.from_config(deepcopy(settings))
        quantizer.validate_environment(device_map={"": target.device}, weights_only=True)
    except Exception as error:
        why = "it does not know that format" if "Unknown quantization" in str(error) else summarize(error, 200)
        raise Unsupported(f"{start}, which transformers cannot load here ({why}). {stored.REMEDY}") from error


class GgufQuantizer(Quantizer):
    """llama.cpp's Q8_0 and Q4_0. No engine of genbench's runs them, so it only rounds, and always on the host."""

    @staticmethod
    def type_of(name: str) -> Any:
        import gguf

        return gguf.GGMLQuantizationType[name.removeprefix("gguf-").upper()]

    def encode(self, weight: torch.Tensor) -> np.ndarray:
        """The bytes of each row."""
        import gguf

        blocks = weight.detach().split(max(1, ROUNDING_BLOCK // weight.shape[1]))
        return np.concatenate([gguf.quantize(each.float().cpu().numpy(), self.type_of(self.name)) for each in blocks])

    def compress(self, weight: torch.Tensor) -> Restore:
        import gguf

        encoded, device = self.encode(weight), weight.device
        return lambda: torch.from_numpy(gguf.dequantize(encoded, self.type_of(self.name))).to(device)


class BnbQuantizer(Quantizer):
    """bitsandbytes' int8, nf4 and fp4."""

    def __init__(self, name: str, dtype: torch.dtype, target: Target) -> None:
        super().__init__(name, dtype, target)
        # It quantizes a layer as that moves from the host to the device.
        self.device = torch.device("cpu")
        self._is_int8, self._format = QUANTIZATIONS[name].bits == 8, name.removeprefix("bnb-")
        # Before transformers does, with the Hub in reach.
        self._bnb = import_bitsandbytes()

    def load_options(self, config: Any) -> dict[str, Any]:
        options = super().load_options(config)
        if saved := getattr(config, "quantization_config", None):
            if not self._is_int8:
                # The checkpoint names a dtype to compute in, which would overrule the one on the label.
                saved["bnb_4bit_compute_dtype"] = str(self.dtype).removeprefix("torch.")
            return options
        settings: dict[str, Any] = (
            {"load_in_8bit": True, "llm_int8_threshold": _INT8_OUTLIER_THRESHOLD}
            if self._is_int8
            else {"load_in_4bit": True, "bnb_4bit_quant_type": self._format, "bnb_4bit_compute_dtype": self.dtype}
        )
        return options | {"quantization_config": BitsAndBytesConfig(**settings)}

    def finish_checkpoint(self, model: Any, skeleton: Callable[[], Any]) -> None:
        """Copy every tensor out of the checkpoint's file, and the unquantized ones into the dtype.

        One tensor still mapped from the file keeps all of it in memory, the weights before quantizing too. And
        transformers leaves a quantized checkpoint's other tensors in the dtype that they were saved in.
        """
        for parameter in model.parameters():
            packed = isinstance(parameter, self._bnb.nn.Params4bit | self._bnb.nn.Int8Params)
            parameter.data = parameter.data.to(parameter.dtype if packed else self.dtype, copy=True)
            if getattr(parameter, "CB", None) is not None:
                parameter.CB = parameter.data  # Another name for the int8 values.
        for tensor in (*model.buffers(), *scales(model)):
            tensor.data = tensor.data.clone()

    def quantize_layer(self, layer: Any, weight: torch.Tensor) -> nn.Module:
        bnb, device = self._bnb.nn, self.target.device
        weight = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
        outputs, inputs = weight.shape
        if self._is_int8:
            new = bnb.Linear8bitLt(inputs, outputs, False, False, _INT8_OUTLIER_THRESHOLD, device="meta")
            new.weight = bnb.Int8Params(weight, requires_grad=False).to(device)
        else:
            settings = {"compress_statistics": False, "quant_type": self._format}
            new = bnb.Linear4bit(inputs, outputs, False, weight.dtype, device="meta", **settings)
            new.weight = bnb.Params4bit(weight, module=new, **settings).to(device)
        new.bias = layer.bias
        quantized: nn.Module = new
        return quantized

    def repack(self, model: Any) -> None:
        for layer in bnb_layers(model).values():
            if self._is_int8:
                layer.forward = partial(_by_rows, layer.forward)
            elif layer.out_features % _PACKED_OUTPUTS or layer.in_features % layer.weight.blocksize:
                layer.support_avx512bf16_for_cpu = False
        # It does so on some CPUs.
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.target.device))

    def observe(self, model: Any) -> tuple[Observed, list[Notice]]:
        layers = list(bnb_layers(model).values())
        if not layers:
            raise Unsupported(f"{self.name} changed nothing: bitsandbytes replaced no layer of this model.")
        observed: Observed = {"layers_quantized": len(layers), **self._kernel(layers[0])}
        if not self._is_int8:
            observed["double_quantization"] = bool(layers[0].weight.quant_state.nested)
        return observed, coverage_warnings(model)

    def compress(self, weight: torch.Tensor) -> Restore:
        return partial(restore_bnb, self.quantize_layer(nn.Linear(1, 1, False, device="meta"), weight.cpu()))

    def _kernel(self, layer: Any) -> Observed:
        """The choice that bitsandbytes makes, which it offers no way to ask for."""
        if (device := layer.weight.device.type) != "cpu":
            kernel = f"bitsandbytes' {device} kernels"
        elif self._is_int8:
            native = torch.backends.cpu.get_cpu_capability() == "AVX512"
            kernel = "int8 product (torch._int_mm)" if native else "int8 values multiplied in float32"
        elif getattr(layer, "support_avx512bf16_for_cpu", False):
            kernel = "bitsandbytes' built-in AVX-512 kernel, which computes in bfloat16"
            return {"quantization_kernel": kernel, "kernel_dtype": "bfloat16"}
        else:
            kernel = "dequantize, then a dense product"
        return {"quantization_kernel": kernel}


@cache
def import_bitsandbytes() -> Any:
    """On some CPUs the import would fetch a kernel from the Hub and run it. Hiding `kernels` keeps its own."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.get("kernels")
    modules["kernels"] = None
    try:
        import bitsandbytes
    finally:
        del modules["kernels"]
        if hidden is not None:
            modules["kernels"] = hidden
    # Its int8 layer logs a line at every call outside float16, and the writing would be timed.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    return bitsandbytes


def _by_rows(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """bitsandbytes' int8 layer takes at most three dimensions, and latent attention gives it four."""
    return forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1]) if x.ndim > 3 else forward(x)


def bnb_layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if type(each).__module__.startswith("bitsandbytes.")}


def restore_bnb(layer: Any) -> torch.Tensor:
    """Its matrix in float32. The layer must not have run, since that may repack it."""
    weight = layer.weight
    if (state := getattr(weight, "quant_state", None)) is not None:
        restored: torch.Tensor = import_bitsandbytes().functional.dequantize_4bit(weight.data, state).float()
    else:
        restored = weight.data * (weight.SCB.float()[:, None] / 127)
    return restored


def scales(model: nn.Module) -> Iterable[torch.Tensor]:
    """The tensors that bitsandbytes keeps beside the parameters: scales, and code tables."""
    for module in model.modules():
        weight = getattr(module, "weight", None)
        state = getattr(weight, "quant_state", None)
        for holder in (weight, getattr(module, "state", None), state, getattr(state, "state2", None)):
            found = (getattr(holder, name, None) for name in ("SCB", "absmax", "code", "offset"))
            yield from (tensor for tensor in found if isinstance(tensor, torch.Tensor))


_QUANTIZERS = {
    Library.TRANSFORMERS: Quantizer,
    Library.GENBENCH: IntegerQuantizer,
    Library.BITSANDBYTES: BnbQuantizer,
    Library.GGUF: GgufQuantizer,
}


def quantizer_for(name: str, dtype: torch.dtype, target: Target) -> Quantizer:
    if stored_format.is_label(name):
        return stored.StoredQuantizer(name, dtype, target)
    kind = Fp8Quantizer if name == "fp8" else _QUANTIZERS[library_of(name)]
    return kind(name, dtype, target)
