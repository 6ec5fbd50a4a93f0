"""Compiling a model for Neuron into the cache, with optimum-neuron. It needs no device."""

import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from genbench.core.errors import ModelUnavailable
from genbench.models.checkpoint import ADAPTER_CONFIG, CONFIG, SMALL_FILES
from genbench.models.info import CaseConfig
from genbench.models.inspection import load_config
from genbench.models.loader import build_random
from genbench.models.quantizer import Quantizer
from genbench.models.weights import weights_folder
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.neuron.artifact import MANIFEST, SHARDS, Artifact, Manifest
from genbench.targets.neuron.target import import_toolchain
from genbench.targets.spec import Say


def export(case_config: CaseConfig, scratch: Path, say: Say) -> float:
    """Build the case's artifact, and return the seconds that compiling took.

    Parts are made in `scratch` and renamed into place, so that a killed compile leaves no half of one.
    """
    artifact, info = case_config.artifact, case_config.model
    assert artifact is not None
    # The builder empties the first. The second would remember a killed compile as failed, and hide a cold one's time.
    os.environ["BASE_COMPILE_WORK_DIR"] = str(scratch / "work")
    os.environ["NEURON_COMPILE_CACHE_URL"] = str(scratch / "neff")
    os.chdir(scratch)  # The compiler writes logs to the current folder.
    import_toolchain()
    # A local folder keeps the library off the Hub. For random weights, it gets them only if they are needed.
    source = scratch / "source" if info.facts.random_weights else Path(info.source.folder or "")
    source.mkdir(exist_ok=True)
    # First, so that a host too small for the weights finds out in a minute and not after the compile.
    if info.facts.random_weights and not artifact.has_weights:
        say("drawing the weights")
        _save_random_weights(case_config, source)
    elif not artifact.has_weights:
        source = weights_folder(info.source)
    say(artifact.describe())
    started = time.perf_counter()
    model = _compile(artifact, source, _config(case_config))
    compile_s = time.perf_counter() - started
    if not artifact.has_weights:
        say("splitting the weights over the cores")
        model.shard_checkpoint(str(source), str(scratch / "shards"))
        for shard in (scratch / "shards").rglob("*.safetensors"):
            # safetensors leaves a file to its owner alone, and the cache may be copied or used by another user.
            shard.chmod(shard.parent.stat().st_mode & 0o666)
        _put_in_place(scratch / "shards", artifact.weights_folder, lambda: artifact.has_weights)
    staged = scratch / "artifact"
    model.save(str(staged))
    _copy_tokenizer(info.source.tokenizer_folder, staged)
    # Relative, so that the cache can move to another machine.
    (staged / SHARDS).symlink_to(os.path.relpath(artifact.weights_folder, artifact.folder))
    manifest = Manifest(
        identity=info.identity,
        facts=info.facts,
        config=info.source.merged_config,
        compile_s=compile_s,
        variables=artifact.variables,
    )
    (staged / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=2))
    _put_in_place(staged, artifact.folder, lambda: artifact.is_built)
    if not artifact.is_built:
        raise ModelUnavailable(f"compiling left no whole model in {artifact.folder}. Delete it, and run it again.")
    return compile_s


def _config(case_config: CaseConfig) -> Any:
    config = load_config(case_config.model.source, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    # The library takes no dtype but the config's.
    config.dtype = getattr(torch, case_config.dtype)
    return config


def _compile(artifact: Artifact, source: Path, config: Any) -> Any:
    from optimum.neuron import NeuronModelForCausalLM

    neuron_config = NeuronModelForCausalLM.get_neuron_config(
        str(source),
        config=config,
        instance_type=artifact.family,
        batch_size=artifact.batch_size,
        sequence_length=artifact.sequence_length,
        tensor_parallel_size=artifact.cores,
    )
    return NeuronModelForCausalLM.export(str(source), neuron_config, config=config)


def _save_random_weights(case_config: CaseConfig, folder: Path) -> None:
    config, seed, host = _config(case_config), case_config.request.seed, CpuTarget()
    build_random(config, Quantizer("none", config.dtype, host), seed, trust_remote_code=False).save_pretrained(folder)
    host.collect_garbage()


def _copy_tokenizer(source: str | None, folder: Path) -> None:
    """With it, the folder serves as a --model with no source at hand."""
    for path in Path(source).iterdir() if source else ():
        if (
            path.name.endswith(SMALL_FILES)
            and not path.name.endswith((".index.json", ADAPTER_CONFIG))
            and path.name != CONFIG
        ):
            shutil.copyfile(path, folder / path.name)


def _put_in_place(staged: Path, place: Path, is_complete: Callable[[], bool]) -> None:
    """Another run may have got there first, and may be reading it now."""
    if not is_complete():
        place.parent.mkdir(exist_ok=True)
        shutil.rmtree(place, ignore_errors=True)
        staged.rename(place)
