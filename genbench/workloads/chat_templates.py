"""A chat's text, as vLLM's server gets it from the model's template."""

import inspect
import json
import re
from collections.abc import Iterator
from datetime import date
from typing import Any

from jinja2 import TemplateError

from genbench.plan.chats import parse_canonical
from genbench.report.schema import OWN_CHAT_TEMPLATE
from genbench.spec.errors import ModelUnavailable

Messages = list[dict[str, Any]]

# Some templates write today's date into the prompt, which would make each day's work differ.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_LOOP_OVER_CONTENT = re.compile(r"""\bfor\s+\w+\s+in\s+(?:(?:\w+\.)?content\b|\w+\[["']content["']\])(?![.\[])""")
# Its other parameters would have apply_chat_template return something else than the text.
_PROMPT_PARAMETERS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


def join_plainly(content: str) -> str:
    """For a model with no template."""
    return "\n\n".join(_joined(message["content"]) for message in parse_canonical(content)[0])


def render_chat(name: str, tokenizer: Any, content: str) -> tuple[str, str]:
    """The prompt's text, and how it was made."""
    messages, arguments = parse_canonical(content)
    reserved = {"self", *inspect.signature(tokenizer.apply_chat_template).parameters} - _PROMPT_PARAMETERS
    arguments = {key: value for key, value in arguments.items() if key not in reserved}
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    template = tokenizer.get_chat_template(tools=arguments.get("tools"))
    template = _TODAY.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)
    unread = ", which leaves out the tools" if "tools" in arguments and "tools" not in template else ""
    if not re.search(r"""["']developer["']""", template):
        messages = _without_developer_role(messages)
    refusals = []
    for form, change in _forms(messages, takes_parts=bool(_LOOP_OVER_CONTENT.search(template))):
        try:
            text = tokenizer.apply_chat_template(form, chat_template=template, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and may raise anything.
            refusals.append(_refusal(error, template))
        else:
            return str(text), OWN_CHAT_TEMPLATE + unread + change
    raise ModelUnavailable(
        f"the chat template of {name} refuses this chat ({refusals[0]}). Change the chat to suit it, or the model."
    )


def _refusal(error: Exception, template: str) -> str:
    """It may go into a report, so it stops where it could begin to quote the chat."""
    words = str(error).partition("\n")[0][:160]
    if type(error) is TemplateError:
        words = next(words[:end] for end in range(len(words), -1, -1) if words[:end] in template)
    return f"{type(error).__name__}: {words}"


def _without_developer_role(messages: Messages) -> Messages:
    """A template that never names the role may drop its messages. They join the system's, at the start."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    texts = [_joined(message["content"]) for message in messages if message["role"] in roles]
    system = {"content": "\n\n".join(filter(None, texts)), "role": "system"}
    return [system, *(message for message in messages if message["role"] not in roles)]


def _forms(messages: Messages, *, takes_parts: bool) -> Iterator[tuple[Messages, str]]:
    """vLLM's form first, and then those for templates that refuse it, each with the words for its change."""
    joined = [message | {"content": _joined(message["content"])} for message in messages]
    if takes_parts:
        yield (
            [text if text["role"] == "tool" else _in_parts(own) for own, text in zip(messages, joined, strict=True)],
            "",
        )
    yield joined, ""
    if [message["role"] for message in joined[:2]] == ["system", "user"]:
        # Gemma's and early Mistral's templates have no system role.
        merged = joined[1] | {"content": f"{joined[0]['content']}\n\n{joined[1]['content']}"}
        yield [merged, *joined[2:]], ", with the system message put into the user's"
    if any("tool_calls" in message for message in joined):
        # DeepSeek's add the arguments to a string.
        yield [_with_arguments_as_text(message) for message in joined], ", with the calls' arguments as JSON text"


def _joined(content: str | list[str]) -> str:
    return content if isinstance(content, str) else "\n".join(filter(None, content))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    texts = [message["content"]] if isinstance(message["content"], str) else message["content"]
    return message | {"content": [{"type": "text", "text": text} for text in texts if text]}


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def encoded(call: Any) -> Any:
        if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
            return call
        return call | {"function": function | {"arguments": json.dumps(function.get("arguments"), ensure_ascii=False)}}

    return message | {"tool_calls": list(map(encoded, message["tool_calls"]))} if "tool_calls" in message else message
