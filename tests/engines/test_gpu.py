"""Every workload on a real NVIDIA card. `scripts/gpu-check` runs these."""

from importlib.util import find_spec

import pytest
import torch

from genbench.models.loader import load_model
from genbench.runner.ceilings import measure_ceilings
from genbench.targets import open_target
from genbench.workloads.reference import Reference
from support.running import case_config, check_here, profile_of, run_cases
from support.tiny import randomize_vectors, save_checkpoint
from support.training import train
from support.vocoders import random_vocoder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture
def gpu():
    return open_target("cuda")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2"])
def test_every_engine_gives_the_cpus_tokens_in_float32(tmp_path, family):
    flags = {"model": save_checkpoint(tmp_path, family, edit=randomize_vectors), "batch_size": 2, "iterations": 2}
    (cpu,) = run_cases(engine="generate", **flags)
    cases = run_cases(target="cuda", engine="generate,eager,compiled", **flags)
    assert [(case.status, case.reason) for case in cases] == [("ok", None)] * 3
    assert [(case.work, case.output_token_ids) for case in cases] == [(cpu.work, cpu.output_token_ids)] * 3
    assert cases[2].observed["cuda_graph"] and cases[2].samples[0].warmup == []
    assert ("kernel_races_us" in cases[2].observed) == (family != "gpt2")


def test_each_case_of_a_worker_gets_its_own_graph_and_its_own_peak():
    flags = {"model": "shape:2x8x512", "dtype": "auto", "batch_size": 32, "new_tokens": "200,20"}
    long, short = run_cases(target="cuda", engine="compiled", **flags)
    assert [(case.status, case.reason) for case in (long, short)] == [("ok", None)] * 2
    peaks = [case.metrics["peak_memory_bytes"].value for case in (long, short)]
    assert peaks[0] - peaks[1] > 0.8 * (long.observed["kv_cache_bytes"] - short.observed["kv_cache_bytes"])
    assert long.observed["decode_attention_kernel"] and "cudnn" not in long.observed["prefill_attention_kernel"]


def test_the_reference_scores_as_it_does_on_the_cpu(gpu, llama):
    (case,), info = run_cases(model=llama, engine="generate", quantize="int4"), case_config(model=llama).model
    here, there = (
        Reference(info, case.variant, each, trust_remote_code=False).score([[0, 5, 9]], [[7, 300, 2]])
        for each in (open_target("cpu"), gpu)
    )
    assert there.regrets[0] == pytest.approx(here.regrets[0], abs=1e-2)


def test_a_shape_has_the_cpus_weights(gpu):
    wanted = case_config(model="shape:2x4x256", dtype="float16")
    here, there = (load_model(wanted, target).module.state_dict() for target in (open_target("cpu"), gpu))
    assert all(there[name].is_cuda and torch.equal(tensor, there[name].cpu()) for name, tensor in here.items())


@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")
@pytest.mark.parametrize("quantization", ["bnb-int8", "bnb-nf4"])
@pytest.mark.parametrize("is_shape", [False, True])
def test_bitsandbytes_runs_on_the_card(llama, quantization, is_shape):
    model, engine = ("shape:2x4x256", "auto") if is_shape else (llama, "generate")
    (case,) = run_cases(model=model, target="cuda", dtype="auto", engine=engine, quantize=quantization)
    assert (case.status, case.reason, case.observed["layers_quantized"]) == ("ok", None, 14)
    assert "cuda" in case.observed["quantization_kernel"]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_integer_weights_give_the_same_tokens_compiled_as_restored(tmp_path, family, quantization):
    flags = {"model": save_checkpoint(tmp_path, family), "batch_size": 3, "quantize": quantization}
    eager, compiled = run_cases(target="cuda", engine="eager,compiled", **flags)
    assert (compiled.status, compiled.reason, compiled.variant.quantization_scheme) == ("ok", None, "weight-only")
    assert compiled.output_token_ids == eager.output_token_ids
    assert not {each.code for each in compiled.warnings} & {"restored_weights", "no_fused_step"}


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_fp8_passes_the_output_check_on_every_engine_or_the_card_is_too_old(tmp_path, family):
    folder = save_checkpoint(tmp_path, family, edit=randomize_vectors, initializer_range=0.05)
    flags = {"model": folder, "dtype": "bfloat16", "quantize": "fp8", "batch_size": 3}
    cases = run_cases(target="cuda", engine="generate,eager,compiled", **flags)
    if torch.cuda.get_device_capability() < (8, 9):
        assert all(case.status == "unsupported" and "8.9 or later" in case.reason for case in cases)
        return
    assert [(case.reason, case.variant.quantization_scheme) for case in cases] == [(None, "row-wise")] * 3
    assert [case.quality.verdict for case in check_here(cases, folder)] == ["pass"] * 3
    races = [each for name, each in cases[2].observed.get("kernel_races_us", {}).items() if name.endswith("in fp8")]
    assert bool(races) == (family == "qwen2")
    assert all(isinstance(time, float) for each in races for time in each.values())


def test_fp8_has_a_measured_ceiling(gpu):
    if reason := gpu.why_no_fp8():
        pytest.skip(reason)
    _, half, fp8 = measure_ceilings(gpu, ["bfloat16", "fp8"], None)
    assert fp8.dtype == "fp8" and fp8.value > half.value


def test_audio_replays_a_cuda_graph():
    (case,) = run_cases(target="cuda", workload="audio", model="shape:2x4x64", duration=1, engine="compiled")
    assert (case.status, case.reason, case.observed["cuda_graph"]) == ("ok", None, True)


def test_the_fused_vocoder_has_parity_under_cudnn_autotuning(tmp_path):
    plain, fused = run_cases(target="cuda", **random_vocoder(tmp_path))
    assert (fused.variant.engine, fused.quality.verdict, plain.observed["cudnn_autotuning"]) == (
        "compiled",
        "pass",
        True,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_both_engines_train_the_codebook_gpt(small_codebook_gpt, dtype):
    cases = train(small_codebook_gpt, target="cuda", engine="eager,compiled", dtype=dtype, grad_clip=1)
    assert [(case.status, case.reason, case.quality.verdict) for case in cases] == [("ok", None, "pass")] * 2


@pytest.mark.parametrize("work", [{"workload": "train", "block_size": 64, "engine": "eager"}, {"engine": "compiled"}])
def test_a_profile_ranks_by_device_time(llama, work):
    profile = profile_of(model=llama, target="cuda", **work).profile
    assert "host only" not in profile.note and all(table.operators[0].device_s > 0 for table in profile.tables)
