"""Operator tables, from the events of a Chrome trace. torch's own table cannot be split by phase."""

import csv
import io
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from genbench.profiling.trace import Event
from genbench.report.schema import Operator, OperatorTable
from genbench.spec.base import grouped

OUTSIDE = "(outside any operator)"
_ON_THE_HOST, _ON_THE_DEVICE = ("cpu_op", "user_annotation"), ("kernel", "gpu_memcpy", "gpu_memset")
# A kernel has that of the operator that launched it.
_LINK = "External id"
# Inductor's own C++ kernels are no operators, so their time is left with the call of their graph.
_COMPILED_GRAPH = re.compile(r"## Call CompiledFxGraph (\w{1,8})\w* ##")
# Any other phase has a table to itself.
_TABLE_OF = dict.fromkeys(("data", "forward", "backward", "optimizer"), "whole step")


@dataclass
class _Sum:
    calls: int = 0
    host_us: float = 0
    device_us: float = 0


def tables(events: list[Event], phase_names: Collection[str]) -> list[OperatorTable]:
    spans = sorted((each for each in events if each.get("ph") == "X"), key=lambda each: (each["ts"], -each["dur"]))
    host = [each for each in spans if each.get("cat") in _ON_THE_HOST]
    kernels = [each for each in spans if each.get("cat") in _ON_THE_DEVICE]

    def is_phase(event: Event) -> bool:
        return event["cat"] == "user_annotation" and event["name"] in phase_names

    phases = list(filter(is_phase, host))
    starts = [phase["ts"] for phase in phases]
    sums: dict[str, dict[str, _Sum]] = {_table_of(phase): defaultdict(_Sum) for phase in phases}

    def row(event: Event) -> _Sum:
        phase = phases[max(0, bisect_right(starts, event["ts"]) - 1)]
        name = OUTSIDE if is_phase(event) else _COMPILED_GRAPH.sub(r"(within compiled graph \1)", event["name"])
        return sums[_table_of(phase)][name]

    for event, own_us in _own_times(host):
        row(event).calls += 1
        row(event).host_us += own_us
    launchers = {link: each for each in host if (link := each.get("args", {}).get(_LINK)) and not is_phase(each)}
    for kernel in kernels:
        # No operator launches the kernels of a replayed CUDA graph, so they stand under their own names.
        launcher = launchers.get(kernel.get("args", {}).get(_LINK))
        row(launcher or kernel).device_us += kernel["dur"]
        row(launcher or kernel).calls += launcher is None
    return [_table(own, sums[_table_of(own[0])], bool(kernels)) for own in grouped(phases, _table_of)]


def as_csv(tables: list[OperatorTable]) -> str:
    text = io.StringIO()
    rows = ([table.name, *each.model_dump().values()] for table in tables for each in table.operators)
    csv.writer(text, lineterminator="\n").writerows([["table", *Operator.model_fields], *rows])
    return text.getvalue()


def _table_of(phase: Event) -> str:
    return _TABLE_OF.get(phase["name"]) or str(phase["name"])


def _own_times(events: list[Event]) -> Iterator[tuple[Event, float]]:
    """Each event's time, less that of the events directly within it. They come in the order of their starts."""
    for thread in grouped(events, lambda each: (each["pid"], each["tid"])):
        own, stack = [each["dur"] for each in thread], list[int]()
        for at, event in enumerate(thread):
            # By its middle, since rounding may put the start of one before the end of the last.
            while stack and thread[stack[-1]]["ts"] + thread[stack[-1]]["dur"] < event["ts"] + event["dur"] / 2:
                stack.pop()
            if stack:
                own[stack[-1]] -= event["dur"]
            stack.append(at)
        yield from zip(thread, (max(0, each) for each in own), strict=True)


def _table(phases: list[Event], sums: dict[str, _Sum], on_device: bool) -> OperatorTable:
    def cost(each: _Sum) -> float:
        return each.device_us if on_device else each.host_us

    total = sum(map(cost, sums.values())) or 1
    spent: dict[str, float] = defaultdict(float)
    for phase in phases:
        spent[phase["name"]] += phase["dur"]
    operators = [
        Operator(
            name=name,
            calls=each.calls,
            host_s=_seconds(each.host_us),
            device_s=_seconds(each.device_us) if on_device else None,
            share=round(cost(each) / total, 6),
        )
        for name, each in sorted(sums.items(), key=lambda item: (-cost(item[1]), -item[1].host_us))
    ]
    phases_s = {name: _seconds(each) for name, each in spent.items()}
    return OperatorTable(name=_table_of(phases[0]), phases_s=phases_s, operators=operators)


def _seconds(microseconds: float) -> float:
    return round(microseconds / 1e6, 9)
