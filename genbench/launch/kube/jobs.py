"""The Job for one machine, as plain data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from genbench.launch.fleet.shipment import Shipment
from genbench.launch.hub_token import TOKEN
from genbench.launch.kube.machines import DEVICE_RESOURCES, Machine
from genbench.launch.lifecycle import GRACE_S
from genbench.launch.mounts import CACHE
from genbench.report.stream import STREAM_VARIABLE

Manifest = dict[str, Any]

CONTAINER = "genbench"
RUN_LABEL, MACHINE_LABEL, ORDER_LABEL = "genbench/run", "genbench/machine", "genbench/order"
_APP = {"app.kubernetes.io/name": "genbench"}


@dataclass(frozen=True)
class Setting:
    """What holds for every Job of a run."""

    namespace: str | None = None
    # The Secret's name, and its key.
    hub_secret: tuple[str, str] | None = None
    pull_secrets: Sequence[str] = ()
    tolerated: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def jobs_for(machines: Sequence[Machine], shipment: Shipment, setting: Setting, run_id: str) -> list[Manifest]:
    return [_job(machine, order, shipment, setting, run_id) for order, machine in enumerate(machines, 1)]


def _job(machine: Machine, order: int, shipment: Shipment, setting: Setting, run_id: str) -> Manifest:
    labels = _APP | {RUN_LABEL: run_id, MACHINE_LABEL: machine.name[:63].rstrip("-_."), ORDER_LABEL: str(order)}
    # It must fit a label, of 63 characters.
    name = f"genbench-{run_id}-{order}-{re.sub('[^a-z0-9]+', '-', machine.name.lower())}"[:63].rstrip("-")
    # An autoscaler would otherwise move the pod, to save a node.
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _present(name=name, namespace=setting.namespace, labels=labels),
        "spec": {
            # A second pod would start again from the first case, at the user's cost.
            "backoffLimit": 0,
            "template": {
                "metadata": {"labels": dict(labels), "annotations": annotations},
                "spec": _pod(machine, shipment, setting),
            },
        },
    }


def _pod(machine: Machine, shipment: Shipment, setting: Setting) -> Manifest:
    device = DEVICE_RESOURCES.get(machine.target)
    # Only the CPU image is built for Arm too.
    selector = {"kubernetes.io/os": "linux"} | ({"kubernetes.io/arch": "amd64"} if device else {})
    selector |= {"node.kubernetes.io/instance-type": machine.instance_type} if machine.instance_type else {}
    # A CPU run that names an accelerator's node must be let on it.
    taints = [device] if device else [*DEVICE_RESOURCES.values()] if machine.instance_type else []
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    tolerations += [{"key": key, "operator": "Exists"} for key in setting.tolerated]
    alone = {"labelSelector": {"matchLabels": dict(_APP)}, "topologyKey": "kubernetes.io/hostname"}
    claim = machine.cache_claim
    return _present(
        restartPolicy="Never",
        runtimeClassName=machine.runtime_class,
        schedulerName=machine.scheduler,
        terminationGracePeriodSeconds=GRACE_S,
        automountServiceAccountToken=False,
        # A Service named genbench would set variables of ours.
        enableServiceLinks=False,
        nodeSelector=selector | machine.node_selector,
        tolerations=tolerations,
        # Two runs on one node would slow each other.
        affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [alone]}},
        imagePullSecrets=[{"name": name} for name in setting.pull_secrets],
        containers=[_container(machine, shipment, setting)],
        volumes=[
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": _quantity(machine.memory_mib // 2)}},
            {"name": "cache"} | ({"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}),
        ],
    )


def _container(machine: Machine, shipment: Shipment, setting: Setting) -> Manifest:
    resources = {"cpu": machine.cpus, "memory": _quantity(machine.memory_mib)}
    resources |= {DEVICE_RESOURCES[machine.target]: str(machine.devices)} if machine.devices else {}
    disk = {"ephemeral-storage": _quantity(machine.disk_mib)} if machine.disk_mib else {}
    arguments = [*shipment.arguments, "--target", machine.target]
    arguments += ["--price-per-hour", f"{machine.price_per_hour:.10g}"] if machine.price_per_hour else []
    label = machine.name if machine.name.startswith(machine.target) else f"{machine.target}-{machine.name}"
    variables = {**setting.variables, STREAM_VARIABLE: label, **shipment.variables}
    environment: list[Manifest] = [{"name": name, "value": _literal(value)} for name, value in variables.items()]
    if setting.hub_secret:
        name, key = setting.hub_secret
        environment.insert(0, {"name": TOKEN, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}})
    return {
        "name": CONTAINER,
        "image": machine.image,
        # A node may hold an older image under the same tag. A name with no registry can only be the node's own.
        "imagePullPolicy": "Always" if re.fullmatch(r"(?!localhost/)[^@]+/[^@]+", machine.image) else "IfNotPresent",
        "args": [_literal(word) for word in arguments],
        # Equal, so that the pod is the last that its node evicts.
        "resources": {"requests": resources | disk, "limits": resources | ({} if machine.disk_is_estimate else disk)},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "cache", "mountPath": CACHE}],
        "env": environment,
    }


def _present(**fields: object) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, [])}


def _quantity(mib: int) -> str:
    return f"{mib}Mi" if mib % 2**10 else f"{mib // 2**10}Gi"


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")
