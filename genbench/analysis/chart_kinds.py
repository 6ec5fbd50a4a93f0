"""The charts that each workload gets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from genbench.analysis.results import Comparison, Ranking
from genbench.report.yardsticks import AUDIO, TEXT, TRAIN

REGRET, BATCH, _PROMPT = "regret_nats", "batch_size", "prompt_tokens"
# The axes that are sizes of the work, and a flag that sweeps each.
SETTINGS = {
    BATCH: "--batch-size 1,4,16",
    _PROMPT: "--prompt-tokens 128,512,2048",
    "duration_s": "--duration 10,30,60",
    "frames": "--frames 256,1024,4096",
    "block_size": "--block-size 512,1024,2048",
}
LABELS = {
    BATCH: "batch size",
    _PROMPT: "prompt tokens",
    "duration_s": "seconds of audio",
    "frames": "mel frames",
    REGRET: "mean regret, nats",
    TEXT.rate: "output tokens/s",
    TEXT.cost: "$ per M output tokens",
    AUDIO.cost: "$ per hour of audio",
    "block_size": "block size",
    TRAIN.rate: "training tokens/s",
    TRAIN.cost: "$ per B tokens trained",
    "rtfx": "times real time",
    "samples_per_s": "kHz",
    "ttft_s": "ms to first token",
    "tpot_s": "ms a later token",
    "e2e_s": "seconds to last token",
    "bandwidth_utilization": "% of the {ceiling} ceiling",
    "flops_utilization": "% of the {ceiling} ceiling",
}
_NEEDS_A_PRICE = "Both a run and genbench compare take a price."
_BILLED = "Cost is for the whole accelerators in use, or for all of a CPU machine."
_BANDWIDTH = "The bytes that decoding must read each second, over what the device's memory can deliver."


def _requests(ranking: Ranking) -> str:
    return f"{ranking.model_name}, {ranking.work.size_words}"


def _model_and_batch(ranking: Ranking) -> str:
    return f"{ranking.model_name}, batch {ranking.work.batch_size}"


def _all_but_length(ranking: Ranking) -> str:
    sizes = (f"{name} {value}" for name, value in ranking.work.labels().items() if name not in ("seconds", "block"))
    return ", ".join([_model_and_batch(ranking), *sizes])


@dataclass
class Kind:
    key: str
    title: str
    caption: str
    x: str
    y: str
    # Cases with the same title share a panel.
    panel_title: Callable[[Ranking], str] = _requests
    remedy: str = ""
    wants_a_curve: bool = False
    workload: str = "text"


def kinds(comparison: Comparison) -> Iterator[Kind]:
    ranked = {ranking.work.workload for ranking in comparison.rankings}
    every = (*_text(comparison), *_audio(comparison), *_vocoder(), *_train(comparison))
    return (kind for kind in every if kind.workload in ranked)


def limits(comparison: Comparison) -> dict[str, float | None]:
    return {"ttft_s": comparison.max_ttft_s, "tpot_s": comparison.max_tpot_s}


def _text(comparison: Comparison) -> Iterator[Kind]:
    caption = "Higher is better. The rate counts all rows."
    yield Kind("rate", "Rate against batch size", caption, BATCH, TEXT.rate, wants_a_curve=True)
    title = "First-token time against prompt length"
    caption = "Lower is better. This time does not depend on the count of new tokens, so a line may join unlike counts."
    yield Kind("first-token", title, caption, _PROMPT, "ttft_s", _model_and_batch, wants_a_curve=True)
    latencies = [name for name, limit in limits(comparison).items() if limit]
    for latency in latencies or ["e2e_s"]:
        caption = "Lower left is better. " + _BILLED
        title = "Cost against latency" + (f": {LABELS[latency]}" if len(latencies) > 1 else "")
        yield Kind(f"cost-{latency}", title, caption, latency, TEXT.cost, remedy=_NEEDS_A_PRICE)
    title = f"Share of the {comparison.ceiling} ceiling"
    yield Kind("bandwidth", f"{title}: bandwidth", _BANDWIDTH, BATCH, "bandwidth_utilization")
    caption = "The arithmetic that prefill must do each second, over what the device can do."
    yield Kind("flops", f"{title}: FLOP/s", caption, BATCH, "flops_utilization")
    caption = "Lower right is better. Regret is how far the tokens fall short of the unquantized model's choice."
    remedy = "Regret takes real weights, and the output check."
    yield Kind("regret", "Regret against speed", caption, TEXT.rate, REGRET, remedy=remedy)


def _audio(comparison: Comparison) -> Iterator[Kind]:
    kind = partial(Kind, workload="audio")
    caption = "Higher is better. From 1, each stream is made as fast as it plays."
    yield kind("audio-batch", "Audio: speed against batch size", caption, BATCH, "rtfx", wants_a_curve=True)
    title = "Audio: speed against duration"
    yield kind("audio-duration", title, caption, "duration_s", "rtfx", _all_but_length, wants_a_curve=True)
    caption = "Lower right is better. " + _BILLED
    yield kind("audio-cost", "Audio: cost against speed", caption, "rtfx", AUDIO.cost, remedy=_NEEDS_A_PRICE)
    title = f"Audio: share of the {comparison.ceiling} bandwidth"
    yield kind("audio-bandwidth", title, _BANDWIDTH, BATCH, "bandwidth_utilization")


def _vocoder() -> Iterator[Kind]:
    kind = partial(Kind, workload="vocoder")
    title, caption = "Vocoder: rate against length", "Higher is better. The rate counts the samples of all rows."
    yield kind("vocoder-rate", title, caption, "frames", "samples_per_s", _model_and_batch, wants_a_curve=True)
    caption = "Lower is better. " + _BILLED
    yield kind("vocoder-cost", "Vocoder: cost against batch size", caption, BATCH, AUDIO.cost, remedy=_NEEDS_A_PRICE)


def _train(comparison: Comparison) -> Iterator[Kind]:
    kind, rate = partial(Kind, workload="train"), TRAIN.rate
    caption = "Higher is better. The batch is resident, so the loader has no part in it."
    yield kind("train-batch", "Training: rate against batch size", caption, BATCH, rate, wants_a_curve=True)
    title = "Training: rate against block size"
    yield kind("train-block", title, caption, "block_size", rate, _all_but_length, wants_a_curve=True)
    caption = "Lower right is better. " + _BILLED
    yield kind("train-cost", "Training: cost against speed", caption, rate, TRAIN.cost, remedy=_NEEDS_A_PRICE)
    title = f"Training: share of the {comparison.ceiling} FLOP/s"
    caption = "The arithmetic of the forward and backward passes each second, over what the device can do."
    yield kind("train-flops", title, caption, BATCH, "flops_utilization")
