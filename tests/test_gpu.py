"""What only a real NVIDIA card can show. `scripts/gpu-check` runs these."""

import time
from importlib.util import find_spec

import psutil
import pytest
import torch

from genbench.models.loading import load_model
from genbench.report.schema import Unknown
from genbench.runner.measure import measure
from genbench.spec.errors import Unsupported
from genbench.targets import open_target
from genbench.targets.ceilings import measure_ceilings
from genbench.workloads.reference import Reference
from support.running import ONCE, assert_refused, assignment, genbench, profile_of, run_cases, strict_json
from support.tiny import save_checkpoint
from support.training import train
from support.vocoders import random_vocoder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.fixture
def gpu():
    return open_target("cuda")


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_every_engine_gives_the_cpus_tokens_in_float32(tmp_path, family):
    flags = {"model": save_checkpoint(tmp_path, family), "batch_size": 2, "iterations": 2}
    (cpu,) = run_cases(engine="generate", **flags)
    cases = run_cases(target="cuda", engine="generate,eager,compiled", **flags)
    assert [(case.status, case.reason) for case in cases] == [("ok", None)] * 3
    assert [(case.work, case.output_token_ids) for case in cases] == [(cpu.work, cpu.output_token_ids)] * 3
    assert cases[2].observed["cuda_graph"] and cases[2].samples[0].warmup == []


def test_each_case_of_a_worker_gets_its_own_graph_and_its_own_peak():
    flags = {"model": "shape:2x8x512", "dtype": "auto", "batch_size": 32, "new_tokens": "200,20"}
    long, short = run_cases(target="cuda", engine="compiled", **flags)
    assert [(case.status, case.reason) for case in (long, short)] == [("ok", None)] * 2
    peaks = [case.metrics["peak_memory_bytes"].value for case in (long, short)]
    assert peaks[0] - peaks[1] > 0.8 * (long.observed["kv_cache_bytes"] - short.observed["kv_cache_bytes"])
    assert long.observed["decode_attention_kernel"] and long.observed["prefill_attention_kernel"]


def test_nvml_finds_the_card_and_counts_at_least_the_allocators_memory(gpu):
    held = torch.ones(2**28, device=gpu.device)
    gpu.synchronize()
    assert gpu.describe()[0].details["max_sm_clock_hz"] > 1e8
    assert gpu.read().values["device_memory_bytes"] >= gpu.memory_in_use() >= held.nbytes


def test_no_clock_is_read_while_the_device_is_busy(gpu):
    idle_at_each_reading = []

    class Queued:
        def prime(self):
            pass

        def graphs_compiled(self):
            return 0

        def run(self, stamp):
            torch.cuda._sleep(10**8)
            stamp()

    def clock():
        idle_at_each_reading.append(torch.cuda.current_stream().query())
        return time.perf_counter()

    measure(Queued(), gpu, 0, 1, lambda _: None, clock)
    assert len(idle_at_each_reading) >= 2 and all(idle_at_each_reading)


def test_the_measured_ceilings_are_near_the_datasheets_and_never_far_above(gpu):
    stated = {(each.quantity, each.dtype): each.value for each in gpu.datasheet_ceilings([])}
    if not stated:
        pytest.skip("there is no datasheet for this card")
    for ceiling in measure_ceilings(gpu, ["float32", gpu.default_dtype()], None):
        # Above it, the data sat in a cache or the clock did not wait. A power cap can hold a card far below it.
        assert 0.2 < ceiling.value / stated[ceiling.quantity, ceiling.dtype] < 1.2, ceiling


def test_the_power_behind_a_cases_energy_is_within_the_cards_limit(gpu):
    (case,) = run_cases(model="shape:2x4x256", target="cuda", engine="eager")
    energy = case.samples[0].energy
    if isinstance(energy, Unknown):
        pytest.skip(energy.reason)
    assert 5 < energy.energy_j / energy.window_s < 1.2 * gpu.describe()[0].details["power_limit_w"]


def test_the_reference_scores_as_it_does_on_the_cpu(gpu, llama):
    info, rows = assignment(model=llama).model, ([[0, 5, 9]], [[7, 300, 2]])
    here, there = (Reference(info, each, trust_remote_code=False).regrets(*rows) for each in (open_target("cpu"), gpu))
    assert there[0] == pytest.approx(here[0], abs=1e-2)


def test_a_step_that_waits_for_the_device_is_refused_and_the_next_capture_works(gpu):
    value = torch.ones(1, device=gpu.device)
    with pytest.raises(Unsupported, match="no CUDA graph"):
        gpu.capture(lambda: value.item())
    replay = gpu.capture(lambda: value * 2)
    value.fill_(21)
    assert replay().item() == 42


def test_a_shape_has_the_cpus_weights(gpu):
    wanted = assignment(model="shape:2x4x256", dtype="float16")
    here, there = (load_model(wanted, target).module.state_dict() for target in (open_target("cpu"), gpu))
    assert all(there[name].is_cuda and torch.equal(tensor, there[name].cpu()) for name, tensor in here.items())


def test_a_shape_is_never_held_whole_on_the_host(gpu):
    wanted, host = assignment(model="shape:llama-3.2-1b", target="cuda"), open_target("cpu")
    host.reset_peak_memory()
    before = psutil.Process().memory_info().rss
    loaded = load_model(wanted, gpu)
    if host.peak_memory() is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert host.peak_memory() - before < loaded.weights_bytes / 2


@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")
@pytest.mark.parametrize("quantization", ["bnb-int8", "bnb-nf4"])
@pytest.mark.parametrize("is_shape", [False, True])
def test_bitsandbytes_runs_on_the_card(llama, quantization, is_shape):
    model, engine = ("shape:2x4x256", "auto") if is_shape else (llama, "generate")
    (case,) = run_cases(model=model, target="cuda", dtype="auto", engine=engine, quantize=quantization)
    assert (case.status, case.reason, case.observed["layers_quantized"]) == ("ok", None, 14)
    assert "cuda" in case.observed["quantization_kernel"]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_weights_give_the_same_tokens_compiled_as_restored(llama, quantization):
    eager, compiled = run_cases(model=llama, target="cuda", engine="eager,compiled", quantize=quantization)
    assert (compiled.status, compiled.reason, compiled.variant.quantization_scheme) == ("ok", None, "weight-only")
    assert compiled.output_token_ids == eager.output_token_ids


def test_running_out_of_memory_costs_one_case(gpu):
    # Each row's cache takes 64 layers x 2 x 1,024 wide x 4 bytes x 4,002 tokens, which is 2.1 GB.
    rows = gpu.describe()[0].memory_bytes // (2 * 10**9) + 1
    work = f"--model shape:64x8x1024 --dtype float32 --prompt-tokens 4000 --new-tokens 2 --batch-size {rows},1"
    done = genbench(f"text --target cuda --engine generate {work} {ONCE} --output -")
    assert (done.returncode, [case["status"] for case in strict_json(done.stdout)["cases"]]) == (0, ["oom", "ok"])


def test_a_hidden_card_is_no_card():
    assert_refused(genbench("detect --target cuda", env={"CUDA_VISIBLE_DEVICES": ""}), "hides every GPU")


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


def test_a_batch_is_uploaded_without_waiting_for_the_card(gpu):
    batch = torch.arange(4096)
    gpu.upload(batch)
    torch.cuda._sleep(2 * 10**9)
    uploaded = gpu.upload(batch)
    assert not torch.cuda.current_stream().query() and torch.equal(uploaded.cpu(), batch)


@pytest.mark.parametrize("work", [{"workload": "train", "block_size": 64, "engine": "eager"}, {"engine": "compiled"}])
def test_a_profile_ranks_by_device_time(llama, work):
    profile = profile_of(model=llama, target="cuda", **work).profile
    assert "host only" not in profile.note and all(table.operators[0].device_s > 0 for table in profile.tables)
