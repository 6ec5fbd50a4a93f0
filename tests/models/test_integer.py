"""`--quantize int8` and `int4`, on genbench's own kernel and on torch's."""

import pytest
import torch
from transformers.models.xglm import modeling_xglm

from genbench.core.errors import BadInput
from genbench.report.labels import case_labels, variant_label
from support.fake_gpu import replay_like_a_gpu
from support.kernels import needs_kernels, use_instructions
from support.models import loaded
from support.running import case_config, resolve, run_cases
from support.tiny import make_tokenizer, randomize_vectors, save_checkpoint

KINDS = ["int8", "int4"]


@pytest.fixture(params=[pytest.param("dynamic", marks=needs_kernels), "weight-only"])
def scheme(request, monkeypatch):
    if request.param == "weight-only":
        use_instructions(monkeypatch, None)
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_the_variant_says_which_scheme_ran(llama, scheme, kind):
    generate, eager = run_cases(model=llama, engine="generate,eager", quantize=kind)
    assert (eager.status, eager.variant.quantization, eager.variant.quantization_scheme) == ("ok", kind, scheme)
    assert (eager.observed["layers_quantized"], eager.observed["head_quantization"]) == (15, "int8")
    assert eager.observed["quantization_kernel"].startswith("genbench's" if scheme == "dynamic" else "torch's")
    assert f"{kind} {scheme}" == case_labels(eager)["quantization"] in variant_label(eager.variant)
    assert eager.output_token_ids == generate.output_token_ids
    assert [each.code for each in eager.warnings] == ([] if scheme == "dynamic" else ["restored_weights"])


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.03), ("int4", 0.25)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "xglm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_the_logits_stay_near_the_checkpoints(tmp_path, scheme, kind, limit, family, dtype):
    folder = save_checkpoint(tmp_path, family, edit=randomize_vectors, initializer_range=0.05, tie_word_embeddings=True)
    ids, model = torch.arange(30)[None], loaded(folder, kind, dtype).module
    expected, found = loaded(folder, "none").module(ids).logits, model(ids).logits
    assert found.dtype == model.dtype == getattr(torch, dtype)
    assert 0 < (found - expected).norm() / expected.norm() < limit


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_quantized_shape_equals_its_weights_quantized_from_a_checkpoint(tmp_path, scheme, kind, family):
    folder = save_checkpoint(tmp_path / "config", family)
    loaded(folder, "none", random_weights="yes").module.save_pretrained(tmp_path / "drawn")
    make_tokenizer().save_pretrained(tmp_path / "drawn")
    shape, saved = loaded(folder, kind, random_weights="yes"), loaded(tmp_path / "drawn", kind)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(shape.module(ids).logits, saved.module(ids).logits)
    assert (shape.weights_bytes, shape.observed) == (saved.weights_bytes, saved.observed)


@pytest.mark.parametrize(("kind", "body_bytes"), [("int8", 73_728 + 4 * 1024), ("int4", 73_728 * 5 // 8)])
@pytest.mark.parametrize("tied", [True, False])
def test_bytes_and_flops_are_counted_as_held_and_a_tied_table_once(tmp_path, scheme, kind, body_bytes, tied):
    folder = save_checkpoint(tmp_path, tie_word_embeddings=tied)
    plain, case = run_cases(model=folder, engine="eager", quantize=f"none,{kind}")
    # The layers hold 73,728 values in 1,024 rows. The head is 512 by 64, and there are five norms.
    read = body_bytes + 512 * (64 + 4) + 5 * 64 * 4
    assert case.metrics["weights_bytes"].value == read + (0 if tied else 512 * 64 * 4)
    assert case.observed["step_weight_bytes"] == read + 64 * (1 if tied else 4)
    assert case.observed["prefill_flops"] == plain.observed["prefill_flops"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_size_is_known_before_loading(kind):
    info, model = case_config(model="shape:2x4x256").model, loaded("shape:2x4x256", kind)
    assert info.weights_bytes("float32", kind) == pytest.approx(model.weights_bytes, rel=0.005)


@pytest.mark.parametrize("shape", ["smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"])
def test_int4_takes_under_45_percent_of_bfloat16(shape):
    info = case_config(model=f"shape:{shape}", quantize="int4").model
    assert info.weights_bytes("bfloat16", "int4") < 0.45 * info.weights_bytes("bfloat16", "none")


@needs_kernels
@pytest.mark.slow
def test_another_architecture_calls_the_kernel_from_its_compiled_graph(tmp_path):
    eager, auto = run_cases(model=save_checkpoint(tmp_path, "gpt2"), engine="eager,auto", quantize="int8")
    assert (auto.variant.engine, auto.observed["decode_kernel"], auto.warnings) == ("compiled", "torch.compile", [])
    assert auto.output_token_ids == eager.output_token_ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_gpus_step_is_one_graph_and_says_when_it_restores_the_weights(llama, monkeypatch, traced_only, kind):
    use_instructions(monkeypatch, None)
    cases = run_cases(
        model=llama, engine="eager,compiled", quantize=kind, batch_size="1,2", adjust_target=replay_like_a_gpu
    )
    assert [case.output_token_ids for case in cases[2:]] == [case.output_token_ids for case in cases[:2]]
    assert [(case.observed["cuda_graph"], len(case.warnings)) for case in cases[2:]] == [(True, 0), (True, 1)]


def test_mamba_keeps_the_small_layer_whose_weight_it_reads(tmp_path):
    (case,) = run_cases(model=save_checkpoint(tmp_path, "mamba"), engine="generate", quantize="int8")
    assert (case.status, case.observed["layers_quantized"]) == ("ok", 7)


def test_a_model_that_multiplies_by_a_layers_weight_itself_is_unsupported(tmp_path):
    folder = save_checkpoint(tmp_path, "bloom", pretraining_tp=2, slow_but_exact=True)
    (case,) = run_cases(model=folder, engine="generate", quantize="int8")
    assert case.status == "unsupported" and "does not run on int8 layers" in case.reason


@needs_kernels
def test_without_a_compiler_no_engine_runs_them_in_another_way(llama, monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent")
    with pytest.raises(BadInput, match=r"/nonexistent does not work.*int8"):
        resolve(model=llama, engine="eager", quantize="int8")


def test_a_model_that_edits_its_weights_as_it_runs_is_unsupported(tmp_path):
    (case,) = run_cases(model=save_checkpoint(tmp_path, "rwkv", rescale_every=1), engine="generate", quantize="int8")
    assert case.status == "unsupported" and "edits its weights" in case.reason


@pytest.mark.parametrize("plain_lookup", [True, False])
def test_a_scaled_table_is_read_from_the_head_and_any_other_is_counted(tmp_path, monkeypatch, plain_lookup):
    if not plain_lookup:
        monkeypatch.setattr(modeling_xglm.XGLMScaledWordEmbedding, "__module__", "a_models_own_code")
    folder = save_checkpoint(tmp_path, "xglm")
    info, model = case_config(model=folder).model, loaded(folder, "int8")
    assert model.module.get_input_embeddings().weight.numel() == (0 if plain_lookup else 512 * 64)
    assert info.weights_bytes("float32", "int8") == pytest.approx(model.weights_bytes, rel=0.06)


@needs_kernels
def test_the_shared_kernel_is_no_engines_compile_time(llama):
    cases = run_cases(model=llama, engine="eager", quantize="int8", batch_size="1,2")
    assert [case.metrics["compile_s"].reason for case in cases] == ["this engine compiles nothing"] * 2
