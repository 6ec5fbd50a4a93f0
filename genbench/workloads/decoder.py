"""What the autoregressive workloads share: one loaded transformer, its engines, and a case on one of them."""

import random
from abc import abstractmethod
from collections.abc import Callable
from itertools import repeat

import torch

from genbench.core.case import Compilation, Outcome, Quality, TokenRows, Work
from genbench.core.errors import BadInput
from genbench.core.format import plural
from genbench.core.observed import WarningCode
from genbench.core.plan import MAX_PROMPT_IDS
from genbench.engines import engine_class
from genbench.engines.base import Engine, Mark
from genbench.engines.counts import Traffic, count_case
from genbench.models.info import CaseConfig
from genbench.models.loader import LoadedModel
from genbench.targets.base import Target
from genbench.workloads.base import Benchmark, RequestT, Stamp, Workload, WorkT

_PROFILED_STEPS = 8


class DecoderBenchmark(Benchmark):
    """A prefill of `prompts`, then the decode steps. If the model's traffic cannot be counted, `traffic` says why."""

    def __init__(
        self,
        case_config: CaseConfig,
        work: Work,
        prompts: TokenRows,
        engine: Engine,
        model: LoadedModel,
        traffic: Traffic | str,
    ) -> None:
        super().__init__(case_config, work, engine.target)
        self._ids, self._steps = torch.tensor(prompts), work.steps
        self._engine, self._model, self._traffic = engine, model, traffic
        self.reads_results = engine.runs_ahead

    @abstractmethod
    def _generate(self, steps: int, stamp: Stamp) -> object:
        """Run the first `steps` of an iteration."""

    def prepare(self) -> Compilation | None:
        own = self._engine.prepare(self._submit(), self._steps)
        # A model that was compiled before it was loaded reports that time once, with its first case.
        earlier, self._model.compilation = self._model.compilation, None
        return own or earlier

    def prime(self) -> None:
        self._engine.prime(self._submit(), self._steps)

    def release(self) -> None:
        self._engine.release()

    def probe(self) -> None:
        self._engine.probe(self._submit(), self._steps)

    def profile(self, mark: Mark) -> str:
        steps = min(self._steps, 1 + _PROFILED_STEPS)
        phases = repeat("decode", steps - 1)
        mark("prefill")
        self._generate(steps, lambda: mark(next(phases, None)))
        if steps == 1:
            return "the prefill"
        return f"the prefill, and the first {steps - 1} of {plural(self._steps - 1, 'decode step')}"

    def graphs_compiled(self) -> int:
        return self._engine.graphs_compiled()

    def _submit(self) -> torch.Tensor:
        return self._ids.to(self.target.device)

    def _outcome(self, quality: Quality, output: TokenRows) -> Outcome:
        """With the observations and warnings of the model and the engine."""
        counts = count_case(self._traffic, self._engine.model, self._ids, output, self._steps)
        warnings = [*self._model.warnings, *self._engine.warnings()]
        if self._engine.reads_codes():
            warnings = [each for each in warnings if each.code != WarningCode.RESTORED_WEIGHTS]
        return Outcome(
            work=self.work,
            observed={**self._model.observed, **self._engine.observed(), **counts},
            quality=quality,
            warnings=warnings,
            prompt_token_ids=self._ids.tolist(),
            output_token_ids=output,
        )


class DecoderWorkload(Workload[RequestT, WorkT]):
    benchmark_class: Callable[[CaseConfig, Engine, LoadedModel, Traffic | str], DecoderBenchmark]

    def __init__(self, case_config: CaseConfig, engine: str, target: Target) -> None:
        super().__init__(case_config, engine, target)
        self._model = engine_class(engine).load(case_config, target)
        self.weights_bytes = self._model.weights_bytes
        # An engine keeps its compiled code from one case to the next.
        self._engines: dict[str, Engine] = {}
        self._traffic: Traffic | str | None = None

    def benchmark(self, case_config: CaseConfig, engine: str) -> DecoderBenchmark:
        if engine not in self._engines:
            self._engines[engine] = engine_class(engine)(self._model.module, self.target)
        self._traffic = self._traffic or self._engines[engine].traffic(case_config)
        return self.benchmark_class(case_config, self._engines[engine], self._model, self._traffic)

    @classmethod
    def engine_class(cls, name: str) -> type[Engine]:
        return engine_class(name)

    @classmethod
    def import_libraries(cls, case_config: CaseConfig, engine: str, target: Target) -> None:
        engine_class(engine).import_libraries(case_config, target)
        cls.describe(case_config)  # It may load a tokenizer.


def check_prompt_size(batch_size: int, length: int) -> None:
    if batch_size * length > MAX_PROMPT_IDS:
        raise BadInput(
            f"{batch_size:,} rows of {length:,} tokens are over the limit of {MAX_PROMPT_IDS:,} prompt tokens "
            "a case. Lower --batch-size or --prompt-tokens."
        )


def seeded_row(key: str, length: int, vocabulary: int) -> list[int]:
    # random() is the one method whose sequence Python promises never to change.
    rng = random.Random(key)
    return [int(rng.random() * vocabulary) for _ in range(length)]


def first_not_finite(steps: list[torch.Tensor]) -> tuple[int, int] | None:
    """The step and the row of the first NaN or infinity, given a value for each row at each step."""
    places = torch.stack(steps).isfinite().logical_not().nonzero()
    return (int(places[0, 0]), int(places[0, 1])) if len(places) else None
