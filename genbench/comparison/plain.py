"""The answer in a buyer's words, for the terminal and the page alike."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from genbench.comparison.pairs import shortfalls
from genbench.comparison.results import (
    Change,
    Comparison,
    Contender,
    Entry,
    Fleet,
    Quantizing,
    Ratio,
    Recommendation,
    Side,
    Tradeoff,
    describe_time,
)
from genbench.core.base import grouped
from genbench.core.case import Variant, Work
from genbench.core.format import format_bytes, format_figure, listed, plural
from genbench.core.statistics import Measured
from genbench.models.stored_format import is_label
from genbench.report.labels import variant_label
from genbench.workloads import spec_of

Cells = dict[str, str]

QUALITY_NOTE = (
    "Quality lost is how far the quantized model's wording strays from the original model's: how much less likely the "
    "original finds each token than its own first choice. It is not a share of wrong answers."
)
_ENGINES = {
    "auto": "the default engine",
    "generate": "the standard engine",
    "eager": "the plain engine",
    "compiled": "the tuned engine",
    "neuron": "the Neuron engine",
    "vllm": "vLLM",
    "transformers": "the baseline server",
}
_WEIGHTS = {
    "auto": "default",
    "float32": "32-bit",
    "bfloat16": "16-bit",
    "float16": "16-bit",
    "int8": "8-bit",
    "int4": "4-bit",
    "fp8": "8-bit float",
    "bnb-int8": "8-bit bitsandbytes",
    "bnb-nf4": "4-bit NF4",
    "bnb-fp4": "4-bit FP4",
}
_RESOURCES = {"bytes_per_s": "memory bandwidth", "flops_per_s": "arithmetic"}
_BEST = {
    "cost": "the cheapest",
    "month": "the cheapest",
    "speed": "the fastest",
    "machines": "the one that takes fewest",
}
# Under a row of the answer. The rest are with each size's own table.
_MOST_REMARKS = 4
_OPENINGS = re.compile(r"^(at|below|choose|for|from|it|no|nothing|to|up|within|without)(?= )")


class Line(NamedTuple):
    """A row of the answer: the sizes of one model that have the same choice. Its cells are of the first."""

    answers: list[Recommendation]
    cells: Cells
    changes: list[str]
    caveats: list[str]


def plain_variant(variant: Variant, differing: Sequence[str] = ()) -> str:
    """`differing` are the fields that it takes to tell it from its like."""
    if variant.dtype is None:
        return "an endpoint"
    weights = (variant.quantization if variant.is_quantized else variant.dtype) or "?"
    is_unpacked = variant.quantization_scheme == "unpacked"
    held = f"{_WEIGHTS.get(weights, weights)} weights" + (f" unpacked to {variant.dtype}" if is_unpacked else "")
    parts = [f"{held} on {_ENGINES.get(variant.engine, variant.engine)}"]
    optional = {
        "dtype": f"in {variant.dtype}",
        "quantization_scheme": not is_unpacked and variant.quantization_scheme,
        "threads": plural(variant.threads or 0, "thread"),
        "sequence_length": variant.sequence_length and f"for {variant.sequence_length:,} tokens",
    }
    parts += [str(words) for name, words in optional.items() if name in differing and words]
    parts += [plural(variant.cores, "core")] if variant.cores else []
    parts += [f"split {variant.tensor_parallel} ways"] if variant.tensor_parallel > 1 else []
    return ", ".join(parts + ([shlex.join(variant.server_args)] if variant.server_args else []))


def format_demand(rate: float) -> str:
    return f"{rate:,.10g} request{'' if rate == 1 else 's'} a second"


def format_dollars(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 10 else f"${format_figure(amount)}"


def flags_of(variant: Variant, work: Work) -> str:
    """What asks for it again."""
    if variant.dtype is None:
        return ""
    values = {
        spec_of(work).engine_option: variant.engine,
        "dtype": variant.dtype,
        "quantize": variant.quantization if variant.is_quantized and not is_label(str(variant.quantization)) else None,
        "threads": variant.threads,
        "tensor-parallel": variant.tensor_parallel if variant.tensor_parallel > 1 else None,
        "cores": variant.cores,
        "sequence-length": variant.sequence_length,
        "batch-size": work.batch_size,
    }
    words = [word for name, value in values.items() if value for word in (f"--{name}", str(value))]
    return shlex.join(words + ([f"--server-arg={shlex.join(variant.server_args)}"] if variant.server_args else []))


class Plain:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._entries = {(each.report, each.case): each for own in comparison.rankings for each in own.entries}

    def entry(self, side: Side) -> Entry:
        return self._entries[side.report, side.case]

    @cached_property
    def _variants(self) -> dict[str, str]:
        """By their technical labels. Two of one report never read the same."""
        sides = (*self._entries.values(), *self.comparison.unranked)
        variants = {(side.report, variant_label(side.variant)): side.variant for side in sides}
        differing: dict[str, set[str]] = {}
        for alike in grouped(variants.items(), lambda item: (item[0][0], plain_variant(item[1]))):
            first, *others = (variant for _, variant in alike)
            fields = {name for other in others for name, value in other if getattr(first, name) != value}
            differing.setdefault(plain_variant(first), set()).update(fields)
        return {
            label: plain_variant(variant, list(differing[plain_variant(variant)]))
            for (_, label), variant in variants.items()
        }

    @cached_property
    def _labels(self) -> re.Pattern[str]:
        # An endpoint's label is one common word.
        labels = sorted((label for label in self._variants if " " in label), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, labels)) or "(?!)")

    def variant(self, variant: Variant) -> str:
        return self._variants.get(variant_label(variant)) or plain_variant(variant)

    def reworded(self, text: str) -> str:
        """A note from the comparison, whose labels are the technical ones."""
        return self._labels.sub(lambda match: self._variants[match[0]], text)

    def name(self, answer: Recommendation, contender: Contender) -> str:
        if answer.among == "variants" and contender.case:
            return self.variant(contender.case.variant)
        return self.reworded(contender.name) if answer.among == "variants" else contender.name

    def configuration(self, contender: Contender) -> str:
        if not (contender.case and contender.work):
            return "-"
        parts = [self.variant(contender.case.variant)]
        if not contender.fleet:
            parts.append(f"at {spec_of(contender.work).load_of(contender.work).words}")
        elif (copies := contender.fleet.copies or 1) > 1:
            parts.append(f"{copies} copies on each")
        return ", ".join(parts)

    def figure(self, answer: Recommendation, contender: Contender) -> str:
        """What it is ranked by."""
        if contender.fleet:
            return _fleet_figure(contender.fleet)
        assert contender.case and contender.value
        spec, billed = spec_of(answer.work), self.entry(contender.case).billed
        if answer.basis == "speed":
            return f"{format_figure(contender.value)} {spec.rate.label}"
        return f"${format_figure(contender.value)} {spec.cost.label}" + (f", on {billed}" if billed else "")

    def certainty(self, answer: Recommendation) -> str:
        choice, second, margin = answer.choice, answer.runner_up, answer.over_runner_up
        if not choice:
            return "-"
        if answer.doubts and not answer.challenger:
            return f"Not sure: {self.reworded(answer.doubts[0])}"
        if not second:
            return "No other qualifies" if answer.contenders[1:] else "Nothing to compare it with"
        challenger, is_cost = answer.challenger, answer.basis == "cost"
        if margin and not challenger:
            return f"Sure: {_margin(margin, is_cost=is_cost)}"
        if margin and margin.verdict != "better":
            return f"Not sure: {_margin(margin, is_cost=is_cost)}"
        if not challenger:
            return "Sure: ahead even at the worst end of its measured range"
        if choice.value == second.value:
            return "A tie"
        return f"Not sure: {self.name(answer, challenger)} could beat it"

    def change(self, answer: Recommendation, change: Change) -> str:
        name = self.name(answer, change.choice)
        if change.cause == "load":
            return f"{change.when}, {name} is faster" if answer.unpriced else f"{change.when}, choose {name}"
        is_same = answer.choice and answer.among == "machines" and change.choice.reports == answer.choice.reports
        return f"{change.when}, {'still ' if is_same else ''}{name}: {self.figure(answer, change.choice)}"

    @cached_property
    def lines(self) -> list[Line]:
        def row(answer: Recommendation) -> tuple[object, ...]:
            choice = answer.choice
            # Each fleet is an answer of its own.
            own = id(answer) if answer.basis in ("month", "machines") else None
            return answer.work.workload, answer.model_name, answer.basis, choice and choice.name, own

        models = grouped(self.comparison.answers, lambda answer: (answer.work.workload, answer.model_name))
        ordered = (answer for own in models for answer in sorted(own, key=lambda answer: not answer.runner_up))
        return [self._line(answers) for answers in grouped(ordered, row)]

    def _line(self, answers: list[Recommendation]) -> Line:
        first, *others = answers
        choice, second = first.choice, first.runner_up
        has_machine = choice and choice.case and first.among == "variants"
        cells = {
            "model": first.model_name,
            "work": first.traffic,
            "choose": "None qualifies" if not choice else self._machine if has_machine else self.name(first, choice),
            "configuration": self.configuration(choice) if choice else "-",
            self._figure_heading: self.figure(first, choice) if choice else "-",
            "runner-up": f"{self.name(first, second)}: {self.figure(first, second)}" if second else "-",
            "how sure": self.certainty(first),
        }
        if loss := self._loss(first):
            cells["configuration"] += f" ({loss})"
        if first.unpriced:
            cells["choose"] += " (for speed)"
        # Among variants, the runner-up may well be the best that is not quantized.
        news = (each for each in first.changes if each.cause == "load" or not has_machine or each.choice != second)
        changes = [_sentence(self.change(first, each)) for each in news]
        if others:
            sizes = [each.traffic + (" (not sure)" if each.is_in_doubt else "") for each in others]
            changes.append(f"The same {'choice ' if choice else ''}for {listed(sizes, '; ', 3)}.")
        changes += [
            f"For {answer.traffic}: {self.change(answer, each)}."
            for answer in others
            for each in answer.changes
            if each.cause == "load" or not (choice and each.choice.reports == choice.reports)
            if (each.when, each.choice.name) not in {(own.when, own.choice.name) for own in first.changes}
        ]
        # The first doubt is in the table, unless a challenger is.
        doubts = (
            f"{each}." for answer in answers for each in answer.doubts[answer is first and not first.challenger :]
        )
        caveats = [self.reworded(each) for each in (*doubts, *(each for own in answers for each in own.caveats))]
        if not choice:
            caveats += [f"{self.name(first, each)}: {each.reason}." for each in first.contenders]
        return Line(answers, cells, _capped(changes), _capped(list(dict.fromkeys(caveats))))

    def _loss(self, answer: Recommendation) -> str | None:
        """What quantizing cost the choice."""
        if not (answer.choice and (side := answer.choice.case) and side.variant.is_quantized):
            return None
        entry = self.entry(side)
        return (
            "an unknown loss in quality" if entry.quality.regret_nats is None else f"{_quality(entry)} of quality lost"
        )

    @property
    def _machine(self) -> str:
        return self.comparison.reports[0].name

    @cached_property
    def _figure_heading(self) -> str:
        kinds = {"speed" if answer.basis == "speed" else "cost" for answer in self.comparison.answers}
        return " or ".join(sorted(kinds))

    @property
    def terms(self) -> str:
        """What the user asked for."""
        demand, limits = self.comparison.demand, self.comparison.limits
        parts = [f"to serve {format_demand(demand[0].requests_per_s)}"] if demand else []
        if limits:
            parts.append(f"within {' and '.join(describe_time(name, top) for name, top in limits.items())}")
        return " ".join(parts)

    @cached_property
    def headline(self) -> str:
        answers = self.comparison.answers
        if not answers:
            return "No case is valid, so there is nothing to choose."
        answers = [each for each in answers if self.comparison.limits.keys() <= spec_of(each.work).limited] or answers
        # Work that only one ran says nothing of which is better.
        asked = [each for each in answers if each.basis in ("month", "machines")]
        asked = asked or [each for each in answers if each.contenders[1:]] or answers
        if not (decided := [each for each in asked if each.choice]):
            verb = "" if self.comparison.demand else "to be "
            return f"Nothing here is shown {verb}{self.terms or 'within its limits'}."
        body = self._only(decided[0]) if len(asked) == 1 else self._several(decided, len(asked))
        if unpriced := list(dict.fromkeys(name for each in decided for name in each.unpriced)):
            body += f"; {listed(unpriced)} {'have' if unpriced[1:] else 'has'} no price, so the cheapest is not known"
        return _sentence(f"{self.terms}, {body}" if self.terms else body)

    def _only(self, answer: Recommendation) -> str:
        choice, second = answer.choice, answer.runner_up
        assert choice and choice.case
        name, figure = self.name(answer, choice), self.figure(answer, choice)
        if loss := self._loss(answer):
            figure += f", {'quantized, ' * (answer.among == 'machines')}with {loss}"
        but = f", but {self.reworded(answer.doubts[0])}" if answer.doubts else ""
        if not second and not answer.contenders[1:]:
            where = f"{self._machine} with {name}" if answer.among == "variants" else name
            return f"{answer.model_name} on {where} comes to {figure}{but}"
        if answer.challenger:
            doubt = "one repeat cannot" if answer.confidence == "unknown" else "the measurements do not"
            but = f", but {doubt} rule out {self.name(answer, answer.challenger)}"
        if but:
            text = f"for {answer.model_name}, {_BEST[answer.basis]} looks to be {name} ({figure}){but}"
        elif answer.unpriced:
            text = f"for {answer.model_name}, the fastest is {name} ({figure})"
        else:
            text = f"choose {name} for {answer.model_name}: {figure}"
        upsets = [self.change(answer, each) for each in answer.changes if each.cause == "load"]
        return "; ".join([text, *upsets[:1]])

    def _several(self, decided: list[Recommendation], count: int) -> str:
        def name(answer: Recommendation) -> str:
            assert answer.choice
            return self.name(answer, answer.choice)

        best = _BEST[decided[0].basis] if len({_BEST[each.basis] for each in decided}) == 1 else "the best"
        winners = sorted(grouped(decided, name), key=len, reverse=True)
        unsure = sum(each.is_in_doubt for each in decided)
        by_speed = any(each.unpriced for each in decided)
        doubt = f", though in {unsure} of them that is not sure" if unsure else ""
        if not any(each.contenders[1:] for each in decided):
            return "no work here was run in more than one way, so there is nothing to choose between"
        if len(winners) == 1:
            share = "both" if len(decided) == count == 2 else f"all {count}"
            share = share if len(decided) == count else f"{len(decided)} of the {count}"
            if unsure == len(decided):
                return f"{name(decided[0])} looks {best} for {share} kinds of work, but that is not sure for any"
            who = name(decided[0]) if by_speed else f"choose {name(decided[0])}: it"
            return f"{who} is {best} for {share} kinds of work{doubt}"
        if unsure == len(decided):
            return f"it is too close to call: none is surely {best} for any of the {count} kinds of work"
        for field in () if unsure or by_speed else ("model_name", "traffic"):
            kinds = [dict.fromkeys(getattr(each, field) for each in won) for won in winners]
            if sum(map(len, kinds)) == len({kind for own in kinds for kind in own}) <= 3:
                parts = (f"{name(won[0])} for {' or '.join(own)}" for won, own in zip(winners, kinds, strict=True))
                return f"choose {', and '.join(parts)}"
        rest = listed([f"{name(won[0])} for {len(won)}" for won in winners[1:]], "; ", 3)
        first = f"{name(winners[0][0])} is {best} for {len(winners[0])} of {count} kinds of work"
        return f"it depends on the work: {first}; {rest}{doubt}"

    def standings(self, answer: Recommendation) -> list[tuple[Contender, Cells]]:
        """Each contender at its best. One that has no figures has no cells."""
        spec, found = spec_of(answer.work), []
        entries = [self.entry(each.case) for each in answer.contenders if each.case]
        for contender in answer.contenders:
            cells: Cells = {}
            if contender.case:
                entry = self.entry(contender.case)
                if answer.among == "machines":
                    cells["configuration"] = self.configuration(contender)
                elif contender.work:
                    cells["best at"] = spec.load_of(contender.work).words
                cells["speed" if answer.basis == "speed" else "cost"] = self.figure(answer, contender)
                if spec.per_user:
                    speed = spec.per_user.of(entry.metrics)
                    cells["for each user"] = f"{format_figure(speed.value)} {spec.per_user.unit}" if speed else "-"
                if spec.shares:
                    cells["of its physical limit"] = _reached(entry, answer.work)
                if any(each.variant.quantization != "none" for each in entries):
                    cells["quality lost"] = _quality(entry)
            found.append((contender, cells))
        return found

    def tradeoffs(self, quantizing: Quantizing) -> list[tuple[Tradeoff, Cells]]:
        spec, found = spec_of(quantizing.work), []
        metric = spec.metrics[spec.contest(quantizing.work).latency or spec.rate.name]
        unit = spec.rate.label if metric is spec.rate else "ms a request"
        for each in quantizing.variants:
            entry = self.entry(each.case)
            speed, cost, size = (entry.metrics.get(name) for name in (metric.name, spec.cost.name, "weights_bytes"))
            cells = {
                "configuration": self.variant(entry.variant),
                "speed": f"{format_figure(speed.value * metric.scale)} {unit}" if isinstance(speed, Measured) else "-",
                "cost": f"${format_figure(cost.value)} {spec.cost.label}" if isinstance(cost, Measured) else "-",
                "weights": format_bytes(size.value) if isinstance(size, Measured) else "-",
                "quality lost": _quality(entry),
                "worth it?": "; ".join([*_worth(each, entry), *shortfalls(entry.standing)]) or "-",
            }
            found.append((each, cells))
        empty = {heading for heading in found[0][1] if all(cells[heading] == "-" for _, cells in found)}
        return [(each, {k: cell for k, cell in cells.items() if k not in empty}) for each, cells in found]

    @property
    def has_quantized(self) -> bool:
        return any(entry.variant.is_quantized for entry in self._entries.values())


def _sentence(text: str) -> str:
    """A name keeps its own case."""
    return _OPENINGS.sub(lambda match: match[0].capitalize(), text) + "."


def _capped(remarks: list[str]) -> list[str]:
    more = len(remarks) - _MOST_REMARKS
    return [*remarks[:_MOST_REMARKS], f"And {more:,} more: `answers` in --json has them all."] if more > 1 else remarks


def _fleet_figure(fleet: Fleet) -> str:
    assert fleet.instances and fleet.instances_range
    bound = "at most " if fleet.is_lower_bound and fleet.instances > 1 else ""
    machines = bound + plural(fleet.instances, "machine")
    return f"{machines}, {format_dollars(fleet.usd_per_month)} a month" if fleet.usd_per_month else machines


def _percent(share: float) -> str:
    return f"{100 * share:.{0 if share >= 0.095 else 1 if share >= 0.001 else 2}f}%"


def _margin(margin: Ratio, *, is_cost: bool) -> str:
    def change(ratio: float) -> str:
        if abs(ratio - 1) < 5e-5:
            return "level"
        if ratio >= 2:
            return f"{format_figure(ratio)} times {'the cost' if is_cost else 'as fast'}"
        words = ("cheaper", "costlier") if is_cost else ("slower", "faster")
        return f"{_percent(abs(ratio - 1))} {words[ratio > 1]}"

    if not margin.ci95:
        return f"{change(margin.ratio)}, in a single repeat"
    # The end that is least in its favour.
    end = change(margin.ci95[is_cost or margin.ratio < 1])
    doubt = f", but it could be {end}" if margin.verdict == "inconclusive" else f" (at least {end})"
    return change(margin.ratio) + doubt


def _reached(entry: Entry, work: Work) -> str:
    shares = ((entry.metrics.get(share.name), share) for share in spec_of(work).shares)
    known = [(found.value, share.quantity) for found, share in shares if isinstance(found, Measured)]
    return ", ".join(f"{_percent(value)} of {_RESOURCES[quantity]}" for value, quantity in known) or "not known"


def _quality(entry: Entry) -> str:
    if not entry.variant.is_quantized:
        return "none" if entry.variant.quantization else "not known"
    if (regret := entry.quality.regret_nats) is None:
        return f"not known: {entry.no_regret}"
    return _percent(-math.expm1(-max(0, regret)))


def _worth(tradeoff: Tradeoff, entry: Entry) -> Iterator[str]:
    """Whether a gain is worth its loss in quality is for the reader, who has both."""
    if not (speed := tradeoff.speed):
        return
    price = "an unknown loss in quality" if entry.quality.regret_nats is None else f"{_quality(entry)} of quality"
    margin = _margin(speed, is_cost=False)
    if speed.verdict == "better":
        yield f"It gains speed for {price}: {margin}"
    else:
        yield f"Not for speed: {margin}" if speed.verdict == "worse" else f"Not sure: {margin}"
