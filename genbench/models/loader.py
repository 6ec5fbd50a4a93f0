"""Loading a model in one variant, from a checkpoint or with seeded random weights."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.pytorch_utils import Conv1D

from genbench.core.case import Compilation, Notice
from genbench.core.errors import ModelUnavailable, Unsupported, summarize
from genbench.core.observed import Observed, WarningCode
from genbench.core.shapes import DRAWS_EACH_EXPERT
from genbench.models import experts, quirks, wrappers
from genbench.models.info import CaseConfig, ModelInfo, ModelSource
from genbench.models.inspection import build_model, build_skeleton, load_config
from genbench.models.integer import ALL
from genbench.models.quantization import quantizer_for, scales
from genbench.models.quantizer import Quantizer, quantizable_experts, quantizable_layers
from genbench.models.shards import take_shard
from genbench.models.stored import StoredQuantizer
from genbench.models.weights import plain_tensors, weights_folder
from genbench.targets.base import Target

_STANDARD_DEVIATION = 0.02
# Values are drawn in float32 a block at a time, so that every dtype holds the same model, rounded.
_BLOCK = 2**18


@dataclass
class LoadedModel:
    module: Any
    weights_bytes: int
    observed: Observed
    warnings: list[Notice]
    # For a model that was compiled before it was loaded.
    compilation: Compilation | None = None


def import_model_code(case_config: CaseConfig, target: Target) -> None:
    """transformers imports an architecture on first use, which takes seconds that are not the model's."""
    for name in filter(None, (case_config.quantization, case_config.model.held_as)):
        quantizer_for(name, getattr(torch, case_config.dtype), target).build_kernel()
    trust = case_config.trust_remote_code
    build_skeleton(load_config(case_config.model.source, trust_remote_code=trust), trust_remote_code=trust)
    # Nor is merging an adapter, which is done once.
    if target.ranks.rank == 0:
        weights_folder(case_config.model.source)
    target.release_freed_memory()


def load_model(
    case_config: CaseConfig, target: Target, edit_config: Callable[[Any], None] | None = None
) -> LoadedModel:
    info, trust = case_config.model, case_config.trust_remote_code
    quantizer = quantizer_for(case_config.quantization, getattr(torch, case_config.dtype), target)
    config = load_config(info.source, trust_remote_code=trust)
    if edit_config:
        edit_config(config)
    warnings: list[Notice] = []
    if target.ranks.size > 1:
        model, warnings = load_shard(case_config, config, quantizer)
    elif info.facts.random_weights:
        model = build_random(config, quantizer, case_config.request.seed, trust_remote_code=trust)
    else:
        model, warnings = load_checkpoint(info, config, quantizer, trust_remote_code=trust)
    model.eval().requires_grad_(False)
    # The checkpoint's own settings (sampling, beams, penalties, EOS) would change the work unseen.
    model.generation_config = GenerationConfig()
    quirks.mend_model(model)
    quantizer.repack(model)
    if (held := model.get_input_embeddings().weight.dtype) != quantizer.dtype:
        raise Unsupported(f"the checkpoint stays in {held}, not {case_config.dtype}. Use that as the --dtype.")
    # Keyed on the address, so that tied tensors count once.
    tensors = {each.data_ptr(): each for each in (*model.parameters(), *scales(model))}
    target.make_resident(list(tensors.values()))
    target.synchronize()
    observed, doubts = quantizer.observe(model)
    return LoadedModel(
        module=model,
        weights_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        observed={"attention": model.config._attn_implementation, **experts.observe(model), **observed},
        warnings=warnings + doubts,
    )


def load_checkpoint(
    info: ModelInfo, config: Any, quantizer: Quantizer, *, trust_remote_code: bool, **overrides: Any
) -> tuple[Any, list[Notice]]:
    """`overrides` are for from_pretrained."""
    options = quantizer.load_options(config) | overrides | {"output_loading_info": True}

    def load() -> Any:
        if isinstance(quantizer, StoredQuantizer):
            skeleton = build_skeleton(config, trust_remote_code=trust_remote_code)
            return quantizer.from_pretrained(info, skeleton, **options)
        with quantizer.loading():
            return _from_pretrained(info.source, config, trust_remote_code, **options)

    model, warnings = load_whole(info.facts.name, load, wrappers.is_of_a_tower)
    quantizer.finish_checkpoint(
        model, lambda: build_skeleton(model.config, trust_remote_code=trust_remote_code, dtype=quantizer.dtype)
    )
    return model, warnings


def load_whole(name: str, load: Callable[[], Any], is_spare: Callable[[Any, str], bool]) -> tuple[Any, list[Notice]]:
    """`load` is from_pretrained with `output_loading_info`. A tensor that does not run is warned of, unless spare."""
    try:
        model, outcome = load()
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
            "Use a whole checkpoint of that class, or measure its architecture with --random-weights."
        )
    if not (unused := sorted(each for each in outcome["unexpected_keys"] if not is_spare(model, each))):
        return model, []
    message = f"{len(unused)} tensors of the checkpoint did not run, such as {unused[0]}"
    remedy = "Check that its config.json is its own."
    return model, [Notice(code=WarningCode.UNUSED_TENSORS, message=message, remedy=remedy)]


def _from_pretrained(source: ModelSource, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    kind = wrappers.model_class(config) or AutoModelForCausalLM
    if wrappers.is_unwrapped(config):
        tensors = wrappers.text_tensors(config, plain_tensors(source))
        return kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    return kind.from_pretrained(weights_folder(source), config=config, trust_remote_code=trust_remote_code, **options)


def load_shard(case_config: CaseConfig, config: Any, quantizer: Quantizer) -> tuple[Any, list[Notice]]:
    """This rank's part. A checkpoint is only mapped from its files, and random matrices are drawn a few at a time."""
    info, seed, trust = case_config.model, case_config.request.seed, case_config.trust_remote_code
    warnings: list[Notice] = []
    if info.facts.random_weights:
        model = build_undrawn(config, quantizer.dtype, seed, trust_remote_code=trust)
    else:
        plain = Quantizer("none", quantizer.dtype, quantizer.target)
        model, warnings = load_checkpoint(
            info, config, plain, trust_remote_code=trust, dtype="auto", device_map={"": "cpu"}
        )
    keys = {id(parameter): draw_key(model, seed, names[0]) for parameter, names in names_of(model).items()}

    def read(matrix: nn.Parameter, rows: slice) -> torch.Tensor:
        return draw(matrix, keys[id(matrix)], torch.device("cpu"), rows=rows) if matrix.is_meta else matrix.data[rows]

    skeleton = partial(build_skeleton, model.config, trust_remote_code=trust, dtype=quantizer.dtype)
    take_shard(model, read, quantizer, skeleton)
    return model, warnings


def build_random(config: Any, quantizer: Quantizer, seed: int, *, trust_remote_code: bool) -> Any:
    model, target = build_undrawn(config, quantizer.dtype, seed, trust_remote_code=trust_remote_code), quantizer.target
    layers = quantizable_layers(model) if quantizer.name != "none" else {}
    packed = set(quantizable_experts(model, quantizer.name))
    names = {parameter: its_names for parameter, its_names in names_of(model).items() if parameter.is_meta}
    # Quantizing a layer takes several times its size for a moment, so layers go one at a time.
    quantizing = Lock()

    def materialize(deferred: nn.Parameter) -> None:
        first = names[deferred][0]
        device = quantizer.device if first.removesuffix(".weight") in layers else target.device
        # The device may have room for only their codes.
        device = torch.device("cpu") if first in packed else device
        weight = nn.Parameter(draw(deferred, draw_key(model, seed, first), device), requires_grad=False)
        for name in names[deferred]:
            owner, _, attribute = name.rpartition(".")
            if owner in layers and attribute == "weight":
                with quantizing:
                    model.set_submodule(owner, quantizer.quantize_layer(layers[owner], weight.data))
                    target.release_freed_memory()
            else:
                setattr(model.get_submodule(owner), attribute, weight)

    # On the host, those that wait their turn would take the memory that quantizing is meant to save.
    waits_on_host = layers and quantizer.device.type == "cpu"
    with quantizer.loading(), ThreadPoolExecutor(1 if waits_on_host else torch.get_num_threads()) as pool:
        list(pool.map(materialize, names))
    quantizer.quantize_experts(model)
    quantizer.quantize_head(model)
    return model.to(target.device)


def build_undrawn(config: Any, dtype: torch.dtype, seed: int, *, trust_remote_code: bool) -> Any:
    """Its matrices are on the meta device. Each is drawn with the `draw_key` of its first name."""
    vars(config).pop("quantization_config", None)
    torch.manual_seed(seed)
    with register_module_parameter_registration_hook(_defer_matrix):
        model = build_model(config, dtype=dtype, trust_remote_code=trust_remote_code)
    if getattr(config, DRAWS_EACH_EXPERT, False):
        _defer_each_expert(model)
    return model


def draw_key(model: Any, seed: int, name: str) -> str:
    return f"{seed}:{wrappers.drawn_name(model.config, name)}"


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


def _defer_each_expert(model: nn.Module) -> None:
    """As transformers 4 holds them: a router is a linear layer, and so is each matrix of each expert."""
    for name, parameter in list(model.named_parameters()):
        if parameter.ndim == 3 or name.endswith(".gate.weight"):
            owner, _, attribute = name.rpartition(".")
            deferred = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
            vars(deferred)[DRAWS_EACH_EXPERT] = parameter.ndim == 3
            setattr(model.get_submodule(owner), attribute, deferred)


def _draw_each_expert(like: torch.Tensor, key: str, device: torch.device) -> torch.Tensor:
    stack, _, name = key.rpartition(".")
    weight, parts = torch.empty_like(like, device=device), name.removesuffix("_proj").split("_")
    for number, expert in enumerate(weight):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            matrix.copy_(draw(matrix, f"{stack}.{number}.{part}_proj.weight", device))
    return weight


def draw(
    like: torch.Tensor, key: str, device: torch.device, deviation: float = _STANDARD_DEVIATION, rows: slice = ALL
) -> torch.Tensor:
    """Always with the host's generator, since a GPU's would give another model. The host holds only one block."""
    if getattr(like, DRAWS_EACH_EXPERT, False):
        return _draw_each_expert(like, key, device)
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    weight = torch.empty(like[rows].shape, dtype=like.dtype, device=device)
    scratch = torch.empty(min(_BLOCK, like.numel()), dtype=torch.float32)
    # The values before these rows are drawn too, and dropped.
    skipped, kept = like[: rows.start or 0].numel(), weight.view(-1)
    for start in range(-skipped, len(kept), _BLOCK):
        block = scratch[: like.numel() - skipped - start].normal_(0, deviation, generator=generator)
        if start + len(block) > 0:
            kept[max(0, start) : start + len(block)] = block[max(0, -start) : len(kept) - start]
    return weight
