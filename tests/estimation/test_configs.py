"""Getting a config: from a folder, from the cache, or from a Hub that may refuse or hang."""

import socket
from pathlib import Path

import pytest

import genbench
from genbench.core.errors import BadInput
from genbench.core.shapes import parse_shape
from genbench.core.values import model_reference
from genbench.estimation import configs
from support.architectures import LLAMA_2_7B, MIXTRAL, save_config

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture
def online(hub, monkeypatch, tmp_path):
    hub.publish("owner/model", save_config(tmp_path / "published", LLAMA_2_7B, with_weights=True))
    yield from hub.serve_this_process(monkeypatch)


def asked_of_models(hub):
    """The client has questions of its own."""
    return [(method, path) for method, path in hub.requests if "/owner/" in path]


def test_only_the_config_is_fetched_and_nothing_is_cached(online):
    assert genbench.estimate("owner/model")["parameters"] == 6_738_415_616
    assert asked_of_models(online) == [("GET", "/owner/model/resolve/main/config.json")]
    assert not list(Path(online.env["HF_HOME"]).rglob("config.json"))


def test_a_cached_config_needs_no_request(online):
    from huggingface_hub import hf_hub_download

    hf_hub_download("owner/model", "config.json")
    online.requests.clear()
    assert genbench.estimate("owner/model")["architecture"] == "llama" and online.requests == []


def test_a_gated_model_is_offered_its_shape(online):
    name = "meta-llama/Meta-Llama-3.1-8B-Instruct"
    online.models[name] = online.models["owner/model"]
    online.gated.add(name)
    with pytest.raises(BadInput, match=r"is gated\. Accept its terms .* HF_TOKEN .* shape:llama-3\.1-8b"):
        genbench.estimate(name)


@pytest.mark.parametrize(
    ("name", "status", "phrase"),
    [
        ("owner/misspelt", None, "Check the spelling.* a copy of its config.json"),
        ("owner/model@v9", None, "no revision 'v9'"),
        ("owner/adapter", None, "has no config.json"),
        ("owner/model", 503, "HTTP 503. Try again later"),
    ],
)
def test_each_refusal_has_its_remedy_and_is_not_retried(online, name, status, phrase):
    online.models["owner/adapter"], online.fault = {}, lambda *_: status
    with pytest.raises(BadInput, match=phrase):
        genbench.estimate(name)
    assert len(asked_of_models(online)) == 1


def test_offline_it_says_so():
    with pytest.raises(BadInput, match=r"HF_HUB_OFFLINE is set.* shape:qwen3-32b"):
        genbench.estimate("Qwen/Qwen3-32B")


def test_a_hub_that_never_answers_is_waited_for_once(online, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/config.json"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_, **__: url)
        monkeypatch.setattr(configs, "HUB_PATIENCE_S", 0.2)
        names = ["shape:2x2x64", *(f"owner/model-{number}" for number in range(2000))]
        shape, *rest = configs.read_models(model_reference(name, Path()) for name in names).values()
    assert isinstance(shape, configs.Model) and all("did not answer" in str(each) for each in rest)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({}, "has no config.json"),
        ({"adapter_config.json": "{}"}, "name its base model"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": "[]"}, "not an object"),
        ({"config.json": "{}"}, "no model_type"),
    ],
)
def test_a_folder_without_a_config_to_count_is_refused(tmp_path, files, phrase):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=phrase):
        genbench.estimate(tmp_path)


def test_a_bitsandbytes_checkpoint_counts_as_what_it_holds(tmp_path):
    def row(config, **options):
        return genbench.estimate(save_config(tmp_path, config), instance_type="g5.xlarge", **options)["estimates"][0]

    plain = row(LLAMA_2_7B, quantize="bnb-nf4")
    assert row(LLAMA_2_7B | {"quantization_config": NF4}) == plain
    double = row(LLAMA_2_7B | {"quantization_config": NF4 | {"bnb_4bit_use_double_quant": True}})
    # Its scales go from 4 bytes for 64 weights to little more than one.
    assert 8 * (plain["weights_bytes"] - double["weights_bytes"]) / 6_476_005_376 == pytest.approx(0.373, abs=1e-3)
    with pytest.raises(BadInput, match="already quantized as bnb-nf4"):
        row(LLAMA_2_7B | {"quantization_config": NF4}, quantize="int8")


def _compressed(**more):
    eight = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"all": {"weights": eight, "input_activations": eight | {"dynamic": True}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("config", "held", "gigabytes"),
    [
        (LLAMA_2_7B, {"quant_method": "awq", "bits": 4, "group_size": 128}, 3.89),
        (LLAMA_2_7B, {"quant_method": "gptq", "bits": 4, "group_size": 128}, 3.89),
        (LLAMA_2_7B, _compressed(), 7.0),
        (MIXTRAL, {"quant_method": "awq", "bits": 4, "group_size": 128}, 24.65),
        (parse_shape("qwen3-30b-a3b").config(), {"quant_method": "fp8", "weight_block_size": [128, 128]}, 31.17),
        (parse_shape("gpt-oss-20b").config(), {"quant_method": "mxfp4"}, 13.76),
    ],
)
def test_a_stored_format_counts_as_a_server_holds_it(tmp_path, config, held, gigabytes):
    folder = save_config(tmp_path, config | {"quantization_config": held}, with_weights=True)
    found = genbench.estimate(folder, instance_type="g6e.xlarge,inf2.24xlarge,c7i.8xlarge")
    rows = {row["instance_type"]: row for row in found["estimates"]}
    assert rows["g6e.xlarge"]["weights_bytes"] / 1e9 == pytest.approx(gigabytes, abs=0.01)
    assert "Neuron" in rows["inf2.24xlarge"]["ruled_out"]
    commands = {each["instance_type"]: each["command"] for each in found["shortlist"]}
    assert " serve " in commands["g6e.xlarge"] and "--quantize" not in commands["g6e.xlarge"]
    assert commands["c7i.8xlarge"] is None
    with pytest.raises(BadInput, match="already quantized"):
        genbench.estimate(folder, quantize="int8")


def test_a_checkpoint_may_ask_for_a_quantized_cache(tmp_path):
    held = _compressed(kv_cache_scheme={"num_bits": 8, "type": "float"})
    found = genbench.estimate(save_config(tmp_path, LLAMA_2_7B | {"quantization_config": held}), target="cuda")
    assert found["estimates"][0]["kv_bytes_per_token"] == 2 * 32 * 4096
    assert all(each["command"] is None for each in found["shortlist"])


@pytest.mark.parametrize(
    "held",
    [
        {"quant_method": "hqq"},
        {"quant_method": "gptq", "bits": "four"},
        {"quant_method": "gptq", "lm_head": True},
        {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"group_0": {"targets": ["Linear", "re:.*lm_head"], "weights": {"num_bits": 8}}},
        },
        {"quant_method": "gptq", "dynamic": {"mlp": {"bits": 8}}},
        NF4 | {"llm_int8_skip_modules": ["mlp"]},
    ],
)
def test_other_stored_formats_are_refused_by_name(tmp_path, held):
    with pytest.raises(BadInput, match=f"stored as {held['quant_method']}.* unquantized checkpoint"):
        genbench.estimate(save_config(tmp_path, LLAMA_2_7B | {"quantization_config": held}))
