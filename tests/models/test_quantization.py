import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from genbench.core.errors import BadInput
from genbench.models import quantization
from support.models import loaded
from support.running import case_config, resolve, run_cases
from support.tiny import make_tokenizer, save_checkpoint

KINDS = ["bnb-int8", "bnb-nf4", "bnb-fp4"]
STORED = {
    "bnb-int8": {"load_in_8bit": True},
    "bnb-nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    },
}


@pytest.fixture(params=STORED)
def stored(request, llama, tmp_path):
    quantization.import_bitsandbytes()
    config = BitsAndBytesConfig(**STORED[request.param])
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, device_map="cpu", dtype="bfloat16")
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    return request.param, tmp_path


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("random_weights", ["no", "yes"])
@pytest.mark.slow
def test_quantizing_replaces_every_linear_layer_but_the_head(llama, kind, random_weights):
    plain, generate, eager = (
        *run_cases(model=llama, engine="generate", random_weights=random_weights),
        *run_cases(model=llama, engine="generate,eager", quantize=kind, random_weights=random_weights),
    )
    assert (plain.variant.quantization, plain.observed["layers_quantized"]) == ("none", 0)
    assert (eager.status, eager.variant.quantization, eager.observed["layers_quantized"]) == ("ok", kind, 14)
    assert eager.observed["quantization_kernel"]
    assert eager.work == plain.work and eager.output_token_ids == generate.output_token_ids
    # The layers hold 73,728 values in 1,024 rows; int8 has a scale a row, and 4 bits one for 64 values.
    quantized = 73_728 + 4 * 1024 if kind == "bnb-int8" else 73_728 // 2 + 4 * 73_728 // 64
    unquantized = plain.metrics["weights_bytes"].value - 4 * 73_728
    # Code tables add a little, and the AVX-512 kernel halves the scales.
    assert eager.metrics["weights_bytes"].value - unquantized == pytest.approx(quantized, rel=0.06)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_quantized_shape_equals_its_weights_quantized_by_transformers(tmp_path, kind, family):
    folder = save_checkpoint(tmp_path / "config", family)
    loaded(folder, "none", random_weights="yes").module.save_pretrained(tmp_path / "drawn")
    make_tokenizer().save_pretrained(tmp_path / "drawn")
    ours, theirs = loaded(folder, kind, random_weights="yes"), loaded(tmp_path / "drawn", kind)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(ours.module(ids).logits, theirs.module(ids).logits)
    assert (ours.weights_bytes, ours.observed) == (theirs.weights_bytes, theirs.observed)


@pytest.mark.parametrize("kind", ["bnb-int8", "bnb-nf4"])
@pytest.mark.slow
def test_auto_runs_a_quantized_model_and_names_the_engine(llama, kind):
    generate, auto = run_cases(model=llama, engine="generate,auto", quantize=kind)
    assert (auto.status, auto.output_token_ids) == ("ok", generate.output_token_ids)
    assert (auto.variant.engine == "compiled") == ("compiled_phases" in auto.observed) == (not auto.fallbacks)


def test_four_bits_run_on_inputs_that_are_no_whole_blocks(tmp_path):
    folder, ids = save_checkpoint(tmp_path, "llama", intermediate_size=96), torch.arange(2, 10)[None]
    plain, quantized = (loaded(folder, kind).module(ids).logits for kind in ("none", "bnb-nf4"))
    assert torch.cosine_similarity(plain.flatten(), quantized.flatten(), 0) > 0.7


def test_a_quantized_checkpoint_gives_the_label(stored):
    kind, folder = stored
    unasked, asked = (run_cases(model=folder, engine="eager", quantize=flag)[0] for flag in (None, kind))
    assert (unasked.status, unasked.variant, unasked.observed["layers_quantized"]) == ("ok", asked.variant, 14)
    assert unasked.variant.quantization == kind


@pytest.mark.parametrize("flag", ["none", "bnb-fp4"])
def test_a_flag_that_contradicts_the_checkpoint_is_refused(stored, flag):
    kind, folder = stored
    with pytest.raises(BadInput, match=f"already quantized as {kind}, so it cannot run as {flag}"):
        resolve(model=folder, quantize=flag)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_a_quantized_checkpoint_computes_in_the_dtype_on_the_label(stored, name):
    (kind, folder), dtype = stored, getattr(torch, name)
    model = loaded(folder, kind, name).module
    assert {getattr(module, "compute_dtype", dtype) for module in model.modules()} == {dtype}
    assert {each.dtype for each in model.parameters() if each.is_floating_point()} == {dtype}
    assert model(torch.arange(4)[None]).logits.dtype == dtype


def test_a_quantized_config_runs_on_random_weights(stored):
    kind, folder = stored
    (case,) = run_cases(model=folder, engine="generate", random_weights="yes")
    assert (case.status, case.variant.quantization, case.observed["layers_quantized"]) == ("ok", kind, 14)


def test_a_model_with_no_linear_layer_is_unsupported(tmp_path):
    (case,) = run_cases(model=save_checkpoint(tmp_path, "gpt2", n_layer=0), engine="generate", quantize="bnb-nf4")
    assert case.status == "unsupported" and "no plain linear layer" in case.reason


@pytest.mark.parametrize("flags", [{"engine": "neuron"}, {"engine": "neuron", "quantize": "int4"}])
def test_a_variant_that_cannot_run_is_a_finding_not_bad_input(flags):
    assert resolve(model="shape:1x1x64", **flags).cases[0].status == "unsupported"


@pytest.mark.parametrize("kind", ["none", *KINDS])
def test_the_size_is_known_before_loading(kind):
    info, model = case_config(model="shape:2x4x256").model, loaded("shape:2x4x256", kind)
    assert info.weights_bytes("float32", kind) == pytest.approx(model.weights_bytes, rel=0.001)


def test_importing_bitsandbytes_asks_the_hub_for_nothing_on_a_bfloat16_cpu(hub):
    # An import would find tests/kernels.
    if not list(metadata.distributions(name="kernels")):
        pytest.skip("bitsandbytes asks the Hub only where the kernels package is installed")
    absent_cpu = """
import ctypes
look_up = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda lib, name: (lambda: True) if name == "has_avx512bf16_cpu" else look_up(lib, name)
"""

    def requests_made_by(statement):
        subprocess.run([sys.executable, "-c", absent_cpu + statement], env=os.environ | hub.env, check=True)
        return [path for _, path in hub.requests]

    assert requests_made_by("from genbench.models.quantization import *; import_bitsandbytes(); import kernels") == []
    assert any("kernels-community" in path for path in requests_made_by("import bitsandbytes"))
