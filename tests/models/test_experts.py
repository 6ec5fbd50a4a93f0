"""Mixtures of experts: quantized, compiled and checked."""

from functools import cache

import pytest
import torch
import transformers

from genbench.core.regret import caveats
from genbench.models import experts
from genbench.models.grouped import GroupedLinear
from genbench.models.integer import IntegerLinear, integer_layer
from genbench.models.quantizer import IntegerQuantizer
from genbench.models.restore import restore_model
from genbench.targets.cpu.target import CpuTarget
from support.fake_gpu import replay_like_a_gpu
from support.kernels import needs_kernels, threads, use_instructions
from support.models import loaded
from support.running import case_config, check_here, run_cases
from support.tiny import CONFIGS, make_tokenizer, save_checkpoint

IS_OLD = transformers.__version__.startswith("4.")
needs_packed = pytest.mark.skipif(IS_OLD, reason="transformers 4 keeps most experts as linear layers")

_BODY = CONFIGS["llama"] | {"head_dim": 16, "num_experts_per_tok": 2, "initializer_range": 0.1, "pad_token_id": 2}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
_DEEPSEEK = _LATENT | {"n_routed_experts": 8, "moe_intermediate_size": 48, "num_key_value_heads": 4}
_DEEPSEEK |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 8},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 128},
    "granitemoe": {"num_local_experts": 8},
    "jetmoe": {"num_local_experts": 8, "kv_channels": 16, "num_attention_heads": 4},
}
IDS = torch.arange(5, 35)[None]


def _randomize_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.normal_(0, 0.1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    @cache
    def save(family):
        config = _BODY | FAMILIES[family]
        return save_checkpoint(tmp_path_factory.mktemp(family), family, edit=_randomize_biases, **config)

    return save


@pytest.fixture(params=[pytest.param("dynamic", marks=needs_kernels), "weight-only"])
def scheme(request, monkeypatch):
    if request.param == "weight-only":
        use_instructions(monkeypatch, None)
    return request.param


def _reference(folder, kind, **flags):
    info = case_config(model=folder, **flags).model
    return restore_model(info, torch.float32, kind, CpuTarget(), trust_remote_code=False).model


@pytest.mark.parametrize(("family", "kind"), [("gpt_oss", "int8"), *((family, "int4") for family in FAMILIES)])
def test_quantized_experts_give_transformers_logits_on_the_same_rounded_weights(mixture, monkeypatch, family, kind):
    use_instructions(monkeypatch, None)
    model = loaded(mixture(family), kind)
    torch.testing.assert_close(
        model.module(IDS).logits, _reference(mixture(family), kind)(IDS).logits, atol=1e-4, rtol=1e-4
    )
    assert [each.code for each in model.warnings] == ["restored_weights"]
    routers = [model.module.get_submodule(name) for name in experts.routers(model.module)]
    assert routers and not any(isinstance(each, IntegerLinear) for each in routers)
    expected = case_config(model=mixture(family)).model.weights_bytes("float32", kind)
    assert model.weights_bytes == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 5, 150])
def test_each_row_gets_its_own_experts_product_and_no_other_expert_is_read(scheme, bits, rows):
    torch.manual_seed(0)
    weight, x, chosen = (
        torch.randn(6, 70, 100),
        torch.randn(rows, 100),
        torch.tensor([0, 2, 5])[torch.randint(3, (rows,))],
    )
    weight[[1, 3, 4]] = torch.nan
    alone = [integer_layer(matrix, None, bits, torch.float32, CpuTarget()) for matrix in weight]
    expected = torch.stack([alone[expert](row) for row, expert in zip(x, chosen, strict=True)])
    with threads(2):
        found = GroupedLinear(iter(alone), len(alone))(x, chosen)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@needs_kernels
@pytest.mark.parametrize("expert", [-1, 2])
def test_the_kernel_refuses_an_expert_that_is_not_there(expert):
    layers = (integer_layer(matrix, None, 8, torch.float32, CpuTarget()) for matrix in torch.ones(2, 32, 32))
    with pytest.raises(IndexError, match="none of the 2 experts"):
        GroupedLinear(layers, 2)(torch.ones(1, 32), torch.tensor([expert]))


@pytest.mark.parametrize("width", [64, 320], ids=["initialized", "drawn"])
def test_random_experts_equal_those_of_a_checkpoint_and_of_the_reference(tmp_path, monkeypatch, width):
    use_instructions(monkeypatch, None)
    config = _BODY | FAMILIES["gpt_oss"] | {"hidden_size": width}
    folder = save_checkpoint(tmp_path / "config", "gpt_oss", **config)
    loaded(folder, "none", random_weights="yes").module.save_pretrained(tmp_path / "drawn")
    make_tokenizer().save_pretrained(tmp_path / "drawn")
    logits = loaded(folder, "int4", random_weights="yes").module(IDS).logits
    torch.testing.assert_close(logits, loaded(tmp_path / "drawn", "int4").module(IDS).logits)
    torch.testing.assert_close(logits, _reference(folder, "int4", random_weights="yes")(IDS).logits, atol=1e-4, rtol=0)


@needs_packed
@pytest.mark.parametrize("random_weights", ["no", "yes"])
def test_plain_experts_are_let_go_as_they_arrive(tmp_path, monkeypatch, random_weights):
    folder = save_checkpoint(tmp_path, "mixtral", **_BODY | {"num_local_experts": 8, "intermediate_size": 1024})
    quantize_experts, held = IntegerQuantizer.quantize_experts, []

    def watch(quantizer, model):
        held.extend(each.numel() for each in experts.packed_weights(model).values())
        quantize_experts(quantizer, model)

    monkeypatch.setattr(IntegerQuantizer, "quantize_experts", watch)
    loaded(folder, "int4", random_weights=random_weights)
    assert held == [0] * 4


@needs_packed
@pytest.mark.parametrize(
    ("family", "kind", "on_gpu"),
    [
        ("llama4_text", "none", False),
        ("deepseek_v3", "int8", False),
        ("mixtral", "none", True),
        ("gpt_oss", "int4", True),
    ],
)
@pytest.mark.slow
def test_a_mixtures_step_is_one_graph(mixture, monkeypatch, traced_only, family, kind, on_gpu):
    if on_gpu:
        use_instructions(monkeypatch, None)
    flags = {"quantize": kind, "batch_size": "1,2", "adjust_target": replay_like_a_gpu if on_gpu else None}
    cases = run_cases(model=mixture(family), engine="generate,compiled", **flags)
    assert [case.status for case in cases] == ["ok"] * 4, cases[-1].reason
    assert [case.output_token_ids for case in cases[2:]] == [case.output_token_ids for case in cases[:2]]
    if kind == "none":
        assert cases[0].observed["experts_kernel"].startswith("transformers'")
        gathers = ["multiply-and-sum" in case.observed["decode_experts_kernel"] for case in cases[2:]]
        assert gathers == [on_gpu] * 2


@needs_packed
def test_the_reference_maps_packed_experts_from_disk_where_memory_is_short(mixture, monkeypatch):
    expected = _reference(mixture("mixtral"), "int4")(IDS).logits
    monkeypatch.setattr(experts, "available_host_memory", lambda: 0)
    with experts.spilling():
        weights = experts.packed_weights(loaded(mixture("mixtral")).module)
    assert [each.untyped_storage().resizable() for each in weights.values()] == [False] * 4
    torch.testing.assert_close(_reference(mixture("mixtral"), "int4")(IDS).logits, expected)


@pytest.mark.parametrize(("family", "kind"), [("deepseek_v3", "bnb-int8"), ("qwen2_moe", "bnb-nf4")])
def test_bitsandbytes_runs_a_mixture_and_says_that_it_left_the_experts(mixture, family, kind):
    (case,) = run_cases(model=mixture(family), engine="generate", quantize=kind)
    assert case.status == "ok", case.reason
    assert ["experts were not quantized" in each.message for each in case.warnings] == ([] if IS_OLD else [True])


def _shift_down_projections(monkeypatch):
    project = experts._project

    def shifted(module, name, rows, chosen, gathers=False):
        return project(module, name, rows, (chosen + (name == "down_proj")) % 8, gathers)

    monkeypatch.setattr(experts, "_project", shifted)


@needs_kernels
@pytest.mark.slow
def test_rerouting_by_rounding_passes_the_check_and_the_wrong_expert_fails_it(tmp_path, monkeypatch):
    # With wide weights, a near tie changes all that follows.
    config = _BODY | FAMILIES["llama4_text"] | {"initializer_range": 0.5}
    folder = save_checkpoint(tmp_path, "llama4_text", **config)
    flags = {"model": folder, "engine": "eager", "quantize": "int8", "new_tokens": 32, "batch_size": 32}
    (honest,) = check_here(run_cases(**flags), folder)
    assert honest.quality.verdict == "pass" and honest.quality.worst_window_nats > 0.2, honest.quality.reason
    assert any("the limit rose to" in each for each in caveats(honest))
    _shift_down_projections(monkeypatch)
    (broken,) = check_here(run_cases(**flags), folder)
    assert broken.quality.verdict == "fail"


def test_a_mixture_in_plain_float32_gets_no_allowance_for_rounding(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path, "llama4_text", **_BODY | FAMILIES["llama4_text"] | {"initializer_range": 0.5})
    _shift_down_projections(monkeypatch)
    (case,) = check_here(run_cases(model=folder, engine="eager", dtype="float32", new_tokens=32), folder)
    assert (case.quality.verdict, case.quality.limit_nats) == ("fail", 0.2)


def test_random_experts_that_change_too_little_make_the_pass_weak(tmp_path):
    folder = save_checkpoint(tmp_path, "llama4_text", **_BODY | FAMILIES["llama4_text"] | {"initializer_range": 0.02})
    (case,) = check_here(run_cases(model=folder, engine="generate", random_weights="yes"), folder)
    assert case.quality.verdict == "pass" and "dropped_experts" in case.quality.blind_to


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_falcon_runs(tmp_path, kind):
    folder = save_checkpoint(tmp_path, "falcon", hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
    (case,) = check_here(run_cases(model=folder, engine="eager", quantize=kind), folder)
    assert (case.status, case.quality.verdict, case.observed["layers_quantized"]) == ("ok", "pass", 9)
