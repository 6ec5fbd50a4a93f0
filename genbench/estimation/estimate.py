"""For each machine and quantization: whether a model fits, the best that it could do, and what to measure first."""

import bisect
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from genbench.core.base import grouped
from genbench.core.errors import BadInput
from genbench.core.format import format_bytes, format_figure, plural
from genbench.core.options import flag_of
from genbench.core.plan import MAX_PROMPT_IDS, ModelRef
from genbench.estimation.bounds import Needs, Placement, shard_counts, storage_on, why_unable
from genbench.estimation.configs import read_models
from genbench.estimation.machines import Machine, listed_machine
from genbench.models.architecture import Storage
from genbench.targets import AWS_INSTANCES, PRICE_SOURCE
from genbench.targets.spec import WEIGHTS_SHARE
from genbench.workloads.serve.spec import MLPERF

# The cheapest kinds of device that a shortlist has for each quantization, beside the cheapest of each target.
_SHORTLIST = 3
# A bound within this factor of the best is as good: more shards or a dearer machine would gain only on paper.
_AS_GOOD = 1.25
# Those that a server runs in the format that is counted here.
_SERVED_QUANTIZATIONS = ("none", "fp8")
# A model that reads less in a step may be served by a cache, faster than any memory.
_CACHED_BYTES = 2**29
_MODEL_MOUNT = "/model"
# Of its node's memory, what a Job asks for by default.
_JOB_MEMORY_SHARE = 0.75
_LARGEST_BATCH = 256


@dataclass(frozen=True)
class Question:
    model: ModelRef
    prompt_tokens: int
    new_tokens: int
    # None for what the checkpoint holds.
    quantize: Sequence[str | None] = (None,)
    dtype: str = "auto"
    max_ttft_s: float | None = None
    max_tpot_s: float | None = None
    # By a target's `shard_option`, the only number of shards to consider.
    shards: dict[str, int] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def limits(self) -> dict[str, str]:
        """Those that were given, as options."""
        limits = {"max_ttft": self.max_ttft_s, "max_tpot": self.max_tpot_s}
        return {key: f"{1e3 * limit:.10g}ms" for key, limit in limits.items() if limit}


@dataclass
class Row:
    """Each bound is the best over all that the machine's devices could do, so they may be of different set-ups."""

    machine: Machine
    storage: Storage
    needs: Needs
    # The one on the fewest devices that hold a row, and on the fewest that are about the cheapest within the limits.
    smallest: Placement | None = None
    cheapest: Placement | None = None
    min_ttft_s: float | None = None
    min_tpot_s: float | None = None
    # With copies on all the machine's devices.
    max_tokens_per_s: float | None = None
    min_usd_per_million_tokens: float | None = None
    # The bound of `cheapest` alone.
    usd_per_million_tokens: float | None = None
    ruled_out: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return {
            "instance_type": self.machine.name,
            "quantization": self.storage.quantization,
            "devices": self.smallest.devices if self.smallest else None,
            "fits": self.smallest is not None,
            "weights_bytes": self.needs.weights_bytes,
            "kv_bytes_per_token": self.needs.kv_bytes_per_token,
            "max_batch_size": self.smallest.max_rows if self.smallest else 0,
            "min_ttft_s": self.min_ttft_s,
            "min_tpot_s": self.min_tpot_s,
            "min_usd_per_million_tokens": self.min_usd_per_million_tokens,
            "ruled_out": self.ruled_out,
        }

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Costs that differ only by rounding go by the price of the whole machine."""
        cost = self.min_usd_per_million_tokens
        return cost is None, float(f"{cost or 0:.9g}"), self.machine.usd_per_hour or 0


class Estimate:
    def __init__(self, question: Question, machines: Sequence[Machine]) -> None:
        """Raises BadInput if the model cannot be counted, or cannot do the work anywhere."""
        if isinstance(model := read_models([question.model])[question.model], BadInput):
            raise model
        self.question, self.model = question, model
        if (context := model.architecture.context_length) and question.length > context:
            raise BadInput(
                f"{question.prompt_tokens} + {question.new_tokens} = {question.length} tokens exceed the model's "
                f"context length of {context}. Lower --prompt-tokens or --new-tokens."
            )
        self._needs: dict[Storage, Needs] = {}
        kinds = dict.fromkeys(map(model.quantization_for, question.quantize))
        # One workload measures the whole shortlist, so that its reports have work in common.
        self._is_servable = bool(model.format) or all(kind in _SERVED_QUANTIZATIONS for kind in kinds)
        self.is_served = model.has_weights and self._is_servable
        self.rows = [self._row(machine, kind) for kind in kinds for machine in machines]

    def as_dict(self) -> dict[str, Any]:
        question = self.question
        return {
            "kind": "bounds, not measurements",
            "model": question.model.name,
            "architecture": self.model.architecture.family,
            "parameters": self.model.architecture.parameters,
            "prompt_tokens": question.prompt_tokens,
            "new_tokens": question.new_tokens,
            "max_ttft_s": question.max_ttft_s,
            "max_tpot_s": question.max_tpot_s,
            "estimates": [row.as_dict() for row in self.rows],
            "shortlist": [self._shortlisted(row) for row in self.shortlist()],
            "compare": self.compare_command(),
            "notes": list(self.notes()),
        }

    def shortlist(self) -> list[Row]:
        """Bounds are looser for some vendors than for others, so each target has a place, as has each own machine."""
        chosen: list[Row] = []
        possible = sorted((row for row in self.rows if not row.ruled_out), key=lambda row: row.rank)
        for rows in grouped(possible, lambda row: row.storage.quantization):
            listed = [row for row in rows if row.machine.is_listed]
            best = list(islice(_best_of_each_kind(listed), _SHORTLIST))
            others = (row for row in listed if all(row.machine.target != each.machine.target for each in best))
            chosen += best + [
                next(_best_of_each_kind(each)) for each in grouped(others, lambda row: row.machine.target)
            ]
            chosen += [row for row in rows if not row.machine.is_listed]
        return [row for row in possible if any(row is each for each in chosen)]

    def command(self, row: Row) -> str | None:
        """The line that measures the row's cheapest set-up. None if the shortlist's workload cannot."""
        assert row.cheapest
        if self._why_only_served(row) or self._lacks_server(row):
            return None
        question, machine, ref = self.question, self._stand_in(row) or row.machine, self.question.model
        is_job, memory = self._is_job(row), row.cheapest.memory_bytes
        name = _MODEL_MOUNT if ref.path else ref.name + (f"@{ref.revision}" if ref.revision else "")
        options: dict[str, object] = {"model": name, "prompt_tokens": question.prompt_tokens}
        options["new_tokens"] = question.new_tokens
        if self.is_served:
            options |= question.limits
        else:
            largest = self._batch_size(row.cheapest, _job_memory(row.cheapest) if is_job else memory)
            options["batch_size"] = ",".join(map(str, _ladder(largest, is_compiled=machine.spec.compiles_ahead)))
        if row.storage.quantization != "none" and not self.model.format:
            options["quantize"] = row.storage.quantization
        if question.dtype != "auto":
            options["dtype"] = question.dtype
        if machine.spec.shard_option and machine.devices * machine.spec.shards_per_device > 1:
            options[machine.spec.shard_option] = row.cheapest.shards
        if machine.threads_of_cores:
            options["threads"] = machine.threads_of_cores[0]
        words = _flags(options)
        words += ["--random-weights"] if ref.kind != "shape" and not self.model.has_weights else []
        if is_job:
            # A Job takes a suite, and these flags leave only its workload.
            start = ["kube", "run", "serve-quick" if self.is_served else "quick", "--instance-type", machine.name]
            words += ["--rate", "max", "--duration", "60s"] if self.is_served else ["--engine", "auto"]
        else:
            folder = Path(ref.path).parent if ref.path and ref.kind == "file" else ref.path
            mount = ["-v", f"{folder}:{_MODEL_MOUNT}:ro"] if folder else []
            start = ["docker", "run", "--target", machine.target, *mount, "serve" if self.is_served else "text"]
            if machine.usd_per_hour and not machine.is_listed:
                words += ["--price-per-hour", f"{machine.usd_per_hour:.10g}"]
        return shlex.join(["genbench", *start, *words])

    def compare_command(self) -> str | None:
        if not any(map(self.command, self.shortlist())):
            return None
        return " ".join(["genbench compare results/*.json", *_flags(self.question.limits)])

    def cautions(self, row: Row) -> Iterator[str]:
        """What may keep a shortlisted row from running at all, or its line from showing its best."""
        assert row.cheapest
        question, machine, placement = self.question, row.machine, row.cheapest
        if (filled := row.needs.weights_bytes / placement.memory_bytes) > WEIGHTS_SHARE:
            yield f"The weights alone fill {filled:.0%} of its memory, which may leave too little to run."
        if why := self._why_only_served(row):
            changes = [] if self.model.has_weights else ["a Hub id or a folder that has the weights"]
            changes += [] if self._is_servable else ["no --quantize but none and fp8"]
            remedy = f"For a `serve` line, estimate again with {', and '.join(changes)}"
            if self.model.stored and not self.model.format:
                remedy = "For a `serve` line, estimate again with its unquantized checkpoint"
            yield f"`text` cannot measure this: {why}. {remedy}."
            return
        if self._lacks_server(row):
            yield "Only vLLM serves this format, and the CPU's serving image lacks it. Measure it with `text` there."
            return
        if why := machine.spec.why_unable(self.model.architecture.config, row.storage.quantization, question.length):
            yield f"Only a server can run it there, if that can: {why}."
        if placement.shards % machine.spec.shards_per_device:
            yield "The bound is for a copy on each core. The line runs one, and its cost is for the whole chip."
        if self.is_served:
            limits = question.max_ttft_s or MLPERF.ttft_s, question.max_tpot_s or MLPERF.tpot_s
            for miss in _misses(placement, *limits):
                yield f"It will miss serve's own limit: {miss}. Add a looser one to every line."
        if not self._can_compile(row, machine):
            yield self._describe_small_host(row)

    def notes(self) -> Iterator[str]:
        architecture, rows = self.model.architecture, self.rows
        listed = [row for row in rows if row.machine.is_listed]
        if listed:
            yield f"Prices are {PRICE_SOURCE}. A cost is for as many whole copies as a machine holds, always busy."
        own = {"max_ttft": MLPERF.ttft_s, "max_tpot": MLPERF.tpot_s}
        unset = [f"{flag_of(key)} {1e3 * limit:g}ms" for key, limit in own.items() if key not in self.question.limits]
        if self.is_served and unset:
            yield f"The serve lines also keep to serve's own {' and '.join(unset)}, and the bounds do not."
        if any(row.machine.devices > 1 and not row.ruled_out for row in rows):
            yield "Several devices are taken to work together at no cost, which they never do."
        if any(not row.machine.spec.shard_option and not row.ruled_out for row in listed):
            yield "A CPU instance is given the memory bandwidth of its whole socket, so its bounds are the loosest."
        if architecture.has_experts:
            yield "A step is taken to read only one token's experts. A real batch reads more of them, and is slower."
        if architecture.has_experts and any(row.storage.quantization == "fp8" for row in rows):
            yield "fp8 is counted as vLLM holds it, with the experts quantized too."
        if architecture.has_experts and any(row.storage.quantization.startswith("bnb-") for row in rows):
            yield "bitsandbytes leaves the experts as they are. int8 and int4 quantize them too."
        if form := self.model.format:
            taken = "the experts" if form.experts_only else "every linear layer and expert but the head and routers"
            yield (
                f"{form.label} is counted as vLLM holds it, on {taken}. vLLM may lack a kernel for it on an older GPU. "
                "`text` may widen it, and then needs more memory: its --dry-run says how much."
            )
        if any(row.needs.pass_bytes < _CACHED_BYTES for row in rows):
            yield "A model this small may stay in a processor's caches, and then beat these bounds."
        for row in rows:
            machine, sheet = row.machine, row.machine.processor.datasheet
            if not machine.is_listed and sheet and row.storage.quantization == rows[0].storage.quantization:
                yield f"{machine.name} has {format_bytes(sheet.bytes_per_s)}/s a device ({sheet.source})."
                if machine.threads_of_cores:
                    threads, cores = machine.threads_of_cores
                    yield (
                        f"{machine.name} was measured on {threads} of its {plural(cores, 'core')}, so its bounds hold "
                        f"only for --threads {threads}. For the whole machine, give a report made without --threads."
                    )
                if machine.usd_per_hour is None:
                    yield f"{machine.name} has no price, and so no cost. Give one with --price-per-hour."
        for group in grouped((row for row in rows if row.cheapest and not row.cheapest.knows_arithmetic), _arithmetic):
            names = ", ".join(row.machine.name for row in group)
            yield (
                f"No peak rate for {_arithmetic(group[0])} is known for {names}, from a datasheet or a report's "
                "ceilings. Such times count only the memory, and have no cost."
            )

    def _row(self, machine: Machine, quantization: str) -> Row:
        question, model = self.question, self.model
        storage = storage_on(machine, model, question.dtype, quantization, is_served=True)
        if storage not in self._needs:
            lengths = question.prompt_tokens, question.new_tokens
            self._needs[storage] = Needs.of(model, storage, *lengths)
        row = Row(machine, storage, self._needs[storage])
        # What a server can do decides, whether or not genbench can measure that as the model is given.
        counts = shard_counts(machine, model, quantization, is_served=True)
        option = machine.spec.shard_option or ""
        if option in question.shards and question.shards[option] not in counts:
            row.ruled_out = f"it takes a {flag_of(option)} of {', '.join(map(str, counts))} for this model"
            return row
        counts = [question.shards[option]] if option in question.shards else counts
        every = [Placement(machine, storage, row.needs, count) for count in counts]
        fitting = [each for each in every if each.max_rows]
        row.smallest = min(fitting, key=_fewest_devices, default=None)
        row.ruled_out = why_unable(machine, model, storage, question.length, is_served=True)
        if not row.ruled_out and not fitting:
            row.ruled_out = _why_too_large(every[-1], is_pinned=option in question.shards)
        elif not row.ruled_out:
            self._bound(row, fitting)
        return row

    def _bound(self, row: Row, fitting: list[Placement]) -> None:
        machine, widest, max_tpot_s = row.machine, fitting[-1], self.question.max_tpot_s
        row.min_ttft_s, row.min_tpot_s = widest.prefill_s(), widest.step_s() if row.needs.steps else None
        if not (within := [each for each in fitting if not self._misses(each)]):
            row.ruled_out = " and ".join(self._misses(widest))
            return

        def rate(each: Placement) -> float:
            return each.tokens_per_s(max_tpot_s) * each.copies

        if not widest.knows_arithmetic:
            row.cheapest = min(within, key=_fewest_devices)
            return
        row.max_tokens_per_s = most = max(map(rate, within))
        row.cheapest = min((each for each in within if _AS_GOOD * rate(each) >= most), key=_fewest_devices)
        if machine.usd_per_hour is not None:
            row.min_usd_per_million_tokens = machine.usd_per_hour / 3600 / most * 1e6
            row.usd_per_million_tokens = machine.usd_per_hour / 3600 / rate(row.cheapest) * 1e6

    def _misses(self, placement: Placement, rows: int = 1) -> list[str]:
        return _misses(placement, self.question.max_ttft_s, self.question.max_tpot_s, rows)

    def _why_only_served(self, row: Row) -> str | None:
        """If the shortlist is measured with `text`, and that cannot run the row's cheapest set-up."""
        assert row.cheapest
        if self.is_served:
            return None
        model, placement, quantization = self.model, row.cheapest, row.storage.quantization
        if model.format:
            return f"random weights are not stored as {quantization}"
        if why := why_unable(row.machine, model, row.storage, self.question.length, is_served=False):
            return why
        if model.architecture.has_experts and quantization == "fp8":
            return "its fp8 leaves the experts as they are"
        if placement.shards not in shard_counts(row.machine, model, quantization, is_served=False):
            held = "" if quantization == "none" else f" in {quantization}"
            return f"it does not split {model.architecture.family}{held} over GPUs"
        if (needed := self._one_row_bytes(placement)) > placement.memory_bytes:
            return f"with its own KV cache, one request needs {format_bytes(needed)}"
        return None

    def _lacks_server(self, row: Row) -> bool:
        return bool(self.model.format) and not row.machine.spec.shard_option

    def _one_row_bytes(self, placement: Placement) -> int:
        own = placement.allocated_kv_bytes(self.model, self.question.length)
        return placement.needs.weights_bytes + (placement.needs.kv_bytes if self.is_served else own)

    def _is_job(self, row: Row) -> bool:
        """A model that needs more than a Job has takes the machine."""
        assert row.cheapest
        is_small = self._one_row_bytes(row.cheapest) <= _job_memory(row.cheapest)
        return row.machine.is_listed and not self.question.model.path and is_small

    def _host_memory(self, row: Row, machine: Machine) -> int:
        return int(machine.host_memory_bytes * (_JOB_MEMORY_SHARE if self._is_job(row) else 1))

    def _can_compile(self, row: Row, machine: Machine) -> bool:
        return machine.spec.compile_memory(row.needs.weights_bytes) <= self._host_memory(row, machine)

    def _stand_in(self, row: Row) -> Machine | None:
        """For an instance whose host is too small to compile, the cheapest with the same chips whose host is not."""
        machine = row.machine
        if not machine.is_listed or self._can_compile(row, machine):
            return None
        alike = (listed_machine(name) for name, each in AWS_INSTANCES.items() if each.processor == machine.processor)
        # Only a server, which cannot be compiled for elsewhere, is worth renting more chips for.
        most = math.inf if self.is_served else machine.devices
        able = (each for each in alike if machine.devices <= each.devices <= most and self._can_compile(row, each))
        return min(able, key=lambda each: each.usd_per_hour or 0, default=None)

    def _describe_small_host(self, row: Row) -> str:
        machine = row.machine
        opening = (
            f"Compiling may take {format_bytes(machine.spec.compile_memory(row.needs.weights_bytes))} of host memory, "
            f"and a run there has {format_bytes(self._host_memory(row, machine))}."
        )
        if other := self._stand_in(row):
            price = (machine.usd_per_hour or 0) * other.devices / machine.devices
            return (
                f"{opening} So this line is for {other.name} (${other.usd_per_hour:.2f} an hour), with the same chip. "
                f"To cost its chips as {machine.name}'s, give compare --price-per-hour REPORT={price:.10g}."
            )
        if self.is_served:
            return f"{opening} Use a machine with more memory."
        if not self._is_job(row):
            return f"{opening} First {machine.spec.compile_remedy}."
        line = (self.command(row) or "").replace("kube run", "neuron-compile", 1)
        return (
            f"{opening} First run `{line}` on a machine with more memory (it needs no device). Copy its cache to a "
            "volume, and add --cache-claim with that volume's claim to this line."
        )

    def _batch_size(self, placement: Placement, memory_bytes: int) -> int:
        """For genbench's own engines: a power of two that could meet the limits, and that leaves them some room."""
        length = self.question.length
        room = WEIGHTS_SHARE * memory_bytes - placement.needs.weights_bytes
        most = min(room // placement.allocated_kv_bytes(self.model, length), MAX_PROMPT_IDS // length)
        sizes = [2**power for power in range(max(0, min(int(most), _LARGEST_BATCH)).bit_length())]
        allowed = bisect.bisect(sizes, False, key=lambda rows: bool(self._misses(placement, rows)))
        return sizes[allowed - 1] if allowed else 1

    def _shortlisted(self, row: Row) -> dict[str, Any]:
        assert row.cheapest
        return {
            "instance_type": row.machine.name,
            "quantization": row.storage.quantization,
            "devices": row.cheapest.devices,
            "usd_per_hour": row.machine.usd_per_hour,
            "max_tokens_per_s": row.max_tokens_per_s,
            "min_usd_per_million_tokens": row.min_usd_per_million_tokens,
            "command": self.command(row),
            "cautions": list(self.cautions(row)),
        }


def _best_of_each_kind(rows: list[Row]) -> Iterator[Row]:
    """`rows` are by rank. Of those about as good as the best, the cheapest to rent stands for all the better ones."""
    while rows:
        most = _AS_GOOD * (rows[0].min_usd_per_million_tokens or math.inf) * (1 + 1e-6)
        good = (row for row in rows if (row.usd_per_million_tokens or math.inf) <= most)
        yield (chosen := min(good, key=lambda row: row.machine.usd_per_hour or 0))
        kind = chosen.machine.processor.name
        rows = [row for row in rows if row.rank > chosen.rank and row.machine.processor.name != kind]


def _fewest_devices(placement: Placement) -> tuple[int, int]:
    """A run pays for whole devices, so it uses all their cores if it can."""
    return placement.devices, -placement.shards


def _misses(placement: Placement, max_ttft_s: float | None, max_tpot_s: float | None, rows: int = 1) -> list[str]:
    times = {
        "the first token": (placement.prefill_s(rows), max_ttft_s),
        "each later token": (placement.step_s(rows) if placement.needs.steps else 0, max_tpot_s),
    }
    return [
        f"{what} takes at least {format_figure(1e3 * least)} ms (limit {1e3 * limit:g})"
        for what, (least, limit) in times.items()
        if limit is not None and least > limit
    ]


def _job_memory(placement: Placement) -> int:
    """A model in the host's memory has only the Job's part of that."""
    return int(placement.memory_bytes * (1 if placement.machine.spec.shard_option else _JOB_MEMORY_SHARE))


def _ladder(largest: int, *, is_compiled: bool) -> list[int]:
    """A real run reaches a limit well below its bound's batch. Where each size is a compile, there are only three."""
    steps = [max(1, largest // 4)] if is_compiled else [2**power for power in range(2, largest.bit_length())]
    return sorted({1, *steps, largest})


def _flags(options: Mapping[str, object]) -> list[str]:
    return [word for key, value in options.items() for word in (flag_of(key), str(value))]


def _arithmetic(row: Row) -> str:
    return row.storage.dtype if row.storage.quantization == "none" else row.storage.quantization


def _why_too_large(widest: Placement, *, is_pinned: bool) -> str:
    machine, needs = widest.machine, widest.needs
    is_limited = widest.devices < machine.devices and not is_pinned
    return (
        f"it needs {format_bytes(needs.weights_bytes + needs.kv_bytes)} for the weights and one request, and has "
        f"{format_bytes(widest.memory_bytes)}"
        + (f", since it splits over at most {widest.devices} of the {machine.devices} devices" * is_limited)
    )
