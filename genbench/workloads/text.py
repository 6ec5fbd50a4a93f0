"""Text generation: a batch of prompts in, a fixed number of greedy tokens out."""

from collections.abc import Callable

import torch

from genbench.engines import engine_class
from genbench.engines.base import Engine
from genbench.models import quantization
from genbench.models.integer_quantization import RESTORED_WEIGHTS
from genbench.models.loading import LoadedModel
from genbench.models.traffic import Traffic
from genbench.report.regret import NOT_SCORED_YET, RANDOM_WEIGHTS
from genbench.report.schema import Compilation, Notice, Observed, Outcome, Quality
from genbench.spec.base import digest
from genbench.spec.case import TextWork
from genbench.spec.errors import Unsupported
from genbench.spec.model import Assignment
from genbench.targets.base import Target
from genbench.workloads.base import Trial, Workload
from genbench.workloads.prompts import Prompts, build_prompts


class TextWorkload(Workload):
    def __init__(self, assignment: Assignment, engine: str, target: Target) -> None:
        self._target = target
        self._model = engine_class(engine, target).load(assignment, target)
        self._engines: dict[str, Engine] = {}
        self.weights_bytes = self._model.weights_bytes
        self._traffic: Traffic | str | None = None

    @staticmethod
    def describe(assignment: Assignment) -> TextWork:
        work = _work(assignment, _prompts(assignment))
        if assignment.request.batch_size == "max":
            work.batch_size = work.input_hash = None
        return work

    @staticmethod
    def check_supported(assignment: Assignment, work: TextWork) -> None:
        quantization.check_supported(assignment.quantization, assignment.model)
        context, total = assignment.model.facts.context_length, (work.prompt_tokens or 0) + work.new_tokens
        if context is not None and total > context:
            raise Unsupported(
                f"{work.prompt_tokens} + {work.new_tokens} = {total} tokens exceed the model's context length "
                f"of {context}. Ask for fewer."
            )

    @staticmethod
    def import_libraries(assignment: Assignment, engine: str, target: Target) -> None:
        engine_class(engine, target).import_libraries(assignment, target)
        _prompts(assignment)

    def trial(self, assignment: Assignment, engine: str) -> Trial:
        if engine not in self._engines:
            self._engines[engine] = engine_class(engine, self._target)(self._model.module, self._target)
        self._traffic = self._traffic or self._engines[engine].traffic(assignment)
        return TextTrial(assignment, self._engines[engine], self._model, self._traffic)


class TextTrial(Trial):
    def __init__(self, assignment: Assignment, engine: Engine, model: LoadedModel, traffic: Traffic | str) -> None:
        self._traffic = traffic
        self._assignment = assignment
        self._engine = engine
        self._model = model
        self._prompts = _prompts(assignment)
        self._ids = torch.tensor(self._prompts.rows)
        self._new_tokens = assignment.request.new_tokens
        # One entry an iteration: its tokens and their logits, step by step.
        self._runs: list[tuple[list[list[int]], list[torch.Tensor]]] = []

    def prepare(self) -> Compilation | None:
        own = self._engine.prepare(self._submit(), self._new_tokens)
        # What was compiled before loading counts once, for the first case on it.
        earlier, self._model.compilation = self._model.compilation, None
        return own or earlier

    def prime(self) -> None:
        self._engine.prime(self._submit(), self._new_tokens)

    def probe(self) -> None:
        self._engine.probe(self._submit(), self._new_tokens)

    def run(self, stamp: Callable[[], None]) -> None:
        steps: list[list[int]] = []
        chosen_logits: list[torch.Tensor] = []

        def emit(tokens: torch.Tensor, logits: torch.Tensor | None) -> None:
            steps.append(tokens.tolist())
            stamp()
            if logits is not None:
                chosen_logits.append(logits)

        self._engine.generate(self._submit(), self._new_tokens, emit)
        if len(steps) != self._new_tokens or any(len(step) != len(self._ids) for step in steps):
            raise RuntimeError(
                f"the engine gave {sum(map(len, steps))} tokens, not {len(self._ids)} rows of {self._new_tokens}"
            )
        self._runs.append((steps, chosen_logits))

    def graphs_compiled(self) -> int:
        return self._engine.graphs_compiled()

    def release(self) -> None:
        self._engine.release()

    def outcome(self) -> Outcome:
        return Outcome(
            work=_work(self._assignment, self._prompts),
            observed=self._model.observed | self._prompts.observed | self._engine.observed() | self._counts(),
            quality=self._quality(),
            warnings=self._warnings(),
            prompt_token_ids=self._prompts.rows,
            output_token_ids=[list(row) for row in zip(*self._runs[-1][0], strict=True)],
        )

    def _counts(self) -> Observed:
        if isinstance(self._traffic, str):
            return {"uncounted": self._traffic}
        return self._traffic.of(len(self._ids), self._ids.shape[1], self._new_tokens)

    def _submit(self) -> torch.Tensor:
        return self._ids.to(self._engine.target.device)

    def _quality(self) -> Quality:
        ids = (token for steps, _ in self._runs for step in steps for token in step)
        if (
            stray := next((each for each in ids if not 0 <= each < self._assignment.model.vocabulary), None)
        ) is not None:
            return Quality(
                verdict="fail", reason=f"the engine gave the id {stray}, which is no token. Try another --dtype."
            )
        for chosen_logits in (logits for _, logits in self._runs if logits):
            for step, row in torch.stack(chosen_logits).isfinite().logical_not().nonzero()[:1].tolist():
                return Quality(
                    verdict="fail",
                    reason=f"the logits of row {row} are NaN or infinite at step {step} (both count from 0). "
                    "Check the weights, or try a wider --dtype.",
                )
        if self._assignment.model.facts.random_weights:
            logits = "the logits were finite" if self._runs[0][1] else "the engine gives no logits to check"
            return Quality(verdict="unchecked", reason=f"{RANDOM_WEIGHTS}; {logits}")
        return Quality(verdict="unchecked", reason=NOT_SCORED_YET)

    def _warnings(self) -> list[Notice]:
        warnings = [*self._model.warnings, *self._engine.warnings()]
        if RESTORED_WEIGHTS in warnings and self._engine.compiles_one_row():
            warnings.remove(RESTORED_WEIGHTS)
        rows = self._prompts.rows
        if self._prompts.observed["prompt_source"] == "file" and len(set(map(tuple, rows))) < len(rows):
            message = "the prompt file is too short or too repetitive to give every row its own prompt"
            warnings.append(Notice(code="repeated_rows", message=message, remedy="Use a longer --prompt-file."))
        if any(steps != self._runs[0][0] for steps, _ in self._runs):
            message, remedy = "iterations on the same prompt gave different tokens", "Try --dtype float32."
            warnings.append(Notice(code="unstable_output", message=message, remedy=remedy))
        return warnings


def _prompts(assignment: Assignment) -> Prompts:
    batch_size = assignment.request.batch_size
    return build_prompts(assignment, 1 if batch_size == "max" else batch_size)


def _work(assignment: Assignment, prompts: Prompts) -> TextWork:
    return TextWork(
        model=assignment.model.identity,
        batch_size=len(prompts.rows),
        prompt_tokens=len(prompts.rows[0]),
        new_tokens=assignment.request.new_tokens,
        input_hash=digest(prompts.rows),
    )
