"""Choosing among kernels by running them on the device at hand."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from pydantic import JsonValue

from genbench.spec.base import digest
from genbench.spec.errors import Unsupported, summarize
from genbench.targets.base import Target
from genbench.targets.cache import scratch_folder
from genbench.targets.compiler import is_host_fault

# Does the work of the layer with this number.
Entrant = Callable[[int], torch.Tensor]

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_ROUNDS, _ROUND_S = 3, 0.002


class Races:
    """An entrant that fails to build, or disagrees with the reference, is out. The fastest of the rest wins."""

    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        self._target, self._dtype = target, dtype
        # By race: each entrant's microseconds a layer, fastest first, or why it is out.
        self.results: dict[str, dict[str, JsonValue]] = {}
        self.all_cached = True

    def winner(self, race: str, entrants: Mapping[str, Entrant], layers: int, expected: torch.Tensor) -> str:
        """`expected` is the first layer's result. Timing goes through all `layers`, so that no cache holds them."""
        # The folder is this device's own. Keeping the choice there gives every repeat the same kernels.
        folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        key = digest([race, list(entrants), layers, str(self._dtype), self._target.versions(), torch.__version__])
        saved = Path(folder, "races", f"{key[-24:]}.json") if folder else None
        result = json.loads(saved.read_bytes()) if saved and saved.exists() else None
        if result is None or self._fault(entrants[next(iter(result))], expected):
            result, self.all_cached = self._run(race, entrants, layers, expected), False
            if saved:
                saved.parent.mkdir(parents=True, exist_ok=True)
                with scratch_folder(saved.parent) as scratch:
                    (scratch / saved.name).write_text(json.dumps(result))
                    (scratch / saved.name).replace(saved)
        self.results[race] = result
        return next(iter(self.results[race]))

    def _run(
        self, race: str, entrants: Mapping[str, Entrant], layers: int, expected: torch.Tensor
    ) -> dict[str, JsonValue]:
        faults = {name: fault for name, each in entrants.items() if (fault := self._fault(each, expected))}
        times = {name: self._time(each, layers) for name, each in entrants.items() if name not in faults}
        if not times:
            raise Unsupported(f"no kernel takes {race} ({next(iter(faults.values()))})")
        return {**{name: round(times[name] * 1e6, 2) for name in sorted(times, key=times.__getitem__)}, **faults}

    def _fault(self, entrant: Entrant, expected: torch.Tensor) -> str | None:
        try:
            # A product may come in splits.
            result = entrant(0).float().reshape(-1, *expected.shape).sum(0)
        except Exception as error:
            if self._target.is_out_of_memory(error) or is_host_fault(str(error)):
                raise
            return f"failed: {summarize(error, 120)}"
        gap = (result - expected).norm() / expected.norm()
        # Weights that are not finite, or all zero, are left to the output check.
        can_tell = expected.isfinite().all() and expected.any()
        return f"{gap:.1%} off the reference" if can_tell and not gap <= _TOLERANCE[self._dtype] else None

    def _time(self, entrant: Entrant, layers: int) -> float:
        def every_layer() -> tuple[()]:
            for layer in range(layers):
                entrant(layer)
            return ()

        replay = self._target.capture(every_layer)

        def seconds(replays: int) -> float:
            self._target.synchronize()
            started = time.perf_counter()
            for _ in range(replays):
                replay()
            self._target.synchronize()
            return (time.perf_counter() - started) / replays

        replays = 1 + int(_ROUND_S / seconds(1))
        return min(seconds(replays) for _ in range(_ROUNDS)) / layers
