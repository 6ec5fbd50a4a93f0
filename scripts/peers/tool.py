"""The work to be timed, and the handle on a tool's process (sides.py) that does it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from genbench.runner.process import base_environment, measuring_environment
from peers import install
from peers.models import Model


class Work(NamedTuple):
    name: str
    rows: int
    prompt_tokens: int
    # Timed in each turn. A prefill has none.
    steps: int

    def new_tokens(self, turns: int) -> int:
        """Each turn, and the warm-up, has an untimed step too. Without a step, genbench counts no bytes."""
        return 1 + (1 + turns) * (1 + self.steps) if self.steps else 2


class ToolFailed(Exception):
    pass


class Tool:
    def __init__(self, name: str, model: Model, kind: str, threads: int) -> None:
        self.name, self._log = name, install.folder() / f"{name}.log"
        python, environment = sys.executable, os.environ | install.NO_TELEMETRY
        if name == "genbench":
            environment = base_environment() | measuring_environment(threads, [], compiles=True, needs_hub=False)
        elif name == "llama.cpp":
            environment["LLAMA_PROGRAMS"] = str(install.llama_program("llama-batched-bench").parent)
        else:
            python = install.runtimes_python()
        command = python, "-P", Path(__file__).with_name("sides.py"), name, model.path(name, kind), kind, threads
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(
                list(map(str, command)), env=environment, text=True, process_group=0, **pipes
            )
        self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def start(self, work: Work, turns: int, settings: dict[str, Any], prompts: list[list[int]] | None) -> Any:
        """Loads the model if need be, and warms up. Without prompts, genbench makes and gives them."""
        job = {"rows": work.rows, "prompt_tokens": work.prompt_tokens, "steps": work.steps}
        made = self._ask(
            job | {"turns": turns, "new_tokens": work.new_tokens(turns), "settings": settings, "prompts": prompts}
        )
        if made:
            self._ask(None)
        return made or prompts

    def turn(self) -> float:
        """The seconds of a prefill, or of one step."""
        return self._ask(None)

    def finish(self) -> dict[str, Any]:
        """After the last turn: its tokens, and whatever else it knows."""
        return self._ask(None)

    def _ask(self, request: object) -> Any:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        if not (line := self._process.stdout.readline()):
            last_words = self._log.read_text(errors="replace")[-1500:]
            raise ToolFailed(
                f"{last_words}\n{self.name} ended with status {self._process.wait()}. Its log is {self._log}."
            )
        return json.loads(line)
