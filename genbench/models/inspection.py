"""Learning what a model is from its config, with no weights downloaded or allocated."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from genbench.models import checkpoint, hub, neuron_folder, quantization
from genbench.models.codebooks import codebook_config, fit_codebooks
from genbench.models.integer_quantization import keeps_tied_table
from genbench.spec.base import digest
from genbench.spec.case import ModelFacts
from genbench.spec.errors import ModelUnavailable, summarize
from genbench.spec.model import ModelInfo, ModelSource
from genbench.spec.plan import ModelRef
from genbench.spec.shapes import Shape, parse_shape

_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
# Keys of config.json that change nothing in what the model computes here.
_NOT_ARCHITECTURE = {"transformers_version", "torch_dtype", "dtype", "use_cache", "transformers.js_config"}


def inspect_model(ref: ModelRef, seed: int, *, trust_remote_code: bool) -> ModelInfo:
    def describe(source: ModelSource) -> ModelInfo:
        return _describe(source, seed, trust_remote_code)

    def inspect(plain: ModelRef) -> ModelInfo:
        return describe(_find(plain, trust_remote_code))

    return neuron_folder.inspect_compiled(ref, inspect, describe) if ref.is_compiled else inspect(ref)


def inspect_codebook_model(ref: ModelRef, body: Shape, streams: int, entries: int, seed: int) -> ModelInfo:
    """Its vocabulary is that of the text prefix."""
    info = _describe(ModelSource(ref=ref, config=codebook_config(body, streams, entries)), seed, False)
    info.facts.architecture, info.vocabulary = "genbench's codebook GPT", body.vocabulary
    return info


def _describe(source: ModelSource, seed: int, trust_remote_code: bool) -> ModelInfo:
    ref = source.ref
    try:
        config = load_config(source, trust_remote_code=trust_remote_code)
        skeleton = build_skeleton(config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ModelUnavailable(_why_unloadable(source, error)) from error
    if source.config.get("is_encoder_decoder"):
        raise ModelUnavailable(f"{ref.name} is an encoder-decoder model. Name a causal language model.")
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        # transformers would put a causal head on it, though it attends both ways.
        raise ModelUnavailable(f"{ref.name} is an encoder ({config.model_type}). Name a causal language model.")
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) for name in _CONTEXT_FIELDS)
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    facts = ModelFacts(
        name=ref.name,
        random_weights=ref.random_weights,
        revision=source.commit,
        architecture=type(skeleton).__name__,
        parameters=parameters,
        context_length=next((length for length in lengths if isinstance(length, int) and length > 0), None),
    )
    why = {"revision": "it is not from the Hub", "context_length": "its config states no limit"}
    facts.unknown = {name: reason for name, reason in why.items() if getattr(facts, name) is None}
    return ModelInfo(
        source=source,
        facts=facts,
        identity=identity_of(source, seed),
        seed=seed,
        vocabulary=text.vocab_size,
        quantizable_parameters=sum(each.weight.numel() for each in quantization.candidates(skeleton).values()),
        head_parameters=head.weight.numel() if type(head := skeleton.get_output_embeddings()) is torch.nn.Linear else 0,
        keeps_tied_table=keeps_tied_table(skeleton),
        checkpoint_quantization=quantization.label_of(source.config.get("quantization_config")),
    )


def load_config(source: ModelSource, *, trust_remote_code: bool) -> Any:
    if source.folder is None:
        return AutoConfig.for_model(**deepcopy(source.config))
    config = AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    if transformers.__version__.startswith("4.") and source.config.get("rope_parameters"):
        _backport_rope(config, source.config["rope_parameters"])
    return config


def _backport_rope(config: Any, saved: dict[str, Any]) -> None:
    """transformers 5 saves these under a key that 4 ignores, which would run another model under the same name."""
    if "rope_theta" not in saved:
        raise ValueError("its rope_parameters differ by layer, which needs transformers 5")
    scaling = dict(saved)
    config.rope_theta = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        config.partial_rotary_factor = scaling.pop("partial_rotary_factor")
    config.rope_scaling = None if scaling.get("rope_type", "default") == "default" else scaling


def build_skeleton(config: Any, *, trust_remote_code: bool, **options: Any) -> Any:
    """The model with no memory behind its tensors."""
    with torch.device("meta"):
        return fit_codebooks(AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **options))


def _find(ref: ModelRef, trust_remote_code: bool) -> ModelSource:
    if ref.kind == "shape":
        return ModelSource(ref=ref, config=parse_shape(ref.name).config())
    if ref.kind == "file":
        raise ModelUnavailable(f"{ref.path} is a file. Give the folder that holds config.json and the weights.")
    if ref.path is not None:
        return checkpoint.folder_source(ref, Path(ref.path))
    return hub.hub_source(ref, with_code=trust_remote_code)


def identity_of(source: ModelSource, seed: int) -> str:
    # The file's own keys, not transformers' view of them, which differs between its versions.
    architecture = {
        key: value for key, value in source.config.items() if key not in _NOT_ARCHITECTURE and key[:1] != "_"
    }
    if source.ref.random_weights:
        return digest({"architecture": architecture, "seed": seed})
    return digest({"architecture": architecture, "weights": sorted(file.sha256 for file in source.weights)})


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
