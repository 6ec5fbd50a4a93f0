"""The saved samples, and their table."""

import statistics
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from genbench.core.statistics import Measured, over_repeats

PEERS = {"llama.cpp": "llama.cpp", "openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}
BANDWIDTH = "bandwidth"


class Row(BaseModel):
    model: str
    work: str
    format: str
    title: str
    # Of one prefill, or of one step.
    tokens: int
    flops: float
    # As genbench counts them. A prefill is judged by its FLOPs alone.
    step_bytes: float = 0
    # In each round, the seconds of each tool that took part.
    rounds: list[dict[str, float]] = []
    # The rest is by tool.
    bits: dict[str, float] = {}
    settings: dict[str, dict[str, Any]] = {}
    # Of the tools that have finished: their tokens, and all that genbench observed.
    outcomes: dict[str, dict[str, Any]] = {}

    def rate(self, tool: str) -> float | None:
        seconds = [each[tool] for each in self.rounds if tool in each]
        return self.tokens / statistics.geometric_mean(seconds) if seconds else None

    def lead_over(self, peer: str) -> Measured | None:
        ratios = [each[peer] / each["genbench"] for each in self.rounds if {peer, "genbench"} <= each.keys()]
        return over_repeats(ratios) if ratios else None


class Samples(BaseModel):
    cpu: str
    threads: int
    versions: list[str]
    # Every measurement of the bandwidth, and of each arithmetic's operations a second.
    ceilings: dict[str, list[float]] = {}
    rows: list[Row] = []

    def save(self, path: Path) -> None:
        (draft := path.with_name(f"{path.name}.draft")).write_text(self.model_dump_json(indent=1))
        draft.replace(path)

    def ceiling(self, name: str) -> float:
        """The best, since a disturbance can only lower one."""
        return max(self.ceilings[name])


def arithmetic(kind: str) -> str:
    return "int8" if kind == "int4" else kind


def report(samples: Samples) -> str:
    rows = [row for row in samples.rows if row.rate("genbench")]
    peers = [peer for peer in PEERS if any(row.rate(peer) for row in rows)]
    models, works = (list(dict.fromkeys(getattr(row, name) for row in rows)) for name in ("model", "work"))
    rows.sort(key=lambda row: (models.index(row.model), works.index(row.work)))
    titles = "model", "work", "format", "genbench", *map(PEERS.get, peers), "over the best peer", "of the ceiling"
    lines = [(*titles, "bits a weight"), ("---",) * (len(titles) + 1), *(_cells(row, peers, samples) for row in rows)]
    units = {BANDWIDTH: "GB/s", "int8": "GOP/s"}
    ceilings = (f"{name} {samples.ceiling(name) / 1e9:.0f} {units.get(name, 'GFLOP/s')}" for name in samples.ceilings)
    return "\n".join(
        [
            f"Tokens a second on {samples.cpu}, threads: {samples.threads}. Brackets are 95% intervals over rounds.",
            f"Measured ceilings: {', '.join(ceilings)}.",
            f"Bits are in the tools' order, and count scales and the head. Peers: {', '.join(samples.versions)}.",
            "",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
            *filter(None, map(_other_tokens, rows)),
        ]
    )


def _cells(row: Row, peers: list[str], samples: Samples) -> tuple[str, ...]:
    tools = ["genbench", *peers]
    rates = (f"{rate:,.{int(rate < 100)}f}" if (rate := row.rate(tool)) else "-" for tool in tools)
    bits = " / ".join(f"{row.bits[tool]:.1f}" if tool in row.bits else "-" for tool in tools)
    title = row.title if row.outcomes.keys() >= row.settings.keys() else f"{row.title} (unfinished)"
    return Path(row.model).name, title, row.format, *rates, _lead(row, peers), _share(row, samples), bits


def _lead(row: Row, peers: list[str]) -> str:
    if not (leads := {peer: lead for peer in peers if (lead := row.lead_over(peer))}):
        return "-"
    peer, lead = min(leads.items(), key=lambda each: each[1].value)
    return f"{lead.value:.2f}" + (f" [{lead.ci95[0]:.2f}-{lead.ci95[1]:.2f}]" if lead.ci95 else "") + f" {PEERS[peer]}"


def _share(row: Row, samples: Samples) -> str:
    """Of the roofline: the longer of the times that the bytes and the operations need."""
    if "genbench" not in row.outcomes:
        return "-"
    name = arithmetic(row.format)
    least_s, limit = max(
        (row.flops / samples.ceiling(name), name), (row.step_bytes / samples.ceiling(BANDWIDTH), BANDWIDTH)
    )
    return f"{least_s * row.rate('genbench') / row.tokens:.0%} of {limit}"


def _other_tokens(row: Row) -> str | None:
    """Later tokens, and those of rounded weights, may differ by rounding alone."""
    first = {tool: outcome["tokens"][0] for tool, outcome in row.outcomes.items() if "tokens" in outcome}
    if row.format != "float32" or len(set(first.values())) < 2:
        return None
    return f"The first tokens differ for {row.model}, {row.title}, in float32: {first}. That may be a near tie."
