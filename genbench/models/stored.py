"""Running a checkpoint that is stored as compressed-tensors, fp8, AWQ, GPTQ or MXFP4.

transformers' own layers for these unpack the weights anyway, or need a kernel from the Hub or one that nvcc builds at
the first call. So it is given the tensors of a plain checkpoint. Where one of genbench's layers takes the codes as they
are, that then stands in for the linear layer. Everything else is unpacked to the dtype as it loads.
"""

import importlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from genbench.core.case import Notice
from genbench.core.errors import ModelUnavailable, Unsupported, summarize
from genbench.core.observed import Observed, WarningCode
from genbench.kernels.gpu_fp8 import WIDTH_MULTIPLE
from genbench.models import experts, fp8, integer, stored_format, wrappers
from genbench.models.grouped import GroupedLinear
from genbench.models.info import QUANTIZATIONS, ModelInfo
from genbench.models.integer import GROUP, IntegerLinear, Rounded
from genbench.models.quantizer import Fp8Quantizer, IntegerQuantizer, Quantizer, quantizable_layers
from genbench.models.stored_format import StoredFormat
from genbench.models.stored_tensors import (
    EXPERT_ROLES,
    Parts,
    Stored,
    StoredExperts,
    StoredMatrix,
    read_checkpoint,
    stack_experts,
)
from genbench.models.weights import plain_tensors
from genbench.targets.base import Target

REMEDY = "Measure it with `genbench serve` on vLLM, or name its unquantized checkpoint, with --quantize."
_NEED_THE_PACKAGE = ("compressed-tensors", "awq", "gptq")
# Only a kernel that rounds activations or the KV cache by the checkpoint's own scales reads these.
_CALIBRATION = tuple(
    f"{what}_{part}"
    for what in (".input", ".input_global", ".output", "activation", ".q", ".k", ".v", ".kv")
    for part in ("scale", "zero_point")
)
_HOST = torch.device("cpu")


def readable_format(info: ModelInfo, skeleton: Any) -> StoredFormat:
    """From the config alone. Raises Unsupported."""
    stored = stored_format.read(info.source.config)
    assert stored is not None
    start = f"{info.facts.name} is stored as {stored.label}"
    if transformers.__version__.startswith("4."):
        raise Unsupported(f"{start}, which needs transformers 5. Upgrade it, or use the CPU or CUDA image.")
    if problem := stored.problem or _why_not_on(skeleton, stored):
        raise Unsupported(f"{start}, which genbench cannot read: {problem}. {REMEDY}")
    if stored.method in _NEED_THE_PACKAGE and not importlib.util.find_spec("compressed_tensors"):
        raise Unsupported(
            f"{start}, which needs the compressed-tensors package. Install genbench[quantized], or use an image."
        )
    return stored


def _why_not_on(skeleton: Any, stored: StoredFormat) -> str | None:
    from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

    family = skeleton.config.model_type
    if stored.method == "awq" and family in AWQ_SCALES_MAPPINGS:
        return f"AWQ scales the activation function of a {family} model too"
    if stored.method in ("awq", "gptq") and any(isinstance(each, Conv1D) for each in skeleton.modules()):
        return f"a {family} model holds its matrices transposed"
    return None


def holding(stored: StoredFormat, skeleton: Any, dtype: str, target: Target) -> str:
    """The quantization whose layers will hold it on this target, or "none" if it will be unpacked."""
    has_fp8 = False
    if stored.layout == "fp8":
        with suppress(Unsupported):
            fp8.check_supported(target, dtype)
            has_fp8 = True
    return "none" if _is_rearranged(skeleton) else stored.held_as(has_fp8, bool(experts.packed_weights(skeleton)))


def _is_rearranged(skeleton: Any) -> bool:
    """Whether transformers splits or joins its matrices as it loads them, other than to stack experts."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    def stacks(converter: Any) -> bool:
        of_an_expert = re.compile(rf"experts\W+({'|'.join(EXPERT_ROLES)})\W+weight")
        only_stacks = all(isinstance(each, MergeModulelist | Concatenate) for each in converter.operations)
        return only_stacks and all(map(of_an_expert.search, converter.source_patterns))

    return not all(stacks(each) for each in get_model_conversion_mapping(skeleton) if isinstance(each, WeightConverter))


class Reordered(nn.Module):
    """For activation order. The layer holds its inputs group by group, and so takes them in that order."""

    order: torch.Tensor

    def __init__(self, layer: IntegerLinear, order: torch.Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("order", order, persistent=False)

    @property
    def weight(self) -> torch.Tensor:
        return self.layer.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.layer(x.index_select(-1, self.order))
        return out


class StoredQuantizer(Quantizer):
    def __init__(self, name: str, dtype: torch.dtype, target: Target) -> None:
        super().__init__(name, dtype, target)
        self._held = "none"
        # Once a model is loaded, by the names of its parameters that are only stand-ins.
        self.deferred: dict[str, Stored] = {}
        self._is_transposed = False

    def build_kernel(self) -> None:
        if not self.name.startswith(("stored-fp8", "mxfp")):
            importlib.import_module("compressed_tensors")

    def from_pretrained(self, info: ModelInfo, skeleton: Any, **options: Any) -> Any:
        """As transformers' own, with `output_loading_info`. The model is on the host until `finish_checkpoint`."""
        config, self._held = skeleton.config, info.held_as or "none"
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        matrices, tensors = self._read(info, skeleton)
        stored: dict[str, Stored] = {}
        with self._reading("a matrix"):
            if _is_rearranged(skeleton):
                tensors |= {name: self.restore(name, each, _HOST) for name, each in matrices.items()}
            else:
                stored = stack_experts(matrices) if experts.packed_weights(skeleton) else dict(matrices)
                self._is_transposed = _stacks_are_transposed(stored, skeleton)
                tensors |= {name: self._stand_in(each.shape) for name, each in stored.items()}
        options |= {"config": config, "state_dict": tensors, "device_map": {"": _HOST}}
        model, outcome = type(skeleton).from_pretrained(None, **options)
        outcome["unexpected_keys"] = [key for key in outcome["unexpected_keys"] if not key.endswith(_CALIBRATION)]
        # transformers renames tensors, so each stand-in is known by its address.
        by_address = {tensors[name].data_ptr(): each for name, each in stored.items()}
        found = ((name, by_address.get(each.data_ptr())) for name, each in model.named_parameters())
        self.deferred = {name: each for name, each in found if each}
        others = (each for each in model.parameters() if each.numel() and each.data_ptr() not in by_address)
        if any(each[(0,) * each.ndim].isnan() for each in others if each.ndim > 1):
            raise Unsupported(f"transformers converts some of this architecture's {self.name} matrices. {REMEDY}")
        return model, outcome

    def _read(self, info: ModelInfo, skeleton: Any) -> tuple[dict[str, StoredMatrix], Parts]:
        matrices, rest = read_checkpoint(dict(plain_tensors(info.source)), readable_format(info, skeleton))
        if not matrices:
            raise ModelUnavailable(
                f"the config.json of {info.facts.name} says {self.name}, and none of its weights is stored so. "
                "Use the config saved with them, or remove its quantization_config."
            )
        # AutoGPTQ saves a bias of zeros for each layer that has none.
        wanted = {tuple(name.split(".")[-2:]) for name, _ in skeleton.named_parameters()}
        for name in (f"{each.removesuffix('weight')}bias" for each in matrices):
            if name in rest and tuple(name.split(".")[-2:]) not in wanted and not rest[name].any():
                del rest[name]
        if not wrappers.is_unwrapped(skeleton.config):
            return matrices, rest
        names = wrappers.text_names([*matrices, *rest])
        matrices = {names[name]: each for name, each in matrices.items() if name in names}
        return matrices, wrappers.text_tensors(skeleton.config, rest.items())

    def _stand_in(self, shape: tuple[int, ...]) -> torch.Tensor:
        """It takes no memory, and would spoil any output that it reached."""
        return self._as_held(torch.full((), torch.nan, dtype=self.dtype).expand(shape))

    def _as_held(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if weight.ndim == 3 and self._is_transposed else weight

    def restore(self, name: str, stored: Stored, device: torch.device) -> torch.Tensor:
        with self._reading(name):
            return self._as_held(stored.restore(device, self.dtype)).contiguous()

    def finish_checkpoint(self, model: Any, skeleton: Callable[[], Any]) -> None:
        layers, stacks = quantizable_layers(model), experts.packed_weights(model)
        while self.deferred:
            name, stored = self.deferred.popitem()
            path, _, attribute = name.rpartition(".")
            owner, (*_, outputs, inputs) = model.get_submodule(path), stored.shape
            stays_packed = self._held != "none" and not (inputs % GROUP or outputs % WIDTH_MULTIPLE)
            with self._reading(name):
                if stays_packed and path in layers and isinstance(stored, StoredMatrix):
                    model.set_submodule(path, self._linear(stored, owner.bias))
                elif stays_packed and name in stacks and isinstance(stored, StoredExperts):
                    delattr(owner, attribute)
                    each = stored.rounded(QUANTIZATIONS[self._held].bits, self.device)
                    built = map(partial(self._layer, (outputs, inputs), None), each)
                    owner.add_module(attribute, GroupedLinear(built, len(stored.experts)))
                else:
                    getattr(owner, attribute).data = self.restore(name, stored, self.device)
        if any(isinstance(each, GroupedLinear) for each in model.modules()):
            experts.run_quantized(model)
        self.move_to_device(model, skeleton)

    def _linear(self, stored: StoredMatrix, bias: nn.Parameter | None) -> nn.Module:
        coded = stored.coded(self.device)
        layer = self._layer(stored.shape, bias, coded.rounded(QUANTIZATIONS[self._held].bits))
        return layer if (order := coded.order()) is None else Reordered(layer, order)

    def _layer(self, shape: tuple[int, ...], bias: nn.Parameter | None, rounded: Rounded) -> IntegerLinear:
        if rounded.codes.is_floating_point() != (self._held == "fp8"):
            raise ValueError(f"its codes are {rounded.codes.dtype}")
        layer: IntegerLinear
        absent = torch.empty(shape, device="meta")
        if self._held == "fp8":
            layer = fp8.Fp8Linear(absent, bias, torch.empty(0, dtype=self.dtype, device=self.device))
        else:
            layer = integer.integer_layer(absent, bias, QUANTIZATIONS[self._held].bits, self.dtype, self.target)
        layer.hold(rounded)
        return layer

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, ValueError, ZeroDivisionError, RuntimeError) as error:
            if self.target.is_out_of_memory(error):
                raise
            raise ModelUnavailable(
                f"{what} of the checkpoint is not stored as {self.name}, which its config.json says "
                f"({summarize(error, 160)}). Use the whole checkpoint, with the config that was saved with it."
            ) from error

    def observe(self, model: Any) -> tuple[Observed, list[Notice]]:
        if self._held == "none":
            dtype = str(self.dtype).removeprefix("torch.")
            message = (
                f"its {self.name} weights were unpacked to {dtype} as they loaded, so these figures are those of "
                "plain weights, and say nothing of the format's speed or size"
            )
            remedy = "genbench has no kernel for this format, model and device. `genbench serve` on vLLM may have."
            warning = Notice(code=WarningCode.UNPACKED_WEIGHTS, message=message, remedy=remedy)
            return {"layers_quantized": 0, "quantization_kernel": f"none: unpacked to {dtype} at load"}, [warning]
        if not any(isinstance(each, IntegerLinear) for each in model.modules()):
            raise Unsupported(f"none of its {self.name} layers has widths that are multiples of {GROUP}. {REMEDY}")
        own = Fp8Quantizer if self._held == "fp8" else IntegerQuantizer
        observed, warnings = own(self._held, self.dtype, self.target).observe(model)
        message = (
            f"its {self.name} codes ran in genbench's {self._held} layers, at "
            f"{8 * QUANTIZATIONS[self._held].bytes_per_weight:g} bits a weight, and not on the format's own kernels"
        )
        remedy = "`genbench serve` on vLLM times those."
        repacked = Notice(code=WarningCode.REPACKED_WEIGHTS, message=message, remedy=remedy)
        return observed | {"held_as": self._held}, [repacked, *warnings]


class StoredReference(StoredQuantizer):
    """For the output check, which unpacks each of `deferred` for the moment that it is used."""

    def finish_checkpoint(self, model: Any, skeleton: Callable[[], Any]) -> None:
        pass


def _stacks_are_transposed(stored: dict[str, Stored], skeleton: Any) -> bool:
    """Whether the model holds its experts the other way round. Of a layer's two stacks, at most one is square."""
    held = {name.rpartition(".")[2]: each.shape for name, each in experts.packed_weights(skeleton).items()}
    shapes = ((held.get(name.rpartition(".")[2]), each.shape) for name, each in stored.items())
    return any(ours is not None and ours != theirs for ours, theirs in shapes)
