"""What a plan will meet on a machine: what cannot run, what must be compiled, and the least time and money."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from genbench.core.base import grouped
from genbench.core.errors import BadInput, Unsupported
from genbench.core.format import format_bytes, format_figure, plural, printable
from genbench.core.options import flag_of
from genbench.core.plan import Plan, PlannedCase
from genbench.estimation.bounds import Needs, Placement, shard_counts, storage_on, why_unable
from genbench.estimation.configs import Model, read_models
from genbench.estimation.machines import Machine, likely_target, local_machine
from genbench.estimation.text import wrapped
from genbench.models.architecture import Storage
from genbench.targets.neuron.limits import compiled_lengths
from genbench.targets.spec import SERVED_WEIGHTS_SHARE, WEIGHTS_SHARE
from genbench.workloads import spec_of

# More than this many kinds of trouble on one machine are only counted.
_MOST_LINES = 8


@dataclass
class _Case:
    planned: PlannedCase
    model: Model
    placement: Placement
    rows: int
    length: int
    # A row's cache, as its engine holds it.
    kv_bytes: int
    is_served: bool
    # Whether its file of prompts may make it longer than is counted.
    has_own_prompts: bool

    @property
    def needed_bytes(self) -> int:
        return self.placement.needs.weights_bytes + self.rows * self.kv_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.placement.memory_bytes


class Forecaster:
    """It reads the plan's configs once, and never fails or waits long for want of one."""

    def __init__(self, plan: Plan, *, send_token: bool = True) -> None:
        self._plan = plan
        self._models = read_models((case.work.model for case in plan.cases if _is_counted(case)), send_token=send_token)
        self._needs: dict[Hashable, Needs] = {}

    def devices_needed(self, machine: Machine) -> int:
        """The most that any case would take, were it given all the machine's."""
        found = (self._resolve(case, machine) for case in self._cases(machine.target))
        return max((each.placement.devices for each in found if isinstance(each, _Case)), default=1)

    def describe(self, machine: Machine) -> list[str]:
        devices = machine.describe_devices(machine.devices)
        memory = format_bytes(machine.devices * machine.processor.memory_bytes)
        return _block(f"{machine.name} ({devices}, {memory})", list(self._findings(machine)))

    def describe_unknown(self, name: str, target: str, why: str) -> list[str]:
        """For a machine whose devices are not known. The models' sizes are."""
        sizes: dict[str, None] = {}
        for case in self._cases(target):
            model = self._models[case.work.model]
            if isinstance(model, BadInput):
                sizes[f"Not counted: {model}"] = None
            else:
                dtype = "bfloat16" if case.variant.dtype == "auto" else case.variant.dtype
                quantization = model.stored or case.variant.quantization or "none"
                # How genbench's engines hold a stored format depends on the device. It is never smaller than this.
                is_served = bool(model.format) or spec_of(case.work).runs_server
                storage = Storage(dtype, quantization, is_served=is_served, stored=model.format)
                size = format_bytes(model.architecture.weights_bytes(storage))
                sizes[f"{_label(model, storage)} needs {size} for its weights alone."] = None
        return _block(name, [f"What fits and the least time are unknown: {why}.", *_at_most(list(sizes))])

    def _cases(self, target: str) -> list[PlannedCase]:
        return [case for case in self._plan.on_target(target).cases if _is_counted(case)]

    def _findings(self, machine: Machine) -> Iterator[str]:
        planned = self._plan.on_target(machine.target).cases
        found = [self._resolve(case, machine) for case in planned if _is_counted(case)]
        # Those that come to the same thing run once.
        cases = list({_run_key(each): each for each in found if isinstance(each, _Case)}.values())
        running = [case for case in cases if case.fits]
        troubles = [
            _describe_misfits(group) for group in grouped((each for each in cases if not each.fits), _placed_key)
        ]
        for kind, words in ((Unsupported, "will not run"), (BadInput, "cannot be counted")):
            for group in grouped((each for each in found if isinstance(each, kind)), str):
                troubles.append(f"{plural(len(group), 'case')} {words}: {str(group[0]).rstrip('.')}.")
        for others in grouped((case for case in planned if not _is_counted(case)), lambda case: case.work.workload):
            name = others[0].work.workload
            troubles.append(f"{plural(len(others), 'case')} cannot be counted: genbench has no count for {name}.")
        yield from _at_most(troubles)
        if running and not troubles:
            fullest = max(running, key=lambda case: case.needed_bytes / case.placement.memory_bytes)
            yield (
                f"Weights and KV cache fit in every case. The fullest needs {format_bytes(fullest.needed_bytes)} of "
                f"{format_bytes(fullest.placement.memory_bytes)}."
            )
        if any(case.has_own_prompts for case in running):
            yield "A file's prompts count as one token each, since no tokenizer has read them."
        if running and machine.spec.compiles_ahead:
            yield from _describe_compiles(running, machine)
        if running:
            yield self._describe_least(running, machine)

    def _resolve(self, planned: PlannedCase, machine: Machine) -> _Case | Unsupported | BadInput:
        if isinstance(model := self._models[planned.work.model], BadInput):
            return model
        try:
            return self._place(planned, model, machine)
        except (Unsupported, BadInput) as why:
            return Unsupported(str(why))

    def _place(self, planned: PlannedCase, model: Model, machine: Machine) -> _Case:
        """As the run will. What is not known yet counts as the least that it can be."""
        spec, variant, asked = machine.spec, planned.variant, planned.work.option_values()
        is_served, config = spec_of(planned.work).runs_server, model.architecture.config
        prompt, new = (size if isinstance(size := asked[name], int) else 1 for name in ("prompt_tokens", "new_tokens"))
        length, context = prompt + new, model.architecture.context_length
        if context and length > context:
            raise Unsupported(f"they exceed the context length of {model.ref.name}, {context:,} tokens")
        quantization = model.quantization_for(variant.quantization)
        storage = storage_on(machine, model, variant.dtype, quantization, is_served=is_served)
        if why := why_unable(machine, model, storage, length, is_served=is_served):
            raise Unsupported(why)
        if variant.engine in (("eager", "compiled") if spec.compiles_ahead else ("neuron",)):
            raise Unsupported(f"the {variant.engine} engine does not run on {machine.target}")
        if spec.compiles_ahead and not is_served:
            if planned.work.batch_size == "max":
                raise Unsupported("each batch size is a compile of its own, so max is not searched")
            if length > (variant.sequence_length or length):
                raise Unsupported("they are longer than --sequence-length")
        if (key := (model.ref, storage, prompt, new)) not in self._needs:
            self._needs[key] = Needs.of(model, storage, prompt, new)
        needs, counts = self._needs[key], shard_counts(machine, model, storage.quantization, is_served=is_served)
        shards = getattr(variant, spec.shard_option) if spec.shard_option else 1
        if shards and shards not in counts:
            choices = ", ".join(map(str, counts))
            raise Unsupported(f"{model.ref.name} takes a {flag_of(spec.shard_option or '')} of {choices} there")
        room = needs.weights_bytes / WEIGHTS_SHARE
        room = (needs.weights_bytes + length * needs.kv_bytes_per_token) / SERVED_WEIGHTS_SHARE if is_served else room
        shards = shards or spec.default_shards(config, counts, room / machine.processor.memory_bytes)
        rows = planned.work.batch_size if isinstance(planned.work.batch_size, int) else 1
        has_own_prompts = asked["prompt_tokens"] is None
        placement, kv_bytes = Placement(machine, storage, needs, shards), needs.kv_bytes
        if variant.engine == "generate" and not (is_served or spec.compiles_ahead):
            # transformers' windows are views, which hold the whole prompt until the first step.
            kv_bytes = max(kv_bytes, placement.allocated_kv_bytes(model, prompt))
        elif not is_served:
            compiled = variant.sequence_length if spec.compiles_ahead else None
            kv_bytes = placement.allocated_kv_bytes(model, compiled or length)
        return _Case(planned, model, placement, rows, length, kv_bytes, is_served, has_own_prompts)

    def _describe_least(self, cases: list[_Case], machine: Machine) -> str:
        settings = self._plan.settings
        if machine.processor.datasheet is None and not any(case.is_served for case in cases):
            return "The least time is unknown, since genbench has no datasheet for it."
        seconds = 0.0
        for case in cases:
            if case.is_served:
                # A search plans for several durations, and may end after one.
                duration_s = case.planned.work.option_values()["duration"]
                seconds += settings.repeats * (duration_s if isinstance(duration_s, float) else 0)
            elif machine.processor.datasheet:
                passes = settings.repeats * (settings.warmup + settings.iterations)
                seconds += min(settings.timeout_s, passes * case.placement.batch_s(case.rows))
        seconds = min(seconds, settings.max_time_s or seconds)
        price = machine.usd_per_hour
        cost = (
            f" and {_dollars(price * seconds / 3600)} at ${price:.4g} an hour"
            if price
            else ", at a price that is not known"
        )
        return (
            f"Measuring {plural(len(cases), 'case')} takes at least {_duration(seconds)}{cost}. "
            "Starting, downloading, loading, compiling and checking come on top."
        )


def local_forecast(plan: Plan) -> list[str]:
    """For a dry run. Nothing for an endpoint, or where no case is a language model's."""
    target = likely_target(plan.settings.target)
    plan = plan.on_target(target)
    if plan.settings.url or not any(map(_is_counted, plan.cases)):
        return []
    forecaster = Forecaster(plan)
    try:
        return forecaster.describe(local_machine(target, plan.settings.price_per_hour))
    except BadInput as why:
        return forecaster.describe_unknown(target, target, str(why))


def _is_counted(case: PlannedCase) -> bool:
    return {"prompt_tokens", "new_tokens"} <= spec_of(case.work).options.keys()


def _placed_key(case: _Case) -> Hashable:
    return case.model.ref, case.placement.storage, case.placement.shards


def _run_key(case: _Case) -> Hashable:
    variant, spec = case.planned.variant, case.placement.machine.spec
    is_default = variant.engine == "compiled" or (spec.compiles_ahead and not case.is_served)
    ranks = 1 if spec.shard_option else variant.tensor_parallel or 1
    rest = variant.threads, ranks, variant.sequence_length, variant.server_args
    return case.planned.work, _placed_key(case), "auto" if is_default else variant.engine, rest


def _label(model: Model, storage: Storage) -> str:
    if storage.stored and not storage.is_served and storage.held_as == "none":
        return f"{model.ref.name}, unpacked from {storage.quantization} to {storage.dtype},"
    return f"{model.ref.name} in {storage.dtype if storage.quantization == 'none' else storage.quantization}"


def _describe_misfits(cases: list[_Case]) -> str:
    """They are of one model, stored and placed alike."""
    least = min(cases, key=lambda case: case.needed_bytes)
    placement, machine = least.placement, least.placement.machine
    room = f"{format_bytes(placement.memory_bytes)} on {machine.describe_devices(placement.devices)}"
    opening = f"{plural(len(cases), 'case')} will not fit: {_label(least.model, placement.storage)} needs"
    option = machine.spec.shard_option
    more = f"raise {flag_of(option)}" if option and placement.devices < machine.devices else "use more memory"
    if (weights := placement.needs.weights_bytes) > placement.memory_bytes:
        can_shrink = not machine.spec.why_unable(least.model.architecture.config, "int4", least.length)
        remedy = f"Quantize it, or {more}" if can_shrink and placement.storage.quantization == "none" else more
        return f"{opening} {format_bytes(weights)} for its weights, and has {room}. {remedy[0].upper()}{remedy[1:]}."
    return (
        f"{opening} {format_bytes(least.needed_bytes)} with the KV cache of {plural(least.rows, 'row')} of "
        f"{least.length:,} tokens, and has {room}. Ask for fewer, or {more}."
    )


def _describe_compiles(cases: list[_Case], machine: Machine) -> Iterator[str]:
    def shape(case: _Case) -> Hashable:
        return _placed_key(case), case.planned.work.seed if case.model.ref.random_weights else None, case.rows

    compiles: set[Hashable] = set()
    own = [case for case in cases if not case.is_served]
    for group in grouped(
        own, lambda case: (shape(case), case.planned.max_length, case.planned.variant.sequence_length)
    ):
        planned = group[0].planned
        lengths = compiled_lengths((case.length for case in group), as_one=planned.max_length is not None)
        compiles |= {(shape(group[0]), planned.variant.sequence_length or length) for length in lengths.values()}
    if compiles:
        hourly = f" (${machine.usd_per_hour:.2f})" if machine.usd_per_hour else ""
        yield f"It needs {plural(len(compiles), 'compile')}, less any in its cache. Each can take an hour{hourly}."
    if len(own) < len(cases):
        yield "A server compiles the model as it starts, which can take an hour."
    heaviest = max(cases, key=lambda case: case.placement.needs.weights_bytes)
    needed = machine.spec.compile_memory(heaviest.placement.needs.weights_bytes)
    if needed > machine.host_memory_bytes:
        remedy = "use an instance with more memory" if heaviest.is_served else machine.spec.compile_remedy
        yield (
            f"The host is too small to compile {heaviest.model.ref.name}: that may take {format_bytes(needed)} of "
            f"memory or more, and the run has {format_bytes(machine.host_memory_bytes)}. Instead, {remedy}."
        )


def _at_most(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"And {rest:,} more like those."] if rest > 1 else lines


def _block(title: str, findings: list[str]) -> list[str]:
    lines = wrapped(f"Forecast for {title}:", later="    ")
    return [printable(line) for line in (*lines, *(line for each in findings for line in wrapped(each, "  ", "    ")))]


def _duration(seconds: float) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("hours", 3600), ("minutes", 60)) if seconds >= 2 * size), ("s", 1)
    )
    return f"{format_figure(seconds / size)} {unit}"


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${format_figure(amount)}"
