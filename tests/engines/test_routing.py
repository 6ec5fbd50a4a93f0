"""The counts of mixtures of experts and of latent attention, against what torch sees them do."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from genbench.core.shapes import NAMED_SHAPES
from genbench.engines import routing
from genbench.engines.counts import count_case, count_traffic, count_traffic_of_config
from support.architectures import TINY
from support.running import run_cases
from support.tiny import make_tokenizer

MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v2", "deepseek_v3", "llama4_text"]
ROWS, PROMPT, NEW = 3, 7, 5


def build(name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**deepcopy(TINY[name]) | {"initializer_range": 0.1} | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    if hasattr(model, "set_experts_implementation") and name != "llama4_text":
        model.set_experts_implementation("eager")
    for key, parameter in model.named_parameters():
        if key.endswith("gate.weight"):
            parameter.data.normal_(0, 0.1)  # Some releases leave it unset.
    return model


def prompts(rows=ROWS):
    return torch.randint(2, 512, (rows, PROMPT), generator=torch.Generator().manual_seed(1))


def decode(model, ids):
    """The tokens, and for each decode step the experts' matrices and biases that have a gradient, in bytes."""
    tokens, read = [], []
    for _ in range(NEW):
        with torch.no_grad():
            cache = model(input_ids=ids[:, :-1], use_cache=True)
        cache = next({name: cache[name]} for name in ("cache", "past_key_values") if name in cache)
        model.zero_grad()
        logits = model(input_ids=ids[:, -1:], **cache).logits[:, -1]
        logits.square().sum().backward()
        read.append(0)
        for key, parameter in model.named_parameters():
            if ".experts." in key and parameter.grad is not None:
                is_listed = key.split(".experts.")[1][0].isdigit()
                experts = parameter.grad[None] if is_listed else parameter.grad
                read[-1] += sum(each.nbytes for each in experts if each.any())
        tokens.append(logits.argmax(-1))
        ids = torch.cat([ids, tokens[-1][:, None]], dim=1)
    return torch.stack(tokens, 1).tolist(), read[1:]


@pytest.mark.parametrize("name", MIXTURES)
def test_a_step_reads_the_experts_that_its_logits_depend_on(name, monkeypatch):
    monkeypatch.setattr(routing, "_ROWS", 2)
    monkeypatch.setattr(routing, "_TOKENS", 8)
    model = build(name)
    traffic, rest = (
        count_traffic(model),
        [each for key, each in model.named_parameters() if ".experts." not in key and "embed_tokens" not in key],
    )
    means = []
    for rows in (1, ROWS):
        output, read = decode(model, prompts(rows))
        counts = count_case(traffic, model, prompts(rows), output, NEW)
        expected = sum(each.nbytes for each in rest) + rows * 4 * 128 + sum(read) / len(read)
        assert counts["step_weight_bytes"] == pytest.approx(expected, abs=1)
        means.append(counts["step_experts"])
    assert model.config.num_experts_per_tok == means[0] < means[1]


def test_rows_that_are_alike_read_no_more_experts_than_one():
    model, ids = build("mixtral"), prompts(1).repeat(8, 1)
    assert count_case(count_traffic(model), model, ids, [[3, 4, 5]] * 8, 3)["step_experts"] == 2


@pytest.mark.parametrize("name", MIXTURES)
def test_the_flops_are_those_that_torch_counts_less_the_waste(name):
    model = build(name, layer_types=["full_attention"] * 4) if name in ("gpt_oss", "llama4_text") else build(name)
    config = model.config
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(input_ids=prompts(), logits_to_keep=1, use_cache=False)
    widths = 64 + 48 if "deepseek" in name else 2 * (getattr(config, "head_dim", None) or 32)
    waste = ROWS * 4 * 2 * 4 * widths * PROMPT * (PROMPT - 1) // 2
    if name == "llama4_text":
        # transformers runs every token through all 4 experts of its 2 such layers.
        waste += ROWS * PROMPT * 2 * 3 * 2 * 3 * 128 * 192
    flops = count_traffic(model).of(ROWS, PROMPT, 1)["prefill_flops"]
    assert flops == pytest.approx(counter.get_total_flops() - waste, rel=1e-3)


def test_latent_attention_reads_only_the_latent_and_the_rotary_key():
    # The five decode steps see 11 to 15 positions, in 4 layers.
    assert count_traffic(build("deepseek_v3")).of(1, 10, 6)["step_kv_bytes"] == 4 * 4 * (64 + 32) * 13


def test_chunked_attention_reads_only_its_own_chunk():
    # The one step is at the 10th position: the second of its chunk in three layers, and the fourth sees all.
    assert count_traffic(build("llama4_text")).of(1, 9, 2)["step_kv_bytes"] == 4 * 2 * 2 * 32 * (3 * 2 + 10)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_where_the_routing_is_out_of_sight_only_what_is_certain_is_counted(name):
    model = build(name)
    blind, seen = count_traffic_of_config(model.config, torch.float32), count_traffic(model)
    assert count_case(blind, object(), prompts(1), [[3, 4]], 2) == seen.of(1, PROMPT, 2)
    counts = count_case(blind, object(), prompts(), [[3, 4]] * ROWS, 2)
    assert counts.keys() == {"prefill_flops", "step_kv_bytes", "uncounted"} and "routing" in counts["uncounted"]


def test_an_output_that_cannot_be_fed_back_leaves_the_bytes_unknown():
    model = build("mixtral")
    assert "no token" in count_case(count_traffic(model), model, prompts(), [[512, 4]] * ROWS, 2)["uncounted"]


def test_a_run_has_shares_and_says_how_many_experts_it_read(tmp_path):
    build("deepseek_v3").save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    lone, batch = run_cases(model=tmp_path, engine="eager", batch_size="1,4", new_tokens=4)
    assert lone.observations.step_experts == 2 < batch.observations.step_experts <= 8
    # Each of 3 layers reads that many more experts, and each row an entry of the table.
    further = 3 * (batch.observations.step_experts - 2) * 4 * 3 * 128 * 64 + 3 * 4 * 128
    assert batch.observed["step_weight_bytes"] - lone.observed["step_weight_bytes"] == pytest.approx(further, rel=1e-3)
    assert batch.metrics["decode_bytes_per_s"].value > 0 and batch.metrics["prefill_flops_per_s"].value > 0


def test_the_qwen3_shape_is_one_model_however_transformers_holds_its_experts(monkeypatch):
    """The tokens are those of transformers 4.57, which lists the experts that 5 stacks."""
    shape = replace(NAMED_SHAPES["qwen3-30b-a3b"], layers=2, width=256, heads=4, head_width=16, vocabulary=512)
    smaller = shape.extra | {"num_experts": 16, "moe_intermediate_size": 128}
    monkeypatch.setitem(NAMED_SHAPES, "qwen3-30b-a3b", replace(shape, extra=smaller))
    (case,) = run_cases(model="shape:qwen3-30b-a3b", engine="generate", dtype="float32", batch_size=2, new_tokens=6)
    assert case.output_token_ids == [[184, 34, 362, 470, 388, 13], [416, 114, 12, 353, 276, 153]]
