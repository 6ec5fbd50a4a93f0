"""In a worker, before anything is measured: resolve every case, and find those that cannot run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from genbench.core.case import Case, ModelFacts, Notice, Status, Variant
from genbench.core.errors import BadInput, DoesNotFit, ModelUnavailable, Unsupported
from genbench.core.format import format_bytes
from genbench.core.observed import WarningCode
from genbench.core.plan import Plan, PlannedCase, Request
from genbench.core.report import Environment
from genbench.models import fp8, quantization, shards
from genbench.models.info import CaseConfig, ModelInfo
from genbench.models.inspection import build_skeleton, load_config
from genbench.report.metrics import NO_PRICE, arithmetic_of, planned_price
from genbench.runner.protocol import CeilingJob, Detected, Event, Phase, Resolved, Runnable
from genbench.targets import TARGET_SPECS, choose_target, open_target
from genbench.targets.base import Target, describe_environment
from genbench.targets.host import default_threads, describe_host
from genbench.targets.spec import WEIGHTS_SHARE
from genbench.workloads import spec_of, workload_class
from genbench.workloads.base import ServerWorkload

_STATUS_AFTER: dict[type, Status] = {ModelUnavailable: "error", Unsupported: "unsupported", DoesNotFit: "skipped"}


def detect(requested: str, planned_instance: str | None = None) -> tuple[Target, Detected]:
    name, reason = choose_target(requested)
    target = open_target(name, planned_instance)
    environment = describe_environment(target, reason)
    compiler_problem = None
    try:
        environment.versions |= {"compiler": target.check_compiler()} if target.is_local else {}
    except BadInput as problem:
        compiler_problem = str(problem)
    return target, Detected(
        environment=environment,
        dtype=target.default_dtype(),
        threads=default_threads(environment.host or describe_host()),
        engines=list(target.engines),
        compiler_problem=compiler_problem,
    )


class Resolver:
    def __init__(
        self, plan: Plan, trust_remote_code: bool, tell: Callable[[Event], None], planned_instance: str | None = None
    ) -> None:
        self._trust_remote_code = trust_remote_code
        self._tell = tell
        self._target, self._detected = detect(plan.settings.measured_target, planned_instance)
        self._spec, self._plan = TARGET_SPECS[self._target.name], plan.on_target(self._target.name)
        self._available_memory = self._target.available_memory()
        self._models: dict[Hashable, ModelInfo | ModelUnavailable] = {}
        self._case_configs: dict[str, CaseConfig] = {}

    def run(self) -> Resolved:
        cases = [self._resolve(planned) for planned in self._plan.cases]
        configs = self._case_configs
        self._target.share_compiles([(each, configs[each.id]) for each in self._plan.cases if each.id in configs])
        cases, runnable = self._merge(cases)
        if self._detected.compiler_problem and any(each.compiles for each in runnable.values()):
            builds = any(case.variant.quantization_scheme == "dynamic" for case in cases)
            also = " On this CPU, int8 and int4 need the compiler on every engine." if builds else ""
            raise BadInput(self._detected.compiler_problem + also)
        pending = [case for case in cases if case.id in runnable]
        return Resolved(
            environment=self._environment([case.variant for case in pending]),
            cases=cases,
            runnable=runnable,
            ceiling_jobs=[] if self._why_no_ceilings() else list(self._ceiling_jobs(pending)),
            reference_target=self._target.name if self._target.runs_torch else "cpu",
        )

    def _merge(self, cases: list[Case]) -> tuple[list[Case], dict[str, Runnable]]:
        """Requests that come to the same thing run once, as `generate` and `auto` do on Neuron."""
        distinct: dict[Hashable, Case] = {}
        runnable: dict[str, Runnable] = {}
        for planned, case in zip(self._plan.cases, cases, strict=True):
            workload, case_config = workload_class(planned.work.workload), self._case_configs.get(case.id)
            is_served = issubclass(workload, ServerWorkload)
            engines = workload.engines_for(case.variant.engine if is_served else planned.variant.engine, self._target)
            if case_config and (shape := case_config.static_shape):
                case.variant.cores, case.variant.sequence_length = shape.cores, shape.sequence_length
            first = distinct.setdefault((planned.work, *engines, case.variant.model_dump_json(), case.reason), case)
            if case_config and first is case:
                engine = workload.engine_class(engines[0])
                runnable[case.id] = Runnable(
                    case_config=case_config,
                    engines=engines,
                    compiles=engine.compiles or (case.variant.quantization_scheme == "dynamic" and not is_served),
                    sharing_key=engine.sharing_key(case_config),
                )
        return list(distinct.values()), runnable

    def _environment(self, variants: list[Variant]) -> Environment:
        environment, settings = self._detected.environment, self._plan.settings
        environment.price = planned_price(settings, environment)
        environment.ceilings = self._target.datasheet_ceilings(variants)
        reasons = {
            "price": None if environment.price else NO_PRICE,
            "datasheet_ceilings": None if environment.ceilings else "genbench has no datasheet for this device",
            "measured_ceilings": self._why_no_ceilings(),
        }
        environment.unknown |= {name: why for name, why in reasons.items() if why}
        return environment

    def _why_no_ceilings(self) -> str | None:
        if self._plan.settings.no_ceilings:
            return "they were turned off (no-ceilings)"
        specs = dict.fromkeys(spec_of(case.work) for case in self._plan.cases)
        if not any(spec.shares for spec in specs):
            return f"no metric of a {' or '.join(spec.name for spec in specs)} is a share of one"
        return None if self._target.runs_torch else "this device runs compiled models alone"

    def _ceiling_jobs(self, cases: list[Case]) -> Iterator[CeilingJob]:
        dtypes: dict[int | None, set[str]] = defaultdict(set)
        for case in cases:
            if spec_of(case.work).shares:
                threads = case.variant.threads if self._target.computes_on_threads else None
                dtypes[threads].add(arithmetic_of(case.variant) or str(case.variant.dtype))
        for threads, names in dtypes.items():
            yield CeilingJob(target=self._target.name, threads=threads, dtypes=sorted(names))

    def _resolve(self, planned: PlannedCase) -> Case:
        workload = workload_class(planned.work.workload)
        engines = workload.engines_for(planned.variant.engine, self._target)
        case = self._unresolved_case(planned, engines[0], workload.default_dtype or self._detected.dtype)
        try:
            case_config = self._configure(planned, case)
            if issubclass(workload, ServerWorkload):
                case.work = workload.describe(case_config)
                case_config = workload.settle(case_config, planned.variant, case, self._target)
            else:
                case_config = self._settle(planned, case, case_config)
        except (ModelUnavailable, Unsupported, DoesNotFit) as error:
            if isinstance(error, ModelUnavailable) and not self._plan.settings.keep_going:
                raise
            case.status = next(status for kind, status in _STATUS_AFTER.items() if isinstance(error, kind))
            case.reason = str(error)
        else:
            self._case_configs[case.id] = case_config
        return case

    def _settle(self, planned: PlannedCase, case: Case, case_config: CaseConfig) -> CaseConfig:
        """For a case that runs on one of genbench's engines."""
        workload = workload_class(planned.work.workload)
        try:
            case.work = workload.describe(case_config)
        except BadInput:
            # Work that the model cannot do needs no inputs: no longer prompt file would mend it.
            workload.check_supported(case_config, case.work)
            raise
        workload.check_engine(case.variant.engine, self._target)
        workload.check_supported(case_config, case.work)
        engine = workload.engine_class(case.variant.engine)
        case_config = engine.settle(case_config, planned.variant, case.work, self._target)
        case.variant.dtype = case_config.dtype
        if case_config.quantization == "fp8":
            fp8.check_supported(self._target, case_config.dtype)
        if case_config.model.checkpoint_quantization and not case_config.model.facts.random_weights:
            case_config = self._settle_checkpoint(case, case_config)
        if case_config.request != planned.work:
            case.work = workload.describe(case_config)
        self._shard(planned, case, case_config)
        devices = case.variant.tensor_parallel if self._spec.rank_per_device else 1
        engine.check_fits(case_config, devices * self._available_memory)
        workload.make_inputs(case_config)
        return case_config

    def _settle_checkpoint(self, case: Case, case_config: CaseConfig) -> CaseConfig:
        """For one that is quantized already."""
        trust = self._trust_remote_code
        skeleton = build_skeleton(
            load_config(case_config.model.source, trust_remote_code=trust), trust_remote_code=trust
        )
        model = quantization.settle_checkpoint(case_config.model, skeleton, case_config.dtype, self._target)
        if model.held_as:
            case.variant.quantization_scheme = quantization.scheme_on(self._target, model.held_as) or "unpacked"
        needed = model.weights_bytes(case_config.dtype, case_config.quantization)
        if needed > self._available_memory:
            how = f" once they are unpacked to {case_config.dtype}" if model.held_as == "none" else ""
            raise DoesNotFit(
                f"the weights need {format_bytes(needed)}{how}, and {format_bytes(self._available_memory)} of memory "
                "is free. Use more memory, or `genbench serve` on vLLM, which keeps them packed and can use more GPUs."
            )
        return case_config.model_copy(update={"model": model})

    def _unresolved_case(self, planned: PlannedCase, engine: str, dtype: str) -> Case:
        """All that can be said without reading the model."""
        work, variant = planned.work, planned.variant
        facts = ModelFacts(name=work.model.name, random_weights=work.model.random_weights)
        facts.unknown = {name: "the model could not be read" for name, value in facts if value is None}
        case = Case(
            id=planned.id,
            model=facts,
            work=work.unresolved(),
            variant=Variant(
                engine=engine,
                dtype=dtype if variant.dtype == "auto" else variant.dtype,
                quantization=variant.quantization,
                threads=variant.threads or self._detected.threads,
                server_args=variant.server_args,
            ),
        )
        if (host := self._detected.environment.host) is None:
            case.variant = Variant(engine=self._target.name, dtype=None, quantization=None, threads=None)
            return case
        if not self._spec.compiles_ahead:
            _set_ranks(case.variant, variant.tensor_parallel or 1)
        elif variant.tensor_parallel:
            message, remedy = "--tensor-parallel changed nothing here", "On Neuron, --cores shards the model."
            case.warnings.append(Notice(code=WarningCode.UNUSED_OPTION, message=message, remedy=remedy))
        if self._spec.compiles_ahead:
            case.variant.cores = workload_class(work.workload).fixed_cores or variant.cores
            case.variant.sequence_length = variant.sequence_length
        elif variant.cores or variant.sequence_length:
            # No error: one suite file serves every target.
            message = "cores and a sequence length apply to Neuron alone, and changed nothing here"
            remedy = "On a CPU, use --threads."
            case.warnings.append(Notice(code=WarningCode.UNUSED_OPTION, message=message, remedy=remedy))
        usable = min(host.allowed_cpus, host.cpu_limit or host.allowed_cpus)
        if (case.variant.threads or 1) > max(1, usable):
            message = f"{case.variant.threads} threads share {usable:g} CPUs, which slows them down"
            remedy = "Lower --tensor-parallel." if case.variant.tensor_parallel > max(1, usable) else "Drop --threads."
            case.warnings.append(Notice(code=WarningCode.TOO_MANY_THREADS, message=message, remedy=remedy))
        return case

    def _shard(self, planned: PlannedCase, case: Case, case_config: CaseConfig) -> None:
        """Choose the number of ranks where none was asked for, and check that it can run."""
        model, kind, asked = case_config.model, case_config.quantization, planned.variant
        takes_ranks, devices = "tensor_parallel" in spec_of(case.work).options, self._target.device_count()
        if takes_ranks and asked.tensor_parallel is None and devices > 1:
            counts = [count for count in shards.usable_counts(model, kind) if count <= devices]
            needed, room = model.weights_bytes(case_config.dtype, kind), WEIGHTS_SHARE * self._available_memory
            _set_ranks(case.variant, next((count for count in counts if needed <= count * room), counts[-1]))
        if (ranks := case.variant.tensor_parallel) == 1:
            return
        if not takes_ranks:
            raise Unsupported("this workload is never sharded.")
        shards.check_supported(model, kind, ranks)
        if self._spec.rank_per_device and ranks > devices:
            raise Unsupported(
                f"{ranks} ranks need as many {self._spec.billing_unit}s of one kind, and this run has {devices}. "
                "Lower --tensor-parallel, or give it more."
            )
        if self._target.computes_on_threads and asked.threads not in (None, case.variant.threads):
            case.variant.threads = asked.threads or case.variant.threads
            raise Unsupported(f"{ranks} ranks cannot share the threads equally. Make --threads a multiple of {ranks}.")
        case.warnings += self._target.sharding_warnings()

    def _configure(self, planned: PlannedCase, case: Case) -> CaseConfig:
        model = self._model(planned.work)
        case.model, case.work.model = model.facts, model.identity
        kind = quantization.resolve(planned.variant.quantization, model)
        if self._target.is_local:
            case.variant.quantization, case.variant.quantization_scheme = (
                kind,
                quantization.scheme_on(self._target, kind),
            )
        if model.source.hub_error:
            message = f"{model.source.hub_error}, so the cached revision of {model.facts.name} ran"
            remedy = "Restore the network for the latest one, or set HF_HUB_OFFLINE=1."
            case.warnings.append(Notice(code=WarningCode.HUB_UNREACHABLE, message=message, remedy=remedy))
        return CaseConfig(
            request=planned.work,
            prompt_content=self._plan.prompts[prompt.key] if (prompt := planned.work.own_prompt) else None,
            model=model,
            dtype=case.variant.dtype or self._detected.dtype,
            quantization=kind,
            trust_remote_code=self._trust_remote_code,
        )

    def _model(self, request: Request) -> ModelInfo:
        workload = workload_class(request.workload)
        if (key := request.model_key()) not in self._models:
            self._tell(Phase(name="checking", detail=request.model.name))
            try:
                self._models[key] = workload.inspect(request, trust_remote_code=self._trust_remote_code)
            except ModelUnavailable as error:
                self._models[key] = error
        found = self._models[key]
        if isinstance(found, ModelUnavailable):
            raise found
        return found


def _set_ranks(variant: Variant, ranks: int) -> None:
    """They get equal shares of the threads, and at least one each."""
    variant.tensor_parallel, variant.threads = ranks, ranks * max(1, (variant.threads or 1) // ranks)
