"""Loading a causal language model in one variant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from genbench.models import bnb_quantization as bnb
from genbench.models import integer_quantization as integers
from genbench.models.inspection import build_skeleton, load_config
from genbench.models.plain_weights import weights_folder
from genbench.models.quantization import candidates, observe
from genbench.models.random_weights import build_random
from genbench.report.schema import Compilation, Notice, Observed
from genbench.spec.errors import ModelUnavailable, Unsupported, summarize
from genbench.spec.model import Assignment, ModelInfo
from genbench.targets.base import Target


@dataclass
class LoadedModel:
    module: Any
    weights_bytes: int
    observed: Observed
    warnings: list[Notice]
    # For a model that was compiled before it was loaded.
    compilation: Compilation | None = None


def import_model_code(assignment: Assignment, target: Target) -> None:
    """transformers imports an architecture on first use, which takes seconds that are not the model's."""
    if assignment.quantization in bnb.BITSANDBYTES:
        bnb.import_bitsandbytes()
    integers.build_kernel(target, assignment.quantization, getattr(torch, assignment.dtype))
    trust = assignment.trust_remote_code
    build_skeleton(load_config(assignment.model.source, trust_remote_code=trust), trust_remote_code=trust)
    # Nor is merging an adapter, which is done once.
    weights_folder(assignment.model.source)
    target.release_freed_memory()


def load_model(assignment: Assignment, target: Target, edit_config: Callable[[Any], None] | None = None) -> LoadedModel:
    info, quantization, trust = assignment.model, assignment.quantization, assignment.trust_remote_code
    dtype: torch.dtype = getattr(torch, assignment.dtype)
    config = load_config(info.source, trust_remote_code=trust)
    if edit_config:
        edit_config(config)
    if quantization in bnb.BITSANDBYTES:
        bnb.import_bitsandbytes()  # Before transformers does, with the Hub in reach.
    warnings: list[Notice] = []
    if info.facts.random_weights:
        vars(config).pop("quantization_config", None)
        model = build_random(config, dtype, quantization, assignment.request.seed, target, trust_remote_code=trust)
    else:
        model, warnings = load_checkpoint(info, config, dtype, quantization, target, trust)
    model.eval().requires_grad_(False)
    # The checkpoint's own settings (sampling, beams, penalties, EOS) would change the work unseen.
    model.generation_config = GenerationConfig()
    if quantization in bnb.BITSANDBYTES:
        # On some CPUs bitsandbytes repacks its weights at the first call, which is part of loading them.
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=target.device))
    if (held := model.get_input_embeddings().weight.dtype) != dtype:
        raise Unsupported(f"the checkpoint stays in {held}, not {assignment.dtype}. Use that as the --dtype.")
    # Keyed on the address, so that tied tensors count once.
    tensors = {each.data_ptr(): each for each in (*model.parameters(), *bnb.scales(model))}
    target.make_resident(list(tensors.values()))
    target.synchronize()
    observed, doubts = observe(model, quantization, dtype, target)
    return LoadedModel(
        module=model,
        weights_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        observed={"attention": model.config._attn_implementation, **observed},
        warnings=warnings + doubts,
    )


def load_for_training(assignment: Assignment, target: Target) -> LoadedModel:
    """In float32, whatever it will compute in."""
    model = load_model(assignment.model_copy(update={"dtype": "float32"}), target, _switch_off_dropout)
    model.module.train().requires_grad_(True)
    return model


def _switch_off_dropout(config: Any) -> None:
    """Each engine would drop other values, and no loss could be held to another."""
    for part in (config, config.get_text_config(decoder=True)):
        for name, value in list(vars(part).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(part, name, 0.0)


def load_checkpoint(
    info: ModelInfo, config: Any, dtype: torch.dtype, quantization: str, target: Target, trust_remote_code: bool
) -> tuple[Any, list[Notice]]:
    name = info.facts.name
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": target.device}}
    if info.checkpoint_quantization in ("bnb-nf4", "bnb-fp4"):
        # The checkpoint names a dtype to compute in, which would overrule the one on the label.
        config.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif quantization in integers.BITS:
        # As it was saved, it is only mapped from its file: the device never holds more than the result.
        options = {"dtype": "auto", "device_map": {"": "cpu"}}
    elif quantization != "none" and not info.checkpoint_quantization:
        options["quantization_config"] = bnb.loading_config(quantization, dtype)
    try:
        model, outcome = AutoModelForCausalLM.from_pretrained(
            weights_folder(info.source),
            config=config,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except ImportError as error:
        raise Unsupported(f"{name} needs a package that is not installed ({summarize(error)}).") from error
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise ModelUnavailable(
            f"the weights of {name} do not have the sizes that its config.json gives. Use the config saved with them."
        ) from error
    if missing := sorted(outcome["missing_keys"]):
        # transformers fills them with random values, and the result would pass for the real model's.
        raise ModelUnavailable(
            f"{name} lacks {len(missing)} of the tensors that {type(model).__name__} needs, such as {missing[0]}. "
            "Use a whole causal checkpoint, or measure its architecture with --random-weights."
        )
    if quantization in bnb.BITSANDBYTES:
        bnb.detach_from_checkpoint(model, dtype)
    elif quantization in integers.BITS:
        _round_to_integers(model, integers.BITS[quantization], dtype, target, trust_remote_code)
    warnings = []
    if unused := sorted(outcome["unexpected_keys"]):
        message = f"{len(unused)} tensors of the checkpoint did not run, such as {unused[0]}"
        warnings.append(Notice(code="unused_tensors", message=message, remedy="Check that its config.json is its own."))
    return model, warnings


def _round_to_integers(model: Any, bits: int, dtype: torch.dtype, target: Target, trust_remote_code: bool) -> None:
    for name in list(candidates(model)):
        layer = model.get_submodule(name)
        model.set_submodule(name, integers.quantize_layer(layer, layer.weight.data, bits, dtype, target))
    skeleton = build_skeleton(model.config, trust_remote_code=trust_remote_code, dtype=dtype)
    for name, like in skeleton.named_buffers():
        # Some follow the model's dtype, and some, such as rotary frequencies, must not.
        model.get_buffer(name).data = model.get_buffer(name).data.to(like.dtype)
    integers.quantize_head(model, dtype, target)
    integers.move_the_rest(model, dtype, target)
