"""The metadata of a codebook GPT's examples, and the text prefix that is made of it."""

import json
import math
import random
from pathlib import Path
from typing import Any

from genbench.plan.files import read_text
from genbench.spec.errors import BadInput

# Each field that an example has, as the line that it would add to the prefix.
Lines = tuple[str, ...]

MAX_METADATA_BYTES = 2**30
_FIELDS = ("language", "tags", "score", "text")
_CHANCE_OF_A_FIELD = 0.5
_EXAMPLE = 'Write a JSON list with an object for each example, such as [{"text": "la la", "tags": ["pop"]}].'


def read_metadata(path: Path) -> list[Lines]:
    entries = _parse(read_text(path, MAX_METADATA_BYTES), path)
    return [_lines(entry, f"{path}: example {number:,}") for number, entry in enumerate(entries, 1)]


def prefix_text(lines: Lines, draw: random.Random) -> str:
    """A random choice of the fields, and never none if there is one."""
    kept = [line for line in lines if draw.random() < _CHANCE_OF_A_FIELD]
    return "\n".join(kept) if kept or not lines else lines[int(draw.random() * len(lines))]


def _parse(text: str, path: Path) -> list[Any]:
    try:
        if text.lstrip().startswith("{") and text.partition("\n")[0].rstrip().endswith("}"):
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is neither JSON nor JSON Lines ({error}). {_EXAMPLE}") from None
    if not isinstance(entries, list):
        raise BadInput(f"{path} holds no list. {_EXAMPLE}")
    return entries


def _lines(entry: Any, place: str) -> Lines:
    if not isinstance(entry, dict | None):
        raise BadInput(f"{place} is not an object. {_EXAMPLE}")
    fields = {key.strip().lower(): value for key, value in (entry or {}).items()}
    return tuple(f"{name}: {words}" for name in _FIELDS if (words := _words(fields.get(name), f"{place}: {name}")))


def _words(value: Any, place: str) -> str:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise BadInput(f"{place} is nested. Make it text, a number, a list of those, or null.")
    # pandas writes a missing value as NaN.
    present = (item for item in items if item is not None and not (isinstance(item, float) and math.isnan(item)))
    words = ", ".join(filter(None, (str(item).strip() for item in present)))
    # JSON can hold half of an emoji that was cut in two, and the tokenizer takes no such text.
    return words.replace("\r\n", "\n").encode(errors="replace").decode()
