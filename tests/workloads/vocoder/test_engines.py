"""The fused activation kernels and the chunked generator, against the plain form."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from genbench.workloads.vocoder import engines
from genbench.workloads.vocoder.engines import CppKernel
from genbench.workloads.vocoder.model import Activation, VocoderConfig, load_generator
from support.kernels import BOTH_WIDTHS, threads
from support.running import case_config
from support.vocoders import TINY, random_vocoder


def error_of(fused, rows, length, channels, dtype=torch.float32):
    """With filters that have no symmetry, so that a tap in the wrong place shows."""
    torch.manual_seed(0)
    plain = Activation(channels, VocoderConfig(**TINY)).requires_grad_(False)
    for each in plain.state_dict().values():
        each.normal_(0, 0.4)
    x = (3 * torch.randn(rows, length, channels)).to(dtype)
    found = fused(x, *plain.frequency_and_gain(torch.float32), plain.up.flatten(), plain.down.flatten())
    expected = plain(x.float().mT).mT
    return (found - expected).abs().max() / expected.abs().max()


@pytest.mark.parametrize("instruction_set", BOTH_WIDTHS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
def test_the_kernel_equals_the_plain_activation_at_every_edge(instruction_set, dtype, limit):
    fused = CppKernel(instruction_set, dtype)
    with threads(3):
        for length in (1, 2, 3, 7, 95, 96, 97, 98, 99, 200):
            assert max(error_of(fused, 2, length, channels, dtype) for channels in (1, 8, 16, 24, 33)) < limit


@pytest.mark.parametrize("length", [1, 2, 5, 12, 40])
def test_the_portable_form_equals_it_too(length):
    assert error_of(engines.activate, 2, length, 5) < 1e-5


@pytest.mark.processes
@pytest.mark.slow
def test_torch_compile_makes_one_pass_of_it():
    error, (code,) = run_and_get_code(error_of, torch.compile(engines.activate, fullgraph=True), 1, 50, 16)
    # It stores the doubled signal's two ends, and the output.
    assert error < 1e-5 and re.findall(r"empty_strided_cpu\(\((.*?)\)", code) == ["1, 1, 16", "1, 1, 16", "1, 50, 16"]


def generator(folder, **changes):
    config = case_config(**random_vocoder(folder, **changes), engine="eager")
    return load_generator(config, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("kernels", [[8, 4], [4, 2], [14, 8]], ids=str)
@pytest.mark.parametrize(("rows", "frames"), [(1, 1), (2, 33), (5, 9), (1, 101)])
def test_chunks_give_the_whole(tmp_path, monkeypatch, rows, frames, kernels):
    monkeypatch.setattr(engines, "_MIN_CHUNK_IN_OVERLAPS", 1)
    model = generator(tmp_path, upsample_kernel_sizes=kernels)
    mel = torch.randn(rows, 12, frames, generator=torch.Generator().manual_seed(0))
    expected = model(mel)
    found = engines.FusedGenerator(model, engines.activate, 2000)(mel)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_no_layer_sees_more_than_a_chunk_of_a_long_input(tmp_path, monkeypatch):
    sizes, convolve = [], engines._convolve
    monkeypatch.setattr(engines, "_convolve", lambda layer, x: sizes.append(x.numel()) or convolve(layer, x))
    fused = engines.FusedGenerator(generator(tmp_path), lambda x, *_: x, 2**16)
    assert fused(torch.zeros(1, 12, 10_000)).shape == (1, 80_000)
    assert 2**15 < max(sizes) < 1.05 * 2**16
