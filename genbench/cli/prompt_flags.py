"""--chat and --prompt-file, where they say where a saved report's prompts are now."""

import os
from pathlib import Path
from typing import Any

from genbench.launch.fleet.shipment import take_packed
from genbench.plan.recorded_prompts import PromptSource, restore_prompts
from genbench.report.output import expanded
from genbench.report.schema import Report


def prompt_sources(flags: dict[str, Any]) -> list[PromptSource]:
    chats = [PromptSource("chat", expanded(each)) for each in flags["chats"]]
    return chats + [PromptSource("file", expanded(each)) for each in flags["prompt_files"]]


def find_prompts(report: Report, place: Path, flags: dict[str, Any]) -> None:
    """`genbench docker run --host` sends them beside the report, in a packed plan."""
    sent = take_packed(os.environ) if "GENBENCH_PLAN_1" in os.environ else None
    restore_prompts(report, place, prompt_sources(flags), sent)
