"""One Job's part in `genbench kube run` and `genbench kube follow`."""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread

from genbench.launch.fleet import members
from genbench.launch.fleet.logs import LogReader
from genbench.launch.fleet.members import Member, Outcome
from genbench.launch.kube.checks import refusal
from genbench.launch.kube.cluster import Cluster, NoAnswer
from genbench.launch.kube.jobs import MACHINE_LABEL, RUN_LABEL, Manifest
from genbench.launch.kube.pods import PodState, image_of, state_of
from genbench.launch.lifecycle import GRACE_S
from genbench.spec.errors import CannotStart, summarize

_RETRY_S = 2
_LOOK_EVERY_S = 3


@dataclass
class Run:
    """What the Jobs of one run share."""

    cluster: Cluster
    folder: Path
    say: Callable[[str], None]
    start_timeout_s: float
    # Whether it makes the Jobs. It removes no others.
    creates: bool
    keeps: bool = False
    on_nodes: set[str] = field(default_factory=set)


class JobMember(Member):
    def __init__(self, run: Run, job: Manifest) -> None:
        super().__init__(job["metadata"]["labels"][MACHINE_LABEL], run.folder, run.say)
        self._run, self._cluster, self._job = run, run.cluster, job
        self._job_name = job["metadata"]["name"]
        self._changes: SimpleQueue[tuple[str, Manifest] | Exception] = SimpleQueue()
        self._done = Event()
        self._pod: Manifest | None = None
        self._state = PodState("unscheduled")
        self._log = LogReader(lambda: self._cluster.log(self._pod_name), self.inbox, self.say)
        self._pod_name = ""
        self._has_run = self._is_gone = self._log_holds_more = False
        self._since = self._looked_at = time.monotonic()
        self._silent_since: float | None = None
        self._last_told = ""

    def run(self, stop: Event) -> Outcome:
        if self._run.creates:
            self._create()
        else:
            self.say(f"Following the Job {self._job_name}, made at {self._job['metadata']['creationTimestamp']}.")
        Thread(target=self._watch, daemon=True).start()
        try:
            outcome = self._follow(stop)
        finally:
            self._done.set()
            self._run.on_nodes.discard(self.name)
        if outcome is None:
            return self._stop()
        if not self._run.creates:
            return outcome
        # A pod that is gone has taken its log along.
        if self._log_holds_more and self._state.has_log and not self._is_gone:
            self.say(f"The Job {self._job_name} is kept. {self._how_to_follow()}")
        # One that has not ended could still start, and cost money.
        elif not (self._run.keeps and self._state.stage == "ended") and (left := self._delete()):
            return Outcome(outcome.exit_code or None, f"{outcome.cause or 'it ended well.'} {left}")
        return outcome

    def _create(self) -> None:
        try:
            self._job = self._cluster.create_job(self._job)
        except NoAnswer as error:
            if error.status and error.status < 500:
                raise refusal(self._cluster, error) from None
            try:  # The reply alone may be lost. The name holds this run's random id.
                self._job = self._cluster.job(self._job_name)
            except NoAnswer:
                raise CannotStart(f"the Job could not be made ({error}). Look for {self._job_name}.") from None
        asked = self._job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]
        self.say(f"Created the Job {self._job_name}, with {', '.join(f'{k} {v}' for k, v in asked.items())}.")

    def _watch(self) -> None:
        selector = ",".join(f"{key}={value}" for key, value in self._job["spec"]["selector"]["matchLabels"].items())
        while not self._done.is_set():
            began, has_listed = time.monotonic(), False
            try:
                for change in self._cluster.watch_pods(selector):
                    self._changes.put(change)
                    has_listed = True
            except Exception as error:  # Renewing a login raises errors of its own.
                if not has_listed:  # Proxies cut a watch at will. The next list shows whether the cluster is there.
                    self._changes.put(error)
            self._done.wait(began + _RETRY_S - time.monotonic())

    def _follow(self, stop: Event) -> Outcome | None:
        """None if it was told to stop."""
        while not stop.is_set():
            with suppress(Empty):
                self._hear(self._changes.get(timeout=0.2))
            if self._changes.empty() and (outcome := self._judge()):
                return outcome
        return None

    def _hear(self, change: tuple[str, Manifest] | Exception) -> None:
        if isinstance(change, Exception):
            why = str(change) if isinstance(change, NoAnswer) else summarize(change)
            if self._silent_since is None:
                self._silent_since = time.monotonic()
                self.say(f"warning: the cluster does not answer ({why}). Trying again for {members.PATIENCE_S} s.")
            if time.monotonic() - self._silent_since > members.PATIENCE_S:
                raise CannotStart(
                    f"the cluster stopped answering ({why}), and the Job runs on. {self._how_to_follow()}"
                )
            return
        self._silent_since = None
        kind, found = change
        pods = (found["items"] or []) if kind == "LISTED" else [found]
        own = [pod for pod in pods if self._pod is None or pod["metadata"]["uid"] == self._pod["metadata"]["uid"]]
        if own:
            self._see(own[0])
        self._is_gone |= kind == "DELETED" if own else kind == "LISTED" and self._pod is not None

    def _see(self, pod: Manifest) -> None:
        state, before = state_of(pod), self._state
        if state.stage != before.stage or (state.stage == "running" and not before.trouble):
            self._since = time.monotonic()
        if state.stage != "unscheduled" and before.stage == "unscheduled" and (node := pod["spec"].get("nodeName")):
            self.say(f"Its pod is on the node {node}.")
            self._run.on_nodes.add(self.name)
        if state.has_log and not self._has_run and (image := image_of(pod)):
            self.say(f"It runs {image}.")
        self._pod, self._pod_name, self._state = pod, pod["metadata"]["name"], state
        if state.stage == "running" and state.trouble and not before.trouble:
            self._log.read_again()  # Its log is about to go, and the connection may be dead, unnoticed.
        self._has_run |= state.has_log

    def _judge(self) -> Outcome | None:
        state, waited_s = self._state, time.monotonic() - self._since
        # On a node that is lost, a pod that is told to end never does.
        if (
            state.stage == "ended"
            or self._is_gone
            or (state.stage == "running" and state.trouble and waited_s > 2 * GRACE_S)
        ):
            return self._ending()
        if state.stage == "running":
            self._log.keep_reading()
            return None
        if state.is_hopeless:
            return Outcome(2, state.trouble)
        if self._silent_since or (state.lacks_room and self._run.on_nodes):
            self._since = time.monotonic()  # Another Job of this run may hold the node that it needs.
        trouble = state.trouble or self._look()
        # Between its tries a node says only that it backs off, and no longer why.
        if trouble and trouble != self._last_told and not ("BackOff" in trouble and "ErrImagePull" in self._last_told):
            self.say(f"waiting: {trouble}")
            self._last_told = trouble
        if waited_s > self._run.start_timeout_s:
            cause = self._last_told or f"its pod is {state.stage if self._pod else 'not made'}."
            if self._pod and state.stage == "unscheduled" and not self._last_told:
                cause += f" No scheduler named {self._pod['spec']['schedulerName']} took it up: check --scheduler-name."
            return Outcome(2, f"it did not start within --start-timeout: {cause}")
        return None

    def _look(self) -> str | None:
        """A quota that refuses the pod, or a volume that does not mount, shows in events alone."""
        if time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return None
        self._looked_at = time.monotonic()
        if self._pod is None:
            try:
                conditions = self._cluster.job(self._job_name)["status"].get("conditions") or ()
            except NoAnswer as error:
                if error.status == 404:
                    raise CannotStart("the Job was deleted from outside.") from None
                return None
            if any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions):
                self._is_gone = self._changes.empty()
        warning = self._cluster.last_warning((self._pod or self._job)["metadata"]["uid"])
        return warning and f"{warning}."

    def _ending(self) -> Outcome:
        state = self._state
        if self._has_run:
            self._log_holds_more = self.finish_reading(self._log, state.exit_code if state.has_log else None)
        if state.exit_code is not None and not state.trouble:
            return self.explain_exit(state.exit_code, self._log)
        # Not its exit code: told to end, a run may leave with any.
        return Outcome(None if self._has_run else 2, state.trouble or "its pod is gone, and its log with it.")

    def _stop(self) -> Outcome:
        if not self._run.creates:
            return Outcome(None, f"it runs on. {self._how_to_follow()}")
        if self._state.stage == "ended" and self._state.has_log:
            self._log.finish()
        elif self._state.has_log:
            self._log.read_again()
            self._log.ends_within(1)  # Connected before its pod can go.
        if left := self._delete():
            return Outcome(None, left)
        # The node now signals the run, which saves its cases to the log.
        deadline = time.monotonic() + GRACE_S
        while not (self.inbox.has_last or self._log.ends_within(0.2) or time.monotonic() > deadline):
            pass
        if self._log.failure and not self.inbox.has_last:
            return Outcome(None, f"it was stopped, and cases that had not come home are lost ({self._log.failure}).")
        return Outcome(None, "it was stopped.")

    def _delete(self) -> str | None:
        """What to tell the user, if it cannot."""
        for pause_s in (0, _RETRY_S, 2 * _RETRY_S):
            time.sleep(pause_s)
            try:
                self._cluster.delete_job(self._job_name, self._job["metadata"]["uid"])
                return None
            except NoAnswer as error:
                if error.status in (404, 409):
                    return None
                why = str(error)
        return f"Its Job is left ({why}). Remove it with `kubectl {self._cluster.flags} delete job {self._job_name}`."

    def _how_to_follow(self) -> str:
        run_id = self._job["metadata"]["labels"][RUN_LABEL]
        place = f"{self._cluster.flags} --results {shlex.quote(str(self._run.folder))}"
        return f"`genbench kube follow {run_id} {place}` fetches its report."
