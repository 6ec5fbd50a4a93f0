"""Engines turn prompts into tokens. They keep no clock: the runner times them all alike."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genbench.engines.base import Engine
    from genbench.targets.base import Target


def engine_class(name: str, target: "Target") -> type["Engine"]:
    """Each engine lives in the module of its name, and is imported only when chosen."""
    module = name
    if name == "compiled":
        on_a_gpu = "tuned" if target.kernel_multiprocessors() else "graphed"
        module = on_a_gpu if target.replays_graphs else "fused" if target.kernel_instructions() else name
    engine: type[Engine] = getattr(import_module(f"{__name__}.{module}"), f"{module.title()}Engine")
    return engine
