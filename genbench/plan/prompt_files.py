"""The prompts in the file that --prompt-file or --chat names."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from genbench.plan import chats
from genbench.plan.files import BUILTIN, MAX_FILE_BYTES, PromptFile, read_text
from genbench.plan.syntax import JSON_LINES, parse_documents
from genbench.plan.tree import Node
from genbench.spec.base import digest
from genbench.spec.errors import BadInput
from genbench.spec.plan import Prompt, PromptKind

# In each, the first that a record has counts.
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "instruction", "question", "text", "input")
_EXAMPLE = 'Write one record a line, such as {"prompt": "Hello"} or {"messages": [...]}.'
_JSON_RECORDS = re.compile(r'[\s[]*+\{\s*"')


@dataclass(frozen=True)
class _Record:
    kind: PromptKind
    content: str


def read_prompt_file(path: Path) -> PromptFile:
    """JSON holds prompts or chats, and anything else is one text to cut prompts from."""
    text = read_text(path)
    if path.suffix.lower() in (".json", *JSON_LINES):
        try:
            return _read_records(path, text, as_chats=False)
        except BadInput as error:
            raise BadInput(f"{error} If the file is one plain text, end its name in .txt.") from None
    if _JSON_RECORDS.match(text):
        # A pipe has no name to go by, and a text may well begin with some JSON.
        with suppress(BadInput):
            return _read_records(path, text, as_chats=False)
    # Editors disagree on trailing newlines, and the work must not depend on that.
    return _prompt_file(path, [_Record("file", text.strip())], is_plain_text=True)


def read_chats(path: Path) -> PromptFile:
    return _read_records(path, read_text(path), as_chats=True)


def prompt_contents(kind: PromptKind, path: Path) -> dict[str, str]:
    """Each prompt's content by its key, as a plan's `prompts` holds them."""
    return (read_chats(path) if kind == "chat" else read_prompt_file(path)).contents


def _read_records(path: Path, text: str, *, as_chats: bool) -> PromptFile:
    documents = parse_documents(path, text, MAX_FILE_BYTES)
    nodes = documents[0].children if len(documents) == 1 and documents[0].kind == "list" else documents
    if not nodes or (as_chats and path.suffix.lower() not in JSON_LINES and all(n.kind == "text" for n in nodes)):
        raise BadInput(f"{path} holds no list of messages. {chats.EXAMPLE} For plain text, use --prompt-file.")
    if any(chats.is_message(node) and not node.present((*_CHAT_KEYS, "prompt")) for node in nodes):
        records = [_Record("chat", chats.canonical_chat([item for node in nodes for item in node.items()]))]
    else:
        records = [_record(node, as_chats) for node in nodes]
    return _prompt_file(path, records, nodes=sum(node.nodes for node in nodes))


def _record(node: Node, as_chats: bool) -> _Record:
    # OpenAI's batch files keep each request under `body`.
    request = node.present(("body",)).get("body", node)
    fields = request.present((*_CHAT_KEYS, *_PROMPT_KEYS))
    key = next((key for key in (*_CHAT_KEYS, *_PROMPT_KEYS) if key in fields), None)
    if key is None and request.kind == "mapping":
        raise node.error(f"this record has no prompt. {request.misspelt(('messages', 'prompt'))}{_EXAMPLE}")
    value = fields[key] if key else request
    if value.kind != "text":
        if not any(item.kind == "mapping" for item in value.items()):
            raise value.error(f"this is neither text nor a list of messages. {_EXAMPLE}")
        return _Record("chat", chats.canonical_chat(value.items(), request))
    text = chats.checked_text(value)
    if key in _CHAT_KEYS:
        raise value.error(f"{key} must be a list of messages. {chats.EXAMPLE}")
    if key == "instruction" and "input" in fields:
        # Alpaca's form.
        fields["input"].one()
        text = "\n\n".join(filter(None, (text, chats.checked_text(fields["input"]))))
    if value.is_null or not text.strip():
        raise value.error("this prompt is empty. Fill it in, or delete it.")
    return _Record("chat", chats.user_chat(text)) if as_chats else _Record("file", text)


def _prompt_file(path: Path, records: list[_Record], *, is_plain_text: bool = False, nodes: int = 0) -> PromptFile:
    place = path.resolve()
    builtin = place.parent == BUILTIN
    # A pipe cannot be read again, and a report cannot hold a name that is not UTF-8.
    found_at = str(place) if not builtin and path.is_file() and str(place).isprintable() else None
    prompts, contents = [], {}
    for number, record in enumerate(records, 1):
        name = path.name if len(records) == 1 else f"{path.name}#{number}"
        prompts.append(Prompt(kind=record.kind, name=name, key=digest(record.content), path=found_at, builtin=builtin))
        contents[prompts[-1].key] = record.content
    return PromptFile(path.name, prompts, contents, is_plain_text, nodes)
