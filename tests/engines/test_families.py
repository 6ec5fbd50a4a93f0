"""Each row of the table of families, on the C++ step."""

from dataclasses import replace

import pytest
import torch

from genbench.core.errors import Unsupported
from genbench.engines import cpu
from genbench.engines.base import greedy_generate
from genbench.engines.families import FAMILIES, describe_decoder, why_not_fused
from genbench.engines.loop import CompiledEngine
from genbench.targets.cpu.target import CpuTarget
from support.families import SETTINGS, SWITCH, settings_of, tiny_model
from support.kernels import needs_kernels, threads
from support.running import case_config
from support.tiny import randomize_vectors, save_checkpoint

pytestmark = needs_kernels
FLOAT32_ERROR = 2e-5


def random_ids(rows, length):
    return torch.randint(128, (rows, length), generator=torch.Generator().manual_seed(0))


def largest_error(engine, prompt_tokens, length, rows=3):
    """Of any step's logits, against one pass of transformers with no cache."""
    ids = random_ids(rows, length)
    expected = engine.model(ids, use_cache=False).logits.float()
    engine.prepare(ids[:, :prompt_tokens], length - prompt_tokens + 1)
    assert "fused step" in engine.observed()["decode_kernel"], engine.observed()["no_fused_step"]
    engine.parts.prefill(ids[:, :prompt_tokens])
    errors = []
    for position in range(prompt_tokens, length):
        engine.parts.step(ids[:, position], position)
        errors.append((engine.parts.step.logits - expected[:, position]).norm() / expected[:, position].norm())
    return torch.stack(errors).max()


def test_every_row_has_a_tiny_model():
    assert {kind.removesuffix("_text").replace("_", "") for kind in SETTINGS} == {name.lower() for name in FAMILIES}


@pytest.mark.parametrize("kind", SETTINGS)
def test_it_gives_transformers_logits_and_generates_tokens(kind):
    engine, prompt, tokens = CompiledEngine(tiny_model(kind), CpuTarget()), random_ids(2, 7), []
    for rows, count in [(1, 2), (3, 1)]:
        with threads(count):
            assert largest_error(engine, 3, 20, rows) < FLOAT32_ERROR
    engine.prepare(prompt, 12)
    engine.generate(prompt, 12, lambda chosen, _: tokens.append(chosen))
    assert torch.equal(torch.stack(tokens, 1), greedy_generate(engine.model, prompt, 12)[:, 7:])


@pytest.mark.parametrize(
    ("kind", "dropped"),
    [
        ("gemma", {"norm_offset": 0}),
        ("gemma", {"table_scale": 1, "embedding_scale": 1}),
        ("qwen2", {"activation": "gelu_tanh"}),
        ("gemma2", {"attention_cap": None}),
        ("gemma2", {"logit_cap": None}),
        ("granite", {"embedding_scale": 1}),
        ("granite", {"residual_scale": 1}),
        ("granite", {"logit_scale": 1}),
        ("granite", {"attention_scale": 0.25}),
        ("ministral3", {"query_growth": None}),
        ("olmo2", {"norms_span_heads": False}),
    ],
    ids=str,
)
def test_the_tiny_models_show_a_feature_that_is_dropped(monkeypatch, kind, dropped):
    monkeypatch.setattr(cpu, "describe_decoder", lambda *given: replace(describe_decoder(*given), **dropped))
    monkeypatch.setattr(cpu, "passes_on_sample", lambda *_, **__: True)
    assert largest_error(CompiledEngine(tiny_model(kind), CpuTarget()), 3, 8) > 2 * FLOAT32_ERROR


def test_longrope_takes_the_frequencies_of_either_side_and_no_case_that_crosses():
    engine = CompiledEngine(tiny_model("phi3"), CpuTarget())
    # The first fills the original length exactly, in a cache that is longer.
    for prompt_tokens, length in [(SWITCH - 4, SWITCH), (SWITCH + 1, SWITCH + 5), (3, 6)]:
        assert largest_error(engine, prompt_tokens, length) < FLOAT32_ERROR
    with pytest.raises(Unsupported, match=f"changes its position encoding at token {SWITCH}"):
        engine.prepare(random_ids(1, SWITCH), 2)


@pytest.mark.parametrize(
    ("dtype", "quantize", "limit"),
    [("bfloat16", "none", 0.03), ("float16", "none", 0.004), ("float32", "int8", 0.04), ("bfloat16", "int4", 0.05)],
)
@pytest.mark.slow
def test_narrower_weights_differ_by_rounding_alone(tmp_path, dtype, quantize, limit):
    """Phi-3's fused matrices are split in every format, and Gemma's table is scaled when it is the head's codes."""
    # The heads and the tying are those of test_cpu_step.py, whose builds then serve here.
    sizes = {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 515}
    sizes |= {"initializer_range": 0.05, "tie_word_embeddings": quantize == "int8"}
    for kind, own in [("phi3", {"partial_rotary_factor": 0.375}), ("gemma3_text", {})]:
        settings = settings_of(kind, **sizes | own)
        folder, target = save_checkpoint(tmp_path / kind, kind, edit=randomize_vectors, **settings), CpuTarget()
        model = CompiledEngine.load(case_config(model=folder, dtype=dtype, quantize=quantize), target).module
        assert largest_error(CompiledEngine(model, target), 3, 12) < limit, kind


def test_it_declines_what_a_decoder_does_not_hold():
    assert "bidirectional" in why_not_fused(tiny_model("gemma3_text", use_bidirectional_attention=True))
    assert "no relu activation" in why_not_fused(tiny_model("gemma2", hidden_activation="relu"))
    hybrid = tiny_model("granitemoehybrid", layer_types=["attention", "mamba"])
    assert "no place for a layer's mamba" in why_not_fused(hybrid)
    assert "block_sparse_moe" in why_not_fused(tiny_model("granitemoehybrid", num_local_experts=2))
    model = tiny_model("gemma2")
    model.config._attn_implementation = "sdpa"
    assert "soft cap" in why_not_fused(model)
    model = tiny_model("llama")
    model.model.rotary_emb.rope_type = "novel"
    assert "no novel rotary" in why_not_fused(model)
