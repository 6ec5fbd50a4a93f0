"""Applying `--quantize int8` or `int4` to a model, and saying what came of it."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from genbench.kernels.linear import linear_library
from genbench.models.integer_layers import DynamicLinear, IntegerLinear, TiedEmbedding, integer_layer
from genbench.report.schema import Notice, Observed
from genbench.spec.case import Scheme
from genbench.spec.errors import Unsupported, summarize
from genbench.targets.base import Target

BITS = {"int8": 8, "int4": 4}
# It chooses the token, so its errors cost the most.
_HEAD_BITS = 8
RESTORED_WEIGHTS = Notice(
    code="restored_weights",
    message="each step restored the quantized weights to the dtype, which saves memory but costs time",
    remedy="Only --engine compiled reads them as they are: at batch 1, or at up to 256 on a GPU from Ampere on.",
)


def scheme_on(target: Target, quantization: str) -> Scheme | None:
    if quantization not in BITS or not target.runs_torch:
        return None
    return "dynamic" if target.kernel_instructions() else "weight-only"


def build_kernel(target: Target, quantization: str, dtype: torch.dtype) -> None:
    """Every engine needs it, as it would a library, so it counts as no engine's compiling."""
    if quantization in BITS and (instructions := target.kernel_instructions()):
        linear_library(instructions.name, dtype)


def quantize_layer(layer: Any, weight: torch.Tensor, bits: int, dtype: torch.dtype, target: Target) -> IntegerLinear:
    """What `layer` becomes, had it held `weight`."""
    return integer_layer(weight.T if isinstance(layer, Conv1D) else weight, layer.bias, bits, dtype, target)


def quantize_head(model: Any, dtype: torch.dtype, target: Target) -> None:
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if type(head) is not nn.Linear:
        return
    quantized = quantize_layer(head, head.weight.data, _HEAD_BITS, dtype, target)
    tied = _is_tied(model) and not keeps_tied_table(model)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is head:
            model.set_submodule(name, quantized)
        elif tied and module is table:
            model.set_submodule(name, TiedEmbedding(quantized, float(getattr(table, "embed_scale", 1))))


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


def move_the_rest(model: Any, dtype: torch.dtype, target: Target) -> None:
    """Copies, since one tensor that is still mapped from the checkpoint keeps all of its file in memory."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "bias" or not isinstance(module, IntegerLinear):
                parameter.data = parameter.data.to(target.device, dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(target.device, copy=True)
    model.config.dtype = dtype


def observe(model: Any, quantization: str, target: Target) -> tuple[Observed, list[Notice]]:
    """Raises Unsupported if the model cannot run on such layers."""
    layers = [each for each in model.modules() if isinstance(each, IntegerLinear)]
    versions = [each.weight._version for each in layers]
    try:
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=target.device))
    except Exception as error:
        if target.is_out_of_memory(error):
            raise
        raise Unsupported(
            f"this architecture does not run on {quantization} layers ({summarize(error, 160)}). Drop --quantize."
        ) from error
    # RWKV, for one, rescales its weights at the first call.
    if versions != [each.weight._version for each in layers]:
        raise Unsupported(f"this architecture edits its weights, which {quantization} layers ignore. Drop --quantize.")
    own = isinstance(layers[0], DynamicLinear)
    observed: Observed = {
        "layers_quantized": len(layers),
        "quantization_kernel": f"genbench's, for {layers[0].instructions}" if own else "torch's operators",
        "head_quantization": f"int{_HEAD_BITS}" if model.get_output_embeddings() in layers else "none",
    }
    return observed, _coverage_warnings(model, layers) + ([] if own else [RESTORED_WEIGHTS])


def _coverage_warnings(model: Any, layers: list[IntegerLinear]) -> list[Notice]:
    others = [each for each in model.modules() if not isinstance(each, IntegerLinear | nn.Embedding)]
    left = sum(each.numel() for module in others for each in module.parameters(recurse=False))
    if (share := left / (left + sum(each.in_features * each.out_features for each in layers))) < 0.1:
        return []
    message = f"{share:.0%} of the weights are in no linear layer, and were not quantized"
    return [Notice(code="partly_quantized", message=message, remedy="Judge its size by weights_bytes.")]
