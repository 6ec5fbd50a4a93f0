"""`compiled` on a CPU, where torch.compile makes the step."""

import pytest
import torch

from genbench.engines.inductor import InductorBackend
from support.buggy_engines import poison_cache
from support.running import run_cases
from support.tiny import randomize_vectors, save_checkpoint


@pytest.mark.slow
def test_one_row_is_compiled_as_multiply_and_sum_with_the_same_tokens(tmp_path, general_path):
    folder = save_checkpoint(tmp_path, "qwen2", edit=randomize_vectors)
    generate, compiled = run_cases(model=folder, engine="generate,auto")
    assert (compiled.variant.engine, compiled.observed["multiply_and_sum_layers"]) == ("compiled", 15)
    assert compiled.output_token_ids == generate.output_token_ids


@pytest.mark.slow
def test_ten_shapes_all_run_compiled_code_from_one_graph(llama, general_path):
    # An earlier test's graph would serve too.
    torch.compiler.reset()
    cases = run_cases(model=llama, engine="generate,compiled", prompt_tokens="1..46+5", new_tokens=4)
    baseline, compiled = cases[:10], cases[10:]
    assert [case.observed["compiled_phases"] for case in compiled] == [["decode"]] * 10
    assert [case.observed["graphs_compiled"] for case in compiled] == [1] + [0] * 9
    assert [case.output_token_ids for case in compiled] == [case.output_token_ids for case in baseline]
    assert compiled[0].metrics["compile_s"].value > 0
    assert "reused" in compiled[1].metrics["compile_s"].reason


def test_with_compiling_switched_off_the_case_says_so(llama):
    with torch._dynamo.config.patch(disable=True):
        asked, auto = run_cases(model=llama, engine="compiled,auto")
    assert asked.status == "unsupported" and "TORCH_COMPILE_DISABLE" in asked.reason
    assert (auto.status, auto.variant.engine, auto.fallbacks[0].engine) == ("ok", "eager", "compiled")
    assert "compiled_phases" not in auto.observed


def test_a_step_that_silently_runs_eagerly_is_not_called_compiled(llama, general_path):
    with torch.compiler.set_stance("force_eager"):
        (case,) = run_cases(model=llama, engine="compiled")
    assert case.status == "unsupported"


def test_auto_runs_eager_where_the_model_cannot_compile(tmp_path, general_path):
    # Dynamic rotary scaling branches on the positions' values, which a whole graph cannot hold.
    folder = save_checkpoint(tmp_path, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    generate, auto = run_cases(model=folder, engine="generate,auto")
    assert (auto.status, auto.variant.engine) == ("ok", "eager")
    assert "torch.compile failed" in auto.fallbacks[0].reason
    assert auto.output_token_ids == generate.output_token_ids


def test_a_full_disk_while_compiling_is_an_error_and_no_reason_to_fall_back(llama, monkeypatch, general_path):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(InductorBackend, "_run", full)
    with pytest.raises(OSError, match="No space left"):
        run_cases(model=llama)


@pytest.mark.slow
def test_compiled_code_sees_nan_too(llama, monkeypatch, general_path):
    poison_cache(monkeypatch)
    (case,) = run_cases(model=llama, engine="compiled", batch_size=2)
    assert case.status == "invalid" and "row 1" in case.reason and "step 5" in case.reason
