"""The one formula for the bytes that a decode step reads and the FLOPs of a prefill.

A run fills it in from the loaded model (engines/counts.py), and an estimate from the config (models/architecture.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from genbench.core.observed import Observed

_UNSEEN = "this engine does not show its routing"


@dataclass(frozen=True)
class AttentionLayer:
    bytes_per_position: int
    # For one query and one key, over all heads.
    flops_per_pair: int
    window: int | None
    # Whether its window starts anew each time that it is full, and does not slide.
    is_chunked: bool = False

    def positions_seen(self, first: int, last: int) -> int:
        """In all, by the queries that have `first` to `last` positions up to their own."""
        return self._seen_up_to(last) - self._seen_up_to(first - 1)

    def _seen_up_to(self, count: int) -> int:
        if self.is_chunked and self.window:
            chunks, rest = divmod(count, self.window)
            return (chunks * self.window * (self.window + 1) + rest * (rest + 1)) // 2
        rising = min(count, self.window or count)
        return rising * (rising + 1) // 2 + (count - rising) * rising


@dataclass(frozen=True)
class ExpertLayer:
    count: int
    # For each token.
    chosen: int
    bytes_per_expert: int


@dataclass(frozen=True)
class Traffic:
    """Only what the work needs is counted, and not padding: waste must not raise a device's score."""

    # Read whole at every step, scales and the output head included. Of the experts, those of one token.
    weight_bytes: int
    # Of a table, only one entry is read for each row.
    lookup_bytes: int
    body_multiply_adds: int
    head_multiply_adds: int
    layers: list[AttentionLayer]
    experts: list[ExpertLayer] = field(default_factory=list)

    def depends_on_routing(self, rows: int, new: int) -> bool:
        """Rows that choose the same expert share one read of it."""
        return rows > 1 and new > 1 and any(each.chosen < each.count for each in self.experts)

    def of(self, rows: int, prompt: int, new: int, experts_read: Sequence[float] | str = _UNSEEN) -> Observed:
        """`experts_read` has each layer's mean for a step, or says why that is not known."""
        counts: Observed = {"prefill_flops": rows * self.prefill_flops(prompt)}
        if new == 1:
            return counts
        kv: Observed = {"step_kv_bytes": rows * self.decode_kv_bytes(prompt, new) // (new - 1)}
        if not self.depends_on_routing(rows, new):
            experts_read = [each.chosen for each in self.experts]
        if isinstance(experts_read, str):
            return counts | kv | {"uncounted": f"the experts that a batch reads are not known: {experts_read}"}
        layers = zip(self.experts, experts_read, strict=True)
        further = round(sum((read - layer.chosen) * layer.bytes_per_expert for layer, read in layers))
        counts["step_weight_bytes"] = self.weight_bytes + further + rows * self.lookup_bytes
        return counts | kv | ({"step_experts": round(fmean(experts_read), 3)} if self.experts else {})

    def prefill_flops(self, prompt: int) -> int:
        """Of one row. Only the last position needs logits."""
        return 2 * (self.body_multiply_adds * prompt + self.head_multiply_adds) + self._attention_flops(1, prompt)

    def decode_flops(self, prompt: int, new: int) -> int:
        """Of one row, over all its steps."""
        multiply_adds = (new - 1) * (self.body_multiply_adds + self.head_multiply_adds)
        return 2 * multiply_adds + self._attention_flops(prompt + 1, prompt + new - 1)

    def decode_kv_bytes(self, prompt: int, new: int) -> int:
        """The same."""
        return sum(each.bytes_per_position * each.positions_seen(prompt + 1, prompt + new - 1) for each in self.layers)

    def kv_bytes(self, positions: int) -> int:
        """What a row's cache must hold at that length, which leaves out what has slid from a layer's window."""
        return sum(each.bytes_per_position * min(positions, each.window or positions) for each in self.layers)

    def _attention_flops(self, first: int, last: int) -> int:
        return sum(each.flops_per_pair * each.positions_seen(first, last) for each in self.layers)
