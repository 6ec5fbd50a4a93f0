"""The codebook GPT: a Llama's body, with summed embeddings in and a head for each stream out.

It stays a transformers Llama, so that every engine and quantization takes it as it takes any other.
"""

from typing import Any

import torch
from torch import nn

from genbench.spec.shapes import CODEBOOK_ENTRIES, Shape

_STREAMS, _TEXT_VOCABULARY = "genbench_streams", "genbench_text_vocabulary"
# A stream's token before its first frame and after its last.
NO_CODE = CODEBOOK_ENTRIES


class SummedEmbedding(nn.Embedding):
    """Takes text ids as [rows, positions], and codes as [rows, positions, streams]."""

    def __init__(self, text_vocabulary: int, streams: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(text_vocabulary + streams * (NO_CODE + 1), width, dtype=dtype)
        self.text_vocabulary, self.streams = text_vocabulary, streams

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dim() == 2:
            return super().forward(ids)
        starts = torch.arange(self.text_vocabulary, self.num_embeddings, NO_CODE + 1, device=ids.device)
        return super().forward(ids + starts).sum(-2)


def codebook_config(body: Shape, streams: int) -> dict[str, Any]:
    """The heads are one matrix. Its digest is the model's identity, so it must never change."""
    own = {_STREAMS: streams, _TEXT_VOCABULARY: body.vocabulary, "vocab_size": streams * CODEBOOK_ENTRIES}
    return body.config() | own


def fit_codebooks(model: Any) -> Any:
    """Give a model that was just built the table that its config asks for, if any."""
    if streams := getattr(model.config, _STREAMS, 0):
        text, dtype = getattr(model.config, _TEXT_VOCABULARY), model.get_input_embeddings().weight.dtype
        model.set_input_embeddings(SummedEmbedding(text, streams, model.config.hidden_size, dtype))
    return model


def streams_of(model: Any) -> int:
    """0 for a language model."""
    return table.streams if isinstance(table := model.get_input_embeddings(), SummedEmbedding) else 0
