"""The jobs that a supervisor gives a worker, and what the worker answers. All of it is plain data.

They take turns: the worker waits for a go-ahead after each event that it sends. So the supervisor draws and writes
only while the worker is still, and sleeps while it measures.
"""

from multiprocessing.connection import Connection
from typing import Any, Generic, Literal, TypeVar

from pydantic import ConfigDict

from genbench.core.base import Data
from genbench.core.case import AnyWork, Case, Compilation, Fallback, Outcome, Profile, Repeat, TokenRows, Variant
from genbench.core.plan import AnyRequest, Plan
from genbench.core.regret import Scores
from genbench.core.report import Ceiling, Environment
from genbench.models.info import CaseConfig, ModelInfo, ModelSource, ServedCase

Result = TypeVar("Result", bound=Data)
PhaseName = Literal["starting", "checking", "downloading", "loading", "compiling", "running"]

OOM_REMEDY = "Use a smaller batch, shorter work, narrower weights, or more memory."
ERROR_REMEDY = "Run it with --verbose to see the worker's output."


def send(connection: Connection, message: Data) -> None:
    """As JSON, since a pickled value of one of torch's types would import torch at the other end."""
    connection.send((type(message), message.model_dump_json()))


def receive(connection: Connection) -> Any:
    """Raises EOFError or OSError if the other end has gone."""
    kind, content = connection.recv()
    return kind.model_validate_json(content)


class Job(Data, Generic[Result]):
    """A worker answers it with any number of events, and then its `Result` or `Failed`."""


class Phase(Data):
    name: PhaseName
    detail: str = ""


# After a Fallback, the job's next engine runs.
Event = Phase | Fallback


class GoAhead(Data):
    """The supervisor's answer to an event."""


class Failed(Data):
    status: Literal["bad_input", "oom", "unsupported", "timeout", "error"]
    reason: str
    remedy: str = ""
    # A disk or the network failed, and not the job: it may well succeed later.
    host_fault: bool = False

    def describe(self) -> str:
        return f"{self.reason} {self.remedy}" if self.remedy else self.reason

    def describe_outside_a_case(self) -> str:
        """The remedy for too little memory is a smaller case, which helps no other job."""
        return self.reason if self.status == "oom" else self.describe()


# Before anything is measured.


class Detected(Data):
    environment: Environment
    dtype: str
    threads: int
    engines: list[str]
    compiler_problem: str | None


class DetectJob(Job[Detected]):
    target: str


class Ceilings(Data):
    ceilings: list[Ceiling]


class CeilingJob(Job[Ceilings]):
    target: str
    # Null where they make no difference.
    threads: int | None
    dtypes: list[str]


class Runnable(Data):
    case_config: CaseConfig
    engines: list[str]
    compiles: bool
    sharing_key: str


class Resolved(Data):
    environment: Environment
    cases: list[Case]
    # By case id, for the cases that are still pending.
    runnable: dict[str, Runnable]
    ceiling_jobs: list[CeilingJob]
    reference_target: str


class ResolveJob(Job[Resolved]):
    plan: Plan
    trust_remote_code: bool
    # Plan for this instance type, in place of the machine's own device.
    planned_instance: str | None = None


class InspectJob(Job[ModelInfo]):
    request: AnyRequest
    trust_remote_code: bool


class Elapsed(Data):
    seconds: float


class DownloadJob(Job[Elapsed]):
    source: ModelSource


class CompileJob(Job[Elapsed]):
    target: str
    case_config: CaseConfig
    scratch: str


# On a loaded model, which the worker keeps for its next job.


class CaseSetup(Data):
    target: str
    case_config: CaseConfig
    threads: int
    # The first that can run the case does.
    engines: list[str]


class Sampled(Data):
    repeat: Repeat
    outcome: Outcome


class RepeatJob(Job[Sampled]):
    case: CaseSetup
    warmup: int
    iterations: int


class ServeJob(Job[Sampled]):
    target: str
    case: ServedCase


class Probed(Data):
    compilation: Compilation | None


class ProbeJob(Job[Probed]):
    """Only find out whether the case fits in memory."""

    case: CaseSetup


class Attachments(Data):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    # By the end of its name, the content of each file to put beside the report.
    files: dict[str, bytes]


class Profiled(Attachments):
    profile: Profile


class ProfileJob(Job[Profiled]):
    case: CaseSetup


# After the measuring.


class ScoreJob(Job[Scores]):
    target: str
    work: AnyWork
    model: ModelInfo
    variant: Variant
    trust_remote_code: bool
    prompts: TokenRows
    outputs: TokenRows
    from_text: bool
    budget_s: float


class Rendered(Attachments):
    note: str


class RenderJob(Job[Rendered]):
    target: str
    case_config: CaseConfig
    wav: str | None
    with_fused: bool
