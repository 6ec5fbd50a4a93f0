"""The Triton kernels: on a card if there is one, and else in Triton's interpreter, which is right in float32 alone."""

from contextlib import suppress

import pytest
import torch
from torch.nn.functional import gelu, silu
from triton import OutOfResources

from genbench.kernels import gpu_attention, gpu_layers, gpu_matmul
from genbench.kernels.gpu_attention import Scores
from genbench.kernels.gpu_fp8 import FP8, round_to_fp8
from genbench.kernels.gpu_layers import Norm
from genbench.kernels.gpu_matmul import Matrix
from genbench.models.integer import ROUNDERS, restore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCE) if DEVICE == "cuda" else [torch.float32]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere"),
    pytest.mark.parametrize("dtype", DTYPES),
]
has_fp8 = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs Ada")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_near(found, expected, dtype):
    assert (found.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def capped(scores, cap):
    return cap * (scores / cap).tanh() if cap else scores


@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 10, 2048), (1, 6, 96), (3, 72, 768), (67, 40, 64)])
@pytest.mark.slow
def test_every_candidate_matmul_equals_the_restored_weights(bits, rows, outputs, inputs, dtype):
    x, weight, bias = (normal(*shape, dtype=dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    matrix = Matrix(weight, None, bias, 0)
    if bits:
        codes, scales = ROUNDERS[bits](weight)
        matrix, weight = Matrix(codes, scales, bias, bits), restore(codes, scales, bits)
    assert matrix.inputs == inputs
    for kernel in gpu_matmul.matmul_kernels(rows, outputs, inputs, bits, 1).values():
        # A tile that this card has no room for is ruled out by the autotuner.
        with suppress(OutOfResources):
            assert_near(kernel(x, matrix).sum(0), x.double() @ weight.double().T + bias, dtype)


@has_fp8
def test_rows_are_rounded_to_fp8_as_torch_rounds_them(dtype):
    every = torch.arange(127, dtype=torch.uint8).view(FP8).float().to(DEVICE)
    ties = (every[1:] + every[:-1]) / 2
    exact = torch.cat([every, -every, ties, -ties, ties * 1.01, ties * 0.99])
    x = torch.stack([exact, 0 * exact, normal(len(exact)) ** 5, 1e-4 * normal(len(exact))]).to(dtype)
    (codes, scales), (expected, expected_scales) = gpu_matmul.round_rows(x), round_to_fp8(x)
    assert torch.equal(codes.float(), expected.float()) and torch.equal(scales, expected_scales)
    assert codes.float().abs().amax(1).tolist() == [448, 0, 448, 448]
    # Half of the last of its three binary digits, but for the subnormal codes.
    assert ((codes.float() * scales[:, None] - x).abs() <= x.abs() / 16 + scales[:, None] / 1000).all()


@has_fp8
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 16, 96), (3, 80, 768), (67, 48, 64)])
def test_every_candidate_fp8_matmul_equals_the_product_of_the_rounded_values(rows, outputs, inputs, dtype):
    x, weight, bias = (normal(*shape, dtype=dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    bias = bias.bfloat16()
    left, right = (codes.double() * scales[:, None] for codes, scales in map(round_to_fp8, (x, weight)))
    for name, kernel in gpu_matmul.matmul_kernels(rows, outputs, inputs, 8, 1).items():
        found = kernel(x, Matrix(*round_to_fp8(weight), bias, 8)).sum(0)
        # torch's result is in bfloat16, and a card's fp8 tensor cores sum in fewer digits than float32 has.
        assert_near(found, left @ right.T + bias, torch.bfloat16 if name == "torch" or DEVICE == "cuda" else dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "position", "window"),
    [(3, 1, 48, 0, 320), (4, 2, 16, 130, 320), (17, 1, 32, 319, 320), (2, 2, 16, 200, 70)],
)
@pytest.mark.parametrize(("splits", "cap"), [(1, None), (4, None), (2, 1.5)])
def test_attention_reads_only_the_filled_cache_within_its_window(
    heads, kv_heads, width, position, window, splits, cap, dtype
):
    queries, (keys, values) = normal(2, 1, heads, width, dtype=dtype), normal(2, 2, kv_heads, 320, width, dtype=dtype)
    seen = slice(max(position + 1 - window, 0), position + 1)
    near = [each[:, :, seen].double().repeat_interleave(heads // kv_heads, 1) for each in (keys, values)]
    scores = capped(0.3 * queries.double().transpose(1, 2) @ near[0].mT, cap)
    expected = (scores.softmax(-1) @ near[1]).transpose(1, 2)
    arguments = queries, keys, values, torch.tensor([position], device=DEVICE), Scores(window, 0.3, cap)
    assert_near(gpu_attention.plain_attention(*arguments), expected, dtype)
    for each in (keys, values):
        each[:, :, : seen.start] = each[:, :, seen.stop :] = torch.nan
    assert_near(gpu_attention.split_attention(*arguments, splits, 64), expected, dtype)


@pytest.mark.parametrize(("width", "tokens", "window", "cap"), [(48, 150, 20, None), (256, 40, 160, 1.5)])
def test_a_prompt_attends_within_its_window_and_under_its_cap(width, tokens, window, cap, dtype):
    """More than one tile of queries, some of which see nothing of their tile's first keys."""
    queries, (keys, values) = normal(2, tokens, 2, width, dtype=dtype), normal(2, 2, 1, 160, width, dtype=dtype)
    keys[:, :, tokens:] = values[:, :, tokens:] = torch.nan
    scores = capped(0.1 * queries.double().transpose(1, 2) @ keys[:, :, :tokens].double().mT, cap)
    is_seen = torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE).tril().triu(1 - window)
    expected = scores.where(is_seen, -torch.inf).softmax(-1) @ values[:, :, :tokens].double()
    found = gpu_attention.prompt_attention(queries, keys, values, Scores(window, 0.1, cap))
    assert_near(found, expected.transpose(1, 2), dtype)


def test_the_norm_and_the_gate_sum_a_matmuls_splits(dtype):
    state, change, gain = normal(3, 96, dtype=dtype), normal(2, 3, 96), normal(96, dtype=dtype)
    added = state.double() + change.sum(0)
    normed = gpu_layers.add_and_norm(state, change, Norm(gain, 0.1))
    assert_near(state, added, dtype)
    assert_near(normed, torch.nn.functional.rms_norm(added, (96,), gain.double(), 0.1), dtype)
    gate, up = change.sum(0).double().chunk(2, -1)
    activated = {"silu": silu(gate), "gelu": gelu(gate), "gelu_tanh": gelu(gate, approximate="tanh")}
    for activation, expected in activated.items():
        assert_near(gpu_layers.gate(change, dtype, activation), expected * up, dtype)


def test_rotation_writes_its_own_positions_of_the_cache_and_no_other(dtype):
    merged, angles, gains = normal(2, 2 * 3, (6 + 2 + 2) * 48), normal(9, 24), normal(2, 48, dtype=dtype)
    keys, values = torch.zeros(2, 2, 2, 9, 48, dtype=dtype, device=DEVICE)
    rotations, start = torch.cat([angles.cos(), angles.sin()], -1), torch.tensor([4], device=DEVICE)
    norms = Norm(gains[0], 0.1), Norm(gains[1], 0.1)
    queries = gpu_layers.rotate_and_cache(merged, keys, values, start, rotations, None, norms)
    parts = merged.sum(0).double().view(2, 3, 10, 48).split([6, 2, 2], 2)

    def rotated(heads, gain):
        normed = torch.nn.functional.rms_norm(heads, (48,), gain.double(), 0.1)
        turned = torch.complex(*normed.chunk(2, -1)) * (1j * angles[4:7, None]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    assert_near(queries, rotated(parts[0], gains[0]), dtype)
    for cache, written in ((keys, rotated(parts[1], gains[1])), (values, parts[2])):
        assert_near(cache, torch.nn.functional.pad(written.transpose(1, 2), (0, 0, 4, 2)), dtype)
