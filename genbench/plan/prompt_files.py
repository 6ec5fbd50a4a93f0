"""The prompts in the file that --prompt-file or --chat names."""

from pathlib import Path
from typing import Literal

from genbench.plan.chats import read_chat
from genbench.plan.files import read_prompt_file


def prompt_contents(kind: Literal["file", "chat"], path: Path) -> dict[str, str]:
    """Each prompt's content by its key, as a plan's `prompts` holds them."""
    file = read_chat(path) if kind == "chat" else read_prompt_file(path)
    return {file.prompt.key: file.content}
