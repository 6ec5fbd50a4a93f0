#!/usr/bin/env python3
"""Time genbench's `compiled` engine, llama.cpp, OpenVINO GenAI and ONNX Runtime GenAI on the same work, on the CPU.

The tools stay loaded and take turns, so that a host's drift hits them alike. Run nothing else meanwhile. The first run
installs the peers, builds llama.cpp, converts the models and picks each peer's settings by a trial, all into
genbench's cache. With the default models that takes 45 GB.

Work is prefill-TOKENS, decode-ROWS or depth-TOKENS. Given both --work and --formats, every pair of them runs.
Otherwise batches run in int8 and int4, and the depth in int8. By default the 135M model only decodes one row.
"""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from peers import install
from peers.models import GGUF_TYPES, Model
from peers.table import BANDWIDTH, PEERS, Row, Samples, arithmetic, report
from peers.tool import Tool, ToolFailed, Work
from peers.trial import best_settings

from genbench.core.errors import BadInput, Unsupported
from genbench.runner.ceilings import measure_ceilings
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.host import cpu_name, default_threads, describe_host

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["shape:llama-3.2-1b", "HuggingFaceTB/SmolLM2-360M-Instruct", SMALL_MODEL]
WORK = ["prefill-128", "prefill-2048", "decode-1", "decode-8", "decode-32", "depth-8192"]
_DECODING_PROMPT = 16
# Thread pools spin for a moment after their work.
_SETTLE_S = 0.1
# A turn's steps multiply by about this many weights, so that a small model's turn is not over in an instant.
_WEIGHTS_A_TURN = 1e10
# For the forecast: the share of a ceiling that the tools reach on average, and a start and load beside the weights'.
_USUAL_SHARE = {BANDWIDTH: 0.7, "float32": 0.6, "bfloat16": 0.45, "int8": 0.25}
_START_S, _LOADED_BYTES_PER_S = 4, 5e8


@dataclass
class Group:
    """The work of one model in one format, for which each tool is loaded once."""

    model: Model
    kind: str
    works: list[Work]
    peers: list[str]

    @property
    def weight_bytes(self) -> float:
        return self.model.weights * {"float32": 4, "bfloat16": 2}.get(self.kind, 1)

    def heats(self) -> list[list[str]]:
        """As many peers as memory holds beside genbench, which runs in every heat."""
        size = max(1, int(CpuTarget().available_memory() / (1.2 * self.weight_bytes + 6e8)) - 1)
        return [self.peers[at : at + size] for at in range(0, len(self.peers), size)] or [[]]

    def forecast_s(self, samples: Samples, rounds: int) -> float:
        rate, bandwidth = (samples.ceiling(name) * _USUAL_SHARE[name] for name in (arithmetic(self.kind), BANDWIDTH))
        seconds = _START_S + self.weight_bytes / _LOADED_BYTES_PER_S
        for work in self.works:
            prefill_s = work.rows * self.model.traffic.prefill_flops(work.prompt_tokens) / rate
            step_s = max(flops_of(work, self.model, rounds) / rate, self.weight_bytes / bandwidth)
            seconds += prefill_s + (1 + rounds) * (1 + work.steps) * step_s if work.steps else (1 + rounds) * prefill_s
        return seconds * (len(self.peers) + len(self.heats()))


def work_of(name: str, model: Model, rounds: int) -> Work:
    kind, size = name.split("-")[0], int(name.split("-")[1])
    rows, context = size if kind == "decode" else 1, model.config.max_position_embeddings
    steps = min(max(8, int(_WEIGHTS_A_TURN / model.weights / max(1, rows / 8))), 16 if kind == "depth" else 64)
    work = Work(name, rows, _DECODING_PROMPT if kind == "decode" else size, 0 if kind == "prefill" else steps)
    room = context - work.new_tokens(rounds)
    if kind == "depth" and 0 < room < size <= context:
        return work._replace(prompt_tokens=room)
    if work.prompt_tokens > room:
        raise BadInput(f"{name} does not fit the context of {model.name}, {context:,} tokens. Change --work.")
    return work


def flops_of(work: Work, model: Model, rounds: int) -> float:
    """Of the prefill, or of the mean step."""
    if not work.steps:
        return model.traffic.prefill_flops(work.prompt_tokens)
    new_tokens = work.new_tokens(rounds)
    return work.rows * model.traffic.decode_flops(work.prompt_tokens, new_tokens) / (new_tokens - 1)


def title_of(work: Work) -> str:
    if not work.steps:
        return f"prefill of {work.prompt_tokens:,}"
    return f"decode at depth {work.prompt_tokens:,}" if "depth" in work.name else f"decode at batch {work.rows}"


def plan(flags: argparse.Namespace) -> Iterator[Group]:
    def is_asked(model: str, work: str, kind: str) -> bool:
        if model == SMALL_MODEL and not flags.models and work != "decode-1":
            return False
        if (flags.work and flags.formats) or work.startswith("prefill") or work == "decode-1":
            return True
        return kind == "int8" or (kind == "int4" and work.startswith("decode"))

    has_bfloat16 = CpuTarget().default_dtype() == "bfloat16"
    kinds = flags.formats or [kind for kind in GGUF_TYPES if kind != "bfloat16" or has_bfloat16]
    for name in dict.fromkeys(flags.models or MODELS):
        asked = {
            kind: [work for work in dict.fromkeys(flags.work or WORK) if is_asked(name, work, kind)] for kind in kinds
        }
        if any(asked.values()):
            model = Model.named(name)
            for kind in filter(asked.get, asked):
                # ONNX Runtime has no bfloat16 on a CPU.
                peers = [peer for peer in PEERS if peer in flags.peers and (peer, kind) != ("onnxruntime", "bfloat16")]
                yield Group(model, kind, [work_of(work, model, flags.rounds) for work in asked[kind]], peers)


class Comparison:
    def __init__(self, flags: argparse.Namespace, samples: Samples) -> None:
        self._flags, self._samples = flags, samples

    def drop_finished(self, groups: list[Group]) -> list[Group]:
        """A row that lacks one of the tools is measured again, whole."""
        saved = {(row.model, row.format, row.work): row.outcomes.keys() for row in self._samples.rows}
        for group in groups:
            tools, key = {"genbench", *group.peers}, (group.model.name, group.kind)
            group.works = [work for work in group.works if not tools <= saved.get((*key, work.name), set())]
        return [group for group in groups if group.works]

    def prepare(self, groups: list[Group]) -> None:
        for peer in self._flags.peers:
            for model in dict.fromkeys(group.model for group in groups):
                model.convert(peer, [each.kind for each in groups if each.model is model and peer in each.peers])
        for group in groups:
            for peer in group.peers:
                self._settings(group, peer)

    def measure(self, groups: list[Group]) -> bool:
        """Whether every tool ran."""
        self._measure_ceilings({arithmetic(group.kind) for group in groups})
        forecasts = [group.forecast_s(self._samples, self._flags.rounds) for group in groups]
        for group, seconds in zip(groups, forecasts, strict=True):
            say(f"{seconds / 60:5.1f} min  {group.model.name} {group.kind}", *(each.name for each in group.works))
        say(f"{sum(forecasts) / 60:5.1f} min  in all, roughly")
        if self._flags.prepare:
            return True
        say(f"Saving to {self._flags.output}")
        started, all_ran = time.monotonic(), True
        for done, group in enumerate(groups, 1):
            try:
                self._measure_group(group)
            except ToolFailed as failure:
                say(f"{failure}\nThe rest of {group.model.name} in {group.kind} is left out.")
                all_ran = False
            spent = (time.monotonic() - started) / 60
            say(f"{spent:.1f} min spent, and about {spent * sum(forecasts[done:]) / sum(forecasts[:done]):.1f} left")
        return all_ran

    def _measure_group(self, group: Group) -> None:
        model, kind, rows = group.model, group.kind, {}
        settings = {peer: self._settings(group, peer) for peer in group.peers}
        for work in group.works:
            row = Row(
                model=model.name,
                work=work.name,
                format=kind,
                title=title_of(work),
                tokens=work.rows if work.steps else work.prompt_tokens,
                flops=flops_of(work, model, self._flags.rounds),
                bits={peer: 8 * model.weight_bytes(peer, kind) / model.weights for peer in group.peers},
                settings={"genbench": {"dtype": self._flags.dtype}} | {peer: settings[peer][work] for peer in settings},
            )
            others = [
                each
                for each in self._samples.rows
                if (each.model, each.format, each.work) != (model.name, kind, work.name)
            ]
            self._samples.rows, rows[work] = [*others, row], row
        with Tool("genbench", model, kind, self._flags.threads) as genbench:
            for heat in group.heats():
                with ExitStack() as stack:
                    peers = [stack.enter_context(Tool(peer, model, kind, self._flags.threads)) for peer in heat]
                    for work, row in rows.items():
                        self._take_turns([genbench, *peers], work, row)
                        observed = row.outcomes["genbench"]["observed"]
                        row.bits["genbench"] = 8 * observed["step_weight_bytes"] / model.weights
                        row.step_bytes = observed["step_weight_bytes"] + observed["step_kv_bytes"] if work.steps else 0
                        self._samples.save(self._flags.output)
        self._measure_ceilings({arithmetic(kind)})
        self._samples.save(self._flags.output)

    def _take_turns(self, tools: list[Tool], work: Work, row: Row) -> None:
        prompts = None
        for tool in tools:
            prompts = tool.start(work, self._flags.rounds, row.settings[tool.name], prompts)
        for turn in range(self._flags.rounds):
            row.rounds.append(seconds := {})
            for tool in tools[:: -1 if turn % 2 else 1]:
                time.sleep(_SETTLE_S)
                seconds[tool.name] = tool.turn()
                self._samples.save(self._flags.output)
        row.outcomes |= {tool.name: tool.finish() for tool in tools}
        say(
            f"{row.model} {row.format}, {row.title}: "
            + ", ".join(f"{each.name} {row.rate(each.name):.1f}" for each in tools)
        )

    def _settings(self, group: Group, peer: str) -> dict[Work, dict[str, object]]:
        return best_settings(peer, group.model, group.kind, group.works, self._flags.threads)

    def _measure_ceilings(self, names: set[str]) -> None:
        for each in measure_ceilings(CpuTarget(), sorted(names), self._flags.threads):
            self._samples.ceilings.setdefault(each.dtype or BANDWIDTH, []).append(each.value)


def say(*words: str) -> None:
    print(*words, file=sys.stderr)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, usual = parser.add_argument, " (default: %(default)s)"
    add("--models", nargs="+", help=f"Llamas: Hub ids, folders or shapes. (default: {' '.join(MODELS)})")
    add("--formats", nargs="+", choices=GGUF_TYPES, help="(default: all, but bfloat16 only where it is native)")
    add("--work", nargs="+", help=f"(default: {' '.join(WORK)})")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="With none, genbench runs alone.")
    add("--rounds", type=int, default=3, help="After one to warm up." + usual)
    add("--threads", type=int, default=default_threads(describe_host()), help=usual)
    add(
        "--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="genbench's, in int8 and int4." + usual
    )
    add("--output", type=Path, help="For the samples. If it exists, its finished rows are kept. (default: a new file)")
    add("--show", type=Path, metavar="FILE", help="Only print the table of these samples.")
    add("--prepare", action="store_true", help="Only install, convert, run the trials and print the forecast.")
    flags = parser.parse_args()
    if min(flags.rounds, flags.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if wrong := [name for name in flags.work or () if not re.fullmatch(r"(prefill|decode|depth)-[1-9]\d*", name)]:
        parser.error(f"{wrong[0]} is no work. Write prefill-TOKENS, decode-ROWS or depth-TOKENS.")
    flags.output = flags.output or install.folder() / time.strftime("samples-%Y%m%d-%H%M%S.json")
    if not flags.output.parent.is_dir():
        parser.error(f"there is no folder {flags.output.parent} for --output")
    return flags


def read_samples(path: Path) -> Samples:
    try:
        return Samples.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        raise BadInput(f"{path} holds no samples of this script's. Name another file.") from None


def main() -> None:
    if (flags := parse_flags()).show:
        print(report(read_samples(flags.show)))
        return
    samples = Samples(cpu=cpu_name(), threads=flags.threads, versions=install.VERSIONS)
    if flags.output.exists():
        if ((saved := read_samples(flags.output)).cpu, saved.threads) != (samples.cpu, samples.threads):
            raise BadInput(f"{flags.output} is from another CPU or thread count. Name another --output.")
        samples = saved
        say(f"Keeping the finished rows of {flags.output}.")
    if not (groups := list(plan(flags))):
        raise BadInput("by default no work runs in those formats. Give both --work and --formats.")
    torch.set_num_threads(flags.threads)
    comparison = Comparison(flags, samples)
    comparison.prepare(groups := comparison.drop_finished(groups))
    try:
        all_ran = comparison.measure(groups)
    finally:
        if not flags.prepare:
            print(report(samples))
    sys.exit(not all_ran)


if __name__ == "__main__":
    try:
        main()
    except (BadInput, Unsupported, ToolFailed) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
