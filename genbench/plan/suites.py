"""Suite files, built in or the user's own."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from genbench.plan import values
from genbench.plan.files import read_text
from genbench.plan.options import OPTIONS, Values, options_of, workload_of
from genbench.plan.sweep import build_plan, check_model, override
from genbench.report.columns import COLUMNS
from genbench.spec.errors import BadInput
from genbench.spec.plan import Plan

FORMAT_VERSION = 1
_BUILTIN = Path(__file__).parent / "builtin"
_TOP_KEYS = ("version", "description", "columns", "defaults", "runs")


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    columns: list[str] | None
    runs: list[Values]

    def plan(self, flags: Values) -> Plan:
        return build_plan(self.name, [override(run, flags) for run in self.runs], self.columns)


def builtin_names() -> list[str]:
    return sorted(path.stem for path in _BUILTIN.glob("*.yaml"))


def load_suite(name_or_file: str) -> Suite:
    if name_or_file.lower() in builtin_names():
        return _Reader(_BUILTIN / f"{name_or_file.lower()}.yaml").suite()
    path = Path(values.valid_unicode(name_or_file))
    if not path.suffix and not os.access(path, os.F_OK):
        raise BadInput(
            f"{name_or_file!r} is neither a file nor a built-in suite. " + values.nearest(name_or_file, builtin_names())
        )
    return _Reader(path).suite()


class _Reader:
    """Works on YAML's nodes: they know their line, and leave each value as text for the flag's own parser."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def suite(self) -> Suite:
        root = self._compose()
        top = self._mapping(root, _TOP_KEYS)
        if "version" in top and self._one(top["version"]) != str(FORMAT_VERSION):
            raise self._error(top["version"], f"this genbench reads suite version {FORMAT_VERSION}. Upgrade it.")
        defaults = self._sweep(top["defaults"], None) if "defaults" in top else {}
        runs = top.get("runs")
        if runs is None or not runs.value:
            raise self._error(root, "there are no runs. Add a list such as `runs: [{model: owner/name}]`.")
        nodes = runs.value if isinstance(runs, yaml.SequenceNode) else [runs]
        return Suite(
            name=self._path.stem,
            description=self._one(top["description"]) if "description" in top else "",
            columns=self._columns(top["columns"]) if "columns" in top else None,
            runs=[override(defaults, self._sweep(node, defaults)) for node in nodes],
        )

    def _compose(self) -> yaml.Node:
        text = read_text(self._path)
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
        try:
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            detail = str(error)
            if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
                detail = f"line {error.problem_mark.line + 1}: {error.problem}"
            raise BadInput(
                f"{self._path} is not valid YAML or JSON ({detail}). Check its indents, quotes and brackets."
            ) from None
        if root is None:
            raise BadInput(f"{self._path} holds only comments. Add a list of runs.")
        return root

    def _sweep(self, node: yaml.Node, defaults: Values | None) -> Values:
        """With no `defaults`, these are the defaults themselves."""
        sweep: Values = {}
        nodes = self._mapping(node, OPTIONS)
        for key, value in nodes.items():
            option = OPTIONS[key]
            if option.setting and defaults is not None:
                raise self._error(value, f"{key} holds for the whole suite. Move it under `defaults`.")
            texts = self._several(value) if option.many else [self._one(value)]
            try:
                sweep[key] = option.read(texts, self._path.parent)
            except BadInput as error:
                raise self._error(value, f"{key}: {error}") from None
        if defaults is not None:
            self._check_workload(workload_of(defaults | sweep), sweep, nodes)
        return sweep

    def _check_workload(self, workload: str, sweep: Values, nodes: dict[str, yaml.Node]) -> None:
        for key in nodes.keys() - options_of(workload).keys():
            raise self._error(
                nodes[key], f"{key} does not apply to the {workload} workload. Drop it, or set `workload`."
            )
        try:
            for model in sweep.get("model", []):
                if model.kind == "shape":
                    check_model(model, workload)
        except BadInput as error:
            raise self._error(nodes["model"], f"model: {error}") from None

    def _columns(self, node: yaml.Node) -> list[str]:
        parse = values.one_of(tuple(COLUMNS))
        texts = self._several(node)
        try:
            return [parse(name) for text in texts for name in text.split(",")]
        except BadInput as error:
            raise self._error(node, f"columns: {error}") from None

    def _mapping(self, node: yaml.Node, known: Collection[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"expected `key: value` pairs. The keys are: {', '.join(known)}.")
        found: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            key = self._one(key_node).lower().replace("-", "_")
            if key not in known:
                raise self._error(key_node, f"{key_node.value!r} is not a key. {values.nearest(key, known)}")
            if key in found:
                raise self._error(key_node, f"{key} is given twice. Keep one.")
            found[key] = value
        return found

    def _several(self, node: yaml.Node) -> list[str]:
        if isinstance(node, yaml.SequenceNode) and node.value:
            return [self._one(item) for item in node.value]
        return [self._one(node)]

    def _one(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null"):
            raise self._error(node, "expected one value here. Give one, or remove the key.")
        return str(node.value).strip()

    def _error(self, node: yaml.Node, message: str) -> BadInput:
        return BadInput(f"{self._path}, line {node.start_mark.line + 1}: {message}")
