"""Running a plan: giving workers their jobs in order, and saving the report as results arrive. Never imports torch."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from genbench.core.base import grouped
from genbench.core.case import Case, Fallback
from genbench.core.errors import BadInput, CannotStart
from genbench.core.plan import Plan
from genbench.core.regret import awaits_check
from genbench.core.report import Report
from genbench.core.signals import Interrupted, uninterrupted
from genbench.estimation.machines import likely_target
from genbench.report.metrics import apply_verdict, compute_metrics
from genbench.runner import protocol
from genbench.runner.check import check_outputs, checkpoint_of, refuse_large_download, unchecked
from genbench.runner.destination import Destination
from genbench.runner.process import Dispatcher, OutOfTime, Stopwatch, measuring_environment
from genbench.runner.protocol import Failed, Job, Probed, Resolved, Result, Sampled
from genbench.runner.resume import awaits_profile, carry_over, merged_cases, warn_of_other_work
from genbench.runner.task import BatchSearch, Task
from genbench.targets import TARGET_SPECS
from genbench.targets.host import cpu_shares, default_threads, describe_host
from genbench.workloads import spec_of

_CEILING_LIMIT_S = 300
# Added repeats may give new tokens. They stop early enough to score those, by this much of what the first check took.
_CHECK_RESERVE = 1.5
# In a larger plan, working out the time left after every repeat would take longer than a quick repeat.
_CASES_A_STEP = 100


def supervise(
    plan: Plan,
    destination: Destination,
    dispatcher: Dispatcher,
    *,
    resumed: Report | None = None,
    replayed: Report | None = None,
) -> Report:
    """Raises BadInput or CannotStart before anything has run, and Interrupted once the report is saved."""
    dispatcher.deadline = time.monotonic() + (plan.settings.max_time_s or math.inf)
    started_at = datetime.now(UTC)
    job = protocol.ResolveJob(plan=plan, trust_remote_code=dispatcher.trust_remote_code)
    with dispatcher:
        _import_while_resolving(plan, dispatcher)
        try:
            resolved = dispatcher.require(job)
        except OutOfTime:
            raise CannotStart("the time limit passed before the models were checked. Raise --max-time.") from None
        cases, environment = resolved.cases, resolved.environment
        for case in cases:
            case.metrics = compute_metrics(case)
        report = Report(status="running", started_at=started_at, environment=environment, cases=cases, plan=plan)
        report.merged_cases = merged_cases(report)
        if resumed:
            report = carry_over(resumed, report)
        if replayed:
            warn_of_other_work(replayed, report, dispatcher.progress.warn)
        Supervisor(report, resolved, destination, dispatcher).run()
    return report


def _import_while_resolving(plan: Plan, dispatcher: Dispatcher) -> None:
    """For the likely first worker, given a spare core. Nothing is timed yet. A wrong guess is dropped."""
    target, cores = likely_target(plan.settings.measured_target), default_threads(describe_host())
    if (cases := plan.on_target(target).cases) and cores > 1:
        dispatcher.import_ahead(target, _environment_on(cases[0].variant.threads or cores))


def _environment_on(threads: int) -> dict[str, str]:
    """That of most cases, so that one fork server does for them all."""
    return measuring_environment(threads, [], compiles=False, needs_hub=False)


class Supervisor:
    """Fills in a report whose cases have been resolved."""

    def __init__(self, report: Report, resolved: Resolved, destination: Destination, dispatcher: Dispatcher) -> None:
        self._report, self._settings, self._target = report, report.plan.settings, resolved.environment.target
        self._resolved = resolved
        self._destination = destination
        self._dispatcher, self._progress = dispatcher, dispatcher.progress
        self._tasks = [
            Task(case, runnable, self._settings, self._target)
            for case in report.cases
            if (runnable := resolved.runnable.get(case.id))
        ]
        self._checking_s = 0.0
        self._estimator = Estimator()
        self._steps = 0
        self._outlook: tuple[float, float | None] = 0, None

    def run(self) -> None:
        for task in self._tasks:
            self._environment_for(task)  # An unwritable cache is refused now, not midway.
        to_run = (task.case_config for task in self._tasks if task.repeats_left)
        TARGET_SPECS[self._target].announce_compiles(to_run, self._progress.say, self._progress.warn)
        early_end: str | None = "the supervisor failed"
        try:
            self._destination.autosave.save_whole(self._report)
            self._progress.resolved(self._report)
            self._measure_ceilings()
            for tasks in grouped(self._tasks, lambda task: task.case_config.request.model):
                self._download(tasks)
                self._compile_ahead(tasks)
                for repeat in range(self._settings.repeats):
                    self._run_round([task for task in tasks if len(task.case.samples) <= repeat])
                self._check_outputs(tasks)
                self._record_sounds(tasks)
                self._profile(tasks)
            # Last, so that a noisy case never takes the time of one that has no figure yet.
            self._reach_precision()
            early_end = None
        except OutOfTime:
            early_end = "the time limit (max-time) ended the run"
            self._progress.warn(early_end)
        except (Interrupted, KeyboardInterrupt) as interruption:
            early_end = f"{str(interruption) or 'SIGINT'} ended the run"
            raise
        finally:
            with uninterrupted():
                self._finish(early_end)

    def _measure_ceilings(self) -> None:
        environment = self._report.environment
        for job in self._resolved.ceiling_jobs:
            if any(each.kind == "measured" and each.threads == job.threads for each in environment.ceilings):
                continue
            self._announce("the device's ceilings")
            variables = _environment_on(job.threads) if job.threads else {}
            result = self._dispatcher.run(job, _CEILING_LIMIT_S, variables, job.target)
            if isinstance(result, Failed):
                environment.unknown["measured_ceilings"] = result.describe()
                self._progress.warn(f"the ceilings could not be measured: {result.describe()}")
            else:
                environment.ceilings += result.ceilings
            self._save()

    def _download(self, tasks: list[Task]) -> None:
        tasks = [task for task in tasks if task.repeats_left and task.case_config.missing_weights()]
        # An endpoint has its own, and the output check fetches them if it comes to that.
        if not tasks or self._settings.url:
            return
        source = tasks[0].case_config.model.source
        self._announce(source.ref.name)
        if isinstance(result := self._dispatcher.run(protocol.DownloadJob(source=source)), Failed):
            self._fail(tasks, result)
            return
        for task in tasks:
            task.download_s = result.seconds
        self._save(tasks)

    def _compile_ahead(self, tasks: list[Task]) -> None:
        waiting = (task for task in tasks if task.repeats_left)
        for sharing in grouped(waiting, lambda task: task.case_config.compiled_folder):
            first = sharing[0]
            if first.case_config.unbuilt_artifact:
                self._announce(first.case)
                if isinstance(result := self._dispatcher.compile(self._target, first.case_config), Failed):
                    self._fail(sharing, result)
                else:
                    first.compile_s = result.seconds

    def _run_round(self, tasks: list[Task]) -> None:
        """Variants take turns within it, so that drift in the host hits them all alike."""
        for sharing in grouped(tasks, lambda task: task.worker_key):
            for task in sharing:
                if task.repeats_left:
                    self._announce(task.case, len(task.case.samples) + 1)
                    skipped = self._run_repeat(task)
                    self._save([task, *skipped])
                    self._progress.finished(task.case)
            self._dispatcher.stop_worker()

    def _run_repeat(self, task: Task) -> list[Task]:
        """Returns the other tasks that its result ended."""
        started, before_s = time.monotonic(), task.stopwatch.spent_s.copy()
        search = None if task.case.samples else task.search
        result = self._run_largest_batch(task, search) if search else self._ask(task, task.job())
        if isinstance(result, Failed):
            task.fail(result)
            return [other for other in self._tasks if result.status == "oom" and other.skip_if_larger_than(task)]
        with uninterrupted():
            task.record(result)
        running_s, compiling_s = (task.stopwatch.spent_s[name] - before_s[name] for name in ("running", "compiling"))
        # Cold compiling happens once, so it says nothing about the time left.
        once_s = compiling_s if result.repeat.compilation and result.repeat.compilation.cache == "cold" else 0
        self._estimator.record(task.case, running_s, time.monotonic() - started - running_s - once_s)
        return []

    def _run_largest_batch(self, task: Task, search: BatchSearch) -> Sampled | Failed:
        result: Sampled | Probed | Failed
        while True:
            if size := search.next_size():
                self._progress.say(f"  trying a batch of {size}")
                result = self._ask(task, protocol.ProbeJob(case=task.setup(size)))
            else:
                size = search.best
                self._progress.say(f"  measuring a batch of {size}")
                self._dispatcher.stop_worker()  # Probes leave the heap in pieces.
                result = self._ask(task, task.job(size))
            if isinstance(result, Sampled) or (isinstance(result, Failed) and (result.status != "oom" or size == 1)):
                return result
            if isinstance(result, Probed) and result.compilation and result.compilation.cache == "cold":
                task.compile_s = result.compilation.time_s
            search.record(size, fits=isinstance(result, Probed))

    def _check_outputs(self, tasks: list[Task]) -> None:
        started, target = time.monotonic(), self._resolved.reference_target
        waiting = (task for task in tasks if awaits_check(task.case) and not self._settings.no_check)
        for sharing in grouped(waiting, lambda task: (task.case_config.request.model, task.case_config.model.identity)):
            cases = [task.case for task in sharing]
            try:
                model = checkpoint_of(sharing[0].case_config, cases[0], self._dispatcher)
                if self._settings.url:
                    refuse_large_download(model)
            except (BadInput, CannotStart) as error:
                for case in cases:
                    case.quality = unchecked(str(error))
                self._save(sharing)
                continue
            for case, quality, _ in check_outputs(cases, model, target, self._settings.timeout_s, self._dispatcher):
                with uninterrupted():
                    apply_verdict(case, quality)
                self._destination.autosave.save(self._report, case)
                self._progress.checked(case)
        self._checking_s += time.monotonic() - started

    def _record_sounds(self, tasks: list[Task]) -> None:
        """Once a model. An invalid case counts, since its fault may be heard."""
        report = self._report
        done = {each.model for each in report.recordings if not each.retry_on_resume}
        ran = (task for task in tasks if spec_of(task.case.work).renders_sound and task.case.samples)
        for sharing in grouped((task for task in ran if task.case.work.model not in done), lambda t: t.case.work.model):
            self._announce(sharing[0].case.model.name)
            fused = next((task for task in sharing if task.case.variant.engine == "compiled"), None)
            config, wav = (fused or sharing[0]).case_config, self._settings.wav
            job = protocol.RenderJob(target=self._target, case_config=config, wav=wav, with_fused=bool(fused))
            environment = self._environment_for(max(sharing, key=lambda task: task.compiles))
            render = partial(self._dispatcher.run, job, self._settings.timeout_s, environment, self._target)
            recording = self._destination.keep_recording(config.model, render)
            report.recordings = [*(each for each in report.recordings if each.model != recording.model), recording]
            self._save()

    def _profile(self, tasks: list[Task]) -> None:
        waiting = (task for task in tasks if awaits_profile(task.case, self._settings))
        for sharing in grouped(waiting, lambda task: task.worker_key):
            for task in sharing:
                self._announce(task.case)
                task.stopwatch = Stopwatch(self._settings.timeout_s)
                if isinstance(result := self._ask(task, protocol.ProfileJob(case=task.setup())), Failed):
                    self._progress.warn(f"it could not be profiled: {result.describe()}")
                task.case.profile = self._destination.keep_profile(task.case, result)
                self._save([task])
            self._dispatcher.stop_worker()

    def _reach_precision(self) -> None:
        refined = [task for task in self._tasks if task.repeats_left]
        deadline = self._dispatcher.deadline
        self._dispatcher.deadline -= _CHECK_RESERVE * self._checking_s
        with suppress(OutOfTime):
            while waiting := [task for task in refined if task.repeats_left]:
                for task in waiting:
                    # The timeout is for the planned repeats. Using it up here would take a good case's rank.
                    task.stopwatch = Stopwatch(self._settings.timeout_s + task.case.work.planned_s)
                self._run_round(waiting)
        self._dispatcher.stop_worker()
        self._dispatcher.deadline = deadline
        self._check_outputs(refined)
        if any(task.repeats_left for task in refined):
            raise OutOfTime

    def _finish(self, early_end: str | None) -> None:
        self._dispatcher.stop_worker()
        if early_end:
            for task in self._tasks:
                task.note_early_end(early_end)
        self._report.status = "interrupted" if early_end else "complete"
        self._report.finished_at = datetime.now(UTC)
        self._destination.autosave.save_whole(self._report)

    def _ask(self, task: Task, job: Job[Result]) -> Result | Failed:
        """Of the worker that holds this task's model."""

        def fall_back(fallback: Fallback) -> None:
            task.fall_back(fallback)
            self._progress.warn(f"{task.case.variant.engine} runs in place of {fallback.engine}: {fallback.reason}")

        ranks = _ranks(task.case)
        shares_cpus = ranks > 1 and not TARGET_SPECS[self._target].rank_per_device
        cpus = cpu_shares(ranks) if shares_cpus else [None] * ranks
        return self._dispatcher.ask(job, task.stopwatch, self._environment_for(task), fall_back, cpus, self._target)

    def _environment_for(self, task: Task) -> dict[str, str]:
        devices = [device.name for device in self._resolved.environment.devices]
        needs_hub = task.case_config.model.fetches_code(self._dispatcher.trust_remote_code)
        threads = (task.case.variant.threads or 1) // _ranks(task.case)
        return measuring_environment(threads, devices, compiles=task.compiles, needs_hub=needs_hub)

    def _fail(self, tasks: list[Task], failure: Failed) -> None:
        for task in tasks:
            task.fail(failure)
            self._progress.finished(task.case)
        self._save(tasks)

    def _save(self, changed: Iterable[Task] = ()) -> None:
        self._destination.autosave.save(self._report, *(task.case for task in changed))

    def _announce(self, subject: Case | str, repeat: int | None = None) -> None:
        """With the share of repeats done, and the seconds left if they can be guessed yet."""
        if self._steps % (1 + len(self._tasks) // _CASES_A_STEP) == 0:
            left = [(task.case, task.repeats_left) for task in self._tasks]
            total = sum(max(self._settings.repeats, len(case.samples) + count) for case, count in left)
            done, left_s = 1 - sum(count for _, count in left) / max(1, total), self._estimator.left_s(left)
            self._outlook = done, left_s and min(left_s, max(0, self._dispatcher.deadline - time.monotonic()))
        self._steps += 1
        self._progress.step(subject, repeat, *self._outlook)


@dataclass
class Estimator:
    """The time that repeats will take, from those so far."""

    _effort: float = 0.0
    _running_s: float = 0.0
    _overhead_s: float = 0.0
    _repeats: int = 0

    def record(self, case: Case, running_s: float, overhead_s: float) -> None:
        self._effort += _effort(case)
        self._running_s += running_s
        self._overhead_s += overhead_s
        self._repeats += 1

    def left_s(self, repeats_left: list[tuple[Case, int]]) -> float | None:
        if not self._repeats:
            return None
        pace, overhead = self._running_s / self._effort, self._overhead_s / self._repeats
        return sum(count * (_effort(case) * pace + overhead) for case, count in repeats_left)


def _ranks(case: Case) -> int:
    """Of its worker. A server starts its own."""
    return 1 if spec_of(case.work).runs_server else case.variant.tensor_parallel


def _effort(case: Case) -> float:
    """Proportional to one repeat's running time."""
    return case.work.effort() * (case.model.parameters or 1)
