"""The supervisor's end of a worker: what counts against --timeout, and what a death is called."""

import math
import os
import subprocess
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest

from genbench.core.errors import CannotStart
from genbench.runner import process
from genbench.runner.process import Dispatcher, Stopwatch, WorkerProcess
from genbench.runner.protocol import OOM_REMEDY, CeilingJob, Ceilings, DetectJob, Failed, Phase
from genbench.targets.host import Cgroup
from support.in_process import use_workers_in_process

JOB = CeilingJob(target="cpu", threads=None, dtypes=[])
DONE = Ceilings(ceilings=[])


class ScriptedRank:
    """Sends each reply after its delay, on the clock that it is given. None is its death."""

    def __init__(self, clock, script):
        self.channel, self._clock, self._script = self, clock, list(script)

    def send(self, message):
        self.due = self._clock.now + self._script[0][0]

    def receive(self):
        return self._script.pop(0)[1]

    def cause_of_death(self, oom_kills):
        return Failed(status="oom", reason="it died.")


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def wait(self, ranks, timeout_s):
        self.now = max(self.now, min(self.now + timeout_s, *(rank.due for rank in ranks)))
        return [rank for rank in ranks if rank.due <= self.now]


@pytest.fixture
def run(monkeypatch):
    def run(stopwatch, *script, progress=None, second_rank=()):
        clock, worker = Clock(), WorkerProcess({}, progress or Mock(animated=False), verbose=False, cpus=[])
        worker._ranks = [ScriptedRank(clock, each) for each in (script, second_rank) if each]
        monkeypatch.setattr(process, "time", clock)
        monkeypatch.setattr(process, "wait", clock.wait)
        return worker.run(JOB, stopwatch, math.inf, print)

    return run


@pytest.mark.parametrize(
    ("first", "second", "status", "phrase"),
    [
        ((1, Failed(status="error", reason="connection reset.")), (1.2, None), "oom", "it died"),
        ((math.inf, DONE), (1, Failed(status="unsupported", reason="no.")), "unsupported", "no."),
        ((1, DONE), (math.inf, DONE), "timeout", "behind the others"),
        ((1, DONE), (2, Phase(name="running")), "error", "different paths"),
    ],
    ids=["a death outranks its echo", "one fails while one waits", "one hangs", "they part ways"],
)
def test_one_rank_ends_the_job_for_all_even_while_no_limit_runs(run, first, second, status, phrase):
    compiling = (0, Phase(name="compiling"))
    failure = run(Stopwatch(), compiling, first, second_rank=[compiling, second])
    assert failure.status == status and phrase in failure.reason


def test_a_job_takes_as_long_as_its_slowest_rank(run):
    stopwatch, running = Stopwatch(limit_s=10), (0, Phase(name="running"))
    assert run(stopwatch, running, (1, DONE), second_rank=[running, (3, DONE)]) == DONE
    assert stopwatch.spent_s["running"] == 3


def test_starting_and_compiling_are_free_and_repeats_add_up(run):
    script = [(20, Phase(name="loading")), (2, Phase(name="compiling")), (5000, Phase(name="running")), (4, DONE)]
    stopwatch = Stopwatch(limit_s=10)
    assert run(stopwatch, *script) == DONE
    assert stopwatch.allowance_s(Phase(name="running")) == 4
    assert run(stopwatch, *script).status == "timeout"


def test_a_terminal_is_not_redrawn_while_a_worker_measures(run):
    progress = Mock(animated=True)
    run(Stopwatch(), (0, Phase(name="compiling")), (3, Phase(name="running")), (100, DONE), progress=progress)
    assert progress.redraw.call_count == 2


def test_a_kill_is_called_oom_when_the_cgroup_counted_one(monkeypatch):
    counts = iter([3, 4])
    monkeypatch.setattr(Cgroup, "oom_kills", lambda self: next(counts))
    before = set(psutil.Process().children())
    with closing(WorkerProcess(dict(os.environ), Mock(animated=False), verbose=False)) as worker:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        assert worker.run(JOB, Stopwatch(), math.inf, print).status == "oom"


def test_a_worker_that_freezes_within_a_message_is_given_up_on(monkeypatch):
    half_a_message = "import os, sys, time; os.write(int(sys.argv[1]), bytes([0, 0, 1, 0, 7])); time.sleep(600)"
    start = subprocess.Popen
    monkeypatch.setattr(process, "_STALL_LIMIT_S", 1)
    monkeypatch.setattr(process, "_EXIT_GRACE_S", 0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda line, **how: start([line[0], "-c", half_a_message, line[-1]], **how)
    )
    with closing(WorkerProcess(dict(os.environ), Mock(animated=False), verbose=False)) as worker:
        assert worker.run(JOB, Stopwatch(), math.inf, print).reason == "the worker stopped answering."


def test_no_smaller_case_is_advised_before_any_has_begun(monkeypatch):
    use_workers_in_process(monkeypatch, lambda *_: Failed(status="oom", reason="No room.", remedy=OOM_REMEDY))
    with pytest.raises(CannotStart, match=r"^No room\. No case had begun"):
        Dispatcher(Mock()).require(DetectJob(target="cpu"))
