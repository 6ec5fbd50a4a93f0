"""The quantizer that every format extends, the layers that it takes, and genbench's own formats."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from genbench.core.case import Notice
from genbench.core.errors import Unsupported, summarize
from genbench.core.observed import Observed, WarningCode
from genbench.kernels.cpu import linear_library
from genbench.kernels.gpu_fp8 import restore_fp8, round_to_fp8
from genbench.models import experts, fp8, integer
from genbench.models.grouped import GroupedLinear
from genbench.models.info import FORMATS, HEAD_QUANTIZATION, QUANTIZATIONS
from genbench.models.integer import ALL, RESTORED_WEIGHTS, IntegerLinear, TiedEmbedding
from genbench.targets.base import Target

# Rounding for the reference takes several float32 copies of this many values, at a time.
ROUNDING_BLOCK = 2**22

# Small layers of Mamba and Gemma 3n, whose weights the model reads itself.
_READ_AS_WEIGHTS = (".dt_proj", ".prediction_coefs", ".correction_coefs")

# Gives a matrix in float32.
Restore = Callable[[], torch.Tensor]


def quantizable_layers(model: Any) -> dict[str, Any]:
    """The linear layers but the output head, which bitsandbytes leaves as it is, and a mixture's routers."""
    head, routers = model.get_output_embeddings(), experts.routers(model)
    return {
        name: module
        for name, module in model.named_modules()
        if _only_multiplies(module)
        and module is not head
        and name not in routers
        and not name.endswith(_READ_AS_WEIGHTS)
    }


def _only_multiplies(layer: nn.Module) -> bool:
    """Other subclasses of nn.Linear compute something more."""
    if isinstance(layer, nn.Linear):
        return type(layer).__name__ in ("Linear", "FalconLinear")
    return isinstance(layer, Conv1D)


def quantizable_experts(model: Any, quantization: str) -> dict[str, nn.Parameter]:
    """The packed weights of experts that this quantization takes."""
    return experts.packed_weights(model) if quantization in FORMATS and FORMATS[quantization].experts else {}


def is_transposed(layer: nn.Module) -> bool:
    """Whether it holds its matrices as inputs by outputs."""
    return isinstance(layer, Conv1D) or experts.is_transposed(layer)


def keeps_tied_table(model: Any) -> bool:
    """A table that does more than look up and scale cannot be read from the int8 head."""
    if not _is_tied(model):
        return False
    kind = type(model.get_input_embeddings())
    scales = kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("ScaledWordEmbedding")
    return not (kind is nn.Embedding or scales)


def _is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return type(head) is nn.Linear and head.weight is getattr(model.get_input_embeddings(), "weight", None)


def head_layers(model: Any) -> dict[str, Any]:
    """By each of their names, the layers that an int8 head stands for: the head, and a table that can read it."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return {}
    table = model.get_input_embeddings() if _is_tied(model) and not keeps_tied_table(model) else None
    return {name: each for name, each in model.named_modules(remove_duplicate=False) if each is head or each is table}


def quantized_weights(model: Any, quantization: str) -> dict[str, str]:
    """The quantization of each weight that has one, by name."""
    if quantization == "none":
        return {}
    kinds = dict.fromkeys(quantizable_layers(model), quantization)
    if head := FORMATS[quantization].head:
        kinds |= dict.fromkeys(head_layers(model), head)
    packed = dict.fromkeys(quantizable_experts(model, quantization), quantization)
    return {f"{name}.weight": kind for name, kind in kinds.items()} | packed


class Quantizer:
    """Leaves the weights as transformers loads them: plain, or in a format of the checkpoint's own."""

    def __init__(self, name: str, dtype: torch.dtype, target: Target) -> None:
        self.name, self.dtype, self.target = name, dtype, target
        # Where a layer's weight must be when it is quantized.
        self.device = target.device

    def build_kernel(self) -> None:
        """Every engine needs it, as it would a library, so it counts as no engine's compiling."""

    def load_options(self, config: Any) -> dict[str, Any]:
        """Those of from_pretrained. It may edit the config."""
        return {"dtype": self.dtype, "device_map": {"": self.target.device}}

    def loading(self) -> AbstractContextManager[object]:
        """Around whatever gives a model its weights."""
        return nullcontext()

    def finish_checkpoint(self, model: Any, skeleton: Callable[[], Any]) -> None:
        """After from_pretrained."""

    def move_to_device(self, model: Any, skeleton: Callable[[], Any]) -> None:
        """For a model that was built on the host, once its layers are done: all the rest, the head included."""
        for name, like in skeleton().named_buffers():
            # Some follow the model's dtype, and some, such as rotary frequencies, must not.
            model.get_buffer(name).data = model.get_buffer(name).data.to(like.dtype)
        self.quantize_head(model)
        # Copies, since one tensor that is still mapped from the checkpoint keeps all of its file in memory.
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if name == "bias" or not isinstance(module, IntegerLinear):
                    parameter.data = parameter.data.to(self.device, self.dtype, copy=True)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device, copy=True)
        model.config.dtype = self.dtype

    def shard_layer(self, layer: nn.Linear, weight: torch.Tensor, columns: slice) -> nn.Module:
        """What `layer` becomes on a tensor-parallel rank that keeps these inputs of `weight`."""
        kept = weight[:, columns].to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        layer.weight = nn.Parameter(kept, requires_grad=False)
        layer.out_features, layer.in_features = kept.shape
        return layer

    def quantize_layer(self, layer: Any, weight: torch.Tensor) -> nn.Module:
        """What `layer` becomes, had it held `weight`."""
        raise NotImplementedError

    def quantize_experts(self, model: Any) -> None:
        """Once it has all its weights."""

    def quantize_head(self, model: Any) -> None:
        """Once the other layers are done."""

    def repack(self, model: Any) -> None:
        """Do now whatever the first call would do to the weights, since that is part of loading them."""

    def observe(self, model: Any) -> tuple[Observed, list[Notice]]:
        """What the loaded model holds. Raises Unsupported if that is not what the label says."""
        if self.name == "none":
            return {"layers_quantized": 0}, []
        # Without the right device, transformers turns some formats back into plain weights.
        if all(tensor.dtype in (self.dtype, torch.float32) for tensor in model.state_dict().values()):
            raise Unsupported(f"transformers cannot keep {self.name} weights quantized on this device.")
        return {"quantization_kernel": f"chosen by transformers for {self.name}"}, []

    def compress(self, weight: torch.Tensor) -> Restore:
        """Round a matrix of outputs by inputs as loading would, and hold it in that form."""
        return (weight if holds(self.dtype, weight.dtype) else weight.to(self.dtype)).float


class OwnQuantizer(Quantizer):
    """What genbench's own formats share: each layer is rounded on its way to the device."""

    def load_options(self, config: Any) -> dict[str, Any]:
        # As it was saved, it is only mapped from its file: the device never holds more than the result.
        return {"dtype": "auto", "device_map": {"": "cpu"}}

    def finish_checkpoint(self, model: Any, skeleton: Callable[[], Any]) -> None:
        for name in list(quantizable_layers(model)):
            layer = model.get_submodule(name)
            model.set_submodule(name, self.quantize_layer(layer, layer.weight.data))
        self.quantize_experts(model)
        self.move_to_device(model, skeleton)

    def quantize_layer(self, layer: Any, weight: torch.Tensor) -> nn.Module:
        return self.shard_layer(layer, weight.T if isinstance(layer, Conv1D) else weight, ALL)

    def _check_runs(self, model: Any, layers: list[IntegerLinear]) -> None:
        versions = [each.weight._version for each in layers]
        try:
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device))
        except Exception as error:
            if self.target.is_out_of_memory(error):
                raise
            raise Unsupported(
                f"this architecture does not run on {self.name} layers ({summarize(error, 160)}). Drop --quantize."
            ) from error
        # RWKV, for one, rescales its weights at the first call.
        if versions != [each.weight._version for each in layers]:
            raise Unsupported(f"this architecture edits its weights, which {self.name} layers ignore. Drop --quantize.")


class IntegerQuantizer(OwnQuantizer):
    """genbench's own int8 and int4."""

    def __init__(self, name: str, dtype: torch.dtype, target: Target) -> None:
        super().__init__(name, dtype, target)
        # By the empty parameter that holds their place.
        self._rounded_experts: dict[nn.Parameter, GroupedLinear] = {}
        self._rounding = Lock()

    def build_kernel(self) -> None:
        if instructions := self.target.kernel_instructions():
            linear_library(instructions.name, self.dtype)
        elif self.target.kernel_multiprocessors():
            # The layers would import it as they are made, within the loading time.
            import genbench.kernels.gpu_matmul  # noqa: F401

    def shard_layer(self, layer: nn.Linear, weight: torch.Tensor, columns: slice) -> IntegerLinear:
        bits = QUANTIZATIONS[self.name].bits
        return integer.integer_layer(weight, layer.bias, bits, self.dtype, self.target, columns)

    def loading(self) -> AbstractContextManager[object]:
        def round_now(module: nn.Module, weight: nn.Parameter) -> None:
            self._rounded_experts[weight] = self._grouped(module, weight)
            weight.data = weight.new_empty(0, 0, 0)

        return experts.on_arrival(round_now)

    def quantize_experts(self, model: Any) -> None:
        for name, weight in experts.packed_weights(model).items():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, attribute)
            module.add_module(attribute, self._rounded_experts.pop(weight, None) or self._grouped(module, weight))
        experts.run_quantized(model)

    def _grouped(self, module: nn.Module, weight: nn.Parameter) -> GroupedLinear:
        matrices = weight.data.mT if is_transposed(module) else weight.data
        bits = QUANTIZATIONS[self.name].bits
        layers = (integer.integer_layer(each.contiguous(), None, bits, self.dtype, self.target) for each in matrices)
        with self._rounding:
            return GroupedLinear(layers, len(matrices))

    def quantize_head(self, model: Any) -> None:
        if not (layers := head_layers(model)):
            return
        head = model.get_output_embeddings()
        quantized = IntegerQuantizer(HEAD_QUANTIZATION, self.dtype, self.target).quantize_layer(head, head.weight.data)
        assert isinstance(quantized, IntegerLinear)
        for name, layer in layers.items():
            scale = float(getattr(layer, "embed_scale", 1))
            model.set_submodule(name, quantized if layer is head else TiedEmbedding(quantized, scale))

    def observe(self, model: Any) -> tuple[Observed, list[Notice]]:
        layers = [each for each in model.modules() if isinstance(each, IntegerLinear)]
        self._check_runs(model, layers)
        own = self.target.kernel_instructions()
        observed: Observed = {
            "layers_quantized": len(layers),
            "quantization_kernel": f"genbench's, for {own.name}" if own else "torch's operators",
            "head_quantization": HEAD_QUANTIZATION if model.get_output_embeddings() in layers else "none",
        }
        return observed, coverage_warnings(model) + ([] if own else [RESTORED_WEIGHTS])

    def compress(self, weight: torch.Tensor) -> Restore:
        bits, shape, device = QUANTIZATIONS[self.name].bits, weight.shape, weight.device
        rows = max(1, ROUNDING_BLOCK // shape[-1])
        # Each output is rounded on its own, so packed experts pass for one tall matrix.
        blocks = [integer.ROUNDERS[bits](block) for block in weight.flatten(0, -2).split(rows)]

        def restore() -> torch.Tensor:
            whole = torch.empty(shape, dtype=torch.float32, device=device)
            for part, block in zip(whole.flatten(0, -2).split(rows), blocks, strict=True):
                part.copy_(integer.restore(*block, bits)[:, : shape[-1]])
            return whole

        return restore


class Fp8Quantizer(OwnQuantizer):
    """The head stays as it is, as it does where fp8 is deployed."""

    def shard_layer(self, layer: nn.Linear, weight: torch.Tensor, columns: slice) -> fp8.Fp8Linear:
        return fp8.Fp8Linear(weight, layer.bias, torch.empty(0, dtype=self.dtype, device=self.device), columns)

    def observe(self, model: Any) -> tuple[Observed, list[Notice]]:
        layers = [each for each in model.modules() if isinstance(each, IntegerLinear)]
        self._check_runs(model, layers)
        observed: Observed = {
            "layers_quantized": len(layers),
            "quantization_kernel": fp8.KERNEL,
            "head_quantization": "none",
        }
        return observed, coverage_warnings(model)

    def compress(self, weight: torch.Tensor) -> Restore:
        return partial(restore_fp8, *round_to_fp8(weight))


def coverage_warnings(model: Any) -> list[Notice]:
    """Where much of a model was left plain. A plain head does not count, since `head_quantization` tells of it."""
    kinds = IntegerLinear | nn.Linear | Conv1D | nn.Embedding
    layers: list[Any] = [each for each in model.modules() if isinstance(each, kinds)]
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    left = sum(each.numel() for each in model.parameters() if each not in in_layers)
    quantized = sum(
        each.in_features * each.out_features * getattr(each, "num_experts", 1)
        for each in layers
        if hasattr(each, "in_features") and type(each) is not nn.Linear
    )
    if (share := left / (left + quantized)) < 0.1:
        return []
    if experts.packed_weights(model):
        message = f"the experts were not quantized, which leaves {share:.0%} of the weights as they were"
        remedy = "--quantize int8 and int4 take experts too."
    else:
        message = f"{share:.0%} of the weights are in no linear layer, and were not quantized"
        remedy = "Judge its size by weights_bytes."
    return [Notice(code=WarningCode.PARTLY_QUANTIZED, message=message, remedy=remedy)]


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide
