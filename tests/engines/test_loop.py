"""Our own loop beside `generate`: its tokens, its cache, its prefill, and the engine that `auto` comes to."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from genbench.engines import parts
from genbench.engines.cache import CachedModel
from genbench.engines.parts import Chunk, largest_chunk
from support import faulty_model, tiny
from support.running import ONCE, check_here, genbench, run_cases, strict_json
from support.tiny import EOS, edit_json, save_checkpoint

ALL = "generate,eager,compiled"
# Rotary schemes whose frequencies depend on the length.
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SWITCH = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
SWITCHING = {
    "phi3": ("phi3", SWITCH | {"rope_scaling": dict(LONGROPE), "pad_token_id": 2}),
    "longrope": ("llama", SWITCH | {"rope_scaling": LONGROPE | {"original_max_position_embeddings": 32}}),
    "dynamic": ("llama", {"max_position_embeddings": 32, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def greedy_without_cache(folder, row, count):
    model, ids = AutoModelForCausalLM.from_pretrained(folder), list(row)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(row) :]


@pytest.mark.parametrize("family", ["llama", slow("qwen2"), slow("mistral"), slow("gemma2"), slow("gpt2")])
def test_every_engine_gives_each_row_the_tokens_of_that_prompt_run_alone(tmp_path, request, family):
    # The kernels have no ReLU, so this is a sliding window on the general path.
    config = {"hidden_activation": "relu"} if family == "gemma2" else {}
    if config:
        # Its two graphs take longer to build than all the others.
        request.getfixturevalue("traced_only")
    # 12 + 10 tokens cross the sliding window of 16. No tokenizer here has a pad token.
    folder = save_checkpoint(tmp_path, family, **config)
    cases = run_cases(model=folder, engine=ALL, batch_size=2, iterations=2)
    expected = [greedy_without_cache(folder, row, 10) for row in cases[0].prompt_token_ids]
    assert len(set(expected[0])) > 3 and expected[0] != expected[1]
    assert [(case.variant.engine, case.status, case.warnings) for case in cases] == [
        (name, "ok", []) for name in ALL.split(",")
    ]
    assert [case.output_token_ids for case in cases] == [expected] * 3
    assert cases[2].samples[0].warmup == [], "it compiled while being timed"


def test_one_new_token_is_not_called_compiled_on_the_general_path(tmp_path):
    (case,) = run_cases(model=save_checkpoint(tmp_path, "gpt2"), new_tokens=1)
    assert (case.status, case.variant.engine) == ("ok", "eager")
    assert "no compiled code would run" in case.fallbacks[0].reason


def test_auto_runs_generate_on_a_model_with_no_kv_cache(tmp_path):
    asked, auto = run_cases(model=save_checkpoint(tmp_path, "mamba"), engine="eager,auto")
    assert asked.status == "unsupported"
    assert (auto.status, auto.variant.engine) == ("ok", "generate")
    assert [fallback.engine for fallback in auto.fallbacks] == ["compiled", "eager"]


def test_a_loop_that_would_give_wrong_logits_is_refused(llama, monkeypatch):
    forward = CachedModel.forward

    def forgetful(self, ids, positions, filled, cache):
        return forward(self, ids, positions, filled, [torch.zeros_like(buffer) for buffer in cache])

    monkeypatch.setattr(CachedModel, "forward", forgetful)
    (case,) = run_cases(model=llama, engine="eager")
    assert case.status == "unsupported" and "other logits" in case.reason


@pytest.mark.slow
def test_eos_is_ignored_and_never_suppressed(tmp_path, traced_only):
    def prefer_eos(model):
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(100 * model.lm_head.weight[EOS])

    cases = run_cases(model=save_checkpoint(tmp_path, "gpt2", edit=prefer_eos), engine=ALL)
    assert [case.output_token_ids for case in cases] == [[[EOS] * 10]] * 3
    assert cases[2].observed["multiply_and_sum_layers"] == 1, "of GPT-2's layers, only the head is linear"


@pytest.mark.processes
@pytest.mark.slow
def test_the_memory_of_generating_is_the_cases_own():
    """In a worker: other tests' refused allocations move this thread to an arena whose top glibc does not trim."""
    work = "--model shape:8x4x256 --dtype float32 --engine compiled --prompt-tokens 2 --new-tokens 510,1022"
    cases = strict_json(genbench(f"text {work} {ONCE} --output -", cold=True).stdout)["cases"]
    # The first case compiles, and the compiler's code stays in memory.
    extra = [case["metrics"]["generation_memory_bytes"]["value"] for case in cases]
    assert [case["observed"]["kv_cache_bytes"] for case in cases] == [2**23, 2**24]
    assert 0.9 < extra[0] / 2**23 < 1.5 and 0.9 < extra[1] / 2**24 < 1.5


def test_a_checkpoints_sampling_settings_change_nothing(llama, tmp_path):
    hidden = {"do_sample": True, "num_beams": 4, "repetition_penalty": 9.0, "no_repeat_ngram_size": 1}
    (plain,) = run_cases(model=llama, engine="generate")
    folder = save_checkpoint(tmp_path)
    suppressed = plain.output_token_ids[0][:2]
    edit_json(folder / "generation_config.json", suppress_tokens=suppressed, use_cache=False, max_time=1e-9, **hidden)
    (case,) = run_cases(model=folder, engine="generate")
    assert (case.work, case.output_token_ids) == (plain.work, plain.output_token_ids)


def test_context_overflow_is_found_before_timing(tmp_path):
    fits, overflows, past_the_prose = run_cases(
        model=save_checkpoint(tmp_path, "gpt2"), engine="eager", prompt_tokens="48,60,99999", new_tokens=16
    )
    assert (fits.status, fits.model.context_length) == ("ok", 64)
    assert (overflows.status, overflows.samples) == ("unsupported", [])
    assert past_the_prose.status == "unsupported"
    assert "76" in overflows.reason and "64" in overflows.reason


@pytest.mark.parametrize("engine", ["generate", "eager"])
def test_nan_in_one_row_makes_the_case_invalid(faulty, engine):
    (case,) = run_cases(model=faulty, trust=True, engine=engine, prompt_tokens=faulty_model.NAN, batch_size=4)
    assert (case.status, case.quality.verdict) == ("invalid", "fail")
    assert "row 2" in case.reason and "step 5" in case.reason
    assert {metric.value for metric in case.metrics.values()} == {None}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize(("room", "rows"), [(1_500_000, 3), (250_000, 1)])
def test_prefill_is_chunked_where_memory_is_short(tmp_path, monkeypatch, family, room, rows):
    monkeypatch.setattr(parts, "activation_bytes_per_token", lambda *_, **__: 6000)

    def limit(target):
        target.available_memory = lambda: room

    folder = save_checkpoint(tmp_path, family)
    whole, chunked = run_cases(
        model=folder, engine="generate,eager", batch_size=5, prompt_tokens=37, adjust_target=limit
    )
    tokens = 37 if rows > 1 else 19
    observed = [chunked.observed[f"prefill_{name}"] for name in ("chunk_rows", "chunk_tokens", "chunks")]
    assert observed == [rows, tokens, 2 if rows > 1 else 10]
    assert chunked.output_token_ids == whole.output_token_ids


def test_a_prefill_that_runs_out_of_memory_is_retried_in_smaller_chunks(llama, monkeypatch):
    extend = CachedModel.extend

    def small_device(self, ids, start, cache):
        if ids.numel() > 30:
            raise torch.OutOfMemoryError
        return extend(self, ids, start, cache)

    monkeypatch.setattr(CachedModel, "extend", small_device)
    whole, chunked = run_cases(model=llama, engine="generate,eager", batch_size=8)
    assert (chunked.observed["prefill_chunks"], chunked.output_token_ids) == (4, whole.output_token_ids)


def test_a_cache_that_cannot_fit_is_refused_before_it_is_allocated(llama):
    def limit(target):
        target.available_memory = lambda: 10**6

    with pytest.raises(MemoryError, match=r"needs 1.13 MB, and 1 MB is free"):
        run_cases(model=llama, engine="eager", batch_size=100, adjust_target=limit)


def test_a_batch_that_fits_is_one_chunk():
    assert largest_chunk(Chunk(16, 2048), 1000, 10**9) == Chunk(16, 2048)
    assert largest_chunk(Chunk(16, 2048), 1000, 0) == Chunk(1, 1)


def save_switching(name, folder, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "phi3", tiny.CONFIGS["llama"])
    family, config = SWITCHING[name]
    return tiny.save_checkpoint(folder, family, **config)


@pytest.mark.parametrize("name", SWITCHING)
def test_right_output_passes_before_across_and_after_the_switch(name, tmp_path, monkeypatch):
    folder = save_switching(name, tmp_path, monkeypatch)
    cases = run_cases(model=folder, engine="generate", prompt_tokens="17, 28, 32, 33", new_tokens=16, iterations=2)
    for case in check_here(cases, folder):
        assert (case.status, case.quality.verdict) == ("ok", "pass")
        assert case.quality.worst_window_nats < 1e-3
        assert "unstable_output" not in [each.code for each in case.warnings]


@pytest.mark.parametrize(("name", "prompt_tokens"), [("longrope", 28), ("dynamic", 28), ("dynamic", 40)])
def test_a_static_cache_is_refused_where_the_frequencies_change_under_it(name, prompt_tokens, tmp_path, monkeypatch):
    (case,) = run_cases(model=save_switching(name, tmp_path, monkeypatch), engine="eager", prompt_tokens=prompt_tokens)
    assert case.status == "unsupported" and "at token 32" in case.reason


def test_a_prefill_in_chunks_rotates_a_long_prompt_as_a_long_one(tmp_path, monkeypatch):
    folder = save_switching("phi3", tmp_path, monkeypatch)
    monkeypatch.setattr(parts, "largest_chunk", lambda *_: Chunk(1, 8))
    (case,) = check_here(run_cases(model=folder, engine="eager", prompt_tokens=48), folder)
    assert case.quality.worst_window_nats < 1e-3
