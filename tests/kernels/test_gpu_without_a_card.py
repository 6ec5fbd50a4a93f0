"""What can be shown of the tuned step's speed with no card: its machine code, its host syncs and its memory traffic."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from genbench.core.shapes import Shape
from genbench.engines import gpu
from support.count_loads import count_loads
from support.fake_tensor_step import launches_of
from support.gpu_step import FORMATS, empty_decoder

# Both models, whole and sharded, and every format. The cards with the least shared memory get the largest tiles.
# With no arguments, support/compile_ahead.py takes every combination.
STEPS = ["80:70B:8:1:none", "86:70B:1:64:int4", "89:8B:4:64:int8", "90:8B:1:16:int4", "90:70B:4:64:fp8"]
# Prefills: the widest heads under a soft cap, a partial rotation, and norms over all heads.
STEPS += ["86:gemma-2-9b:1:0:none", "90:phi-4-mini:1:0:none", "80:olmo-2-7b:1:0:none"]


@pytest.mark.slow
def test_every_candidate_compiles_well_for_each_card(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = [sys.executable, "-m", "support.compile_ahead", *STEPS]
    done = subprocess.run(program, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert ([each for each in kernels if each["faults"]], done.returncode) == ([], 0), done.stderr
    for capability in (80, 86, 89, 90):
        names = {each["kernel"] for each in kernels if each["capability"] == capability}
        assert names >= {"_matmul", "_attend", "_rotate", "_gate", "_add_and_norm"}


@pytest.mark.parametrize("quantize", FORMATS)
def test_the_step_reads_no_value_on_the_host(quantize):
    """On the meta device. tests/images/test_images_cuda.py does so on fake CUDA tensors."""
    launches = launches_of("meta", quantize, 1)
    assert launches["_matmul"] and launches["_attend"]


@pytest.mark.parametrize(
    ("read", "error"),
    [
        (lambda x: x.sum().item(), DataDependentOutputException),
        (torch.nonzero, DynamicOutputShapeException),
        (torch.Tensor.cpu, AssertionError),
    ],
)
def test_a_step_that_did_would_be_found(monkeypatch, read, error):
    monkeypatch.setattr(gpu, "gate", lambda both, *_: read(both))
    with pytest.raises(error):
        launches_of("meta", "none", 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only Triton's interpreter can count them")
@pytest.mark.parametrize(
    ("quantize", "rows", "family"),
    [("none", 1, "Triton"), ("int4", 1, "Triton, rows"), ("int8", 16, "Triton"), ("int4", 16, "Triton")],
)
@pytest.mark.slow
def test_a_step_loads_little_but_the_weights_and_the_filled_cache(quantize, rows, family):
    shape = Shape(layers=1, heads=8, kv_heads=2, width=1024, mlp_width=1024, vocabulary=64, positions=1024)
    decoder = empty_decoder(shape, quantize, torch.float32, "cpu", multiprocessors=4)
    loaded, held = count_loads(decoder, rows, 300, family)
    assert loaded["cache"] == held["cache"]
    assert held["weights"] <= loaded["weights"] <= 1.01 * held["weights"]
    assert loaded.total() <= 1.1 * sum(held.values())
