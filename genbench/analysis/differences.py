"""What differs between reports: in their machines, their ways of measuring, and their work."""

from collections.abc import Sequence

from genbench.analysis.layout import short_digest
from genbench.analysis.results import Difference
from genbench.report.schema import Environment, Report
from genbench.spec.base import format_bytes

Facts = dict[str, str | None]


def machine_facts(environment: Environment) -> Facts:
    """All that could change a measurement. Sizes are rounded, since a kernel's count varies from boot to boot."""
    host, devices = environment.host, environment.devices
    details = dict.fromkeys(name for device in devices for name in device.details)
    facts: dict[str, object] = {
        "target": environment.target,
        "device": ", ".join(dict.fromkeys(device.name for device in devices)),
        "devices": len(devices),
        "device memory": _rounded(sum(device.memory_bytes for device in devices)),
        **{f"device {name}": ", ".join(str(device.details.get(name)) for device in devices) for name in details},
        "instance type": environment.instance_type,
        "host CPU": f"{host.cpu} ({host.architecture})",
        "usable cores": host.allowed_cores,
        "usable CPUs": host.allowed_cpus,
        "CPU limit": host.cpu_limit,
        "host memory": _rounded(host.memory_bytes),
        "memory limit": host.memory_limit_bytes and format_bytes(host.memory_limit_bytes),
        "system": host.system,
        **environment.versions,
        "image": environment.image,
        "git revision": environment.git_revision,
    }
    return {name: None if value is None else str(value) for name, value in facts.items()}


def between(facts: Sequence[Facts]) -> list[Difference]:
    names = dict.fromkeys(name for each in facts for name in each)
    columns = ((name, [each.get(name) for each in facts]) for name in names)
    return [Difference(field=name, values=values) for name, values in columns if len(set(values)) > 1]


def differences(reports: Sequence[Report]) -> list[Difference]:
    facts = [machine_facts(report.environment) | _run_facts(report) for report in reports]
    # A detail that only one kind of device has would fill the table, and say no more than the device's name.
    mixed = len({report.environment.target for report in reports}) > 1
    return [each for each in between(facts) if not (mixed and each.field.startswith("device ") and None in each.values)]


def differing_work(reports: Sequence[Report]) -> str:
    """The fields that keep these reports' cases apart, with each report's values."""
    found = []
    for field in dict.fromkeys(name for report in reports for case in report.cases for name in vars(case.work)):
        values = [
            {getattr(case.work, field) for case in report.cases if field in vars(case.work)} for report in reports
        ]
        if any(each != values[0] for each in values):
            found.append((field, values))
    if not found:
        return "They have no case whose work is known, or combine the same sizes in other ways"
    found = found[:1] if found[0][0] == "workload" and not set.intersection(*found[0][1]) else found
    # The prompts follow from the model and the sizes, and are worth naming only when those agree.
    found = [each for each in found if each[0] != "input_hash" or len(found) == 1]
    names = {case.work.model: case.model.name for report in reports for case in report.cases}

    def listed(field: str, values: set[object]) -> str:
        values = {value or "off" for value in values} if field == "grad_clip" else values
        words = sorted((_short(value, names.get(str(value))) for value in values), key=lambda word: (len(word), word))
        return ", ".join(words[:4]) + (", ..." if len(words) > 4 else "") or "none"

    parts = [f"{field} ({' against '.join(listed(field, each) for each in values)})" for field, values in found]
    cause = ", which follows the prompts, --seed and --data" * (found[0][0] == "input_hash")
    return f"They differ in {'; '.join(parts)}{cause}"


def _run_facts(report: Report) -> Facts:
    settings, price = report.plan.settings, report.environment.price
    return {
        "image id": report.environment.image_id,
        "price": f"${price.usd_per_hour:g}/h" if price else None,
        "date": f"{report.started_at:%Y-%m-%d}",
        "status": report.status,
        **{name: str(getattr(settings, name)) for name in ("warmup", "iterations", "repeats")},
        "precision": f"{100 * settings.precision:g}%" if settings.precision else None,
    }


def _rounded(count: int) -> str:
    return f"{count / 1e9:.0f} GB" if count >= 10**10 else f"{count / 1e9:.1f} GB"


def _short(value: object, name: str | None) -> str:
    text = "unknown" if value is None else str(value)
    text = short_digest(text) if text.startswith("sha256:") else text
    return f"{name} {text}" if name else text
