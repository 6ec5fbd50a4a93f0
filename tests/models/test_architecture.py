"""Counts from a config, against the models that transformers builds and that a run loads."""

from copy import deepcopy

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from genbench.core.base import digest
from genbench.core.counts import AttentionLayer
from genbench.core.errors import Unsupported
from genbench.core.plan import ModelRef
from genbench.core.shapes import parse_shape
from genbench.engines.cache import CacheLayout
from genbench.engines.counts import count_traffic
from genbench.models.architecture import COUNTED_FAMILIES, Storage, count_architecture
from genbench.models.checkpoint import folder_source
from genbench.models.inspection import load_config
from support.architectures import DEEPSEEK_V3, MIXTRAL, PUBLISHED, TINY, WRAPPERS, save_config

FLOAT32 = Storage("float32")


def build(config, **options):
    if config["model_type"] not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    config = AutoConfig.for_model(**deepcopy(config))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", **options).eval()


def test_every_family_has_a_tiny_model():
    assert {config["model_type"] for config in (TINY | WRAPPERS).values()} == set(COUNTED_FAMILIES)


@pytest.mark.parametrize("name", TINY)
def test_the_parameters_the_cache_and_the_traffic_are_those_of_the_real_model(name):
    counted, model = count_architecture(TINY[name]), build(TINY[name])
    assert counted.parameters == sum(each.numel() for each in model.parameters())
    with torch.no_grad():
        layout = CacheLayout.of(model(input_ids=torch.ones(1, 3, dtype=torch.long), use_cache=True))
    assert [layer.window for layer in counted.attention] == layout.windows
    # Earlier releases of transformers cache each head's keys and values, and not the latent. All do for Falcon.
    if ("deepseek" not in name or layout.samples[0].shape[1] == 1) and name != "falcon grouped":
        assert counted.kv_bytes_per_token(FLOAT32) == layout.bytes_per_token()
    assert counted.traffic(FLOAT32) == count_traffic(model)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_multimodal_model_counts_as_the_text_model_that_a_run_builds(name, tmp_path):
    if transformers.__version__.startswith("4.") and name in ("qwen3_vl_moe", "qwen2_5_vl flat"):
        pytest.skip("transformers 4 has another default for the tied head, and reads a flat config another way")
    ref = ModelRef(kind="folder", name=name, path=str(tmp_path), random_weights=True)
    config = load_config(folder_source(ref, save_config(tmp_path, WRAPPERS[name])), trust_remote_code=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    counted = count_architecture(WRAPPERS[name])
    assert counted.parameters == sum(each.numel() for each in model.parameters())
    assert counted.traffic(FLOAT32) == count_traffic(model)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_have_their_published_sizes(name):
    config, parameters = PUBLISHED[name]
    assert count_architecture(config).parameters == parameters


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [("llama-3.1-8b", 8_030_261_248), ("llama-3.2-3b", 3_212_749_824), ("qwen2.5-7b", 7_615_616_512)],
)
def test_shapes_have_the_sizes_of_their_models(shape, parameters):
    assert count_architecture(parse_shape(shape).config()).parameters == parameters


@pytest.mark.parametrize(("config", "active"), [(MIXTRAL, 12_748_853_248), (DEEPSEEK_V3, 36_625_603_584)])
def test_a_step_reads_the_published_active_parameters_and_no_embedding(config, active):
    assert count_architecture(config).traffic(Storage("bfloat16")).weight_bytes == 2 * active


def test_deepseek_caches_its_published_70_kb_a_token():
    assert count_architecture(DEEPSEEK_V3).kv_bytes_per_token(Storage("bfloat16")) == 70_272


@pytest.mark.parametrize("name", [name for name in TINY if " " not in name])
def test_what_a_config_leaves_out_is_refused_or_takes_transformers_default(name):
    for key in TINY[name].keys() - {"model_type", "pad_token_id", "bos_token_id", "eos_token_id"}:
        config = {other: value for other, value in TINY[name].items() if other != key}
        try:
            counted = count_architecture(config)
        except Unsupported as why:
            assert "its config has no" in str(why)
            continue
        with torch.device("meta"):
            assert counted.parameters == sum(each.numel() for each in build(config).parameters()), key


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "jamba"}, "jamba"),
        ({"model_type": "llava"}, "llava"),
        ({"model_type": "t5"}, "t5"),
        ({"model_type": ["llama"]}, "no model_type"),
        ({"model_type": "gemma3", "text_config": [1]}, "text_config"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_attention_heads": 256}, "head_dim"),
        ({"intermediate_size": [1, 2]}, "intermediate_size"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "rope_scaling"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "3 of 2 experts"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(changes, named):
    with pytest.raises(Unsupported, match=named):
        count_architecture(TINY["llama"] | changes)


@pytest.mark.parametrize("window", [None, 1, 5, 40])
def test_the_positions_seen_are_their_plain_sum(window):
    for first, last in ((1, 1), (1, 12), (4, 9), (7, 30), (9, 8)):
        seen = sum(min(count, window or count) for count in range(first, last + 1))
        assert AttentionLayer(1, 1, window).positions_seen(first, last) == seen
        within_chunks = sum((count - 1) % (window or count) + 1 for count in range(first, last + 1))
        assert AttentionLayer(1, 1, window, is_chunked=True).positions_seen(first, last) == within_chunks


@pytest.mark.parametrize(
    ("shape", "parameters", "active", "identity"),
    [
        ("qwen3-30b-a3b", 30_532_122_624, 3.04e9, "fdabe6862ded"),
        ("gpt-oss-20b", 20_914_757_184, 3.61e9, "6f2310715493"),
    ],
)
def test_the_routed_shapes_are_the_published_models(shape, parameters, active, identity):
    """Qwen's 3.3 billion active parameters include the embedding's 0.3, and OpenAI's 3.6 do not."""
    config = parse_shape(shape).config()
    counted = count_architecture(config)
    assert counted.parameters == parameters and digest(config).endswith(identity)
    assert counted.traffic(FLOAT32).weight_bytes / 4 == pytest.approx(active, rel=2e-3)
    with torch.device("meta"):
        model = build(config | {"num_hidden_layers": 2})
    two = count_architecture(config | {"num_hidden_layers": 2})
    assert two.parameters == sum(each.numel() for each in model.parameters())
