#!/usr/bin/env python3
"""Why genbench has CPU kernels of its own: torch's matmuls beside its own, then a decode step on each path.

The sides take turns call by call. Run nothing else meanwhile. Compiling the general path takes several minutes.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import linear

from genbench.core.plan import ModelRef
from genbench.engines.base import Engine
from genbench.engines.loop import CompiledEngine
from genbench.models.info import CaseConfig
from genbench.models.inspection import inspect_model
from genbench.models.integer import integer_layer
from genbench.targets.cpu.target import CpuTarget
from genbench.workloads.text.spec import TextRequest

# As wide as SmolLM2-135M, and with as many weights, in one matrix so that no call's overhead counts.
OUTPUTS, INPUTS, GROUP = 233_472, 576, 32
DEPTH = 160

Calls = dict[str, Callable[[], object]]


class WithoutKernels(CpuTarget):
    def kernel_instructions(self) -> None:
        return None


class WithoutFusedStep(CompiledEngine):
    # As on the general path, its weights are not moved to huge pages.
    load = Engine.load

    def __init__(self, model: object, target: CpuTarget) -> None:
        super().__init__(model, target)
        self._fused = None


def matmuls(rows: int) -> Calls:
    # Many rows reuse each weight, so a part of the matrix is enough.
    weight, x = torch.randn(OUTPUTS if rows == 1 else OUTPUTS // 16, INPUTS), torch.randn(rows, INPUTS)
    codes, half, aten = (weight * 25).to(torch.int8), x.bfloat16(), torch.ops.aten
    nibbles = aten._convert_weight_to_int4pack_for_cpu(codes.int() & 15, 1)
    scales, factors = torch.ones(len(weight)).bfloat16(), torch.ones(INPUTS // GROUP, len(weight), 2).bfloat16()
    return {
        "float32: torch's linear": partial(linear, x, weight),
        "bfloat16: torch's linear": partial(linear, half, weight.bfloat16()),
        "int8: torch's _weight_int8pack_mm": partial(aten._weight_int8pack_mm, half, codes, scales),
        "int8: torch's _int_mm, with no scaling": partial(aten._int_mm, (x * 25).to(torch.int8), codes.clone().T),
        "int8: genbench's": partial(integer_layer(weight, None, 8, torch.float32, CpuTarget()), x),
        "int4: torch's _weight_int4pack_mm_for_cpu": partial(
            aten._weight_int4pack_mm_for_cpu, half, nibbles, GROUP, factors
        ),
        "int4: genbench's": partial(integer_layer(weight, None, 4, torch.float32, CpuTarget()), x),
    }


def decode_step(kind: type[CompiledEngine], target: CpuTarget, quantization: str) -> Callable[[], object]:
    ref = ModelRef(kind="shape", name="shape:smollm2-135m", random_weights=True)
    given = CaseConfig(
        request=TextRequest(model=ref, batch_size=1, prompt_tokens=DEPTH, new_tokens=2, prompt=None, seed=0),
        prompt_content=None,
        model=inspect_model(ref, 0, trust_remote_code=False),
        dtype="float32",
        quantization=quantization,
        trust_remote_code=False,
    )
    engine, prompt = kind(kind.load(given, target).module, target), torch.ones(1, DEPTH, dtype=torch.long)
    if compilation := engine.prepare(prompt, 2):
        print(f"{kind.__name__}, {quantization}: {compilation.time_s:.1f} s {compilation.cache}", file=sys.stderr)
    return partial(engine.parts.step, prompt[:, 0].clone(), DEPTH)


def steps() -> Calls:
    return {
        "float32: torch.compile": decode_step(WithoutFusedStep, CpuTarget(), "none"),
        "float32: the fused step": decode_step(CompiledEngine, CpuTarget(), "none"),
        "int8: torch.compile, weight-only": decode_step(WithoutFusedStep, WithoutKernels(), "int8"),
        "int8: torch.compile around genbench's matmul": decode_step(WithoutFusedStep, CpuTarget(), "int8"),
        "int8: the fused step": decode_step(CompiledEngine, CpuTarget(), "int8"),
    }


def time_in_turns(title: str, calls: Calls, rounds: int) -> None:
    times = defaultdict(list)
    for _ in range(1 + rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    print(f"{title}, median ms")
    for name, (_, *timed) in times.items():
        print(f"  {name:<48}{statistics.median(timed) * 1e3:8.1f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--matmuls-only", action="store_true")
    asked = parser.parse_args()
    if CpuTarget().kernel_instructions() is None:
        sys.exit("genbench has no kernels for this CPU. They need AVX2, or NEON's dot product.")
    time_in_turns("One row by 134 M weights", matmuls(1), asked.rounds)
    time_in_turns("128 rows by 8.4 M weights", matmuls(128), asked.rounds)
    if not asked.matmuls_only:
        time_in_turns(f"A decode step of shape:smollm2-135m after {DEPTH} tokens", steps(), asked.rounds)


if __name__ == "__main__":
    main()
