"""Checkpoints that are stored as compressed-tensors, fp8, AWQ, GPTQ or MXFP4."""

import gc
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from genbench.comparison.plain import plain_variant
from genbench.core.errors import ModelUnavailable
from genbench.models.integer import Rounded
from genbench.models.restore import restore_model
from genbench.models.stored_tensors import Coded
from genbench.report.labels import case_labels
from genbench.report.metrics import arithmetic_of
from genbench.targets.cpu.target import CpuTarget
from support.fake_fp8 import use_fp8
from support.fake_gpu import FakeCard, plug_in
from support.kernels import use_instructions
from support.models import inspected, loaded
from support.running import case_config, check_here, resolve, run_cases
from support.tiny import edit_json, save_checkpoint

# The Neuron environment has neither it nor transformers 5.
pytest.importorskip("compressed_tensors")
from support.stored import save_awq, save_compressed, save_fp8, save_gptq, save_mxfp4, save_plain, settings_in

HEADS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
QWEN_MOE = HEADS | {"family": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128}
# Every expert runs, since the least rounding can change a choice among them.
MIXTRAL = HEADS | {"family": "mixtral", "num_local_experts": 2}
MIXED = {"W4A16": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*attn.*proj"]}
# How to make each, its label, and what holds it on a CPU.
KINDS = {
    "FP8": (partial(save_compressed, presets="FP8"), "ct-fp8-tensor-static", "none"),
    "FP8_BLOCK": (partial(save_compressed, presets="FP8_BLOCK"), "ct-fp8-block128", "none"),
    "W8A8": (partial(save_compressed, presets="W8A8"), "ct-w8a8-channel", "int8"),
    "W4A16_ASYM": (partial(save_compressed, presets="W4A16_ASYM"), "ct-w4a16-g128-asym", "int4"),
    "NVFP4": (partial(save_compressed, presets="NVFP4"), "ct-nvfp4", "none"),
    "MXFP4A16": (partial(save_compressed, presets="MXFP4A16"), "ct-mxfp4a16", "none"),
    "mixed": (partial(save_compressed, presets=MIXED), "ct-fp8-channel+w4a16-g128", "none"),
    # Its last block is short, as one of DeepSeek's is.
    "fp8": (partial(save_fp8, intermediate_size=192), "stored-fp8", "none"),
    "fp8 experts": (partial(save_fp8, **QWEN_MOE), "stored-fp8", "none"),
    "mxfp4": (save_mxfp4, "mxfp4", "none"),
    "awq": (save_awq, "awq-w4a16-g128", "int4"),
    "awq experts": (partial(save_awq, **MIXTRAL), "awq-w4a16-g128", "int4"),
    "gptq": (partial(save_gptq, family="qwen2", tie_word_embeddings=True), "gptq-w4a16-g32", "int4"),
    "gptq actorder": (partial(save_gptq, desc_act=True, sym=False), "gptq-w4a16-g32-asym-actorder", "int4"),
    "gptq 8 bits": (partial(save_gptq, bits=8, version="gptq_v2"), "gptq-w8a16-g32", "none"),
}
SHORT = {"prompt_tokens": 8, "new_tokens": 8}


@pytest.fixture(autouse=True)
def quick_collections():
    """Each look at the free memory collects garbage, and would go through every object of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


def plain_twin(folder, twin, weights):
    """A plain checkpoint of the weights that it stands for, which transformers loads by itself."""
    rest = load_file(folder / "model.safetensors")
    twin.mkdir()
    for path in folder.glob("*.json"):
        (twin / path.name).write_bytes(path.read_bytes())
    edit_json(twin / "config.json", quantization_config=None)
    layers = tuple(name.removesuffix("weight") for name in weights)
    kept = {name: each for name, each in rest.items() if not name.startswith(layers) or name.endswith("bias")}
    save_file(kept | {name: each.contiguous() for name, each in weights.items()}, twin / "model.safetensors")
    return twin


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_it_runs_on_the_weights_that_it_stands_for_and_says_how(tmp_path, monkeypatch, kind):
    # This kernel rounds no activations, so only the weights can differ.
    use_instructions(monkeypatch, None)
    (save, label, held), folder = KINDS[kind], tmp_path / "stored"
    twin = loaded(plain_twin(folder, tmp_path / "twin", save(folder)))
    config, model = case_config(model=folder, dtype="float32", **SHORT), loaded(folder, quantize=None)
    reference = restore_model(config.model, torch.float32, label, CpuTarget(), trust_remote_code=False).model
    ids = torch.arange(2, 26)[None]
    expected, ours, checked = (each(ids).logits for each in (twin.module, model.module, reference))
    # compressed-tensors unpacks to bfloat16, and int4 has its offsets in float16.
    assert (checked - expected).abs().max() < (0.05 if label.startswith("ct") else 1e-4)
    assert (ours - checked).abs().max() < (0.02 if held == "int4" else 1e-4) < expected.std() / 20

    variant = inspected(folder, dtype="float32").variant
    assert variant.quantization_label == f"{label} {'unpacked' if held == 'none' else 'weight-only'}"
    codes = ["unpacked_weights"] if held == "none" else ["repacked_weights", "restored_weights"]
    assert [each.code for each in model.warnings] == codes
    assert model.observed.get("held_as", "none") == held and arithmetic_of(variant) == "float32"
    assert (model.weights_bytes == twin.weights_bytes) == (held == "none")
    assert config.model.weights_bytes("float32", label) == pytest.approx(model.weights_bytes, rel=0.05)
    assert not any(each.isnan().any() for each in model.module.parameters())


@pytest.mark.parametrize("kind", ["awq", "W8A8", "fp8"])
def test_each_loop_runs_it_and_passes_the_output_check(tmp_path, kind):
    save, label, held = KINDS[kind]
    save(tmp_path)
    for case in check_here(run_cases(model=tmp_path, engine="generate,eager", dtype="bfloat16"), tmp_path):
        assert (case.reason, case.quality.verdict, case.quality.regret_nats) == (None, "pass", None)
        assert case_labels(case)["quantization"].startswith(label)
        assert ("unpacked to bfloat16" in plain_variant(case.variant)) == (held == "none")
        assert ("unpacked to bfloat16" in case.observed["quantization_kernel"]) == (held == "none")
        table = 512 * 128 * 2
        assert case.observed["step_weight_bytes"] == case.metrics["weights_bytes"].value - table + 128 * 2


def test_symmetric_gptq_whose_zero_points_were_never_lowered_is_read_as_marlin_reads_it(tmp_path):
    weights = save_gptq(tmp_path, bits=8, version="gptq_v2")
    edit_json(tmp_path / "config.json", quantization_config=settings_in(tmp_path) | {"checkpoint_format": "gptq"})
    model = loaded(tmp_path, quantize=None).module
    assert all(torch.equal(model.get_parameter(name), each) for name, each in weights.items())


def test_codes_under_llm_compressors_earlier_key_do_not_pass_for_plain_weights(tmp_path):
    save_compressed(tmp_path, "W8A8")
    edit_json(tmp_path / "config.json", quantization_config=None, compression_config=settings_in(tmp_path))
    (case,) = check_here(run_cases(model=tmp_path, engine="eager"), tmp_path)
    assert (case.variant.quantization, case.quality.verdict) == ("ct-w8a8-channel", "pass")
    assert case.observed["held_as"] == "int8"


def test_activation_order_compiles_on_the_general_path(tmp_path, traced_only):
    save_gptq(tmp_path, desc_act=True, num_hidden_layers=1)
    (case,) = check_here(run_cases(model=tmp_path, engine="compiled"), tmp_path)
    assert (case.reason, case.quality.verdict) == (None, "pass") and "format" in case.observed["no_fused_step"]


@torch.no_grad()
def test_llama_4s_experts_are_stacked_the_other_way_round(tmp_path):
    sizes = HEADS | {"num_local_experts": 2, "head_dim": 32, "intermediate_size_mlp": 256, "pad_token_id": 2}
    weights = save_awq(tmp_path, "llama4_text", **sizes)
    config = case_config(model=tmp_path, dtype="float32", **SHORT)
    reference = restore_model(config.model, torch.float32, "awq", CpuTarget(), trust_remote_code=False).model
    path = "model.layers.1.feed_forward.experts"
    gate, up, down = (weights[f"{path}.1.{name}_proj.weight"] for name in ("gate", "up", "down"))
    assert torch.equal(reference.get_submodule(path).gate_up_proj[1], torch.cat([gate, up]).T)
    assert torch.equal(reference.get_submodule(path).down_proj[1], down.T)
    model, ids = loaded(tmp_path, quantize=None), torch.tensor([[5]])
    assert (model.module(ids).logits - reference(ids).logits).abs().max() < 0.1 and model.observed["held_as"] == "int4"


def test_fp8_stays_fp8_on_a_card_that_has_it(tmp_path, monkeypatch):
    save_compressed(tmp_path, "FP8_DYNAMIC")
    use_fp8(monkeypatch)
    (case,) = check_here(run_cases(model=tmp_path, engine="eager", dtype="bfloat16"), tmp_path)
    assert (case.variant.quantization_label, case.quality.verdict) == ("ct-fp8-channel row-wise", "pass")
    assert (
        case.observed["quantization_kernel"].startswith("torch._scaled_mm") and case.observed["layers_quantized"] == 14
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "scheme"),
    [((8, 0), "bfloat16", "unpacked"), ((9, 0), "bfloat16", "row-wise"), ((9, 0), "float16", "unpacked")],
)
def test_the_card_and_the_dtype_decide_that(tmp_path, monkeypatch, capability, dtype, scheme):
    save_fp8(tmp_path, block=None)
    plug_in(monkeypatch, [FakeCard("GPU-1", capability=capability)])
    assert inspected(tmp_path, target="cuda", dtype=dtype).variant.quantization_scheme == scheme


def test_wrong_scales_fail_the_output_check(tmp_path, monkeypatch):
    def with_another_outputs_scales(coded, bits):
        codes, scales = rounded(coded, bits)
        return Rounded(codes, scales.roll(1, 0))

    save_awq(tmp_path, initializer_range=0.2)
    rounded = Coded.rounded
    for fault, verdict in ((rounded, "pass"), (with_another_outputs_scales, "fail")):
        monkeypatch.setattr(Coded, "rounded", fault)
        (case,) = check_here(run_cases(model=tmp_path, engine="eager", new_tokens=32), tmp_path)
        assert case.quality.verdict == verdict


def test_our_awq_checkpoint_is_one_to_compressed_tensors_converter(tmp_path):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    name, expected = next(iter(save_awq(tmp_path).items()))
    converter, layer = AutoAWQConverter.from_autoawq_config(settings_in(tmp_path)), name.removesuffix("weight")
    tensors = converter.process(load_file(tmp_path / "model.safetensors"))
    parts = {key.removeprefix(layer): each for key, each in tensors.items() if key.startswith(layer)}
    (scheme,) = converter.update_config(None).config_groups.values()
    torch.testing.assert_close(PackedQuantizationCompressor.decompress(parts, scheme)["weight"], expected.half())


@pytest.fixture
def published(hub, monkeypatch, tmp_path):
    """Runs a checkpoint from the Hub under these settings, and returns its case."""

    def run(settings, family="llama", **flags):
        edit_json(save_checkpoint(tmp_path / "model", family) / "config.json", quantization_config=settings)
        hub.publish("owner/tiny", tmp_path / "model")
        flags = {"model": "owner/tiny"} | flags
        (case,) = resolve(**flags).cases if "server" in flags else run_cases(engine="eager", **flags)
        assert hub.weight_downloads() == []
        return case

    for _ in hub.serve_this_process(monkeypatch):
        yield run


@pytest.mark.parametrize(
    ("settings", "flags", "why"),
    [
        ({"quant_method": "awq", "version": "gemv"}, {}, "'gemv' layout, and only 'gemm' is read. Measure it with"),
        ({"quant_method": "gptq"}, {"family": "gpt2"}, "holds its matrices transposed"),
        ({"quant_method": "gptq"}, {"tensor_parallel": 2}, "cannot be sharded"),
        ({"quant_method": "gptq"}, {"random_weights": True}, "Drop --random-weights"),
        ({"quant_method": "modelopt"}, {}, "does not know that format"),
        ({"quant_method": "aqlm"}, {}, "pip install aqlm"),
        ({"quant_method": "eetq"}, {}, "a kernel from the Hub"),
        ({"quant_method": "awq"}, {"workload": "serve", "server": "transformers"}, "stored as awq-w4a16-g128. Install"),
        ({"quant_method": "awq"}, {"workload": "train", "block_size": 8}, "training needs float32 weights"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_fetched(published, settings, flags, why):
    case = published(settings, **flags)
    assert case.status == "unsupported" and why in case.reason


def test_so_is_one_whose_settings_are_in_a_file_of_their_own(published, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "stored as modelopt, with its settings outside config.json" in published(None).reason


def test_so_is_a_missing_package(published, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert "Install genbench[quantized]" in published({"quant_method": "awq"}).reason


def test_the_memory_check_counts_the_unpacked_size(published, monkeypatch, llama):
    plain = case_config(model=llama, **SHORT).model.weights_bytes("float32", "none")
    monkeypatch.setattr(CpuTarget, "available_memory", lambda _: plain - 1)
    case = published({"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert case.status == "skipped" and "once they are unpacked" in case.reason


def test_weights_that_belie_the_config_are_refused(tmp_path):
    save_awq(tmp_path / "awq")
    edit_json(save_plain(tmp_path / "plain") / "config.json", quantization_config=settings_in(tmp_path / "awq"))
    with pytest.raises(ModelUnavailable, match="none of its weights is stored so"):
        loaded(tmp_path / "plain", quantize=None)
    save_fp8(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "scale" not in name}, tmp_path / "model.safetensors")
    with pytest.raises(ModelUnavailable, match=r"proj\.weight of the checkpoint is not stored as stored-fp8"):
        loaded(tmp_path, quantize=None)
