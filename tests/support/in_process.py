"""The real supervisor and the real jobs, with each worker's half in this process, which is far quicker."""

from functools import partial

from genbench.runner import process
from genbench.runner.protocol import Phase
from genbench.runner.worker import HANDLERS, Worker


def handle(worker, job):
    """As `Worker.run`, but it lets errors through."""
    return HANDLERS[type(job)](worker, job)


class InProcessWorker:
    """In place of WorkerProcess. It has no time limit, and this process's environment."""

    def __init__(self, run_job, environment, progress, *, verbose, cpus, server):
        assert len(cpus) == 1, "ranks need processes of their own"
        self._progress, self._run_job = progress, run_job
        self._worker = Worker(self._hear)

    def run(self, job, stopwatch, deadline, on_fallback):
        self._on_fallback = on_fallback
        return self._run_job(self._worker, job)

    def close(self):
        self._worker = None

    def _hear(self, event):
        if isinstance(event, Phase):
            self._progress.phase(event)
        else:
            self._on_fallback(event)


def use_workers_in_process(monkeypatch, run_job=Worker.run):
    """`run_job(worker, job)` may wrap `worker.run(job)` or `handle(worker, job)`."""
    monkeypatch.setattr(process.Dispatcher, "import_ahead", lambda *_: None)
    monkeypatch.setattr(process, "WorkerProcess", partial(InProcessWorker, run_job))
