"""Chat files: a list of messages, in JSON, JSON Lines or YAML."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from genbench.plan import values
from genbench.plan.files import MAX_FILE_BYTES, PromptFile
from genbench.plan.syntax import read_documents
from genbench.plan.tree import Node
from genbench.spec.errors import BadInput

_EXAMPLE = 'Write a JSON list such as [{"role": "user", "content": "Hello"}].'
# Many templates drop a message of another role, and say nothing.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "model")
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")
# The body of an API request may be saved as it is. None of these bears on the prompt.
_REQUEST_KEYS = (
    r"model|stream(_options)?|temperature|top_[pk]|min_p|seed|stop|n|user|ignore_eos|(top_)?logprobs"
    r"|max_(completion_|new_)?tokens|(frequency|presence|repetition)_penalty"
)
# An API's reply, or a file for fine-tuning, has these in its messages. No template reads them.
_UNREAD_KEYS = r"refusal|annotations|weight"


def read_chat(path: Path) -> PromptFile:
    """The messages in one canonical form, however they were written."""
    nodes = [item for document in read_documents(path, MAX_FILE_BYTES) for item in document.items()]
    if len(nodes) == 1 and nodes[0].kind == "mapping" and not _is_message(nodes[0]):
        wrapped = nodes[0].fields(["messages"], skipped=_REQUEST_KEYS)
        nodes = wrapped["messages"].items() if wrapped else []
    if not any(node.kind == "mapping" for node in nodes):
        raise BadInput(f"{path} holds no list of messages. {_EXAMPLE} For plain text, use --prompt-file.")
    messages = [_message(node, number) for number, node in enumerate(nodes, 1)]
    if not any(message["content"].strip() for message in messages):
        raise BadInput(f"every message in {path} is empty. {_EXAMPLE}")
    return PromptFile("chat", path, json.dumps(messages, sort_keys=True), sum(node.nodes for node in nodes))


def is_canonical(content: str) -> bool:
    """Whether a report's copy of a chat is one that a template can be given."""
    with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
        texts = [(each["role"].strip(), each["content"].strip()) for each in json.loads(content)]
        return all(role for role, _ in texts) and any(text for _, text in texts)
    return False


def _is_message(node: Node) -> bool:
    return any(key.text.strip().lower() in ("role", "content") for key, _ in node.pairs())


def _message(node: Node, number: int) -> dict[str, Any]:
    several = {"messages": "this file holds several chats, and a case takes one. Keep one."}
    fields = node.fields(_MESSAGE_KEYS, several, _UNREAD_KEYS) if node.kind == "mapping" else {}
    # Templates ask whether a key is there, so a null `tool_calls` would pass for a call.
    fields = {key: value for key, value in fields.items() if not value.is_null}
    role, content = fields.pop("role", None), fields.pop("content", None)
    if role is None or (content is None and "tool_calls" not in fields):
        raise node.error(f'message {number} needs a "role" and a "content", both text. {_EXAMPLE}')
    name = role.one()
    try:
        name = values.one_of(_ROLES)(name)
    except BadInput as error:
        raise role.error(f"role: {error}") from None
    text = _content(content) if content else ""
    return {key: _plain(value) for key, value in fields.items()} | {"role": name, "content": text}


def _content(node: Node) -> str:
    """Text, or OpenAI's list of parts if it holds one, since templates differ in how they join more."""
    parts = node.items()
    if len(parts) == 1 and parts[0].kind == "mapping":
        fields = parts[0].fields(("type", "text"), {"image_url": "a chat holds text alone. Remove the image."})
        parts = fields["text"].items() if "text" in fields else []
    if len(parts) != 1 or parts[0].kind != "text":
        raise node.error("a message's content must be one piece of text. Join its parts into one string.")
    return _text(parts[0])


def _text(node: Node) -> str:
    try:
        node.text.encode()
    except UnicodeEncodeError:
        raise node.error("this holds half of a character, such as \\ud83d. Delete it, or add its other half.") from None
    return node.text


def _plain(node: Node) -> Any:
    if node.kind == "mapping":
        found = {}
        for key, value in node.pairs():
            if key.kind != "text" or key.text in found or (key.text == "<<" and not key.quoted):
                raise key.error("each key here must be a name, given once. Write the keys out in full.")
            found[_text(key)] = _plain(value)
        return found
    if node.kind == "list":
        return [_plain(child) for child in node.children]
    if node.is_null:
        return None
    with suppress(ValueError):
        return _text(node) if node.quoted else json.loads(node.text)
    return node.text
