"""Suites, built in or the user's own, and the plan that each makes under the flags."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from genbench.plan import values
from genbench.plan.files import BUILTIN, locate
from genbench.plan.options import Values, workload_of
from genbench.plan.suite_file import Layer, SuiteFile, read_suite
from genbench.plan.sweep import Sweep, check_flags, layered, plan_sweeps
from genbench.spec.errors import BadInput
from genbench.spec.flags import flags_as_keys
from genbench.spec.plan import TARGET_NAMES, Plan, TargetName


@dataclass(frozen=True)
class Suite:
    name: str
    file: SuiteFile

    @property
    def description(self) -> str:
        return self.file.description

    def plan(self, flags: Values) -> Plan:
        """It holds every target's cases, so that it is the same on every machine."""
        check_flags(flags, self.file.workloads)
        sweeps = (sweep for run in self.file.runs for sweep in self._sweeps(run, flags))
        written = {key for layer in (self.file.defaults, *self.file.runs) for key in layer.values}
        with flags_as_keys(written - flags.keys()):
            plan = plan_sweeps(self.name, sweeps, self.file.columns)
        if "price_per_hour" not in flags:
            self._price_each_target(plan)
        return plan

    def _sweeps(self, run: Layer, flags: Values) -> Iterator[Sweep]:
        """One for each group of targets that run it alike."""
        defaults = self.file.defaults
        workload = workload_of(defaults.values | run.values)
        common = layered(workload, defaults.values, run.values, flags)
        # The common one leads, so that the order of its cases is the one that was written.
        groups: list[tuple[Values, list[TargetName]]] = [(common, [])]
        for target in TARGET_NAMES:
            own = {name: value for name, value in defaults.on(target).items() if name not in run.values}
            own |= self.file.top.on(target) | run.on(target)
            own = {name: value for name, value in own.items() if name not in flags and name != "price_per_hour"}
            varied = layered(workload, common | own) if own else common
            if alike := next((group for group in groups if group[0] == varied), None):
                alike[1].append(target)
            else:
                groups.append((varied, [target]))
        return (Sweep(each, frozenset(targets), run.place) for each, targets in groups if targets)

    def _price_each_target(self, plan: Plan) -> None:
        """A report then tells a suite's price from a flag's."""
        settings, defaults = plan.settings, self.file.defaults
        prices = {
            name: (defaults.values | defaults.on(name) | self.file.top.on(name)).get("price_per_hour")
            for name in TARGET_NAMES
        }
        settings.target_prices = {name: price for name, price in prices.items() if price}
        if set(prices.values()) != {settings.price_per_hour}:
            settings.price_per_hour = None


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN.glob("*.yaml"))


def load_suite(name_or_file: str) -> Suite:
    if name_or_file.lower() in builtin_names():
        file = read_suite(BUILTIN / f"{name_or_file.lower()}.yaml")
        # Only a flag can spoil it, so a refusal names no line of it.
        return Suite(name_or_file.lower(), replace(file, runs=[replace(run, place="") for run in file.runs]))
    path = locate(values.valid_unicode(name_or_file), Path())
    if not path.suffix and not os.access(path, os.F_OK):
        raise BadInput(
            f"{name_or_file!r} is neither a file nor a built-in suite. " + values.nearest(name_or_file, builtin_names())
        )
    return Suite(path.stem, read_suite(path))
