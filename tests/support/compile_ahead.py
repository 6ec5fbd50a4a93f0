"""Usage: python -m support.compile_ahead [CAPABILITY:MODEL:SHARDS:ROWS:FORMAT...], as in 86:70B:4:64:int4.

Compiles every kernel that such a step may launch, with no card, and prints a line of JSON for each. With 0 rows it
takes a prefill that a window cuts. It exits with 1 if any has a fault.
With no arguments it takes every combination, which costs about three minutes.
Triton cannot compile in a process that interprets, so this is a program.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.gpu_step import FORMATS, OTHER_SHAPES, SHAPES, empty_decoder, every_step, prefill

# By compute capability: the KiB of shared memory that a block may take, and the multiprocessors of a common card.
CARDS = {80: (163, 108), 86: (99, 80), 89: (99, 142), 90: (227, 132)}
ON_TENSOR_CORES = ("_matmul", "_attend", "_attend_prompt")
built = {}


def build(capability, kernel, grid, *arguments, **options):
    binary = kernel.warmup(*arguments, grid=grid, **options)
    if binary.hash in built:
        return
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    name, ptx, shared = kernel.__name__, binary.asm["ptx"], binary.metadata.shared
    faults = {
        "spills": int(re.search(r"STACK:(\d+)", usage)[1]) > 0,
        "too much shared memory": shared > CARDS[capability][0] * 1024,
        "no tensor cores": name in ON_TENSOR_CORES and not re.search(r"\b(wg)?mma\.", ptx),
        "no asynchronous copies": name in ON_TENSOR_CORES and "cp.async" not in ptx,
    }
    built[binary.hash] = {
        "capability": capability,
        "kernel": name,
        "constants": {each.name: arguments[each.num] for each in kernel.params if each.is_constexpr} | options,
        "shared_bytes": shared,
        "faults": [fault for fault, found in faults.items() if found],
    }
    print(json.dumps(built[binary.hash]), flush=True)


def compile_step(capability, model, shards, rows, quantize):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        # Triton keeps one target for each device.
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, capability, kernel, grid)
    sizes = {"shards": shards, "multiprocessors": CARDS[capability][1]}
    shape = (SHAPES | OTHER_SHAPES)[model]
    decoder = empty_decoder(shape, quantize, torch.bfloat16, "meta", window=None if rows else 512, **sizes)
    if rows:
        list(every_step(decoder, rows, 2048))
    else:
        prefill(decoder, 1, 2048)


if __name__ == "__main__":
    asked = [[int(part) if part.isdigit() else part for part in each.split(":")] for each in sys.argv[1:]]
    every = [*product(CARDS, SHAPES, (1, 4, 8), (1, 16, 32, 64), FORMATS)]
    every += product(CARDS, OTHER_SHAPES, [1], (0, 1), ["none"])
    for step in asked or [each for each in every if each[0] >= 89 or each[-1] != "fp8"]:
        compile_step(*step)
    sys.exit(any(each["faults"] for each in built.values()))
