"""Reading a `quantization_config`. The blocks are shaped as the tools that publish checkpoints write them."""

import pytest

from genbench.models.stored_format import is_label, read

FP8 = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False, "group_size": None}
INT4 = FP8 | {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "actorder": "weight"}
NVFP4 = FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
TOKEN = FP8 | {"strategy": "token", "dynamic": True, "observer": None}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True, "dynamic": None}


def compressed(*schemes, **more):
    groups = {
        f"group_{at}": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        for at, (weights, inputs) in enumerate(schemes)
    }
    usual = {"format": "float-quantized", "ignore": ["lm_head"], "kv_cache_scheme": None, "sparsity_config": {}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **usual, **more}


KNOWN = {
    "ct-fp8-channel": (compressed((FP8, TOKEN)), 8, "fp8"),
    "ct-fp8a16-channel": (compressed((FP8, None)), 8, "fp8"),
    "ct-fp8-tensor-static": (compressed([FP8 | {"strategy": "tensor"}] * 2), 8, "fp8"),
    "ct-fp8-channel-kvfp8": (compressed((FP8, TOKEN), kv_cache_scheme=FP8), 8, "fp8"),
    "ct-fp8-block128": (compressed((FP8 | {"strategy": "block", "block_structure": [128, 128]}, TOKEN)), 8, "none"),
    "ct-w8a8-channel": (compressed((FP8 | {"type": "int"}, TOKEN | {"type": "int"})), 8, "int8"),
    "ct-w4a16-g128": (compressed((INT4, None), format="pack-quantized"), 4.125, "int4"),
    "ct-w4a16-g128-actorder": (compressed((INT4 | {"actorder": "group"}, None)), 4.125, "int4"),
    "ct-w4a16-g16-asym": (compressed((INT4 | {"symmetric": False, "group_size": 16}, None)), 5.25, "none"),
    "ct-nvfp4": (compressed((NVFP4, NVFP4 | {"dynamic": "local"})), 4.5, "none"),
    "ct-fp8-channel+w4a16-g128": (compressed((INT4, None), (FP8, TOKEN), format="mixed-precision"), None, "none"),
    "stored-fp8": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, 8, "none"),
    "stored-fp8-tensor-static": ({"quant_method": "fp8", "activation_scheme": "static"}, 8, "fp8"),
    "awq-w4a16-g128": (AWQ | {"version": "GEMM", "modules_to_not_convert": None}, 4.156, "int4"),
    "gptq-w4a16-g128": (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 4.156, "int4"),
    "gptq-w4a16-g32-asym-actorder": (GPTQ | {"group_size": 32, "sym": False, "desc_act": True}, 4.625, "int4"),
    "gptq-w4a16-g128-mixed": (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, None, "none"),
    "gptq-w8a16-channel": (GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, 8, "none"),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, 4.25, "none"),
}


@pytest.mark.parametrize("label", KNOWN)
def test_each_scheme_has_its_own_label_size_and_layout(label):
    settings, bits, held = KNOWN[label]
    found = read({"quantization_config": settings})
    assert (found.label, found.problem, found.held_as(True, False), is_label(label)) == (label, None, held, True)
    assert (found.bytes_per_weight and 8 * found.bytes_per_weight) == pytest.approx(bits, abs=0.003)
    assert read({"text_config": {"quantization_config": settings}}) == found
    assert not found.takes_tables
    assert found.held_as(False, False) == held.replace("fp8", "none")
    assert found.held_as(True, True) == ("none" if held == "fp8" or "actorder" in label else held)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (AWQ | {"version": "gemv"}, "'gemv' layout"),
        (AWQ | {"bits": 8}, "in 4 bits"),
        (GPTQ | {"bits": 3}, "2, 4 or 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' layout"),
        (GPTQ | {"group_size": 0}, "bad group_size"),
        (compressed((INT4, None), format="marlin-24"), "'marlin-24' layout"),
        (compressed((INT4, None), format="dense"), "not stored compressed"),
        (compressed((FP8, TOKEN), sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed((INT4, None), transform_config={"config_groups": {"R4": {}}}), "rotates"),
        (compressed((FP8 | {"num_bits": 6, "group_size": 32}, None)), "fp6"),
        (compressed((FP8 | {"type": "codebook"}, None)), "bad config_groups.group_0.weights.type"),
    ],
)
def test_what_cannot_be_read_says_why(settings, why):
    assert why in read({"quantization_config": settings}).problem


@pytest.mark.parametrize("settings", [None, "awq", {}, {"quant_method": "bitsandbytes", "load_in_4bit": True}])
def test_other_checkpoints_are_not_its_business(settings):
    assert read({"quantization_config": settings}) is None
    assert not any(map(is_label, ("none", "fp8", "int4", "bnb-nf4", "gguf-q4_0")))
