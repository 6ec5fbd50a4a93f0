"""Usage: export.py PEER CHECKPOINT FOLDER FORMAT... It runs in the environment of OpenVINO and ONNX Runtime.

Each format goes to FOLDER/PEER-FORMAT, with the bytes of the matrices that a step multiplies by in its `weight_bytes`.
The quantizations are the nearest to genbench's: int8 has a scale for each output, and int4 has groups of 32 and an
int8 head. Where a peer has both, it gets the symmetric form, which is the cheaper.
"""

import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

_MOST_PADDING = 0.1


def openvino(checkpoint: Path, kind: str, draft: Path) -> int:
    import nncf
    import openvino as ov

    if kind == "float32":
        import torch
        from optimum.exporters.openvino import export_from_model
        from optimum.intel import OVConfig
        from transformers import AutoModelForCausalLM

        # Its command line would keep a bfloat16 checkpoint's weights in 16 bits.
        source = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        export_from_model(source, draft, task="text-generation-with-past", ov_config=OVConfig(dtype="fp32"))
    else:
        plain, modes = draft.with_name("openvino-float32"), nncf.CompressWeightsMode
        shutil.copytree(plain, draft, ignore=shutil.ignore_patterns("openvino_model.*"))
        model = ov.Core().read_model(plain / "openvino_model.xml")
        if kind == "int8":
            model = nncf.compress_weights(model, mode=modes.INT8_SYM)
        elif kind == "int4":
            backup = nncf.BackupMode.INT8_SYM
            model = nncf.compress_weights(model, mode=modes.INT4_SYM, group_size=32, ratio=1.0, backup_mode=backup)
        # It turns float16 weights into bfloat16 as it loads them.
        ov.save_model(model, draft / "openvino_model.xml", compress_to_fp16=kind == "bfloat16")

    def constant_bytes(node: Any) -> float:
        """Infinite where the node depends on the model's inputs."""
        if node.get_type_name() == "Constant":
            return node.get_byte_size()
        if node.get_type_name() not in ("Convert", "Multiply", "Subtract", "Reshape"):
            return math.inf
        return sum(constant_bytes(each.get_node()) for each in node.input_values())

    saved = ov.Core().read_model(draft / "openvino_model.xml")
    products = (node for node in saved.get_ops() if node.get_type_name() == "MatMul")
    return int(sum(filter(math.isfinite, (constant_bytes(node.input_value(1).get_node()) for node in products))))


def onnxruntime(checkpoint: Path, kind: str, draft: Path) -> int:
    import onnx_ir
    from onnxruntime_genai.models import builder

    # Unpruned, a prefill would compute the logits of every position.
    options = ["prune_lm_head=true", "hf_token=false"]
    if kind != "float32":
        # Level 4 rounds the inputs to int8, as genbench does. A table shared with an int8 head would not load.
        options += ["accuracy_level=4", "shared_embeddings=false"]
    if kind == "int4":
        options += ["block_size=32", "matmul_mixed_precision=last_matmul:int8"]
    elif kind == "int8":
        # Longer blocks are faster, but it pads each row to whole ones.
        width = json.loads((checkpoint / "config.json").read_text())["hidden_size"]
        block = next((size for size in (256, 128, 64) if -width % size < _MOST_PADDING * width), 32)
        options += [f"block_size={block}"]
    precision = "fp32" if kind == "float32" else kind
    arguments = None, str(checkpoint), str(draft), precision, "cpu", str(draft / "scratch")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, options))
    products = (node for node in onnx_ir.load(draft / "model.onnx").graph if node.op_type.startswith("MatMul"))
    weights = (each for node in products for each in node.inputs[1:] if each)
    return sum((each if each.const_value else each.producer().inputs[0]).const_value.nbytes for each in weights)


if __name__ == "__main__":
    peer, source, folder, *kinds = sys.argv[1:]
    for each in kinds:
        shutil.rmtree(draft := Path(folder, "draft"), ignore_errors=True)
        size = {"openvino": openvino, "onnxruntime": onnxruntime}[peer](Path(source), each, draft)
        (draft / "weight_bytes").write_text(str(size))
        draft.rename(Path(folder, f"{peer}-{each}"))
