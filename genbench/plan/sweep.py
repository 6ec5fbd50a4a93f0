"""Expanding option values into a plan of cases."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from genbench.core import shapes, values
from genbench.core.base import digest, grouped
from genbench.core.errors import BadInput
from genbench.core.files import PromptFile
from genbench.core.options import RUN_OPTIONS, VARIANT_OPTIONS, Option, Values, check_size, flag_of
from genbench.core.plan import (
    TARGET_NAMES,
    ModelRef,
    Plan,
    PlannedCase,
    Settings,
    TargetName,
    VariantRequest,
)
from genbench.core.workload import WorkloadSpec
from genbench.workloads import DEFAULT_WORKLOAD, WORKLOADS, interleaved

Axes = tuple[Sequence[Any], ...]

# The last varies fastest.
_SWEPT_VARIANTS = ("quantize", "dtype", "threads", "tensor_parallel", "cores")


def _every_option() -> dict[str, Option]:
    names = tuple(WORKLOADS)
    help = f"One of: {', '.join(names)}."
    workload = Option("workload", "NAME", help, values.one_of(names), default=DEFAULT_WORKLOAD, choices=names)
    # Where workloads word an option differently, the first speaks for all.
    declared = {option.name: option for spec in reversed(WORKLOADS.values()) for option in spec.work_options}
    order = interleaved([[option.name for option in spec.work_options] for spec in WORKLOADS.values()])
    return {
        option.name: option for option in (workload, *map(declared.__getitem__, order), *VARIANT_OPTIONS, *RUN_OPTIONS)
    }


OPTIONS = _every_option()


def workload_of(run: Values) -> str:
    spec = WORKLOADS[str(run.get("workload") or DEFAULT_WORKLOAD)]
    models = [_as_meant(model, spec) for model in run.get("model") or ()]
    has_checkpoints = bool(models) and all(model.kind != "shape" for model in models)
    return spec.checkpoints_go_to if spec.checkpoints_go_to and has_checkpoints else spec.name


def command_options(workload: str) -> dict[str, Option]:
    """Its own, and those of the workload that its checkpoints go to."""
    spec = WORKLOADS[workload]
    others = WORKLOADS[spec.checkpoints_go_to].work_options if spec.checkpoints_go_to else ()
    return {option.name: option for option in (*spec.work_options, *others)} | spec.options


def why_foreign(name: str, workloads: Collection[str]) -> str | None:
    """The end of a refusal, if none of the workloads takes this option."""
    if name == "workload" or any(name in WORKLOADS[workload].options for workload in workloads):
        return None
    if any(name in command_options(workload) for workload in workloads):
        return "is for a checkpoint, and does not apply to a shape. Drop it"
    if any(spec.checkpoints_go_to in workloads and name in spec.options for spec in WORKLOADS.values()):
        return f"is for a shape, and does not apply to the {' or '.join(workloads)} workload. Drop it"
    return f"does not apply to the {' or '.join(workloads)} workload. Drop it"


@dataclass(frozen=True)
class Sweep:
    values: Values
    targets: frozenset[TargetName] = frozenset(TARGET_NAMES)
    # Its file and line, if it has any.
    place: str = ""


def read_flags(given: Mapping[str, Any]) -> Values:
    """The values of those options that were on a command line, from their texts."""
    found: Values = {}
    for name, option in OPTIONS.items():
        if given.get(name):
            try:
                found[name] = True if option.form == "switch" else option.read(given[name], Path())
            except BadInput as error:
                raise BadInput(f"{option.flag}: {error}") from None
    return found


def layered(workload: str, *layers: Values) -> Values:
    """Each layer over those before it, less whatever in those would clash with it. None unsets an option.

    An option of another workload is left out first, so that a chat never displaces audio's prompt tokens.
    """
    spec = WORKLOADS[workload]
    found: Values = {}
    for layer in layers:
        over = {
            name: value for name, value in layer.items() if name in ("workload", *spec.options) or OPTIONS[name].setting
        }
        displaced = spec.displaced_by(over)
        # A source belongs to its folder.
        displaced |= {"source_model"} if "model" in over and "model" in found else set()
        found = {name: value for name, value in found.items() if name not in displaced} | over
    return {name: value for name, value in found.items() if value is not None}


def check_flags(flags: Iterable[str], workloads: Collection[str]) -> None:
    """Where there are several workloads, a flag goes to those that take it."""
    for name in sorted(flags):
        if why := why_foreign(name, workloads):
            raise BadInput(f"{flag_of(name)} {why}.")


def build_plan(name: str, runs: Sequence[Values]) -> Plan:
    """The plan for `runs`, each a sweep on every target."""
    check_flags({key for run in runs for key in run}, dict.fromkeys(map(workload_of, runs)))
    return plan_sweeps(name, (Sweep(layered(workload_of(run), run)) for run in runs))


def plan_sweeps(name: str, sweeps: Iterable[Sweep], columns: list[str] | None = None) -> Plan:
    """They agree on the options that hold for a whole run. None is drawn after the one that passes the limit."""
    counted = _counted(sweeps)
    first = counted[0][0].values
    given = {option.setting: first[key] for key, option in OPTIONS.items() if option.setting and key in first}
    settings = Settings.model_validate(given | {"name": given.get("name") or name})
    cases: dict[str, PlannedCase] = {}
    targets: dict[str, set[TargetName]] = {}
    prompts: dict[str, str] = {}
    for sweep, axes in counted:
        for value in sweep.values.values():
            prompts |= value.contents if isinstance(value, PromptFile) else {}
        for case in _expand(sweep.values, axes):
            cases[case.id] = case
            targets.setdefault(case.id, set()).update(sweep.targets)
    for key, names in targets.items():
        if len(names) < len(TARGET_NAMES):
            cases[key] = cases[key].model_copy(update={"targets": tuple(sorted(names))})
    # A model's cases stay together, so that it is downloaded once and finished before the next.
    ordered = [case for group in grouped(cases.values(), lambda case: case.work.model) for case in group]
    return Plan(settings=settings, columns=columns, cases=ordered, prompts=prompts)


def check_model(model: ModelRef, spec: WorkloadSpec) -> None:
    name = model.name.lower().removeprefix(shapes.PREFIX) if model.kind == "shape" else None
    if name in spec.shapes:
        return
    if spec.shapes and (owner := next((each.name for each in WORKLOADS.values() if name in each.shapes), None)):
        own = shapes.list_shapes(spec.shapes)
        raise BadInput(f"{model.name} is a shape for `genbench {owner}`. Use that, or one of: {own}.")
    spec.check_model(model)


def _as_meant(model: ModelRef, spec: WorkloadSpec) -> ModelRef:
    """A shape may be named without its prefix, unless it is a language model's, whose name may be a Hub id too."""
    if model.kind == "hub" and model.name.lower() in {*spec.shapes} - {*shapes.NAMED_SHAPES}:
        return ModelRef(kind="shape", name=shapes.PREFIX + model.name.lower(), random_weights=True)
    return model


def _models(run: Values, spec: WorkloadSpec) -> list[ModelRef]:
    if "model" not in run:
        raise BadInput(f"no model was named. Add --model with {spec.model_examples}.")
    models = []
    for model in (_as_meant(model, spec) for model in run["model"]):
        check_model(model, spec)
        models.append(model.model_copy(update={"random_weights": True}) if run.get("random_weights") else model)
    return spec.models(run, models)


def _counted(sweeps: Iterable[Sweep]) -> list[tuple[Sweep, Axes]]:
    """Each sweep with its axes. All are counted before any case is made, so that a refusal is quick."""
    counted, cases = [], 0
    for sweep in sweeps:
        run, spec = sweep.values, WORKLOADS[workload_of(sweep.values)]
        try:
            if "url" in run and not spec.runs_server:
                raise BadInput(f"--url takes only served cases, and this is {spec.name}. Run that apart.")
            variants = (spec.value(run, name) for name in (*_SWEPT_VARIANTS, spec.engine_option))
            axes: Axes = (_models(run, spec), *variants, spec.sizes(run), spec.value(run, "batch_size"))
            cases += math.prod(map(len, axes))
            check_size(cases)
        except BadInput as error:
            raise BadInput(f"{sweep.place}: {error}" if sweep.place else str(error)) from None
        counted.append((sweep, axes))
    return counted


def _expand(run: Values, axes: Axes) -> Iterator[PlannedCase]:
    spec = WORKLOADS[workload_of(run)]
    seed = spec.value(run, "seed")
    for model, quantization, dtype, threads, ranks, cores, engine, size, batch_size in product(*axes):
        work = spec.request(model=model, batch_size=batch_size, seed=seed, **size)
        variant = VariantRequest(
            engine=engine,
            dtype=dtype,
            quantization=quantization,
            threads=threads,
            tensor_parallel=ranks,
            cores=cores,
            sequence_length=run.get("sequence_length"),
            server_args=tuple(word for words in run.get("server_arg", ()) for word in words),
        )
        # Without the defaults, a new optional field changes no id.
        asked = [
            each.model_dump(exclude_defaults=True, exclude={"prompt": {"path", "builtin"}}) for each in (work, variant)
        ]
        yield PlannedCase(id=digest(asked)[-12:], work=work, variant=variant, max_length=run.get("max_length"))
