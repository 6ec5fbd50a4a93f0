"""What the runner asks of a workload's `run.py`. Only `Workload.benchmark` and `Benchmark.run` have no default."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, Generic, Literal, TypeVar, cast

from genbench.core.base import digest
from genbench.core.case import Case, Compilation, Outcome, Quality, Repeat, Work
from genbench.core.errors import Unsupported
from genbench.core.plan import Request, VariantRequest
from genbench.core.regret import Scores
from genbench.engines.base import BaseEngine, Mark
from genbench.models.info import CaseConfig, ModelInfo, ServedCase
from genbench.models.inspection import inspect_model
from genbench.targets.base import Target

RequestT = TypeVar("RequestT", bound=Request)
WorkT = TypeVar("WorkT", bound=Work)
# Records a timestamp on the runner's clock.
Stamp = Callable[[], None]
# Tells the user what a server is doing. --timeout does not count compiling.
Announce = Callable[[Literal["loading", "compiling", "running"], str], None]


class Benchmark(ABC):
    """One case on one engine. The runner calls `prepare`, `prime`, `run` for each iteration, `outcome`, `release`."""

    # The pass that each timestamp of the last iteration ended, if their order changes between iterations.
    passes: list[str] | None = None
    # How long the last iteration spent in a data loader, if there is one.
    loading_s: float | None = None
    # Whether `run` stamps only once a result is on the host, so that the runner need not synchronize the device.
    reads_results = False

    def __init__(self, case_config: CaseConfig, work: Work, target: Target) -> None:
        self.case_config, self.work, self.target = case_config, work, target

    def prepare(self) -> Compilation | None:
        """Allocate and compile. Raises Unsupported if this engine cannot run the case."""
        return None

    def prime(self) -> None:
        """An untimed pass, so that libraries set up their kernels before the warm-up."""
        self.run(lambda: None)

    @abstractmethod
    def run(self, stamp: Stamp) -> None:
        """One iteration. Calls `stamp` at the end of each of the work's steps."""

    def outcome(self) -> Outcome:
        """The results of the iterations so far, apart from their times."""
        quality = Quality(verdict="unchecked", reason="this workload does not check its output")
        return Outcome(work=self.work, observed={}, quality=quality, warnings=[])

    def release(self) -> None:
        """Free what the case allocated. May be called twice."""
        return

    def probe(self) -> Compilation | None:
        """For `--batch-size max`: allocate all the memory that the case needs. Returns what had to be compiled."""
        compilation = self.prepare()
        self.prime()
        return compilation

    def profile(self, mark: Mark) -> str:
        """For `--profile`: a pass of bounded length that marks the start of each phase. Returns what it covered."""
        mark("run")
        self.run(lambda: None)
        return "one iteration"

    def graphs_compiled(self) -> int:
        """A count that rises with each compilation. An iteration in which it rose is discarded."""
        return 0


class Workload(ABC, Generic[RequestT, WorkT]):
    """The class methods check a case before any weights are read. An instance holds the model for a worker's cases."""

    # The values of --engine that can run this workload, and the message for a target that has none of them.
    engines: Collection[str] = ("eager",)
    why_no_engine = "no engine of this target runs this workload. Use a GPU or a CPU."
    # What `--dtype auto` means, if not the device's default.
    default_dtype: str | None = None
    # Overrides --cores, on a target that compiles for a number of cores.
    fixed_cores: int | None = None
    weights_bytes = 0

    def __init__(self, case_config: CaseConfig, engine: str, target: Target) -> None:
        """Load the model, and set `weights_bytes`. This is timed as `load_s`."""
        self.target = target

    @abstractmethod
    def benchmark(self, case_config: CaseConfig, engine: str) -> Benchmark:
        """Raises Unsupported if this engine cannot run the model."""

    @classmethod
    def inspect(cls, request: RequestT, *, trust_remote_code: bool) -> ModelInfo:
        """By default, the model is a causal language model. Raises ModelUnavailable."""
        return inspect_model(request.model, request.seed, trust_remote_code=trust_remote_code)

    @classmethod
    def describe(cls, case_config: CaseConfig) -> WorkT:
        """The exact work. By default, the sizes and the seed decide the inputs. Raises BadInput if there are none."""
        request = case_config.request
        return cls._work(case_config, {"seed": request.seed, "work": request.unresolved().model_dump(mode="json")})

    @classmethod
    def _work(cls, case_config: CaseConfig, inputs: object, **sizes: int) -> WorkT:
        """For `describe`. `inputs` is JSON that identifies the inputs; `sizes` are those that depend on the model."""
        work = case_config.request.unresolved()
        # With `--batch-size max`, the inputs are not known until the search ends.
        hashes = {
            "model": case_config.model.identity,
            "input_hash": digest(inputs) if work.batch_size or not work.has_batch else None,
        }
        return cast(WorkT, work.model_copy(update=hashes | sizes))

    @classmethod
    def check_supported(cls, case_config: CaseConfig, work: WorkT) -> None:
        """Raises Unsupported if the model cannot do this work in this variant."""
        if case_config.quantization != "none":
            raise Unsupported("this workload runs no quantized weights. Name a plain checkpoint, with no --quantize.")

    @classmethod
    def engines_for(cls, requested: str, target: Target) -> list[str]:
        """The engines to try, in order. Never empty: an unusable one is left for `check_engine` to refuse."""
        offered = target.engines_for(requested)
        return [name for name in offered if name in cls.engines] or offered

    @classmethod
    def check_engine(cls, name: str, target: Target) -> None:
        usable = [each for each in target.engines if each in cls.engines]
        if not usable:
            raise Unsupported(cls.why_no_engine)
        if name not in usable:
            why = "run this workload" if name in target.engines else f"run on the {target.name} target"
            raise Unsupported(f"the {name} engine does not {why}. Use {', '.join(usable)} or auto.")

    @classmethod
    def engine_class(cls, name: str) -> type[BaseEngine]:
        """The runner asks this class whether the engine compiles, and whether the weights fit."""
        return BaseEngine

    @classmethod
    def reference_class(cls) -> type[Any]:
        """What scores its tokens, if it has any. It is made as a `Reference` is."""
        from genbench.workloads.reference import Reference

        return Reference

    @classmethod
    def scorer(cls, reference: Any, work: WorkT) -> Callable[..., Scores]:
        """What takes the arguments of `Reference.score`, for a case of this work."""
        score: Callable[..., Scores] = reference.score
        return score

    @classmethod
    def make_inputs(cls, case_config: CaseConfig) -> None:
        """Write any files that the case will read, so that an unwritable cache is refused before the run."""

    @classmethod
    def import_libraries(cls, case_config: CaseConfig, engine: str, target: Target) -> None:
        """Import all that the case needs, so that imports count neither as loading time nor as the case's memory."""

    @classmethod
    def render(
        cls, case_config: CaseConfig, target: Target, wav: str | None, *, with_fused: bool
    ) -> tuple[dict[str, bytes], str]:
        """WAV files by name, and a note on them. Called only if the spec has `renders_sound`."""
        raise NotImplementedError


class ServerWorkload(Workload[RequestT, WorkT]):
    """A server holds the model, with its own kernels and ranks, and a load generator holds the clock."""

    @classmethod
    @abstractmethod
    def settle(cls, case_config: CaseConfig, asked: VariantRequest, case: Case, target: Target) -> CaseConfig:
        """Choose the server, and fill in the case's variant. Raises Unsupported or DoesNotFit."""

    @abstractmethod
    def serve(self, case: ServedCase, announce: Announce) -> tuple[Repeat, Outcome]:
        """One repeat. The server stays for the worker's next case, and ends when the worker does."""

    @classmethod
    def engines_for(cls, requested: str, target: Target) -> list[str]:
        return [requested]

    def benchmark(self, case_config: CaseConfig, engine: str) -> Benchmark:
        raise Unsupported("a server runs in processes of its own, which torch's profiler cannot see.")
