"""A suite file's JSON Schema, for editors. genbench itself reads a suite with the flags' own parsers."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from genbench.plan.options import OPTIONS, VARIANT_OPTIONS, Option
from genbench.plan.suite_file import DEFAULT_KEYS, FORMAT_VERSION, FREE_KEYS, RUN_KEYS, SUITE_TARGET_KEYS
from genbench.plan.values import BOOLEANS
from genbench.report.columns import COLUMNS
from genbench.spec.plan import TARGET_NAMES

Schema = dict[str, Any]

_EXPONENT = r"\d+\.?\d*[eE][-+]?\d+"
_DECIMAL = rf"(\d+\.?\d*|\.\d+|{_EXPONENT})"
_RANGE = r"\d+\s*\.\.\s*\d+(\s*[+xX]\s*\d+)?"
_WHOLE = rf"\d+(\.00?)?|\d+(_\d\d\d)+|{_EXPONENT}"
# What a number may look like as text, by the option's name or else its metavar. The rest are any text.
_NUMBERS = {
    "LIST": ("integer", f"{_WHOLE}|{_RANGE}"),
    "N": ("integer", _WHOLE),
    "TIME": ("number", rf"{_DECIMAL}\s*([mM][sS]|[sSmMhH])?"),
    "PERCENT": ("number", r"(\d+\.?\d*|\.\d+)\s*%?"),
    "USD": ("number", rf"\$?{_DECIMAL}"),
    "batch_size": ("integer", f"{_WHOLE}|{_RANGE}|[mM][aA][xX]"),
    "duration": ("number", rf"{_DECIMAL}\s*[sS]?|{_RANGE}"),
    "frame_rate": ("number", _DECIMAL),
    # YAML 1.1 reads `off` as false.
    "grad_clip": (["number", "boolean"], f"{_DECIMAL}|[oO][fF][fF]|[nN][oO][nN][eE]"),
}


def suite_schema() -> str:
    runs = {"description": "The sweeps. Each runs every combination of its lists.", **_one_or_more("run")}
    top: dict[str, Schema] = {
        "version": {"description": "The format's version.", "enum": [FORMAT_VERSION, str(FORMAT_VERSION)]},
        "name": _ref("name"),
        "description": _ref("description"),
        "columns": {"description": "The table's figures.", **_one_or_more("column")},
        "defaults": {"description": "Options for every run.", **_options(DEFAULT_KEYS, "suite_targets")},
        "targets": _ref("suite_targets"),
        "runs": runs,
    }
    definitions = {f"top_{name}": each for name, each in top.items()} | {
        "description": {"description": "A line about the suite, or the run.", "type": ["string", "null"]},
        "run": _options(RUN_KEYS, "run_targets") | {"type": "object"},
        "suite_targets": _targets("suite_variant"),
        "suite_variant": _options(SUITE_TARGET_KEYS),
        "run_targets": _targets("run_variant"),
        "run_variant": _options(VARIANT_OPTIONS),
        "column": _choice(COLUMNS, commas=True),
    }
    for name, option in OPTIONS.items():
        definitions[f"one_{name}"] = _value(option)
        definitions[name] = {"description": option.help, **_one_or_more(f"one_{name}")}
        definitions[name]["else"] = {"if": {"type": "null"}, "else": definitions[name]["else"]}
        definitions[name] |= {} if option.many else {"maxItems": 1}
        definitions[name] |= {} if option.default is None else {"default": option.default}
    root: Schema = _mapping({name: f"top_{name}" for name in top}) | {"type": "object"}
    root["patternProperties"][f"^({FREE_KEYS})$"] = {}
    # `required` alone knows one spelling.
    root["anyOf"] = [{"required": ["runs"]}, {"not": {"propertyNames": {"not": {"pattern": _key("runs")}}}}]
    # Draft 7 is the latest that editors support in full.
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "genbench suite"}
    return json.dumps(head | root | {"definitions": definitions}, indent=2)


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_more(name: str) -> Schema:
    def list_of(item: Schema) -> Schema:
        return {"if": {"type": "array"}, "then": {"items": item, "minItems": 1}, "else": _ref(name)}

    # An alias may put a list within a list.
    return list_of(list_of(_ref(name)))


def _mapping(definitions: Mapping[str, str]) -> Schema:
    """An editor offers `properties`, and takes any spelling that `patternProperties` matches."""
    return {
        "type": ["object", "null"],
        "properties": {key: _ref(name) for key, name in definitions.items()},
        "patternProperties": {_key(key): _ref(name) for key, name in definitions.items()},
        "additionalProperties": False,
    }


def _options(keys: Iterable[str], targets: str = "") -> Schema:
    return _mapping({key: targets if key == "targets" else key for key in keys})


def _targets(variant: str) -> Schema:
    return {"description": "How each target runs the same work.", **_mapping(dict.fromkeys(TARGET_NAMES, variant))}


def _value(option: Option) -> Schema:
    commas = option.form == "sweep"
    if option.form == "switch":
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, _text("|".join(map(_any_case, BOOLEANS)))]}
    if option.choices:
        return _choice(option.choices, commas=commas)
    if number := _NUMBERS.get(option.name) or _NUMBERS.get(option.metavar):
        return {"anyOf": [{"type": number[0], "minimum": 0}, _text(number[1], commas=commas)]}
    return {"type": ["string", "number"]}


def _choice(choices: Iterable[str], *, commas: bool) -> Schema:
    return {"anyOf": [{"enum": list(choices)}, _text("|".join(map(_any_case, choices)), commas=commas)]}


def _text(pattern: str, *, commas: bool = False) -> Schema:
    one = rf"\s*({pattern})\s*"
    return {"type": "string", "pattern": f"^{one}(,{one})*$" if commas else f"^{one}$"}


def _key(name: str) -> str:
    return f"^-*{_any_case(name, '[-_ ]?')}$"


def _any_case(word: str, joint: str = "[-_]") -> str:
    """A schema's patterns take no flags."""
    return "".join(joint if each in "-_" else f"[{each}{each.upper()}]" if each.isalpha() else each for each in word)
