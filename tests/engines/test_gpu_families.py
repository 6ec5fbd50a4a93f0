"""The rows of the table of families, on the Triton step: on a card if there is one, and else in the interpreter."""

from functools import partial

import pytest
import torch

from genbench.engines.cache import CacheLayout
from genbench.engines.families import describe_decoder
from genbench.engines.gpu import TritonDecoder
from genbench.kernels.gpu_attention import split_attention
from genbench.kernels.gpu_matmul import library_matmul
from support.families import SETTINGS, tiny_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter is slow, and these have every feature between them.
KINDS = SETTINGS if DEVICE == "cuda" else ("ministral3", "gemma2", "gemma3_text", "phi3", "smollm3", "granite", "olmo3")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_past_the_window_and_a_step_give_transformers_logits(kind):
    model = tiny_model(kind).to(DEVICE)
    ids = torch.randint(128, (1, 7), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = model(ids, use_cache=True)
    decoder = TritonDecoder(describe_decoder(model, CacheLayout.of(expected).windows), 4)
    # Longer than longrope's original length, as a graph's cache may be.
    cache, tables = list(torch.full((4, 1, 2, 64, 16), torch.nan, device=DEVICE)), decoder.position_tables(64, 6)
    matmuls = dict.fromkeys(decoder._matrices, library_matmul)
    for start, end, attend in [(0, 6, None), (6, 7, partial(split_attention, splits=1))]:
        logits = decoder.logits(ids[:, start:end], ids.new_full((1,), start), cache, tables, matmuls, attend)
        assert (logits - expected.logits[:, end - 1]).norm() < 2e-5 * logits.norm()
