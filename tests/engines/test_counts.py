"""The bytes and FLOPs of a case."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from genbench.engines.counts import count_traffic, count_traffic_of_config
from support.running import run_cases
from support.tiny import CONFIGS, VOCABULARY, save_checkpoint

# The tiny Llama: 2 layers of attention (64 wide, 2 of 4 heads for keys and values) and an MLP of 128; 5 norms.
MATRICES, NORMS, TABLE = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128), 5 * 64, VOCABULARY * 64
KV_VALUES = 2 * 2 * 32


def build(family, **config):
    config = AutoConfig.for_model(
        family, **{"vocab_size": VOCABULARY, **CONFIGS.get(family, CONFIGS["llama"]), **config}
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("tied", [True, False])
def test_a_step_reads_the_head_whole_and_one_entry_of_the_embedding_for_each_row(tied):
    counts = count_traffic(build("llama", tie_word_embeddings=tied)).of(rows=3, prompt=10, new=6)
    assert counts["step_weight_bytes"] == 4 * (MATRICES + NORMS + TABLE + 3 * 64)
    # The five decode steps see 11 to 15 positions.
    assert counts["step_kv_bytes"] == 4 * 3 * KV_VALUES * 13


def test_a_sliding_window_and_a_table_of_positions_are_not_read_whole():
    assert count_traffic(build("mistral")).of(1, 100, 6)["step_kv_bytes"] == 4 * KV_VALUES * 16
    short, long = (count_traffic(build("gpt2", n_positions=count)).of(1, 4, 4) for count in (16, 4096))
    assert short == long


@pytest.mark.parametrize(("quantization", "least", "most"), [("bnb-int8", 1.05, 1.07), ("bnb-nf4", 0.5 + 2 / 64, 0.58)])
def test_a_quantized_step_reads_its_scales_too(llama, quantization, least, most):
    plain, packed = run_cases(model=llama, engine="generate", quantize=f"none,{quantization}", new_tokens=3)
    assert least <= (packed.observed["step_weight_bytes"] - 4 * (NORMS + TABLE + 64)) / MATRICES <= most
    assert packed.observed["prefill_flops"] == plain.observed["prefill_flops"]
    read = plain.observed["step_weight_bytes"] + plain.observed["step_kv_bytes"]
    assert plain.metrics["decode_bytes_per_s"].value == pytest.approx(read / plain.metrics["tpot_s"].value)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_the_flops_are_those_that_torch_counts_less_the_masked_half_of_attention(family):
    model, rows, prompt = build(family), 2, 32
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(input_ids=torch.zeros(rows, prompt, dtype=torch.long), logits_to_keep=1)
    masked = rows * 2 * 4 * 64 * prompt * (prompt - 1) // 2
    assert count_traffic(model).of(rows, prompt, 1) == {
        "prefill_flops": pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
    }


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "granite", "phi3", "smollm3"])
def test_a_config_counts_as_its_model_does(family):
    model = build(family, pad_token_id=0, bos_token_id=0, eos_token_id=1).bfloat16()
    assert count_traffic_of_config(model.config, torch.bfloat16).of(2, 9, 5) == count_traffic(model).of(2, 9, 5)


def test_what_cannot_be_counted_is_null_with_the_reason(tmp_path):
    assert "experts" in count_traffic(build("jetmoe", num_local_experts=4, kv_channels=16))
    (case,) = run_cases(model=save_checkpoint(tmp_path, "mamba"), engine="generate", new_tokens=2)
    assert case.status == "ok" and "state" in case.metrics["decode_bytes_per_s"].reason


def test_a_layer_that_runs_twice_does_its_arithmetic_twice_and_is_read_once():
    model = build("llama")
    once = count_traffic(model)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    looped = count_traffic(model)
    assert looped.body_multiply_adds == once.body_multiply_adds
    assert looped.weight_bytes == once.weight_bytes - 4 * 3 * 64 * 128
