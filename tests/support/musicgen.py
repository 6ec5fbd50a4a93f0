"""Tiny MusicGen checkpoints, with the files and the rates of the published ones."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from genbench.workloads.music.spec import DEFAULT_PROMPT

ENTRIES, POSITIONS = 64, 128
_WORDS = ["<pad>", "</s>", "<unk>", *DEFAULT_PROMPT.split(), "slow", "fast", "jazz", "piano"]
_TEXT = {"model_type": "t5", "vocab_size": 32, "d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_CODEC = {
    "model_type": "encodec",
    "sampling_rate": 32_000,
    "upsampling_ratios": [8, 5, 4, 4],
    "target_bandwidths": [1.2],
    "use_causal_conv": False,
    "use_conv_shortcut": False,
    "codebook_size": ENTRIES,
    "hidden_size": 8,
    "num_filters": 2,
}
_DECODER = {
    "vocab_size": ENTRIES,
    "pad_token_id": ENTRIES,
    "bos_token_id": ENTRIES,
    "max_position_embeddings": POSITIONS,
    "hidden_size": 64,
    "ffn_dim": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def save_musicgen(folder, channels=1, dtype=torch.float32):
    torch.manual_seed(0)
    decoder = _DECODER | {"audio_channels": channels, "num_codebooks": 4 * channels}
    config = transformers.MusicgenConfig(text_encoder=dict(_TEXT), audio_encoder=dict(_CODEC), decoder=decoder)
    model = transformers.MusicgenForConditionalGeneration(config)
    with torch.no_grad():
        # Wide weights make the codes depend on the prompt, the earlier codes and their positions.
        for name, parameter in model.named_parameters():
            if name.startswith(("decoder.", "enc_to_dec_proj.")):
                parameter += 0.15 * torch.randn_like(parameter)
        for layer in model.audio_encoder.quantizer.layers:
            layer.codebook.embed.normal_()
    starts = dict.fromkeys(("bos_token_id", "decoder_start_token_id", "pad_token_id"), ENTRIES)
    model.generation_config = transformers.GenerationConfig(do_sample=True, guidance_scale=3, max_length=1500, **starts)
    model.to(dtype).save_pretrained(folder)
    _name_tensors_as_published(folder / "model.safetensors", model)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    # The same weights again, as torch and audiocraft save them. No loader may want these.
    for name in ("pytorch_model.bin", "state_dict.bin", "compression_state_dict.bin"):
        (folder / name).write_bytes(b"unread")
    return folder


def _name_tensors_as_published(path, model):
    """They predate torch's parametrized weight_norm, and hold the table of positions."""

    def older(name):
        prefix = "parametrizations.weight.original"
        return name.replace(f"{prefix}0", "weight_g").replace(f"{prefix}1", "weight_v")

    tensors = {older(name): tensor.clone() for name, tensor in load_file(path).items()}
    tensors["decoder.model.decoder.embed_positions.weights"] = model.decoder.model.decoder.embed_positions.weights
    save_file(tensors, path, {"format": "pt"})
