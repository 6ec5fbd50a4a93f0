"""Suites, built in or the user's own: reading one, and the plan that it makes."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from genbench.core import values
from genbench.core.errors import BadInput, flags_as_keys
from genbench.core.files import BUILTIN, PromptFile, locate, read_text
from genbench.core.options import Values
from genbench.core.plan import MAX_CASES, TARGET_NAMES, Plan, TargetName
from genbench.core.tree import MAX_NODES, Node, parse_documents
from genbench.plan.sweep import OPTIONS, Sweep, check_flags, check_model, layered, plan_sweeps, why_foreign, workload_of
from genbench.targets import TARGET_SPECS
from genbench.workloads import COLUMNS, WORKLOADS

FORMAT_VERSION = 1
MAX_SUITE_BYTES = 2**20
MAX_LISTED_VALUES = 100_000
MAX_PROMPT_CHARACTERS = 2**25

VARIANT_KEYS = ("engine", "server", "dtype", "quantize", "threads", "tensor_parallel", "cores", "sequence_length")
NEURON_KEYS = ("cores", "sequence_length")
TOP_KEYS = ("version", "name", "description", "columns", "defaults", "targets", "runs")
# For an editor, and for anchors.
FREE_KEYS = r"\$schema|[xX]-.*"
# One is sent the user's key, and the other can make a server run any code.
_UNSAFE_OPTIONS = ("url", "server_arg")
DEFAULT_KEYS = (*(name for name in OPTIONS if name not in _UNSAFE_OPTIONS), "targets")
RUN_KEYS = (*(name for name in DEFAULT_KEYS if name not in OPTIONS or not OPTIONS[name].setting), "description")
SUITE_TARGET_KEYS = (*VARIANT_KEYS, "price_per_hour")

_FLAGS_ONLY = {
    name: f"{name} is not a key, since a suite may be a stranger's. Give it as a flag: --{name.replace('_', '-')}."
    for name in (*_UNSAFE_OPTIONS, "output", "overwrite", "trust_remote_code", "dry_run", "verbose")
}
_SETTINGS = {
    name: f"{name} holds for the whole suite. Move it under `defaults`." for name in OPTIONS if name not in RUN_KEYS
}
_NOT_AT_THE_TOP = {name: f"{name} is an option. Move it under `defaults`, or into a run." for name in OPTIONS}
_NOT_AT_THE_TOP |= _SETTINGS | _FLAGS_ONLY
_NOT_IN_A_RUN = _SETTINGS | _FLAGS_ONLY
_NOT_IN_A_RUN["name"] = "name is the whole suite's. Move it to the top, or label this run with `description`."
_NOT_FOR_A_TARGET = {
    name: f"{name} is part of the work, and only equal work compares, so it is the same on every target. "
    f"Move it out of `targets`, where a target may set {', '.join(VARIANT_KEYS)}."
    for name in OPTIONS
}
_NOT_FOR_A_TARGET |= _SETTINGS | _FLAGS_ONLY
_NOT_FOR_A_TARGET["price_per_hour"] = "price_per_hour holds for the whole suite. Move it to the `targets` at the top."
_TARGETS_EXAMPLE = "`targets: {cuda: {dtype: float16}}`"
_NO_TARGET = {
    name: f"{name} is not a target. Put it under one of {', '.join(TARGET_NAMES)}, as in {_TARGETS_EXAMPLE}."
    for name in OPTIONS
}


@dataclass(frozen=True)
class Layer:
    """The options that one place in the file gives."""

    values: Values = field(default_factory=dict)
    targets: dict[str, Values] = field(default_factory=dict)
    place: str = ""

    def on(self, target: str) -> Values:
        return self.targets.get(target, {})


@dataclass(frozen=True)
class SuiteFile:
    description: str
    columns: list[str] | None
    defaults: Layer
    top: Layer
    runs: list[Layer]
    workloads: tuple[str, ...]


def read_suite(path: Path) -> SuiteFile:
    documents = parse_documents(path, read_text(path, MAX_SUITE_BYTES), MAX_SUITE_BYTES)
    if not documents:
        raise BadInput(f"{path} holds only comments. Add a list of runs.")
    if len(documents) > 1:
        raise documents[1].error("a second document starts here, and a suite is one. Join their `runs`.")
    # A suite from a pipe has no folder of its own.
    is_piped = re.fullmatch(r"/dev/stdin|/(dev|proc/\w+)/fd/\d+", str(path))
    return _Reader(Path() if is_piped else path.parent).suite(documents[0])


class _Reader:
    def __init__(self, base: Path) -> None:
        self._base = base
        # Runs often repeat a list or a file, which is then read and counted once.
        self._read: dict[tuple[str, ...], Any] = {}
        self._listed = self._prompt_characters = self._chat_nodes = 0

    def suite(self, root: Node) -> SuiteFile:
        _check_version(root)
        top = {key: node for key, node in root.fields(TOP_KEYS, _NOT_AT_THE_TOP, FREE_KEYS).items() if not node.is_null}
        given = _defaults(top)
        own = _by_target(given.pop("targets", None), SUITE_TARGET_KEYS)
        defaults = self._layer(given, own, root)
        runs = top["runs"].items() if "runs" in top else []
        if not runs:
            raise root.error("there are no runs. Add a list such as `runs: [{model: owner/name}]`.")
        if len(runs) > MAX_CASES:
            raise runs[MAX_CASES].error(
                f"there are {len(runs):,} runs, and the limit is {MAX_CASES:,}. Split the suite."
            )
        targets = _by_target(top.get("targets"), SUITE_TARGET_KEYS)
        layers = [self._run(node, defaults) for node in runs]
        workloads = tuple(dict.fromkeys(workload_of(defaults.values | run.values) for run in layers))
        _check_workloads(workloads, given, *own.values(), *targets.values())
        return SuiteFile(
            description=" ".join(top["description"].one().split()) if "description" in top else "",
            columns=_columns(top["columns"]) if "columns" in top else None,
            defaults=defaults,
            top=self._layer({}, targets, root),
            runs=layers,
            workloads=workloads,
        )

    def _run(self, node: Node, defaults: Layer) -> Layer:
        if node.is_null:
            raise node.error("this run is empty. Remove it, or write {} to run the defaults.")
        nodes = node.fields(RUN_KEYS, _NOT_IN_A_RUN)
        nodes.pop("description", None)
        targets = _by_target(nodes.pop("targets", None), VARIANT_KEYS)
        run = self._layer(nodes, targets, node)
        workload = workload_of(defaults.values | run.values)
        _check_workloads((workload,), nodes, *targets.values())
        try:
            for model in run.values.get("model") or []:
                if model.kind == "shape":
                    check_model(model, WORKLOADS[workload])
        except BadInput as error:
            raise nodes["model"].error(f"model: {error}") from None
        return run

    def _layer(self, nodes: dict[str, Node], targets: dict[str, dict[str, Node]], parent: Node) -> Layer:
        return Layer(self._values(nodes), {name: self._values(each) for name, each in targets.items()}, parent.place)

    def _values(self, nodes: dict[str, Node]) -> Values:
        return {key: self._value(key, node) for key, node in nodes.items()}

    def _value(self, key: str, node: Node) -> Any:
        option = OPTIONS[key]
        if key == "target" and node.kind == "mapping":
            raise node.error(f"target names one target. For each one's own options, write {_TARGETS_EXAMPLE}.")
        # A key with nothing after it is more likely a slip.
        if node.is_null and node.text:
            return None
        texts = [text.strip() for text in (node.several() if option.many else [node.one()])]
        if (asked := (key, *texts)) not in self._read:
            try:
                self._read[asked] = self._counted(option.read(texts, self._base))
            except BadInput as error:
                raise node.error(f"{key}: {error}") from None
        return self._read[asked]

    def _counted(self, value: object) -> object:
        self._listed += len(value) if isinstance(value, list) else 0
        if isinstance(value, PromptFile):
            self._prompt_characters += sum(map(len, value.contents.values()))
            self._chat_nodes += value.nodes
        if self._chat_nodes > MAX_NODES:
            raise BadInput(f"the suite's chats pass the limit of {MAX_NODES:,} keys and values in all. Use fewer.")
        if self._listed > MAX_LISTED_VALUES:
            raise BadInput(f"the suite's lists pass the limit of {MAX_LISTED_VALUES:,} values in all. Sweep fewer.")
        if self._prompt_characters > MAX_PROMPT_CHARACTERS:
            raise BadInput(
                f"the suite's prompts and chats pass the limit of {MAX_PROMPT_CHARACTERS // 2**20} MiB in all. "
                "Use shorter files."
            )
        return value


def _defaults(top: dict[str, Node]) -> dict[str, Node]:
    nodes = top["defaults"].fields(DEFAULT_KEYS, _FLAGS_ONLY) if "defaults" in top else {}
    if "name" in top and nodes.setdefault("name", top["name"]) is not top["name"]:
        raise nodes["name"].error(f"name is given twice, here and on line {top['name'].line}. Keep one.")
    return nodes


def _check_workloads(workloads: Collection[str], *mappings: dict[str, Node]) -> None:
    for mapping in mappings:
        for key, node in mapping.items():
            if not node.is_null and (why := why_foreign(key, workloads)):
                raise node.error(f"{key} {why}, or set `workload`.")


def _check_version(root: Node) -> None:
    """Before the other keys, which a later version may add to."""
    for key, node in root.pairs() if root.kind == "mapping" else ():
        if key.text.lower() == "version" and not re.fullmatch(rf"{FORMAT_VERSION}(\.0)?", node.one().strip()):
            raise node.error(f"this genbench reads suite version {FORMAT_VERSION}. Upgrade it, or mend `version`.")


def _by_target(node: Node | None, keys: tuple[str, ...]) -> dict[str, dict[str, Node]]:
    if node is None:
        return {}
    if node.kind != "mapping" and not node.is_null:
        raise node.error(
            f"targets gives each target its own options, as in {_TARGETS_EXAMPLE}. To choose one, use --target."
        )
    targets = node.fields(TARGET_NAMES, _NO_TARGET)
    found = {target: options.fields(keys, _NOT_FOR_A_TARGET) for target, options in targets.items()}
    for target, options in found.items():
        for key in () if TARGET_SPECS[target].compiles_ahead else NEURON_KEYS:
            if key in options and not options[key].is_null:
                raise options[key].error(
                    f"{key} applies to neuron alone, and changes nothing on {target}. "
                    "Drop it; a CPU's cores are set with `threads`."
                )
    return found


def _columns(node: Node) -> list[str]:
    parse, texts = values.one_of(tuple(COLUMNS)), node.several()
    try:
        return list(dict.fromkeys(map(parse, dict.fromkeys(name for text in texts for name in text.split(",")))))
    except BadInput as error:
        raise node.error(f"columns: {error}") from None


@dataclass(frozen=True)
class Suite:
    name: str
    file: SuiteFile

    @property
    def description(self) -> str:
        return self.file.description

    def plan(self, flags: Values) -> Plan:
        """It holds every target's cases, so that it is the same on every machine."""
        check_flags(flags, dict.fromkeys(self._workload(run, flags) for run in self.file.runs))
        sweeps = (sweep for run in self.file.runs for sweep in self._sweeps(run, flags))
        written = {key for layer in (self.file.defaults, *self.file.runs) for key in layer.values}
        with flags_as_keys(written - flags.keys()):
            plan = plan_sweeps(self.name, sweeps, self.file.columns)
        if "price_per_hour" not in flags:
            self._price_each_target(plan)
        return plan

    def _workload(self, run: Layer, flags: Values) -> str:
        written = self.file.defaults.values | run.values
        return workload_of(written | {"model": flags.get("model") or written.get("model")})

    def _sweeps(self, run: Layer, flags: Values) -> Iterator[Sweep]:
        """One for each group of targets that run it alike."""
        defaults, workload = self.file.defaults, self._workload(run, flags)
        common = layered(workload, defaults.values, run.values, flags)
        # The common one leads, so that the order of its cases is the one that was written.
        groups: list[tuple[Values, list[TargetName]]] = [(common, [])]
        for target in TARGET_NAMES:
            own = {name: value for name, value in defaults.on(target).items() if name not in run.values}
            own |= self.file.top.on(target) | run.on(target)
            own = {name: value for name, value in own.items() if name not in flags and name != "price_per_hour"}
            varied = layered(workload, common | own) if own and "url" not in common else common
            if alike := next((group for group in groups if group[0] == varied), None):
                alike[1].append(target)
            else:
                groups.append((varied, [target]))
        return (Sweep(each, frozenset(targets), run.place) for each, targets in groups if targets)

    def _price_each_target(self, plan: Plan) -> None:
        """A report then tells a suite's price from a flag's."""
        settings, defaults = plan.settings, self.file.defaults
        prices = {
            name: (defaults.values | defaults.on(name) | self.file.top.on(name)).get("price_per_hour")
            for name in TARGET_NAMES
        }
        settings.target_prices = {name: price for name, price in prices.items() if price}
        if set(prices.values()) != {settings.price_per_hour}:
            settings.price_per_hour = None


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN.glob("*.yaml"))


def load_suite(name_or_file: str) -> Suite:
    if name_or_file.lower() in builtin_names():
        file = read_suite(BUILTIN / f"{name_or_file.lower()}.yaml")
        # Only a flag can spoil it, so a refusal names no line of it.
        return Suite(name_or_file.lower(), replace(file, runs=[replace(run, place="") for run in file.runs]))
    path = locate(values.valid_unicode(name_or_file), Path())
    if not path.suffix and not os.access(path, os.F_OK):
        raise BadInput(
            f"{name_or_file!r} is neither a file nor a built-in suite. " + values.nearest(name_or_file, builtin_names())
        )
    return Suite(path.stem, read_suite(path))
