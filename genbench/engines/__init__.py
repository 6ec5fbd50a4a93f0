"""Engines turn prompts into tokens. They keep no clock: the runner times them all alike.

`generate` and `neuron` call a library's loop. `eager` and `compiled` run our own on a KV cache, a prefill and a decode
step (parts.py). `compiled` takes those from cpu.py or gpu.py for a model of families.py, and else from inductor.py.
"""

from pkgutil import resolve_name

from genbench.engines.base import Engine

# Named and not imported, so that a worker loads only the libraries of the engine that it runs.
ENGINES = {
    "generate": "genbench.engines.base:GenerateEngine",
    "eager": "genbench.engines.loop:EagerEngine",
    "compiled": "genbench.engines.loop:CompiledEngine",
    "neuron": "genbench.targets.neuron.engine:NeuronEngine",
}


def engine_class(name: str) -> type[Engine]:
    engine: type[Engine] = resolve_name(ENGINES[name])
    return engine
