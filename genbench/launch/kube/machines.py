"""The machines that `genbench kube` asks for, from its options."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from genbench.plan import values
from genbench.spec.errors import BadInput
from genbench.spec.instances import INSTANCES
from genbench.spec.plan import TARGET_NAMES
from genbench.spec.prices import AWS_INSTANCES

Value = TypeVar("Value")

# A target's device plugin names both its resource and its nodes' taint.
DEVICE_RESOURCES = {"cuda": "nvidia.com/gpu", "neuron": "aws.amazon.com/neuron"}
_read_target = values.one_of(TARGET_NAMES)
_LABEL_VALUE = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"(?:[a-z0-9.-]{{1,253}}/)?{_LABEL_VALUE}"
# AWS's families in which an xlarge has 4 vCPUs, and memory goes with the vCPUs.
_REGULAR_TYPE = re.compile(r"([cmr][678][iag]|g4dn|g5|g6e?)\.([1-9][0-9]?)?xlarge")
_GIB_PER_VCPU = {"c": 2, "m": 4, "r": 8, "g": 4, "g6e": 8}
_SMALLEST_WITH_A_DEVICE = (4, 16)
_MIB = {"m": 1, "g": 2**10, "t": 2**20}


@dataclass
class Machine:
    name: str
    target: str
    instance_type: str | None
    cpus: str
    memory_mib: int
    devices: int
    image: str
    node_selector: dict[str, str] = field(default_factory=dict)
    # --disk's is a limit too. An estimate is none, since passing it would cost the run.
    disk_mib: int | None = None
    disk_is_estimate: bool = False
    runtime_class: str | None = None
    scheduler: str | None = None
    cache_claim: str | None = None
    price_per_hour: float | None = None


@dataclass(frozen=True)
class Wishes:
    """Each text of those after the first two is VALUE, for every machine, or MACHINE=VALUE."""

    targets: Sequence[str] = ()
    instance_types: Sequence[str] = ()
    images: Sequence[str] = ()
    cpus: Sequence[str] = ()
    memory: Sequence[str] = ()
    disk: Sequence[str] = ()
    devices: Sequence[str] = ()
    cache_claims: Sequence[str] = ()
    runtime_classes: Sequence[str] = ()
    schedulers: Sequence[str] = ()
    prices: Sequence[str] = ()
    # With a colon after the machine, since these hold an equals sign.
    node_selectors: Sequence[str] = ()


def choose_machines(wishes: Wishes, warn: Callable[[str], None]) -> list[Machine]:
    machines = _machines(_listed(wishes.targets), _listed(wishes.instance_types))
    for machine, image in _each("--image", wishes.images, machines, _image):
        machine.image = _with_tag(image, machine.target)
    for machine, cpus in _each("--cpus", wishes.cpus, machines, _cpus):
        machine.cpus = cpus
    for machine, memory in _each("--memory", wishes.memory, machines, _memory_mib):
        machine.memory_mib = memory
    for machine, devices in _each("--devices", wishes.devices, machines, values.whole_number):
        machine.devices = devices if machine.target in DEVICE_RESOURCES else 0
    for machine, claim in _each("--cache-claim", wishes.cache_claims, machines, object_name):
        machine.cache_claim = claim
    for machine, name in _each("--runtime-class", wishes.runtime_classes, machines, object_name):
        machine.runtime_class = name
    for machine, name in _each("--scheduler-name", wishes.schedulers, machines, object_name):
        machine.scheduler = name
    for machine, (key, value) in _each("--node-selector", wishes.node_selectors, machines, _selector, ":"):
        machine.node_selector[key] = value
    for machine, price in _each("--price-per-hour", wishes.prices, machines, values.dollars):
        machine.price_per_hour = price
    for text in wishes.prices:
        if len(priced := _each("--price-per-hour", [text], machines, values.dollars)) > 1:
            raise BadInput(f"--price-per-hour is one machine's. Say which, as in {priced[0][0].name}=1.20.")
    for machine, disk in _each("--disk", wishes.disk, machines, _memory_mib):
        machine.disk_mib = disk
    sized = [machine.name for machine, _ in _each("--cpus", wishes.cpus, machines, _cpus)]
    for machine in machines:
        if machine.instance_type and not _size_of(machine.instance_type) and machine.name not in sized:
            warn(
                f"genbench does not know the size of {machine.instance_type}, so it asks for {machine.cpus} CPUs, "
                f"which may be a small part of it. Set --cpus {machine.name}=N and --memory {machine.name}=SIZE."
            )
    if wishes.devices and not any(machine.devices for machine in machines):
        raise BadInput("--devices has no use on a CPU. Drop it.")
    return machines


def object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise BadInput(f"{text!r} is no Kubernetes name. Use lower-case letters, digits and hyphens.")
    return text


def label_key(text: str) -> str:
    if not re.fullmatch(_LABEL_KEY, text, re.ASCII):
        raise BadInput(f"{text!r} is not the key of a label or a taint. Give one such as example.com/pool.")
    return text


def _listed(texts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(item.strip() for text in texts for item in text.split(",")))


def _machines(target_texts: list[str], type_texts: list[str]) -> list[Machine]:
    targets = list(dict.fromkeys(values.for_flag("--target", text, _read_target) for text in target_texts))
    typed = list(dict.fromkeys(_typed(text, targets) for text in type_texts))
    wanted = [*typed, *((target, None) for target in targets if all(target != each for each, _ in typed))]
    if not wanted:
        raise BadInput("no machine was named. Add --target cuda,neuron,cpu, or --instance-type g5.xlarge,inf2.xlarge.")
    # The first report is the comparison's baseline.
    wanted.sort(key=lambda each: targets.index(each[0]) if each[0] in targets else len(targets))
    types = [instance_type for _, instance_type in typed]
    return [_sized(t, kind, f"{t}-{kind}" if types.count(kind or "") > 1 else kind or t) for t, kind in wanted]


def _typed(text: str, targets: list[str]) -> tuple[str, str]:
    named, _, instance_type = text.rpartition("=")
    if not re.fullmatch(_LABEL_VALUE, instance_type, re.ASCII):
        raise BadInput(f"--instance-type: {text!r} is not one. Write it as its nodes' label has it: g5.xlarge.")
    # Other clouds' names have capitals.
    own = _target_of(instance_type.lower())
    instance_type = instance_type.lower() if own else instance_type
    if named:
        target = values.for_flag("--instance-type", named, _read_target)
        if target != "cpu" and own not in (None, target):
            raise BadInput(f"--instance-type: {instance_type} has no {target} device. Write {own}={instance_type}.")
        return target, instance_type
    if own and (own in targets or not targets):
        return own, instance_type
    if not own and len(targets) == 1:
        return targets[0], instance_type
    why = f"is a {own} machine, which --target leaves out" if own else "is not a type that genbench knows"
    raise BadInput(f"--instance-type: {instance_type} {why}. Name its target, as in {own or 'cuda'}={instance_type}.")


def _target_of(instance_type: str) -> str | None:
    family = instance_type.partition(".")[0]
    for name, instance in AWS_INSTANCES.items():
        if name.startswith(f"{family}."):
            return "cuda" if instance.gpus else "neuron" if instance.neuron_cores else "cpu"
    return "cpu" if _REGULAR_TYPE.fullmatch(instance_type) else None


def _size_of(instance_type: str) -> tuple[int, int] | None:
    """vCPUs and GiB."""
    if instance := AWS_INSTANCES.get(instance_type):
        return instance.vcpus, instance.memory_gib
    if match := _REGULAR_TYPE.fullmatch(instance_type):
        vcpus = 4 * int(match[2] or 1)
        return vcpus, vcpus * _GIB_PER_VCPU.get(match[1], _GIB_PER_VCPU[match[1][0]])
    return None


def _sized(target: str, instance_type: str | None, name: str) -> Machine:
    """All of the node but what its own pods need."""
    vcpus, memory_gib = _size_of(instance_type or "") or _SMALLEST_WITH_A_DEVICE
    # A run uses one GPU, or as many Neuron cores as suit the model.
    _, chips = INSTANCES.get(instance_type or "", (None, 1))
    devices = {"cuda": 1, "neuron": chips}.get(target, 0)
    return Machine(
        name, target, instance_type, str(vcpus - 1), memory_gib * 2**10 * 3 // 4, devices, f"genbench:{target}"
    )


def _each(
    flag: str, texts: Sequence[str], machines: list[Machine], parse: Callable[[str], Value], separator: str = "="
) -> list[tuple[Machine, Value]]:
    """Those for all come first, then a target's, then one machine's, so that the narrowest wins."""
    found: list[tuple[int, Machine, Value]] = []
    for text in texts:
        scope, _, rest = text.strip().rpartition(separator)
        value, scope = values.for_flag(flag, rest, parse), scope.lower()
        chosen = [each for each in machines if scope in ("", each.target, each.name.lower())]
        if not chosen:
            known = dict.fromkeys(name for each in machines for name in (each.name, each.target))
            raise BadInput(f"{flag}: {scope!r} is none of the machines. {values.nearest(scope, known)}")
        found += [(("", each.target, scope).index(scope), each, value) for each in chosen]
    return [(machine, value) for _, machine, value in sorted(found, key=lambda each: each[0])]


def _image(text: str) -> str:
    if not re.fullmatch(r"[\w][\w./:@-]*", text.replace("{target}", "cpu"), re.ASCII):
        raise BadInput(f"{text!r} is no image's name. Give one such as registry.example.com/genbench.")
    return text


def _with_tag(image: str, target: str) -> str:
    has_tag = ":" in image.rpartition("/")[2]
    return image.replace("{target}", target) if has_tag or "{target}" in image else f"{image}:{target}"


def _cpus(text: str) -> str:
    if re.fullmatch(r"[1-9][0-9]{0,7}m", text):
        return text
    return f"{values.amount(text):.3f}".rstrip("0").rstrip(".")


def _memory_mib(text: str) -> int:
    """Units are binary, as for Docker: to Kubernetes, 512m would be half a byte."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([mgt])i?b?", text.lower())
    if not match or (size := round(float(match[1]) * _MIB[match[2]])) < 2:
        raise BadInput(f"cannot read {text!r}. Give a size such as 16Gi or 512Mi.")
    return size


def _selector(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(f"(?:{_LABEL_VALUE})?", value, re.ASCII):
        raise BadInput(f"cannot read {text!r}. Write KEY=VALUE, or MACHINE:KEY=VALUE.")
    return label_key(key), value
