"""Each peer's fastest settings for a piece of work, found once by a trial on a cut-down model."""

import json
import random
import sys
from typing import Any

from genbench.core.base import digest
from genbench.targets.host import cpu_name
from peers.models import Model
from peers.tool import Tool, Work

Settings = dict[str, Any]

_CHUNK = 512
_LONGEST_PROMPT = 2048


def knobs(peer: str, kind: str, work: Work) -> list[list[Settings]]:
    """The choices for each, with the likeliest first."""
    is_long = work.prompt_tokens > _CHUNK
    is_long_prefill, is_deep = is_long and not work.steps, is_long and work.steps > 0
    if peer == "llama.cpp":
        pairs = ("on", "f16"), ("off", "f16"), ("off", "bf16")
        attention = [{"-fa": flash, "-ctk": cache, "-ctv": cache} for flash, cache in pairs]
        return [attention, [{"-ub": size} for size in (_CHUNK, *(128, 2048) * is_long_prefill)]]
    if peer == "onnxruntime":
        flash = [{"flash_attention": each} for each in (True, *[False] * (work.steps > 0))]
        return [flash, [{"chunk_size": size} for size in (_CHUNK * is_long, *[0] * is_long_prefill)]]
    # Unless it is told, it computes in bfloat16 where it can. It rounds inputs to int8 only from float32, and only in
    # groups that divide the weights' groups.
    floats = {"float32": {"INFERENCE_PRECISION_HINT": "f32"}, "bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"}}
    groups = (128, 512) if kind == "int8" else (32,)
    rounded = [floats["float32"] | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": size} for size in groups]
    arithmetic = [floats[kind]] if kind in floats else [*rounded, {}]
    wide = "bf16" if kind == "bfloat16" else "f16"
    return [arithmetic, [{"KV_CACHE_PRECISION": each} for each in ("u8", *[wide] * (is_deep or kind in floats))]]


def best_settings(peer: str, model: Model, kind: str, works: list[Work], threads: int) -> dict[Work, Settings]:
    """Each knob is turned alone. The times are kept beside the converted model."""
    path = model.folder / f"trials-{digest([cpu_name(), threads])[-8:]}.json"
    seconds: dict[str, float] = json.loads(path.read_text()) if path.exists() else {}

    def key(work: Work, choice: Settings) -> str:
        return f"{peer} {kind} {work.name} {choice}"

    def variations(work: Work) -> list[list[Settings]]:
        """For each knob that has choices, the whole settings that try them."""
        found = knobs(peer, kind, work)
        return [[_merged([each if other is knob else other[0] for other in found]) for each in knob] for knob in found]

    wanted = {key(work, each): (work, each) for work in works for knob in variations(work) if knob[1:] for each in knob}
    if untried := sorted(wanted.keys() - seconds.keys(), key=lambda name: str(wanted[name][1])):
        print(f"{len(untried)} trials of {peer} for {model.name} in {kind}", file=sys.stderr)
        (small := model.cut_down).convert(peer, [kind])
        with Tool(peer, small, kind, threads) as tool:
            for name in untried:
                seconds[name] = _best_time(tool, small, *wanted[name])
                path.write_text(json.dumps(seconds, indent=1))

    def best(work: Work) -> Settings:
        times = [[seconds.get(key(work, each), 0) for each in knob] for knob in variations(work)]
        return _merged([knob[own.index(min(own))] for knob, own in zip(knobs(peer, kind, work), times, strict=True)])

    return {work: best(work) for work in works}


def _merged(choices: list[Settings]) -> Settings:
    return {name: value for choice in choices for name, value in choice.items()}


def _best_time(tool: Tool, model: Model, work: Work, settings: Settings) -> float:
    work = work._replace(prompt_tokens=min(work.prompt_tokens, _LONGEST_PROMPT), steps=min(work.steps, 16))
    ids, turns = range(model.config.vocab_size), 1 if work.prompt_tokens > _CHUNK else 2
    tool.start(
        work, turns, settings, [random.Random(row).choices(ids, k=work.prompt_tokens) for row in range(work.rows)]
    )
    seconds = min(tool.turn() for _ in range(turns))
    tool.finish()
    return seconds
