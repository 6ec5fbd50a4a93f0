"""Finding and loading a BigVGAN: a checkpoint as NVIDIA publishes them, or seeded random weights."""

import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from genbench.models import checkpoint, hub
from genbench.models.inspection import identity_of
from genbench.models.random_weights import draw
from genbench.models.vocoder import Activation, Generator
from genbench.spec.case import ModelFacts
from genbench.spec.errors import ModelUnavailable, summarize
from genbench.spec.model import Assignment, ModelInfo, ModelSource
from genbench.spec.plan import ModelRef
from genbench.spec.shapes import PREFIX, check_shape
from genbench.spec.vocoders import VOCODER_SHAPES, VocoderConfig

_PUBLISHED = "bigvgan_generator.pt"
_FROM_TRAINING = re.compile(r"g_[0-9]+")
_ACTIVATION_KEYS = {
    "alpha": "act.alpha",
    "beta": "act.beta",
    "up": "upsample.filter",
    "down": "downsample.lowpass.filter",
}
# A weight's length and direction, in torch's older weight norm and in its newer.
_NORM_KEYS = (("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1"))
# With these, a random model neither fades nor clips, so that a fault shows in its output.
_FIRST_GAIN, _BRANCH_GAIN, _LAST_GAIN, _VECTOR_DEVIATION = 0.2, 0.5, 0.02, 0.2


def inspect_vocoder(ref: ModelRef, seed: int) -> ModelInfo:
    source = _find(ref)
    try:
        config = VocoderConfig.model_validate(source.config)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
        raise ModelUnavailable(
            f"the config.json of {ref.name} is not a BigVGAN's ({cause}). Use the one that was saved with its weights."
        ) from None
    # Its settings for training change nothing here.
    source.config = config.model_dump()
    skeleton = _skeleton(config)
    if source.weights and not source.missing_weights():
        dict(_read(skeleton, source))  # So that a wrong file is refused before anything is measured.
    why = {"context_length": "it takes any length"} | ({} if source.commit else {"revision": "it is not from the Hub"})
    facts = ModelFacts(
        name=ref.name,
        random_weights=ref.random_weights,
        revision=source.commit,
        architecture="BigVGAN",
        parameters=sum(each.numel() for each in skeleton.parameters()),
        unknown=why,
    )
    identity = identity_of(source, seed)
    return ModelInfo(
        source=source,
        facts=facts,
        identity=identity,
        vocabulary=0,
        quantizable_parameters=0,
        checkpoint_quantization=None,
    )


def config_of(assignment: Assignment) -> VocoderConfig:
    return VocoderConfig.model_validate(assignment.model.source.config)


def load_generator(assignment: Assignment, dtype: torch.dtype, device: torch.device) -> Generator:
    model, source = _skeleton(config_of(assignment)), assignment.model.source
    tensors = _drawn(model, assignment.request.seed) if source.ref.random_weights else _read(model, source)
    model.load_state_dict({name: each.to(device, dtype, copy=True) for name, each in tensors}, assign=True)
    return model.eval().requires_grad_(False)


def _skeleton(config: VocoderConfig) -> Generator:
    with torch.device("meta"):
        return Generator(config)


def _find(ref: ModelRef) -> ModelSource:
    if ref.kind == "shape":
        check_shape(ref.name, "vocoder")
        return ModelSource(ref=ref, config=VOCODER_SHAPES[ref.name.removeprefix(PREFIX)])
    if ref.path is None:
        return hub.hub_source(ref, with_code=False, find=_weight_names)
    folder = Path(ref.path).parent if ref.kind == "file" else Path(ref.path)
    if not (folder / checkpoint.CONFIG).exists():
        raise ModelUnavailable(f"{folder} has no {checkpoint.CONFIG}. Put the BigVGAN's own beside its checkpoint.")
    return checkpoint.folder_source(ref, folder, find=_weight_names)


def _weight_names(ref: ModelRef, folder: Path, names: Collection[str]) -> list[str]:
    if ref.random_weights:
        return []
    if ref.kind == "file":
        return [Path(ref.path or "").name]
    found = [_PUBLISHED] if _PUBLISHED in names else sorted(filter(_FROM_TRAINING.fullmatch, names))
    if len(found) != 1:
        held = f"several generators ({', '.join(found[:4])})" if found else f"no {_PUBLISHED}"
        raise ModelUnavailable(f"{ref.path or ref.name} has {held}. Name a BigVGAN's checkpoint file itself.")
    return found


def _drawn(model: Generator, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, like in model.state_dict().items():
        owner, _, own = name.rpartition(".")
        module, key, host = model.get_submodule(owner), f"{seed}:{name}", torch.device("cpu")
        if own in ("up", "down"):
            yield name, like
        elif isinstance(module, Activation):
            logs = draw(like, key, host, _VECTOR_DEVIATION)
            yield name, logs if module.in_logs else logs.exp()
        else:
            gain = {"first": _FIRST_GAIN, "last": _LAST_GAIN}.get(owner, _BRANCH_GAIN if "blocks" in owner else 1)
            assert isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
            inputs = module.in_channels * module.kernel_size[0] / module.stride[0]
            yield name, draw(like, key, host, gain / math.sqrt(inputs))


def _read(model: Generator, source: ModelSource) -> Iterator[tuple[str, torch.Tensor]]:
    path = Path(source.folder or "", source.weights[0].name)
    state, owners = _load_state(path), dict(_published_names(model))
    remedy = "Use the config.json that was saved with it."
    for name, like in model.state_dict().items():
        owner, _, own = name.rpartition(".")
        key = f"{owners[owner]}.{_ACTIVATION_KEYS.get(own, own)}"
        tensor = state.pop(key, None)
        for pair in _NORM_KEYS if own == "weight" else ():
            length, direction = (state.pop(f"{owners[owner]}.{each}", None) for each in pair)
            if (
                length is not None
                and direction is not None
                and (direction.shape, length.shape) == (like.shape, (len(like), 1, 1))
            ):
                tensor = direction.float() * (length.float() / direction.float().norm(dim=(1, 2), keepdim=True))
        if tensor is None or tensor.shape != like.shape:
            raise ModelUnavailable(f"{path.name} has no {key} of size {list(like.shape)}. {remedy}")
        yield name, tensor
    if state:
        raise ModelUnavailable(f"{path.name} holds {next(iter(state))}, which its config has no place for. {remedy}")


def _load_state(path: Path) -> dict[str, torch.Tensor]:
    remedy = f"Name a BigVGAN's generator, such as {_PUBLISHED}."
    try:
        saved: Any = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        # torch's own message suggests loading it unsafely.
        cause = "it holds more than tensors" if "weights_only" in str(error) else summarize(error, 120)
        raise ModelUnavailable(
            f"{path.name} does not load ({cause}). If it is damaged, copy it again. {remedy}"
        ) from None
    state = saved.get("generator", saved) if isinstance(saved, dict) else None
    if not (isinstance(state, dict) and all(isinstance(each, torch.Tensor) for each in state.values())):
        raise ModelUnavailable(f"{path.name} holds no generator. {remedy}")
    return dict(state)


def _published_names(model: Any) -> Iterator[tuple[str, str]]:
    """Each of our modules that holds tensors, and its name in a checkpoint."""
    yield from {"first": "conv_pre", "activation": "activation_post", "last": "conv_post"}.items()
    lists = ("convs1", "convs2") if model.config.resblock == "1" else ("convs",)
    for s, stage in enumerate(model.stages):
        yield f"stages.{s}.upsample", f"ups.{s}.0"
        for b, block in enumerate(stage.blocks):
            theirs = f"resblocks.{s * len(stage.blocks) + b}"
            for branch in range(len(block)):
                for at, convs in enumerate(lists):
                    ours = f"stages.{s}.blocks.{b}.{branch}"
                    yield f"{ours}.{2 * at}", f"{theirs}.activations.{branch * len(lists) + at}"
                    yield f"{ours}.{2 * at + 1}", f"{theirs}.{convs}.{branch}"
