"""From the text of a YAML or JSON file to its tree."""

import json
import re
from pathlib import Path

import yaml

from genbench.plan.files import read_text
from genbench.plan.tree import NO_BREAK_SPACE, TOO_DEEP, Builder, Node
from genbench.spec.errors import BadInput

JSON_LINES = (".jsonl", ".ndjson")

_GAP = re.compile(r"(?:\s++|(?://|#)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(
    r'[][{}:,]|"(?:[^"\\]++|\\.)*+"|(?:-?[0-9][-+.0-9eE]*+|true|false|null|NaN|-?Infinity)\b', re.DOTALL
)
_DECODER = json.JSONDecoder(strict=False)
_CLOSES = {"list": "]", "mapping": "}"}
# libyaml is ten times as quick, and PyYAML's wheels hold it.
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge")}
_FENCED = "it is inside a Markdown fence. Delete the lines that start with ```."
_SLIPS = {
    r"^ *\t": "a line is indented with a tab. Indent with spaces.",
    r"^```": _FENCED,
    r"^[ -]*\xa0|:\xa0": NO_BREAK_SPACE,
}


class _NotJson(BadInput):
    pass


def read_documents(path: Path, most_bytes: int) -> list[Node]:
    return parse_documents(path, read_text(path, most_bytes), most_bytes)


def parse_documents(path: Path, text: str, most_bytes: int) -> list[Node]:
    """Those that are not empty. There are several in JSON Lines, and in YAML that is parted by `---`."""
    builder = Builder(path, most_bytes)
    if path.suffix.lower() in JSON_LINES or text.startswith(("{", "["), _after_gap(text, 0)):
        # YAML is nearly a superset, but it reads some of JSON's strings differently.
        try:
            _read_json(text, builder)
        except _NotJson:
            if path.suffix.lower() not in (".yaml", ".yml", ""):
                raise
            builder = Builder(path, most_bytes)
            _read_yaml(text, builder)
    else:
        _read_yaml(text, builder)
    return [document for document in builder.documents if not document.is_null]


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap is not None
    return gap.end()


def _read_json(text: str, builder: Builder) -> None:
    """With comments and trailing commas. The json module takes neither, and tells no line of a key."""
    line, at = 1, 0
    # The colon or comma that is due before the next value.
    due = ""

    def refusal(problem: str) -> _NotJson:
        return _NotJson(
            builder.error(line, f"this is not valid JSON: {problem}. Check its quotes, commas and brackets.")
        )

    while (start := _after_gap(text, at)) < len(text):
        line += text.count("\n", at, start)
        if text.startswith("```", start):
            raise _NotJson(builder.error(line, f"this is not valid JSON: {_FENCED}"))
        if not (match := _TOKEN.match(text, start)):
            raise refusal(f"{text[start : start + 20].splitlines()[0]!r} is not a number, or text in double quotes")
        token, at, parent = match[0], match.end(), builder.parent
        after_key = parent is not None and parent.kind == "mapping" and len(parent.children) % 2 == 1
        if token == due:
            due = ""
            continue
        if parent and token == _CLOSES[parent.kind] and not after_key:
            builder.end()
        elif due or token in "]}:,":
            raise refusal(f"expected {repr(due) if due else 'a value'} before {token[:20]!r}")
        elif token in "[{":
            builder.begin(line, "list" if token == "[" else "mapping")
            continue
        elif token[0] == '"':
            try:
                builder.text(line, _DECODER.decode(token), quoted=True)
            except ValueError:
                raise refusal("a backslash starts no escape here, so write it twice") from None
            line += token.count("\n")
        else:
            builder.text(line, token, quoted=False)
        parent = builder.parent
        due = "" if parent is None else ":" if parent.kind == "mapping" and len(parent.children) % 2 else ","
    if builder.parent:
        raise refusal(f"it ends before the {_CLOSES[builder.parent.kind]} that line {builder.parent.line} needs")


def _read_yaml(text: str, builder: Builder) -> None:
    """From events, since PyYAML's own composer has no limits."""
    anchors: dict[str | None, Node] = {}
    open_anchors: list[str | None] = []
    try:
        for event in yaml.parse(text, _LOADER):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if (tag := getattr(event, "tag", None)) and tag not in _PLAIN_TAGS:
                raise builder.error(line, f"genbench does not read the tag {tag}. Write the value itself.")
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = builder.text(line, event.value, quoted=bool(event.style))
            elif isinstance(event, yaml.CollectionStartEvent):
                builder.begin(line, "list" if isinstance(event, yaml.SequenceStartEvent) else "mapping")
                anchors.pop(event.anchor, None)
                open_anchors.append(event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                anchors[open_anchors.pop()] = builder.end()
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise builder.error(
                        line, f"*{event.anchor} stands for nothing that ends above it. Define &{event.anchor} first."
                    )
                builder.add(line, anchors[event.anchor])
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error, text, builder) from None
    except yaml.YAMLError:
        stray = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, stray.start() if stray else 0) + 1
        raise builder.error(line, "this is not valid YAML: it holds a control character. Delete that.") from None


def _not_yaml(error: yaml.MarkedYAMLError, text: str, builder: Builder) -> BadInput:
    lines = text.rstrip().split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet its own limit first.
        return builder.error(line, TOO_DEEP)
    # The parser may stumble only on the line after the slip.
    near = "\n".join(lines[max(0, line - 2) : line])
    for pattern, cause in _SLIPS.items():
        if re.search(pattern, near, re.MULTILINE):
            return builder.error(line, f"this is not valid YAML or JSON: {cause}")
    context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return builder.error(
        line, f"this is not valid YAML: {error.problem}{context}. Check its indents, quotes and brackets."
    )
