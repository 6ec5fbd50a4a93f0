"""The output check's limits, on a trained model. It is the one download that the tests make."""

import subprocess
import sys

import pytest

from support.buggy_engines import DropsTheCache, RestartsPositions, plant
from support.kernels import needs_kernels
from support.running import check_here, run_cases

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def smollm(user_environment):
    script = (
        "from huggingface_hub import snapshot_download as fetch;"
        "print(fetch('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.txt', 'model.safetensors']))"
    )
    done = subprocess.run([sys.executable, "-c", script], env=user_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("bug", [DropsTheCache, RestartsPositions])
def test_a_bug_in_one_row_of_16_is_invalid(smollm, monkeypatch, bug):
    plant(monkeypatch, bug, slice(11, 12))
    (case,) = check_here(
        run_cases(model=smollm, engine="eager", batch_size=16, prompt_tokens=40, new_tokens=32), smollm
    )
    assert (case.status, case.quality.worst_row) == ("invalid", 11)


@needs_kernels
def test_the_tuned_path_costs_no_correctness(smollm):
    flags = {"model": smollm, "batch_size": 2, "prompt_tokens": 40, "new_tokens": 40}
    (stock,) = run_cases(engine="generate", **flags)
    plain, int8, int4 = check_here(run_cases(engine="compiled", quantize="none,int8,int4", **flags), smollm)
    for case in (plain, int8, int4):
        assert (case.quality.verdict, "fused step" in case.observed["decode_kernel"]) == ("pass", True)
    assert plain.output_token_ids == stock.output_token_ids
    assert int8.quality.regret_nats < 0.05
    assert int4.metrics["weights_bytes"].value < 0.45 * plain.metrics["weights_bytes"].value / 2


@pytest.mark.parametrize("quantization", ["bnb-nf4", "bnb-fp4"])
def test_honest_four_bit_output_passes(smollm, quantization):
    flags = {"engine": "eager", "dtype": None, "batch_size": 2, "prompt_tokens": 40, "new_tokens": "8, 256"}
    cases = check_here(run_cases(model=smollm, quantize=quantization, **flags), smollm)
    assert [(case.status, case.quality.verdict) for case in cases] == [("ok", "pass")] * 2
    assert cases[1].quality.regret_nats > 0.02
