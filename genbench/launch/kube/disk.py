"""The room that a Job needs on its node's disk, so that a node too small for it is never chosen."""

import fnmatch
import math
from collections.abc import Callable, Sequence
from functools import cache

from genbench.launch.hub_token import mirror_exposure
from genbench.launch.kube.machines import Machine
from genbench.spec.errors import summarize
from genbench.spec.model import DTYPE_BYTES
from genbench.spec.plan import ModelRef, Plan
from genbench.spec.shapes import parse_shape

_GIB = 2**30
# Allowances for the unpacked image, compiled code and temporary files. The scheduler counts no image by itself.
_BASE_BYTES = {"cpu": 4 * _GIB, "cuda": 12 * _GIB, "neuron": 30 * _GIB}
# An 8B model in 16 bits.
_UNKNOWN_MODEL_BYTES = 16 * _GIB
# A run fetches the first that a repository has, and no other copy, such as Mistral's consolidated.safetensors.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "bigvgan_generator.pt")
_ANSWER_TIMEOUT_S = 10

SizeOf = Callable[[ModelRef], int]


def estimate_disks(machines: Sequence[Machine], plan: Plan | None, warn: Callable[[str], None]) -> None:
    """For those with no --disk. There is no plan only where it lies on a claim, which then takes the models."""

    @cache
    def download_bytes(model: ModelRef) -> int:
        try:
            return _hub_bytes(model)
        except Exception as error:  # The client has errors of its own, and its transport's.
            why = error if type(error) is LookupError else f"the Hub gave none: {summarize(error, 100)}"
            warn(
                f"the size of {model.name} is unknown ({why}), so it is taken to be "
                f"{_UNKNOWN_MODEL_BYTES // _GIB}Gi. --disk sets a Job's total."
            )
            return _UNKNOWN_MODEL_BYTES

    for machine in machines:
        if machine.disk_mib is None:
            needed = _BASE_BYTES[machine.target]
            if plan and not machine.cache_claim:
                needed += _model_bytes(plan.on_target(machine.target), machine.target, download_bytes)
            machine.disk_mib, machine.disk_is_estimate = math.ceil(needed / _GIB) * 2**10, True


def _model_bytes(plan: Plan, target: str, download_bytes: SizeOf) -> int:
    downloads = {each.work.model for each in plan.cases if each.work.model.kind == "hub"}
    total = sum(download_bytes(model) for model in downloads if not model.random_weights)
    if target != "neuron":
        return total
    # The weights are saved again for each dtype and number of cores. Random ones are first written out whole.
    text = (each for each in plan.cases if each.work.workload == "text")
    splits = {(each.work.model, each.variant.dtype, each.variant.cores) for each in text}
    sizes = [(model, _values(model, download_bytes) * DTYPE_BYTES.get(dtype, 2)) for model, dtype, _ in splits]
    whole = max((size for model, size in sizes if model.random_weights), default=0)
    return total + sum(size for _, size in sizes) + whole


def _values(model: ModelRef, download_bytes: SizeOf) -> int:
    """At most, with a head of its own."""
    if model.kind != "shape":
        return download_bytes(model) // 2
    shape = parse_shape(model.name)
    attention = 2 * shape.width * (shape.heads + shape.kv_heads) // shape.heads
    return shape.width * (shape.layers * (attention + 3 * shape.mlp_width) + 2 * shape.vocabulary)


def _hub_bytes(model: ModelRef) -> int:
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        raise LookupError("HF_HUB_OFFLINE is set")
    hub = HfApi(token=False if mirror_exposure(constants.ENDPOINT) else None)
    info = hub.model_info(model.name, revision=model.revision, files_metadata=True, timeout=_ANSWER_TIMEOUT_S)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if "/" not in file.rfilename}
    for pattern in _WEIGHT_FILES:
        if total := sum(sizes[name] for name in fnmatch.filter(sizes, pattern)):
            return total
    raise LookupError("the Hub lists no whole model there")
