"""Learning what a model is from its config, with no weights downloaded or allocated."""

import os
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from genbench.core.base import digest
from genbench.core.case import ModelFacts
from genbench.core.errors import ModelUnavailable, summarize
from genbench.core.plan import ModelRef
from genbench.core.shapes import Shape, parse_shape
from genbench.core.values import HUB_ID
from genbench.models import (
    checkpoint,
    experts,
    gguf_file,
    hub,
    quantization,
    quirks,
    shards,
    stored_format,
    weights,
    wrappers,
)
from genbench.models.architecture import reach_of_positions
from genbench.models.codebooks import codebook_config, fit_codebooks
from genbench.models.info import Adapter, ModelInfo, ModelSource
from genbench.models.quantizer import head_layers, keeps_tied_table, quantizable_layers
from genbench.targets.neuron import folder as neuron_folder
from genbench.targets.neuron.artifact import is_compiled

_KERNEL_HINTS = ("attn_implementation", "experts_implementation")
# These say how its author last ran the model. They would add to the timed work, or change what a call returns.
_RUN_HINTS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
    "torchscript": False,
    "gradient_checkpointing": False,
}
# Keys of config.json that change nothing in what the model computes here.
_NOT_ARCHITECTURE = {
    "transformers_version",
    "torch_dtype",
    "dtype",
    "use_cache",
    "transformers.js_config",
    *_KERNEL_HINTS,
}


def inspect_model(ref: ModelRef, seed: int, *, trust_remote_code: bool) -> ModelInfo:
    def describe(source: ModelSource) -> ModelInfo:
        return _describe(source, seed, trust_remote_code)

    def inspect(plain: ModelRef) -> ModelInfo:
        source = _find(plain, trust_remote_code)
        return describe(_with_adapter(source, trust_remote_code) if source.adapter else source)

    return neuron_folder.inspect_compiled(ref, inspect, describe) if is_compiled(ref) else inspect(ref)


def inspect_codebook_model(ref: ModelRef, body: Shape, streams: int, entries: int, seed: int) -> ModelInfo:
    """Its vocabulary is that of the text prefix."""
    info = _describe(ModelSource(ref=ref, config=codebook_config(body, streams, entries)), seed, False)
    info.facts.architecture, info.vocabulary = "genbench's codebook GPT", body.vocabulary
    return info


def _describe(source: ModelSource, seed: int, trust_remote_code: bool) -> ModelInfo:
    ref = source.ref
    if str(source.config.get("model_type")).startswith("musicgen"):
        raise ModelUnavailable(f"{ref.name} is a MusicGen model, which makes music and not text. Use `genbench audio`.")
    if source.config.get("is_encoder_decoder"):
        raise ModelUnavailable(f"{ref.name} is an encoder-decoder model. Name a causal language model.")
    if reason := quirks.why_not_causal(source.config):
        raise ModelUnavailable(f"{ref.name} ({source.config['model_type']}) {reason}. Name a causal language model.")
    config, skeleton = _outline(source, trust_remote_code)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        # transformers would put a causal head on it, though it attends both ways.
        raise ModelUnavailable(f"{ref.name} is an encoder ({config.model_type}). Name a causal language model.")
    text = config.get_text_config(decoder=True)
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    facts = ModelFacts(
        name=ref.name,
        random_weights=ref.random_weights,
        revision=source.revision,
        architecture=type(skeleton).__name__,
        parameters=parameters,
        context_length=context_length(config),
        wrapper=wrappers.wrapper_type(config),
    )
    why = {"revision": "it is not from the Hub", "context_length": "its config states no limit"}
    facts.unknown = {name: why[name] for name, value in facts if value is None and name in why}
    return ModelInfo(
        source=source,
        facts=facts,
        identity=identity_of(source, seed),
        seed=seed,
        vocabulary=text.vocab_size,
        quantizable_parameters=sum(each.weight.numel() for each in quantizable_layers(skeleton).values()),
        expert_parameters=sum(each.numel() for each in experts.packed_weights(skeleton).values()),
        head_parameters=skeleton.get_output_embeddings().weight.numel() if head_layers(skeleton) else 0,
        keeps_tied_table=keeps_tied_table(skeleton),
        checkpoint_quantization=_quantization_of(source),
        rank_counts=shards.rank_counts(skeleton),
    )


def _quantization_of(source: ModelSource) -> str | None:
    if source.gguf_file:
        return source.config.get(gguf_file.QUANTIZATION)
    return quantization.label_of(stored_format.settings_of(source.config)) or quantization.label_beside(source)


def _outline(source: ModelSource, trust_remote_code: bool) -> tuple[Any, Any]:
    """Its config and its skeleton."""
    try:
        config = load_config(source, trust_remote_code=trust_remote_code)
        return config, build_skeleton(config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ModelUnavailable(_why_unloadable(source, error)) from error


def load_config(source: ModelSource, *, trust_remote_code: bool) -> Any:
    if source.folder is None:
        return AutoConfig.for_model(**deepcopy(source.config))
    config = AutoConfig.from_pretrained(source.extracted or source.folder, trust_remote_code=trust_remote_code)
    if wrappers.is_wrapper(config):
        config = wrappers.unwrap(config, source.config, weights.known_names(source))
    saved = source.config.get("text_config") or source.config
    if transformers.__version__.startswith("4.") and saved.get("rope_parameters"):
        _backport_rope(config.get_text_config(decoder=True), saved["rope_parameters"])
    _drop_run_hints(config)
    quirks.mend_config(config)
    if source.adapter:
        for part in (config, config.get_text_config(decoder=True)):
            part.update(source.adapter.config_changes)
    return config


def build_skeleton(config: Any, *, trust_remote_code: bool, **options: Any) -> Any:
    """The model with no memory behind its tensors."""
    with torch.device("meta"):
        return build_model(config, trust_remote_code=trust_remote_code, **options)


def build_model(config: Any, *, trust_remote_code: bool, **options: Any) -> Any:
    if text_model := wrappers.model_class(config):
        return text_model._from_config(config, **options)
    return fit_codebooks(AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **options))


def _drop_run_hints(config: Any) -> None:
    for part in _parts(config):
        for name, value in _RUN_HINTS.items():
            if getattr(part, name, value) != value:
                setattr(part, name, value)
        for name in _KERNEL_HINTS:
            if getattr(part, f"_{name}", None):
                setattr(part, f"_{name}", None)


def context_length(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    return reach_of_positions(config.model_type, lambda name: getattr(text, name, None))


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PretrainedConfig):
            yield from _parts(value)


def _backport_rope(config: Any, saved: dict[str, Any]) -> None:
    """transformers 5 saves these under a key that 4 ignores, which would run another model under the same name."""
    if "rope_theta" not in saved:
        raise ValueError("its rope_parameters differ by layer, which needs transformers 5")
    scaling = dict(saved)
    config.rope_theta = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        config.partial_rotary_factor = scaling.pop("partial_rotary_factor")
    config.rope_scaling = None if scaling.get("rope_type", "default") == "default" else scaling


def _find(ref: ModelRef, trust_remote_code: bool) -> ModelSource:
    if ref.kind == "shape":
        return ModelSource(ref=ref, config=parse_shape(ref.name).config())
    if ref.kind == "file" and ref.name.lower().endswith(".gguf"):
        return gguf_file.gguf_source(ref)
    if ref.kind == "file":
        raise ModelUnavailable(f"{ref.path} is a file. Give the folder that holds config.json and the weights.")
    if ref.path is not None:
        return checkpoint.folder_source(ref, Path(ref.path))
    return hub.hub_source(ref, with_code=trust_remote_code)


def _with_adapter(source: ModelSource, trust_remote_code: bool) -> ModelSource:
    ref, adapter = source.ref, source.adapter
    assert adapter is not None
    if source.folder is None:
        base = _find_base(ref, adapter, trust_remote_code)
        adapter = adapter.model_copy(update={"base": base.ref, "commit": source.commit})
        source = base.model_copy(update={"ref": ref, "hub_error": source.hub_error or base.hub_error})
    if not ref.random_weights:
        if held := _quantization_of(source):
            raise ModelUnavailable(
                f"the base of {ref.name} is quantized as {held}, and an adapter merges only into plain weights. Name "
                f"the unquantized base in its {checkpoint.ADAPTER_CONFIG}, with no other beside it, and add --quantize."
            )
        adapter = weights.fit_adapter(ref.name, adapter, _outline(source, trust_remote_code)[1])
    return source.model_copy(update={"adapter": adapter})


def _find_base(ref: ModelRef, adapter: Adapter, trust_remote_code: bool) -> ModelSource:
    name, revision = str(adapter.config.get("base_model_name_or_path") or ""), adapter.config.get("revision")
    remedy = f"Put the base's files beside it, or mend base_model_name_or_path in its {checkpoint.ADAPTER_CONFIG}."
    # A relative path is from wherever it was trained. An adapter from the Hub has no business with this disk.
    places = [Path(start, name) for start in (ref.path, Path(ref.path).parent, ".")] if ref.path and name else []
    if folder := next((each for each in places if os.access(each / checkpoint.CONFIG, os.F_OK)), None):
        base = ModelRef(kind="folder", name=name, path=str(folder.resolve()), random_weights=ref.random_weights)
    elif HUB_ID.fullmatch(name):
        base = ModelRef(kind="hub", name=name, revision=str(revision or "") or None, random_weights=ref.random_weights)
    else:
        raise ModelUnavailable(f"{ref.name} is an adapter, and its base {name!r} is no folder here or Hub id. {remedy}")
    try:
        found = _find(base, trust_remote_code)
    except ModelUnavailable as error:
        raise ModelUnavailable(f"{ref.name} is an adapter for {name}, and {error}") from error
    if found.adapter:
        raise ModelUnavailable(f"the base of {ref.name}, {name}, has an adapter of its own. {weights.MERGE_IT_FIRST}")
    return found


def identity_of(source: ModelSource, seed: int) -> str:
    if source.gguf_file:
        return digest({"gguf": source.weights[0].sha256})
    # The file's own keys, not transformers' view of them, which differs between its versions.
    architecture = {
        key: value for key, value in source.config.items() if key not in _NOT_ARCHITECTURE and key[:1] != "_"
    }
    if source.ref.random_weights:
        return digest({"architecture": architecture, "seed": seed})
    adapter = {"adapter": weights.adapter_identity(source.adapter)} if source.adapter else {}
    return digest({"architecture": architecture, "weights": sorted(file.sha256 for file in source.weights), **adapter})


def _why_unloadable(source: ModelSource, error: Exception) -> str:
    name = source.ref.name
    if "trust_remote_code" in str(error):
        return f"{name} needs Python code of its own to run. Read that code, then add --trust-remote-code."
    if "Unrecognized configuration class" in str(error):
        return f"{name} is a {source.config.get('model_type')} model. Name a causal language model."
    return (
        f"transformers cannot build {name} ({summarize(error, 200)}). "
        "Check its config.json, or use a transformers release that knows this architecture."
    )
