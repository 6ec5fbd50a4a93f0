"""Tiny checkpoints in the stored formats. Each maker returns the weights that it must come to, by their saved names."""

import json

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.tiny import edit_json, randomize_vectors, save_checkpoint

# Wide enough for groups of 128. Narrow weights keep rounding from snowballing.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}


def save_plain(folder, family="llama", **config):
    return save_checkpoint(folder, family, edit=randomize_vectors, **SIZES | config)


def save_compressed(folder, presets, family="llama", **config):
    """By compressed-tensors itself. `presets` is a preset's name, or the layers of each of several."""
    model = AutoModelForCausalLM.from_pretrained(save_plain(folder, family, **config), dtype=torch.bfloat16)
    presets = {presets: ["Linear"]} if isinstance(presets, str) else presets
    groups = {f"group_{at}": preset_name_to_scheme(*each) for at, each in enumerate(presets.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]), show_progress=False)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: each.float() for name, each in model.state_dict().items() if name.endswith("proj.weight")}


@torch.no_grad()
def _calibrate(layer):
    """By the least and the most of each group, as llm-compressor's simplest observer does."""
    settings, weight, grid = layer.quantization_scheme.weights, layer.weight, layer.weight_scale.shape
    rows, columns = grid if len(grid) == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
    layer.weight_scale.copy_(scales.view(grid))
    layer.weight_zero_point.copy_(zeros.view(grid))
    for name, parameter in layer.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(name.endswith("scale"))


def _rewrite(folder, settings, quantize, endings=("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
    """`quantize` gives a matrix's tensors, by what takes the place of `weight` in its name, and its weights."""
    tensors, expected = load_file(folder / "model.safetensors"), {}
    # The tools that quantize Llama 4 save its experts one by one.
    for name in [each for each in tensors if ".feed_forward.experts." in each]:
        path, _, roles = name.removesuffix("_proj").rpartition(".")
        for expert, matrix in enumerate(tensors.pop(name).mT):
            parts = zip(roles.split("_"), matrix.chunk(1 + roles.count("_")), strict=True)
            tensors |= {f"{path}.{expert}.{role}_proj.weight": part for role, part in parts}
    torch.manual_seed(0)
    for name in [each for each in tensors if each.endswith(endings) and "visual." not in each]:
        parts, expected[name] = quantize(tensors.pop(name))
        tensors = {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()} | tensors
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return expected


def round_in_groups(weight, bits, groups, symmetric=False):
    """Codes, scales and zero points, with a row for each input or group, and the weights that they stand for."""
    members = torch.stack([weight.T[groups == each] for each in groups.unique()])
    least, most = (-members.abs().amax(1), members.abs().amax(1)) if symmetric else members.aminmax(dim=1)
    scales = ((most - least) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-least / scales).round()
    if not symmetric:
        zeros[0, 1] = 0  # GPTQ's first format stores it as -1.
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes.long(), scales.half(), zeros.long(), ((codes - zeros[groups]) * scales[groups]).T


def pack(fields, bits, order=None):
    """Each row's, into int32 words, from the lowest bits up."""
    fields = fields.unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def save_awq(folder, family="llama", **config):
    return rewrite_as_awq(save_plain(folder, family, **config), 128)


def rewrite_as_awq(folder, group):
    """As AutoAWQ's GEMM layout has it. Its own packer needs a later torch than the images have."""

    def quantize(weight):
        codes, scales, zeros, restored = round_in_groups(weight, 4, torch.arange(weight.shape[1]) // group)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(codes, 4, order), "qzeros": pack(zeros, 4, order), "scales": scales}, restored

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return _rewrite(folder, settings, quantize)


def save_gptq(folder, family="llama", *, bits=4, group=32, desc_act=False, sym=True, version="gptq", **config):
    def quantize(weight):
        inputs = weight.shape[1]
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, scales, zeros, restored = round_in_groups(weight, bits, groups, sym)
        parts = {
            "qweight": pack(codes.T, bits).T,
            "qzeros": pack(zeros - int(version == "gptq"), bits),
            "scales": scales,
        }
        return parts | {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, restored

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return _rewrite(save_plain(folder, family, **config), settings | {"checkpoint_format": version}, quantize)


def save_fp8(folder, family="llama", block=128, **config):
    """With a scale for each block, as DeepSeek and Qwen publish it, or for the whole matrix, as AutoFP8 did."""

    def quantize(weight):
        size = block or max(weight.shape)
        scales = torch.tensor([[each.abs().max() / 448 for each in rows.split(size, 1)] for rows in weight.split(size)])
        spread = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        parts = {"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0], "input_scale": torch.ones(())}
        return {"weight": codes} | parts, codes.float() * spread

    settings = {"activation_scheme": "dynamic", "weight_block_size": [block] * 2} if block else {}
    return _rewrite(save_plain(folder, family, **config), {"quant_method": "fp8", **settings}, quantize)


def save_mxfp4(folder):
    def quantize(weight):
        blocks = weight.mT.unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        scaled = blocks / exponents.exp2()[..., None]
        codes = values[(scaled.abs()[..., None] - values).abs().argmin(-1)] * scaled.sign()
        packed = pack_fp4_to_uint8(codes.flatten(0, -2)).view(*exponents.shape, 16)
        restored = (codes * exponents.exp2()[..., None]).flatten(-2).mT
        return {"_blocks": packed, "_scales": (exponents + 127).byte()}, restored

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    save_plain(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, **sizes)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return _rewrite(folder, settings, quantize, ("experts.gate_up_proj", "experts.down_proj"))


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
