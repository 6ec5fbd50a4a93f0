"""A MusicGen checkpoint: a text encoder, a decoder of delayed codebooks, and EnCodec's decoder.

The dtype and the quantization are the decoder's. The other two stay in float32: T5 overflows float16, and bfloat16 is
too coarse for 16-bit audio.
"""

import json
import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from genbench.core.case import ModelFacts, Notice
from genbench.core.errors import ModelUnavailable, Unsupported, summarize
from genbench.core.format import format_bytes
from genbench.core.observed import Observed
from genbench.core.plan import ModelRef
from genbench.models import checkpoint, hub
from genbench.models.info import HEAD_QUANTIZATION, CaseConfig, ModelInfo, ModelSource
from genbench.models.inspection import identity_of, load_config
from genbench.models.integer import RESTORED_WEIGHTS, DynamicLinear, IntegerLinear
from genbench.models.loader import LoadedModel, draw, load_whole, names_of
from genbench.models.quantization import quantizer_for
from genbench.targets.base import Target

QUANTIZATIONS = ("none", "int8", "int4")


class Sound(NamedTuple):
    frame_rate: float
    # Of all channels together.
    codebooks: int
    channels: int
    sample_rate: int


def inspect_musicgen(ref: ModelRef, seed: int) -> ModelInfo:
    source = checkpoint.folder_source(ref, Path(ref.path)) if ref.path else hub.hub_source(ref, with_code=False)
    _check_kind(source)
    try:
        skeleton = _skeleton(source)
    except Exception as error:
        raise ModelUnavailable(
            f"transformers cannot build {ref.name} ({summarize(error, 200)}). Check its config.json."
        ) from error
    config = skeleton.config
    _check_parts(ref.name, config)
    del skeleton.audio_encoder.encoder
    facts = ModelFacts(
        name=ref.name,
        random_weights=ref.random_weights,
        revision=source.revision,
        architecture=type(skeleton).__name__,
        parameters=sum(each.numel() for each in skeleton.parameters()),
        context_length=config.decoder.max_position_embeddings,
        unknown={} if source.revision else {"revision": "it is not from the Hub"},
    )
    return ModelInfo(
        source=source,
        facts=facts,
        identity=identity_of(source, seed),
        seed=seed,
        vocabulary=max(config.text_encoder.vocab_size, config.decoder.vocab_size),
        quantizable_parameters=sum(layer.weight.numel() for _, layer, is_head in _linears(skeleton) if not is_head),
        head_parameters=sum(each.numel() for each in skeleton.decoder.lm_heads.parameters()),
        checkpoint_quantization=None,
    )


def sound_of(source: ModelSource) -> Sound:
    config = _parsed(json.dumps(source.config))
    codec, decoder = config.audio_encoder, config.decoder
    frame_rate = codec.sampling_rate / math.prod(codec.upsampling_ratios)
    return Sound(frame_rate, decoder.num_codebooks, decoder.audio_channels, codec.sampling_rate)


def text_vocabulary(source: ModelSource) -> int:
    return int(_parsed(json.dumps(source.config)).text_encoder.vocab_size)


def import_model_code(case_config: CaseConfig, target: Target) -> None:
    quantizer_for(case_config.quantization, getattr(torch, case_config.dtype), target).build_kernel()
    _skeleton(case_config.model.source)


@torch.no_grad()
def load_musicgen(case_config: CaseConfig, target: Target) -> LoadedModel:
    info, dtype, quantization = case_config.model, getattr(torch, case_config.dtype), case_config.quantization
    model, warnings = _source_model(info)
    for name, layer, is_head in _linears(model) if quantization != "none" else ():
        quantizer = quantizer_for(HEAD_QUANTIZATION if is_head else quantization, dtype, target)
        model.set_submodule(name, quantizer.quantize_layer(layer, _values(info, f"{name}.weight", layer.weight)))
    _place(model, info, dtype, target)
    model.text_encoder.register_forward_hook(lambda _, __, output: _cast_states(output, dtype))
    # Keyed on the address, so that tied tensors count once.
    tensors = {each.data_ptr(): each for each in (*model.parameters(), *_codec_tables(model).values())}
    target.make_resident(list(tensors.values()))
    target.synchronize()
    layers = [each for each in model.modules() if isinstance(each, IntegerLinear)]
    observed: Observed = {"layers_quantized": len(layers), "text_encoder_dtype": "float32", "codec_dtype": "float32"}
    if layers:
        own = isinstance(layers[0], DynamicLinear)
        kernel = f"genbench's, for {layers[0].instructions}" if own else "torch's operators"
        observed |= {"quantization_kernel": kernel, "head_quantization": HEAD_QUANTIZATION}
        warnings += [] if own else [RESTORED_WEIGHTS]
    return LoadedModel(model, sum(each.nbytes for each in tensors.values()), observed, warnings)


@torch.no_grad()
def restore_musicgen(info: ModelInfo, dtype_name: str, quantization: str, target: Target) -> Any:
    """A model that computes in float32 on a variant's weights."""
    if (needed := info.weights_bytes("float32", "none")) > (available := target.available_memory()):
        raise MemoryError(f"the reference needs {format_bytes(needed)}, and {format_bytes(available)} is free")
    dtype, (model, _) = getattr(torch, dtype_name), _source_model(info)
    rounded = {}
    for name, layer, is_head in _linears(model) if quantization != "none" else ():
        quantizer = quantizer_for(HEAD_QUANTIZATION if is_head else quantization, dtype, target)
        rounded[name] = quantizer.compress(_values(info, f"{name}.weight", layer.weight).to(target.device))
    _place(model, info, dtype, target)
    model.float()
    for name, restore in rounded.items():
        model.get_submodule(name).weight.data = restore()
    return model


def condition(model: Any, prompts: torch.Tensor) -> torch.Tensor:
    """What the decoder attends to. The rows have one length, so none is masked."""
    states: torch.Tensor = model.text_encoder(input_ids=prompts).last_hidden_state
    return model.enc_to_dec_proj(states) if hasattr(model, "enc_to_dec_proj") else states


@torch.no_grad()
def decode_waveforms(model: Any, frames: torch.Tensor) -> torch.Tensor:
    """From [frames, rows, codebooks] to [rows, channels, samples]. The codec takes one channel at a time."""
    channels, codes = model.config.decoder.audio_channels, frames.permute(1, 2, 0)[None]
    return torch.cat([model.audio_encoder.decode(codes[:, :, at::channels], [None])[0] for at in range(channels)], 1)


def _check_kind(source: ModelSource) -> None:
    name, kind = source.ref.name, source.config.get("model_type")
    if source.adapter:
        raise Unsupported(f"{name} has an adapter, which genbench merges only into a language model. Merge it first.")
    if kind == "musicgen_melody":
        raise Unsupported(
            "genbench does not run MusicGen Melody, which reads its text and melody as a prefix and not by "
            "cross-attention. Use a plain MusicGen, such as facebook/musicgen-medium."
        )
    if kind != "musicgen":
        raise ModelUnavailable(
            f"{name} is a {kind or 'untyped'} model, not a whole MusicGen. Name one such as facebook/musicgen-small, "
            "or use `genbench text` for a language model and `genbench vocoder` for a BigVGAN."
        )
    if source.config.get("quantization_config") and not source.ref.random_weights:
        raise Unsupported(f"{name} is stored quantized. Name its plain checkpoint, and add --quantize int8 or int4.")


def _check_parts(name: str, config: Any) -> None:
    codec, decoder = config.audio_encoder, config.decoder
    if codec.model_type != "encodec" or codec.chunk_length_s or codec.audio_channels != 1:
        raise Unsupported(f"the codec of {name} is not an EnCodec that takes one whole channel at a time.")
    each, odd = divmod(decoder.num_codebooks, decoder.audio_channels)
    if odd or each > codec.num_quantizers or decoder.vocab_size > codec.codebook_size:
        raise ModelUnavailable(
            f"the decoder of {name} makes codes that its codec does not have. Check its config.json."
        )


def _config(source: ModelSource) -> Any:
    config = load_config(source, trust_remote_code=False)
    # Loading would round the weights to it, whatever they were saved in.
    for part in (config, config.text_encoder, config.decoder, config.audio_encoder):
        part.dtype = None
    return config


@cache
def _parsed(config_json: str) -> Any:
    """Only to be read. Every case of a plan asks, and transformers is slow to build it."""
    return transformers.MusicgenConfig.from_dict(json.loads(config_json))


def _skeleton(source: ModelSource) -> Any:
    with torch.device("meta"):
        return transformers.MusicgenForConditionalGeneration(_config(source))


def _linears(model: Any) -> Iterator[tuple[str, Any, bool]]:
    """The decoder's linear layers by name, and whether each is a head."""
    for name in [name for name, each in model.decoder.named_modules(prefix="decoder") if type(each) is nn.Linear]:
        yield name, model.get_submodule(name), "lm_heads" in name


def _codec_tables(model: Any) -> dict[str, torch.Tensor]:
    """Its codebooks, which are buffers."""
    return {name: each for name, each in model.audio_encoder.named_buffers() if name.endswith(".embed")}


def _source_model(info: ModelInfo) -> tuple[Any, list[Notice]]:
    """On the host, at the least cost in memory: mapped from its files, or with its random weights not yet drawn."""
    model, warnings = (_undrawn(info), []) if info.facts.random_weights else _load_checkpoint(info)
    # Only a prompt of audio would need it.
    del model.audio_encoder.encoder
    # The checkpoint's own settings would change the work unseen.
    no_code = model.config.decoder.vocab_size
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=no_code, decoder_start_token_id=no_code, pad_token_id=no_code
    )
    positions = model.decoder.model.decoder.embed_positions
    # Loading left them in the dtype that the weights were saved in.
    positions.weights = positions.get_embedding(*positions.weights.shape)
    return model.eval().requires_grad_(False), warnings


def _undrawn(info: ModelInfo) -> Any:
    model = _skeleton(info.source)
    # It holds its strides as buffers, which the meta device loses.
    model.audio_encoder = transformers.AutoModel.from_config(model.config.audio_encoder)
    for name, table in _codec_tables(model).items():
        table.copy_(draw(table, f"{info.seed}:{name}", table.device, deviation=1))
    return model


def _load_checkpoint(info: ModelInfo) -> tuple[Any, list[Notice]]:
    options = {"config": _config(info.source), "dtype": "auto", "output_loading_info": True}
    load = partial(transformers.MusicgenForConditionalGeneration.from_pretrained, info.source.folder, **options)
    # The published checkpoints hold the table of positions, which transformers now computes.
    return load_whole(info.facts.name, load, lambda _, key: "embed_positions" in key)


def _values(info: ModelInfo, name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Random ones follow from the name and the seed alone, since transformers' own differ between its releases."""
    if not info.facts.random_weights:
        return parameter.data
    if "bias" in name.rpartition(".")[2]:
        return torch.zeros(parameter.shape)
    # A norm's weight, or the length that weight_norm gives a filter.
    if parameter.ndim == 1 or name.endswith("original0"):
        return torch.ones(parameter.shape)
    return draw(parameter, f"{info.seed}:{name}", torch.device("cpu"))


def _place(model: Any, info: ModelInfo, dtype: torch.dtype, target: Target) -> None:
    """Give every tensor that is not quantized its values, its dtype and its device."""

    def placed(name: str, tensor: torch.Tensor) -> torch.Tensor:
        own = dtype if name.startswith(("decoder.", "enc_to_dec_proj.")) else torch.float32
        # A copy, since one tensor that is still mapped from the checkpoint keeps all of its file in memory.
        return tensor.to(target.device, own if tensor.is_floating_point() else tensor.dtype, copy=True)

    def put(name: str, tensor: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)

    for parameter, names in names_of(model).items():
        if not isinstance(model.get_submodule(names[0].rpartition(".")[0]), IntegerLinear):
            value = nn.Parameter(placed(names[0], _values(info, names[0], parameter)), requires_grad=False)
            for name in names:
                put(name, value)
    for name, buffer in list(model.named_buffers()):
        put(name, placed(name, buffer))
    for module in model.modules():
        if isinstance(module, nn.LSTM):
            module.flatten_parameters()


def _cast_states(output: Any, dtype: torch.dtype) -> None:
    output.last_hidden_state = output.last_hidden_state.to(dtype)
