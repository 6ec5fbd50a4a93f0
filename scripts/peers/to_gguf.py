"""Usage: to_gguf.py CHECKPOINT FILE. Writes a Llama in float32, with no tokenizer: llama-bench needs none."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def convert(checkpoint: Path, path: str) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    if config["model_type"] != "llama":
        sys.exit(f"Only a Llama can be converted, and this is a {config['model_type']}.")
    layers, heads, width = (config[name] for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"))
    head_width = config.get("head_dim") or width // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_width)
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10_000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(checkpoint.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbouring values, and transformers a head's two halves.
                tensor = tensor.view(-1, 2, head_width // 2, width).transpose(1, 2).reshape(-1, width)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
