"""`--quantize fp8`. torch._scaled_mm runs on a CPU too, which here stands in for a card that has fp8."""

import pytest
import torch

from genbench.core.errors import BadInput, Unsupported
from genbench.engines import check
from genbench.engines.cache import CachedModel
from genbench.kernels.gpu_fp8 import FP8, restore_fp8, round_to_fp8
from genbench.models.fp8 import Fp8Linear
from genbench.models.restore import restore_model
from genbench.report.labels import case_labels
from genbench.runner import ceilings
from genbench.targets.cpu.target import CpuTarget
from support.fake_fp8 import use_fp8
from support.fake_gpu import FakeCard, plug_in, replay_like_a_gpu
from support.models import loaded
from support.running import case_config, check_here, resolve, run_cases, scores_of
from support.tiny import edit_json, randomize_vectors, save_checkpoint

FLAGS = {"quantize": "fp8", "dtype": "bfloat16"}
# The usual wide weights make a chaotic model, in which rounding the activations changes too many tokens.
CALM = {"initializer_range": 0.05, "edit": randomize_vectors}


@pytest.fixture
def with_fp8(monkeypatch):
    use_fp8(monkeypatch)


@pytest.fixture
def as_strict_as_a_card(monkeypatch):
    """The CPU's product takes sizes and layouts that CUDA's refuses."""
    on_the_cpu = torch._scaled_mm

    def scaled_mm(left, right, left_scales, right_scales, bias, *, out_dtype, **options):
        assert left.is_contiguous() and right.T.is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
        assert (left_scales.shape, right_scales.shape) == ((len(left), 1), (1, right.shape[1]))
        assert left_scales.dtype == right_scales.dtype == torch.float32
        assert bias.dtype == out_dtype == torch.bfloat16 and bias.shape == right.shape[1:]
        return on_the_cpu(left, right, left_scales, right_scales, bias, out_dtype=out_dtype, **options)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (1, 40), (35, 16)])
def test_a_layer_of_any_size_multiplies_the_rounded_values(as_strict_as_a_card, outputs, inputs):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(inputs, 6).bfloat16().T
    bias = torch.nn.Parameter(torch.randn(outputs).bfloat16())
    expected = restore_fp8(*round_to_fp8(x)) @ restore_fp8(*round_to_fp8(weight)).T + bias
    with torch.no_grad():
        found = Fp8Linear(weight, bias, x)(x[None])
    assert (found.shape, found.dtype) == ((1, 6, outputs), torch.bfloat16)
    assert (found[0] - expected).norm() < 0.01 * expected.norm()


def test_a_shard_has_the_codes_and_scales_of_the_whole():
    weight = torch.randn(16, 96).bfloat16()
    whole, shard = Fp8Linear(weight, None, weight), Fp8Linear(weight, None, weight, slice(32, 64))
    assert (shard.in_features, shard.codes.dtype, shard.scales.dtype) == (32, FP8, torch.float32)
    assert torch.equal(shard.codes.float(), whole.codes.float()[:, 32:64]) and torch.equal(shard.scales, whole.scales)


@pytest.mark.parametrize(("family", "layers"), [("qwen2", 14), ("gpt2", 8)])
@pytest.mark.slow
def test_every_engine_runs_it_says_so_and_passes_the_output_check(tmp_path, with_fp8, traced_only, family, layers):
    folder = save_checkpoint(tmp_path, family, **CALM)
    flags = {"engine": "generate,eager,compiled", "adjust_target": replay_like_a_gpu, **FLAGS}
    for case in check_here(run_cases(model=folder, **flags), folder):
        assert (case.reason, case.quality.verdict, case.warnings) == (None, "pass", [])
        assert case.quality.regret_nats is not None and case_labels(case)["quantization"] == "fp8 row-wise"
        assert (case.observed["layers_quantized"], case.observed["head_quantization"]) == (layers, "none")
        assert case.observed["quantization_kernel"].startswith("torch._scaled_mm")


@pytest.mark.parametrize("tied", [False, True])
def test_the_reference_holds_the_weights_that_ran_and_their_size_is_known_beforehand(tmp_path, with_fp8, tied):
    folder = save_checkpoint(tmp_path, tie_word_embeddings=tied)
    info, model = case_config(model=folder, **FLAGS).model, loaded(model=folder, **FLAGS)
    reference = restore_model(info, torch.bfloat16, "fp8", CpuTarget(), trust_remote_code=False).model
    layers = {name: each for name, each in model.module.named_modules() if isinstance(each, Fp8Linear)}
    for name, layer in layers.items():
        assert torch.equal(reference.get_submodule(name).weight, restore_fp8(layer.codes, layer.scales))
    assert torch.equal(reference.lm_head.weight, model.module.lm_head.weight.float())
    scales = sum(each.scales.nbytes for each in layers.values())
    assert info.weights_bytes("bfloat16", "fp8") == model.weights_bytes - scales


def test_on_random_weights_the_limit_allows_for_rounded_activations(with_fp8):
    model = "shape:2x2x64"
    plain, fp8 = run_cases(model=model, engine="eager", dtype="bfloat16", quantize="none,fp8")
    noise = [scores_of(case, model).sensitivity.rounding_nats for case in (plain, fp8)]
    assert noise[1] > 1.5 * noise[0] and check_here([fp8], model)[0].quality.verdict == "pass"


@torch.no_grad()
def test_the_static_cache_may_differ_in_the_last_digit_but_not_in_position(llama, with_fp8):
    """A card's attention sums in another order over the whole cache."""
    module, target = loaded(model=llama, **FLAGS).module, CpuTarget()
    model = CachedModel(module, target, check.generate_sample(module, target.device), 1)
    with pytest.raises(Unsupported, match="other logits"):
        check.require_static_cache(model, lambda ids, position, cache: model.extend(ids, 0, cache))

    def step(*arguments):
        layer = module.model.layers[0].self_attn.o_proj
        with layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].view(torch.int16) ^ 1).view(torch.bfloat16)):
            return model.extend(*arguments)

    check.require_static_cache(model, step)


def test_its_ceiling_is_measured_in_fp8(with_fp8, monkeypatch):
    monkeypatch.setattr(ceilings, "buffer_bytes", lambda caches, available: 2**20)
    ticks = iter(range(10**6))
    (job,) = resolve(model="shape:1x1x64", engine="eager", **FLAGS).ceiling_jobs
    _, fp8 = ceilings.measure_ceilings(CpuTarget(), job.dtypes, job.threads, lambda: next(ticks) / 8)
    assert (fp8.value, fp8.dtype) == (8 * 2 * 256**3, "fp8")


def refusal(**flags):
    resolved = resolve(model="shape:1x1x64", engine="eager", **(FLAGS | flags))
    (case,) = resolved.cases
    # Only the runnable cases have their weights fetched.
    assert (case.status, resolved.runnable, resolved.ceiling_jobs) == ("unsupported", {}, [])
    return case.reason


def test_a_cpu_is_refused():
    assert "only on an NVIDIA GPU of compute capability 8.9 or later" in refusal()


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6)])
def test_an_older_card_is_refused(monkeypatch, capability):
    plug_in(monkeypatch, [FakeCard("GPU-1", "NVIDIA Old", capability)])
    assert "the NVIDIA Old has {}.{}.".format(*capability) in refusal(target="cuda")


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (12, 0)])
def test_a_later_card_takes_it_in_bfloat16_if_torch_has_the_kernel(monkeypatch, capability):
    def no_kernel(*_, **__):
        raise RuntimeError("Rowwise scaling is not currently supported on your device")

    plug_in(monkeypatch, [FakeCard("GPU-1", capability=capability)])
    resolved = resolve(model="shape:1x1x64", engine="eager", target="cuda", quantize="fp8")
    assert resolved.runnable and resolved.cases[0].variant.quantization_scheme == "row-wise"
    assert "Use --dtype bfloat16" in refusal(target="cuda", dtype="float16")
    monkeypatch.setattr(torch, "_scaled_mm", no_kernel)
    assert "Rowwise scaling is not currently supported" in refusal(target="cuda")


def test_a_checkpoint_in_transformers_fp8_is_not_taken_for_it(tmp_path, with_fp8):
    in_blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(save_checkpoint(tmp_path) / "config.json", quantization_config=in_blocks)
    (case,) = resolve(model=tmp_path).cases
    assert case.variant.quantization == "stored-fp8" and case.variant.quantization_scheme != "row-wise"
    with pytest.raises(BadInput, match=r"as stored-fp8, so it cannot run as fp8\. Drop --quantize"):
        resolve(model=tmp_path, **FLAGS)
