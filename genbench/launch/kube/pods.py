"""What a pod's status means for its run."""

import re
from dataclasses import dataclass
from typing import Literal

from genbench.launch.kube.jobs import CONTAINER, Manifest

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "SignatureValidationFailed")
_BAD_IMAGE_REASONS = ("InvalidImageName", "ErrImageNeverPull")
# Any other failure of a pull may pass, and the node tries again.
_REFUSED_PULL = re.compile(
    r"not ?found|manifest unknown|denied|unauthorized|forbidden|no basic auth|no match for platform", re.IGNORECASE
)
_IMAGE_REMEDY = "Push the image where the nodes can reach it, and name it with --image and --image-pull-secret."
_NO_ROOM = re.compile(r"anti-affinity|Insufficient (cpu|memory|ephemeral-storage)")


@dataclass(frozen=True)
class PodState:
    stage: Literal["unscheduled", "starting", "running", "ended"]
    # What keeps it from starting, or what ended it from outside.
    trouble: str | None = None
    is_hopeless: bool = False
    lacks_room: bool = False
    exit_code: int | None = None
    has_log: bool = False


def state_of(pod: Manifest) -> PodState:
    status = pod.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    states = {each["name"]: each.get("state") for each in status.get("containerStatuses") or ()}
    container = states.get(CONTAINER) or {}
    disruption, ended = _disruption(pod, conditions), container.get("terminated")
    if ended or status.get("phase") in ("Succeeded", "Failed"):
        code = ended["exitCode"] if ended else 0 if status["phase"] == "Succeeded" else None
        trouble = None if code == 0 else disruption or _why_it_ended(ended or {}, status)
        # With no status, the node refused the pod, or lost the container.
        has_log = code == 0 or bool(ended and ended.get("reason") != "ContainerStatusUnknown")
        return PodState("ended", trouble, exit_code=code, has_log=has_log)
    if "running" in container or (status.get("phase") == "Running" and not container):
        return PodState("running", disruption, has_log=True)
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        words = _words(scheduled)
        remedy = "Check the nodes against --instance-type, --node-selector, --tolerate, --cpus and --memory."
        if "Insufficient ephemeral-storage" in words:
            remedy += " Give the nodes a larger disk, or the models a --cache-claim; --disk sets what the Job asks for."
        trouble = f"the pod cannot be scheduled ({words}). {remedy}"
        return PodState("unscheduled", disruption or trouble, bool(disruption), bool(_NO_ROOM.search(words)))
    stage: Literal["starting", "unscheduled"] = "starting" if pod["spec"].get("nodeName") else "unscheduled"
    if disruption:
        return PodState(stage, disruption, is_hopeless=True)
    return PodState(stage, *_why_it_waits(container.get("waiting", {})))


def image_of(pod: Manifest) -> str | None:
    """The digest that the node runs."""
    statuses = pod.get("status", {}).get("containerStatuses") or ()
    return next((each.get("imageID") for each in statuses if each["name"] == CONTAINER), None)


def _disruption(pod: Manifest, conditions: dict[str, Manifest]) -> str | None:
    status, target = pod.get("status", {}), conditions.get("DisruptionTarget", {})
    if status.get("reason") == "Evicted":
        remedy = " Give it more --disk, or a --cache-claim." if "storage" in status.get("message", "") else ""
        return f"the pod was evicted ({_words(status)}).{remedy}"
    if target.get("status") == "True":
        return f"the pod was evicted ({_words(target)})."
    return "the pod was deleted from outside." if pod["metadata"].get("deletionTimestamp") else None


def _why_it_ended(ended: Manifest, status: Manifest) -> str | None:
    # After a worker alone was killed, a runtime still calls it OOMKilled, whatever the exit code.
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == 137:
        return "the pod was killed at its memory limit (OOMKilled). Raise --memory, or leave out the largest cases."
    if status.get("reason"):
        return f"the node ended the pod ({_words(status)})."
    return f"the container failed ({_words(ended)})." if ended.get("message") else None


def _why_it_waits(waiting: Manifest) -> tuple[str | None, bool]:
    """The trouble, and whether it is hopeless."""
    reason = waiting.get("reason")
    if reason in _PULL_REASONS + _BAD_IMAGE_REASONS:
        hopeless = reason in _BAD_IMAGE_REASONS or bool(_REFUSED_PULL.search(waiting.get("message", "")))
        return f"the image cannot be pulled ({_words(waiting)}). {_IMAGE_REMEDY}", hopeless
    if reason == "CreateContainerConfigError":
        # The node also says this when its own cache of Secrets is slow.
        hopeless = bool(re.search(r"not found|couldn't find key", waiting.get("message", "")))
        return f"the container cannot be set up ({_words(waiting)}). Check --hf-secret.", hopeless
    if reason in (None, "ContainerCreating", "PodInitializing"):
        return None, False
    return f"the container cannot start ({_words(waiting)}).", False


def _words(source: Manifest) -> str:
    return ": ".join(" ".join(source[key].split()).rstrip(".") for key in ("reason", "message") if source.get(key))
