"""One checkpoint for all the tools, and its conversion for each peer. Each is made once, in the cache."""

import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from genbench.core.base import digest
from genbench.core.counts import Traffic
from genbench.core.errors import Unsupported
from genbench.core.plan import ModelRef
from genbench.core.shapes import PREFIX
from genbench.engines.counts import count_traffic_of_config
from genbench.models import gguf_conversion
from genbench.models.inspection import inspect_model, load_config
from genbench.models.loader import build_random
from genbench.models.quantizer import Quantizer
from genbench.targets.cpu.target import CpuTarget
from peers import install

GGUF_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
# llama.cpp skips most of a prefill's last layer, so one would not do.
_TRIAL_LAYERS = 2
_SMALL_ENOUGH = 2e8


class Model:
    def __init__(self, name: str, checkpoint: Path) -> None:
        self.name, self.checkpoint = name, checkpoint
        self.config = AutoConfig.from_pretrained(checkpoint)
        files = [(each.name, each.stat().st_mtime_ns) for each in sorted(checkpoint.iterdir())]
        key = digest([str(checkpoint), files, install.RUNTIMES, install.LLAMA_VERSION])
        self.folder = install.folder() / f"converted-{Path(name).name.removeprefix(PREFIX)}-{key[-8:]}"
        self.folder.mkdir(exist_ok=True)

    @classmethod
    def named(cls, name: str) -> "Model":
        if not name.startswith(PREFIX):
            return cls(name, install.model_folder(name))
        info = inspect_model(ModelRef(kind="shape", name=name, random_weights=True), 0, trust_remote_code=False)
        return cls(name, _random_checkpoint(load_config(info.source, trust_remote_code=False)))

    @cached_property
    def cut_down(self) -> "Model":
        """For trials: a few layers of the same widths, and a head that is the same share of the whole."""
        if self.weights < _SMALL_ENOUGH:
            return self
        config, share = self.config.to_dict(), min(1, _TRIAL_LAYERS / self.config.num_hidden_layers)
        config |= {
            "num_hidden_layers": _TRIAL_LAYERS,
            "vocab_size": max(512, int(config["vocab_size"] * share) // 64 * 64),
        }
        config.pop("layer_types", None)
        return Model(f"{self.name}-cut-down", _random_checkpoint(type(self.config).from_dict(config)))

    @cached_property
    def traffic(self) -> Traffic:
        """In float32."""
        if isinstance(traffic := count_traffic_of_config(self.config, torch.float32), str):
            raise Unsupported(traffic)
        return traffic

    @property
    def weights(self) -> int:
        """Those that a step multiplies by."""
        return self.traffic.body_multiply_adds + self.traffic.head_multiply_adds

    def path(self, tool: str, kind: str) -> Path:
        return self.checkpoint if tool == "genbench" else self.folder / f"{tool}-{kind}"

    def weight_bytes(self, peer: str, kind: str) -> int:
        return int((self.path(peer, kind) / "weight_bytes").read_text())

    def convert(self, peer: str, kinds: list[str]) -> None:
        if not (missing := [kind for kind in kinds if not self.path(peer, kind).exists()]):
            return
        # These two make their other formats from that one.
        if peer != "onnxruntime" and not self.path(peer, "float32").exists():
            missing = list(dict.fromkeys(["float32", *missing]))
        if peer == "llama.cpp":
            for kind in missing:
                self._convert_to_gguf(kind)
        else:
            script = Path(__file__).with_name("export.py")
            install.run(install.runtimes_python(), script, peer, self.checkpoint, self.folder, *missing)

    def _convert_to_gguf(self, kind: str) -> None:
        shutil.rmtree(draft := self.folder / "draft", ignore_errors=True)
        draft.mkdir()
        if kind == "float32":
            reference = ModelRef(kind="folder", name=self.name, path=str(self.checkpoint))
            info = inspect_model(reference, 0, trust_remote_code=False)
            gguf_conversion.check_convertible(info, "none", longest=self.config.max_position_embeddings)
            shutil.move(gguf_conversion.convert(info, "float32", "none"), draft / "model.gguf")
        else:
            # llama.cpp's own program quantizes it, so that the peer runs the file that its users would.
            plain = self.path("llama.cpp", "float32") / "model.gguf"
            install.run(install.llama_program("llama-quantize"), plain, draft / "model.gguf", GGUF_TYPES[kind])
        matrices = {each.name: each for each in gguf.GGUFReader(draft / "model.gguf").tensors if len(each.shape) == 2}
        if "output.weight" in matrices:
            del matrices["token_embd.weight"]
        (draft / "weight_bytes").write_text(str(sum(each.n_bytes for each in matrices.values())))
        draft.rename(self.path("llama.cpp", kind))


def _random_checkpoint(config: Any) -> Path:
    """genbench's seeded weights in bfloat16, as checkpoints come. Converters want a tokenizer too."""
    config.update({"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "_name_or_path": ""})
    folder = install.folder() / f"checkpoint-{digest(config.to_diff_dict() | {'transformers_version': ''})[-8:]}"
    if not folder.exists():
        print(f"Saving random weights to {folder}", file=sys.stderr)
        shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
        quantizer = Quantizer("none", torch.bfloat16, CpuTarget())
        build_random(config, quantizer, 0, trust_remote_code=False).save_pretrained(draft)
        tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
        tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("t", "h")]))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(draft)
        draft.rename(folder)
    return folder
