"""Each row of the table of families, on the C++ step."""

import pytest
import torch

from genbench.core.errors import Unsupported
from genbench.engines.base import greedy_generate
from genbench.engines.families import FAMILIES, why_not_fused
from genbench.engines.loop import CompiledEngine
from genbench.targets.cpu.target import CpuTarget
from support.families import SETTINGS, SWITCH, settings_of, tiny_model
from support.kernels import needs_kernels, threads
from support.running import case_config
from support.tiny import randomize_vectors, save_checkpoint

pytestmark = needs_kernels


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
            assert largest_error(engine, 3, 20, rows) < 2e-5
    engine.prepare(prompt, 12)
    engine.generate(prompt, 12, lambda chosen, _: tokens.append(chosen))
    assert torch.equal(torch.stack(tokens, 1), greedy_generate(engine.model, prompt, 12)[:, 7:])


def test_longrope_takes_the_frequencies_of_either_side_and_no_case_that_crosses():
    engine = CompiledEngine(tiny_model("phi3"), CpuTarget())
    # The first fills the original length exactly, in a cache that is longer.
    for prompt_tokens, length in [(SWITCH - 4, SWITCH), (SWITCH + 1, SWITCH + 5), (3, 6)]:
        assert largest_error(engine, prompt_tokens, length) < 2e-5
    with pytest.raises(Unsupported, match=f"changes its position encoding at token {SWITCH}"):
        engine.prepare(random_ids(1, SWITCH), 2)


@pytest.mark.parametrize(
    ("dtype", "quantize", "limit"),
    [("bfloat16", "none", 0.03), ("float16", "none", 0.004), ("float32", "int8", 0.04), ("bfloat16", "int4", 0.05)],
)
@pytest.mark.slow
def test_narrower_weights_differ_by_rounding_alone(tmp_path, dtype, quantize, limit):
    """Phi-3's fused matrices are split in every format, and Gemma's table is scaled when it is the head's codes."""
    for kind in ("phi3", "gemma3_text", "granite", "olmo2"):
        settings = settings_of(kind, vocab_size=512, initializer_range=0.05, tie_word_embeddings=True)
        folder, target = save_checkpoint(tmp_path / kind, kind, edit=randomize_vectors, **settings), CpuTarget()
        model = CompiledEngine.load(case_config(model=folder, dtype=dtype, quantize=quantize), target).module
        assert largest_error(CompiledEngine(model, target), 3, 12) < limit, kind


def test_it_declines_what_a_decoder_does_not_hold():
    assert "bidirectional" in why_not_fused(tiny_model("gemma3_text", use_bidirectional_attention=True))
    assert "no relu activation" in why_not_fused(tiny_model("gemma2", hidden_activation="relu"))
    model = tiny_model("gemma2")
    model.config._attn_implementation = "sdpa"
    assert "soft cap" in why_not_fused(model)
    model = tiny_model("llama")
    model.model.rotary_emb.rope_type = "novel"
    assert "no novel rotary" in why_not_fused(model)
