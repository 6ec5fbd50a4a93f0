"""`compiled` where a decode step is one call into genbench's kernel."""

import pytest
import torch

from genbench.core.errors import Unsupported
from genbench.engines import cpu, cpu_step
from genbench.engines.cache import CachedModel
from genbench.engines.cpu_step import CppStep
from genbench.engines.families import describe_decoder, why_not_fused
from genbench.engines.loop import CompiledEngine
from genbench.targets.cpu.target import CpuTarget
from genbench.workloads.text.spec import paybacks
from support.buggy_engines import poison_cache
from support.kernels import BOTH_WIDTHS, needs_kernels, threads, use_instructions
from support.models import loaded
from support.running import case_config, run_cases
from support.tiny import randomize_vectors, save_checkpoint

pytestmark = needs_kernels

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Five heads on one KV head are more than share a load, and 515 tokens fill no whole tile.
ODD = {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 1, "vocab_size": 515}


def engine_for(folder, dtype="float32", quantize="none"):
    target, given = CpuTarget(), case_config(model=folder, dtype=dtype, quantize=quantize)
    return CompiledEngine(CompiledEngine.load(given, target).module, target)


def decode(engine, ids, prompt_tokens):
    """The logits of each step, fed these tokens and not its own."""
    engine.prepare(ids[:, :prompt_tokens], ids.shape[1] - prompt_tokens)
    engine.parts.prefill(ids[:, :prompt_tokens])
    steps = []
    for position in range(prompt_tokens, ids.shape[1]):
        largest, tokens = engine.parts.step(ids[:, position], position)
        steps.append(engine.parts.step.logits.clone())
        assert (largest.tolist(), tokens.tolist()) == tuple(each.tolist() for each in steps[-1].max(-1))
    return torch.stack(steps, 1)


def random_ids(rows, length):
    return torch.randint(512, (rows, length), generator=torch.Generator().manual_seed(0))


def error_against_transformers(engine, rows):
    ids = random_ids(rows, 75 if rows < 64 else 6)
    expected = engine.model(ids, use_cache=False).logits[:, 3:].float()
    return ((decode(engine, ids, 3) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": YARN}),
        ("llama", ODD | {"tie_word_embeddings": True}),
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
@pytest.mark.slow
def test_every_step_has_transformers_logits(tmp_path, monkeypatch, instruction_set, family, config):
    use_instructions(monkeypatch, instruction_set)
    engine = engine_for(save_checkpoint(tmp_path, family, edit=randomize_vectors, **config))
    for rows, count in [(1, 3), (2, 7), (67, 1)]:
        with threads(count):
            assert error_against_transformers(engine, rows) < 2e-4


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "quantize", "limit"),
    # With int8 and int4 each side rounds its own inputs to 8 bits, at every matmul.
    [("bfloat16", "none", 0.02), ("float16", "none", 0.003), ("float32", "int8", 0.04), ("bfloat16", "int4", 0.05)],
)
@pytest.mark.slow
def test_narrower_weights_differ_by_rounding_alone(tmp_path, monkeypatch, instruction_set, dtype, quantize, limit):
    use_instructions(monkeypatch, instruction_set)
    # Narrower starting weights, which do not magnify the rounding.
    folder = save_checkpoint(tmp_path, initializer_range=0.05, tie_word_embeddings=quantize == "int8", **ODD)
    engine = engine_for(folder, dtype, quantize)
    assert max(error_against_transformers(engine, rows) for rows in (1, 7)) < limit


@pytest.mark.slow
def test_a_rows_logits_depend_neither_on_its_batch_nor_on_who_computed_them(llama):
    engine, ids = engine_for(llama, quantize="int8"), random_ids(5, 14)
    with threads(4):
        together, again, alone = decode(engine, ids, 3), decode(engine, ids, 3), decode(engine, ids[3:4], 3)
    assert torch.equal(together, again)
    torch.testing.assert_close(alone[0], together[3], rtol=1e-4, atol=1e-4)


def test_a_token_or_position_out_of_range_touches_no_memory(llama):
    engine = engine_for(llama)
    engine.prepare(random_ids(1, 4), 4)
    for token, position in [(512, 4), (-1, 4), (5, 8), (5, -1)]:
        with pytest.raises(IndexError):
            engine.parts.step(torch.tensor([token]), position)


def test_one_build_serves_every_length_and_batch(llama):
    cases = run_cases(model=llama, engine="generate,compiled", prompt_tokens="1..46+5", batch_size="1,3", new_tokens=4)
    baseline, compiled = cases[:20], cases[20:]
    assert [case.output_token_ids for case in compiled] == [case.output_token_ids for case in baseline]
    assert all("fused step" in case.observed["decode_kernel"] for case in compiled)
    assert [case.observed["graphs_compiled"] for case in compiled] == [0] * 20
    assert [case.samples[0].compilation is not None for case in compiled] == [True] + [False] * 19
    assert not any("no case" in getattr(payback, "reason", "") for payback, _ in paybacks(cases))


def test_a_search_for_the_largest_batch_leaves_the_build_to_the_timed_case(llama, monkeypatch):
    monkeypatch.setattr(cpu_step, "build", lambda *_, **__: pytest.fail("the probe built the kernel"))
    engine = engine_for(llama)
    steps = []
    monkeypatch.setattr(CachedModel, "extend", lambda _, ids, start, cache: steps.append((start, cache[0].shape)))
    engine.probe(random_ids(2, 4), 4)
    assert steps == [(6, (2, 2, 8, 16))]


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
@pytest.mark.parametrize("buffer", [0, 1], ids=["keys", "values"])
@pytest.mark.slow
def test_a_nan_in_the_cache_makes_the_case_invalid(llama, monkeypatch, quantize, buffer):
    poison_cache(monkeypatch, buffer)
    (case,) = run_cases(model=llama, engine="compiled", quantize=quantize, batch_size=2)
    assert case.status == "invalid" and "row 1" in case.reason and "step 5" in case.reason


@pytest.mark.parametrize(
    ("family", "config", "quantize", "reason"),
    [
        ("gpt2", {}, "none", "not for GPT2LMHeadModel"),
        ("llama", {"hidden_act": "relu"}, "none", "no relu activation"),
        ("llama", {"intermediate_size": 100}, "int8", "multiples of 32"),
        ("llama", {"num_attention_heads": 8}, "none", "multiple of 16"),
        ("llama", {}, "bnb-nf4", "format"),
    ],
)
def test_it_takes_no_model_that_it_would_compute_otherwise(tmp_path, family, config, quantize, reason):
    assert reason in why_not_fused(loaded(save_checkpoint(tmp_path, family, **config), quantize).module)


@pytest.mark.parametrize("fault", ["wrong logits", "NaN", "no build"])
@pytest.mark.slow
def test_a_kernel_that_fails_gives_way_to_the_general_path_with_a_warning(llama, monkeypatch, traced_only, fault):
    def refuse(*_, **__):
        raise Unsupported("c++ cannot build it.")

    if fault == "no build":
        monkeypatch.setattr(cpu_step, "build", refuse)
    elif fault == "NaN":
        monkeypatch.setattr(CppStep, "__call__", lambda self, *_: self.logits.fill_(torch.nan))
    else:
        monkeypatch.setattr(cpu, "describe_decoder", lambda model, _: describe_decoder(model, [1, 1]))
    baseline, compiled = run_cases(model=llama, engine="generate,compiled")
    assert (compiled.observed["decode_kernel"], compiled.output_token_ids) == (
        "torch.compile",
        baseline.output_token_ids,
    )
    assert [warning.code for warning in compiled.warnings] == ["no_fused_step"]
    assert ("cannot build" if fault == "no build" else "other logits") in compiled.observed["no_fused_step"]


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", "none"), ("float32", "int4")])
@pytest.mark.slow
def test_a_step_that_is_a_tenth_off_is_refused_in_any_precision(tmp_path, monkeypatch, traced_only, dtype, quantize):
    folder = save_checkpoint(tmp_path, initializer_range=0.02)

    def why_not():
        engine = engine_for(folder, dtype, quantize)
        engine.prepare(random_ids(1, 2), 2)
        return engine.observed().get("no_fused_step")

    assert why_not() is None
    step = CppStep.__call__
    monkeypatch.setattr(CppStep, "__call__", lambda self, *given: (step(self, *given), self.logits.mul_(1.1)))
    assert "other logits" in why_not()
