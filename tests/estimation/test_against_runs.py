"""An estimate's sizes and bounds, against what real runs load and against published speeds."""

from copy import deepcopy
from itertools import product

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import genbench
from genbench.core.plan import QUANTIZATIONS
from genbench.core.report import Ceiling
from genbench.estimation.bounds import Needs, storage_on
from genbench.estimation.configs import read_models
from genbench.estimation.machines import local_machine
from genbench.models.loader import load_model
from genbench.targets.cpu.target import CpuTarget
from support.architectures import LLAMA_2_7B, LLAMA_2_70B, TINY, save_config
from support.reports import report
from support.running import case_config, plan, run_cases
from support.tiny import make_tokenizer

KINDS = {
    "dense": "llama dense",
    "grouped-query": "llama",
    "sliding-window": "gemma2",
    "mixture-of-experts": "mixtral",
    "latent-attention": "deepseek_v3",
}
IS_OLD = transformers.__version__.startswith("4.")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def saved(name):
        if name not in folders:
            folders[name] = folder = tmp_path_factory.mktemp("model")
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(TINY[name]))).save_pretrained(folder)
            make_tokenizer().save_pretrained(folder)
        return folders[name]

    return saved


def row_here(model, **options):
    """Through a report of this machine, since how some formats are held depends on the CPU."""
    here = report()
    here.environment.devices = CpuTarget().describe()
    here.environment.ceilings = [Ceiling(quantity="bytes_per_s", value=1e10, kind="measured", source="made up")]
    return genbench.estimate(model, reports=here, prompt_tokens=12, new_tokens=10, **options)["estimates"][-1]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_and_cache_are_those_of_a_run(checkpoint, kind):
    folder = checkpoint(KINDS[kind])
    (case,) = run_cases(model=folder, engine="eager", batch_size=3)
    row = row_here(folder, dtype="float32")
    assert row["weights_bytes"] == pytest.approx(case.metrics["weights_bytes"].value, rel=1e-9)
    if not (IS_OLD and kind == "latent-attention"):
        # The last token is never fed back.
        assert case.observed["kv_cache_bytes"] / row["kv_bytes_per_token"] in (3 * 21, 3 * 22)


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *product([*KINDS.values(), "gpt2", "qwen2_moe"], QUANTIZATIONS),
        *product(["falcon", "gpt_oss", "llama4_text", "gemma3_text"], ["int8", "int4"]),
    ],
)
def test_each_quantization_loads_the_bytes_that_were_estimated(checkpoint, name, quantization, monkeypatch):
    if IS_OLD and quantization not in ("none", "int8", "int4") and name in ("mixtral", "deepseek_v3", "qwen2_moe"):
        pytest.skip("transformers 4 keeps experts as linear layers, which are then quantized too")
    if name == "qwen2_moe" and quantization in ("bnb-nf4", "bnb-fp4"):
        pytest.skip("on some CPUs bitsandbytes cannot run its layer of one output")
    if (name, quantization) == ("deepseek_v3", "bnb-int8"):
        # It loads, and then fails at the first call: that layer takes no input of four dimensions.
        monkeypatch.setattr("genbench.models.quantization.BnbQuantizer.repack", lambda *_: None)
    # No CPU passes fp8's check before a run, though its layers load there.
    config = case_config(model=checkpoint(name), dtype="bfloat16", prompt_tokens=4, new_tokens=2)
    with torch.no_grad():
        loaded = load_model(config.model_copy(update={"quantization": quantization}), CpuTarget())
    counted = row_here(checkpoint(name), dtype="bfloat16", quantize=quantization)["weights_bytes"]
    (model,) = read_models([plan(model=checkpoint(name)).cases[0].work.model]).values()
    if quantization == "fp8" and model.architecture.has_experts:
        # An estimate has a server's fp8 there, and the forecast this one.
        storage = storage_on(local_machine("cpu", None), model, "bfloat16", quantization)
        counted = Needs.of(model, storage, 12, 10).weights_bytes
    assert counted == pytest.approx(loaded.weights_bytes, rel=0.01)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4", "bnb-int8", "bnb-nf4"])
@pytest.mark.parametrize("name", ["llama dense", "mistral"])
def test_the_bounds_count_what_the_measured_shares_do(checkpoint, name, quantization):
    (case,) = run_cases(model=checkpoint(name), engine="generate", quantize=quantization, batch_size=2)
    (model,) = read_models([plan(model=checkpoint(name)).cases[0].work.model]).values()
    needs = Needs.of(model, storage_on(local_machine("cpu", None), model, "float32", quantization), 12, 10)
    assert 2 * needs.prefill_flops == case.observed["prefill_flops"]
    read = case.observed["step_weight_bytes"] + case.observed["step_kv_bytes"]
    assert needs.pass_bytes + 2 * needs.row_step_bytes == pytest.approx(read, rel=1e-5)


def test_inferentia2_as_published_does_not_beat_the_bound():
    """optimum-neuron's benchmark of Llama-3.1-8B on 8 cores. Its shortest prompt is 256 tokens, padded to 4,096."""
    for prompt_tokens in (256, 4096 - 256):
        options = {"instance_type": "inf2.48xlarge", "cores": 8, "prompt_tokens": prompt_tokens, "new_tokens": 256}
        (row,) = genbench.estimate("shape:llama-3.1-8b", max_ttft=0.322, max_tpot=0.0245, **options)["estimates"]
        assert (row["devices"], row["ruled_out"]) == (4, None)
        assert row["min_ttft_s"] < 0.322 and 0.004 < row["min_tpot_s"] < 0.0245


@pytest.mark.parametrize(
    ("config", "quantization", "gpus", "tokens_per_s"),
    [
        (LLAMA_2_7B, "none", 1, 104.9),
        (LLAMA_2_7B, "int8", 1, 155.58),
        (LLAMA_2_7B, "int4", 1, 196.8),
        (LLAMA_2_7B, "none", 8, 328.43),
        (LLAMA_2_70B, "none", 2, 21.32),
        (LLAMA_2_70B, "int8", 1, 19.13),
    ],
)
def test_gpt_fast_on_a100s_does_not_beat_the_bound(tmp_path, config, quantization, gpus, tokens_per_s):
    """From its README, for a prompt of 5 tokens."""
    options = {"instance_type": "p4de.24xlarge", "tensor_parallel": gpus, "quantize": quantization, "prompt_tokens": 5}
    (row,) = genbench.estimate(save_config(tmp_path, config), **options)["estimates"]
    # It reaches two thirds of the bandwidth at best, and a quarter on 8 cards.
    assert 0.25 < tokens_per_s * row["min_tpot_s"] < 0.75


@pytest.mark.parametrize(("name", "quantization"), [("gpt_oss", "int4"), ("deepseek_v3", "int8"), ("falcon", "int8")])
def test_a_quantized_run_reads_no_less_than_its_bound(checkpoint, name, quantization):
    lone, batch = run_cases(model=checkpoint(name), engine="generate", quantize=quantization, batch_size="1,3")
    (model,) = read_models([plan(model=checkpoint(name)).cases[0].work.model]).values()
    needs = Needs.of(model, storage_on(local_machine("cpu", None), model, "float32", quantization), 12, 10)
    first, second = (case.observed["step_weight_bytes"] + case.observed["step_kv_bytes"] for case in (lone, batch))
    assert needs.prefill_flops == lone.observed["prefill_flops"]
    assert needs.pass_bytes + needs.row_step_bytes == pytest.approx(first, rel=1e-5)
    assert needs.pass_bytes + 3 * needs.row_step_bytes <= second + 1


@pytest.mark.skipif(IS_OLD, reason="the Neuron image has no compressed-tensors")
@pytest.mark.parametrize(
    ("save", "arguments"),
    [("awq", ()), ("awq", ("mixtral",)), ("fp8", ()), ("mxfp4", ()), ("compressed", ("W8A8",))],
)
def test_a_stored_format_is_held_and_read_as_the_forecast_says(tmp_path, save, arguments):
    from support import stored

    getattr(stored, f"save_{save}")(tmp_path, *arguments)
    (case,) = run_cases(model=tmp_path, engine="generate")
    (model,) = read_models([plan(model=tmp_path).cases[0].work.model]).values()
    own, served = (
        Needs.of(model, storage_on(local_machine("cpu", None), model, "float32", model.stored, is_served=each), 12, 10)
        for each in (False, True)
    )
    assert model.stored == case.variant.quantization and own.prefill_flops == case.observed["prefill_flops"]
    assert own.weights_bytes == pytest.approx(case.metrics["weights_bytes"].value, rel=1e-3)
    read = case.observed["step_weight_bytes"] + case.observed["step_kv_bytes"]
    assert own.pass_bytes + own.row_step_bytes == pytest.approx(read, rel=1e-3)
    assert served.pass_bytes <= own.pass_bytes
