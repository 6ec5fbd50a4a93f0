"""Inspecting and loading a model in this process, from the flags of a command."""

from genbench.models.loader import load_model
from genbench.targets.cpu.target import CpuTarget
from support.running import case_config, resolve

_SHORT = {"prompt_tokens": 8, "new_tokens": 8}


def inspected(model, **flags):
    """The case, before any weights are read."""
    return resolve(model=model, engine="generate", **_SHORT | flags).cases[0]


def loaded(model, quantize="none", dtype="float32", **flags):
    flags |= {"quantize": quantize} if quantize else {}
    return load_model(case_config(model=model, dtype=dtype, **_SHORT | flags), CpuTarget())
