"""Workers that are forked: when they may be, and that they are as good as new."""

import os
import signal
from unittest.mock import Mock

import psutil
import pytest

from genbench.runner import process
from genbench.runner.launch import FORK_SERVER, WORKER
from genbench.runner.process import Dispatcher, OutOfTime, Stopwatch, measuring_environment
from genbench.runner.protocol import CaseSetup, DetectJob, RepeatJob
from support.running import case_config
from support.warm_workers import use_warm_workers

pytestmark = pytest.mark.processes

JOB = DetectJob(target="cpu")


@pytest.fixture
def dispatcher():
    with Dispatcher(Mock(animated=False)) as dispatcher:
        yield dispatcher


def next_worker(dispatcher, **variables):
    dispatcher.stop_worker()
    assert dispatcher.ask(JOB, Stopwatch(), variables, target="cpu").environment.target == "cpu"
    return psutil.Process(dispatcher._worker._ranks[0]._process.pid)


@pytest.mark.slow
def test_a_forked_worker_has_the_memory_and_the_tokens_of_a_new_one(dispatcher, llama):
    config = case_config(model=llama, prompt_tokens=8, new_tokens=4)
    job = RepeatJob(
        case=CaseSetup(target="cpu", case_config=config, threads=2, engines=["generate"]), warmup=0, iterations=1
    )
    environment = measuring_environment(2, [], compiles=False, needs_hub=False)
    new, forked = (dispatcher.run(job, environment=environment, target=target) for target in (None, "cpu"))
    assert forked.outcome == new.outcome
    # How much of the libraries is mapped varies with the page cache. Leaving them unmapped would lose far more.
    for figure in ("loaded_memory_bytes", "peak_memory_bytes", "idle_memory_bytes"):
        assert getattr(forked.repeat, figure) == pytest.approx(getattr(new.repeat, figure), rel=0.12)
    assert FORK_SERVER in next_worker(dispatcher, **environment).cmdline()


def test_a_server_lasts_until_it_dies_or_a_variable_that_is_read_on_import_changes(dispatcher, monkeypatch, tmp_path):
    use_warm_workers(monkeypatch)
    first = next_worker(dispatcher)
    server = first.parent()
    half_linked = tmp_path / "aa" / f"c{'a' * 51}.so"
    for folder in ("aa", "locks"):
        (tmp_path / folder).mkdir()
    half_linked.touch()
    assert next_worker(dispatcher, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).parent() == server
    assert not first.is_running() and not half_linked.exists()

    second = (worker := next_worker(dispatcher, OMP_NUM_THREADS="3")).parent()
    assert worker.cmdline() == second.cmdline()
    assert second != server and not server.is_running()
    second.kill()
    assert dispatcher._worker._ranks[0]._process.wait(30) == -signal.SIGKILL
    assert next_worker(dispatcher, OMP_NUM_THREADS="3").parent() not in (server, second)


@pytest.mark.slow
def test_nothing_is_forked_past_a_librarys_thread(dispatcher, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import _thread, time; _thread.start_new_thread(time.sleep, (600,))")
    use_warm_workers(monkeypatch)
    assert WORKER in next_worker(dispatcher, PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}").cmdline()


def test_a_run_that_ends_during_the_imports_leaves_no_process(dispatcher):
    before, dispatcher.deadline = psutil.Process().children(), 0
    with pytest.raises(OutOfTime):
        dispatcher.run(JOB, target="cpu")
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("target", "ranks", "free_gb", "forked"),
    [("cpu", 1, 8, True), ("cpu", 2, 8, False), ("cpu", 1, 1, False), ("cuda", 1, 8, False), ("neuron", 1, 8, False)],
)
def test_only_a_cpus_one_rank_is_forked_and_only_with_room(dispatcher, monkeypatch, target, ranks, free_gb, forked):
    monkeypatch.setattr(process, "available_host_memory", lambda: free_gb * 10**9)
    monkeypatch.setattr(process, "ForkServer", Mock(return_value=Mock(can_fork=lambda *_: False)))
    monkeypatch.setattr(process, "WorkerProcess", Mock())
    dispatcher.import_ahead("cpu", {})
    dispatcher.ask(JOB, Stopwatch(), {}, cpus=[None] * ranks, target=target)
    assert bool(process.WorkerProcess.call_args.kwargs["server"]) == forked
