"""Usage: programs.py RUNNER JSON. One side of compare_generate.py, in a process of its own.

It prints a line when it is ready, and reads one before each timed generation. Its last line is its figures, as lists.
Imports are local, since the sides do not share an environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace as Work
from typing import Any

Figures = dict[str, Any]

# Libraries print too, so the real standard output is kept for the protocol.
_channel = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def _await_turn() -> None:
    print("null", file=_channel, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def _rounds(work: Work, once: Callable[[], dict[str, float]]) -> Figures:
    once()  # The warm-up.
    found = []
    for _ in range(work.rounds):
        _await_turn()
        found.append(once())
    return {name: [each[name] for each in found] for name in found[0]}


def genbench(work: Work, **variant: str) -> Figures:
    """A real run, whose worker waits for its turn before each iteration."""
    from genbench.plan.sweep import OPTIONS, build_plan
    from genbench.runner.destination import Destination
    from genbench.runner.process import Dispatcher
    from genbench.runner.progress import LogProgress
    from genbench.runner.protocol import Phase
    from genbench.runner.supervisor import supervise

    class InTurn(LogProgress):
        def phase(self, phase: Phase) -> None:
            if phase.detail.startswith("iteration"):
                _await_turn()

    flags = vars(work) | variant | {"iterations": work.rounds, "repeats": 1, "target": "cpu"}
    values = {name: OPTIONS[name].read([str(value)], Path()) for name, value in flags.items() if name in OPTIONS}
    plan = build_plan("peers", [values | {"no_check": True, "no_ceilings": True}])
    (case,) = supervise(plan, Destination(), Dispatcher(InTurn())).cases
    if case.status != "ok":
        sys.exit(case.reason)
    if doubts := [each.message for each in case.warnings if each.code == "no_fused_step"]:
        sys.exit(doubts[0])
    times = [each.times_s for each in case.samples[0].iterations]
    return {
        "ttft_s": [each[0] for each in times],
        "tpot_s": [(each[-1] - each[0]) / (len(each) - 1) for each in times],
        "step_bytes": case.observed["step_weight_bytes"] + case.observed["step_kv_bytes"],
        "tokens": case.output_token_ids,
        **{name: [size] for name in ("weights_bytes", "peak_memory_bytes") if (size := case.metrics[name].value)},
    }


def bandwidth(work: Work) -> Figures:
    import torch

    from genbench.runner.ceilings import measure_ceilings
    from genbench.targets.cpu.target import CpuTarget

    torch.set_num_threads(work.threads)
    return _rounds(work, lambda: {"bytes_per_s": measure_ceilings(CpuTarget(), [], work.threads)[0].value})


def bare_transformers(work: Work) -> Figures:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(work.threads)
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (work.batch_size, work.prompt_tokens))

    def once() -> dict[str, float]:
        # A streamer is given the prompt, and then each step's tokens.
        stamps: list[float] = []
        streamer = Work(put=lambda _: stamps.append(time.perf_counter()), end=lambda: None)
        greedy = {"max_new_tokens": work.new_tokens, "do_sample": False, "eos_token_id": None}
        started = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **greedy)
        return {"ttft_s": stamps[1] - started, "tpot_s": (stamps[-1] - stamps[1]) / (work.new_tokens - 1)}

    return _rounds(work, once)


def optimum_benchmark(work: Work) -> Figures:
    import torch
    from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, InlineConfig, PyTorchConfig

    torch.set_num_threads(work.threads)

    def once() -> dict[str, float]:
        backend = PyTorchConfig(
            model=work.model, library="transformers", task="text-generation", device="cpu", torch_dtype="float32"
        )
        scenario = InferenceConfig(
            iterations=1,
            duration=0,
            warmup_runs=1,
            input_shapes={"batch_size": work.batch_size, "sequence_length": work.prompt_tokens},
            generate_kwargs={"max_new_tokens": work.new_tokens, "min_new_tokens": work.new_tokens},
        )
        # Its process launcher spins while it waits, which takes a core from the model.
        report = Benchmark.launch(BenchmarkConfig("peers", backend=backend, scenario=scenario, launcher=InlineConfig()))
        return {"ttft_s": report.prefill.latency.mean, "tpot_s": report.decode.latency.mean / (work.new_tokens - 1)}

    return _rounds(work, once)


if __name__ == "__main__":
    shared, own = json.loads(sys.argv[2])
    print(json.dumps(globals()[sys.argv[1]](Work(**shared), **own)), file=_channel, flush=True)
    # Exiting takes a core for a while, and others may still have a turn to come.
    sys.stdin.read()
