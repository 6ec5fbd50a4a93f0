"""From a plan to an exit code."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from genbench.analysis.tables import count_cases
from genbench.cli.destination import Destination
from genbench.cli.progress import LogProgress, open_progress
from genbench.cli.streaming import StreamedDestination
from genbench.plan.recorded import input_paths
from genbench.report.output import Guard
from genbench.report.schema import Report
from genbench.report.stream import STREAM_VARIABLE
from genbench.runner.signals import Interrupted, interruptible
from genbench.runner.supervisor import Supervisor
from genbench.runner.worker_environment import hand_cache_to_its_owner
from genbench.spec.base import plural
from genbench.spec.plan import Plan


def run_plan(plan: Plan, flags: dict[str, Any], read: Sequence[Path] = ()) -> int:
    """`read` are the files that the plan itself came from."""
    progress = open_progress(verbose=flags["verbose"])
    guard = Guard([*read, *input_paths(plan)], flags.get("overwrite", False))
    destination = open_destination(flags.get("output"), progress.warn, guard)
    trust = flags.get("trust_remote_code", False)
    return run_to(destination, plan, progress, trust_remote_code=trust, verbose=flags["verbose"])[0]


def open_destination(
    output: str | None, warn: Callable[[str], None], guard: Guard, *, is_file: bool = False
) -> Destination:
    if label := os.environ.get(STREAM_VARIABLE):
        return StreamedDestination(label, Path(output).stem if output and is_file else None, warn)
    return Destination(output, warn, guard, is_file=is_file)


def run_to(
    destination: Destination,
    plan: Plan,
    progress: LogProgress,
    *,
    trust_remote_code: bool,
    verbose: bool,
    resumed: Report | None = None,
    like: Report | None = None,
) -> tuple[int, Report | None]:
    """`like` is the report that this run replays."""
    settings = plan.settings
    cases = count_cases(plan, resumed.environment.target if resumed else settings.target)
    progress.say(f"{settings.name}: {cases}, {plural(settings.repeats, 'repeat')} each")
    supervisor = Supervisor(
        plan,
        destination.save,
        progress,
        trust_remote_code=trust_remote_code,
        verbose=verbose,
        resumed=resumed,
        like=like,
        attach=destination.attach,
        append=destination.append,
    )
    try:
        with interruptible(), progress:
            report = supervisor.run()
    except Interrupted as interruption:
        if supervisor.report:
            destination.present(supervisor.report)
        return interruption.exit_code, supervisor.report
    finally:
        hand_cache_to_its_owner()
    destination.present(report)
    return 0 if report.succeeded and not destination.save_failed else 1, report
