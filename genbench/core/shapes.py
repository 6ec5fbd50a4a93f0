"""Model shapes: architectures that run on seeded random weights, with nothing to download."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from genbench.core.errors import BadInput

PREFIX = "shape:"
MAX_LAYERS = 1024
MAX_WIDTH = 2**17
# A stand-in, as the audio shapes are.
CODEBOOK_ENTRIES = 2048


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    width: int
    mlp_width: int
    vocabulary: int
    positions: int
    rope_theta: float = 10_000.0
    tied: bool = False
    family: str = "llama"
    norm_eps: float = 1e-5
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    # Where that is not the width over the heads.
    head_width: int | None = None
    # The keys that only its family has.
    extra: dict[str, Any] = field(default_factory=dict, hash=False)

    def config(self) -> dict[str, Any]:
        """The shape as a config.json. Its digest is the shape's identity, so it must never change."""
        config = {
            "model_type": self.family,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.positions,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tied,
        }
        config |= {"head_dim": self.head_width} if self.head_width else {}
        return config | self.extra | ({"rope_scaling": dict(self.rope_scaling)} if self.rope_scaling else {})


def _llama3(layers: int, heads: int, width: int, mlp_width: int, *, stretch: float, tied: bool) -> Shape:
    scaling = {
        "rope_type": "llama3",
        "factor": stretch,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return Shape(layers, heads, 8, width, mlp_width, 128_256, 131_072, 5e5, tied, rope_scaling=scaling)


# The loader then draws the same weights whether transformers stacks the experts, as 5 does, or lists them.
DRAWS_EACH_EXPERT = "genbench_draws_each_expert"
_QWEN3_EXPERTS = {
    DRAWS_EACH_EXPERT: True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# Every second layer slides, from the first on.
_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "attention_bias": True}
_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

NAMED_SHAPES = {
    "smollm2-135m": Shape(30, 9, 3, 576, 1536, 49_152, 8192, 1e5, tied=True),
    "llama-3.2-1b": _llama3(16, 32, 2048, 8192, stretch=32.0, tied=True),
    "llama-3.2-3b": _llama3(28, 24, 3072, 8192, stretch=32.0, tied=True),
    "llama-3.1-8b": _llama3(32, 32, 4096, 14_336, stretch=8.0, tied=False),
    "llama-3.3-70b": _llama3(80, 64, 8192, 28_672, stretch=8.0, tied=False),
    "qwen2.5-7b": Shape(28, 28, 4, 3584, 18_944, 152_064, 131_072, 1e6, family="qwen2", norm_eps=1e-6),
    "qwen3-32b": Shape(64, 64, 8, 5120, 25_600, 151_936, 40_960, 1e6, family="qwen3", norm_eps=1e-6, head_width=128),
    "qwen3-30b-a3b": Shape(
        48, 32, 4, 2048, 6144, 151_936, 40_960, 1e6, False, "qwen3_moe", 1e-6, head_width=128, extra=_QWEN3_EXPERTS
    ),
    "gpt-oss-20b": Shape(
        24, 64, 8, 2880, 2880, 201_088, 131_072, 15e4, False, "gpt_oss", 1e-5, _GPT_OSS_YARN, 64, extra=_GPT_OSS
    ),
}


def parse_shape(reference: str) -> Shape:
    """The language model that `shape:NAME` or `shape:LAYERSxHEADSxWIDTH` stands for."""
    return NAMED_SHAPES.get(reference.lower().removeprefix(PREFIX)) or sized_shape(reference, NAMED_SHAPES)


def list_shapes(names: Iterable[str]) -> str:
    return ", ".join(PREFIX + name for name in names)


def sized_shape(reference: str, known: Iterable[str]) -> Shape:
    match = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})x([0-9]{1,9})", reference.lower().removeprefix(PREFIX))
    if not match:
        raise BadInput(
            f"{reference!r} is not a shape. Use shape:LAYERSxHEADSxWIDTH, such as shape:12x12x768, "
            f"or one of: {list_shapes(known)}."
        )
    layers, heads, width = map(int, match.groups())
    if not (1 <= layers <= MAX_LAYERS and 1 <= heads <= width <= MAX_WIDTH):
        raise BadInput(
            f"{reference} is out of range. Use 1 to {MAX_LAYERS:,} layers, at least one head, "
            f"and a width from twice the heads to {MAX_WIDTH:,}."
        )
    if width % (2 * heads):
        raise BadInput(
            f"{reference} cannot be built: rotary positions need an even width per head. "
            f"Use a width that is a multiple of {2 * heads}."
        )
    mlp_width = -(-8 * width // (3 * 64)) * 64
    return Shape(layers, heads, heads, width, mlp_width, 32_000, 8192)
