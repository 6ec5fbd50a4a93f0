"""Starting a worker's processes in their environment, and seeing its jobs through within their time limits."""

import atexit
import getpass
import math
import os
import platform
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from genbench.core.base import Data
from genbench.core.case import Fallback
from genbench.core.errors import BadInput, CannotStart
from genbench.core.output import give_to_owner_of
from genbench.models.info import CaseConfig
from genbench.runner import protocol
from genbench.runner.launch import WORKER, ForkServer, kill_group, spawn
from genbench.runner.progress import LogProgress
from genbench.runner.protocol import ERROR_REMEDY, OOM_REMEDY, Failed, Job, Phase, PhaseName, Result
from genbench.targets import TARGET_SPECS
from genbench.targets.cache import cache_root, compile_cache, own_folder, scratch_folder, try_writing, writable_folder
from genbench.targets.host import Cgroup, available_host_memory
from genbench.targets.spec import RANK_VARIABLE

# Those that count against --timeout.
_CHARGED_PHASES: tuple[PhaseName, ...] = ("loading", "running")
# Importing torch is no case's fault, but must not hang a run either.
_START_LIMIT_S = 15 * 60
# Nor does --timeout count compiling, in which one rank may hang while the others wait.
_RANK_LIMIT_S = 30 * 60
_DEATH_NOTICE_S = 0.5
_STALL_LIMIT_S = 60
_EXIT_GRACE_S = 5
_REDRAW_S = 1.0
_LAST_WORDS_BYTES = 2000
# A fork server keeps its own copy of each page that its worker changes. With less than this, a case could miss those.
_ROOM_TO_FORK_BYTES = 2 * 2**30

# Those that a process is kept to, if any.
Cpus = set[int] | None


class OutOfTime(Exception):
    """--max-time has passed."""


@dataclass
class Stopwatch:
    """The time that one case has used, over all its jobs."""

    limit_s: float = math.inf
    spent_s: dict[PhaseName, float] = field(default_factory=lambda: defaultdict(float))

    def allowance_s(self, phase: Phase) -> float:
        if phase.name in _CHARGED_PHASES:
            return self.limit_s - sum(self.spent_s[name] for name in _CHARGED_PHASES)
        return _START_LIMIT_S if phase.name == "starting" else math.inf

    def timed_out(self, phase: Phase) -> Failed:
        if phase.name == "starting":
            reason = f"the worker did not start within {_START_LIMIT_S} s."
            return Failed(status="timeout", reason=reason, remedy="Run it with --verbose to see why.")
        reason = f"it passed the limit of {self.limit_s:g} s (at: {phase.detail or phase.name})."
        return Failed(status="timeout", reason=reason, remedy="Raise --timeout, or lower --iterations or --repeats.")


class _Process:
    """The supervisor's end of one rank. All that it starts is one process group, which dies as one."""

    def __init__(
        self, environment: dict[str, str], cpus: Cpus, name: str, server: ForkServer | None, *, verbose: bool
    ) -> None:
        self._name = name
        ours, theirs = socket.socketpair()
        # `wait` bounds only the time to a message's first byte, and a worker may freeze before its last.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _STALL_LIMIT_S, 0))
        self.channel = Connection(ours.detach())
        # Libraries print what they like. None of it may reach standard output, which holds the result.
        self._log = tempfile.TemporaryFile(dir=temporary_folder())  # noqa: SIM115
        output = (verbose and sys.__stderr__) or self._log
        with theirs:
            self._process = (
                server.fork(environment, theirs, output)
                if server
                else spawn(WORKER, environment=environment, channel=theirs, output=output)
            )
        if cpus:
            # Python is still starting, so every thread that it makes will inherit this.
            with suppress(ProcessLookupError):
                os.sched_setaffinity(self._process.pid, cpus)

    def send(self, message: Data) -> None:
        with suppress(OSError):  # If it has died, `receive` says so.
            protocol.send(self.channel, message)

    def receive(self) -> Any:
        """None if it has died."""
        try:
            return protocol.receive(self.channel)
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        if not self._log.closed:
            kill_group(self._process)
            self.channel.close()
            self._log.close()

    def cause_of_death(self, oom_kills_before: int | None) -> Failed:
        try:
            code = self._process.wait(_EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            return Failed(status="error", reason=f"{self._name} stopped answering.", remedy=ERROR_REMEDY)
        if code == -signal.SIGKILL:
            if oom_kills_before is not None and (Cgroup().oom_kills() or 0) > oom_kills_before:
                reason = f"the kernel killed {self._name} for lack of memory (its cgroup's oom_kill count rose)."
                return Failed(status="oom", reason=reason, remedy=OOM_REMEDY)
            reason = f"{self._name} was killed (SIGKILL), with no evidence that memory ran out."
            return Failed(status="error", reason=reason, remedy="Check the system's log.")
        how = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Failed(status="error", reason=f"{self._name} {how}{self._last_words()}.", remedy=ERROR_REMEDY)

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f", after printing: {lines[-1][:300]}" if lines else ""


class WorkerProcess:
    """A worker: one process, or one for each rank. They get the same jobs, say the same things, and end together."""

    def __init__(
        self,
        environment: dict[str, str],
        progress: LogProgress,
        *,
        verbose: bool,
        cpus: Sequence[Cpus] = (None,),
        server: ForkServer | None = None,
    ) -> None:
        self._progress, count = progress, len(cpus)
        self._ranks: list[_Process] = []
        with ExitStack() as undo:
            meeting = undo.enter_context(tempfile.TemporaryDirectory(dir=temporary_folder())) if count > 1 else None
            for rank, own in enumerate(cpus):
                place = {RANK_VARIABLE: f"{rank} {count} {meeting}/store"} if meeting else {}
                name = f"the worker of rank {rank}" if meeting else "the worker"
                self._ranks.append(_Process(environment | place, own, name, server, verbose=verbose))
                undo.callback(self._ranks[-1].close)
            self.close = undo.pop_all().close

    def run(
        self, job: Job[Result], stopwatch: Stopwatch, deadline: float, on_fallback: Callable[[Fallback], None]
    ) -> Result | Failed:
        """Raises OutOfTime at the run's `deadline`. After a timeout the worker is still busy, and must be closed."""
        oom_kills, phase = Cgroup().oom_kills(), Phase(name="starting")
        self._progress.phase(phase)
        message: Job[Result] | protocol.GoAhead = job
        while True:
            started = time.monotonic()
            until = min(started + stopwatch.allowance_s(phase), deadline)
            for rank in self._ranks:
                rank.send(message)
            reply = self._wait(until, oom_kills, animate=self._progress.animated and phase.name != "running")
            stopwatch.spent_s[phase.name] += time.monotonic() - started
            if reply is None and until == deadline:
                raise OutOfTime
            if isinstance(reply, Phase):
                self._progress.phase(phase := reply)
            elif isinstance(reply, Fallback):
                on_fallback(reply)
            else:
                return reply or stopwatch.timed_out(phase)
            message = protocol.GoAhead()

    def _wait(self, until: float, oom_kills: int | None, *, animate: bool) -> Any:
        """Sleep until every rank has spoken, or one has failed. None means that the time ran out first."""
        replies: dict[_Process, Any] = {}
        patience = math.inf
        while len(replies) < len(self._ranks):
            if (now := time.monotonic()) >= until:
                return None
            if now >= patience:
                reason = f"a rank fell {_RANK_LIMIT_S} s behind the others."
                return Failed(status="timeout", reason=reason, remedy=ERROR_REMEDY)
            self._listen(replies, min(min(until, patience) - now, _REDRAW_S if animate else 24 * 3600))
            if any(each is None or isinstance(each, Failed) for each in replies.values()):
                return self._failure(replies, oom_kills)
            if replies:
                patience = min(patience, time.monotonic() + _RANK_LIMIT_S)
            elif animate:
                self._progress.redraw()
        if len({type(each) for each in replies.values()}) > 1:
            return Failed(status="error", reason="its ranks took different paths.", remedy=ERROR_REMEDY)
        return replies[self._ranks[0]]

    def _listen(self, replies: dict[_Process, Any], timeout_s: float) -> None:
        if silent := [rank for rank in self._ranks if rank not in replies]:
            ready = wait([rank.channel for rank in silent], timeout_s)
            replies |= {rank: rank.receive() for rank in silent if rank.channel in ready}

    def _failure(self, replies: dict[_Process, Any], oom_kills: int | None) -> Failed:
        """When a rank dies, the others fail too, and one of them may be heard first."""
        if None not in replies.values():
            self._listen(replies, _DEATH_NOTICE_S)
        if dead := next((rank for rank, reply in replies.items() if reply is None), None):
            return dead.cause_of_death(oom_kills)
        return next(reply for reply in replies.values() if isinstance(reply, Failed))


@dataclass
class Dispatcher:
    """Gives a command's jobs to workers, of which one lives at a time."""

    progress: LogProgress
    verbose: bool = False
    trust_remote_code: bool = False
    # When --max-time passes, on the monotonic clock.
    deadline: float = math.inf
    _worker: WorkerProcess | None = field(default=None, init=False)
    _server: ForkServer | None = field(default=None, init=False)

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_worker()
        self._stop_server()
        self.progress.stop()
        hand_cache_to_its_owner()

    def ask(
        self,
        job: Job[Result],
        stopwatch: Stopwatch,
        environment: dict[str, str],
        on_fallback: Callable[[Fallback], None] = lambda _: None,
        cpus: Sequence[Cpus] = (None,),
        target: str | None = None,
    ) -> Result | Failed:
        """Of the worker that lives, or else of a new one with these variables and a rank for each of `cpus`.

        It stays, with what it has loaded. `target` is the one that the job computes on, if it does.
        """
        if self._worker is None:
            if target:
                # A rank must have its CPUs before the libraries count them.
                self.import_ahead(target if len(cpus) == 1 else None, environment)
            environment, server = base_environment() | environment, self._server if target else None
            self._worker = WorkerProcess(environment, self.progress, verbose=self.verbose, cpus=cpus, server=server)
        result = self._worker.run(job, stopwatch, self.deadline, on_fallback)
        if isinstance(result, Failed) and (result.status != "unsupported" or len(cpus) > 1):
            self.stop_worker()  # Whatever state it is in, the next job deserves a clean one.
        return result

    def import_ahead(self, target: str | None, environment: dict[str, str]) -> None:
        """Have a fork server for such workers, or none if they cannot be forked. One at most, to spare memory."""
        environment = base_environment() | environment
        if not (self._server and self._server.can_fork(target, environment)):
            self._stop_server()
            # Elsewhere, the system's own libraries do not survive a fork.
            host_suits = sys.platform == "linux" and available_host_memory() > _ROOM_TO_FORK_BYTES
            if target and TARGET_SPECS[target].forks_workers and host_suits:
                self._server = ForkServer(target, environment, verbose=self.verbose)

    def _stop_server(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def stop_worker(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def run(
        self,
        job: Job[Result],
        limit_s: float = math.inf,
        environment: dict[str, str] | None = None,
        target: str | None = None,
    ) -> Result | Failed:
        """In a worker of its own."""
        try:
            return self.ask(job, Stopwatch(limit_s), environment or {}, target=target)
        finally:
            self.stop_worker()

    def require(self, job: Job[Result]) -> Result:
        """For a job without which nothing can start. Raises BadInput or CannotStart."""
        result = self.run(job)
        if not isinstance(result, Failed):
            return result
        if result.status == "oom":
            remedy = "No case had begun, so a smaller one will not help. Allow more memory (in a container, --memory)."
            raise CannotStart(f"{result.reason} {remedy}")
        raise BadInput(result.describe()) if result.status == "bad_input" else CannotStart(result.describe())

    def compile(self, target: str, case_config: CaseConfig) -> protocol.Elapsed | Failed:
        """Build the case's artifact ahead of its run."""
        assert case_config.artifact is not None
        # Made here, since a worker that is killed cannot clear away its tens of gigabytes.
        with scratch_folder(Path(case_config.artifact.root)) as scratch:
            job = protocol.CompileJob(target=target, case_config=case_config, scratch=str(scratch))
            # Or the library would look for compiled code on the Hub, and a download would pass for a compile.
            result = self.run(job, environment={"HF_HUB_OFFLINE": "1"})
        if not isinstance(result, Failed) or result.host_fault:
            return result
        # Never `oom`: that would be a finding about the device. A killed compiler often shows as a plain failure.
        remedy = f"If the host ran short of memory, {TARGET_SPECS[target].compile_remedy}."
        return Failed(status="error", reason=f"compiling failed: {result.describe_outside_a_case()}", remedy=remedy)


def temporary_folder() -> Path:
    """The system's, or one in the cache if that takes no files, as under `docker run --read-only`."""
    named = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    return _choose(Path(named).absolute(), own_folder("tmp"))


# Chosen once, so that a disk that fills later does not end the run.
@cache
def _choose(usual: Path, in_cache: Path) -> Path:
    try:
        try_writing(usual)
    except OSError as error:
        problem = error.strerror
    else:
        return usual
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    try:
        return until_exit.enter_context(scratch_folder(writable_folder(in_cache)))
    except (OSError, BadInput):
        in_image = "GENBENCH_IMAGE" in os.environ
        remedy = "Mount a writable /cache, or add --tmpfs /tmp" if in_image else "Point TMPDIR at a writable folder"
        raise BadInput(
            f"cannot keep temporary files in {usual} ({problem}), nor in {in_cache.parent}. {remedy}."
        ) from None


def base_environment() -> dict[str, str]:
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, "TMPDIR": str(temporary_folder())}
    environment.pop(RANK_VARIABLE, None)
    # A tokenizer's threads would linger beside the measured ones.
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
    try:
        getpass.getuser()
    except (KeyError, OSError):
        # Under `docker run --user` the uid has no name, and torch crashes asking for it.
        environment["USER"] = f"uid{os.getuid()}"
    return environment


def measuring_environment(threads: int, devices: list[str], *, compiles: bool, needs_hub: bool) -> dict[str, str]:
    """What a worker that loads a model needs beside the base. Raises BadInput if the cache cannot be written."""
    # These yield to the user's own.
    defaults = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
    if compiles and "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        folder = compile_cache(threads, devices)
        # Triton would write to the home folder, which a container's user may not have.
        defaults |= {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
    if "GENBENCH_IMAGE" in os.environ and platform.machine() == "x86_64":
        # An image's g++ has every instruction set, and Inductor takes half a minute to find that out.
        defaults["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    if not needs_hub:
        environment["HF_HUB_OFFLINE"] = "1"
    return environment


def hand_cache_to_its_owner() -> None:
    """In an image, root fills a cache that may be a folder of the host's user."""
    root = cache_root()
    if "GENBENCH_IMAGE" in os.environ and os.geteuid() == 0 and root.exists() and root.stat().st_uid != 0:
        # Other containers may be at work here: files come and go, and another user must keep its own.
        for folder, folders, files in os.walk(root):
            for path in (Path(folder, name) for name in (*folders, *files)):
                with suppress(OSError):
                    if path.lstat().st_uid == 0:
                        give_to_owner_of(root, path)
