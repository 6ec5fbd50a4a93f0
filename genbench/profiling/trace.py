"""A Chrome trace, made fit to share: bounded in size, and with nothing of the host's in it."""

import gzip
import json
from typing import Any

from genbench.report.redaction import make_redactor

Event = dict[str, Any]
Trace = dict[str, Any]

# About 3 MB, once gzipped.
MOST_EVENTS = 120_000
# The profiler also writes the host's name, and the path that it wrote to.
_KEPT_KEYS = ("schemaVersion", "deviceProperties", "displayTimeUnit", "baseTimeNanoseconds")
_SPAN, _ARROW_ENDS = "X", ("s", "f")


def packed(trace: Trace) -> tuple[bytes, int]:
    """Gzipped, and the number of events that it leaves out."""
    events: list[Event] = trace["traceEvents"]
    spans = [each for each in events if each.get("ph") == _SPAN]
    left_out = max(0, len(spans) - MOST_EVENTS)
    if left_out:
        # An event outlasts those within it, so the longest still form whole stacks. Arrows would lose their ends.
        shortest = set(map(id, sorted(spans, key=lambda each: each["dur"])[:left_out]))
        events = [each for each in events if id(each) not in shortest and each.get("ph") not in _ARROW_ENDS]
    redact = make_redactor()
    for event in events:
        # A Triton kernel's event names its file in the cache.
        arguments = event.get("args") or {}
        arguments |= {key: redact(text) for key, text in arguments.items() if isinstance(text, str) and "/" in text}
    shared = {key: trace[key] for key in _KEPT_KEYS if key in trace} | {"traceEvents": events}
    return gzip.compress(json.dumps(shared, separators=(",", ":")).encode(), compresslevel=6), left_out
