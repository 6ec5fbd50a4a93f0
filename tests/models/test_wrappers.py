"""The text model of a multimodal checkpoint, against transformers' own wrapper."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from genbench.engines.families import why_not_fused
from genbench.models import wrappers
from genbench.models.loader import draw
from genbench.models.quantization import import_bitsandbytes
from support.adapters import save_adapter
from support.models import inspected, loaded
from support.running import case_config, check_here, run_cases
from support.tiny import CONFIGS, VOCABULARY, edit_json, make_tokenizer, randomize_vectors

ON_VERSION_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its layout is transformers 5's")
IDS = torch.arange(20, 44).view(2, 12)
TEXT = CONFIGS["llama"] | {"vocab_size": VOCABULARY, "initializer_range": 0.2, "head_dim": 16, "pad_token_id": 0}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "embed_dim": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The text model's settings, the tower's, and the class that should run.
FAMILIES = {
    "gemma3": ({"sliding_window": 4}, TOWER, "Gemma3ForCausalLM"),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}, "MistralForCausalLM"),
    "llava": ({"model_type": "llama"}, TOWER, "LlamaForCausalLM"),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 64}, TOWER, "Llama4ForCausalLM"),
    "qwen2_vl": (AXES, QWEN_TOWER, "Qwen2ForCausalLM"),
    "qwen2_5_vl": (AXES, QWEN_TOWER, "Qwen2ForCausalLM"),
    "qwen3_vl": (AXES, QWEN_TOWER, "Qwen3ForCausalLM"),
    "qwen3_vl_moe": (AXES | EXPERTS, QWEN_TOWER, "Qwen3MoeForCausalLM"),
    "glm4v": (AXES, QWEN_TOWER, "Glm4vForConditionalGeneration"),
}


def as_published(name, family):
    """Before transformers 4.52 moved every wrapper's parts under `model`."""
    if family.startswith("qwen2"):
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    name = name.replace("language_model.", "language_model.model.").removeprefix("model.")
    return f"language_model.{name}" if name.startswith("lm_head") else name


def save_wrapper(folder, family, *, is_tied=False, is_old=False):
    text, tower, _ = FAMILIES[family]
    tied = {"tie_word_embeddings": is_tied}
    config = AutoConfig.for_model(family, text_config=TEXT | text | tied, vision_config=dict(tower), **tied)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    randomize_vectors(model)
    tensors = {name: each for name, each in model.state_dict().items() if not (is_tied and "lm_head" in name)}
    if family == "qwen3_vl_moe":
        tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}
    config.save_pretrained(folder)
    named = {as_published(name, family) if is_old else name: each for name, each in tensors.items()}
    save_file(named, folder / "model.safetensors", {"format": "pt"})
    make_tokenizer().save_pretrained(folder)
    return model


def text_parameters(wrapper):
    own = {each for name, each in wrapper.named_parameters() if "language_model." in name or "lm_head" in name}
    return sum(each.numel() for each in own)


def assert_same_logits(module, wrapper):
    torch.testing.assert_close(module(input_ids=IDS).logits, wrapper(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "is_tied", "is_old"),
    [
        ("gemma3", True, True),
        ("gemma3", True, False),
        ("mistral3", False, True),
        ("mistral3", True, False),
        ("llava", False, True),
        ("llama4", False, False),
        ("qwen2_vl", True, True),
        ("qwen2_5_vl", False, True),
        ("qwen2_5_vl", False, False),
        ("qwen3_vl", True, False),
        pytest.param("qwen3_vl_moe", False, False, marks=ON_VERSION_5),
        ("glm4v", False, False),
    ],
)
def test_only_the_text_model_is_loaded_and_it_gives_the_wrappers_logits(tmp_path, family, is_tied, is_old):
    wrapper = save_wrapper(tmp_path, family, is_tied=is_tied, is_old=is_old)
    model, info = loaded(tmp_path), case_config(model=tmp_path, prompt_tokens=8, new_tokens=8).model
    assert_same_logits(model.module, wrapper)
    assert (info.facts.wrapper, info.facts.architecture) == (family, FAMILIES[family][2])
    assert info.facts.parameters == text_parameters(wrapper)
    assert model.weights_bytes == info.weights_bytes("float32", "none") == 4 * text_parameters(wrapper)
    assert model.warnings == []


@pytest.mark.parametrize(("family", "is_old"), [("gemma3", True), ("qwen2_5_vl", True), ("glm4v", False)])
def test_the_text_model_of_an_awq_checkpoint_runs_on_its_codes(tmp_path, family, is_old):
    pytest.importorskip("compressed_tensors")
    from support.stored import rewrite_as_awq

    wrapper = save_wrapper(tmp_path, family, is_old=is_old)
    weights = rewrite_as_awq(tmp_path, 32)
    for name, parameter in wrapper.named_parameters():
        parameter.copy_(weights.get(as_published(name, family) if is_old else name, parameter))
    model = loaded(tmp_path, quantize=None)
    ours, theirs = (each(input_ids=IDS).logits for each in (model.module, wrapper))
    assert (ours - theirs).abs().mean() < theirs.std() / 10 and model.observed["held_as"] == "int4"
    assert "unused_tensors" not in [each.code for each in model.warnings]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma3", {"random_weights": True}),
        ("qwen2_5_vl", {"quantize": "int8"}),
        ("glm4v", {"random_weights": True}),
    ],
)
def test_a_run_passes_the_output_check(tmp_path, family, flags):
    save_wrapper(tmp_path, family)
    (case,) = check_here(run_cases(model=tmp_path, engine="eager", **flags), tmp_path)
    assert (case.status, case.quality.verdict) == ("ok", "pass")


def test_it_trains_and_the_fused_step_takes_it(tmp_path):
    wrapper = save_wrapper(tmp_path, "qwen3_vl")
    (case,) = run_cases(workload="train", model=tmp_path, engine="eager", batch_size=1, block_size=16)
    assert (case.status, case.model.parameters) == ("ok", text_parameters(wrapper))
    assert why_not_fused(loaded(tmp_path).module) is None


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_tensors_say_whether_the_head_is_tied_where_the_two_configs_differ(tmp_path, is_tied):
    wrapper = save_wrapper(tmp_path, "mistral3", is_tied=is_tied, is_old=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=not is_tied)
    assert inspected(tmp_path).model.parameters == text_parameters(wrapper)
    assert_same_logits(loaded(tmp_path).module, wrapper)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_qwens_flat_config_is_read(tmp_path, family):
    wrapper = save_wrapper(tmp_path, family, is_tied=True, is_old=True)
    flat = TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "rope_theta": 1e6}
    flat |= {"model_type": family, "vision_config": QWEN_TOWER, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert inspected(tmp_path).model.architecture == "Qwen2ForCausalLM"
    assert_same_logits(loaded(tmp_path).module, wrapper)


def test_a_text_tensor_that_did_not_run_still_warns(tmp_path):
    save_wrapper(tmp_path, "llava", is_old=True)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | {"num_hidden_layers": 1})
    (warning,) = loaded(tmp_path).warnings
    assert warning.message.startswith("9 tensors of the checkpoint did not run, such as model.layers.1.")


def test_random_gemma_3_has_the_weights_that_it_had_when_its_tower_was_built_too(tmp_path):
    save_wrapper(tmp_path, "gemma3")
    weight = loaded(tmp_path, random_weights=True).module.model.layers[1].mlp.up_proj.weight
    assert weight.equal(draw(weight, "0:model.language_model.layers.1.mlp.up_proj.weight", weight.device))


@pytest.mark.parametrize("place", ["model.language_model", "language_model.model"])
def test_an_adapter_is_merged_by_either_name(tmp_path, place):
    wrapper = save_wrapper(tmp_path / "base", "llava", is_old=True)
    adapter = save_adapter(tmp_path / "adapter", tmp_path / "base", module=f"{place}.layers.0.self_attn.q_proj")
    torch.manual_seed(0)
    a, b = torch.randn(4, 64), torch.randn(64, 4)
    wrapper.model.language_model.layers[0].self_attn.q_proj.weight += 2 * b @ a
    assert_same_logits(loaded(adapter).module, wrapper)


def test_a_quantization_config_moves_to_the_text_model_with_its_layers_renamed():
    ignored = {
        "language_model.lm_head": "lm_head",
        "language_model.model.layers.0.mlp": "model.layers.0.mlp",
        r"re:model\.language_model\.layers\.1\..*": r"re:model\.layers\.1\..*",
        "re:.*lm_head": "re:.*lm_head",
        "vision_tower": "vision_tower",
    }
    wrapper = AutoConfig.for_model("llava", quantization_config={"llm_int8_skip_modules": list(ignored)})
    assert wrappers.unwrap(wrapper, {}, []).quantization_config == {"llm_int8_skip_modules": list(ignored.values())}


def test_a_bitsandbytes_checkpoint_keeps_its_plain_layers_plain(tmp_path):
    save_wrapper(tmp_path / "plain", "llava")
    skipped = ["lm_head", "model.vision_tower", "model.language_model.layers.1.mlp"]
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    import_bitsandbytes()
    wrapper = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "plain", quantization_config=settings, dtype=torch.float32
    )
    wrapper.save_pretrained(tmp_path / "nf4")
    make_tokenizer().save_pretrained(tmp_path / "nf4")
    model = loaded(tmp_path / "nf4", "bnb-nf4")
    assert (model.observed["layers_quantized"], model.warnings) == (11, [])
    # Or bitsandbytes may choose another kernel for the wrapper.
    assert_same_logits(model.module, wrapper.requires_grad_(False))
